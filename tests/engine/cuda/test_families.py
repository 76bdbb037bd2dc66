"""Each family on the whole backend against transformers, and what windows and recurrent state ask of it."""

import logging
from dataclasses import replace

import pytest

from benchmarks.stand_in import StandInCard
from engine.backends.cuda import driver, graphs, measuring, startup
from engine.backends.cuda.pools import Pools
from engine.backends.cuda.sparse.triton_sparse import TritonSparse
from engine.model.lookups import is_lookup_table
from engine.placement import working_memory
from engine.placement.capacity import Capacity
from engine.placement.routing_counts import RoutingCounts
from ktcore.errors import UserError
from tests.engine import stepping
from tests.engine.cuda.whole import (
    PAGES,
    assert_no_value_is_read,
    assert_within_card_rounding,
    churning_logits,
    fused_kernels,
    logits_of,
    prompt_logits,
    settings_for,
    started,
    torch_kernels,
    triton_kernels,
    two_cards,
    workers_for,
)
from tests.engine.rig import (
    FLOAT16_CACHE_ERROR,
    PROMPT,
    assert_close,
    chunk_of,
    copy_pages,
    open_path,
    pages_of,
    pools_of,
)
from tests.tiny_models import FAMILIES, SPARSE_FAMILIES

UNUSUAL = [
    "qwen3_next",
    "qwen3_5_moe_text",
    "gpt_oss",
    "minimax_m2",
    "gemma4_text",
    "deepseek_v4",
]  # in mixers or experts
DENSE = ["llama", "qwen2", "qwen3", "qwen3_5_text"]
QUICK = ["deepseek_v3", "qwen3_next", "gpt_oss"]  # latent attention, recurrent state and windows
SHARED_OUT = {"gpu_experts": 3, "stream_experts": 24}

pytestmark = pytest.mark.usefixtures("small_slots")


@pytest.mark.parametrize("family", [*DENSE, "deepseek_v3", "gpt_oss", "gemma4_text"])
def test_with_everything_on_the_card(tiny, family):
    model = tiny(family)
    with started(settings_for(model.folder, max_batch_size=1)) as backend:
        assert all(layer.is_whole for layer in backend.runner.experts.layers.values())
        assert_close(prompt_logits(backend), model.expected, FLOAT16_CACHE_ERROR)


@pytest.mark.usefixtures("eager_refills")
@pytest.mark.parametrize(
    "family",
    [*QUICK, *(pytest.param(family, marks=pytest.mark.slow) for family in sorted(FAMILIES.keys() - {*DENSE, *QUICK}))],
)
def test_on_two_cards_with_the_cache_evicting_and_experts_streamed(tiny, family):
    """Families with unusual layers also get graphs of several rows, some of them padding."""
    model, cards, is_unusual = tiny(family), two_cards(), family in {*UNUSUAL, *SPARSE_FAMILIES, "mistral4"}
    with (
        workers_for(model.folder, 2 if family in UNUSUAL else 1) as (settings, _),
        started(settings, cards, max_batch_size=4 if is_unusual else 1, **SHARED_OUT) as backend,
    ):
        assert [graph.rows for graph in backend.graphs] == ([1, 2, 4] if is_unusual else [1])
        replays = [card.graphs_replayed for card in cards]
        assert_close(churning_logits(backend)[0], model.expected, FLOAT16_CACHE_ERROR)
        assert backend.runner.experts.streamer.nbytes > 0
        assert all(card.graphs_replayed > before for card, before in zip(cards, replays, strict=True))
        if is_unusual:
            assert_no_value_is_read(backend)


@pytest.mark.parametrize("family", ["qwen4_exp_text", "deepseek_v4"])
def test_a_lookups_table_never_goes_to_a_card(tiny, family):
    with started(settings_for(tiny(family).folder, max_batch_size=1)) as backend:
        tensors, weights = backend.runner._model.tensors, backend.runner._weights
        (table,) = (tensor for name, tensor in tensors.items() if is_lookup_table(name))
        loaded = {tensor for tensor, _ in (*weights._matrices, *weights._vectors)}
    assert table not in loaded and tensors["output"] in loaded


def test_pages_grow_to_hold_an_entry_of_the_most_compressed_cache(tiny):
    model, card = tiny("deepseek_v4", compress_rate_hca=48), StandInCard()
    with started(settings_for(model.folder, max_batch_size=1), [card]) as backend:
        pools = backend.runner.pools
        assert pools.page_size == 48
        # Twelve entries with their index keys, and one entry of the other layer.
        paged_bytes = sum(pool.nbytes for pool in pools_of(backend, "paged"))
        assert sum(pools.page_bytes(card)) == paged_bytes == 2 * (12 * (64 + 32) + 64)
        assert_close(prompt_logits(backend), model.expected, FLOAT16_CACHE_ERROR)


def test_full_attention_beside_larger_pages_is_refused(tiny):
    dense = open_path(tiny("llama").folder).description
    compressed = open_path(tiny("deepseek_v4", compress_rate_hca=48).folder).description
    both = replace(compressed, layers=compressed.layers + dense.layers)
    with pytest.raises(UserError, match="need pages of 48"):
        Pools(both, [StandInCard()] * len(both.layers), Capacity(1, 1, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek_v3", {}),
        ("qwen3_next", {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}),
        ("gpt_oss", {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}),
    ],
)
def test_every_kind_of_layer_through_the_interpreter(tiny, family, changes, monkeypatch):
    """A streamed step, and then a graph with a padded row."""
    monkeypatch.setattr(working_memory, "_BUCKETS", (2,))
    monkeypatch.setattr(graphs, "_trial_chunks", lambda *_: [])  # four more steps; transformers checks the graph here
    model = tiny(family, **changes)
    with (
        workers_for(model.folder) as (settings, _),
        started(settings, kernels=triton_kernels, max_batch_size=2, **SHARED_OUT) as backend,
    ):
        assert [graph.rows for graph in backend.graphs] == [2]
        assert_close(prompt_logits(backend, [0, 24], end=25), model.expected[:25], FLOAT16_CACHE_ERROR)
        assert_no_value_is_read(backend)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v4", "gemma4_text"])
def test_fused_kernels_and_signals_in_layers_that_end_or_cache_otherwise(tiny, family, monkeypatch):
    """One has hyper-connections and a sparse window, and the other a norm after each branch."""
    monkeypatch.setattr(measuring, "profile_run", lambda runner, _: runner.allocate_pool(1))  # most of the time
    monkeypatch.setattr(graphs, "_trial_chunks", lambda *_: [])
    model, flags = tiny(family), {"max_batch_size": 1, "gpu_experts": 3, "stream_experts": "off"}
    with (
        workers_for(model.folder) as (settings, _),
        started(settings, two_cards(), kernels=fused_kernels, **flags) as backend,
    ):
        assert backend.runner.experts.hand_off.uses_signals and backend.graphs
        assert_close(prompt_logits(backend, [0, 3], end=4), model.expected[:4], FLOAT16_CACHE_ERROR)


@pytest.mark.slow
def test_sparse_attention_through_the_interpreter_in_a_graph_past_the_budget(tiny, monkeypatch):
    def kernels(model, device, **options):
        """The interpreter would spend most of its time on the others."""
        return replace(torch_kernels(model, device, **options), sparse=TritonSparse(99 << 10, 2))

    monkeypatch.setattr(working_memory, "_BUCKETS", (2,))
    monkeypatch.setattr(graphs, "_trial_chunks", lambda *_: [])
    model = tiny("deepseek_v4")
    with started(settings_for(model.folder, max_batch_size=2), kernels=kernels) as backend:
        assert [graph.rows for graph in backend.graphs] == [2]
        assert_close(prompt_logits(backend, [0, 30, 32], end=33), model.expected[:33], FLOAT16_CACHE_ERROR)
        assert_no_value_is_read(backend)


@pytest.mark.gpu
@pytest.mark.usefixtures("eager_refills")
@pytest.mark.parametrize("family", sorted({*UNUSUAL, *SPARSE_FAMILIES}))
def test_on_real_cards(tiny, family, caplog):
    caplog.set_level(logging.WARNING)
    model = tiny(family)
    caplog.clear()  # of transformers' warnings
    with (
        workers_for(model.folder) as (settings, _),
        started(settings, driver.find_cards(), kernels=None, **SHARED_OUT) as backend,
    ):
        assert len(backend.graphs) == 3 * backend.runner.suits_graphs
        assert_within_card_rounding(churning_logits(backend)[0], model.expected)
    assert caplog.messages == []


def test_a_model_with_no_paged_group(tiny):
    model = tiny("gpt_oss", layer_types=["sliding_attention"] * 3)
    with started(settings_for(model.folder), two_cards()) as backend:
        assert [graph.rows for graph in backend.graphs] == [1, 2, 4]
        assert_close(prompt_logits(backend), model.expected, FLOAT16_CACHE_ERROR)


def test_in_a_graph_drafts_keep_a_state_each_beside_another_request(tiny):
    model, card = tiny("qwen3_next"), StandInCard()
    with started(settings_for(model.folder, speculate="ngram", max_batch_size=1), [card]) as backend:
        logits_of(backend, [chunk_of(PROMPT[:20], 0, PAGES, 0), chunk_of(PROMPT[:9], 0, [0], 3)], [])
        replays = card.graphs_replayed
        drafted = chunk_of([*PROMPT[20:22], 7], 20, PAGES)._replace(kept_states=[(1, 0), (2, 1), (3, 2)])
        logits_of(backend, [drafted, chunk_of(PROMPT[9:11], 9, [0], 3)])
        logits = logits_of(backend, [chunk_of(PROMPT[11:12], 11, [0], 3), chunk_of(PROMPT[22:24], 22, PAGES, 1)])
        assert card.graphs_replayed == replays + 2
    assert_close(logits, model.expected[[11, 22, 23]], FLOAT16_CACHE_ERROR)


@pytest.mark.parametrize(("family", "kinds"), [("qwen3_next", "state state paged"), ("gpt_oss", "window paged")])
def test_a_sequence_goes_on_in_another_backend_from_its_bytes(tiny, family, kinds):
    model = tiny(family)
    settings = settings_for(model.folder, use_cuda_graph=False)
    with started(settings, two_cards()) as first, started(settings) as second:
        logits_of(first, [chunk_of(PROMPT[:32], 0, [0, 1], 2)], [])
        assert [spec.kind for spec in first.pools] == kinds.split()
        copy_pages(first, second, {"paged": {0: 3, 1: 2}, "window": {1: 4, 2: 3}, "state": {2: 1}})
        logits = logits_of(second, [chunk_of(PROMPT[32:40], 32, [3, 2, 0], 1)])
    assert_close(logits, model.expected[32:40], FLOAT16_CACHE_ERROR)


@pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss"])
def test_only_layers_with_full_attention_count_towards_a_page(tiny, family):
    with started(settings_for(tiny(family).folder, use_cuda_graph=False), [card := StandInCard()]) as backend:
        assert sum(backend.runner.pools.page_bytes(card)) == pages_of(backend).nbytes == 16 * 2 * (2 * 2 * 32)


@pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss", "qwen4_exp_text", "deepseek_v4"])
def test_under_the_real_scheduler_a_second_turn_resumes_from_a_snapshot(tiny, family, monkeypatch):
    def on_a_stand_in(_, model, capacity, workers):
        settings = settings_for(folder, max_batch_size=2, cache_lens=16 * capacity.pages)
        return startup.start_backend([StandInCard()], model, capacity, settings, None, RoutingCounts(model.description))

    def converse():
        stepper = stepping.Stepper(folder, "ngram", pages=8)
        return [stepper.generate(prompt, 5, stop_tokens=()) for prompt in (PROMPT[:40], PROMPT)]

    folder = tiny(family).folder
    expected = converse()
    monkeypatch.setattr(startup, "checked_kernels", torch_kernels)
    monkeypatch.setattr(stepping, "load_backend", on_a_stand_in)
    replies = converse()
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in expected]
    assert replies[1].num_cached_tokens == 32
