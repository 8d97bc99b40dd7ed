"""Runs the recurrent layers of transformers on linrec.

- `families` lists the classes to patch, and `kinds` says what linrec knows of each.
- `install` replaces their `forward`, with wrappers from `routing`.
- `check` compares a kind of layer with transformers' own code before it is trusted.
- `mixers`, `linear_attention`, `rwkv` and `norms` are the forward passes.
- `rows` runs their ops on a batch that is packed, or that continues a cache.
- `packing` finds the samples of a packed batch, and `attention` keeps them apart in the masks.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from .. import LayerReport
from .._native import ArgumentError
from . import check, install
from .families import FAMILIES, imported_families, patched_classes
from .install import Switch as Switch  # pickled models name it here
from .kinds import Kind


def _known_modules(model: Module) -> Iterator[tuple[str, Module, str, Kind | None]]:
    """The name, the module, the family and the kind of each part of a model that linrec patches."""
    if not isinstance(model, Module):
        raise ArgumentError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    known = {
        cls: (family, kind)
        for family in imported_families()
        for cls, kind in patched_classes(family).items()
    }
    for name, module in model.named_modules():
        cls = next((cls for cls in type(module).__mro__ if cls in known), None)
        if cls is not None:
            yield name, module, *known[cls]


def patch(model: Module | None) -> list[str]:
    if model is None:
        families = install.install(FAMILIES)
        Switch.set_all(True)
        return families

    found = list(_known_modules(model))
    families = install.install({family for _, _, family, kind in found if kind and kind.mixes})
    if not families:
        message = f"linrec knows no layer of this {type(model).__name__}, and has left it as it is"
        warnings.warn(message, stacklevel=3)
        return []
    switch = Switch(families, True)
    for _, module, _, _ in found:
        vars(module)["_linrec"] = switch
    check.forget()
    report(model)  # checks the layers, so that any warning comes now
    return families


def unpatch(model: Module | None) -> None:
    if model is None:
        Switch.set_all(False)
        install.uninstall()
        check.forget()
        return
    for _, module, _, _ in _known_modules(model):
        vars(module).pop("_linrec", None)
        if install.is_on(module):  # with all other models
            vars(module)["_linrec"] = Switch([], False)


def _reason(module: Module, kind: Kind) -> str | None:
    if not install.is_on(module):
        return "it is not patched"
    if not install.reaches_wrapper(module):
        return "other code has replaced its forward"
    weight = next(module.parameters())
    device = torch.device("cpu") if weight.is_meta else weight.device  # offloaded
    dtype = weight.dtype if weight.dtype == torch.float64 else torch.float32
    refusal: Any = module._linrec_refusal
    return kind.declines(module) or refusal(device, dtype, check.last_arguments(module))


def report(model: Module) -> list[LayerReport]:
    reasons = [
        (name, _reason(module, kind)) for name, module, _, kind in _known_modules(model) if kind
    ]
    return [LayerReport(name, reason is None, reason) for name, reason in reasons]
