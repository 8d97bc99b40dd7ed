"""Puts the wrappers into transformers' classes and modules, and takes them out again.

A wrapper acts only if its module's `_linrec` switch is on. The classes share one switch, and a
model that was patched alone has its own.
"""

import gc
import importlib.util
import re
import warnings
import weakref
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any, ClassVar

import torch
import transformers

from . import check, routing
from .families import FAMILIES, patched_classes, source_of
from .kinds import Kind

_MASK_BUILDER = re.compile(r"create_\w*mask")
_ABSENT = object()
_originals: dict[tuple[Any, str], Any] = {}  # by owner and attribute


class Switch:
    """Pickled models hold one, so its name and its arguments are a stored format."""

    _all: ClassVar["weakref.WeakSet[Switch]"] = weakref.WeakSet()

    def __init__(self, families: list[str], on: bool) -> None:
        self.families, self.on = families, on
        Switch._all.add(self)
        if on:  # for a model that is unpickled in another process
            install(families)

    def __reduce__(self) -> tuple[Any, ...]:
        return Switch, (self.families, self.on)

    @staticmethod
    def set_all(on: bool) -> None:
        for switch in Switch._all:
            switch.on = on


Switch.__module__ = __package__
_SHARED_SWITCH = Switch([], False)


def is_on(module: Any) -> bool:
    return hasattr(module, "_linrec_refusal") and module._linrec.on


def reaches_wrapper(module: Any) -> bool:
    """False if a subclass or another library has put its own forward pass in front."""
    forward = vars(module).get("_old_forward", module.forward)  # accelerate's hooks call this
    return hasattr(forward, "linrec_wrapper")  # functools.wraps passes it on to other wrappers


def _set(owner: Any, name: str, value: Any) -> None:
    _originals[owner, name] = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)


def _rebind(replacements: dict[Any, Callable[..., Any]]) -> None:
    """Follows a change of `forward` in modules that hold the bound method, as accelerate's do."""
    for method in gc.get_referrers(*replacements) if replacements else ():
        if isinstance(method, MethodType) and isinstance(method.__self__, torch.nn.Module):
            held = vars(method.__self__)
            for name in ("forward", "_old_forward"):
                if id(held.get(name)) == id(method):
                    held[name] = MethodType(replacements[method.__func__], method.__self__)


def _wrap_layer(cls: Any, kind: Kind) -> Callable[..., Any]:
    from transformers.integrations.accelerate import force_accelerate_hooks

    original, ours = cls.forward, kind.forward
    if ours is not None and kind.reads:  # loads those children's weights, if they are offloaded
        ours = force_accelerate_hooks(list(kind.reads))(ours)

    # The compiler runs such a method as it traces, on the real module.
    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def _linrec_refusal(
        self: Any, device: torch.device, dtype: torch.dtype, arguments: tuple[str, ...]
    ) -> str | None:
        return check.refusal(self, kind, original, device, dtype, arguments)

    _set(cls, "_linrec_refusal", _linrec_refusal)
    return routing.wrap_layer(original, kind, ours)


def _install_family(family: str, replacements: dict[Any, Callable[..., Any]]) -> None:
    source, row = source_of(family), FAMILIES[family]
    for name in (*row.models, *row.layers):
        getattr(source, name)
    for cls, kind in patched_classes(family).items():
        if (cls, "forward") not in _originals:
            original = cls.forward  # type: ignore[attr-defined]
            wrapper: Any = _wrap_layer(cls, kind) if kind else routing.wrap_model(original)
            wrapper.linrec_wrapper = True
            replacements[original] = wrapper
            _set(cls, "_linrec", _SHARED_SWITCH)
            _set(cls, "forward", wrapper)
    for name, member in list(vars(source).items()):
        if _MASK_BUILDER.fullmatch(name) and (source, name) not in _originals:
            _set(source, name, routing.wrap_mask_builder(member))


def install(families: Iterable[str]) -> list[str]:
    """Returns the families that are patched. Those that this version lacks are passed over."""
    done, faults = [], []
    replacements: dict[Any, Callable[..., Any]] = {}
    for family in sorted(families):
        if importlib.util.find_spec(f"transformers.models.{family}"):
            try:
                _install_family(family, replacements)
                done.append(family)
            except (ImportError, AttributeError) as fault:
                faults.append(f"{family} ({fault})")
    _rebind(replacements)
    if faults:
        version, listed = transformers.__version__, "; ".join(faults)
        message = f"linrec has left these families of transformers {version} as they are: {listed}"
        warnings.warn(message, stacklevel=4)
    return done


def uninstall() -> None:
    replacements = {}
    while _originals:
        (owner, name), original = _originals.popitem()
        wrapper = getattr(owner, name)
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
        if name == "forward":
            replacements[wrapper] = owner.forward
    _rebind(replacements)
