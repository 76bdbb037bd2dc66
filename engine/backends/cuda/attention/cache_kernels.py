"""How Triton kernels write and read a `LayerCache`.

A page has ENTRIES slots, and pages are PAGE_STRIDE elements apart. SCALES is where an int8 page's scales start, and is
zero for any other.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

import triton
import triton.language as tl

from engine.backends.reference.operations import INT8_GROUP, LARGEST_INT8, SMALLEST_INT8_PEAK

_GROUP = tl.constexpr(INT8_GROUP)
_LARGEST_INT8 = tl.constexpr(LARGEST_INT8)
_SMALLEST_PEAK = tl.constexpr(SMALLEST_INT8_PEAK)
_LARGEST_HALF = tl.constexpr(65504.0)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # float32 has no fractions near this, so adding it rounds to the nearest integer


@triton.jit
def saturate(x, dtype: tl.constexpr):
    if dtype == tl.float16 and x.dtype != tl.float16:
        x = _clamp(x.to(tl.float32), _LARGEST_HALF)
    return x.to(dtype)


@triton.jit
def _clamp(x, limit):
    """Unlike `tl.clamp` on every card, it keeps a NaN."""
    return tl.where(x > limit, limit, tl.where(x < -limit, -limit, x))


@triton.jit
def store_rows(
    keys, values, cache, row_pages, row_slots, key_stride, value_stride,
    ENTRIES: tl.constexpr, PAGE_STRIDE: tl.constexpr, KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """A program for each row. A cache that stores no values has a VALUE_WIDTH of zero."""
    row = tl.program_id(0).to(tl.int64)
    page = cache + tl.load(row_pages + row).to(tl.int64) * PAGE_STRIDE
    slot, at = tl.load(row_slots + row), tl.arange(0, BLOCK)
    key = tl.load(keys + row * key_stride + at, at < KEY_WIDTH)
    tl.store(page + slot * KEY_WIDTH + at, saturate(key, cache.dtype.element_ty), at < KEY_WIDTH)
    if VALUE_WIDTH > 0:
        value = tl.load(values + row * value_stride + at, at < VALUE_WIDTH)
        target = page + ENTRIES * KEY_WIDTH + slot * VALUE_WIDTH + at
        tl.store(target, saturate(value, cache.dtype.element_ty), at < VALUE_WIDTH)


@triton.jit
def _quantise_head(source, codes, scales, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """As `quantise_to_int8` does. A NaN becomes its group's scale."""
    group = tl.arange(0, BLOCK // _GROUP)[:, None]
    at = group * _GROUP + tl.arange(0, _GROUP)[None, :]
    x = _clamp(tl.load(source + at, at < SIZE, 0.0).to(tl.float32), _LARGEST_INT8)
    peak = tl.max(tl.abs(x), 1, keep_dims=True) + tl.sum(tl.where(x == x, 0.0, x), 1, keep_dims=True)
    largest_code = tl.full(peak.shape, 127.0, tl.float32)
    inverse = tl.where(peak > _SMALLEST_PEAK, tl.div_rn(largest_code, tl.maximum(peak, _SMALLEST_PEAK)), 0.0)
    rounded = tl.fma(tl.where(x == x, x, 0.0), tl.broadcast_to(inverse, x.shape), tl.full(x.shape, _ROUNDER, x.dtype))
    tl.store(codes + at, (rounded - _ROUNDER).to(tl.int8), at < SIZE)
    tl.store(scales + group, tl.div_rn(peak, largest_code).to(tl.float16), group * _GROUP < SIZE)


@triton.jit
def store_int8_rows(
    keys, values, cache, row_pages, row_slots, key_stride, value_stride,
    ENTRIES: tl.constexpr, PAGE_STRIDE: tl.constexpr, SCALES: tl.constexpr, HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program for each row and head. A cache that stores no values has a VALUE_SIZE of zero."""
    KEY_GROUPS: tl.constexpr = (KEY_SIZE + _GROUP - 1) // _GROUP
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    page = cache + tl.load(row_pages + row).to(tl.int64) * PAGE_STRIDE
    codes, scales, index = page.to(tl.pointer_type(tl.int8)), page + SCALES, tl.load(row_slots + row) * HEADS + head
    key = keys + row * key_stride + head * KEY_SIZE
    _quantise_head(key, codes + index * KEY_SIZE, scales + index * KEY_GROUPS, KEY_SIZE, BLOCK)
    if VALUE_SIZE > 0:
        codes += ENTRIES * HEADS * KEY_SIZE + index * VALUE_SIZE
        scales += ENTRIES * HEADS * KEY_GROUPS + index * ((VALUE_SIZE + _GROUP - 1) // _GROUP)
        _quantise_head(values + row * value_stride + head * VALUE_SIZE, codes, scales, VALUE_SIZE, BLOCK)


@triton.jit
def load_part(starts, is_real, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Whatever is masked is zero, so a stale NaN in a page's unused slots is never read."""
    at = tl.arange(0, BLOCK)[None, :]
    return tl.load(starts[:, None] + at, is_real[:, None] & (at < SIZE), 0.0)


@triton.jit
def _dequantise_part(codes, scales, exists, FIRST: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Values from FIRST on of the heads that start at `codes` and `scales`, in float16."""
    at = tl.arange(0, BLOCK)[None, :]
    # The compiler sees that neighbours share a scale, and loads it once for each vector of codes.
    factors = tl.load(scales[:, None] + (FIRST + at) // _GROUP, exists[:, None] & (at < SIZE), 0.0)
    return load_part(codes + FIRST, exists, SIZE, BLOCK).to(tl.float16) * factors


@triton.jit
def load_keys(
    pages, index, exists, SCALES: tl.constexpr, KEY_SIZE: tl.constexpr, FIRST: tl.constexpr, SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """SIZE values from FIRST on, of one key in each of the pages. `index` counts a page's heads, slot by slot."""
    if SCALES == 0:
        keys = load_part(pages + index * KEY_SIZE + FIRST, exists, SIZE, BLOCK)
    else:
        codes = pages.to(tl.pointer_type(tl.int8)) + index * KEY_SIZE
        scales = pages + SCALES + index * ((KEY_SIZE + _GROUP - 1) // _GROUP)
        keys = _dequantise_part(codes, scales, exists, FIRST, SIZE, BLOCK)
    return keys


@triton.jit
def load_values(
    pages, index, exists, SCALES: tl.constexpr, KEYS: tl.constexpr, KEY_SIZE: tl.constexpr, SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Like `load_keys`, for whole values. They follow a page's KEYS keys."""
    if SCALES == 0:
        values = load_part(pages + KEYS * KEY_SIZE + index * SIZE, exists, SIZE, BLOCK)
    else:
        codes = pages.to(tl.pointer_type(tl.int8)) + KEYS * KEY_SIZE + index * SIZE
        scales = pages + (SCALES + KEYS * ((KEY_SIZE + _GROUP - 1) // _GROUP)) + index * ((SIZE + _GROUP - 1) // _GROUP)
        values = _dequantise_part(codes, scales, exists, 0, SIZE, BLOCK)
    return values
