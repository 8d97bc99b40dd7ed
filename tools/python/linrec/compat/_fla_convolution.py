"""fla's short convolution. Its states are [sequences, channels, width]: one column more than the
filter looks back on."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from .._native import ArgumentError
from ._common import Packing, check_options, check_rank, is_silu, last_inputs, run_rows


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool | None = False,
    activation: str | None = None,
    backend: str | None = "triton",
    cu_seqlens: Tensor | None = None,
    *,
    seq_idx: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Returns activation(conv(x)) + residual for x [batch, time, channels], and a state or None.

    Every `backend` runs linrec. `seq_idx` packs the rows if there is no `cu_seqlens`.
    """
    check_options("causal_conv1d", options)
    check_rank("x", x, "batch, time, channels")
    check_rank("weight", weight, "channels, width")
    shape = [x.shape[0] if cu_seqlens is None else cu_seqlens.numel() - 1, *weight.shape]
    if initial_state is not None and list(initial_state.shape) != shape:
        raise ArgumentError(f"the state is {list(initial_state.shape)}, but must be {shape}")
    if residual is not None and residual.shape != x.shape:
        raise ArgumentError(f"residual is {list(residual.shape)}, but x is {list(x.shape)}")

    rest: Any = {"weight": weight, "bias": bias, "silu": is_silu(activation)}
    if seq_idx is not None and cu_seqlens is None:
        if initial_state is not None or output_final_state:
            raise ArgumentError("seq_idx takes no states; pack with cu_seqlens instead")
        packing = Packing.of(seq_idx, *x.shape[:2])
        out = run_rows(ops.causal_conv, packing, {"x": x}, None, None, **rest)
    else:
        lookback = None if initial_state is None else initial_state[..., 1:]
        out = ops.causal_conv(x=x, **rest, state_in=lookback, seq_offsets=cu_seqlens)
    out = out if residual is None else (out + residual).to(x.dtype)
    if not output_final_state:
        return out, None
    return out, last_inputs(x, weight.shape[1], cu_seqlens, initial_state).contiguous()


class ShortConvolution(nn.Conv1d):
    """`causal_conv1d` with its parameters. It returns the output, and the state or None."""

    def __init__(
        self,
        hidden_size: int,
        kernel_size: int,
        bias: bool = False,
        activation: str | None = "silu",
        backend: str | None = "triton",
        device: Any = None,
        dtype: Any = None,
        **options: Any,
    ) -> None:
        check_options("ShortConvolution", options)
        is_silu(activation)
        shape: Any = {"padding": kernel_size - 1, "groups": hidden_size, "bias": bias}
        super().__init__(hidden_size, hidden_size, kernel_size, **shape, device=device, dtype=dtype)
        self.hidden_size, self.activation, self.backend = hidden_size, activation, backend

    @property
    def state_size(self) -> int:
        return self.hidden_size * self.kernel_size[0]

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Tensor | None = None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
        chunk_indices: Tensor | None = None,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """Without autograd, a call with as many tokens as sequences is a `step`."""
        check_rank("x", x, "batch, time, channels")
        if mask is not None:
            if cu_seqlens is not None:
                raise ArgumentError("mask and cu_seqlens are both set, but only one may be")
            x = x * mask.unsqueeze(2).to(x.dtype)
        most = 1 if cu_seqlens is None else cu_seqlens.numel() - 1
        in_place = x.shape[1] == most and not torch.is_grad_enabled()
        options["cu_seqlens"] = cu_seqlens
        return self._run(x, residual, cache, output_final_state, in_place, **options)

    def step(
        self,
        x: Tensor,
        residual: Tensor | None,
        cache: Tensor | None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Updates `cache` in place."""
        return self._run(x, residual, cache, output_final_state, True, cu_seqlens=cu_seqlens)

    def _run(
        self,
        x: Tensor,
        residual: Tensor | None,
        cache: Tensor | None,
        with_state: bool,
        in_place: bool,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None]:
        tensors = x, self.weight.squeeze(1), self.bias, residual, cache
        in_place = in_place and cache is not None
        out, state = causal_conv1d(*tensors, with_state or in_place, self.activation, **options)
        if in_place and cache is not None and state is not None:
            state = cache.copy_(state)
        return out, state if with_state else None
