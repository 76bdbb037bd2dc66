"""The self-check keeps kernels that are right, and drops ones with the faults that kernels really have."""

import copy
import inspect
import logging
from dataclasses import replace
from unittest import mock

import pytest
import torch

from engine.backends.cuda.attention import Heads, TorchAttention
from engine.backends.cuda.choice import CardProperties, KernelSelector
from engine.backends.cuda.matmul.by_length import MatmulByLength
from engine.backends.cuda.matmul.torch_matmul import TorchMatmul
from engine.backends.cuda.self_check import Shapes, checked_kernels, checks, comparison, select_kernels, selection
from engine.backends.cuda.self_check.random_weights import RandomWeights
from engine.backends.cuda.self_check.samples import SAMPLES, random_model
from engine.backends.cuda.self_check.shapes import (
    Compression,
    Convolution,
    Division,
    Gate,
    Linear,
    Merge,
    Mlp,
    Norm,
    RopeAndCache,
    Rotation,
    Routing,
    Selection,
    SparseAttention,
    Spread,
    Stack,
    StreamWeights,
)
from engine.weights.formats import ALL_FORMATS
from ktcore.description import Clamp, Compressor, GatedDeltaNet, HyperConnections, Indexer, KvSpec, Rope, RoutingRule
from ktcore.errors import UserError
from tests.engine.cuda.faults import (
    FAULTS,
    DoesNotCompile,
    ForgetsTheBias,
    ForgetsTheSinks,
    HasAWiderWindow,
    LosesARow,
    WithFault,
)
from tests.engine.cuda.whole import settings_for, started, torch_kernels
from tests.engine.rig import open_path
from tests.tiny_models import FAMILIES

CPU = torch.device("cpu")
SELECTOR = KernelSelector(CardProperties("4090", (8, 9), 99 << 10, 128), frozenset({"flashinfer", "triton"}))
HEADS = Heads(KvSpec(2, 64, 64), 4, 0.1)
SLIDING = Heads(replace(HEADS.cache, window=40), 4, 0.1, has_sinks=True)
STACK = Stack("Q4_K", 1, 256, 256)
EXPERTS = STACK._replace(count=6)
INDEXER = Indexer(2, 8, 12, 1e-6, compressor=Compressor(4, 8, overlaps=True))
WINDOW = KvSpec(1, 16, 16, latent=True, window=20, is_sparse=True)
COMPRESSED = replace(WINDOW, window=None, tokens_per_entry=4)
GROUPS = WINDOW, COMPRESSED, *INDEXER.caches
ROTATION = Rotation(2, 64, 32, Rope((1.0, 0.1, 0.01, 0.001), 1.2, True))
SHAPES = {
    "attention": [HEADS],
    "delta_net": [GatedDeltaNet(2, 4, 16, 16, 4, heads_are_tiled=True), Convolution(24, 10)],
    "sparse_attention": [
        Selection(GROUPS, INDEXER),
        Compression(GROUPS, INDEXER.caches[1], INDEXER.compressor),
        SparseAttention(GROUPS, ((WINDOW, None), (COMPRESSED, INDEXER)), 4, 0.2, has_sinks=True),
    ],
    "embed": [STACK],
    "linear": [Linear(STACK), Linear(Stack("Q8_0", 2, 32, 64), passed=8), Linear(STACK, has_bias=True)],
    "feed_forward": [Mlp(STACK, STACK, STACK)],
    "experts": [Mlp(EXPERTS, EXPERTS, EXPERTS, 2, has_biases=True, clamp=Clamp(7, 1.702))],
    "rms_norm": [Norm(2, 80, 64)],
    "rope": [Rotation(2, 48, 32, Rope((1.0, 0.1, 0.01, 0.001), 1.2, True))],
    "route": [Routing(64, RoutingRule(4, "sigmoid", True, has_bias=True, groups=8, active_groups=2, group_voters=2))],
    "fused": [RopeAndCache(HEADS.cache, ROTATION, ROTATION, (0, 64)), Division(12, 3), 64],
    "gate": [Gate(64, "silu")],
    "add": [64],
    "sampling": [300],
    "merge_streams": [Merge(4, 64, True)],
    "spread": [Spread(4, 64, True, True, True)],
    "stream_weights": [StreamWeights(HyperConnections(4, 20, 1e-6, False), 24, 3)],
}
CHECKED_WITH = dict.fromkeys(("convolve", "delta_rule"), "delta_net")
CHECKED_WITH |= dict.fromkeys(("linears", "dequantise"), "linear")
CHECKED_WITH |= dict.fromkeys(("write_cache", "compress", "select", "attend_sparse"), "sparse_attention")


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


def select(libraries, *operations):
    return select_kernels(Shapes(**{name: SHAPES[name] for name in operations}), CPU, SELECTOR, libraries)


@pytest.mark.parametrize(("operation", "faulty", "symptom"), FAULTS, ids=[fault.__name__ for _, fault, _ in FAULTS])
def test_a_faulty_kernel_is_dropped_with_a_warning(caplog, operation, faulty, symptom):
    shapes = [SLIDING] if faulty in (ForgetsTheSinks, HasAWiderWindow) else SHAPES[operation]
    kernels = select_kernels(Shapes(**{operation: shapes}), CPU, SELECTOR, WithFault(faulty))
    assert [(report.operation, report.library) for report in kernels.reports] == [(operation, "torch")]
    in_use = [*kernels.attention.values(), kernels.recurrence, kernels.sparse, kernels.fused, kernels.picker]
    methods = [method for mixed in (kernels.matmul, kernels.rowwise) for method in vars(mixed).values()]
    in_use += [method.__self__ for method in methods if inspect.ismethod(method)]
    assert not any(isinstance(kernel, faulty) for kernel in in_use)
    warning = next(record.getMessage() for record in caplog.records if record.levelno == logging.WARNING)
    assert warning.startswith(f"{operation}: ") and symptom in warning and len(warning) < 1000


def test_a_kernel_that_ignores_a_long_window_is_dropped():
    class SeesWholePages(TorchAttention):
        def _attend_block(self, metadata, cache, *rest):
            unbounded = copy.copy(cache)
            unbounded.shape = replace(cache.shape, window=None)
            return super()._attend_block(metadata, unbounded, *rest)

    heads = Heads(replace(HEADS.cache, window=1024), 16, 0.1)
    kernels = select_kernels(Shapes(attention=[heads]), CPU, SELECTOR, WithFault(SeesWholePages))
    assert [report.library for report in kernels.reports] == ["torch"]


def test_only_the_faulty_operation_moves_and_only_one_step_down():
    reports = select(WithFault(ForgetsTheBias), *SHAPES).reports
    expected = dict.fromkeys(SHAPES, "Triton") | {"attention": "FlashInfer", "linear": "torch"}
    assert {report.operation: report.library for report in reports} == expected
    assert select(WithFault(DoesNotCompile, ["FlashInfer"]), "attention").reports[0].library == "Triton"


def test_a_faulty_matvec_leaves_the_general_kernels_and_not_torch():
    (report,) = select(WithFault(ForgetsTheBias, ["Triton"]), "linear").reports
    assert (report.library, len(report.dropped)) == ("general Triton", 1)


@pytest.mark.parametrize(("faulty", "library"), [(["cuBLAS"], "Triton"), ([], "cuBLAS")])
def test_cublas_serves_long_steps_only_if_it_passes(caplog, faulty, library):
    shapes = Shapes(**{name: SHAPES[name] for name in ("linear", "feed_forward", "experts")})
    selector = replace(SELECTOR, card=replace(SELECTOR.card, capability=(7, 5)), has_cublas=True)
    kernels = select_kernels(shapes, CPU, selector, WithFault(ForgetsTheBias, faulty))
    assert [report.library for report in kernels.reports] == ["Triton"] * 3 + [library]
    assert isinstance(kernels.matmul, MatmulByLength) == (library == "cuBLAS")
    assert ("long_matmul: cuBLAS failed its check" in caplog.text) == bool(faulty)


def test_nothing_serves_if_even_torch_is_wrong():
    with pytest.raises(UserError, match=r"no add kernel works.*Triton failed.*torch failed"):
        select(WithFault(LosesARow, ["Triton", "torch"]), "add")


def test_a_full_card_is_not_blamed_on_the_kernel():
    class RunsOut(TorchAttention):
        def plan(self, metadata):
            raise torch.OutOfMemoryError

    with pytest.raises(UserError, match="too little free memory"):
        select(WithFault(RunsOut), "attention")


def test_a_kernel_that_breaks_the_context_ends_the_start_with_a_remedy(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    class Strays(TorchAttention):
        def plan(self, metadata):
            monkeypatch.setattr(selection.torch, "ones", fail)
            fail()

    with pytest.raises(UserError, match=r"illegal memory access.*--no-flash-attn"):
        select(WithFault(Strays), "attention")


@pytest.mark.parametrize("family", sorted(FAMILIES))
def test_every_kernel_that_a_step_calls_has_been_checked(tiny, family):
    """One that was not would be left to torch."""
    spies = {}

    def noting(model, device, **options):
        kernels = torch_kernels(model, device, **options)
        spies.update(
            {name: mock.Mock(wraps=getattr(kernels, name)) for name in ("matmul", "rowwise", "recurrence", "sparse")}
        )
        return replace(kernels, **spies)

    folder = tiny(family).folder
    with started(settings_for(folder, use_cuda_graph=False), kernels=noting):
        names = {name for spy in spies.values() for name, *_ in spy.method_calls}
    checked = {name for name, shapes in vars(Shapes.of(open_path(folder))).items() if shapes}
    assert {CHECKED_WITH.get(name, name) for name in names} == checked - {
        "attention",
        "expanded_mla",
        "fused",
        "sampling",
    }


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_there_are_varied_random_weights_in_every_format(format):
    weights = torch.from_numpy(RandomWeights(Stack(format, 1, 32, 512)).tensor.floats())
    assert weights.isfinite().all() and 1e-3 < weights.std() < 0.2 and len(weights.unique(dim=0)) > 16


@pytest.mark.slow
def test_float16_rounding_is_far_within_the_tolerance_at_real_sizes(monkeypatch):
    class Rounding(TorchMatmul):
        def _matmul(self, x, *arguments):
            return super()._matmul(x.half().float(), *arguments)

    monkeypatch.setattr(comparison, "TOLERANCE", comparison.TOLERANCE / 4)
    monkeypatch.setattr(checks, "_token_counts", lambda *_, **__: [1, 131])
    gate_or_up = Stack("Q4_K", 1, 2048, 7168)
    checks.feed_forward(Rounding(), Mlp(gate_or_up, gate_or_up, Stack("Q6_K", 1, 7168, 2048)), CPU)
    checks.linear(Rounding(), Linear(Stack("BF16", 1, 1, 2048)), CPU)  # a shared expert's gate


@pytest.mark.slow
@pytest.mark.parametrize(("family", "flags"), [("deepseek_v3", {"quantize": "q8_0"}), ("qwen2_moe", {})])
def test_the_real_kernels_pass_and_the_log_says_why(caplog, tmp_path, tiny, device, family, flags):
    model = open_path(tiny(family).folder, cache_dir=tmp_path, **flags)
    with caplog.at_level(logging.INFO):
        kernels = checked_kernels(model, device, no_flash_attn=True)
    assert {report.operation: report.library for report in kernels.reports}.items() >= {
        (name, "Triton") for name in SHAPES if getattr(Shapes.of(model), name)
    }
    names = "attention, expanded_mla" if family == "deepseek_v3" else "attention"
    assert f"{names}: Triton; not FlashInfer, because --no-flash-attn was given" in caplog.messages
    assert not any(report.dropped for report in kernels.reports)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SAMPLES)
def test_the_first_choices_pass_on_this_card_at_real_shapes(name):
    reports = checked_kernels(random_model(SAMPLES[name]), torch.device("cuda:0")).reports
    assert [failure for report in reports for failure in report.dropped] == []
