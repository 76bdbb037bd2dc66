"""A pool whose upper pages displace experts. The model engine spoils every page that a step gives up."""

import itertools

import pytest

from tests.scheduler.rig import Rig

PAGE, RESERVED, NUM_PAGES = 4, 8, 256


class Traffic(Rig):
    def __init__(self, reserved=RESERVED, **features):
        super().__init__(page_size=PAGE, num_pages=NUM_PAGES, chunk_size=64, num_reserved_pages=reserved, **features)
        self._numbers = itertools.count()

    def new_prompt(self, num_pages):
        """No other prompt starts as it does."""
        return [*divmod(next(self._numbers), 50), *[7] * (num_pages * PAGE - 2)]

    def ask(self, prompt, max_tokens=1):
        """How many of the prompt's pages were cached. One token follows it, so that all of them could be."""
        reply = self.submit(str(len(self.submits)), [*prompt, 1], max_tokens)
        self.finish()
        self.replies.clear()  # they have been checked
        return reply.num_cached_tokens // PAGE

    def ask_others(self, count, num_pages, prefix=()):
        for _ in range(count):
            self.ask([*prefix, *self.new_prompt(num_pages)])

    def count_used_pages(self):
        """What the next short request runs beside."""
        self.ask([])
        return self.engine.num_used_pages


def test_one_request_may_use_the_whole_pool():
    traffic = Traffic()
    traffic.ask(traffic.new_prompt(NUM_PAGES - 1), max_tokens=PAGE - 1)
    assert max(step.num_used_pages for step in traffic.steps) == NUM_PAGES


def test_the_pool_grows_only_as_tokens_arrive():
    traffic = Traffic()
    traffic.ask(traffic.new_prompt(40))
    assert [step.num_used_pages for step in traffic.steps] == [16, 32, 41, 40]


def test_short_requests_never_fill_the_pool():
    traffic = Traffic()
    traffic.ask_others(NUM_PAGES, 2)
    assert max(step.num_used_pages for step in traffic.steps) <= 8 * 2 + 3


def test_the_reserved_pages_keep_a_prefix_that_has_no_lease():
    traffic = Traffic(reserved=100)
    traffic.ask(old := traffic.new_prompt(2))
    traffic.ask_others(20, 4)
    assert traffic.ask(old) == 2


@pytest.mark.parametrize("features", [{}, {"states": 4, "windows": (5,)}], ids=["attention", "hybrid"])
def test_an_agent_keeps_its_prefix_across_side_requests_with_its_system_prompt(features):
    traffic = Traffic(**features)
    system = traffic.new_prompt(2)
    conversation = system + traffic.new_prompt(30)
    traffic.ask(conversation)
    for _ in range(3):
        traffic.ask_others(1, 1, system)  # whose own lease runs out long before the agent's
        traffic.ask_others(20, 3)
        conversation += traffic.new_prompt(2)
        assert traffic.ask(conversation) == len(conversation) // PAGE - 2


def test_five_conversations_that_take_turns_all_stay():
    traffic = Traffic()
    conversations = [traffic.new_prompt(30) for _ in range(5)]
    assert [traffic.ask(each) for each in conversations * 3] == [0] * 5 + [30] * 10


def test_a_full_pool_drops_short_requests_before_a_long_conversation():
    traffic = Traffic()
    traffic.ask(long := traffic.new_prompt(NUM_PAGES - 40))
    traffic.ask_others(60, 2)
    assert traffic.ask(long) == NUM_PAGES - 40


def test_the_questions_after_a_long_shared_prefix_do_not_pile_up():
    traffic = Traffic()
    document = traffic.new_prompt(40)
    traffic.ask_others(60, 1, document)
    assert traffic.count_used_pages() <= 40 + 8 + 1
    assert traffic.ask(document) == 40


@pytest.mark.parametrize("has_tiers", [False, True])
def test_the_conversation_that_follows_a_long_one_moves_down_with_its_prefix(has_tiers):
    traffic = Traffic(has_tiers=has_tiers)
    traffic.ask(traffic.new_prompt(30))
    traffic.ask(following := traffic.new_prompt(20))
    assert traffic.count_used_pages() >= 50
    for _ in range(8 * 30 // 2):
        traffic.tiers.clear()
        assert traffic.ask(following + traffic.new_prompt(1)) == 20
    assert traffic.count_used_pages() <= 20 + 8 + 1


def test_a_lease_ends_after_a_number_of_steps_however_long_its_sequence(monkeypatch):
    monkeypatch.setattr("kvpool.elastic.LEASE_STEPS", 60)
    traffic = Traffic()
    traffic.ask(long := traffic.new_prompt(100))
    traffic.ask([], max_tokens=20)
    assert traffic.count_used_pages() > 100
    traffic.ask([2], max_tokens=20)
    traffic.ask([3], max_tokens=20)
    assert traffic.count_used_pages() <= 16
    assert traffic.ask(long) < RESERVED


@pytest.mark.parametrize("reserved", [None, NUM_PAGES])
def test_with_every_page_reserved_nothing_is_evicted_early_or_moved(reserved):
    traffic = Traffic(reserved)
    traffic.ask(old := traffic.new_prompt(2))
    traffic.ask_others(50, 4)
    assert traffic.ask(old) == 2
    assert all(step.num_used_pages is None and not step.moves for step in traffic.steps)
