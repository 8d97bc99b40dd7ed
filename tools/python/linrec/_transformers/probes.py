"""The inputs on which a kind of layer is compared with transformers' own code.

A probe takes a stand-in for the layer and both forward passes, which take our keywords. It yields
outputs that should be equal. The first is the judge: transformers on whole samples, with no cache.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, LinearAttentionLayer

_Forward = Callable[..., Any]
Probe = Callable[[Any, _Forward, _Forward, torch.Generator], Iterator[tuple[str, Tensor]]]

_TOKENS = 21
_PIECES = (slice(0, 2), slice(2, 20), slice(20, 21))  # shorter than a filter; two chunks; a step
_CHUNK = 16
_STATES_A_LAYER = 4  # Inkling's, the most


def _inputs(width: int, random: torch.Generator) -> Tensor:
    """Two rows of tokens of very different sizes, so that an epsilon or a clamp shows."""
    sizes = torch.logspace(-3, 0.5, _TOKENS)[torch.randperm(_TOKENS, generator=random)]
    return torch.randn(2, _TOKENS, width, generator=random) * sizes.unsqueeze(1)


def _new_cache() -> Any:
    return Cache(layers=[LinearAttentionLayer(number_of_states=_STATES_A_LAYER)])


def mixer(
    layer: Any, ours: _Forward, theirs: _Forward, random: torch.Generator
) -> Iterator[tuple[str, Tensor]]:
    layer.layer_idx, layer.chunk_size = 0, _CHUNK  # a real chunk takes transformers gigabytes
    conv = layer.conv if hasattr(layer, "conv") else layer.conv1d
    x = _inputs(getattr(layer, "hidden_size", conv.in_channels), random)
    mask = torch.ones(x.shape[:2])
    mask[1, :3] = 0
    yield "", theirs(x=x, mask=mask)
    yield "on a whole prompt", ours(x=x, mask=mask)
    pieces = []
    for row in slice(0, 1), slice(1, 2):  # in some versions Falcon-H1's norm cannot step a batch
        cache = _new_cache()
        pieces += [ours(x=x[row, part], mask=mask[row, part], cache=cache) for part in _PIECES]
    yield (
        "on a prompt in pieces",
        torch.cat([piece.flatten() for piece in pieces]).view(2, _TOKENS, -1),
    )
    layer.training = True  # with a cache, which keeps it from handing the call to a fused kernel
    yield "in training", theirs(x=x, mask=mask, cache=_new_cache())


def lightning(
    layer: Any, ours: _Forward, theirs: _Forward, random: torch.Generator
) -> Iterator[tuple[str, Tensor]]:
    from transformers.models.minimax.modeling_minimax import MiniMaxCache

    layer.layer_idx, layer.block_size, layer.slope_rate = 0, _CHUNK, layer.slope_rate.abs()
    layer.query_decay, layer.key_decay, layer.diagonal_decay = layer.decay_factors(layer.slope_rate)
    x = _inputs(layer.qkv_proj.in_features, random)
    mask = torch.ones(x.shape[:2])
    mask[1, :3] = 0
    yield "", theirs(x=x, rotation=None, mask=mask)[0]
    yield "on a whole prompt", ours(x=x, mask=mask)[0]
    cache, turns = MiniMaxCache(), zip((ours, ours, theirs), _PIECES, strict=True)
    pieces = [f(x=x[:, p], rotation=None, mask=mask[:, p], cache=cache)[0] for f, p in turns]
    yield "on a prompt in pieces", torch.cat(pieces, 1)
    layer.training = True
    yield "in training", theirs(x=x, rotation=None, mask=mask)[0]


def norm(
    layer: Any, ours: _Forward, theirs: _Forward, random: torch.Generator
) -> Iterator[tuple[str, Tensor]]:
    x = _inputs(len(layer.weight), random)
    gate = torch.randn(x.shape, generator=random)
    yield "", theirs(x=x, gate=gate)
    yield "on a whole prompt", ours(x=x, gate=gate)
    layer.training = True
    yield "in training", theirs(x=x, gate=gate)


def rwkv(
    layer: Any, ours: _Forward, theirs: _Forward, random: torch.Generator
) -> Iterator[tuple[str, Tensor]]:
    layer.layer_id, hidden = 0, layer.time_mix_key.shape[2]
    x = _inputs(hidden, random)
    yield "", theirs(x=x)[0]
    yield "on a whole prompt", ours(x=x)[0]
    channels = getattr(layer, "attention_hidden_size", hidden)
    state = [torch.zeros(2, width, 1) for width in (hidden, hidden, channels, channels, channels)]
    turns = zip((ours, theirs, ours), _PIECES, strict=True)  # so both must read the state alike
    yield "on a prompt in pieces", torch.cat([f(x=x[:, p], state=state)[0] for f, p in turns], 1)
    layer.training = True
    yield "in training", theirs(x=x)[0]
