"""The comparison of each CUDA graph with an eager step."""

import pytest

from engine.backends.cuda import graphs
from engine.backends.cuda.experts import RoutedExperts
from tests.engine.cuda.whole import started, workers_for


def test_a_graph_is_compared_with_an_eager_step_that_computes_each_expert_in_the_same_place(
    tiny, monkeypatch, tmp_path
):
    """The workers round their inputs to int8 and the card does not, which a real model's depth makes a large error."""
    monkeypatch.setattr(graphs, "_TOLERANCE", 1e-6)
    monkeypatch.setattr(RoutedExperts, "overlap", lambda _: pytest.fail("the expert cache had a turn to move"))
    flags = {"quantize": "q4_0", "cache_dir": tmp_path, "max_batch_size": 2}
    with (
        workers_for(tiny("deepseek_v3").folder, **flags) as (settings, _),
        started(settings, gpu_experts=2, stream_experts=1, rehearses=True) as backend,
    ):
        assert [graph.rows for graph in backend.graphs] == [1, 2]
        assert backend.runner.experts.stream_from == 1
