"""Unpacking gives back the bytes that were loaded."""

import threading

import numpy as np
import pytest

import cpp_ext
from engine.weights.formats import ALL_FORMATS, block_of, blocks_bytes, row_bytes
from tests.cpp_ext.harness import every_instruction_set

UNTOUCHED = 0xA5


def loaded(device, format, count, rows, columns, resident=True):
    content = np.random.default_rng(0).integers(0, 256, (count, rows, row_bytes(format, columns)), np.uint8)
    matrices = cpp_ext.Matrices(device, format, count, rows, columns, resident)
    for index, matrix in enumerate(content):
        matrices.load(device, index, matrix)
    return matrices, content


@every_instruction_set
@pytest.mark.parametrize("resident", [True, False])
def test_every_format_comes_back_whole_and_as_a_slice_of_wider_rows(isa, resident):
    """The last strip is ragged, and so is the last block of a float row."""
    device, which = cpp_ext.Device(2, isa), [2, -1, 0, 3]
    for format in ALL_FORMATS:
        columns = 3 * block_of(format)[0] if block_of(format)[0] > 1 else 75
        matrices, content = loaded(device, format, 3, 77, columns, resident)
        for margin, width in ((0, row_bytes(format, columns)), (7, blocks_bytes(format, columns))):
            out = np.full((len(which), 78, width + 2 * margin), UNTOUCHED, np.uint8)
            expected = out.copy()
            expected[[0, 2], :77, margin : margin + width] = content[[2, 0], :, :width]
            cpp_ext.unpack(device, [(matrices, which, out[:, :77, margin : margin + width])], caller_helps=not margin)
            assert np.array_equal(out, expected), format


@pytest.mark.parametrize("threads", [1, 3])
def test_it_shares_the_threads_with_other_work(threads):
    device = cpp_ext.Device(threads, cpp_ext.instruction_sets()[0])
    matrices, content = loaded(device, "Q6_K", 4, 500, 1024)
    outs = np.zeros((20, *content.shape), np.uint8)

    def unpack_all():
        for out in outs:
            cpp_ext.unpack(device, [(matrices, range(4), out)], caller_helps=False)

    unpacker = threading.Thread(target=unpack_all)
    unpacker.start()
    others = [loaded(device, "Q6_K", 4, 500, 1024)[0] for _ in range(10)]  # loading is a loop of the pool
    unpacker.join()
    assert (outs == content).all()
    outs[:] = 0
    cpp_ext.unpack(
        device, [(other, range(4), out) for other, out in zip(others, outs, strict=False)], caller_helps=True
    )
    assert (outs[:10] == content).all()


def test_a_buffer_of_another_shape_and_matrices_that_were_never_loaded_are_refused():
    device = cpp_ext.Device(1, "portable")
    matrices, content = loaded(device, "Q8_0", 2, 5, 64)
    empty = cpp_ext.Matrices(device, "Q8_0", 2, 5, 64, False)
    outs = content[:1], content[:, :4], content[..., :34], content[::-1], content[..., ::-1]
    for stack, out in (*((matrices, out) for out in outs), (empty, content)):
        with pytest.raises(ValueError, match="does not have their shape"):
            cpp_ext.unpack(device, [(stack, [0, 1], out)], caller_helps=True)
