"""Where a step's tokens find the entries of a sparse cache."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch

from engine.backends.cuda.attention.metadata import Integers, aligned
from engine.backends.cuda.transfers import host_zeros
from engine.backends.interface import Chunk
from engine.placement.capacity import entries_per_page
from ktcore.description import CacheSpec, KvSpec

Array = TypeVar("Array")


class SparseTables(NamedTuple, Generic[Array]):
    """All int32. For row r, entry e is in the page pages[table_starts[r] + e // entries_per_page]."""

    positions: Array  # for each row. A padded row's is -1, from where no entry can be seen.
    row_pages: Array  # where each row's key and value go: to the spare page, unless the row ends an entry
    row_slots: Array
    table_starts: Array  # it may be negative, since the pages behind a window are left out
    pages: Array


class SparseGroup(NamedTuple):
    """A cache group whose spec `is_sparse`."""

    spec: KvSpec
    table: int  # its index among a chunk's tables
    entries_per_page: int
    spare_page: int

    @classmethod
    def of(cls, spec: KvSpec, specs: Sequence[CacheSpec], pool_size: int) -> "SparseGroup":
        return cls(spec, specs.index(spec), entries_per_page(spec, specs), pool_size)

    def pages_between(self, start: int, end: int) -> range:
        """The part of a table that the tokens at these positions read or write."""
        page_size = self.entries_per_page * self.spec.tokens_per_entry
        return range(max(0, start + 1 - (self.spec.window or end)) // page_size, -(-end // page_size))


class SparseMetadata:
    """Owns a step's `SparseTables` for one cache group, on the host and on a device.

    The device's tables keep their addresses from one `fill` to the next, so a CUDA graph can read them. A bucket's
    host tables are pinned, with the same rule as in `AttentionMetadata`.
    """

    def __init__(self, group: SparseGroup, rows: int, pages: int, device: torch.device, context: int | None) -> None:
        self.group, self.rows = group, rows
        self._context = context  # of a bucket: no row's is longer
        self._chunk_rows: list[slice] = []
        self._pages_start = 4 * aligned(rows)
        self._host = host_zeros(self._pages_start + pages, device, is_pinned=context is not None)
        self._device = torch.zeros(len(self._host), dtype=torch.int32, device=device)
        parts = [slice(start, start + rows) for start in range(0, self._pages_start, aligned(rows))]
        parts.append(slice(self._pages_start, None))
        self.host: SparseTables[Integers] = SparseTables(*(self._host[part].numpy() for part in parts))
        self.device: SparseTables[torch.Tensor] = SparseTables(*(self._device[part] for part in parts))

    @classmethod
    def for_step(cls, group: SparseGroup, chunks: Sequence[Chunk], device: torch.device) -> "SparseMetadata":
        """For an eager step: sized to these chunks exactly, and already filled."""
        pages = sum(len(group.pages_between(chunk.start, chunk.start + len(chunk.tokens))) for chunk in chunks)
        metadata = cls(group, sum(len(chunk.tokens) for chunk in chunks), pages, device, None)
        metadata.fill(chunks)
        return metadata

    @classmethod
    def for_bucket(cls, group: SparseGroup, rows: int, context: int, device: torch.device) -> "SparseMetadata":
        """For a CUDA graph: takes any chunks of at most `rows` tokens in all. It starts as all padding."""
        width = len(group.pages_between(context - 1, context)) + 1  # a window may straddle one more page elsewhere
        metadata = cls(group, rows, rows * width, device, context)
        metadata.fill([])
        return metadata

    @property
    def is_bucket(self) -> bool:
        return self._context is not None

    def most_visible(self, rows: slice = slice(None)) -> int:
        """A bound, of at least one, on the entries that one of these rows can see. A bucket's never changes."""
        spec, length = self.group.spec, self._context or int(self.host.positions[rows].max()) + 1
        return max(1, min(length // spec.tokens_per_entry, spec.window or length))

    def blocks(self, most_rows: int) -> Iterator[slice]:
        """All rows, a few at a time. In an eager step each block is within one chunk."""
        for rows in [slice(0, self.rows)] if self.is_bucket else self._chunk_rows:
            for first in range(rows.start, rows.stop, most_rows):
                yield slice(first, min(first + most_rows, rows.stop))

    def fill(self, chunks: Sequence[Chunk]) -> None:
        edges = list(accumulate((len(chunk.tokens) for chunk in chunks), initial=0))
        longest = max((chunk.start + len(chunk.tokens) for chunk in chunks), default=0)
        if edges[-1] > self.rows or longest > (self._context or longest):
            raise ValueError(f"the step does not fit metadata of {self.rows} rows and a context of {self._context}")
        self._chunk_rows = [slice(*pair) for pair in pairwise(edges)]
        host, group, used = self.host, self.group, 0
        host.positions[:], host.table_starts[:] = -1, 0
        for chunk, rows in zip(chunks, self._chunk_rows, strict=True):
            end = chunk.start + len(chunk.tokens)
            needed = group.pages_between(chunk.start, end)
            if len(chunk.tables[group.table]) < needed.stop:
                raise ValueError("a chunk has too few pages")
            host.pages[used : used + len(needed)] = chunk.tables[group.table][needed.start : needed.stop]
            host.positions[rows], host.table_starts[rows] = np.arange(chunk.start, end), used - needed.start
            used += len(needed)

        entries, places = np.divmod(host.positions, group.spec.tokens_per_entry)
        is_stored = (entries >= 0) & (places == group.spec.tokens_per_entry - 1)
        indices, host.row_slots[:] = np.divmod(entries, group.entries_per_page)
        host.row_pages[:] = np.where(is_stored, host.pages[host.table_starts + indices], group.spare_page)
        filled = self._pages_start + used
        self._device[:filled].copy_(self._host[:filled], non_blocking=True)
