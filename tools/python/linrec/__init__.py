"""Recurrent kernels for RWKV, Mamba and the gated delta rule, on NumPy arrays and PyTorch tensors.

`linrec.ops` describes what the ops have in common, and `linrec.compat` has the interfaces of other
packages. PyTorch is imported only by what needs it.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from ._context import Device, devices
from ._native import VERSION as _VERSION
from ._native import ArgumentError, Error, UnsupportedError
from .ops import (
    causal_conv,
    gated_delta,
    gated_delta_mixer,
    gated_linear,
    linear,
    mamba2,
    rms_norm,
    selective_scan,
    ssd,
    token_shift,
    wkv4,
)

if TYPE_CHECKING:
    from torch.nn import Module

__version__ = f"{_VERSION // 10000}.{_VERSION // 100 % 100}.{_VERSION % 100}"
__all__ = [
    "ArgumentError",
    "Device",
    "Error",
    "LayerReport",
    "UnsupportedError",
    "causal_conv",
    "devices",
    "gated_delta",
    "gated_delta_mixer",
    "gated_linear",
    "linear",
    "mamba2",
    "patch_transformers",
    "report_transformers",
    "rms_norm",
    "selective_scan",
    "ssd",
    "token_shift",
    "unpatch_transformers",
    "wkv4",
]


class LayerReport(NamedTuple):
    name: str
    """The layer's name in the model, as `named_modules` gives it."""
    on_linrec: bool
    reason: str | None
    """Why it runs on transformers' own code, if it does."""


def _transformers_patch() -> ModuleType:
    """Imports the patch, after refusing a version whose layers and caches have another form."""
    import transformers
    from packaging.version import Version

    if Version(transformers.__version__).release < (5, 16):
        raise Error(
            f"linrec cannot patch transformers {transformers.__version__}: install 5.16 or later"
        )
    return importlib.import_module("._transformers", __name__)


def patch_transformers(model: Module | None = None) -> list[str]:
    """Moves the recurrent layers of transformers onto linrec, and returns the families moved.

    With a model, it moves that one and its copies. Without, it moves all, whether they were made
    before or after. Each kind of layer is first compared with transformers' own code, and one that
    differs is left as it is, with a warning.
    """
    return list(_transformers_patch().patch(model))


def unpatch_transformers(model: Module | None = None) -> None:
    """Undoes `patch_transformers`, for one model or for all."""
    if f"{__name__}._transformers" in sys.modules:
        sys.modules[f"{__name__}._transformers"].unpatch(model)


def report_transformers(model: Module) -> list[LayerReport]:
    """Which of a model's recurrent layers and gated norms run on linrec, and why others do not."""
    return list(_transformers_patch().report(model))
