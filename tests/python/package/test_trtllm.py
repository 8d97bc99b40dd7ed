"""The serving layer: against the library's own whole layer, and across two processes."""

from types import SimpleNamespace

import pytest
import torch

import linrec
from formulas import close, exact
from linrec.compat.trtllm import Mamba2, MambaCacheManager, RMSNormGroup

SIZES = dict(d_model=12, d_state=8, d_conv=4, expand=2, n_groups=2, head_dim=6)


def make(config=None, device="cpu", **options):
    layer = Mamba2(**SIZES, chunk_size=64, layer_idx=1, bias=True, config=config, **options)
    cache = MambaCacheManager(
        **SIZES, num_mamba_layers=2, max_batch_size=3, config=config, device=device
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


def parallel(rank, size=2):
    return SimpleNamespace(mapping=SimpleNamespace(tp_size=size, tp_rank=rank))


def test_refusals():
    with pytest.raises(linrec.ArgumentError, match="quant_config"):
        make(SimpleNamespace(quant_config=SimpleNamespace(quant_algo="FP8")))
    with pytest.raises(linrec.ArgumentError, match="n_groups is 2.*tp_size, 4"):
        make(parallel(0, 4))
    with pytest.raises(linrec.ArgumentError, match=r"hidden_states is \[4, 12\].*seq_lens"):
        step(*make(), torch.zeros(4, 12), [1], [5], 1)
    with pytest.raises(linrec.Error, match="tp_size is 2.*0 ranks"):
        step(*make(parallel(0)), torch.zeros(4, 12), [1], [4], 1)


def one_rank(rank, folder, weights, x, want):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    layer, cache = make(parallel(rank))
    layer.load_state_dict(weights)
    layer.load_state_dict(layer.state_dict())
    assert cache.ssm_states.shape[2] == 2
    close(serve(layer, cache, *x), want)
    torch.distributed.destroy_process_group()


def test_two_processes_equal_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    layer, cache = make()
    x, weights = torch.randn(2, 7, 12), randomised(layer).state_dict()
    torch.multiprocessing.spawn(one_rank, (tmp_path, weights, x, serve(layer, cache, *x)), nprocs=2)
