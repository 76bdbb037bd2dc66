"""The order of a streamed step's copies, matmuls and attention, in the whole backend with a real worker."""

from unittest import mock

import numpy as np
import pytest
import torch

from benchmarks.stand_in import Event, StandInCard
from engine.backends.cuda.feed import Feed
from engine.backends.cuda.matmul.torch_matmul import TorchMatmul
from engine.backends.cuda.operations import CudaOperations
from engine.placement import stream_sizes
from tests.engine.cuda.whole import EXPERT_BYTES, PAGES, logits_of, started, workers_for
from tests.engine.rig import FLOAT16_CACHE_ERROR, PROMPT, assert_close, chunk_of
from tests.tiny_models import save_tiny_model

pytestmark = pytest.mark.usefixtures("small_slots")


class SlowCard(StandInCard):
    """It logs what it is given. To the host, its attention lasts for as long as the feed finds anything to do."""

    def __init__(self):
        super().__init__()
        self.log, self.feed, self.attending = [], None, None

    def record_event(self):
        event = Event()
        event.query = self._is_done
        self.log.append(("event", event))
        return event

    def _is_done(self):
        if self.attending is not None and self.feed.is_idle:
            self.log.append(("attended", self.attending))
            self.attending = None
        return self.attending is None

    def copy_on_side_stream(self, target, source, after):
        self.log.append(("copy", buffer_of(target), after, source.clone()))
        return super().copy_on_side_stream(target, source, after)

    def synchronize(self):
        self.log.append(("synchronize",))
        super().synchronize()


def buffer_of(tensor):
    return tensor.untyped_storage().data_ptr()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Both of its layers have experts."""
    folder, routed = tmp_path_factory.mktemp("model"), []
    model = save_tiny_model("qwen2_moe", folder)
    for layer in model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(lambda _, inputs: routed.append(inputs[1]))
    expected = model(torch.tensor([PROMPT])).logits[0].numpy()
    with workers_for(folder) as (settings, _):
        yield settings, expected, routed


def logged_step(served, tokens, outputs, stream_from):
    """The card's log, with each copy's (layer, expert) pairs in place of its bytes, and the held pairs."""
    card, attend, multiply = SlowCard(), CudaOperations.attend, TorchMatmul.experts

    def logged_attend(self, layer, *rest):
        card.attending = layer
        return attend(self, layer, *rest)

    def logged_multiply(self, x, gate, *rest):
        card.log.append(("multiply", buffer_of(gate.arena)))
        return multiply(self, x, gate, *rest)

    flags = {"gpu_experts": 2, "expert_cache": "fixed", "stream_experts": stream_from, "use_cuda_graph": False}
    with started(served[0], [card], **flags) as backend:
        layers, card.feed, card.log = backend.runner.experts.layers, backend.runner.experts.feed, []
        held = {(index, expert) for index, layer in layers.items() for expert in layer.held}
        with (
            mock.patch.object(CudaOperations, "attend", logged_attend),
            mock.patch.object(TorchMatmul, "experts", logged_multiply),
        ):
            logits = logits_of(backend, [chunk_of(PROMPT[:tokens], 0, PAGES)], outputs)
    assert_close(logits, served[1][list(outputs)], FLOAT16_CACHE_ERROR)
    gates = {layer.weights.gate.read(e).tobytes(): (i, e) for i, layer in layers.items() for e in range(layer.count)}
    assert stream_sizes.slot_bytes(layers[0].weights) == EXPERT_BYTES

    def names(source):
        return [gates[slot[: EXPERT_BYTES // 3].numpy().tobytes()] for slot in source.view(-1, EXPERT_BYTES)]

    return [(*entry[:3], names(entry[3])) if entry[0] == "copy" else entry for entry in card.log], held


def copied(log):
    return [name for entry in log if entry[0] == "copy" for name in entry[3]]


def assert_buffers_are_reused_in_time(log):
    """A copy must wait for an event that follows the last matmul by its buffer."""
    last_reads, times = {}, {}
    for time, (kind, *details) in enumerate(log):
        if kind == "event":
            times[details[0]] = time
        elif kind == "multiply":
            last_reads[details[0]] = time
        elif kind == "copy" and details[0] in last_reads:
            assert times.get(details[1], -1) > last_reads[details[0]]


@pytest.mark.parametrize(("max_buffers", "ahead"), [(2, 4), (8, 6)])
def test_a_long_step_copies_each_layer_during_its_attention(served, max_buffers, ahead, monkeypatch):
    monkeypatch.setattr(stream_sizes, "_MAX_PREFETCH_BYTES", max_buffers * 2 * EXPERT_BYTES)
    log, held = logged_step(served, 28, range(28), stream_from=24)
    for layer in (0, 1):
        early = copied(log[: log.index(("attended", layer))])
        assert len([name for name in early if name[0] == layer]) == ahead
    assert len(set(copied(log))) == len(copied(log)) and not held & set(copied(log))
    last_multiply = max(time for time, entry in enumerate(log) if entry[0] == "multiply")
    assert ("synchronize",) not in log[:last_multiply]
    assert_buffers_are_reused_in_time(log)


def test_the_last_layer_is_not_fetched_for_the_one_row_that_is_sampled(served):
    log, _ = logged_step(served, 28, [27], stream_from=24)
    assert {layer for layer, _ in copied(log)} == {0}


def test_a_short_step_copies_only_the_experts_that_it_chose(served):
    log, held = logged_step(served, 2, range(2), stream_from=1)
    chosen = {(layer, expert) for layer, ids in enumerate(served[2]) for expert in ids[:2].flatten().tolist()}
    assert sorted(copied(log)) == sorted(chosen - held) != []


def test_a_prompt_of_one_token_repeated_takes_no_more_scratch(served):
    """All its tokens choose the same experts, so two of those would give one buffer twice as many pairs as tokens."""
    rows, multiply = [], TorchMatmul.experts
    flags = {"gpu_experts": 0, "stream_experts": 24, "use_cuda_graph": False}
    with started(served[0], **flags) as backend:
        expected = np.concatenate([logits_of(backend, [chunk_of([7] * 14, start, PAGES)]) for start in (0, 14)])
        with mock.patch.object(TorchMatmul, "experts", lambda *given: rows.append(len(given[1])) or multiply(*given)):
            assert_close(logits_of(backend, [chunk_of([7] * 28, 0, PAGES)]), expected, FLOAT16_CACHE_ERROR)
    assert max(rows) == 28


def test_prefetching_passes_over_a_layer_that_the_card_holds_whole(served):
    with started(served[0], gpu_experts=0, stream_experts=24, use_cuda_graph=False) as backend:
        experts = backend.runner.experts
        experts.layers[0].is_whole = True
        with mock.patch.object(Feed, "fetch", autospec=True, side_effect=Feed.fetch) as fetch:
            experts.streamer.begin([0, 1])
        experts.feed.drain()
    assert {call.args[2] for call in fetch.call_args_list} == {1}


def test_a_failed_check_at_start_streams_from_the_files(served, monkeypatch, caplog):
    matches_file = Feed._matches_file
    monkeypatch.setattr(Feed, "_matches_file", lambda feed, layer: feed._reads_files and matches_file(feed, layer))
    assert copied(logged_step(served, 28, range(28), stream_from=24)[0])
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "from the model's files" in warning


def test_if_the_files_arrive_wrong_too_the_workers_compute_every_step(served, monkeypatch, caplog):
    monkeypatch.setattr(Feed, "_matches_file", lambda *_: False)
    assert not copied(logged_step(served, 28, range(28), stream_from=24)[0])
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "not streamed" in warning
