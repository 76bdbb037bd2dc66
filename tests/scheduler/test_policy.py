"""`Rig.finish` compares every reply with its solo run, so each test here adds only what is special to it."""

import math
import subprocess
import sys

import pytest

from ktcore.messages import ProtocolError, StepResult
from scheduler.request import Request
from tests.scheduler.model_engine import VOCAB_SIZE, solo_reply, submission
from tests.scheduler.rig import Rig


def spans(chunks):
    return [(chunk.start, chunk.count) for chunk in chunks]


def counts(step):
    return {chunk.request_id: chunk.count for chunk in step.chunks}


def test_a_prompt_is_chunked_and_nothing_runs_beyond_max_tokens():
    rig = Rig(chunk_size=16)
    rig.submit("a", range(40), max_tokens=3, num_logprobs=0)
    rig.finish()
    assert spans(rig.chunks_of("a")) == [(0, 16), (16, 16), (32, 8), (40, 1), (41, 1)]
    assert (rig.steps[-1].released, rig.steps[-1].chunks) == (["a"], [])


def test_the_next_step_is_sent_before_this_one_returns():
    rig = Rig()
    rig.submit("a", [1, 2, 3], max_tokens=9)
    rig.send()
    assert spans(rig.chunks_of("a")) == [(0, 3), (3, 1)]


def test_decoders_come_before_a_prompt():
    rig = Rig(chunk_size=16)
    for name in "ab":
        rig.submit(name, [1, 2], max_tokens=20)
    rig.advance(1)
    rig.submit("long", range(45), max_tokens=1)
    rig.advance(1)
    assert counts(rig.steps[-1]) == {"a": 1, "b": 1, "long": 14}
    rig.finish()


def test_a_short_request_passes_a_long_prompt():
    rig = Rig(chunk_size=16, num_pages=100)
    long = rig.submit("long", [1] * 200, max_tokens=1)
    rig.advance(1)
    short = rig.submit("short", [2] * 6, max_tokens=2)
    rig.advance(4)
    assert (short.finish_reason, long.finish_reason) == ("length", None)
    rig.finish()


def test_the_short_prompts_of_an_http_request_leave_its_first_half_the_budget():
    rig = Rig(chunk_size=16, num_pages=100, max_batch_size=8)
    long = rig.submit("long", [1] * 80, max_tokens=1, client="batch")
    for index in range(40):
        rig.submit(str(index), [index, 2, 3, 4, 5, 6], max_tokens=1, client="batch")
    rig.advance(11)
    assert long.finish_reason == "length"
    rig.finish()


def test_requests_beyond_the_batch_size_wait():
    rig = Rig(max_batch_size=2)
    for name in "abc":
        rig.submit(name, [1, 2], max_tokens=4)
    rig.send()
    assert (rig.scheduler.num_running, rig.scheduler.num_waiting) == (2, 1)
    rig.finish()


def test_what_is_computed_after_a_stop_token_is_discarded():
    expected = solo_reply(submission("a", [1, 2, 3], max_tokens=3)).tokens
    rig = Rig()
    reply = rig.submit("a", [1, 2, 3], max_tokens=50, stop_tokens=[expected[-1]])
    rig.finish()
    assert (reply.tokens, reply.finish_reason) == (expected, "stop")
    assert len(rig.chunks_of("a")) == len(expected) + 1


@pytest.mark.parametrize(("length", "num_cached"), [(4, 0), (12, 8), (13, 12)])
def test_a_repeated_prompt_is_cached_but_for_at_least_one_token(length, num_cached):
    rig = Rig(page_size=4)
    for name in "ab":
        rig.submit(name, range(length), max_tokens=2)
        rig.finish()
    assert [reply.num_cached_tokens for reply in rig.replies.values()] == [0, num_cached]


def test_a_follow_up_reuses_the_generated_tokens():
    rig = Rig(page_size=4)
    first = rig.submit("a", [1, 2, 3], max_tokens=14)
    rig.finish()
    second = rig.submit("b", [1, 2, 3, *first.tokens, 4], max_tokens=2)
    rig.finish()
    assert second.num_cached_tokens == 16


def test_requests_that_fit_only_by_sharing_a_prefix_run_together():
    rig = Rig(num_pages=14, page_size=4)
    for name, last in [("a", 2), ("b", 3)]:
        rig.submit(name, [1] * 40 + [last], max_tokens=8)
    rig.advance(3)
    assert rig.scheduler.num_running == 2
    rig.finish()


@pytest.mark.parametrize(("length", "max_tokens"), [(1, 31), (31, 1), (32, 0)])
def test_one_request_may_use_the_whole_pool(length, max_tokens):
    rig = Rig(num_pages=8, page_size=4)
    rig.submit("a", range(length), max_tokens)
    rig.finish()
    assert sum(len(pages) for chunk in rig.chunks_of("a") for pages in chunk.new_pages) == 8


def test_the_youngest_is_preempted_once_and_resumes_from_its_own_pages():
    rig = Rig(num_pages=12, page_size=4)
    rig.submit("old", [1] * 8, max_tokens=22)
    young = rig.submit("young", [2] * 8, max_tokens=30)
    rig.finish()
    assert (len(rig.admissions_of("old")), len(rig.admissions_of("young"))) == (1, 2)
    resumption = [chunk for chunk in rig.chunks_of("young") if chunk.count > 1][-1]
    assert resumption.start == 16  # it had six pages, and the older request took two
    assert young.num_cached_tokens == 0


def test_a_preempted_request_keeps_its_place_in_the_queue():
    rig = Rig(num_pages=12, page_size=4, max_batch_size=2)
    rig.submit("old", [1] * 8, max_tokens=22)
    rig.submit("young", [2] * 8, max_tokens=30)
    rig.submit("late", [3] * 30, max_tokens=1)
    rig.finish()
    admitted = [admission.request_id for step in rig.steps for admission in step.admitted]
    assert admitted == ["old", "young", "young", "late"]


def test_a_crowd_that_overflows_the_pool_does_not_thrash():
    rig = Rig(num_pages=64, page_size=4, chunk_size=32, max_batch_size=8)
    for index in range(12):
        rig.submit(str(index), [index] * 45, max_tokens=30)
    rig.finish()
    assert 12 < sum(len(step.admitted) for step in rig.steps) <= 18
    assert sum(chunk.count for step in rig.steps for chunk in step.chunks) < 1.2 * 12 * 75


def test_a_cancelled_request_keeps_its_pages_until_its_steps_return_and_leaves_them_cached():
    rig = Rig(chunk_size=8, page_size=4)
    rig.submit("a", range(40), max_tokens=5)
    rig.advance(1)
    rig.cancel("a")
    rig.advance(1)
    assert (rig.scheduler.num_running, rig.scheduler.kv_usage) == (0, 6 / 32)
    rig.advance(1)
    assert rig.scheduler.kv_usage == 0
    retry = rig.submit("retry", range(40), max_tokens=5)
    rig.finish()
    assert (len(rig.chunks_of("a")), retry.num_cached_tokens) == (3, 24)


def test_an_id_may_be_reused_as_soon_as_it_is_cancelled():
    rig = Rig()
    rig.submit("a", [1, 2, 3], max_tokens=9)
    rig.send()
    rig.cancel("a")
    reply = rig.submit("a", [4, 5], max_tokens=3)
    rig.finish()
    assert len(reply.tokens) == 3


def test_the_engine_never_hears_of_a_request_cancelled_while_it_waits():
    rig = Rig()
    rig.submit("a", [1], max_tokens=1)
    rig.cancel("a")
    rig.scheduler.cancel("unknown")
    rig.finish()
    assert rig.steps == []


@pytest.mark.parametrize("max_tokens", [0, 1, 3])
@pytest.mark.parametrize("length", [1, 2, 17, 40])
def test_every_prompt_token_but_the_first_is_scored_even_when_cached(length, max_tokens):
    rig = Rig()
    rig.submit("warm", range(length), max_tokens=1)
    rig.finish()
    reply = rig.submit("a", range(length), max_tokens, score_prompt=True, num_logprobs=0)
    rig.finish()
    assert (len(reply.prompt_scores), len(reply.tokens), reply.num_cached_tokens) == (length - 1, max_tokens, 0)


def test_prompt_scores_survive_a_preemption_in_mid_prompt():
    rig = Rig(num_pages=12, page_size=4, chunk_size=2, max_batch_size=2)
    rig.submit("old", [1, 1], max_tokens=30)
    reply = rig.submit("scored", range(38), max_tokens=0, score_prompt=True)
    rig.finish()
    assert [admission.num_scored_tokens for admission in rig.admissions_of("scored")] == [38, 38]
    assert len(reply.prompt_scores) == 37
    assert [chunk.start for chunk in rig.chunks_of("scored")].count(0) == 1


def test_an_error_ends_one_request_and_caches_none_of_its_failed_pages():
    rig = Rig(chunk_size=9, page_size=4)
    neighbour = rig.submit("neighbour", [7], max_tokens=12)
    failing = rig.submit("failing", range(40), max_tokens=5)
    rig.advance(1)
    rig.engine.sequences["failing"].has_failed = True
    rig.finish()
    retry = rig.submit("retry", range(40), max_tokens=5)
    rig.finish()
    assert (failing.finish_reason, failing.error, neighbour.finish_reason) == ("error", "NaN logits", "length")
    assert retry.num_cached_tokens == 8


@pytest.mark.parametrize(
    ("submit", "reason"),
    [
        (submission("x", [], 1), "empty"),
        (submission("x", [1, VOCAB_SIZE], 1), f"token id {VOCAB_SIZE}"),
        (submission("x", [-1, 1], 1), "token id -1"),
        (submission("x", [1] * 100, 29), "context of 128"),
        (submission("x", [1], -1), "max_tokens"),
        (submission("x", [1], 1, temperature=math.nan), "temperature"),
        (submission("x", [1], 1, top_p=1.5), "top_p"),
        (submission("x", [1], 1, top_k=-1), "top_k"),
        (submission("x", [1], 1, repetition_penalty=0), "repetition_penalty"),
        (submission("x", [1], 1, seed=-1), "seed"),
        (submission("x", [1], 1, num_logprobs=-1), "num_logprobs"),
        (submission("x", [1], 1, min_p=2), "min_p"),
        (submission("x", [1], 1, frequency_penalty=math.inf), "frequency_penalty"),
        (submission("x", [1], 1, logit_bias=[(VOCAB_SIZE, 1.0)]), f"token id {VOCAB_SIZE}"),
        (submission("x", [1], 1, logit_bias=[(1, math.nan)]), "logit_bias"),
        (submission("a", [1], 1), "already in use"),
    ],
)
def test_a_request_that_cannot_run_is_refused(submit, reason):
    rig = Rig()
    rig.submit("a", [1, 2], max_tokens=2)
    refusal = rig.scheduler.submit(Request(submit))
    assert refusal.finish_reason == "error" and reason in refusal.error
    rig.finish()


def test_the_context_is_the_smaller_of_the_models_and_the_pools():
    limits = [Rig(num_pages=8, page_size=4, context_length=length).scheduler.limits for length in (20, 40)]
    assert [limit.context_length for limit in limits] == [20, 32]


def test_a_result_out_of_turn_is_a_protocol_error():
    rig = Rig()
    rig.submit("a", [1], max_tokens=3)
    rig.send()
    with pytest.raises(ProtocolError):
        rig.scheduler.complete(StepResult(rig.steps[1].step_id, []))


def test_the_daemon_loads_neither_torch_nor_numpy():
    script = "import sys, scheduler.daemon; print(*{'torch', 'numpy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
