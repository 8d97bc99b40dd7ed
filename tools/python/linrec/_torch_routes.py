"""Picks the way that a call on PyTorch's tensors takes: direct, by autograd, or traced."""

from typing import Any

import torch
from torch import Tensor
from torch.jit import is_tracing  # type: ignore[attr-defined]

from . import _torch
from ._schema import Op


def run(op: Op, values: list[Any], return_state: bool, out_dtype: Any) -> None:
    """Runs the op, and leaves the outputs that it allocates in `values`."""
    traced = torch.compiler.is_compiling() or is_tracing() or values[0].is_meta
    differentiated = False
    for i in op.tensors:
        value = values[i]
        if value is None:
            continue
        if type(value) is not Tensor and type(value) is not torch.nn.Parameter:
            if not isinstance(value, Tensor):
                raise op.refusal(i, f"is a {type(value).__name__}, not a tensor like the rest")
            traced = True
        differentiated = differentiated or value.requires_grad
    differentiated = differentiated and torch.is_grad_enabled()

    if len(op.activations) > 1:
        _autocast(op, values)
    if not traced and not differentiated:
        _torch.forward(op, values, return_state, out_dtype)
        return

    out = values[op.out]
    if out is not None and out_dtype is not None:
        raise op.refusal(op.out, "has a type of its own, so out_dtype must be None")
    out_dtype = out_dtype if out is None else out.dtype
    if not differentiated and op.states_out and all(values[i] is not None for i in op.states_out):
        from . import torch_library

        _deliver(op, values, op.out, torch_library.in_place(op, values, out_dtype))
    else:
        _functional(op, values, return_state, out_dtype, traced, differentiated)


def _autocast(op: Op, values: list[Any]) -> None:
    """Autocast leaves some activations in f32 beside 16-bit ones, but an op takes one type."""
    dtype, mixed = values[0].dtype, False
    for i in op.activations:
        mixed = mixed or values[i] is not None and values[i].dtype != dtype
    if mixed and torch.is_autocast_enabled(values[0].device.type):
        dtype = torch.get_autocast_dtype(values[0].device.type)
        for i in op.activations:
            if values[i] is not None and values[i].is_floating_point():
                values[i] = values[i].to(dtype)


def _functional(
    op: Op,
    values: list[Any],
    return_state: bool,
    out_dtype: Any,
    traced: bool,
    differentiated: bool,
) -> None:
    """Runs the op without slots or writes, and does those with PyTorch's own ops around it."""
    if traced:
        from . import torch_library
    slots_in, slots_out = op.get(values, "slots_in"), op.get(values, "slots_out")
    with_state = return_state or any(values[i] is not None for i in op.states_out)
    taken_out = [slots_in, slots_out, *(values[i] for i in op.outputs)]
    if not traced and any(value is not None for value in taken_out):
        _torch.check(op, values)
    pure = [None if i in op.outputs else value for i, value in enumerate(values)]
    if op.states_in:
        pure[op.position["slots_in"]] = pure[op.position["slots_out"]] = None
    for i in op.states_in:
        if values[i] is not None and slots_in is not None:
            pure[i] = _gather(values[i], slots_in)
        elif values[i] is not None and differentiated:
            # Caches overwrite their states before backward runs.
            pure[i] = torch_library.copy(values[i]) if traced else values[i].clone()

    if traced:
        out, *states = torch_library.functional(op, pure, with_state, out_dtype)
    else:
        out, *states = _Differentiable.apply(op, with_state, out_dtype, *pure)

    for i, state in zip(op.states_out, states, strict=False):
        if slots_out is not None:
            pool = values[i]
            if pool is None:
                pool = state.new_zeros((state if values[i - 1] is None else values[i - 1]).shape)
            state = _scatter(pool, slots_out, state)
        _deliver(op, values, i, state)
    _deliver(op, values, op.out, out)


def _deliver(op: Op, values: list[Any], position: int, result: Tensor) -> None:
    """Hands a result over, in the caller's tensor if there is one."""
    given = values[position]
    if given is None:
        values[position] = result
        return
    used = given if position == op.out else given[: result.shape[0]]  # a pool may have more rows
    if used.shape != result.shape:
        raise op.refusal(position, f"is {list(given.shape)}, but must be {list(result.shape)}")
    used.copy_(result)


def _with_spare_row(pool: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """The pool and a row of zeros, which every slot outside the pool then names."""
    rows = pool.shape[0]
    padded = torch.cat([pool, pool.new_zeros((1, *pool.shape[1:]))])
    return padded, torch.where((slots >= 0) & (slots < rows), slots, rows).long()


def _gather(pool: Tensor, slots: Tensor) -> Tensor:
    padded, rows = _with_spare_row(pool, slots)
    return padded[rows]


def _scatter(pool: Tensor, slots: Tensor, states: Tensor) -> Tensor:
    padded, rows = _with_spare_row(pool, slots)
    return padded.index_copy(0, rows, states.to(pool.dtype))[:-1]


class _Differentiable(torch.autograd.Function):
    """Eager autograd. Unlike a traced graph it can keep `saved`, whose size is the device's."""

    @staticmethod
    def forward(ctx: Any, op: Op, with_state: bool, out_dtype: Any, *pure: Any) -> Any:
        values = list(pure)
        saved = _torch.forward(op, values, with_state, out_dtype, save=op.has_backward)
        inputs = [pure[i] for i in op.inputs]
        ctx.op, ctx.strides = op, _strides(inputs)
        ctx.options = [None if i in op.tensors else value for i, value in enumerate(pure)]
        ctx.save_for_backward(saved, *inputs)
        ctx.set_materialize_grads(False)
        return tuple(values[i] for i in op.outputs if values[i] is not None)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        op, values = ctx.op, list(ctx.options)
        saved, *inputs = ctx.saved_tensors
        if _strides(inputs) != ctx.strides:  # a hook, such as save_on_cpu, has packed them
            saved = None
        for i, tensor in zip(op.inputs, inputs, strict=True):
            values[i] = tensor
        wanted = [i for i in op.inputs if ctx.needs_input_grad[3 + i]]
        found = dict(zip(wanted, _torch.backward(op, values, incoming, wanted, saved), strict=True))
        return None, None, None, *(found.get(i) for i in range(len(values)))


def _strides(tensors: list[Any]) -> list[tuple[int, ...]]:
    return [tensor.stride() for tensor in tensors if tensor is not None]
