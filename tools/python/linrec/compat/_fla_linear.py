"""The recurrences of flash-linear-attention that are `gated_linear`: GLA, RWKV-6 and RWKV-7.

`g`, `gk`, `g_gamma` and `w` are all log decays. Each `fused_recurrent` function is the `chunk`
function before it, one token at a time.
"""

from typing import Any

from torch import Tensor

from .. import ops
from ._common import check_rank
from ._fla_call import Result, States, call


def _chunked(
    activations: dict[str, Tensor],
    scale: float | None,
    states: States,
    options: dict[str, Any],
    **rest: Any,
) -> Result:
    return call(ops.gated_linear, activations, scale, states, options, **rest)


def _recurrent(
    activations: dict[str, Tensor],
    scale: float | None,
    states: States,
    options: dict[str, Any],
    out: Tensor | None = None,
    **rest: Any,
) -> Result:
    own, final = _chunked(activations, scale, states, options, algorithm="recurrent", **rest)
    return own if out is None else out.copy_(own), final


def _head_decay(v: Tensor, g: Tensor | None, g_gamma: Tensor | None) -> Tensor | None:
    if g_gamma is None:
        return g
    check_rank("g_gamma", g_gamma, "heads")
    return g_gamma.expand(*v.shape[:2], -1) if g is None else g.float() + g_gamma


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **options: Any,
) -> Result:
    """g is [batch, time, heads, K]."""
    states = States(initial_state, output_final_state, cu_seqlens, state_v_first)
    return _chunked({"q": q, "k": k, "v": v}, scale, states, options, log_decay=g)


def fused_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **options: Any,
) -> Result:
    states = States(initial_state, output_final_state, cu_seqlens, state_v_first)
    options = {**options, "gv": gv, "reverse": reverse}
    return _recurrent({"q": q, "k": k, "v": v}, scale, states, options, out, log_decay=gk)


def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **options: Any,
) -> Result:
    """g is [batch, time, heads], and g_gamma is [heads]."""
    states = States(initial_state, output_final_state, cu_seqlens, state_v_first)
    decay = _head_decay(v, g, g_gamma)
    return _chunked({"q": q, "k": k, "v": v}, scale, states, options, log_decay=decay)


def fused_recurrent_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **options: Any,
) -> Result:
    states = States(initial_state, output_final_state, cu_seqlens, state_v_first)
    options, decay = {**options, "reverse": reverse}, _head_decay(v, g, g_gamma)
    return _recurrent({"q": q, "k": k, "v": v}, scale, states, options, out, log_decay=decay)


def chunk_rwkv6(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **options: Any,
) -> Result:
    """u is the bonus, [heads, K]."""
    states = States(initial_state, output_final_state, cu_seqlens)
    return _chunked({"q": r, "k": k, "v": v}, scale, states, options, log_decay=w, bonus=u)


def fused_recurrent_rwkv6(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    states = States(initial_state, output_final_state, cu_seqlens)
    options = {"reverse": reverse}
    return _recurrent({"q": r, "k": k, "v": v}, scale, states, options, log_decay=w, bonus=u)


def chunk_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **options: Any,
) -> Result:
    """The state is read with a, and what was read is written with b."""
    states = States(initial_state, output_final_state, cu_seqlens)
    return _chunked({"q": r, "k": k, "v": v, "a": a, "b": b}, scale, states, options, log_decay=w)


def fused_recurrent_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
) -> Result:
    states = States(initial_state, output_final_state, cu_seqlens)
    return _recurrent({"q": r, "k": k, "v": v, "a": a, "b": b}, scale, states, {}, log_decay=w)


def fused_mul_recurrent_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    kk: Tensor,
    a: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """The same, from the unit keys kk and their rates a."""
    states = States(initial_state, output_final_state, cu_seqlens)
    activations = {"q": r, "k": k, "v": v, "a": -kk, "b": kk * a}
    return _recurrent(activations, scale, states, {"reverse": reverse}, log_decay=w)
