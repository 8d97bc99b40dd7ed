"""What several of the interfaces need: types, activations and packed rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._native import ArgumentError
from .._schema import NEARLY_ZERO


def widest(*tensors: Tensor | None) -> list[Any]:
    """The tensors in one type that holds them all."""
    types = [tensor.dtype for tensor in tensors if tensor is not None]
    dtype = types[0]
    for other in types[1:]:
        dtype = dtype if other == dtype else torch.promote_types(dtype, other)
    return [t if t is None or t.dtype == dtype else t.to(dtype) for t in tensors]


def literally(number: float | None) -> float | None:
    """Other packages take a scale or a limit of 0, which the ops refuse."""
    return NEARLY_ZERO if number == 0 else number


def is_silu(activation: str | None) -> bool:
    if activation is not None and str(activation).strip().lower() not in ("silu", "swish"):
        raise ArgumentError(f"activation is {activation!r}, but must be None, 'silu' or 'swish'")
    return activation is not None


def check_rank(name: str, tensor: Tensor, *layouts: str) -> None:
    """Refuses a tensor that has none of the layouts, such as "batch, channels"."""
    if all(tensor.dim() != layout.count(",") + 1 for layout in layouts):
        wanted = " or ".join(f"[{layout}]" for layout in layouts)
        raise ArgumentError(f"{name} is {list(tensor.shape)}, but must be {wanted}")


class Packing(NamedTuple):
    """The sequences of batch rows that are laid end to end."""

    offsets: Tensor
    batch: int
    time: int

    @staticmethod
    def of(seq_idx: Tensor, batch: int, time: int) -> "Packing":
        """A sequence ends where `seq_idx` changes. Counting them waits for the device."""
        if seq_idx.shape != (batch, time):
            raise ArgumentError(f"seq_idx is {list(seq_idx.shape)}, but must be [{batch}, {time}]")
        starts = torch.ones(batch * time + 1, dtype=torch.bool, device=seq_idx.device)
        starts[:-1].view(batch, time)[:, 1:] = seq_idx[:, 1:] != seq_idx[:, :-1]
        return Packing(starts.nonzero().flatten(), batch, time)

    def join(self, tokens: Tensor | None) -> Tensor | None:
        return None if tokens is None else tokens.flatten(0, 1).unsqueeze(0)

    def split(self, tokens: Tensor) -> Tensor:
        return tokens.view(self.batch, self.time, *tokens.shape[2:])

    def first_slots(self) -> Tensor:
        """For each sequence, the row that it starts, or -1."""
        starts = self.offsets[:-1]
        if self.batch == 1:  # whatever the offsets are, empty sequences and padding included
            return -torch.arange(starts.shape[0], device=starts.device).sign()
        return torch.where(starts % self.time == 0, starts // self.time, -1)

    def last_slots(self) -> Tensor:
        """For each sequence, the row that it ends, or -1."""
        if self.batch == 1:
            return self.first_slots().flip(0)
        ends = self.offsets[1:]
        return torch.where(ends % self.time == 0, ends // self.time - 1, -1)


def run_rows(
    op: Callable[..., Any],
    packing: Packing | None,
    tokens: dict[str, Tensor | None],
    initial: Tensor | None,
    final: Tensor | None,
    **rest: Any,
) -> Any:
    """Runs an op whose states have a row for each batch row, however that is packed."""
    if packing is None or packing.time == 0:
        return op(**tokens, state_in=initial, state_out=final, **rest)
    out = op(
        **{name: packing.join(tensor) for name, tensor in tokens.items()},
        state_in=initial,
        state_out=final,
        seq_offsets=packing.offsets,
        slots_in=None if initial is None else packing.first_slots(),
        slots_out=None if final is None else packing.last_slots(),
        **rest,
    )
    return packing.split(out)
