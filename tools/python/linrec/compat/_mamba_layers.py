"""mamba_ssm's two mixers, with their caches.

A cache is a convolution state [batch, channels, d_conv] and an SSM state. Both layers call their
projections as modules, so that hooks and adapters on those take effect.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from .._native import ArgumentError, UnsupportedError
from ._common import check_rank, last_inputs, widest
from ._mamba2 import mamba_chunk_scan_combined, step_limits
from ._norms import RMSNormGated
from .causal_conv1d import causal_conv1d_fn, causal_conv1d_update

States = tuple[Tensor, Tensor]


@dataclass
class InferenceParams:
    """The caches of a model's layers, by `layer_idx`. The caller advances `seqlen_offset`."""

    max_seqlen: int
    max_batch_size: int
    seqlen_offset: int = 0
    batch_size_offset: int = 0
    key_value_memory_dict: dict[Any, Any] = field(default_factory=dict)
    lengths_per_sample: Tensor | None = None

    def reset(self, max_seqlen: int, max_batch_size: int) -> None:
        self.max_seqlen, self.max_batch_size, self.seqlen_offset = max_seqlen, max_batch_size, 0
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.zero_()


def _marked(values: Tensor, mark: str = "_no_weight_decay") -> nn.Parameter:
    """A parameter with the attribute by which training code knows to leave it alone."""
    parameter = nn.Parameter(values)
    setattr(parameter, mark, True)
    return parameter


def _step_biases(count: int, least: float, most: float, floor: float, **placement: Any) -> Tensor:
    """Biases whose softplus is log-uniform from `least` to `most`."""
    steps = (least * (most / least) ** torch.rand(count, **placement)).clamp(min=floor)
    return steps + (-(-steps).expm1()).log()


def _depthwise(channels: int, width: int, bias: bool, **placement: Any) -> nn.Conv1d:
    return nn.Conv1d(channels, channels, width, 1, width - 1, 1, channels, bias, **placement)


class _Mixer(nn.Module):
    conv1d: nn.Conv1d
    activation: str
    layer_idx: Any

    def _ssm_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: Any = None, **kwargs: Any
    ) -> States:
        """Zeroed states, of the weights' type unless `dtype` is given."""
        weight = self.conv1d.weight
        conv = weight.new_zeros((batch_size, weight.shape[2], weight.shape[0]), dtype=dtype)
        return conv.mT, weight.new_zeros((batch_size, *self._ssm_shape()), dtype=dtype)

    def _get_states_from_cache(
        self, inference_params: Any, batch_size: int, initialize_states: bool = False
    ) -> States:
        if self.layer_idx is None:
            raise ArgumentError("a layer that is given inference_params needs a layer_idx")
        caches = inference_params.key_value_memory_dict
        if self.layer_idx not in caches:
            caches[self.layer_idx] = self.allocate_inference_cache(batch_size, 0)
        conv_state, ssm_state = caches[self.layer_idx]
        if initialize_states:
            conv_state.zero_()
            ssm_state.zero_()
        return conv_state, ssm_state

    def _convolve(
        self,
        x: Tensor,
        states: States | None,
        resumes: bool,
        seq_idx: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> Any:
        """Takes x [batch, L, channels] through the convolution, and into the cache."""
        weight, bias = self.conv1d.weight.squeeze(1), self.conv1d.bias
        if states is not None:
            rows = x.shape[0] if offsets is None else offsets.numel() - 1
            found = [list(state.shape) for state in states]
            wanted = [[rows, *weight.shape], [rows, *self._ssm_shape()]]
            if found != wanted:
                raise ArgumentError(f"the cache's states are {found}, but must be {wanted}")
            if resumes:
                return causal_conv1d_update(x.mT, states[0], weight, bias, self.activation).mT
        out = causal_conv1d_fn(x.mT, weight, bias, seq_idx, activation=self.activation).mT
        if states is not None:
            states[0].copy_(last_inputs(x, weight.shape[1], offsets))
        return out


class Mamba(_Mixer):
    """The Mamba layer, from [batch, L, d_model] to the same."""

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: float = 2,
        dt_rank: int | str = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: str = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        conv_bias: bool = True,
        bias: bool = False,
        use_fast_path: bool = True,
        layer_idx: Any = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        spread = str(dt_init).strip().lower()
        if spread not in ("random", "constant"):
            raise ArgumentError(f"dt_init is {dt_init!r}, but must be 'random' or 'constant'")
        automatic = str(dt_rank).strip().lower() == "auto"
        self.dt_rank = rank = math.ceil(d_model / 16) if automatic else int(dt_rank)
        self.d_inner = inner = int(expand * d_model)
        self.d_model, self.d_state, self.d_conv, self.expand = d_model, d_state, d_conv, expand
        self.use_fast_path, self.layer_idx, self.activation = use_fast_path, layer_idx, "silu"

        # The order is that of an optimiser's saved state, and of the random numbers under a seed.
        placement = {"device": device, "dtype": dtype}
        self.in_proj = nn.Linear(d_model, 2 * inner, bias, **placement)
        self.conv1d = _depthwise(inner, d_conv, conv_bias, **placement)
        self.act = nn.SiLU()
        self.x_proj = nn.Linear(inner, rank + 2 * d_state, False, **placement)
        self.dt_proj = nn.Linear(rank, inner, True, **placement)
        bound = dt_scale / math.sqrt(rank)
        if spread == "random":
            nn.init.uniform_(self.dt_proj.weight, -bound, bound)
        else:
            nn.init.constant_(self.dt_proj.weight, bound)
        biases = _step_biases(inner, dt_min, dt_max, dt_init_floor, **placement)
        self.dt_proj.bias = _marked(biases, "_no_reinit")
        rates = torch.arange(1, d_state + 1, dtype=torch.float32, device=device)
        self.A_log = _marked(rates.log().repeat(inner, 1))
        self.D = _marked(torch.ones(inner, device=device))
        self.out_proj = nn.Linear(inner, d_model, bias, **placement)

    def _ssm_shape(self) -> tuple[int, ...]:
        return self.d_inner, self.d_state

    def forward(self, hidden_states: Tensor, inference_params: Any = None) -> Any:
        if inference_params is None:
            return self._mix(hidden_states, None, False)
        states = self._get_states_from_cache(inference_params, hidden_states.shape[0])
        return self._mix(hidden_states, states, inference_params.seqlen_offset > 0)

    def step(self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor) -> Any:
        """Takes one token or more into both states, and returns the output and those states."""
        return self._mix(hidden_states, (conv_state, ssm_state), True), conv_state, ssm_state

    def _mix(self, hidden: Tensor, states: States | None, resumes: bool) -> Any:
        check_rank("hidden_states", hidden, "batch, L, d_model")
        x, z = self.in_proj(hidden).chunk(2, 2)
        x = self._convolve(x, states, resumes)
        low_rank, B, C = self.x_proj(x).split([self.dt_rank, self.d_state, self.d_state], 2)
        dt = nn.functional.linear(low_rank, self.dt_proj.weight)  # the op adds the bias, in f32
        ssm_state = None if states is None else states[1]
        y = ops.selective_scan(
            **dict(zip(("x", "dt", "z"), widest(x, dt, z), strict=True)),
            B=B.unsqueeze(2),
            C=C.unsqueeze(2),
            A=-self.A_log.float().exp(),
            D=self.D,
            dt_bias=self.dt_proj.bias,
            dt_softplus=True,
            state_in=ssm_state if resumes else None,
            state_out=ssm_state,
        )
        return self.out_proj(y)


class Mamba2(_Mixer):
    """The Mamba-2 layer. Channels beyond `d_ssm` are a gated MLP."""

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        d_conv: int = 4,
        conv_init: float | None = None,
        expand: float = 2,
        headdim: int = 64,
        d_ssm: int | None = None,
        ngroups: int = 1,
        A_init_range: tuple[float, float] = (1, 16),
        D_has_hdim: bool = False,
        rmsnorm: bool = True,
        norm_before_gate: bool = False,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        bias: bool = False,
        conv_bias: bool = True,
        chunk_size: int = 256,
        use_mem_eff_path: bool = True,
        layer_idx: Any = None,
        process_group: Any = None,
        sequence_parallel: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if process_group is not None and process_group.size() > 1:
            raise UnsupportedError("process_group has several ranks, but this layer has no shards")
        self.d_inner = inner = int(expand * d_model)
        self.d_ssm = scanned = inner if d_ssm is None else d_ssm
        if scanned > inner or scanned % (headdim * ngroups):
            raise ArgumentError(
                f"d_ssm is {scanned}, but must be at most {inner} and a multiple of headdim "
                f"({headdim}) times ngroups ({ngroups})"
            )
        if not 0 < A_init_range[0] <= A_init_range[1]:
            raise ArgumentError(f"A_init_range is {A_init_range}, but must be positive and rise")
        self.nheads = heads = scanned // headdim
        self.d_model, self.d_state, self.d_conv, self.expand = d_model, d_state, d_conv, expand
        self.headdim, self.ngroups, self.D_has_hdim = headdim, ngroups, D_has_hdim
        self.rmsnorm, self.norm_before_gate, self.dt_limit = rmsnorm, norm_before_gate, dt_limit
        self.conv_init, self.layer_idx, self.activation = conv_init, layer_idx, "silu"
        self.chunk_size, self.use_mem_eff_path = chunk_size, use_mem_eff_path
        self.process_group, self.sequence_parallel = process_group, sequence_parallel
        self.world_size, self.local_rank = 1, 0

        placement = {"device": device, "dtype": dtype}
        selectors = 2 * ngroups * d_state  # B and C
        self.in_proj = nn.Linear(d_model, 2 * inner + selectors + heads, bias, **placement)
        self.conv1d = _depthwise(scanned + selectors, d_conv, conv_bias, **placement)
        if conv_init is not None:
            nn.init.uniform_(self.conv1d.weight, -conv_init, conv_init)
        self.act = nn.SiLU()
        self.dt_bias = _marked(_step_biases(heads, dt_min, dt_max, dt_init_floor, **placement))
        rates = torch.empty(heads, dtype=torch.float32, device=device).uniform_(*A_init_range)
        self.A_log = _marked(rates.log().to(dtype))
        self.D = _marked(torch.ones(scanned if D_has_hdim else heads, device=device))
        if rmsnorm:
            self.norm = RMSNormGated(
                scanned, 1e-5, scanned // ngroups, norm_before_gate, **placement
            )
        self.out_proj = nn.Linear(inner, d_model, bias, **placement)

    def _ssm_shape(self) -> tuple[int, ...]:
        return self.nheads, self.headdim, self.d_state

    def forward(
        self,
        u: Tensor,
        seqlen: int | None = None,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        inference_params: Any = None,
    ) -> Any:
        """u is [batch, L, d_model], or [batch * seqlen, d_model].

        `seq_idx` packs the rows. With `cu_seqlens` too, the cache gets a row for each sequence.
        """
        hidden = u if seqlen is None else u.unflatten(0, (-1, seqlen))
        states, resumes = None, False
        if inference_params is not None:
            rows = hidden.shape[0] if cu_seqlens is None else cu_seqlens.numel() - 1
            states = self._get_states_from_cache(inference_params, rows)
            resumes = inference_params.seqlen_offset > 0
        ends = None if states is None or resumes else cu_seqlens
        out = self._mix(hidden, states, resumes, seq_idx, ends)
        return out if seqlen is None else out.flatten(0, 1)

    def step(self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor) -> Any:
        """Takes one token or more into both states, and returns the output and those states."""
        return self._mix(hidden_states, (conv_state, ssm_state), True), conv_state, ssm_state

    def _mix(
        self,
        hidden: Tensor,
        states: States | None,
        resumes: bool,
        seq_idx: Tensor | None = None,
        ends: Tensor | None = None,
    ) -> Any:
        check_rank("u", hidden, "batch, L, d_model")
        if resumes and seq_idx is not None and hidden.shape[1] > 1:
            raise ArgumentError("seq_idx cannot pack rows that continue from a cache")
        mlp, channels = self.d_inner - self.d_ssm, self.conv1d.weight.shape[0]
        sizes = [mlp, mlp, self.d_ssm, channels, self.nheads]
        mlp_gate, mlp_value, z, xBC, dt = self.in_proj(hidden).split(sizes, 2)
        xBC = self._convolve(xBC, states, resumes, seq_idx, ends)
        by_head = self.nheads, self.headdim
        B, C = xBC[..., self.d_ssm :].unflatten(2, (2, self.ngroups, self.d_state)).unbind(2)
        operands: Any = {
            "x": xBC[..., : self.d_ssm].unflatten(2, by_head),
            "z": None if self.rmsnorm else z.unflatten(2, by_head),
            "D": self.D.view(by_head) if self.D_has_hdim else self.D,
            "A": -self.A_log.float().exp(),
        }
        operands.update(dt=dt, B=B, C=C, dt_bias=self.dt_bias, dt_softplus=True)
        if states is not None and resumes:
            limits = step_limits(self.dt_limit)
            y = ops.ssd(**operands, **limits, state_in=states[1], state_out=states[1])
        else:
            y = mamba_chunk_scan_combined(
                **operands,
                chunk_size=self.chunk_size,
                seq_idx=seq_idx,
                cu_seqlens=ends,
                dt_limit=self.dt_limit,
                return_final_states=states is not None and ends is None,
                return_varlen_states=ends is not None,
            )
            if states is not None:
                y, last = y
                states[1].copy_(last)
        y = self.norm(y.flatten(2), z) if self.rmsnorm else y.flatten(2)
        if mlp:
            y = torch.cat([nn.functional.silu(mlp_gate) * mlp_value, y], 2)
        return self.out_proj(y)
