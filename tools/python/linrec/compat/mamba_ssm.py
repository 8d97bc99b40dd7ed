"""The layers and functions of mamba_ssm 2.3, for Mamba and Mamba-2."""

from ._mamba1 import mamba_inner_fn, selective_scan_fn
from ._mamba2 import mamba_chunk_scan_combined, mamba_split_conv1d_scan_combined
from ._mamba_block import Block
from ._mamba_layers import InferenceParams, Mamba, Mamba2
from ._mamba_step import selective_state_update
from ._norms import RMSNorm, RMSNormGated, layer_norm_fn, layernorm_fn, rms_norm_fn, rmsnorm_fn

__all__ = [
    "Block",
    "InferenceParams",
    "Mamba",
    "Mamba2",
    "RMSNorm",
    "RMSNormGated",
    "layer_norm_fn",
    "layernorm_fn",
    "mamba_chunk_scan_combined",
    "mamba_inner_fn",
    "mamba_split_conv1d_scan_combined",
    "rms_norm_fn",
    "rmsnorm_fn",
    "selective_scan_fn",
    "selective_state_update",
]
