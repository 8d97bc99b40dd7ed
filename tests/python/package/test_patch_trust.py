"""What the patch trusts, what it leaves alone, and what it tells the user."""

import copy
import functools
import importlib
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import accelerate
import peft
import pytest
import torch
import transformers

import linrec
from formulas import close
from models import RULE, build, gradients, patched, same_gradients, tokens


def source_of(family):
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def left_alone(model):
    return {row.name: row.reason for row in linrec.report_transformers(model) if not row.on_linrec}


def run_python(code, *arguments):
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)


def with_warnings(work):
    """What `work` returns, and the patch's warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = work()
    return result, [str(w.message) for w in caught if "stays on transformers" in str(w.message)]


def scaled(function, factor):
    @functools.wraps(function)
    def changed(*args, **kwargs):
        return function(*args, **kwargs) * factor

    return changed


def change_the_norm(monkeypatch, mixer):
    monkeypatch.setattr(type(mixer.norm), "forward", scaled(type(mixer.norm).forward, 1.001))


def change_the_convolution(monkeypatch, mixer):
    source = source_of("mamba2")
    monkeypatch.setattr(source, "causal_conv1d_fn", scaled(source.causal_conv1d_fn, 1.01))


def add_a_step_in_training(monkeypatch, mixer):
    original = type(mixer).forward

    @functools.wraps(original)
    def forward(self, *args, **kwargs):
        return torch.nn.functional.dropout(original(self, *args, **kwargs), 0.1, self.training)

    monkeypatch.setattr(type(mixer), "forward", forward)


def add_an_option(monkeypatch, mixer):
    original, mixer.gain = type(mixer).forward, 2

    @functools.wraps(original)
    def forward(self, *args, **kwargs):
        return original(self, *args, **kwargs) * self.gain

    monkeypatch.setattr(type(mixer), "forward", forward)


def rename_an_option(monkeypatch, mixer):
    def forward(self, hidden_states, attention_mask=None, **kwargs):
        return hidden_states

    monkeypatch.setattr(type(mixer), "forward", forward)
    del mixer.n_groups


@pytest.mark.parametrize(
    "change, part, words",
    [
        (change_the_norm, ".norm", "RMSNormGated .*differ by 0.001"),
        (change_the_convolution, "", "Mamba2Mixer .*differ by .* on a whole prompt"),
        (add_a_step_in_training, "", "Mamba2Mixer .*differ by .* in training"),
        (add_an_option, "", "Mamba2Mixer .*differ by 0.5"),
        (rename_an_option, "", "Mamba2Mixer .*does not understand.*n_groups"),
    ],
)
def test_layer_that_differs_stays_with_one_warning(change, part, words, monkeypatch):
    model, ids = build("mamba2", num_hidden_layers=1), tokens(2, 9)
    change(monkeypatch, model.backbone.layers[0].mixer)
    model.backbone.layers.append(copy.deepcopy(model.backbone.layers[0]))
    want = model(ids, use_cache=False).logits
    with patched():
        with pytest.warns(match=words) as caught:
            for _ in range(2):
                close(model(ids, use_cache=False).logits, want)
        assert len(caught) == 1
        assert list(left_alone(model)) == [f"backbone.layers.{n}.mixer{part}" for n in (0, 1)]


def test_each_model_is_checked_with_its_own_options(monkeypatch):
    models = [build("mamba2", num_hidden_layers=1) for _ in range(2)]
    mixers = [model.backbone.layers[0].mixer for model in models]
    add_an_option(monkeypatch, mixers[0])
    mixers[1].gain = 1
    with patched():
        assert with_warnings(lambda: [len(left_alone(model)) for model in models])[0] == [1, 0]
        mixers[1].gain = 3
        assert with_warnings(lambda: len(left_alone(models[1])))[0] == 1


@pytest.mark.parametrize(
    "changes, dtype, words, kept",
    [
        ({}, torch.float64, "no kernels for torch.float64", set()),
        ({"conv_kernel": 17}, torch.float32, "past a limit.*width.*16", {"rms_norm"}),
    ],
)
def test_what_linrec_lacks_goes_to_the_original(changes, dtype, words, kept, ran):
    model, ids = build("mamba2", **changes).to(dtype), tokens(2, 19)
    want = model(ids).logits
    with pytest.warns(match=words):
        linrec.patch_transformers(model)
    ran.clear()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*stays on transformers")
        close(model(ids).logits, want)
    assert set(ran) == kept


@pytest.mark.parametrize("available", [False, True])
def test_a_gpu_that_the_build_has_no_code_for_is_passed_over(available, monkeypatch):
    check = importlib.import_module("linrec._transformers.check")
    monkeypatch.setattr(check, "devices", lambda: [linrec.Device("cuda:1", available, "")])
    assert check._has_backend.__wrapped__(torch.device("cuda:1")) == available


def test_argument_is_dropped_only_if_transformers_ignores_it(monkeypatch, ran):
    source, ids = source_of("mamba2"), tokens(1, 9)
    convolve = source.causal_conv1d_fn

    def strided(x, weight, *args, dilation=1, **kwargs):
        spread = torch.nn.functional.pad(weight[..., None], (dilation - 1, 0)).flatten(1)
        return convolve(x, spread, *args, **kwargs)

    monkeypatch.setattr(source, "causal_conv1d_fn", strided)
    model = build("mamba2", use_cache=False).backbone
    plain, dilated = model(ids)[0], model(ids, dilation=2)[0]
    assert not torch.allclose(plain, dilated, atol=1e-2)
    linrec.patch_transformers(model)
    got, warned = with_warnings(lambda: model(ids, dilation=2)[0])
    close(got, dilated)
    assert len(warned) == 1 and "its argument dilation" in warned[0]

    model(ids, unrelated=torch.ones(3))
    ran.clear()
    close(model(ids, unrelated=torch.ones(3))[0], plain)
    assert ran.count("ssd") == 2 and not left_alone(model)


def test_report_gives_what_stays_by_design():
    model = build("qwen4_exp", output_gate_type="sigmoid")
    assert set(left_alone(model).values()) == {"it is not patched"}
    assert with_warnings(lambda: linrec.patch_transformers(model)) == (["qwen4_exp"], [])
    assert sorted(linrec.report_transformers(model)) == [
        ("model.layers.0.linear_attn", True, None),
        ("model.layers.0.linear_attn.norm", True, None),
        ("model.layers.0.ple", False, "its convolution is dilated"),
    ]
    model.model.layers[0].linear_attn.forward = lambda hidden_states, **kwargs: hidden_states
    assert "replaced its forward" in left_alone(model)["model.layers.0.linear_attn"]


def test_check_leaves_everything_alone():
    model, ids, calls = build("qwen3_5").train(), tokens(1, 5), []
    mixer = model.model.layers[0].linear_attn
    for module in mixer.in_proj_qkv, mixer.norm:
        module.register_forward_hook(lambda module, *_: calls.append(module))
    weights, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with patched():
        cache = transformers.DynamicCache(config=model.config)
        model(ids, past_key_values=cache)
    assert calls == [mixer.in_proj_qkv, mixer.norm] and cache.get_seq_length() == 5
    assert torch.equal(torch.get_rng_state(), generator) and mixer.training
    assert all(p.grad is None for p in model.parameters())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_check_does_not_call_an_installed_kernel_package(tmp_path):
    """Such a package may need a GPU. This one always fails."""
    (tmp_path / "causal_conv1d.py").write_text("def causal_conv1d_fn(x, *a, **k): raise OSError")
    code = """
import sys
sys.path[:0] = sys.argv[1:]
import linrec, models
model = models.build("lfm2")
linrec.patch_transformers(model)
assert all(row.on_linrec for row in linrec.report_transformers(model))
model(models.tokens(1, 5))
"""
    run_python(code, tmp_path, Path(__file__).parent)


def calls_of(model, ran):
    model(tokens(1, 3))
    ran.clear()
    model(tokens(1, 3))
    return set(ran)


def test_one_model_and_its_copies(ran):
    model, other = build("qwen3_5"), build("qwen3_5")
    forward = type(model.model).forward
    assert linrec.patch_transformers(model) == ["qwen3_5"]
    twin = copy.deepcopy(model)
    assert [calls_of(each, ran) for each in (model, twin, other)] == [RULE, RULE, set()]
    linrec.unpatch_transformers(model)
    assert [calls_of(each, ran) for each in (model, twin)] == [set(), RULE]
    linrec.patch_transformers()
    linrec.unpatch_transformers(twin)
    assert [calls_of(each, ran) for each in (model, twin, other)] == [RULE, set(), RULE]
    linrec.unpatch_transformers()
    assert type(model.model).forward is forward and not calls_of(other, ran)


def test_pickled_model_is_patched_in_another_process(tmp_path):
    model = build("mamba2")
    with patched():
        assert b"linrec" not in pickle.dumps(model)
    linrec.patch_transformers(model)
    torch.save(model, tmp_path / "model.pt")
    code = """
import sys, torch
model = torch.load(sys.argv[1], weights_only=False)
ids = torch.tensor([[3, 4, 3, 4]])
first, second = model(ids, position_ids=ids - 3).logits.chunk(2, 1)
torch.testing.assert_close(first, second)
"""
    run_python(code, tmp_path / "model.pt")


def test_patch_before_the_models_are_imported():
    code = """
import linrec
linrec.patch_transformers()
import torch, transformers
config = transformers.MambaConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1)
model, ids = transformers.MambaModel(config), torch.ones(1, 3, dtype=torch.long)
model(ids)
with torch.profiler.profile() as profile:
    model(ids)
assert not [event for event in profile.events() if "conv1d" in event.name]
"""
    run_python(code)


@pytest.mark.parametrize("version", ["4.57.6", "5.9.0", "5.15.1"])
def test_old_version_is_refused(version, monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    with pytest.raises(linrec.Error, match=f"transformers {version}: install 5.16"):
        linrec.patch_transformers()


def test_family_that_has_changed_is_left_alone(monkeypatch):
    monkeypatch.delattr(source_of("mamba"), "MambaMixer")
    monkeypatch.setattr(source_of("lfm2").Lfm2ShortConv, "forward", lambda self, *args: args[0])
    with pytest.warns(match="lfm2 .*forward does not start with.*mamba .*MambaMixer"):
        assert not {"lfm2", "mamba"} & set(linrec.patch_transformers())


def test_model_that_is_not_one_of_the_families():
    with pytest.warns(match="knows no layer of this Linear"):
        assert linrec.patch_transformers(torch.nn.Linear(1, 1)) == []
    with pytest.raises(linrec.ArgumentError, match="model is a str"):
        linrec.patch_transformers("qwen3_5")


@pytest.mark.parametrize(
    "family, targets",
    [("qwen3_5", ["in_proj_qkv", "in_proj_a", "out_proj"]), ("mamba", ["in_proj", "x_proj"])],
)
def test_lora(family, targets, device, ran):
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    # Dropout draws its mask in memory order, and transformers gives x_proj a transposed input.
    config.lora_dropout = 0.0 if "x_proj" in targets else 0.2
    model = peft.get_peft_model(build(family, device), config).train()
    ids = tokens(1, 9, device=device)

    def train():
        torch.manual_seed(1)
        logits = model(ids, use_cache=False).logits[0]
        return [logits, *gradients(model, logits, ids[0])]

    want = train()
    with patched():
        same_gradients(train(), want)
    assert "causal_conv_backward" in ran


class Int8Linear(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.out_features, self.in_features = linear.weight.shape
        self.scale, self.bias = float(linear.weight.detach().abs().max()) / 127, linear.bias
        self.weight = torch.nn.Buffer((linear.weight / self.scale).round().to(torch.int8))

    def forward(self, x):
        return torch.nn.functional.linear(x, self.weight * self.scale, self.bias)


@pytest.mark.parametrize("family", ["jamba", "nemotron_h"])
def test_quantised_projections(family, ran):
    model, ids = build(family), tokens(2, 9)
    model.config._is_quantized = True
    for module in list(model.modules()):
        for name, child in module.named_children():
            if name.endswith("_proj") and isinstance(child, torch.nn.Linear):
                setattr(module, name, Int8Linear(child))
    want = model(ids).logits
    with patched():
        close(model(ids).logits, want)
        assert ran and not left_alone(model)


@pytest.mark.parametrize("family", ["mamba", "qwen3_5"])
def test_model_that_was_offloaded_before_the_patch(family, ran):
    model, ids = build(family), tokens(1, 6)
    want = model(ids).logits
    accelerate.cpu_offload(model, "cpu")
    with patched():
        got = model(ids.repeat(1, 2), position_ids=torch.arange(12)[None] % 6).logits
        assert not left_alone(model)
    close(got, want.repeat(1, 2, 1))
    assert not calls_of(model, ran)
