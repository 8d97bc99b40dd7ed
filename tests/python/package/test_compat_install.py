"""`linrec.compat.install`, as code that cannot be edited meets it."""

import importlib
import importlib.metadata
import importlib.util
import pickle
import subprocess
import sys

import pytest

import linrec.compat
import originals
from linrec import ArgumentError
from linrec.compat import _paths, mamba_ssm

FORMER_PATHS = [
    "mamba_ssm.ops.triton.layernorm",
    "fla.modules.conv",
    "fla.modules.convolution",
    "fla.modules.fused_norm_gate",
    "fla.modules.layernorm",
]


def python(code):
    subprocess.run([sys.executable, "-c", code], check=True)


def test_nothing_happens_unasked_and_pytorch_waits():
    python("""
import importlib.util, sys
before = list(sys.meta_path)
import linrec.compat
assert sys.meta_path == before
linrec.compat.install(shadow=True)
assert importlib.util.find_spec("mamba_ssm") and "torch" not in sys.modules
""")


def test_every_path_is_the_original_s():
    assert linrec.compat.install(shadow=True) == ["causal_conv1d", "fla", "mamba_ssm"]
    for package, row in _paths.PACKAGES.items():
        for path, entries in row.modules.items():
            module = importlib.import_module(f"{package}.{path}".rstrip("."))
            stem = originals.folder() / module.__name__.replace(".", "/")
            exists = stem.is_dir() or stem.with_suffix(".py").is_file()
            assert exists != (module.__name__ in FORMER_PATHS), module.__name__
            assert all(callable(getattr(module, e.split("=")[0])) for e in entries.split())


def test_imports_as_models_write_them():
    linrec.compat.install(shadow=True)
    import mamba_ssm as theirs
    from mamba_ssm import Mamba
    from mamba_ssm.ops.triton.layernorm_gated import RMSNorm

    assert (Mamba, RMSNorm) == (mamba_ssm.Mamba, mamba_ssm.RMSNormGated)
    assert theirs.modules.block.Block is mamba_ssm.Block
    assert type(pickle.loads(pickle.dumps(Mamba(8)))) is Mamba


def test_looking_for_a_package_and_its_version():
    linrec.compat.install(shadow=True)
    for package, distribution, version in [
        ("mamba_ssm", "Mamba_SSM", "2.3.2"),
        ("causal_conv1d", "causal-conv1d", "1.7.0"),
        ("fla", "flash-linear-attention", "0.6.2"),
    ]:
        assert importlib.util.find_spec(package)
        assert importlib.metadata.version(distribution) == version
        assert importlib.import_module(package).__version__ == version
        assert importlib.util.find_spec(package)
    assert "fla-core" in importlib.metadata.packages_distributions()["fla"]
    assert importlib.util.find_spec("fla.ops.hgrn") is None


@pytest.mark.parametrize(
    "statement, name",
    [
        ("from mamba_ssm import Mamba3", "mamba_ssm.Mamba3"),
        ("from mamba_ssm.ops.triton.layer_norm import LayerNormFn", "layer_norm.LayerNormFn"),
        ("import fla.models.gla", "fla.models"),
        ("from fla.ops.gla import fused_chunk_gla", "fla.ops.gla.fused_chunk_gla"),
    ],
)
def test_what_is_missing_says_so(statement, name):
    linrec.compat.install(shadow=True)
    with pytest.raises(ImportError, match=f"linrec.compat stands in for .* lacks .*{name}"):
        exec(statement)
    assert not hasattr(importlib.import_module("mamba_ssm"), "Mamba3")


@pytest.mark.parametrize("imported", [False, True])
def test_a_real_installation_is_shadowed_only_when_told(imported, tmp_path, monkeypatch):
    (tmp_path / "mamba_ssm.py").write_text("__version__ = 'real'")
    monkeypatch.syspath_prepend(tmp_path)
    if imported:
        importlib.import_module("mamba_ssm")
    with pytest.warns(UserWarning, match="mamba_ssm is installed"):
        assert linrec.compat.install("mamba_ssm") == []
    assert importlib.import_module("mamba_ssm").__version__ == "real"
    assert linrec.compat.install(" Mamba-SSM", shadow=True) == ["mamba_ssm"]
    assert linrec.compat.install("mamba_ssm") == ["mamba_ssm"]
    assert importlib.import_module("mamba_ssm").Mamba is mamba_ssm.Mamba
    linrec.compat.uninstall()
    assert importlib.import_module("mamba_ssm").__version__ == "real"
    del sys.modules["mamba_ssm"]


def test_an_unknown_package_installs_nothing():
    before = list(sys.meta_path)
    with pytest.raises(ArgumentError, match="'triton' is not one of"):
        linrec.compat.install("fla", "triton")
    assert sys.meta_path == before


def test_transformers_works_beside_it():
    python("""
import torch, linrec.compat
linrec.compat.install(shadow=True)
from transformers import Mamba2Config, Mamba2Model
sizes = dict(hidden_size=16, num_heads=4, head_dim=8, n_groups=1, state_size=4, vocab_size=9)
model, ids = Mamba2Model(Mamba2Config(**sizes, num_hidden_layers=1)).eval(), torch.arange(9)[None]
want = model(ids)[0]
linrec.patch_transformers(model)
torch.testing.assert_close(model(ids)[0], want)
assert linrec.report_transformers(model)[0].on_linrec
""")
