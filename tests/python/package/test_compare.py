"""tools/compare.py, with transformers for its peer."""

import dataclasses
import importlib
import sys
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[3] / "tools"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)
    monkeypatch.setenv("FLA_FLASH_QLA", "0")
    module = importlib.import_module("compare")
    monkeypatch.setattr(module, "host_microseconds", lambda work: 1.0)
    return module


def run(script, monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["compare.py", *words])
    return script.main()


@pytest.mark.parametrize(("words", "cases"), [([], 6), (["--train"], 4)])
def test_transformers_agrees(script, monkeypatch, capsys, words, cases):
    assert run(script, monkeypatch, "CPU", "--tokens", "9", *words) == 0
    assert capsys.readouterr().out.count("  agrees") == cases


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        (lambda out: out * 1.001, "DISAGREES"),
        (lambda out: out * float("nan"), "DISAGREES"),
        (lambda out: out.no_such_kernel, "FAILED: AttributeError"),
    ],
)
def test_a_wrong_peer_is_named(script, capsys, change, verdict):
    case = script.CASES["cpu-conv"]
    own = case.family.entries[0]
    peer = dataclasses.replace(own, bind=lambda *given: lambda: [change(own.bind(*given)()[0])])
    family = dataclasses.replace(case.family, entries=[own, peer])
    assert not script.compare("conv", dataclasses.replace(case, family=family), "cpu", 9, False)
    assert verdict in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--tokens", "0"], "--tokens is 0"),
        (["--case", "gdn"], "invalid choice: 'gdn'"),
        (["--case", "cpu-ssd-decode", "--train"], "decode steps do not train"),
    ],
)
def test_bad_options_are_refused(script, monkeypatch, capsys, words, cause):
    with pytest.raises(SystemExit, match="2"):
        run(script, monkeypatch, "cpu", *words)
    assert cause in capsys.readouterr().err
