"""The wrappers that stand in for transformers' functions, and route each call.

A layer's call goes to linrec's forward pass or to the original. A model's call goes to the
original, with a `PackedBatch` if it is packed, and so does a call that builds a mask.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers.utils import is_tracing

from . import attention
from .kinds import Kind
from .packing import MARKS, PackedBatch, find_starts, refuse_packing

_Function = Callable[..., Any]
_CACHES = ("cache", "cache_params", "past_key_values", "state")


def parameter_names(function: _Function) -> tuple[str, ...]:
    parameters = inspect.signature(function).parameters.values()
    return tuple(p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD)


def _by_name(names: tuple[str, ...], args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**{names[n]: value for n, value in enumerate(args)}, **kwargs}


def _cache_in(given: dict[str, Any]) -> Any:
    caches = [given[name] for name in _CACHES if given.get(name) is not None]
    return caches[0] if caches else None


def _find_samples(given: dict[str, Any], tokens: Any, mask: Any) -> PackedBatch | None:
    cache = _cache_in(given)
    starts = find_starts(given, tokens, lambda: attention.real_tokens(mask, cache, tokens.shape[1]))
    if starts is None:
        return None
    if cache is not None or given.get("use_cache"):
        reason = "a cache holds one sample a row. With position_ids that restart, or other marks"
        refuse_packing(starts, reason + ", pass no cache and use_cache=False")
        return None
    if starts.is_cuda and not torch.compiler.is_compiling() and is_tracing():
        refuse_packing(starts, "a CUDA graph cannot count its samples")
        return None
    return PackedBatch.of(starts, mask)


def _take_packed(given: dict[str, Any]) -> PackedBatch | None:
    """Takes the `PackedBatch` out of a layer's arguments, and puts its mask back."""
    for name, value in given.items():
        if isinstance(value, PackedBatch):
            given[name] = value.mask
            return value
    return None


def wrap_layer(original: _Function, kind: Kind, ours: _Function | None) -> _Function:
    names = parameter_names(original)[1:]
    if not names or kind.arguments.get(names[0]) != "x":
        raise AttributeError("a layer's forward does not start with its hidden states")

    @functools.wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._linrec.on:
            return original(self, *args, **kwargs)
        given = _by_name(names, args, kwargs)
        packed = _take_packed(given)
        known, others = {}, []
        for name, value in given.items():
            if name in kind.arguments:
                known[kind.arguments[name]] = value
            elif value is not None and name not in MARKS:
                others.append(name)
        x = given[names[0]]
        if packed is None and kind.mixes:  # unless the layer is called alone, it has no marks
            marked = {name: value for name, value in given.items() if name != "position_ids"}
            packed = _find_samples(marked, x, known.get("mask"))

        reason = kind.declines(self) or self._linrec_refusal(x.device, x.dtype, tuple(others))
        if ours is not None and not reason:
            return ours(self, **known) if packed is None else ours(self, **known, packed=packed)
        if packed is not None:
            given = {name: value for name, value in given.items() if name not in MARKS}
            if ours is None and not is_tracing():
                return packed.run_each(functools.partial(original, self), given)
            packed.refuse(f"{type(self).__name__} does not run on linrec, as {reason}")
        return original(self, **given)

    return forward


def _holds_packed(value: Any) -> bool:
    values = list(value.values()) if isinstance(value, dict) else [value]
    return any([isinstance(each, PackedBatch) for each in values])


def _without_packed(output: Any) -> Any:
    """RWKV's backbone returns what it was given as its state."""
    if isinstance(output, tuple):
        return tuple([each for each in output if not isinstance(each, PackedBatch)])
    return type(output)(**{k: v for k, v in output.items() if not isinstance(v, PackedBatch)})


def wrap_model(original: _Function) -> _Function:
    names = parameter_names(original)[1:]
    carrier = "state" if "state" in names else "attention_mask"

    @functools.wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = _by_name(names, args, kwargs)
        tokens = given.get("input_ids")
        tokens = given.get("inputs_embeds") if tokens is None else tokens
        if not self._linrec.on or tokens is None:
            return original(self, *args, **kwargs)
        if not _holds_packed(given.get(carrier)):
            packed = _find_samples(given, tokens, given.get("attention_mask"))
            given = {k: v for k, v in given.items() if k == "position_ids" or k not in MARKS}
            if packed is None:
                return original(self, **given)
            given.update(_packed_arguments(self, names, packed, given.get("position_ids")))
        output = original(self, **given)
        return _without_packed(output) if carrier == "state" else output

    return forward


def _packed_arguments(
    model: Any, names: tuple[str, ...], packed: PackedBatch, positions: Any
) -> dict[str, Any]:
    if "state" in names:
        return {"state": packed.beside(None)}
    arguments: dict[str, Any] = {}
    if not is_tracing():  # where the batch is known to be packed, and its mask can be read
        arguments["use_cache"] = False
        if isinstance(packed.mask, torch.Tensor) and packed.mask.dim() == 2 and packed.mask.all():
            packed = packed.beside(None)
    if "position_ids" in names and positions is None:
        arguments["position_ids"] = packed.positions()
    return {**arguments, **attention.model_arguments(packed, model.config.get_text_config())}


def wrap_mask_builder(original: _Function) -> _Function:
    names = parameter_names(original)

    @functools.wraps(original)
    def create(*args: Any, **kwargs: Any) -> Any:
        given = _by_name(names, args, kwargs)
        mask = given.get("attention_mask")
        if isinstance(mask, PackedBatch):
            return attention.build_mask(original, names, mask, given)
        return original(*args, **kwargs)

    return create
