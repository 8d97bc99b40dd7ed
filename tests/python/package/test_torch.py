"""The ops on PyTorch's tensors: autograd, autocast, the compiler, streams and graphs."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import linrec
from formulas import (
    POOLED,
    TRAINED,
    along_time,
    close,
    close_with_gradients,
    exact,
    leaves,
    problem,
)
from linrec import _schema, torch_library

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def results(name, given):
    """The output, and the final state if the formula has one."""
    op = getattr(linrec, name)
    return list(op(**given, return_state=True)) if name in POOLED else [op(**given)]


def wanted(name, given):
    return [tensor for tensor in exact(name, **given) if tensor is not None]


@pytest.mark.parametrize("name", TRAINED)
def test_results_and_gradients(name, device, ran):
    given = problem(name, device, time=70)
    inputs = leaves(given)
    close_with_gradients(results(name, given), wanted(name, given), inputs)
    assert ran == [name, name + "_backward"]


@pytest.mark.parametrize("dtype, bound", [(torch.float16, 4e-3), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("name", TRAINED)
def test_sixteen_bits(name, dtype, bound, device):
    given = problem(name, device, time=70)
    for i in _schema.OPS[name].activations:
        field = _schema.OPS[name].fields[i].name
        given[field] = given[field].to(dtype)
    inputs = leaves(given)
    got = results(name, given)
    assert [t.dtype for t in got] == [dtype, torch.float32][: len(got)]
    close_with_gradients(got, wanted(name, given), inputs, bound)


def test_gradient_of_the_state_alone_and_of_one_input(device):
    given = problem("ssd", device)
    inputs = leaves([given["dt"]])
    close_with_gradients(results("ssd", given)[1:], wanted("ssd", given)[1:], inputs)


@pytest.mark.parametrize("name", POOLED)
@pytest.mark.parametrize("way", ["direct", "autograd", "compiled"])
def test_packed_sequences_in_a_pool(name, way, device):
    given = problem(name, device, batch=1, rows=5)
    start = given.pop("state_in")
    inputs = leaves([*given.values(), start]) if way == "autograd" else []
    offsets, slots_in, slots_out = [0, 4, 5, 11], [3, -1, 0], [3, 1, -1]
    want, pool = [], list(start.double())
    for i in range(3):
        part = {k: v[:, offsets[i] : offsets[i + 1]] if along_time(name, k) else v
                for k, v in given.items()}  # fmt: skip
        out, state = exact(name, **part, state_in=None if i == 1 else start[[slots_in[i]]])
        want.append(out)
        if slots_out[i] >= 0:
            pool[slots_out[i]] = state[0]
    indices = dict(seq_offsets=offsets, slots_in=slots_in, slots_out=slots_out)
    indices = {k: torch.tensor(v, device=device) for k, v in indices.items()}

    def step(pool):
        return getattr(linrec, name)(**given, **indices, state_in=pool, state_out=pool)

    if way == "compiled":
        step = torch.compile(step, fullgraph=True, backend="aot_eager")
    ours = start.clone()
    got, want = [step(ours), ours], [torch.cat(want, 1), torch.stack(pool)]
    if inputs:
        close_with_gradients(got, want, inputs)
    close(got[0], want[0])
    close(got[1], want[1])


def test_state_may_be_overwritten_before_backward(device):
    given = problem("gated_delta", device)
    inputs = leaves([given["k"]])
    want = wanted("gated_delta", given)[:1]
    out, state = linrec.gated_delta(**given, return_state=True)
    given["state_in"].copy_(state.detach())
    close_with_gradients([out], want, inputs)


def test_autograd_notices_a_tensor_that_an_op_overwrote():
    given, scale = problem("causal_conv"), torch.ones((), requires_grad=True)
    loss = (given["state_in"] * scale).sum()
    linrec.causal_conv(**given, state_out=given["state_in"])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode(device):
    with torch.inference_mode():
        given = problem("causal_conv", device)
        _, state = exact("causal_conv", **given)
        linrec.causal_conv(**given, state_out=given["state_in"])
    close(given["state_in"], state)


@pytest.mark.parametrize("way", ["reentrant", "checkpoint", "save_on_cpu"])
def test_saved_tensors_that_are_recomputed_or_moved(way, device):
    given = problem("selective_scan", device, time=300)
    given["x"] = given["x"].mT.contiguous().mT
    x, dt = leaves([given.pop("x"), given.pop("dt")])

    def layer(x, dt):
        return linrec.selective_scan(x=x, dt=dt, **given)

    want = torch.autograd.grad(layer(x, dt).square().sum(), [x, dt])
    if way == "save_on_cpu":
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: t.cpu().contiguous(), lambda t: t.to(device)
        ):
            out = layer(x, dt)
    else:
        out = checkpoint(layer, x, dt, use_reentrant=way == "reentrant")
    out.square().sum().backward()
    close(x.grad, want[0])
    close(dt.grad, want[1])


def test_autocast_unites_mixed_activations(device):
    given = problem("gated_delta", device)
    given["v"] = given["v"].bfloat16()
    inputs = leaves(given)
    with pytest.raises(linrec.ArgumentError, match="v is bf16"):
        linrec.gated_delta(**given)
    with torch.autocast(device, torch.bfloat16):
        out = linrec.gated_delta(**given)
    assert out.dtype == torch.bfloat16
    close_with_gradients([out], wanted("gated_delta", given)[:1], inputs, 3e-2)


def positional(name, given):
    op = _schema.OPS[name]
    given = {"algorithm": "auto", "gate_sigmoid": False, **given}
    values = [given.get(field.name) for field in op.fields]
    return op, [op.read_option(i, v) if i in op.options else v for i, v in enumerate(values)]


@pytest.mark.parametrize("name", TRAINED)
def test_opcheck(name, device):
    given = problem(name, device)
    if name in ("causal_conv", "selective_scan"):
        given["x"] = given["x"].mT.contiguous().mT
    op, values = positional(name, given)
    if name in POOLED:
        values_ = values.copy()
        values_[op.states_out[0]] = torch.zeros_like(given["state_in"])
        arguments = torch_library._IN_PLACE[name].arguments(values_, False, None)
        torch.library.opcheck(getattr(torch.ops.linrec, name + "_"), tuple(arguments))
    pure = [values[i] for i in torch_library._FUNCTIONAL[name].first]
    incoming = [getattr(linrec, name)(**given)]
    torch.library.opcheck(getattr(torch.ops.linrec, name + "_backward"), (*pure, incoming, [0, 1]))
    leaves(given)
    torch.library.opcheck(getattr(torch.ops.linrec, name), (*pure, bool(op.states_out), None))


@pytest.mark.parametrize("name", TRAINED)
def test_compiles_whole_and_once_for_every_length(name, device):
    compiled = torch.compile(results, fullgraph=True, backend="aot_eager", dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True, specialize_float=True):
        for batch, time in (9, 13), (10, 17):
            given = problem(name, device, batch, time)
            inputs = leaves(given)
            close_with_gradients(compiled(name, given), wanted(name, given), inputs)


def test_inductor_trains_and_decodes(device):
    given = problem("causal_conv", device)
    pool = given.pop("state_in")

    def layer(pool):
        return 2 * linrec.causal_conv(**given, state_in=pool, state_out=pool)

    compiled = torch.compile(layer, fullgraph=True)
    ours, theirs = pool.clone(), pool.clone()
    close(compiled(ours), layer(theirs))
    close(ours, theirs)
    given = {k: v.clone() if torch.is_tensor(v) else v for k, v in given.items()}
    inputs = leaves(given)
    close_with_gradients([compiled(pool.clone())], [layer(pool.clone())], inputs)


def test_meta_tensors_and_export():
    given = problem("ssd")
    meta = {k: v.to("meta") if torch.is_tensor(v) else v for k, v in given.items()}
    assert [t.shape for t in results("ssd", meta)] == [t.shape for t in results("ssd", given)]

    class Norm(torch.nn.Module):
        def forward(self, x):
            return linrec.rms_norm(x=x)

    exported = torch.export.export(Norm(), (given["x"],)).module()
    close(exported(given["z"]), exact("rms_norm", x=given["z"])[0])


def test_op_without_a_backward_says_so():
    out = linrec.linear(x=torch.ones(1, 1, 2), weight=torch.ones(3, 2, requires_grad=True))
    assert out.tolist() == [[[2, 2, 2]]]
    with pytest.raises(linrec.Error, match="linear.*backward"):
        out.sum().backward()


@pytest.mark.parametrize("differentiated", [False, True])
@pytest.mark.parametrize(
    "change, words",
    [
        ({"bias": torch.zeros(6).double()}, "bias is torch.float64"),
        ({"bias": torch.zeros(6).numpy()}, "bias is a ndarray"),
        ({"bias": torch.zeros(6, device="meta")}, "bias is on meta, but x on cpu"),
        ({"out": torch.zeros(2, 11, 7)}, "out"),
        ({"out": torch.zeros(2, 11, 6), "out_dtype": torch.float32}, "out_dtype must be None"),
        ({"slots_in": torch.zeros(3, dtype=torch.int32)}, "slots_in"),
    ],
)
def test_refusal_names_the_cause_and_writes_nothing(change, words, differentiated):
    given, pool = problem("causal_conv"), torch.zeros(2, 6, 3)
    given["weight"].requires_grad_(differentiated)
    with pytest.raises(linrec.ArgumentError, match=words):
        linrec.causal_conv(**{**given, **change}, state_out=pool)
    assert not pool.any()


@cuda
def test_work_goes_on_the_current_stream():
    x, stream = torch.zeros(1, 4, 1, 8, device="cuda"), torch.cuda.Stream()
    linrec.rms_norm(x=x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        out = linrec.rms_norm(x=x.fill_(3))
    stream.synchronize()
    close(out, torch.ones_like(x))


@cuda
@pytest.mark.parametrize("name", TRAINED)
def test_cuda_graph_of_a_training_step(name):
    given = problem(name, "cuda", time=150)
    inputs = leaves(given)

    def step():
        out = results(name, given)[0]
        return [out.detach(), *torch.autograd.grad(out.square().sum(), inputs)]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    inputs[0].detach().normal_()
    graph.replay()
    for got, want in zip(captured, step(), strict=True):
        assert torch.equal(got, want)
