"""How a decoder reads a block's fields in a kernel, and the decoders compiled to do so.

Here `block` has, for each plane, a tile of pointers to the blocks' first bytes. Every integer is an int32.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

import functools
from dataclasses import dataclass
from types import FunctionType, SimpleNamespace

import triton
import triton.language as tl

from engine.backends.cuda.matmul import decoders
from engine.backends.cuda.matmul.layout import layout_of, run_of
from engine.weights.formats import FLOAT_FORMATS


@triton.jit
def aside(block):
    return (block[1],)


@triton.jit
def byte(block, at):
    return tl.load(block[0] + at).to(tl.int32)


@triton.jit
def short(block, at):
    return tl.load((block[0] + at).to(tl.pointer_type(tl.uint16))).to(tl.int32)


@triton.jit
def word(block, at):
    return tl.load((block[0] + at).to(tl.pointer_type(tl.int32)))


@triton.jit
def quad_word(block, at, quad):
    return word(block, at + 4 * quad)


@triton.jit
def half(block, at):
    return tl.load((block[0] + at).to(tl.pointer_type(tl.float16))).to(tl.float32)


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


@triton.jit
def at_least(values, floor):
    return tl.maximum(values, floor)


@triton.jit
def unstack(quads):
    """The four columns of a matrix. Each thread keeps its own values."""
    even, odd = tl.split(tl.reshape(quads, (quads.shape[0], 2, 2)))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    return a, b, c, d


@triton.jit
def wide_quad_word(block, at, quad):
    """For a flat list of blocks and one quad. The compilers merge the equal loads of a run's quads and groups."""
    words = (block[0] + at).to(tl.pointer_type(tl.int32))[:, None] + tl.arange(0, 4)[None, :]
    a, b, c, d = unstack(tl.load(tl.multiple_of(words, (16, 16))))
    return tl.where(quad < 2, tl.where(quad == 0, a, b), tl.where(quad == 2, c, d))


def _compile_decoders(**other_readers: object) -> SimpleNamespace:
    """Copies each function of `decoders` into a namespace where the readers, and its fellows, are Triton's."""
    # Triton evaluates annotations too, and accepts only its own types there.
    namespace = {**vars(decoders), "tl": tl, **dict.fromkeys(("Block", "Values", "Offset", "Decoded"), tl.tensor)}
    readers = globals() | other_readers
    for name, function in vars(decoders).items():
        if isinstance(function, FunctionType):
            is_reader = function.__module__ != decoders.__name__
            namespace[name] = readers[name] if is_reader else triton.jit(FunctionType(function.__code__, namespace))
    return SimpleNamespace(**namespace)


DECODERS = _compile_decoders()
_WIDE_DECODERS = _compile_decoders(quad_word=wide_quad_word)


@dataclass(frozen=True)
class KernelFormat:
    """A format's `Layout`, its run, and its kind of code. Triton would take a tuple apart, so this is not one."""

    size: int
    body: int
    aside: int
    row_scale: int
    groups: int
    step: int
    codes: str


@functools.cache
def format_constants(name: str, *, is_wide: bool = False) -> tuple[object, KernelFormat]:
    """The kernels' DECODE and FORMAT. They are separate arguments so that Triton's cache sees the decoder's source."""
    if name in FLOAT_FORMATS:
        return None, KernelFormat(*layout_of(name), *run_of(name), name)
    decode = getattr(_WIDE_DECODERS if is_wide else DECODERS, name.lower())
    return decode, KernelFormat(*layout_of(name), *run_of(name), decoders.CODES.get(name, "unsigned"))
