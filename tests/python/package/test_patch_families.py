"""Each family, patched, against the judge: the unpatched model on whole samples with no cache."""

import pytest
import torch
import transformers

import linrec
from formulas import close
from linrec._transformers import families
from models import (
    FAMILIES,
    MIXER,
    MODELS,
    build,
    cache_of,
    gradients,
    patched,
    same_gradients,
    step_ops,
    tokens,
)

pytestmark = pytest.mark.filterwarnings("error:.*linrec", "error:.*stays on transformers")


def prompts(device):
    """Two rows, one of them padded on the left, with the positions that `generate` gives them."""
    mask = torch.ones(2, 19, dtype=torch.long, device=device)
    mask[1, :5] = 0
    return dict(input_ids=tokens(2, 19, device=device) * mask, attention_mask=mask)


def positions(mask):
    return (mask.cumsum(1) - 1).clamp(min=0)


def test_every_family_is_tested_and_patched():
    assert sorted(MODELS) == sorted(families.FAMILIES)
    assert len(FAMILIES) >= (26 if transformers.__version__ == "5.27.1" else 22)
    with patched():
        assert linrec.patch_transformers() == FAMILIES


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients(family, device, ran):
    model, given = build(family, device).train(), prompts(device)
    real = given["attention_mask"].bool()

    def train():
        logits = model(**given, position_ids=positions(real), use_cache=False).logits[real]
        return logits, gradients(model, logits, given["input_ids"][real])

    want = train()
    assert not ran
    linrec.patch_transformers(model)
    ran.clear()
    got = train()
    assert set(ran) - {MIXER} == {op + way for op in MODELS[family][0] for way in ("", "_backward")}
    close(got[0], want[0])
    same_gradients(got[1], want[1])


@pytest.mark.parametrize("grad_mode", [False, True])
@pytest.mark.parametrize("pieces", [[2, 9, 1, 7], [1] * 19], ids=["pieces", "steps"])
@pytest.mark.parametrize("family", FAMILIES)
def test_prompt_in_pieces(family, pieces, grad_mode, device):
    model, ids = build(family, device), tokens(2, 19, device=device)
    want, got, cache = model(ids, use_cache=False).logits, [], {}
    linrec.patch_transformers(model)
    places = torch.arange(19, device=device).expand(2, -1).split(pieces, 1)
    with torch.set_grad_enabled(grad_mode):
        for piece, place in zip(ids.split(pieces, 1), places, strict=True):
            output = model(piece, position_ids=place, use_cache=True, **cache)
            got.append(output.logits)
            cache = cache_of(output)
    close(torch.cat(got, 1), want)


@pytest.mark.parametrize("family", FAMILIES)
def test_generation_with_left_padding(family, device, ran):
    model, given = build(family, device), prompts(device)
    options = dict(do_sample=False, return_dict_in_generate=True, output_logits=True)
    linrec.patch_transformers(model)
    got = model.generate(**given, **options, max_new_tokens=4, eos_token_id=None)
    assert MODELS[family][0] <= set(ran)
    assert all(ran.count(op) >= 3 for op in step_ops(family))
    linrec.unpatch_transformers(model)
    mask = torch.nn.functional.pad(given["attention_mask"], (0, 3), value=1)
    whole = dict(attention_mask=mask, position_ids=positions(mask), use_cache=False)
    close(torch.stack(got.logits, 1), model(got.sequences[:, :-1], **whole).logits[:, -4:])


@pytest.mark.parametrize(
    "options",
    [dict(cache_implementation="static"), dict(num_beams=2), dict(prefill_chunk_size=8)],
    ids=str,
)
@pytest.mark.parametrize("family", ["nemotron_h", "qwen3_5"])
def test_ways_to_generate(family, options, device):
    model, given = build(family, device), prompts(device)
    given.update(max_new_tokens=5, do_sample=False, disable_compile=True)
    want = model.generate(**given, use_cache=False, num_beams=options.get("num_beams", 1))
    linrec.patch_transformers(model)
    assert torch.equal(model.generate(**given, **options), want)


@pytest.mark.parametrize(
    "family", ["kimi_linear", "lfm2", "mamba", "nemotron_h", "qwen3_5", "zamba"]
)
def test_cache_rolls_back(family, device):
    """Assisted decoding records the states of its drafts, and drops those that were rejected."""
    if not hasattr(transformers.Cache, "get_recurrent_states_to_keep"):
        pytest.skip("this version cannot roll a recurrent state back")
    model, ids = build(family, device), tokens(1, 12, device=device)
    want = model(ids, use_cache=False).logits
    linrec.patch_transformers(model)
    cache = transformers.DynamicCache(config=model.config)
    cache.activate_past_recording(recurrent_states_to_keep=3)
    with torch.no_grad():
        for begin, end, rejected in (0, 2, 1), (1, 8, 2), (6, 9, 3), (6, 7, 0), (7, 12, 0):
            close(model(ids[:, begin:end], cache=cache).logits, want[:, begin:end])
            cache.crop(-rejected)


@pytest.mark.parametrize(
    "family", ["jamba", "kimi_linear", "lfm2", "minimax", "qwen3_5", "rwkv", "zamba"]
)
def test_cache_passes_between_patched_and_unpatched(family, device):
    model, ids = build(family, device), tokens(1, 8, device=device)
    want, got, cache = model(ids, use_cache=False).logits, [], {}
    with torch.no_grad():
        for n, piece in enumerate(ids.split([5, 1, 1, 1], 1)):
            (linrec.unpatch_transformers if n % 2 else linrec.patch_transformers)(model)
            output = model(piece, use_cache=True, **cache)
            got.append(output.logits)
            cache = cache_of(output)
    close(torch.cat(got, 1), want)


@pytest.mark.parametrize("family", ["lfm2", "mamba2", "qwen3_5"])
def test_steps_leave_the_history_that_transformers_would(family, device):
    model, ids = build(family, device), tokens(2, 14, device=device)

    def run():
        cache = {}
        with torch.no_grad():
            for piece in ids.split([11, 1, 1, 1], 1):
                cache = cache_of(model(piece, use_cache=True, **cache))
        (cache,) = cache.values()
        layer = next(layer for layer in cache.layers if hasattr(layer, "conv_states"))
        return layer.conv_states[0], int(getattr(layer, "cumulative_length_linear", 0))

    want, length = run()
    linrec.patch_transformers(model)
    got = run()
    close(got[0], want)
    assert got[1] == length


@pytest.mark.parametrize("family", ["mamba2", "qwen3_5"])
def test_continued_prompt_trains(family, device):
    model, ids = build(family, device), tokens(2, 19, device=device)
    want = model(ids, use_cache=False).logits[:, 12:]
    linrec.patch_transformers(model)
    with torch.no_grad():
        first = model(ids[:, :12], use_cache=True)
    got = model(ids[:, 12:], use_cache=True, **cache_of(first)).logits
    got.sum().backward()
    close(got, want)


@pytest.mark.parametrize(
    "family",
    ["falcon_h1", "falcon_mamba", "inkling", "kimi_linear", "lfm2", "minimax", "nemotron_h"]
    + ["qwen3_5", "rwkv", "zamba"],
)
def test_bfloat16_and_autocast(family, device, ran):
    model, ids = build(family, device), tokens(1, 19, device=device)
    if family == "inkling":  # the mask of its default attention overflows under CUDA's autocast
        model.set_attn_implementation("eager")
    want = model(ids).logits
    with patched():
        with torch.autocast(device, torch.bfloat16):
            mixed = model(ids).logits
        mixed.float().sum().backward()
        narrow = model.bfloat16()(ids).logits
    assert {op + "_backward" for op in MODELS[family][0]} <= set(ran)
    close(mixed, want, 0.05)
    close(narrow, want, 0.05)


@pytest.mark.parametrize(
    "family, changes, kept",
    [
        ("falcon_h1", dict(mamba_rms_norm=False), {"causal_conv", "ssd"}),
        ("falcon_h1", dict(mamba_norm_before_gate=False), None),
        ("glm5_next", dict(linear_lower_bound=None), None),
        ("mamba", dict(use_bias=True, use_conv_bias=False, conv_kernel=1), None),
        ("mamba2", dict(hidden_act="gelu"), None),
        ("olmo_hybrid", dict(linear_allow_neg_eigval=False), None),
        ("qwen4_exp", dict(output_gate_type="sigmoid"), None),
    ],
)
def test_other_options(family, changes, kept, ran):
    model, ids = build(family, **changes), tokens(2, 19)
    want = model(ids).logits
    linrec.patch_transformers(model)
    ran.clear()
    close(model(ids).logits, want)
    assert set(ran) - {MIXER} == (kept or MODELS[family][0])  # the check may try a step


@pytest.mark.parametrize("family", ["mamba", "mamba2", "qwen3_5", "rwkv"])
def test_patched_model_compiles_whole(family, device, ran):
    """The check runs while the compiler traces."""
    model, ids = build(family, device), tokens(2, 19, device=device)
    want = model(ids, use_cache=False).logits
    with patched(), torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        compiled(ids, use_cache=False)
        ran.clear()
        close(compiled(ids, use_cache=False).logits, want)
    assert set(ran) == MODELS[family][0]


def test_compiled_decoding(device):
    model, ids = build("mamba2", device), tokens(2, 8, device=device)
    want = model(ids, use_cache=False).logits
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with patched(), torch.no_grad():
        cache = cache_of(model(ids[:, :5], use_cache=True))
        got = [compiled(step, use_cache=True, **cache).logits for step in ids[:, 5:].split(1, 1)]
    close(torch.cat(got, 1), want[:, 5:])


def test_patched_model_exports():
    model, ids = build("mamba", use_cache=False), tokens(2, 7)
    with patched():
        program = torch.export.export(model, (tokens(2, 7),), strict=False)
    assert "linrec.selective_scan" in str(program.graph)
    close(program.module()(ids).logits, model(ids).logits)


@pytest.mark.parametrize("family", ["lfm2", "mamba", "mamba2", "qwen3_5", "rwkv"])
def test_per_sample_gradients_by_torch_func(family, device, ran):
    model, ids = build(family, device), tokens(3, 9, device=device)
    weights = {name: p.detach() for name, p in model.named_parameters()}

    def loss(weights, sample):
        logits = torch.func.functional_call(model, weights, sample[None], dict(use_cache=False))[0]
        return torch.nn.functional.cross_entropy(logits[0], sample)

    want = [gradients(model, model(row[None], use_cache=False).logits[0], row) for row in ids]
    with patched():
        got = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, ids)
    assert {op + "_backward" for op in MODELS[family][0]} <= set(ran)
    same_gradients(got.values(), [torch.stack(each) for each in zip(*want, strict=True)])


@pytest.mark.parametrize("family", [name for name in FAMILIES if "gated_delta" in MODELS[name][0]])
def test_a_step_is_one_call_unless_its_norm_has_a_hook(family, device, ran):
    model, ids = build(family, device), tokens(2, 12, device=device)
    want = model(ids).logits
    linrec.patch_transformers(model)
    norms = [m for m in model.modules() if type(m).__name__.endswith("RMSNormGated")]
    with torch.no_grad():
        cache = cache_of(model(ids[:, :10], use_cache=True))
        ran.clear()
        close(model(ids[:, 10:11], **cache).logits, want[:, 10:11])
        assert ran == ["gated_delta_mixer"]
        norms[0].register_forward_hook(lambda *given: ran.append("hook"))
        close(model(ids[:, 11:], **cache).logits, want[:, 11:])
    assert ran[1:] == ["causal_conv", "gated_delta", "rms_norm", "hook"]


@pytest.mark.parametrize("trained", ["", "in_proj_z", "in_proj_b", "conv1d", "norm", "A_log"])
def test_a_layer_trains_as_one_function_unless_its_norm_has_a_hook(trained, device):
    model = build("qwen3_5", device).train()
    linrec.patch_transformers(model)
    layer = next(module for module in model.modules() if hasattr(module, "in_proj_qkv"))
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(name.startswith(trained))
    leaves = [parameter for parameter in layer.parameters() if parameter.requires_grad]

    def differentiate(x, **options):
        return torch.autograd.grad(layer(x).square().sum(), leaves, **options)

    inputs = torch.randn(3, 2, 19, layer.hidden_size, device=device)
    got = [differentiate(x) for x in inputs]
    with torch.autograd.graph.save_on_cpu():
        got.append(differentiate(inputs[0]))
    got.append(differentiate(inputs[1], create_graph=True))
    with pytest.raises(linrec.UnsupportedError, match="second derivatives"):
        sum(gradient.sum() for gradient in got[-1]).backward()

    seen = []
    layer.norm.register_full_backward_hook(lambda *given: seen.append(None))
    for own, x in zip(got, [*inputs, *inputs[:2]], strict=True):
        for gradient, want in zip(own, differentiate(x), strict=True):
            close(gradient, want)
    assert len(seen) == len(got)
