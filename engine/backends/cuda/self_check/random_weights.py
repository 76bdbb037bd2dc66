"""Random weights of full size whose reference matmul is cheap: every row is one of a few."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from engine.backends.cuda.self_check.shapes import Stack
from engine.backends.reference.backend import ReferenceOperations
from engine.weights import formats
from engine.weights.formats import Bytes
from engine.weights.tensor import Tensor

_DISTINCT_ROWS = 64
_CANDIDATE_BLOCKS = 4096
_PEAK_RANGE = (0.01, 0.2)


class RandomWeights:
    def __init__(self, stack: Stack, seed: int = 0) -> None:
        random = np.random.default_rng(seed)
        rows = _random_rows(stack.format, stack.columns, random)
        picks = random.integers(0, len(rows), (stack.count, stack.rows))
        self.tensor = Tensor(*stack, read=lambda matrix: rows[picks[matrix]])
        self.distinct_rows = torch.from_numpy(formats.to_floats(stack.format, rows))
        self.picks = torch.from_numpy(picks)


class RandomWeightsReference(ReferenceOperations):
    def __init__(self, weights: Sequence[RandomWeights]) -> None:
        super().__init__()
        self._random = {each.tensor: each for each in weights}

    def multiply(self, x: torch.Tensor, weight: Tensor, matrix: int) -> torch.Tensor:
        random = self._random[weight]
        return (x @ random.distinct_rows.T)[:, random.picks[matrix]]


def _random_rows(format: str, columns: int, random: np.random.Generator) -> Bytes:
    if format in formats.FLOAT_FORMATS:
        return formats.from_floats(
            format, random.standard_normal((_DISTINCT_ROWS, columns), np.float32) / np.float32(16)
        )
    blocks = _ordinary_blocks(format)
    picks = random.integers(0, len(blocks), (_DISTINCT_ROWS, columns // formats.block_of(format)[0]))
    return blocks[picks].reshape(_DISTINCT_ROWS, -1)


@functools.cache
def _ordinary_blocks(format: str) -> Bytes:
    """Random bytes that happen to decode to weights of a usual size. Most formats have no quantiser in Python."""
    blocks = np.random.default_rng(0).integers(0, 256, (_CANDIDATE_BLOCKS, formats.block_of(format)[1]), np.uint8)
    if size := formats.FLOAT8_FORMATS.get(format):
        codes = blocks[:, :size]
        codes[codes & 127 == 127] = 0  # NaN, which no checkpoint has
    with np.errstate(all="ignore"):
        peaks = np.abs(formats.to_floats(format, blocks)).max(axis=1)
    ordinary: Bytes = blocks[(peaks > _PEAK_RANGE[0]) & (peaks < _PEAK_RANGE[1])]
    return ordinary
