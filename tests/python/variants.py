"""Proves that a checker reaches every OpenCL kernel with every value of each of its build options.

What there is to reach comes from the library: a grid of problems runs on the fake driver, and the
log names the kernels. For what the earlier logs lack, COMMAND is run with a problem's words as its
last argument. It must succeed, and print the library's log of those kernels.
"""

import argparse
import itertools
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from test_command import BUILD, ROOT

TYPES = ["f16", "bf16", "f32"]  # the first takes most registers, and so is preferred
OUTS = ["", "out=f32", "grad.out=f16", "grad.out=bf16", "grad.out=none"]
KEYS = [32, 64, 128, 256, 512]
ORDERS = ["", "time-fastest"]


def each(name, values):
    return [f"{name}={value}" for value in values]


GRID = [
    ["gated_delta qk_l2norm packed=9+1 key_heads=1 heads=1 value_dim=4", each("key_dim", KEYS)],
    ["ssd z packed=9+1 groups=1 heads=1 head_dim=4", each("state_dim", KEYS)],
    ["gated_delta time=300 key_heads=1 heads=1 key_dim=4 value_dim=4"],
    ["ssd time=300 groups=1 heads=1 head_dim=4 state_dim=4"],
    ["ssd packed=9+140x0 groups=1 heads=8 head_dim=4 state_dim=4"],
    ["selective_scan time=200 channels=2 groups=1 state_dim=1"],
    ["wkv4 time=200 channels=2"],
    ["token_shift time=3 heads=1", each("head_dim", [3, 4]), OUTS],
    ["causal_conv time=40 channels=4 state_out", each("width", [3, 4, 15, 16]), ORDERS, OUTS],
    ["rms_norm time=2 groups=1", each("width", [3, 4]), each("weight", TYPES), OUTS],
    ["linear outputs=4", each("inputs", [3, 4]), each("time", [1, 2, 17, 128])],
]


def variants(log, whole):
    """A kernel with one option's value, or with `whole` with all of them."""
    found = set()
    for kernel, options in re.findall(r"opencl kernel: (\w+) \((.*)\)", log):
        found |= {(kernel, option) for option in ([options] if whole else ["", *options.split()])}
    return found


def run(command, **settings):
    environment = {**os.environ, "LINREC_LOG": "1", "LINREC_TEST_BACKENDS": "opencl", **settings}
    return subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def survey(pool, plain, whole):
    """The variants of each problem of the grid."""
    fake = {"LD_PRELOAD": str(BUILD / "liblinrec_fakes.so")}
    fake |= {"LINREC_CACHE_DIR": os.devnull} | ({"FAKE_PLAIN_GPU": "1"} if plain else {})
    problems = [
        " ".join([op, *words]) for op, *axes in GRID for words in itertools.product(TYPES, *axes)
    ]
    logs = pool.map(lambda p: run([BUILD / "linrec_tests", "--words", p], **fake), problems)
    return {p: variants(log.stdout, whole) for p, log in zip(problems, logs, strict=True)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plain", action="store_true", help="for a GPU without sub-groups")
    parser.add_argument("--whole", action="store_true", help="every combination of the options")
    parser.add_argument("--logs", type=Path, help="a folder of earlier logs")
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()
    pool = ThreadPoolExecutor(os.cpu_count())

    reaches = survey(pool, options.plain, options.whole)
    wanted = set().union(*reaches.values())
    sources = "".join(path.read_text() for path in ROOT.glob("backend_opencl/*/*.cl"))
    kernels = set(re.findall(r"^(?:\w+_KERNEL|kernel)\b.*\s*void (\w+)\(", sources, re.MULTILINE))
    if kernels != {kernel for kernel, _ in wanted}:
        sys.exit(f"The grid and the sources differ in {kernels ^ {k for k, _ in wanted}}")

    logs = "".join(path.read_text() for path in options.logs.iterdir()) if options.logs else ""
    missing, chosen = wanted - variants(logs, options.whole), []
    while missing:
        chosen.append(max(reaches, key=lambda problem: len(reaches[problem] & missing)))
        missing -= reaches[chosen[-1]]
    runs = list(pool.map(lambda problem: run([*options.command, problem]), chosen))
    failures = [f"{done.args[-1]}\n{done.stdout}" for done in runs if done.returncode]
    missing = wanted - variants(logs + "".join(done.stdout for done in runs), options.whole)
    if failures or missing:
        sys.exit("\n".join([*failures, f"Not reached: {sorted(missing)}"]))
    print(
        f"{len(kernels)} kernels in {len(wanted)} variants; that took {len(chosen)} more problems"
    )


if __name__ == "__main__":
    main()
