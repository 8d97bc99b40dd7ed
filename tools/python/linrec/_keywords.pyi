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

class _State(_Sequences, total=False):
    state_in: Array | None
    state_out: Array | None

class GatedDelta(_State):
    k: Array
    v: Array
    log_decay: NotRequired[Array | None]
    beta: Array
    scale: NotRequired[float | None]
    qk_l2norm: NotRequired[bool]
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

class Mamba2(_Sequences):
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
    conv_state_in: NotRequired[Array | None]
    conv_state_out: NotRequired[Array | None]
    ssm_state_in: NotRequired[Array | None]
    ssm_state_out: NotRequired[Array | None]
    groups: int
    norm_groups: NotRequired[int | None]
    eps: NotRequired[float | None]
    dt_min: NotRequired[float]
    dt_max: NotRequired[float | None]
    algorithm: NotRequired[Algorithm]
    no_silu: NotRequired[bool]
    no_softplus: NotRequired[bool]
