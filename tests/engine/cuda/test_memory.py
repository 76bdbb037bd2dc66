"""What start-up leaves free on a card, and what it does when that turns out to be too little."""

import logging
import weakref

import pytest
import torch

from benchmarks.stand_in import StandInCard
from engine.backends.cuda import measuring, startup
from engine.backends.cuda.backend import CudaBackend
from engine.backends.cuda.matmul.torch_matmul import TorchMatmul
from engine.backends.cuda.operations import CudaOperations
from ktcore.errors import UserError
from tests.engine.cuda.whole import prompt_logits, settings_for, started, workers_for
from tests.engine.rig import FLOAT16_CACHE_ERROR, assert_close

PAGE_BYTES = 2 * 16 * 80 * 2
GRAPH_BYTES = 5 * PAGE_BYTES


class CardWithCostlyGraphs(StandInCard):
    def __init__(self, free):
        super().__init__(free=free)
        self._graphs = weakref.WeakSet()

    def free_bytes(self):
        return self.free - GRAPH_BYTES * len(self._graphs)

    def begin_capture(self):
        end = super().begin_capture()

        def end_and_count():
            self._graphs.add(replay := end())
            return replay

        return end_and_count


@pytest.fixture
def model(tiny):
    torch.set_num_threads(1)
    return tiny("deepseek_v3")


def test_the_pool_gets_what_the_graphs_were_measured_to_leave(model):
    def pages_with(**flags):
        card = CardWithCostlyGraphs(startup.RESERVE_BYTES + 20 * PAGE_BYTES)
        with started(settings_for(model.folder, cache_lens=None, **flags), [card], rehearses=True) as backend:
            return backend.capacity.pages, len(backend.graphs)

    pages, _ = pages_with(use_cuda_graph=False)
    assert pages_with(max_batch_size=2) == (pages - 10, 2)


def test_the_pool_keeps_within_the_models_share_of_a_card(model):
    def pages_with(free, **flags):
        settings = settings_for(model.folder, cache_lens=None, use_cuda_graph=False, **flags)
        with started(settings, [StandInCard(free=free)], rehearses=True) as backend:
            return backend.capacity.pages

    small = startup.RESERVE_BYTES + 20 * PAGE_BYTES
    assert pages_with(2**32, vram_limit=f"{small + startup.PROCESS_BYTES}B") == pages_with(small) < 20


def test_a_full_chunk_is_rehearsed_deep_in_the_final_pool_and_sampled(model, monkeypatch):
    steps, launch, sample = [], CudaBackend.launch, CudaBackend.sample

    def noting_launch(self, chunks, outputs):
        steps.append([self.runner.pools.pages, [(chunk.start, len(chunk.tokens)) for chunk in chunks]])
        launch(self, chunks, outputs)

    monkeypatch.setattr(measuring, "_CHUNK_DEPTH", 40)
    monkeypatch.setattr(CudaBackend, "launch", noting_launch)
    monkeypatch.setattr(CudaBackend, "sample", lambda self, rows: steps[-1].append(len(rows)) or sample(self, rows))
    with started(settings_for(model.folder, max_batch_size=2), rehearses=True):
        assert steps[-2:] == [[6, [(56, 16), (80, 16)], 32], [6, [(0, 1), (0, 1)], 2]]


def run_out_of_memory(monkeypatch, is_full):
    """In a long step's shared expert, which comes between submitting the routed ones and waiting for them."""
    feed_forward, start, pools = TorchMatmul.feed_forward, CudaOperations.start_experts, []

    def noting_start(self, *arguments):
        pools.append(self._pools.pages)
        return start(self, *arguments)

    def failing_feed_forward(self, x, *arguments):
        if pools and is_full(pools.pop()) and len(x) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB")
        return feed_forward(self, x, *arguments)

    monkeypatch.setattr(CudaOperations, "start_experts", noting_start)
    monkeypatch.setattr(TorchMatmul, "feed_forward", failing_feed_forward)


@pytest.mark.parametrize("stream_experts", ["off", 8])
def test_memory_is_given_back_if_the_rehearsal_runs_out(model, monkeypatch, caplog, stream_experts):
    monkeypatch.setattr(startup, "_GIVEN_BACK_BYTES", 6 * PAGE_BYTES)
    run_out_of_memory(monkeypatch, lambda pages: pages > 8)
    card, flags = StandInCard(free=startup.RESERVE_BYTES + 13 * PAGE_BYTES), {"cache_lens": None, "max_batch_size": 1}
    with (
        workers_for(model.folder, gpu_experts=0, stream_experts=stream_experts, **flags) as (settings, _),
        started(settings, [card], rehearses=True) as backend,
    ):
        assert backend.capacity.pages == 6 and len(backend.graphs) == 1
        assert_close(prompt_logits(backend), model.expected, FLOAT16_CACHE_ERROR)
    (warning,) = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert "ran out of memory" in warning


def test_a_rehearsal_that_only_just_fits_gives_memory_back_too(model, monkeypatch):
    card, rehearse = StandInCard(free=startup.RESERVE_BYTES + 2**20), measuring.rehearse
    monkeypatch.setattr(measuring, "rehearse", lambda backend: setattr(card, "peak", card.free) or rehearse(backend))
    with (
        pytest.raises(UserError, match="too small"),
        started(settings_for(model.folder, use_cuda_graph=False), [card], rehearses=True),
    ):
        pass


def test_a_start_that_no_smaller_pool_would_help_is_explained(model, monkeypatch):
    run_out_of_memory(monkeypatch, lambda pages: pages > 1)
    with (
        pytest.raises(UserError, match=r"ran out of memory.*lower --chunk-size"),
        started(settings_for(model.folder, use_cuda_graph=False), [StandInCard(free=2**33)], rehearses=True),
    ):
        pass
