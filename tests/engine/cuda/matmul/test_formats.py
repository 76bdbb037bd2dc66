"""Every format through every kernel, at shapes that are no multiple of a tile."""

import numpy as np
import pytest
import torch

from engine.backends.cuda.matmul.weights import upload
from engine.weights.tensor import Tensor
from tests.dequantisers import every_byte_scale
from tests.engine.cuda.matmul.oracle import (
    FORMATS,
    MATMULS,
    assert_is_matmul,
    assert_is_mixture,
    normal,
    values,
    weights,
    width_for,
)

every_format = pytest.mark.parametrize("format", FORMATS)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@every_format
@pytest.mark.parametrize("kind", ["torch", "triton-float32"])
def test_an_embedding_is_exactly_the_dequantised_row(device, format, kind):
    table, tokens = weights(format, 1, 5, width_for(format, 1800)), torch.tensor([4, 1])
    rows = MATMULS[kind].embed(upload(table, device), tokens.to(device))
    # A card fuses the multiplication with the offset, but the multiplication is exact.
    assert torch.equal(rows.cpu().double(), values(table)[0, tokens])


@pytest.mark.parametrize("format", ["BF16", "Q8_0", "NVFP4"])
@pytest.mark.parametrize("kind", ["torch", "triton-float32"])
def test_a_whole_stack_is_dequantised(device, format, kind):
    tensor = weights(format, 2, 35, width_for(format, 130))
    actual = MATMULS[kind].dequantise(upload(tensor, device), torch.float16)
    assert torch.equal(actual.cpu(), values(tensor).float().half())


@pytest.mark.parametrize("kind", ["torch", "triton-float32"])
def test_mxfp4_has_subnormal_scales(device, kind):
    blocks = np.array([[exponent, *range(0x10, 0x20)] for exponent in (0, 1, 2, 250)], np.uint8).reshape(1, -1)
    table = Tensor("MXFP4", 1, 1, 128, lambda _: blocks)
    rows = MATMULS[kind].embed(upload(table, device), torch.tensor([0], device=device))
    assert torch.equal(rows.cpu().double(), values(table)[0])


@pytest.mark.parametrize("format", ["NVFP4", "MXFP8"])
@pytest.mark.parametrize("kind", ["torch", "triton-float32"])
def test_every_scale_of_one_byte_is_decoded(device, format, kind):
    table = every_byte_scale(format)
    tokens = torch.arange(0, table.rows, 4)  # a row has four neighbouring codes
    rows = MATMULS[kind].embed(upload(table, device), tokens.to(device))
    assert torch.equal(rows.cpu().double(), values(table)[0, tokens])


@every_format
@pytest.mark.parametrize(
    ("kind", "tokens", "rows", "columns"),
    [
        ("torch", 3, 37, 700),
        ("matvec", 1, 3, 700),
        slow("triton-float32", 3, 3, 600),
        slow("triton-float32", 9, 61, 80),
        slow("triton-float16", 9, 29, 200),
        slow("triton-float16", 128, 77, 80),
    ],
)
def test_linear(device, format, kind, tokens, rows, columns):
    tensor = weights(format, 1, rows, width_for(format, columns))
    x = normal(tokens, tensor.columns).to(torch.float16 if tokens == 3 else torch.float32)
    assert_is_matmul(MATMULS[kind].linear(x.to(device), upload(tensor, device)), x, values(tensor)[0], kind)


@every_format
@pytest.mark.parametrize(
    ("kind", "tokens"),
    [("torch", 1), slow("triton-float16", 17)],
)
def test_experts(device, format, kind, tokens):
    """Only one of the three has the format, as the interpreter is slow and each is the same kernel."""
    hidden = width_for(format, 20)
    tensors = [weights("F16", 2, 24, hidden, 1), weights(format, 2, 24, hidden, 2), weights("F16", 2, 20, 24, 3)]
    x, shares = normal(tokens, hidden), normal(tokens, 1, seed=1)
    ids = torch.where(torch.arange(tokens)[:, None] % 3 == 1, -1, 1)
    stacks = [upload(tensor, device) for tensor in tensors]
    actual = MATMULS[kind].experts(x.to(device), *stacks, ids.to(device), shares.to(device))
    assert_is_mixture(actual, x, tensors, ids, shares, kind)
