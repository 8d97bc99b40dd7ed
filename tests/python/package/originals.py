"""The Python of mamba_ssm, causal-conv1d and fla, as the judge of linrec's stand-ins.

pip fetches them into build/ without their kernels. They cannot be imported like that, so their
functions and classes are compiled one file at a time, without imports and decorators, and each
kernel's name is given to the package's own reference function.
"""

import ast
import functools
import math
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import einops
import torch

RELEASES = [
    "mamba-ssm==2.3.2.post1",
    "causal-conv1d==1.7.0",
    "fla-core==0.6.2",
    "flash-linear-attention==0.6.2",
]


@functools.cache
def folder():
    target = Path(__file__).parents[3] / "build/originals" / "+".join(RELEASES)
    if not target.exists():
        switches = {
            f"{package}_{switch}": "TRUE"
            for package in ("MAMBA", "CAUSAL_CONV1D")
            for switch in ("FORCE_BUILD", "SKIP_CUDA_BUILD")
        }
        options = ["--quiet", "--no-deps", "--no-compile", "--no-build-isolation", "--target"]
        command = [sys.executable, "-m", "pip", "install", *options, target, *RELEASES]
        subprocess.run(command, env=os.environ | switches, check=True)
    return target


class _Bare(ast.NodeTransformer):
    def visit_ImportFrom(self, node):
        return ast.copy_location(ast.Pass(), node)

    def visit_FunctionDef(self, node):
        node.decorator_list = [d for d in node.decorator_list if ast.unparse(d) == "staticmethod"]
        return self.generic_visit(node)


def load(path, **names):
    """The definitions of one file. `names` are its imports, and replace its own definitions."""
    tree = ast.parse((folder() / path).read_text("utf-8"))
    tree.body = [n for n in tree.body if isinstance(n, ast.FunctionDef | ast.ClassDef)]
    tree.body = [n for n in tree.body if n.name not in names]
    space = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, "math": math}
    space |= {"rearrange": einops.rearrange, "repeat": einops.repeat, "__name__": path, **names}
    lazy_annotations = __import__("__future__").annotations.compiler_flag
    exec(compile(_Bare().visit(tree), path, "exec", lazy_annotations), space)
    return SimpleNamespace(**space)


@functools.cache
def mamba_ssm():
    """The layers on their slow paths, and the reference functions."""
    amp = {"custom_fwd": None, "custom_bwd": None}
    scan = load("mamba_ssm/ops/selective_scan_interface.py", **amp).selective_scan_ref
    gated_ref = load("mamba_ssm/ops/triton/layernorm_gated.py").rms_norm_ref
    gated = load("mamba_ssm/ops/triton/layernorm_gated.py", rmsnorm_fn=gated_ref)
    refs = load("mamba_ssm/ops/triton/layer_norm.py")

    def layer_norm_fn(*tensors, residual_in_fp32=False, is_rms_norm=False, **options):
        return (refs.rms_norm_ref if is_rms_norm else refs.layer_norm_ref)(*tensors, **options)

    rms_norm_fn = functools.partial(layer_norm_fn, is_rms_norm=True)
    plain = load("mamba_ssm/ops/triton/layer_norm.py", rms_norm_fn=rms_norm_fn)
    ssd = load("mamba_ssm/ops/triton/ssd_combined.py", selective_scan_fn=scan).ssd_selective_scan

    def chunk_scan(*tensors, D, z, dt_bias, dt_softplus, dt_limit=(0.0, math.inf), **unused):
        return ssd(*tensors, D, z, dt_bias, dt_softplus, dt_limit)

    slow = {"causal_conv1d_fn": None, "causal_conv1d_update": None}
    first = load(
        "mamba_ssm/modules/mamba_simple.py",
        **slow,
        selective_state_update=None,
        selective_scan_fn=scan,
    )
    update = load("mamba_ssm/ops/triton/selective_state_update.py").selective_state_update_ref
    second = load(
        "mamba_ssm/modules/mamba2.py",
        **slow,
        selective_state_update=update,
        mamba_chunk_scan_combined=chunk_scan,
        RMSNormGated=gated.RMSNorm,
        PyTorchModelHubMixin=type("Mixin", (), {}),
    )
    norms = {"RMSNorm": plain.RMSNorm, "layer_norm_fn": layer_norm_fn}
    return SimpleNamespace(
        **norms,
        Mamba=first.Mamba,
        Mamba2=second.Mamba2,
        Block=load("mamba_ssm/modules/block.py", **norms).Block,
        RMSNormGated=gated.RMSNorm,
        rmsnorm_fn=gated_ref,
        rms_norm_fn=rms_norm_fn,
        references=refs,
    )
