"""How a decoder reads a block's fields in torch. `triton_fields` has the same functions for a kernel.

Here `block` is [blocks, bytes], and `at` is a byte offset or a matrix of them. Every integer is an int32.
"""

import torch

Values = torch.Tensor
Offset = torch.Tensor | int


def byte(block: Values, at: Offset) -> Values:
    return _pick(block, at).int()


def short(block: Values, at: Offset) -> Values:
    return _pick(block.view(torch.int16), at >> 1).int() & 0xFFFF


def word(block: Values, at: Offset) -> Values:
    """Only for blocks whose size is a multiple of four."""
    return _pick(block.view(torch.int32), at >> 2)


def half(block: Values, at: Offset) -> Values:
    return _pick(block.view(torch.float16), at >> 1).float()


def half_from_bits(bits: Values) -> Values:
    return bits.short().view(torch.float16).float()


def float_from_bits(bits: Values) -> Values:
    return bits.view(torch.float32)


def look_up(table: Values, index: Values) -> Values:
    return table[index]


def choose(condition: Values, if_true: Values, if_false: Values) -> Values:
    return torch.where(condition, if_true, if_false)


def _pick(fields: Values, index: Offset) -> Values:
    return fields[:, index, None, None] if isinstance(index, int) else fields[:, index]
