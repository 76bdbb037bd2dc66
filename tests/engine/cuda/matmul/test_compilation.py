"""The matmul and row kernels compile for real cards, at DeepSeek-V3's shapes."""

import os

import pytest
import torch

from benchmarks.ahead_of_time import SHARED_BYTES, compile_launches
from benchmarks.matvec_counts import count_matvecs
from engine.backends.cuda.matmul.cublas import CublasMatmul
from engine.backends.cuda.matmul.matvec import MatvecMatmul
from engine.backends.cuda.matmul.tiling import OLDEST_CAPABILITY, WARM_UP_TOKENS, operand_type
from engine.backends.cuda.matmul.triton_matmul import TritonMatmul
from engine.backends.cuda.matmul.weights import ExpertExtras, view
from engine.backends.cuda.rowwise.triton_rowwise import TritonRowwise
from engine.weights.formats import row_bytes
from ktcore.description import Clamp, Rope, RoutingRule
from tests.engine.cuda.matmul.oracle import FORMATS

pytestmark = pytest.mark.slow

CAPABILITIES = (10 * OLDEST_CAPABILITY[0] + OLDEST_CAPABILITY[1], 70, 80, 90, 120)
MATVEC_FORMATS = dict(zip(CAPABILITIES, ("Q8_0", "Q4_0", "BF16", "F8_128", "NVFP4"), strict=True))
HIDDEN, INNER = 7168, 2048


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def stack(format, count, rows, columns):
    return view(empty(count * rows * row_bytes(format, columns), dtype=torch.uint8), format, count, rows, columns)


def launch_matmuls(capability, formats, token_counts, is_thorough=True):
    matmul = TritonMatmul(operand_type(divmod(capability, 10)))
    for format in formats:
        gate, down = stack(format, 8, INNER, HIDDEN), stack(format, 8, HIDDEN, INNER)
        is_whole = is_thorough or format == formats[0]
        for tokens in token_counts if is_whole else token_counts[-1:]:
            x, ids = empty(tokens, HIDDEN), empty(tokens, 8, dtype=torch.int32)
            matmul.embed(gate, empty(tokens, dtype=torch.int32))
            matmul.linear(x, stack(format, 1, INNER, HIDDEN), empty(INNER))
            if is_whole:
                matmul.linear(empty(tokens, 128 * 512), stack(format, 128, 128, 512))
            matmul.experts(x, gate, gate, down, ids, empty(tokens, 8))
            extras = ExpertExtras(empty(8, INNER), empty(8, INNER), empty(8, HIDDEN), Clamp(7, 1.702))
            matmul.experts(x, gate, gate, down, ids, empty(tokens, 8), extras)


def launch_matvecs(formats, token_counts):
    for format in formats:
        dense, gate, down = (
            stack(format, 1, INNER, HIDDEN),
            stack(format, 8, INNER, HIDDEN),
            stack(format, 8, HIDDEN, INNER),
        )
        for tokens in token_counts:
            x, routing = empty(tokens, HIDDEN), (empty(tokens, 8, dtype=torch.int32), empty(tokens, 8))
            MatvecMatmul().linears(x, [(dense, None), (stack(format, 1, 1, HIDDEN), empty(1))])
            MatvecMatmul().experts(x, gate, gate, down, *routing, ExpertExtras(down_bias=empty(8, HIDDEN)))


def launch_short_and_long_steps(capability):
    launch_matvecs(["F32"], [1, 2, 3, 8])
    for tokens in (257, 2048, 5001):
        CublasMatmul(torch.float32).linear(empty(tokens, HIDDEN), stack("F16", 1, 16 * HIDDEN, HIDDEN))


def launch_rowwise():
    rowwise, x, positions = TritonRowwise(), empty(3, HIDDEN), empty(3, dtype=torch.int32)
    rowwise.add(x, x, 1.0)
    rowwise.gate(x, x, "sigmoid")
    rowwise.gate(x, x, "silu")
    rowwise.route(empty(3, 512), RoutingRule(10, normalise=True), None)
    rowwise.rms_norm(x, empty(HIDDEN), 1e-6)
    rowwise.rms_norm(x, empty(128), 1e-6, 128)
    rowwise.rope(empty(3, 128 * 192), positions, empty(32), Rope((1.0,) * 32, 1.0, True), 192, 128)
    rowwise.rope(x, positions, empty(64), Rope((1.0,) * 64, 1.0, False), 128, 0)
    rowwise.rope(x, empty(3, 3), empty(64), Rope((1.0,) * 32, 1.0, False, axes=(0, 1) * 16), 256, 0)
    rowwise.spread(x, 1, empty(3, 1), x)  # as it puts an image's rows in place
    rowwise.route(empty(3, 256), RoutingRule(8, "sigmoid", True, 2.5, True, 8, 4, 2), empty(256))
    rowwise.route(empty(3, 60), RoutingRule(4), None)
    rowwise.route(empty(3, 1), RoutingRule(1, "sigmoid"), None)


def launch_all(capability):
    """Every format for every card takes many minutes, so unless that is asked for the cards share the formats out.

    Only a card's first format then gets every variant. The others get the GEMM and the embedding, and one format
    of each kind of code gets the matvecs.
    """
    is_thorough = bool(os.environ.get("COMPILE_EVERY_FORMAT"))
    formats = FORMATS if is_thorough else FORMATS[CAPABILITIES.index(capability) :: len(CAPABILITIES)]
    launch_matmuls(capability, formats, WARM_UP_TOKENS, is_thorough)
    TritonMatmul().linear(empty(9, HIDDEN), stack("F32", 1, 1, HIDDEN))  # Triton makes a size of one a constant
    launch_matvecs(FORMATS if is_thorough else [MATVEC_FORMATS[capability]], [1, 2] if is_thorough else [2])
    launch_rowwise()


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_every_kernel_compiles(capability):
    kernels = compile_launches(launch_all, capability)
    names = {
        "project",
        "gate_up",
        "routed_down",
        "embed",
        "gemv",
        "gemm",
        "combine",
        "add",
        "gate",
        "rms_norm",
        "rope",
        "route",
    }
    assert {kernel.name for kernel in kernels} >= names
    # ptxas trades a few words for occupancy, and a sine needs some. A tile that is too large spills kilobytes.
    assert [kernel for kernel in kernels if kernel.stack > 64] == []
    # A 3090 or 4090 is given the same tiles as an A100, and has less room for them.
    assert capability != 80 or max(kernel.shared for kernel in kernels) <= SHARED_BYTES[86]
    for kernel in kernels:
        if kernel.name == "gemm" and kernel.constants["DECODE"]:
            assert kernel.uses_tensor_cores == (capability >= 80)


def test_no_step_needs_a_variant_that_the_warm_up_lacks():
    counts = [*WARM_UP_TOKENS, 3, 8, 9, 16, 32, 127, 1000, 4096, 5001]
    kernels = compile_launches(launch_matmuls, 86, ["Q8_0"], counts)
    # Matrix-vector for one token or several, and for wide matrices or narrow; tiles small or large.
    assert sorted(k.name for k in kernels) == ["combine", "embed", *["gemm"] * 2, *["gemv"] * 4, "narrow"]
    kernels = compile_launches(launch_short_and_long_steps, 75)
    matvecs = ["gate_up", "project", "project", "routed_down"]
    assert sorted(k.name for k in kernels) == sorted([*matvecs, "dequantise", "finish", "narrow"])


def test_the_matvec_needs_few_instructions_and_loads_128_bits():
    """Unless every pair is asked for, each format takes one shape, and each kernel has its turn."""
    cases = [("Q4_K", "projections"), ("Q6_K", "routed_gate_up"), ("Q8_0", "k_b"), ("MXFP4", "routed_down")]
    counts = count_matvecs(89, None if os.environ.get("COMPILE_EVERY_FORMAT") else cases)
    assert len(counts) >= len(cases)
    for each in counts:
        # A weight needs its multiplication and at least one more instruction, so fewer would be a miscount.
        assert 2 < each.instructions <= 4.5, each
        assert each.instructions < each.executed < 8, each
        assert (each.load_bits, each.spilled_bytes, each.barriers) == (128, 0, 0), each
        assert each.programs * each.threads >= 128 * 128, each
