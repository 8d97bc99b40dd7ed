"""KDA, GLA, RWKV-6 and RWKV-7 under other packages' names, against fla's own loops and formulas."""

import pytest
import torch
from torch.nn.functional import normalize, softplus

import originals
from formulas import close, close_with_gradients, exact, leaves
from linrec import ArgumentError
from linrec.compat import fla, rwkv

FORMS = pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])
KEPT = dict(output_final_state=True)


def tokens(device, count, width=8):
    return torch.randn(count, 2, 21, 2, width, device=device).clone().unbind()


def reference(op, name):
    return getattr(originals.load(f"fla/ops/{op}.py"), name)


def formula(*activations, **rest):
    return exact("gated_linear", **dict(zip("qkv", activations, strict=True)), **rest)


@FORMS
@pytest.mark.parametrize("floor", [None, -5.0, 0])
def test_kda(form, floor, device):
    (q, k, v, g), beta = tokens(device, 4), torch.randn(2, 21, 2, device=device)
    raw = dict(A_log=torch.randn(1, 1, 2, 1, device=device), dt_bias=torch.randn(16, device=device))
    state = torch.randn(2, 2, 8, 8, device=device)
    inputs = leaves([q, k, v, beta, state] + ([] if floor == 0 else [g, *raw.values()]))
    x, rate = g + raw["dt_bias"].view(2, 8), raw["A_log"].exp()
    decay = -rate * softplus(x) if floor is None else floor * (rate * x).sigmoid()
    unit = normalize(q, dim=3), normalize(k, dim=3)
    naive, rule = reference("kda/naive", "naive_recurrent_kda"), getattr(fla, f"{form}_kda")
    want = naive(*unit, v, decay, 2 * beta.sigmoid(), initial_state=state, **KEPT)
    close(rule(*unit, v, decay, 2 * beta.sigmoid(), initial_state=state)[0], want[0])

    raw.update(use_gate_in_kernel=True, use_beta_sigmoid_in_kernel=True, allow_neg_eigval=True)
    raw.update(use_qk_l2norm_in_kernel=True, lower_bound=floor, safe_gate=False)
    out, final = rule(q, k, v, g, beta, initial_state=state.mT, state_v_first=True, **raw, **KEPT)
    close_with_gradients([out, final.mT], want, inputs, 5e-5)


def test_gated_delta_rule_with_both_decays(device):
    (q, k, v, gk), dt = tokens(device, 4), torch.randn(2, 21, 2, device=device)
    k, gk, A_log = normalize(k, dim=3), -gk.abs(), torch.randn(2, device=device)
    g, rule = -A_log.exp() * softplus(dt), fla.fused_recurrent_gated_delta_rule
    given = dict(q=q, k=k, v=v, beta=dt.sigmoid())
    close(rule(**given, gk=gk)[0], exact("gated_delta", **given, log_decay=gk)[0])
    want = exact("gated_delta", **given, log_decay=gk + g[..., None])[0]
    close(rule(**given, g=g, gk=gk)[0], want)
    close(rule(**given, g=dt, gk=gk, A_log=A_log, use_gate_in_kernel=True)[0], want)


@FORMS
def test_gla(form, device):
    q, k, v, g = leaves(tokens(device, 4))
    want = reference("gla/naive", "naive_recurrent_gla")(q, k, v, -g.abs(), **KEPT)
    got = getattr(fla, f"{form}_gla")(q, k, v, -g.abs(), **KEPT)
    close_with_gradients(got, want, [q, k, v, g])


@FORMS
def test_simple_gla(form, device):
    (q, k, v, g), gamma = tokens(device, 4), -torch.rand(2, device=device)
    g, function = -g[..., 0].abs(), getattr(fla, f"{form}_simple_gla")
    naive = reference("simple_gla/naive", "naive_recurrent_simple_gla")
    close(function(q, k, v, g)[0], naive(q, k, v, g)[0])
    inputs = leaves([q, k, v, gamma])
    want = naive(q, k, v, gamma.expand_as(g))
    close_with_gradients(function(q, k, v, g_gamma=gamma, **KEPT), want, inputs)


@FORMS
def test_rwkv6(form, device):
    r, k, v, w, u = leaves([*tokens(device, 4), torch.randn(2, 8, device=device)])
    by_head = (t.transpose(1, 2) for t in (r, k, v, -w.exp()))
    out, final = reference("rwkv6/recurrent_naive", "naive_recurrent_rwkv6")(*by_head, u, **KEPT)
    got = getattr(fla, f"{form}_rwkv6")(r, k, v, -w.exp(), u, **KEPT)
    close_with_gradients(got, [out.transpose(1, 2), final], [r, k, v, w, u])


def test_rwkv7_and_its_defaults(device):
    r, w, k, v, kk, rate = tokens(device, 6)
    w, kk, rate = -w.sigmoid(), normalize(kk, dim=3), rate.sigmoid()
    a, b = -kk, kk * rate
    want, final = formula(r, k, v, log_decay=w, a=a, b=b, scale=1)
    close(fla.chunk_rwkv7(r, w, k, v, a, b, safe_gate=True, lower_bound=-0.1)[0], want)
    close(fla.fused_mul_recurrent_rwkv7(r, w, k, v, kk, rate)[0], want)
    out, state = fla.fused_recurrent_rwkv7(r, w, k, v, a, b)
    close(out * 8**0.5, want)
    close(state, final)
    joined = (t.flatten(0, 1)[None] for t in (r, w, k, v, a, b))
    offsets = torch.tensor([0, 21, 42], device=device)
    close(fla.chunk_rwkv7(*joined, cu_seqlens=offsets, **KEPT)[1], final)


@pytest.mark.parametrize("function", [rwkv.RWKV7_CLAMPW_CUDA, rwkv.RWKV7_OP])
def test_rwkv_lm(function, device):
    r, w, k, v, a, b = tokens(device, 6, 64)
    inputs = r, w, k, v, a, b = leaves([r, w, k, v, a / 16, b / 16])
    clamped = w if function is rwkv.RWKV7_OP else -softplus(-w) - 0.5
    want = formula(r, k, v, log_decay=-clamped.exp(), a=a, b=b, scale=1)[0]
    close_with_gradients([function(*(t.flatten(2) for t in inputs))], [want.flatten(2)], inputs)
    with pytest.raises(ArgumentError, match="has 32 channels, but a head has 64"):
        function(*(t[:, :, 0, :32] for t in inputs))


def test_options():
    q, k, v, g = tokens("cpu", 4)
    for option in "gv", "reverse", "cp_context", "return_intermediate_states":
        with pytest.raises(ArgumentError, match=option):
            fla.fused_recurrent_gla(q, k, v, **{option: True})
    with pytest.raises(ArgumentError, match="dt_bias must have 16 elements"):
        fla.chunk_kda(q, k, v, g, g[..., 0], use_gate_in_kernel=True, lower_bound=-5, dt_bias=g)
    out = torch.empty_like(v)
    assert fla.fused_recurrent_gla(q, k, v, out=out)[0] is out
    close(out, formula(q, k, v, log_decay=0 * g)[0])
