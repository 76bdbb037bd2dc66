"""How a decoder reads a block's fields in torch. `triton_fields` has the same functions for a kernel.

Here `block` is a [blocks, bytes] for each plane, and `at` is a byte offset or a matrix of them. Every integer is
an int32.
"""

import torch

Values = torch.Tensor
Block = tuple[torch.Tensor, ...]
Offset = torch.Tensor | int


def aside(block: Block) -> Block:
    return block[1:]


def byte(block: Block, at: Offset) -> Values:
    return _pick(block[0], at).int()


def short(block: Block, at: Offset) -> Values:
    return _pick(block[0].view(torch.int16), at >> 1).int() & 0xFFFF


def word(block: Block, at: Offset) -> Values:
    """Only for blocks whose size is a multiple of four."""
    return _pick(block[0].view(torch.int32), at >> 2)


def quad_word(block: Block, at: Offset, quad: Offset) -> Values:
    """One of the four words at a multiple of 16 bytes. The matvec loads all four at once."""
    return word(block, at + 4 * quad)


def half(block: Block, at: Offset) -> Values:
    return _pick(block[0].view(torch.float16), at >> 1).float()


def half_from_bits(bits: Values) -> Values:
    return bits.short().view(torch.float16).float()


def float_from_bits(bits: Values) -> Values:
    return bits.view(torch.float32)


def look_up(table: Values, index: Values) -> Values:
    return table[index]


def choose(condition: Values, if_true: Values, if_false: Values) -> Values:
    return torch.where(condition, if_true, if_false)


def at_least(values: Values, floor: int) -> Values:
    return values.clamp(min=floor)


def _pick(fields: Values, index: Offset) -> Values:
    return fields[:, index, None, None] if isinstance(index, int) else fields[:, index]
