"""Calls on PyTorch's tensors, below autograd and the compiler."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from . import _native
from ._call import Call, time_is_last
from ._context import Context, host_context, named_context
from ._schema import BF16, BYTE, CUDA, F8_E4M3, F16, F32, HOST, I8, I32, I64, Op

if TYPE_CHECKING:
    from ._native import View

DTYPES = {
    F32: torch.float32,
    F16: torch.float16,
    BF16: torch.bfloat16,
    I32: torch.int32,
    I64: torch.int64,
    F8_E4M3: torch.float8_e4m3fn,
    I8: torch.int8,
}
CODES = {dtype: code for code, dtype in DTYPES.items()}


def dtype_of(op: Op, position: int, tensor: Tensor) -> int:
    code = CODES.get(tensor.dtype)
    if code is None:
        types = (
            "float32, float16, bfloat16, int32 and int64, and for weights float8_e4m3fn and int8"
        )
        raise op.refusal(position, f"is {tensor.dtype}, but the types are {types}")
    return code


def device_refusal(op: Op, position: int, tensor: Tensor, device: torch.device) -> Exception:
    return op.refusal(position, f"is on {tensor.device}, but {op.fields[0].name} on {device}")


def resolve_negation(op: Op, values: Sequence[Any]) -> list[Any]:
    """The values, with a copy of each view whose memory holds the negatives of its elements."""
    resolved = list(values)
    for i in op.tensors:
        if values[i] is not None and values[i].is_neg():
            resolved[i] = values[i].resolve_neg()
    return resolved


def count_sequences(op: Op, values: list[Any]) -> Any:
    offsets = op.get(values, "seq_offsets")
    return values[0].shape[0] if offsets is None else offsets.shape[0] - 1


def empty(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, time_last: bool
) -> Tensor:
    if time_last:
        order = (0, *range(2, len(shape)), 1)
        return torch.empty_permuted(shape, order, dtype=dtype, device=device)
    return torch.empty(shape, dtype=dtype, device=device)


def empty_gradient(op: Op, position: int, of: Tensor) -> Tensor:
    return empty(of.shape, of.dtype, of.device, time_is_last(op, position, of.stride()))


def context_of(tensor: Tensor) -> Context:
    if tensor.is_cuda:
        return named_context(f"cuda:{tensor.device.index}")
    return host_context(torch.get_num_threads())


def queue_of(device: torch.device) -> int:
    # current_stream() builds an object, which takes as long as the launch.
    return torch._C._cuda_getCurrentRawStream(device.index)


class MadeCall(NamedTuple):
    """What a call handed to the library, with tensors in the place of their views."""

    op: Op
    values: list[Any]
    gradients: list[Any] | None
    saved: Tensor | None
    workspace_bytes: int


class _Listener(threading.local):
    calls: list[MadeCall] | None = None


listener = _Listener()
"""While it has a list, this thread's calls are added to that."""


class _TorchCall(Call):
    def __init__(self, op: Op, values: list[Any]) -> None:
        self.device = values[0].device
        if not (values[0].is_cuda or values[0].is_cpu):
            raise op.refusal(0, f"is on {self.device}, but must be on the CPU or on CUDA")
        self.memory = CUDA if values[0].is_cuda else HOST
        super().__init__(op, values, context_of(values[0]))

    def view(self, position: int, array: Any) -> View:
        if array.device != self.device:
            raise device_refusal(self.op, position, array, self.device)
        dtype = CODES.get(array.dtype) or dtype_of(self.op, position, array)
        return array.data_ptr(), self.memory, dtype, array.shape, array.stride()

    def dtype_code(self, dtype: Any) -> int | None:
        return CODES.get(dtype)

    def new(self, shape: tuple[int, ...], dtype: int, time_last: bool, zeroed: bool) -> Tensor:
        tensor = empty(shape, DTYPES[dtype], self.device, time_last)
        return tensor.zero_() if zeroed else tensor

    def _buffer(self, size: int) -> Tensor | None:
        return torch.empty(size, dtype=torch.uint8, device=self.device) if size else None

    def _bytes(self, buffer: Tensor | None) -> View | None:
        return (
            None if buffer is None else (buffer.data_ptr(), self.memory, BYTE, buffer.shape, (1,))
        )

    def _queue(self) -> int | None:
        return queue_of(self.device) if self.memory else None

    def summarise(self, transition: Tensor) -> None:
        handle, index, view = self.context.handle, self.op.index, self.view(0, transition)
        size = _native.summarise(handle, index, self.views, view, None, None)
        workspace = self._buffer(size)
        if self.context.memory == self.memory:
            _native.summarise(
                handle, index, self.views, view, self._queue(), self._bytes(workspace)
            )
            return
        extra = [view, self._bytes(workspace)]
        written = [view, *(self.views[i] for i in self.op.states_out)]
        with self.copies([self.views, extra], written) as (views, (moved, scratch)):
            _native.summarise(handle, index, views, moved, None, scratch)

    def run(self, given: list[Any] | None, saved: Tensor | None, save: bool) -> Tensor | None:
        gradients = None if given is None else self.views_of(given)
        if self.context.memory != self.memory:
            self.run_on_copies(gradients)
            return None
        workspace_bytes, saved_bytes = self.needs or self.query(gradients)[1:]
        workspace_bytes -= 0 if saved is None else saved_bytes
        workspace = self._buffer(workspace_bytes)
        if save:
            saved = self._buffer(saved_bytes)
        if listener.calls is not None:
            listener.calls.append(MadeCall(self.op, self.values, given, saved, workspace_bytes))
        queue = self._queue()
        buffers = self._bytes(workspace), self._bytes(saved)
        _native.run(self.context.handle, self.op.index, self.views, gradients, queue, *buffers)
        return saved


def forward(
    op: Op, values: list[Any], return_state: bool, out_dtype: Any, save: bool = False
) -> Tensor | None:
    """Leaves the outputs that it allocates in `values`. With `save`, returns backward's `saved`."""
    overwritten = [values[i] for i in op.written if values[i] is not None]
    call = _TorchCall(op, values)
    call.allocate_outputs(return_state, out_dtype)
    saved = call.run(None, None, save)
    for tensor in overwritten:
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)
    return saved


def summarise(op: Op, values: list[Any], transition: Tensor) -> None:
    """Writes each row's N to the state_out in `values`, and its M to `transition`."""
    _TorchCall(op, values).summarise(transition)


def backward(
    op: Op,
    values: list[Any],
    wanted: Sequence[int],
    saved: Tensor | None = None,
    into: Sequence[Tensor] = (),
) -> list[Tensor]:
    """The gradients of the inputs at the `wanted` positions, of which the first go `into` tensors.

    In the place of each output, `values` holds that output's gradient.
    """
    gradients: list[Any] = [value if i in op.outputs else None for i, value in enumerate(values)]
    for n, i in enumerate(wanted):
        gradients[i] = into[n] if n < len(into) else empty_gradient(op, i, values[i])
    call = _TorchCall(op, op.without_outputs(values))
    call.run(gradients, saved, False)
    return [gradients[i] for i in wanted]
