"""The cases of compare.py: their inputs, and how each package is called on them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]
Call = Callable[[], list[Tensor]]  # gives the output, then any state


class Maker:
    """Gives the same tensors each time that it is made."""

    def __init__(self, device: str, dtype: torch.dtype) -> None:
        self.where: dict[str, Any] = {"device": device}
        self.where["generator"] = torch.Generator(device).manual_seed(1)
        self.dtype = dtype

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, **self.where)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, **self.where)

    def log_decay(self, *shape: int) -> Tensor:
        return self.uniform(*shape) * -0.002


@dataclass(frozen=True)
class Entry:
    function: str  # module:name
    bind: Callable[..., Call]  # takes the function and the inputs; its own work is not timed
    trains: bool = True

    @property
    def package(self) -> str:
        return self.function.replace(":", ".").partition(".")[0]

    @property
    def runs_on_cpu(self) -> bool:
        return self.package in ("linrec", "transformers")


@dataclass(frozen=True)
class Family:
    make: Callable[..., list[Tensor]]  # takes a Maker and a case's sizes
    entries: list[Entry]  # linrec's is the first
    decodes: bool = False


@dataclass(frozen=True)
class Case:
    family: Family
    dtype: torch.dtype
    sizes: tuple[int, ...]  # batch and time are the first

    def capped(self, tokens: int | None) -> tuple[int, ...]:
        batch, time, *rest = self.sizes
        return batch, min(time, tokens or time), *rest


def model(name: str) -> str:
    return f"transformers.models.{name}.modeling_{name}"


# ---- The gated delta rule ----

DELTA_OPTIONS = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}


def delta_inputs(
    new: Maker, batch: int, time: int, key_heads: int, heads: int, size: int
) -> list[Tensor]:
    q, k, v = (new.normal(batch, time, count, size) for count in (key_heads, key_heads, heads))
    gates = new.log_decay(batch, time, heads), new.uniform(batch, time, heads)
    return [q, k, v, *gates, new.uniform(batch, heads, size, size)]


def delta(f: Function, q: Tensor, k: Tensor, v: Tensor, g: Tensor, b: Tensor, s: Tensor) -> Call:
    return lambda: list(f(q, k, v, g=g, beta=b, initial_state=s, **DELTA_OPTIONS))


def delta_ungrouped(f: Function, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor) -> Call:
    """The layer repeats the key heads at each call, so that is timed."""
    spread = partial(torch.repeat_interleave, repeats=v.shape[2] // k.shape[2], dim=2)
    return lambda: delta(f, spread(q), spread(k), v, *rest)()


def delta_packed(
    f: Function, q: Tensor, k: Tensor, v: Tensor, g: Tensor, b: Tensor, s: Tensor
) -> Call:
    """FlashInfer takes packed rows, the decay itself, and states with their keys adjacent."""
    rows = [tensor.flatten(0, 1) for tensor in (q, k, v, g.exp(), b)]
    offsets = torch.arange(len(q) + 1, device=q.device) * q.shape[1]
    state = s.mT.contiguous()

    def call() -> list[Tensor]:
        out, last = f(*rows, initial_state=state, cu_seqlens=offsets, **DELTA_OPTIONS)
        return [out.view_as(v), last.mT]

    return call


DELTA = Family(
    delta_inputs,
    [
        Entry("linrec.compat.fla:chunk_gated_delta_rule", delta),
        Entry("fla.ops.gated_delta_rule:chunk_gated_delta_rule", delta),
        Entry("flash_qla:chunk_gated_delta_rule", delta),
        Entry("flashinfer.gdn_prefill:chunk_gated_delta_rule", delta_packed, trains=False),
        Entry(model("qwen3_5") + ":torch_chunk_gated_delta_rule", delta_ungrouped),
    ],
)
DELTA_STEP = Family(
    delta_inputs,
    [
        Entry("linrec.compat.fla:fused_recurrent_gated_delta_rule", delta),
        Entry("fla.ops.gated_delta_rule:fused_recurrent_gated_delta_rule", delta),
        Entry(model("qwen3_5") + ":torch_recurrent_gated_delta_rule", delta_ungrouped),
    ],
    decodes=True,
)

# ---- Mamba-2, with heads of 64 x 128 ----


def ssd_inputs(new: Maker, batch: int, time: int, heads: int, groups: int) -> list[Tensor]:
    x, dt = new.normal(batch, time, heads, 64), new.normal(batch, time, heads)
    B, C = (new.normal(batch, time, groups, 128) for _ in range(2))
    return [x, dt, new.log_decay(heads), B, C, new.uniform(heads), new.uniform(heads)]


def ssd(f: Function, *inputs: Tensor, chunk: int = 256) -> Call:
    *first, D, bias = inputs
    options = {"D": D, "dt_bias": bias, "dt_softplus": True, "return_final_states": True}
    return lambda: list(f(*first, chunk, **options))


def ssd_step_inputs(new: Maker, batch: int, _: int, heads: int, groups: int) -> list[Tensor]:
    """A head's numbers have a stride of 0 along it, by which the peers know Mamba-2."""
    dt = new.normal(batch, heads, 1).expand(-1, -1, 64)
    A = new.log_decay(heads, 1, 1).expand(-1, 64, 128)
    B, C = (new.normal(batch, groups, 128) for _ in range(2))
    D, bias = (new.normal(heads, 1).expand(-1, 64) for _ in range(2))
    return [new.uniform(batch, heads, 64, 128), new.normal(batch, heads, 64), dt, A, B, C, D, bias]


def ssd_step(f: Function, state: Tensor, *inputs: Tensor) -> Call:
    return lambda: [f(state, *inputs[:-1], dt_bias=inputs[-1], dt_softplus=True), state]


SSD = Family(
    ssd_inputs,
    [
        Entry("linrec.compat.mamba_ssm:mamba_chunk_scan_combined", ssd),
        Entry("mamba_ssm.ops.triton.ssd_combined:mamba_chunk_scan_combined", ssd),
        # Its memory grows with the chunk.
        Entry(model("mamba2") + ":mamba2_chunk_scan", partial(ssd, chunk=64)),
    ],
)
SSD_STEP = Family(
    ssd_step_inputs,
    [
        Entry("linrec.compat.mamba_ssm:selective_state_update", ssd_step),
        Entry("mamba_ssm.ops.triton.selective_state_update:selective_state_update", ssd_step),
        Entry("flashinfer.mamba:selective_state_update", ssd_step),
        Entry(model("mamba2") + ":mamba2_selective_state_update", ssd_step),
    ],
    decodes=True,
)

# ---- Mamba, with a state of 16 ----


def scan_inputs(new: Maker, batch: int, time: int, channels: int) -> list[Tensor]:
    x, dt, z = (new.normal(batch, channels, time) for _ in range(3))
    B, C = (new.normal(batch, 16, time) for _ in range(2))
    D, bias = new.uniform(channels), new.uniform(channels)
    return [x, dt, new.log_decay(channels, 16), B, C, D, z, bias]


def scan(f: Function, *inputs: Tensor) -> Call:
    return lambda: [f(*inputs, delta_softplus=True)]


SCAN = Family(
    scan_inputs,
    [
        Entry("linrec.compat.mamba_ssm:selective_scan_fn", scan),
        Entry("mamba_ssm.ops.selective_scan_interface:selective_scan_fn", scan),
        Entry(model("mamba") + ":mamba_selective_scan", scan),
    ],
)

# ---- The convolution, of width 4, and the gated norm ----


def conv_inputs(new: Maker, batch: int, time: int, channels: int, by_time: int) -> list[Tensor]:
    x = new.normal(batch, channels, time) if by_time else new.normal(batch, time, channels).mT
    return [x, new.normal(channels, 4), new.normal(channels)]


def conv(f: Function, *inputs: Tensor) -> Call:
    return lambda: [f(*inputs, activation="silu")]


def conv_step_inputs(new: Maker, batch: int, time: int, channels: int) -> list[Tensor]:
    x, weight, bias = conv_inputs(new, batch, time, channels, False)
    return [x, new.normal(batch, 3, channels).mT, weight, bias]


def conv_step(f: Function, *inputs: Tensor) -> Call:
    return lambda: [f(*inputs, activation="silu"), inputs[1]]


def norm_inputs(new: Maker, batch: int, time: int, groups: int, width: int) -> list[Tensor]:
    x, gate = (new.normal(batch, time, groups, width) for _ in range(2))
    return [x, gate, new.uniform(groups, width)]


def norm(f: Function, x: Tensor, gate: Tensor, weight: Tensor) -> Call:
    return lambda: [f(x=x, gate=gate, weight=weight, eps=1e-5, gate_first=True)]


def norm_flat(f: Function, x: Tensor, gate: Tensor, weight: Tensor) -> Call:
    options = {"eps": 1e-5, "group_size": x.shape[3], "norm_before_gate": False}
    return lambda: [f(x.flatten(2), weight.flatten(), None, gate.flatten(2), **options).view_as(x)]


CONV = Family(
    conv_inputs,
    [
        Entry("linrec.compat.causal_conv1d:causal_conv1d_fn", conv),
        Entry("causal_conv1d:causal_conv1d_fn", conv),
        Entry(model("mamba2") + ":causal_conv1d_fn", conv),
    ],
)
CONV_STEP = Family(
    conv_step_inputs,
    [
        Entry("linrec.compat.causal_conv1d:causal_conv1d_update", conv_step),
        Entry("causal_conv1d:causal_conv1d_update", conv_step),
        Entry(model("mamba2") + ":causal_conv1d_update", conv_step),
    ],
    decodes=True,
)
NORM = Family(
    norm_inputs,
    [
        Entry("linrec:rms_norm", norm),
        Entry("mamba_ssm.ops.triton.layernorm_gated:rmsnorm_fn", norm_flat),
    ],
)

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
CASES = {
    "gdn-prefill": Case(DELTA, BF16, (1, 8192, 16, 32, 128)),
    "gdn-batch": Case(DELTA, BF16, (8, 1024, 16, 32, 128)),
    "gdn-long": Case(DELTA, BF16, (1, 32768, 2, 8, 128)),
    "gdn-small": Case(DELTA, F16, (4, 2048, 8, 8, 64)),
    "gdn-decode-1": Case(DELTA_STEP, BF16, (1, 1, 16, 32, 128)),
    "gdn-decode-64": Case(DELTA_STEP, BF16, (64, 1, 16, 32, 128)),
    "ssd-prefill": Case(SSD, BF16, (1, 8192, 128, 8)),
    "ssd-batch": Case(SSD, BF16, (4, 2048, 80, 1)),
    "ssd-decode-1": Case(SSD_STEP, BF16, (1, 1, 128, 8)),
    "ssd-decode-64": Case(SSD_STEP, BF16, (64, 1, 128, 8)),
    "scan-mamba": Case(SCAN, BF16, (8, 2048, 4096)),
    "scan-long": Case(SCAN, BF16, (1, 8192, 1536)),
    "conv-prefill": Case(CONV, BF16, (1, 8192, 10240, False)),
    "conv-time-fastest": Case(CONV, BF16, (8, 2048, 4096, True)),
    "conv-decode-64": Case(CONV_STEP, BF16, (64, 1, 10240)),
    "norm": Case(NORM, BF16, (1, 8192, 8, 1024)),
    "cpu-gdn": Case(DELTA, F32, (1, 2048, 16, 16, 128)),
    "cpu-gdn-decode": Case(DELTA_STEP, F32, (1, 1, 16, 16, 128)),
    "cpu-ssd": Case(SSD, F32, (1, 2048, 48, 1)),
    "cpu-ssd-decode": Case(SSD_STEP, F32, (1, 1, 48, 1)),
    "cpu-scan": Case(SCAN, F32, (1, 2048, 1536)),
    "cpu-conv": Case(CONV, F32, (1, 2048, 6144, False)),
}
