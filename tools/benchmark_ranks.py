"""Times one middle rank's training step under linrec.distributed, beside its tokens alone.

It needs one GPU. PyTorch's fake process group stands in for the others, so nothing is sent.
"""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed
from torch.testing._internal.distributed.fake_pg import FakeStore

import linrec
import linrec.distributed

STEPS = 10


def leaf(*shape: int, low: float = -1, high: float = 1) -> Tensor:
    values = torch.empty(shape, device="cuda", dtype=torch.bfloat16)
    return values.uniform_(low, high).requires_grad_()


def gated_delta(tokens: int, key_heads: int, heads: int) -> dict[str, Any]:
    return {
        "q": leaf(1, tokens, key_heads, 128),
        "k": leaf(1, tokens, key_heads, 128),
        "v": leaf(1, tokens, heads, 128),
        "log_decay": leaf(1, tokens, heads, low=-0.002, high=0),
        "beta": leaf(1, tokens, heads, low=0),
        "qk_l2norm": True,
    }


def ssd(tokens: int, groups: int, heads: int) -> dict[str, Any]:
    return {
        "x": leaf(1, tokens, heads, 64),
        "dt": leaf(1, tokens, heads),
        "A": leaf(heads, low=-0.002, high=0),
        "B": leaf(1, tokens, groups, 128),
        "C": leaf(1, tokens, groups, 128),
        "D": leaf(heads),
        "dt_softplus": True,
    }


def microseconds(op: Callable[..., Any], arguments: dict[str, Any]) -> tuple[float, float]:
    """A step's time in kernels, and on the clock."""
    leaves = [value for value in arguments.values() if isinstance(value, Tensor)]
    d_out = torch.randn_like(op(**arguments))

    def steps() -> float:
        start = time.perf_counter()
        for _ in range(STEPS):
            torch.autograd.grad(op(**arguments), leaves, d_out)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6 / STEPS

    clock = min(steps() for _ in range(3))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        steps()
    return sum(event.device_time_total for event in profile.key_averages()) / STEPS, clock


def main() -> None:
    distributed.init_process_group("fake", rank=1, world_size=4, store=FakeStore())
    cases = {
        "gdn-prefill": ("gated_delta", gated_delta(8192, 16, 32)),
        "gdn-long": ("gated_delta", gated_delta(32768, 2, 8)),
        "ssd-prefill": ("ssd", ssd(8192, 8, 128)),
    }
    print("|Case|Alone, µs in kernels|As a rank|Alone, µs on the clock|As a rank|")
    for case, (name, arguments) in cases.items():
        alone = microseconds(getattr(linrec, name), arguments)
        ranked = microseconds(getattr(linrec.distributed, name), arguments)
        print(f"|{case}|{alone[0]:.0f}|{ranked[0]:.0f}|{alone[1]:.0f}|{ranked[1]:.0f}|")


if __name__ == "__main__":
    main()
