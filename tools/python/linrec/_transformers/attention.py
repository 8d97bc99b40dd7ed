"""Keeps packed samples apart in attention, which stays transformers' own code.

transformers' functions build every mask, and are told of the samples. A mask that the caller built
is checked instead. Where neither can be done, the call is refused.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask

from .._native import UnsupportedError
from .packing import PackedBatch, require

# The keys of the padding mask, in a dictionary of masks by the type of layer.
_PADDING_KEYS = ("linear_attention", "conv")
_HIDDEN = -1e3  # an additive mask hides a token with this or less


def _leak(cause: str) -> str:
    return f"attention would cross the samples' boundaries, even with position_ids: {cause}"


def _is_flash(config: Any) -> bool:
    return "flash" in (config._attn_implementation or "")


def _is_built(mask: Any) -> bool:
    return isinstance(mask, BlockMask) or isinstance(mask, Tensor) and mask.dim() == 4


def _visible(mask: Any) -> Tensor:
    """Whether each query sees each key, in any head."""
    if isinstance(mask, BlockMask):
        rows, heads, queries, keys = mask.shape
        mask = create_mask(mask.mask_mod, rows, heads, queries, keys, mask.kv_indices.device)
    visible: Tensor = mask > _HIDDEN if mask.is_floating_point() else mask != 0
    return visible.any(1)


def real_tokens(mask: Any, cache: Any, time: int) -> Tensor | None:
    """Flags [batch, time] of the tokens that are not padding, from any form of attention mask."""
    if isinstance(mask, dict):
        mask = next((mask[key] for key in _PADDING_KEYS if key in mask), None)
    if _is_built(mask):
        seen, past = _visible(mask).any(1), 0 if cache is None else cache.get_seq_length()
        return seen[:, (torch.arange(time, device=seen.device) + past).clamp(max=seen.shape[1] - 1)]
    return None if mask is None else mask[:, -time:] != 0


def _check_mask(packed: PackedBatch, mask: Any, config: Any) -> None:
    if not _is_built(mask):
        if mask is not None or not _is_flash(config):
            packed.refuse(_leak("attention_mask has an entry that is not a 4D mask"))
        return
    visible = _visible(mask)
    numbers = packed.starts.to(visible.device).cumsum(1)
    crosses = visible & (numbers.unsqueeze(2) != numbers.unsqueeze(1))
    message = "linrec: " + _leak("attention_mask lets one sample see another")
    require(~crosses.any(), UnsupportedError, message)


def _check_neighbours(packed: PackedBatch, mask: Tensor) -> None:
    """In a mask from transformers, a token sees the one before it unless it starts a sample."""
    sees = _visible(mask.diagonal(-1, 2, 3))
    should = ~packed.starts[:, 1:] & packed.bool()[:, :-1].to(packed.starts.device)
    message = "linrec: " + _leak("this version of transformers builds its masks another way")
    require((sees == should.to(sees.device)).all(), UnsupportedError, message)


def model_arguments(packed: PackedBatch, config: Any) -> dict[str, Any]:
    """What a model is given, so that the samples reach its layers and its masks."""
    time, mask = packed.starts.shape[1], packed.mask
    floor = getattr(config, "log_scaling_n_floor", None)
    if floor is not None and time > floor:
        packed.refuse(
            "attention would scale each query by its place in the row, and not by position_ids: "
            "keep rows within log_scaling_n_floor"
        )
    if "deepseek_sparse_attention" in (getattr(config, "layer_types", None) or ()):
        packed.refuse(
            _leak("this version of transformers cannot tell its sparse attention of them")
        )
    arguments: dict[str, Any] = {"attention_mask": packed}
    if isinstance(mask, dict):
        arguments["attention_mask"] = dict(mask)
        for key in mask:
            if key in _PADDING_KEYS:
                arguments["attention_mask"][key] = packed.beside(mask[key])
            else:
                _check_mask(packed, mask[key], config)
    elif _is_built(mask):
        _check_mask(packed, mask, config)
    if _is_flash(config):
        longest = time if torch.compiler.is_compiling() else int(packed.offsets.diff().max())
        arguments.update(cu_seq_lens_q=packed.offsets, cu_seq_lens_k=packed.offsets)
        arguments.update(max_length_q=longest, max_length_k=longest)
    return arguments


def build_mask(
    create: Callable[..., Any], takes: tuple[str, ...], packed: PackedBatch, given: dict[str, Any]
) -> Any:
    """Calls one of transformers' `create_*_mask`, which `takes` these names, for a packed batch."""
    given = {**given, "attention_mask": packed.mask}
    if "recurrent" in create.__name__:
        return packed.beside(create(**given))

    if "cu_seq_lens_q" in takes:  # Qwen4's sparse attention
        if packed.starts.shape[0] > 1 or packed.mask is not None or given.get("cache") is not None:
            packed.refuse(_leak("it takes one packed row, with no padding and use_cache=False"))
            return create(**given)
        return create(**{**given, "cu_seq_lens_q": packed.offsets})

    if _is_flash(given["config"]):  # it reads the offsets, unless there is a mask
        if packed.mask is not None:
            packed.refuse(_leak("flash attention takes no padding in a packed batch"))
        return create(**given)

    if "and_mask_function" not in takes or given.get("and_mask_function") is not None:
        packed.refuse(_leak(f"linrec cannot tell {create.__name__} of them"))
        return create(**given)
    numbers = packed.starts.cumsum(1).to(given["inputs_embeds"].device)

    def same_sample(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return numbers[row, query] == numbers[row, key]

    # With position_ids, some versions would call this with positions in the place of indices.
    mask = create(**{**given, "position_ids": None, "and_mask_function": same_sample})
    if mask is None:
        packed.refuse(_leak(f"{given['config']._attn_implementation} attention takes no mask"))
    elif isinstance(mask, Tensor) and not _is_built(packed.mask):
        _check_neighbours(packed, mask)
    return mask
