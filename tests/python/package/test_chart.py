"""tools/chart.py."""

import importlib
import json
import sys
from pathlib import Path

import pytest


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "tools")
    return importlib.import_module("chart")


def line(us, **fields):
    row = {"case": "norm", "pass": "forward", "backend": "cpu", "device": "avx2", "floor_us": 2}
    return json.dumps({**row, "us": us, **fields})


def run(script, monkeypatch, folder, text):
    (folder / "results").write_text(text, encoding="utf-8")
    monkeypatch.setattr(sys, "argv", ["chart.py", str(folder / "results"), str(folder / "a.svg")])
    return script.main()


def test_bars_are_medians_over_the_floor(script):
    lines = [line(3), line(90), line(5), line(8, **{"pass": "train"}), line(7, change="f16")]
    cpu, cuda = script.draw(script.read_panels([*lines, line(6, backend="cuda")])).axes
    names = [label.get_text() for label in cpu.get_yticklabels()]
    assert names == ["norm", "norm, train", "norm f16"]
    assert [bar.get_width() for bar in cpu.patches] == [2.5, 4, 3.5]
    assert (cuda.get_title(), cuda.patches[0].get_width()) == ("cuda: avx2", 3)


def test_results_as_windows_saves_them(script, monkeypatch, tmp_path):
    assert run(script, monkeypatch, tmp_path, f"\ufeff{line(15)}\r\n\r\n") == 0
    assert ">7.5<" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "no results"), (f"{line(1)}\ncase pass", "line 2"), ("{}", "backend"), ("[]", "line 1")],
)
def test_bad_results_are_named(script, monkeypatch, tmp_path, capsys, text, cause):
    assert run(script, monkeypatch, tmp_path, text) == 1
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "a.svg").exists()
