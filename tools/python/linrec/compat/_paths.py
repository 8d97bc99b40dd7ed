"""Where the original packages keep the names that linrec has."""

from typing import NamedTuple


class Package(NamedTuple):
    version: str
    """The release whose interface linrec follows."""
    distributions: tuple[str, ...]
    modules: dict[str, str]
    """The names in each module. `theirs=ours` gives one that linrec spells differently."""


_SCAN = "selective_scan_fn mamba_inner_fn"
_GATED_CHUNK = "chunk_gated_delta_rule chunk_gdn"
_GATED_STEPS = "fused_recurrent_gated_delta_rule fused_recurrent_gdn"
_RWKV7_STEPS = "fused_recurrent_rwkv7 fused_mul_recurrent_rwkv7"
_PLAIN_RECURRENCES = ("delta_rule", "gla", "kda", "rwkv6", "simple_gla")
_CONVOLUTION = "ShortConvolution causal_conv1d"
_PADDING = "get_unpad_data index_first_axis index_put_first_axis pad_input unpad_input"


def _pair(name: str) -> str:
    return f"chunk_{name} fused_recurrent_{name}"


# Each is served by the module of linrec.compat that has its name.
PACKAGES = {
    "causal_conv1d": Package(
        "1.7.0",
        ("causal-conv1d",),
        {
            "": "causal_conv1d_fn causal_conv1d_update",
            "causal_conv1d_interface": "causal_conv1d_fn causal_conv1d_update",
            "causal_conv1d_varlen": "causal_conv1d_varlen_states",
        },
    ),
    "fla": Package(
        "0.6.2",
        ("flash-linear-attention", "fla-core"),
        {
            "layers.utils": f"{_PADDING} unpad_hidden_states repad_hidden_states"
            " get_unpad_indices_and_cu get_layer_cache update_layer_cache",
            "modules": "ShortConvolution FusedRMSNormGated RMSNorm",
            "modules.causal_conv1d": _CONVOLUTION,
            "modules.norm": "FusedRMSNormGated RMSNorm",
            "modules.norm.fused_norm_gate": "FusedRMSNormGated",
            "modules.norm.layernorm": "RMSNorm",
            # Published models were written for the releases that had these four.
            "modules.conv": _CONVOLUTION,
            "modules.convolution": _CONVOLUTION,
            "modules.fused_norm_gate": "FusedRMSNormGated",
            "modules.layernorm": "RMSNorm",
            "ops": " ".join(map(_pair, (*_PLAIN_RECURRENCES, "gated_delta_rule", "gdn", "rwkv7"))),
            **{f"ops.{name}": _pair(name) for name in _PLAIN_RECURRENCES},
            **{
                f"ops.{name}.{form}": f"{form}_{name}"
                for name in _PLAIN_RECURRENCES
                for form in ("chunk", "fused_recurrent")
            },
            "ops.gated_delta_rule": f"{_GATED_CHUNK} {_GATED_STEPS}",
            "ops.gated_delta_rule.chunk": _GATED_CHUNK,
            "ops.gated_delta_rule.fused_recurrent": _GATED_STEPS,
            "ops.kda.gate": "fused_kda_gate",
            "ops.rwkv7": f"chunk_rwkv7 {_RWKV7_STEPS}",
            "ops.rwkv7.chunk": "chunk_rwkv7",
            "ops.rwkv7.fused_recurrent": _RWKV7_STEPS,
            "ops.utils.index": "prepare_lens_from_mask prepare_cu_seqlens_from_mask",
            "ops.utils.padding": _PADDING,
            "utils": "tensor_cache",
        },
    ),
    "mamba_ssm": Package(
        "2.3.2",
        ("mamba-ssm",),
        {
            "": f"Mamba Mamba2 {_SCAN}",
            "modules.block": "Block",
            "modules.mamba2": "Mamba2",
            "modules.mamba_simple": "Mamba",
            "ops.selective_scan_interface": f"{_SCAN} selective_scan_ref=selective_scan_fn",
            "ops.triton.layer_norm": "RMSNorm layer_norm_fn rms_norm_fn",
            "ops.triton.layernorm": "RMSNorm layer_norm_fn rms_norm_fn",  # its path in version 1
            "ops.triton.layernorm_gated": "RMSNorm=RMSNormGated rmsnorm_fn layernorm_fn",
            "ops.triton.selective_state_update": "selective_state_update",
            "ops.triton.ssd_combined": "mamba_chunk_scan_combined mamba_split_conv1d_scan_combined",
            "utils.generation": "InferenceParams",
        },
    ),
}


def has_module(name: str) -> bool:
    """Whether a full name is one of the modules above, or a package on the way to one."""
    package = name.partition(".")[0]
    return any(f"{package}.{path}.".startswith(f"{name}.") for path in PACKAGES[package].modules)
