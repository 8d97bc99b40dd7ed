"""The norms of mamba_ssm and fla. An RMS norm without a bias is `rms_norm`; the rest is PyTorch."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from .._native import ArgumentError
from ._common import widest


def _check_shape(name: str, tensor: Tensor | None, shape: torch.Size) -> None:
    if tensor is not None and tensor.shape != shape:
        raise ArgumentError(f"{name} is {list(tensor.shape)}, but must be {list(shape)}")


def _normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    is_rms: bool,
    gate: Tensor | None = None,
    group_size: int | None = None,
    gate_first: bool = False,
    gate_sigmoid: bool = False,
) -> Tensor:
    """Normalises groups of the last axis. The result is at least as wide as x."""
    width = x.shape[-1] if group_size is None else group_size
    if width < 1 or x.shape[-1] % width:
        raise ArgumentError(f"group_size is {width}, but must divide the {x.shape[-1]} features")
    _check_shape("the gate", gate, x.shape)
    _check_shape("weight", weight, x.shape[-1:])
    _check_shape("bias", bias, x.shape[-1:])
    groups = x.shape[-1] // width, width
    if is_rms and bias is None:
        rows, gates = widest(x, gate)
        out: Tensor = ops.rms_norm(
            x=rows.reshape(1, -1, *groups),
            gate=None if gate is None else gates.reshape(1, -1, *groups),
            weight=None if weight is None else weight.reshape(groups),
            eps=eps,
            gate_first=gate_first and gate is not None,
            gate_sigmoid=gate_sigmoid,
        )
        return out.reshape(x.shape)

    activate = torch.sigmoid if gate_sigmoid else nn.functional.silu
    factor = 1.0 if gate is None else activate(gate.float())
    y = (x.float() * factor if gate_first else x.float()).unflatten(-1, groups)
    y = (nn.functional.rms_norm if is_rms else nn.functional.layer_norm)(y, [width], eps=eps)
    y = y.flatten(-2) * (1 if weight is None else weight) + (0 if bias is None else bias)
    return y if gate_first else y * factor


def _add_residual(
    x: Tensor, residual: Tensor | None, dtype: torch.dtype, in_fp32: bool
) -> tuple[Tensor, torch.dtype]:
    """The sum before rounding, and the type in which it is passed on as the next residual."""
    _check_shape("residual", residual, x.shape)
    if residual is None:
        return x, torch.float32 if in_fp32 else dtype
    return x.float() + residual, residual.dtype


def layer_norm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """The norm of dropout(x rowscale) + dropout(x1) + residual.

    It comes alone or first in a tuple. A second norm follows if there is a `weight1`, then the sum
    with `prenorm`, and then both masks with `return_dropout_mask`.
    """
    if not 0 <= dropout_p < 1:
        raise ArgumentError(f"dropout_p is {dropout_p}, but must be at least 0 and below 1")
    _check_shape("x1", x1, x.shape)

    def drop(term: Tensor | None) -> tuple[Any, Tensor | None]:
        if term is None or not dropout_p:
            return term, None
        kept = torch.rand(term.shape, device=term.device) >= dropout_p
        return torch.where(kept, term.float() / (1 - dropout_p), 0), kept

    total, mask = drop(x if rowscale is None else x.float() * rowscale.reshape(*x.shape[:-1], 1))
    second, mask1 = drop(x1)
    total = total if second is None else total.float() + second
    total, passed_on = _add_residual(total, residual, x.dtype, residual_in_fp32)
    results: list[Tensor | None] = [_normalize(total, weight, bias, eps, is_rms_norm).to(x.dtype)]
    if weight1 is not None:
        results.append(_normalize(total, weight1, bias1, eps, is_rms_norm).to(x.dtype))
    if prenorm:
        results.append(total.to(passed_on))
    if return_dropout_mask:
        results += mask, mask1
    return results[0] if len(results) == 1 else tuple(results)


def rms_norm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """`layer_norm_fn` without the subtraction of the mean."""
    tensors = x, weight, bias, residual, x1, weight1, bias1
    return layer_norm_fn(
        *tensors, eps, dropout_p, rowscale, prenorm, residual_in_fp32, True, return_dropout_mask
    )


def layernorm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    is_rms_norm: bool = False,
) -> Tensor:
    """norm(x) silu(z), or norm(x silu(z)) without `norm_before_gate`."""
    gate_first = not norm_before_gate
    return _normalize(x, weight, bias, eps, is_rms_norm, z, group_size, gate_first).to(x.dtype)


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """`layernorm_fn` without the subtraction of the mean."""
    return layernorm_fn(x, weight, bias, z, eps, group_size, norm_before_gate, True)


class _Norm(nn.Module):
    """The parameters of every norm below, each of which is None if it is not wanted."""

    weight: Any
    bias: Any

    def __init__(self, size: int, eps: float, weight: bool, bias: bool, **placement: Any) -> None:
        super().__init__()
        self.eps = eps
        for name, wanted in ("weight", weight), ("bias", bias):
            parameter = nn.Parameter(torch.empty(size, **placement)) if wanted else None
            self.register_parameter(name, parameter)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter, value in (self.weight, 1), (self.bias, 0):
            if parameter is not None:
                nn.init.constant_(parameter, value)


class RMSNorm(_Norm):
    """mamba_ssm's plain norm, which can add a residual first."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(hidden_size, eps, True, False, device=device, dtype=dtype)
        self.drop = nn.Dropout(dropout_p) if dropout_p else None

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        options: Any = {"eps": self.eps, "prenorm": prenorm, "residual_in_fp32": residual_in_fp32}
        if self.drop is not None and self.training:
            options["dropout_p"] = self.drop.p
        return rms_norm_fn(x, self.weight, self.bias, residual, **options)


class RMSNormGated(_Norm):
    """mamba_ssm's gated norm, which it also calls RMSNorm."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(hidden_size, eps, True, False, device=device, dtype=dtype)
        self.group_size, self.norm_before_gate = group_size, norm_before_gate

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        options = self.eps, self.group_size, self.norm_before_gate
        return rmsnorm_fn(x, self.weight, self.bias, z, *options)


class FlaRMSNorm(_Norm):
    """fla's plain norm, which it calls RMSNorm."""

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        bias: bool = False,
        eps: float = 1e-5,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        wanted = elementwise_affine, elementwise_affine and bias
        super().__init__(hidden_size, eps, *wanted, device=device, dtype=dtype)
        self.hidden_size, self.elementwise_affine = hidden_size, elementwise_affine

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        options: Any = {"eps": self.eps, "prenorm": prenorm, "residual_in_fp32": residual_in_fp32}
        return rms_norm_fn(x, self.weight, self.bias, residual, **options)


class FusedRMSNormGated(_Norm):
    """fla's gated norm: norm(x + residual) activation(g)."""

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        activation: str = "swish",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(hidden_size, eps, elementwise_affine, False, device=device, dtype=dtype)
        self.hidden_size, self.elementwise_affine = hidden_size, elementwise_affine
        self.activation = str(activation).strip().lower()
        if self.activation not in ("swish", "silu", "sigmoid"):
            raise ArgumentError(f"activation is {activation!r}, but must be swish, silu or sigmoid")

    def forward(
        self,
        x: Tensor,
        g: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        total, passed_on = _add_residual(x, residual, x.dtype, residual_in_fp32)
        gate = g.reshape(x.shape) if g.numel() == x.numel() and g.shape[-1] == x.shape[-1] else g
        sigmoid = self.activation == "sigmoid"
        out = _normalize(total, self.weight, self.bias, self.eps, True, gate, gate_sigmoid=sigmoid)
        return (out.to(x.dtype), total.to(passed_on)) if prenorm else out.to(x.dtype)
