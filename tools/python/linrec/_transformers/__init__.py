"""Swaps the functions that transformers' mixers look up at each call."""

import importlib
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import transformers

from .._native import Error, UnsupportedError
from . import layers, norms

_Table = dict[str, Callable[..., Any]]

_CONV: _Table = {
    "causal_conv1d_fn": layers.convolve,
    "causal_conv1d_update": layers.convolve_step,
}
_MAMBA: _Table = {
    **_CONV,
    "mamba_inner_fn": layers.unfused,
    "mamba_selective_scan": layers.mamba_scan,
    "mamba_selective_state_update": layers.mamba_step,
}
_MAMBA2: _Table = {
    **_CONV,
    "mamba2_split_conv1d_scan_combined": layers.unfused,
    "mamba2_chunk_scan": layers.mamba2_scan,
    "mamba2_selective_state_update": layers.mamba_step,
}
_DELTA: _Table = {
    **_CONV,
    "torch_chunk_gated_delta_rule": layers.delta_rule,
    "torch_recurrent_gated_delta_rule": layers.delta_rule_step,
}

FAMILIES: dict[str, _Table] = {
    "bamba": {**_MAMBA2, "BambaRMSNormGated.forward": norms.mamba2},
    "falcon_h1": {**_MAMBA2, "FalconH1RMSNormGated.forward": norms.falcon_h1},
    "falcon_mamba": _MAMBA,
    "granitemoehybrid": {**_MAMBA2, "GraniteMoeHybridRMSNormGated.forward": norms.mamba2},
    "jamba": _MAMBA,
    "lfm2": _CONV,
    "mamba": _MAMBA,
    "mamba2": {**_MAMBA2, "MambaRMSNormGated.forward": norms.mamba2},
    "nemotron_h": {**_MAMBA2, "Zamba2RMSNormGated.forward": norms.zamba2},
    "olmo_hybrid": {**_DELTA, "OlmoHybridRMSNormGated.forward": norms.qwen},
    "qwen3_5": {**_DELTA, "Qwen3_5RMSNormGated.forward": norms.qwen},
    "qwen3_5_moe": {**_DELTA, "Qwen3_5MoeRMSNormGated.forward": norms.qwen},
    "qwen3_next": {**_DELTA, "Qwen3NextRMSNormGated.forward": norms.qwen},
    "rwkv": {"rwkv_linear_attention": layers.rwkv},
}

# For each family that is patched, what was replaced: its owner, its name and itself.
_replaced: dict[str, list[tuple[Any, str, Any]]] = {}


def _positional(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]


def _find(family: str) -> list[tuple[Any, str, Any]]:
    """What the family's table replaces, if this transformers has it all in the form we know."""
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    found = []
    for path, ours in FAMILIES[family].items():
        holder, _, name = path.rpartition(".")
        owner = getattr(module, holder) if holder else module
        original, known = getattr(owner, name), _positional(ours)
        if _positional(original)[: len(known)] != known:
            raise AttributeError(f"{path} takes {', '.join(_positional(original))}")
        found.append((owner, name, original))
    return found


def _or_else(ours: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    def patched(*args: Any, **kwargs: Any) -> Any:
        try:
            return ours(*args, **kwargs)
        except UnsupportedError:
            pass
        return original(*args, **kwargs)

    return patched


def patch() -> list[str]:
    faults = []
    for family, table in FAMILIES.items():
        if family in _replaced:
            continue
        try:
            _replaced[family] = _find(family)
        except (ImportError, AttributeError) as fault:
            faults.append(f"{family} ({fault})")
            continue
        for (owner, name, original), ours in zip(_replaced[family], table.values(), strict=True):
            setattr(owner, name, _or_else(ours, original))
    if faults:
        message = (
            f"linrec was written for transformers 5.17, and cannot patch these families of "
            f"{transformers.__version__}: {'; '.join(faults)}"
        )
        if not _replaced:
            raise Error(message)
        warnings.warn(message, stacklevel=3)
    return sorted(_replaced)


def unpatch() -> None:
    while _replaced:
        for owner, name, original in _replaced.popitem()[1]:
            setattr(owner, name, original)
