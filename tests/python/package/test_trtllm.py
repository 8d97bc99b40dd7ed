"""The serving layer: against the library's own whole layer, and across two processes."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import linrec
from formulas import close, exact
from linrec.compat.trtllm import Mamba2, MambaCacheManager, RMSNormGroup

SIZES = dict(d_model=12, d_state=8, d_conv=4, expand=2, n_groups=2, head_dim=6)


def make(config=None, device="cpu", **options):
    sizes = {name: options.pop(name, size) for name, size in SIZES.items()}
    layer = Mamba2(**sizes, chunk_size=64, layer_idx=1, bias=True, config=config, **options)
    cache = MambaCacheManager(
        **sizes, num_mamba_layers=2, max_batch_size=3, config=config, device=device
    )
    return layer.to(device), cache


def randomised(layer):
    weights = {k: torch.randn_like(v) / 2 for k, v in layer.state_dict().items()}
    layer.load_state_dict({**weights, "A": -weights["A"].abs()})
    return layer


def step(layer, cache, x, ids, lengths, contexts):
    metadata = SimpleNamespace(
        request_ids=ids, seq_lens=torch.tensor(lengths), num_contexts=contexts
    )
    return layer(x, metadata, cache.get_params(metadata))


def serve(layer, cache, a, b):
    """Request a's prompt, then b's prompt beside a's next token, then a token of each."""
    first = step(layer, cache, a[:5], [700], [5], 1)
    second = step(layer, cache, torch.cat([b[:6], a[5:6]]), ["b", 700], [6, 1], 1)
    third = step(layer, cache, torch.cat([a[6:], b[6:]]), [700, "b"], [1, 1], 0)
    return torch.stack(
        [torch.cat([first, second[6:], third[:1]]), torch.cat([second[:6], third[1:]])]
    )


@pytest.mark.parametrize("plain", [False, True])
def test_requests_equal_whole_sequences(plain, device):
    layer, cache = make(device=device, apply_silu=not plain, delta_softplus=not plain)
    x, w = torch.randn(2, 7, 12), randomised(layer).state_dict()
    names = dict(in_weight="in_proj.weight", in_bias="in_proj.bias", A="A", D="D")
    names.update(conv_weight="conv1d.weight", conv_bias="conv1d.bias", dt_bias="dt_bias")
    names.update(norm_weight="norm.weight", out_weight="out_proj.weight", out_bias="out_proj.bias")
    assert sorted(w) == sorted(names.values())
    weights = {field: w[key].cpu() for field, key in names.items()}
    options = dict(groups=2, no_silu=plain, no_softplus=plain, return_state=True)
    want, conv, ssm = linrec.mamba2(x=x, **weights, **options)
    close(serve(layer, cache, *x.to(device)).cpu(), want)
    close(cache.conv_states[1, :2].cpu(), conv.mT)
    close(cache.ssm_states[1, :2].cpu(), ssm.mT)
    assert not cache.ssm_states[0].any()


def test_padded_rows(device):
    (layer, cache), (padded, other) = make(device=device), make(device=device, remove_padding=False)
    padded.load_state_dict(randomised(layer).state_dict())
    x = torch.randn(2, 5, 12, device=device)
    want = step(layer, cache, torch.cat([x[0, :2], x[1]]), [1, 2], [2, 5], 2)
    got = step(padded, other, x, [1, 2], [2, 5], 2)
    close(torch.cat([got[0, :2], got[1]]), want)
    assert not got[0, 2:].any()


def test_slots():
    _, cache = make()

    def slots(ids):
        return cache.get_params(SimpleNamespace(request_ids=ids)).indices.tolist()

    assert slots([2**40, 9]) == [0, 1] and slots(None) == [2]
    with pytest.raises(linrec.Error, match="2 new requests, but 1 free"):
        slots([3, 4])
    with pytest.raises(linrec.ArgumentError, match="twice"):
        slots([9, 9])
    cache.ssm_states.fill_(1)
    cache.free(2**40)
    assert slots([9, 3, 4]) == [1, 0, 2] and slots(None) == [-1]
    assert cache.ssm_states[:, 1].all() and not cache.ssm_states[:, 0].any()
    with pytest.raises(linrec.ArgumentError, match="request 5 has no slot"):
        cache.free(5)


def test_group_norm(device):
    norm, x = RMSNormGroup(12, 3, eps=0.5, device=device), torch.randn(2, 1, 5, 12, device=device)
    weight = torch.nn.init.normal_(norm.weight).view(3, 4)
    close(
        norm(x), exact("rms_norm", x=x.unflatten(3, (3, 4)), weight=weight, eps=0.5)[0].flatten(3)
    )


def parallel(rank, size=2, algorithm=None):
    mapping = SimpleNamespace(tp_size=size, tp_rank=rank)
    return SimpleNamespace(mapping=mapping, quant_config=SimpleNamespace(quant_algo=algorithm))


def quantise(weights, algorithm):
    """A checkpoint as the published ones are stored, and the float weights that it stands for."""
    stored, plain = dict(weights), dict(weights)
    for key in "in_proj.weight", "out_proj.weight":
        rows, columns = weights[key].shape
        dtype = torch.int8 if algorithm == "W8A16" else torch.float8_e4m3fn
        stored[key] = (torch.rand(rows, columns) * 250 - 125).to(dtype)
        if algorithm == "FP8_BLOCK_SCALES":
            blocks = (torch.rand(-(-rows // 128), -(-columns // 128)) / 1000).bfloat16()
            stored[key + "_scale_inv"] = blocks
            scale = blocks.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
        else:
            scale = stored[key + "_scale"] = (
                torch.rand(() if algorithm == "FP8" else (rows, 1)) / 200
            )
            stored[key.replace("weight", "input_scale")] = torch.tensor(0.3)
        plain[key] = stored[key].float() * scale.float()
    return stored, plain


WIDE = dict(d_model=144, head_dim=24)  # so that two ranks cut through blocks on both axes


@pytest.mark.parametrize("name", ["FP8", "fp8_per_channel_per_token ", "FP8_BLOCK_SCALES", "W8A16"])
def test_quantised_weights(name, device):
    (whole, cache), x = make(device=device, **WIDE), torch.randn(2, 7, 144, device=device)
    stored, plain = quantise(randomised(whole).cpu().state_dict(), name)
    whole.to(device).load_state_dict(plain)
    want = serve(whole, cache, *x)
    layer, cache = make(parallel(0, 1, name), device, **WIDE)
    for weights in plain, stored, None:  # a checkpoint may have left a layer in floats
        layer.load_state_dict(weights or layer.state_dict())
        close(serve(layer, cache, *x), want)
    layer.bfloat16()
    assert layer.in_proj.weight.itemsize == 1 and layer.in_proj.weight_scale.dtype == torch.float32
    assert layer.in_proj.bias.dtype == torch.bfloat16


def test_checkpoints_that_do_not_fit():
    weights = randomised(make()[0]).state_dict()
    by_row = quantise(weights, "FP8_PER_CHANNEL_PER_TOKEN")[0]
    by_tensor = quantise(weights, "FP8")[0]
    with pytest.raises(linrec.ArgumentError, match=r"in_proj.weight_scale is .* must be \[84, 1\]"):
        make(parallel(0, 1, "FP8_PER_CHANNEL_PER_TOKEN"))[0].load_state_dict(by_tensor)
    by_halves = by_tensor | {"in_proj.weight_scale": torch.ones(2, 1)}
    with pytest.raises(linrec.ArgumentError, match=r"in_proj.weight_scale is \[2, 1\], but must"):
        make(parallel(0, 1, "FP8"))[0].load_state_dict(by_halves)
    with pytest.raises(
        linrec.ArgumentError, match="float8_e4m3fn, but quant_algo needs torch.int8"
    ):
        make(parallel(0, 1, "W8A16"))[0].load_state_dict(by_row)
    with pytest.raises(linrec.ArgumentError, match="but there is no quant_config"):
        make()[0].load_state_dict(by_row, strict=False)
    del by_row["in_proj.weight_scale"]
    with pytest.raises(linrec.ArgumentError, match="in_proj.weight_scale is missing"):
        make(parallel(0, 1, "FP8"))[0].load_state_dict(by_row, strict=False)


def test_refusals():
    with pytest.raises(linrec.ArgumentError, match="quant_algo is NVFP4, but linrec has only FP8"):
        make(parallel(0, 1, "NVFP4"))
    with pytest.raises(linrec.ArgumentError, match="n_groups is 2.*tp_size, 4"):
        make(parallel(0, 4))
    with pytest.raises(linrec.ArgumentError, match=r"hidden_states is \[4, 12\].*seq_lens"):
        step(*make(), torch.zeros(4, 12), [1], [5], 1)
    with pytest.raises(linrec.Error, match="tp_size is 2.*0 ranks"):
        step(*make(parallel(0)), torch.zeros(4, 12), [1], [4], 1)


def one_rank(rank, folder, problems):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for groups, algorithm, weights, x, want in problems:
        layer, cache = make(parallel(rank, 2, algorithm), n_groups=groups, **WIDE)
        layer.load_state_dict(weights)
        layer.load_state_dict(layer.state_dict())
        assert cache.ssm_states.shape[2] == 6
        with patch.object(
            torch.distributed, "all_reduce", wraps=torch.distributed.all_reduce
        ) as sums:
            close(serve(layer, cache, *x), want)
        assert sums.call_count == 3  # one for each step
    norm, x = RMSNormGroup(12, 1, config=parallel(rank)), torch.arange(24.0).view(2, 12)
    close(norm(x.chunk(2, 1)[rank]), RMSNormGroup(12, 1)(x).chunk(2, 1)[rank])
    torch.distributed.destroy_process_group()


def test_two_processes_equal_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    problems = []
    for groups, algorithm in (2, None), (1, None), (2, "FP8_BLOCK_SCALES"), (1, "W8A16"):
        layer, cache = make(n_groups=groups, **WIDE)
        x, weights = torch.randn(2, 7, 144), randomised(layer).state_dict()
        stored, plain = quantise(weights, algorithm) if algorithm else (weights, weights)
        stored = {key: value.clone() for key, value in stored.items()}
        layer.load_state_dict(plain)
        problems.append((groups, algorithm, stored, x, serve(layer, cache, *x)))
    torch.multiprocessing.spawn(one_rank, (tmp_path, problems), nprocs=2)
