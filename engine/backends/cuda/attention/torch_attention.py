"""Attention in plain torch and float32, for any card. Its scratch does not grow with the context or the chunk."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from engine.backends.cuda.attention.cache import LayerCache
from engine.backends.cuda.attention.interface import Heads
from engine.backends.cuda.attention.metadata import AttentionMetadata
from engine.placement.capacity import PAGE_SIZE

INITIAL_MAX = -1e30  # finite, so that a row that has seen no key yet makes no NaN

_SCRATCH_VALUES = 1 << 23  # in any one temporary; a few of them are alive at once
_FEWEST_KEYS = 512  # a block takes few enough rows to leave room for the scores of this many


class _Block(NamedTuple):
    """Neighbouring chunks with the same number of rows, or some rows of one chunk."""

    chunks: slice
    rows: slice
    pages: range  # that any of its rows can see


class TorchAttention:
    suits_graphs = False

    def __init__(self, heads: Heads, scratch_values: int = _SCRATCH_VALUES) -> None:
        self._heads = heads
        self._scratch_values = scratch_values

    def plan(self, *parts: AttentionMetadata) -> None:
        pass

    def store(self, metadata: AttentionMetadata, cache: LayerCache, keys: torch.Tensor, values: torch.Tensor) -> None:
        cache.store(metadata, keys, values)

    def attend(
        self,
        metadata: AttentionMetadata,
        cache: LayerCache,
        queries: torch.Tensor,
        sinks: torch.Tensor | None = None,
        ahead: torch.Tensor | None = None,
    ) -> torch.Tensor:
        out = queries.new_empty(metadata.rows, self._heads.count * cache.shape.value_size)
        for block in self._blocks(metadata):
            out[block.rows] = self._attend_block(metadata, cache, block, queries[block.rows], sinks, ahead)
        return out

    def _blocks(self, metadata: AttentionMetadata) -> Iterator[_Block]:
        """A bucket's blocks depend on its size alone, because a graph replays them for other chunks."""
        heads = self._heads
        most_rows = max(1, self._scratch_values // (heads.count * max(heads.cache.key_size, _FEWEST_KEYS)))
        if metadata.is_bucket:
            for first in range(0, metadata.rows, most_rows):
                rows = slice(first, min(first + most_rows, metadata.rows))
                yield _Block(rows, rows, range(metadata.width))
            return
        row_starts = metadata.host.row_starts.tolist()
        for chunk in range(metadata.chunks):
            for first in range(row_starts[chunk], row_starts[chunk + 1], most_rows):
                end = min(first + most_rows, row_starts[chunk + 1])
                positions, window = metadata.host.positions, heads.cache.window
                oldest = max(0, positions.item(first) + 1 - window) if window else 0
                newest = positions.item((row_starts[chunk + 1] if heads.looks_ahead else end) - 1)
                pages = range(oldest // PAGE_SIZE, newest // PAGE_SIZE + 1)
                yield _Block(slice(chunk, chunk + 1), slice(first, end), pages)

    def _attend_block(
        self,
        metadata: AttentionMetadata,
        cache: LayerCache,
        block: _Block,
        queries: torch.Tensor,
        sinks: torch.Tensor | None,
        ahead: torch.Tensor | None,
    ) -> torch.Tensor:
        """Online softmax, a few pages at a time. In the einsums r is a chunk, h a KV head, t a token and s a slot.

        g is a query head within its GQA group, and d runs along a head.
        """
        heads, shape, chunks = self._heads, cache.shape, block.chunks.stop - block.chunks.start
        scaled = (queries.float() * heads.scale).reshape(chunks, -1, shape.heads, heads.group, shape.key_size)
        scaled = scaled.transpose(1, 2).contiguous()
        positions = metadata.device.positions[block.rows].view(chunks, 1, -1, 1, 1)
        newest = positions if ahead is None else positions + ahead[block.rows].view_as(positions)
        values_per_slot = max(len(queries) * heads.count, chunks * shape.heads * shape.key_size)
        stride = max(1, self._scratch_values // (values_per_slot * PAGE_SIZE))

        row_max = scaled.new_full((*scaled.shape[:-1], 1), INITIAL_MAX)
        total, sums = torch.zeros_like(row_max), scaled.new_zeros(*scaled.shape[:-1], shape.value_size)
        if sinks is not None:  # as if a key with no value had come first
            row_max, total = torch.maximum(row_max, sinks.view(shape.heads, 1, heads.group, 1)), total + 1
        for first in block.pages[::stride]:
            end = min(first + stride, block.pages.stop)
            slots = torch.arange(first * PAGE_SIZE, end * PAGE_SIZE, device=row_max.device)
            is_hidden = slots > newest
            if shape.window:
                is_hidden |= slots <= positions - shape.window
            keys, values = _gather(metadata, cache, block.chunks, slots, positions[:, 0, 0, 0])
            scores = torch.einsum("rhtgd,rshd->rhtgs", scaled, keys).masked_fill_(is_hidden, -torch.inf)
            new_max = torch.maximum(row_max, scores.amax(-1, keepdim=True))
            weights, decay = scores.sub_(new_max).exp_(), (row_max - new_max).exp_()
            total = total * decay + weights.sum(-1, keepdim=True)
            sums.mul_(decay).add_(torch.einsum("rhtgs,rshd->rhtgd", weights, values))
            row_max = new_max
        return sums.div_(total).transpose(1, 2).reshape(len(queries), -1)


def _gather(
    metadata: AttentionMetadata, cache: LayerCache, chunks: slice, slots: torch.Tensor, starts: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys and values at these slots of each chunk.

    A slot that no row from `starts` on can see may hold NaN, which a weight of zero would not hide. So a slot that has
    been written is read in its place.
    """
    tables = metadata.device
    is_seen = slots < tables.lengths[chunks, None]
    if cache.shape.window:
        is_seen &= slots > starts - cache.shape.window
    slots = torch.where(is_seen, slots, starts)
    where = tables.pages[tables.page_starts[chunks, None] + slots // PAGE_SIZE], slots % PAGE_SIZE
    return cache.read(where)
