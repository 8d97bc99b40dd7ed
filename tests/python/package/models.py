"""A small model with random weights for each family that the patch knows."""

import contextlib
import importlib.util

import torch
import transformers

import linrec

ATTENTION = dict(num_attention_heads=2, num_key_value_heads=2, intermediate_size=32)
HEADS = dict(mamba_n_heads=4, mamba_d_head=16, mamba_n_groups=2, mamba_d_state=8, **ATTENTION)
HEADS.update(mamba_chunk_size=8, time_step_limit=(0.05, 0.9))
DELTA = dict(linear_num_key_heads=2, linear_num_value_heads=4, **ATTENTION)
DELTA.update(linear_key_head_dim=8, linear_value_head_dim=12)
DELTA.update(layer_types=["linear_attention", "full_attention"])
EXPERTS = dict(num_experts=2, num_experts_per_tok=2, moe_intermediate_size=16, head_dim=16)
SHARED_EXPERT = dict(EXPERTS, shared_expert_intermediate_size=16)
SPARSE = dict(DELTA, head_dim=16, hc_count=2, hc_lowrank=4, layer_types=None)
SPARSE.update(full_attention_interval=2, indexer_head_dim=16, indexer_budget=64)
SPARSE.update(indexer_n_heads=2, indexer_kv_heads=1, indexer_compress_ratio=2)
NGRAMS = dict(ple_layer_ids=[1], ple_embed_dim=8, heads_per_ngram=2, ngram_vocab_size_base=50)
NGRAMS.update(eos_token_id=1)
ZAMBA = dict(ATTENTION, num_hidden_layers=3, layers_block_type=["mamba", "hybrid", "hybrid"])
ZAMBA.update(mamba_d_state=8)
INKLING = dict(ATTENTION, head_dim=16, swa_num_attention_heads=2, swa_num_key_value_heads=2)
INKLING.update(swa_head_dim=16, sliding_window_size=4, d_rel=4, rel_extent=8)
INKLING.update(layer_types=["hybrid_sliding", "hybrid"], mlp_layer_types=["dense", "dense"])
LATENT = dict(ATTENTION, kv_lora_rank=8, qk_rope_head_dim=4, qk_nope_head_dim=8, v_head_dim=8)
LATENT.update(layer_types=["linear_attention", "full_attention"], mlp_layer_types=["dense"] * 2)
KDA = dict(LATENT, linear_head_dim=8, linear_num_heads=2)
INDEXED = dict(KDA, qk_rope_head_dim=0)
INDEXED.update(q_lora_rank=8, index_head_dim=8, index_n_heads=2, index_kpool=2, index_topk=64)
INDEXED.update(hc_mult=2, hc_sinkhorn_iters=2)
VISION = dict(depth=1, hidden_size=8, num_heads=2, intermediate_size=8, out_hidden_size=32)
VISION.update(projection_intermediate_size=8)

CONV = {"causal_conv"}
SCAN, SSD = CONV | {"selective_scan"}, CONV | {"ssd", "rms_norm"}
RULE = CONV | {"gated_delta", "rms_norm"}
MIXER = "gated_delta_mixer"  # takes the place of RULE where a layer continues a cache

# Each family's ops, and its config beyond what they share.
MODELS = {
    "bailing_hybrid": (RULE, dict(LATENT, head_dim=8, num_mtp_layers=0)),
    "bamba": (SSD, dict(HEADS, attn_layer_indices=[1])),
    "falcon_h1": (SSD, dict(HEADS, mamba_d_ssm=64, mamba_rms_norm=True, ssm_in_multiplier=0.7)),
    "falcon_mamba": (SCAN, {}),
    "glm5_next": (RULE, INDEXED),
    "granitemoehybrid": (SSD, dict(HEADS, layer_types=["mamba", "attention"], num_local_experts=2)),
    "inkling": (CONV, INKLING),
    "jamba": (SCAN, dict(ATTENTION, attn_layer_period=2, attn_layer_offset=1, num_experts=2)),
    "kimi_linear": (RULE, KDA),
    "lfm2": (CONV, dict(ATTENTION, full_attn_idxs=[1], conv_bias=True)),
    "lfm2_moe": (
        CONV,
        dict(ATTENTION, **EXPERTS, layer_types=["conv", "full_attention"], num_dense_layers=1),
    ),
    "lfm3": (
        CONV,
        dict(ATTENTION, num_hidden_layers=3, head_dim=16, sliding_window=4)
        | dict(layer_types=["conv", "sliding_attention", "full_attention"]),
    ),
    "mamba": (SCAN, {}),
    "mamba2": (
        SSD,
        dict(num_heads=4, head_dim=16, n_groups=2, state_size=8, chunk_size=8)
        | dict(time_step_limit=(0.02, 0.08)),
    ),
    "minimax": (
        {"gated_linear"},
        dict(ATTENTION, layer_types=["full_attention", "linear_attention"], block_size=8)
        | dict(num_local_experts=2),
    ),
    "nemotron_h": (
        SSD,
        dict(ATTENTION, layers_block_type=["mamba", "attention"], mamba_num_heads=4, n_groups=2)
        | dict(mamba_head_dim=16, ssm_state_size=8, head_dim=16, chunk_size=8),
    ),
    "olmo_hybrid": (RULE, DELTA),
    "qwen3_5": (RULE, dict(DELTA, head_dim=16)),
    "qwen3_5_moe": (RULE, DELTA | SHARED_EXPERT),
    "qwen3_next": (RULE, DELTA | SHARED_EXPERT),
    "qwen4": (RULE, SPARSE),
    "qwen4_exp": (RULE, SPARSE | SHARED_EXPERT | NGRAMS),
    "qwen4_moe": (RULE, SPARSE | SHARED_EXPERT | NGRAMS),
    "rwkv": ({"wkv4"}, dict(rescale_every=0)),
    "zamba": (SCAN, ZAMBA),
    "zamba2": (SSD, dict(ZAMBA, n_mamba_heads=4, mamba_ngroups=2, chunk_size=8, use_mem_rope=True)),
}
FAMILIES = [name for name in MODELS if importlib.util.find_spec(f"transformers.models.{name}")]


def step_ops(family):
    return {MIXER} if MODELS[family][0] == RULE else MODELS[family][0]


def build(family, device="cpu", **changes):
    name = family + "_text" * (family + "_text" in transformers.CONFIG_MAPPING)
    shared = dict(vocab_size=40, hidden_size=32, num_hidden_layers=2)
    shared.update(pad_token_id=0, bos_token_id=1, eos_token_id=None)
    config = transformers.AutoConfig.for_model(name, **shared | MODELS[family][1] | changes)
    if family == "inkling":
        model = transformers.InklingForCausalLM(config).eval()
    elif family == "glm5_next":  # which has no class for text alone
        config = transformers.Glm5NextConfig(text_config=config.to_dict(), vision_config=VISION)
        model = transformers.Glm5NextForConditionalGeneration(config).eval()
    else:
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


def tokens(*shape, device="cpu"):
    return torch.randint(2, 40, shape, device=device)


def gradients(model, logits, targets):
    loss = torch.nn.functional.cross_entropy(logits, targets)
    model.zero_grad()
    loss.backward()
    return [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]


def same_gradients(got, want):
    for a, b in zip(got, want, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=1e-4 * float(b.abs().max()) + 1e-7)


def cache_of(output):
    """The keyword that continues from a model's output."""
    names = ("cache", "cache_params", "past_key_values", "state")
    return next({name: output[name]} for name in names if name in output)
