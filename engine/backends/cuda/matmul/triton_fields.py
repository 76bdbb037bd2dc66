"""How a decoder reads a block's fields in a kernel, and the decoders compiled to do so.

Here `block` is a tile of pointers to the blocks' first bytes. Every integer is an int32.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

from types import FunctionType, SimpleNamespace

import triton
import triton.language as tl

from engine.backends.cuda.matmul import decoders


@triton.jit
def byte(block, at):
    return tl.load(block + at).to(tl.int32)


@triton.jit
def short(block, at):
    return tl.load((block + at).to(tl.pointer_type(tl.uint16))).to(tl.int32)


@triton.jit
def word(block, at):
    return tl.load((block + at).to(tl.pointer_type(tl.int32)))


@triton.jit
def half(block, at):
    return tl.load((block + at).to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def half_from_bits(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def float_from_bits(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def look_up(table, index):
    return tl.load(table + index)


@triton.jit
def choose(condition, if_true, if_false):
    return tl.where(condition, if_true, if_false)


def _compile_decoders() -> SimpleNamespace:
    """Copies each function of `decoders` into a namespace where the readers, and its fellows, are Triton's."""
    # Triton evaluates annotations too, and accepts only its own types there.
    namespace = {**vars(decoders), "tl": tl, **dict.fromkeys(("Values", "Offset", "Decoded"), tl.tensor)}
    for name, function in vars(decoders).items():
        if isinstance(function, FunctionType):
            is_reader = function.__module__ != decoders.__name__
            namespace[name] = globals()[name] if is_reader else triton.jit(FunctionType(function.__code__, namespace))
    return SimpleNamespace(**namespace)


DECODERS = _compile_decoders()
