"""Picks the route that a call on PyTorch's tensors takes.

- Direct: straight to the library, when nothing in PyTorch has to see the call.
- Autograd: through an autograd function, for gradients and the transforms of `torch.func`.
- Traced: through `torch.ops.linrec`, for the compiler, export, dispatch modes and subclasses.

The last two run the op without outputs or slots, and do those with PyTorch's own ops around it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _torch, _torch_autograd, _torch_pools
from ._schema import Op
from ._torch_autograd import PLAIN_TYPES, is_traced
from ._torch_validate import validate


def run(op: Op, values: list[Any], return_state: bool, out_dtype: Any) -> None:
    """Runs the op, and leaves the outputs that it allocates in `values`."""
    compiling = torch.compiler.is_compiling()
    traced = compiling or is_traced() or values[0].is_meta
    differentiated = negated = False
    for i in op.tensors:
        value = values[i]
        if value is None:
            continue
        if type(value) not in PLAIN_TYPES:
            if not isinstance(value, Tensor):
                raise op.refusal(i, f"is a {type(value).__name__}, not a tensor like the rest")
            traced = True
        differentiated = differentiated or value.requires_grad
        negated = negated or not compiling and value.is_neg()
    transformed = not compiling and torch._C._are_functorch_transforms_active()
    differentiated = transformed or differentiated and torch.is_grad_enabled()

    if forward_ad._current_level >= 0 and not transformed:
        _refuse_tangents(op, values)
    if len(op.activations) > 1:
        autocast(op, values)
    if not (traced or differentiated or negated):
        _torch.forward(op, values, return_state, out_dtype)
        return

    traced = traced and not transformed  # the autograd function unwraps first, and then traces
    if traced:
        from . import torch_library
    has_pools = bool(op.states_out) and all(values[i] is not None for i in op.states_out)
    in_place = traced and has_pools and not (differentiated or negated)
    for i in op.serving:
        if values[i] is not None and differentiated:
            raise op.refusal(i, "is set, so the call has no gradients: use torch.no_grad()")
        if values[i] is not None and not in_place:
            raise op.refusal(i, "is set, so a traced call needs its pools, and no negated tensor")
    if any(values[i] is not None for i in (*op.outputs, *op.slots)):
        (torch_library.validate if traced else validate)(op.name, values)
    out = values[op.out]
    if out is not None and out_dtype is not None:
        raise op.refusal(op.out, "has a type of its own, so out_dtype must be None")
    out_dtype = out_dtype if out is None else out.dtype

    if in_place:
        _deliver(op, values, op.out, torch_library.in_place(op, values, out_dtype))
    else:
        _functional(op, values, return_state, out_dtype, traced, differentiated, negated)


def _refuse_tangents(op: Op, values: list[Any]) -> None:
    for i in op.tensors:
        if values[i] is not None and forward_ad.unpack_dual(values[i]).tangent is not None:
            raise _torch_autograd.no_forward_mode(op)


def autocast(op: Op, values: list[Any]) -> None:
    """Autocast leaves some activations in f32 beside 16-bit ones, but an op takes one type."""
    dtype, mixed = values[0].dtype, False
    for i in op.activations:
        mixed = mixed or values[i] is not None and values[i].dtype != dtype
    if mixed and torch.is_autocast_enabled(values[0].device.type):
        dtype = torch.get_autocast_dtype(values[0].device.type)
        for i in op.activations:
            if values[i] is not None and values[i].is_floating_point() and values[i].itemsize > 1:
                values[i] = values[i].to(dtype)


def _functional(
    op: Op,
    values: list[Any],
    return_state: bool,
    out_dtype: Any,
    traced: bool,
    differentiated: bool,
    negated: bool,
) -> None:
    if traced:
        from . import torch_library
    slots_in, slots_out = op.get(values, "slots_in"), op.get(values, "slots_out")
    sequences = _torch.count_sequences(op, values)
    with_state = return_state or any(values[i] is not None for i in op.states_out)
    pure = op.without_outputs(values)
    for i in op.slots:
        pure[i] = None
    for i in op.states_in:
        if values[i] is None:
            continue
        pure[i] = pool = _used_columns(op, values, i)
        if slots_in is not None:
            pure[i] = _torch_pools.gather(pool, _checked(op, slots_in, pool, False, traced))
        elif differentiated:
            rows = pool[:sequences]  # copied, as caches overwrite them before backward runs
            pure[i] = torch_library.copy(rows) if traced else rows.clone()

    if traced:
        out, *states = torch_library.functional(op, pure, with_state, out_dtype)
    else:
        pure = _torch.resolve_negation(op, pure) if negated else pure
        out, *states = _torch_autograd.apply(op, pure, with_state, out_dtype)

    for n, state in enumerate(states):
        i = op.states_out[n]
        like = state if values[i - 1] is None else values[i - 1]
        if values[i] is None and (slots_out is not None or like.shape[1:] != state.shape[1:]):
            count = state.shape[0] if slots_out is None else like.shape[0]
            values[i] = state.new_zeros((count, *like.shape[1:]))
        if slots_out is None:
            _deliver(op, values, i, state)
        else:
            pool = _used_columns(op, values, i)
            _torch_pools.scatter(pool, _checked(op, slots_out, pool, True, traced), state)
    _deliver(op, values, op.out, out)


def _used_columns(op: Op, values: list[Any], position: int) -> Any:
    """A pool, without the spare columns that a convolution's may have."""
    pool, lookback = values[position], op.lookback(values, position)
    return (
        pool
        if lookback is None or pool.dim() != 3 or pool.shape[2] <= lookback
        else pool[..., :lookback]
    )


def _checked(op: Op, slots: Tensor, pool: Tensor, stores: bool, traced: bool) -> Any:
    if traced or torch._C._are_functorch_transforms_active():
        from . import torch_library

        return torch_library.checked_slots(slots, op.name, pool.shape[0], stores)
    _torch_pools.check(op.name, slots, pool.shape[0], stores)
    return slots


def _deliver(op: Op, values: list[Any], position: int, result: Tensor) -> None:
    """Hands a result over, in the caller's tensor if there is one."""
    given = values[position]
    if given is None:
        values[position] = result
        return
    rows = result.shape[0]  # of which a pool may have more
    used = given if position == op.out else _used_columns(op, values, position)[:rows]
    if used.shape != result.shape:
        raise op.refusal(position, f"is {list(given.shape)}, but must be {list(result.shape)}")
    used.copy_(result)
