"""VMamba's selective scan, and its counts of operations."""

import math
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import ops
from .._native import ArgumentError
from ._common import check_rank, widest

_BACKENDS = ("oflex", "core", "mamba", "torch")


def _choose(backend: str, among: Sequence[str]) -> str:
    word = str(backend).strip().lower()
    if word not in among:
        raise ArgumentError(f"backend is {backend!r}, but must be one of {', '.join(among)}")
    return word


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = True,
    oflex: bool = True,
    backend: str | None = None,
) -> Any:
    """u and the result are [batch, channels, L], and B and C [batch, groups, N, L].

    delta is [batch, channels, L] too, or has fewer rows, each of which serves consecutive channels.
    The result is f32 with `oflex`, and otherwise of u's type. Every `backend` runs linrec.
    """
    if backend is not None:
        _choose(backend, _BACKENDS)
    scan = _TracedScan.apply if torch._C._is_tracing() else _scan
    return scan(u, delta, A, B, C, D, delta_bias, delta_softplus, oflex)


def _for_each_channel(name: str, shared: Tensor, axis: int, channels: int) -> Tensor:
    rows = shared.shape[axis]
    if rows == channels:
        return shared
    if not rows or channels % rows:
        raise ArgumentError(f"{name} has {rows} channels, which must divide u's {channels}")
    # Under torch.jit.trace a size is a tensor on the CPU, which would be taken for the counts.
    return shared.repeat_interleave(int(channels // rows), axis)


def _scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    delta_bias: Tensor | None,
    delta_softplus: bool,
    oflex: bool,
) -> Any:
    check_rank("u", u, "batch, channels, L")
    check_rank("delta", delta, "batch, channels, L")
    check_rank("B", B, "batch, groups, N, L")
    check_rank("C", C, "batch, groups, N, L")
    delta = _for_each_channel("delta", delta, 1, u.shape[1])
    if delta_bias is not None:
        delta_bias = _for_each_channel("delta_bias", delta_bias, 0, u.shape[1])
    x, dt, B, C = (tensor.movedim(-1, 1) for tensor in widest(u, delta, B, C))
    out = ops.selective_scan(
        x=x,
        dt=dt,
        A=A,
        B=B,
        C=C,
        D=D,
        dt_bias=delta_bias,
        dt_softplus=delta_softplus,
        out_dtype=torch.float32 if oflex else None,
    ).mT
    return out if oflex else out.to(u.dtype)


class _TracedScan(torch.autograd.Function):
    """Under `torch.jit`'s tracer the scan is one node, with the name that fvcore's handles know."""

    @staticmethod
    def forward(ctx: Any, *given: Any) -> Any:
        ctx.save_for_backward(*given[:-2])
        ctx.options = given[-2:]
        with warnings.catch_warnings():  # this node runs again for each call, whatever its sizes
            warnings.simplefilter("ignore", torch.jit._trace.TracerWarning)
            return _scan(*given)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, incoming: Tensor) -> Any:
        given: Any = [t if t is None else t.detach().requires_grad_() for t in ctx.saved_tensors]
        with torch.enable_grad():
            _scan(*given, *ctx.options).backward(incoming)
        return *(t if t is None else t.grad for t in given), None, None


_TracedScan.__name__ = "SelectiveScanCuda"
selective_scan_torch = selective_scan_fn


class SelectiveScanCuda:
    @staticmethod
    def apply(
        u: Tensor,
        delta: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor | None = None,
        delta_bias: Tensor | None = None,
        delta_softplus: bool = False,
        oflex: bool = True,
        backend: str | None = None,
    ) -> Any:
        return selective_scan_fn(u, delta, A, B, C, D, delta_bias, delta_softplus, oflex, backend)


def _extras(elements: int, with_D: bool, with_Z: bool, with_complex: bool) -> int:
    if with_complex:
        raise ArgumentError("with_complex is not supported: the scan is real")
    return elements * (bool(with_D) + bool(with_Z))


def flops_selective_scan_fn(
    B: int = 1,
    L: int = 256,
    D: int = 768,
    N: int = 16,
    with_D: bool = True,
    with_Z: bool = False,
    with_complex: bool = False,
) -> int:
    """The operations of the parallel scan."""
    return 9 * B * L * D * N + _extras(B * D * L, with_D, with_Z, with_complex)


def flops_selective_scan_ref(
    B: int = 1,
    L: int = 256,
    D: int = 768,
    N: int = 16,
    with_D: bool = True,
    with_Z: bool = False,
    with_Group: bool = True,
    with_complex: bool = False,
) -> int:
    """The operations of the plain loop."""
    sizes = {"b": B, "l": L, "d": D, "n": N}

    def product(equation: str) -> int:
        """Half of what NumPy reports, to the four digits that it prints."""
        shapes = [[sizes[axis] for axis in term] for term in equation.split("->")[0].split(",")]
        operands = [np.broadcast_to(0.0, shape) for shape in shapes]
        report = np.einsum_path(equation, *operands, optimize="optimal")[1]
        return math.floor(float(re.findall(r"Optimized FLOP count: *(\S+)", report)[0]) / 2)

    before = product("bdl,dn->bdln")
    before += product("bdl,bnl,bdl->bdln" if with_Group else "bdl,bdnl,bdl->bdln")
    step = B * D * N + product("bdn,bdn->bd" if with_Group else "bdn,bn->bd")
    return before + L * step + _extras(B * D * L, with_D, with_Z, with_complex)


def selective_scan_flop_jit(
    inputs: Sequence[Any], outputs: Sequence[Any], backend: str = "prefixsum", verbose: bool = True
) -> int:
    """A handle for fvcore's counter. It prints nothing, whatever `verbose` is."""
    B, D, L = inputs[0].type().sizes()
    N = inputs[2].type().sizes()[1]
    if _choose(backend, ("prefixsum", "naive")) == "naive":
        return flops_selective_scan_ref(B=B, L=L, D=D, N=N)
    return flops_selective_scan_fn(B=B, L=L, D=D, N=N)
