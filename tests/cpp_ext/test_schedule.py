"""Packing operations into few parallel loops changes no result."""

import numpy as np
import pytest

import cpp_ext
from benchmarks.random_weights import random_tensor
from engine.model.operations import Projection
from engine.weights.tensor import from_array
from tests.cpp_ext.harness import Native, Reference, normal, one_chunk

ISA = cpp_ext.instruction_sets()[0]
WIDTH, HEADS = 2048, 64


def barriers(native, tokens=1, threads=64):
    return len(native.recorder.program.trace(cpp_ext.Batch(one_chunk(tokens)), [], threads)) - 1


def random_operation(ops, random, values):
    """Its inputs are among the latest values, and dropping the oldest frees a buffer for a later operation to write."""
    x, y = (values[index] for index in random.integers(len(values), size=2))
    seed = int(random.integers(100))
    match random.integers(6):
        case 0:
            return ops.add(x, y, 0.5)
        case 1:
            return ops.gate(x, y, "sigmoid")
        case 2:
            size = int(random.choice([32, 128, WIDTH]))
            return ops.rms_norm(x, from_array(normal(size, seed=seed)), 1e-6, size)
        case 3:
            return ops.linear(x, Projection(random_tensor("Q8_0", HEADS, 32, 32, seed)))[0]
        case 4:
            narrow = ops.linear(x, Projection(random_tensor("Q8_0", 1, 64, WIDTH, seed)))[0]
            return ops.linear(narrow, Projection(random_tensor("F32", 1, WIDTH, 64, seed)))[0]
        case _:
            return ops.activate(x, "tanh")


def random_program(seed, *, in_order):
    def operation(ops, x):
        random, values = np.random.default_rng(seed), [x]
        total = x
        for _ in range(30):
            values = [*values[-2:], random_operation(ops, random, values)]
            total = ops.add(ops.activate(values[-1], "tanh"), total, 1.0)
            if in_order:  # nothing moves past an operation that does not say what memory it uses
                ops.concatenate(x)
        return total

    return operation


@pytest.mark.parametrize("seed", range(8))
def test_a_packed_program_gives_the_bits_of_one_that_runs_in_order(seed):
    x = normal(20, WIDTH, seed=seed)
    in_order = Native(ISA, random_program(seed, in_order=True), threads=1, capacity=20)
    packed = Native(ISA, random_program(seed, in_order=False), threads=5, capacity=20)
    expected = in_order(x)
    assert np.isfinite(expected).all()
    for tokens in (1, 16, 20, 3):
        np.testing.assert_array_equal(packed(x[:tokens]), expected[:tokens])


def test_a_matmul_by_head_follows_the_one_before_it_without_a_barrier():
    def operation(ops, x):
        (wide,) = ops.linear(x, Projection(random_tensor("Q8_0", 1, HEADS * 64, 64)))
        normed = ops.rms_norm(wide, from_array(normal(64)), 1e-6, 64)
        return ops.linear(normed, Projection(random_tensor("Q8_0", HEADS, 32, 64)))[0]

    native = Native(ISA, operation, capacity=16)
    native(normal(1, 64))
    assert barriers(native) == barriers(native, tokens=16) == 1


@pytest.mark.parametrize("format", ["F32", "BF16"])
@pytest.mark.parametrize("rows", [1, 72])
def test_a_router_is_split_along_its_columns(format, rows):
    weight, bias = random_tensor(format, 1, rows, WIDTH), from_array(normal(rows))

    def operation(ops, x):
        return ops.linear(x, Projection(weight, bias))[0]

    x, native = normal(70, WIDTH), Native(ISA, operation)
    together = native(x)
    bound = WIDTH * 2.0**-24 * (np.abs(x) @ np.abs(weight.floats()).T).max()
    np.testing.assert_allclose(together, Reference(operation)(x), rtol=0, atol=bound)
    np.testing.assert_array_equal(native(x[:1]), together[:1])
    loop, _ = native.recorder.program.trace(cpp_ext.Batch(one_chunk(1)), [], 64)
    assert [len(tasks) for tasks in loop.task_seconds] == [8 * -(-rows // 32)]
