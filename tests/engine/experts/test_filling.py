"""The workers' slices of an expert join up in the ring to the file's bytes."""

import itertools

import numpy as np
import pytest

import cpp_ext
from engine.experts.filling import FileReader, RingFiller, load_slice
from engine.experts.slicing import slice_experts
from engine.experts.staging import Request
from engine.placement.stream_sizes import matrix_offsets
from engine.weights.formats import ALL_FORMATS, row_bytes
from engine.weights.gated import GatedWeights
from engine.weights.native import NativeWeights
from engine.weights.planes import JoiningReader, Planes
from engine.weights.tensor import Tensor

COUNT, HIDDEN, LAYER = 4, 256, 7
WANTED, OFFSET, UNTOUCHED = [3, 0, 2], 512, 0xA5


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def in_blocks(format, rows, columns, seed):
    """The tensor, and the arrays that stand for its file."""
    file = random_bytes(seed + COUNT, rows, row_bytes(format, columns))[seed:]
    return Tensor(format, COUNT, rows, columns, file.__getitem__, is_mapped=True), [file]


def in_planes(format, rows, columns, seed):
    codes, scales = (random_bytes(seed + COUNT, rows, columns // share)[seed:] for share in (2, 16))
    read = JoiningReader(lambda i: Planes(format, range(rows), range(columns), codes[i], scales[i], (1, 16), 0.5 + i))
    return Tensor(format, COUNT, rows, columns, read, is_mapped=True), [codes, scales]


def assert_filled(make, format, inner, workers, *, mmap=False, reads_files=False):
    shapes = [(inner, HIDDEN), (inner, HIDDEN), (HIDDEN, inner)]
    tensors, files = zip(*(make(format, *shape, seed) for seed, shape in enumerate(shapes)), strict=True)
    layers, device = {LAYER: GatedWeights(*tensors)}, cpp_ext.Device(1, cpp_ext.instruction_sets()[0])
    *starts, size = matrix_offsets(layers[LAYER])
    ring = np.full(2 * OFFSET + len(WANTED) * size, UNTOUCHED, np.uint8)
    expected = ring.copy()
    for place, expert in enumerate(WANTED):
        for tensor, start in zip(tensors, starts, strict=True):
            content = tensor.read(expert).reshape(-1)
            expected[OFFSET + place * size + start :][: len(content)] = content

    native, fillers = NativeWeights(device), []
    for worker in range(workers):
        parts = slice_experts(layers[LAYER], worker, workers)
        slices = {LAYER: [load_slice(native, part, from_file=mmap) for part in parts]}
        fillers.append(RingFiller(device, [], layers, slices, FileReader(layers, worker, workers, 1, [])))
    if not (mmap or reads_files):  # so that a read of the file would show
        for array in itertools.chain(*files):
            array[:] = 0
    for filler in fillers:
        filler.fill(ring, Request(OFFSET, LAYER, WANTED, is_urgent=False, reads_files=reads_files))
    assert np.array_equal(ring, expected), format


@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize("mmap", [False, True])
def test_slices_of_every_format(workers, mmap):
    for format in ALL_FORMATS:
        assert_filled(in_blocks, format, 768, workers, mmap=mmap)
    assert_filled(in_planes, "NVFP4", 192, workers, mmap=mmap)
    assert_filled(in_blocks, "F16", 77, workers, mmap=mmap)


@pytest.mark.parametrize("workers", [2, 3, 5])
def test_workers_that_hold_whole_experts_or_none(workers):
    assert_filled(in_blocks, "Q6_K", 256, workers)
    assert_filled(in_planes, "NVFP4", 64, workers)


@pytest.mark.parametrize("workers", [1, 3])
def test_the_fallback_reads_the_files(workers):
    assert_filled(in_planes, "NVFP4", 192, workers, reads_files=True)
