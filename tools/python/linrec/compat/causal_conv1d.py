"""The functions of the causal-conv1d package. `activation` is None, "silu" or "swish"."""

from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._native import ArgumentError
from ._common import Packing, check_rank, is_silu, last_inputs, run_rows


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """x is [batch, channels, L], and the states [batch, channels, width - 1].

    `seq_idx` [batch, L] numbers each token's sequence; a negative number is padding, and gives 0.
    Returns the output in x's memory order, or (output, final_states).
    """
    check_rank("x", x, "batch, channels, L")
    check_rank("weight", weight, "channels, width")
    batch, channels, time = x.shape
    final = final_states_out if return_final_states else None
    if return_final_states and final is None:
        final = x.new_empty((batch, weight.shape[1] - 1, channels)).mT
    packing = None if seq_idx is None else Packing.of(seq_idx, batch, time)
    rest = {"weight": weight, "bias": bias, "silu": is_silu(activation)}
    out = run_rows(ops.causal_conv, packing, {"x": x.mT}, initial_states, final, **rest)
    if seq_idx is not None:
        out = torch.where(seq_idx.unsqueeze(2) < 0, 0, out)
        out = out.mT.contiguous().mT if x.stride(2) == 1 else out.contiguous()
    return (out.mT, final) if return_final_states else out.mT


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Any:
    """Continues from `conv_state` [slots, channels, at least width - 1], and updates it in place.

    x is [batch, channels] or [batch, channels, L]. With `cache_seqlens` [batch] the state is a
    ring, written from that column on. A negative index gives 0, and leaves the states alone.
    """
    check_rank("x", x, "batch, channels", "batch, channels, L")
    check_rank("conv_state", conv_state, "slots, channels, columns")
    check_rank("weight", weight, "channels, width")
    tokens = x.unsqueeze(1) if x.dim() == 2 else x.mT
    slots, kept = conv_state_indices, weight.shape[1] - 1
    if conv_state.shape[2] < kept:
        raise ArgumentError(f"conv_state has {conv_state.shape[2]} columns, but needs {kept}")
    common: Any = {"x": tokens, "weight": weight, "bias": bias, "silu": is_silu(activation)}

    if conv_state.shape[2] == kept and cache_seqlens is None:
        out = ops.causal_conv(
            **common, state_in=conv_state, state_out=conv_state, slots_in=slots, slots_out=slots
        )
    else:
        rows = conv_state if slots is None else conv_state[slots.clamp(min=0)]
        history, updated = _advance(rows, tokens.mT.to(rows.dtype), kept, cache_seqlens)
        out = ops.causal_conv(**common, state_in=history)
        _store(conv_state, slots, rows, updated)
    if slots is not None:
        out = torch.where(slots.view(-1, 1, 1) < 0, 0, out)
    return out.squeeze(1) if x.dim() == 2 else out.mT


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """The last tokens of each sequence in x [tokens, channels], after zeros where it is shorter.

    The result is [sequences, channels, state_len].
    """
    check_rank("x", x, "tokens, channels")
    return last_inputs(x.unsqueeze(0), state_len, cu_seqlens)


def _advance(rows: Tensor, x: Tensor, kept: int, positions: Tensor | None) -> tuple[Tensor, Tensor]:
    """The last `kept` inputs in the rows of a state, and those rows with x taken in."""
    if rows.shape[:2] != x.shape[:2]:
        raise ArgumentError(f"conv_state gives {list(rows.shape)} for an x of {list(x.shape)}")
    columns, time = rows.shape[2], x.shape[2]
    if positions is None:
        return rows[..., columns - kept :], torch.cat([rows, x], 2)[..., time:]

    def ring(begin: int, end: int) -> Tensor:
        places = (positions.view(-1, 1, 1) + torch.arange(begin, end, device=x.device)) % columns
        return places.expand(-1, x.shape[1], -1)

    first = max(time - columns, 0)
    return rows.gather(2, ring(-kept, 0)), rows.scatter(2, ring(first, time), x[..., first:])


def _store(pool: Tensor, slots: Tensor | None, old: Tensor, new: Tensor) -> None:
    if slots is None:
        pool.copy_(new)
        return
    # To drop the negative slots would wait for the device. Each repeats another's store instead.
    used = slots >= 0
    source = torch.where(used, torch.arange(len(slots), device=slots.device), slots.argmax())
    pool[slots[source].clamp(min=0)] = torch.where(used.view(-1, 1, 1), new, old)[source]
