"""The whole backend on stand-in cards, with real expert workers, against transformers."""

import logging
import signal
import threading
from typing import NamedTuple

import numpy as np
import pytest
import torch
import yaml
from torch._subclasses.fake_tensor import DataDependentOutputException

import cpp_ext
from benchmarks.stand_in import StandInCard
from engine.backends.cuda import driver, startup
from engine.backends.cuda.rowwise.torch_rowwise import TorchRowwise
from engine.backends.interface import Chunk
from engine.startup.loading import loading
from ktcore import hardware
from ktcore.errors import UserError
from ktcore.files.locate import locate_model
from ktcore.settings import Settings
from tests.engine.cuda.whole import (
    EXPERT_BYTES,
    PAGES,
    assert_no_value_is_read,
    assert_within_card_rounding,
    logits_of,
    prompt_logits,
    started,
    torch_kernels,
    two_cards,
    workers_for,
)
from tests.engine.rig import (
    FLOAT16_CACHE_ERROR,
    PROMPT,
    assert_close,
    chunk_of,
    load,
    logits_in_chunks,
    pages_of,
    random_tokens,
)
from tests.tiny_models import save_tiny_model

pytestmark = pytest.mark.usefixtures("small_slots")


class Served(NamedTuple):
    settings: Settings
    expected: np.ndarray
    choices: np.ndarray  # transformers' experts for each of PROMPT's tokens, in the last layer


def serve(family, workers, folder):
    torch.set_num_threads(1)
    model, routed = save_tiny_model(family, folder), []
    model.model.layers[-1].mlp.experts.register_forward_pre_hook(lambda _, inputs: routed.append(inputs[1]))
    expected = model(torch.tensor([PROMPT])).logits[0].numpy()
    with workers_for(folder, workers) as (settings, _):
        yield Served(settings, expected, routed[0].numpy())


@pytest.fixture(scope="module")
def mla(tmp_path_factory):
    yield from serve("deepseek_v3", 1, tmp_path_factory.mktemp("mla"))


@pytest.fixture(scope="module")
def gqa(tmp_path_factory):
    yield from serve("qwen2_moe", 2, tmp_path_factory.mktemp("gqa"))


@pytest.fixture(params=["mla", "gqa"])
def served(request):
    return request.getfixturevalue(request.param)


def held(backend):
    return {index: layer.held for index, layer in backend.runner.experts.layers.items()}


def test_everything_at_once(served):
    cards = two_cards()
    with started(served.settings, cards, gpu_experts=3, stream_experts=24, expert_cache="fixed") as backend:
        assert [graph.rows for graph in backend.graphs] == [1, 2, 4]
        assert [card.name for card in backend.runner.cards] == ["cuda:0", "cuda:1"]
        replays, copies = [card.graphs_replayed for card in cards], cards[1].copies_aside
        assert_close(prompt_logits(backend), served.expected, FLOAT16_CACHE_ERROR)
        assert all(card.graphs_replayed >= before + 4 for card, before in zip(cards, replays, strict=True))
        assert cards[1].copies_aside > copies + 1

        profile = backend.take_profile()
        assert profile.expert_load[-1] == (1, np.bincount(served.choices.flat, minlength=8).tolist()), (
            "padded rows are not counted"
        )
        assert min(profile.attention_seconds, profile.expert_seconds, profile.expert_bytes) > 0
        assert not any(backend.take_profile().expert_load[-1][1])
        assert_no_value_is_read(backend)


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [{"gpu_experts": 0}, {"gpu_experts": 3, "stream_experts": 24}, {"gpu_experts": 8}])
def test_on_real_cards(served, flags, caplog):
    caplog.set_level(logging.WARNING)
    with started(served.settings, driver.find_cards(), kernels=None, **flags) as backend:
        assert len(backend.graphs) == 3 * backend.runner.suits_graphs
        assert_within_card_rounding(prompt_logits(backend), served.expected)
    assert caplog.messages == []


def test_quantised_experts_are_held_and_streamed_as_their_blocks(mla, tmp_path):
    """The workers, who round their inputs to int8, compute nothing here."""
    flags = {"quantize": "q4_0", "cache_dir": tmp_path}
    expected = logits_in_chunks(load(mla.settings.model, "reference", **flags), PROMPT, [0])
    with (
        workers_for(mla.settings.model, 2, **flags) as (settings, _),
        started(settings, gpu_experts=2, stream_experts=1, use_cuda_graph=False) as backend,
    ):
        assert backend.runner.experts.layers[1].stacks[0].format == "Q4_0"
        assert_close(prompt_logits(backend), expected, FLOAT16_CACHE_ERROR)


def test_an_engine_settles_on_the_card_and_keeps_its_counts_for_the_next(mla, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "gpu_memory", lambda *_: [2**31])
    monkeypatch.setattr(hardware, "missing_cuda_software", lambda: None)
    monkeypatch.setattr(driver, "find_cards", lambda: [StandInCard()])
    monkeypatch.setattr(startup, "checked_kernels", torch_kernels)
    flags = {"cpu_infer": 1, "chunk_size": 64, "max_batch_size": 1, "gpu_experts": 2, "stream_experts": "off"}
    settings = Settings(model=mla.settings.model, runtime_dir=mla.settings.runtime_dir, cache_dir=tmp_path, **flags)
    with loading(settings, locate_model(settings)) as loaded:
        assert (loaded.settings.backend, loaded.settings.expert_workers) == ("cuda", 1)
        assert held(loaded.backend) == {1: [0, 1]}
        assert_close(prompt_logits(loaded.backend), mla.expected, FLOAT16_CACHE_ERROR)
        loaded.record(loaded.backend.take_profile())
    with loading(settings, locate_model(settings)) as loaded:
        assert held(loaded.backend) == {1: sorted(np.argsort(np.bincount(mla.choices.flat))[-2:])}


def test_without_graphs_held_experts_or_streaming(mla):
    card = StandInCard()
    with started(mla.settings, [card], use_cuda_graph=False, gpu_experts=0, stream_experts="off") as backend:
        assert_close(prompt_logits(backend), mla.expected, FLOAT16_CACHE_ERROR)
    assert (card.graphs_replayed, card.copies_aside, len(card.pinned), held(backend)) == (0, 0, 1, {1: []})


def test_requests_and_drafts_share_a_graph_and_a_chunk_may_want_no_logits(mla):
    other = random_tokens(20, seed=1)
    with started(mla.settings, gpu_experts=2, speculate="ngram", max_batch_size=1) as backend:
        alone = logits_of(backend, [chunk_of(other, 0, [0, 3])])
        backend.take_profile()
        assert len(logits_of(backend, [chunk_of(PROMPT[:30], 0, PAGES)], outputs=[])) == 0
        assert backend.take_profile().expert_load == [(1, [0] * 8)]
        together = logits_of(
            backend, [chunk_of(other[18:], 18, [0, 3]), chunk_of(PROMPT[30:35], 30, PAGES)], [1, 2, 3, 4, 5, 6]
        )
        assert backend.graphs[-1].rows == 8
    assert_close(together, np.concatenate([alone[19:], mla.expected[30:35]]), FLOAT16_CACHE_ERROR)


def test_a_page_can_be_read_and_written_elsewhere_and_a_spoilt_run_is_named(mla):
    with started(mla.settings, two_cards(), max_batch_size=2) as backend:
        logits_of(backend, [chunk_of(PROMPT[:16], 0, [3])], outputs=[])
        page = np.empty(pages_of(backend).nbytes, np.uint8)
        pages_of(backend).read(3, page)
        pages_of(backend).write(0, page)
        pages_of(backend).write(3, np.full_like(page, 0xFF))  # NaN
        for count in (1, 9):
            chunks = [chunk_of(PROMPT[16 : 16 + count], 16, pages) for pages in ([3, 2], [0, 1])]
            assert_close(logits_of(backend, chunks)[count:], mla.expected[16 : 16 + count], FLOAT16_CACHE_ERROR)
            assert backend.finite_chunks() == [False, True]


def test_rules_place_the_embedding_the_experts_and_each_module(gqa, tmp_path):
    places = {"embed_tokens": "cpu", r"0\.mlp\.experts": "cuda:1", r"1\.mlp\.gate$|k_proj|shared_expert\.": "cuda:1"}
    rules = [{"match": {"name": name}, "replace": {"kwargs": {"generate_device": to}}} for name, to in places.items()]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    with (
        workers_for(gqa.settings.model, optimize_config_path=tmp_path / "rules.yaml") as (settings, _),
        started(settings, two_cards(), gpu_experts=0, stream_experts=24) as backend,
    ):
        assert held(backend) == {0: list(range(8)), 1: []}
        assert len(backend.graphs) == 3 and backend.graphs[0].step.embedded is not None
        assert_close(prompt_logits(backend), gqa.expected, FLOAT16_CACHE_ERROR)


def test_what_a_step_leaves_goes_to_the_pool_and_then_the_busiest_experts(mla):
    page_bytes, card = 2 * 16 * 80 * 2, StandInCard()
    card.peak = 10**6
    overheads = 10**6 + startup.RESERVE_BYTES
    flags = {"cache_lens": None, "use_cuda_graph": False, "load": [(1, [0, 0, 5, 0, 0, 0, 9, 1])]}

    card.free = overheads + 10 * page_bytes + 2 * EXPERT_BYTES
    with started(mla.settings, [card], **flags) as backend:
        assert (backend.capacity.pages, held(backend)) == (9, {1: [2, 6]})
        assert_close(prompt_logits(backend), mla.expected, FLOAT16_CACHE_ERROR)
    card.free = overheads + 4 * page_bytes
    with started(mla.settings, [card], **flags) as backend:
        assert (backend.capacity.pages, held(backend)) == (3, {1: []})
    flags["cache_lens"] = 96
    with pytest.raises(UserError, match="lower --cache-lens from 96 to 48"), started(mla.settings, [card], **flags):
        pass


@pytest.mark.parametrize(
    ("positions_from", "fault"),
    [
        (lambda positions: torch.full_like(positions, positions.tolist()[0]), "disagrees with an eager step"),
        (lambda positions: positions + 0 * int(positions[0]), "capture failed"),
    ],
)
def test_a_bad_graph_is_dropped(mla, monkeypatch, caplog, positions_from, fault):
    rope = TorchRowwise.rope

    def bad_rope(self, x, positions, *rest):
        return rope(self, x, positions_from(positions) if len(positions) == 2 else positions, *rest)

    monkeypatch.setattr(TorchRowwise, "rope", bad_rope)
    with started(mla.settings, gpu_experts=0) as backend:
        assert [graph.rows for graph in backend.graphs] == [1, 4]
        assert_close(prompt_logits(backend), mla.expected, FLOAT16_CACHE_ERROR)
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "no CUDA graph for 2 tokens" in warning and fault in warning


def test_fake_tensors_do_catch_a_read(mla, monkeypatch):
    with started(mla.settings, max_batch_size=1) as backend:
        monkeypatch.setattr(TorchRowwise, "add", lambda _, x, y, scale: x + y if y.any() else x)
        with pytest.raises(DataDependentOutputException):
            assert_no_value_is_read(backend)


def test_a_dead_worker_fails_a_graph_an_eager_step_and_a_streamed_one(mla):
    with (
        workers_for(mla.settings.model) as (settings, (worker,)),
        started(settings, gpu_experts=0, stream_experts=24, max_batch_size=1) as backend,
    ):
        worker.send_signal(signal.SIGSTOP)  # so that it dies while the graph is waiting for it
        threading.Timer(0.2, worker.kill).start()
        for tokens in (1, 8, 24):
            with pytest.raises(cpp_ext.WorkerLost, match="worker 0 has died"):
                backend.run([Chunk(PROMPT[:tokens], 0, [PAGES])], list(range(tokens)))
