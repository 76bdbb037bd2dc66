"""Runs one operation on the native kernels, and the same on the reference backend."""

import numpy as np
import pytest
import torch

import cpp_ext
from engine.backends.cpu.recorder import Recorder
from engine.backends.interface import Chunk
from engine.backends.reference.operations import ReferenceOperations
from engine.placement.capacity import Capacity
from engine.weights.native import NativeWeights

PAGES = 128
STATES = 6
every_instruction_set = pytest.mark.parametrize("isa", cpp_ext.instruction_sets())


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def exactly_quantisable(tokens, width, seed=0):
    """Activations that int8 groups hold without error, so a matmul can be checked to float rounding."""
    random = np.random.default_rng(seed)
    groups = random.integers(-127, 128, (tokens, width // 32, 32))
    groups[..., 5] = 127
    return (groups * 2.0 ** random.integers(-9, -5, (tokens, width // 32, 1))).reshape(tokens, width).astype(np.float32)


def one_chunk(tokens, start=0):
    return [Chunk([0] * tokens, start, [list(range(PAGES))])]


class FixedCapacity(Capacity):
    def pool_size(self, spec):
        return STATES if spec.kind == "state" else PAGES


def with_caches(specs, operation):
    """Says which cache groups an operation has."""
    operation.specs = specs
    return operation


def attention_over(spec, sinks=None):
    def operation(ops, queries, keys, values):
        ops.write_cache(0, spec, keys, values)
        return ops.attend(0, spec, queries, spec.key_size**-0.5, sinks)

    return with_caches([spec], operation)


class Native:
    """`operation(ops, *inputs)` is recorded on the first call. Its caches, if it has any, last between calls."""

    def __init__(self, isa, operation, threads=2, mmap="none", capacity=600, kv_dtype="f16", expands_mla=False):
        device = cpp_ext.Device(threads, isa)
        specs, sizes = getattr(operation, "specs", ()), FixedCapacity(PAGES, capacity, 1)
        self.recorder = Recorder(device, specs, sizes, NativeWeights(device), mmap, None, kv_dtype, expands_mla)
        self._operation = operation
        self._inputs = None

    def __call__(self, *inputs, chunks=None):
        if self._inputs is None:
            self._inputs = [self.recorder.new_buffer(values.shape[1]) for values in inputs]
            self._output = self._operation(self.recorder, *self._inputs)
        for buffer, values in zip(self._inputs, inputs, strict=True):
            buffer.array[: len(values)] = values
        chunks = chunks or one_chunk(len(inputs[0]))
        self.recorder.program.run(cpp_ext.Batch(chunks), [])
        return self._output.array[: sum(len(chunk.tokens) for chunk in chunks)].copy()


class Reference:
    def __init__(self, operation, kv_dtype="f16"):
        sizes = {spec: FixedCapacity(PAGES, 1, 1).pool_size(spec) for spec in getattr(operation, "specs", ())}
        self.operations = ReferenceOperations(sizes, kv_dtype)
        self._operation = operation

    def __call__(self, *inputs, chunks=None):
        self.operations.begin_step(chunks or one_chunk(len(inputs[0])), [])
        return self._operation(self.operations, *map(torch.from_numpy, inputs)).numpy()
