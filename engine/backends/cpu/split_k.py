"""Split-K for a matrix with few rows of floats, such as a router's.

A task is 32 whole rows. DeepSeek-V3's router would be 8 tasks of 900 KB, while every other thread waited.
"""

from engine.weights.formats import FLOAT_FORMATS
from engine.weights.tensor import Tensor, stack

_SLICES = 8  # fixed, so that the order of a row's sum depends on neither the batch nor the threads
_MAX_ROWS, _MIN_COLUMNS = 512, 2048


def column_slices(weight: Tensor) -> Tensor | None:
    """A stack whose matrices each take a slice of the input, and whose results add up. None if it is not worth it."""
    is_wide = weight.rows <= _MAX_ROWS and weight.columns >= _MIN_COLUMNS
    if weight.format not in FLOAT_FORMATS or weight.count > 1 or weight.columns % _SLICES or not is_wide:
        return None
    width = weight.columns // _SLICES
    return stack([weight.take_columns(start, start + width) for start in range(0, weight.columns, width)])
