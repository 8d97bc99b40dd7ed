"""The functions of mamba_ssm 2.3, for Mamba and Mamba-2."""

from ._mamba1 import mamba_inner_fn, selective_scan_fn
from ._mamba2 import mamba_chunk_scan_combined, mamba_split_conv1d_scan_combined
from ._mamba_step import selective_state_update

__all__ = [
    "mamba_chunk_scan_combined",
    "mamba_inner_fn",
    "mamba_split_conv1d_scan_combined",
    "selective_scan_fn",
    "selective_state_update",
]
