"""The kinds of layer: for each, linrec's forward pass and what the patch must know to use it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from . import linear_attention, mixers, norms, probes, rwkv


def _nothing(layer: Any) -> str | None:
    return None


class Kind(NamedTuple):
    forward: Callable[..., Any] | None
    """Takes the layer and keywords. None leaves the layer to transformers, one sample at a time."""
    arguments: Mapping[str, str]
    """Our keyword for each of transformers', which change between versions."""
    probe: probes.Probe | None = None
    """Runs both forward passes on the same inputs, for the numerical check."""
    declines: Callable[[Any], str | None] = _nothing
    """Why a layer's options keep it on transformers' code, if they do."""
    reads: tuple[str, ...] = ()
    """The children whose weights `forward` reads, without calling them."""
    norm: "Kind | None" = None
    """The kind of the layer's gated norm."""
    mixes: bool = True
    """Whether it carries anything between tokens, so that packing matters to it."""


_MIXER_ARGUMENTS = {
    "hidden_states": "x",
    **dict.fromkeys(["cache", "cache_params", "past_key_values"], "cache"),
    **dict.fromkeys(["attention_mask", "conv_mask"], "mask"),
}


def _mixer(forward: Callable[..., Any], *reads: str, norm: Kind | None = None) -> Kind:
    return Kind(forward, _MIXER_ARGUMENTS, probes.mixer, reads=reads, norm=norm)


def _norm(forward: Callable[..., Any]) -> Kind:
    arguments = {"hidden_states": "x", "gate": "gate"}
    return Kind(forward, arguments, probes.norm, norms.other_gate, mixes=False)


def _delta_net(project: Callable[..., Any], norm: str, output: str, *reads: str) -> Kind:
    forward = partial(linear_attention.delta_rule, project=project, norm=norm, output=output)
    return _mixer(forward, "conv1d", *reads, norm=_norm(norms.norm_then_gate))


MAMBA = _mixer(mixers.mamba, "conv1d", "dt_proj")
ZAMBA = _mixer(mixers.zamba, "conv1d")
MAMBA2 = _mixer(mixers.mamba2, "conv1d", norm=_norm(norms.gate_then_norm))
QWEN = _delta_net(linear_attention.project_qwen, "norm", "out_proj")
QWEN_NEXT = _delta_net(linear_attention.project_qwen_next, "norm", "out_proj")
OLMO = _delta_net(linear_attention.project_olmo, "o_norm", "o_proj")
KIMI = _delta_net(linear_attention.project_kimi, "o_norm", "o_proj", "forget_gate")
BAILING = _delta_net(linear_attention.project_bailing, "o_norm", "o_proj", "forget_gate")
LIGHTNING = Kind(
    linear_attention.lightning,
    {**_MIXER_ARGUMENTS, "position_embeddings": "rotation"},
    probes.lightning,
)
LFM = _mixer(mixers.gated_convolution, "conv")
INKLING = _mixer(mixers.residual_convolution, "conv1d")
DILATED = Kind(None, _MIXER_ARGUMENTS, declines=lambda layer: "its convolution is dilated")

_RWKV_ARGUMENTS = {"hidden": "x", "state": "state"}
RWKV_TIME = Kind(rwkv.mix_time, {**_RWKV_ARGUMENTS, "use_cache": "use_cache"}, probes.rwkv)
RWKV_CHANNEL = Kind(rwkv.mix_channels, _RWKV_ARGUMENTS, probes.rwkv)
