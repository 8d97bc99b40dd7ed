"""A prepared function gives what running it would, whatever has changed since it was recorded."""

import pytest
import torch

import linrec
from linrec._torch_prepared import prepared


def layer(between=lambda x: x, after=lambda x: x):
    """A function of two ops, the same when prepared, and a list that counts the runs."""
    runs = []

    def function(x, weight, state_in, state_out, eps):
        runs.append(None)
        x, gate = x.chunk(2, 2)
        y = linrec.causal_conv(x=x, weight=weight, state_in=state_in, state_out=state_out)
        y = linrec.rms_norm(x=between(y).unsqueeze(2), gate=gate.unsqueeze(2), eps=eps)
        return (after(y.squeeze(2)),)

    return function, prepared(function), runs


def check(function, repeated, device, time=3, eps=1e-5, in_place=True, arrange=lambda x: x):
    x, weight, state, other = (
        torch.randn(shape, device=device) for shape in [(2, time, 16), (8, 4), (2, 8, 3), (2, 8, 3)]
    )
    results = []
    for run in function, repeated:
        state_in = state.clone()
        state_out = state_in if in_place else other.clone()
        version = state_out._version
        with torch.no_grad():
            given = {"state_in": state_in, "state_out": state_out, "eps": eps}
            (out,) = run(x=arrange(x), weight=weight, **given)
        assert state_out._version > version
        results.append((out, state_in, state_out))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_later_calls_do_not_run_the_function(device):
    function, repeated, runs = layer()
    for _ in range(3):
        check(function, repeated, device)
    assert len(runs) == 3 + 1


@pytest.mark.parametrize(
    "change",
    [
        {"time": 5},
        {"eps": 1.0},
        {"in_place": False},
        {"arrange": lambda x: x.mT.contiguous().mT},
        {"arrange": lambda x: x.bfloat16()},
        {"arrange": lambda x: x._neg_view()},
    ],
)
def test_a_change_is_noticed(device, change):
    function, repeated, _ = layer()
    for options in {}, change, change, {}:
        check(function, repeated, device, **options)


@pytest.mark.parametrize("where", ["between", "after"])
def test_a_function_that_computes_in_pytorch_always_runs(device, where):
    function, repeated, runs = layer(**{where: lambda x: x + 1})
    for _ in range(3):
        check(function, repeated, device)
    assert len(runs) == 3 + 3


def test_a_repeated_call_is_validated(device):
    function, repeated, _ = layer()
    check(function, repeated, device, in_place=False)
    x, weight = torch.randn(2, 3, 16, device=device), torch.randn(8, 4, device=device)
    pool = torch.zeros(3, 8, 3, device=device)
    with torch.no_grad(), pytest.raises(linrec.ArgumentError, match="overlaps"):
        repeated(x=x, weight=weight, state_in=pool[:2], state_out=pool[1:], eps=1e-5)
