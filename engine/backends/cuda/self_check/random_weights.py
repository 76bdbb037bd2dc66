"""Random weights of full size whose reference matmul is cheap: every row is one of a few."""

from collections.abc import Sequence

import numpy as np
import torch

from engine.backends.cuda.self_check.shapes import Stack
from engine.backends.reference.operations import ReferenceOperations
from engine.weights import formats
from engine.weights.random_rows import random_rows
from engine.weights.tensor import Tensor

_DISTINCT_ROWS = 64


class RandomWeights:
    def __init__(self, stack: Stack, seed: int = 0) -> None:
        random = np.random.default_rng(seed)
        rows = random_rows(stack.format, _DISTINCT_ROWS, stack.columns, random)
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
