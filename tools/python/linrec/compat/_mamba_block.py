"""mamba_ssm's block, which puts a norm and a residual around a mixer and an optional MLP."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .._native import ArgumentError
from ._norms import RMSNorm, layer_norm_fn


class Block(nn.Module):
    """Returns its last layer's output and the residual apart, and the next block adds them.

    Each class is called with `dim`. An `mlp_cls` of `nn.Identity` means that there is no MLP.
    """

    def __init__(
        self,
        dim: int,
        mixer_cls: Callable[[int], Any],
        mlp_cls: Callable[[int], Any] = nn.Identity,
        norm_cls: Callable[[int], Any] = nn.LayerNorm,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
    ) -> None:
        super().__init__()
        self.fused_add_norm, self.residual_in_fp32 = fused_add_norm, residual_in_fp32
        self.norm = norm_cls(dim)
        if fused_add_norm and not isinstance(self.norm, nn.LayerNorm | RMSNorm):
            kind = type(self.norm).__name__
            raise ArgumentError(f"fused_add_norm needs a LayerNorm or an RMSNorm, not a {kind}")
        self.mixer = mixer_cls(dim)
        self.mlp = None
        if mlp_cls is not nn.Identity:
            self.norm2, self.mlp = norm_cls(dim), mlp_cls(dim)

    def _add_and_normalize(self, norm: Any, x: Tensor, residual: Tensor | None) -> Any:
        if self.fused_add_norm:
            options: Any = {"eps": norm.eps, "is_rms_norm": isinstance(norm, RMSNorm)}
            options.update(prenorm=True, residual_in_fp32=self.residual_in_fp32)
            return layer_norm_fn(x, norm.weight, norm.bias, residual, **options)
        total = x if residual is None else x + residual
        return norm(total.to(norm.weight.dtype)), total.float() if self.residual_in_fp32 else total

    def forward(
        self,
        hidden_states: Tensor,
        residual: Tensor | None = None,
        inference_params: Any = None,
        **mixer_kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        x, residual = self._add_and_normalize(self.norm, hidden_states, residual)
        x = self.mixer(x, inference_params=inference_params, **mixer_kwargs)
        if self.mlp is None:
            return x, residual
        x, residual = self._add_and_normalize(self.norm2, x, residual)
        return self.mlp(x), residual

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: Any = None, **kwargs: Any
    ) -> Any:
        return self.mixer.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **kwargs)
