"""mamba_ssm's layers and norms, against the original's own Python."""

import copy
import functools
import inspect

import pytest
import torch

import originals
from formulas import close, close_with_gradients
from linrec import ArgumentError, UnsupportedError
from linrec.compat import causal_conv1d, mamba_ssm

SECOND = {"d_state": 8, "headdim": 4, "use_mem_eff_path": False}
LAYERS = [
    ("Mamba", {}),
    ("Mamba", {"d_state": 5, "d_conv": 3, "expand": 1, "dt_rank": 3, "dt_init": "constant"}),
    ("Mamba", {"bias": True, "conv_bias": False}),
    ("Mamba2", SECOND),
    ("Mamba2", {**SECOND, "ngroups": 2, "norm_before_gate": True, "bias": True, "conv_init": 0.5}),
    ("Mamba2", {**SECOND, "rmsnorm": False, "d_ssm": 16, "d_conv": 2, "conv_bias": False}),
]
# The original's `step` knows neither of these two options.
UNSTEPPED = ("Mamba2", {**SECOND, "D_has_hdim": True, "dt_limit": (0.3, 0.9)})


@pytest.fixture(scope="module")
def theirs():
    return originals.mamba_ssm()


def with_the_same_weights(judge, ours, device):
    for parameter in judge.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    for name, parameter in judge.named_parameters():
        parameter.data += 4 * name.endswith(("dt_bias", "dt_proj.bias"))  # or the state is near 0
    ours.load_state_dict(judge.state_dict())
    return judge.to(device), ours.to(device)


def pair(theirs, name, options, device):
    built = (getattr(source, name)(12, layer_idx=0, **options) for source in (theirs, mamba_ssm))
    return with_the_same_weights(*built, device)


def agree_in_training(judge, ours, *inputs):
    want, got = judge(*inputs), ours(*inputs)
    incoming = torch.randn_like(want)
    close(got, want)
    leaves = [x for x in inputs if x.requires_grad]
    gradients = (
        torch.autograd.grad(out, [*leaves, *module.parameters()], incoming)
        for out, module in ((got, ours), (want, judge))
    )
    for mine, wanted in zip(*gradients, strict=True):
        close(mine, wanted, 1e-4)


@pytest.mark.parametrize("name", ["Mamba", "Mamba2", "Block", "RMSNorm", "RMSNormGated"])
def test_signatures(theirs, name):
    for method in "__init__", "forward", "step", "allocate_inference_cache":
        if hasattr(getattr(theirs, name), method):
            want, got = (
                inspect.signature(getattr(getattr(source, name), method)).parameters
                for source in (theirs, mamba_ssm)
            )
            assert list(got) == list(want)
            assert all(p.default in (p.empty, got[p.name].default) for p in want.values())


@pytest.mark.parametrize("name, options", [*LAYERS, UNSTEPPED])
def test_a_seed_gives_the_same_parameters(theirs, name, options):
    built = []
    for source in theirs, mamba_ssm:
        torch.manual_seed(1)
        built.append(getattr(source, name)(12, **options))
    assert set(vars(built[0])) <= set(vars(built[1]))
    for want, got in zip(*(layer.named_parameters() for layer in built), strict=True):
        assert got[0] == want[0] and vars(got[1]) == vars(want[1])
        torch.testing.assert_close(got[1], want[1])


@pytest.mark.parametrize("name, options", [*LAYERS, UNSTEPPED])
def test_training(theirs, name, options, device, ran):
    judge, ours = pair(theirs, name, options, device)
    agree_in_training(judge, ours, torch.randn(2, 19, 12, device=device, requires_grad=True))
    assert {"causal_conv_backward", "ssd" if name == "Mamba2" else "selective_scan"} <= set(ran)


@pytest.mark.parametrize("name, options", LAYERS)
@pytest.mark.parametrize("parts", [[7, 1, 1], [1, 1, 2, 5]])
@torch.no_grad()
def test_the_cache_follows_the_original_steps(theirs, name, options, parts, device):
    judge, ours = pair(theirs, name, options, device)
    x = torch.randn(2, sum(parts), 12, device=device)
    states = judge.allocate_inference_cache(2, 9)
    cache = mamba_ssm.InferenceParams(9, 2)
    ours(x + 1, inference_params=cache)  # what a reused cache holds must not count
    for part in x.split(parts, 1):
        want = torch.cat([judge.step(token, *states)[0] for token in part.split(1, 1)], 1)
        close(ours(part, inference_params=cache), want)
        cache.seqlen_offset += part.shape[1]
        for got, state in zip(cache.key_value_memory_dict[0], states, strict=True):
            close(got, state)
    out, *returned = ours.step(x[:, :1], *cache.key_value_memory_dict[0])
    close(out, judge.step(x[:, :1], *states)[0])
    assert all(a is b for a, b in zip(returned, cache.key_value_memory_dict[0], strict=True))


@torch.no_grad()
def test_steps_keep_every_option_of_the_prompt(theirs, device):
    judge, ours = pair(theirs, *UNSTEPPED, device)
    x = torch.randn(2, 6, 12, device=device)
    states = ours.allocate_inference_cache(2, 6)
    close(torch.cat([ours.step(token, *states)[0] for token in x.split(1, 1)], 1), judge(x))


@torch.no_grad()
def test_packed_prompts_and_flat_rows(theirs, device):
    judge, ours = pair(theirs, "Mamba2", SECOND, device)
    lengths = torch.tensor([5, 2, 9], device=device)
    x, token = torch.randn(1, 16, 12, device=device), torch.randn(3, 1, 12, device=device)
    packing = {
        "seq_idx": torch.repeat_interleave(lengths)[None],
        "cu_seqlens": torch.tensor([0, 5, 7, 16], device=device),
    }
    cache = mamba_ssm.InferenceParams(20, 3)
    prompts = ours(x, **packing, inference_params=cache).split([5, 2, 9], 1)
    cache.seqlen_offset = 9
    steps = ours(token, inference_params=cache)
    for i, alone in enumerate(x.split([5, 2, 9], 1)):
        close(torch.cat([prompts[i], steps[[i]]], 1), judge(torch.cat([alone, token[[i]]], 1)))
    close(ours(x[0], seqlen=8), judge(x[0], seqlen=8))


@pytest.mark.parametrize("name, options", [LAYERS[0], LAYERS[3]])
def test_sixteen_bits_autocast_and_the_compiler(theirs, name, options, device):
    judge, ours = pair(theirs, name, options, device)
    x = torch.randn(2, 9, 12, device=device)
    want = judge(x)
    close(torch.compile(ours, fullgraph=True, backend="aot_eager")(x), want)
    with torch.autocast(device, torch.bfloat16):
        close(ours(x), want, 0.05)
    narrow, cache = copy.deepcopy(ours).half(), mamba_ssm.InferenceParams(9, 2)
    with torch.inference_mode():
        narrow(x[:, :8].half(), inference_params=cache)
        cache.seqlen_offset = 8
        last = narrow(x[:, 8:].half(), inference_params=cache)
    assert last.dtype == torch.float16
    close(last, want[:, 8:], 0.01)


@pytest.mark.parametrize("layer, options", [("Mamba1", {}), ("Mamba2", SECOND)])
@pytest.mark.parametrize("rms, fused, mlp", [(1, 1, 0), (0, 1, 8), (1, 0, 8), (0, 0, 0)])
def test_the_original_model_on_linrec_s_layers(theirs, layer, options, rms, fused, mlp, device):
    def model(source):
        names = "Mamba", "Mamba2", "Block", "RMSNorm", "layer_norm_fn", "rms_norm_fn"
        module = originals.load(
            "mamba_ssm/models/mixer_seq_simple.py",
            **{name: getattr(source, name) for name in names},
            GatedMLP=originals.load("mamba_ssm/modules/mlp.py").GatedMLP,
            MambaLMHeadModel=None,
            copy=copy,
            partial=functools.partial,
        )
        switches = {"rms_norm": rms, "fused_add_norm": fused, "residual_in_fp32": True}
        return module.MixerModel(12, 2, mlp, 20, {"layer": layer, **options}, **switches)

    judge, ours = with_the_same_weights(model(theirs), model(mamba_ssm), device)
    agree_in_training(judge, ours, torch.randint(20, (2, 9), device=device))
    assert len(ours.allocate_inference_cache(2, 9)) == 2


def test_refusals_leave_the_cache_alone():
    layer = mamba_ssm.Mamba2(12, **SECOND)
    with pytest.raises(ArgumentError, match="needs a layer_idx"):
        layer(torch.randn(1, 3, 12), inference_params=mamba_ssm.InferenceParams(3, 1))
    conv_state, ssm_state = layer.allocate_inference_cache(2, 3)
    with pytest.raises(ArgumentError, match=r"states are \[\[2, 40, 4\], \[1, 6, 4, 8\]\]"):
        layer.step(torch.randn(2, 1, 12), conv_state, ssm_state[:1])
    assert not conv_state.any()
    with pytest.raises(ArgumentError, match="d_ssm is 24.*headdim"):
        mamba_ssm.Mamba2(12)
    with pytest.raises(ArgumentError, match="dt_init is 'zero'"):
        mamba_ssm.Mamba(12, dt_init="zero")
    with pytest.raises(UnsupportedError, match="process_group"):
        mamba_ssm.Mamba2(12, **SECOND, process_group=type("Group", (), {"size": lambda _: 2})())


def random_leaves(device, **shapes):
    return {n: torch.randn(s, device=device, requires_grad=True) for n, s in shapes.items()}


@pytest.mark.parametrize("group_size", [None, 4])
@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize("absent", ["", "z", "bias", "z bias"])
def test_gated_norm(theirs, group_size, before, absent, device, ran):
    given = random_leaves(device, x=(2, 3, 2, 12), z=(2, 3, 2, 12), weight=12, bias=12)
    given |= dict.fromkeys(absent.split())
    options = {"eps": 0.1, "group_size": group_size, "norm_before_gate": before}
    got, want = (source.rmsnorm_fn(**given, **options) for source in (mamba_ssm, theirs))
    close_with_gradients([got], [want], [t for t in given.values() if t is not None])
    assert ("rms_norm" in ran) == ("bias" in absent)


def test_gated_layer_norm():
    x, z, weight, bias = random_leaves("cpu", x=(5, 12), z=(5, 12), w=12, b=12).values()
    want = torch.nn.functional.group_norm(x, 3, weight, bias, 1e-6) * torch.nn.functional.silu(z)
    close(mamba_ssm.layernorm_fn(x, weight, bias, z, group_size=4), want)
    with pytest.raises(ArgumentError, match="group_size is 5"):
        mamba_ssm.rmsnorm_fn(x, weight, None, group_size=5)


@pytest.mark.parametrize("kind", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("extras", ["", "residual bias", "x1 weight1 bias1", "rowscale residual"])
@pytest.mark.parametrize("dropout_p", [0, 0.4])
def test_norm_with_a_residual(theirs, kind, extras, dropout_p, device):
    shapes = dict.fromkeys(["x", "residual", "x1"], (2, 50, 12)) | {"rowscale": (2, 50)}
    names = "x", "weight", *extras.split()
    given = random_leaves(device, **{name: shapes.get(name, 12) for name in names})
    options = {"bias": None, **given, "dropout_p": dropout_p, "prenorm": True}
    *got, mask, mask1 = getattr(mamba_ssm, kind + "_fn")(**options, return_dropout_mask=True)
    reference = getattr(theirs.references, kind + "_ref")
    want = reference(**options, dropout_mask=mask, dropout_mask1=mask1)
    close_with_gradients(got, want, list(given.values()))
    assert abs(mask.float().mean() - 0.6) < 0.06 if dropout_p else mask is None


def test_the_residual_s_type():
    x, norm = torch.randn(3, 8).bfloat16(), mamba_ssm.RMSNorm(8, dropout_p=0.5).eval()
    for residual, in_fp32, dtype in [
        (None, False, torch.bfloat16),
        (None, True, torch.float32),
        (x, True, torch.bfloat16),
        (x.float(), False, torch.float32),
    ]:
        out, passed_on = norm(x, residual, True, in_fp32)
        assert (out.dtype, passed_on.dtype) == (x.dtype, dtype)
        close(passed_on, x if residual is None else 2 * x)
    assert (norm.train()(x) == 0).any()


def test_varlen_states(device):
    reference = originals.load("causal_conv1d/causal_conv1d_varlen.py")
    x, offsets = torch.randn(12, 5, device=device), torch.tensor([0, 1, 7, 10], device=device)
    want = reference.causal_conv1d_varlen_states_ref(x, offsets, 4)
    got = causal_conv1d.causal_conv1d_varlen_states(x, offsets.int(), 4)
    assert torch.equal(got, want) and got.stride() == want.stride()
    assert not causal_conv1d.causal_conv1d_varlen_states(x, offsets[[1, 1]], 4).any()
    with pytest.raises(ArgumentError, match=r"cu_seqlens is \[0, 13\]"):
        causal_conv1d.causal_conv1d_varlen_states(x.cpu(), torch.tensor([0, 13]), 4)
