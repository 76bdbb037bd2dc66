"""Sparse attention through Triton. The kernels launch on torch's current device and stream."""

from collections.abc import Sequence

import torch
from triton import cdiv, next_power_of_2

from engine.backends.cuda.attention import Heads
from engine.backends.cuda.attention.triton_attention import (
    AMPERE_SHARED_MEMORY,
    PROGRAMS_PER_PROCESSOR,
    block_for,
    choose_tiling,
    store,
)
from engine.backends.cuda.sparse import attention_kernels, indexer_kernels
from engine.backends.cuda.sparse.interface import CacheView, keys_per_score, picks_to_entries
from ktcore.description import Compressor, Indexer

_SCRATCH_VALUES = 1 << 24  # of an indexer's scores at a time
_MOST_SPLITS = 32
_SPLIT_KEYS = 64  # a split is not worth having for fewer
_MERGE_BLOCK = 128
_POOLED_VALUES = 2048  # that a compressor's program holds
_PICK_BLOCK = 4096
_NO_SOURCE = (None,) * 5


class TritonSparse:
    suits_graphs = True

    def __init__(self, shared_memory: int, processors: int, scratch_values: int = _SCRATCH_VALUES) -> None:
        self._shared_memory = shared_memory
        self._programs = PROGRAMS_PER_PROCESSOR * processors
        self._scratch_values = scratch_values

    def write_cache(self, view: CacheView, keys: torch.Tensor, values: torch.Tensor) -> None:
        store(view.cache, view.metadata, keys, values)

    def compress(self, view: CacheView, compressor: Compressor, position_bias: torch.Tensor | None) -> torch.Tensor:
        metadata, size, groups = view.metadata, compressor.size, 1 + compressor.overlaps
        out = view.cache.data.new_empty(metadata.rows, size, dtype=torch.float32)
        tokens = next_power_of_2(compressor.ratio * groups)
        block = min(max(1, _POOLED_VALUES // tokens), next_power_of_2(size))
        attention_kernels.pool_groups[metadata.rows, cdiv(size, block)](
            *(out, position_bias, metadata.device.positions, *_paged(view), view.cache.data.stride(0)),
            *(metadata.group.entries_per_page, compressor.ratio, size, groups, tokens, block),
        )
        return out

    def select(
        self, view: CacheView, indexer: Indexer, queries: torch.Tensor, head_weights: torch.Tensor | None
    ) -> torch.Tensor:
        metadata, positions, span = view.metadata, view.metadata.device.positions, keys_per_score(indexer)
        inputs = queries.contiguous(), None if head_weights is None else head_weights.contiguous(), positions
        stride = cdiv(metadata.most_visible(), span)
        most_rows = min(max(1, self._scratch_values // (indexer.lists * stride)), metadata.rows)
        scores = queries.new_empty(most_rows, indexer.lists, stride)
        picks = positions.new_empty(metadata.rows, indexer.lists, indexer.top_k)
        budget = indexer.cache.tokens_per_entry, indexer.top_k, span
        sizes = indexer.heads, block_for(indexer.heads), indexer.head_size, block_for(indexer.head_size)
        tile_keys, warps = (64, 4) if self._shared_memory >= AMPERE_SHARED_MEMORY else (16, 8)
        for first in range(0, metadata.rows, most_rows):
            rows = min(most_rows, metadata.rows - first)
            splits = min(cdiv(self._programs, rows), cdiv(stride * span, max(span, tile_keys)))
            indexer_kernels.score_keys[rows, splits](
                *(scores, stride, first, *inputs, *_paged(view), view.cache.data.stride(0)),
                metadata.group.entries_per_page,
                *(*budget, indexer.local_blocks, *sizes, tile_keys),
                num_warps=warps,
            )
            indexer_kernels.pick_best[rows, indexer.lists](
                picks, scores, stride, first, positions, *budget, _PICK_BLOCK, num_warps=16
            )
        return picks_to_entries(indexer, picks, positions)

    def attend_sparse(
        self, views: Sequence[CacheView], queries: torch.Tensor, scale: float, sinks: torch.Tensor | None
    ) -> torch.Tensor:
        if len(views) > 2:
            raise NotImplementedError("the kernel reads at most two caches")
        metadata, spec = views[0].metadata, views[0].cache.shape
        heads = Heads(spec, queries.shape[1] // spec.key_size, scale)
        size, tail = spec.value_size, spec.key_size - spec.value_size
        tiling = choose_tiling(heads, self._shared_memory, decode=True, is_int8=views[0].cache.is_int8)
        grid = metadata.rows, spec.heads * cdiv(heads.group, tiling.rows)
        worthwhile = cdiv(max(view.most_read for view in views), _SPLIT_KEYS)
        splits = max(1, min(self._programs // (grid[0] * grid[1]), worthwhile, _MOST_SPLITS))
        dtype = queries.dtype if splits == 1 else torch.float32
        parts = queries.new_empty(metadata.rows, heads.count * splits * size, dtype=dtype)
        logs = queries.new_empty(metadata.rows, heads.count * splits, dtype=torch.float32)
        attention_kernels.attend_entries[(*grid, splits)](
            *(parts, logs, queries.contiguous(), sinks, metadata.device.positions, scale),
            *(*_source(views[0]), *(_source(views[1]) if len(views) > 1 else _NO_SOURCE)),
            *(spec.heads, heads.group, size, block_for(size), tail, block_for(tail), spec.latent),
            *(tiling.rows, tiling.keys),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        if splits == 1:
            return parts
        out = queries.new_empty(metadata.rows, heads.count * size)
        attention_kernels.merge_parts[metadata.rows * heads.count, cdiv(size, _MERGE_BLOCK)](
            out, parts, logs, splits, size, _MOST_SPLITS, _MERGE_BLOCK
        )
        return out


def _paged(view: CacheView) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return view.cache.data, view.metadata.device.pages, view.metadata.device.table_starts


def _source(view: CacheView) -> tuple[object, ...]:
    """The attention kernel's arguments for one cache. The last is its SOURCE constants."""
    spec, lists = view.cache.shape, (0, 0) if view.selection is None else view.selection.shape[1:]
    constants = view.metadata.group.entries_per_page, spec.tokens_per_entry, spec.window or 0, *lists
    return *_paged(view), view.selection, (*constants, view.cache.data.stride(0), view.cache.scales_start)
