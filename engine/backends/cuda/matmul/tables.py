"""The tables that some formats' codes index. The `gguf` package publishes their values."""

import functools

import numpy as np
import torch
from gguf import quants
from numpy.typing import NDArray

_LEVELS = ("IQ4_NL", "IQ4_XS")
_GRIDS = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")


@functools.cache
def table_on(format: str, device: torch.device) -> torch.Tensor | None:
    if format in _LEVELS:
        return torch.from_numpy(_level_pairs()).to(device)
    if format in _GRIDS:
        return torch.from_numpy(_grid_words(format)).to(device)
    return None


def _level_pairs() -> NDArray[np.int32]:
    """For each two nibbles, their levels as two signed bytes."""
    levels, pairs = np.array(quants.IQ4_NL.kvalues, np.int32) & 0xFF, np.arange(256)
    return np.asarray(levels[pairs & 15] | levels[pairs >> 4] << 8, np.int32)


def _grid_words(format: str) -> NDArray[np.int32]:
    """The points' coordinates, four to a word. IQ1's are raised by one, so that none is negative."""
    kind = getattr(quants, format)
    kind.init_grid()
    points = np.reshape(kind.grid, -1) + format.startswith("IQ1")
    return np.asarray(points, np.uint8).view(np.int32)
