"""What the sampler asks of a kernel that picks tokens."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from engine.sampling.sampler import Draw

NOT_FINITE = -1

# Weights are summed as integers. A device's float sums vary from run to run, and need not be flat where a weight is
# zero, which could pick a barred token. This leaves room for two million tokens.
UNITS_PER_WEIGHT = 2.0**42

_GREEDY = (0.0, 0, 1.0, 0.0, 0.0)


class Picker(Protocol):
    def pick(self, logits: torch.Tensor, adjusted: torch.Tensor, settings: torch.Tensor) -> torch.Tensor:
        """Each row's token as int64, or `NOT_FINITE` if one of its `logits` is not. It never waits for the device.

        Both are contiguous float32 [rows, vocabulary]. The pick is made from `adjusted`, in which a barred token has
        minus infinity, and `settings` is from `settings_table`. But for rounding, it is the host sampler's pick.
        """


def settings_table(draws: Sequence[Draw | None], vocab_size: int) -> NDArray[np.float64]:
    """For each row: the temperature (0 is greedy), top-k (0 keeps all), top-p, min-p and the uniform number."""
    rows = []
    for draw in draws:
        if draw is None or draw.sampling.temperature == 0:
            rows.append(_GREEDY)
        else:
            sampling = draw.sampling
            temperature = min(max(sampling.temperature, 1e-30), 1e30)
            top_k = sampling.top_k if 0 < sampling.top_k < vocab_size else 0
            rows.append((temperature, top_k, sampling.top_p, sampling.min_p, draw.uniform))
    return np.array(rows, np.float64)
