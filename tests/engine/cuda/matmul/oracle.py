"""Random weights in every format, and their matmuls in float64 from `gguf.dequantize`."""

from functools import cache

import numpy as np
import torch

from benchmarks.random_weights import random_tensor
from engine.backends.cuda.matmul.torch_matmul import TorchMatmul
from engine.backends.cuda.matmul.triton_matmul import TritonMatmul
from engine.weights.formats import FILE_FORMATS, FLOAT8_FORMATS, FLOAT_FORMATS, block_of
from engine.weights.tensor import Tensor

FORMATS = (*FILE_FORMATS, *FLOAT8_FORMATS)

# The limits are tiny, so that these shapes need several tiles, and several passes over the experts' outputs.
MATMULS = {
    "torch": TorchMatmul(tile=6000),
    "triton-float32": TritonMatmul(torch.float32, scratch=1),
    "triton-float16": TritonMatmul(torch.float16, scratch=1),
}


def rounding(kind):
    """What one matmul may err by, as a share of the root of the sum of its terms' squares.

    Float16 rounds both factors of a term, each by up to 2 ** -11. The errors are independent, and this is six of their
    standard deviations. In float32 the sums' own rounding counts, and is largest where a format has a large offset.
    """
    return 2**-9 if kind == "triton-float16" else 2**-16


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def width_for(format, at_least):
    """No multiple of any tile, nor for floats of a group."""
    size = block_of(format)[0]
    return at_least | 1 if format in FLOAT_FORMATS else (-(-at_least // size) | 1) * size


def weights(format, count, rows, columns, seed=0):
    if format not in FLOAT8_FORMATS:
        return random_tensor(format, count, rows, columns, seed)

    def read(matrix):
        random, size = np.random.default_rng([seed, matrix]), FLOAT8_FORMATS[format]
        codes = random.integers(0, 256, (rows, columns // size, size), np.uint8)
        codes[codes & 127 == 127] = 0  # NaN, which no checkpoint holds
        scales = random.uniform(1e-4, 4e-4, (rows, columns // size, 1)).astype(np.float32)
        return np.concatenate([codes, scales.view(np.uint8)], -1).reshape(rows, -1)

    return Tensor(format, count, rows, columns, read)


@cache
def values(tensor):
    """Float8 is read by torch's own type."""
    if size := FLOAT8_FORMATS.get(tensor.format):
        blocks = torch.from_numpy(np.stack([tensor.read(m) for m in range(tensor.count)])).view(-1, size + 4)
        floats = blocks[:, :size].view(torch.float8_e4m3fn).float() * blocks[:, size:].view(torch.float32)
        return floats.view(tensor.shape).double()
    return torch.from_numpy(np.stack([tensor.floats(matrix) for matrix in range(tensor.count)])).double()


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
