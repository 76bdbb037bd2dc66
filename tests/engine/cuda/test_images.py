"""Image tokens on the whole backend, against transformers, and the kernels that they change."""

from dataclasses import replace
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch

from engine.backends.cuda import driver
from engine.backends.cuda.attention import Heads, TorchAttention
from engine.backends.cuda.choice import CardProperties, KernelSelector
from engine.backends.cuda.fused.triton_fused import TritonFused
from engine.backends.cuda.graphs import Graph
from engine.backends.cuda.rowwise.torch_rowwise import TorchRowwise
from engine.backends.cuda.rowwise.triton_rowwise import TritonRowwise
from engine.backends.cuda.self_check import Shapes, checks
from engine.backends.cuda.self_check.attention_check import AttentionTrial, check_attention
from engine.backends.cuda.self_check.comparison import Disagreement
from engine.backends.cuda.self_check.fused_check import check_fused
from engine.backends.cuda.self_check.shapes import RopeAndCache, Rotation
from ktcore.description import KvSpec, Rope
from tests.engine import test_images
from tests.engine.cuda import whole
from tests.engine.cuda.test_attention import assert_step_agrees, both_libraries, build
from tests.engine.cuda.test_overlap import Harness, harness_for
from tests.engine.rig import FLOAT16_CACHE_ERROR, RigCapacity, assert_close, fitted, open_path
from tests.engine.test_images import GEMMA, PAGES, QWEN, chunk_between, usable_starts, with_any_tower
from tests.engine.test_mtp_after_images import DraftsAfterAnImage
from tests.tiny_vision import TINY_VISION

seen, _families_seen = test_images.seen, test_images._families_seen  # fixtures

DISTINCT = ("qwen3_vl_moe", "gemma4")  # between them they have all that an image can change
LOOKING_AHEAD = Heads(KvSpec(1, 24, 24, window=21), 3, 0.2, looks_ahead=True)
MROPE = Rope((1.0, 0.5, 0.2, 0.1, 0.05, 0.02), 1.2, False, axes=(0, 1, 2, 0, 1, 0))


@pytest.fixture(autouse=True)
def room_for_the_prompt(monkeypatch):
    monkeypatch.setattr(whole, "RigCapacity", lambda **_: RigCapacity(2 * PAGES, 128, 8))


def settings_flags(**flags):
    return {"chunk_size": 128, "cache_lens": 512, "max_batch_size": 2, **flags}


def logits_of(backend, seen):
    """A long chunk, a short one that has image tokens, and three steps of decode that are prepared ahead."""
    count, image = len(seen.tokens), seen.images[-1]
    starts = usable_starts(seen, sorted({*range(0, count - 3, 41), image.end - 1, image.end, count - 3}))
    logits = [whole.logits_of(backend, [chunk_between(seen, *edges)]) for edges in pairwise(starts)]
    for position in range(count - 3, count):
        (chunk,) = fitted(backend, [chunk_between(seen, position, position + 1)])
        backend.prepare([[chunk._replace(tokens=[0])]])
        logits.append([row.logits.cpu().numpy().copy() for row in backend.run([chunk], [0])])
    return np.concatenate(logits)


@pytest.mark.parametrize(
    "seen",
    [
        pytest.param(each, marks=[] if each in DISTINCT else pytest.mark.slow)
        for each in TINY_VISION
        if each != "qwen3_5"
    ],
    indirect=True,
)
def test_every_family_on_two_cards(seen):
    with whole.started(whole.settings_for(seen.folder, **settings_flags()), whole.two_cards()) as backend:
        assert [graph.rows for graph in backend.graphs] == [1, 2] and backend.prepares
        with mock.patch.object(Graph, "launch", autospec=True, side_effect=Graph.launch) as launch:
            assert_close(logits_of(backend, seen), seen.expected, FLOAT16_CACHE_ERROR)
        assert launch.call_count >= 3
        whole.assert_no_value_is_read(backend, seen.expected.shape[1])


@pytest.mark.slow
@QWEN
def test_streamed_steps_with_the_fused_kernels(seen):
    with (
        whole.workers_for(seen.folder, **settings_flags(max_batch_size=1)) as (settings, _),
        whole.started(settings, kernels=whole.fused_kernels, gpu_experts=3, stream_experts=24) as backend,
    ):
        assert backend.capacity.min_streamed_tokens == 24
        assert_close(logits_of(backend, seen), seen.expected, FLOAT16_CACHE_ERROR)


@pytest.mark.parametrize("seen", ["qwen3_vl_moe", "gemma4"], indirect=True)
def test_a_tower_adds_no_operation_to_a_graph(seen):
    def operations(**flags):
        settings = whole.settings_for(seen.folder, **settings_flags(max_batch_size=1, **flags))
        with whole.started(settings) as backend:
            ops = backend.runner.operations
            names = ("spread", "add", "look_up", "attend")
            with mock.patch.multiple(ops, **{name: mock.Mock(wraps=getattr(ops, name)) for name in names}):
                backend.runner.logits(backend.graphs[0].step)
                return [getattr(ops, name).call_count for name in names]

    assert operations() == operations(vision=False)


def test_mtp_chains_after_an_image_in_the_engines_own_loop(tmp_path, monkeypatch):
    drafts = DraftsAfterAnImage(tmp_path, monkeypatch)
    with with_any_tower(), harness_for(tmp_path, "mtp") as plain:
        assert plain.backend.graphs
        harness = Harness(plain.backend, plain.settings, image_row_bytes=4 * drafts.rows.shape[1])
        reply = drafts.submit(harness)
        harness.serve()
    drafts.check(reply, FLOAT16_CACHE_ERROR)


@GEMMA
def test_only_steps_with_images_give_up_flashinfer(seen):
    heads = set(Shapes.of(open_path(seen.folder)).attention)
    (ahead,) = (each for each in heads if each.looks_ahead)
    assert replace(ahead, looks_ahead=False) in heads
    selector = KernelSelector(CardProperties("H100", (9, 0), 227 << 10, 132), frozenset(["flashinfer", "triton"]))
    for looks_ahead, best in ((False, "FlashInfer fa3"), (True, "Triton")):
        options = selector.for_attention(Heads(KvSpec(8, 256, 256, window=1024), 16, 1.0, looks_ahead=looks_ahead))
        assert next(library for library, obstacle in options if not obstacle) == best


@both_libraries
def test_attention_within_an_image(device, library):
    """The images are longer than the window and than a tile. Triton splits the second step's keys."""
    trial, attention = AttentionTrial(LOOKING_AHEAD, device, (0, 70), 160), build(library, LOOKING_AHEAD, 32)
    for counts in ((9, 1), (0, 72)):
        assert_step_agrees(trial, attention, counts, device)


def test_the_check_catches_attention_that_does_not_look_ahead(device):
    class Causal(TorchAttention):
        def attend(self, *arguments):
            return super().attend(*arguments[:-1])

    check_attention(TorchAttention(LOOKING_AHEAD), LOOKING_AHEAD, device)
    with pytest.raises(Disagreement):
        check_attention(Causal(LOOKING_AHEAD), LOOKING_AHEAD, device)


@pytest.mark.parametrize("rope", [MROPE, replace(MROPE, interleaved=True, lag=3)])
def test_the_kernels_pass_the_check_of_mrope_and_one_that_ignores_axes_fails(device, rope):
    class ByTime(TorchRowwise):
        def rope(self, x, positions, *rest):
            return super().rope(x, positions[:, :1].expand(-1, 3), *rest)

    rotation = Rotation(3, 20, 4, rope)
    for rowwise in (TorchRowwise(), TritonRowwise()):
        checks.rope(rowwise, rotation, device)
    check_fused(TritonFused(), RopeAndCache(KvSpec(3, 20, 20), rotation, rotation, (20, 20)), device)
    with pytest.raises(Disagreement):
        checks.rope(ByTime(), rotation, device)


@pytest.mark.gpu
def test_on_real_cards(seen):
    torch.set_num_threads(1)
    with whole.started(
        whole.settings_for(seen.folder, **settings_flags()), driver.find_cards(), kernels=None
    ) as backend:
        whole.assert_within_card_rounding(logits_of(backend, seen), seen.expected)
