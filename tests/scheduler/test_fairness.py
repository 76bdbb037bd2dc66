"""Shares, priorities and ageing. `Rig.finish` checks that every reply is still its solo run's."""

import random
from collections import Counter

import pytest

from scheduler.batch import PATIENCE
from tests.scheduler.rig import Rig, impatient

PROMPTLY = 4  # steps: two in flight, its own, and the one that is sent before that returns


def submit_batch(rig, client, count, length=3, max_tokens=60, **options):
    """`client` may have a {} for the index, which makes each an HTTP request of its own."""
    for index in range(count):
        prompt = [len(rig.submits) % 50, len(rig.submits) // 50] + [1] * (length - 2)
        rig.submit(f"{client[0]}{len(rig.submits)}", prompt, max_tokens, client=client.format(index), **options)


def steps_to_first_token(rig, reply, limit=2000):
    for num_steps in range(limit):
        if reply.tokens:
            return num_steps
        rig.advance(1)
    raise AssertionError("it starves")


def tokens_by_initial(steps):
    tokens = Counter()
    for chunk in (chunk for step in steps for chunk in step.chunks):
        tokens[chunk.request_id[0]] += chunk.count
    return tokens


def abandon(rig, *kept):
    """Finishes only these, which is quicker."""
    for name in [name for name, reply in rig.replies.items() if not reply.finish_reason and name not in kept]:
        rig.cancel(name)
    rig.finish()


@pytest.mark.parametrize(
    ("heavy", "chat"),
    [
        ("batch", "chat"),
        ("a/{}", "b/chat"),
        ("a/batch", "a/chat"),
        ("a/ann/{}", "a/bob/chat"),
        ("a/ann/batch", "a/ann/chat"),
    ],
)
def test_a_chat_takes_a_place_from_a_batch(heavy, chat):
    rig = Rig(num_pages=200)
    submit_batch(rig, heavy, 12, max_tokens=20)
    rig.advance(3)
    assert steps_to_first_token(rig, rig.submit("chat", [9, 9], 5, client=chat)) <= PROMPTLY
    rig.finish()
    assert rig.scheduler.num_preemptions == 1


def test_clients_get_equal_places_however_they_send_their_work():
    rig = Rig(num_pages=400, max_batch_size=6)
    submit_batch(rig, "a/{}", 60, max_tokens=20)
    rig.advance(3)
    submit_batch(rig, "b/batch", 60, max_tokens=20)
    submit_batch(rig, "c/ann/{}", 30, max_tokens=20)
    submit_batch(rig, "c/bob/batch", 30, max_tokens=20)
    rig.advance(150)
    tokens = tokens_by_initial(rig.steps[8:])
    assert max(tokens.values()) < 1.1 * min(tokens[name] for name in "abc")
    assert rig.scheduler.num_preemptions == 4
    abandon(rig)


def test_clients_get_equal_parts_of_the_token_budget():
    rig = Rig(num_pages=1000, chunk_size=30, max_batch_size=8)
    submit_batch(rig, "a/{}", 5, length=400)
    submit_batch(rig, "b/batch", 2, length=400)
    submit_batch(rig, "c/one", 1, length=400)
    rig.advance(6)
    assert tokens_by_initial(rig.steps) == dict.fromkeys("abc", 10 * len(rig.steps))
    abandon(rig)


def test_a_budget_of_one_token_goes_round():
    rig = Rig(num_pages=1000, chunk_size=4, max_batch_size=4)
    submit_batch(rig, "d/batch", 2, length=2, max_tokens=100)
    rig.advance(2)
    submit_batch(rig, "a", 1, length=300)
    submit_batch(rig, "l", 1, length=300, priority=1)
    rig.advance(40)
    tokens = tokens_by_initial(rig.steps)
    assert tokens["a"] > 10 * tokens["l"] > 0
    abandon(rig)


def test_a_chat_takes_pages_from_a_client_that_holds_them_all():
    rig = Rig(num_pages=60, max_batch_size=16)
    submit_batch(rig, "a/{}", 8, length=34, max_tokens=30)
    rig.advance(20)
    chat = rig.submit("chat", [9] * 24, 20, client="b/chat")
    assert steps_to_first_token(rig, chat) <= PROMPTLY + 2
    rig.finish()
    assert len(rig.admissions_of("chat")) == 1


def test_a_chat_runs_in_the_pages_that_a_long_prompt_has_yet_to_reach():
    rig = Rig(num_pages=60)
    rig.submit("long", [1] * 236, 4)
    rig.advance(2)
    assert steps_to_first_token(rig, rig.submit("chat", [9] * 6, 3)) <= PROMPTLY
    rig.finish()
    assert rig.scheduler.num_preemptions == 0


def test_choices_that_share_a_prompt_do_not_fight_over_the_pool():
    rig = Rig(num_pages=50, max_batch_size=8)
    for index in range(4):
        rig.submit(f"a{index}", [1] * 112, 16, client="a", seed=index)
    rig.advance(12)
    rig.submit("b", [2] * 90, 8, client="b")
    rig.finish()
    assert rig.scheduler.num_preemptions <= 4


@pytest.mark.parametrize("num_large", [1, 30])
def test_a_small_request_passes_those_that_wait_for_pages(num_large):
    rig = Rig(num_pages=40)
    rig.submit("running", [1] * 20, 100)
    submit_batch(rig, "large {}", num_large, length=150, max_tokens=2)
    rig.advance(5)
    assert steps_to_first_token(rig, rig.submit("small", [9, 9], 2)) <= PROMPTLY
    assert rig.scheduler.num_preemptions == 0
    abandon(rig, "running", "small", "l1")


@pytest.mark.parametrize("client", ["small {}", "b/{}", "a/{}"])
def test_a_request_that_needs_the_whole_pool_outlasts_a_stream_of_small_ones(client):
    rig = Rig(num_pages=30)
    submit_batch(rig, "first", 1, max_tokens=20)
    large = rig.submit("large", [1] * 116, 4, client="a/large")
    for index in range(2 * PATIENCE):
        if index % 6 == 0:
            rig.submit(f"small {index}", [2, 3], 12, client=client.format(index))
        rig.advance(1)
        if large.finish_reason:
            break
    assert large.finish_reason and index > PATIENCE / 2, "it was passed, but not for ever"
    rig.finish()


def test_a_request_that_needs_the_whole_pool_does_not_wait_out_an_earlier_batch():
    rig = Rig(num_pages=30)
    submit_batch(rig, "batch", 300, max_tokens=10)
    rig.advance(3)
    assert steps_to_first_token(rig, rig.submit("large", [1] * 116, 4)) < 1.5 * PATIENCE
    abandon(rig, "large")


@pytest.mark.parametrize("num_clients", [2, 5, 24])
def test_clients_that_overflow_the_pool_compute_little_twice(num_clients, monkeypatch):
    """Sizes are a tenth of real ones, and so are the limits."""
    for name, value in {"_FREE_TOKENS": 50, "_TINY_TOKENS": 12, "PATIENCE": 25, "TURN": 6}.items():
        monkeypatch.setattr(f"scheduler.batch.{name}", value)
    draw, rig = random.Random(0), Rig(num_pages=200, chunk_size=64, max_batch_size=16)
    for index in range(24):
        rig.submit(
            str(index), [index] * draw.randint(5, 300), draw.randint(2, 60), client=f"{index % num_clients}/{index}"
        )
    rig.finish()
    needed = sum(len(submit.prompt) + submit.max_tokens for submit in rig.submits.values())
    assert tokens_by_initial(rig.steps).total() < 1.15 * needed


def test_requests_that_seem_to_fit_by_sharing_a_reply_do_not_preempt_each_other_for_ever():
    """Each resumes from the snapshot at the end of its prompt, and so computes its own copy of the rest."""
    rig = Rig(num_pages=16, chunk_size=5, max_batch_size=3, states=2)
    rig.submit("a", [1] * 50, 14)
    rig.submit("b", [1] * 46, 18)
    rig.advance(29)
    rig.submit("urgent", [2], 4, priority=-1)
    rig.finish()
    assert rig.scheduler.num_preemptions < 8


def test_lower_priorities_start_sooner():
    rig = Rig(max_batch_size=1)
    for priority in (3, -5, 0, 2**63 - 1, -1):
        rig.submit(str(priority), [1, 2], 3, priority=priority)
    rig.finish()
    assert [int(each.request_id) for step in rig.steps for each in step.admitted] == [-5, -1, 0, 3, 2**63 - 1]


def test_an_urgent_request_takes_the_place_of_the_least_urgent():
    rig = Rig(num_pages=200)
    for name, priority in zip("abcd", (0, 5, 1, 0), strict=True):
        rig.submit(name, [1, 2], 20, priority=priority)
    rig.advance(2)
    assert steps_to_first_token(rig, rig.submit("urgent", [9, 9], 2, priority=-1)) <= PROMPTLY
    rig.finish()
    assert [len(rig.admissions_of(name)) for name in "abcd"] == [1, 2, 1, 1]


def test_a_low_priority_does_not_starve():
    rig = Rig(num_pages=200, max_batch_size=2)
    submit_batch(rig, "urgent {}", 4, max_tokens=8)
    low = rig.submit("low", [9, 9], 4, priority=9)
    for _ in range(2 * PATIENCE):
        if rig.scheduler.num_waiting < 4:
            submit_batch(rig, "urgent", 4, max_tokens=8)
        rig.advance(1)
    assert low.finish_reason
    abandon(rig)


def test_equals_take_turns_at_a_single_place():
    rig = Rig(num_pages=400, max_batch_size=1)
    first = rig.submit("first", [1, 2], 500)
    rig.advance(40)
    second = rig.submit("second", [3, 4], 500)
    assert steps_to_first_token(rig, second) <= PROMPTLY
    rig.advance(PATIENCE + 40)
    assert len(first.tokens) > 50 and not second.finish_reason
    assert rig.scheduler.num_preemptions == 2
    abandon(rig)


def test_a_crowd_of_equals_runs_in_order_of_arrival():
    rig = Rig(num_pages=200, max_batch_size=2)
    submit_batch(rig, "crowd {}", 30, max_tokens=40)
    rig.advance(2 * PATIENCE - 100)
    admitted = [each.request_id for step in rig.steps for each in step.admitted]
    assert admitted == list(rig.submits)[: len(admitted)] and rig.scheduler.num_preemptions == 0
    abandon(rig)


def random_client(draw, index):
    return draw.choice([f"{index}", f"a/{index}", "a/batch", f"b/ann/{index}", "b/bob/batch", f"c/{index // 5}"])


@pytest.mark.parametrize("seed", range(30))
def test_nobody_starves_in_traffic_that_never_lets_up(seed):
    """Whatever came first ends, though later requests are more urgent or smaller, and there are always some waiting."""
    draw = random.Random(seed)
    with impatient():
        rig = Rig(num_pages=12, max_batch_size=draw.randint(1, 4), chunk_size=draw.randint(4, 8))
        first = [
            rig.submit(
                f"first {index}",
                [index] * draw.randint(1, 40),
                8,
                client=random_client(draw, index),
                priority=draw.randint(0, 2),
            )
            for index in range(4)
        ]
        for index in range(4, 1000):
            if rig.scheduler.num_waiting < 8:
                prompt, client = [draw.randrange(9)] * draw.randint(1, 9), random_client(draw, index)
                rig.submit(str(index), prompt, draw.randint(1, 9), client=client, priority=draw.randint(-2, 0))
            rig.advance(1)
            if all(reply.finish_reason for reply in first):
                break
        assert all(reply.finish_reason for reply in first)
        rig.finish()


@pytest.mark.parametrize("seed", range(20))
def test_no_client_waits_while_another_has_two_places_more(seed):
    draw = random.Random(seed)
    rig = Rig(num_pages=200, max_batch_size=draw.randint(2, 8))
    for index in range(12):
        client = draw.choice("abc")
        submit_batch(rig, f"{client}/{index}", draw.randint(1, 6), max_tokens=draw.randint(5, 20))
        rig.advance(3)
        while rig.in_flight:
            rig.complete()
        rig.send()
        places = Counter(request.id[0] for request in rig.scheduler._running)
        wanted = Counter(name[0] for name, reply in rig.replies.items() if not reply.finish_reason)
        assert all(max(places.values()) <= places[each] + 1 for each in wanted - places)
    rig.finish()


def test_every_request_of_a_large_batch_may_have_its_own_priority():
    """As when clients send a deadline for one."""
    rig = Rig(num_pages=2048, max_batch_size=1024, chunk_size=4096)
    for index in range(1024):
        rig.submit(str(index), [1, 2], 1, priority=index)
    rig.finish()
