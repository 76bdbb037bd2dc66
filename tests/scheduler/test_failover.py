"""Requests outlive engines, and only the one that kills them fails."""

from dataclasses import replace

import pytest

from scheduler.request import Request
from tests.scheduler.model_engine import Reply, solo_reply, submission
from tests.scheduler.rig import Rig


def run_with_poison(rig, poison, position):
    """Returns the number of crashes."""
    num_crashes = 0
    rig.send()
    while rig.is_busy:
        next_chunks = rig.in_flight[0].chunks
        if any(chunk.request_id == poison and chunk.start + chunk.count > position for chunk in next_chunks):
            rig.restart_engine()
            num_crashes += 1
        else:
            rig.complete()
        rig.send()
    return num_crashes


@pytest.mark.parametrize("poison", ["0", "2", "3"])
@pytest.mark.parametrize("position", [2, 20])
def test_only_the_request_that_kills_the_engine_fails(poison, position):
    rig = Rig(num_pages=100)
    for index in range(6):
        rig.submit(str(index), [index] * 10, max_tokens=40)
    assert run_with_poison(rig, poison, position) == 3
    rig.finish()
    assert [name for name, reply in rig.replies.items() if reply.error] == [poison]
    assert "crashed" in rig.replies[poison].error


def test_a_request_that_keeps_advancing_survives_any_number_of_crashes():
    rig = Rig()
    reply = rig.submit("a", range(10), max_tokens=60, score_prompt=True, num_logprobs=0)
    for _ in range(8):
        rig.advance(9)
        rig.restart_engine()
    rig.finish()
    assert reply.finish_reason == "length"


def test_suspects_run_alone_and_the_others_wait():
    rig = Rig(max_batch_size=2)
    for name in "abc":
        rig.submit(name, [ord(name) % 50] * 3, max_tokens=20)
    for _ in range(2):
        rig.send()
        rig.restart_engine()
    rig.steps.clear()
    rig.finish()
    batches = ["".join(chunk.request_id for chunk in step.chunks) for step in rig.steps if step.chunks]
    assert list(dict.fromkeys(batches))[:3] == ["a", "b", "ab"]


def test_a_smaller_pool_ends_a_reply_at_its_length_and_fails_only_what_cannot_fit():
    rig = Rig(num_pages=32)
    short, long = rig.submit("short", [1] * 8, max_tokens=120), rig.submit("long", [2] * 40, max_tokens=5)
    rig.restart_engine(num_pages=8)
    rig.submits["short"] = replace(rig.submits["short"], max_tokens=24)
    rig.finish()
    assert short.finish_reason == "length" and "context of 32" in long.error


def test_another_model_does_not_go_on_with_a_reply():
    rig = Rig()
    reply = rig.submit("a", [1], max_tokens=9)
    rig.advance(2)
    rig.restart_engine(model_id="other")
    assert "another model" in reply.error


def test_a_request_from_a_lost_scheduler_gets_only_the_rest():
    submit = submission("a", range(10), max_tokens=12, score_prompt=True)
    whole, rig = solo_reply(submit), Rig()
    rest = rig.replies["a"] = Reply()
    assert rig.requests.submit(Request(replace(submit, output=whole.tokens[:5]))) is None
    while rest.finish_reason is None:
        rig.advance(1)
    assert rest == Reply(whole.tokens[5:], finish_reason="length")
    assert "already" in rig.requests.submit(Request(replace(submit, output=whole.tokens))).error
