"""How a matrix's bytes lie on a card.

A thread loads 16 bytes at once only from a multiple of 16, and most formats' blocks are a few bytes longer than that,
for their scale. So a matrix on a card has two planes: first every block without those bytes, then those bytes of every
block. It has the file's bytes and the file's size, and both planes keep the order of the blocks.
"""

import functools
import math
from typing import NamedTuple

import torch

from engine.weights.formats import FLOAT_FORMATS, block_of, row_scale_bytes

ALIGNMENT = 16  # of the start of every matrix

# How many bytes go to the second plane, from the start of a block or, if negative, from its end.
_SET_ASIDE = {
    **dict.fromkeys(("Q4_0", "INT4", "Q8_0", "IQ4_NL"), 2),
    **dict.fromkeys(("Q2_K", "F8_32", "F8_128", "MXFP8"), -4),
    **{"MXFP4": 1, "Q4_1": 4, "Q5_0": 6, "Q5_1": 8, "IQ4_XS": 8, "Q3_K": -14, "Q6_K": -2},
}

# A run is the groups of 16 weights whose codes share 16-byte loads: how many they are, and how many groups apart.
_RUNS = {
    **dict.fromkeys(("Q8_0", "F8_32", "F8_128", "MXFP8", *FLOAT_FORMATS), (1, 1)),
    **dict.fromkeys(("Q4_K", "Q5_K"), (2, 2)),
    **dict.fromkeys(("Q2_K", "Q3_K", "Q6_K"), (4, 2)),
}


class Layout(NamedTuple):
    size: int  # weights in a block
    body: int  # bytes of a block in the first plane
    aside: int  # and in the second
    row_scale: int  # bytes that follow each row of the first plane

    def row_bytes(self, columns: int) -> tuple[int, int]:
        """In each plane."""
        blocks = columns // self.size
        return blocks * self.body + self.row_scale, blocks * self.aside


@functools.cache
def layout_of(format: str) -> Layout:
    (size, nbytes), aside = block_of(format), abs(_SET_ASIDE.get(format, 0))
    return Layout(size, nbytes - aside, aside, row_scale_bytes(format))


def run_of(format: str) -> tuple[int, int]:
    return _RUNS.get(format, (2, 1))


def split_planes(blocks: torch.Tensor, format: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of a file's blocks, [..., bytes], as what goes to each plane. Wide elements make them quicker to copy."""
    if format not in _SET_ASIDE:
        return blocks, blocks[..., :0]
    layout = layout_of(format)
    unit = math.gcd(layout.aside, 4)
    body, aside = layout.body // unit, layout.aside // unit
    units = torch.unflatten(blocks.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[unit]), -1, (-1, body + aside))
    return (
        (units[..., aside:], units[..., :aside]) if _SET_ASIDE[format] > 0 else (units[..., :body], units[..., body:])
    )


def rearrange(blocks: torch.Tensor, format: str) -> None:
    """Turns a file's blocks into the card's layout, in place. The last dimension is the bytes of one whole matrix."""
    if format in _SET_ASIDE:
        parts = split_planes(blocks.clone(), format)
        planes = blocks.view(parts[0].dtype).split_with_sizes([math.prod(part.shape[-2:]) for part in parts], -1)
        for plane, part in zip(planes, parts, strict=True):
            plane.view(part.shape).copy_(part)
