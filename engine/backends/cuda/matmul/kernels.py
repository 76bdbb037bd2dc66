"""The Triton kernels of the matmuls: GEMV, GEMM and the passes around them. Each serves every format.

A format is two constants: its DECODE function (None for plain floats), and its FORMAT, a `KernelFormat`.

A *pair* is a token and one of the matrices that it meets: a head's, or a chosen expert's. Each pair has a row of the
output, which starts with the matrix's `first_row`. Sizes that vary from step to step are not specialised on, so no
step compiles a new variant.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call, assignment"

import triton
import triton.language as tl

from engine.backends.cuda.matmul.triton_fields import DECODERS

float4_values, float8_values = DECODERS.float4_values, DECODERS.float8_values
_OPTIONS = ("has_bias", "is_gated", "pairs_per_input", "is_routed")


@triton.jit
def _side_by_side(a, b, c, d):
    """Stacks four tensors. `tl.join` keeps values in their thread's registers, where a broadcast would spread them."""
    return tl.join(tl.join(a, c), tl.join(b, d))


@triton.jit
def _low_byte(words):
    """Each word's low byte less 128, as a float.

    The byte is put in the mantissa of 2 ** 23, because many cards convert integers to floats at a quarter speed.
    """
    return (words & 0xFF | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 128)


@triton.jit
def _second_byte(words):
    return (words & 0xFF00 | 0x47000000).to(tl.float32, bitcast=True) - (2.0**15 + 128)


@triton.jit
def _load_tile(
    starts, table, first, columns,
    DECODE: tl.constexpr, FORMAT: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    """The codes [rows, GROUPS, 16] from column `first` of the rows at `starts`, and their groups' scales and offsets.

    Neighbouring threads take neighbouring groups. Past a row's end the last block is read again, for the caller to
    multiply by zero: that is cheaper than masking every load.
    """
    ROWS: tl.constexpr = starts[0].shape[0]
    if DECODE is None:
        column = first + tl.arange(0, GROUPS * 16)[None, :]
        codes = tl.reshape(load_floats(starts[0][:, None], column, columns, FORMAT), (ROWS, GROUPS, 16))
        scale, offset = 1.0, 0.0
    else:
        SIZE: tl.constexpr = FORMAT.size
        lane = tl.arange(0, GROUPS)[None, :]
        index = first // 16 + lane
        # Where a tile is whole blocks, a thread's place in its block never changes, nor do its shifts and offsets.
        group = (lane if GROUPS * 16 >= SIZE else index) & (SIZE // 16 - 1)
        number = tl.minimum(index // (SIZE // 16), columns // SIZE - 1)
        block = starts[0][:, None] + number * FORMAT.body, starts[1][:, None] + number * FORMAT.aside
        quad = tl.full((), 0, tl.int32)
        a, scale, offset = DECODE(block, group, quad, table)
        b, _, _ = DECODE(block, group, quad + 1, table)
        c, _, _ = DECODE(block, group, quad + 2, table)
        d, _, _ = DECODE(block, group, quad + 3, table)
        words = _side_by_side(a, b, c, d)
        if FORMAT.codes == "e4m3":
            codes = float8_values(_side_by_side(words << 24 >> 24, words << 16 >> 24, words << 8 >> 24, words >> 24))
        elif FORMAT.codes == "e2m1":
            codes = float4_values(_side_by_side(words, words >> 8, words >> 16, words >> 24))
        else:
            words ^= ~0x7F7F7F7F  # raises each signed byte by 128
            high = words >> 16
            codes = _side_by_side(_low_byte(words), _second_byte(words), _low_byte(high), _second_byte(high))
        codes = tl.reshape(codes, (ROWS, GROUPS, 16))
    return codes, scale, offset


@triton.jit
def _load_weights(
    starts, table, first, columns,
    DECODE: tl.constexpr, FORMAT: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    values, scale, offset = _load_tile(starts, table, first, columns, DECODE, FORMAT, GROUPS)
    if DECODE is not None:
        values = values * scale[:, :, None] + (offset + tl.full(scale.shape, 0, tl.float32))[:, :, None]
    return tl.reshape(values, (starts[0].shape[0], GROUPS * 16))


@triton.jit
def _load_groups(row, first, columns, GROUPS: tl.constexpr):
    """Floats as [1, GROUPS, 16]. Loaded a quad at a time, a group lands in the thread that has its codes."""
    column = first + tl.arange(0, GROUPS)[:, None] * 16 + tl.arange(0, 4)[None, :]
    a = tl.load(row + column, column < columns, other=0)
    b = tl.load(row + column + 4, column + 4 < columns, other=0)
    c = tl.load(row + column + 8, column + 8 < columns, other=0)
    d = tl.load(row + column + 12, column + 12 < columns, other=0)
    return tl.reshape(tl.permute(_side_by_side(a, b, c, d), (0, 2, 3, 1)), (1, GROUPS, 16))


@triton.jit
def row_starts(matrix, row, rows, columns, FORMAT: tl.constexpr):
    """Where each row starts, in each plane of the matrix at that byte. Rows past the last are the last again."""
    blocks, row = columns // FORMAT.size, tl.minimum(row, rows - 1).to(tl.int64)
    width = blocks * FORMAT.body + FORMAT.row_scale
    return matrix + row * width, matrix + tl.cast(rows, tl.int64) * width + row * (blocks * FORMAT.aside)


@triton.jit
def row_scales(starts, columns, FORMAT: tl.constexpr):
    """These come after the sums, since NVFP4's weights are exact in float16 until their row's scale is applied."""
    return tl.load((starts[0] + columns // FORMAT.size * FORMAT.body).to(tl.pointer_type(tl.float32)))


@triton.jit
def load_floats(starts, column, columns, FORMAT: tl.constexpr):
    """Of rows of plain floats. A bfloat16 is read as its bits, because old cards lack the type."""
    if FORMAT.codes == "F32":
        values = tl.load(starts.to(tl.pointer_type(tl.float32)) + column, column < columns, other=0)
    elif FORMAT.codes == "F16":
        values = tl.load(starts.to(tl.pointer_type(tl.float16)) + column, column < columns, other=0).to(tl.float32)
    else:
        bits = tl.load(starts.to(tl.pointer_type(tl.int16)) + column, column < columns, other=0)
        values = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return values


@triton.jit
def glu(gate, up, limit, sharpness, cubic, shift):
    """The clamps use `where` because, unlike a minimum, it keeps a NaN."""
    gate = tl.where(gate > limit, limit, gate)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + shift
    return up * (gate / (1 + tl.exp(-gate * (sharpness + cubic * gate * gate))))


@triton.jit
def store_saturated(out, values, mask):
    if out.dtype.element_ty == tl.float16:
        values = tl.where(values > 65504.0, 65504.0, tl.where(values < -65504.0, -65504.0, values))
    tl.store(out, values, mask)


@triton.jit
def _store(out, results, mask, is_gated, limit, sharpness, cubic, shift):
    """Stores the results. If gated, they are the up projection, and `out` holds the gate: this stores their GLU."""
    if is_gated:
        results = glu(tl.load(out, mask, other=0).to(tl.float32), results, limit, sharpness, cubic, shift)
    store_saturated(out, results, mask)


@triton.jit(do_not_specialize=["tokens", "rows"])
def embed(
    out, tokens, arena, table, rows, columns,
    DECODE: tl.constexpr, FORMAT: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    token, first = tl.program_id(0) + tl.arange(0, 1), tl.program_id(1) * GROUPS * 16
    starts = row_starts(arena, tl.load(tokens + token), rows, columns, FORMAT)
    column = first + tl.arange(0, GROUPS * 16)[None, :]
    values = _load_weights(starts, table, first, columns, DECODE, FORMAT, GROUPS)
    if FORMAT.row_scale:
        values *= row_scales(starts, columns, FORMAT)[:, None]
    tl.store(out + token[:, None].to(tl.int64) * columns + column, values, column < columns)


@triton.jit(do_not_specialize=["places", "rows", "first_row", "stop_row", "is_row_scaled"])
def dequantise(
    out, arena, places, table, rows, columns, first_row, stop_row, is_row_scaled,
    DECODE: tl.constexpr, FORMAT: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    """A range of the rows of each matrix. The grid is (rows, columns, matrix)."""
    row, first = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * GROUPS * 16
    matrix, count = tl.program_id(2), stop_row - first_row
    place = tl.multiple_of(tl.load(places + matrix), 16)
    starts = row_starts(arena + place, first_row + row, rows, columns, FORMAT)
    values = _load_weights(starts, table, first, columns, DECODE, FORMAT, GROUPS)
    if FORMAT.row_scale:
        values *= tl.where(is_row_scaled != 0, row_scales(starts, columns, FORMAT), 1.0)[:, None]
    column = first + tl.arange(0, GROUPS * 16)[None, :]
    target = out + (matrix * count + row).to(tl.int64)[:, None] * columns + column
    store_saturated(target, values, (row[:, None] < count) & (column < columns))


@triton.jit(do_not_specialize=[*_OPTIONS, "out_stride", "rows", "places", "ids", "items"])
def gemv(
    out, out_stride, x, x_stride, arena, places, table, rows, columns, first_row, bias, has_bias,
    is_gated, limit, sharpness, cubic, shift, pairs_per_input, is_routed, ids, items,
    DECODE: tl.constexpr, FORMAT: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """For decode: a few rows of one matrix times TOKENS inputs, in float32. The grid is (items and rows, head).

    An item is a token or, if routed, a pair whose matrix `ids` names; TOKENS is then one. Programs that read the same
    rows are neighbours, so all but one find them in the cache.
    """
    batches, head = tl.cdiv(items, TOKENS), tl.program_id(1)
    item, row = tl.program_id(0) % batches * TOKENS, tl.program_id(0) // batches * ROWS + tl.arange(0, ROWS)
    row += first_row
    matrix = head
    if is_routed:
        matrix = tl.load(ids + item)
    place = tl.load(places + matrix, matrix >= 0, other=-1)
    if place < 0:
        return
    starts = row_starts(arena + tl.multiple_of(place, 16), row, rows, columns, FORMAT)
    sums = (tl.full((ROWS, GROUPS), 0, tl.float32),) * TOKENS
    for first in range(0, columns, GROUPS * 16):
        codes, scale, offset = _load_tile(starts, table, first, columns, DECODE, FORMAT, GROUPS)
        updated = ()
        for token in tl.static_range(TOKENS):
            pair = tl.minimum(item + token, items - 1) * tl.num_programs(1) + head
            values = _load_groups(x + pair // pairs_per_input * x_stride, first, columns, GROUPS)
            updated += (sums[token] + scale * tl.sum(codes * values, 2) + offset * tl.sum(values, 2),)
        sums = updated
    added = tl.load(bias + matrix * rows + row, (row < rows) & (has_bias != 0), other=0)
    for token in tl.static_range(TOKENS):
        target = out + ((item + token) * tl.num_programs(1) + head).to(tl.int64) * out_stride + row - first_row
        total, mask = tl.sum(sums[token], 1), (row < rows) & (item + token < items)
        if FORMAT.row_scale:
            total *= row_scales(starts, columns, FORMAT)
        _store(target, total + added, mask, is_gated, limit, sharpness, cubic, shift)


@triton.jit(do_not_specialize=[*_OPTIONS, "places", "tiles", "items"])
def gemm(
    out, out_stride, x, x_stride, arena, places, table, rows, columns, first_row, bias, has_bias,
    is_gated, limit, sharpness, cubic, shift, pairs_per_input, is_routed, x_scales, order, spans, tiles, items,
    DECODE: tl.constexpr, FORMAT: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """A tile of one matrix times a tile of inputs, in the inputs' type. The grid is (tiles and rows, head).

    If routed, it is a grouped GEMM: each tile has a span (matrix, start, stop) of `order`, the pairs sorted by matrix.
    """
    tile, row = tl.program_id(0) % tiles, tl.program_id(0) // tiles * ROWS + tl.arange(0, ROWS) + first_row
    matrix, start, stop = tl.program_id(1), tile * TOKENS, items
    if is_routed:
        matrix, start, stop = tl.load(spans + 3 * tile), tl.load(spans + 3 * tile + 1), tl.load(spans + 3 * tile + 2)
    place = tl.load(places + matrix)
    if (start >= stop) | (place < 0):
        return
    item = start + tl.arange(0, TOKENS)
    pair = tl.minimum(item, stop - 1) * tl.num_programs(1) + tl.program_id(1)
    if is_routed:
        pair = tl.load(order + pair)
    inputs = x + (pair // pairs_per_input).to(tl.int64) * x_stride
    starts = row_starts(arena + tl.multiple_of(place, 16), row, rows, columns, FORMAT)
    sums = tl.full((ROWS, TOKENS), 0, tl.float32)
    for first in range(0, columns, GROUPS * 16):
        column = first + tl.arange(0, GROUPS * 16)[:, None]
        values = tl.load(inputs[None, :] + column, column < columns, other=0)
        weights = _load_weights(starts, table, first, columns, DECODE, FORMAT, GROUPS)
        # The weights go on the left, the only side that Hopper's tensor cores take from registers.
        sums = tl.dot(weights.to(values.dtype), values, sums, input_precision="ieee")
    if FORMAT.row_scale:
        sums *= row_scales(starts, columns, FORMAT)[:, None]
    if x_scales is not None:
        sums *= tl.load(x_scales + pair // pairs_per_input)[None, :]
    sums += tl.load(bias + matrix * rows + row, (row < rows) & (has_bias != 0), other=0)[:, None]
    target = out + pair[None, :].to(tl.int64) * out_stride + (row - first_row)[:, None]
    _store(target, sums, (row[:, None] < rows) & (item[None, :] < stop), is_gated, limit, sharpness, cubic, shift)


@triton.jit(do_not_specialize=["places", "tokens", "has_bias", "is_gated"])
def finish(
    out, out_stride, products, tokens, width, x_scales, arena, places, rows, columns, first_row, bias, has_bias,
    is_gated, limit, sharpness, cubic, shift, FORMAT: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """What `gemm` does after its sums, for the products that cuBLAS made with `width` rows of one matrix."""
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS).to(tl.int64)[:, None]
    at = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    row, mask = first_row + at, (token < tokens) & (at[None, :] < width)
    sums = tl.load(products + token * width + at[None, :], mask, other=0)
    if FORMAT.row_scale:
        sums *= row_scales(row_starts(arena + tl.load(places), row, rows, columns, FORMAT), columns, FORMAT)[None, :]
    sums *= tl.load(x_scales + token, token < tokens, other=0)
    sums += tl.load(bias + row, (at < width) & (has_bias != 0), other=0)[None, :]
    _store(out + token * out_stride + row[None, :], sums, mask, is_gated, limit, sharpness, cubic, shift)


@triton.jit(do_not_specialize=["count"])
def narrow(out, scales, x, x_stride, count, columns, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """Rows as float16 and a scale each: the power of two that brings its peak to about 1024, so none overflows."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS).to(tl.int64)[:, None]
    peaks = tl.full((ROWS, WIDTH), 2.0**-100, tl.float32)
    for first in range(0, columns, WIDTH):
        column = first + tl.arange(0, WIDTH)[None, :]
        values = tl.load(x + row * x_stride + column, (row < count) & (column < columns), other=0)
        peaks = tl.maximum(peaks, tl.abs(values))
    exponent = tl.max(peaks, 1, keep_dims=True).to(tl.int32, bitcast=True) & 0x7F800000
    scale = exponent.to(tl.float32, bitcast=True) / 1024
    tl.store(scales + row, scale, row < count)
    for first in range(0, columns, WIDTH):
        column = first + tl.arange(0, WIDTH)[None, :]
        mask = (row < count) & (column < columns)
        tl.store(out + row * columns + column, tl.load(x + row * x_stride + column, mask, other=0) / scale, mask)


@triton.jit(do_not_specialize=["ids", "places", "topk_weights", "tokens", "choices"])
def combine(
    out, out_stride, outputs, ids, places, topk_weights, tokens, choices, columns,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Each token's weighted sum of its pairs' outputs. A pair with no expert has none, and is not read."""
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS).to(tl.int64)[:, None]
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    total = tl.full((ROWS, WIDTH), 0, tl.float32)
    for choice in range(choices):
        pair = token * choices + choice
        expert = tl.load(ids + pair, token < tokens, other=-1)
        is_here = tl.load(places + expert, expert >= 0, other=-1) >= 0
        values = tl.load(outputs + pair * columns + column, is_here & (column < columns), other=0)
        total += values * tl.load(topk_weights + pair, is_here, other=0)
    tl.store(out + token * out_stride + column, total, (token < tokens) & (column < columns))
