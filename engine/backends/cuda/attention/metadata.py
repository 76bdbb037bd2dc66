"""Where a step's tokens are: their positions, their slots and the pages that they attend to."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from engine.backends.cuda.transfers import host_zeros
from engine.backends.interface import Chunk
from engine.placement.capacity import PAGE_SIZE

Array = TypeVar("Array")
Integers = NDArray[np.int32]

_ALIGNMENT = 4  # entries: Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes


class Tables(NamedTuple, Generic[Array]):
    """All int32. Chunk r has rows [row_starts[r], row_starts[r + 1]) and pages[page_starts[r] : page_starts[r + 1]]."""

    tokens: Array  # for each row
    positions: Array
    row_pages: Array  # where each row's key and value go
    row_slots: Array
    row_starts: Array  # for each chunk, and one more
    page_starts: Array
    lengths: Array  # of each chunk's context, its own rows included
    pages: Array


class _Context(NamedTuple):
    tokens: list[int]
    length: int  # from the start of the first page to the last of the tokens
    pages: Sequence[int] | Integers


class _Source(NamedTuple):
    """The cache group whose page table the metadata reads. With no group, it gives only tokens and positions."""

    group: int | None
    window: int | None

    def context(self, tokens: list[int], start: int, tables: Sequence[Sequence[int]]) -> _Context:
        """Leaves out the pages that are wholly behind the window, so that no kernel can read them."""
        end = start + len(tokens)
        if self.group is None:
            return _Context(tokens, end, [0])
        first, stop = max(0, start + 1 - (self.window or end)) // PAGE_SIZE, -(-end // PAGE_SIZE)
        pages = tables[self.group][first:stop]
        if len(pages) < stop - first:
            raise ValueError("a chunk has too few pages")
        return _Context(tokens, end - first * PAGE_SIZE, pages)

    def token_contexts(self, chunk: Chunk) -> list[_Context]:
        """A context for each token. They share one array of pages, since reading a long list is slow."""
        if self.group is None or self.window:
            return [self.context([token], at, chunk.tables) for at, token in enumerate(chunk.tokens, chunk.start)]
        pages = np.array(self.context(chunk.tokens, chunk.start, chunk.tables).pages, np.int32)
        ends = enumerate(chunk.tokens, chunk.start + 1)
        return [_Context([token], end, pages[: -(-end // PAGE_SIZE)]) for end, token in ends]


class AttentionMetadata:
    """Owns a step's `Tables` for one cache group, on the host and on a device.

    The device's tables keep their addresses from one `fill` to the next, so a CUDA graph can read them. With a sliding
    window they list only the window's pages, and a chunk's positions count from the first of those.

    `host` and `pinned` are the same memory. Only a bucket's is really pinned, and the card reads it some time after
    `fill` has returned. So a step that uses one `fill` must have started before the next `fill` is made.
    """

    def __init__(
        self, rows: int, chunks: int, pages: int, width: int, device: torch.device, spare: int | None, source: _Source
    ) -> None:
        self.rows = rows
        self.chunks = chunks
        self.width = width  # no chunk has more pages
        self._spare_page = spare
        self._source = source
        sizes = [rows] * 4 + [chunks + 1] * 2 + [chunks, pages]
        starts = np.cumsum([0] + [aligned(size) for size in sizes[:-1]]).tolist()
        self._pages_start = starts[-1]
        self._host = host_zeros(starts[-1] + pages, device, is_pinned=spare is not None)
        self._device = torch.zeros(len(self._host), dtype=torch.int32, device=device)
        parts = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
        self.pinned: Tables[torch.Tensor] = Tables(*(self._host[part] for part in parts))
        self.host: Tables[Integers] = Tables(*(table.numpy() for table in self.pinned))
        self.device: Tables[torch.Tensor] = Tables(*(self._device[part] for part in parts))

    @classmethod
    def for_step(
        cls, chunks: Sequence[Chunk], device: torch.device, window: int | None = None, group: int | None = 0
    ) -> "AttentionMetadata":
        """For an eager step: sized to these chunks exactly, and already filled."""
        source, rows = _Source(group, window), sum(len(chunk.tokens) for chunk in chunks)
        counts = [len(source.context(chunk.tokens, chunk.start, chunk.tables).pages) for chunk in chunks]
        metadata = cls(rows, len(chunks), sum(counts), max(counts), device, None, source)
        metadata.fill(chunks)
        return metadata

    @classmethod
    def for_bucket(
        cls,
        rows: int,
        context: int,
        spare_page: int,
        device: torch.device,
        window: int | None = None,
        group: int | None = 0,
    ) -> "AttentionMetadata":
        """For a CUDA graph: takes any chunks of at most `rows` tokens in all. It starts as all padding."""
        width = 1 if group is None else -(-min(context, window + PAGE_SIZE - 1 if window else context) // PAGE_SIZE)
        metadata = cls(rows, rows, rows * width, width, device, spare_page, _Source(group, window))
        metadata.fill([])
        return metadata

    @property
    def is_bucket(self) -> bool:
        return self._spare_page is not None

    @property
    def is_decode(self) -> bool:
        """Whether every chunk has one row."""
        return self.rows == self.chunks

    def fill(self, chunks: Sequence[Chunk]) -> None:
        if self._spare_page is None:
            contexts = [self._source.context(tokens, start, tables) for tokens, start, tables, *_ in chunks]
        else:
            # All keys are stored before any is read, so each token can be a chunk of its own.
            contexts = [context for chunk in chunks for context in self._source.token_contexts(chunk)]
            contexts += [_Context([0], 1, [self._spare_page])] * (self.rows - len(contexts))
        row_counts, page_counts = [len(each.tokens) for each in contexts], [len(each.pages) for each in contexts]
        if (len(contexts), sum(row_counts)) != (self.chunks, self.rows) or max(page_counts) > self.width:
            raise ValueError(f"the step does not fit metadata of {self.rows} rows and {self.width} pages a chunk")

        host = self.host
        np.cumsum(row_counts, out=host.row_starts[1:])
        np.cumsum(page_counts, out=host.page_starts[1:])
        host.lengths[:] = [context.length for context in contexts]
        for context, first in zip(contexts, host.page_starts.tolist(), strict=False):
            host.pages[first : first + len(context.pages)] = context.pages
        host.tokens[:] = [token for context in contexts for token in context.tokens]
        host.positions[:] = np.arange(self.rows) + np.repeat(host.lengths - host.row_starts[1:], row_counts)
        indices = 0 if self._source.group is None else host.positions // PAGE_SIZE
        host.row_pages[:] = host.pages[np.repeat(host.page_starts[:-1], row_counts) + indices]
        host.row_slots[:] = host.positions % PAGE_SIZE
        filled = self._pages_start + sum(page_counts)
        self._device[:filled].copy_(self._host[:filled], non_blocking=True)

    def replace_tokens(self, tokens: Sequence[int]) -> None:
        """Gives the rows other tokens. Positions and pages do not change, so plans stay valid."""
        self.host.tokens[: len(tokens)] = tokens
        self.device.tokens.copy_(self.pinned.tokens, non_blocking=True)


def aligned(entries: int) -> int:
    return -(-entries // _ALIGNMENT) * _ALIGNMENT
