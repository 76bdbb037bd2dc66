"""Shared prefixes, salts, cache tiers and drafts. `Rig.finish` compares every reply with its solo run."""

import pytest

from tests.scheduler.model_engine import solo_reply, submission
from tests.scheduler.rig import Rig


def positions_computed(rig):
    return sum(chunk.count for step in rig.steps for chunk in step.chunks)


@pytest.mark.parametrize("chunk_size", [8, 512])
@pytest.mark.parametrize("has_tiers", [False, True])
def test_simultaneous_requests_compute_a_common_prefix_once(chunk_size, has_tiers):
    rig = Rig(chunk_size=chunk_size, num_pages=100, has_tiers=has_tiers)
    replies = [rig.submit(str(last), [1] * 80 + [last], max_tokens=1) for last in range(4)]
    rig.finish()
    assert [reply.num_cached_tokens for reply in replies] == [0, 80, 80, 80]
    assert positions_computed(rig) == 80 + 4


def test_a_follower_goes_on_when_its_leader_is_cancelled():
    rig = Rig(chunk_size=8, num_pages=100)
    for name in "ab":
        rig.submit(name, [1] * 81, max_tokens=3)
    rig.advance(2)
    rig.cancel("a")
    rig.finish()
    assert rig.replies["b"].num_cached_tokens >= 16


@pytest.mark.parametrize("has_tiers", [False, True])
def test_only_equal_salts_share_pages(has_tiers):
    rig = Rig(has_tiers=has_tiers)
    for name, salt in enumerate(["", "one", "two", "one", "\ud800"]):
        rig.submit(str(name), range(13), max_tokens=1, salt=salt)
        rig.finish()
    assert [reply.num_cached_tokens for reply in rig.replies.values()] == [0, 0, 0, 12, 0]


def test_an_evicted_prefix_comes_back_from_the_tiers():
    rig = Rig(num_pages=8, has_tiers=True)
    for name, token in [("first", 1), ("flood", 2), ("again", 1)]:
        reply = rig.submit(name, [token] * 30, max_tokens=2)
        rig.finish()
    assert (reply.num_cached_tokens, reply.start.num_host_tokens, reply.start.num_disk_tokens) == (28, 12, 16)


def test_a_preempted_request_recomputes_no_full_page():
    rig = Rig(num_pages=12, has_tiers=True)
    rig.submit("old", [1] * 8, max_tokens=40)
    rig.submit("young", [2] * 8, max_tokens=30)
    rig.finish()
    assert rig.scheduler.num_preemptions == 1
    assert positions_computed(rig) < (8 + 39) + (8 + 29) + 4


def test_others_go_on_during_a_fetch_and_its_pages_outlast_a_cancellation():
    rig = Rig(has_tiers=True)
    stream = rig.submit("stream", [1], max_tokens=10)
    rig.submit("fetching", [2] * 41, max_tokens=1)
    rig.advance(10)
    assert stream.finish_reason == "length"
    rig.cancel("fetching")
    assert rig.scheduler.kv_usage == 10 / 32
    rig.finish()


def test_accepted_drafts_save_steps():
    rig = Rig(max_draft=7)
    rig.submit("a", [1, 2, 3], max_tokens=100, num_logprobs=0)
    rig.finish()
    assert len(rig.chunks_of("a")) < 50


@pytest.mark.parametrize("place", range(1, 12))
def test_drafts_after_a_stop_token_are_dropped(place):
    stop = solo_reply(submission("a", [1, 2, 3], max_tokens=12)).tokens[place]
    rig = Rig(max_draft=7)
    reply = rig.submit("a", [1, 2, 3], max_tokens=12, stop_tokens=[stop], num_logprobs=0)
    rig.finish()
    assert reply.finish_reason == "stop"


def test_drafts_take_nothing_from_a_prompt():
    rig = Rig(max_draft=7, num_pages=100)
    rig.submit("stream", [1], max_tokens=200)
    rig.advance(2)
    rig.submit("long", [2] * 100, max_tokens=1)
    rig.finish()
    mixed = [step for step in rig.steps if any(chunk.count > 1 for chunk in step.chunks)]
    assert len(mixed) == 7 and not any(chunk.num_lookahead_slots for step in mixed for chunk in step.chunks)


@pytest.mark.parametrize("has_tiers", [False, True])
def test_choices_that_resume_behind_their_cached_pages_still_compute_the_rest_once(has_tiers):
    rig = Rig(num_pages=200, has_tiers=has_tiers, states=4)
    rig.submit("first", [1] * 60, max_tokens=1)
    rig.finish()
    before = positions_computed(rig)
    replies = [rig.submit(str(choice), [1] * 30 + [2] * 51, max_tokens=1) for choice in range(3)]
    rig.finish()
    assert [reply.num_cached_tokens for reply in replies] == [0, 80, 80]
    assert positions_computed(rig) - before == 80 + 3


def finish_with_quick_fetches(rig):
    """`Rig.finish` answers a fetch only once there is no step to run."""
    rig.send()
    while rig.is_busy:
        rig.complete()
        while rig.engine.fetches:
            rig.complete_fetch()
        rig.send()
    rig.finish()


@pytest.mark.parametrize("has_tiers", [False, True])
def test_requests_that_fork_where_there_is_no_snapshot_wait_for_one_of_them_to_take_it(has_tiers):
    rig = Rig(num_pages=400, has_tiers=has_tiers, states=4)
    replies = [rig.submit(str(question), [1] * 80 + [question] * 21, max_tokens=1) for question in range(2, 6)]
    finish_with_quick_fetches(rig)
    assert [reply.num_cached_tokens for reply in replies] == [0, 0, 80, 80]


def test_a_request_with_no_snapshot_in_its_shared_pages_waits_for_room_to_compute_them():
    rig = Rig(num_pages=50, states=4)
    rig.submit("stream", [1] * 100 + [2] * 21, max_tokens=70)
    rig.advance(10)
    rig.submit("fork", [1] * 100 + [3], max_tokens=1)
    finish_with_quick_fetches(rig)
    assert rig.scheduler.num_preemptions == 1


def answer_each(rig, turn, prompts):
    for name, prompt in enumerate(prompts):
        rig.submit(f"{turn} {name}", prompt, max_tokens=1)
        rig.finish()


def cached_when_sent_together(rig, prompts):
    replies = [rig.submit(f"together {name}", prompt, max_tokens=1) for name, prompt in enumerate(prompts)]
    finish_with_quick_fetches(rig)
    return [reply.num_cached_tokens for reply in replies]


def test_a_snapshot_in_ram_is_not_evicted_while_its_request_waits_for_a_fetch():
    rig = Rig(num_pages=400, max_batch_size=8, has_tiers=True, states=4, num_snapshots=4)
    answer_each(rig, "first", [[1] * 41])
    strangers = [[token] * 9 for token in range(2, 7)]
    assert cached_when_sent_together(rig, [[1] * 50, *strangers])[0] == 40


def test_without_a_disk_no_snapshot_is_evicted_to_search_one():
    rig = Rig(num_pages=400, has_tiers=True, has_disk=False, states=4, num_snapshots=1)
    answer_each(rig, "first", [[1] * 9])
    rig.submit("leaves", [2] * 9, max_tokens=1)
    rig.send()
    rig.cancel("leaves")
    rig.finish()
    assert cached_when_sent_together(rig, [[1] * 50]) == [8]


@pytest.mark.parametrize("num_snapshots", [1, 2, 5])
def test_more_requests_than_snapshot_slots_all_resume_from_disk(num_snapshots):
    rig = Rig(num_pages=400, max_batch_size=8, has_tiers=True, states=4)
    answer_each(rig, "first", [[token] * 41 for token in range(8)])
    rig.restart_engine(num_snapshots=num_snapshots)
    assert cached_when_sent_together(rig, [[token] * 50 for token in range(8)]) == [40] * 8


def test_a_short_prompt_does_not_wait_for_the_snapshot_slots_of_long_ones():
    rig = Rig(num_pages=400, has_tiers=True, states=4, num_snapshots=2)
    answer_each(rig, "first", [[1] * 5, [2] * 5])
    for name, prompt in [("oldest", [3] * 200), ("long", [1] * 300), ("longer", [2] * 400)]:
        rig.submit(name, prompt, max_tokens=1)
    rig.send()
    rig.complete()
    while rig.engine.fetches:
        rig.complete_fetch()
    short = rig.submit("short", [4] * 3, max_tokens=1)
    rig.advance(3)
    assert short.finish_reason == "length"
    rig.finish()
