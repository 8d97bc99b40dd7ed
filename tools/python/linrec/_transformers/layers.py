"""The mixers' functions, with transformers' parameters. Models pass unrelated keywords too."""

import math
from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._native import ArgumentError
from ..compat._common import Packing, run_rows, widest
from ..compat._mamba2 import scan_rows
from ..compat.causal_conv1d import causal_conv1d_update
from ..compat.mamba_ssm import selective_scan_fn, selective_state_update
from .support import require


def _packing(tokens: Tensor, keywords: dict[str, Any], cached: bool = False) -> Packing | None:
    """How [batch, time, ...] is packed. Columns that a cache put in front join the first sample."""
    batch, time = tokens.shape[:2]
    offsets, seq_idx = keywords.get("cu_seq_lens_q"), keywords.get("seq_idx")
    offsets = keywords.get("cu_seqlens") if offsets is None else offsets
    if time == 1:
        return None
    if offsets is not None and batch == 1:
        if cached:
            offsets = torch.cat([offsets[:1], offsets[1:] + (time - offsets[-1])])
        return Packing(offsets, batch, time)
    if seq_idx is not None:
        if seq_idx.shape[1] < time:
            seq_idx = torch.cat([seq_idx[:, :1].expand(-1, time - seq_idx.shape[1]), seq_idx], 1)
        return Packing.of(seq_idx, batch, time)
    if offsets is not None:
        raise ArgumentError(f"cu_seq_lens_q packs one row, but the batch has {batch}: pass seq_idx")
    return None


def unfused(*args: Any, **kwargs: Any) -> None:
    """Declines a fused layer, which would skip the padding mask and group the norm another way."""


def convolve(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **kwargs: Any,
) -> Any:
    require(hidden_states, weight, activation=activation)
    x = hidden_states.mT
    # A projection has its channels adjacent. Only the cache's concatenation has time so.
    packing = _packing(x, kwargs, cached=x.stride(1) == 1)
    rest = {"weight": weight, "bias": bias, "silu": activation is not None}
    return run_rows(ops.causal_conv, packing, {"x": x}, None, None, **rest).mT


def convolve_step(
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **kwargs: Any,
) -> Any:
    require(hidden_states, conv_state, weight, activation=activation)
    return causal_conv1d_update(hidden_states, conv_state, weight, bias, activation)


def mamba_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **kwargs: Any,
) -> Any:
    require(hidden_states, dt, A, D)
    options = delta_softplus, return_last_state
    return selective_scan_fn(hidden_states, dt, A, B, C, D, z, delta_bias, *options)


def mamba_step(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    require(hidden_states, state, dt, A, D)
    return selective_state_update(state, hidden_states, dt, A, B, C, D, z, dt_bias, dt_softplus)


def mamba2_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    *,
    z: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    require(hidden_states, dt, A, D)
    rows = _packing(hidden_states, kwargs), initial_states, return_final_states
    rest: Any = {"A": A, "D": D, "dt_bias": dt_bias, "dt_softplus": dt_softplus}
    out, final = scan_rows(hidden_states, dt, B, C, z, *rows, dt_limit, **rest)
    return (out, final) if return_final_states else out


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    require(query, value, g, beta)
    final = None
    if output_final_state:
        batch, _, heads, value_dim = value.shape
        final = value.new_empty((batch, heads, key.shape[3], value_dim), dtype=torch.float32)
    tokens = dict(zip("qkv", widest(query, key, value), strict=True), log_decay=g, beta=beta)
    rows = _packing(value, kwargs), tokens, initial_state, final
    out = run_rows(ops.gated_delta, *rows, qk_l2norm=use_qk_l2norm_in_kernel)
    return out.to(query.dtype), final


def delta_rule_step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    options = initial_state, output_final_state, use_qk_l2norm_in_kernel
    return delta_rule(query, key, value, g, beta, 1, *options, **kwargs)


def rwkv(
    time_decay: Tensor,
    time_first: Tensor,
    key: Tensor,
    value: Tensor,
    state: list[Tensor] | None = None,
    return_state: bool = False,
) -> tuple[Tensor, list[Tensor] | None]:
    require(key, value, time_decay, time_first)
    k, v = widest(key, value)
    with_state = return_state or state is not None
    result = ops.wkv4(
        k=k,
        v=v,
        log_decay=-time_decay.float().exp(),
        bonus=time_first,
        state_in=None if state is None else torch.stack(list(state), 1).float(),
        return_state=with_state,
    )
    if with_state:
        return result[0].to(key.dtype), list(result[1].unbind(1))
    return result.to(key.dtype), None
