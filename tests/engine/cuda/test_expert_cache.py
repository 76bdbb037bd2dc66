"""The expert cache in the whole backend: its refills, its check, and the VRAM that it shares with the KV pool."""

import logging
from contextlib import contextmanager

import numpy as np
import pytest

from benchmarks.stand_in import StandInCard
from engine.backends.cuda import driver
from engine.backends.cuda.arenas import Arenas
from engine.backends.cuda.expert_layer import ExpertLayer
from engine.placement import vram_arena
from tests.engine import stepping
from tests.engine.cuda.whole import (
    EXPERT_BYTES,
    assert_within_card_rounding,
    churning_logits,
    logits_of,
    started,
    torch_kernels,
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

POOL_PAGES, RESERVED_PAGES = 64, 4
LOW, HIGH = [0, 1, 2, 3], [0, 63, 25, 45]

pytestmark = pytest.mark.usefixtures("small_slots", "eager_refills")


@pytest.fixture(params=["stand-in", pytest.param("card", marks=pytest.mark.gpu)])
def machine(request):
    """The arguments of `started`, and how to compare logits."""
    if request.param == "card":
        return {"cards": driver.find_cards()[:1], "kernels": None}, assert_within_card_rounding
    return {"cards": [StandInCard()], "kernels": torch_kernels}, lambda *pair: assert_close(*pair, FLOAT16_CACHE_ERROR)


@pytest.fixture
def tight_card(monkeypatch):
    """It has room for the pool and two experts."""
    budget = Arenas.budget

    def tight(*arguments):
        real = budget(*arguments)
        return real._replace(spare=(POOL_PAGES + 1) * sum(real.page_bytes) + 2 * EXPERT_BYTES)

    monkeypatch.setattr(Arenas, "budget", tight)
    monkeypatch.setattr(vram_arena, "RESERVED_TOKENS", 16 * RESERVED_PAGES)


@contextmanager
def sharing(folder, **options):
    flags = {"pages": POOL_PAGES, "cache_lens": 16 * POOL_PAGES, "max_batch_size": 1, "stream_experts": "off"}
    with workers_for(folder) as (settings, _), started(settings, **flags, **options) as backend:
        yield backend


def held(backend):
    return {(index, expert) for index, layer in backend.runner.experts.layers.items() for expert in layer.held}


def step(backend, start, end, pages):
    return logits_of(backend, [chunk_of(PROMPT[start:end], start, pages, 1, PROMPT[:start])])


@pytest.mark.usefixtures("tight_card")
@pytest.mark.parametrize("family", ["qwen2_moe", "qwen3_next"])
def test_a_context_grows_over_slots_and_shrinks_back(tiny, family, machine):
    model, (options, compare) = tiny(family), machine
    with sharing(model.folder, **options) as backend:
        feed, (cache,), pool = backend.runner.experts.feed, backend.runner.experts.caches, pages_of(backend)
        assert backend.capacity.pages == POOL_PAGES and RESERVED_PAGES <= backend.capacity.reserved_pages < 25
        slots = len(held(backend))
        assert slots >= 6

        for _ in range(2):
            backend.reserve_pages(RESERVED_PAGES)
            logits = [step(backend, 0, 15, HIGH), step(backend, 15, 16, HIGH)]
            assert not feed.is_idle, "the pool must grow over a refill in flight"
            scores, owners = cache.policy.scores, set(cache.policy.owners.tolist())
            backend.reserve_pages(POOL_PAGES)
            assert set(cache.policy.owners[:2]) == set(sorted(owners, key=scores().item)[-2:])
            assert len(held(backend)) == 2
            for page in range(1, POOL_PAGES):  # as a tier's thread would
                pool.write(page, np.full(pool.nbytes, 0xFF, np.uint8))
            for start, end in ((16, 48), (48, 54), (54, 55), (55, 56)):
                logits.append(step(backend, start, end, HIGH))
                feed.drain()
            compare(np.concatenate(logits), model.expected)

        backend.reserve_pages(RESERVED_PAGES)
        logits, most = [], 0
        for start in range(0, 56, 4):
            logits.append(step(backend, start, start + 4, LOW))
            feed.drain()
            most = max(most, np.count_nonzero(cache.policy.owners >= 0))
        compare(np.concatenate(logits), model.expected)
        assert most == slots and len(held(backend)) >= slots - len(backend.runner.experts.layers)


@pytest.mark.usefixtures("tight_card")
def test_under_the_real_scheduler_a_long_request_borrows_slots_and_returns_them(tiny, monkeypatch):
    monkeypatch.setattr("kvpool.elastic.LEASE_STEPS", 4)
    folder, prompts = tiny("qwen2_moe").folder, [random_tokens(600), PROMPT[:9], PROMPT[9:30]]
    stepper = stepping.Stepper(folder, kv_dtype="f16")  # as on the card: that rounding tips a router's near tie here
    expected = [stepper.generate(prompt, 12, stop_tokens=()).tokens for prompt in prompts]
    with sharing(folder) as backend:
        stepper.start(backend, "off", *stepping.stores_for(backend, 1))
        (cache,) = backend.runner.experts.caches
        replies, slots = [], [cache.policy.num_open]
        for prompt in prompts:
            replies.append(stepper.generate(prompt, 12, stop_tokens=()).tokens)
            slots.append(len(cache.policy.owners[cache.policy.owners >= 0]))
    assert replies == expected and slots[1] < slots[0] == slots[-1]


def test_quantised_refills_get_the_cards_layout_and_the_profile_counts_them(tiny, tmp_path, machine):
    """The workers, who round their inputs to int8, compute nothing here."""
    folder, flags, (options, compare) = tiny("qwen2_moe").folder, {"quantize": "q8_0", "cache_dir": tmp_path}, machine
    expected = logits_in_chunks(load(folder, "reference", **flags), PROMPT, [0])
    with (
        workers_for(folder, 2, **flags) as (settings, _),
        started(settings, gpu_experts=3, stream_experts=1, use_cuda_graph=False, **options) as backend,
    ):
        (cache,) = backend.runner.experts.caches
        logits, hits = churning_logits(backend)
        compare(logits, expected)
        profile = backend.take_profile()
        assert (profile.expert_cache_hits, profile.expert_cache_lookups) == (
            hits,
            sum(map(sum, dict(profile.expert_load).values())),
        )
        assert profile.expert_cache_copied_bytes == cache.policy.num_evictions * 3 * 64 * 68
        assert backend.take_profile().expert_cache_hits == 0


@pytest.mark.usefixtures("tight_card")
@pytest.mark.parametrize("is_faulty", [False, True])
def test_the_set_stays_fixed_if_asked_or_if_a_refill_is_wrong(tiny, monkeypatch, caplog, is_faulty):
    model = tiny("qwen2_moe")
    if is_faulty:
        monkeypatch.setattr(ExpertLayer, "rearrange", lambda _, slot: slot[-1:].add_(1))
    caplog.clear()
    with sharing(model.folder, expert_cache="adaptive" if is_faulty else "fixed") as backend:
        before = held(backend)
        assert len(before) == 2 and backend.capacity.reserved_pages == POOL_PAGES
        logits = [step(backend, start, start + 14, HIGH) for start in range(0, 56, 14)]
        assert_close(np.concatenate(logits), model.expected, FLOAT16_CACHE_ERROR)
        assert held(backend) == before and backend.take_profile().expert_cache_copied_bytes == 0
    warnings = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    assert any("stay fixed" in warning for warning in warnings) == is_faulty
