"""One call of an op, with the conventions that all of flash-linear-attention's recurrences share.

q and k are [batch, time, key_heads, K] and v [batch, time, heads, V]. States are
[sequences, heads, K, V], or [..., V, K] with `state_v_first`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._native import ArgumentError
from ._common import check_options, check_rank, literally, widest

Result = tuple[Tensor, Tensor | None]
"""The output in v's type, and the final states in f32 or None."""


class States(NamedTuple):
    initial: Tensor | None
    with_final: bool
    offsets: Tensor | None
    v_first: bool = False


def call(
    op: Callable[..., Tensor],
    activations: dict[str, Tensor],
    scale: float | None,
    states: States,
    options: dict[str, Any],
    **rest: Any,
) -> Result:
    """`options` are the caller's other keywords, and `rest` are the op's."""
    (initial, with_final, offsets, v_first), options = states, dict(options)
    v_first = options.pop("transpose_state_layout", False) or v_first
    check_options(op.__name__, options)
    k, v = activations["k"], activations["v"]
    check_rank("v", v, "batch, time, heads, V")
    sequences = v.shape[0] if offsets is None else offsets.numel() - 1
    if initial is not None and initial.shape[:1] != (sequences,):
        raise ArgumentError(f"initial_state is {list(initial.shape)} for {sequences} sequences")
    final = None
    if with_final:
        sizes = (v.shape[3], k.shape[-1]) if v_first else (k.shape[-1], v.shape[3])
        final = v.new_empty((sequences, v.shape[2], *sizes), dtype=torch.float32)

    out = op(
        **dict(zip(activations, widest(*activations.values()), strict=True)),
        **rest,
        state_in=initial.mT if v_first and initial is not None else initial,
        state_out=final.mT if v_first and final is not None else final,
        seq_offsets=offsets,
        scale=literally(scale),
    )
    return out.to(v.dtype), final
