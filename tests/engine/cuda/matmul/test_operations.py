"""What the matmuls do beyond decoding: heads, biases, gates, routing, and the limits that they keep."""

import itertools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from engine.backends.cuda.matmul.interface import SYNC_FREE_TOKENS
from engine.backends.cuda.matmul.tiling import group_by_expert
from engine.backends.cuda.matmul.torch_matmul import TorchMatmul
from engine.backends.cuda.matmul.weights import (
    in_arena,
    matrix_bytes,
    rearrange,
    upload,
    upload_extras,
    upload_into,
    view,
)
from engine.backends.reference.operations import ReferenceOperations
from engine.model.operations import Projection
from engine.weights.gated import GatedBiases, GatedWeights
from engine.weights.tensor import from_array
from ktcore.description import Clamp
from tests.engine.cuda.matmul.oracle import (
    FORMATS,
    MATMULS,
    assert_is_matmul,
    assert_is_mixture,
    assert_within,
    normal,
    rounding,
    routing,
    values,
    weights,
)

GENERAL = ("torch", "triton-float32", "triton-float16")
every_kind = pytest.mark.parametrize("kind", MATMULS)


def gated(count, hidden=40, inner=32, out=40):
    shapes = [("F16", inner, hidden), ("BF16", inner, hidden), ("Q8_0", out, inner)]
    return [weights(format, count, *shape, seed) for seed, (format, *shape) in enumerate(shapes)]


def mixture(kind, device, x, tensors, ids, shares):
    stacks = [upload(tensor, device) for tensor in tensors]
    return MATMULS[kind].experts(x.to(device), *stacks, ids.to(device), shares.to(device))


@pytest.mark.parametrize(
    ("kind", "tokens"), [*itertools.product(GENERAL, (1, 6, 67)), ("matvec", 1), ("matvec", 5), ("cublas", 9)]
)
def test_each_head_has_its_matrix_and_bias_and_keeps_its_tail(device, kind, tokens):
    tensor, bias, x = weights("F16", 2, 35, 41), normal(2, 35, seed=1), normal(tokens, 2 * 48)
    (expected,) = ReferenceOperations().linear(x, Projection(tensor, from_array(bias.numpy())))
    actual = MATMULS[kind].linear(x.to(device), upload(tensor, device), bias.flatten().to(device))
    assert_within(actual, expected, rounding(kind))
    assert torch.equal(actual.view(tokens, 2, -1)[..., 35:].cpu(), x.view(tokens, 2, -1)[..., 41:])


@pytest.mark.parametrize("kind", [*GENERAL, "cublas"])
def test_more_rows_and_tokens_than_the_largest_tile(device, kind):
    tensor, x = weights("BF16", 1, 131, 70), normal(135, 80)[:, 5:75]
    assert_is_matmul(MATMULS[kind].linear(x.to(device), upload(tensor, device)), x, values(tensor)[0], kind)


@every_kind
@pytest.mark.parametrize("tokens", [2, 9])
@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
def test_feed_forward_survives_values_that_float16_cannot_hold(device, kind, tokens):
    tensors, x = gated(1), normal(tokens, 40)
    x[0] *= 1e6
    x[1] *= 1e-9
    actual = MATMULS[kind].feed_forward(x.to(device), *(upload(tensor, device) for tensor in tensors))
    assert_is_mixture(actual, x, tensors, torch.zeros(tokens, 1), torch.ones(tokens, 1), kind)


@pytest.mark.parametrize("kind", ["triton-float16", "cublas"])
def test_a_float32_router_is_never_rounded(device, kind):
    tensor, x = weights("F32", 1, 8, 70), normal(20, 70)
    actual = MATMULS[kind].linear(x.to(device), upload(tensor, device))
    assert_is_matmul(actual, x, values(tensor)[0], "triton-float32")


@pytest.mark.parametrize(
    ("kind", "tokens", "experts", "out"),
    [
        *(("torch", tokens, 7, 300) for tokens in (3, 20, SYNC_FREE_TOKENS + 1)),
        ("triton-float32", 3, 7, 40),
        ("matvec", 3, 7, 40),
        ("triton-float32", 130, 3, 40),
        ("triton-float16", 70, 3, 40),
        pytest.param("triton-float16", 18, 3, 300, marks=pytest.mark.slow),
        pytest.param("triton-float16", 300, 3, 40, marks=pytest.mark.slow),
    ],
)
def test_experts_add_up_by_share_and_absent_ones_add_nothing(device, kind, tokens, experts, out):
    tensors, x, (ids, shares) = gated(experts, out=out), normal(tokens, 40), routing(tokens, 2, experts)
    x[1], shares[ids < 0] = torch.nan, torch.nan  # as a padded row may hold
    assert_is_mixture(mixture(kind, device, x, tensors, ids, shares), x, tensors, ids, shares, kind)


@pytest.mark.parametrize(
    ("kind", "tokens", "out"),
    [
        *(("torch", tokens, 40) for tokens in (1, 20, SYNC_FREE_TOKENS + 1)),
        ("triton-float32", 1, 260),
        ("matvec", 1, 40),
        ("cublas", 18, 70),
        ("triton-float16", 18, 40),
    ],
)
def test_each_expert_has_its_biases_and_the_activation_is_clamped(device, kind, tokens, out):
    tensors, x, (ids, shares), held = gated(4, out, out=out), normal(tokens, out), routing(tokens, 2, 3), [3, 0, 2]
    biases = GatedBiases(
        *(from_array(normal(4, tensor.rows, seed=seed).numpy()) for seed, tensor in enumerate(tensors))
    )
    network = GatedWeights(*tensors, biases, Clamp(0.8, 1.702))
    expected = ReferenceOperations().feed_forward(x, network, (torch.tensor([*held, 1])[ids], shares * (ids >= 0)))
    loads = ids[ids >= 0].bincount(minlength=len(held)).tolist()
    stacks, extras = [upload(tensor, device, held) for tensor in tensors], upload_extras(network, device, held)
    actual = MATMULS[kind].experts(x.to(device), *stacks, ids.to(device), shares.to(device), extras, loads)
    assert_within(actual, expected, 3 * rounding(kind) * expected.square().mean(1, keepdim=True).sqrt())


@every_kind
def test_a_step_may_want_no_rows(device, kind):
    tensors, x = gated(2), torch.empty(0, 40)
    one = [upload(tensor, device, [0]) for tensor in tensors]
    assert MATMULS[kind].linear(x.to(device), one[0]).shape == (0, 32)
    assert MATMULS[kind].feed_forward(x.to(device), *one).shape == (0, 40)
    assert mixture(kind, device, x, tensors, torch.empty(0, 2, dtype=torch.int32), torch.empty(0, 2)).shape == (0, 40)


@pytest.mark.parametrize("ids", [[-1] * 9, [4] * 9, [0, 1, 2, 3, 4], [2, -1, 0, 2, 2, 2, -1, 2, 4, 0, 0, 0]])
def test_tiles_cover_each_present_pair_once(device, ids):
    order, spans = group_by_expert(torch.tensor(ids, dtype=torch.int32, device=device), 5, 4)
    covered = [(pair, e) for e, start, stop in spans.tolist() for pair in order[start:stop][:4].tolist()]
    assert sorted(covered) == [(pair, expert) for pair, expert in enumerate(ids) if expert >= 0]


@pytest.mark.parametrize("tokens", [1, SYNC_FREE_TOKENS])
def test_nothing_that_may_be_captured_reads_a_value(tokens):
    stacks = [upload(weights("IQ2_XS", 4, 256, 256), "cpu")] * 3
    with FakeTensorMode(allow_non_fake_inputs=True):
        x, ids = torch.empty(tokens, 256), torch.empty(tokens, 2, dtype=torch.int32)
        assert TorchMatmul().experts(x, *stacks, ids, torch.empty(tokens, 2)).shape == x.shape
        assert TorchMatmul().embed(stacks[0], ids[:, 0]).shape == x.shape
        assert group_by_expert(ids, 4, 32)[0].shape == (2 * tokens,)


class LargestFloats(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args, kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
            self.count = max(self.count, result.numel())
        return result


@pytest.mark.parametrize("tokens", [1, 4])
def test_torch_dequantises_no_more_than_a_tile(tokens):
    stacks, tile = [upload(weights("Q4_K", 4, 256, 256), "cpu")] * 3, 100 * 256
    with LargestFloats() as largest:
        TorchMatmul(tile).experts(normal(tokens, 256), *stacks, *routing(tokens, 2, 4))
    assert largest.count == tile


@pytest.mark.parametrize("format", FORMATS)
def test_blocks_rearranged_on_the_card_are_those_that_an_upload_gives(device, format, monkeypatch):
    tensor = weights(format, 4, 3, 512).take_columns(256, 512)
    nbytes = tensor.nbytes // 4
    monkeypatch.setattr("engine.backends.cuda.matmul.weights._UPLOAD_BYTES", 2 * nbytes // 3)
    slots = torch.zeros(2, matrix_bytes(tensor) + 32, dtype=torch.uint8, device=device)
    slots[:, 16:][:, :nbytes] = torch.tensor([tensor.read(i).flatten().tolist() for i in (3, 1)], dtype=torch.uint8)
    rearrange(slots[:, 16:][:, :nbytes], format)
    x, uploaded = normal(1, 512), upload(tensor, device, [3, 1])
    assert uploaded.nbytes == 2 * nbytes
    for stack in (uploaded, view(slots[:, 16:], format, 2, 3, 256)):
        actual = MATMULS["torch"].linear(x.to(device), stack)
        assert_is_matmul(actual, x, torch.block_diag(*values(tensor)[[3, 1]]), "torch")


@pytest.mark.parametrize(("kind", "tokens"), [*itertools.product(GENERAL[:2], (1, 17)), ("matvec", 1)])
def test_experts_are_wherever_the_table_says_and_absent_ones_add_nothing(device, kind, tokens):
    tensors, x, shares = gated(3), normal(tokens, 40), normal(tokens, 2, seed=1)
    starts = list(itertools.accumulate(map(matrix_bytes, tensors), initial=0))
    arena = torch.full([2 * starts[-1] + 48], 255, dtype=torch.uint8, device=device)  # NaN, as floats
    places = torch.tensor([starts[-1] + 48, -1, 16], device=device)
    stacks = [in_arena(tensor, arena[start:], places) for tensor, start in zip(tensors, starts, strict=False)]
    for expert, (tensor, start) in itertools.product((0, 2), zip(tensors, starts, strict=False)):
        upload_into(arena[places[expert] + start :], tensor, expert)
    ids = (torch.arange(tokens)[:, None] + torch.tensor([1, 2])) % 3
    actual = MATMULS[kind].experts(x.to(device), *stacks, ids.to(device), shares.to(device))
    assert_is_mixture(actual, x, tensors, ids.where(ids != 1, -1), shares, kind)


def test_a_view_that_a_card_could_not_read_is_refused():
    with pytest.raises(ValueError, match="multiples of 16 bytes"):
        view(torch.zeros(200, dtype=torch.uint8)[4:], "Q4_K", 1, 1, 256)
