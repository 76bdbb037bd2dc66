"""Models with recurrent state or sliding windows resume from snapshots, and give the very same logprobs."""

import random

import pytest
from llguidance import LLMatcher

from engine.sampling.guide import MaskDeadline
from tests.engine.rig import random_tokens
from tests.engine.stepping import Stepper
from tests.tiny_models import EOS

SCORED = {"num_logprobs": 2, "temperature": 1.0, "seed": 3, "logit_bias": [(EOS, -100.0)]}


@pytest.fixture(params=["qwen3_5_moe_text", "gpt_oss"])
def folder(request, tiny):
    return tiny(request.param).folder


def message(length, seed):
    return [*(7 if token == EOS else token for token in random_tokens(length - 1, seed)), EOS]


def assert_resumes(warm, folder, prompt, num_cached):
    reply = warm.generate(prompt, 8, **SCORED)
    assert reply.num_cached_tokens == num_cached
    assert reply == Stepper(folder, chunk=19).generate(prompt, 8, **SCORED)


def test_each_kind_of_next_request_finds_a_snapshot(folder):
    server, system, question = Stepper(folder), message(70, 1), message(230, 2)
    opening = [7] * 9  # which crosses the end of a page, and has the start of a thought
    prompt = system + question + opening
    reply = server.generate(prompt, 90, **SCORED).tokens

    assert_resumes(server, folder, prompt, 304)
    assert_resumes(server, folder, system + question + opening[:2] + message(40, 3), 288)  # the thought is dropped
    assert_resumes(server, folder, prompt + reply + message(20, 4), 384)
    assert_resumes(server, folder, system + message(40, 5), 64)
    assert_resumes(server, folder, system + question[:100] + message(70, 6), 64)
    assert_resumes(server, folder, system + question[:100] + message(70, 7), 160)  # where the last two forked


def test_with_no_room_for_snapshots_cached_pages_are_computed_again(folder):
    server, prompt = Stepper(folder, snapshots=0), message(100, 1)
    server.generate(prompt, 2)
    assert_resumes(server, folder, prompt, 0)


def test_crowded_requests_are_preempted_and_resumed_exactly(folder):
    chance = random.Random(0)
    stems = [message(40, seed) for seed in range(2)]
    prompts = [chance.choice(stems) + message(chance.randint(1, 60), seed) for seed in range(9)]
    crowded = Stepper(folder, "ngram", pages=24, snapshots=5)
    replies = [crowded.submit(prompt, 130, **SCORED) for prompt in prompts]
    alone = Stepper(folder, snapshots=0)
    assert [crowded.finish(reply) for reply in replies] == [alone.generate(prompt, 130, **SCORED) for prompt in prompts]
    assert crowded.scheduler.num_preemptions > 0


def test_a_late_mask_takes_no_token_twice(folder, monkeypatch):
    options = {"grammar": LLMatcher.grammar_from_regex("(ab[01]){20}"), "temperature": 1.0, "num_logprobs": 0}
    prompt = message(33, 1)
    expected = Stepper(folder).generate(prompt, 70, **options)
    chance, wait_for, on_time = random.Random(0), MaskDeadline.wait_for, set()

    def wait_in_vain(deadline, mask):
        if chance.random() < 0.5 and wait_for(deadline, mask):
            on_time.add(mask)
        return mask in on_time

    monkeypatch.setattr(MaskDeadline, "wait_for", wait_in_vain)
    late = Stepper(folder, "ngram")
    assert late.generate(prompt, 70, **options) == expected
    assert sum(not result.tokens for outcome in late.outcomes for result in outcome.results) > 10


def test_a_long_conversation_does_not_push_out_the_snapshot_of_its_system_message(folder):
    server, system = Stepper(folder, snapshots=8), message(70, 1)
    prompt = system
    for turn in range(12):
        prompt = prompt + message(40, turn)
        assert server.generate(prompt, 1).num_cached_tokens == (turn and (len(prompt) - 41) // 16 * 16)
    assert_resumes(server, folder, system + message(40, 99), 64)
