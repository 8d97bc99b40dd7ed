"""The forward passes of Gated DeltaNet, KDA and lightning attention, on the terms of `mixers`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ops
from .._torch_prepared import prepared
from ..compat._common import literal_floor
from . import delta_training, norms
from .packing import PackedBatch
from .rows import SILU, Rows, masked, one_type, split_qkv


class Projections(NamedTuple):
    """What the delta rule's families compute in different ways."""

    qkv: Tensor
    """q, k and v joined, before the convolution."""
    z: Tensor
    """The norm's gate."""
    beta: Tensor
    dt: Tensor
    parameters: dict[str, Any]
    """The keywords that turn beta and dt into gates."""
    key_heads: int
    key_dim: int
    value_dim: int


def _decay_by_head(layer: Any, qkv: Tensor, z: Tensor, beta: Tensor, dt: Tensor) -> Projections:
    beta_max = 2 if getattr(layer, "allow_neg_eigval", False) else 1
    parameters = {"A_log": layer.A_log, "dt_bias": layer.dt_bias, "beta_max": beta_max}
    sizes = layer.key_dim // layer.head_k_dim, layer.head_k_dim, layer.head_v_dim
    return Projections(qkv, z, beta.flatten(2), dt.flatten(2), parameters, *sizes)


def _joined(layer: Any, x: Tensor) -> Tensor:
    return torch.cat([layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], 2)


def _decay_by_key(layer: Any, x: Tensor, z: Tensor, dt: Tensor, floor: float | None) -> Projections:
    gate, heads, width = layer.forget_gate, layer.num_heads, layer.head_dim
    parameters = {"A_log": gate.A_log.flatten(), "dt_bias": gate.dt_bias.view(heads, width)}
    parameters.update(decay_floor=literal_floor(floor), beta_max=1)
    dt = torch.unflatten(dt, 2, (heads, width))
    return Projections(_joined(layer, x), z, layer.b_proj(x), dt, parameters, heads, width, width)


def project_qwen(layer: Any, x: Tensor) -> Projections:
    qkv, z = layer.in_proj_qkv(x), layer.in_proj_z(x)
    return _decay_by_head(layer, qkv, z, layer.in_proj_b(x), layer.in_proj_a(x))


def project_qwen_next(layer: Any, x: Tensor) -> Projections:
    interleaved = layer.in_proj_qkvz(x), layer.in_proj_ba(x)
    q, k, v, z, b, a = layer.fix_query_key_value_ordering(*interleaved)
    return _decay_by_head(layer, torch.cat([q.flatten(2), k.flatten(2), v.flatten(2)], 2), z, b, a)


def project_olmo(layer: Any, x: Tensor) -> Projections:
    qkv, b, a = _joined(layer, x), layer.b_proj(x), layer.a_proj(x)
    return _decay_by_head(layer, qkv, layer.g_proj(x), b, a)


def project_kimi(layer: Any, x: Tensor) -> Projections:
    """GLM-5 Next's too, whose gate may have a floor."""
    gate = layer.forget_gate
    z, dt = layer.g_b_proj(layer.g_a_proj(x)), gate.f_b_proj(gate.f_a_proj(x))
    return _decay_by_key(layer, x, z, dt, getattr(gate, "safe_gate_lower_bound", None))


def project_bailing(layer: Any, x: Tensor) -> Projections:
    gate = layer.forget_gate
    floor = gate.lower_bound if gate.safe_gate else None
    return _decay_by_key(layer, x, layer.g_proj(x), gate.f_proj(x), floor)


def _mix_in_steps(layer: Any, norm: Any, rows: Rows, given: Projections) -> Any:
    convolved = rows.convolve(layer.conv1d, given.qkv, layer.activation)
    q, k, v = split_qkv(convolved, given.key_heads * given.key_dim)
    tokens = {
        "q": q.unflatten(2, (-1, given.key_dim)),
        "k": k.unflatten(2, (-1, given.key_dim)),
        "v": v.unflatten(2, (-1, given.value_dim)),
        "dt": given.dt,
        "beta": given.beta,
    }
    y = rows.scan(ops.gated_delta, tokens, qk_l2norm=True, **given.parameters)
    return norm(y.reshape(-1, given.value_dim), given.z.reshape(-1, given.value_dim))


@prepared
def _mixer(qkv: Tensor, z: Tensor, b: Tensor, dt: Tensor, keys: Any, **rest: Any) -> tuple[Tensor]:
    """`keys` are their heads and their width."""
    q, k, v = split_qkv(qkv, keys[0] * keys[1])
    tokens = {**one_type(q=q, k=k, v=v, z=z), "b": b, **({"a": dt} if dt.dim() == 3 else {})}
    rest.update({name: x.reshape(*q.shape[:2], keys[0], -1) for name, x in tokens.items()})
    rest.update(conv_weight=rest["conv_weight"].squeeze(1), dt=dt if dt.dim() == 4 else None)
    return (ops.gated_delta_mixer(**rest).to(qkv.dtype),)


def _mix_at_once(layer: Any, norm: Any, rows: Rows, given: Projections) -> Any:
    weight, state = layer.conv1d.weight, rows.cached.recurrent_states[0]
    rest: dict[str, Any] = {"qkv": given.qkv, "z": given.z, "b": given.beta, "dt": given.dt}
    rest.update(keys=(given.key_heads, given.key_dim), ssm_state_in=state, ssm_state_out=state)
    rest.update(conv_weight=weight, norm_weight=norm.weight)
    rest.update(**given.parameters, **norms.options(norm))
    return rows.with_history(_mixer, "conv_state", given.qkv, weight.shape[2], **rest)[0]


def _mix_for_training(layer: Any, norm: Any, rows: Rows, given: Projections) -> Any:
    tensors = {"qkv": given.qkv, "z": given.z, "dt": given.dt, "beta": given.beta}
    rest = {**given.parameters, **norms.options(norm)}
    parameters = {"A_log": rest.pop("A_log"), "dt_bias": rest.pop("dt_bias")}
    parameters.update(conv_weight=layer.conv1d.weight, norm_weight=norm.weight)
    plain = delta_training.is_plain(*tensors.values(), *parameters.values())
    if not plain or given.z.dtype != given.qkv.dtype:
        return _mix_in_steps(layer, norm, rows, given)
    offsets = None
    if rows.packed is not None:
        tensors = {name: tensor.flatten(0, 1).unsqueeze(0) for name, tensor in tensors.items()}
        offsets = rows.packed.offsets.to(given.qkv.device)
    options = delta_training.Options(given.key_heads, given.key_dim, given.value_dim, **rest)
    return delta_training.mix(options, offsets=offsets, **tensors, **parameters)


def delta_rule(
    layer: Any,
    x: Tensor,
    cache: Any = None,
    mask: Tensor | None = None,
    packed: PackedBatch | None = None,
    *,
    project: Callable[[Any, Tensor], Projections],
    norm: str,
    output: str,
) -> Any:
    """Gated DeltaNet and KDA. `norm` and `output` name the layer's last two children."""
    rows, gated_norm = Rows(layer, cache, packed), getattr(layer, norm)
    usual = layer.activation in SILU and layer.conv1d.bias is None
    mix = _mix_in_steps
    if usual and rows.updates_in_place() and norms.can_be_fused(gated_norm):
        mix = _mix_at_once
    elif usual and cache is None and torch.is_grad_enabled() and norms.can_be_fused(gated_norm):
        mix = _mix_for_training
    y = mix(layer, gated_norm, rows, project(layer, masked(x, mask)))
    return getattr(layer, output)(y.view(*x.shape[:2], -1))


def lightning(
    layer: Any,
    x: Tensor,
    rotation: Any = None,
    cache: Any = None,
    mask: Tensor | None = None,
    packed: PackedBatch | None = None,
) -> Any:
    """MiniMax's, which ignores the rotation. Its own cache holds a state in the type of v."""
    qkv = masked(layer.act_fn(layer.qkv_proj(x)), mask)
    q, k, v = torch.unflatten(qkv, 2, (-1, 3, layer.head_dim)).unbind(3)
    log_decay = (-layer.slope_rate.flatten()).expand(v.shape[:3])
    y, state = Rows(layer, None, packed).scan(
        ops.gated_linear,
        {"q": q, "k": k, "v": v, "log_decay": log_decay},
        state_in=None if cache is None else cache.get_linear_cache(layer.layer_idx),
        return_state=True,
        scale=1.0,
    )
    state = state.to(v.dtype)
    if cache is not None:
        cache.set_linear_cache(layer.layer_idx, state)
    return layer.out_proj(layer.output_gate(x).sigmoid() * layer.norm(y.flatten(2))), state
