"""mamba_ssm's functions for Mamba-2."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from .. import ops
from .._native import ArgumentError
from ._common import Packing, check_rank, literally, read_offsets, run_rows, widest
from .causal_conv1d import causal_conv1d_fn


def scan_rows(
    x: Tensor,
    dt: Tensor,
    B: Tensor,
    C: Tensor,
    z: Tensor | None,
    packing: Packing | None,
    initial: Tensor | None,
    with_final: bool,
    dt_limit: tuple[float, float],
    **parameters: Any,
) -> tuple[Tensor, Any]:
    """ssd on batch rows: the output in x's type, and the rows' final states or None."""
    check_rank("x", x, "batch, L, heads, head_dim")
    final = None
    if with_final:
        final = x.new_empty((x.shape[0], *x.shape[2:], B.shape[-1]), dtype=torch.float32)
    tokens = dict(zip("xBCz", widest(x, B, C, z), strict=True), dt=dt)
    out = run_rows(ops.ssd, packing, tokens, initial, final, **step_limits(dt_limit), **parameters)
    return out.to(x.dtype), final


def step_limits(dt_limit: tuple[float, float]) -> dict[str, Any]:
    least, most = dt_limit
    if not 0 <= least <= most:
        raise ArgumentError(f"dt_limit is {dt_limit}, but must rise from 0 or more")
    return {"dt_min": least, "dt_max": literally(most)}


def _check_state_dtype(dtype: torch.dtype | None) -> None:
    """It sets how precisely the original carries states between chunks. linrec does so in f32."""
    if dtype not in (None, torch.float32, torch.float16, torch.bfloat16):
        raise ArgumentError(f"state_dtype is {dtype!r}, but must be a float of 16 or 32 bits")


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """The shapes are those of `linrec.ssd`, with a row of the states for each batch row.

    `seq_idx` [batch, L] packs. Returns the output, or a tuple of it and the states asked for: the
    final ones, then those at each end in `cu_seqlens`.
    """
    _check_state_dtype(state_dtype)
    check_rank("x", x, "batch, L, heads, head_dim")
    packing = None if seq_idx is None else Packing.of(seq_idx, *x.shape[:2])
    rest: Any = {"A": A, "D": D, "dt_bias": dt_bias, "dt_softplus": dt_softplus}
    if not return_varlen_states:
        rows = packing, initial_states, return_final_states
        out, final = scan_rows(x, dt, B, C, z, *rows, dt_limit, **rest)
        return (out, final) if return_final_states else out

    if cu_seqlens is None or x.shape[0] != 1:
        raise ArgumentError("return_varlen_states needs cu_seqlens and a batch of 1")
    ends = read_offsets(cu_seqlens, x.shape[1], fewest=2)
    if packing is not None and packing.offsets.tolist() == ends:
        out, varlen = ops.ssd(
            **dict(zip("xBCz", widest(x, B, C, z), strict=True)),
            dt=dt,
            state_in=initial_states,
            seq_offsets=packing.offsets,
            slots_in=None if initial_states is None else packing.first_slots(),
            return_state=True,
            **step_limits(dt_limit),
            **rest,
        )
        out, final = out.to(x.dtype), varlen[-1:].clone()
    else:  # the ends are not those of the sequences, so the scan stops at each
        pieces, states, final = [], [], initial_states
        for begin, end in zip([0, *ends[1:]], [*ends[1:], x.shape[1]], strict=True):
            if seq_idx is not None:
                packing = Packing.of(seq_idx[:, begin:end], 1, end - begin)
                if 0 < begin < end and seq_idx[0, begin] != seq_idx[0, begin - 1]:
                    final = None
            tokens = x[:, begin:end], dt[:, begin:end], B[:, begin:end], C[:, begin:end]
            gate = None if z is None else z[:, begin:end]
            piece, final = scan_rows(*tokens, gate, packing, final, True, dt_limit, **rest)
            pieces.append(piece)
            states.append(final)
        out, varlen = torch.cat(pieces, 1), torch.cat(states[:-1])
    return (out, final, varlen) if return_final_states else (out, varlen)


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """A Mamba-2 layer after its first projection, which is [batch, L, z | x | B | C | dt].

    Columns in front of z are the two halves of a gated MLP, whose output leads the scan's.
    """
    _check_state_dtype(state_dtype)
    check_rank("zxbcdt", zxbcdt, "batch, L, z | x | B | C | dt")
    heads, head_dim = A.shape[0], D.shape[1] if D.dim() == 2 else headdim
    if head_dim is None:
        raise ArgumentError("headdim is needed where D has one value for each head")
    if outproj_weight is None and outproj_bias is not None:
        raise ArgumentError("outproj_bias needs outproj_weight")
    inner, conv_dim = heads * head_dim, conv1d_weight.shape[0]
    mlp = zxbcdt.shape[2] - inner - conv_dim - heads
    if mlp < 0 or mlp % 2 or ngroups < 1 or conv_dim <= inner or (conv_dim - inner) % (2 * ngroups):
        raise ArgumentError(
            f"zxbcdt has {zxbcdt.shape[2]} columns and conv1d_weight {conv_dim} rows, which do not "
            f"fit {heads} heads of {head_dim} in {ngroups} groups"
        )
    front, z, xBC, dt = zxbcdt.split([mlp, inner, conv_dim, heads], 2)
    xBC = causal_conv1d_fn(xBC.mT, conv1d_weight, conv1d_bias, seq_idx, activation=activation).mT
    x = xBC[..., :inner].unflatten(2, (heads, head_dim))
    B, C = xBC[..., inner:].unflatten(2, (2, ngroups, -1)).unbind(2)

    gate = z.unflatten(2, (heads, head_dim)) if rmsnorm_weight is None else None
    packing = None if seq_idx is None else Packing.of(seq_idx, *x.shape[:2])
    rows = packing, initial_states, return_final_states
    out, final = scan_rows(
        x, dt, B, C, gate, *rows, dt_limit, A=A, D=D, dt_bias=dt_bias, dt_softplus=True
    )
    if rmsnorm_weight is not None:
        out = ops.rms_norm(
            x=out.flatten(2).unflatten(2, (ngroups, -1)),
            gate=z.unflatten(2, (ngroups, -1)),
            weight=rmsnorm_weight.unflatten(0, (ngroups, -1)),
            eps=rmsnorm_eps,
            gate_first=not norm_before_gate,
        )
    out = out.flatten(2)
    if mlp:
        out = torch.cat([silu(front[..., : mlp // 2]) * front[..., mlp // 2 :], out], 2)
    if outproj_weight is not None:
        out = linear(out, outproj_weight, outproj_bias)
    return (out, final) if return_final_states else out
