"""The matvec kernels of a decode step. They serve every format, in float32, and round no weight.

A thread takes a *run* of each of ROWS rows: the groups whose codes share 16-byte loads. LANES neighbouring threads take
neighbouring runs of the same rows, and then move on along them. A program of THREADS threads so covers
`ROWS * THREADS // LANES` rows.

Triton picks a layout for each load, and moves values through shared memory where two differ. For a matrix of addresses
its pick depends on its version. So every load here is of a flat list of addresses, or of four words at each, and
element i of that always lands in thread `i % THREADS`. Sums are [TOKENS, ROWS, THREADS], and only the last dimension is
spread over threads. Unrolling the other two instead would make Triton take a minute over a kernel.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call, assignment, no-redef, misc"

import triton
import triton.language as tl

from engine.backends.cuda.matmul.kernels import glu, load_floats, row_scales, row_starts, store_saturated
from engine.backends.cuda.matmul.triton_fields import DECODERS, float_from_bits, unstack

float4_bits, float8_values = DECODERS.float4_bits, DECODERS.float8_values

# An integer below 2 ** 24, read as a float32, is exactly that many times 2 ** -149, and cards multiply such subnormal
# numbers at full speed. So one AND makes a code a float. The inputs are raised to make up for most of that factor, and
# sums are kept in the unit that is left. Inputs may so reach 2 ** 43, and sums are resolved to 2 ** -85.
_UNIT = tl.constexpr(2.0**-64)
_PASS_WIDTH = tl.constexpr(64)


@triton.jit
def _codes(word, FORMAT: tl.constexpr, INDEX: tl.constexpr):
    """A word's four codes as floats. Each is its value over the factor that `_load_inputs` gives its input."""
    if FORMAT.codes == "e4m3":
        a, b, c, d = word << 24 >> 24, word << 16 >> 24, word << 8 >> 24, word >> 24
        codes = float8_values(a), float8_values(b), float8_values(c), float8_values(d)
    elif FORMAT.codes == "e2m1":
        # A run's second group is the high nibbles. Moving them back there cancels the decoder's shift.
        AT: tl.constexpr = 4 * INDEX
        even, odd = word << AT & 0x00FF00FF, word << AT >> 8 & 0x00FF00FF
        codes = float4_bits(even, AT), float4_bits(odd, AT), float4_bits(even, AT + 16), float4_bits(odd, AT + 16)
    else:
        if FORMAT.codes == "signed":
            word ^= ~0x7F7F7F7F  # raises each byte by 128
        a, b, c, d = word & 0xFF, word & 0xFF00, word & 0xFF0000, word >> 24 & 0xFF
        codes = float_from_bits(a), float_from_bits(b), float_from_bits(c), float_from_bits(d)
    return codes


@triton.jit
def _load_inputs(x, column, FORMAT: tl.constexpr):
    """A group's 16 inputs, each raised as its code needs, and their sum. Both are in the sums' unit."""
    if FORMAT.codes == "e4m3":
        FACTORS: tl.constexpr = (_UNIT, _UNIT, _UNIT, _UNIT)
    elif FORMAT.codes == "e2m1":
        FACTORS: tl.constexpr = (_UNIT * 2.0**126, _UNIT * 2.0**126, _UNIT * 2.0**126, _UNIT * 2.0**126)
    else:
        FACTORS: tl.constexpr = (_UNIT * 2.0**149, _UNIT * 2.0**141, _UNIT * 2.0**133, _UNIT * 2.0**149)
    inputs, total = (), 0.0
    for quad in tl.static_range(4):
        quads = tl.load((x + column + 4 * quad)[:, None] + tl.arange(0, 4)[None, :]).to(tl.float32)
        a, b, c, d = unstack(quads)
        inputs += (a * FACTORS[0], b * FACTORS[1], c * FACTORS[2], d * FACTORS[3])
        total += a + b + c + d
    return inputs, total * _UNIT


@triton.jit
def _add_group(
    sums, inputs, block, group, column, table, DECODE: tl.constexpr, FORMAT: tl.constexpr, INDEX: tl.constexpr
):
    """Adds one group of each thread's runs, times each token's inputs, to the sums.

    `group` and `column` are those of the run's first group, and INDEX counts from there.
    """
    BY_TOKEN: tl.constexpr = (sums.shape[0], 1, sums.shape[2])
    BY_ROW: tl.constexpr = (1, sums.shape[1], sums.shape[2])
    values, total = _load_inputs(inputs, column + 16 * INDEX * FORMAT.step, FORMAT)
    codes = ()
    for quad in tl.static_range(4):
        word, scale, offset = DECODE(block, group | INDEX * FORMAT.step, tl.full((), quad, tl.int32), table)
        codes += _codes(tl.reshape(word, BY_ROW), FORMAT, INDEX)
    dot = codes[0] * tl.reshape(values[0], BY_TOKEN)
    for i in tl.static_range(1, 16):
        dot = codes[i] * tl.reshape(values[i], BY_TOKEN) + dot
    if FORMAT.codes == "signed":
        dot -= 128 * tl.reshape(total, BY_TOKEN)
    elif FORMAT.codes == "unsigned":
        sums += tl.reshape(offset, BY_ROW) * tl.reshape(total, BY_TOKEN)
    return tl.reshape(scale, BY_ROW) * dot + sums


@triton.jit
def _first_group(run, FORMAT: tl.constexpr):
    """Of a run, counted along the row."""
    return run // FORMAT.step * (FORMAT.step * FORMAT.groups) + run % FORMAT.step


@triton.jit
def _quantised_sums(
    starts, table, inputs, columns, sums, DECODE: tl.constexpr, FORMAT: tl.constexpr, LANES: tl.constexpr
):
    PER_BLOCK: tl.constexpr = FORMAT.size // 16
    GROUPS: tl.constexpr = FORMAT.groups
    # The same groups twice: for each of a thread's rows, and for each of its tokens.
    of_rows = _first_group(tl.arange(0, starts[0].shape[0]) % LANES, FORMAT)
    of_inputs = _first_group(tl.arange(0, inputs.shape[0]) % LANES, FORMAT)
    last = columns // FORMAT.size - 1
    for first in range(0, columns // 16, LANES * GROUPS):
        # Past a row's end the last block is read again and dropped, which is cheaper than masking every load.
        number = tl.minimum(first // PER_BLOCK + of_rows // PER_BLOCK, last)
        block = starts[0] + number * FORMAT.body, starts[1] + number * FORMAT.aside
        wanted = first // PER_BLOCK + of_inputs // PER_BLOCK
        column = (tl.minimum(wanted, last) * PER_BLOCK + of_inputs % PER_BLOCK) * 16
        updated = sums
        for index in tl.static_range(GROUPS):
            updated = _add_group(updated, inputs, block, of_rows % PER_BLOCK, column, table, DECODE, FORMAT, index)
        sums = tl.where(tl.reshape(wanted <= last, (sums.shape[0], 1, sums.shape[2])), updated, sums)
    return sums * (1 / _UNIT)


@triton.jit
def _float_sums(starts, inputs, columns, sums, FORMAT: tl.constexpr, LANES: tl.constexpr):
    """A run of plain floats is four quads, LANES quads apart, so that each load of a warp is contiguous."""
    of_rows = (tl.arange(0, starts[0].shape[0]) % LANES * 4)[:, None] + tl.arange(0, 4)[None, :]
    of_inputs = (tl.arange(0, inputs.shape[0]) % LANES * 4)[:, None] + tl.arange(0, 4)[None, :]
    for first in range(0, columns, 16 * LANES):
        for quad in tl.static_range(4):
            at = first + 4 * LANES * quad
            weights = load_floats(starts[0][:, None], at + of_rows, columns, FORMAT)
            values = tl.load(inputs[:, None] + (at + of_inputs), at + of_inputs < columns, other=0).to(tl.float32)
            weights = tl.reshape(weights, (1, sums.shape[1], sums.shape[2], 4))
            sums += tl.sum(weights * tl.reshape(values, (sums.shape[0], 1, sums.shape[2], 4)), 3)
    return sums


@triton.jit
def _sums(
    matrix, table, first_row, rows, columns, inputs,
    DECODE: tl.constexpr, FORMAT: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    """Every thread's share of its rows' products with each token. `inputs` is from `_for_each_thread`."""
    starts = row_starts(matrix, first_row + tl.arange(0, ROWS * THREADS) // LANES, rows, columns, FORMAT)
    sums = tl.full((inputs.shape[0] // THREADS, ROWS, THREADS), 0, tl.float32)
    if DECODE is None:
        sums = _float_sums(starts, inputs, columns, sums, FORMAT, LANES)
    else:
        sums = _quantised_sums(starts, table, inputs, columns, sums, DECODE, FORMAT, LANES)
    if FORMAT.row_scale:
        sums *= tl.reshape(row_scales(starts, columns, FORMAT), (1, ROWS, THREADS))
    return sums


@triton.jit
def _totals(sums, LANES: tl.constexpr):
    """[tokens, the program's rows]."""
    return tl.sum(tl.reshape(sums, (sums.shape[0], sums.shape[1] * sums.shape[2] // LANES, LANES)), 2)


@triton.jit
def _for_each_thread(x, stride, first, count, TOKENS: tl.constexpr, THREADS: tl.constexpr):
    """Pointers to TOKENS rows from the first on, THREADS times each. Rows past the last are the last again."""
    return x + tl.minimum(first + tl.arange(0, TOKENS * THREADS) // THREADS, count - 1) * stride


@triton.jit
def _bias(bias, matrix, row, rows):
    return 0.0 if bias is None else tl.load(bias + matrix * rows + row, row < rows, other=0)


@triton.jit(do_not_specialize=["tokens"])
def project(
    outs, arenas, biases, row_counts, matrix_stride, table, x, tokens, columns, PASSED: tl.constexpr,
    DECODE: tl.constexpr, FORMAT: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr, THREADS: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """One input times several matrices, or each head's times its matrix. The grid is (tokens and rows, head).

    The first four arguments have an entry for each projection, and the programs take their rows one after another.
    Programs that read the same rows are neighbours, so all but one find them in the cache.
    """
    HEIGHT: tl.constexpr = ROWS * THREADS // LANES
    batches, head, heads, width = tl.cdiv(tokens, TOKENS), tl.program_id(1), tl.num_programs(1), columns + PASSED
    first_token, first_row = tl.program_id(0) % batches * TOKENS, tl.program_id(0) // batches * HEIGHT
    which, out, arena, rows = 0, outs[0], arenas[0], tl.cast(row_counts[0], tl.int32)
    for later in tl.static_range(1, len(outs)):
        if first_row >= rows:
            first_row -= tl.cdiv(rows, HEIGHT) * HEIGHT
            which, out, arena, rows = later, outs[later], arenas[later], tl.cast(row_counts[later], tl.int32)
    inputs = _for_each_thread(x + head * width, heads * width, first_token, tokens, TOKENS, THREADS)
    matrix = arena + head.to(tl.int64) * matrix_stride
    sums = _sums(matrix, table, first_row, rows, columns, inputs, DECODE, FORMAT, ROWS, LANES, THREADS)
    token, row = first_token + tl.arange(0, TOKENS)[:, None], first_row + tl.arange(0, HEIGHT)[None, :]
    totals, pair = _totals(sums, LANES), token * heads + head
    for each in tl.static_range(len(outs)):
        if biases[each] is not None:
            totals += tl.load(biases[each] + head * rows + row, (row < rows) & (which == each), other=0)
    target = out + pair * (rows + PASSED)
    store_saturated(target + row, totals, (token < tokens) & (row < rows))
    for first in tl.static_range(0, PASSED, _PASS_WIDTH):
        column = first + tl.arange(0, _PASS_WIDTH)[None, :]
        mask = (token < tokens) & (column < PASSED) & (first_row == 0)
        store_saturated(target + rows + column, tl.load(x + pair * width + columns + column, mask).to(tl.float32), mask)


@triton.jit(do_not_specialize=["gate_places", "up_places", "ids", "choices", "items"])
def gate_up(
    out, gate, gate_places, gate_table, gate_bias, up, up_places, up_table, up_bias, rows, columns, x, ids, choices,
    items, limit, sharpness, cubic, shift,
    GATE_DECODE: tl.constexpr, GATE_FORMAT: tl.constexpr, UP_DECODE: tl.constexpr, UP_FORMAT: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr, THREADS: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """The GLU of the same rows of both matrices. An item is a token or, with `ids`, a pair; TOKENS is then one."""
    HEIGHT: tl.constexpr = ROWS * THREADS // LANES
    batches = tl.cdiv(items, TOKENS)
    first_item, first_row = tl.program_id(0) % batches * TOKENS, tl.program_id(0) // batches * HEIGHT
    expert = 0
    if ids is not None:
        expert = tl.load(ids + first_item)
        gate_place = tl.load(gate_places + expert, expert >= 0, other=-1)
        up_place = tl.load(up_places + expert, expert >= 0, other=-1)
        if gate_place < 0:
            return
        gate, up = gate + tl.multiple_of(gate_place, 16), up + tl.multiple_of(up_place, 16)
    inputs = _for_each_thread(x, columns, first_item // choices, items, TOKENS, THREADS)
    gates = _sums(gate, gate_table, first_row, rows, columns, inputs, GATE_DECODE, GATE_FORMAT, ROWS, LANES, THREADS)
    ups = _sums(up, up_table, first_row, rows, columns, inputs, UP_DECODE, UP_FORMAT, ROWS, LANES, THREADS)
    item, row = first_item + tl.arange(0, TOKENS)[:, None], first_row + tl.arange(0, HEIGHT)[None, :]
    gates = _totals(gates, LANES) + _bias(gate_bias, expert, row, rows)
    ups = _totals(ups, LANES) + _bias(up_bias, expert, row, rows)
    tl.store(out + item * rows + row, glu(gates, ups, limit, sharpness, cubic, shift), (item < items) & (row < rows))


@triton.jit(do_not_specialize=["places", "ids", "topk_weights", "choices", "tokens"])
def routed_down(
    out, arena, places, table, bias, rows, columns, x, ids, topk_weights, choices, tokens,
    DECODE: tl.constexpr, FORMAT: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr, THREADS: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """A few rows of the weighted sum of one token's experts. `x` has a row for each pair, unset if it has no expert."""
    HEIGHT: tl.constexpr = ROWS * THREADS // LANES
    token, first_row = tl.program_id(0) % tokens, tl.program_id(0) // tokens * HEIGHT
    row = first_row + tl.arange(0, HEIGHT)[None, :]
    total, added = tl.full((1, ROWS, THREADS), 0, tl.float32), tl.full((1, HEIGHT), 0, tl.float32)
    for pair in range(token * choices, (token + 1) * choices):
        expert = tl.load(ids + pair)
        place = tl.load(places + expert, expert >= 0, other=-1)
        if place >= 0:
            matrix, weight = arena + tl.multiple_of(place, 16), tl.load(topk_weights + pair)
            inputs = _for_each_thread(x, columns, pair, pair + 1, 1, THREADS)
            total += weight * _sums(
                matrix, table, first_row, rows, columns, inputs, DECODE, FORMAT, ROWS, LANES, THREADS
            )
            if bias is not None:
                added += weight * _bias(bias, expert, row, rows)
    tl.store(out + token * rows + row, _totals(total, LANES) + added, row < rows)
