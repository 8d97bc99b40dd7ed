import pytest
import torch

import linrec
import linrec.compat


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.delenv("LINREC_BACKEND", raising=False)
    torch.manual_seed(0)
    torch.compiler.reset()
    torch.backends.cudnn.allow_tf32 = False
    yield
    linrec.unpatch_transformers()
    linrec.compat.uninstall()


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture
def ran(monkeypatch):
    """The names of the ops that reach the library, with _backward after those that go backwards."""
    from linrec import _native, _schema

    names, run = [], _native.run

    def recording(context, op, values, gradients, *rest):
        run(context, op, values, gradients, *rest)
        names.append(list(_schema.OPS)[op] + ("" if gradients is None else "_backward"))

    monkeypatch.setattr(_native, "run", recording)
    return names
