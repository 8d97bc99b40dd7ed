"""The token shift of the Forgetting Transformer."""

from typing import Any

from torch import Tensor

from .. import ops


def token_shift(x: Tensor, prev_weight: Tensor, curr_weight: Tensor) -> Any:
    """x is [batch, time, heads, head_dim], and the weights [batch, time, heads]."""
    return ops.token_shift(x=x, prev_weight=prev_weight, curr_weight=curr_weight)


class TokenShift:
    apply = staticmethod(token_shift)
