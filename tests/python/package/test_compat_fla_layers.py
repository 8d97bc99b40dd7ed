"""The parts of fla's layers, against the originals' own Python."""

import runpy

import pytest
import torch
from torch.nn.functional import normalize

import linrec.compat
import originals
from formulas import close, close_with_gradients
from linrec import ArgumentError
from linrec.compat import fla


def convolved(x, weight, bias, state):
    """One row's output and new state. fla has no reference, but tests itself with this one."""
    reference = originals.load("causal_conv1d/causal_conv1d_interface.py").causal_conv1d_ref
    out = reference(x.mT, weight, bias, state[..., 1:], activation="silu").mT if x.numel() else x
    return out, torch.cat([state, x.mT], 2)[..., -weight.shape[1] :]


@pytest.mark.parametrize("lengths", [None, [5, 0, 2, 4]])
@pytest.mark.parametrize("with_cache", [False, True])
def test_convolution(lengths, with_cache, device):
    layer = fla.ShortConvolution(6, 4, bias=True, device=device)
    x, residual = torch.randn(2, 1 if lengths else 4, 11, 6, device=device, requires_grad=True)
    cache = (torch.randn(4, 6, 4, device=device) * with_cache).requires_grad_()
    offsets = lengths and torch.tensor([0, *lengths], device=device).cumsum(0)
    got = layer(x, residual, None, cache if with_cache else None, True, offsets)
    rows = zip(x.split(lengths, 1) if lengths else x.split(1), cache.split(1), strict=True)
    alone = [convolved(row, layer.weight[:, 0], layer.bias, state) for row, state in rows]
    outs, states = zip(*alone, strict=True)
    want = [torch.cat(outs, 1 if lengths else 0) + residual, torch.cat(states)]
    close_with_gradients(got, want, [x, residual, *layer.parameters(), *[cache] * with_cache])


@torch.no_grad()
@pytest.mark.parametrize("packed", [False, True])
def test_convolution_steps_in_place(packed, device):
    layer, x = fla.ShortConvolution(6, 3, device=device), torch.randn(2, 5, 6, device=device)
    want, last = layer(x, output_final_state=True)
    cache = layer(x[:, :2], output_final_state=True)[1]
    layer(x[:, 2:4], cache=cache)  # several tokens leave the cache as it is
    offsets = torch.arange(3, device=device) if packed else None
    for t in range(2, 5):
        out, none = layer(x[None, :, t] if packed else x[:, [t]], cache=cache, cu_seqlens=offsets)
        close(out.view(2, 6), want[:, t])
    assert none is None and torch.equal(cache, last) and layer.state_size == 18


def test_convolution_masks_and_refusals():
    layer, x = fla.ShortConvolution(6, 3, use_fast_conv1d=True), torch.randn(1, 5, 6)
    close(layer(x, mask=torch.tensor([[0, 0, 1, 1, 1]]))[0][:, 2:], layer(x[:, 2:])[0])
    weight = layer.weight[:, 0]
    by_index = fla.causal_conv1d(x, weight, seq_idx=torch.tensor([[0, 0, 1, 1, 1]]), backend="mix")
    close(by_index[0][:, 2:], fla.causal_conv1d(x[:, 2:], weight)[0])
    with pytest.raises(ArgumentError, match="no option cp_context"):
        layer(x, cp_context=object())
    with pytest.raises(ArgumentError, match=r"state is \[1, 6, 2\], but must be \[1, 6, 3\]"):
        layer(x, cache=torch.zeros(1, 6, 2))
    with pytest.raises(ArgumentError, match="activation is 'relu'"):
        fla.ShortConvolution(6, 3, activation="relu")


@pytest.mark.parametrize("activation", ["swish", " Sigmoid"])
@pytest.mark.parametrize("with_residual", [False, True])
def test_norms(activation, with_residual, device):
    reference = originals.load("fla/modules/norm/layernorm.py", ParallelStyle=object).rms_norm_ref
    gated = fla.FusedRMSNormGated(8, eps=0.1, activation=activation, device=device)
    plain = fla.RMSNorm(8, bias=True, eps=0.1, device=device)
    for parameter in *gated.parameters(), *plain.parameters():
        parameter.data.normal_()
    x, g, residual = inputs = torch.randn(3, 2, 5, 3, 8, device=device, requires_grad=True)
    residual = residual if with_residual else None
    out, total = reference(x, gated.weight, None, residual, 0.1, True)
    want = [out * g.sigmoid() * (g if activation == "swish" else 1), total]
    close_with_gradients(gated(x, g, residual, True), want, [inputs, gated.weight])
    close(plain(x, residual), reference(x, plain.weight, plain.bias, residual, 0.1))
    assert not fla.FusedRMSNormGated(8, elementwise_affine=False).state_dict()


@pytest.mark.parametrize("rule", [fla.chunk_delta_rule, fla.fused_recurrent_delta_rule])
def test_delta_rule(rule, device):
    reference = originals.load("fla/ops/delta_rule/naive.py").delta_rule_recurrence
    shapes = (2, 70, 3, 8), (2, 70, 3, 8), (2, 70, 3, 5), (2, 70, 3), (2, 3, 8, 5)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    tokens = inputs[0], normalize(inputs[1], dim=3), inputs[2], inputs[3].sigmoid()
    out, state = reference(*(t.transpose(1, 2) for t in tokens), inputs[4])
    got = rule(*tokens, initial_state=inputs[4], output_final_state=True)
    close_with_gradients(got, [out.transpose(1, 2), state], inputs)


@pytest.mark.parametrize("absent", ["", "A_log", "dt_bias"])
def test_kda_gate(absent):
    reference = originals.load("fla/ops/kda/gate.py")
    given = {"g": torch.randn(2, 5, 3, 4), "A_log": torch.randn(3), "dt_bias": torch.randn(12)}
    given.pop(absent, None)
    close(fla.fused_kda_gate(**given), reference.naive_kda_gate(**given))
    bounded = fla.fused_kda_gate(**given, lower_bound=-5, output_dtype=torch.float16)
    assert bounded.dtype == torch.float16
    close(bounded, reference.naive_kda_lowerbound_gate(**given), 1e-3)
    with pytest.raises(ArgumentError, match="dt_bias must have 12 elements"):
        fla.fused_kda_gate(given["g"], None, 4)


def test_padding_helpers():
    index = originals.load("fla/ops/utils/index.py")
    counting = {name: value for name, value in vars(index).items() if name.startswith("prepare_")}
    functions = originals.load("fla/ops/utils/padding.py")
    axes = {
        "index_first_axis": functions.IndexFirstAxis.apply,
        "index_put_first_axis": functions.IndexPutFirstAxis.apply,
    }
    padding = originals.load("fla/ops/utils/padding.py", **counting, **axes)
    layers = originals.load("fla/layers/utils.py", **counting, **axes, pad_input=padding.pad_input)
    mask = torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1], [0, 1, 1, 1]])
    x, y = torch.randn(2, 3, 4, 2, 5)
    indices = padding.get_unpad_data(mask)[0]
    for source, name, *arguments in [
        (padding, "get_unpad_data", mask),
        (padding, "unpad_input", x, (x, y), mask, 4),
        (padding, "unpad_input", (x[:, :1], y[:, :1]), (y,), mask, 1, True),
        (padding, "pad_input", x.flatten(0, 1)[:9], indices, 3, 4),
        (layers, "unpad_hidden_states", x[:, :3], None, mask, 3),
        (layers, "repad_hidden_states", x.flatten(0, 1)[None, :9], indices, 3, 4),
    ]:
        got, want = getattr(fla, name)(*arguments), getattr(source, name)(*arguments)
        torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_tensor_cache():
    doubled, x = fla.tensor_cache(lambda x, factor=2: x * factor), torch.ones(2)
    first = doubled(x)
    assert doubled(x) is first and doubled(x.clone()) is not first
    assert doubled(x, factor=3).tolist() == [3, 3]
    assert doubled(x.add_(1)).tolist() == [4, 4]
    with torch.inference_mode():
        x = torch.ones(2)
        assert doubled(x).tolist() == [2, 2] and doubled(x.add_(1)).tolist() == [4, 4]


class Cache(list):
    def update(self, layer_idx, **states):
        self[layer_idx:] = [states]


@torch.no_grad()
def test_fla_s_own_layer_runs_unedited(device):
    linrec.compat.install("fla", shadow=True)
    source = runpy.run_path(originals.folder() / "fla/layers/gated_deltanet.py")
    layer = source["GatedDeltaNet"](16, head_dim=4, num_heads=2, layer_idx=0).to(device).eval()
    x, mask = torch.randn(2, 70, 16, device=device), torch.ones(2, 70, device=device)
    mask[0, :5], cache = 0, Cache()
    prompt = layer(x[:, :69], mask[:, :69], cache, True)[0]
    got = torch.cat([prompt, layer(x[:, 69:], mask, cache, True)[0]], 1)

    naive = originals.load("fla/ops/gated_delta_rule/naive.py").naive_recurrent_gated_delta_rule
    gate = originals.load("fla/ops/gated_delta_rule/gate.py").naive_gdn_gate

    def rule(q, k, v, g, beta, A_log, dt_bias, **unused):
        q, k = (t * (t.square().sum(3, keepdim=True) + 1e-6).rsqrt() for t in (q, k))
        return naive(q, k, v, beta.sigmoid(), gate(g, A_log, dt_bias))

    layer.forward.__globals__["chunk_gated_delta_rule"] = rule
    close(got[:1, 5:], layer(x[:1, 5:])[0], 1e-4)
    close(got[1:], layer(x[1:])[0], 1e-4)
