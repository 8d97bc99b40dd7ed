"""Quantised weights against PyTorch's own reading of their codes, and shards that share a norm."""

import numpy as np
import pytest
import torch

import linrec
from formulas import close

CODE_TYPES = [torch.float8_e4m3fn, torch.int8]


@pytest.mark.parametrize("code_type", CODE_TYPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("tokens", [1, 16, 80])
@pytest.mark.parametrize("inputs", [16, 64])  # the CPU takes a whole cache line in another way
def test_every_code_in_every_place(code_type, dtype, tokens, inputs, device):
    codes = torch.zeros(256, inputs, inputs, dtype=torch.uint8)
    codes.diagonal(dim1=1, dim2=2).copy_(torch.arange(256).unsqueeze(1))
    weight = codes.view(code_type).flatten(0, 1)
    x = torch.ones(1, tokens, inputs, dtype=dtype, device=device)
    got = linrec.linear(x=x, weight=weight.to(device), out_dtype=torch.float32)
    want = weight.float().sum(1).expand_as(got)
    assert want.isnan().any() == code_type.is_floating_point
    torch.testing.assert_close(got.cpu(), want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("code_type", CODE_TYPES)
@pytest.mark.parametrize("block", [(0, 0), (1, 0), (0, 1), (128, 128), (7, 48), (500, 500)])
@pytest.mark.parametrize("tokens", [3, 70])
def test_blocks_with_ragged_edges(code_type, block, tokens, device):
    weight, x = (torch.rand(150, 272) * 250 - 125).to(code_type), torch.randn(1, tokens, 272)
    rows, columns = (torch.arange(n) // (b or n) for n, b in zip(weight.shape, block, strict=True))
    scale = torch.randn(rows[-1] + 1, columns[-1] + 1).bfloat16()
    given = dict(x=x.to(device), weight=weight.to(device), weight_scale=scale.to(device))
    got = linrec.linear(**given, scale_rows=block[0], scale_columns=block[1])
    close(got.cpu(), x.double() @ (weight.double() * scale.double()[rows][:, columns]).T)


def test_numpy_compiler_and_autocast():
    weight = torch.randint(-128, 128, (8, 16), dtype=torch.int8)
    x, scale = torch.randn(1, 2, 16), torch.rand(8, 1)

    def project(x, weight, scale):
        return linrec.linear(x=x, weight=weight, weight_scale=scale, scale_rows=1)

    want = x @ (weight * scale).T
    close(torch.from_numpy(project(*map(np.asarray, (x, weight, scale)))), want)
    close(torch.compile(project, fullgraph=True, backend="aot_eager")(x, weight, scale), want)
    fp8 = weight.float().to(torch.float8_e4m3fn)
    with torch.autocast("cpu"):
        got = project(x, fp8, scale)
    assert torch.equal(got, project(x.bfloat16(), fp8, scale))


def test_refusals():
    x, weight = torch.zeros(1, 1, 300), torch.zeros(200, 300, dtype=torch.int8)
    message = r"weight_scale.shape\[1\] is 2, but must be 3, since weight.shape\[1\] is 300"
    with pytest.raises(linrec.ArgumentError, match=message):
        linrec.linear(
            x=x, weight=weight, weight_scale=torch.ones(2, 2), scale_rows=128, scale_columns=128
        )
    with pytest.raises(linrec.ArgumentError, match=r"must be \[row blocks, column blocks\]"):
        linrec.linear(x=x, weight=weight, weight_scale=torch.ones(200), scale_rows=1)
    with pytest.raises(linrec.ArgumentError, match="weight is torch.float8_e5m2"):
        linrec.linear(x=x, weight=weight.view(torch.float8_e5m2))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_shard_that_shares_its_norm(compiled, device):
    """Two equal shards add up to a layer whose out_weight is doubled."""
    shapes = dict(in_weight=(26, 6), conv_weight=(16, 4), A=2, D=2, dt_bias=2, norm_weight=8)
    layer = {name: torch.randn(shape, device=device) for name, shape in shapes.items()}
    layer |= dict(x=torch.randn(1, 5, 6, device=device), A=-layer["A"].abs(), groups=1)
    out_weight, out_bias = torch.randn(6, 8, device=device), torch.randn(6, device=device)
    want = linrec.mamba2(**layer, out_weight=2 * out_weight, out_bias=out_bias)
    pools = dict(conv_state_out=(1, 16, 3), ssm_state_out=(1, 2, 4, 4))
    layer |= {name: torch.zeros(shape, device=device) for name, shape in pools.items()}

    def run(out, squares):
        linrec.mamba2(**layer, out_weight=out_weight, out=out, squares=squares, norm_ranks=2)

    out, squares = torch.empty(1, 5, 6, device=device), torch.empty(1, 5, device=device)
    (torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run)(out, squares)
    close(2 * out * (2 * squares[..., None] + 1e-5) ** -0.5 + out_bias, want)
