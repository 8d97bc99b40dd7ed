"""The gated delta rule of flash-linear-attention (`fla.ops.gated_delta_rule`).

q and k are [batch, time, key_heads, K] and v [batch, time, heads, V]. `g` is the log decay. States
are [sequences, heads, K, V], or [..., V, K] with `state_v_first`. The options are
`use_gate_in_kernel` (with `A_log`, `dt_bias`), `use_beta_sigmoid_in_kernel` and `allow_neg_eigval`.
"""

from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._native import ArgumentError
from ._common import check_rank, literally, widest

_ONLY_TUNE = ("chunk_size", "chunk_indices", "cu_seqlens_cpu", "backend")
_REFUSED_IF_SET = ("gk", "gv", "head_first", "cp_context")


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
    for name, value in others.items():
        unset = name in _REFUSED_IF_SET and (value is None or value is False)
        if not unset and name not in _ONLY_TUNE:
            raise ArgumentError(f"linrec's gated delta rule has no option {name}")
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
