"""The helpers with which fla's layers pack padded batches, and reach a model's cache."""

import functools
import operator
from collections import deque
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from .._native import ArgumentError

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def tensor_cache(fn: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Remembers four calls, by the identity of their arguments, until a tensor among them changes.

    Tensors from inference mode do not count their changes, so a call with one is never remembered.
    """
    recent: deque[tuple[list[Any], list[Any], _Result]] = deque(maxlen=4)

    @functools.wraps(fn)
    def remembering(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        values = [*args, *kwargs.values()]
        tensors = [value for value in values if isinstance(value, Tensor)]
        if torch.compiler.is_compiling() or any(map(Tensor.is_inference, tensors)):
            return fn(*args, **kwargs)
        key = [len(args), *kwargs, *(tensor._version for tensor in tensors)]
        for old_key, old_values, result in tuple(recent):
            if old_key == key and all(map(operator.is_, old_values, values)):
                return result
        result = fn(*args, **kwargs)
        recent.append((key, values, result))
        return result

    return remembering


def prepare_lens_from_mask(mask: Tensor) -> Tensor:
    return mask.sum(-1, dtype=torch.int32)


def prepare_cu_seqlens_from_mask(mask: Tensor, dtype: torch.dtype | None = torch.int32) -> Tensor:
    return torch.nn.functional.pad(prepare_lens_from_mask(mask), (1, 0)).cumsum(0, dtype=dtype)


@tensor_cache
def get_unpad_indices_and_cu(
    attention_mask: Tensor, q_len: int | None = None
) -> tuple[Tensor, Tensor]:
    """The flat positions of the real tokens in a mask's last `q_len` columns, and their offsets."""
    mask = attention_mask[:, -q_len:] if q_len else attention_mask
    return mask.flatten().nonzero()[:, 0], prepare_cu_seqlens_from_mask(mask)


@tensor_cache
def get_unpad_data(attention_mask: Tensor) -> tuple[Tensor, Tensor, int]:
    """The same for a whole mask, and then the longest sequence's length."""
    indices, offsets = get_unpad_indices_and_cu(attention_mask)
    return indices, offsets, int(offsets.diff().max())


def index_first_axis(x: Tensor, indices: Tensor) -> Tensor:
    return x.index_select(0, indices)


def index_put_first_axis(x: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    return x.new_zeros((first_axis_dim, *x.shape[1:])).index_copy(0, indices.long(), x)


def pad_input(hidden_states: Tensor, indices: Tensor, batch_size: int, seq_len: int) -> Tensor:
    rows = index_put_first_axis(hidden_states, indices, batch_size * seq_len)
    return rows.view(batch_size, seq_len, *rows.shape[1:])


def unpad_input(
    q: Tensor | tuple[Tensor, ...],
    states: tuple[Tensor, ...],
    attention_mask: Tensor,
    q_len: int,
    keepdim: bool = False,
) -> tuple[Any, ...]:
    """Packs queries, and the keys and values in `states`, as attention takes them.

    Returns both, the queries' positions, and then the offsets and the longest lengths of each.
    """
    batch, time = states[0].shape[:2]
    of_keys: Any = get_unpad_data(attention_mask)
    of_queries = of_keys
    if q_len != time:
        if q_len != 1:
            raise ArgumentError(f"q_len is {q_len}, but must be 1 or the keys' length, {time}")
        each = torch.arange(batch + 1, dtype=torch.int32, device=states[0].device)
        of_queries = each[:-1], each, 1

    def pack(given: Tensor | tuple[Tensor, ...], indices: Tensor) -> Any:
        if not isinstance(given, Tensor):
            return tuple(pack(tensor, indices) for tensor in given)
        rows = index_first_axis(given.flatten(0, 1), indices)
        return rows.unsqueeze(0) if keepdim else rows

    indices, offsets, longest = zip(of_queries, of_keys, strict=True)
    return pack(q, indices[0]), pack(states, indices[1]), indices[0], offsets, longest


def unpad_hidden_states(
    hidden_states: Tensor, cu_seqlens: Tensor | None, attention_mask: Tensor | None, q_len: int
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Packs a padded batch into one row, with its positions and offsets, unless it has offsets."""
    if attention_mask is None or cu_seqlens is not None:
        return hidden_states, None, cu_seqlens
    indices, offsets = get_unpad_indices_and_cu(attention_mask, q_len)
    return index_first_axis(hidden_states.flatten(0, 1), indices)[None], indices, offsets


def repad_hidden_states(
    hidden_states: Tensor, indices: Tensor | None, batch_size: int, q_len: int
) -> Tensor:
    """Undoes `unpad_hidden_states`."""
    if indices is None:
        return hidden_states
    return pad_input(hidden_states[0], indices, batch_size, q_len)


def _layer_index(module: Any) -> Any:
    if getattr(module, "layer_idx", None) is None:
        raise ArgumentError(f"a {type(module).__name__} that is given a cache needs a layer_idx")
    return module.layer_idx


def get_layer_cache(module: Any, past_key_values: Any) -> Any:
    if past_key_values is None or _layer_index(module) >= len(past_key_values):
        return None
    return past_key_values[module.layer_idx]


def update_layer_cache(module: Any, past_key_values: Any, **kwargs: Any) -> Any:
    if past_key_values is None:
        return None
    return past_key_values.update(layer_idx=_layer_index(module), **kwargs)
