"""Inputs of a step that depend on no layer's result, so that the host can work them out for any backend.

Their tables are never loaded. They stay in their files, and a step reads only the rows that it needs.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from engine.weights.formats import Floats
from engine.weights.scattered_rows import ScatteredRows
from engine.weights.tensor import Tensor
from ktcore.description import MAX_NGRAM_SIZE, NgramEmbedding, Temperature
from ktcore.errors import PermanentError
from ktcore.messages import ImageSpan

MAX_PRECEDING = MAX_NGRAM_SIZE - 1
_TABLES = (".ple_table", ".ffn_gate_tid2eid")


def is_lookup_table(tensor_name: str) -> bool:
    return tensor_name.endswith(_TABLES)


class Span(Protocol):
    """What a lookup reads of a backend's chunk."""

    @property
    def tokens(self) -> Sequence[int]: ...

    @property
    def start(self) -> int: ...

    @property
    def preceding(self) -> Sequence[int]: ...

    @property
    def images(self) -> Sequence[ImageSpan]: ...

    @property
    def image_rows(self) -> Mapping[int, Floats]: ...


class Lookup(Protocol):
    @property
    def width(self) -> int: ...

    def rows(self, chunks: Sequence[Span]) -> Floats:
        """One for each of the chunks' tokens."""


class HashRoutingLookup:
    """Each token's experts, from DeepSeek-V4's table. A row may name an expert twice."""

    def __init__(self, table: Tensor, num_experts: int) -> None:
        self.width = table.columns
        self._table = table.floats()
        if not np.isin(self._table, np.arange(num_experts)).all():  # kernels index the weights with these
            raise PermanentError(f"the hash routing table (tid2eid) names experts beyond the model's {num_experts}")

    def rows(self, chunks: Sequence[Span]) -> Floats:
        return self._table[[token for chunk in chunks for token in chunk.tokens]]


class TemperatureLookup:
    """The factor for each token's queries."""

    width = 1

    def __init__(self, temperature: Temperature) -> None:
        self._temperature = temperature

    def rows(self, chunks: Sequence[Span]) -> Floats:
        positions = np.concatenate([np.arange(len(chunk.tokens)) + chunk.start for chunk in chunks])
        factors = 1 + self._temperature.beta * np.log1p(positions // self._temperature.period)
        return np.asarray(factors[:, None], np.float32)


class NgramLookup:
    """Each token's rows of the hashed n-gram table, end to end. It holds the table's file mapping."""

    def __init__(self, ngrams: NgramEmbedding, table: Tensor) -> None:
        self.width = ngrams.width
        self._ngrams = ngrams
        self._table = ScatteredRows(table)
        self._sizes = np.array(ngrams.head_sizes).reshape(len(ngrams.multipliers) - 1, 1, -1)
        self._offsets = np.array([0, *itertools.accumulate(ngrams.head_sizes[:-1])])

    def rows(self, chunks: Sequence[Span]) -> Floats:
        numbers = np.concatenate([self._row_numbers(chunk) for chunk in chunks]).reshape(-1)
        return self._table.floats(numbers).reshape(-1, self.width)

    def _row_numbers(self, chunk: Span) -> NDArray[np.int64]:
        """[tokens, heads]"""
        end, (own, *earlier) = self._ngrams.end_token, self._ngrams.multipliers
        text, count = np.array([*[end] * len(earlier), *chunk.preceding, *chunk.tokens], np.int64), len(chunk.tokens)
        hashes, has_ended = [text[-count:] * own], np.zeros(count, bool)
        for distance, multiplier in enumerate(earlier, 1):
            tokens = text[-count - distance : -distance]
            has_ended |= tokens == end
            hashes.append(hashes[-1] ^ np.where(has_ended, end, tokens) * multiplier)
        by_length = np.stack(hashes[1:])[..., None] % self._sizes
        return np.asarray(np.concatenate(by_length, 1) + self._offsets, np.int64)
