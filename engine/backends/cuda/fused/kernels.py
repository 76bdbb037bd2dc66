"""The fused row kernels: all that lies between a layer's projections and its attention, and between two sublayers."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

import triton
import triton.language as tl

from engine.backends.cuda.attention.cache_kernels import saturate
from engine.backends.cuda.fused.signal_kernels import collect
from engine.backends.cuda.rowwise.kernels import rope_angles, rope_partners, turn


@triton.jit
def _load_heads(
    rows, angles, token, tile, INTERLEAVED: tl.constexpr, MROPE: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr
):
    """A tile of a token's heads, normalised and rotated, with its offsets in the token's row and its mask."""
    x, heads, head_size, offset, weight, size, epsilon = rows
    positions, lag, frequencies, magnitude, pairs = angles
    head, column = tile * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, WIDTH)[None, :]
    at, mask = head * head_size + column, (head < heads) & (column < head_size)
    is_turned, pair, distance = rope_partners(column - offset, pairs, INTERLEAVED)
    x += token * heads * head_size
    values = tl.load(x + at, mask, other=0).to(tl.float32)
    partners = tl.load(x + at + distance, mask & is_turned, other=0).to(tl.float32)
    if weight is not None:
        mean_square = tl.sum(tl.where(column < size, values * values, 0), 1, keep_dims=True) / size
        scale, is_normed = tl.rsqrt(mean_square + epsilon), is_turned & (column + distance < size)
        values = tl.where(column < size, values * scale * tl.load(weight + column, column < size, other=0), values)
        partners = tl.where(is_normed, partners * scale * tl.load(weight + column + distance, is_normed, 0), partners)
    if frequencies is not None:
        angle = rope_angles(positions, token, lag, frequencies, pair, pairs, is_turned, MROPE)
        values = tl.where(is_turned, turn(values, partners, distance, angle) * magnitude, values)
    return values, at, mask


@triton.jit
def rope_and_cache(
    out, queries, keys, values, angles, cache, page_stride, row_pages, row_slots, query_tiles,
    ENTRIES: tl.constexpr, KEY_WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr, MROPE: tl.constexpr,
    QUERY_HEADS: tl.constexpr, QUERY_BLOCK: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_BLOCK: tl.constexpr,
):  # fmt: skip
    """Programs are (token, heads). The first `query_tiles` take queries, and the rest store keys and any values."""
    token, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if tile < query_tiles:
        query, at, mask = _load_heads(queries, angles, token, tile, INTERLEAVED, MROPE, QUERY_HEADS, QUERY_BLOCK)
        tl.store(out + token * queries[1] * queries[2] + at, saturate(query, out.dtype.element_ty), mask)
    else:
        key_tile = tile - query_tiles
        key, place, is_key = _load_heads(keys, angles, token, key_tile, INTERLEAVED, MROPE, KEY_HEADS, KEY_BLOCK)
        page = cache + tl.load(row_pages + token).to(tl.int64) * page_stride
        slot = tl.load(row_slots + token)
        tl.store(page + slot * KEY_WIDTH + place, saturate(key, tl.float16), is_key)
        if values is not None:
            value = tl.load(values + token * KEY_WIDTH + place, is_key)
            tl.store(page + (ENTRIES + slot) * KEY_WIDTH + place, saturate(value, tl.float16), is_key)


@triton.jit(do_not_specialize=["most_polls"])
def add_and_norm(
    out, normed, terms, factors, weight, epsilon, width,
    channel, ticket, job_factor, most_polls: tl.int64, workers, worker_stride, report_stride, sum_stride,
    WIDTH: tl.constexpr,
):  # fmt: skip
    """A program for each row. The card's own terms are loaded first, while the workers are still busy."""
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    at, mask = token * width + column, column < width
    total = tl.zeros((WIDTH,), tl.float32)
    for index in tl.static_range(len(terms)):
        total += factors[index] * tl.load(terms[index] + at, mask, other=0).to(tl.float32)
    if channel is not None:
        place = token * sum_stride + column
        total += job_factor * collect(channel, ticket, most_polls, workers, worker_stride, report_stride, place, mask)
    tl.store(out + at, total, mask)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(total * total) / width + epsilon)
        tl.store(normed + at, total * scale * tl.load(weight + column, mask, other=0), mask)
