"""mamba_ssm's functions for Mamba-1."""

from typing import Any

from torch import Tensor
from torch.nn.functional import linear

from .. import ops
from ._common import check_rank, widest


def _by_token(name: str, matrix: Tensor, batch: int, time: int) -> Tensor:
    """B or C as [batch, time, groups, N]. A constant one has a group for each channel."""
    check_rank(name, matrix, "channels, N", "batch, N, L", "batch, groups, N, L")
    if matrix.dim() == 2:
        return matrix.expand(batch, time, -1, -1)
    return (matrix.unsqueeze(1) if matrix.dim() == 3 else matrix).movedim(3, 1)


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Any:
    """u, delta, z and the output are [batch, channels, L]; the last state is [batch, channels, N].

    B and C are each [batch, N, L], [batch, groups, N, L], or a constant [channels, N].
    """
    check_rank("u", u, "batch, channels, L")
    batch, channels, time = u.shape
    x, dt, B, C, gate = widest(u, delta, B, C, z)
    B, C = _by_token("B", B, batch, time), _by_token("C", C, batch, time)
    if B.shape[2] != C.shape[2]:
        B, C = (m.repeat_interleave(int(channels // m.shape[2]), 2) for m in (B, C))
    result: Any = ops.selective_scan(
        x=x.mT,
        dt=dt.mT,
        A=A,
        B=B,
        C=C,
        D=D,
        z=None if gate is None else gate.mT,
        dt_bias=delta_bias,
        dt_softplus=delta_softplus,
        return_state=return_last_state,
    )
    return (result[0].mT.to(u.dtype), result[1]) if return_last_state else result.mT.to(u.dtype)


def mamba_inner_fn(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
    checkpoint_lvl: int = 1,
    b_rms_weight: Tensor | None = None,
    c_rms_weight: Tensor | None = None,
    dt_rms_weight: Tensor | None = None,
    b_c_dt_rms_eps: float = 1e-6,
) -> Tensor:
    """A Mamba layer after its first projection: [batch, 2 * channels, L] to [batch, L, model]."""
    check_rank("xz", xz, "batch, 2 * channels, L")
    check_rank("conv1d_weight", conv1d_weight, "channels, 1, width")
    rank, state_dim = delta_proj_weight.shape[1], A.shape[-1]
    x, z = xz.mT.chunk(2, 2)
    x = ops.causal_conv(x=x, weight=conv1d_weight.squeeze(1), bias=conv1d_bias, silu=True)
    projected = linear(x, x_proj_weight)

    def finish(rows: Tensor, bias: Tensor | None, weight: Tensor | None) -> Tensor:
        rows = rows if bias is None else rows + bias.to(rows.dtype)
        if weight is not None:
            rows = ops.rms_norm(x=rows.unsqueeze(2), weight=weight, eps=b_c_dt_rms_eps).squeeze(2)
        return rows.mT

    delta = finish(linear(projected[..., :rank], delta_proj_weight), None, dt_rms_weight)
    if B is None:
        B = finish(projected[..., rank : rank + state_dim], B_proj_bias, b_rms_weight)
    if C is None:
        C = finish(projected[..., -state_dim:], C_proj_bias, c_rms_weight)
    y = selective_scan_fn(x.mT, delta, A, B, C, D, z.mT, delta_bias, delta_softplus)
    return linear(y.mT, out_proj_weight, out_proj_bias)
