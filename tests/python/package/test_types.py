"""What a type checker makes of the ops."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import linrec
from linrec import _schema

PACKAGE = Path(linrec.ops.__file__).resolve().parent
PROGRAM = """
from typing import Any
from typing_extensions import assert_type
import numpy as np, torch, linrec
from numpy.typing import NDArray

t, p, n, flag = torch.ones(1), torch.nn.Parameter(), np.ones(1, np.float32), bool(input())
assert_type(linrec.causal_conv(x=t, weight=p), torch.Tensor)
assert_type(linrec.rms_norm(x=p), torch.Tensor)
assert_type(linrec.linear(x=n, weight=n), NDArray[Any])
pair = linrec.gated_delta(q=n, k=n, v=n, beta=n, return_state=True)
assert_type(pair, tuple[NDArray[Any], NDArray[Any]])
either = linrec.token_shift(x=t, prev_weight=t, curr_weight=t, return_state=flag)
assert_type(either, torch.Tensor | tuple[torch.Tensor, torch.Tensor])
linrec.causal_conv(x=t)  # type: ignore[call-overload]
linrec.causal_conv(x=t, weight=t, dilation=2)  # type: ignore[call-overload]
"""


def test_results_have_the_type_of_the_first_argument(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", tmp_path / "program.py"]
    done = subprocess.run(command, cwd=PACKAGE.parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("name", [name for name, op in _schema.OPS.items() if op.states_out])
def test_overloads_take_every_keyword(name):
    stub = ast.parse((PACKAGE / "_keywords.pyi").read_text())
    classes = {node.name: node for node in stub.body if isinstance(node, ast.ClassDef)}
    node, typed = classes[name.title().replace("_", "")], set()
    while node:
        typed |= {line.target.id for line in node.body}
        node = classes.get(node.bases[0].id)
    _, *keywords = inspect.signature(getattr(linrec, name)).parameters
    assert typed == set(keywords) - {"return_state"}
