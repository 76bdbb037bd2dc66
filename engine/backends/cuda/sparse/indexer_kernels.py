"""The Triton kernels of an indexer: its scores, and their top k. `triton_sparse.py` launches them.

Both go only as far as a row's position says, so a CUDA graph costs no more than the context that it is replayed for.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

import triton
import triton.language as tl

from engine.backends.cuda.attention.cache_kernels import load_part, saturate


@triton.jit
def _dots(query, cache, table, entry, exists, PAGE_STRIDE: tl.constexpr, PER_PAGE: tl.constexpr, SIZE: tl.constexpr):
    """[head, entry]"""
    page = tl.load(table + entry // PER_PAGE, exists, 0).to(tl.int64)
    keys = load_part(cache + page * PAGE_STRIDE + entry % PER_PAGE * SIZE, exists, SIZE, query.shape[1])
    return tl.dot(query, tl.trans(keys), input_precision="ieee")


@triton.jit(do_not_specialize=["stride", "first_row"])
def score_keys(
    scores, stride, first_row, queries, head_weights, positions, cache, pages, table_starts, PAGE_STRIDE: tl.constexpr,
    PER_PAGE: tl.constexpr, TOKENS_PER_ENTRY: tl.constexpr, TOP_K: tl.constexpr, SPAN: tl.constexpr,
    LOCAL_BLOCKS: tl.constexpr, HEADS: tl.constexpr, HEADS_BLOCK: tl.constexpr, SIZE: tl.constexpr,
    SIZE_BLOCK: tl.constexpr, TILE_KEYS: tl.constexpr,
):  # fmt: skip
    """A program for each row and split. With LOCAL_BLOCKS, each head scores blocks of SPAN keys for its own list.

    A row that is within the budget picks everything, so it gets no scores.
    """
    place = tl.program_id(0).to(tl.int64)
    row, head = first_row + place, tl.arange(0, HEADS_BLOCK)
    table, visible = pages + tl.load(table_starts + row), (tl.load(positions + row) + 1) // TOKENS_PER_ENTRY
    if visible <= TOP_K * SPAN:
        return
    query = load_part(queries + (row * HEADS + head) * SIZE, head < HEADS, SIZE, SIZE_BLOCK)
    query = saturate(query, cache.dtype.element_ty)
    if LOCAL_BLOCKS is None:
        weights = (
            1.0 if head_weights is None else tl.load(head_weights + row * HEADS + head, head < HEADS, 0.0)[:, None]
        )
        for first in range(tl.program_id(1) * TILE_KEYS, visible, tl.num_programs(1) * TILE_KEYS):
            entry = first + tl.arange(0, TILE_KEYS)
            dots = _dots(query, cache, table, entry, entry < visible, PAGE_STRIDE, PER_PAGE, SIZE)
            tl.store(scores + place * stride + entry, tl.sum(tl.maximum(dots, 0.0) * weights, 0), entry < visible)
    else:
        blocks = tl.cdiv(visible, SPAN)
        for block in range(tl.program_id(1), blocks, tl.num_programs(1)):
            best = tl.full([HEADS_BLOCK], float("-inf"), tl.float32)
            end = tl.minimum((block + 1) * SPAN, visible)
            for first in range(block * SPAN, end, TILE_KEYS):
                entry = first + tl.arange(0, TILE_KEYS)
                dots = _dots(query, cache, table, entry, entry < end, PAGE_STRIDE, PER_PAGE, SIZE)
                best = tl.maximum(best, tl.max(tl.where((entry < end)[None, :], dots, float("-inf")), 1))
            best = tl.where(block >= blocks - LOCAL_BLOCKS, float("inf"), best)
            tl.store(scores + (place * HEADS + head) * stride + block, best, head < HEADS)


@triton.jit
def _load_ranks(scores, exists):
    """Integers in the order of the scores. The two zeros get one rank, so that they tie."""
    values = tl.load(scores, exists, 0.0)
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _kth_rank(scores, count, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    """Radix select, a byte at a time: the k-th highest rank, and how many of the top k have just that rank."""
    byte = tl.arange(0, 256)
    threshold, wanted = tl.full((), 0, tl.int32), tl.full((), TOP_K, tl.int32)
    for shift in tl.static_range(24, -8, -8):
        sign = 128 if shift == 24 else 0
        tallies = tl.zeros([256], tl.int32)
        for first in range(0, count, BLOCK):
            at = first + tl.arange(0, BLOCK)
            ranks, is_candidate = _load_ranks(scores + at, at < count), at < count
            if shift < 24:
                is_candidate &= ranks >> (shift + 8) == threshold >> (shift + 8)
            tallies += tl.histogram((ranks >> shift & 255) ^ sign, 256, is_candidate)
        above = tl.sum(tallies) - tl.cumsum(tallies, 0)
        found = tl.sum((above >= wanted).to(tl.int32))
        wanted -= tl.sum(tl.where(byte == found, above, 0))
        threshold |= (found ^ sign) << shift
    return threshold, wanted


@triton.jit(do_not_specialize=["stride", "first_row"])
def pick_best(
    picks, scores, stride, first_row, positions,
    TOKENS_PER_ENTRY: tl.constexpr, TOP_K: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program for each row and list. It writes its picks as it meets them, so they rise and earlier ties win."""
    place, lists = tl.program_id(0).to(tl.int64), tl.num_programs(1)
    scores += (place * lists + tl.program_id(1)) * stride
    picks += ((first_row + place) * lists + tl.program_id(1)) * TOP_K
    count = tl.cdiv((tl.load(positions + first_row + place) + 1) // TOKENS_PER_ENTRY, SPAN)
    if count <= TOP_K:
        for first in range(0, TOP_K, BLOCK):
            at = first + tl.arange(0, BLOCK)
            tl.store(picks + at, tl.where(at < count, at, -1), at < TOP_K)
        return
    threshold, ties_left = _kth_rank(scores, count, TOP_K, BLOCK)
    taken = tl.full((), 0, tl.int32)
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        ranks = _load_ranks(scores + at, at < count)
        is_tie = (at < count) & (ranks == threshold)
        is_taken = ((at < count) & (ranks > threshold)) | (is_tie & (tl.cumsum(is_tie.to(tl.int32), 0) <= ties_left))
        tl.store(picks + taken + tl.cumsum(is_taken.to(tl.int32), 0) - 1, at, is_taken)
        ties_left -= tl.sum(is_tie.to(tl.int32))
        taken += tl.sum(is_taken.to(tl.int32))
