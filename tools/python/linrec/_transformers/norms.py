"""The forward passes of the gated norms. Each gives the type that transformers' does."""

from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..compat._common import widest
from .rows import SILU


def other_gate(layer: Any) -> str | None:
    activation = getattr(layer, "activation", "silu")
    known = activation in (*SILU, "sigmoid")
    return None if known else f"its gate is {activation}, and linrec's is silu or sigmoid"


def options(layer: Any) -> dict[str, Any]:
    sigmoid = getattr(layer, "activation", "silu") == "sigmoid"
    return {"eps": layer.variance_epsilon, "gate_sigmoid": sigmoid}


def can_be_fused(layer: Any) -> bool:
    """Whether nothing would notice if this norm were not called."""
    module = torch.nn.modules.module
    hooks = layer._forward_hooks or layer._forward_pre_hooks
    hooks = hooks or module._global_forward_hooks or module._global_forward_pre_hooks
    own = type(layer).__module__.startswith("transformers.models.")
    replaced = "forward" in vars(layer) or not hasattr(type(layer).forward, "linrec_wrapper")
    return own and not (hooks or replaced or other_gate(layer))


def _normalise(layer: Any, x: Tensor, gate: Tensor | None, width: int, gate_first: bool) -> Tensor:
    weight = layer.weight.view(-1, width)
    rows, gates = widest(x, gate)
    rows = rows.reshape(1, -1, *weight.shape)
    gates = None if gates is None else gates.reshape(rows.shape)
    rest = {"gate_first": gate_first, **options(layer)}
    out: Tensor = ops.rms_norm(x=rows, gate=gates, weight=weight, **rest)
    return out.view(x.shape)


def norm_then_gate(layer: Any, x: Tensor, gate: Tensor) -> Tensor:
    """The delta rule's, over one head."""
    return _normalise(layer, x, gate, x.shape[-1], False).to(x.dtype)


def gate_then_norm(layer: Any, x: Tensor, gate: Tensor | None = None) -> Tensor:
    """Mamba-2's. Some versions group it, and Falcon-H1's has an option for the other order."""
    if hasattr(layer, "norm_before_gate"):
        width = x.shape[-1] // layer.n_groups
        return _normalise(layer, x, gate, width, not layer.norm_before_gate).to(x.dtype)
    out = _normalise(layer, x, gate, getattr(layer, "group_size", x.shape[-1]), True)
    return out.to(torch.promote_types(x.dtype, layer.weight.dtype))
