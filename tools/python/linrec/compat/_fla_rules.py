"""The delta rules of flash-linear-attention: with no decay, one for each head, or one for each key.

`g` is the log decay. The options are `use_gate_in_kernel` (with `A_log`, `dt_bias` and
`lower_bound`), `use_beta_sigmoid_in_kernel` and `allow_neg_eigval`.
"""

from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._native import ArgumentError
from ._common import check_rank, literal_floor
from ._fla_call import Result, States, call


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **options: Any,
) -> Result:
    """g and beta are [batch, time, heads]."""
    states = States(initial_state, output_final_state, cu_seqlens, state_v_first)
    return _rule("auto", q, k, v, g, beta, scale, use_qk_l2norm_in_kernel, states, **options)


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **options: Any,
) -> Result:
    """The same, one token at a time. `gk` is a further log decay for each key."""
    states = States(initial_state, output_final_state, cu_seqlens, state_v_first)
    options = {**options, "gk": gk, "gv": gv}
    return _rule("recurrent", q, k, v, g, beta, scale, use_qk_l2norm_in_kernel, states, **options)


def chunk_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **options: Any,
) -> Result:
    """`chunk_gated_delta_rule` without a decay."""
    states = States(initial_state, output_final_state, cu_seqlens)
    return _rule("auto", q, k, v, None, beta, scale, use_qk_l2norm_in_kernel, states, **options)


def fused_recurrent_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """The same, one token at a time."""
    states = States(initial_state, output_final_state, cu_seqlens)
    return _rule("recurrent", q, k, v, None, beta, scale, use_qk_l2norm_in_kernel, states)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **options: Any,
) -> Result:
    """Kimi's delta attention. g is [batch, time, heads, K], and `dt_bias` is flat."""
    check_rank("g", g, "batch, time, heads, K")
    states = States(initial_state, output_final_state, cu_seqlens, state_v_first)
    return _rule("auto", q, k, v, g, beta, scale, use_qk_l2norm_in_kernel, states, **options)


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **options: Any,
) -> Result:
    """The same, one token at a time."""
    check_rank("g", g, "batch, time, heads, K")
    states = States(initial_state, output_final_state, cu_seqlens, state_v_first)
    options = {**options, "A_log": A_log, "dt_bias": dt_bias}
    return _rule("recurrent", q, k, v, g, beta, scale, use_qk_l2norm_in_kernel, states, **options)


def _shaped(name: str, given: Tensor | None, shape: torch.Size, g: Tensor) -> Tensor | None:
    if given is not None and not (isinstance(given, Tensor) and given.numel() == shape.numel()):
        raise ArgumentError(f"{name} must have {shape.numel()} elements for a g of {list(g.shape)}")
    return None if given is None else given.reshape(shape)


def fused_kda_gate(
    g: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """KDA's log decay for g [..., heads, K], in PyTorch.

    With x = g + dt_bias, it is -exp(A_log) softplus(x), or lower_bound sigmoid(exp(A_log) x).
    """
    A_log = _shaped("A_log", A_log, g.shape[-2:-1], g)
    dt_bias = _shaped("dt_bias", dt_bias, g.shape[-2:], g)
    x = g.float() if dt_bias is None else g.float() + dt_bias
    rate = 1.0 if A_log is None else A_log.float().unsqueeze(1).exp()
    if lower_bound is None:
        return (-rate * torch.nn.functional.softplus(x)).to(output_dtype)
    return (lower_bound * torch.sigmoid(rate * x)).to(output_dtype)


def _decay(
    g: Tensor | None,
    gk: Tensor | None,
    raw: bool,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    floor: float | None,
) -> dict[str, Any]:
    """The decay as keywords of `gated_delta`."""
    if raw and (g is None or (A_log is None and floor is None)):
        raise ArgumentError("use_gate_in_kernel needs g and A_log")
    if g is None:
        return {"log_decay": gk}
    if gk is not None:
        check_rank("g", g, "batch, time, heads")
        g = g.float().unsqueeze(3)
        return {"log_decay": gk + (fused_kda_gate(g, A_log, dt_bias, floor) if raw else g)}
    if not raw:
        return {"log_decay": g}
    return {
        "dt": g,
        "A_log": _shaped("A_log", A_log, g.shape[2:3], g),
        "dt_bias": _shaped("dt_bias", dt_bias, g.shape[2:], g),
        "decay_floor": literal_floor(floor),
    }


def _rule(
    algorithm: ops.Algorithm,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    scale: float | None,
    l2norm: bool,
    states: States,
    /,
    gk: Tensor | None = None,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    **options: Any,
) -> Result:
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ArgumentError("allow_neg_eigval needs use_beta_sigmoid_in_kernel")
    return call(
        ops.gated_delta,
        {"q": q, "k": k, "v": v},
        scale,
        states,
        options,
        **_decay(g, gk, use_gate_in_kernel, A_log, dt_bias, lower_bound),
        beta=v.new_ones(v.shape[:3]) if beta is None else beta,
        beta_max=(2 if allow_neg_eigval else 1) if use_beta_sigmoid_in_kernel else None,
        qk_l2norm=l2norm,
        algorithm=algorithm,
    )
