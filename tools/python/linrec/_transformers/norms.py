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
    hooks = hooks or layer._backward_hooks or layer._backward_pre_hooks
    hooks = hooks or module._global_forward_hooks or module._global_forward_pre_hooks
    hooks = hooks or module._global_backward_hooks or module._global_backward_pre_hooks
    own = type(layer).__module__.startswith("transformers.models.")
    replaced = "forward" in vars(layer) or not hasattr(type(layer).forward, "linrec_wrapper")
    return own and not (hooks or replaced or other_gate(layer))


def normalise(x: Tensor, gate: Tensor | None, weight: Tensor, width: int, **rest: Any) -> Tensor:
    weight = weight.view(-1, width)
    rows, gates = widest(x, gate)
    rows = rows.reshape(1, -1, *weight.shape)
    gates = None if gates is None else gates.reshape(rows.shape)
    out: Tensor = ops.rms_norm(x=rows, gate=gates, weight=weight, **rest)
    return out.view(x.shape)


def norm_then_gate(layer: Any, x: Tensor, gate: Tensor) -> Tensor:
    """The delta rule's, over one head."""
    return normalise(x, gate, layer.weight, x.shape[-1], **options(layer)).to(x.dtype)


def mamba2_options(layer: Any, channels: int) -> dict[str, Any]:
    """Some versions group the norm, and Falcon-H1's has an option for the other order."""
    if hasattr(layer, "norm_before_gate"):
        width, gate_first = channels // layer.n_groups, not layer.norm_before_gate
    else:
        width, gate_first = getattr(layer, "group_size", channels), True
    return {"width": width, "gate_first": gate_first, **options(layer)}


def gate_then_norm(layer: Any, x: Tensor, gate: Tensor | None = None) -> Tensor:
    """Mamba-2's."""
    out = normalise(x, gate, layer.weight, **mamba2_options(layer, x.shape[-1]))
    keeps_type = hasattr(layer, "norm_before_gate")
    return out.to(x.dtype if keeps_type else torch.promote_types(x.dtype, layer.weight.dtype))
