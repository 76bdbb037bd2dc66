"""Paged attention through Triton, for GQA and MLA."""

from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from engine.backends.cuda.attention import cache_kernels, triton_kernels
from engine.backends.cuda.attention.cache import LayerCache, Placed
from engine.backends.cuda.attention.interface import Heads
from engine.backends.cuda.attention.metadata import AttentionMetadata
from engine.backends.reference.operations import INT8_GROUP

PROGRAMS_PER_PROCESSOR = 2  # split-KV divides contexts until a launch has this many for each SM
_MOST_SPLITS = 64
_SMALLEST_TILE = 16  # that fills a tensor core
AMPERE_SHARED_MEMORY = 99 << 10  # the least of any card since; every earlier one has less
_MERGE_BLOCK = 32


class AttentionTiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


@dataclass(frozen=True)
class _Launch:
    tiling: AttentionTiling
    tiles: torch.Tensor  # [count, 2]: a chunk, and the first of its packed rows
    splits: int


def choose_tiling(heads: Heads, shared_memory: int, *, decode: bool, is_int8: bool = False) -> AttentionTiling:
    """The largest tiling whose sums fit the registers, and whose queries and keys fit a block's shared memory."""
    size, is_roomy = heads.cache.value_size, shared_memory >= 160 << 10
    warps = 8 if is_int8 else 4  # dequantised keys and values pass through the registers
    if shared_memory < AMPERE_SHARED_MEMORY:
        # Triton leaves older cards' tensor cores unused, and then holds its operands as float32, in registers.
        rows = 16 if size <= 256 else 8 if shared_memory >= 64 << 10 else 4
        tiling = AttentionTiling(rows, 16 if size > 128 else 32, 8 if size > 128 else 4, 1)
    elif size > 256 and (is_int8 or not heads.cache.latent):  # codes, or values, take room beside the keys
        tiling = AttentionTiling(16, 16, 8, 2)
    elif size > 256:
        tiling = AttentionTiling(32, 32, 8, 2)
    elif size > 128:
        tiling = AttentionTiling(32, 32, warps, 2)
    else:
        tiling = AttentionTiling(64, 64 if is_roomy else 32, warps, 3)
    return tiling._replace(rows=min(tiling.rows, block_for(heads.group))) if decode else tiling


class TritonAttention:
    """Plans and launches the kernels for one shape of heads. It keeps a metadata's plan while that metadata lives."""

    suits_graphs = True

    def __init__(self, heads: Heads, shared_memory: int, processors: int, *, is_int8: bool = False) -> None:
        self._heads = heads
        self._tilings = {
            decode: choose_tiling(heads, shared_memory, decode=decode, is_int8=is_int8) for decode in (True, False)
        }
        self._programs = PROGRAMS_PER_PROCESSOR * processors
        self._launches: WeakKeyDictionary[AttentionMetadata, list[_Launch]] = WeakKeyDictionary()

    def plan(self, *parts: AttentionMetadata) -> None:
        for metadata in parts:
            self._plan_launches(metadata)

    def _plan_launches(self, metadata: AttentionMetadata) -> None:
        """Decodes and prefills are separate launches, so that a decode still gets split-KV beside a long prefill."""
        if metadata.is_bucket and metadata in self._launches:
            return  # its tiles never change, and a graph has their address
        counts = np.diff(metadata.host.row_starts)
        kinds = {True: np.flatnonzero(counts == 1), False: np.flatnonzero(counts > 1)}
        self._launches[metadata] = [
            self._plan_launch(metadata, chunks.tolist(), self._tilings[decode])
            for decode, chunks in kinds.items()
            if len(chunks)
        ]

    def _plan_launch(self, metadata: AttentionMetadata, chunks: list[int], tiling: AttentionTiling) -> _Launch:
        packed_rows = (np.diff(metadata.host.row_starts) * self._heads.group).tolist()
        # A chunk's last tiles see the most keys, so they start first.
        tiles = [(chunk, first) for chunk in chunks for first in reversed(range(0, packed_rows[chunk], tiling.rows))]
        splits = min(self._programs // (len(tiles) * self._heads.cache.heads), _MOST_SPLITS)
        if not metadata.is_bucket:
            splits = min(splits, -(-int(metadata.host.lengths[chunks].max()) // triton_kernels.SPLIT_KEYS))
        table = torch.tensor(tiles, dtype=torch.int32).to(metadata.device.pages.device, non_blocking=True)
        return _Launch(tiling, table, max(1, splits))

    def store(self, metadata: AttentionMetadata, cache: LayerCache, keys: torch.Tensor, values: torch.Tensor) -> None:
        store(cache, metadata, keys, values)

    def attend(
        self,
        metadata: AttentionMetadata,
        cache: LayerCache,
        queries: torch.Tensor,
        sinks: torch.Tensor | None = None,
        ahead: torch.Tensor | None = None,
    ) -> torch.Tensor:
        queries, out = (
            queries.contiguous(),
            queries.new_empty(metadata.rows, self._heads.count * cache.shape.value_size),
        )
        for launch in self._launches[metadata]:
            self._launch(launch, metadata, cache, queries, sinks, ahead, out)
        return out

    def _launch(
        self,
        launch: _Launch,
        metadata: AttentionMetadata,
        cache: LayerCache,
        queries: torch.Tensor,
        sinks: torch.Tensor | None,
        ahead: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        shape, tables, tiling, splits = cache.shape, metadata.device, launch.tiling, launch.splits
        size, tail = shape.value_size, shape.key_size - shape.value_size
        grid = len(launch.tiles), shape.heads
        parts = grid[0] * grid[1] * tiling.rows * splits if splits > 1 else 1
        partials = [queries.new_empty(parts * width, dtype=torch.float32) for width in (size, 1)]
        sizes = {"HEADS": shape.heads, "GROUP": self._heads.group, "SIZE": size, "TILE_ROWS": tiling.rows}
        sizes["WINDOW"] = shape.window or 0
        triton_kernels.attend_tiles[(*grid, splits)](
            *(queries, sinks, ahead, cache.data, out, *partials, launch.tiles),
            *(tables.row_starts, tables.page_starts, tables.lengths, tables.pages, self._heads.scale, splits),
            **sizes,
            SIZE_BLOCK=block_for(size),
            TAIL=tail,
            TAIL_BLOCK=block_for(tail),
            MLA=shape.latent,
            PAGE_STRIDE=cache.data.stride(0),
            SCALES=cache.scales_start,
            TILE_KEYS=tiling.keys,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        if splits > 1:
            triton_kernels.merge_splits[(*grid, -(-size // _MERGE_BLOCK))](
                *(out, ahead, *partials, launch.tiles, tables.row_starts, tables.lengths, splits),
                **sizes,
                BLOCK=_MERGE_BLOCK,
            )


def store(cache: LayerCache, metadata: Placed, keys: torch.Tensor, values: torch.Tensor) -> None:
    """`LayerCache.store` in one launch."""
    shape, tables = cache.shape, metadata.device
    keys, values = (rows if rows.stride(1) == 1 else rows.contiguous() for rows in (keys, values))
    arguments = keys, values, cache.data, tables.row_pages, tables.row_slots, keys.stride(0), values.stride(0)
    paging, sizes = (cache.entries, cache.data.stride(0)), (shape.key_size, 0 if shape.latent else shape.value_size)
    if cache.is_int8:
        block = max(INT8_GROUP, block_for(shape.key_size))
        cache_kernels.store_int8_rows[len(keys), shape.heads](
            *arguments, *paging, cache.scales_start, shape.heads, *sizes, block
        )
    else:
        widths = [shape.heads * size for size in sizes]
        cache_kernels.store_rows[(len(keys),)](*arguments, *paging, *widths, block_for(widths[0]))


def block_for(size: int) -> int:
    return max(_SMALLEST_TILE, 1 << (size - 1).bit_length())
