"""Recurrent kernels for RWKV, Mamba and the gated delta rule, on NumPy arrays and PyTorch tensors.

`linrec.ops` describes what the ops have in common, and `linrec.compat` has the interfaces of other
packages. PyTorch is imported only by what needs it.
"""

from ._context import Device, devices
from ._native import VERSION as _VERSION
from ._native import ArgumentError, Error, UnsupportedError
from .ops import (
    causal_conv,
    gated_delta,
    linear,
    mamba2,
    rms_norm,
    selective_scan,
    ssd,
    token_shift,
    wkv4,
)

__version__ = f"{_VERSION // 10000}.{_VERSION // 100 % 100}.{_VERSION % 100}"
__all__ = [
    "ArgumentError",
    "Device",
    "Error",
    "UnsupportedError",
    "causal_conv",
    "devices",
    "gated_delta",
    "linear",
    "mamba2",
    "patch_transformers",
    "rms_norm",
    "selective_scan",
    "ssd",
    "token_shift",
    "unpatch_transformers",
    "wkv4",
]


def patch_transformers() -> list[str]:
    """Moves the recurrent layers of transformers onto linrec, and returns the families moved.

    Models follow whether they were made before or after. Calling it again changes nothing.
    """
    from ._transformers import patch

    return patch()


def unpatch_transformers() -> None:
    """Undoes `patch_transformers`."""
    from ._transformers import unpatch

    unpatch()
