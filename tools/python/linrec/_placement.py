"""Where one rank's tokens lie among the sequences of a context-parallel call."""

import functools
import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, distributed

from ._native import ArgumentError

# Later versions of PyTorch have renamed it, and warn of the old name.
_all_gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)


@dataclass(frozen=True)
class Placement:
    offsets: list[int] | None
    """Those of the sequences that have tokens here, within this rank's time. None: batch rows."""
    earlier: list[int]
    """The ranks before this one that have tokens of its first sequence."""
    later: list[int]
    """The ranks after this one that have tokens of its last sequence."""
    lengths: Sequence[int]
    """Each rank's tokens."""
    is_cut: bool
    """Some sequence spans ranks. Otherwise there is nothing to exchange."""

    @property
    def first(self) -> slice:
        return slice(None) if self.offsets is None else slice(*self.offsets[:2])

    @property
    def last(self) -> slice:
        return slice(None) if self.offsets is None else slice(*self.offsets[-2:])


@functools.lru_cache(16)
def place(name: str, offsets: Sequence[int] | None, lengths: Sequence[int], rank: int) -> Placement:
    starts = [0, *accumulate(lengths)]
    bounds = [0, starts[-1]] if offsets is None else list(offsets)
    if bounds != sorted(bounds) or not bounds or bounds[0] < 0 or bounds[-1] > starts[-1]:
        raise ArgumentError(
            f"{name}: seq_offsets must not decrease, and must lie within the {starts[-1]} tokens "
            f"of all ranks, which have {list(lengths)}"
        )

    def sequence_across(token: int) -> tuple[int, int]:
        """The bounds of the sequence that has tokens on both sides of this place, if any."""
        after = bisect_left(bounds, token)
        spans = 0 < after < len(bounds) and bounds[after] != token
        return (bounds[after - 1], bounds[after]) if spans else (token, token)

    def ranks_within(begin: int, end: int) -> list[int]:
        return [r for r, n in enumerate(lengths) if max(starts[r], begin) < min(starts[r] + n, end)]

    begin, end = starts[rank : rank + 2]
    inside = bounds[max(bisect_right(bounds, begin) - 1, 0) : bisect_left(bounds, end) + 1]
    own = sorted({min(max(bound, begin), end) - begin for bound in inside}) or [0]
    return Placement(
        None if offsets is None else own,
        ranks_within(sequence_across(begin)[0], begin) if begin < end else [],
        ranks_within(end, sequence_across(end)[1]) if begin < end else [],
        lengths,
        any(sequence_across(start) != (start, start) for start in starts),
    )


def gather(own: Tensor, group: Any) -> Tensor:
    """Every rank's tensor, stacked."""
    ranks = distributed.get_world_size(group)
    stacked = own.new_empty((ranks, *own.shape))
    _all_gather(stacked.view(-1), own.view(-1), group)
    return stacked


@functools.lru_cache(64)
def _message(tokens: int, facts: tuple[Hashable, ...], device: torch.device) -> Tensor:
    digests = [hashlib.sha256(repr(fact).encode()).digest()[:7] for fact in facts]
    with torch.inference_mode(False):
        return torch.tensor(
            [tokens, *(int.from_bytes(d, "little") for d in digests)], device=device
        )


def agree(
    name: str, group: Any, device: torch.device, tokens: int | None, facts: dict[str, Hashable]
) -> tuple[int, ...]:
    """Returns each rank's tokens. Every rank raises if one has None, or if their facts differ.

    The message has the same size whatever a rank was given, so this exchange cannot hang.
    """
    own = _message(-1 if tokens is None else tokens, tuple(facts.values()), device)
    lengths, *digests = zip(*gather(own, group).tolist(), strict=True)
    if -1 in lengths:
        raise ArgumentError(f"{name}: rank {lengths.index(-1)} has refused its arguments")
    for (subject, fact), of_rank in zip(facts.items(), digests, strict=True):
        if len(set(of_rank)) > 1:
            other = next(rank for rank, digest in enumerate(of_rank) if digest != of_rank[0])
            raise ArgumentError(
                f"{name}: ranks 0 and {other} disagree about {subject}; this rank has {fact}"
            )
    return tuple(lengths)
