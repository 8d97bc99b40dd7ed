"""The order of the arguments of `torch.ops.linrec`.

An exported program passes its arguments by position, so a signature may only grow at its end. It
takes the fields that the op had in its first release, then two arguments of its own, and then any
later fields, with defaults.
"""

from collections.abc import Sequence
from typing import Any

from ._schema import NUMBER, OPTION, OPTIONAL, Op

# How many fields each op had when it was first released. These numbers never change.
FIRST_FIELDS = {
    "gated_delta": 14,
    "selective_scan": 15,
    "wkv4": 10,
    "token_shift": 9,
    "ssd": 18,
    "causal_conv": 10,
    "rms_norm": 6,
    "linear": 4,
    "mamba2": 27,
    "gated_delta_mixer": 31,
    "gated_linear": 21,
}


class Signature:
    def __init__(self, op: Op, positions: list[int], own: str) -> None:
        """`positions` are the fields that it takes, and `own` declares its own two arguments."""
        self.op = op
        self.own = own
        self.first = [i for i in positions if i < FIRST_FIELDS[op.name]]
        self.later = positions[len(self.first) :]
        # The field of each argument, or None for its own two.
        self.fields: list[int | None] = [*self.first, None, None, *self.later]

    def _declare(self, i: int) -> str:
        field = self.op.fields[i]
        if field.role & OPTION:
            return f"{'float' if field.type == NUMBER else 'int'} {field.name}"
        if i in self.op.states_out:
            return f"Tensor(a{i}!) {field.name}"
        if i in self.op.written:
            return f"Tensor(a{i}!)? {field.name}"
        return f"Tensor{'?' if field.role & OPTIONAL else ''} {field.name}"

    def _default(self, i: int) -> int | None:
        return 0 if self.op.fields[i].role & OPTION else None

    def schema(self, result: str) -> str:
        later = [f"{self._declare(i)}={self._default(i)}" for i in self.later]
        return f"({', '.join([*map(self._declare, self.first), self.own, *later])}) -> {result}"

    def arguments(self, values: Sequence[Any], *own: Any) -> list[Any]:
        return [*[values[i] for i in self.first], *own, *[values[i] for i in self.later]]

    def values(self, arguments: Sequence[Any]) -> tuple[list[Any], Any, Any]:
        """Undoes `arguments`. PyTorch leaves out trailing arguments that have their defaults."""
        given: dict[int | None, Any] = {i: self._default(i) for i in self.later}
        given.update(zip(self.fields, arguments, strict=False))
        values = [given.get(i) for i in range(len(self.op.fields))]
        return values, arguments[len(self.first)], arguments[len(self.first) + 1]
