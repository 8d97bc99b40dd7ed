"""What lies between the projections of vLLM's layers. A layer is read by vLLM's names for its
sizes and weights, and its tensors are [tokens, ...] for this rank.
"""

from typing import Any, NamedTuple

from torch import Tensor

from .. import ops
from .steps import Part


class Pools(NamedTuple):
    convolution: Tensor
    """[rows, channels, columns]"""
    recurrence: Tensor
    """[rows, heads, values, keys]"""


def _filter(conv: Any) -> Tensor:
    """On processors with AVX-512's bf16, vLLM repacks the weight as it loads, and keeps a copy."""
    weight: Tensor = getattr(conv, "_cpu_unpacked_conv_weight", conv.weight)
    return weight.flatten(1)


def _by_key_head(layer: Any, qkvz: Tensor, ba: Tensor) -> dict[str, Tensor]:
    key_heads = layer.num_k_heads // layer.tp_size
    keys, values = layer.head_k_dim, layer.value_dim // layer.num_k_heads
    widths = [keys, keys, values, values]
    if layer.gqa_interleaved_layout:
        views = [*qkvz.unflatten(1, (key_heads, -1)).split(widths, 2)]
        views += ba.unflatten(1, (key_heads, -1)).chunk(2, 2)
    else:
        flat = *qkvz.split([key_heads * width for width in widths], 1), *layer.split_ba(ba)
        views = [tensor.unflatten(1, (key_heads, -1)) for tensor in flat]
    return dict(zip("qkvzba", views, strict=True))


def gated_delta(
    layer: Any, parts: list[Part], pools: Pools, qkvz: Tensor, ba: Tensor, out: Tensor
) -> None:
    states = pools.recurrence.mT
    rest: dict[str, Any] = {"conv_state_in": pools.convolution, "ssm_state_in": states}
    rest.update(conv_state_out=pools.convolution, ssm_state_out=states)
    rest.update(conv_weight=_filter(layer.conv1d), A_log=layer.A_log, dt_bias=layer.dt_bias)
    rest.update(norm_weight=layer.norm.weight, eps=layer.norm.eps)
    rest.update(gate_sigmoid=layer.norm.activation == "sigmoid")
    for part in parts:
        views = _by_key_head(layer, qkvz[part.tokens], ba[part.tokens])
        given: Any = {name: view[None] for name, view in views.items()} | part.recurrence
        if part.convolution is not part.recurrence:
            given |= {"conv_" * k.startswith("slots") + k: v for k, v in part.convolution.items()}
        if isinstance(part.tokens, slice):
            ops.gated_delta_mixer(**given, **rest, seq_offsets=part.offsets, out=part.take(out))
        else:
            out[part.tokens] = ops.gated_delta_mixer(**given, **rest, seq_offsets=part.offsets)[0]


def mamba2(layer: Any, parts: list[Part], pools: Pools, projected: Tensor, out: Tensor) -> None:
    """The gate stays with vLLM's norm, which may span ranks."""
    inner, heads = layer.tped_intermediate_size, layer.tped_dt_size
    _, inputs, dt = projected.split([inner, layer.tped_conv_size, heads], 1)
    for part in parts:
        convolved = ops.causal_conv(
            x=part.take(inputs),
            weight=_filter(layer.conv1d),
            bias=layer.conv1d.bias,
            silu=True,
            state_in=pools.convolution,
            state_out=pools.convolution,
            seq_offsets=part.offsets,
            **part.convolution,
        )
        B, C = convolved[..., inner:].unflatten(2, (2, -1, layer.ssm_state_size)).unbind(2)
        ops.ssd(
            x=convolved[..., :inner].unflatten(2, (heads, -1)),
            dt=part.take(dt),
            A=layer.A,
            B=B,
            C=C,
            D=layer.D,
            dt_bias=layer.dt_bias,
            dt_softplus=True,
            out=part.take(out).unflatten(2, (heads, -1)),
            state_in=pools.recurrence,
            state_out=pools.recurrence,
            seq_offsets=part.offsets,
            **part.recurrence,
        )
