"""Context parallel on gloo processes, against the same call in one process."""

from datetime import timedelta
from itertools import accumulate, product

import pytest
import torch
from torch import distributed

import linrec
import linrec.distributed
from formulas import close

TIME = 96
# Each has an empty rank or one that is shorter than the filter, or else even shares.
LENGTHS = {2: [[48, 48], [1, 95]], 3: [[32, 32, 32], [40, 2, 54]], 4: [[24] * 4, [30, 1, 0, 65]]}
OFFSETS = [
    None,
    [0, 96],
    [0, 5, 90, 96],  # one sequence spans all ranks
    [0, 24, 32, 32, 48, 72, 96],  # boundaries where ranks end, and an empty sequence
    [3, 41, 41, 50],  # tokens outside every sequence, and whole ranks of them
    [7],
]


def problems(batch):
    """Each op's tensors along time, its parameters and its options. Memories outlast a rank."""

    def tokens(*shape):
        return torch.randn(batch, TIME, *shape)

    keys = dict(q=tokens(1, 40), k=tokens(1, 40), v=tokens(2, 6))
    yield (
        "gated_delta",
        dict(**keys, dt=tokens(2), beta=tokens(2).sigmoid() / 4),
        dict(A_log=torch.full((2,), -6.0), dt_bias=torch.randn(2)),
        dict(qk_l2norm=True),
    )
    slow = dict(A_log=torch.full((2,), -6.0), dt_bias=torch.randn(2, 40))
    gates = dict(dt=tokens(2, 40), beta=tokens(2).sigmoid() / 4)
    yield "gated_delta", keys | gates, slow, dict(qk_l2norm=True)
    unit = torch.nn.functional.normalize(tokens(2, 40), dim=3)
    yield "gated_linear", keys | dict(dt=tokens(2, 40), a=-unit, b=unit / 4), slow, {}
    yield "gated_linear", keys | dict(dt=tokens(2, 40)), slow | dict(bonus=torch.randn(2, 40)), {}
    yield (
        "ssd",
        dict(x=tokens(2, 6), dt=tokens(2), B=tokens(1, 8), C=tokens(1, 8), z=tokens(2, 6)),
        dict(A=-torch.rand(2) / 100, D=torch.randn(2), dt_bias=torch.randn(2)),
        dict(dt_softplus=True),
    )
    filters = dict(weight=torch.randn(5, 4), bias=torch.randn(5))
    yield "causal_conv", dict(x=tokens(5)), filters, dict(silu=True)


def train(function, tensors, d_out, **options):
    leaves = {key: value.clone().requires_grad_() for key, value in tensors.items()}
    out = function(**leaves, **options).mul_(2)  # the result is a tensor like any other
    out.backward(d_out)
    return {"out": out.detach()} | {key: leaf.grad for key, leaf in leaves.items()}


def compare(rank, lengths, offsets, device):
    own = slice(*[0, *accumulate(lengths)][rank : rank + 2])
    for name, along, parameters, options in problems(2 if offsets is None else 1):
        along, parameters = ({k: v.to(device) for k, v in d.items()} for d in (along, parameters))
        packing = None if offsets is None else torch.tensor(offsets, device=device)
        d_out = torch.randn_like(along.get("v", along.get("x")))
        want = train(
            getattr(linrec, name), along | parameters, d_out, seq_offsets=packing, **options
        )
        part = {key: value[:, own] for key, value in along.items()}
        function = getattr(linrec.distributed, name)
        got = train(function, part | parameters, d_out[:, own], seq_offsets=offsets, **options)
        for key, value in got.items():
            if key in parameters:
                distributed.all_reduce(value)
                close(value, want[key], 2e-4)
            else:
                whole = want[key].clone()
                whole[:, own] = value
                close(whole, want[key], 2e-5)
        with torch.no_grad():
            out = function(**part, **parameters, **options, seq_offsets=packing)
        assert torch.equal(out, got["out"] / 2)


def disagree(rank):
    call, odd = linrec.distributed.causal_conv, rank == 1
    x, weight = torch.zeros(1, 4, 5), torch.zeros(5, 4)
    with pytest.raises(linrec.ArgumentError, match="ranks 0 and 1 disagree about shapes"):
        call(x=x, weight=weight[:, odd:])
    with pytest.raises(linrec.ArgumentError, match="disagree about seq_offsets"):
        call(x=x, weight=weight, seq_offsets=[0, 3, 8] if odd else [0, 8])
    with pytest.raises(linrec.ArgumentError, match="disagree about options"):
        call(x=x, weight=weight, silu=odd)
    with pytest.raises(linrec.ArgumentError, match="disagree about whether there are gradients"):
        call(x=x.clone().requires_grad_(odd), weight=weight)
    with pytest.raises(
        linrec.ArgumentError, match="channels is 5" if odd else "rank 1 has refused"
    ):
        call(x=x, weight=weight[odd:])
    with pytest.raises(linrec.ArgumentError, match="takes no state_in" if odd else "rank 1 has"):
        call(x=x, weight=weight, state_in=torch.zeros(1, 5, 3) if odd else None)
    with pytest.raises(linrec.ArgumentError, match="must lie within the .* tokens of all ranks"):
        call(x=x, weight=weight, seq_offsets=[0, 99])


def one_rank(rank, ranks, folder, device):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store, limit = f"file://{folder}/store", timedelta(seconds=120)
    distributed.init_process_group("gloo", store, limit, world_size=ranks, rank=rank)
    disagree(rank)
    for lengths, offsets in product(LENGTHS[ranks], OFFSETS):
        compare(rank, lengths, offsets, device)
    distributed.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_ranks_equal_one_process(ranks, tmp_path, monkeypatch, device):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(one_rank, (ranks, tmp_path, device), nprocs=ranks)
