"""The forward passes of the mixers, from [batch, time, hidden] to the same.

Projections and norms are called as the layer's own modules, so adapters, quantised weights and
hooks on them keep working. Each function takes the layer, its input, transformers' cache, the
padding mask [batch, time], and the samples of a packed batch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu, softplus

from .. import ops
from ..compat._common import literally, widest
from .packing import PackedBatch
from .rows import Rows


def _masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else (x * mask[:, :, None]).to(x.dtype)


def _one_type(**activations: Tensor) -> dict[str, Tensor]:
    """Autocast, and norms with f32 weights, leave some activations wider than others."""
    return dict(zip(activations, widest(*activations.values()), strict=True))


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
    u, z = layer.in_proj(_masked(x, mask)).chunk(2, 2)
    u = _masked(rows.convolve(layer.conv1d, u, layer.activation), mask)
    step, B, C = layer.x_proj(u).split([layer.time_step_rank, state_dim, state_dim], 2)
    if hasattr(layer, "dt_layernorm"):
        step, B, C = layer.dt_layernorm(step), layer.b_layernorm(B), layer.c_layernorm(C)
    dt, dt_bias = _project_step(layer, step)
    y = rows.scan(
        ops.selective_scan,
        _one_type(x=u, dt=dt, B=B.unsqueeze(2), C=C.unsqueeze(2), z=z),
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
    interleaved = layer.in_proj(_masked(x, mask)).unflatten(2, (-1, 2))
    u, z = interleaved.movedim(3, 0).contiguous().unbind(0)
    u = _masked(rows.convolve(layer.conv1d, u, layer.activation), mask)
    projected = torch.einsum("bthc,hrc->bthr", u.unflatten(2, (heads, -1)), layer.x_proj_weight)
    step, B, C = projected.split([layer.time_step_rank, state_dim, state_dim], 3)
    dt = torch.einsum("bthr,hcr->bthc", step, layer.dt_proj_weight).flatten(2)
    y = rows.scan(
        ops.selective_scan,
        _one_type(x=u, dt=dt, B=B, C=C, z=z),
        heads,
        A=-layer.A_log.float().exp().flatten(0, 1),
        D=layer.D.flatten(),
        dt_bias=layer.dt_proj_bias.flatten(),
        dt_softplus=True,
    )
    return layer.out_proj(y.to(x.dtype))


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
        projected = layer.in_proj(_masked(x, mask) * layer.ssm_in_multiplier) * layer.mup_vector
    else:
        projected = layer.in_proj(_masked(x, mask))
    z, uBC, dt = projected.split([inner, layer.conv_dim, layer.num_heads], 2)
    uBC = _masked(rows.convolve(layer.conv1d, uBC, layer.activation), mask)
    group_dim = layer.n_groups * layer.ssm_state_size
    u, B, C = uBC.split([inner, group_dim, group_dim], 2)
    tokens = {
        "x": u.unflatten(2, (layer.num_heads, -1)),
        "dt": dt,
        "B": B.unflatten(2, (layer.n_groups, -1)),
        "C": C.unflatten(2, (layer.n_groups, -1)),
    }
    y = rows.scan(
        ops.ssd,
        tokens,
        A=-layer.A_log.float().exp(),
        D=layer.D,
        dt_bias=layer.dt_bias,
        dt_softplus=True,
        dt_min=max(layer.time_step_limit[0], 0.0),
        dt_max=literally(layer.time_step_limit[1]),
    ).flatten(2)
    y = layer.norm(y, z) if getattr(layer, "mamba_rms_norm", True) else y * silu(z)
    return layer.out_proj(y.to(x.dtype))


# The delta rule's families differ in their projections. Each of these gives q, k and v joined, the
# norm's gate, beta, and the raw decay.
_Projections = tuple[Tensor, Tensor, Tensor, Tensor]


def project_qwen(layer: Any, x: Tensor) -> _Projections:
    qkv, z = layer.in_proj_qkv(x), layer.in_proj_z(x)
    return qkv, z, layer.in_proj_b(x).sigmoid(), layer.in_proj_a(x)


def project_qwen_next(layer: Any, x: Tensor) -> _Projections:
    interleaved = layer.in_proj_qkvz(x), layer.in_proj_ba(x)
    q, k, v, z, b, a = layer.fix_query_key_value_ordering(*interleaved)
    return torch.cat([q.flatten(2), k.flatten(2), v.flatten(2)], 2), z, b.sigmoid(), a


def project_olmo(layer: Any, x: Tensor) -> _Projections:
    qkv = torch.cat([layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], 2)
    beta, a = layer.b_proj(x).sigmoid(), layer.a_proj(x)
    return qkv, layer.g_proj(x), beta * 2 if layer.allow_neg_eigval else beta, a


def gated_delta_net(
    layer: Any,
    x: Tensor,
    cache: Any = None,
    mask: Tensor | None = None,
    packed: PackedBatch | None = None,
    *,
    project: Callable[[Any, Tensor], _Projections],
    norm: str,
    output: str,
) -> Any:
    """Gated DeltaNet. `norm` and `output` name the layer's last two children."""
    rows, value_dim = Rows(layer, cache, packed), layer.head_v_dim
    qkv, z, beta, a = project(layer, _masked(x, mask))
    qkv = rows.convolve(layer.conv1d, qkv, layer.activation)
    q, k, v = qkv.split([layer.key_dim, layer.key_dim, layer.value_dim], 2)
    tokens = {
        "q": q.unflatten(2, (-1, layer.head_k_dim)),
        "k": k.unflatten(2, (-1, layer.head_k_dim)),
        "v": v.unflatten(2, (-1, value_dim)),
        "log_decay": -layer.A_log.float().exp() * softplus(a.float() + layer.dt_bias),
        "beta": beta,
    }
    y = rows.scan(ops.gated_delta, tokens, qk_l2norm=True)
    y = getattr(layer, norm)(y.reshape(-1, value_dim), z.reshape(-1, value_dim))
    return getattr(layer, output)(y.view(*x.shape[:2], -1))


def gated_convolution(
    layer: Any,
    x: Tensor,
    cache: Any = None,
    mask: Tensor | None = None,
    packed: PackedBatch | None = None,
) -> Any:
    """LFM's short convolution, with a gate on either side."""
    before, after, u = layer.in_proj(_masked(x, mask)).chunk(3, 2)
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
    return (rows.convolve(layer.conv1d, _masked(wide, mask)) + wide).to(x.dtype)
