"""Calls on NumPy's arrays, or any other host arrays that speak DLPack."""

from __future__ import annotations

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _native
from ._call import Call
from ._context import host_context
from ._schema import F16, F32, HOST, OUT, Op

if TYPE_CHECKING:
    from ._native import View

_DTYPES = {F32: "float32", F16: "float16"}
_CODES = {np.dtype(name): code for code, name in _DTYPES.items()}


def _writable_alias(array: np.ndarray[Any, Any]) -> Any:
    """The memory of a read-only array, which NumPy before 2.1 would not export. Keep the array."""
    interface = array.__array_interface__
    interface["data"] = interface["data"][0], False
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _export(array: Any, written: bool) -> object:
    if isinstance(array, np.ndarray):
        if not array.flags.writeable:
            if written:
                raise BufferError("it is read-only")
            array = _writable_alias(array)
    elif hasattr(array, "is_neg") and array.is_neg():
        raise BufferError("DLPack would drop its negative bit, so call resolve_neg() first")
    try:
        return array.__dlpack__(max_version=(1, 0), copy=False if written else None)
    except TypeError:  # the protocol's way to meet an exporter from before DLPack 1.0
        return array.__dlpack__()


class _NumpyCall(Call):
    def __init__(self, op: Op, values: list[Any]) -> None:
        self.capsules: list[object] = []
        super().__init__(op, values, host_context())

    def view(self, position: int, array: Any) -> View:
        if not hasattr(array, "__dlpack__"):
            raise self.op.refusal(position, f"is a {type(array).__name__}, not an array")
        written = bool(self.op.fields[position].role & OUT)
        try:
            self.capsules.append(_export(array, written))
            view, writable = _native.read_dlpack(self.capsules[-1])
        except (BufferError, TypeError) as fault:  # NumPy before 1.25 raises the second
            raise self.op.refusal(position, f"({array.dtype}) cannot be used: {fault}") from None
        if written and not writable:
            raise self.op.refusal(position, "is read-only, or is exported as a copy")
        return view

    def dtype_code(self, dtype: Any) -> int | None:
        return _CODES.get(np.dtype(dtype))

    def new(self, shape: tuple[int, ...], dtype: int, time_last: bool, zeroed: bool) -> Any:
        if dtype not in _DTYPES:
            raise self.op.refusal(self.op.out, "must be passed or float32: NumPy has no bfloat16")
        if time_last:
            return np.empty((shape[0], shape[2], shape[1]), _DTYPES[dtype]).swapaxes(1, 2)
        return (np.zeros if zeroed else np.empty)(shape, _DTYPES[dtype])


def run(op: Op, values: list[Any], return_state: bool, out_dtype: Any) -> None:
    """Runs the op, and leaves the outputs that it allocates in `values`."""
    call = _NumpyCall(op, values)
    call.allocate_outputs(return_state, out_dtype)
    if call.context.memory == HOST:
        _native.run(call.context.handle, op.index, call.views, None, None, None, None)
    else:
        call.run_on_copies()
