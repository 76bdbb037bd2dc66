"""What a step needs to know about images, as lookups: their rows, their M-RoPE positions, and how far they attend.

A model that is served without a vision tower has none of these.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from engine.model.lookups import Lookup, Span
from engine.weights.formats import Floats
from ktcore.messages import ImageSpan


@dataclass(frozen=True)
class ImageRowsLookup:
    """One part of each image token's row, and zeros for text. Part 0 is the embedding, and the rest are deepstack's."""

    width: int
    part: int = 0
    lead: int = 0  # the MTP layer reads the input of the next position

    def rows(self, chunks: Sequence[Span]) -> Floats:
        out = np.zeros((_count_tokens(chunks), self.width), np.float32)
        for rows, values in _given_rows(chunks, self.lead):
            out[rows] = values[:, self.part * self.width : (self.part + 1) * self.width]
        return out


@dataclass(frozen=True)
class TextMaskLookup:
    """1 for a token that keeps its embedding, and 0 for one that takes an image's row.

    The row after a chunk's last may not have arrived. The MTP layer then embeds the placeholder, which can cost only a
    draft.
    """

    lead: int = 0
    width: ClassVar[int] = 1

    def rows(self, chunks: Sequence[Span]) -> Floats:
        out = np.ones((_count_tokens(chunks), 1), np.float32)
        for rows, _ in _given_rows(chunks, self.lead):
            out[rows] = 0
        for rows, _ in () if self.lead else _image_tokens(chunks):
            if out[rows].any():
                raise ValueError("a chunk has image tokens whose rows it was not given")
        return out


@dataclass(frozen=True)
class ImageEndsLookup:
    """For each token, the position after the last one that it attends to. That is the end of an image token's image."""

    width: ClassVar[int] = 1

    def rows(self, chunks: Sequence[Span]) -> Floats:
        ends = np.concatenate([np.arange(len(chunk.tokens), dtype=np.float32) + (chunk.start + 1) for chunk in chunks])
        for rows, end in _image_tokens(chunks):
            if ends[rows.stop - 1] < end:
                raise ValueError("a chunk ends inside an image whose tokens attend to each other")
            ends[rows] = end
        return ends[:, None]


@dataclass(frozen=True)
class MropePositionsLookup:
    """Each token's time, row and column in multimodal RoPE (M-RoPE), or those of the token `lag` places earlier.

    The three are equal for text. An image's tokens all have the time of its first, and count their rows and columns
    from there. The text after it goes on from its longer side, so a position falls behind the token's place in the
    cache.
    """

    lag: int = 0
    width: ClassVar[int] = 3

    def rows(self, chunks: Sequence[Span]) -> Floats:
        out = np.empty((_count_tokens(chunks), 3), np.float32)
        for chunk, first_row in _first_rows(chunks):
            self._fill(chunk, out[first_row : first_row + len(chunk.tokens)])
        return out

    def _fill(self, chunk: Span, out: Floats) -> None:
        start, end = chunk.start - self.lag, chunk.start - self.lag + len(out)
        behind = sum(_shortfall(image) for image in chunk.images if image.end <= start)
        out[:] = np.arange(start - behind, end - behind)[:, None]
        for image in (image for image in chunk.images if start < image.end and image.start < end):
            places = np.arange(max(image.start, start), min(image.end, end))
            rows, columns = np.divmod(places - image.start, image.grid[1])
            out[places - start] = image.start - behind + np.stack([np.zeros_like(rows), rows, columns], 1)
            out[image.end - start :] -= _shortfall(image)
            behind += _shortfall(image)


def has_image_tokens(chunks: Sequence[Span]) -> bool:
    """The token just after a chunk counts too, since the MTP layer reads its row."""
    pairs = ((chunk, image) for chunk in chunks for image in chunk.images)
    return any(chunk.start < image.end and image.start <= chunk.start + len(chunk.tokens) for chunk, image in pairs)


def is_for_image_tokens(lookup: Lookup) -> bool:
    """A step with none can do without it. M-RoPE's positions are not of this kind: an image moves all later ones."""
    return isinstance(lookup, ImageRowsLookup | TextMaskLookup | ImageEndsLookup)


def _shortfall(image: ImageSpan) -> int:
    """How many fewer positions it takes than it has tokens."""
    return image.length - max(image.grid)


def _count_tokens(chunks: Sequence[Span]) -> int:
    return sum(len(chunk.tokens) for chunk in chunks)


def _first_rows(chunks: Sequence[Span]) -> Iterator[tuple[Span, int]]:
    first_row = 0
    for chunk in chunks:
        yield chunk, first_row
        first_row += len(chunk.tokens)


def _image_tokens(chunks: Sequence[Span]) -> Iterator[tuple[slice, int]]:
    """For each image in each chunk, its rows of the step, and the position where the image ends."""
    for chunk, first_row in _first_rows(chunks):
        start, end = chunk.start, chunk.start + len(chunk.tokens)
        for image in (image for image in chunk.images if start < image.end and image.start < end):
            yield slice(first_row + max(image.start - start, 0), first_row + min(image.end, end) - start), image.end


def _given_rows(chunks: Sequence[Span], lead: int) -> Iterator[tuple[slice, Floats]]:
    """Rows of the step, and the images' rows for the positions that are `lead` after theirs."""
    for chunk, first_row in _first_rows(chunks):
        for position, values in chunk.image_rows.items():
            offset = position - lead - chunk.start
            first, end = max(offset, 0), min(offset + len(values), len(chunk.tokens))
            if first < end:
                yield slice(first_row + first, first_row + end), values[first - offset : end - offset]
