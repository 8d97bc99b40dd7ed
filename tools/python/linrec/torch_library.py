"""The ops as `torch.ops.linrec`, for the compiler and for export.

The package imports this when it is first traced. Import it yourself before you load an exported
program. Each op has up to three forms, which take its fields in their order:

- `NAME` is functional and has autograd. It takes no outputs and no slots.
- `NAME_` updates the pools that it is given, and returns `out`. With `in_place`, each pool is read
  too, and passed once: two arguments of an op may not alias.
- `NAME_backward` gives the gradients at the `wanted` positions.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _native, _torch, _torch_pools, _torch_validate
from ._call import time_is_last
from ._context import named_context
from ._schema import HOST, INDEX, NUMBER, OPS, OPTION, OPTIONAL, STATE, Op
from ._torch_autograd import no_forward_mode, no_second_derivative

_PURE = {
    name: [i for i in range(len(op.fields)) if i not in op.outputs and i not in op.slots]
    for name, op in OPS.items()
}

# The compiler calls it on its fake tensors, whose storages still show what overlaps. It leaves
# nothing in the graph.
validate = torch.compiler.allow_in_graph(_torch_validate.validate)


def functional(op: Op, values: list[Any], with_state: bool, out_dtype: Any) -> Any:
    arguments = [values[i] for i in _PURE[op.name]]
    return getattr(torch.ops.linrec, op.name)(*arguments, with_state, out_dtype)


def backward(op: Op, values: list[Any], wanted: Sequence[int]) -> Any:
    """In the place of each output, `values` holds that output's gradient."""
    arguments, incoming = [values[i] for i in _PURE[op.name]], [values[i] for i in op.outputs]
    return getattr(torch.ops.linrec, op.name + "_backward")(*arguments, incoming, wanted)


def in_place(op: Op, values: list[Any], out_dtype: Any) -> Any:
    same = all([values[i - 1] is values[i] for i in op.states_out])
    arguments = [
        None if same and i in op.states_in else value
        for i, value in enumerate(values)
        if i != op.out
    ]
    return getattr(torch.ops.linrec, op.name + "_")(*arguments, same, out_dtype)


@torch.library.custom_op("linrec::copy", mutates_args=())
def copy(state: Tensor) -> Tensor:
    """A clone that the compiler cannot remove, or put off until backward."""
    return state.clone()


copy.register_fake(torch.empty_like)
copy.register_autograd(lambda ctx, gradient: gradient)


@torch.library.custom_op("linrec::checked_slots", mutates_args=())
def checked_slots(slots: Tensor, name: str, rows: int, stores: bool) -> Tensor:
    """A copy of the slots, so that the compiler keeps their check."""
    _torch_pools.check(name, slots, rows, stores)
    return slots.clone()


def _check_each(info: Any, axes: Any, slots: Tensor, *others: Any) -> tuple[Tensor, int]:
    return torch.stack([checked_slots(own, *others) for own in slots.unbind(axes[0])]), 0


checked_slots.register_fake(lambda slots, *others: torch.empty_like(slots))
checked_slots.register_vmap(_check_each)


def _parameters(op: Op, positions: list[int]) -> str:
    def declare(i: int) -> str:
        field = op.fields[i]
        if field.role & OPTION:
            return f"{'float' if field.type == NUMBER else 'int'} {field.name}"
        if i in op.states_out:
            return f"Tensor(a{i}!) {field.name}"
        return f"Tensor{'?' if field.role & OPTIONAL else ''} {field.name}"

    return ", ".join(map(declare, positions))


def _spread(op: Op, positions: list[int], arguments: Any) -> list[Any]:
    given = dict(zip(positions, arguments, strict=True))
    return [given.get(i) for i in range(len(op.fields))]


def _refuse_forward_mode(op: Op) -> None:
    """PyTorch drops the tangents of a custom op's inputs, so the op cannot ask if there are any."""
    if forward_ad._current_level >= 0:
        raise no_forward_mode(op)


def _fake_outputs(op: Op, values: list[Any], with_state: bool, out_dtype: Any) -> list[Tensor]:
    """Asks the library about one token, so that batch, time and sequences stay symbolic."""
    _refuse_forward_mode(op)
    views = [value if i in op.options else None for i, value in enumerate(values)]
    for i in op.inputs:
        field, tensor = op.fields[i], values[i]
        if tensor is not None and field.type != INDEX and not field.role & STATE:
            shape = _torch_validate.one_token_shape(field, tensor)
            views[i] = (0, HOST, _torch.dtype_of(op, i, tensor), shape, (0,) * len(shape))
    out, *states = _native.query(named_context("reference").handle, op.index, views, None)[0]

    first, sequences = values[0], _torch.count_sequences(op, values)
    shape = (*first.shape[:2], *out[3][2:])
    dtype = out_dtype or _torch.DTYPES[out[2]]
    outputs = [_torch.empty(shape, dtype, first.device, time_is_last(op, 0, first.stride()))]
    for _, _, code, shape, _ in states if with_state else ():
        outputs.append(first.new_empty((sequences, *shape[1:]), dtype=_torch.DTYPES[code]))
    return outputs


def _define_functional(op: Op) -> None:
    positions = _PURE[op.name]
    tensors = [n for n, i in enumerate(positions) if i in op.tensors]

    def run(*arguments: Any) -> list[Tensor]:
        _refuse_forward_mode(op)
        values = _spread(op, positions, arguments[:-2])
        _torch.forward(op, values, *arguments[-2:])
        return [values[i] for i in op.outputs if values[i] is not None]

    def fake(*arguments: Any) -> list[Tensor]:
        return _fake_outputs(op, _spread(op, positions, arguments[:-2]), *arguments[-2:])

    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.options = [None if n in tensors else value for n, value in enumerate(inputs[:-2])]
        ctx.save_for_backward(*(inputs[n] for n in tensors))
        ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, incoming: list[Tensor | None]) -> tuple[Tensor | None, ...]:
        arguments = list(ctx.options)
        for n, tensor in zip(tensors, ctx.saved_tensors, strict=True):
            arguments[n] = tensor
        wanted = [positions[n] for n in tensors if ctx.needs_input_grad[n]]
        gradients = getattr(torch.ops.linrec, op.name + "_backward")(*arguments, incoming, wanted)
        found = dict(zip(wanted, gradients, strict=True))
        return *(found.get(i) for i in positions), None, None

    schema = f"({_parameters(op, positions)}, bool return_state, ScalarType? out_dtype) -> Tensor[]"
    defined = torch.library.custom_op(f"linrec::{op.name}", run, mutates_args=(), schema=schema)
    defined.register_fake(fake)
    defined.register_autograd(differentiate, setup_context=setup_context)


def _define_backward(op: Op) -> None:
    """An op without a backward has one too, which refuses when it runs, not when it is traced."""
    positions = _PURE[op.name]

    def run(*arguments: Any) -> list[Tensor]:
        _refuse_forward_mode(op)
        values = _spread(op, positions, arguments[:-2])
        for i, gradient in zip(op.outputs, arguments[-2], strict=False):
            values[i] = gradient
        # The dispatcher resolves the negative bit, but not in a list of optional tensors.
        return _torch.backward(op, _torch.resolve_negation(op, values), arguments[-1])

    def fake(*arguments: Any) -> list[Tensor]:
        values = _spread(op, positions, arguments[:-2])
        return [_torch.empty_gradient(op, i, values[i]) for i in arguments[-1]]

    def differentiate(ctx: Any, incoming: Any) -> None:
        raise no_second_derivative(op)

    name = f"linrec::{op.name}_backward"
    schema = f"({_parameters(op, positions)}, Tensor?[] incoming, int[] wanted) -> Tensor[]"
    defined = torch.library.custom_op(name, run, mutates_args=(), schema=schema)
    defined.register_fake(fake)
    defined.register_autograd(differentiate)


def _define_in_place(op: Op) -> None:
    positions = [i for i in range(len(op.fields)) if i != op.out]

    def run(*arguments: Any) -> Any:
        _refuse_forward_mode(op)
        values = _spread(op, positions, arguments[:-2])
        for i in op.states_out if arguments[-2] else ():
            values[i - 1] = values[i]
        _torch.forward(op, values, False, arguments[-1])
        return values[op.out]

    def fake(*arguments: Any) -> Tensor:
        return _fake_outputs(op, _spread(op, positions, arguments[:-2]), False, arguments[-1])[0]

    name, pools = f"linrec::{op.name}_", [op.fields[i].name for i in op.states_out]
    schema = f"({_parameters(op, positions)}, bool in_place, ScalarType? out_dtype) -> Tensor"
    torch.library.custom_op(name, run, mutates_args=pools, schema=schema).register_fake(fake)


for _op in OPS.values():
    _define_functional(_op)
    _define_backward(_op)
    if _op.states_out:
        _define_in_place(_op)
