"""The samples of a packed batch: where they start, and how that reaches the layers.

A model finds the starts once, and passes a `PackedBatch` down in the place of its attention mask
(RWKV has none, and uses its state's place). So it is among the arguments that gradient
checkpointing keeps, and code that does not know it fails, where it would have leaked.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.utils import is_tracing

from .._native import ArgumentError, Error, UnsupportedError

OFFSETS = ("cu_seq_lens_q", "cu_seqlens")
# The keywords that describe the packing. A layer needs none of them once it has the starts.
MARKS = ("position_ids", "seq_idx", *OFFSETS, "cu_seq_lens_k", "max_length_q", "max_length_k")


def require(condition: Tensor, error: type[Error], message: str) -> None:
    """Raises unless the condition holds. A traced graph cannot know yet, and asserts it instead."""
    if is_tracing(condition):
        torch._assert_async(condition, message)
    elif not condition:
        raise error(message)


def refuse_packing(starts: Tensor, reason: str) -> None:
    """Returns only in a traced graph, which then fails when it runs on packed samples."""
    require(~starts[:, 1:].any(), UnsupportedError, f"linrec: this batch is packed, but {reason}")


def _starts_by_position(positions: Tensor, real: Tensor) -> Tensor:
    """Among real tokens, a sample starts where the position falls or is the row's lowest."""
    index = torch.arange(real.shape[1], device=real.device)
    previous = pad(torch.where(real, index, -1).cummax(1).values[:, :-1], (1, 0), value=-1)
    before = positions.gather(1, previous.clamp(min=0))
    lowest = torch.where(real, positions, positions.max()).amin(1, keepdim=True)
    return real & (previous >= 0) & ((positions < before) | (positions == lowest))


def _starts_by_offset(offsets: Tensor, batch: int, time: int) -> Tensor:
    tokens = batch * time
    rising = (offsets[0] >= 0) & (offsets.diff() >= 0).all()
    fits = offsets[-1] <= tokens if batch == 1 else offsets[-1] == tokens
    message = "cu_seq_lens_q must rise from 0 to the number of tokens in the batch"
    require(rising & fits, ArgumentError, message)
    starts = torch.zeros(tokens + 1, dtype=torch.bool, device=offsets.device)
    return starts.index_fill(0, offsets.long().clamp(0, tokens), True)[:-1].view(batch, time)


def _text_positions(given: Mapping[str, Any], time: int) -> Tensor | None:
    """Multimodal positions have a first axis, and hold the text's only if it has four entries."""
    positions: Tensor | None = given.get("position_ids")
    if positions is None or positions.shape[-1] != time:
        return None
    if positions.dim() == 3:
        return positions[0] if positions.shape[0] == 4 else None
    return positions


def find_starts(
    given: Mapping[str, Any], tokens: Tensor, real: Callable[[], Tensor | None]
) -> Tensor | None:
    """Flags [batch, time] of each sample's first token, or None if no row has a second sample.

    Every mark among the `given` keywords counts. `real` tells tokens from padding. Outside a traced
    graph, this waits for the device.
    """
    batch, time = tokens.shape[:2]
    if time < 2:
        return None
    found, numbers = [], given.get("seq_idx")
    if numbers is not None:
        if numbers.shape != (batch, time):
            raise ArgumentError(f"seq_idx is {list(numbers.shape)}, but must be [{batch}, {time}]")
        found.append(pad(numbers[:, 1:] != numbers[:, :-1], (1, 0)))
    for name in OFFSETS if numbers is None or batch == 1 else ():
        if given.get(name) is not None:
            found.append(_starts_by_offset(given[name], batch, time))
    positions = _text_positions(given, time)
    if positions is not None:
        positions, mask = positions.expand(batch, time), real()
        mask = torch.ones_like(positions, dtype=torch.bool) if mask is None else mask
        found.append(_starts_by_position(positions, mask.to(positions.device)))
    if not found:
        return None
    later = torch.stack([starts.to(tokens.device) for starts in found]).any(0)[:, 1:]
    return pad(later, (1, 0), value=True) if is_tracing(later) or later.any() else None


class PackedBatch:
    """The samples of a batch, beside the `mask` whose place it takes.

    In a traced graph every batch with marks is one, even if it has a single sample in each row.
    """

    def __init__(self, starts: Tensor, offsets: Tensor, mask: Any) -> None:
        self.starts, self.offsets, self.mask = starts, offsets, mask

    @staticmethod
    def of(starts: Tensor, mask: Any) -> "PackedBatch":
        offsets = pad(starts.flatten(), (0, 1), value=True).nonzero().flatten().int()
        torch._check(offsets.shape[0] > starts.shape[0])
        return PackedBatch(starts, offsets, mask)

    def beside(self, mask: Any) -> "PackedBatch":
        return PackedBatch(self.starts, self.offsets, mask)

    def refuse(self, reason: str) -> None:
        refuse_packing(self.starts, reason)

    def starts_of(self, x: Tensor) -> Tensor:
        return self.starts.to(x.device).unsqueeze(2)

    def positions(self) -> Tensor:
        """Each token's place in its sample."""
        index = torch.arange(self.starts.shape[1], device=self.starts.device)
        return index - torch.where(self.starts, index, 0).cummax(1).values

    def last_samples(self, x: Tensor) -> Tensor:
        """x [batch, time, channels], with zeros before the last sample of each row."""
        numbers = self.starts_of(x).cumsum(1)
        return x.masked_fill(numbers < numbers[:, -1:], 0)

    def run(self, op: Callable[..., Any], tokens: dict[str, Tensor], **rest: Any) -> Any:
        """Runs an op on the samples. A state that it returns is that of each row's last."""
        joined = {name: tensor.flatten(0, 1).unsqueeze(0) for name, tensor in tokens.items()}
        device = next(iter(tokens.values())).device
        result = op(**joined, seq_offsets=self.offsets.to(device), **rest)
        if not rest.get("return_state"):
            return result.squeeze(0).unflatten(0, self.starts.shape)
        last = self.starts.to(device).sum(1).cumsum(0) - 1
        return result[0].squeeze(0).unflatten(0, self.starts.shape), result[1][last]

    def run_each(self, forward: Callable[..., Tensor], arguments: dict[str, Any]) -> Tensor:
        """Calls `forward` on each sample's part of the tensors among the arguments."""
        ends, (batch, time) = self.offsets.tolist(), self.starts.shape
        tensors = {k: v.flatten(0, 1) for k, v in arguments.items() if isinstance(v, Tensor)}
        outputs = [
            forward(**{**arguments, **{k: v[None, begin:end] for k, v in tensors.items()}})[0]
            for begin, end in zip(ends, ends[1:], strict=False)
        ]
        return torch.unflatten(torch.cat(outputs), 0, (batch, time))

    def __getitem__(self, index: Any) -> Any:
        """A layer that was not patched gets here as it applies its mask."""
        raise UnsupportedError(
            "linrec: this batch is packed, but one of the model's layers does not run on linrec, "
            "and would mix the samples. linrec.report_transformers(model) names it"
        )

    def bool(self) -> Tensor:
        """Qwen4 reads the mask to keep padding out of its n-grams."""
        return torch.ones_like(self.starts) if self.mask is None else torch.ne(self.mask, 0)
