"""Packed samples get the results that they have alone, or the call is refused."""

import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.functional import pad

import linrec
from formulas import close
from linrec._transformers import packing
from models import FAMILIES, MODELS, build, gradients, same_gradients, tokens

LENGTHS = [7, 1, 2, 1, 10]
MARKS = ["position_ids", "seq_idx", "cu_seq_lens_q"]


def pack(samples, *marks):
    collate = transformers.DataCollatorWithFlattening(
        return_seq_idx=True, return_flash_attn_kwargs=True
    )
    batch = collate([{"input_ids": sample.tolist()} for sample in samples])
    return {name: batch[name].to(samples[0].device) for name in ("input_ids", *marks)}


def alone(model, samples):
    """The logits of all the samples' tokens, from a model that is not patched yet."""
    return torch.cat([model(sample[None], use_cache=False).logits[0] for sample in samples])


def problem(family, device="cpu", **changes):
    """A patched model, samples, and their logits alone."""
    model, samples = build(family, device, **changes), tokens(21, device=device).split(LENGTHS)
    want = alone(model, samples)
    linrec.patch_transformers(model)
    return model, samples, want


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_by_each_mark(family, device, ran):
    model, samples = build(family, device).train(), tokens(21, device=device).split(LENGTHS)
    ids, want = torch.cat(samples), alone(model, samples)
    want_gradients = gradients(model, want, ids)
    linrec.patch_transformers(model)
    if "deepseek_sparse_attention" in str(model.config):  # GLM-5 Next, in transformers 5.17
        with pytest.raises(linrec.UnsupportedError, match="cannot tell its sparse attention"):
            model(**pack(samples, "seq_idx"))
        return
    for reentrant in None, False, True:
        if reentrant is not None and model.supports_gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        for marks in *([mark] for mark in MARKS), MARKS:
            got = model(**pack(samples, *marks)).logits[0]
            model(**pack(samples[::-1], *marks))  # backward must not take this one's boundaries
            close(got, want)
            same_gradients(gradients(model, got, ids), want_gradients)
    assert {op + "_backward" for op in MODELS[family][0]} <= set(ran)


@pytest.mark.parametrize("family", ["mamba", "qwen3_5", "rwkv"])
def test_checkpointing_from_outside_the_model(family):
    model, samples = build(family), tokens(21).split(LENGTHS)
    want = gradients(model, alone(model, samples), torch.cat(samples))
    linrec.patch_transformers(model)
    blocks = model.rwkv.blocks if family == "rwkv" else model.base_model.layers
    for n, block in enumerate(blocks):
        blocks[n] = checkpoint_wrapper(block)
    got = model(**pack(samples, "position_ids")).logits[0]
    same_gradients(gradients(model, got, torch.cat(samples)), want)


@pytest.mark.parametrize("family", ["inkling", "mamba", "nemotron_h", "qwen3_5", "rwkv"])
def test_rows_that_are_packed_and_padded(family, device):
    model, samples, want = problem(family, device)
    rows = [pack(samples[:3], "position_ids"), pack(samples[3:], "position_ids")]
    rows = [row | {"attention_mask": torch.ones_like(row["input_ids"])} for row in rows]
    batch = {k: torch.cat([pad(rows[0][k], (0, 3)), pad(rows[1][k], (0, 2))]) for k in rows[0]}
    close(model(**batch).logits[batch["attention_mask"].bool()], want)


@pytest.mark.parametrize("count", [1, len(LENGTHS)])
def test_boundaries_are_found_once_a_batch(count, monkeypatch):
    model, samples, _ = problem("mamba2", num_hidden_layers=4)
    searches, search = [], packing._starts_by_offset
    monkeypatch.setattr(packing, "_starts_by_offset", lambda *a: searches.append(a) or search(*a))
    model(**pack(samples[:count], *MARKS))
    assert len(searches) == 1


@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.parametrize("family", ["inkling", "qwen3_5"])
def test_multimodal_model_around_the_backbone(family, mark):
    text, samples = build(family).config, tokens(21).split(LENGTHS)
    others = dict(vision_config=dict(depth=1, hidden_size=8, num_heads=2, intermediate_size=8))
    if family == "inkling":
        others = dict(vision_config=dict(hidden_size=8, num_hidden_layers=2, patch_size=2))
        others["audio_config"] = dict(n_mel_bins=2, mel_vocab_size=2)
    whole = getattr(transformers, family.title() + "Model")
    model = whole(whole.config_class(text_config=text.to_dict(), **others))
    want = torch.cat([model(sample[None], use_cache=False)[0] for sample in samples], 1)
    linrec.patch_transformers(model)
    close(model(**pack(samples, mark))[0], want)


@pytest.mark.parametrize("family", ["mamba", "rwkv"])
def test_result_holds_no_cache_and_nothing_of_the_patch(family):
    model, samples, want = problem(family)
    assert list(model(**pack(samples, "seq_idx"))) == ["logits"]
    (logits,) = model(**pack(samples, "seq_idx"), return_dict=False)
    close(logits[0], want)


@pytest.mark.parametrize(
    "positions, mask",
    [
        ([0, 0, 0, 1, 2, 3], [0, 0, 1, 1, 1, 1]),
        ([1, 1, 0, 1, 2, 3], [0, 0, 1, 1, 1, 1]),
        ([0, 1, 0, 0, 2, 3], [1, 1, 0, 0, 1, 1]),
        ([0, 1, 2, 3, 0, 0], [1, 1, 1, 1, 0, 0]),
        ([4, 5, 6, 6, 6, 20], [1] * 6),
        ([[[0, 1, 1, 1, 1, 3]], [[0, 1, 1, 2, 2, 3]], [[0, 1, 2, 1, 2, 3]]], None),
        ([[[0, 1, 2, 3, 4, 5]], *[[[0, 1, 0, 1, 2, 3]]] * 3], None),
    ],
    ids=["left", "left-ones", "inside", "right", "gaps", "multimodal", "text-and-multimodal"],
)
def test_positions_that_are_not_boundaries(positions, mask):
    model, positions = build("qwen3_5"), torch.tensor(positions)
    given = dict(input_ids=tokens(1, 6), position_ids=torch.atleast_2d(positions), use_cache=True)
    given["attention_mask"] = None if mask is None else torch.tensor([mask])
    want = model(**given).logits
    linrec.patch_transformers(model)
    close(model(**given).logits, want)


def test_text_row_of_multimodal_positions_marks_the_samples():
    model, samples, want = problem("qwen3_5")
    batch = pack(samples, "position_ids")
    batch["position_ids"] = batch["position_ids"].expand(4, 1, -1)
    close(model(**batch).logits[0], want)


def block_diagonal(batch):
    return (batch["seq_idx"].mT == batch["seq_idx"]).tril()[None, None]


def test_mask_that_the_caller_built():
    model, samples, want = problem("nemotron_h")
    batch = pack(samples, "seq_idx")
    visible = block_diagonal(batch)
    additive = torch.zeros(visible.shape).masked_fill(~visible, -1e9)
    for mask in visible, additive, {"full_attention": visible, "linear_attention": None}:
        close(model(**batch, attention_mask=mask).logits[0], want)


def varlen_attention(module, query, key, value, mask, scaling, **keywords):
    """Like flash attention, it takes no mask, and learns of the samples from their offsets."""
    assert mask is None and keywords["max_length_q"] == max(LENGTHS)
    ends = keywords["cu_seq_lens_k"][1:-1].tolist()
    pieces = zip(*(tensor.tensor_split(ends, 2) for tensor in (query, key, value)), strict=True)
    attend = torch.nn.functional.scaled_dot_product_attention
    outputs = [attend(*piece, is_causal=True, scale=scaling) for piece in pieces]
    return torch.cat(outputs, 2).transpose(1, 2), None


def test_other_implementations_of_attention(monkeypatch):
    model, samples, want = problem("granitemoehybrid")
    batch = pack(samples, "position_ids")
    for name in "flash_attention_2", "without_masks":
        monkeypatch.setitem(transformers.AttentionInterface._global_mapping, name, varlen_attention)
    for name in "eager", "flash_attention_2":
        model.config._attn_implementation = name
        close(model(**batch, attention_mask=torch.ones(1, 21)).logits[0], want)
    with pytest.raises(linrec.UnsupportedError, match="position_ids: flash attention takes no pad"):
        model(**batch, attention_mask=pad(torch.ones(1, 20), (0, 1)))
    model.config._attn_implementation = "without_masks"
    with pytest.raises(linrec.UnsupportedError, match="position_ids: without_masks attention"):
        model(**batch)


@pytest.mark.parametrize(
    "keywords, words",
    [
        (dict(use_cache=True), "position_ids.*use_cache=False"),
        (dict(attention_mask=torch.ones(1, 1, 21, 21).tril().bool()), "position_ids: attention_m"),
        (dict(attention_mask=dict(full_attention=None, linear_attention=None)), "position_ids"),
        (dict(seq_idx=torch.zeros(1, 20)), r"seq_idx is \[1, 20\], but must be \[1, 21\]"),
        (dict(cu_seq_lens_q=torch.tensor(LENGTHS)), "cu_seq_lens_q must rise"),
        (dict(cu_seq_lens_q=torch.tensor([0, 22])), "cu_seq_lens_q must rise"),
    ],
)
def test_refusal_names_the_cause(keywords, words):
    model, samples, _ = problem("qwen3_5")
    with pytest.raises(linrec.Error, match=words):
        model(**pack(samples, "position_ids") | keywords)


def test_cache_is_refused_and_left_alone():
    model, samples, _ = problem("qwen3_5")
    cache = transformers.DynamicCache(config=model.config)
    with pytest.raises(linrec.UnsupportedError, match="position_ids"):
        model(**pack(samples, "position_ids"), past_key_values=cache)
    assert cache.get_seq_length() == 0 and not cache.layers[0].has_previous_state[0]


def test_attention_that_depends_on_the_place_in_the_row():
    model, samples, _ = problem("inkling", log_scaling_n_floor=12)
    with pytest.raises(linrec.UnsupportedError, match="position_ids.*log_scaling_n_floor"):
        model(**pack(samples, "position_ids"))


@pytest.mark.skipif("qwen4" not in FAMILIES, reason="this version lacks Qwen4")
def test_sparse_attention_takes_one_packed_row():
    model, samples, _ = problem("qwen4")
    batch = {name: row.repeat(2, 1) for name, row in pack(samples, "position_ids").items()}
    with pytest.raises(linrec.UnsupportedError, match="position_ids: it takes one packed row"):
        model(**batch)


@pytest.mark.filterwarnings("ignore:.*stays on transformers")
def test_layer_that_is_not_on_linrec_refuses():
    model, samples, _ = problem("qwen3_5", linear_conv_kernel_dim=17)
    with pytest.raises(linrec.UnsupportedError, match="Qwen3_5GatedDeltaNet.*width.*16"):
        model(**pack(samples, *MARKS))
    assert model(**pack(samples[:1], *MARKS[:2])).logits.shape[1] == LENGTHS[0]

    model, samples, _ = problem("jamba")
    linrec.unpatch_transformers(model.model.layers[0])
    with pytest.raises(linrec.UnsupportedError, match="report_transformers"):
        model(**pack(samples, "position_ids"))


@pytest.mark.parametrize("mark", MARKS[1:])
def test_layer_called_alone_reads_the_marks(mark):
    layer, x = build("mamba").backbone.layers[0].mixer, torch.randn(1, 21, 32)
    want = torch.cat([layer(sample) for sample in x.split(LENGTHS, 1)], 1)
    linrec.patch_transformers(layer)
    close(layer(x, **{mark: pack(tokens(21).split(LENGTHS), mark)[mark]}), want)


@pytest.mark.parametrize("family", ["mamba", "qwen3_5", "rwkv"])
def test_one_compiled_graph_serves_every_packing(family, device):
    model, samples, want = problem(family, device)
    whole = [torch.cat(samples)]
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        close(compiled(**pack(samples, "position_ids")).logits[0], want)
        close(compiled(**pack(whole, "position_ids")).logits[0], alone(model, whole))


def test_compiled_graph_refuses_when_it_runs():
    model, samples, _ = problem("mamba2")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    whole = [torch.cat(samples)]
    close(compiled(**pack(whole, "position_ids"), use_cache=True).logits[0], alone(model, whole))
    with pytest.raises(RuntimeError, match="this batch is packed, but a cache"):
        compiled(**pack(samples, "position_ids"), use_cache=True)
