"""A stand-in for a layer: its class and its options, with random f32 weights on the CPU.

The real weights may be quantised, offloaded, sharded or fake, or hide a difference by being all
ones. The real modules may have hooks, or adapters with dropout. A stand-in has none of that.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

_PLAIN = (bool, int, float, str, tuple, list, type(None))
_NOT_OPTIONS = ("layer_idx", "layer_id", "training")
_BOUND_TO_THE_MODULE = ("forward", "_old_forward", "_hf_hook", "_compiled_call_impl")
_RANK = 16


def _is_projection(module: nn.Module) -> bool:
    return hasattr(module, "in_features") and hasattr(module, "out_features")


def options_of(holder: Any) -> list[tuple[str, Any]]:
    return [(k, v) for k, v in vars(holder).items() if type(v) in _PLAIN and k not in _NOT_OPTIONS]


def _tensors_of(module: nn.Module) -> list[tuple[str, Tensor | None]]:
    return [*module._parameters.items(), *module._buffers.items()]


def describe(module: Any) -> tuple[Any, ...]:
    """Equal for layers that have the same stand-in."""
    if _is_projection(module):
        return module.in_features, module.out_features, getattr(module, "bias", None) is None
    options = options_of(module), options_of(module.config) if hasattr(module, "config") else None
    shapes = tuple((name, t is not None and t.shape) for name, t in _tensors_of(module))
    children = tuple((name, describe(child)) for name, child in module.named_children())
    return type(module), repr(options), shapes, children


class _Projection(nn.Module):
    """A linear map of low rank, since a real layer's may have a billion weights."""

    def __init__(self, real: Any, random: torch.Generator) -> None:
        super().__init__()
        self.in_features, self.out_features = real.in_features, real.out_features
        self.down: Tensor = (
            torch.randn(_RANK, self.in_features, generator=random) / self.in_features**0.5
        )
        self.up: Tensor = torch.randn(self.out_features, _RANK, generator=random) / _RANK**0.5
        bias = torch.randn(self.out_features, generator=random) / 2
        self.bias = None if getattr(real, "bias", None) is None else bias

    @property
    def weight(self) -> Tensor:
        return self.up @ self.down

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x @ self.down.T, self.up, self.bias)


def _tensor_like(real: Tensor | None, random: torch.Generator) -> Tensor | None:
    if real is None or not real.is_floating_point():
        return None if real is None else real.cpu()
    return torch.randn(real.shape, generator=random) / 2


def stand_in(module: Any, random: torch.Generator) -> nn.Module:
    if _is_projection(module):
        return _Projection(module, random)
    copy: nn.Module = object.__new__(type(module))
    nn.Module.__init__(copy)
    held = vars(copy)
    held.update({k: v for k, v in vars(module).items() if k not in (*held, *_BOUND_TO_THE_MODULE)})
    held.update({name: _tensor_like(tensor, random) for name, tensor in _tensors_of(module)})
    held.update(training=False, _linrec=SimpleNamespace(on=False))
    for name, child in module._modules.items():
        copy._modules[name] = None if child is None else stand_in(child, random)
    return copy
