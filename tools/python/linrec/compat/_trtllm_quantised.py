"""The projections of `trtllm`'s layer, whose weights may be quantised."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import ops
from .._native import ArgumentError
from ._trtllm_ranks import Rank, Section


class Format(NamedTuple):
    dtype: torch.dtype
    rows: int
    """The rows that share a scale in a checkpoint, or 0 for all."""
    columns: int


# The values of TensorRT-LLM's QuantAlgo that have 8-bit weights.
_FORMATS = {
    "FP8": Format(torch.float8_e4m3fn, 0, 0),
    "FP8_PER_CHANNEL_PER_TOKEN": Format(torch.float8_e4m3fn, 1, 0),
    "FP8_BLOCK_SCALES": Format(torch.float8_e4m3fn, 128, 128),
    "W8A16": Format(torch.int8, 1, 0),
    "W8A8_SQ_PER_CHANNEL": Format(torch.int8, 1, 0),
}


def format_of(config: Any) -> Format | None:
    quant_config = getattr(config, "quant_config", None)
    if quant_config is None:
        return None
    if not hasattr(quant_config, "quant_algo"):
        raise ArgumentError("config.quant_config is set, but it has no quant_algo")
    algorithm = quant_config.quant_algo
    name = str(getattr(algorithm, "name", algorithm)).strip().upper()
    if algorithm is None or name == "NO_QUANT":
        return None
    if name not in _FORMATS:
        raise ArgumentError(
            f"config.quant_config.quant_algo is {name}, but linrec has only {', '.join(_FORMATS)}"
        )
    return _FORMATS[name]


class QuantisedLinear(nn.Module):
    """One rank's part of a projection: its `sections` along one `axis` of the weight.

    It holds a scale for each row and block of columns, so that any cut keeps the right ones. A
    checkpoint that has left this layer in floats loads too, and the layer then keeps those.
    """

    weight: Tensor
    weight_scale: Tensor | None

    def __init__(
        self,
        shape: tuple[int, int],
        bias: bool,
        stored: Format,
        rank: Rank,
        axis: int,
        sections: Sequence[Section],
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.stored, self.rank, self.axis, self.sections = stored, rank, axis, sections
        self.float_type = dtype or torch.get_default_dtype()
        is_cut = axis == 1 and rank.count > 1
        self.columns = math.gcd(stored.columns, shape[1] if is_cut else 0) if stored.columns else 0
        self.register_buffer("weight", torch.zeros(shape, dtype=stored.dtype, device=device))
        self.register_buffer("weight_scale", self._new_scale())
        self.bias = (
            nn.Parameter(self.weight.new_zeros(shape[0], dtype=self.float_type)) if bias else None
        )

    def _new_scale(self) -> Tensor:
        rows, columns = self.weight.shape
        return self.weight.new_ones((rows, _count(columns, self.columns)), dtype=torch.float32)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Keeps `to(dtype)` from converting the codes and rounding their scales."""
        self.float_type = fn(self.weight.new_empty(0, dtype=self.float_type)).dtype
        kept = () if self.weight_scale is None else (self.weight, self.weight_scale)

        def convert(tensor: Tensor) -> Tensor:
            is_kept = any(tensor is own for own in kept)
            return fn(tensor.view(torch.uint8)).view(tensor.dtype) if is_kept else fn(tensor)

        return super()._apply(convert, recurse)

    def _own_scales(self, name: str, scale: Tensor, shape: torch.Size) -> Tensor:
        """Takes this rank's scales from those of a weight of this shape, whole or already cut."""
        indices = [torch.arange(size, device="cpu") for size in self.weight.shape]
        if shape != self.weight.shape:
            indices[self.axis] = self.rank.indices(self.sections)[0]
        elif self.weight_scale is not None and scale.shape == self.weight_scale.shape:
            return scale
        sides = self.stored.rows, self.stored.columns
        wanted = [_count(size, side) for size, side in zip(shape, sides, strict=True)]
        if [n for n in scale.shape if n != 1] != [n for n in wanted if n != 1]:
            raise ArgumentError(
                f"{name} is {list(scale.shape)}, but must be {wanted} for a weight of {list(shape)}"
            )
        rows = indices[0] // (sides[0] or shape[0])
        columns = indices[1][:: self.columns or shape[1]] // (sides[1] or shape[1])
        return scale.reshape(wanted)[rows][:, columns].float()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        key, scale_key = prefix + "weight", prefix + "weight_scale"
        state_dict.pop(prefix + "input_scale", None)  # activations are not quantised
        if scale_key + "_inv" in state_dict:  # a multiplier too, in spite of its name
            state_dict[scale_key] = state_dict.pop(scale_key + "_inv")
        if key in state_dict:
            shape, dtype = state_dict[key].shape, state_dict[key].dtype
            in_floats = (
                dtype.is_floating_point and dtype.itemsize > 1 and scale_key not in state_dict
            )
            if not in_floats and dtype != self.stored.dtype:
                raise ArgumentError(f"{key} is {dtype}, but quant_algo needs {self.stored.dtype}")
            if not in_floats and scale_key not in state_dict:
                raise ArgumentError(f"{key} is quantised, but {scale_key} is missing")
            self.rank.cut(state_dict, key, self.axis, self.sections)
            if not in_floats and state_dict[key].shape == self.weight.shape:
                state_dict[scale_key] = self._own_scales(scale_key, state_dict[scale_key], shape)
            if in_floats != (self.weight_scale is None):
                self.weight = self.weight.to(self.float_type if in_floats else dtype)
                self.weight_scale = None if in_floats else self._new_scale()
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def product(
        self, x: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        scaled = self.weight_scale is not None
        return ops.linear(
            x=x.reshape(1, -1, x.shape[-1]),
            weight=self.weight,
            bias=bias,
            weight_scale=self.weight_scale,
            scale_rows=1 if scaled else 0,
            scale_columns=self.columns if scaled else 0,
            out_dtype=out_dtype,
        ).view(*x.shape[:-1], len(self.weight))

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, self.bias)


def _count(size: int, side: int) -> int:
    return -(-size // side) if side else 1
