"""Dequantising each format's blocks, written once for both torch and Triton.

A block is made of groups of 16 weights, and a group of four quads. A decoder returns a quad's four codes, as the
bytes of a word, and its group's scale and offset: a weight is `scale * code + offset`. The scale and the offset
never depend on the quad. Working on whole words decodes four weights with each instruction.

Offsets are those of the card's layout: `block` is what stays in the first plane, and `aside(block)` the rest.

`triton_fields` compiles these same functions against its own readers, so they may use only operators, each other, and
what is imported from `torch_fields`. No constant may need more than 31 bits.
"""

from engine.backends.cuda.matmul.torch_fields import (
    Block,
    Offset,
    Values,
    aside,
    at_least,
    byte,
    choose,
    float_from_bits,
    half,
    half_from_bits,
    look_up,
    quad_word,
    short,
    word,
)

Decoded = tuple[Values, Values, Values | float]

# What a code's byte holds, where that is not an "unsigned" integer below 128. These formats have no offset.
CODES = {
    **dict.fromkeys(("Q8_0", "IQ4_NL", "IQ4_XS"), "signed"),
    **dict.fromkeys(("F8_32", "F8_128", "MXFP8"), "e4m3"),
    **dict.fromkeys(("MXFP4", "NVFP4"), "e2m1"),
}


def _even_word(block: Block, at: Offset) -> Values:
    """A word of a block that is aligned only to two bytes."""
    return short(block, at) | short(block, at + 2) << 16


def _nibbles(packed: Values, which: Values) -> Values:
    return packed >> 4 * (which & 1) & 0x0F0F0F0F


def _bit_pairs(packed: Values, which: Values) -> Values:
    return packed >> 2 * (which & 3) & 0x03030303


def _spread(bits: Values) -> Values:
    """The four lowest bits, one to a byte."""
    return (bits & 15) * 0x00204081 & 0x01010101


def q1_0(block: Block, group: Values, quad: Values, table: Values) -> Decoded:
    scale = half(block, 0)
    return _spread(short(block, 2 + 2 * group) >> 4 * quad), 2 * scale, -scale


def q2_0(block: Block, group: Values, quad: Values, table: Values) -> Decoded:
    scale, four = half(block, 0), byte(block, 2 + 4 * group + quad)
    pairs = four | four << 12
    return (pairs | pairs << 6) & 0x03030303, scale, -scale


def q4_0(block: Block, group: Values, quad: Values, table: Values) -> Decoded:
    scale = half(aside(block), 0)
    return _nibbles(quad_word(block, 0, quad), group), scale, -8 * scale


def int4(block: Block, group: Values, quad: Values, table: Values) -> Decoded:
    scale = float_from_bits(short(aside(block), 0) << 16)
    return _nibbles(quad_word(block, 0, quad), group), scale, -8 * scale


def q4_1(block: Block, group: Values, quad: Values, table: Values) -> Decoded:
    return _nibbles(quad_word(block, 0, quad), group), half(aside(block), 0), half(aside(block), 2)


def q5_0(block: Block, group: Values, quad: Values, table: Values) -> Decoded:
    scale, high = half(aside(block), 0), _spread(short(aside(block), 2 + 2 * group) >> 4 * quad)
    return _nibbles(quad_word(block, 0, quad), group) | high << 4, scale, -16 * scale


def q5_1(block: Block, group: Values, quad: Values, table: Values) -> Decoded:
    high = _spread(short(aside(block), 4 + 2 * group) >> 4 * quad)
    return _nibbles(quad_word(block, 0, quad), group) | high << 4, half(aside(block), 0), half(aside(block), 2)


def q8_0(block: Block, group: Values, quad: Values, table: Values) -> Decoded:
    return quad_word(block, 16 * group, quad), half(aside(block), 0), 0.0


def f8_32(block: Block, group: Values, quad: Values, table: Values) -> Decoded:
    """The codes of the float8 formats stand for their `float8_values`."""
    return quad_word(block, 16 * group, quad), float_from_bits(word(aside(block), 0)) * 256, 0.0


def f8_128(block: Block, group: Values, quad: Values, table: Values) -> Decoded:
    return quad_word(block, 16 * group, quad), float_from_bits(word(aside(block), 0)) * 256, 0.0


def mxfp8(block: Block, group: Values, quad: Values, table: Values) -> Decoded:
    return quad_word(block, 16 * group, quad), _power_of_two(byte(aside(block), group >> 1)) * 256, 0.0


def float8_values(codes: Values) -> Values:
    """A 256th of each sign-extended e4m3 code's value: moved into a float16 it is exact, and needs no float8 type."""
    return half_from_bits(codes << 7 & ~0x4000)


def _in_32(group: Values) -> Values:
    """The K formats pack runs of 32 weights into the bit fields of 32 bytes. This is a group's place among those."""
    return 16 * (group & 1)


def q2_k(block: Block, group: Values, quad: Values, table: Values) -> Decoded:
    codes = _bit_pairs(quad_word(block, 16 + 32 * (group >> 3) + _in_32(group), quad), group >> 1)
    scales = byte(block, group)
    return codes, half(aside(block), 0) * (scales & 15), -half(aside(block), 2) * (scales >> 4)


def q3_k(block: Block, group: Values, quad: Values, table: Values) -> Decoded:
    at = _in_32(group)
    low = _bit_pairs(quad_word(block, 32 + 32 * (group >> 3) + at, quad), group >> 1)
    high = quad_word(block, at, quad) >> (group >> 1) & 0x01010101
    scale_low = byte(aside(block), group & 7) >> 4 * (group >> 3) & 15
    scale_high = byte(aside(block), 8 + (group & 3)) >> 2 * (group >> 2) & 3
    scale = half(aside(block), 12) * ((scale_low | scale_high << 4) - 32)
    return low | high << 2, scale, -4 * scale


def _six_bit_scales(block: Block, group: Values) -> tuple[Values, Values]:
    """The first four runs have a byte for each figure. The rest have a nibble, and those bytes' top bits."""
    both, first = quad_word(block, 0, 0), quad_word(block, 0, 1)
    second, third = quad_word(block, 0, 2), quad_word(block, 0, 3)
    scales = choose(group < 8, first, third & 0x0F0F0F0F | first >> 2 & 0x30303030)
    minimums = choose(group < 8, second, third >> 4 & 0x0F0F0F0F | second >> 2 & 0x30303030)
    shift = 8 * (group >> 1 & 3)
    return half_from_bits(both) * (scales >> shift & 63), -half_from_bits(both >> 16) * (minimums >> shift & 63)


def q4_k(block: Block, group: Values, quad: Values, table: Values) -> Decoded:
    scale, offset = _six_bit_scales(block, group)
    return _nibbles(quad_word(block, 16 + 32 * (group >> 2) + _in_32(group), quad), group >> 1), scale, offset


def q5_k(block: Block, group: Values, quad: Values, table: Values) -> Decoded:
    at = _in_32(group)
    low = _nibbles(quad_word(block, 48 + 32 * (group >> 2) + at, quad), group >> 1)
    high = quad_word(block, 16 + at, quad) >> (group >> 1) & 0x01010101
    scale, offset = _six_bit_scales(block, group)
    return low | high << 4, scale, offset


def q6_k(block: Block, group: Values, quad: Values, table: Values) -> Decoded:
    low = _nibbles(quad_word(block, 64 * (group >> 3) + 16 * (group & 3), quad), group >> 2)
    high = _bit_pairs(quad_word(block, 128 + 32 * (group >> 3) + _in_32(group), quad), group >> 1)
    scale = half(aside(block), 0) * ((byte(block, 192 + group) ^ 128) - 128)
    return low | high << 4, scale, -32 * scale


def float4_bits(codes: Values, at: Offset) -> Values:
    """2 ** -126 of the e2m1 code at bit `at`, up to 22. The word may have one other code, 16 bits away.

    The multiplication makes two copies of the code: one has the sign on top, and the other has the rest where a
    float32's exponent ends.
    """
    return float_from_bits(codes * (0x10400000 >> at) & ~0x7E3FFFFF)


def float4_values(codes: Values) -> Values:
    return float4_bits(codes & 15, 0) * 2.0**126


def _power_of_two(exponent: Values) -> Values:
    """Of an E8M0 scale, of which the lowest is subnormal."""
    return float_from_bits(at_least(exponent << 23, 1 << 22))


def mxfp4(block: Block, group: Values, quad: Values, table: Values) -> Decoded:
    return _nibbles(quad_word(block, 0, quad), group), _power_of_two(byte(aside(block), 0)), 0.0


def nvfp4(block: Block, group: Values, quad: Values, table: Values) -> Decoded:
    """The row's own scale is left to the caller. As in llama.cpp, a scale has no sign, and its NaN code is zero."""
    code = byte(block, group)
    scale = float8_values(choose(code == 127, code - 127, code & 127)) * 256
    return _nibbles(word(block, 4 + 8 * group + 4 * (quad & 1)), quad >> 1), scale, 0.0


def _levels(nibbles: Values, table: Values) -> Values:
    pairs = nibbles | nibbles >> 4
    return look_up(table, pairs & 255) | look_up(table, pairs >> 16 & 255) << 16


def iq4_nl(block: Block, group: Values, quad: Values, table: Values) -> Decoded:
    return _levels(_nibbles(quad_word(block, 0, quad), group), table), half(aside(block), 0), 0.0


def iq4_xs(block: Block, group: Values, quad: Values, table: Values) -> Decoded:
    chunk, scales = group >> 1, aside(block)
    scale = word(scales, 4) >> 4 * chunk & 15 | (short(scales, 2) >> 2 * chunk & 3) << 4
    return _levels(_nibbles(quad_word(block, 16 * chunk, quad), group), table), half(scales, 0) * (scale - 32), 0.0


def _octet(group: Values, quad: Values) -> Values:
    """The grid formats give each eight weights a byte of signs, and IQ1 and IQ2 give them one point."""
    return 2 * group + (quad >> 1)


def _with_parity(signs: Values) -> Values:
    """Seven signs, and the eighth that makes their count even."""
    folded = signs ^ signs >> 4
    folded = folded ^ folded >> 2
    return signs | ((folded ^ folded >> 1) & 1) << 7


def _signed(magnitudes: Values, signs: Values, quad: Values, scale: Values) -> Decoded:
    """Codes are raised by 64, more than any magnitude, so that no byte borrows from its neighbour."""
    negative = magnitudes & _spread(signs >> 4 * (quad & 1)) * 63
    return 0x40404040 + magnitudes - 2 * negative, scale, -64 * scale


def _odd(nibble: Values) -> Values:
    return 2 * (nibble & 15) + 1


def iq2_xxs(block: Block, group: Values, quad: Values, table: Values) -> Decoded:
    at, octet = 2 + 8 * (group >> 1), _octet(group, quad) & 3
    point, packed = byte(block, at + octet), _even_word(block, at + 4)
    scale = half(block, 0) * _odd(packed >> 28) * 0.125
    return _signed(look_up(table, 2 * point + (quad & 1)), _with_parity(packed >> 7 * octet & 127), quad, scale)


def iq2_xs(block: Block, group: Values, quad: Values, table: Values) -> Decoded:
    packed = short(block, 2 + 2 * _octet(group, quad))
    scale = half(block, 0) * _odd(byte(block, 66 + (group >> 1)) >> 4 * (group & 1)) * 0.125
    return _signed(look_up(table, 2 * (packed & 511) + (quad & 1)), _with_parity(packed >> 9), quad, scale)


def iq2_s(block: Block, group: Values, quad: Values, table: Values) -> Decoded:
    octet = _octet(group, quad)
    point = byte(block, 2 + octet) | (byte(block, 66 + (group >> 1)) >> 2 * (octet & 3) & 3) << 8
    scale = half(block, 0) * _odd(byte(block, 74 + (group >> 1)) >> 4 * (group & 1)) * 0.125
    return _signed(look_up(table, 2 * point + (quad & 1)), byte(block, 34 + octet), quad, scale)


def iq3_xxs(block: Block, group: Values, quad: Values, table: Values) -> Decoded:
    packed = _even_word(block, 66 + 4 * (group >> 1))
    signs = _with_parity(packed >> 7 * (_octet(group, quad) & 3) & 127)
    scale = half(block, 0) * _odd(packed >> 28) * 0.25
    return _signed(look_up(table, byte(block, 2 + 4 * group + quad)), signs, quad, scale)


def iq3_s(block: Block, group: Values, quad: Values, table: Values) -> Decoded:
    index = 4 * group + quad
    point = byte(block, 2 + index) | (byte(block, 66 + (group >> 1)) >> (index & 7) & 1) << 8
    scale = half(block, 0) * _odd(byte(block, 106 + (group >> 2)) >> 4 * (group >> 1 & 1))
    return _signed(look_up(table, point), byte(block, 74 + _octet(group, quad)), quad, scale)


def _nudged(raised: Values, is_down: Values, scale: Values) -> Decoded:
    """An IQ1 weight is -1, 0 or 1, moved up or down by an eighth. Codes count eighths from -9."""
    eighth = scale * 0.125
    return 8 * raised + (1 - is_down) * 0x02020202, eighth, -9 * eighth


def iq1_s(block: Block, group: Values, quad: Values, table: Values) -> Decoded:
    octet, packed = _octet(group, quad), short(block, 34 + 2 * (group >> 1))
    point = byte(block, 2 + octet) | (packed >> 3 * (octet & 3) & 7) << 8
    return _nudged(look_up(table, 2 * point + (quad & 1)), packed >> 15, half(block, 0) * _odd(packed >> 12 & 7))


def iq1_m(block: Block, group: Values, quad: Values, table: Values) -> Decoded:
    packed = byte(block, 32 + group) >> 4 * (quad >> 1)
    point = byte(block, _octet(group, quad)) | (packed & 7) << 8
    # The block's scale is scattered over the top nibbles of the four shorts that hold the groups' scales.
    low, high = word(block, 48), word(block, 52)
    scale = half_from_bits(low >> 12 & 0xF | low >> 24 & 0xF0 | high >> 4 & 0xF00 | high >> 16 & 0xF000)
    scale = scale * _odd(choose(group < 8, low, high) >> 16 * (group >> 2 & 1) + 3 * (group & 3) & 7)
    return _nudged(look_up(table, 2 * point + (quad & 1)), packed >> 3 & 1, scale)
