"""The forward passes of the two halves of an RWKV-4 block.

The model's state is five tensors [batch, channels, layers]: the last input of the channel mix, that
of the time mix, and the three rows of wkv4's state.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import ops
from ..compat._common import widest
from .packing import PackedBatch

_State = list[Tensor] | None


def _shift(x: Tensor, last: Tensor | None, packed: PackedBatch | None) -> Tensor:
    """Each token's predecessor. `last` [batch, channels] precedes x, and takes its last token."""
    if last is not None:
        shifted = torch.cat([last.unsqueeze(1).to(x.dtype), x[:, :-1]], 1)
        last.copy_(x[:, -1])
        return shifted
    shifted = pad(x[:, :-1], (0, 0, 1, 0))
    return shifted if packed is None else shifted.masked_fill(packed.starts_of(x), 0)


def _mix(x: Tensor, shifted: Tensor, share: Tensor) -> Tensor:
    return x * share + shifted * (1 - share)


def mix_time(
    layer: Any,
    x: Tensor,
    state: _State = None,
    use_cache: bool = False,
    packed: PackedBatch | None = None,
) -> Any:
    """`use_cache` changes nothing, as the model makes a state if it wants one."""
    shifted = _shift(x, None if state is None else state[1][:, :, layer.layer_id], packed)
    key = layer.key(_mix(x, shifted, layer.time_mix_key))
    value = layer.value(_mix(x, shifted, layer.time_mix_value))
    receptance = layer.receptance(_mix(x, shifted, layer.time_mix_receptance)).sigmoid()
    k, v = widest(key, value)
    rates: Any = {"log_decay": -layer.time_decay.float().exp(), "bonus": layer.time_first}
    if packed is not None:
        y = packed.run(ops.wkv4, {"k": k, "v": v}, **rates)
    elif state is None:
        y = ops.wkv4(k=k, v=v, **rates)
    else:
        initial = torch.stack([rows[:, :, layer.layer_id] for rows in state[2:]], 1).float()
        y, final = ops.wkv4(k=k, v=v, **rates, state_in=initial, return_state=True)
        for n, rows in enumerate(state[2:]):
            rows[:, :, layer.layer_id] = final[:, n]
    return layer.output(receptance * y.to(key.dtype)), packed or state


def mix_channels(
    layer: Any, x: Tensor, state: _State = None, packed: PackedBatch | None = None
) -> Any:
    """It has no kernel, but its shift must not cross from one packed sample into the next."""
    shifted = _shift(x, None if state is None else state[0][:, :, layer.layer_id], packed)
    value = layer.value(layer.key(_mix(x, shifted, layer.time_mix_key)).relu().square())
    receptance = layer.receptance(_mix(x, shifted, layer.time_mix_receptance)).sigmoid()
    return receptance * value, packed or state
