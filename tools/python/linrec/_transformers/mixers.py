"""The forward passes of the mixers, from [batch, time, hidden] to the same.

Projections and norms are called as the layer's own modules, so adapters, quantised weights and
hooks on them keep working. Only a norm that has none of those may be fused with its mixer. Each
function takes the layer, its input, transformers' cache, the padding mask [batch, time], and the
samples of a packed batch.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from .. import ops
from .._torch_prepared import prepared
from ..compat._common import literally
from . import norms
from .packing import PackedBatch
from .rows import SILU, Rows, masked, one_type

_RATES = ("A", "D", "dt_bias", "dt_softplus", "dt_min", "dt_max")


def _project_step(layer: Any, step: Tensor) -> tuple[Tensor, Tensor | None]:
    """Mamba's dt, and the bias still to add. As in transformers, a plain weight is not called."""
    weight = getattr(layer.dt_proj, "weight", None)
    plain = isinstance(weight, Tensor) and weight.is_floating_point() and weight.element_size() > 1
    if plain and not hasattr(layer.config, "_is_quantized"):
        return linear(step, layer.dt_proj.weight), layer.dt_proj.bias
    return layer.dt_proj(step), None


def mamba(
    layer: Any,
    x: Tensor,
    cache: Any = None,
    mask: Tensor | None = None,
    packed: PackedBatch | None = None,
) -> Any:
    """Mamba; Falcon Mamba and Jamba also normalise dt, B and C."""
    rows, state_dim = Rows(layer, cache, packed), layer.ssm_state_size
    u, z = layer.in_proj(masked(x, mask)).chunk(2, 2)
    u = masked(rows.convolve(layer.conv1d, u, layer.activation), mask)
    step, B, C = layer.x_proj(u).split([layer.time_step_rank, state_dim, state_dim], 2)
    if hasattr(layer, "dt_layernorm"):
        step, B, C = layer.dt_layernorm(step), layer.b_layernorm(B), layer.c_layernorm(C)
    dt, dt_bias = _project_step(layer, step)
    y = rows.scan(
        ops.selective_scan,
        one_type(x=u, dt=dt, B=B.unsqueeze(2), C=C.unsqueeze(2), z=z),
        A=-layer.A_log.float().exp(),
        D=layer.D,
        dt_bias=dt_bias,
        dt_softplus=True,
    )
    return layer.out_proj(y.to(x.dtype))


def zamba(
    layer: Any,
    x: Tensor,
    cache: Any = None,
    mask: Tensor | None = None,
    packed: PackedBatch | None = None,
) -> Any:
    """Mamba with heads, each of which has its own B and C: the scan's groups."""
    rows, heads, state_dim = Rows(layer, cache, packed), layer.n_mamba_heads, layer.ssm_state_size
    interleaved = layer.in_proj(masked(x, mask)).unflatten(2, (-1, 2))
    u, z = interleaved.movedim(3, 0).contiguous().unbind(0)
    u = masked(rows.convolve(layer.conv1d, u, layer.activation), mask)
    projected = torch.einsum("bthc,hrc->bthr", u.unflatten(2, (heads, -1)), layer.x_proj_weight)
    step, B, C = projected.split([layer.time_step_rank, state_dim, state_dim], 3)
    dt = torch.einsum("bthr,hcr->bthc", step, layer.dt_proj_weight).flatten(2)
    y = rows.scan(
        ops.selective_scan,
        one_type(x=u, dt=dt, B=B, C=C, z=z),
        heads,
        A=-layer.A_log.float().exp().flatten(0, 1),
        D=layer.D.flatten(),
        dt_bias=layer.dt_proj_bias.flatten(),
        dt_softplus=True,
    )
    return layer.out_proj(y.to(x.dtype))


def _ssd_tokens(
    uBC: Tensor, dt: Tensor, inner: int, heads: int, groups: int, state_dim: int
) -> dict[str, Any]:
    u, B, C = uBC.split([inner, groups * state_dim, groups * state_dim], 2)
    B, C = B.unflatten(2, (groups, -1)), C.unflatten(2, (groups, -1))
    return {"x": u.unflatten(2, (heads, -1)), "dt": dt, "B": B, "C": C}


@prepared
def _mamba2_step(
    projected: Tensor, sizes: Any, state: Tensor, norm_weight: Tensor, norm: Any, **rest: Any
) -> tuple[Tensor]:
    """What lies between the projections, on a cache. `rest` is for the convolution and for ssd."""
    rates = {name: rest.pop(name) for name in _RATES}
    weight = rest.pop("weight").squeeze(1)
    z, uBC, dt = projected.split([sizes[0], len(weight), sizes[1]], 2)
    tokens = _ssd_tokens(ops.causal_conv(x=uBC, weight=weight, silu=True, **rest), dt, *sizes)
    y = ops.ssd(**tokens, state_in=state, state_out=state, **rates)
    return (norms.normalise(y.flatten(2), z, norm_weight, **dict(norm)),)


def mamba2(
    layer: Any,
    x: Tensor,
    cache: Any = None,
    mask: Tensor | None = None,
    packed: PackedBatch | None = None,
) -> Any:
    """Mamba-2; Falcon-H1 also scales both sides of the first projection, and may have no norm."""
    rows, inner = Rows(layer, cache, packed), layer.intermediate_size
    if hasattr(layer, "mup_vector"):
        projected = layer.in_proj(masked(x, mask) * layer.ssm_in_multiplier) * layer.mup_vector
    else:
        projected = layer.in_proj(masked(x, mask))
    sizes = inner, layer.num_heads, layer.n_groups, layer.ssm_state_size
    rates = {"A": -layer.A_log.float().exp(), "D": layer.D, "dt_bias": layer.dt_bias}
    low, high = layer.time_step_limit
    rates.update(dt_softplus=True, dt_min=max(low, 0.0), dt_max=literally(high))
    norm = layer.norm if getattr(layer, "mamba_rms_norm", True) else None

    usual = mask is None and layer.activation in SILU and norm is not None
    if usual and rows.updates_in_place() and norms.can_be_fused(norm):
        conv, uBC = layer.conv1d, projected[..., inner : inner + layer.conv_dim]
        rest = {"projected": projected, "weight": conv.weight, "bias": conv.bias, "sizes": sizes}
        rest.update(state=rows.cached.recurrent_states[0], norm_weight=layer.norm.weight)
        rest.update(norm=tuple(norms.mamba2_options(norm, inner).items()), **rates)
        (y,) = rows.with_history(_mamba2_step, "state", uBC, conv.weight.shape[2], **rest)
    else:
        z, uBC, dt = projected.split([inner, layer.conv_dim, layer.num_heads], 2)
        uBC = masked(rows.convolve(layer.conv1d, uBC, layer.activation), mask)
        y = rows.scan(ops.ssd, _ssd_tokens(uBC, dt, *sizes), **rates).flatten(2)
        y = y * silu(z) if norm is None else norm(y, z)
    return layer.out_proj(y.to(x.dtype))


def gated_convolution(
    layer: Any,
    x: Tensor,
    cache: Any = None,
    mask: Tensor | None = None,
    packed: PackedBatch | None = None,
) -> Any:
    """LFM's short convolution, with a gate on either side."""
    before, after, u = layer.in_proj(masked(x, mask)).chunk(3, 2)
    return layer.out_proj(after * Rows(layer, cache, packed).convolve(layer.conv, before * u))


def residual_convolution(
    layer: Any,
    x: Tensor,
    cache: Any = None,
    mask: Tensor | None = None,
    packed: PackedBatch | None = None,
) -> Any:
    """Inkling's short convolution, in f32. Four of them share a layer's cache."""
    rows, wide = Rows(layer, cache, packed, layer.conv_idx), x.float()
    return (rows.convolve(layer.conv1d, masked(wide, mask)) + wide).to(x.dtype)
