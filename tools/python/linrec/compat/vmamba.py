"""VMamba's selective scan, and its counts of operations."""

import math
import re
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
    """u, delta and the result are [batch, channels, L], and B and C [batch, groups, N, L].

    The result is f32 with `oflex`, and otherwise of u's type. Every `backend` runs linrec.
    """
    if backend is not None:
        _choose(backend, _BACKENDS)
    check_rank("B", B, "batch, groups, N, L")
    check_rank("C", C, "batch, groups, N, L")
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
