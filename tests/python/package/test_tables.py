"""tools/tables.py."""

import importlib
import json
import sys
from pathlib import Path

import pytest

PAGE = "Before\n<!-- cpu -->\nold\n<!-- end -->\n<!-- cuda -->\nkept\n<!-- end -->\n"


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "tools")
    results, page = tmp_path / "results", tmp_path / "page.md"
    monkeypatch.setattr(sys, "argv", ["tables.py", str(results), str(page)])

    def run(text):
        results.write_text(text, encoding="utf-8")
        page.write_text(PAGE)
        return importlib.import_module("tables").main(), page.read_text(encoding="utf-8")

    return run


def line(us, **fields):
    row = {"case": "norm", "pass": "forward", "backend": "cpu", "device": "avx2", "floor_us": 2}
    return json.dumps({**row, "us": us, **fields})


@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n\r\n")])
def test_cells_are_medians(run, start, end):
    lines = [line(3), line(90), line(5), line(800.4, **{"pass": "train"}), line(7, change="f16")]
    status, page = run(start + end.join(lines))
    assert status == 0 and "old" not in page and page.startswith("Before\n<!-- cpu -->\navx2:")
    assert page.endswith("|norm|5.0|2.0|800|\n|norm f16|7.0|2.0||\n" + PAGE.partition("old\n")[2])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no results"),
        (f"{line(1)}\ncase pass", "line 2"),
        ("{}", "backend"),
        ("[]", "line 1"),
        (f"{line(1)}\n{line(1, device='neon')}", "neon"),
        (f"{line(1)}\n{line(1, backend='opencl')}", "no place for opencl"),
    ],
)
def test_bad_results_are_named(run, capsys, text, cause):
    assert run(text) == (1, PAGE)
    assert cause in capsys.readouterr().err
