"""Case files as the safetensors package saves them, in each type, give the command one result."""

import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import linrec
from formulas import close, exact, problem

COMMAND = Path(linrec._native.__file__).parents[2] / "linrec"


@pytest.mark.skipif(not COMMAND.is_file(), reason="the package is not in a build folder")
def test_every_type_gives_the_same_file(tmp_path, monkeypatch):
    monkeypatch.setenv("LINREC_BACKEND", "cpu")
    given = problem("causal_conv", batch=1, rows=1)
    options = {name: str(value) for name, value in given.items() if not torch.is_tensor(value)}
    # Multiples of 1/16, which every type holds.
    floats = {name: (t * 16).round() / 16 for name, t in given.items() if name not in options}
    offsets = torch.tensor([0, given["x"].shape[1]])
    case, results = tmp_path / "case.safetensors", set()
    types = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
    for turn in range(len(types)):  # the package orders tensors by type, so each turn has its own
        tensors = {name: t.to(types[(turn + i) % 4]) for i, (name, t) in enumerate(floats.items())}
        tensors["seq_offsets"] = offsets.int() if turn % 2 else offsets
        save_file(tensors, case, {"op": "causal_conv", "format": "pt" + " " * turn, **options})
        subprocess.run([COMMAND, "run", case, "-o", tmp_path / "out"], check=True)
        results.add((tmp_path / "out").read_bytes())
    assert len(results) == 1
    close(load_file(tmp_path / "out")["out"], exact("causal_conv", **given | floats)[0])


@pytest.mark.skipif(not COMMAND.is_file(), reason="the package is not in a build folder")
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_quantised_weights_stay_quantised(tmp_path, monkeypatch, dtype):
    monkeypatch.setenv("LINREC_BACKEND", "cpu")
    torch.manual_seed(0)
    x, scale = torch.randn(1, 3, 40), torch.rand(6, 1)
    weight = (torch.randn(6, 40) * 20).to(dtype)
    options = {"op": "linear", "scale_rows": "1"}
    save_file({"x": x, "weight": weight, "weight_scale": scale}, tmp_path / "in", options)
    subprocess.run([COMMAND, "run", tmp_path / "in", "-o", tmp_path / "out"], check=True)
    close(load_file(tmp_path / "out")["out"], x.double() @ (weight.double() * scale).T)
