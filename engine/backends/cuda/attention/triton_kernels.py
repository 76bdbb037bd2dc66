"""The Triton kernels of paged attention. `triton_attention.py` plans and launches them.

A chunk's queries for one KV head are packed token by token, each with its whole GQA group of heads, and a tile is
TILE_ROWS of those. So a key is read once for all the heads that share it, in decode as in prefill.

Counts that change from step to step are not specialised on, or a request would wait for the compiler.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

import triton
import triton.language as tl

from engine.backends.cuda.attention.cache_kernels import load_keys, load_part, load_values, saturate
from engine.backends.cuda.attention.torch_attention import INITIAL_MAX
from engine.placement import capacity

SPLIT_KEYS = 64  # split-KV cuts a context at multiples of this, so that a split is whole tiles of keys

_SPLIT_KEYS = tl.constexpr(SPLIT_KEYS)
_PAGE_SIZE = tl.constexpr(capacity.PAGE_SIZE)
LOG2_E = tl.constexpr(1.4426950408889634)
_INITIAL_MAX = tl.constexpr(INITIAL_MAX)


@triton.jit
def _tile_rows(tiles, row_starts, HEADS: tl.constexpr, GROUP: tl.constexpr, offsets):
    """The tile's chunk, and two numbers for each row at `offsets` in the tile.

    The first is how many of the chunk's tokens follow the row's, which is negative for padding. The second is its
    query's index among all the step's heads.
    """
    chunk, packed = tl.load(tiles + 2 * tl.program_id(0)), tl.load(tiles + 2 * tl.program_id(0) + 1) + offsets
    row = tl.load(row_starts + chunk) + packed // GROUP
    head = (row.to(tl.int64) * HEADS + tl.program_id(1)) * GROUP + packed % GROUP
    return chunk, tl.load(row_starts + chunk + 1) - 1 - row, head


@triton.jit
def _share_keys(lengths, ahead, chunk, following, row, splits, WINDOW: tl.constexpr):
    """Divides a tile's keys among the splits.

    Returns where each row's window starts and its keys end, where the whole tile's keys start and end, and how many
    keys one split takes. A window counts back from the row's own token, however far ahead the row sees.
    """
    visible = tl.load(lengths + chunk) - tl.maximum(following, 0)
    window_start = visible - WINDOW
    oldest = tl.maximum(tl.min(window_start), 0) if WINDOW > 0 else 0
    if ahead is not None:
        visible += tl.load(ahead + row, following >= 0, 0)
    longest = tl.max(visible)
    return window_start, visible, oldest, longest, tl.cdiv(longest - oldest, splits * _SPLIT_KEYS) * _SPLIT_KEYS


@triton.jit(do_not_specialize=["splits"])
def attend_tiles(
    queries, sinks, ahead, cache, out, partial_sums, partial_logs,
    tiles, row_starts, page_starts, lengths, pages, scale, splits,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr,
    TAIL: tl.constexpr, TAIL_BLOCK: tl.constexpr, MLA: tl.constexpr, WINDOW: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, SCALES: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_KEYS: tl.constexpr,
):  # fmt: skip
    """A program for each tile, KV head and split. A value has SIZE entries, and a key TAIL more (MLA's RoPE part).

    The splits share out whatever length the device holds, so the grid does not depend on the context. A short one
    leaves most of them idle.
    """
    KEY_SIZE: tl.constexpr = SIZE + TAIL
    KEYS: tl.constexpr = _PAGE_SIZE * HEADS
    dtype: tl.constexpr = cache.dtype.element_ty

    chunk, following, head = _tile_rows(tiles, row_starts, HEADS, GROUP, tl.arange(0, TILE_ROWS))
    is_real = following >= 0
    row = head // (HEADS * GROUP)
    window_start, visible, oldest, longest, share = _share_keys(lengths, ahead, chunk, following, row, splits, WINDOW)
    start = oldest + tl.program_id(2) * share
    if start >= longest:
        return
    end = tl.minimum(start + share, longest)
    table = pages + tl.load(page_starts + chunk)
    query = saturate(load_part(queries + head * KEY_SIZE, is_real, SIZE, SIZE_BLOCK), dtype)
    if TAIL > 0:
        query_tail = saturate(load_part(queries + head * KEY_SIZE + SIZE, is_real, TAIL, TAIL_BLOCK), dtype)

    row_max = tl.full([TILE_ROWS], _INITIAL_MAX, tl.float32)
    total = tl.zeros([TILE_ROWS], tl.float32)
    if sinks is not None:  # as if a key with no value had come first, in the first split
        is_first = tl.program_id(2) == 0
        row_max = tl.where(is_first, tl.maximum(row_max, tl.load(sinks + head % (HEADS * GROUP)) * LOG2_E), row_max)
        total = tl.where(is_first, 1.0, total)
    sums = tl.zeros([TILE_ROWS, SIZE_BLOCK], tl.float32)
    for first in range(start, end, TILE_KEYS):
        position = first + tl.arange(0, TILE_KEYS)
        exists = position < end
        page = cache + tl.load(table + position // _PAGE_SIZE, exists, 0).to(tl.int64) * PAGE_STRIDE
        entry = position % _PAGE_SIZE * HEADS + tl.program_id(1)
        key = load_keys(page, entry, exists, SCALES, KEY_SIZE, 0, SIZE, SIZE_BLOCK)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if TAIL > 0:
            key_tail = load_keys(page, entry, exists, SCALES, KEY_SIZE, SIZE, TAIL, TAIL_BLOCK)
            scores = tl.dot(query_tail, tl.trans(key_tail), scores, input_precision="ieee")
        is_seen = position[None, :] < visible[:, None]
        if WINDOW > 0:
            is_seen &= position[None, :] >= window_start[:, None]
        scores = tl.where(is_seen, scores * (scale * LOG2_E), float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        value = key if MLA else load_values(page, entry, exists, SCALES, KEYS, KEY_SIZE, SIZE, SIZE_BLOCK)
        sums = tl.dot(weights.to(dtype), value, sums * decay[:, None], input_precision="ieee")
        total = total * decay + tl.sum(weights, 1)
        row_max = new_max

    total = tl.where(total == 0, 1.0, total)  # a split in which the row sees nothing
    at = tl.arange(0, SIZE_BLOCK)[None, :]
    is_wanted = is_real[:, None] & (at < SIZE)
    if splits == 1:
        tl.store(out + head[:, None] * SIZE + at, sums / total[:, None], is_wanted)
    else:
        part = ((tl.program_id(0) * HEADS + tl.program_id(1)) * TILE_ROWS + tl.arange(0, TILE_ROWS)) * splits
        part += tl.program_id(2)
        tl.store(partial_logs + part, row_max + tl.log2(total), is_real)
        tl.store(partial_sums + part[:, None] * SIZE + at, sums / total[:, None], is_wanted)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    out, ahead, partial_sums, partial_logs, tiles, row_starts, lengths, splits,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WINDOW: tl.constexpr,
    TILE_ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program for each tile, KV head and BLOCK of values. A split counts by its share of the softmax's total."""
    chunk, following, head = _tile_rows(tiles, row_starts, HEADS, GROUP, tl.arange(0, TILE_ROWS))
    _, _, oldest, longest, share = _share_keys(
        lengths, ahead, chunk, following, head // (HEADS * GROUP), splits, WINDOW
    )
    is_real = following >= 0
    at = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[None, :]
    is_wanted = is_real[:, None] & (at < SIZE)
    first_part = ((tl.program_id(0) * HEADS + tl.program_id(1)) * TILE_ROWS + tl.arange(0, TILE_ROWS)) * splits

    row_max = tl.full([TILE_ROWS], _INITIAL_MAX, tl.float32)
    total = tl.zeros([TILE_ROWS], tl.float32)
    sums = tl.zeros([TILE_ROWS, BLOCK], tl.float32)
    for split in range(tl.cdiv(longest - oldest, share)):
        log = tl.load(partial_logs + first_part + split, is_real, 0.0)
        part = tl.load(partial_sums + (first_part + split)[:, None] * SIZE + at, is_wanted, 0.0)
        new_max = tl.maximum(row_max, log)
        weight, decay = tl.exp2(log - new_max), tl.exp2(row_max - new_max)
        sums = sums * decay[:, None] + part * weight[:, None]
        total = total * decay + weight
        row_max = new_max
    tl.store(out + head[:, None] * SIZE + at, sums / total[:, None], is_wanted)
