"""The Triton kernels of sparse attention and of compressors. `triton_sparse.py` launches them.

Every token reads its own entries, so a tile is some of one token's query heads. How much a token reads comes from its
position on the device, so no grid depends on the context.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

import triton
import triton.language as tl

from engine.backends.cuda.attention.cache_kernels import load_keys, load_part, load_values, saturate
from engine.backends.cuda.attention.torch_attention import INITIAL_MAX
from engine.backends.cuda.attention.triton_kernels import LOG2_E

_INITIAL_MAX = tl.constexpr(INITIAL_MAX)


@triton.jit
def _attend_source(
    state, query, query_tail, scale, row, position, kv_head, cache, pages, table_starts, selection,
    SOURCE: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, TAIL: tl.constexpr, LATENT: tl.constexpr,
    TILE_KEYS: tl.constexpr,
):  # fmt: skip
    """Takes this split's tiles of one source into the online softmax. The splits take the tiles in turn."""
    PER_PAGE: tl.constexpr = SOURCE[0]
    TOKENS_PER_ENTRY: tl.constexpr = SOURCE[1]
    WINDOW: tl.constexpr = SOURCE[2]
    LISTS: tl.constexpr = SOURCE[3]
    LIST_SIZE: tl.constexpr = SOURCE[4]
    PAGE_STRIDE: tl.constexpr = SOURCE[5]
    SCALES: tl.constexpr = SOURCE[6]
    KEY_SIZE: tl.constexpr = SIZE + TAIL
    KEYS: tl.constexpr = PER_PAGE * HEADS

    row_max, total, sums = state
    table, end = pages + tl.load(table_starts + row), (position + 1) // TOKENS_PER_ENTRY
    start = 0
    if selection is not None:
        end = tl.minimum(end, LIST_SIZE)
    elif WINDOW > 0:
        start = tl.maximum(end - WINDOW, 0)
    for first in range(start + tl.program_id(2) * TILE_KEYS, end, tl.num_programs(2) * TILE_KEYS):
        entry = first + tl.arange(0, TILE_KEYS)
        exists = entry < end
        if selection is not None:
            entry = tl.load(selection + (row * LISTS + kv_head % LISTS) * LIST_SIZE + entry, exists, -1)
            exists = entry >= 0
        page = cache + tl.load(table + entry // PER_PAGE, exists, 0).to(tl.int64) * PAGE_STRIDE
        slot = entry % PER_PAGE * HEADS + kv_head
        key = load_keys(page, slot, exists, SCALES, KEY_SIZE, 0, SIZE, query.shape[1])
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if TAIL > 0:
            key_tail = load_keys(page, slot, exists, SCALES, KEY_SIZE, SIZE, TAIL, query_tail.shape[1])
            scores = tl.dot(query_tail, tl.trans(key_tail), scores, input_precision="ieee")
        scores = tl.where(exists[None, :], scores * (scale * LOG2_E), float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        value = key if LATENT else load_values(page, slot, exists, SCALES, KEYS, KEY_SIZE, SIZE, query.shape[1])
        sums = tl.dot(weights.to(value.dtype), value, sums * decay[:, None], input_precision="ieee")
        total = total * decay + tl.sum(weights, 1)
        row_max = new_max
    return row_max, total, sums


@triton.jit
def attend_entries(
    out, logs, queries, sinks, positions, scale,
    cache, pages, table_starts, selection, SOURCE: tl.constexpr,
    other_cache, other_pages, other_table_starts, other_selection, OTHER_SOURCE: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr,
    TAIL: tl.constexpr, TAIL_BLOCK: tl.constexpr, LATENT: tl.constexpr, TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
):  # fmt: skip
    """A program for each row, tile of query heads and split, over one source or two.

    `out` is [row, head, split, value], and `logs` gets the logarithm of each split's softmax total.
    """
    TILES: tl.constexpr = (GROUP + TILE_ROWS - 1) // TILE_ROWS
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1) // TILES
    member = tl.program_id(1) % TILES * TILE_ROWS + tl.arange(0, TILE_ROWS)
    is_real, head = member < GROUP, (row * HEADS + kv_head) * GROUP + member
    starts, position = queries + head * (SIZE + TAIL), tl.load(positions + row)
    query = saturate(load_part(starts, is_real, SIZE, SIZE_BLOCK), cache.dtype.element_ty)
    query_tail = saturate(load_part(starts + SIZE, is_real, TAIL, TAIL_BLOCK), cache.dtype.element_ty)

    row_max = tl.full([TILE_ROWS], _INITIAL_MAX, tl.float32)
    total = tl.zeros([TILE_ROWS], tl.float32)
    if sinks is not None:  # as if a key with no value had come first, in the first split
        is_first, sink = tl.program_id(2) == 0, tl.load(sinks + kv_head * GROUP + member, is_real, 0.0)
        row_max = tl.where(is_first, tl.maximum(row_max, sink * LOG2_E), row_max)
        total = tl.where(is_first, 1.0, total)
    state = _attend_source(
        (row_max, total, tl.zeros([TILE_ROWS, SIZE_BLOCK], tl.float32)), query, query_tail, scale, row, position,
        kv_head, cache, pages, table_starts, selection, SOURCE, HEADS, SIZE, TAIL, LATENT, TILE_KEYS,
    )  # fmt: skip
    if other_cache is not None:
        state = _attend_source(
            state, query, query_tail, scale, row, position, kv_head, other_cache, other_pages, other_table_starts,
            other_selection, OTHER_SOURCE, HEADS, SIZE, TAIL, LATENT, TILE_KEYS,
        )  # fmt: skip

    row_max, total, sums = state
    total = tl.where(total == 0, 1.0, total)  # a split with nothing to read
    part, at = head * tl.num_programs(2) + tl.program_id(2), tl.arange(0, SIZE_BLOCK)[None, :]
    tl.store(logs + part, row_max + tl.log2(total), is_real)
    tl.store(out + part[:, None] * SIZE + at, sums / total[:, None], is_real[:, None] & (at < SIZE))


@triton.jit(do_not_specialize=["splits"])
def merge_parts(out, parts, logs, splits, SIZE: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    """A program for each row's head and BLOCK of values. A split counts by its share of the softmax's total."""
    head, split = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS)[:, None]
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    log = tl.load(logs + head * splits + split, split < splits, float("-inf"))
    weights = tl.exp2(log - tl.max(log, 0, keep_dims=True))
    values = tl.load(parts + (head * splits + split) * SIZE + at, (split < splits) & (at < SIZE), 0.0)
    merged = tl.sum(values * weights, 0, keep_dims=True) / tl.sum(weights, 0, keep_dims=True)
    tl.store(out + head * SIZE + at, merged, at < SIZE)


@triton.jit
def pool_groups(
    out, position_bias, positions, cache, pages, table_starts,
    PAGE_STRIDE: tl.constexpr, PER_PAGE: tl.constexpr, RATIO: tl.constexpr, SIZE: tl.constexpr, GROUPS: tl.constexpr,
    TOKENS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program for each row and BLOCK of channels. GROUPS is two for a compressor that overlaps, and otherwise one."""
    WIDTH: tl.constexpr = SIZE * GROUPS
    row, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    end, pooled = tl.load(positions + row) + 1, tl.zeros([1, BLOCK], tl.float32)
    if (end > 0) & (end % RATIO == 0):
        place = tl.arange(0, TOKENS)[:, None]
        token = end - RATIO * GROUPS + place
        exists = (place < RATIO * GROUPS) & (token >= 0)
        page = tl.load(pages + tl.load(table_starts + row) + token // PER_PAGE, exists, 0).to(tl.int64)
        column, mask = place // RATIO * SIZE + channel, exists & (channel < SIZE)
        cells = cache + page * PAGE_STRIDE + token % PER_PAGE * WIDTH + column
        gates = tl.zeros([TOKENS, BLOCK], tl.float32)
        if position_bias is not None:
            gates = tl.load(cells + PER_PAGE * WIDTH, mask, 0.0).to(tl.float32)
            gates += tl.load(position_bias + place % RATIO * WIDTH + column, mask, 0.0)
        gates = tl.where(exists, gates, float("-inf"))
        weights = tl.exp(gates - tl.max(gates, 0, keep_dims=True))
        values = tl.load(cells, mask, 0.0).to(tl.float32)
        pooled = tl.sum(values * weights, 0, keep_dims=True) / tl.sum(weights, 0, keep_dims=True)
    tl.store(out + row * SIZE + channel, pooled, channel < SIZE)
