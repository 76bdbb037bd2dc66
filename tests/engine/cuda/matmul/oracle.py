"""Random weights in every format, and their matmuls in float64 from independent dequantisers."""

from functools import cache

import numpy as np
import torch

from benchmarks.random_weights import random_tensor
from engine.backends.cuda.matmul.cublas import CublasMatmul
from engine.backends.cuda.matmul.matvec import MatvecMatmul
from engine.backends.cuda.matmul.torch_matmul import TorchMatmul
from engine.backends.cuda.matmul.triton_matmul import TritonMatmul
from engine.weights.formats import ALL_FORMATS, FLOAT_FORMATS, block_of
from tests.dequantisers import dequantise

FORMATS = ALL_FORMATS

# The limits are tiny, so that these shapes need several tiles, and several passes over the experts' outputs.
MATMULS = {
    "torch": TorchMatmul(tile=6000),
    "triton-float32": TritonMatmul(torch.float32, scratch=1),
    "triton-float16": TritonMatmul(torch.float16, scratch=1),
    "matvec": MatvecMatmul(torch.float32),
    "cublas": CublasMatmul(torch.float32, tile_bytes=1),
}


def rounding(kind):
    """What one matmul may err by, as a share of the root of the sum of its terms' squares.

    Float16 rounds both factors of a term, each by up to 2 ** -11. The errors are independent, and this is six of their
    standard deviations. In float32 the sums' own rounding counts, and is largest where a format has a large offset.
    """
    return 2**-9 if kind in ("triton-float16", "cublas") else 2**-16


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def width_for(format, at_least):
    """No multiple of any tile, nor for floats of a group."""
    size = block_of(format)[0]
    return at_least | 1 if format in FLOAT_FORMATS else (-(-at_least // size) | 1) * size


weights = random_tensor


@cache
def values(tensor):
    return torch.from_numpy(np.stack([dequantise(tensor.format, tensor.read(i)) for i in range(tensor.count)])).double()


def assert_within(actual, expected, bound):
    assert (actual.dtype, actual.shape) == (torch.float32, expected.shape)
    assert ((actual.cpu() - expected).abs() <= bound).all(), ((actual.cpu() - expected).abs() / bound).max()


def assert_is_matmul(actual, x, matrix, kind):
    x = x.double()
    assert_within(actual, x @ matrix.T, rounding(kind) * (x**2 @ matrix.T**2).sqrt())


def assert_is_mixture(actual, x, tensors, ids, shares, kind):
    """Errors pass through three matmuls and a SiLU, so they are held against the size of the token's whole row."""
    gate, up, down = map(values, tensors)
    x, expected = x.double(), torch.zeros(len(x), down.shape[1], dtype=torch.float64)
    for expert in range(len(gate)):
        tokens, choices = torch.where(ids == expert)
        inner = torch.nn.functional.silu(x[tokens] @ gate[expert].T) * (x[tokens] @ up[expert].T)
        expected.index_add_(0, tokens, inner @ down[expert].T * shares[tokens, choices, None])
    assert_within(actual, expected, 3 * rounding(kind) * expected.square().mean(1, keepdim=True).sqrt())


def routing(tokens, choices, experts):
    """Distinct experts for each token, of which about a quarter are elsewhere, and all of the second token's."""
    ids = normal(tokens, experts, seed=5).topk(choices).indices.int()
    ids[normal(tokens, choices, seed=6) < -0.7] = -1
    ids[0, 0], ids[1:2] = experts - 1, -1
    return ids, normal(tokens, choices, seed=7).abs() + 0.1
