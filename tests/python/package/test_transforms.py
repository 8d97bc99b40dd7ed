"""PyTorch's transforms and tracers: each gives the right result or raises."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import linrec
from formulas import TRAINED, close, close_with_gradients, exact, leaves, problem


def function_of(name, given, *fields, formula=False):
    """The op's output as a function of some of its fields."""

    def run(*tensors):
        arguments = {**given, **{field: tensors[n] for n, field in enumerate(fields)}}
        return (
            exact(name, **arguments)[0].float() if formula else getattr(linrec, name)(**arguments)
        )

    return run


def floats(given):
    return [k for k, v in given.items() if torch.is_tensor(v)]


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


WAYS = {
    "eager": lambda f, x: f,
    "compiled": lambda f, x: compiled(f),
    "make_fx": lambda f, x: make_fx(f)(x),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", TRAINED)
def test_gradient_penalty_raises(name, way, device):
    given = problem(name, device)
    field = floats(given)[0]
    x = given[field].requires_grad_()
    loss = WAYS[way](function_of(name, given, field), x)(x).sum()
    with pytest.raises(RuntimeError, match="second derivatives|double backward|create_graph"):
        (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + gradient.square().sum()).backward()


def test_first_derivative_may_create_a_graph():
    given = problem("ssd")
    (x,) = leaves([given["x"]])
    (got,) = torch.autograd.grad(linrec.ssd(**given).sum(), x, create_graph=True)
    close(got, torch.autograd.grad(exact("ssd", **given)[0].sum(), x)[0])


def dual_output(f, x):
    with forward_ad.dual_level():
        return f(forward_ad.make_dual(x, x))


def dual_gradient(f, x):
    out = f(x.requires_grad_())
    return dual_output(lambda incoming: torch.autograd.grad(out, x, incoming), out.detach())


@pytest.mark.parametrize(
    "derivative",
    [
        lambda f, x: torch.autograd.functional.hvp(lambda x: f(x).sum(), x, x),
        lambda f, x: torch.autograd.functional.hessian(lambda x: f(x).sum(), x),
        lambda f, x: torch.autograd.functional.jvp(f, x, x),
        lambda f, x: torch.func.hessian(lambda x: f(x).sum())(x),
        lambda f, x: torch.func.jacrev(torch.func.grad(lambda x: f(x).sum()))(x),
        lambda f, x: torch.func.jvp(f, (x,), (x,)),
        lambda f, x: torch.func.jvp(make_fx(f)(x), (x,), (x,)),
        lambda f, x: compiled(lambda x: torch.func.jvp(f, (x,), (x,)))(x),
        lambda f, x: dual_output(make_fx(f)(x), x),
        dual_output,
        dual_gradient,
    ],
)
def test_higher_and_forward_derivatives_raise(derivative):
    given = problem("causal_conv", batch=1, time=3)
    with pytest.raises(RuntimeError, match="derivatives are not implemented"):
        derivative(function_of("causal_conv", given, "x"), given["x"])


def test_op_without_tangents_runs_beside_forward_mode():
    given = problem("rms_norm")
    want = exact("rms_norm", **given)[0]
    one = torch.ones(())
    close(torch.func.jvp(lambda s: linrec.rms_norm(**given) * s, (one,), (one,))[1], want)
    close(dual_output(lambda s: linrec.rms_norm(**given), one), want)


@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}, {"tracing_mode": "symbolic"}])
def test_make_fx_records_both_passes_and_the_state(options, device):
    def step(x, weight, pool):
        def loss(x):
            return linrec.causal_conv(x=x, weight=weight, silu=True).square().sum()

        out = linrec.causal_conv(x=x, weight=weight, state_in=pool, state_out=pool)
        x = x.detach().requires_grad_()
        return out, pool, *torch.autograd.grad(loss(x), x)

    def arguments(seed):
        torch.manual_seed(seed)
        given = problem("causal_conv", device)
        return given["x"], given["weight"], given["state_in"]

    graph = make_fx(step, **options)(*arguments(1))
    for got, want in zip(graph(*arguments(2)), step(*arguments(2)), strict=True):
        close(got, want)


def test_make_fx_of_a_transform():
    given = problem("ssd")
    f = function_of("ssd", given, "x")
    gradient = torch.func.grad(lambda x: f(x).square().sum())
    close(make_fx(gradient)(given["x"])(given["z"]), gradient(given["z"]))


def negated(tensor):
    """The same values, in a view whose memory holds their negatives."""
    view = torch.complex(tensor, -tensor).conj().imag
    assert view.is_neg()
    return view


@pytest.mark.parametrize("differentiated", [False, True])
@pytest.mark.parametrize("field", ["x", "weight", "state_in", "state_out", "out"])
def test_view_with_the_negative_bit(field, differentiated, device):
    given = problem("causal_conv", device)
    inputs = leaves([given["bias"]]) if differentiated else []
    want = exact("causal_conv", **given)
    given |= dict(out=torch.zeros_like(given["x"]), state_out=torch.zeros_like(given["state_in"]))
    given[field] = negated(given[field])
    got = linrec.causal_conv(**given, return_state=True)
    close(got[0], want[0])
    close(got[1], want[1])
    if differentiated:
        close_with_gradients(got[:1], want[:1], inputs)


@pytest.mark.parametrize("way", ["eager", "make_fx"])
def test_gradient_with_the_negative_bit(way):
    given = problem("rms_norm")
    (x,) = leaves([given["x"]])
    out = WAYS[way](function_of("rms_norm", given, "x"), x)(x)
    want = torch.autograd.grad(exact("rms_norm", **given)[0], x, given["gate"])
    close(torch.autograd.grad(out, x, negated(given["gate"]))[0], want[0])


@pytest.mark.parametrize("name", TRAINED)
def test_func_grad_and_per_sample_gradients(name, device):
    given = problem(name, device, time=5)
    fields = floats(given)
    tensors = [given[field] for field in fields]
    samples = torch.stack([tensors[0], -tensors[0], tensors[0] / 2], 1)

    def gradients(formula):
        f = function_of(name, given, *fields, formula=formula)
        grad = torch.func.grad(lambda *t: f(*t).square().sum(), tuple(range(len(fields))))
        each = torch.func.vmap(grad, (1, *[None] * len(fields[1:])))
        return [*grad(*tensors), *each(samples, *tensors[1:])]

    for got, want in zip(gradients(False), gradients(True), strict=True):
        close(got, want, 2e-4)


@pytest.mark.parametrize("field, calls", [("x", 1), ("state_in", 1), ("A", 3)])
def test_vmap_joins_the_batch_where_it_can(field, calls, device, ran):
    given = problem("ssd", device)
    samples = torch.stack([given[field] * factor for factor in (1, 2, 3)]).requires_grad_()
    got = torch.func.vmap(function_of("ssd", given, field))(samples)
    assert ran == ["ssd"] * calls
    want = torch.stack([function_of("ssd", given, field, formula=True)(s) for s in samples])
    close_with_gradients([got], [want], [samples])


def test_vmap_of_packed_sequences_in_a_pool():
    given = problem("causal_conv", batch=1, rows=4)
    given |= dict(seq_offsets=torch.tensor([0, 4, 11]), slots_in=torch.tensor([3, -1]))
    given |= dict(slots_out=torch.tensor([1, 0]), return_state=True)
    f = function_of("causal_conv", given, "x", "state_in")
    samples = torch.randn(3, *given["x"].shape), torch.randn(3, *given["state_in"].shape)
    for got, *want in zip(torch.func.vmap(f)(*samples), *map(f, *samples), strict=True):
        close(got, torch.stack(want))


def test_jacobian_by_rows(ran):
    given = problem("gated_delta", batch=1, time=3)
    ours, formula = (function_of("gated_delta", given, "k", formula=f) for f in (False, True))
    close(torch.func.jacrev(ours)(given["k"]), torch.func.jacrev(formula)(given["k"]))
    assert ran == ["gated_delta", "gated_delta_backward"]


def slots(*numbers):
    return torch.tensor(numbers)


# Each turns x [2, 11, 6] and a pool [3, 6, 3] into keywords that break the contract.
REFUSED = {
    "both slots_in and slots_out": lambda x, p: dict(state_in=p, state_out=p, slots_in=slots(1, 2)),
    "slots_in.shape": lambda x, p: dict(state_in=p, slots_in=slots(0, 1, 2)),
    "slots_out.shape": lambda x, p: dict(state_out=p, slots_out=slots(0)),
    "slots_in is f32": lambda x, p: dict(state_in=p, slots_in=slots(0.0, 1.0)),
    "slots_out has rank 2": lambda x, p: dict(state_out=p, slots_out=slots([0], [1])),
    r"causal_conv: slots_in\[1\] is 3, but state_in has 3": lambda x, p: dict(
        state_in=p, slots_in=slots(0, 3)
    ),
    r"slots_out\[0\] is 7, but state_out has 3": lambda x, p: dict(
        state_out=p, slots_out=slots(7, 0)
    ),
    "are both 1": lambda x, p: dict(state_out=p, slots_out=slots(1, 1)),
    "needs a row for each": lambda x, p: dict(state_out=p[:1]),
    "state_out is i32": lambda x, p: dict(state_out=p.int()),
    "state_out.shape": lambda x, p: dict(state_out=p[..., :1], slots_out=slots(0, 1)),
    "without being the same view": lambda x, p: dict(state_in=p[:2], state_out=p[1:]),
    "out overlaps x": lambda x, p: dict(out=x),
    "overlaps itself": lambda x, p: dict(out=p[0, :, 0].expand(2, 11, 6)),
    "out is f16": lambda x, p: dict(out=x.half()),
    "out is on meta": lambda x, p: dict(out=x.to("meta")),
}


@pytest.mark.parametrize("differentiated", [False, True])
@pytest.mark.parametrize("way", ["eager", "compiled"])
@pytest.mark.parametrize("words", REFUSED)
def test_every_route_refuses_the_same_calls(words, way, differentiated):
    x, pool = torch.ones(2, 11, 6), torch.ones(3, 6, 3)
    weight = torch.ones(6, 4, requires_grad=differentiated)

    def call(x, pool):
        return linrec.causal_conv(x=x, weight=weight, **REFUSED[words](x, pool))

    with pytest.raises(RuntimeError, match=words):
        WAYS[way](call, x)(x, pool)
    assert x.eq(1).all() and pool.eq(1).all()


@pytest.mark.parametrize("differentiated", [False, True])
@pytest.mark.parametrize("side", ["in", "out"])
def test_slot_past_the_pool_raises_now_or_at_the_next_call(side, differentiated, device):
    x, pool = torch.ones(2, 11, 6, device=device), torch.ones(3, 6, 3, device=device)
    weight = torch.ones(6, 4, device=device, requires_grad=differentiated)
    bad = {f"state_{side}": pool, f"slots_{side}": slots(0, 3).to(device)}
    with pytest.raises(linrec.ArgumentError, match=rf"slots_{side}\[1\]"):
        linrec.causal_conv(x=x, weight=weight, **bad).cpu()
        linrec.causal_conv(x=x, weight=weight)
    assert linrec.causal_conv(x=x, weight=weight)[0, -1, 0] == 4


def test_mapped_slots_are_checked():
    x, weight, pool = torch.zeros(2, 1, 1), torch.ones(1, 2), torch.arange(3.0).view(3, 1, 1)
    read = torch.vmap(lambda s: linrec.causal_conv(x=x, weight=weight, state_in=pool, slots_in=s))
    assert read(slots([2, 1], [-1, 2])).flatten().tolist() == [2, 1, 0, 2]
    with pytest.raises(linrec.ArgumentError, match=r"slots_in\[0\] is 3"):
        read(slots([2, 1], [3, 2]))


def test_compiled_graph_refuses_too_many_slots_at_a_later_size():
    weight, pool = torch.ones(6, 4, requires_grad=True), torch.ones(9, 6, 3)

    @torch.compile(fullgraph=True, backend="aot_eager", dynamic=True)
    def call(x, slots):
        return linrec.causal_conv(x=x, weight=weight, state_in=pool, slots_in=slots)

    call(torch.ones(2, 11, 6), slots(0, 1))
    with pytest.raises(RuntimeError, match="slots_in.shape"):
        call(torch.ones(5, 11, 6), torch.arange(7))


@pytest.mark.parametrize("slots_out", [(2, -1, 0), (-1, -1, 3), (-1, -1, -1)])
def test_gradients_through_a_pool_count_each_row_once(slots_out, device):
    given = problem("causal_conv", device, batch=3, time=2, rows=4)
    inputs = leaves(given)
    start = given.pop("state_in")
    pool, slots_in = start.clone(), [2, 1, -1]
    indices = dict(slots_in=slots(*slots_in).to(device), slots_out=slots(*slots_out).to(device))
    out = linrec.causal_conv(**given, **indices, state_in=pool, state_out=pool)
    initial = torch.stack([start[slot] * (slot >= 0) for slot in slots_in])
    want, final = exact("causal_conv", **given, state_in=initial)
    rows = [final[slots_out.index(r)] if r in slots_out else start[r].double() for r in range(4)]
    close_with_gradients([out, pool], [want, torch.stack(rows)], inputs)


class LargestResult(TorchDispatchMode):
    """The most elements in any tensor that an op has made anew."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result) and not any(r.alias_info for r in function._schema.returns):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("with_slots", [False, True])
def test_differentiated_step_makes_nothing_of_the_pools_size(with_slots):
    given = problem("ssd", time=1, rows=100)
    given["A"].requires_grad_()
    given |= dict(slots_in=slots(7, -1), slots_out=slots(-1, 9)) if with_slots else {}
    with LargestResult() as largest:
        for _ in range(2):
            linrec.ssd(**given, state_out=given["state_in"])
    assert largest.elements == given["state_in"][:2].numel()
