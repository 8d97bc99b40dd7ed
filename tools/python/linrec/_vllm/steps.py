"""Turns vLLM's metadata for one step into linrec's offsets, slots and snapshots.

Every tensor is computed on the device from vLLM's own, and none is read by the host. In a CUDA
graph vLLM's are at fixed addresses, so each replay computes these again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_PADDING_ROW = 0

Indices = dict[str, Any]


class Part(NamedTuple):
    """The requests of a step that one call serves."""

    tokens: slice | Tensor
    """Where their tokens are among the step's."""
    offsets: Tensor | None
    """None if each has one token."""
    convolution: Indices
    recurrence: Indices

    def take(self, tensor: Tensor) -> Tensor:
        """Its tokens of a tensor [tokens, ...], as [batch, time, ...]."""
        return tensor[self.tokens].unsqueeze(1 if self.offsets is None else 0)


def _slots(rows: Tensor, offsets: Tensor | None) -> Tensor:
    """vLLM's rows [requests, n], without those of padding."""
    used = rows != _PADDING_ROW
    return torch.where(used if offsets is None else used & (offsets.diff() > 0)[:, None], rows, -1)


def _plain(
    tokens: slice | Tensor,
    offsets: Tensor | None,
    rows: Tensor,
    continues: Tensor | None = None,
    checkpoint: Any = None,
) -> Part:
    """Prompts and decode steps, each of which stays in its one row."""
    slots = _slots(rows[:, None], offsets)[:, 0]
    starts = slots if continues is None else torch.where(continues, slots, -1)
    indices = {"slots_in": starts, "slots_out": slots}
    if checkpoint is not None:
        indices["snapshot_slots"] = _slots(checkpoint.state_indices[:, None], offsets)
        indices["snapshot_tokens"] = checkpoint.checkpoint_offsets[:, None]
    return Part(tokens, offsets, indices, indices)


def _drafts(tokens: slice | Tensor, offsets: Tensor, rows: Tensor, accepted: Tensor) -> Part:
    """Each draft's state gets a row. The convolution keeps all of their inputs in the first."""
    slots, last = _slots(rows, offsets), (accepted - 1).clamp(0, rows.shape[1] - 1)
    convolution = {"slots_in": slots[:, 0], "slots_out": slots[:, 0]}
    convolution.update(history_start=last, history_extra=offsets.diff() - 1)
    starts = slots.gather(1, last.long()[:, None])[:, 0]
    recurrence = {"slots_in": starts, "slots_out": torch.full_like(starts, -1)}
    return Part(tokens, offsets, convolution, {**recurrence, "snapshot_slots": slots})


def gated_delta_parts(m: Any) -> list[Part]:
    """From a GDNAttentionMetadata. Requests with drafts may lie anywhere among the others."""
    has_drafts, has_plain = m.spec_sequence_masks is not None, m.num_prefills + m.num_decodes > 0
    every, parts = slice(m.num_actual_tokens), []
    if has_drafts:
        tokens = m.spec_token_indx if has_plain else every
        table = m.spec_state_indices_tensor
        parts.append(_drafts(tokens, m.spec_query_start_loc, table, m.num_accepted_tokens))
    if has_plain:
        tokens = m.non_spec_token_indx if has_drafts else every
        offsets, rows = m.non_spec_query_start_loc, m.non_spec_state_indices_tensor
        parts.append(_plain(tokens, offsets, rows, m.has_initial_state, m.checkpoint))
    return parts


def mamba2_parts(m: Any) -> list[Part]:
    """From a Mamba2AttentionMetadata. Decode steps come before prompts."""
    decoded, table, parts = m.num_decode_tokens, m.state_indices_tensor_d, []
    if m.num_decodes and m.query_start_loc_d is not None:
        parts.append(_drafts(slice(decoded), m.query_start_loc_d, table, m.num_accepted_tokens))
    elif m.num_decodes:
        count = min(decoded, table.shape[0])  # either may have padding
        parts.append(_plain(slice(count), None, table[:count, 0]))
    if m.num_prefills:
        tokens, offsets = slice(decoded, decoded + m.num_prefill_tokens), m.query_start_loc_p
        rows, continues = m.state_indices_tensor_p, m.has_initial_states_p
        parts.append(_plain(tokens, offsets, rows, continues, m.checkpoint_meta))
    return parts


def shared_parts(metadata: Any, layer: str, build: Callable[[Any], list[Part]]) -> list[Part]:
    """Builds the parts once for all the layers that share this metadata.

    The first of them builds again whenever it runs, because vLLM may warm up and then capture a
    graph with one metadata.
    """
    first, parts = getattr(metadata, "_linrec_parts", (layer, []))
    if first == layer:
        parts = build(metadata)
        metadata._linrec_parts = layer, parts
    return parts
