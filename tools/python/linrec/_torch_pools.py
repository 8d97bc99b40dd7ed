"""Slots in PyTorch's own ops, for autograd and the compiler.

Each function touches one row of the pool for each slot, and none waits for the device. A slot
outside the pool names no row.
"""

from typing import Any

import torch
from torch import Tensor

from . import _torch
from ._native import ArgumentError
from ._schema import OPS


def check(name: str, slots: Tensor, rows: int, stores: bool) -> None:
    """Has the library judge slots that it will not see, by a call on no tokens."""
    op, side = OPS["causal_conv"], "out" if stores else "in"
    values: list[Any] = [0 if i in op.options else None for i in range(len(op.fields))]
    given = {"x": (slots.shape[0], 0, 1), "weight": (1, 2), f"state_{side}": (rows, 1, 1)}
    if not stores:  # or the call would have nothing to write, and so would not run
        given["state_out"] = (slots.shape[0], 1, 1)
    for field, shape in given.items():
        values[op.position[field]] = slots.new_empty(shape, dtype=torch.float32)
    values[op.position[f"slots_{side}"]] = slots
    try:
        _torch.forward(op, values, False, None)
    except ArgumentError as error:
        raise ArgumentError(name + str(error).removeprefix(op.name)) from None


def _by_row(flags: Tensor, pool: Tensor) -> Tensor:
    return flags.view(-1, *[1] * (pool.dim() - 1))


def _rows_of(slots: Tensor, pool: Tensor) -> tuple[Tensor, Tensor]:
    """Each slot's row, or row 0 if it has none, and whether it has one."""
    named = (slots >= 0) & (slots < pool.shape[0])
    return torch.where(named, slots, 0).long(), named


def gather(pool: Tensor, slots: Tensor) -> Tensor:
    """The rows that the slots name, and zeros for the others."""
    if pool.shape[0] == 0:
        return pool.new_zeros((slots.shape[0], *pool.shape[1:]))
    rows, named = _rows_of(slots, pool)
    return torch.where(_by_row(named, pool), pool[rows], 0)


def scatter(pool: Tensor, slots: Tensor, states: Tensor) -> None:
    """Stores each state in the row that its slot names."""
    if pool.shape[0] == 0 or slots.shape[0] == 0:
        return
    rows, named = _rows_of(slots, pool)
    stored = torch.where(_by_row(named, pool), states.to(pool.dtype), pool[rows])
    # To drop the slots without a row would wait for the device. Each repeats the store of a slot
    # that has one instead, and is detached so that the row's gradient counts once.
    own = torch.arange(slots.shape[0], device=slots.device)
    source = torch.where(named, own, named.int().argmax())
    repeated = torch.where(_by_row(source == own, pool), stored, stored.detach()[source])
    pool[rows[source]] = repeated
