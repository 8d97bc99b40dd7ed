"""pip's way: a wheel from the last commit, installed away from the checkout with only NumPy."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import linrec

ROOT = Path(__file__).parents[3]
PROGRAM = """
import importlib.util, linrec, numpy as np
assert not importlib.util.find_spec("torch") and "site-packages" in linrec.__file__
x, half = np.float32([2, 4]).reshape(1, 2, 1, 1), np.full((1, 2, 1), 0.5, "f")
print(linrec.token_shift(x=x, prev_weight=half, curr_weight=half).ravel())
"""


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_wheel(tmp_path):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    environment["PATH"] = f"{tmp_path}/venv/bin:{environment['PATH']}"

    def output(*command):
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    quickly = ["-Ccmake.build-type=Debug", "-Ccmake.define.LINREC_CUDA=OFF"]
    quickly += ["-Ccmake.define.LINREC_CPU_ISAS=generic"]
    output(sys.executable, "-m", "pip", "wheel", "--no-deps", *quickly, f"git+{ROOT.as_uri()}")
    (wheel,) = tmp_path.glob(f"linrec-{linrec.__version__}-cp310-abi3-*.whl")
    names = [Path(name).name for name in zipfile.ZipFile(wheel).namelist()]
    libraries = sorted(name for name in names if ".so" in name or name.endswith(".a"))
    assert libraries == ["_native.abi3.so", "liblinrec.so.0"]
    assert {"py.typed", "_native.pyi", "LICENSE"} <= set(names)

    # The system's Python, which need not be the version that built the wheel.
    output("/usr/bin/python3", "-m", "venv", "venv")
    output("venv/bin/pip", "install", wheel)
    assert output("python", "-c", PROGRAM) == "[1. 3.]\n"
    assert output("linrec", "--version") == f"linrec {linrec.__version__}\n"
    assert "cpu" in output("linrec", "devices")
    extension = next(tmp_path.glob("venv/lib/*/site-packages/linrec/_native.abi3.so"))
    assert "libpython" not in output("ldd", extension)
