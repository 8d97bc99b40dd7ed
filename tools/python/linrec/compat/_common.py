"""What several of the interfaces need: types, options, activations and packed rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._native import ArgumentError
from .._schema import NEARLY_ZERO

_ONLY_TUNE = (
    "backend",
    "chunk_indices",
    "chunk_size",
    "cu_seqlens_cpu",
    "disable_recompute",
    "lower_bound",
    "max_num_seqs",
    "safe_gate",
    "use_fast_conv1d",
    "use_graph",
)
_REFUSED_IF_SET = ("gv", "reverse", "head_first", "cp_context", "return_intermediate_states")


def check_options(function: str, options: dict[str, Any]) -> None:
    """Refuses any further option of fla's that would change the result."""
    for name, value in options.items():
        unset = name in _REFUSED_IF_SET and (value is None or value is False)
        if not unset and name not in _ONLY_TUNE:
            raise ArgumentError(f"linrec's {function} has no option {name}")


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


def literal_floor(floor: float | None) -> float | None:
    """For other packages a floor of 0 means no decay, and for the ops the other form of gate."""
    return -NEARLY_ZERO if floor == 0 else floor


def is_silu(activation: str | None) -> bool:
    if activation is not None and str(activation).strip().lower() not in ("silu", "swish"):
        raise ArgumentError(f"activation is {activation!r}, but must be None, 'silu' or 'swish'")
    return activation is not None


def check_rank(name: str, tensor: Tensor, *layouts: str) -> None:
    """Refuses a tensor that has none of the layouts, such as "batch, channels"."""
    if all(tensor.dim() != layout.count(",") + 1 for layout in layouts):
        wanted = " or ".join(f"[{layout}]" for layout in layouts)
        raise ArgumentError(f"{name} is {list(tensor.shape)}, but must be {wanted}")


def read_offsets(offsets: Tensor, time: int, fewest: int = 1) -> list[int]:
    """The entries of `cu_seqlens`, which must rise within the tokens. This waits for the device."""
    ends = offsets.tolist()
    if len(ends) < fewest or ends != sorted(ends) or ends[0] < 0 or ends[-1] > time:
        raise ArgumentError(f"cu_seqlens is {ends}, but must rise within 0 to {time}")
    return ends


def check_offsets(offsets: Tensor, batch: int, time: int) -> None:
    """Refuses a bad `cu_seqlens`. Its values are read only if that does not wait for a device."""
    if offsets.dim() != 1 or not offsets.numel() or batch != 1:
        raise ArgumentError("cu_seqlens must be [sequences + 1], and needs a batch of 1")
    if offsets.is_cpu and not torch.compiler.is_compiling():
        read_offsets(offsets, time)


def last_inputs(
    x: Tensor, columns: int, offsets: Tensor | None = None, before: Tensor | None = None
) -> Tensor:
    """The last tokens of each sequence of x [batch, time, channels], as a convolution's state.

    A sequence that is too short is preceded by the end of its row of `before`, or else by zeros.
    """
    batch, time, channels = x.shape
    if offsets is not None:
        check_offsets(offsets, batch, time)
    count = batch if offsets is None else offsets.numel() - 1
    earlier = x.new_zeros((count, columns, channels)) if before is None else before.mT.to(x.dtype)
    if not time:
        return earlier.clone().mT
    if offsets is None:
        return torch.cat([earlier[:, time:], x[:, max(time - columns, 0) :]], 1).mT
    begins, ends = offsets.long()[:-1, None], offsets.long()[1:, None]
    within = ends - begins + torch.arange(-columns, 0, device=x.device)  # negative before the start
    old = earlier.take_along_dim((columns + within.clamp(max=-1)).unsqueeze(2), 1)
    return torch.where(within.unsqueeze(2) < 0, old, x[0, (begins + within).clamp(min=0)]).mT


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
