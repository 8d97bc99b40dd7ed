"""Each family of models, patched against unpatched."""

import contextlib
import subprocess
import sys

import pytest
import torch
import transformers

import linrec
from formulas import close
from linrec._transformers import FAMILIES

ATTENTION = dict(num_attention_heads=2, num_key_value_heads=2, intermediate_size=32)
HEADS = dict(mamba_n_heads=4, mamba_d_head=16, mamba_n_groups=2, mamba_d_state=8, **ATTENTION)
DELTA = dict(linear_num_key_heads=2, linear_num_value_heads=4, **ATTENTION)
DELTA.update(linear_key_head_dim=8, linear_value_head_dim=12)
DELTA.update(layer_types=["linear_attention", "full_attention"])
EXPERTS = dict(num_experts=2, num_experts_per_tok=2, moe_intermediate_size=16, head_dim=16)
EXPERTS.update(shared_expert_intermediate_size=16)
SCAN, SSD = {"causal_conv", "selective_scan"}, {"causal_conv", "ssd", "rms_norm"}
RULE = {"causal_conv", "gated_delta", "rms_norm"}

# Each family's ops, and its config beyond what they share.
MODELS = {
    "bamba": (SSD, dict(HEADS, attn_layer_indices=[1], mamba_chunk_size=8)),
    "falcon_h1": (SSD, dict(HEADS, mamba_d_ssm=64, mamba_rms_norm=True, mamba_chunk_size=8)),
    "falcon_mamba": (SCAN, {}),
    "granitemoehybrid": (
        SSD,
        dict(HEADS, layer_types=["mamba", "attention"], mamba_chunk_size=8, num_local_experts=2),
    ),
    "jamba": (SCAN, dict(ATTENTION, attn_layer_period=2, attn_layer_offset=1, num_experts=2)),
    "lfm2": ({"causal_conv"}, dict(ATTENTION, full_attn_idxs=[1], conv_bias=True)),
    "mamba": (SCAN, {}),
    "mamba2": (SSD, dict(num_heads=4, head_dim=16, n_groups=2, state_size=8, chunk_size=8)),
    "nemotron_h": (
        SSD,
        dict(ATTENTION, layers_block_type=["mamba", "attention"], mamba_num_heads=4, n_groups=2)
        | dict(mamba_head_dim=16, ssm_state_size=8, head_dim=16, chunk_size=8),
    ),
    "olmo_hybrid": (RULE, DELTA),
    "qwen3_5": (RULE, dict(DELTA, head_dim=16)),
    "qwen3_5_moe": (RULE, DELTA | EXPERTS),
    "qwen3_next": (RULE, DELTA | EXPERTS),
    "rwkv": ({"wkv4"}, dict(rescale_every=0)),
}
PACKING = sorted(set(MODELS) - {"falcon_mamba", "jamba", "mamba", "mamba2", "rwkv"})


def build(family, device="cpu", **changes):
    name = family + "_text" * family.startswith("qwen3_5")
    shared = dict(vocab_size=40, hidden_size=32, num_hidden_layers=2)
    shared.update(pad_token_id=0, bos_token_id=1, eos_token_id=None)
    config = transformers.AutoConfig.for_model(name, **shared | MODELS[family][1] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():  # so that no bias is 0, no norm's weight 1, and the mixers matter
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
    return model.to(device)


@contextlib.contextmanager
def patched():
    linrec.patch_transformers()
    try:
        yield
    finally:
        linrec.unpatch_transformers()


def prompts(family, device):
    """Two rows, one of them padded on the left. RWKV has no mask, and decodes one row only."""
    ids = torch.randint(2, 40, (1 if family == "rwkv" else 2, 19), device=device)
    mask = torch.ones_like(ids)
    mask[1:, :5] = 0
    return dict(input_ids=ids * mask, attention_mask=mask)


def test_every_family_is_tested_and_patched():
    assert sorted(MODELS) == sorted(FAMILIES) and len(MODELS) == 14
    module = transformers.models.mamba2.modeling_mamba2
    before = module.mamba2_chunk_scan, module.MambaRMSNormGated.forward
    with patched():
        assert linrec.patch_transformers() == sorted(MODELS)
        assert module.mamba2_chunk_scan is not before[0]
    assert (module.mamba2_chunk_scan, module.MambaRMSNormGated.forward) == before


@pytest.mark.parametrize("family", MODELS)
def test_logits_and_gradients(family, device, ran):
    model, given = build(family, device).train(), prompts(family, device)
    real = given["attention_mask"].bool()

    def train():
        logits = model(**given, use_cache=False).logits[real]
        loss = torch.nn.functional.cross_entropy(logits, given["input_ids"][real])
        gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        return logits, gradients

    want, gradients = train()
    assert not ran
    with patched():
        got, ours = train()
    assert set(ran) == {op + way for op in MODELS[family][0] for way in ("", "_backward")}
    close(got, want)
    for a, b in zip(ours, gradients, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=1e-4 * float(b.abs().max()) + 1e-8)


@pytest.mark.parametrize("family", MODELS)
def test_cached_generation(family, device, ran):
    model, given = build(family, device), prompts(family, device)
    options = dict(max_new_tokens=4, do_sample=False, return_dict_in_generate=True)
    rows = slice(1 if family == "falcon_h1" else None)  # unpatched, it decodes one row only
    want = model.generate(**{k: v[rows] for k, v in given.items()}, **options, output_logits=True)
    with patched():
        got = model.generate(**given, **options, output_logits=True)
        assert all(ran.count(op) >= 4 for op in MODELS[family][0])
        mask = torch.nn.functional.pad(given["attention_mask"], (0, 3), value=1)
        positions = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        whole = model(got.sequences[:, :-1], attention_mask=mask, use_cache=False, **positions)
    assert torch.equal(got.sequences[rows], want.sequences)
    close(torch.stack(got.logits)[:, rows], torch.stack(want.logits))
    close(torch.stack(got.logits, 1), whole.logits[:, -4:])


@pytest.mark.parametrize("family", ["mamba", "nemotron_h", "qwen3_5", "rwkv"])
def test_bfloat16_and_autocast(family, device, ran):
    model, ids = build(family, device), prompts(family, device)["input_ids"][:1]
    want = model(ids).logits
    with patched():
        with torch.autocast(device, torch.bfloat16):
            mixed = model(ids).logits
        mixed.float().sum().backward()
        narrow = model.bfloat16()(ids).logits
    assert MODELS[family][0] <= set(ran)
    close(mixed, want, 0.05)
    close(narrow, want, 0.05)


@pytest.mark.parametrize("keyword", ["cu_seq_lens_q", "seq_idx"])
@pytest.mark.parametrize("family", PACKING)
def test_packed_samples_equal_the_samples_alone(family, keyword, device):
    if (family, keyword) == ("lfm2", "cu_seq_lens_q"):
        pytest.skip("LFM2 passes only seq_idx down")
    model, lengths = build(family, device), torch.tensor([7, 2, 10], device=device)
    ids = torch.randint(2, 40, (1, 19), device=device)
    positions = torch.cat([torch.arange(n, device=device) for n in lengths])[None]
    numbers = torch.arange(3, device=device).repeat_interleave(lengths)[None].int()
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    packing = {keyword: numbers if keyword == "seq_idx" else offsets}
    want = torch.cat([model(sample).logits for sample in ids.split(lengths.tolist(), 1)], 1)
    # Attention is told of the samples by a mask, since not every family reads the positions.
    visible = (numbers.mT == numbers).tril()[None, None]
    with patched():
        got = model(ids, visible, position_ids=positions, use_cache=False, **packing).logits
    close(got, want)


@pytest.mark.parametrize("family", ["mamba2", "qwen3_5"])
def test_continued_prompt_trains(family, device):
    model, ids = build(family, device), torch.randint(2, 40, (2, 19), device=device)
    cache = "cache_params" if family == "mamba2" else "past_key_values"
    want = model(ids, use_cache=False).logits[:, 12:]
    with patched():
        with torch.no_grad():
            first = model(ids[:, :12], use_cache=True)
        got = model(ids[:, 12:], use_cache=True, **{cache: first[cache]}).logits
        got.sum().backward()
    close(got, want)


@pytest.mark.parametrize("family", ["mamba", "mamba2", "qwen3_5"])
def test_patched_model_compiles_whole(family, device, ran):
    model, ids = build(family, device), torch.randint(2, 40, (2, 19), device=device)
    with patched(), torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        got = compiled(ids, use_cache=False).logits
    assert set(ran) == MODELS[family][0]
    close(got, model(ids, use_cache=False).logits)


@pytest.mark.parametrize(
    "change, dtype, kept",
    [
        ({}, torch.float64, set()),
        ({"hidden_act": "gelu"}, torch.float32, {"ssd", "rms_norm"}),
        ({"conv_kernel": 17}, torch.float32, {"ssd", "rms_norm"}),
    ],
)
def test_what_linrec_lacks_goes_to_the_original(change, dtype, kept, ran):
    model, ids = build("mamba2", **change).to(dtype), torch.randint(2, 40, (2, 19))
    want = model(ids).logits
    with patched():
        close(model(ids).logits, want)
    assert set(ran) == kept


def test_family_that_has_changed_is_left_alone(monkeypatch):
    module = transformers.models.mamba.modeling_mamba
    monkeypatch.setattr(module, "mamba_selective_scan", lambda dt, hidden_states: None)
    convolve = module.causal_conv1d_fn
    with pytest.warns(match="mamba_selective_scan takes dt, hidden_states"), patched():
        assert module.causal_conv1d_fn is convolve


def test_patch_before_the_models_are_imported():
    code = """
import linrec
linrec.patch_transformers()
import torch, transformers
config = transformers.MambaConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1)
model, ids = transformers.MambaModel(config), torch.ones(1, 3, dtype=torch.long)
with torch.profiler.profile() as profile:
    model(ids)
assert not [event for event in profile.events() if "conv1d" in event.name]
"""
    subprocess.run([sys.executable, "-c", code], check=True)
