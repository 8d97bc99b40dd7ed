"""mamba_ssm's decoding step, which serves Mamba-1 and Mamba-2."""

from typing import Any

import torch
from torch import Tensor

from .. import ops
from ._common import check_rank, widest


def _repeats(tensor: Tensor | None, *axes: int) -> bool:
    return tensor is None or all(tensor.stride(i) == 0 or tensor.shape[i] == 1 for i in axes)


def _token(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.unsqueeze(1)


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Any:
    """Takes one token into `state`, in place, and returns its output, dense and shaped as x.

    Mamba-1's state is [slots, channels, N], and x, dt and z are [batch, channels]. Mamba-2 has
    [heads, head_dim] for channels. B and C are [batch, N] or [batch, groups, N]. A negative index
    gives 0, and leaves the states alone.
    """
    check_rank("state", state, "slots, channels, N", "slots, heads, head_dim, N")
    channels = "heads, head_dim" if state.dim() == 4 else "channels"
    check_rank("dt", dt, "batch, " + channels)
    check_rank("A", A, channels + ", N")
    slots = state_batch_indices
    B, C = (matrix.unsqueeze(1) if matrix.dim() == 2 else matrix for matrix in (B, C))
    common: Any = {"slots_in": slots, "slots_out": slots, "dt_softplus": dt_softplus}

    # ssd has one rate for each head, and clamps its step at 0, which only softplus makes harmless.
    by_head = state.dim() == 4 and _repeats(A, 1, 2) and _repeats(dt, 2) and _repeats(dt_bias, -1)
    if by_head and dt_softplus:
        tokens, B, C, gate = widest(*map(_token, (x, B, C, z)))
        out = ops.ssd(
            x=tokens,
            dt=dt[:, None, :, 0],
            A=A[:, 0, 0],
            B=B,
            C=C,
            D=D,
            z=gate,
            dt_bias=None if dt_bias is None else dt_bias[:, 0],
            state_in=state,
            state_out=state,
            **common,
        )
    else:
        flat = (None if tensor is None else tensor.flatten(1) for tensor in (x, dt, z))
        tokens, steps, gate, B, C = widest(*map(_token, (*flat, B, C)))
        pool = state.flatten(1, -2)
        out = ops.selective_scan(
            x=tokens,
            dt=steps,
            A=A.flatten(0, -2),
            B=B,
            C=C,
            D=None if D is None else D.flatten(),
            z=gate,
            dt_bias=None if dt_bias is None else dt_bias.flatten(),
            state_in=pool,
            state_out=pool,
            **common,
        )
        if state.dim() == 4 and state.stride(1) != state.shape[2] * state.stride(2):
            state.copy_(pool.view(state.shape))  # flatten had to copy it
    if slots is not None:
        out = torch.where(slots.view(-1, 1) < 0, 0, out.flatten(1))
    return out.view(x.shape).to(x.dtype)
