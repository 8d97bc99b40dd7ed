"""The ops as `torch.ops.linrec`, for the compiler and for export.

The package imports this when it is first traced. Import it yourself before you load an exported
program. Each op has up to three forms, whose arguments are its fields:

- `NAME` is functional and has autograd. It takes no outputs, slots, snapshots or history.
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
from ._schema import HOST, INDEX, OPS, STATE, Op
from ._torch_autograd import no_forward_mode, no_second_derivative
from ._torch_signature import Signature


def _signatures(own: str, in_place: bool = False) -> dict[str, Signature]:
    def taken(op: Op) -> list[int]:
        left_out = [op.out] if in_place else op.outputs + op.slots + op.serving
        return [i for i in range(len(op.fields)) if i not in left_out]

    return {name: Signature(op, taken(op), own) for name, op in OPS.items()}


_FUNCTIONAL = _signatures("bool return_state, ScalarType? out_dtype")
_BACKWARD = _signatures("Tensor?[] incoming, int[] wanted")
_IN_PLACE = _signatures("bool in_place, ScalarType? out_dtype", in_place=True)

# The compiler calls it on its fake tensors, whose storages still show what overlaps. It leaves
# nothing in the graph.
validate = torch.compiler.allow_in_graph(_torch_validate.validate)


def functional(op: Op, values: list[Any], with_state: bool, out_dtype: Any) -> Any:
    arguments = _FUNCTIONAL[op.name].arguments(values, with_state, out_dtype)
    return getattr(torch.ops.linrec, op.name)(*arguments)


def backward(op: Op, values: list[Any], wanted: Sequence[int]) -> Any:
    """In the place of each output, `values` holds that output's gradient."""
    arguments = _BACKWARD[op.name].arguments(values, [values[i] for i in op.outputs], wanted)
    return getattr(torch.ops.linrec, op.name + "_backward")(*arguments)


def in_place(op: Op, values: list[Any], out_dtype: Any) -> Any:
    same = all([values[i - 1] is values[i] for i in op.states_out])
    once = [None if same and i in op.states_in else value for i, value in enumerate(values)]
    arguments = _IN_PLACE[op.name].arguments(once, same, out_dtype)
    return getattr(torch.ops.linrec, op.name + "_")(*arguments)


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


def _refuse_forward_mode(op: Op) -> None:
    """PyTorch drops the tangents of a custom op's inputs, so the op cannot ask if there are any."""
    if forward_ad._current_level >= 0:
        raise no_forward_mode(op)


def _fake_outputs(op: Op, values: list[Any], with_state: bool, out_dtype: Any) -> list[Tensor]:
    """Asks the library about one token, so that batch, time and sequences stay symbolic."""
    _refuse_forward_mode(op)
    views = [value if i in op.options else None for i, value in enumerate(values)]
    if op.get(values, "squares") is not None:  # the shapes are those of a whole layer's outputs
        views[op.position["norm_ranks"]], out_dtype = 0, out_dtype or torch.float32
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
    signature = _FUNCTIONAL[op.name]

    def run(*arguments: Any) -> list[Tensor]:
        _refuse_forward_mode(op)
        values, with_state, out_dtype = signature.values(arguments)
        _torch.forward(op, values, with_state, out_dtype)
        return [values[i] for i in op.outputs if values[i] is not None]

    def fake(*arguments: Any) -> list[Tensor]:
        return _fake_outputs(op, *signature.values(arguments))

    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        values = signature.values(inputs)[0]
        ctx.options = [value if i in op.options else None for i, value in enumerate(values)]
        ctx.save_for_backward(*(values[i] for i in op.inputs))
        ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, incoming: list[Tensor | None]) -> tuple[Tensor | None, ...]:
        values = list(ctx.options)
        for i, tensor in zip(op.inputs, ctx.saved_tensors, strict=True):
            values[i] = tensor
        given = list(zip(signature.fields, ctx.needs_input_grad, strict=False))
        wanted = [i for i, needed in given if needed]
        arguments = _BACKWARD[op.name].arguments(values, incoming, wanted)
        gradients = getattr(torch.ops.linrec, op.name + "_backward")(*arguments)
        found = dict(zip(wanted, gradients, strict=True))
        return tuple(found.get(i) for i, _ in given)

    schema = signature.schema("Tensor[]")
    defined = torch.library.custom_op(f"linrec::{op.name}", run, mutates_args=(), schema=schema)
    defined.register_fake(fake)
    defined.register_autograd(differentiate, setup_context=setup_context)


def _define_backward(op: Op) -> None:
    """An op without a backward has one too, which refuses when it runs, not when it is traced."""
    signature = _BACKWARD[op.name]

    def run(*arguments: Any) -> list[Tensor]:
        _refuse_forward_mode(op)
        values, incoming, wanted = signature.values(arguments)
        for i, gradient in zip(op.outputs, incoming, strict=False):
            values[i] = gradient
        # The dispatcher resolves the negative bit, but not in a list of optional tensors.
        return _torch.backward(op, _torch.resolve_negation(op, values), wanted)

    def fake(*arguments: Any) -> list[Tensor]:
        values, _, wanted = signature.values(arguments)
        return [_torch.empty_gradient(op, i, values[i]) for i in wanted]

    def differentiate(ctx: Any, incoming: Any) -> None:
        raise no_second_derivative(op)

    name, schema = f"linrec::{op.name}_backward", signature.schema("Tensor[]")
    defined = torch.library.custom_op(name, run, mutates_args=(), schema=schema)
    defined.register_fake(fake)
    defined.register_autograd(differentiate)


def _define_in_place(op: Op) -> None:
    signature = _IN_PLACE[op.name]

    def run(*arguments: Any) -> Any:
        _refuse_forward_mode(op)
        values, same, out_dtype = signature.values(arguments)
        for i in op.states_out if same else ():
            values[i - 1] = values[i]
        _torch.forward(op, values, False, out_dtype)
        return values[op.out]

    def fake(*arguments: Any) -> Tensor:
        values, _, out_dtype = signature.values(arguments)
        return _fake_outputs(op, values, False, out_dtype)[0]

    name, pools = f"linrec::{op.name}_", [op.fields[i].name for i in op.written if i != op.out]
    schema = signature.schema("Tensor")
    torch.library.custom_op(name, run, mutates_args=pools, schema=schema).register_fake(fake)


for _op in OPS.values():
    _define_functional(_op)
    _define_backward(_op)
    if _op.states_out:
        _define_in_place(_op)
