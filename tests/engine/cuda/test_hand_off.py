"""The hand-off by signals: the card's kernels, interpreted or real, against real workers."""

import logging
import signal
import threading

import pytest
import torch

import cpp_ext
from benchmarks.stand_in import StandInCard
from engine.backends.cuda import driver, hand_off
from engine.backends.cuda.fused.triton_fused import TritonFused
from engine.backends.cuda.operations import CudaOperations
from engine.backends.interface import Chunk
from tests.engine.cuda.whole import PAGES, fused_kernels, logits_of, prompt_logits, started, two_cards, workers_for
from tests.engine.rig import FLOAT16_CACHE_ERROR, PROMPT, assert_close, chunk_of
from tests.tiny_models import save_tiny_model

FLAGS = {"kernels": fused_kernels, "stream_experts": "off", "expert_cache": "fixed", "max_batch_size": 1}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Settings with two workers, transformers' logits for PROMPT, and each token's experts in the one MoE layer."""
    torch.set_num_threads(1)
    folder, routed = tmp_path_factory.mktemp("model"), []
    model = save_tiny_model("deepseek_v3", folder)
    model.model.layers[-1].mlp.experts.register_forward_pre_hook(lambda _, inputs: routed.append(inputs[1]))
    logits = model(torch.tensor([PROMPT])).logits[0].numpy()
    with workers_for(folder, 2) as (settings, _):
        yield settings, logits, routed[0].tolist()


@pytest.fixture(autouse=True)
def with_separate_rope(monkeypatch):
    """The interpreter would spend most of these tests on that kernel."""
    monkeypatch.delattr(CudaOperations, "rope_and_cache")


@pytest.fixture
def cards(device):
    return driver.find_cards()[:1] if device.type == "cuda" else [StandInCard()]


def test_a_step_calls_no_host_function_and_a_layer_with_no_miss_submits_nothing(served, cards, monkeypatch):
    settings, expected, choices = served
    with started(settings, cards, gpu_experts=3, load=[(1, [0] * 5 + [1] * 3)], **FLAGS) as backend:
        monkeypatch.setattr(type(cards[0]), "call_on_host", lambda *_: pytest.fail("a host function was queued"))
        experts, starts = backend.runner.experts, range(2, 7)
        submitted, held = experts.hand_off.channel.flags()[0], set(experts.layers[1].held)
        jobs_before = int(submitted[0])
        assert_close(prompt_logits(backend, [0, *starts], 7), expected[:7], FLOAT16_CACHE_ERROR)
        missing = sum(not held.issuperset(choices[position]) for position in starts)
        assert all(held.issuperset(each) for each in choices[:2])
        assert submitted[0] - jobs_before == missing and 0 < missing < len(starts)
        profile = backend.take_profile()
        assert profile.expert_load == [(1, torch.tensor(choices[:7]).flatten().bincount(minlength=8).tolist())]
        assert profile.expert_bytes > 0


def test_each_replay_wakes_the_workers_once_whatever_the_cards(served, monkeypatch):
    settings, expected, _ = served
    wakings, wake = [], hand_off.HandOff._wake_workers
    monkeypatch.setattr(hand_off.HandOff, "_wake_workers", lambda self: wakings.append(wake(self)))
    with started(settings, two_cards(), gpu_experts=0, **FLAGS) as backend:
        wakings.clear()
        assert_close(logits_of(backend, [chunk_of(PROMPT[:1], 0, PAGES)]), expected[:1], FLOAT16_CACHE_ERROR)
        assert len(wakings) == 1


def test_long_steps_use_host_functions_between_the_signalled_ones(served, cards, monkeypatch):
    monkeypatch.setattr("engine.backends.cuda.experts.SIGNALLED_TOKENS", 4)
    with started(served[0], cards, gpu_experts=0, **FLAGS) as backend:
        assert_close(prompt_logits(backend, [0, 2, 9, 12, 19], 20), served[1][:20], FLOAT16_CACHE_ERROR)


@pytest.mark.parametrize("unmapped", ["inputs", "submitted", "sums"])
def test_signals_that_do_not_arrive_give_way_to_host_functions(served, monkeypatch, caplog, unmapped):
    submit = TritonFused.submit

    def submit_to_a_copy(self, ids, is_real, places, load, channel, *rest):
        copy = channel._replace(**{unmapped: getattr(channel, unmapped).clone()})
        return submit(self, ids, is_real, places, load, copy, *rest)

    monkeypatch.setattr(TritonFused, "submit", submit_to_a_copy)
    monkeypatch.setattr(hand_off, "_TRIAL_POLLS", 20)
    caplog.set_level(logging.WARNING)
    with started(served[0], gpu_experts=0, use_cuda_graph=False, **FLAGS) as backend:
        assert not backend.runner.experts.hand_off.uses_signals
        assert_close(prompt_logits(backend, [0, 5], 6), served[1][:6], FLOAT16_CACHE_ERROR)
    (warning,) = caplog.messages
    assert "uses host functions, since signals failed their check" in warning


def test_host_functions_can_be_asked_for(served):
    with started(served[0], gpu_experts=0, hand_off="host-functions", use_cuda_graph=False, **FLAGS) as backend:
        assert not backend.runner.experts.hand_off.uses_signals


def test_a_dead_worker_releases_the_stream_and_the_other_is_left_alone(served, cards):
    with (
        workers_for(served[0].model, 2) as (settings, workers),
        started(settings, cards, gpu_experts=0, **FLAGS) as backend,
    ):
        channel = backend.runner.experts.hand_off.channel
        assert backend.runner.experts.hand_off.uses_signals
        workers[1].send_signal(signal.SIGSTOP)  # so that it dies while the graph is polling for it
        threading.Timer(0.2, workers[1].kill).start()
        jobs = []
        for tokens in (1, 2, 8):
            with pytest.raises(cpp_ext.WorkerLost, match="worker 1 has died"):
                list(backend.run([Chunk(PROMPT[tokens : 2 * tokens], 0, [PAGES])], list(range(tokens))))
            jobs.append((channel.flags()[0].tolist(), channel.experts.tolist()))
        assert jobs[0] == jobs[2] and workers[0].poll() is None
