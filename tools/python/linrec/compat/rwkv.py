"""RWKV-4's WKV modules, and RWKV-LM's functions for RWKV-7."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._native import ArgumentError
from ._common import check_rank, widest

_MODES = {"fp32": torch.float32, "fp16": torch.float16, "bfloat16": torch.bfloat16}
_HEAD_SIZE = 64


@dataclass
class WKVConfig:
    """Only `float_mode` matters: there is no longest sequence, and the tensors pick the device."""

    T_max: int = 1024
    cpp_ext_name: str = "wkv"
    device: str | torch.device = "cuda"
    float_mode: str = "fp32"
    cpp_ext_sources: list[str] = field(default_factory=list)
    extra_cuda_cflags: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.float_mode_to_dtype()

    def float_mode_to_dtype(self) -> torch.dtype:
        dtype = _MODES.get(str(self.float_mode).strip().lower())
        if dtype is None:
            modes = ", ".join(_MODES)
            raise ArgumentError(f"float_mode is {self.float_mode!r}, but must be one of {modes}")
        return dtype


class WKVTorch(torch.nn.Module):
    """`time_decay` is the log decay itself, and the result has k's type."""

    def _log_decay(self, time_decay: Tensor) -> Tensor:
        return time_decay

    def _result_type(self, k: Tensor) -> torch.dtype:
        return k.dtype

    def _note_device(self, device: torch.device) -> None:
        pass

    def forward(
        self,
        batch_size: int,
        seq_len: int,
        embedding_dim: int | None = None,
        time_decay: Tensor | None = None,
        time_first: Tensor | None = None,
        k: Tensor | None = None,
        v: Tensor | None = None,
        *,
        embeding_dim: int | None = None,
    ) -> Any:
        if time_decay is None or time_first is None or k is None or v is None:
            raise TypeError("time_decay, time_first, k and v are all required")
        if (embedding_dim is None) == (embeding_dim is None):
            raise TypeError("give one of embedding_dim and embeding_dim")
        sizes = [batch_size, seq_len, embeding_dim if embedding_dim is None else embedding_dim]
        if list(k.shape) != sizes:
            names = "batch_size, seq_len and embedding_dim"
            raise ArgumentError(f"k is {list(k.shape)}, but {names} are {sizes}")
        dtype = self._result_type(k)
        self._note_device(v.device)
        keys, values = widest(k, v)
        out = ops.wkv4(
            k=keys,
            v=values,
            log_decay=self._log_decay(time_decay),
            bonus=time_first,
            out_dtype=dtype if dtype == keys.dtype else torch.float32,
        )
        return out.to(dtype)


class WKV(WKVTorch):
    """`time_decay` is the raw parameter, and the result has the config's type."""

    def __init__(self, config: WKVConfig | None = None) -> None:
        super().__init__()
        self.config = config or WKVConfig()

    @property
    def cfg(self) -> WKVConfig:
        return self.config

    @property
    def device(self) -> torch.device:
        """The config's device, which follows `to` and the tensors of the last call."""
        return torch.device(self.config.device)

    @device.setter
    def device(self, device: str | torch.device) -> None:
        self.config.device = torch.device(device)

    def to(self, *args: Any, **kwargs: Any) -> "WKV":
        device = torch._C._nn._parse_to(*args, **kwargs)[0]
        self.device = self.device if device is None else device
        return super().to(*args, **kwargs)

    def _note_device(self, device: torch.device) -> None:
        self.config.device = device

    def _log_decay(self, time_decay: Tensor) -> Tensor:
        return -time_decay.float().exp()

    def _result_type(self, k: Tensor) -> torch.dtype:
        return self.config.float_mode_to_dtype()


def _in_heads(name: str, tokens: Tensor) -> Tensor:
    check_rank(name, tokens, "batch, time, channels")
    if tokens.shape[2] % _HEAD_SIZE:
        raise ArgumentError(f"{name} has {tokens.shape[2]} channels, but a head has {_HEAD_SIZE}")
    return torch.unflatten(tokens, 2, (-1, _HEAD_SIZE))


def _rwkv7(r: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, **decay: Any) -> Tensor:
    q, keys, values, a, b = map(_in_heads, "rkvab", widest(r, k, v, a, b))
    out: Tensor = ops.gated_linear(q=q, k=keys, v=values, a=a, b=b, scale=1.0, **decay)
    return out.flatten(2).to(v.dtype)


def RWKV7_CLAMPW_CUDA(r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """All are [batch, time, channels], and the log decay is -exp(-0.5) sigmoid(w)."""
    return _rwkv7(r, k, v, a, b, dt=_in_heads("w", w), decay_floor=-math.exp(-0.5))


def RWKV7_OP(r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The same, with a log decay of -exp(w)."""
    return _rwkv7(r, k, v, a, b, log_decay=-_in_heads("w", w).float().exp())
