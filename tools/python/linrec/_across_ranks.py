"""How a call of `linrec.distributed` passes states and their gradients between ranks."""

from __future__ import annotations

import contextlib
import inspect
import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, distributed
from torch.nn.functional import pad

from . import _torch, _torch_routes, ops
from ._native import ArgumentError
from ._placement import agree, gather, place
from ._schema import INDEX, OPS, OUT, STATE, Op
from ._torch_autograd import no_second_derivative, strides_of
from ._torch_validate import validate

_DEFAULTS = {
    name: {p.name: p.default for p in inspect.signature(getattr(ops, name)).parameters.values()}
    for name, op in OPS.items()
    if op.has_backward
}
_FACTS = ("shapes and types", "options", "seq_offsets", "whether there are gradients")


_accepted: set[Hashable] = set()
"""The forms of call that the library has found valid. Asking it takes longer than the kernels."""


def _read_values(op: Op, arguments: dict[str, Any]) -> list[Any]:
    """The op's fields in their order."""
    for key, value in arguments.items():
        field = op.fields[op.position[key]] if key in op.position else None
        if (
            field is None
            or value is not None
            and (field.role & (OUT | STATE) or field.type == INDEX)
        ):
            raise ArgumentError(f"{op.name}: linrec.distributed takes no {key}")
    given = _DEFAULTS[op.name] | arguments
    values = [given[field.name] for field in op.fields]
    for i in op.options:
        values[i] = op.read_option(i, values[i])
    for i in op.inputs:
        if values[i] is inspect.Parameter.empty:
            raise op.refusal(i, "is required, but absent")
        if values[i] is not None and not isinstance(values[i], Tensor):
            raise op.refusal(i, f"is a {type(values[i]).__name__}, not a tensor")
    _torch_routes.autocast(op, values)
    form = op.name, *((x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in values)
    if form not in _accepted:
        validate(op.name, values)
        if len(_accepted) > 256:
            _accepted.clear()
        _accepted.add(form)
    return _torch.resolve_negation(op, values)


def _group_device(group: Any, arguments: dict[str, Any]) -> torch.device:
    """Where a message can be sent from, even if the arguments are of no use."""
    backend = str(distributed.get_backend(group))
    if "nccl" not in backend or "gloo" in backend:
        return torch.device("cpu")
    on_gpu = [x.device for x in arguments.values() if isinstance(x, Tensor) and x.is_cuda]
    return on_gpu[0] if on_gpu else torch.device("cuda", torch.cuda.current_device())


class _Call:
    """A call that all ranks have agreed on. A subclass says how states pass between them."""

    def __init__(self, name: str, group: Any, offsets: Any, arguments: dict[str, Any]) -> None:
        self.op, self.group = OPS[name], group
        self.out_dtype = arguments.pop("out_dtype", None)
        self.along_time = [i for i in self.op.tensors if self.op.fields[i].axes[1:2] == ["time"]]
        device = _group_device(group, arguments)
        try:
            self.values = _read_values(self.op, arguments)
            offsets = self._read_offsets(offsets)
            facts = dict(zip(_FACTS, self._facts(offsets), strict=True))
        except Exception:  # which the other ranks must hear of, or they would wait for ever
            with contextlib.suppress(ArgumentError):
                agree(name, group, device, None, dict.fromkeys(_FACTS))
            raise
        lengths = agree(name, group, device, self.values[0].shape[1], facts)
        self.place = place(name, offsets, lengths, distributed.get_rank(group))

    def _read_offsets(self, offsets: Any) -> tuple[int, ...] | None:
        first = self.values[0]
        if self.out_dtype not in (None, torch.float32, first.dtype):
            raise self.op.refusal(self.op.out, f"is float32 or {first.dtype}, not {self.out_dtype}")
        if offsets is None:
            return None
        if len(first) != 1:
            raise ArgumentError(f"{self.op.name}: seq_offsets needs a batch of 1, not {len(first)}")
        return tuple(
            map(operator.index, offsets.tolist() if hasattr(offsets, "tolist") else offsets)
        )

    def _facts(self, offsets: Hashable) -> tuple[Hashable, ...]:
        op, shapes, needs = self.op, [], []
        for i in op.inputs:
            if (tensor := self.values[i]) is not None:
                shape = tuple(tensor.shape)
                shape = (shape[0], "time", *shape[2:]) if i in self.along_time else shape
                shapes.append((op.fields[i].name, shape, tensor.dtype))
                needs += [op.fields[i].name] * (tensor.requires_grad and torch.is_grad_enabled())
        options = tuple((op.fields[i].name, self.values[i]) for i in op.options)
        return (op.name, *shapes), options, offsets, tuple(needs)

    def run(self) -> Tensor:
        op, values = self.op, self.values
        if self.place.offsets is not None:
            on_host = torch.tensor(self.place.offsets, device="cpu")
            values[op.position["seq_offsets"]] = on_host.to(values[0].device, non_blocking=True)
        if not self.place.is_cut:
            _torch_routes.run(op, values, False, self.out_dtype)
            return cast("Tensor", values[op.out])
        self.values = [None if i in op.tensors else value for i, value in enumerate(values)]
        inputs = [values[i] for i in op.inputs]
        trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
        return cast("Tensor", _AcrossRanks.apply(self, trains, *inputs))

    def with_inputs(self, inputs: Sequence[Any]) -> list[Any]:
        values = list(self.values)
        for i, tensor in zip(self.op.inputs, inputs, strict=True):
            values[i] = tensor
        return values

    def only(self, values: list[Any], tokens: slice) -> list[Any]:
        """The values of one sequence, as a row."""
        part = list(values)
        if self.place.offsets is not None:
            part[self.op.position["seq_offsets"]] = None
            for i in self.along_time:
                part[i] = None if part[i] is None else part[i][:, tokens]
        return part

    def as_pool(self, state: Tensor | None, is_first: bool) -> Tensor | None:
        """Gives the rank's other sequences rows of zeros beside this one's."""
        others = 0 if self.place.offsets is None else len(self.place.offsets) - 2
        if state is None or not others:
            return state
        return pad(state, (0, 0) * (state.dim() - 1) + ((0, others) if is_first else (others, 0)))

    def first_state(self, values: list[Any]) -> tuple[Tensor | None, Tensor | None]:
        """Where this rank's first sequence starts, and what `gradients` needs of the exchange."""
        raise NotImplementedError

    def gradients(
        self, values: list[Any], wanted: list[int], kept: Any, saved: Any
    ) -> list[Tensor]:
        """As `_torch.backward`, with what the other ranks' outputs add."""
        raise NotImplementedError


class Recurrence(_Call):
    def _shapes(self, values: list[Any]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Those of N and of M."""
        if self.op.name == "ssd":
            x, B = self.op.get(values, "x"), self.op.get(values, "B")
            return (len(x), *x.shape[2:], B.shape[3]), (len(x), x.shape[2])
        k, v = self.op.get(values, "k"), self.op.get(values, "v")
        rows = len(v), v.shape[2], k.shape[3]
        return (*rows, v.shape[3]), (*rows, k.shape[3])

    def first_state(self, values: list[Any]) -> tuple[Tensor | None, Tensor | None]:
        """No rank reads the summary of one whose last sequence ends there."""
        of_N, of_M = self._shapes(values)
        sizes = [math.prod(of_N), math.prod(of_M)]
        new = values[0].new_empty if self.place.later else values[0].new_zeros
        own = new(sum(sizes), dtype=torch.float32)
        if self.place.later:
            last, (N, M) = self.only(values, self.place.last), own.split(sizes)
            last[self.op.states_out[0]] = N.view(of_N)
            _torch.summarise(self.op, last, M.view(of_M))
        N, M = gather(own, self.group).split(sizes, 1)
        N, M = N.unflatten(1, of_N), M.unflatten(1, of_M)
        return _chain(self.place.earlier, M, N), M

    def gradients(
        self, values: list[Any], wanted: list[int], kept: Any, saved: Any
    ) -> list[Tensor]:
        op, M = self.op, kept
        if self.place.earlier:
            first = self.only(values, self.place.first)
            first[op.states_in[0]] = first[op.states_in[0]][: len(values[0])]
            (own,) = _torch.backward(op, first, op.states_in)
        else:
            own = M.new_zeros(self._shapes(values)[0])
        G = gather(own, self.group)
        d_last = _chain(self.place.later[::-1], M.mT if M.dim() == G.dim() else M, G)
        values[op.states_out[0]] = self.as_pool(d_last, False)
        return _torch.backward(op, values, wanted, saved)


def _chain(ranks: list[int], M: Tensor, added: Tensor) -> Tensor | None:
    """Takes a state from zeros through these ranks' M, adding each one's own term."""
    if not ranks:
        return None
    state = added[ranks[0]].clone()
    for rank in ranks[1:]:
        if M.dim() == added.dim():  # as an operation in place, autocast leaves this in float32
            after = added[rank].clone()
            after.flatten(0, 1).baddbmm_(M[rank].flatten(0, 1), state.flatten(0, 1))
            state = after
        else:
            diagonal = M[rank].view(*M.shape[1:], *[1] * (added.dim() - M.dim()))
            state = torch.addcmul(added[rank], diagonal, state)
    return state


class Convolution(_Call):
    """Each rank passes on its last width - 1 inputs, with zeros before them if it has fewer."""

    def _sources(self, lookback: int) -> list[tuple[int, int]]:
        """The rank and the place in its tail of each token of this one's lookback that exists."""
        counts = [(rank, min(self.place.lengths[rank], lookback)) for rank in self.place.earlier]
        sources = [(rank, at) for rank, n in counts for at in range(lookback - n, lookback)]
        return sources[max(len(sources) - lookback, 0) :]

    def _tail(self, x: Tensor, lookback: int) -> Tensor:
        last = x[:, self.place.last] if self.place.later else x[:, :0]
        return last[:, max(last.shape[1] - lookback, 0) :]

    def first_state(self, values: list[Any]) -> tuple[Tensor | None, Tensor | None]:
        lookback = self.op.get(values, "weight").shape[1] - 1
        tail = self._tail(values[0], lookback)
        tails = gather(pad(tail, (0, 0, lookback - tail.shape[1], 0)).contiguous(), self.group)
        columns = [tails[rank, :, at] for rank, at in self._sources(lookback)]
        state = pad(torch.stack(columns, 2), (lookback - len(columns), 0)) if columns else None
        return state, None

    def gradients(
        self, values: list[Any], wanted: list[int], kept: Any, saved: Any
    ) -> list[Tensor]:
        op, x, lookback = self.op, values[0], self.op.get(values, "weight").shape[1] - 1
        if 0 not in wanted:
            return _torch.backward(op, values, wanted, saved)
        sources = self._sources(lookback)
        found = _torch.backward(op, values, wanted + op.states_in * bool(sources), saved)
        shape = distributed.get_world_size(self.group), len(x), lookback, x.shape[2]
        tails = x.new_zeros(shape, dtype=torch.float32)
        for column, (rank, at) in enumerate(sources, lookback - len(sources)):
            tails[rank, :, at] = found[-1][: len(x), :, column]
        distributed.all_reduce(tails, group=self.group)
        tail = self._tail(found[0], lookback)
        tail += tails[distributed.get_rank(self.group), :, lookback - tail.shape[1] :]
        return found[: len(wanted)]


class _AcrossRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, trains: bool, *inputs: Any) -> Any:
        op, values = call.op, call.with_inputs(inputs)
        state, kept = call.first_state(values)
        values[op.states_in[0]] = call.as_pool(state, True)
        saved = _torch.forward(op, values, False, call.out_dtype, trains)
        inputs = tuple(values[i] for i in op.inputs)
        ctx.call, ctx.strides = call, strides_of(inputs)
        ctx.save_for_backward(kept, saved, *inputs)
        return values[op.out]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        call, op, (kept, saved, *inputs) = ctx.call, ctx.call.op, ctx.saved_tensors
        if torch.is_grad_enabled():
            raise no_second_derivative(op)
        values = call.with_inputs(inputs)
        values[op.out] = d_out.resolve_neg()
        wanted = [
            i for i, needed in zip(op.inputs, ctx.needs_input_grad[2:], strict=True) if needed
        ]
        saved = saved if strides_of(inputs) == ctx.strides else None
        found = dict(zip(wanted, call.gradients(values, wanted, kept, saved), strict=True))
        return None, None, *(found.get(i) for i in op.inputs)
