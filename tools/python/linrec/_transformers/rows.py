"""The ops on the rows of one layer's batch, which may be packed or continue a cache."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.activations import ACT2FN
from transformers.cache_utils import Cache, LinearAttentionLayer
from transformers.utils import is_tracing

from .. import ops
from .._torch_autograd import is_traced
from ..compat._common import widest
from .packing import PackedBatch

SILU = ("silu", "swish")


def masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else (x * mask[:, :, None]).to(x.dtype)


def one_type(**activations: Tensor) -> dict[str, Tensor]:
    """Autocast, and norms with f32 weights, leave some activations wider than others."""
    return dict(zip(activations, widest(*activations.values()), strict=True))


def split_qkv(qkv: Tensor, keys: int) -> tuple[Tensor, ...]:
    """Its backward pass is one concatenation, where slices would each fill a whole tensor."""
    return qkv.split_with_sizes([keys, keys, qkv.shape[2] - 2 * keys], 2)


@functools.lru_cache(64)
def _ones(count: int, device: torch.device) -> Tensor:
    """A copy from the host has ended when it returns, so any stream may read this."""
    with torch.inference_mode(False):
        return torch.ones(count, dtype=torch.int32, device="cpu").to(device)


class Rows:
    """Made once for each call of a layer, before that changes the cache.

    The cache keeps transformers' layout, so that patched and unpatched layers can share one.
    """

    def __init__(self, layer: Any, cache: Any, packed: PackedBatch | None, state: int = 0) -> None:
        self.cache, self.packed, self.state = cache, packed, state
        self.continues = False
        if cache is not None:
            self.index = layer.layer_idx
            self.cached = cache.layers[self.index]
            self.continues = self.cached.has_previous_state[state]

    def _run(self, op: Callable[..., Any], tokens: dict[str, Tensor], **rest: Any) -> Any:
        return op(**tokens, **rest) if self.packed is None else self.packed.run(op, tokens, **rest)

    def updates_in_place(self) -> bool:
        return self.continues and not self.cached.record_past and not torch.is_grad_enabled()

    def _can_store_history(self, width: int) -> bool:
        """Whether an op may stand in for the cache's own update, which takes two more launches."""
        if not self.updates_in_place() or is_tracing() or is_traced():
            return False
        history = self.cached.conv_states[self.state]
        return (
            type(history) is Tensor
            and history.shape[2] == width
            and type(self.cache).update_conv_state is Cache.update_conv_state
            and type(self.cached).update_conv_state is LinearAttentionLayer.update_conv_state
            and not torch._C._are_functorch_transforms_active()
        )

    def _lookback(self, width: int) -> Tensor | None:
        """The inputs that a filter of this width needs from before the call."""
        if not self.continues:
            return None
        history: Tensor = self.cached.conv_states[self.state]
        spare = history.shape[2] - (width - 1)  # a cache that records may have fewer columns
        return history[..., spare:] if spare >= 0 else pad(history, (-spare, 0))

    def with_history(
        self, op: Callable[..., Any], pool: str, x: Tensor, width: int, **rest: Any
    ) -> Any:
        """Runs an op that convolves x, and keeps x in the cache. `pool` names the op's history."""
        if self._can_store_history(width):
            history = self.cached.conv_states[self.state]
            one = _ones(len(history), history.device)  # the cache has one spare column
            rest[pool + "_in"] = rest[pool + "_out"] = history
            out = op(history_start=one, history_extra=one, **rest)
            if self.state == 0 and hasattr(self.cached, "cumulative_length_linear"):
                self.cached.cumulative_length_linear.add_(x.shape[1])
            return out
        rest[pool + "_in"] = self._lookback(width)
        out = op(**rest)
        if self.cache is not None:
            inputs = x if self.packed is None else self.packed.last_samples(x)
            self.cache.update_conv_state(
                inputs.mT, self.index, state_idx=self.state, conv_kernel_size=width
            )
        return out

    def convolve(self, conv: Any, x: Tensor, activation: str | None = None) -> Tensor:
        """The causal convolution of x [batch, time, channels], with the weights of a Conv1d."""
        weight = conv.weight.squeeze(1)
        op = functools.partial(self._run, ops.causal_conv, {"x": x})
        rest = {"weight": weight, "bias": conv.bias, "silu": activation in SILU}
        out: Tensor = self.with_history(op, "state", x, weight.shape[1], **rest)
        return out if activation is None or activation in SILU else ACT2FN[activation](out)

    def scan(
        self, op: Callable[..., Any], tokens: dict[str, Tensor], heads: int = 0, **rest: Any
    ) -> Any:
        """Runs a recurrence. With `heads`, the cache splits the state's channels into as many."""
        if self.cache is None:
            return self._run(op, tokens, **rest)
        state = self.cached.recurrent_states[0] if self.continues else None
        if state is not None and heads:
            state = state.view(state.shape[0], -1, state.shape[-1])
        if self.updates_in_place():
            return op(**tokens, state_in=state, state_out=state, **rest)

        # For a rollback, the cache wants the state before each of the last `kept` tokens too.
        time = next(iter(tokens.values())).shape[1]
        kept = getattr(self.cached, "recurrent_states_to_keep", 0) if self.cached.record_past else 0
        ends = [end for end in range(time - kept, time) if end > 0] if kept else []
        outputs, states = [], []
        for begin, end in zip([0, *ends], [*ends, time], strict=True):
            piece = {name: tensor[:, begin:end] for name, tensor in tokens.items()}
            out, state = self._run(op, piece, state_in=state, return_state=True, **rest)
            outputs.append(out)
            states.append(state.unflatten(1, (heads, -1)) if heads else state)
        self.cache.update_recurrent_state(states if kept else states[0], self.index)
        return torch.cat(outputs, 1) if ends else outputs[0]
