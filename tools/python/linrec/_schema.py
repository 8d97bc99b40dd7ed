"""The ops and their fields, as the library describes them."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

from . import _native
from ._native import ArgumentError

# The constants of <linrec/linrec.h> and <linrec/reflect.h>.
F32, F16, BF16, I32, I64, BYTE, F8_E4M3, I8 = 1, 2, 3, 4, 5, 6, 7, 8
HOST, CUDA = 0, 1
IN, OUT, OPTION, OPTIONAL, STATE = 1, 2, 4, 8, 16
ACT, INDEX, NUMBER, FLAG, CHOICE = 1, 4, 5, 6, 7
RESULT, STATE_IN, STATE_OUT, SLOTS_IN, SLOTS_OUT = 1, 2, 3, 5, 6
SNAPSHOT_SLOTS, CONV_SLOTS_OUT, SQUARES = 8, 13, 15

# The smallest normal f32. A descriptor reads 0 as an option's default, so this stands in for zero.
NEARLY_ZERO = 2.0**-126


@dataclass(frozen=True)
class Field:
    name: str
    role: int
    type: int
    purpose: int
    axes: list[str]
    choices: list[str]


class Op:
    """A call is a list with a value for each field. The lists here hold positions in that."""

    def __init__(self, index: int, name: str, has_backward: bool, fields: list[Field]) -> None:
        self.index = index
        self.name = name
        self.has_backward = has_backward
        self.fields = fields
        self.position = {field.name: i for i, field in enumerate(fields)}
        self.options = [i for i, field in enumerate(fields) if field.role & OPTION]
        self.tensors = [i for i, field in enumerate(fields) if not field.role & OPTION]
        self.written = [i for i in self.tensors if fields[i].role & OUT]
        # What a call can allocate and return. A shard's squares are only ever the caller's.
        self.outputs = self._with_purpose(RESULT, STATE_OUT)
        self.inputs = [i for i in self.tensors if fields[i].role & IN]
        self.activations = [i for i in self.inputs if fields[i].type == ACT]
        (self.out,) = self._with_purpose(RESULT)
        self.states_in = self._with_purpose(STATE_IN)
        self.states_out = self._with_purpose(STATE_OUT)
        self.slots = self._with_purpose(SLOTS_IN, SLOTS_OUT)
        # A sequence's other indices and a shard's squares, which neither autograd nor PyTorch's own
        # ops can serve.
        self.serving = [
            i for i in self.inputs if fields[i].axes[0] == "sequences" and i not in self.slots
        ] + self._with_purpose(SQUARES)
        self._choose_rows = self._with_purpose(SLOTS_OUT, SNAPSHOT_SLOTS, CONV_SLOTS_OUT)
        self._filters = [i for i in self.inputs if self.states_in and fields[i].axes[-1] == "width"]
        # These have kernels for [batch, channels, time] in memory, so results keep that order.
        self.keeps_time_last = name in ("causal_conv", "selective_scan")

    def _with_purpose(self, *purposes: int) -> list[int]:
        return [i for i, field in enumerate(self.fields) if field.purpose in purposes]

    def get(self, values: list[Any], name: str) -> Any:
        return values[self.position[name]] if name in self.position else None

    def lookback(self, values: list[Any], position: int) -> int | None:
        """The columns that a convolution needs of its pool, or None for any other field."""
        is_history = self.fields[position].axes[-1] == "width - 1"
        return values[self._filters[0]].shape[-1] - 1 if is_history else None

    def stores_part(self, values: list[Any], position: int, shape: tuple[int, ...]) -> bool:
        """Whether the call may leave some of a pool of this shape as it was."""
        spare_columns = self.lookback(values, position) not in (None, shape[-1])
        return spare_columns or any(values[i] is not None for i in self._choose_rows)

    def without_outputs(self, values: list[Any]) -> list[Any]:
        return [None if i in self.outputs else value for i, value in enumerate(values)]

    def refusal(self, position: int, fault: str) -> ArgumentError:
        return ArgumentError(f"{self.name}: {self.fields[position].name} {fault}")

    def _read_number(self, position: int, number: float) -> float:
        """Keeps a literal zero, or a number that f32 rounds to it, from taking the default."""
        name = self.fields[position].name
        if name == "dt_max" and number == math.inf:
            return 0.0
        if name in ("dt_min", "decay_floor") or not abs(number) < NEARLY_ZERO:
            return number
        if name == "eps":
            return NEARLY_ZERO
        raise self.refusal(
            position, f"is {number:g}, but cannot be zero: pass None for the default"
        )

    def read_option(self, position: int, value: Any) -> int | float:
        """An option as the descriptor holds it."""
        field = self.fields[position]
        if field.type == NUMBER:
            if value is None:
                return 0.0
            if isinstance(value, (float, int, numbers.Real)):
                return self._read_number(position, float(value))
            wanted = "a number"
        elif field.type == CHOICE:
            if isinstance(value, str) and value.strip().lower() in field.choices:
                return field.choices.index(value.strip().lower())
            wanted = "one of " + ", ".join(field.choices)
        elif field.type == FLAG:
            if value in (False, True):
                return int(value)
            wanted = "True or False"
        else:
            if value is None or isinstance(value, numbers.Integral) and 0 <= int(value) < 2**31:
                return int(value or 0)
            wanted = "a whole number from 0 to 2**31 - 1"
        raise self.refusal(position, f"is {value!r}, but must be {wanted}")


OPS = {
    name: Op(index, name, has_backward, [Field(*field) for field in fields])
    for index, (name, has_backward, fields) in enumerate(_native.ops())
}
