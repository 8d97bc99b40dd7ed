"""Snapshots, histories, raw gates and the mixer, through Python."""

import numpy as np
import pytest
import torch
from torch.nn.functional import softplus

import linrec
from formulas import POOLED, along_time, close, close_with_gradients, exact, leaves, problem
from models import build


def prefix(name, given, tokens):
    return {k: v[:, :tokens] if along_time(name, k) else v for k, v in given.items()}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", POOLED)
def test_snapshots_are_the_states_of_prefixes(name, compiled, device):
    given = problem(name, device, time=20)
    start = given.pop("state_in")
    pool = torch.cat([start, start, start])
    table = torch.tensor([[2, 3], [-1, 5]], device=device)
    counts = torch.tensor([[1, 17], [2, 9]], device=device)

    def run(pool):
        snapshots = dict(snapshot_slots=table, snapshot_tokens=counts)
        return getattr(linrec, name)(**given, state_in=pool, state_out=pool, **snapshots)

    out = (torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run)(pool)
    close(out, exact(name, **given, state_in=start)[0])
    for row, sequence, tokens in (0, 0, 20), (1, 1, 20), (2, 0, 1), (3, 0, 17), (5, 1, 9):
        close(pool[row], exact(name, **prefix(name, given, tokens), state_in=start)[1][sequence])
    assert torch.equal(pool[4], start[0])


def test_a_new_pool_is_zero_where_nothing_is_stored():
    x, weight = np.arange(1, 4, dtype=np.float32).reshape(1, 3, 1), np.ones((1, 3), np.float32)
    before = np.array([[[7, 8, 9, 10]], [[0, 0, 0, 0]]], np.float32)
    indices = dict(snapshot_slots=np.array([[1]]), history_start=np.array([1]))
    out, pool = linrec.causal_conv(
        x=x,
        weight=weight,
        state_in=before,
        history_extra=np.array([1]),
        return_state=True,
        **indices,
    )
    assert out.flatten().tolist() == [18, 12, 6]
    assert pool[:, 0].tolist() == [[1, 2, 3, 0], [9, 1, 0, 0]]


def test_spare_columns_keep_their_values_under_autograd(device):
    given = problem("causal_conv", device)
    inputs = leaves([given["x"], given["weight"]])
    want = exact("causal_conv", **given)
    pool = torch.cat([given.pop("state_in"), torch.full((2, 6, 2), 7.0, device=device)], 2)
    out = linrec.causal_conv(**given, state_in=pool, state_out=pool)
    close_with_gradients([out, pool[..., :3]], want, inputs)
    assert (pool[..., 3:] == 7).all()


def test_snapshots_refuse_gradients():
    given = problem("ssd", rows=4)
    leaves([given["x"]])
    with pytest.raises(linrec.ArgumentError, match="snapshot_slots is set.*no_grad"):
        linrec.ssd(**given, snapshot_slots=torch.tensor([[2], [3]]), return_state=True)


@pytest.mark.parametrize("floor", [None, -3.0])
def test_raw_gates(floor, device):
    given = problem("gated_delta", device, time=70)
    dt, beta = given.pop("log_decay"), given.pop("beta") * 4 - 2
    raw = dict(
        dt=dt, beta=beta, A_log=-torch.rand(4, device=device), dt_bias=torch.randn_like(dt[0, 0])
    )
    inputs = leaves({**given, **raw})
    rate, step = raw["A_log"].exp(), dt + raw["dt_bias"]
    log_decay = -rate * softplus(step) if floor is None else floor * (rate * step).sigmoid()
    want = exact("gated_delta", **given, log_decay=log_decay, beta=2 * beta.sigmoid())
    got = linrec.gated_delta(**given, **raw, decay_floor=floor, beta_max=2, return_state=True)
    close_with_gradients(got, want, inputs)


def views_of_projections(layer, x):
    """q, k, v, z, a and b, without a copy."""
    heads, keys, values = layer.num_k_heads, layer.head_k_dim, layer.value_dim // layer.num_k_heads
    if hasattr(layer, "in_proj_qkvz"):
        mixed = (
            layer.in_proj_qkvz(x).unflatten(2, (heads, -1)).split([keys, keys, values, values], 3)
        )
        b, a = layer.in_proj_ba(x).unflatten(2, (heads, -1)).chunk(2, 3)
        return dict(zip("qkvzab", [*mixed, a, b], strict=True))
    flat = layer.in_proj_qkv(x).split([layer.key_dim, layer.key_dim, layer.value_dim], 2)
    flat += layer.in_proj_z(x), layer.in_proj_a(x), layer.in_proj_b(x)
    return {name: t.unflatten(2, (heads, -1)) for name, t in zip("qkvzab", flat, strict=True)}


@pytest.mark.parametrize("share", [1, 2, 3])
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
@torch.no_grad()
def test_mixer_matches_the_layer(family, share, device):
    """Three requests go through prompts, a mixed batch, and steps."""
    layer = build(family, device, linear_num_value_heads=2 * share).model.layers[0].linear_attn
    x = torch.randn(3, 40, 32, device=device)
    want = layer(x)
    conv, ssm = x.new_zeros(3, layer.conv_dim, 3), x.new_zeros(3, 2 * share, 8, 12)
    rest = dict(conv_state_in=conv, conv_state_out=conv, ssm_state_in=ssm, ssm_state_out=ssm)
    rest.update(conv_weight=layer.conv1d.weight[:, 0], A_log=layer.A_log, dt_bias=layer.dt_bias)
    rest.update(norm_weight=layer.norm.weight, eps=layer.norm.variance_epsilon)
    done = np.zeros(3, int)
    for lengths in [20, 2, 0], [1, 30, 17], [1, 1, 1], [1, 0, 1]:
        spans = [slice(first, first + n) for first, n in zip(done, lengths, strict=True)]
        packed, wanted = (
            torch.cat([t[i, s] for i, s in enumerate(spans)])[None] for t in (x, want)
        )
        offsets = torch.tensor(np.cumsum([0, *lengths]), device=device)
        y = linrec.gated_delta_mixer(
            **views_of_projections(layer, packed), **rest, seq_offsets=offsets
        )
        close(layer.out_proj(y.flatten(2)), wanted)
        done += lengths
