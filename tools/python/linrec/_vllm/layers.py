"""The subclasses that vLLM instantiates in the place of its own layers.

Each does linrec's work in a method that one of vLLM's own ops calls, so vLLM's compiler treats that
work as opaque, and splits its graphs around it as before.
"""

# vLLM is not installed where the types are checked, so its classes have none.
# mypy: disable-error-code="misc"

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.platforms import current_platform
from vllm.utils.torch_utils import _encode_layer_name

from .. import __version__, devices
from . import cores, logger, steps


def _refusal(layer: Any, config: Any) -> str | None:
    if current_platform.is_cuda():
        if not any(d.available and d.selector.startswith("cuda") for d in devices()):
            return "this build of linrec cannot use the GPU; `linrec devices` says why"
    elif not current_platform.is_cpu():
        return f"linrec takes no tensors on {current_platform.device_name}"
    if config.cache_config.use_replayssm:
        return "linrec has no ReplaySSM"
    if config.mamba_config.enable_stochastic_rounding:
        return "linrec has no stochastic rounding"
    if layer.activation not in ("silu", "swish"):
        return f"its activation is {layer.activation}, and linrec's is silu"
    return None


@functools.cache
def _report(name: str, refusal: str | None) -> None:
    if refusal:
        logger.warning("%s stays on vLLM's kernels, because %s", name, refusal)
    else:
        logger.info("%s runs on linrec %s", name, __version__)


def _is_served(layer: Any) -> bool:
    config = get_current_vllm_config()
    refusal = _refusal(layer, config)
    _report(layer.name, refusal)
    if not refusal and isinstance(config.additional_config, dict):
        config.additional_config["linrec"] = __version__  # which keys vLLM's compiled graphs
    return not refusal


def _serve(
    layer: Any, core: Callable[..., None], build: Callable[..., Any], *tensors: Tensor
) -> None:
    """A run that only measures memory has no metadata, and no pools yet."""
    metadata = (get_forward_context().attn_metadata or {}).get(layer.prefix)
    if metadata is not None:
        convolution, recurrence = layer.kv_cache
        pools = cores.Pools(
            convolution if is_conv_state_dim_first() else convolution.mT, recurrence
        )
        core(layer, steps.shared_parts(metadata, layer.prefix, build), pools, *tensors)


class GatedDeltaNet(QwenGatedDeltaNetAttention):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.on_linrec = _is_served(self)

    def forward(self, hidden_states: Tensor) -> Any:
        if not self.on_linrec:
            return super().forward(hidden_states)
        qkvz, ba = self.in_proj_qkvz(hidden_states)[0], self.in_proj_ba(hidden_states)[0]
        heads = self.num_v_heads // self.tp_size
        out = qkvz.new_zeros((qkvz.shape[0], heads, self.head_v_dim))  # for tokens of padding
        name = _encode_layer_name(self.prefix)
        torch.ops.vllm.qwen_gdn_attention_core_fused_norm_packed(qkvz, ba, out, layer_name=name)
        return self.out_proj(out.flatten(1))[0]

    def _forward_core_fused_norm_packed(
        self, mixed_qkvz: Tensor, ba: Tensor, core_attn_out: Tensor
    ) -> None:
        if self.on_linrec:
            _serve(self, cores.gated_delta, steps.gated_delta_parts, mixed_qkvz, ba, core_attn_out)
        else:
            super()._forward_core_fused_norm_packed(mixed_qkvz, ba, core_attn_out)


class Mamba2(MambaMixer2):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.on_linrec = _is_served(self)

    def conv_ssm_forward(self, projected_states: Tensor, output: Tensor) -> None:
        if self.on_linrec:
            _serve(self, cores.mamba2, steps.mamba2_parts, projected_states, output)
        else:
            super().conv_ssm_forward(projected_states, output)


def register() -> None:
    for layer in GatedDeltaNet, Mamba2:
        name = layer.__bases__[0].__name__
        if name not in op_registry_oot:
            PluggableLayer.register_oot(layer, name=name)
        elif op_registry_oot[name] is not layer:
            _report(name, "another plug-in has replaced it")
