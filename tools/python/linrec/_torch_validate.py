"""Has the library judge a call as the caller made it, before its outputs and slots are taken out.

The tensors may be fake or have symbolic sizes, so each storage gets an invented address, and each
size the value that it was traced with.
"""

from typing import Any

import torch
from torch import Tensor

from . import _native, _torch
from ._context import named_context
from ._schema import HOST, OPS, Field

_STORAGE_SPACING = 1 << 56  # the most that a tensor may span
# The sizes that depend on the tokens, for one sequence of one token.
_SMALLEST = {"batch": 1, "time": 1, "sequences": 1, "sequences + 1": 2, "slots": 1}


def _example(number: Any) -> Any:
    """The value of a number that may be symbolic, or None if it depends on a tensor's data."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat) else number


def one_token_shape(field: Field, tensor: Tensor) -> tuple[int, ...]:
    names = dict(enumerate(field.axes))
    return tuple(
        _SMALLEST.get(names.get(axis, "")) or int(n) for axis, n in enumerate(tensor.shape)
    )


def _storage_of(tensor: Tensor) -> object:
    try:
        return tensor.untyped_storage()._cdata
    except NotImplementedError:  # a wrapper of torch.func
        return id(tensor)


def validate(name: str, values: list[Any]) -> None:
    op = OPS[name]
    given = {i: values[i] for i in op.tensors if values[i] is not None}
    sizes_known = all(_example(n) is not None for tensor in given.values() for n in tensor.shape)
    views = [_example(value) for value in values]
    addresses: dict[object, int] = {}
    for i, tensor in given.items():
        if tensor.device != values[0].device:
            raise _torch.device_refusal(op, i, tensor, values[0].device)
        base = addresses.setdefault(_storage_of(tensor), (len(addresses) + 1) * _STORAGE_SPACING)
        address = base + (_example(tensor.storage_offset()) or 0) * tensor.element_size()
        shape = (
            map(_example, tensor.shape) if sizes_known else one_token_shape(op.fields[i], tensor)
        )
        strides = tuple(_example(stride) or 0 for stride in tensor.stride())
        views[i] = (address, HOST, _torch.dtype_of(op, i, tensor), tuple(shape), strides)
    if values[op.out] is None and op.get(values, "squares") is not None:
        raise op.refusal(op.out, "must be passed with squares in a traced call")
    if values[op.out] is None:  # the query says what it would be
        _, _, *layout = _native.query(named_context("reference").handle, op.index, views, None)[0][
            0
        ]
        views[op.out] = ((len(addresses) + 1) * _STORAGE_SPACING, HOST, *layout)
    _native.validate(named_context("reference").handle, op.index, views)

    for i in op.slots + op.serving:  # a compiled graph goes on to serve other sizes
        if i in given and i in op.inputs:
            torch._check(given[i].shape[0] == _torch.count_sequences(op, values))
