"""The ops. Each takes its fields as keywords, and has these in common with the rest:

- The arrays of a call are all PyTorch tensors on one device, or all host arrays that speak DLPack,
  such as NumPy's. They may have any strides, and are not copied.
- The activations (the first argument, and those that go along time with it, but for gates) have one
  type: float32, float16 or bfloat16. Gates, parameters and states may each have any of the three.
- `out` is allocated unless it is passed, in the activations' type or in float32 by `out_dtype`.
- `state_in` is where each sequence starts; None is empty. `state_out` is where it ends, and may be
  the same array. With `return_state` the result is (out, state_out), allocated in float32.
- `seq_offsets` [sequences + 1] packs sequences along the time of one batch row. `slots_in` and
  `slots_out` [sequences] give each one's row of the states; a negative one is no row.
- `snapshot_slots` [sequences, n] names further rows of `state_out`, which get the state after
  `snapshot_tokens` [sequences, n] of the sequence's tokens, or without that after 1, 2, ..., n.
- A convolution's pools may have spare columns. `history_start` [sequences] is then the first column
  that is read, and `history_extra` [sequences] says how many more inputs than width - 1 are stored.
- Calls with snapshots or those two have no gradients.
- `algorithm` is "auto", "recurrent" (one token at a time), "chunked" (matrix products) or
  "invariant" (a sequence's bits do not depend on the others in its call).
"""

# A bool that is not a literal overlaps both literals, in each op's third overload.
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, TypeVar, cast, overload

from . import _numpy
from ._schema import OPS

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor
    from typing_extensions import Unpack

    from ._keywords import (
        CausalConv,
        GatedDelta,
        GatedDeltaMixer,
        GatedLinear,
        Mamba2,
        SelectiveScan,
        Ssd,
        TokenShift,
        Wkv4,
    )


class Array(Protocol):
    """A PyTorch tensor, a NumPy array, or another array on the host."""

    def __dlpack__(self) -> Any: ...


Algorithm: TypeAlias = Literal["auto", "recurrent", "chunked", "invariant"]
Out = TypeVar("Out", "NDArray[Any]", "Tensor", Array)
"""A result is the kind of array that the op's first argument is."""


def _call(name: str, values: list[Any], return_state: bool, out_dtype: Any) -> Any:
    """`values` has the op's fields in their order."""
    op = OPS[name]
    for i in op.options:
        values[i] = op.read_option(i, values[i])
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(values[0], torch.Tensor):
        from . import _torch_routes

        _torch_routes.run(op, values, return_state, out_dtype)
    else:
        _numpy.run(op, values, return_state, out_dtype)
    return tuple([values[i] for i in op.outputs]) if return_state else values[op.out]


@overload
def gated_delta(
    *, q: Out, return_state: Literal[False] = False, **rest: Unpack[GatedDelta]
) -> Out: ...
@overload
def gated_delta(
    *, q: Out, return_state: Literal[True], **rest: Unpack[GatedDelta]
) -> tuple[Out, Out]: ...
@overload
def gated_delta(
    *, q: Out, return_state: bool, **rest: Unpack[GatedDelta]
) -> Out | tuple[Out, Out]: ...
def gated_delta(
    *,
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array | None = None,
    beta: Array,
    out: Array | None = None,
    state_in: Array | None = None,
    state_out: Array | None = None,
    seq_offsets: Array | None = None,
    slots_in: Array | None = None,
    slots_out: Array | None = None,
    scale: float | None = None,
    qk_l2norm: bool = False,
    algorithm: Algorithm = "auto",
    dt: Array | None = None,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    decay_floor: float | None = None,
    beta_max: float | None = None,
    snapshot_slots: Array | None = None,
    snapshot_tokens: Array | None = None,
    return_state: bool = False,
    out_dtype: Any = None,
) -> Any:
    """The gated delta rule of Gated DeltaNet and Qwen3.5, and with a key axis Kimi Linear's KDA.

        S = diag(exp(log_decay)) S
        S = S + beta k (v - S'k)'
        out = scale S'q

    Args:
        q, k: [batch, time, key_heads, key_dim]. key_heads divides heads.
        v, out: [batch, time, heads, value_dim].
        log_decay: [batch, time, heads] or [batch, time, heads, key_dim], at most 0. None: no decay.
        dt: The same shapes, in the place of log_decay = -exp(A_log) softplus(dt + dt_bias).
        A_log: [heads]. None is 0.
        dt_bias: [heads], or [heads, key_dim] if dt has that axis. None is 0.
        decay_floor: Below 0, it makes log_decay = decay_floor sigmoid(exp(A_log) (dt + dt_bias)).
        beta: [batch, time, heads], from 0 to 2.
        beta_max: Up to 2. With it, beta stands for beta_max sigmoid(beta).
        state_in, state_out: [slots, heads, key_dim, value_dim].
        scale: None is key_dim ** -0.5.
        qk_l2norm: First bring each row of q and k to length 1.

    `linrec.ops` describes the other arguments.
    """
    states = [state_in, state_out, seq_offsets, slots_in, slots_out]
    values = [q, k, v, log_decay, beta, out, *states, scale, qk_l2norm, algorithm]
    values += [dt, A_log, dt_bias, decay_floor, beta_max, snapshot_slots, snapshot_tokens]
    return _call("gated_delta", values, return_state, out_dtype)


@overload
def gated_linear(
    *, q: Out, return_state: Literal[False] = False, **rest: Unpack[GatedLinear]
) -> Out: ...
@overload
def gated_linear(
    *, q: Out, return_state: Literal[True], **rest: Unpack[GatedLinear]
) -> tuple[Out, Out]: ...
@overload
def gated_linear(
    *, q: Out, return_state: bool, **rest: Unpack[GatedLinear]
) -> Out | tuple[Out, Out]: ...
def gated_linear(
    *,
    q: Array,
    k: Array,
    v: Array,
    a: Array | None = None,
    b: Array | None = None,
    bonus: Array | None = None,
    log_decay: Array | None = None,
    dt: Array | None = None,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    out: Array | None = None,
    state_in: Array | None = None,
    state_out: Array | None = None,
    seq_offsets: Array | None = None,
    slots_in: Array | None = None,
    slots_out: Array | None = None,
    snapshot_slots: Array | None = None,
    snapshot_tokens: Array | None = None,
    scale: float | None = None,
    decay_floor: float | None = None,
    algorithm: Algorithm = "auto",
    return_state: bool = False,
    out_dtype: Any = None,
) -> Any:
    """Gated linear attention: GLA, lightning attention, and RWKV-5, 6 and 7.

    With P the state before a token:

        S = diag(exp(log_decay)) P + b (P'a)' + k v'
        out = scale S'q, or with bonus scale (P + diag(bonus) k v')'q

    Args:
        q, k: [batch, time, key_heads, key_dim]. key_heads divides heads.
        v, out: [batch, time, heads, value_dim].
        a, b: [batch, time, heads, key_dim], both or neither.
        bonus: [heads, key_dim]. It is refused with a.
        log_decay, dt, A_log, dt_bias, decay_floor: As in `gated_delta`.
        state_in, state_out: [slots, heads, key_dim, value_dim].
        scale: None is key_dim ** -0.5.

    `linrec.ops` describes the other arguments.
    """
    values: list[Any] = [q, k, v, a, b, bonus, log_decay, dt, A_log, dt_bias, out]
    values += [state_in, state_out, seq_offsets, slots_in, slots_out]
    values += [snapshot_slots, snapshot_tokens, scale, decay_floor, algorithm]
    return _call("gated_linear", values, return_state, out_dtype)


@overload
def selective_scan(
    *, x: Out, return_state: Literal[False] = False, **rest: Unpack[SelectiveScan]
) -> Out: ...
@overload
def selective_scan(
    *, x: Out, return_state: Literal[True], **rest: Unpack[SelectiveScan]
) -> tuple[Out, Out]: ...
@overload
def selective_scan(
    *, x: Out, return_state: bool, **rest: Unpack[SelectiveScan]
) -> Out | tuple[Out, Out]: ...
def selective_scan(
    *,
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array | None = None,
    z: Array | None = None,
    dt_bias: Array | None = None,
    out: Array | None = None,
    state_in: Array | None = None,
    state_out: Array | None = None,
    seq_offsets: Array | None = None,
    slots_in: Array | None = None,
    slots_out: Array | None = None,
    dt_softplus: bool = False,
    snapshot_slots: Array | None = None,
    snapshot_tokens: Array | None = None,
    return_state: bool = False,
    out_dtype: Any = None,
) -> Any:
    """The scan of Mamba and VMamba.

        delta = softplus(dt + dt_bias)
        h = exp(delta A) h + delta x B
        out = (h C + D x) silu(z)

    Args:
        x, dt, z, out: [batch, time, channels].
        A: [channels, state_dim], the rate itself, at most 0.
        B, C: [batch, time, groups, state_dim]. groups divides channels.
        D, dt_bias: [channels].
        state_in, state_out: [slots, channels, state_dim].
        dt_softplus: Without it, delta is dt + dt_bias.

    `linrec.ops` describes the other arguments.
    """
    states = [state_in, state_out, seq_offsets, slots_in, slots_out]
    values = [x, dt, A, B, C, D, z, dt_bias, out, *states, dt_softplus]
    values += [snapshot_slots, snapshot_tokens]
    return _call("selective_scan", values, return_state, out_dtype)


@overload
def wkv4(*, k: Out, return_state: Literal[False] = False, **rest: Unpack[Wkv4]) -> Out: ...
@overload
def wkv4(*, k: Out, return_state: Literal[True], **rest: Unpack[Wkv4]) -> tuple[Out, Out]: ...
@overload
def wkv4(*, k: Out, return_state: bool, **rest: Unpack[Wkv4]) -> Out | tuple[Out, Out]: ...
def wkv4(
    *,
    k: Array,
    v: Array,
    log_decay: Array,
    bonus: Array,
    out: Array | None = None,
    state_in: Array | None = None,
    state_out: Array | None = None,
    seq_offsets: Array | None = None,
    slots_in: Array | None = None,
    slots_out: Array | None = None,
    snapshot_slots: Array | None = None,
    snapshot_tokens: Array | None = None,
    return_state: bool = False,
    out_dtype: Any = None,
) -> Any:
    """The attention of RWKV-4.

        out = (a + exp(bonus + k) v) / (b + exp(bonus + k))
        a = exp(log_decay) a + exp(k) v
        b = exp(log_decay) b + exp(k)

    Args:
        k, v, out: [batch, time, channels].
        log_decay: [channels], -exp of a checkpoint's time_decay.
        bonus: [channels], its time_first.
        state_in, state_out: [slots, 3, channels] in float32: numerator, denominator and maximum.

    `linrec.ops` describes the other arguments.
    """
    states = [state_in, state_out, seq_offsets, slots_in, slots_out]
    values = [k, v, log_decay, bonus, out, *states, snapshot_slots, snapshot_tokens]
    return _call("wkv4", values, return_state, out_dtype)


@overload
def token_shift(
    *, x: Out, return_state: Literal[False] = False, **rest: Unpack[TokenShift]
) -> Out: ...
@overload
def token_shift(
    *, x: Out, return_state: Literal[True], **rest: Unpack[TokenShift]
) -> tuple[Out, Out]: ...
@overload
def token_shift(
    *, x: Out, return_state: bool, **rest: Unpack[TokenShift]
) -> Out | tuple[Out, Out]: ...
def token_shift(
    *,
    x: Array,
    prev_weight: Array,
    curr_weight: Array,
    out: Array | None = None,
    state_in: Array | None = None,
    state_out: Array | None = None,
    seq_offsets: Array | None = None,
    slots_in: Array | None = None,
    slots_out: Array | None = None,
    snapshot_slots: Array | None = None,
    snapshot_tokens: Array | None = None,
    return_state: bool = False,
    out_dtype: Any = None,
) -> Any:
    """Mixes each token with the one before it.

        out[t] = curr_weight[t] x[t] + prev_weight[t] x[t - 1]

    Args:
        x, out: [batch, time, heads, head_dim].
        prev_weight, curr_weight: [batch, time, heads].
        state_in, state_out: [slots, heads, head_dim], the last token.

    `linrec.ops` describes the other arguments.
    """
    states = [state_in, state_out, seq_offsets, slots_in, slots_out]
    values = [x, prev_weight, curr_weight, out, *states, snapshot_slots, snapshot_tokens]
    return _call("token_shift", values, return_state, out_dtype)


@overload
def ssd(*, x: Out, return_state: Literal[False] = False, **rest: Unpack[Ssd]) -> Out: ...
@overload
def ssd(*, x: Out, return_state: Literal[True], **rest: Unpack[Ssd]) -> tuple[Out, Out]: ...
@overload
def ssd(*, x: Out, return_state: bool, **rest: Unpack[Ssd]) -> Out | tuple[Out, Out]: ...
def ssd(
    *,
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array | None = None,
    z: Array | None = None,
    dt_bias: Array | None = None,
    out: Array | None = None,
    state_in: Array | None = None,
    state_out: Array | None = None,
    seq_offsets: Array | None = None,
    slots_in: Array | None = None,
    slots_out: Array | None = None,
    dt_softplus: bool = False,
    algorithm: Algorithm = "auto",
    dt_min: float = 0.0,
    dt_max: float | None = None,
    snapshot_slots: Array | None = None,
    snapshot_tokens: Array | None = None,
    return_state: bool = False,
    out_dtype: Any = None,
) -> Any:
    """The scan of Mamba-2.

        delta = clamp(softplus(dt + dt_bias), dt_min, dt_max)
        S = exp(delta A) S + delta x B'
        out = (S C + D x) silu(z)

    Args:
        x, z, out: [batch, time, heads, head_dim].
        dt: [batch, time, heads].
        A: [heads], the rate itself, at most 0.
        B, C: [batch, time, groups, state_dim]. groups divides heads.
        D: [heads, head_dim] or [heads].
        dt_bias: [heads].
        state_in, state_out: [slots, heads, head_dim, state_dim].
        dt_softplus: Without it, the clamp takes dt + dt_bias.
        dt_max: None or inf is no limit.

    `linrec.ops` describes the other arguments.
    """
    states = [state_in, state_out, seq_offsets, slots_in, slots_out]
    values = [x, dt, A, B, C, D, z, dt_bias, out, *states, dt_softplus, algorithm, dt_min, dt_max]
    values += [snapshot_slots, snapshot_tokens]
    return _call("ssd", values, return_state, out_dtype)


@overload
def causal_conv(
    *, x: Out, return_state: Literal[False] = False, **rest: Unpack[CausalConv]
) -> Out: ...
@overload
def causal_conv(
    *, x: Out, return_state: Literal[True], **rest: Unpack[CausalConv]
) -> tuple[Out, Out]: ...
@overload
def causal_conv(
    *, x: Out, return_state: bool, **rest: Unpack[CausalConv]
) -> Out | tuple[Out, Out]: ...
def causal_conv(
    *,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    out: Array | None = None,
    state_in: Array | None = None,
    state_out: Array | None = None,
    seq_offsets: Array | None = None,
    slots_in: Array | None = None,
    slots_out: Array | None = None,
    silu: bool = False,
    snapshot_slots: Array | None = None,
    snapshot_tokens: Array | None = None,
    history_start: Array | None = None,
    history_extra: Array | None = None,
    return_state: bool = False,
    out_dtype: Any = None,
) -> Any:
    """A short causal convolution of each channel.

        out[t] = silu(bias + sum(weight[j] x[t - (width - 1) + j]))

    Args:
        x, out: [batch, time, channels].
        weight: [channels, width].
        bias: [channels].
        state_in, state_out: [slots, channels, width - 1], the last tokens.
        silu: Without it, out is the sum.

    `linrec.ops` describes the other arguments.
    """
    states = [state_in, state_out, seq_offsets, slots_in, slots_out]
    values = [x, weight, bias, out, *states, silu]
    values += [snapshot_slots, snapshot_tokens, history_start, history_extra]
    return _call("causal_conv", values, return_state, out_dtype)


def rms_norm(
    *,
    x: Out,
    gate: Array | None = None,
    weight: Array | None = None,
    out: Array | None = None,
    eps: float | None = None,
    gate_first: bool = False,
    gate_sigmoid: bool = False,
    out_dtype: Any = None,
) -> Out:
    """The gated RMS norm of each group.

        out = norm(x) weight silu(gate)

    Args:
        x, gate, out: [batch, time, groups, width].
        weight: [groups, width] or [width].
        eps: None is 1e-5.
        gate_first: norm(x silu(gate)) weight, as Mamba-2 has it.
        gate_sigmoid: sigmoid(gate) takes the place of silu(gate).

    `linrec.ops` describes the other arguments.
    """
    values = [x, gate, weight, out, eps, gate_first, gate_sigmoid]
    return cast("Out", _call("rms_norm", values, False, out_dtype))


def linear(
    *,
    x: Out,
    weight: Array,
    bias: Array | None = None,
    out: Array | None = None,
    weight_scale: Array | None = None,
    scale_rows: int | None = None,
    scale_columns: int | None = None,
    out_dtype: Any = None,
) -> Out:
    """x weight' + bias. It has no backward.

    Args:
        x: [batch, time, inputs].
        weight: [outputs, inputs], of x's type, or quantised as float8_e4m3fn or int8.
        weight_scale: [row blocks, column blocks], a factor on each block of a quantised weight.
        scale_rows, scale_columns: The size of a block. None or 0 is the whole axis.
        bias: [outputs].
        out: [batch, time, outputs].

    `linrec.ops` describes the other arguments.
    """
    values = [x, weight, bias, out, weight_scale, scale_rows, scale_columns]
    return cast("Out", _call("linear", values, False, out_dtype))


@overload
def mamba2(*, x: Out, return_state: Literal[False] = False, **rest: Unpack[Mamba2]) -> Out: ...
@overload
def mamba2(
    *, x: Out, return_state: Literal[True], **rest: Unpack[Mamba2]
) -> tuple[Out, Out, Out]: ...
@overload
def mamba2(*, x: Out, return_state: bool, **rest: Unpack[Mamba2]) -> Out | tuple[Out, Out, Out]: ...
def mamba2(
    *,
    x: Array,
    in_weight: Array,
    in_bias: Array | None = None,
    conv_weight: Array,
    conv_bias: Array | None = None,
    A: Array,
    D: Array,
    dt_bias: Array,
    norm_weight: Array,
    out_weight: Array,
    out_bias: Array | None = None,
    out: Array | None = None,
    conv_state_in: Array | None = None,
    conv_state_out: Array | None = None,
    ssm_state_in: Array | None = None,
    ssm_state_out: Array | None = None,
    seq_offsets: Array | None = None,
    slots_in: Array | None = None,
    slots_out: Array | None = None,
    groups: int,
    norm_groups: int | None = None,
    eps: float | None = None,
    dt_min: float = 0.0,
    dt_max: float | None = None,
    algorithm: Algorithm = "auto",
    no_silu: bool = False,
    no_softplus: bool = False,
    snapshot_slots: Array | None = None,
    snapshot_tokens: Array | None = None,
    history_start: Array | None = None,
    history_extra: Array | None = None,
    in_weight_scale: Array | None = None,
    in_scale_rows: int | None = None,
    in_scale_columns: int | None = None,
    out_weight_scale: Array | None = None,
    out_scale_rows: int | None = None,
    out_scale_columns: int | None = None,
    squares: Array | None = None,
    norm_ranks: int | None = None,
    return_state: bool = False,
    out_dtype: Any = None,
) -> Any:
    """A whole Mamba-2 layer, for serving. It has no backward.

    inner is heads * head_dim, and conv_dim is inner + 2 * groups * state_dim. With `return_state`
    the result is (out, conv_state_out, ssm_state_out).

    Args:
        x, out: [batch, time, model_dim].
        in_weight, in_bias: [inner + conv_dim + heads, model_dim], and without its last axis.
        conv_weight, conv_bias: [conv_dim, width] and [conv_dim].
        A, D, dt_bias: [heads]. A is -exp of a checkpoint's A_log.
        norm_weight: [inner].
        out_weight, out_bias: [model_dim, inner] and [model_dim].
        conv_state_in, conv_state_out: [slots, conv_dim, width - 1].
        ssm_state_in, ssm_state_out: [slots, heads, head_dim, state_dim].
        norm_groups: None or 0 is groups.
        no_silu: Leave out the convolution's activation.
        no_softplus: Leave out dt's.
        in_weight_scale, in_scale_rows, in_scale_columns: As in `linear`.
        out_weight_scale, out_scale_rows, out_scale_columns: The same, for out_weight.
        norm_ranks: The layer is one of this many shards that share the norm's only group. Pass
            `out`, and `squares`, [batch, time] in float32. Sum both over the ranks. The layer's
            result is then `out * (squares[..., None] + eps) ** -0.5 + out_bias`.

    `linrec.ops` describes the other arguments.
    """
    weights = [in_weight, in_bias, conv_weight, conv_bias, A, D, dt_bias, norm_weight]
    tensors = [x, *weights, out_weight, out_bias, out]
    tensors += [conv_state_in, conv_state_out, ssm_state_in, ssm_state_out]
    tensors += [seq_offsets, slots_in, slots_out]
    options = [groups, norm_groups, eps, dt_min, dt_max, algorithm, no_silu, no_softplus]
    later: list[Any] = [snapshot_slots, snapshot_tokens, history_start, history_extra]
    later += [in_weight_scale, in_scale_rows, in_scale_columns]
    later += [out_weight_scale, out_scale_rows, out_scale_columns, squares, norm_ranks]
    return _call("mamba2", [*tensors, *options, *later], return_state, out_dtype)


@overload
def gated_delta_mixer(
    *, q: Out, return_state: Literal[False] = False, **rest: Unpack[GatedDeltaMixer]
) -> Out: ...
@overload
def gated_delta_mixer(
    *, q: Out, return_state: Literal[True], **rest: Unpack[GatedDeltaMixer]
) -> tuple[Out, Out, Out]: ...
@overload
def gated_delta_mixer(
    *, q: Out, return_state: bool, **rest: Unpack[GatedDeltaMixer]
) -> Out | tuple[Out, Out, Out]: ...
def gated_delta_mixer(
    *,
    q: Array,
    k: Array,
    v: Array,
    z: Array,
    a: Array | None = None,
    b: Array,
    conv_weight: Array,
    A_log: Array,
    dt_bias: Array,
    norm_weight: Array,
    out: Array | None = None,
    conv_state_in: Array | None = None,
    conv_state_out: Array | None = None,
    ssm_state_in: Array | None = None,
    ssm_state_out: Array | None = None,
    seq_offsets: Array | None = None,
    slots_in: Array | None = None,
    slots_out: Array | None = None,
    snapshot_slots: Array | None = None,
    snapshot_tokens: Array | None = None,
    history_start: Array | None = None,
    history_extra: Array | None = None,
    conv_slots_in: Array | None = None,
    conv_slots_out: Array | None = None,
    scale: float | None = None,
    beta_max: float | None = None,
    eps: float | None = None,
    gate_sigmoid: bool = False,
    algorithm: Algorithm = "auto",
    decay_floor: float | None = None,
    dt: Array | None = None,
    return_state: bool = False,
    out_dtype: Any = None,
) -> Any:
    """All that lies between the projections of a gated-delta layer. It has no backward.

        [q | k | v] = causal_conv([q | k | v], silu)
        y = gated_delta(q, k, v, -exp(A_log) softplus(a + dt_bias), beta_max sigmoid(b), qk_l2norm)
        out = rms_norm(y, by head) norm_weight silu(z)

    share is heads / key_heads, and conv_dim counts the channels of q, k and v. With `return_state`
    the result is (out, conv_state_out, ssm_state_out).

    Args:
        q, k: [batch, time, key_heads, key_dim].
        v, z: [batch, time, key_heads, share * value_dim].
        a, b: [batch, time, key_heads, share].
        dt: [batch, time, heads, key_dim], in the place of a, for a decay with a key axis.
        conv_weight: [conv_dim, width], for all of q, then k, then v.
        A_log, dt_bias, decay_floor: As in `gated_delta`.
        norm_weight: [value_dim].
        out: [batch, time, heads, value_dim].
        conv_state_in, conv_state_out: [slots, conv_dim, width - 1].
        ssm_state_in, ssm_state_out: [slots, heads, key_dim, value_dim].
        conv_slots_in, conv_slots_out: [sequences], the convolution's rows in the place of the
            slots. With the second, the convolution takes no snapshots.
        scale: None is key_dim ** -0.5.
        beta_max: Up to 2. None is 1.
        eps: None is 1e-5.
        gate_sigmoid: sigmoid(z) takes the place of silu(z).

    `linrec.ops` describes the other arguments.
    """
    values: list[Any] = [q, k, v, z, a, b, conv_weight, A_log, dt_bias, norm_weight, out]
    values += [conv_state_in, conv_state_out, ssm_state_in, ssm_state_out]
    values += [seq_offsets, slots_in, slots_out, snapshot_slots, snapshot_tokens]
    values += [history_start, history_extra, conv_slots_in, conv_slots_out]
    values += [scale, beta_max, eps, gate_sigmoid, algorithm, decay_floor, dt]
    return _call("gated_delta_mixer", values, return_state, out_dtype)
