"""What linrec cannot run. Each refusal here sends the call to transformers' own code."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._context import devices
from .._native import UnsupportedError


@functools.cache
def _usable_gpus() -> frozenset[str]:
    return frozenset(device.selector for device in devices() if device.available)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_cuda(index: int) -> bool:
    return f"cuda:{index}" in _usable_gpus()


def require(first: Tensor, *others: Any, activation: str | None = None) -> None:
    if not (first.is_cpu or first.is_cuda and _has_cuda(first.device.index)):
        raise UnsupportedError("device")
    for tensor in (first, *others):
        if tensor is not None and tensor.dtype not in (
            torch.float32,
            torch.float16,
            torch.bfloat16,
        ):
            raise UnsupportedError("dtype")
    if activation not in (None, "silu", "swish"):
        raise UnsupportedError("activation")
