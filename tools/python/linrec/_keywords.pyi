"""The keywords of each op, for type checkers. The overloads in `ops` add the first array, which
decides the type of the result, and `return_state`, which decides whether that is a tuple.
"""

from typing import Any, TypedDict

from typing_extensions import NotRequired

from .ops import Algorithm, Array

class _Result(TypedDict, total=False):
    out: Array | None
    out_dtype: Any

class _Sequences(_Result, total=False):
    seq_offsets: Array | None
    slots_in: Array | None
    slots_out: Array | None
    snapshot_slots: Array | None
    snapshot_tokens: Array | None

class _State(_Sequences, total=False):
    state_in: Array | None
    state_out: Array | None

class GatedDelta(_State):
    k: Array
    v: Array
    log_decay: NotRequired[Array | None]
    beta: Array
    scale: NotRequired[float | None]
    dt: NotRequired[Array | None]
    A_log: NotRequired[Array | None]
    dt_bias: NotRequired[Array | None]
    decay_floor: NotRequired[float | None]
    beta_max: NotRequired[float | None]
    qk_l2norm: NotRequired[bool]
    algorithm: NotRequired[Algorithm]

class GatedLinear(_State):
    k: Array
    v: Array
    a: NotRequired[Array | None]
    b: NotRequired[Array | None]
    bonus: NotRequired[Array | None]
    log_decay: NotRequired[Array | None]
    dt: NotRequired[Array | None]
    A_log: NotRequired[Array | None]
    dt_bias: NotRequired[Array | None]
    scale: NotRequired[float | None]
    decay_floor: NotRequired[float | None]
    algorithm: NotRequired[Algorithm]

class SelectiveScan(_State):
    dt: Array
    A: Array
    B: Array
    C: Array
    D: NotRequired[Array | None]
    z: NotRequired[Array | None]
    dt_bias: NotRequired[Array | None]
    dt_softplus: NotRequired[bool]

class Wkv4(_State):
    v: Array
    log_decay: Array
    bonus: Array

class TokenShift(_State):
    prev_weight: Array
    curr_weight: Array

class Ssd(_State):
    dt: Array
    A: Array
    B: Array
    C: Array
    D: NotRequired[Array | None]
    z: NotRequired[Array | None]
    dt_bias: NotRequired[Array | None]
    dt_softplus: NotRequired[bool]
    algorithm: NotRequired[Algorithm]
    dt_min: NotRequired[float]
    dt_max: NotRequired[float | None]

class CausalConv(_State):
    weight: Array
    bias: NotRequired[Array | None]
    silu: NotRequired[bool]
    history_start: NotRequired[Array | None]
    history_extra: NotRequired[Array | None]

class _Layer(_Sequences, total=False):
    conv_state_in: Array | None
    conv_state_out: Array | None
    ssm_state_in: Array | None
    ssm_state_out: Array | None
    history_start: Array | None
    history_extra: Array | None
    eps: float | None
    algorithm: Algorithm

class Mamba2(_Layer):
    in_weight: Array
    in_bias: NotRequired[Array | None]
    conv_weight: Array
    conv_bias: NotRequired[Array | None]
    A: Array
    D: Array
    dt_bias: Array
    norm_weight: Array
    out_weight: Array
    out_bias: NotRequired[Array | None]
    groups: int
    norm_groups: NotRequired[int | None]
    dt_min: NotRequired[float]
    dt_max: NotRequired[float | None]
    no_silu: NotRequired[bool]
    no_softplus: NotRequired[bool]
    in_weight_scale: NotRequired[Array | None]
    in_scale_rows: NotRequired[int | None]
    in_scale_columns: NotRequired[int | None]
    out_weight_scale: NotRequired[Array | None]
    out_scale_rows: NotRequired[int | None]
    out_scale_columns: NotRequired[int | None]
    squares: NotRequired[Array | None]
    norm_ranks: NotRequired[int | None]

class GatedDeltaMixer(_Layer):
    k: Array
    v: Array
    z: Array
    a: NotRequired[Array | None]
    dt: NotRequired[Array | None]
    decay_floor: NotRequired[float | None]
    b: Array
    conv_weight: Array
    A_log: Array
    dt_bias: Array
    norm_weight: Array
    conv_slots_in: NotRequired[Array | None]
    conv_slots_out: NotRequired[Array | None]
    scale: NotRequired[float | None]
    beta_max: NotRequired[float | None]
    gate_sigmoid: NotRequired[bool]
