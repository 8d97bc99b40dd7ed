"""The interfaces of other packages, against the formulas."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import linear, silu, softplus

from formulas import along_time, close, close_with_gradients, exact, leaves, problem
from linrec import ArgumentError
from linrec.compat import causal_conv1d, fla, forgetting, mamba_ssm, rwkv, vmamba

SEQ_IDX = [[0, 0, 0, 1, 2, 2, 2, 2, 2, 2, 2], [5, 5, 5, 5, 5, 5, 6, 6, 6, 6, 6]]


def packed(name, given, seq_idx):
    """The output, each row's final state, and each sequence's, from the sequences run alone."""
    rows, finals, every = [], [], []
    for row, numbers in enumerate(seq_idx):
        starts = [t for t in range(len(numbers)) if t == 0 or numbers[t] != numbers[t - 1]]
        pieces = []
        for begin, end in zip(starts, [*starts[1:], len(numbers)], strict=True):
            part = {k: v[[row], begin:end] if along_time(name, k) else v for k, v in given.items()}
            if given.get("state_in") is not None:
                part["state_in"] = given["state_in"][[row]] if begin == 0 else None
            out, state = exact(name, **part)
            pieces.append(out)
            every.append(state)
        rows.append(torch.cat(pieces, 1))
        finals.append(state)
    return [torch.cat(rows), torch.cat(finals), torch.cat(every)]


def test_token_shift(device):
    given = problem("token_shift", device)
    del given["state_in"]
    inputs = leaves(given)
    for function in forgetting.token_shift, forgetting.TokenShift.apply:
        close_with_gradients([function(*inputs)], exact("token_shift", **given)[:1], inputs)
    assert forgetting.token_shift(inputs[0].half(), *inputs[1:]).dtype == torch.float16


def test_wkv(device):
    k, v, raw, bonus = inputs = leaves(problem("wkv4", device))
    want = exact("wkv4", k=k, v=v, log_decay=-raw.exp(), bonus=bonus)[:1]
    close_with_gradients([rwkv.WKV()(2, 11, 6, raw, bonus, k, v)], want, inputs)
    keywords = dict(embeding_dim=6, time_decay=-raw.exp(), time_first=bonus, k=k, v=v)
    close_with_gradients([rwkv.WKVTorch()(2, 11, **keywords)], want, inputs)
    modes = {"fp32": torch.float32, "fp16": torch.float16, " BFloat16": torch.bfloat16}
    modules = [rwkv.WKV(rwkv.WKVConfig(T_max=4, float_mode=mode)) for mode in modes]
    for module, dtype in zip(modules, modes.values(), strict=True):
        out = module(2, 11, 6, raw, bonus, k.half(), v.half())
        assert out.dtype == dtype
        close(out, want[0], 1e-2)
    with pytest.raises(ArgumentError, match="float_mode is 'int8'"):
        rwkv.WKVConfig(float_mode="int8")
    with pytest.raises(ArgumentError, match=r"k is \[2, 11, 6\].*seq_len"):
        rwkv.WKV()(2, 12, 6, raw, bonus, k, v)


def test_wkv_keeps_its_config_and_device(device):
    k, v, raw, bonus = leaves(problem("wkv4", device))
    config = rwkv.WKVConfig(T_max=7, extra_cuda_cflags=["-O3"])
    module = rwkv.WKV(config)
    assert module.cfg is config and module.device == torch.device("cuda")
    assert module.to(device="meta").to(torch.float16).device == torch.device("meta")
    module(2, 11, 6, raw, bonus, k, v)
    assert module.device == module.cfg.device == v.device


RULES = [fla.chunk_gated_delta_rule, fla.fused_recurrent_gated_delta_rule]


def fla_keywords(given):
    names = dict(log_decay="g", state_in="initial_state", qk_l2norm="use_qk_l2norm_in_kernel")
    return {names.get(k, k): v for k, v in given.items()}


@pytest.mark.parametrize("rule", RULES)
def test_delta_rule_with_gates_in_the_kernel(rule, device):
    given = problem("gated_delta", device)
    A_log, dt_bias = torch.randn(2, 4, device=device)
    inputs = leaves([*given.values(), A_log, dt_bias])
    keywords = fla_keywords({**given, "state_in": given["state_in"].mT})
    keywords.update(use_gate_in_kernel=True, A_log=A_log, dt_bias=dt_bias, chunk_size=32)
    keywords.update(use_beta_sigmoid_in_kernel=True, allow_neg_eigval=True, head_first=False)
    out, final = rule(**keywords, output_final_state=True, state_v_first=True)
    given["log_decay"] = -A_log.exp() * softplus(given["log_decay"] + dt_bias)
    given["beta"] = 2 * given["beta"].sigmoid()
    assert final.is_contiguous()
    close_with_gradients([out, final.mT], exact("gated_delta", **given), inputs)


@pytest.mark.parametrize("rule", RULES)
def test_delta_rule_packed_and_of_mixed_types(rule, device):
    given = problem("gated_delta", device, batch=1)
    given.update(v=given["v"].half(), state_in=None)
    offsets = torch.tensor([0, 3, 4, 11], device=device)
    out, final = rule(**fla_keywords(given), cu_seqlens=offsets, output_final_state=True)
    want = packed("gated_delta", given, SEQ_IDX[:1])
    assert out.dtype == torch.float16
    close(out, want[0], 1e-3)
    close(final, want[2])


def test_delta_rule_defaults_and_refusals():
    given = problem("gated_delta")
    q, k, v = given["q"], given["k"] / 4, given["v"]
    out, final = fla.fused_recurrent_gated_delta_rule(q, k, v)
    assert final is None
    close(out, exact("gated_delta", q=q, k=k, v=v, beta=torch.ones(2, 11, 4))[0])
    assert fla.fused_recurrent_gated_delta_rule(q, k, v, scale=0)[0].abs().max() < 1e-30
    for option in "reverse", "gv", "head_first", "cp_context", "use_exp2", "allow_neg_eigval":
        with pytest.raises(ArgumentError, match=option):
            fla.fused_recurrent_gated_delta_rule(q, k, v, **{option: True})
    with pytest.raises(ArgumentError, match="initial_state .* 2 sequences"):
        fla.fused_recurrent_gated_delta_rule(q, k, v, initial_state=torch.zeros(3, 4, 8, 6))


def channels_first(given, *names):
    return [given[name].movedim(1, -1).contiguous() for name in names]


def test_vmamba_scan(device):
    given = problem("selective_scan", device)
    del given["z"], given["state_in"]
    inputs = leaves(given)
    u, delta, B, C = channels_first(given, "x", "dt", "B", "C")
    rest = given["A"], B, C, given["D"], given["dt_bias"]
    out = vmamba.selective_scan_fn(u, delta, *rest, backend="core")
    assert out.is_contiguous()
    close_with_gradients([out.mT], exact("selective_scan", **given)[:1], inputs)
    plain = exact("selective_scan", **{**given, "dt_softplus": False})[0]
    close(vmamba.SelectiveScanCuda.apply(u, delta, *rest).mT, plain)
    for oflex, dtype in (True, torch.float32), (False, torch.float16):
        assert vmamba.selective_scan_torch(u.half(), delta, *rest, oflex=oflex).dtype == dtype
    with pytest.raises(ArgumentError, match="backend is 'triton'"):
        vmamba.selective_scan_fn(u, delta, *rest, backend="triton")


@pytest.mark.parametrize("shared", [1, 2])
@pytest.mark.parametrize("traced", [False, True])
def test_vmamba_channels_that_share_a_delta(shared, traced, device):
    given = problem("selective_scan", device)
    del given["z"], given["state_in"]
    given["dt"], given["dt_bias"] = given["dt"][..., :shared], given["dt_bias"][:shared]
    inputs = leaves(given)
    u, delta, B, C = channels_first(given, "x", "dt", "B", "C")
    tensors = u, delta, given["A"], B, C, given["D"], given["dt_bias"]
    scan = vmamba.selective_scan_fn
    scan = torch.jit.trace(lambda *t: vmamba.selective_scan_fn(*t), tensors) if traced else scan
    owner = torch.arange(u.shape[1]) * shared // u.shape[1]
    spread = {name: given[name][..., owner] for name in ("dt", "dt_bias")}
    want = exact("selective_scan", **given | spread)[:1]
    close_with_gradients([scan(*tensors).mT], want, inputs)
    with pytest.raises(ArgumentError, match="delta has 5 channels, which must divide"):
        vmamba.selective_scan_fn(u, u[:, :5], *tensors[2:])


@pytest.mark.parametrize("scan", [vmamba.selective_scan_fn, vmamba.SelectiveScanCuda.apply])
def test_fvcore_counts_the_scan(scan):
    fvcore = pytest.importorskip("fvcore.nn")

    class Model(torch.nn.Module):
        def forward(self, u, A, B):
            return scan(u, u, A, B, B, A[:, 0])

    inputs = torch.rand(2, 6, 11), -torch.rand(6, 4), torch.rand(2, 1, 4, 11)
    handles = {"prim::PythonOp.SelectiveScanCuda": vmamba.selective_scan_flop_jit}
    counter = fvcore.FlopCountAnalysis(Model(), inputs).set_op_handle(**handles)
    assert counter.total() == (9 * 4 + 1) * 2 * 6 * 11


def test_vmamba_counts():
    assert vmamba.flops_selective_scan_fn() == 28_508_160
    assert vmamba.flops_selective_scan_fn(with_Z=True) == 28_508_160 + 256 * 768
    assert vmamba.flops_selective_scan_ref() == 11_207_076

    def value(*sizes):
        return SimpleNamespace(type=lambda: SimpleNamespace(sizes=lambda: sizes))

    inputs = [value(1, 768, 256), None, value(768, 16)]
    assert vmamba.selective_scan_flop_jit(inputs, []) == 28_508_160
    assert vmamba.selective_scan_flop_jit(inputs, [], backend="naive") == 11_207_076
    with pytest.raises(ArgumentError, match="with_complex"):
        vmamba.flops_selective_scan_fn(with_complex=True)


@pytest.mark.parametrize("time_last", [False, True])
@pytest.mark.parametrize("seq_idx", [None, SEQ_IDX, SEQ_IDX[:1]])
def test_convolution(seq_idx, time_last, device):
    given = problem("causal_conv", device, batch=len(seq_idx or SEQ_IDX))
    inputs = leaves(given)
    x = given["x"].mT.contiguous() if time_last else given["x"].mT
    numbers = seq_idx and torch.tensor(seq_idx, dtype=torch.int32, device=device)
    rest = given["weight"], given["bias"], numbers, given["state_in"], True
    out, final = causal_conv1d.causal_conv1d_fn(x, *rest, activation="swish")
    assert out.stride()[1:] == x.stride()[1:]
    want = packed("causal_conv", given, seq_idx or [[0] * 11] * 2)
    close_with_gradients([out.mT, final], want[:2], inputs)
    mine = torch.empty_like(final)
    with torch.no_grad():
        assert causal_conv1d.causal_conv1d_fn(x, *rest, mine)[1] is mine
    close(mine, want[1])


def test_convolution_padding_and_refusals():
    x, weight = torch.ones(1, 2, 4), torch.ones(2, 2)
    out = causal_conv1d.causal_conv1d_fn(x, weight, seq_idx=torch.tensor([[0, 0, -1, 1]]))
    assert out[0, 0].tolist() == [1, 2, 0, 1]
    with pytest.raises(ArgumentError, match="activation is 'relu'"):
        causal_conv1d.causal_conv1d_fn(x, weight, activation="relu")
    with pytest.raises(ArgumentError, match="conv_state has 0 columns"):
        causal_conv1d.causal_conv1d_update(x, torch.zeros(1, 2, 0), weight)


@pytest.mark.parametrize("slots", [None, [2, -1, 0], [-1, -1, -1]])
@pytest.mark.parametrize("ring", [False, True])
@pytest.mark.parametrize("columns, time", [(3, 1), (4, 1), (3, 2), (5, 7)])
def test_convolution_update(columns, time, ring, slots, device):
    given = problem("causal_conv", device, batch=3, time=time)
    pool, heads = torch.randn(3, 6, columns, device=device), [7, 0, 2] if ring else [0] * 3
    want_pool, want = pool.clone(), torch.zeros(3, time, 6, device=device)
    for i, slot in enumerate(slots or range(3)):
        if slot >= 0:
            past = pool[slot].roll(-heads[i], 1)
            part = {**given, "x": given["x"][[i]], "state_in": past[None, :, -3:]}
            want[i] = exact("causal_conv", **part)[0][0]
            kept = torch.cat([past, given["x"][i].mT], 1)[:, -columns:]
            want_pool[slot] = kept.roll(heads[i] + time, 1) if ring else kept
    x = given["x"][:, 0] if time == 1 else given["x"].mT
    indices = [i and torch.tensor(i, device=device) for i in (heads if ring else None, slots)]
    weights = given["weight"], given["bias"]
    out = causal_conv1d.causal_conv1d_update(x, pool, *weights, "silu", *indices)
    close(out, want[:, 0] if time == 1 else want.mT)
    assert torch.equal(pool, want_pool)


@pytest.mark.parametrize("form", ["groups", "one group", "constant B"])
def test_mamba_scan(form, device):
    given = problem("selective_scan", device)
    del given["state_in"]
    given["B"] = given["B"] if form == "groups" else given["B"][:, :, :1]
    if form == "constant B":
        given["B"] = torch.randn(6, 8, device=device)
    inputs = leaves(given)
    u, delta, C, z = channels_first(given, "x", "dt", "C", "z")
    if form == "constant B":
        B, given["B"] = given["B"], given["B"].expand(2, 11, 6, 8)
    else:
        B = channels_first(given, "B")[0].squeeze(1)
    rest = given["D"], z, given["dt_bias"], True, True
    out, last = mamba_ssm.selective_scan_fn(u, delta, given["A"], B, C, *rest)
    close_with_gradients([out.mT, last], exact("selective_scan", **given), inputs)


@pytest.mark.parametrize("slots", [None, [2, -1]])
@pytest.mark.parametrize("form", ["mamba", "mamba2", "untied", "transposed", "no softplus"])
def test_state_update(form, slots, device, ran):
    given = problem("ssd", device, time=1, rows=3)
    pool, soft = given["state_in"], form != "no softplus"
    x, z, B, C = (given[name][:, 0] for name in "xzBC")
    dt, A = given["dt"][:, 0, :, None].expand(2, 4, 6), given["A"][:, None, None].expand(4, 6, 8)
    D, bias = (given[name][:, None].expand(4, 6) for name in ("D", "dt_bias"))
    if form in ("untied", "transposed"):
        A = A * torch.rand(4, 6, 8, device=device)
    if form == "transposed":
        pool = pool.mT.contiguous().mT
    rows = [2, 1] if slots else [0, 1]
    flat = {k: v.flatten(1)[:, None] for k, v in dict(x=x, dt=dt, z=z).items()}
    flat.update(A=A.flatten(0, 1), D=D.flatten(), dt_bias=bias.flatten(), B=B[:, None])
    flat.update(C=C[:, None], state_in=pool[rows].flatten(1, 2), dt_softplus=soft)
    want, state = exact("selective_scan", **flat)
    want_pool, live = pool.double(), 1 if slots else 2
    want_pool[rows[:live]] = state[:live].view(-1, 4, 6, 8)
    want[live:] = 0

    arguments = [pool, x, dt, A, B, C, D, z, bias]
    if form == "mamba":
        x, dt, z = (t.flatten(1) for t in (x, dt, z))
        arguments = [pool.flatten(1, 2), x, dt, flat["A"], B, C, flat["D"], z, flat["dt_bias"]]
    indices = slots and torch.tensor(slots, device=device)
    out = mamba_ssm.selective_state_update(*arguments, soft, indices)
    assert out.is_contiguous() and ran == ["ssd" if form == "mamba2" else "selective_scan"]
    close(out, want.view(x.shape))
    close(pool, want_pool)


def chunk_scan(given, seq_idx, **more):
    numbers = seq_idx and torch.tensor(seq_idx, device=given["x"].device)
    tensors = [given[name] for name in ("x", "dt", "A", "B", "C")]
    optional = [given[name] for name in ("D", "z", "dt_bias", "state_in")]
    options = dict(dt_softplus=True, dt_limit=(0.1, 1.5), return_final_states=True)
    return mamba_ssm.mamba_chunk_scan_combined(*tensors, 256, *optional, numbers, **options, **more)


@pytest.mark.parametrize("seq_idx", [None, SEQ_IDX])
def test_chunk_scan(seq_idx, device):
    given = problem("ssd", device)
    inputs = leaves(given)
    want = packed("ssd", given, seq_idx or [[0] * 11] * 2)
    close_with_gradients(chunk_scan(given, seq_idx), want[:2], inputs)


@pytest.mark.parametrize("ends", [[0, 3, 4, 11], [0, 2, 4, 9]])
@pytest.mark.parametrize("seq_idx", [None, SEQ_IDX[:1]])
def test_chunk_scan_takes_states_where_cu_seqlens_says(seq_idx, ends, device):
    given, numbers = problem("ssd", device, batch=1), (seq_idx or [[0] * 11])[0]
    cu_seqlens = torch.tensor(ends, device=device)
    got = chunk_scan(given, seq_idx, cu_seqlens=cu_seqlens, return_varlen_states=True)
    states = torch.cat([packed("ssd", given, [numbers[:end]])[1] for end in ends[1:]])
    for ours, want in zip(got, [*packed("ssd", given, [numbers])[:2], states], strict=True):
        close(ours, want)


@pytest.mark.parametrize("norm, mlp", [(None, 0), ("first", 0), ("last", 3)])
def test_split_conv1d_scan(norm, mlp, device):
    shapes = [(2, 11, 2 * mlp + 24 + 56 + 4), (56, 4), (56,), (4,), (4,), (4,), (5, 24 + mlp), (5,)]
    inputs = leaves([torch.randn(shape, device=device) for shape in [*shapes, (24,)]])
    zxbcdt, weight, bias, dt_bias, A_log, D, out_weight, out_bias, norm_weight = inputs
    options = dict(outproj_weight=out_weight, outproj_bias=out_bias, headdim=6, ngroups=2)
    if norm:
        options.update(rmsnorm_weight=norm_weight, norm_before_gate=norm == "first")
    options.update(seq_idx=torch.tensor(SEQ_IDX, device=device), return_final_states=True)
    layer = mamba_ssm.mamba_split_conv1d_scan_combined
    got = layer(zxbcdt, weight, bias, dt_bias, -A_log.exp(), D, 64, **options)

    z0, x0, z, xBC, dt = zxbcdt.double().split([mlp, mlp, 24, 56, 4], 2)
    xBC = packed("causal_conv", dict(x=xBC, weight=weight, bias=bias, silu=True), SEQ_IDX)[0]
    x, B, C = (
        t.unflatten(2, (n, -1)) for t, n in zip(xBC.split([24, 16, 16], 2), (4, 2, 2), strict=True)
    )
    scan = dict(x=x, dt=dt, A=-A_log.exp(), B=B, C=C, D=D, dt_bias=dt_bias, dt_softplus=True)
    y, final, _ = packed("ssd", scan, SEQ_IDX)
    y, z = y.reshape(2, 11, 2, 12), z.unflatten(2, (2, 12))
    gated = dict(x=y, gate=z, weight=norm_weight.view(2, 12), eps=1e-6, gate_first=norm == "last")
    y = exact("rms_norm", **gated)[0] if norm else y * silu(z)
    y = linear(torch.cat([silu(z0) * x0, y.flatten(2)], 2), out_weight.double(), out_bias.double())
    close_with_gradients(got, [y, final], inputs if norm else inputs[:-1])


def test_mamba_inner(device):
    shapes = [(2, 12, 11), (6, 1, 4), (6,), (3 + 16, 6), (6, 3), (5, 6), (5,), (6, 8), (6,), (6,)]
    inputs = leaves([torch.randn(s, device=device) for s in shapes + [(8,)] * 4 + [(6,)]])
    A, D, dt_bias = -inputs[7].exp(), inputs[8], inputs[9]
    names = ["B_proj_bias", "C_proj_bias", "b_rms_weight", "c_rms_weight", "dt_rms_weight"]
    extras = dict(zip(names, inputs[10:], strict=True))
    got = mamba_ssm.mamba_inner_fn(*inputs[:7], A, None, None, D, dt_bias, **extras)

    xz, weight, bias, x_proj, dt_proj, out_proj, out_bias = (t.double() for t in inputs[:7])
    x = exact("causal_conv", x=xz.mT[..., :6], weight=weight[:, 0], bias=bias, silu=True)[0]
    dt, B, C = linear(x, x_proj).split([3, 8, 8], 2)
    rows = [B + inputs[10], C + inputs[11], linear(dt, dt_proj)]
    B, C, dt = (
        exact("rms_norm", x=t[:, :, None], weight=w, eps=1e-6)[0]
        for t, w in zip(rows, inputs[12:], strict=True)
    )
    scan = dict(x=x, dt=dt[:, :, 0], A=A, B=B, C=C, D=D, z=xz.mT[..., 6:], dt_bias=dt_bias)
    y = exact("selective_scan", **scan, dt_softplus=True)[0]
    close_with_gradients([got], [linear(y, out_proj, out_bias)], inputs)


def test_state_dtype_is_accepted_by_both_mamba2_functions():
    given = problem("ssd")
    tensors = [given[name] for name in ("x", "dt", "A", "B", "C")]
    layer = torch.randn(2, 5, 22), torch.randn(12, 4), None, *-torch.rand(2, 2), torch.ones(2, 4)
    for function, arguments in [
        (mamba_ssm.mamba_chunk_scan_combined, tensors),
        (mamba_ssm.mamba_split_conv1d_scan_combined, layer),
    ]:
        want = function(*arguments, 64, return_final_states=True)
        got = function(*arguments, 64, return_final_states=True, state_dtype=torch.bfloat16)
        torch.testing.assert_close(got, want, rtol=0, atol=0)
        with pytest.raises(ArgumentError, match="state_dtype is torch.int8"):
            function(*arguments, 64, state_dtype=torch.int8)
