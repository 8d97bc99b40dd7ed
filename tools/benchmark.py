"""Times the Python package: a call's overhead, and transformers' layers before and after the patch.

Each layer is the recurrent mixer of a published model's config, with random weights.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

import linrec

LAYERS: dict[str, tuple[str, dict[str, Any]]] = {
    "Mamba 130M": ("mamba", {"hidden_size": 768}),
    "Mamba-2 130M": ("mamba2", {"hidden_size": 768, "num_heads": 24, "n_groups": 1}),
    "Qwen3.5 0.8B": ("qwen3_5_text", {"hidden_size": 1024, "linear_num_value_heads": 16}),
}


def seconds(work: Callable[[], object], device: str, calls: int, rounds: int) -> float:
    """The median over the rounds, after one that is not counted."""
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def overhead(device: str) -> None:
    """One token of a tiny problem, so that nearly all the time is the call's."""
    x, gates = torch.ones(1, 1, 1, 8, device=device), torch.zeros(1, 1, 1, device=device)
    state = torch.zeros(1, 1, 8, 8, device=device)
    shift: dict[str, Any] = {"x": x, "prev_weight": gates, "curr_weight": gates}
    step: dict[str, Any] = {"q": x, "k": x, "v": x, "log_decay": gates, "beta": gates}
    step |= {"state_in": state, "state_out": state}
    trained: dict[str, Any] = shift | {"x": x.clone().requires_grad_()}
    calls = {
        "token_shift, 3 tensors": lambda: linrec.token_shift(**shift),
        "gated_delta in place, 7 tensors": lambda: linrec.gated_delta(**step),
        "token_shift, recorded by autograd": lambda: linrec.token_shift(**trained),
    }
    if device == "cpu":
        arrays: dict[str, Any] = {name: np.asarray(tensor) for name, tensor in shift.items()}
        calls["token_shift, NumPy"] = lambda: linrec.token_shift(**arrays)
    for name, call in calls.items():
        print(f"{name:36} {seconds(call, device, 1000, 9) * 1e6:6.1f} us")


def layer(name: str, device: str, dtype: torch.dtype, tokens: int) -> None:
    family, sizes = LAYERS[name]
    config = transformers.AutoConfig.for_model(family, **sizes, num_hidden_layers=1, vocab_size=8)
    with torch.device(device):
        model = transformers.AutoModel.from_config(config, dtype=dtype)
    block = model.layers[0]
    mixer = block.mixer if hasattr(block, "mixer") else block.linear_attn
    x = torch.randn(1, tokens, config.hidden_size, device=device, dtype=dtype, requires_grad=True)
    cache = transformers.DynamicCache(config=config)
    with torch.no_grad():
        mixer(x[:, :8], cache)
    passes = {
        "prompt": (torch.no_grad()(lambda: mixer(x)), 1),
        "train": (lambda: mixer(x).sum().backward(), 1),
        "decode": (torch.no_grad()(lambda: mixer(x[:, :1], cache)), 50),
    }
    for which, (work, calls) in passes.items():
        before = seconds(work, device, calls, 3)
        linrec.patch_transformers(model)
        after = seconds(work, device, calls, 7)
        linrec.unpatch_transformers(model)
        print(f"{name:13} {which:7} {before * 1e3:9.3f} ms before {after * 1e3:8.3f} ms after")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"], help="runs f32, or bf16 on cuda")
    parser.add_argument("--tokens", type=int, default=512, help="in the prompt (default: 512)")
    options = parser.parse_args()
    print(f"PyTorch {torch.__version__}, transformers {transformers.__version__}")
    overhead(options.device)
    for name in LAYERS:
        dtype = torch.bfloat16 if options.device == "cuda" else torch.float32
        layer(name, options.device, dtype, options.tokens)


if __name__ == "__main__":
    main()
