"""The MTP layer on the whole backend, against the same layer built from transformers' parts."""

import logging
from itertools import pairwise

import numpy as np
import pytest
import torch

from benchmarks.stand_in import StandInCard
from engine.backends.cuda import driver
from engine.backends.cuda.model_runner import ModelRunner
from tests.engine.cuda.test_overlap import harness_for
from tests.engine.cuda.whole import PAGES, logits_of, settings_for, started, two_cards, workers_for
from tests.engine.rig import FLOAT16_CACHE_ERROR, PROMPT, assert_close, chunk_of
from tests.engine.test_mtp_chain import assert_chains_are_the_layers_own, watch_chains
from tests.tiny_models import save_tiny_predicting_model

FLAGS = {"speculate": "mtp", "max_batch_size": 1}


@pytest.fixture(scope="module", params=["deepseek_v3", "qwen3_next"])
def saved(request, tmp_path_factory):
    torch.set_num_threads(1)
    folder = tmp_path_factory.mktemp(request.param)
    model, draft_logits = save_tiny_predicting_model(request.param, folder)
    return folder, model(torch.tensor([PROMPT])).logits[0].numpy(), draft_logits(PROMPT)


def shortfalls(backend, saved):
    """Of each draft's logit from the best. The first two steps want nothing, and the last three fit graphs."""
    _, expected, draft_logits = saved
    logits, drafts = [], []
    for start, end in pairwise([0, 3, 13, 43, 51, 54, 55]):
        rows = list(range(end - start)) if start >= 13 else []
        logits.extend(logits_of(backend, [chunk_of(PROMPT[start:end], start, PAGES, 0, PROMPT[:start])], rows))
        drafts += backend.predictor.predict(PROMPT[start + 1 : end + 1], rows[::-1])[::-1]
        assert backend.finite_chunks() == [True]
    assert len(set(drafts)) > 20, "or agreeing would be easy"
    wanted = draft_logits[13:]
    return logits, expected[13:55], (wanted.max(1) - wanted[np.arange(len(wanted)), drafts]) / np.abs(wanted).max()


def test_drafts_are_the_likeliest_tokens_in_eager_streamed_and_captured_steps(saved):
    with (
        workers_for(saved[0], **FLAGS) as (settings, _),
        started(settings, two_cards(), gpu_experts=3, stream_experts=24) as backend,
    ):
        assert [graph.rows for graph in backend.graphs] == [1, 2, 4, 8]
        logits, expected, errors = shortfalls(backend, saved)
        with pytest.raises(ValueError, match="1 rows, and there are 2 next tokens"):
            backend.predictor.predict([1, 2], [])
    assert_close(logits, expected, FLOAT16_CACHE_ERROR)
    assert errors.max() <= FLOAT16_CACHE_ERROR


@pytest.mark.parametrize("saved", ["glm5_next", "deepseek_v4", "qwen4_exp_text"], indirect=True)
def test_drafts_of_the_models_with_hyper_connections(saved):
    with started(settings_for(saved[0], **FLAGS), two_cards()) as backend:
        assert [graph.rows for graph in backend.graphs] == [1, 2, 4, 8]
        assert shortfalls(backend, saved)[2].max() <= FLOAT16_CACHE_ERROR


@pytest.mark.parametrize("saved", ["deepseek_v3"], indirect=True)
def test_a_graph_whose_drafts_keep_their_first_rows_is_dropped(saved, monkeypatch):
    drafts, firsts = ModelRunner.drafts, {}

    def stale(runner, step, rows):
        if len(rows.values) == 2 and runner.cards.is_capturing:
            rows = firsts[2]
        firsts.setdefault(len(rows.values), rows)
        return drafts(runner, step, rows)

    monkeypatch.setattr(ModelRunner, "drafts", stale)
    with started(settings_for(saved[0], **FLAGS), [StandInCard()]) as backend:
        assert [graph.rows for graph in backend.graphs] == [1, 4, 8]


@pytest.mark.parametrize(
    ("family", "use_cuda_graph"), [("qwen3_next", True), ("deepseek_v4", True), ("deepseek_v3", False)]
)
def test_chains_in_the_engines_own_loop(tmp_path, monkeypatch, family, use_cuda_graph):
    _, draft_logits = save_tiny_predicting_model(family, tmp_path)
    chains = watch_chains(monkeypatch)
    with harness_for(tmp_path, "mtp", cards=two_cards(), use_cuda_graph=use_cuda_graph) as harness:
        assert bool(harness.backend.graphs) == use_cuda_graph
        for length, count in ((12, 7), (15, 9)):
            harness.submit(PROMPT[length : 2 * length], count, stop_tokens=())
        harness.serve()
    assert_chains_are_the_layers_own(chains, draft_logits, FLOAT16_CACHE_ERROR)


@pytest.mark.gpu
def test_on_real_cards(saved, caplog):
    caplog.set_level(logging.WARNING)
    with (
        workers_for(saved[0], **FLAGS) as (settings, _),
        started(settings, driver.find_cards(), kernels=None) as backend,
    ):
        assert np.mean(shortfalls(backend, saved)[2] == 0) > 0.8  # a card's rounding may tip a near tie
    assert caplog.messages == []
