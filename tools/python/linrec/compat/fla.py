"""The recurrences of flash-linear-attention 0.6, and the parts of the layers around them."""

from ._fla_convolution import ShortConvolution, causal_conv1d
from ._fla_linear import (
    chunk_gla,
    chunk_rwkv6,
    chunk_rwkv7,
    chunk_simple_gla,
    fused_mul_recurrent_rwkv7,
    fused_recurrent_gla,
    fused_recurrent_rwkv6,
    fused_recurrent_rwkv7,
    fused_recurrent_simple_gla,
)
from ._fla_rules import (
    chunk_delta_rule,
    chunk_gated_delta_rule,
    chunk_kda,
    fused_kda_gate,
    fused_recurrent_delta_rule,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)
from ._fla_utils import (
    get_layer_cache,
    get_unpad_data,
    get_unpad_indices_and_cu,
    index_first_axis,
    index_put_first_axis,
    pad_input,
    prepare_cu_seqlens_from_mask,
    prepare_lens_from_mask,
    repad_hidden_states,
    tensor_cache,
    unpad_hidden_states,
    unpad_input,
    update_layer_cache,
)
from ._norms import FlaRMSNorm as RMSNorm
from ._norms import FusedRMSNormGated

chunk_gdn = chunk_gated_delta_rule
fused_recurrent_gdn = fused_recurrent_gated_delta_rule

__all__ = [
    "FusedRMSNormGated",
    "RMSNorm",
    "ShortConvolution",
    "causal_conv1d",
    "chunk_delta_rule",
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "chunk_gla",
    "chunk_kda",
    "chunk_rwkv6",
    "chunk_rwkv7",
    "chunk_simple_gla",
    "fused_kda_gate",
    "fused_mul_recurrent_rwkv7",
    "fused_recurrent_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
    "fused_recurrent_gla",
    "fused_recurrent_kda",
    "fused_recurrent_rwkv6",
    "fused_recurrent_rwkv7",
    "fused_recurrent_simple_gla",
    "get_layer_cache",
    "get_unpad_data",
    "get_unpad_indices_and_cu",
    "index_first_axis",
    "index_put_first_axis",
    "pad_input",
    "prepare_cu_seqlens_from_mask",
    "prepare_lens_from_mask",
    "repad_hidden_states",
    "tensor_cache",
    "unpad_hidden_states",
    "unpad_input",
    "update_layer_cache",
]
