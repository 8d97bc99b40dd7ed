"""Each op as a plain loop in float64, and small problems for them."""

import torch
from torch.nn.functional import normalize, silu, softplus


def _scan(step, state, *tokens):
    outputs = []
    for token in zip(*(tensor.unbind(1) for tensor in tokens), strict=True):
        out, state = step(state, *token)
        outputs.append(out)
    return torch.stack(outputs, 1), state


def _spread(groups, count):
    return groups.repeat_interleave(count // groups.shape[2], 2)


def _delta(dt, bias, soft):
    dt = dt if bias is None else dt + bias
    return softplus(dt) if soft else dt


def _finish(out, x, D, z):
    out = out if D is None else out + D * x
    return out if z is None else out * silu(z)


def _by_key(log_decay):
    return log_decay if log_decay.dim() == 3 else log_decay[..., None]


def gated_delta(q, k, v, beta, log_decay=None, state_in=None, scale=None, qk_l2norm=False):
    def step(S, q, k, v, beta, g):
        S = S * _by_key(g).exp()[..., None]
        error = v - torch.einsum("bhkv,bhk->bhv", S, k)
        S = S + beta[..., None, None] * k[..., None] * error[..., None, :]
        return torch.einsum("bhkv,bhk->bhv", S, q), S

    if qk_l2norm:
        q, k = (t * (t.square().sum(-1, True) + 1e-6).rsqrt() for t in (q, k))
    q = q * (k.shape[3] ** -0.5 if scale is None else scale)
    batch, _, heads, width = v.shape
    S = v.new_zeros(batch, heads, k.shape[3], width) if state_in is None else state_in
    g = 0 * beta if log_decay is None else log_decay
    return _scan(step, S, _spread(q, heads), _spread(k, heads), v, beta, g)


def gated_linear(q, k, v, log_decay, a=None, b=None, bonus=None, state_in=None, scale=None):
    def step(before, q, k, v, g, a, b):
        written = k[..., None] * v[..., None, :]
        recalled = b[..., None] * torch.einsum("bhkv,bhk->bhv", before, a)[..., None, :]
        S = before * _by_key(g).exp()[..., None] + recalled + written
        seen = S if bonus is None else before + bonus[..., None] * written
        return torch.einsum("bhkv,bhk->bhv", seen, q), S

    batch, _, heads, width = v.shape
    q, k = _spread(q, heads) * (k.shape[3] ** -0.5 if scale is None else scale), _spread(k, heads)
    S = v.new_zeros(batch, heads, k.shape[3], width) if state_in is None else state_in
    return _scan(step, S, q, k, v, log_decay, *((0 * k, 0 * k) if a is None else (a, b)))


def selective_scan(x, dt, A, B, C, D=None, z=None, dt_bias=None, state_in=None, dt_softplus=False):
    def step(h, x, dt, B, C):
        h = (dt[..., None] * A).exp() * h + (dt * x)[..., None] * B
        return (h * C).sum(-1), h

    h = x.new_zeros(len(x), *A.shape) if state_in is None else state_in
    dt = _delta(dt, dt_bias, dt_softplus)
    out, h = _scan(step, h, x, dt, _spread(B, len(A)), _spread(C, len(A)))
    return _finish(out, x, D, z), h


def ssd(x, dt, A, B, C, D=None, z=None, dt_bias=None, state_in=None, dt_softplus=False, **limits):
    def step(S, x, dt, B, C):
        S = (dt * A).exp()[..., None, None] * S + (dt[..., None] * x)[..., None] * B[:, :, None]
        return (S * C[:, :, None]).sum(-1), S

    S = x.new_zeros(len(x), *x.shape[2:], B.shape[3]) if state_in is None else state_in
    dt = _delta(dt, dt_bias, dt_softplus).clamp(limits.get("dt_min", 0), limits.get("dt_max"))
    out, S = _scan(step, S, x, dt, _spread(B, len(A)), _spread(C, len(A)))
    return _finish(out, x, None if D is None else D.view(len(A), -1), z), S


def wkv4(k, v, log_decay, bonus):
    """Without states, whose scaling is the library's own affair."""

    def step(sums, k, v):
        a, b = sums
        now, decay = (bonus + k).exp(), log_decay.exp()
        return (a + now * v) / (b + now), (decay * a + k.exp() * v, decay * b + k.exp())

    return _scan(step, (0, 0), k, v)[0], None


def token_shift(x, prev_weight, curr_weight, state_in=None):
    before = torch.cat([0 * x[:, :1] if state_in is None else state_in[:, None], x[:, :-1]], 1)
    return curr_weight[..., None] * x + prev_weight[..., None] * before, x[:, -1]


def causal_conv(x, weight, bias=None, state_in=None, silu=False):
    width = weight.shape[1]
    past = x.new_zeros(len(x), len(weight), width - 1) if state_in is None else state_in
    inputs = torch.cat([past, x.mT], 2)
    out = (inputs.unfold(2, width, 1) * weight[:, None]).sum(3).mT + (0 if bias is None else bias)
    return out * out.sigmoid() if silu else out, inputs[..., x.shape[1] :]


def rms_norm(x, gate=None, weight=1, eps=1e-5, gate_first=False):
    gate = 1 if gate is None else silu(gate)
    x, gate = (x * gate, 1) if gate_first else (x, gate)
    return x * (x.square().mean(-1, True) + eps).rsqrt() * weight * gate, None


def exact(name, **arguments):
    """(out, state_out) of an op, in float64."""
    wide = {k: v.double() if torch.is_tensor(v) else v for k, v in arguments.items()}
    return globals()[name](**wide)


POOLED = ["gated_delta", "gated_linear", "selective_scan", "ssd", "token_shift", "causal_conv"]
TRAINED = [*POOLED, "wkv4", "rms_norm"]
ALONG_TIME = ["q", "k", "v", "x", "dt", "B", "C", "z", "gate", "beta", "prev_weight", "curr_weight"]


def along_time(name, field):
    return field in ALONG_TIME or name.startswith("gated") and field in ("log_decay", "a", "b")


def problem(name, device="cpu", batch=2, time=11, rows=None):
    """Keywords for an op, with every optional input and options that are not the defaults."""

    def any_(*shape):
        return torch.randn(shape, device=device)

    def tokens(*shape):
        return any_(batch, time, *shape)

    def state(*shape):
        return any_(rows or batch, *shape)

    def scan(*shape):
        tensors = dict(x=tokens(*shape), z=tokens(*shape), B=tokens(2, 8), C=tokens(2, 8))
        rates = dict(dt=tokens(shape[0]), D=any_(shape[0]), dt_bias=any_(shape[0]))
        return dict(**tensors, **rates, state_in=state(*shape, 8), dt_softplus=True)

    if name == "gated_delta":
        tensors = dict(q=tokens(2, 8), k=tokens(2, 8), v=tokens(4, 6), state_in=state(4, 8, 6))
        gates = dict(beta=tokens(4).sigmoid(), log_decay=-tokens(4).abs())
        return dict(**tensors, **gates, scale=0.7, qk_l2norm=True)
    if name == "gated_linear":
        tensors = dict(q=tokens(2, 8), k=tokens(2, 8), v=tokens(4, 6), state_in=state(4, 8, 6))
        unit = normalize(tokens(4, 8), dim=3)
        recall = dict(a=-unit, b=unit * tokens(4, 8).sigmoid())
        return dict(**tensors, **recall, log_decay=-tokens(4, 8).abs() / 4, scale=0.7)
    if name == "selective_scan":
        return dict(**scan(6), A=-any_(6, 8).abs())
    if name == "ssd":
        return dict(**scan(4, 6), A=-any_(4).abs(), dt_min=0.1, dt_max=1.5)
    if name == "wkv4":
        return dict(k=tokens(6), v=tokens(6), log_decay=-any_(6).abs(), bonus=any_(6))
    if name == "token_shift":
        weights = dict(prev_weight=tokens(3), curr_weight=tokens(3))
        return dict(x=tokens(3, 5), **weights, state_in=state(3, 5))
    if name == "causal_conv":
        return dict(x=tokens(6), weight=any_(6, 4), bias=any_(6), state_in=state(6, 3), silu=True)
    return dict(x=tokens(2, 8), gate=tokens(2, 8), weight=any_(2, 8), eps=0.1, gate_first=True)


def leaves(arguments):
    """Makes the float tensors among the arguments require gradients, and lists them."""
    values = arguments.values() if isinstance(arguments, dict) else arguments
    return [v.requires_grad_() for v in values if torch.is_tensor(v) and v.is_floating_point()]


def close(got, want, bound=2e-5):
    """The error is relative to the largest element."""
    assert got.shape == want.shape
    got, want = got.detach().double(), want.detach().double()
    if got.numel():
        assert (got - want).abs().max() <= bound * want.abs().max() + 1e-12


def close_with_gradients(got, want, inputs, bound=2e-5):
    """Compares two lists of results, and the gradients of one random sum of each."""
    weights = [torch.randn_like(tensor, dtype=torch.float32) for tensor in got]
    losses = [sum((t * w).sum() for t, w in zip(r, weights, strict=True)) for r in (got, want)]
    theirs = torch.autograd.grad(losses[1], inputs, retain_graph=True)
    ours = torch.autograd.grad(losses[0], inputs)
    for a, b in zip([*got, *ours], [*want, *theirs], strict=True):
        close(a, b, bound)
