"""The vLLM plug-in without vLLM, on hand-made metadata. On CUDA each step replays one graph."""

import logging
import sys
from types import SimpleNamespace

import pytest
import torch

import linrec
from formulas import close
from linrec import _vllm
from linrec._vllm import cores, steps

ROWS, DRAFTS, TOKENS = 10, 3, 12
PADDED = 3  # requests in a step, of which the last is padding


class GatedDelta:
    """Two key heads of 16, and four heads of 8."""

    build, widths, channels, state = steps.gated_delta_parts, (128, 8), 96, (4, 8, 16)

    def __init__(self, any_):
        self.tp_size, self.gqa_interleaved_layout = 1, False
        self.num_k_heads, self.head_k_dim, self.value_dim = 2, 16, 32
        self.conv1d = SimpleNamespace(weight=any_(96, 1, 4))
        self.A_log, self.dt_bias = any_(4) - 3, any_(4)
        self.norm = SimpleNamespace(weight=any_(8), eps=1e-6, activation="silu")

    def split_ba(self, ba):
        return ba.chunk(2, 1)

    def run(self, parts, pools, inputs, out):
        cores.gated_delta(self, parts, pools, *inputs, out.view(-1, 4, 8))

    def whole(self, qkvz, ba):
        views = [t.unflatten(2, (2, -1)) for t in (*qkvz.chunk(4, 2), *ba.chunk(2, 2))]
        rest = dict(conv_weight=self.conv1d.weight[:, 0], A_log=self.A_log, dt_bias=self.dt_bias)
        rest.update(zip("qkvzba", views, strict=True), norm_weight=self.norm.weight, eps=1e-6)
        return linrec.gated_delta_mixer(**rest).flatten(2)

    def metadata(self, offsets, table, accepted):
        counts = dict(num_prefills=0, num_decodes=0, num_actual_tokens=PADDED * DRAFTS)
        drafts = dict(spec_query_start_loc=offsets, spec_state_indices_tensor=table)
        return SimpleNamespace(
            **counts, **drafts, spec_sequence_masks=accepted > 0, num_accepted_tokens=accepted
        )


class Mamba2:
    """Four heads of 8, and two groups of 16."""

    build, widths, channels, state = steps.mamba2_parts, (132,), 96, (4, 8, 16)

    def __init__(self, any_):
        self.tped_intermediate_size, self.tped_conv_size, self.tped_dt_size = 32, 96, 4
        self.ssm_state_size = 16
        self.conv1d = SimpleNamespace(weight=any_(96, 1, 4), bias=any_(96))
        self.A, self.D, self.dt_bias = -any_(4).abs() / 9, any_(4), any_(4)

    def run(self, parts, pools, inputs, out):
        cores.mamba2(self, parts, pools, *inputs, out)

    def whole(self, projected):
        filters = dict(weight=self.conv1d.weight[:, 0], bias=self.conv1d.bias, silu=True)
        x, B, C = linrec.causal_conv(x=projected[..., 32:128], **filters).chunk(3, 2)
        tokens = dict(
            x=x.unflatten(2, (4, 8)), B=B.unflatten(2, (2, 16)), C=C.unflatten(2, (2, 16))
        )
        rest = dict(A=self.A, D=self.D, dt_bias=self.dt_bias, dt_softplus=True)
        return linrec.ssd(**tokens, dt=projected[..., 128:], **rest).flatten(2)

    def metadata(self, offsets, table, accepted):
        counts = dict(num_prefills=0, num_decodes=PADDED, num_decode_tokens=PADDED * DRAFTS)
        drafts = dict(query_start_loc_d=offsets, state_indices_tensor_d=table)
        return SimpleNamespace(**counts, **drafts, num_accepted_tokens=accepted)


def repeatable(step, device):
    step()
    if device == "cpu":
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


@pytest.mark.parametrize("kind", [GatedDelta, Mamba2])
def test_drafts_roll_back_and_padding_touches_no_row(kind, device):
    layer = kind(lambda *shape: torch.randn(shape, device=device))
    streams = [torch.randn(2, TOKENS, width, device=device) for width in kind.widths]
    want = layer.whole(*streams)
    columns = torch.zeros(ROWS, 3 + DRAFTS - 1, kind.channels, device=device)
    pools = cores.Pools(columns.mT, torch.zeros(ROWS, *kind.state, device=device))
    inputs = [torch.zeros(PADDED * DRAFTS, width, device=device) for width in kind.widths]
    out = torch.zeros(PADDED * DRAFTS, 32, device=device)
    shapes = (PADDED + 1,), (PADDED, DRAFTS), (PADDED,)
    indices = [torch.zeros(shape, dtype=torch.int32, device=device) for shape in shapes]
    metadata = layer.metadata(*indices)
    step = repeatable(
        lambda: layer.run(steps.shared_parts(metadata, "first", kind.build), pools, inputs, out),
        device,
    )

    done, accepted, rows = [0, 0], [1, 1], [[4, 2, 9], [1, 7, 3]]
    for order, lengths, keeps in [
        ((0, 1), (3, 3), (2, 3)),
        ((1, 0), (2, 3), (1, 1)),
        ((0, 1), (3, 1), (3, 1)),
        ((1, 0), (3, 3), (2, 3)),
    ]:
        offsets = [0, lengths[0], sum(lengths), sum(lengths)]
        table, counts = (
            [*(rows[r] for r in order), [0] * DRAFTS],
            [*(accepted[r] for r in order), 1],
        )
        for tensor, values in zip(indices, (offsets, table, counts), strict=True):
            tensor.copy_(torch.tensor(values))
        for tensor, stream in zip(inputs, streams, strict=True):
            tensor.normal_()  # for the drafts that will be rejected
            for r, first, kept in zip(order, offsets, keeps, strict=False):
                tensor[first : first + kept] = stream[r, done[r] : done[r] + kept]
        step()
        for r, first, kept in zip(order, offsets, keeps, strict=False):
            close(out[first : first + kept], want[r, done[r] : done[r] + kept])
            done[r], accepted[r] = done[r] + kept, kept
    assert not any(pool[[0, 5, 6, 8]].any() for pool in pools)


@pytest.mark.parametrize("value", [None, "0", " "])
def test_it_is_off_unless_asked_for(value, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)  # so that importing it would raise
    monkeypatch.delenv("LINREC_VLLM", raising=False)
    if value:
        monkeypatch.setenv("LINREC_VLLM", value)
    _vllm.register()
    assert "linrec._vllm.layers" not in sys.modules


def test_an_untested_version_keeps_its_layers(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.99.0+cpu"))
    monkeypatch.setenv("LINREC_VLLM", " 1")
    with caplog.at_level(logging.WARNING):
        _vllm.register()
    assert caplog.messages == [
        "linrec leaves every layer to vLLM 0.99.0+cpu, because it was tested only with 0.32.0"
    ]
    monkeypatch.setenv("LINREC_VLLM", "yes")
    with pytest.raises(ValueError, match="LINREC_VLLM is 'yes', but must be 0 or 1"):
        _vllm.register()
