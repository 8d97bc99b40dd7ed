"""Decides whether a layer may run on linrec, by comparing the two forward passes numerically.

The comparison runs on a stand-in, once for all layers with the same class, options and sizes. An
argument that linrec's pass does not take is tried too: transformers' must ignore it.
"""

import contextlib
import functools
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import FunctionType
from typing import Any, NamedTuple

import torch
import transformers

from .._context import devices
from .._native import UnsupportedError
from .kinds import Kind
from .routing import parameter_names
from .stand_in import describe, options_of, stand_in

_TOLERANCE = 1e-4  # of the largest output; two f32 passes differ by a few 1e-6
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class _Decision(NamedTuple):
    arguments: tuple[str, ...]
    circumstances: tuple[Any, ...]
    reason: str | None


_lock = threading.Lock()
_verdicts: dict[Hashable, str | None] = {}  # by a stand-in's description and an argument
_warned: set[tuple[type, str]] = set()
_last: "weakref.WeakKeyDictionary[Any, _Decision]" = weakref.WeakKeyDictionary()


def forget() -> None:
    _verdicts.clear()
    _warned.clear()
    _last.clear()


def last_arguments(layer: Any) -> tuple[str, ...]:
    return _last[layer].arguments if layer in _last else ()


def _enclosed(function: Any, name: str) -> Any:
    """What a wrapper holds under that name, or else the wrapper."""
    if isinstance(function, FunctionType) and name in function.__code__.co_freevars:
        cells = function.__closure__ or ()
        return cells[function.__code__.co_freevars.index(name)].cell_contents
    return function


@contextlib.contextmanager
def _reference_code(layer: Any) -> Iterator[None]:
    """Makes transformers run its own PyTorch code, eagerly and in full f32.

    Its functions hand calls to kernels from the Hub or to installed packages, which may need a GPU.
    """
    changes = [(vars(torch.compiler), "_is_compiling_flag", False)]  # set for all threads
    for cls in type(layer).__mro__:
        if cls.__module__.startswith("transformers.models."):
            members = vars(sys.modules[cls.__module__])
            for name, member in members.items():
                from_hub = isinstance(member, torch.nn.Module)
                function = _enclosed(type(member).forward, "func") if from_hub else member
                reference = _enclosed(function, "torch_function")
                if reference is not member:
                    changes.append((members, name, reference))
    with contextlib.ExitStack() as undo:
        for members, name, value in changes:
            undo.callback(members.__setitem__, name, members[name])
            members[name] = value
        undo.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
        torch._C._set_mkldnn_enabled(False)  # which may multiply f32 in bf16
        yield


class _Unusable:
    """The value of an argument that is tried. Code that looks at it raises."""

    def __bool__(self) -> bool:
        raise TypeError

    def __eq__(self, other: object) -> bool:
        raise TypeError


def _difference(layer: Any, kind: Kind, original: Callable[..., Any], argument: str) -> str | None:
    assert kind.forward is not None and kind.probe is not None
    random = torch.Generator().manual_seed(0)
    copy = stand_in(layer, random)
    names = {kind.arguments.get(name): name for name in parameter_names(original)}
    extra = {argument: _Unusable()} if argument else {}

    def theirs(**keywords: Any) -> Any:
        return original(copy, **{names[name]: value for name, value in keywords.items()}, **extra)

    (_, judge), *others = kind.probe(copy, functools.partial(kind.forward, copy), theirs, random)
    for where, output in others:
        error = float((output - judge).abs().max() / judge.abs().max())
        if output.shape != judge.shape or not error <= _TOLERANCE:
            version = transformers.__version__
            return f"linrec and transformers {version} differ by {error:.1g} of its output {where}"
    return None


def _compare(layer: Any, kind: Kind, original: Callable[..., Any], argument: str) -> str | None:
    try:
        with _reference_code(layer), torch.random.fork_rng(devices=[]), torch.no_grad():
            reason = _difference(layer, kind, original, argument)
    except UnsupportedError as limit:
        reason = f"it is past a limit ({limit})"
    except Exception as fault:  # whatever another version's code may raise
        version = transformers.__version__
        reason = f"linrec does not understand its form in transformers {version} ({fault!r})"
    return f"linrec does not understand its argument {argument}" if reason and argument else reason


def _verdict(layer: Any, kind: Kind, original: Callable[..., Any], argument: str) -> str | None:
    key = describe(layer), argument
    if key not in _verdicts:
        # A new thread has none of the caller's modes: autocast, tracing, torch.func, saved hooks.
        with ThreadPoolExecutor(1) as thread:
            _verdicts[key] = thread.submit(_compare, layer, kind, original, argument).result()
    return _verdicts[key]


@functools.cache
def _has_backend(device: torch.device) -> bool:
    return device.type == "cpu" or any(d.available and d.selector == str(device) for d in devices())


def refusal(
    layer: Any,
    kind: Kind,
    original: Callable[..., Any],
    device: torch.device,
    dtype: torch.dtype,
    arguments: tuple[str, ...],
) -> str | None:
    """Why this call of the layer stays on transformers' code, if it does. Warns once of each cause.

    `arguments` are the names of those that linrec's forward pass does not take.
    """
    circumstances = device, dtype, options_of(layer), list(map(type, layer._modules.values()))
    last = _last.get(layer)
    if last is not None and last[:2] == (arguments, circumstances):
        return last.reason

    reason: str | None
    if not _has_backend(device):
        reason = f"linrec has no backend for {device}"
    elif dtype not in _FLOATS:
        reason = f"linrec has no kernels for {dtype}"
    else:
        with _lock:
            verdicts = (_verdict(layer, kind, original, name) for name in ("", *arguments))
            reason = next(filter(None, verdicts), None)
    if reason and (type(layer), reason) not in _warned:
        _warned.add((type(layer), reason))
        warnings.warn(f"{type(layer).__name__} stays on transformers' code: {reason}", stacklevel=2)
    _last[layer] = _Decision(arguments, circumstances, reason)
    return reason
