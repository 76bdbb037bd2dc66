"""What `plan` and the scheduler are told of the backend, against one that has started with real workers."""

import pytest

from benchmarks.stand_in import StandInCard
from engine.placement.devices import CPU
from engine.placement.plan import Machine, make_plan, roomy_pool_tokens
from engine.placement.working_memory import PROCESS_BYTES, card_activation_bytes
from ktcore import notify
from ktcore.settings import Settings
from tests.engine.cuda.whole import EXPERT_BYTES, logits_of, started, workers_for
from tests.engine.rig import PROMPT, chunk_of, open_path
from tests.tiny_models import save_tiny_model

GB = 2**30
FLAGS = {"cache_lens": None, "use_cuda_graph": False, "stream_experts": "24"}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    save_tiny_model("mixtral", folder := tmp_path_factory.mktemp("mixtral"))
    with workers_for(folder, count=2) as (settings, _):
        yield settings


@pytest.mark.parametrize("pool_tokens", [5000, 32768], ids=["part of the pool", "the pool and some experts"])
def test_the_plan_is_what_start_up_allocates(settings, pool_tokens):
    model, planned = open_path(settings.model), Settings(**settings.model_dump() | FLAGS)
    on_card = make_plan(model, planned, Machine(GB, [GB])).devices["cuda:0"]
    vram = GB - on_card.spare + on_card.pool_bytes(pool_tokens) + 3 * EXPERT_BYTES
    plan = make_plan(model, planned, Machine(GB, [vram]))

    # A stand-in reports what it is told: what is free once the weights and the first buffers are there.
    card = StandInCard(free=vram - PROCESS_BYTES - sum(on_card.weights.values()) - on_card.staging_bytes)
    card.peak = card_activation_bytes(model.description, plan.chunk_size)
    with started(settings, [card], pages=roomy_pool_tokens(model.description) // plan.page_size, **FLAGS) as backend:
        capacity, layers, cache = backend.capacity, backend.runner.experts.layers.values(), plan.expert_cache
        assert capacity.pages * plan.page_size == plan.pool_tokens
        assert capacity.reserved_pages * plan.page_size == cache.reserved_tokens
        held = [sum(len(layer.held) for layer in layers)]
        backend.reserve_pages(capacity.pages)
        held.append(sum(len(layer.held) for layer in layers))
    assert held == [cache.largest["cuda:0"].num_experts, cache.smallest["cuda:0"].num_experts] and held[0] > held[1]
    assert [len(memory) for memory in card.pinned] == [plan.devices[CPU].channel_bytes, plan.devices[CPU].staging_bytes]


@pytest.mark.parametrize(("stream_experts", "fewest"), [("24", 24), ("2", 5), ("33", None), ("off", None)])
def test_the_scheduler_learns_from_which_length_steps_are_streamed(settings, stream_experts, fewest, monkeypatch):
    monkeypatch.setattr("engine.backends.cuda.startup.WORKERS_CHUNK", 16)
    with started(settings, stream_experts=stream_experts) as backend:  # its graphs take up to 4 tokens
        assert backend.capacity.min_streamed_tokens == fewest
        # The chunk was sized for streaming, unless that was off.
        assert backend.capacity.scheduled_tokens == (16 if stream_experts == "33" else None)


def test_each_layer_that_the_workers_compute_feeds_the_watchdog(settings, monkeypatch):
    with started(settings, stream_experts="off", use_cuda_graph=False) as backend:
        heartbeats = []
        monkeypatch.setattr(notify, "alive", lambda: heartbeats.append(None))
        logits_of(backend, [chunk_of(PROMPT[:21], 0, [0, 1], 1, [])])
        assert len(heartbeats) >= len(backend.runner.experts.layers)
