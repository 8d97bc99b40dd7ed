"""The Mamba-2 layer and state cache of TensorRT-LLM's PyTorch backend, for serving.

A `config` is optional. Its `mapping.tp_size` and `mapping.tp_rank` make a module one rank's shard,
and its `quant_config.quant_algo` makes the layer's projections hold 8-bit weights.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.functional import linear, pad

from .. import ops
from .._native import ArgumentError, Error
from ._trtllm_quantised import QuantisedLinear, format_of
from ._trtllm_ranks import Rank, Section, quotient


def _heads_and_groups(rank: Rank, inner: int, head_dim: int, groups: int) -> tuple[int, int]:
    heads = quotient("d_model * expand", inner, "head_dim", head_dim)
    quotient("the number of heads", heads, "n_groups", groups)
    groups = rank.share_groups("n_groups", groups)
    return rank.share("the number of heads", heads), groups


@dataclass
class MambaCacheParams:
    conv_states: Tensor
    """[layers, slots, d_conv - 1, conv_dim]"""
    ssm_states: Tensor
    """[layers, slots, heads, d_state, head_dim]"""
    indices: Tensor
    """Each request's slot."""


class MambaCacheManager:
    """One rank's states, and the slot of each request."""

    def __init__(
        self,
        *,
        d_model: int,
        d_state: int,
        d_conv: int,
        expand: int,
        n_groups: int,
        head_dim: int,
        num_mamba_layers: int,
        max_batch_size: int,
        dtype: torch.dtype | None = None,
        config: Any = None,
        device: torch.device | str | None = None,
    ) -> None:
        heads, groups = _heads_and_groups(Rank.of(config), d_model * expand, head_dim, n_groups)
        conv_dim = heads * head_dim + 2 * groups * d_state
        pools = num_mamba_layers, max_batch_size
        self.conv_states = torch.zeros((*pools, d_conv - 1, conv_dim), dtype=dtype, device=device)
        self.ssm_states = self.conv_states.new_zeros((*pools, heads, d_state, head_dim))
        self._slots: dict[Hashable, int] = {}
        self._free = list(reversed(range(max_batch_size)))

    def get_params(self, attn_metadata: Any) -> MambaCacheParams:
        """Gives each new request an empty slot. Warm-up, which has no ids, borrows a free one."""
        ids = attn_metadata.request_ids
        if ids is None:
            slots = self._free[-1:] or [-1]
        else:
            slots = self._admit(ids.tolist() if isinstance(ids, Tensor) else list(ids))
        indices = torch.tensor(slots, dtype=torch.int32, device=self.conv_states.device)
        return MambaCacheParams(self.conv_states, self.ssm_states, indices)

    def _admit(self, ids: list[Hashable]) -> list[int]:
        if len(set(ids)) < len(ids):
            raise ArgumentError(f"request_ids names a request twice: {ids}")
        new = [request for request in ids if request not in self._slots]
        if len(new) > len(self._free):
            raise Error(
                f"{len(new)} new requests, but {len(self._free)} free slots: "
                "free() the finished ones, or raise max_batch_size"
            )
        for request in new:
            slot = self._slots[request] = self._free.pop()
            self.conv_states[:, slot] = self.ssm_states[:, slot] = 0
        return [self._slots[request] for request in ids]

    def free(self, request_id: Hashable) -> None:
        """Gives a finished request's slot back."""
        if request_id not in self._slots:
            raise ArgumentError(f"request {request_id!r} has no slot")
        self._free.append(self._slots.pop(request_id))


class RMSNormGroup(nn.Module):
    """The RMS norm of each group of [..., hidden_size / tp_size].

    A single group spans the ranks, which then sum their squares over `process_group`.
    """

    def __init__(
        self,
        hidden_size: int,
        num_groups: int,
        eps: float = 1e-5,
        dtype: torch.dtype | None = None,
        config: Any = None,
        device: torch.device | str | None = None,
        process_group: Any = None,
    ) -> None:
        super().__init__()
        self.rank, self.eps, self.process_group = Rank.of(config), eps, process_group
        quotient("hidden_size", hidden_size, "num_groups", num_groups)
        self.groups = self.rank.share_groups("num_groups", num_groups)
        self.spans_ranks = num_groups < self.rank.count
        size = self.rank.share("hidden_size", hidden_size)
        self.weight = nn.Parameter(torch.ones(size, dtype=dtype, device=device))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        self.rank.cut(state_dict, prefix + "weight", 0, [Section(len(self.weight))])
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def alone(self, hidden_states: Tensor) -> Tensor:
        """Normalises by this rank's own elements."""
        weight = self.weight.view(self.groups, -1)
        x = hidden_states.reshape(1, -1, *weight.shape)
        return ops.rms_norm(x=x, weight=weight, eps=self.eps).view(hidden_states.shape)

    def forward(self, hidden_states: Tensor) -> Any:
        if hidden_states.shape[-1:] != self.weight.shape:
            shape, width = list(hidden_states.shape), len(self.weight)
            raise ArgumentError(f"hidden_states is {shape}, but must be [..., {width}]")
        if not self.spans_ranks:
            return self.alone(hidden_states)
        self.rank.check_group(self.process_group)
        with torch.no_grad():  # the all-reduce has no gradient
            squares = _mean_square(hidden_states) / self.rank.count
            distributed.all_reduce(squares, group=self.process_group)
            normalised = hidden_states * (squares + self.eps).rsqrt() * self.weight
        return normalised.to(hidden_states.dtype)


def _mean_square(x: Tensor) -> Any:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return length.square() / x.shape[-1]


class Mamba2(nn.Module):
    """The layer. `A` is the rate itself. Its state dict loads whole, or as this rank's shard.

    With tp_size above 1 the outputs are summed over `process_group`, by default every process.
    """

    def __init__(
        self,
        *,
        d_model: int,
        d_state: int,
        d_conv: int,
        expand: int,
        n_groups: int,
        head_dim: int,
        chunk_size: int,
        layer_idx: int,
        bias: bool = False,
        conv_bias: bool = True,
        delta_rank: int = 0,
        delta_softplus: bool = True,
        remove_padding: bool = True,
        apply_silu: bool = True,
        rms_norm_eps: float = 1e-5,
        dtype: torch.dtype | None = None,
        config: Any = None,
        device: torch.device | str | None = None,
        process_group: Any = None,
    ) -> None:
        super().__init__()
        self.rank, self.process_group = Rank.of(config), process_group
        self.layer_idx, self.remove_padding = layer_idx, remove_padding
        self.delta_softplus, self.apply_silu = delta_softplus, apply_silu
        self.heads, self.groups = _heads_and_groups(self.rank, d_model * expand, head_dim, n_groups)
        inner = self.heads * head_dim
        self.xBC = [inner, self.groups * d_state, self.groups * d_state]

        B_or_C = Section(self.xBC[1], repeated=n_groups == 1)
        self.convolved = [Section(inner), B_or_C, B_or_C]
        self.projected = [Section(inner), *self.convolved, Section(self.heads)]
        stored = format_of(config)

        def projection(shape: tuple[int, int], axis: int, sections: list[Section]) -> Any:
            if stored is None:
                return nn.Linear(shape[1], shape[0], bias, device, dtype)
            return QuantisedLinear(shape, bias, stored, self.rank, axis, sections, device, dtype)

        self.in_proj = projection((inner + sum(self.xBC) + self.heads, d_model), 0, self.projected)
        self.conv1d = nn.Linear(d_conv, sum(self.xBC), conv_bias, device, dtype)  # for its shapes
        self.A = nn.Parameter(-torch.ones(self.heads, dtype=torch.float32, device=device))
        self.D = nn.Parameter(torch.ones_like(self.A))
        self.dt_bias = nn.Parameter(torch.zeros_like(self.A))
        self.norm = RMSNormGroup(
            d_model * expand, n_groups, rms_norm_eps, dtype, config, device, process_group
        )
        self.out_proj = projection((d_model, inner), 1, [Section(inner)])

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        self.rank.cut(state_dict, prefix + "in_proj.bias", 0, self.projected)
        for kind in ("weight", "bias"):
            self.rank.cut(state_dict, f"{prefix}conv1d.{kind}", 0, self.convolved)
        for name in ("A", "D", "dt_bias"):
            self.rank.cut(state_dict, prefix + name, 0, [Section(self.heads)])
        for name, axis, sections in ("in", 0, self.projected), ("out", 1, self.convolved[:1]):
            key = f"{prefix}{name}_proj.weight"
            if isinstance(self.in_proj, QuantisedLinear) or key not in state_dict:
                continue  # which cuts its own weight, with the scales
            if state_dict[key].itemsize == 1:
                raise ArgumentError(
                    f"{key} is {state_dict[key].dtype}, but there is no quant_config"
                )
            self.rank.cut(state_dict, key, axis, sections)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    @torch.no_grad()
    def forward(
        self, hidden_states: Tensor, attn_metadata: Any, mamba_cache_params: MambaCacheParams
    ) -> Tensor:
        """Takes [tokens, d_model], or without `remove_padding` [requests, longest, d_model].

        `attn_metadata.seq_lens` has each request's length. The first `num_contexts` start empty.
        """
        lengths = torch.as_tensor(attn_metadata.seq_lens)
        self._check(hidden_states, lengths, attn_metadata.num_contexts, mamba_cache_params)
        lengths = lengths.to(hidden_states.device)
        requests = lengths, attn_metadata.num_contexts, mamba_cache_params
        if self.remove_padding:
            return self._project_out(self._mix(hidden_states, *requests))
        real = torch.arange(hidden_states.shape[1], device=lengths.device) < lengths.unsqueeze(1)
        tokens = self._project_out(self._mix(hidden_states[real], *requests))
        return tokens.new_zeros(hidden_states.shape).index_put_((real,), tokens)

    def _check(self, x: Tensor, lengths: Tensor, contexts: int, cache: MambaCacheParams) -> None:
        """Lengths on a GPU are not read: that would wait for it."""
        requests = len(lengths)
        if not 0 <= contexts <= requests or len(cache.indices) != requests:
            raise ArgumentError(
                f"seq_lens has {requests} requests, but num_contexts is {contexts} "
                f"and the cache has indices for {len(cache.indices)}"
            )
        known = lengths.tolist() if lengths.is_cpu else None
        if self.remove_padding:
            fits = x.dim() == 2 and (known is None or sum(known) == len(x))
        else:
            fits = x.dim() == 3 and len(x) == requests and max(known or [0]) <= x.shape[1]
        if not fits or min(known or [0]) < 0:
            raise ArgumentError(f"hidden_states is {list(x.shape)}, but seq_lens is {lengths}")
        self.rank.check_group(self.process_group)

    def _mix(self, x: Tensor, lengths: Tensor, contexts: int, cache: MambaCacheParams) -> Any:
        continuing = torch.arange(len(lengths), device=x.device) >= contexts
        requests: Any = {
            "seq_offsets": pad(lengths.cumsum(0), (1, 0)),
            "slots_in": torch.where(continuing, cache.indices, -1),
            "slots_out": cache.indices,
        }
        conv_pool = cache.conv_states[self.layer_idx].mT
        ssm_pool = cache.ssm_states[self.layer_idx].mT
        z, xBC, dt = self.in_proj(x[None]).split([self.xBC[0], sum(self.xBC), self.heads], 2)
        x, B, C = ops.causal_conv(
            x=xBC,
            weight=self.conv1d.weight,
            bias=self.conv1d.bias,
            state_in=conv_pool,
            state_out=conv_pool,
            silu=self.apply_silu,
            **requests,
        ).split(self.xBC, 2)
        y = ops.ssd(
            x=x.unflatten(2, (self.heads, -1)),
            dt=dt,
            A=self.A,
            B=B.unflatten(2, (self.groups, -1)),
            C=C.unflatten(2, (self.groups, -1)),
            D=self.D,
            z=z.unflatten(2, (self.heads, -1)),
            dt_bias=self.dt_bias,
            state_in=ssm_pool,
            state_out=ssm_pool,
            dt_softplus=self.delta_softplus,
            **requests,
        )
        return y[0].flatten(1)

    def _product(self, y: Tensor, bias: Tensor | None) -> Tensor:
        if isinstance(self.out_proj, QuantisedLinear):
            return self.out_proj.product(y, bias)
        return linear(y, self.out_proj.weight, bias)

    def _project_out(self, y: Tensor) -> Tensor:
        if self.norm.spans_ranks:
            return self._project_and_normalise(y)
        out = self._product(self.norm(y), self.out_proj.bias if self.rank.index == 0 else None)
        if self.rank.count == 1:
            return out
        total = out.float()
        distributed.all_reduce(total, group=self.process_group)
        return total.to(out.dtype)

    def _project_and_normalise(self, y: Tensor) -> Tensor:
        """The norm's factor commutes with the projection, so one all-reduce serves both."""
        own, eps = _mean_square(y), self.norm.eps
        out = self._product(self.norm.alone(y), None)
        total = torch.cat([out * (own + eps).sqrt(), own / self.rank.count], 1)
        distributed.all_reduce(total, group=self.process_group)
        result = total[:, :-1] * (total[:, -1:] + eps).rsqrt()
        return (result if self.out_proj.bias is None else result + self.out_proj.bias).to(out.dtype)
