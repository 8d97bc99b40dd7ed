"""How the layers of `trtllm` are shared out among tensor-parallel ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from .._native import ArgumentError, Error


def quotient(name: str, value: int, divisor_name: str, divisor: int) -> int:
    if value < 1 or divisor < 1 or value % divisor:
        raise ArgumentError(f"{name} is {value}, not a multiple of {divisor_name}, {divisor}")
    return value // divisor


@dataclass(frozen=True)
class Section:
    """What one rank has of a part of an axis."""

    size: int
    repeated: bool = False
    """Every rank has the whole part."""


@dataclass(frozen=True)
class Rank:
    count: int
    index: int

    @staticmethod
    def of(config: Any) -> "Rank":
        mapping = getattr(config, "mapping", None)
        rank = Rank(getattr(mapping, "tp_size", 1), getattr(mapping, "tp_rank", 0))
        if not 0 <= rank.index < rank.count:
            raise ArgumentError(f"tp_rank is {rank.index}, but tp_size is {rank.count}")
        return rank

    def share(self, name: str, whole: int) -> int:
        return quotient(name, whole, "tp_size", self.count)

    def share_groups(self, name: str, groups: int) -> int:
        """Several groups are shared out, and a single one spans the ranks."""
        return 1 if groups == 1 else self.share(name, groups)

    def indices(self, sections: Sequence[Section]) -> tuple[Tensor, int]:
        """This rank's indices along a whole axis, and the length of that."""
        own, whole = [], 0
        for section in sections:
            first = whole + (0 if section.repeated else self.index * section.size)
            own.append(torch.arange(first, first + section.size, device="cpu"))
            whole += section.size * (1 if section.repeated else self.count)
        return torch.cat(own), whole

    def cut(
        self, weights: dict[str, Any], key: str, axis: int, sections: Sequence[Section]
    ) -> None:
        """Cuts a whole weight down to this rank's `sections`. One of any other size stays."""
        own, whole = self.indices(sections)
        if self.count > 1 and key in weights and weights[key].shape[axis : axis + 1] == (whole,):
            weights[key] = weights[key].index_select(axis, own.to(weights[key].device))

    def check_group(self, process_group: Any) -> None:
        if self.count == 1:
            return
        found = distributed.get_world_size(process_group) if distributed.is_initialized() else 0
        if found != self.count:
            raise Error(f"tp_size is {self.count}, but the process group has {found} ranks")
