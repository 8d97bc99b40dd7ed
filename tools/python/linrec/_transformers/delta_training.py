"""All that lies between a gated-delta layer's projections, as one function of autograd.

Beside the three ops on their own, that spares the host a dozen nodes of the graph, and the device
the concatenation of dq, dk and dv.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .._schema import OPS, Op
from .._torch_autograd import PLAIN_TYPES, apply_backward, is_watched, strides_of
from .._torch_prepared import prepared
from .rows import split_qkv

_CONV, _RULE, _NORM = OPS["causal_conv"], OPS["gated_delta"], OPS["rms_norm"]
_INPUTS = ("qkv", "z", "dt", "beta", "conv_weight", "A_log", "dt_bias", "norm_weight", "offsets")
_KEPT = ("convolved", "y", "saved")


class Options(NamedTuple):
    key_heads: int
    key_dim: int
    value_dim: int
    eps: float
    gate_sigmoid: bool
    beta_max: float
    decay_floor: float | None = None

    def heads_of(self, qkv: Tensor) -> list[Tensor]:
        parts = split_qkv(qkv, self.key_heads * self.key_dim)
        widths = self.key_dim, self.key_dim, self.value_dim
        return [part.unflatten(2, (-1, width)) for part, width in zip(parts, widths, strict=True)]


def _values(op: Op, **named: Any) -> list[Any]:
    values: list[Any] = [0 if i in op.options else None for i in range(len(op.fields))]
    for name, value in named.items():
        i = op.position[name]
        values[i] = op.read_option(i, value) if i in op.options else value
    return values


def _conv(t: dict[str, Any], out: Tensor | None = None) -> list[Any]:
    weight = t["conv_weight"].squeeze(1)
    return _values(_CONV, x=t["qkv"], weight=weight, seq_offsets=t["offsets"], silu=True, out=out)


def _rule(t: dict[str, Any], o: Options, out: Tensor | None = None) -> list[Any]:
    named = dict(zip("qkv", o.heads_of(t["convolved"]), strict=True), out=out)
    named.update({name: t[name] for name in ("dt", "beta", "A_log", "dt_bias")})
    gates = {"beta_max": o.beta_max, "decay_floor": o.decay_floor}
    return _values(_RULE, seq_offsets=t["offsets"], qk_l2norm=True, **gates, **named)


def _norm(t: dict[str, Any], o: Options, out: Tensor | None = None) -> list[Any]:
    named = {"x": t["y"], "gate": t["z"].reshape(t["y"].shape), "weight": t["norm_weight"]}
    return _values(_NORM, eps=o.eps, gate_sigmoid=o.gate_sigmoid, out=out, **named)


def _run(op: Op, values: list[Any], save: bool = False) -> tuple[Tensor, Tensor | None]:
    saved = _torch.forward(op, values, False, None, save)
    return values[op.out], saved


@prepared
def _forward(options: Options, **t: Any) -> tuple[Tensor | None, ...]:
    t["convolved"], _ = _run(_CONV, _conv(t))
    t["y"], saved = _run(_RULE, _rule(t, options), True)
    return _run(_NORM, _norm(t, options))[0], t["convolved"], t["y"], saved


@prepared
def _backward(
    d_out: Tensor, options: Options, needed: tuple[bool, ...], watched: bool, **t: Any
) -> tuple[Tensor | None, ...]:
    wanted = {name for name, is_needed in zip(_INPUTS, needed, strict=True) if is_needed}
    found: dict[str, Tensor] = {}

    def differentiate(
        op: Op, values: list[Any], names: dict[str, str], into: Sequence[Tensor] = ()
    ) -> None:
        """Finds the wanted gradients among `names`, which gives each one's field."""
        chosen = [name for name in names if name in wanted]
        fields = [op.position[names[name]] for name in chosen]
        saved = t["saved"] if op is _RULE else None
        if watched:
            gradients = apply_backward(op, values, fields, saved)
        else:
            gradients = _torch.backward(op, values, fields, saved, into)
        found.update(zip(chosen, gradients, strict=True))

    convolves = bool(wanted & {"qkv", "conv_weight"})
    wanted |= {*"qkv"} if convolves else set()
    wanted |= {"y"} if wanted - {"z", "norm_weight"} else set()
    differentiate(_NORM, _norm(t, options, d_out), {"y": "x", "z": "gate", "norm_weight": "weight"})
    if "y" in wanted:
        d_convolved = torch.empty_like(t["convolved"])
        names = {name: name for name in (*"qkv", "dt", "beta", "A_log", "dt_bias")}
        into = options.heads_of(d_convolved) if convolves else []
        differentiate(_RULE, _rule(t, options, found["y"]), names, into)
    if convolves:
        if watched:
            d_convolved = torch.cat([found[name].flatten(2) for name in "qkv"], 2)
        differentiate(_CONV, _conv(t, d_convolved), {"qkv": "x", "conv_weight": "weight"})
    return tuple(found[name].reshape(t[name].shape) if name in found else None for name in _INPUTS)


class _Mixer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Options, *inputs: Any) -> Any:
        out, *kept = _forward(options=options, **dict(zip(_INPUTS, inputs, strict=True)))
        ctx.options, ctx.strides = options, strides_of([*inputs, *kept])
        ctx.save_for_backward(*inputs, *kept)
        return out

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        (d_out,), tensors = incoming, ctx.saved_tensors
        t = dict(zip(_INPUTS + _KEPT, tensors, strict=True))
        if strides_of(tensors) != ctx.strides:  # a hook, such as save_on_cpu, has packed them
            t["saved"] = None
        watched = torch.is_grad_enabled() or not is_plain(d_out)
        needed = tuple(ctx.needs_input_grad[1:])
        return None, *_backward(
            d_out=d_out, options=ctx.options, needed=needed, watched=watched, **t
        )


def is_plain(*tensors: Tensor) -> bool:
    """Whether the library may read these as they are, with nothing but autograd watching."""
    return not is_watched() and all(
        type(tensor) in PLAIN_TYPES and not (tensor.is_meta or tensor.is_neg())
        for tensor in tensors
    )


def mix(options: Options, **inputs: Tensor | None) -> Any:
    return _Mixer.apply(options, *[inputs[name] for name in _INPUTS])
