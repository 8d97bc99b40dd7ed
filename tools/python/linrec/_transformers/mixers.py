"""The forward passes of the mixers, from [batch, time, hidden] to the same.

Projections and norms are called as the layer's own modules, so adapters, quantised weights and
hooks on them keep working. Only a norm that has none of those may be fused with its mixer. Each
function takes the layer, its input, transformers' cache, the padding mask [batch, time], and the
samples of a packed batch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from .. import ops
from ..compat._common import literally, widest
from . import norms
from .packing import PackedBatch
from .rows import SILU, Rows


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
# norm's gate, and the raw beta and decay.
_Projections = tuple[Tensor, Tensor, Tensor, Tensor]


def project_qwen(layer: Any, x: Tensor) -> _Projections:
    qkv, z = layer.in_proj_qkv(x), layer.in_proj_z(x)
    return qkv, z, layer.in_proj_b(x), layer.in_proj_a(x)


def project_qwen_next(layer: Any, x: Tensor) -> _Projections:
    interleaved = layer.in_proj_qkvz(x), layer.in_proj_ba(x)
    q, k, v, z, b, a = layer.fix_query_key_value_ordering(*interleaved)
    return torch.cat([q.flatten(2), k.flatten(2), v.flatten(2)], 2), z, b, a


def project_olmo(layer: Any, x: Tensor) -> _Projections:
    qkv = torch.cat([layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], 2)
    b, a = layer.b_proj(x), layer.a_proj(x)
    return qkv, layer.g_proj(x), b, a


def _gate_parameters(layer: Any) -> dict[str, Any]:
    beta_max = 2 if getattr(layer, "allow_neg_eigval", False) else 1
    return {"A_log": layer.A_log, "dt_bias": layer.dt_bias, "beta_max": beta_max}


def _mix_in_steps(layer: Any, norm: Any, rows: Rows, projections: _Projections) -> Any:
    (qkv, z, b, a), value_dim = projections, layer.head_v_dim
    qkv = rows.convolve(layer.conv1d, qkv, layer.activation)
    q, k, v = qkv.split([layer.key_dim, layer.key_dim, layer.value_dim], 2)
    tokens = {
        "q": q.unflatten(2, (-1, layer.head_k_dim)),
        "k": k.unflatten(2, (-1, layer.head_k_dim)),
        "v": v.unflatten(2, (-1, value_dim)),
        "dt": a,
        "beta": b,
    }
    y = rows.scan(ops.gated_delta, tokens, qk_l2norm=True, **_gate_parameters(layer))
    return norm(y.reshape(-1, value_dim), z.reshape(-1, value_dim))


def _mix_at_once(layer: Any, norm: Any, rows: Rows, projections: _Projections) -> Any:
    qkv, z, b, a = projections
    weight, state = layer.conv1d.weight.squeeze(1), rows.cached.recurrent_states[0]
    q, k, v = qkv.split([layer.key_dim, layer.key_dim, layer.value_dim], 2)
    tokens = {**_one_type(q=q, k=k, v=v, z=z), "a": a, "b": b}
    by_key_head = (*qkv.shape[:2], layer.key_dim // layer.head_k_dim, -1)
    rest: dict[str, Any] = {name: tensor.reshape(by_key_head) for name, tensor in tokens.items()}
    rest.update(conv_weight=weight, conv_state_in=rows.history(weight.shape[1]))
    rest.update(ssm_state_in=state, ssm_state_out=state, norm_weight=norm.weight)
    y = ops.gated_delta_mixer(**rest, **_gate_parameters(layer), **norms.options(norm))
    rows.remember(qkv, weight.shape[1])
    return y.to(qkv.dtype)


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
    rows, gated_norm = Rows(layer, cache, packed), getattr(layer, norm)
    usual = layer.activation in SILU and layer.conv1d.bias is None
    fused = usual and rows.updates_in_place() and norms.can_be_fused(gated_norm)
    mix = _mix_at_once if fused else _mix_in_steps
    y = mix(layer, gated_norm, rows, project(layer, _masked(x, mask)))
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
