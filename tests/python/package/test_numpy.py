"""The ops on NumPy's arrays: signatures, results, outputs, backends and refusals."""

import inspect
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import linrec
from formulas import TRAINED, close, exact, problem
from linrec import _schema, ops


def arrays(name, **sizes):
    return {k: v.numpy() if torch.is_tensor(v) else v for k, v in problem(name, **sizes).items()}


@pytest.mark.parametrize("op", _schema.OPS.values(), ids=_schema.OPS)
def test_function_has_the_fields_of_the_descriptor(op, monkeypatch):
    function, names = getattr(linrec, op.name), [field.name for field in op.fields]
    parameters = inspect.signature(function).parameters
    assert list(parameters) == names + ["return_state"] * bool(op.states_out) + ["out_dtype"]
    assert all(p.kind == p.KEYWORD_ONLY for p in parameters.values())
    for i in op.inputs:
        required = parameters[names[i]].default is inspect.Parameter.empty
        assert required == (not op.fields[i].role & _schema.OPTIONAL)
        assert names[i] in function.__doc__ + ops.__doc__
    monkeypatch.setattr(ops, "_call", lambda name, values, *rest: (name, values))
    assert function(**{name: name for name in names}) == (op.name, names)


@pytest.mark.parametrize("name", TRAINED)
def test_matches_the_formula(name):
    given = arrays(name)
    want, state = exact(name, **{k: torch.tensor(v) if isinstance(v, np.ndarray) else v
                                 for k, v in given.items()})  # fmt: skip
    out = getattr(linrec, name)(**given)
    assert type(out) is np.ndarray and out.dtype == np.float32
    close(torch.tensor(out), want)
    if state is not None:
        close(torch.tensor(getattr(linrec, name)(**given, return_state=True)[1]), state)


def test_linear():
    x, weight = np.float16([[[1, 2]]]), np.float16([[1, 0], [1, 1], [0, 2]])
    out = linrec.linear(x=x, weight=weight, bias=np.float32([0, 0, 0.5]), out_dtype=np.float32)
    assert out.dtype == np.float32 and out.tolist() == [[[1, 3, 4.5]]]


def test_views_are_read_and_written_in_place():
    given = arrays("causal_conv")
    want, state = linrec.causal_conv(**given, return_state=True)
    wide = np.full((2, 11, 12), 7, np.float32)
    given["x"] = np.asfortranarray(given["x"])
    out = wide[..., ::2]
    result = linrec.causal_conv(**given, out=out, state_out=given["state_in"], return_state=True)
    assert result[0] is out and result[1] is given["state_in"]
    assert (out == want).all() and (result[1] == state).all() and (wide[..., 1::2] == 7).all()


def test_reversed_and_broadcast_inputs():
    x = np.arange(12, dtype=np.float32).reshape(1, 3, 2, 2)[:, ::-1]
    one = np.broadcast_to(np.float32(1), (1, 3, 2))
    assert (linrec.token_shift(x=x, prev_weight=0 * one, curr_weight=one) == x).all()


def test_result_keeps_time_adjacent():
    given = arrays("causal_conv")
    given["x"] = np.ascontiguousarray(given["x"].swapaxes(1, 2)).swapaxes(1, 2)
    assert linrec.causal_conv(**given).swapaxes(1, 2).flags.c_contiguous


def test_allocated_pool_is_zero_where_nothing_is_stored():
    given = arrays("token_shift", rows=4)
    slots = np.array([3, -1])
    _, pool = linrec.token_shift(**given, slots_in=slots, slots_out=slots, return_state=True)
    assert (pool[3] == given["x"][0, -1]).all() and not pool[:3].any()


def test_no_tokens():
    given = arrays("ssd", time=0)
    out, state = linrec.ssd(**given, return_state=True)
    assert out.shape == (2, 0, 4, 6) and (state == given["state_in"]).all()


def read_only(shape):
    array = np.zeros(shape, np.float32)
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "change, words",
    [
        ({"A": np.zeros(5, np.float32)}, "ssd: .*A"),
        ({"A": np.zeros(4)}, r"A \(float64\).*float32"),
        ({"A": np.zeros(4, ">f4")}, r"A \(>f4\).*native byte"),
        ({"A": np.zeros((1,) * 7, np.float32)}, "A .*rank"),
        ({"A": [0.0] * 4}, "A is a list"),
        ({"A": None}, "A is"),
        ({"x": None}, "x is"),
        ({"out": read_only((2, 11, 4, 6))}, "out .*read-?only"),
        ({"out_dtype": np.float16}, "out is float32 or"),
        ({"algorithm": "fast"}, "algorithm is 'fast'.*auto, recurrent, chunked"),
        ({"dt_softplus": "no"}, "dt_softplus is 'no'.*True or False"),
        ({"dt_max": "1"}, "dt_max is '1'.*number"),
        ({"dt_min": float("nan")}, "dt_min"),
    ],
)
def test_refusal_names_the_cause_and_writes_nothing(change, words):
    given = arrays("ssd")
    before = given["state_in"].copy()
    with pytest.raises(linrec.ArgumentError, match=words):
        linrec.ssd(**{**given, **change}, state_out=given["state_in"])
    assert (given["state_in"] == before).all()


def test_read_only_inputs():
    given = arrays("causal_conv")
    want = linrec.causal_conv(**given)
    given["weight"] = np.frombuffer(given["weight"].tobytes(), "f").reshape(6, 4)
    given["bias"] = np.broadcast_to(given["bias"], (6,))
    assert (linrec.causal_conv(**given) == want).all()


class Exporter:
    """An array of another library, which passes on the keywords in `heeds` and imposes others."""

    def __init__(self, array, heeds=("max_version", "copy"), **imposed):
        self.array, self.dtype, self.heeds, self.imposed = array, array.dtype, heeds, imposed

    def __dlpack__(self, **keywords):
        if "copy" in self.heeds and self.imposed.get("copy") and keywords.get("copy") is False:
            raise BufferError("it needs a copy")
        heeded = {name: value for name, value in keywords.items() if name in self.heeds}
        return self.array.__dlpack__(**heeded | self.imposed)


def test_other_libraries_arrays_are_read_and_written_in_place():
    given = arrays("rms_norm")
    want, out = linrec.rms_norm(**given), np.zeros_like(given["x"])
    linrec.rms_norm(**given | {"x": Exporter(given["x"])}, out=Exporter(out))
    assert (out == want).all()


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="no DLPack 1.0")
@pytest.mark.parametrize("heeds", [("max_version",), ("copy",)])
def test_copied_array_is_an_input_but_no_output(heeds):
    given = arrays("rms_norm")
    copied = Exporter(given["x"], heeds, copy=True)
    assert (linrec.rms_norm(**given | {"x": copied}) == linrec.rms_norm(**given)).all()
    with pytest.raises(linrec.ArgumentError, match="out .*a copy"):
        linrec.rms_norm(x=given["gate"], out=copied)


def test_tensor_with_the_negative_bit_among_numpys_arrays():
    weight = torch.ones(8, dtype=torch.complex64).conj().imag
    with pytest.raises(linrec.ArgumentError, match="weight .*negative bit"):
        linrec.rms_norm(x=arrays("rms_norm")["x"], weight=weight)


@pytest.mark.parametrize("eps", [0, 0.0, 1e-60])
def test_eps_of_zero_is_zero(eps):
    x = np.float32([3e-6, -4e-6, 0, 0]).reshape(1, 1, 1, 4)
    np.testing.assert_allclose(linrec.rms_norm(x=x, eps=eps).ravel(), [1.2, -1.6, 0, 0], 1e-6)


@pytest.mark.parametrize("zero", [0, -0.0, 1e-60])
@pytest.mark.parametrize("name, option", [("gated_delta", "scale"), ("ssd", "dt_max")])
def test_zero_does_not_take_the_default(name, option, zero):
    with pytest.raises(linrec.ArgumentError, match=f"{option} is .*pass None"):
        getattr(linrec, name)(**arrays(name) | {option: zero})


def test_infinite_dt_max_is_no_limit():
    given = arrays("ssd")
    unlimited = linrec.ssd(**given | {"dt_max": None})
    assert (linrec.ssd(**given | {"dt_max": float("inf")}) == unlimited).all()
    assert (linrec.ssd(**given) != unlimited).any()


def test_limit_is_its_own_kind_of_error():
    with pytest.raises(linrec.UnsupportedError, match="width.*16"):
        linrec.causal_conv(x=np.zeros((1, 1, 1), "f"), weight=np.zeros((1, 17), "f"))
    assert issubclass(linrec.ArgumentError, ValueError)


def test_options_as_people_type_them():
    given = arrays("ssd")
    want = linrec.ssd(**given, algorithm="recurrent")
    given.update(dt_softplus=np.True_, dt_max=np.float32(1.5))
    assert (linrec.ssd(**given, algorithm=" Recurrent ") == want).all()


@pytest.mark.parametrize("backend", ["reference", " OpenCL "])
def test_backend_from_the_environment(backend, monkeypatch):
    selector = {"reference": "reference", " OpenCL ": "opencl:0"}[backend]
    there = any(d.available and d.selector == selector for d in linrec.devices())
    if not there and "opencl" not in os.environ.get("LINREC_TEST_REQUIRE", ""):
        pytest.skip("no OpenCL device")
    given = problem("token_shift", rows=3)
    x = given["x"].requires_grad_()
    want, state = exact("token_shift", **{**given, "state_in": given["state_in"][:2]})
    monkeypatch.setenv("LINREC_BACKEND", backend)
    assert linrec._context.host_context().selector == selector

    out = linrec.token_shift(**given)
    close(*(torch.autograd.grad(y.sum(), x)[0] for y in (out, want)))
    given = {k: v.detach().numpy() for k, v in given.items()}
    pool, spare = given["state_in"], given["state_in"][2].copy()
    close(torch.tensor(linrec.token_shift(**given, state_out=pool)), want)
    assert (pool[:2] == state.detach().numpy()).all() and (pool[2] == spare).all()


def test_unknown_backend(monkeypatch):
    monkeypatch.setenv("LINREC_BACKEND", "metal")
    with pytest.raises(linrec.Error, match="LINREC_BACKEND.*metal"):
        linrec.rms_norm(**arrays("rms_norm"))


def test_other_threads_run_during_a_call(monkeypatch):
    """No thread is ever preempted here, so the watcher sees the call only if that lets go."""
    monkeypatch.setenv("LINREC_BACKEND", "reference")
    given, inside, seen, stop = arrays("ssd", time=4000), [], threading.Event(), threading.Event()
    run = linrec._native.run

    def marked(*arguments):
        inside.append(True)
        run(*arguments)
        inside.clear()

    def watch():
        while not stop.wait(0.0005):
            if inside:
                seen.set()

    monkeypatch.setattr(linrec._native, "run", marked)
    watcher, interval = threading.Thread(target=watch), sys.getswitchinterval()
    sys.setswitchinterval(1000)
    watcher.start()
    try:
        assert any(linrec.ssd(**given) is not None and seen.is_set() for _ in range(200))
    finally:
        stop.set()
        watcher.join()
        sys.setswitchinterval(interval)


def test_import_leaves_torch_alone():
    code = "import linrec, sys; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
