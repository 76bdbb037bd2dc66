"""What only the matvec and cuBLAS do: shared launches, tilings at real sizes, and who gets which step."""

import itertools
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.matvec_counts import MachineCode, loaded_bytes
from benchmarks.stand_in import intercepting_triton
from engine.backends.cuda.matmul import cublas, matvec
from engine.backends.cuda.matmul.by_length import MatmulByLength
from engine.backends.cuda.matmul.layout import run_of
from engine.backends.cuda.matmul.tiling import MatvecTiling, matvec_tiling
from engine.backends.cuda.matmul.weights import in_arena, matrix_bytes, upload, upload_into
from engine.weights.formats import ALL_FORMATS, block_of
from engine.weights.tensor import Tensor
from tests.engine.cuda.matmul.oracle import MATMULS, assert_is_matmul, assert_is_mixture, normal, values, weights

MATVEC = MATMULS["matvec"]


def test_projections_of_one_format_share_a_launch(device):
    shapes = ("F16", 35), ("BF16", 2), ("F16", 1), ("F16", 32)
    tensors = [weights(format, 1, rows, 64, seed) for seed, (format, rows) in enumerate(shapes)]
    x, biases = normal(1, 64), [None, None, normal(1, seed=1), normal(32, seed=2)]
    projections = [(upload(t, device), b if b is None else b.to(device)) for t, b in zip(tensors, biases, strict=True)]
    with mock.patch.object(matvec, "project", wraps=matvec.project) as project:
        outs = MATVEC.linears(x.to(device), projections)
    assert project.call_count == 2
    for out, tensor, bias in zip(outs, tensors, biases, strict=True):
        assert out.is_contiguous()
        assert_is_matmul(out.cpu() - (0 if bias is None else bias), x, values(tensor)[0], "matvec")


class Operations(TorchDispatchMode):
    names = frozenset()

    def __torch_dispatch__(self, function, types, args, kwargs=None):
        self.names |= {function.overloadpacket.__name__}
        return function(*args, **kwargs or {})


def test_a_decode_step_has_two_launches_for_an_mlp_and_one_for_a_stack():
    one, two = (upload(weights("Q8_0", count, 32, 32), "cpu") for count in (1, 2))
    x, routing, launches = normal(1, 32), (torch.zeros(1, 2, dtype=torch.int32), normal(1, 2)), []
    heads = normal(1, 80).half()
    with intercepting_triton(launches.append), Operations() as operations:
        MATVEC.feed_forward(x, one, one, one)
        MATVEC.experts(x, two, two, two, *routing)
        MATVEC.linear(heads, two, None, torch.float16)
    assert len(launches) == 5
    assert operations.names == {"new_empty"}


@pytest.mark.parametrize(
    ("kind", "tokens"), [("torch", 1), ("triton-float32", 1), ("triton-float16", 9), ("matvec", 1)]
)
def test_float16_results_saturate_and_keep_a_nan(device, kind, tokens):
    stack = Tensor("F32", 2, 3, 4, lambda _: np.eye(3, 4, dtype=np.float32).view(np.uint8))
    x = torch.tensor([1e6, -1e6, 1.5, 0, 7e4, 2.5, 0, 0, 0, 0, -7e4, torch.nan]).expand(tokens, -1)
    actual = MATMULS[kind].linear(x.to(device), upload(stack, device), None, torch.float16)
    expected = torch.tensor([65504, -65504, 1.5, 65504, 2.5, 0, 0, 0, -65504, torch.nan]).half().expand(tokens, -1)
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("format", "columns", "lanes", "tokens"), [("Q4_K", 768, 16, 1), ("MXFP4", 288, 4, 3), ("Q8_0", 1056, 64, 1)]
)
def test_rows_that_take_several_turns_of_the_loop(device, monkeypatch, format, columns, lanes, tokens):
    """Small matrices get a lane for each run, so the tiling of a large one is imposed."""
    monkeypatch.setattr(matvec, "matvec_tiling", lambda *_: MatvecTiling(4, lanes, 1 if tokens == 1 else 4))
    tensor, x = weights(format, 1, 7, columns), normal(tokens, columns)
    assert_is_matmul(MATVEC.linear(x.to(device), upload(tensor, device)), x, values(tensor)[0], "matvec")


def test_a_turn_of_the_loop_is_whole_blocks_in_every_tiling():
    for formats in itertools.combinations_with_replacement(ALL_FORMATS, 2):
        for rows, columns in itertools.product((1, 1 << 20), (256, 768, 7168)):
            lanes = matvec_tiling(formats, rows, columns, 1).lanes
            assert all(16 * lanes * run_of(format)[0] % block_of(format)[0] == 0 for format in formats)


@pytest.mark.parametrize(("kind", "tokens"), [("torch", 1), ("triton-float16", 17), ("matvec", 1)])
def test_an_expert_may_lie_beyond_four_gigabytes(device, kind, tokens):
    """On the host, pages that nobody touches take no memory."""
    tensor, place = weights("Q8_0", 1, 32, 32), (1 << 32) + 16
    arena = torch.empty(place + matrix_bytes(tensor), dtype=torch.uint8, device=device)
    upload_into(arena[place:], tensor, 0)
    stacks = [in_arena(tensor, arena, torch.tensor([place], device=device))] * 3
    x, ids, shares = normal(tokens, 32), torch.zeros(tokens, 1, dtype=torch.int32), torch.ones(tokens, 1)
    actual = MATMULS[kind].experts(x.to(device), *stacks, ids.to(device), shares.to(device))
    assert_is_mixture(actual, x, [tensor] * 3, ids, shares, kind)


def test_cublas_takes_a_tile_of_rows_at_a_time_and_scales_them_afterwards(device):
    tensor, x = weights("NVFP4", 1, 70, 64), normal(9, 64)
    with mock.patch("engine.backends.cuda.matmul.cublas._multiply", side_effect=cublas._multiply) as multiply:
        actual = MATMULS["cublas"].linear(x.to(device), upload(tensor, device))
    assert [len(call.args[1]) for call in multiply.call_args_list] == [64, 6]
    assert_is_matmul(actual, x, values(tensor)[0], "cublas")


@pytest.mark.parametrize(
    ("capability", "tokens", "load", "dense", "routed"),
    [((7, 0), 256, 8, False, False), ((7, 5), 257, 128, True, True), ((8, 9), 2047, 128, False, False)],
)
def test_cublas_gets_long_steps_and_busy_experts(capability, tokens, load, dense, routed):
    short, long, x = mock.Mock(), mock.Mock(), torch.empty(tokens, 0)
    expert = replace(upload(weights("F16", 1, 1, 8), "cpu"), rows=2048, columns=7168)
    matmul = MatmulByLength(short, long, capability)
    matmul.linears(x, [])
    matmul.experts(x, expert, expert, expert, x, x, loads=[load] * 5)
    assert (long.linears.called, long.experts.called) == (dense, routed)
    assert (short.linears.called, short.experts.called) == (not dense, not routed)


def test_the_counter_finds_the_inner_loop_and_the_width_of_its_loads():
    sass = """
        /*0000*/                   LDG.E R2, [R2.64] ;                  /* 0x0000000402027981 */
        /*0010*/                   LDG.E.128 R4, [R2.64+0x10] ;         /* 0x0000100402047981 */
        /*0020*/              @!P0 LDG.E.U16 R8, [R2.64] ;              /* 0x0000000402088981 */
        /*0030*/               @P1 BRA 0x10 ;                           /* 0xffffffd000001947 */
        /*0040*/               @P2 BRA 0x0 ;                            /* 0xffffffb000002947 */
        /*0050*/                   BRA 0x50;                            /* 0xfffffff000007947 */
    """
    code = MachineCode.of(sass)
    (loop,) = code.inner_loops
    assert (len(code.within(loop)), loaded_bytes(code.within(loop))) == (3, {128: 16, 16: 2})
    assert code.executed(dict.fromkeys(code.loops, 10) | {loop: 5}) == 10 * (2 + 5 * 3) + 1
