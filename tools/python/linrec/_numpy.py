"""Calls on NumPy's arrays, or any other host arrays that speak DLPack."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from . import _native
from ._call import Call
from ._context import host_context
from ._schema import F16, F32, HOST, I32, I64, OUT, Op

if TYPE_CHECKING:
    from ._native import View

_DTYPES = {F32: "float32", F16: "float16", I32: "int32", I64: "int64"}
_CODES = {np.dtype(name): code for code, name in _DTYPES.items()}


def _view_of_ndarray(array: np.ndarray[Any, Any]) -> tuple[View, bool]:
    """Avoids DLPack, through which NumPy before 2.1 exports no read-only array."""
    if not array.dtype.isnative:
        raise BufferError("its byte order is not this machine's")
    if array.dtype not in _CODES:
        raise BufferError(f"the types are {', '.join(_DTYPES.values())}")
    if not array.flags.aligned:
        raise BufferError("its elements are not aligned")
    address, read_only = array.__array_interface__["data"]
    strides = tuple([stride // array.itemsize for stride in array.strides])
    return (address, HOST, _CODES[array.dtype], array.shape, strides), not read_only


class _NumpyCall(Call):
    def __init__(self, op: Op, values: list[Any]) -> None:
        self.capsules: list[object] = []
        super().__init__(op, values, host_context())

    def _view_by_dlpack(self, array: Any, written: bool) -> tuple[View, bool]:
        if hasattr(array, "is_neg") and array.is_neg():
            raise BufferError("DLPack would drop its negative bit, so call resolve_neg() first")
        try:
            capsule = array.__dlpack__(max_version=(1, 0), copy=False if written else None)
        except TypeError:  # the protocol's way to meet an exporter from before DLPack 1.0
            capsule = array.__dlpack__()
        self.capsules.append(capsule)
        return _native.read_dlpack(capsule)

    def view(self, position: int, array: Any) -> View:
        if not hasattr(array, "__dlpack__"):
            raise self.op.refusal(position, f"is a {type(array).__name__}, not an array")
        written = bool(self.op.fields[position].role & OUT)
        try:
            if isinstance(array, np.ndarray):
                view, writable = _view_of_ndarray(array)
            else:
                view, writable = self._view_by_dlpack(array, written)
        except BufferError as fault:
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
