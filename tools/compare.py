"""Times linrec beside the installed packages that it replaces, and checks that the results agree.

The cases have the names and sizes of `linrec bench`. All get the same tensors, and linrec is called
through linrec.compat, as its peers are. The exit status is 1 if a peer disagrees or fails.
"""

import argparse
import importlib.util
import inspect
import os
import pkgutil
import statistics
import sys
import time
from collections.abc import Callable

import torch
from compare_cases import CASES, Call, Case, Entry, Maker
from torch import Tensor

POOLS = 24  # that a GPU's decode steps take in turn, so that none is in its cache
# linrec's bounds on results and on gradients. Either side of a comparison may be that far off.
BOUNDS = {torch.float32: (2e-5, 2e-4), torch.float16: (5e-3, 0.015), torch.bfloat16: (0.01, 0.04)}

Work = Callable[[], list[Tensor]]


def prepare(case: Case, entry: Entry, device: str, tokens: int | None, train: bool) -> Work:
    function = pkgutil.resolve_name(entry.function)
    if entry.package == "transformers":  # whose wrapper would call another peer
        function = inspect.unwrap(function)
    inputs = case.family.make(Maker(device, case.dtype), *case.capped(tokens))
    for tensor in inputs:
        tensor.requires_grad_(train)
    call: Call = entry.bind(function, *inputs)
    if not train:
        return call
    incoming = Maker(device, case.dtype).normal(*call()[0].shape)
    return lambda: list(torch.autograd.grad(call()[0], inputs, incoming))


def host_microseconds(work: Work) -> float:
    times: list[float] = []
    while sum(times) < 3 and (len(times) < 30 or sum(times) < 0.1):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def gpu_microseconds(works: list[Work]) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for work in works:
            work()
    cache = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    times: list[float] = []
    for _ in range(30):
        cache.zero_()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times) * 1e3 / len(works)


def measure(
    case: Case, entry: Entry, device: str, tokens: int | None, train: bool
) -> tuple[list[Tensor], float]:
    """The results of the first call, and the time of one in µs."""
    work = prepare(case, entry, device, tokens, train)
    results = [result.clone() for result in work()]
    if device == "cpu":
        return results, host_microseconds(work)
    others = POOLS - 1 if case.family.decodes else 0
    works = [prepare(case, entry, device, tokens, train) for _ in range(others)]
    return results, gpu_microseconds([work, *works])


def largest_error(got: list[Tensor], want: list[Tensor]) -> float:
    pairs = zip(got, want, strict=True)
    errors = [(a.float() - b.float()).norm() / b.float().norm() for a, b in pairs]
    return torch.stack(errors).max().item()


def compare(name: str, case: Case, device: str, tokens: int | None, train: bool) -> bool:
    def show(entry: Entry, text: str) -> None:
        print(f"{name:18} {entry.package:14} {text}", flush=True)

    own, *peers = case.family.entries
    want, own_time = measure(case, own, device, tokens, train)
    show(own, f"{own_time:11.1f}")
    bound = 2 * BOUNDS[case.dtype][train]
    agreed = True
    for peer in peers:
        suits = (device == "cuda" or peer.runs_on_cpu) and (peer.trains or not train)
        if not suits or not importlib.util.find_spec(peer.package):
            continue
        try:
            got, taken = measure(case, peer, device, tokens, train)
            error = largest_error(got, want)
        except Exception as failure:  # peers refuse many devices and sizes, each in its own way
            show(peer, f"FAILED: {failure!r}")
            agreed = False
            continue
        verdict = "agrees" if error <= bound else f"DISAGREES: the bound is {bound:g}"
        show(peer, f"{taken:11.1f} {taken / own_time:9.2f} {error:10.1e}  {verdict}")
        agreed &= error <= bound
    return agreed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", type=str.lower, choices=["cpu", "cuda"])
    parser.add_argument(
        "--case", type=str.lower, choices=CASES, action="append", help="default: the device's own"
    )
    parser.add_argument("--train", action="store_true", help="time both passes; compare gradients")
    parser.add_argument("--tokens", type=int, help="shorten the sequences to this many")
    options = parser.parse_args()
    if options.tokens is not None and options.tokens < 1:
        parser.error(f"--tokens is {options.tokens}, but must be at least 1")
    names = options.case or [n for n in CASES if n.startswith("cpu") == (options.device == "cpu")]
    names = [name for name in names if not (options.train and CASES[name].family.decodes)]
    if not names:
        parser.error("decode steps do not train")
    if options.device == "cuda":
        if not torch.cuda.is_available():
            parser.error("PyTorch finds no CUDA device")
        torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
    os.environ["FLA_FLASH_QLA"] = "0"  # or fla would call FlashQLA

    print(f"{'case':18} {'package':14} {'time (us)':>11} {'/ linrec':>9} {'difference':>10}")
    agreed = [compare(n, CASES[n], options.device, options.tokens, options.train) for n in names]
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())
