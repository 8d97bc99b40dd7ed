"""The ops under eager autograd and the transforms of `torch.func`.

A call here has no outputs and no slots. Its backward pass is an autograd function too, so that a
second derivative reaches it and is refused, instead of counting as zero.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _torch
from ._native import UnsupportedError
from ._schema import Op

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_traced() -> bool:
    """Whether a tracer or a dispatch mode, such as make_fx's, has to see each op."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
        or torch._C._is_tracing()
    )


def is_watched() -> bool:
    """Whether anything but eager autograd has to see each op."""
    return (
        torch.compiler.is_compiling()
        or is_traced()
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
    )


def no_forward_mode(op: Op) -> UnsupportedError:
    return UnsupportedError(f"{op.name}: forward-mode derivatives are not implemented")


def no_second_derivative(op: Op) -> UnsupportedError:
    return UnsupportedError(f"{op.name}: second derivatives are not implemented")


def apply(op: Op, values: list[Any], with_state: bool, out_dtype: Any) -> Any:
    """The op's outputs, recorded for whichever of autograd and `torch.func` is at work."""
    function = _Transformed if torch._C._are_functorch_transforms_active() else _Forward
    return function.apply(op, with_state, out_dtype, *values)


def apply_backward(op: Op, values: list[Any], wanted: Sequence[int], saved: Tensor | None) -> Any:
    """As `_torch.backward`, for whatever is watching."""
    return _Backward.apply(op, tuple(wanted), saved, *values)


def _needs_dispatcher(op: Op, values: Sequence[Any]) -> bool:
    tensors = [values[i] for i in op.tensors if values[i] is not None]
    return is_traced() or any(type(t) not in PLAIN_TYPES or t.is_meta for t in tensors)


def _save(ctx: Any, op: Op, values: Sequence[Any], saved: Tensor | None) -> None:
    inputs = [values[i] for i in op.inputs]
    ctx.op, ctx.strides = op, strides_of(inputs)
    ctx.options = [None if i in op.tensors else value for i, value in enumerate(values)]
    ctx.save_for_backward(saved, *inputs)
    ctx.set_materialize_grads(False)


def strides_of(tensors: Sequence[Any]) -> list[tuple[int, ...]]:
    return [tensor.stride() for tensor in tensors if tensor is not None]


def _backward(ctx: Any, *incoming: Tensor | None) -> Any:
    op, values = ctx.op, list(ctx.options)
    saved, *inputs = ctx.saved_tensors
    if strides_of(inputs) != ctx.strides:  # a hook, such as save_on_cpu, has packed them
        saved = None
    for i, tensor in zip([*op.inputs, *op.outputs], [*inputs, *incoming], strict=False):
        values[i] = tensor
    wanted = tuple(i for i in op.inputs if ctx.needs_input_grad[3 + i])
    recorded = (
        torch.is_grad_enabled()
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
    )
    gradients = (_Backward.apply if recorded else _Backward.forward)(op, wanted, saved, *values)
    found = dict(zip(wanted, gradients, strict=True))
    return None, None, None, *(found.get(i) for i in range(len(values)))


class _Forward(torch.autograd.Function):
    """Eager autograd. Unlike a traced graph it can keep `saved`, whose size is the device's."""

    @staticmethod
    def forward(ctx: Any, op: Op, with_state: bool, out_dtype: Any, *given: Any) -> Any:
        values = list(given)
        _save(ctx, op, given, _torch.forward(op, values, with_state, out_dtype, op.has_backward))
        return tuple(values[i] for i in op.outputs if values[i] is not None)

    backward = staticmethod(_backward)


class _Transformed(torch.autograd.Function):
    """The form that `torch.func` needs. It costs more a call, and keeps no `saved`."""

    @staticmethod
    def forward(op: Op, with_state: bool, out_dtype: Any, *given: Any) -> Any:
        values = _torch.resolve_negation(op, given)
        if _needs_dispatcher(op, values):
            from . import torch_library

            return tuple(torch_library.functional(op, values, with_state, out_dtype))
        _torch.forward(op, values, with_state, out_dtype)
        return tuple(values[i] for i in op.outputs if values[i] is not None)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _save(ctx, inputs[0], inputs[3:], None)

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise no_forward_mode(ctx.op)

    @staticmethod
    def vmap(info: Any, dims: Any, op: Op, with_state: bool, out_dtype: Any, *values: Any) -> Any:
        def run(sample: list[Any]) -> Any:
            return apply(op, sample, with_state, out_dtype)

        return _mapped(run, op, values, dims[3:], info.batch_size)


class _Backward(torch.autograd.Function):
    """The gradients at the `wanted` positions. Each output's place holds that output's gradient."""

    @staticmethod
    def forward(op: Op, wanted: tuple[int, ...], saved: Tensor | None, *given: Any) -> Any:
        values = _torch.resolve_negation(op, given)
        if _needs_dispatcher(op, values):
            from . import torch_library

            return tuple(torch_library.backward(op, values, wanted))
        return tuple(_torch.backward(op, values, wanted, saved))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.op = inputs[0]

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        raise no_second_derivative(ctx.op)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise no_forward_mode(ctx.op)

    @staticmethod
    def vmap(info: Any, dims: Any, op: Op, wanted: tuple[int, ...], _: Any, *values: Any) -> Any:
        def run(sample: list[Any]) -> Any:
            return _Backward.apply(op, wanted, None, *sample)

        return _mapped(run, op, values, dims[3:], info.batch_size, wanted)


def _mapped(
    run: Callable[[list[Any]], Sequence[Tensor]],
    op: Op,
    values: Sequence[Any],
    dims: Sequence[int | None],
    samples: int,
    wanted: Sequence[int] = (),
) -> tuple[tuple[Tensor, ...], int]:
    """The rule for vmap: the results of `run` for every sample, and the axis that they are on.

    The samples join the batch of one call, unless they have parameters of their own, want the
    gradients of parameters, or are packed. Then each gets a call.
    """
    moved = {i: values[i].movedim(dim, 0) for i, dim in enumerate(dims) if dim is not None}
    batched = [i for i in op.tensors if op.fields[i].axes[0] in ("batch", "slots")]
    if op.get(list(values), "seq_offsets") is not None or not {*moved, *wanted} <= {*batched}:
        results = [
            run([moved[i][n] if i in moved else value for i, value in enumerate(values)])
            for n in range(samples)
        ]
        return tuple(torch.stack(each) for each in zip(*results, strict=True)), 0

    joined, rows = list(values), (moved[0][0] if 0 in moved else values[0]).shape[0]
    for i in batched:
        if values[i] is not None:
            tensor = moved[i] if i in moved else values[i].expand(samples, *values[i].shape)
            joined[i] = tensor.flatten(0, 1)
    return tuple(result.unflatten(0, (samples, rows)) for result in run(joined)), 0
