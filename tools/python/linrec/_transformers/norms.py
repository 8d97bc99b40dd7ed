"""`forward` for each kind of gated norm. Each gives the type that the original does."""

from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..compat._common import literally, widest
from .support import require


def _norm(module: Any, x: Tensor, gate: Tensor | None, groups: int, gate_first: bool) -> Any:
    require(x, gate, module.weight)
    weight = module.weight.view(groups, -1)
    rows, gates = widest(x, gate)
    rows = rows.reshape(1, -1, *weight.shape)
    gates = None if gates is None else gates.reshape(rows.shape)
    eps = literally(module.variance_epsilon)
    out = ops.rms_norm(x=rows, gate=gates, weight=weight, eps=eps, gate_first=gate_first)
    return out.view(x.shape)


def mamba2(self: Any, hidden_states: Tensor, gate: Tensor | None = None) -> Any:
    dtype = torch.promote_types(hidden_states.dtype, self.weight.dtype)
    return _norm(self, hidden_states, gate, 1, True).to(dtype)


def zamba2(self: Any, hidden_states: Tensor, gate: Tensor | None = None) -> Any:
    dtype = torch.promote_types(hidden_states.dtype, self.weight.dtype)
    groups = hidden_states.shape[-1] // self.group_size
    return _norm(self, hidden_states, gate, groups, True).to(dtype)


def falcon_h1(self: Any, hidden_states: Tensor, gate: Tensor | None = None) -> Any:
    """The original drops a time axis of 1, and so cannot decode a batch. This keeps it."""
    out = _norm(self, hidden_states, gate, self.n_groups, not self.norm_before_gate)
    return out.to(hidden_states.dtype)


def qwen(self: Any, hidden_states: Tensor, gate: Tensor) -> Any:
    require(hidden_states, activation=getattr(self, "activation", "silu"))
    return _norm(self, hidden_states, gate, 1, False).to(hidden_states.dtype)
