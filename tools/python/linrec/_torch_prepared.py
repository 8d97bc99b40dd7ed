"""Repeats a function's calls of the library on new tensors, without running the function.

In a small layer, PyTorch's views and the checks in Python take several times as long as the
launches. So the first run with some layouts is recorded: each operand becomes an offset in one of
the function's tensors or results, or in scratch memory. Later runs only add addresses to those.
The library still validates every call.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _native, _torch
from ._context import Context
from ._schema import BYTE
from ._torch import MadeCall
from ._torch_autograd import PLAIN_TYPES, is_watched

_Results = tuple[Tensor | None, ...]
_ALIGNMENT = 256
_MOST_RECORDINGS = 64
_SCRATCH = -1  # its index among the buffers


class _Unrepeatable(Exception):
    """The function did something besides taking views and calling the library."""


class _Operand(NamedTuple):
    position: int
    buffer: int
    offset: int
    layout: tuple[Any, ...]


class _Descriptor(NamedTuple):
    options: list[Any]
    operands: list[_Operand]

    def at(self, addresses: list[int]) -> list[Any]:
        values = self.options.copy()
        for position, buffer, offset, layout in self.operands:
            values[position] = (addresses[buffer] + offset, *layout)
        return values


def _span(tensor: Tensor) -> range:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)


def _uses(call: MadeCall) -> Iterator[tuple[Tensor | None, bool]]:
    """Each tensor of a call, and whether the call writes it."""
    forward = call.gradients is None
    yield call.saved, forward
    for i in call.op.tensors:
        yield call.values[i], forward and i in call.op.written
        if call.gradients is not None:
            yield call.gradients[i], i in call.op.inputs


class _Recording:
    """Its buffers are the function's tensors, then its results, and last the scratch memory."""

    def __init__(
        self, context: Context, tensors: list[Tensor], calls: list[MadeCall], results: _Results
    ) -> None:
        self.context, self.device = context, tensors[0].device
        self.results = [r if r is None else (r.shape, r.stride(), r.dtype) for r in results]
        buffers = [*tensors, *results]
        self._spans = [range(0) if tensor is None else _span(tensor) for tensor in buffers]
        self._in_scratch: dict[int, int] = {}  # from the address of a storage to its offset
        self.scratch_bytes = 0

        filled = set(range(len(tensors)))
        self.overwritten = set()
        for call in calls:
            uses = [(tensor, writes) for tensor, writes in _uses(call) if tensor is not None]
            for tensor, writes in sorted(uses, key=lambda use: use[1]):
                buffer = self._find(tensor, writes)[0]
                if writes:
                    filled.add(buffer)
                    self.overwritten |= {buffer} & set(range(len(tensors)))
                elif buffer not in filled:
                    raise _Unrepeatable
        if any(tensor is not None and i not in filled for i, tensor in enumerate(buffers)):
            raise _Unrepeatable

        workspace = self.scratch_bytes
        self.scratch_bytes += max(call.workspace_bytes for call in calls)
        self.calls = [self._describe(call, workspace) for call in calls]

    def _find(self, tensor: Tensor, writes: bool = False) -> tuple[int, int]:
        """The buffer that a tensor lies in, and its offset there."""
        own = _span(tensor)
        around = [span for span in self._spans if own.start in span and own.stop - 1 in span]
        if len(set(around)) > 1 or not tensor.numel():
            raise _Unrepeatable
        if around:
            return self._spans.index(around[0]), own.start - around[0].start
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._in_scratch:
            if not writes:
                raise _Unrepeatable
            self._in_scratch[storage.data_ptr()] = self.scratch_bytes
            self.scratch_bytes += -(-storage.nbytes() // _ALIGNMENT) * _ALIGNMENT
        return _SCRATCH, self._in_scratch[storage.data_ptr()] + own.start - storage.data_ptr()

    def _descriptor(self, values: Sequence[Any]) -> _Descriptor:
        operands = []
        for position, value in enumerate(values):
            if isinstance(value, Tensor):
                dtype = _torch.CODES.get(value.dtype, BYTE)
                layout = self.context.memory, dtype, tuple(value.shape), value.stride()
                operands.append(_Operand(position, *self._find(value), layout))
        return _Descriptor([None if isinstance(v, Tensor) else v for v in values], operands)

    def _describe(
        self, call: MadeCall, workspace: int
    ) -> tuple[int, _Descriptor, _Descriptor | None, _Descriptor]:
        memory = self._descriptor([None, call.saved])
        if call.workspace_bytes:
            layout = self.context.memory, BYTE, (call.workspace_bytes,), (1,)
            memory.operands.append(_Operand(0, _SCRATCH, workspace, layout))
        gradients = None if call.gradients is None else self._descriptor(call.gradients)
        return call.op.index, self._descriptor(call.values), gradients, memory

    def repeat(self, tensors: list[Tensor], addresses: list[int]) -> _Results:
        device, handle = self.device, self.context.handle
        results = tuple(
            like and torch.empty_strided(like[0], like[1], dtype=like[2], device=device)
            for like in self.results
        )
        scratch = torch.empty(self.scratch_bytes, dtype=torch.uint8, device=device)
        addresses += [0 if made is None else made.data_ptr() for made in (*results, scratch)]
        queue = _torch.queue_of(device) if self.context.memory else None
        for op, values, gradients, memory in self.calls:
            backward = None if gradients is None else gradients.at(addresses)
            _native.run(handle, op, values.at(addresses), backward, queue, *memory.at(addresses))
        for i in self.overwritten:
            if not tensors[i].is_inference():
                torch.autograd.graph.increment_version(tensors[i])
        return results


class _Recordings(threading.local):
    def __init__(self) -> None:
        self.made: dict[Any, _Recording | None] = {}


_recordings = _Recordings()


def _record(run: Callable[[], _Results], context: Context, tensors: list[Tensor], key: Any) -> Any:
    calls: list[MadeCall] = []
    _torch.listener.calls = calls
    try:
        results = run()
    finally:
        _torch.listener.calls = None
    if len(_recordings.made) >= _MOST_RECORDINGS:
        _recordings.made.clear()
    try:
        _recordings.made[key] = _Recording(context, tensors, calls, results) if calls else None
    except _Unrepeatable:
        _recordings.made[key] = None
    return results


def prepared(function: Callable[..., _Results]) -> Callable[..., Any]:
    """For a function of keywords that changes no tensor but through the library.

    It must depend only on its arguments, which are tensors or can be hashed.
    """

    @functools.wraps(function)
    def call(**given: Any) -> Any:
        if torch.is_grad_enabled() or is_watched():
            return function(**given)
        tensors: list[Tensor] = []
        facts: list[Any] = [function, *given]
        for value in given.values():
            if type(value) in PLAIN_TYPES:
                tensors.append(value)
                facts += value.dtype, value.shape, value.stride(), value.device, value.is_neg()
            elif isinstance(value, Tensor):
                return function(**given)
            else:
                facts.append(value)
        if not (tensors[0].is_cuda or tensors[0].is_cpu):
            return function(**given)

        context = _torch.context_of(tensors[0])
        addresses = [tensor.data_ptr() for tensor in tensors]
        key = (context, *facts, *map(addresses.index, addresses))
        recording = _recordings.made.get(key)
        if recording is not None:
            return recording.repeat(tensors, addresses)
        if key in _recordings.made:
            return function(**given)
        return _record(functools.partial(function, **given), context, tensors, key)

    return call
