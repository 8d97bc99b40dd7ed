"""The Mamba-2 layer and state cache of TensorRT-LLM's PyTorch backend, for serving.

A `config` is optional. Its `mapping.tp_size` and `mapping.tp_rank` make a module one rank's shard.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.functional import linear, pad

from .. import ops
from .._native import ArgumentError, Error


@dataclass(frozen=True)
class _Rank:
    count: int
    index: int

    @staticmethod
    def of(config: Any) -> "_Rank":
        quantised = getattr(config, "quant_config", None)
        if quantised is not None and getattr(quantised, "quant_algo", True) is not None:
            raise ArgumentError("config.quant_config is set, but linrec has no quantised layers")
        mapping = getattr(config, "mapping", None)
        rank = _Rank(getattr(mapping, "tp_size", 1), getattr(mapping, "tp_rank", 0))
        if not 0 <= rank.index < rank.count:
            raise ArgumentError(f"tp_rank is {rank.index}, but tp_size is {rank.count}")
        return rank

    def share(self, name: str, whole: int) -> int:
        return _quotient(name, whole, "tp_size", self.count)

    def cut(self, weights: dict[str, Any], key: str, axis: int, sections: Sequence[int]) -> None:
        """Cuts a whole weight down to this rank's `sections`. One of any other size stays."""
        whole = [size * self.count for size in sections]
        if key in weights and weights[key].shape[axis : axis + 1] == (sum(whole),):
            parts = weights[key].split(whole, axis)
            weights[key] = torch.cat([p.chunk(self.count, axis)[self.index] for p in parts], axis)


def _quotient(name: str, value: int, divisor_name: str, divisor: int) -> int:
    if value < 1 or divisor < 1 or value % divisor:
        raise ArgumentError(f"{name} is {value}, not a multiple of {divisor_name}, {divisor}")
    return value // divisor


def _heads_and_groups(rank: _Rank, inner: int, head_dim: int, groups: int) -> tuple[int, int]:
    heads = _quotient("d_model * expand", inner, "head_dim", head_dim)
    _quotient("the number of heads", heads, "n_groups", groups)
    groups = rank.share("n_groups", groups)
    return heads // rank.count, groups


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
        heads, groups = _heads_and_groups(_Rank.of(config), d_model * expand, head_dim, n_groups)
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
    """The RMS norm of each group of [..., hidden_size / tp_size]."""

    def __init__(
        self,
        hidden_size: int,
        num_groups: int,
        eps: float = 1e-5,
        dtype: torch.dtype | None = None,
        config: Any = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.rank, self.eps = _Rank.of(config), eps
        width = _quotient("hidden_size", hidden_size, "num_groups", num_groups)
        self.groups = self.rank.share("num_groups", num_groups)
        self.weight = nn.Parameter(torch.ones(self.groups * width, dtype=dtype, device=device))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        self.rank.cut(state_dict, prefix + "weight", 0, self.weight.shape)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def forward(self, hidden_states: Tensor) -> Any:
        if hidden_states.shape[-1:] != self.weight.shape:
            shape, width = list(hidden_states.shape), len(self.weight)
            raise ArgumentError(f"hidden_states is {shape}, but must be [..., {width}]")
        weight = self.weight.view(self.groups, -1)
        x = hidden_states.reshape(1, -1, *weight.shape)
        return ops.rms_norm(x=x, weight=weight, eps=self.eps).view(hidden_states.shape)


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
        self.rank, self.process_group = _Rank.of(config), process_group
        self.layer_idx, self.remove_padding = layer_idx, remove_padding
        self.delta_softplus, self.apply_silu = delta_softplus, apply_silu
        self.heads, self.groups = _heads_and_groups(self.rank, d_model * expand, head_dim, n_groups)
        inner = self.heads * head_dim
        self.xBC = [inner, self.groups * d_state, self.groups * d_state]

        self.in_proj = nn.Linear(d_model, inner + sum(self.xBC) + self.heads, bias, device, dtype)
        self.conv1d = nn.Linear(d_conv, sum(self.xBC), conv_bias, device, dtype)  # for its shapes
        self.A = nn.Parameter(-torch.ones(self.heads, dtype=torch.float32, device=device))
        self.D = nn.Parameter(torch.ones_like(self.A))
        self.dt_bias = nn.Parameter(torch.zeros_like(self.A))
        self.norm = RMSNormGroup(d_model * expand, n_groups, rms_norm_eps, dtype, config, device)
        self.out_proj = nn.Linear(inner, d_model, bias, device, dtype)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        inner = self.xBC[0]
        for kind in ("weight", "bias"):
            self.rank.cut(state_dict, f"{prefix}in_proj.{kind}", 0, [inner, *self.xBC, self.heads])
            self.rank.cut(state_dict, f"{prefix}conv1d.{kind}", 0, self.xBC)
        for name in ("A", "D", "dt_bias"):
            self.rank.cut(state_dict, prefix + name, 0, [self.heads])
        self.rank.cut(state_dict, prefix + "out_proj.weight", 1, [inner])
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
        if self.rank.count > 1:
            ready = distributed.is_initialized()
            found = distributed.get_world_size(self.process_group) if ready else 0
            if found != self.rank.count:
                raise Error(
                    f"tp_size is {self.rank.count}, but the process group has {found} ranks"
                )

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
        return self.norm(y[0].flatten(1))

    def _project_out(self, y: Tensor) -> Tensor:
        out = linear(y, self.out_proj.weight, self.out_proj.bias if self.rank.index == 0 else None)
        if self.rank.count == 1:
            return out
        total = out.float()
        distributed.all_reduce(total, group=self.process_group)
        return total.to(out.dtype)
