"""The delta rules of flash-linear-attention, with and without a decay.

q and k are [batch, time, key_heads, K] and v [batch, time, heads, V]. `g` is the log decay. States
are [sequences, heads, K, V], or [..., V, K] with `state_v_first`. The options are
`use_gate_in_kernel` (with `A_log`, `dt_bias`), `use_beta_sigmoid_in_kernel` and `allow_neg_eigval`.
"""

from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._native import ArgumentError
from ._common import check_options, check_rank, literally, widest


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
) -> tuple[Tensor, Tensor | None]:
    """Returns the output in v's type, and the final states in f32 or None."""
    states = initial_state, output_final_state, state_v_first, cu_seqlens
    return _rule("auto", q, k, v, g, beta, scale, use_qk_l2norm_in_kernel, *states, **options)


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
) -> tuple[Tensor, Tensor | None]:
    """The same, one token at a time. `gk` and `gv` are refused."""
    states = initial_state, output_final_state, state_v_first, cu_seqlens
    options = {**options, "gk": gk, "gv": gv}
    return _rule("recurrent", q, k, v, g, beta, scale, use_qk_l2norm_in_kernel, *states, **options)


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
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gated_delta_rule` without a decay."""
    states = initial_state, output_final_state, False, cu_seqlens
    return _rule("auto", q, k, v, None, beta, scale, use_qk_l2norm_in_kernel, *states, **options)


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
) -> tuple[Tensor, Tensor | None]:
    """The same, one token at a time."""
    states = initial_state, output_final_state, False, cu_seqlens
    return _rule("recurrent", q, k, v, None, beta, scale, use_qk_l2norm_in_kernel, *states)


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
    heads, keys = g.shape[-2:]
    for name, given, count in ("A_log", A_log, heads), ("dt_bias", dt_bias, heads * keys):
        if given is not None and not (isinstance(given, Tensor) and given.numel() == count):
            raise ArgumentError(f"{name} must have {count} elements for a g of {list(g.shape)}")
    x = g.float() if dt_bias is None else g.float() + dt_bias.reshape(heads, keys)
    rate = 1.0 if A_log is None else A_log.float().reshape(heads, 1).exp()
    if lower_bound is None:
        return (-rate * torch.nn.functional.softplus(x)).to(output_dtype)
    return (lower_bound * torch.sigmoid(rate * x)).to(output_dtype)


def _gates(
    g: Tensor | None,
    beta: Tensor,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    **others: Any,
) -> dict[str, Any]:
    """The gates as keywords of `gated_delta`."""
    check_options("gated delta rule", others)
    if use_gate_in_kernel and (g is None or A_log is None):
        raise ArgumentError("use_gate_in_kernel needs g and A_log")
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ArgumentError("allow_neg_eigval needs use_beta_sigmoid_in_kernel")
    decay = (
        {"dt": g, "A_log": A_log, "dt_bias": dt_bias} if use_gate_in_kernel else {"log_decay": g}
    )
    beta_max = (2 if allow_neg_eigval else 1) if use_beta_sigmoid_in_kernel else None
    return {**decay, "beta": beta, "beta_max": beta_max}


def _rule(
    algorithm: ops.Algorithm,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    scale: float | None,
    l2norm: bool,
    initial: Tensor | None,
    with_final: bool,
    v_first: bool,
    offsets: Tensor | None,
    /,
    transpose_state_layout: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    check_rank("v", v, "batch, time, heads, V")
    gates = _gates(g, v.new_ones(v.shape[:3]) if beta is None else beta, **options)
    v_first = v_first or transpose_state_layout
    sequences = v.shape[0] if offsets is None else offsets.numel() - 1
    if initial is not None and initial.shape[:1] != (sequences,):
        raise ArgumentError(f"initial_state is {list(initial.shape)} for {sequences} sequences")
    final = None
    if with_final:
        sizes = (v.shape[3], k.shape[-1]) if v_first else (k.shape[-1], v.shape[3])
        final = v.new_empty((sequences, v.shape[2], *sizes), dtype=torch.float32)

    q, k, values = widest(q, k, v)
    out = ops.gated_delta(
        q=q,
        k=k,
        v=values,
        **gates,
        state_in=initial.mT if v_first and initial is not None else initial,
        state_out=final.mT if v_first and final is not None else final,
        seq_offsets=offsets,
        scale=literally(scale),
        qk_l2norm=l2norm,
        algorithm=algorithm,
    )
    return out.to(v.dtype), final
