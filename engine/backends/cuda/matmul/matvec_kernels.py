"""The matvec kernels of a decode step. They serve every format, in float32, and round no weight.

A thread takes a *run* of each of ROWS rows: the groups whose codes share 16-byte loads. LANES neighbouring threads take
neighbouring runs of the same rows, and then move on along them. A program of THREADS threads so covers
`ROWS * THREADS // LANES` rows.

Triton picks a layout for each load, and moves values through shared memory where two differ. For a matrix of addresses
its pick depends on its version. So every load here is of a flat list of addresses, or of four words at each, and
element i of that always lands in thread `i % THREADS`.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call, assignment"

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
    inputs, total = (), tl.full(column.shape, 0, tl.float32)
    for quad in tl.static_range(4):
        a, b, c, d = unstack(tl.load(x + (column + 4 * quad)[:, None] + tl.arange(0, 4)[None, :]).to(tl.float32))
        inputs += (a * FACTORS[0], b * FACTORS[1], c * FACTORS[2], d * FACTORS[3])
        total += a + b + c + d
    return inputs, total * _UNIT


@triton.jit
def _add_group(
    sums, inputs, block, group, column, table, DECODE: tl.constexpr, FORMAT: tl.constexpr, INDEX: tl.constexpr
):
    """Adds one group of each thread's runs, times each token's inputs, to that token's sums.

    `group` and `column` are those of the run's first group, and INDEX counts from there.
    """
    SHAPE: tl.constexpr = sums[0].shape
    group, column = group | INDEX * FORMAT.step, column + 16 * INDEX * FORMAT.step
    codes = ()
    for quad in tl.static_range(4):
        word, scale, offset = DECODE(block, group, tl.full((), quad, tl.int32), table)
        codes += _codes(tl.reshape(word, SHAPE), FORMAT, INDEX)
    updated = ()
    for token in tl.static_range(len(sums)):
        values, total = _load_inputs(inputs[token], column, FORMAT)
        dot, added = codes[0] * values[0][None, :], sums[token]
        for i in tl.static_range(1, 16):
            dot = codes[i] * values[i][None, :] + dot
        if FORMAT.codes == "signed":
            dot -= 128 * total[None, :]
        elif FORMAT.codes == "unsigned":
            added += tl.reshape(offset, SHAPE) * total[None, :]
        updated += (tl.reshape(scale, SHAPE) * dot + added,)
    return updated


@triton.jit
def _scaled(sums, factor):
    scaled = ()
    for token in tl.static_range(len(sums)):
        scaled += (sums[token] * factor,)
    return scaled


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
    # The same groups twice: for each of a thread's rows, and once for its inputs.
    of_rows = _first_group(tl.arange(0, starts[0].shape[0]) % LANES, FORMAT)
    of_inputs = _first_group(tl.arange(0, sums[0].shape[1]) % LANES, FORMAT)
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
        kept = ()
        for token in tl.static_range(len(sums)):
            kept += (tl.where((wanted <= last)[None, :], updated[token], sums[token]),)
        sums = kept
    return _scaled(sums, 1 / _UNIT)


@triton.jit
def _float_sums(starts, inputs, columns, sums, FORMAT: tl.constexpr, LANES: tl.constexpr):
    """A run of plain floats is four quads, LANES quads apart, so that each load of a warp is contiguous."""
    SHAPE: tl.constexpr = sums[0].shape
    of_rows = (tl.arange(0, starts[0].shape[0]) % LANES * 4)[:, None] + tl.arange(0, 4)[None, :]
    of_inputs = (tl.arange(0, SHAPE[1]) % LANES * 4)[:, None] + tl.arange(0, 4)[None, :]
    for first in range(0, columns, 16 * LANES):
        for quad in tl.static_range(4):
            at = first + 4 * LANES * quad
            weights = tl.reshape(
                load_floats(starts[0][:, None], at + of_rows, columns, FORMAT), (SHAPE[0], SHAPE[1], 4)
            )
            updated = ()
            for token in tl.static_range(len(sums)):
                values = tl.load(inputs[token] + at + of_inputs, at + of_inputs < columns, other=0).to(tl.float32)
                updated += (sums[token] + tl.sum(weights * values[None, :, :], 2),)
            sums = updated
    return sums


@triton.jit
def _sums(
    matrix, table, first_row, rows, columns, inputs,
    DECODE: tl.constexpr, FORMAT: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    """For each pointer of `inputs`, every thread's share of its rows' products with it, as [ROWS, THREADS]."""
    starts = row_starts(matrix, first_row + tl.arange(0, ROWS * THREADS) // LANES, rows, columns, FORMAT)
    sums = (tl.full((ROWS, THREADS), 0, tl.float32),) * len(inputs)
    if DECODE is None:
        sums = _float_sums(starts, inputs, columns, sums, FORMAT, LANES)
    else:
        sums = _quantised_sums(starts, table, inputs, columns, sums, DECODE, FORMAT, LANES)
    if FORMAT.row_scale:
        sums = _scaled(sums, tl.reshape(row_scales(starts, columns, FORMAT), (ROWS, THREADS)))
    return sums


@triton.jit
def _totals(sums, LANES: tl.constexpr):
    return tl.sum(tl.reshape(sums, (sums.numel // LANES, LANES)), 1)


@triton.jit
def _rows_of(x, stride, first, count, TOKENS: tl.constexpr):
    """Pointers to TOKENS rows from the first on. Rows past the last are the last again."""
    pointers = ()
    for token in tl.static_range(TOKENS):
        pointers += (x + tl.minimum(first + token, count - 1) * stride,)
    return pointers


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
    batches, head, heads = tl.cdiv(tokens, TOKENS), tl.program_id(1), tl.num_programs(1)
    token, first_row = tl.program_id(0) % batches * TOKENS, tl.program_id(0) // batches * HEIGHT
    which, out, arena, rows = 0, outs[0], arenas[0], tl.cast(row_counts[0], tl.int32)
    for later in tl.static_range(1, len(outs)):
        if first_row >= rows:
            first_row -= tl.cdiv(rows, HEIGHT) * HEIGHT
            which, out, arena, rows = later, outs[later], arenas[later], tl.cast(row_counts[later], tl.int32)
    inputs = _rows_of(x + head * (columns + PASSED), heads * (columns + PASSED), token, tokens, TOKENS)
    matrix = arena + head.to(tl.int64) * matrix_stride
    sums = _sums(matrix, table, first_row, rows, columns, inputs, DECODE, FORMAT, ROWS, LANES, THREADS)
    row = first_row + tl.arange(0, HEIGHT)
    added = tl.full((HEIGHT,), 0, tl.float32)
    for each in tl.static_range(len(outs)):
        if biases[each] is not None:
            added += tl.load(biases[each] + head * rows + row, (row < rows) & (which == each), other=0)
    for i in tl.static_range(TOKENS):
        target, is_real = out + ((token + i) * heads + head) * (rows + PASSED), token + i < tokens
        store_saturated(target + row, _totals(sums[i], LANES) + added, (row < rows) & is_real)
        for first in tl.static_range(0, PASSED, _PASS_WIDTH):
            column = first + tl.arange(0, _PASS_WIDTH)
            mask = (column < PASSED) & is_real & (first_row == 0)
            store_saturated(target + rows + column, tl.load(inputs[i] + columns + column, mask).to(tl.float32), mask)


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
    item, first_row = tl.program_id(0) % batches * TOKENS, tl.program_id(0) // batches * HEIGHT
    expert = 0
    if ids is not None:
        expert = tl.load(ids + item)
        gate_place = tl.load(gate_places + expert, expert >= 0, other=-1)
        up_place = tl.load(up_places + expert, expert >= 0, other=-1)
        if gate_place < 0:
            return
        gate, up = gate + tl.multiple_of(gate_place, 16), up + tl.multiple_of(up_place, 16)
    inputs = _rows_of(x, columns, item // choices, items, TOKENS)
    gates = _sums(gate, gate_table, first_row, rows, columns, inputs, GATE_DECODE, GATE_FORMAT, ROWS, LANES, THREADS)
    ups = _sums(up, up_table, first_row, rows, columns, inputs, UP_DECODE, UP_FORMAT, ROWS, LANES, THREADS)
    row = first_row + tl.arange(0, HEIGHT)
    for i in tl.static_range(TOKENS):
        gate_values = _totals(gates[i], LANES) + _bias(gate_bias, expert, row, rows)
        up_values = _totals(ups[i], LANES) + _bias(up_bias, expert, row, rows)
        results = glu(gate_values, up_values, limit, sharpness, cubic, shift)
        tl.store(out + (item + i) * rows + row, results, (row < rows) & (item + i < items))


@triton.jit(do_not_specialize=["places", "ids", "topk_weights", "choices", "tokens"])
def routed_down(
    out, arena, places, table, bias, rows, columns, x, ids, topk_weights, choices, tokens,
    DECODE: tl.constexpr, FORMAT: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr, THREADS: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """A few rows of the weighted sum of one token's experts. `x` has a row for each pair, unset if it has no expert."""
    HEIGHT: tl.constexpr = ROWS * THREADS // LANES
    token, first_row = tl.program_id(0) % tokens, tl.program_id(0) // tokens * HEIGHT
    row = first_row + tl.arange(0, HEIGHT)
    total, added = tl.full((ROWS, THREADS), 0, tl.float32), tl.full((HEIGHT,), 0, tl.float32)
    for pair in range(token * choices, (token + 1) * choices):
        expert = tl.load(ids + pair)
        place = tl.load(places + expert, expert >= 0, other=-1)
        if place >= 0:
            matrix, inputs, weight = (
                arena + tl.multiple_of(place, 16),
                (x + pair * columns,),
                tl.load(topk_weights + pair),
            )
            sums = _sums(matrix, table, first_row, rows, columns, inputs, DECODE, FORMAT, ROWS, LANES, THREADS)
            total += weight * sums[0]
            if bias is not None:
                added += weight * _bias(bias, expert, row, rows)
    tl.store(out + token * rows + row, _totals(total, LANES) + added, row < rows)
