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
KEYED = "keyed key_heads=1 heads=1"
SHARD = ["norm_ranks=2 squares out=f32"]


def each(name, values):
    return [f"{name}={value}" for value in values]


GRID = [
    ["gated_delta qk_l2norm packed=9+1 key_heads=1 heads=1 value_dim=4", each("key_dim", KEYS)],
    ["ssd z packed=9+1 groups=1 heads=1 head_dim=4", each("state_dim", KEYS)],
    ["gated_delta packed=9+1 drafts=2 key_heads=1 heads=1 value_dim=4", each("key_dim", KEYS)],
    ["ssd z packed=9+1 drafts=2 groups=1 heads=1 head_dim=4", each("state_dim", KEYS)],
    [f"gated_delta {KEYED} qk_l2norm packed=9+1 value_dim=4", each("key_dim", KEYS)],
    [f"gated_linear {KEYED} a b packed=9+1 drafts=2 value_dim=4", each("key_dim", KEYS)],
    ["causal_conv time=2 channels=4 width=4 drafts=2"],
    ["gated_delta time=300 key_heads=1 heads=1 key_dim=4 value_dim=4"],
    ["ssd time=300 groups=1 heads=1 head_dim=4 state_dim=4"],
    ["ssd packed=9+140x0 shuffled groups=1 heads=8 head_dim=4 state_dim=4"],
    ["selective_scan time=200 channels=2 groups=1 state_dim=1"],
    ["wkv4 time=200 channels=2"],
    ["token_shift time=3 heads=1", each("head_dim", [3, 4]), OUTS],
    ["causal_conv time=40 channels=4 state_out", each("width", [3, 4, 15, 16]), ORDERS, OUTS],
    ["rms_norm time=2 groups=1", each("width", [3, 4]), each("weight", TYPES), OUTS],
    ["rms_norm time=2 groups=1 width=4 gate gate_sigmoid"],
    ["linear outputs=4", each("inputs", [3, 4]), each("time", [1, 2, 17, 128])],
    ["linear outputs=4 inputs=16", each("weight", ["f8_e4m3", "i8"]), each("time", [1, 2, 17])],
    ["mamba2 time=1 model_dim=4 heads=1 head_dim=4 groups=1 state_dim=4 width=4", SHARD],
]
TILE_GRID = [
    [
        "gated_delta time=9 key_heads=1 heads=1",
        each("key_dim", [4, 68]),
        each("value_dim", [4, 68]),
    ],
    ["ssd time=9 groups=1 heads=1", each("state_dim", [4, 68]), each("head_dim", [4, 68])],
    [f"gated_delta {KEYED} time=9 value_dim=4", each("key_dim", [4, 68])],
    [f"gated_linear {KEYED} time=9 value_dim=4", ["", "a b"], each("key_dim", [4, 68])],
    ["linear time=17 inputs=4 outputs=4"],
]
IN_BOTH_GRIDS = {"keyed_intra", "keyed_pass", "keyed_gradients"}


def variants(log, options):
    """A kernel with one option's value, or with --whole with all of them."""
    found = set()
    for kernel, given in re.findall(r"opencl kernel: (\w+) \((.*)\)", log):
        words = [word for word in given.split() if not re.match("-DTILE_|-cl-", word)]
        if bool(re.search("TILE_BODY|TILE_TYPE=3", given)) == options.tiles:
            found |= {(kernel, w) for w in ([" ".join(words)] if options.whole else ["", *words])}
    return found


def run(command, **settings):
    environment = {**os.environ, "LINREC_LOG": "1", "LINREC_TEST_BACKENDS": "opencl", **settings}
    return subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def survey(pool, options):
    """The variants of each problem of the grid."""
    fake = {"LD_PRELOAD": f"{BUILD}/liblinrec_faked.so {BUILD}/liblinrec_fakes.so"}
    fake |= {"LINREC_CACHE_DIR": os.devnull, "LINREC_OPENCL_TILES": "auto"}
    fake |= {"FAKE_PLAIN_GPU": "1"} if options.plain else {}
    fake |= {"FAKE_MATRIX_UNITS": "1"} if options.tiles else {}
    grid, types = (TILE_GRID, ["bf16"]) if options.tiles else (GRID, TYPES)
    problems = [
        " ".join([op, *words]) for op, *axes in grid for words in itertools.product(types, *axes)
    ]
    too_large = [f"_dim={keys}" for keys in KEYS if keys > options.most_keys]
    problems = [problem for problem in problems if not problem.endswith(tuple(too_large))]
    logs = pool.map(lambda p: run([BUILD / "linrec_tests", "--words", p], **fake), problems)
    return {p: variants(log.stdout, options) for p, log in zip(problems, logs, strict=True)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plain", action="store_true", help="for a GPU without sub-groups")
    parser.add_argument("--tiles", action="store_true", help="the kernels on matrix units")
    parser.add_argument("--whole", action="store_true", help="every combination of the options")
    parser.add_argument("--most-keys", type=int, default=max(KEYS), help="leave out larger states")
    parser.add_argument("--logs", type=Path, help="a folder of earlier logs")
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()
    pool = ThreadPoolExecutor(os.cpu_count())

    reaches = survey(pool, options)
    wanted = set().union(*reaches.values())
    sources = "".join(path.read_text() for path in ROOT.glob("backend_opencl/*/*.cl"))
    kernels = set(re.findall(r"^(?:\w+_KERNEL|kernel)\b.*\s*void (\w+)\(", sources, re.MULTILINE))
    kernels = {kernel for kernel in kernels if ("tiles" in kernel) == options.tiles}
    kernels |= IN_BOTH_GRIDS
    kernels -= {"linear_shuffles" if options.plain else "linear_blocks"}
    if kernels != {kernel for kernel, _ in wanted}:
        sys.exit(f"The grid and the sources differ in {kernels ^ {k for k, _ in wanted}}")

    logs = "".join(path.read_text() for path in options.logs.iterdir()) if options.logs else ""
    missing, chosen = wanted - variants(logs, options), []
    while missing:
        chosen.append(max(reaches, key=lambda problem: len(reaches[problem] & missing)))
        missing -= reaches[chosen[-1]]
    runs = list(pool.map(lambda problem: run([*options.command, problem]), chosen))
    failures = [f"{done.args[-1]}\n{done.stdout}" for done in runs if done.returncode]
    missing = wanted - variants(logs + "".join(done.stdout for done in runs), options)
    if failures or missing:
        sys.exit("\n".join([*failures, f"Not reached: {sorted(missing)}"]))
    print(
        f"{len(kernels)} kernels in {len(wanted)} variants; that took {len(chosen)} more problems"
    )


if __name__ == "__main__":
    main()
