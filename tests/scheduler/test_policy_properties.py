"""Random traffic on a small pool. The model engine and the rig check pages and replies at every step."""

from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.scheduler.model_engine import ROW_BYTES, image, solo_reply
from tests.scheduler.rig import Rig, impatient

POOL_TOKENS = 24
BUFFERED_ROWS, SLICE_ROWS, LONGEST_SPAN = 6, 2, 7
LONGEST_WAIT = 80  # steps: another's turn, the patience after it, and a prompt read a token at a time

# Few stems, so that prompts often share a prefix.
prompts = st.builds(
    lambda stem, length, tail: [stem] * length + tail,
    st.integers(0, 2),
    st.integers(1, 14),
    st.lists(st.integers(0, 1), max_size=2),
)
requests = st.fixed_dictionaries(
    {
        "prompt": prompts,
        "max_tokens": st.sampled_from([POOL_TOKENS, 12, 4, 1, 0]),
        "stop_tokens": st.sampled_from([(), range(8)]),
        "score_prompt": st.booleans(),
        "seed": st.integers(0, 1),
        "client": st.sampled_from(["", "a/1", "a/2", "a/ann/3", "a/ann/4", "b/5"]),
        "priority": st.sampled_from([0, 0, 0, -1, 1]),
    }
)
# For each image: the tokens before it, its length, and its name. Few of each, so that prompts differ in an image alone.
layouts = st.lists(
    st.tuples(st.sampled_from([0, 3]), st.sampled_from([LONGEST_SPAN, 2]), st.sampled_from(["cat", "dog"])), max_size=3
)


class SchedulerMachine(RuleBasedStateMachine):
    rig = None
    short_period = mock.patch("kvpool.checkpoints.REPLY_PERIOD", 4)  # so that these replies have checkpoints
    short_leases = mock.patch("kvpool.elastic.LEASE_STEPS", 12)

    @initialize(
        page_size=st.sampled_from([1, 2, 4]),
        batch=st.sampled_from([4, 3, 2, 1]),
        spare=st.integers(0, 9),
        features=st.fixed_dictionaries(
            {},
            optional={
                "has_tiers": st.just(True),
                "max_draft": st.just(3),
                "late_masks": st.just(0.3),
                "windows": st.sampled_from([(5,), (1, 9)]),
                "states": st.sampled_from([1, 4]),
                "num_snapshots": st.sampled_from([0, 1, 5]),
                "num_reserved_pages": st.sampled_from([0, 2, 5]),
                "min_streamed_tokens": st.just(5),
                "needs_whole_spans": st.just(True),
            },
        ),
    )
    def start(self, page_size, batch, spare, features):
        self.short_period.start()
        self.short_leases.start()
        self.impatience = impatient()
        sizes = {"num_pages": POOL_TOKENS // page_size, "max_batch_size": batch, "chunk_size": batch + spare}
        self.rig = Rig(page_size=page_size, **sizes, **features)
        self.is_plain = not features  # otherwise the oldest may wait for a fetch, unused positions or suspects
        self.oldest = None
        self.num_steps_passed_over = 0

    def open_requests(self):
        return [request_id for request_id, reply in self.rig.replies.items() if reply.finish_reason is None]

    @rule(batch=st.lists(requests, min_size=1, max_size=3))
    def submit(self, batch):
        for request in batch:
            max_tokens = min(request["max_tokens"], POOL_TOKENS - len(request["prompt"]))
            self.rig.submit(str(len(self.rig.submits)), **request | {"max_tokens": max_tokens}, num_logprobs=0)

    @precondition(lambda self: self.open_requests())
    @rule(choice=st.integers(0, 5))
    def cancel(self, choice):
        candidates = self.open_requests()
        self.rig.cancel(candidates[choice % len(candidates)])

    @precondition(lambda self: self.rig.engine.sequences)
    @rule(choice=st.integers(0, 3))
    def fail(self, choice):
        candidates = list(self.rig.engine.sequences.values())
        candidates[choice % len(candidates)].has_failed = True

    @rule(num_steps=st.integers(0, 12))
    def run(self, num_steps):
        self.send()
        for _ in range(num_steps):
            if self.rig.is_busy:
                self.rig.complete()
                self.send()

    @precondition(lambda self: self.rig.in_flight)
    @rule()
    def complete_without_sending(self):
        self.rig.complete()

    @precondition(lambda self: self.rig.engine.fetches)
    @rule()
    def complete_a_fetch_between_steps(self):
        self.rig.complete_fetch()

    @precondition(lambda self: self.rig.tiers)
    @rule(choice=st.integers(0, 9))
    def lose_a_saved_page_or_snapshot(self, choice):
        del self.rig.tiers[list(self.rig.tiers)[choice % len(self.rig.tiers)]]

    @precondition(lambda self: not self.is_plain)
    @rule()
    def crash(self):
        self.rig.restart_engine()

    def send(self):
        num_sent = len(self.rig.steps)
        self.rig.send()
        open_requests = self.open_requests()
        assert self.rig.is_busy or self.rig.unanswered or not open_requests, "the engine is idle while a request waits"
        for step in self.rig.steps[num_sent:]:
            served = [chunk.request_id for chunk in step.chunks]
            assert set(served) <= set(open_requests), "work was scheduled for nobody"
            if open_requests and self.is_plain:
                self.check_the_oldest_advances(open_requests[0])

    def check_the_oldest_advances(self, oldest):
        """With this, no request starves whatever arrives later: each is the oldest in its turn."""
        progress = (oldest, len(self.rig.replies[oldest].tokens))
        if progress != self.oldest:
            self.oldest, self.num_steps_passed_over = progress, 0
        self.num_steps_passed_over += 1
        assert self.num_steps_passed_over <= LONGEST_WAIT

    def check_the_pool_comes_back_down(self):
        """Requests that fill no page outlast every lease. At most the page that they use may be an unreserved one."""
        if (reserved := self.rig.engine.ready.num_reserved_pages) is None or self.rig.engine.ready.page_size == 1:
            return
        for index in range(8):
            self.rig.submit(f"short {index}", [3], max_tokens=1)
            self.rig.finish()
        assert self.rig.engine.num_used_pages <= max(reserved, 1)

    @invariant()
    def the_books_balance(self):
        self.rig.scheduler.audit()
        assert self.rig.scheduler.num_running + self.rig.scheduler.num_waiting == len(self.open_requests())

    def teardown(self):
        if self.rig is None:
            return
        try:
            self.rig.finish()
            self.check_the_pool_comes_back_down()
        finally:
            self.short_period.stop()
            self.short_leases.stop()
            self.impatience.close()
        for request_id, submit in self.rig.submits.items():
            last_position = len(submit.prompt) + max(submit.max_tokens - 1, 0)
            assert all(
                chunk.start + chunk.count + chunk.num_lookahead_slots <= last_position
                for chunk in self.rig.chunks_of(request_id)
            )
        for request_id, reply in self.rig.replies.items():
            assert reply.tokens == solo_reply(self.rig.submits[request_id]).tokens[: len(reply.tokens)]


class ImageMachine(SchedulerMachine):
    """Rows come late, in small slices, and also for requests that have since been preempted or have ended."""

    def __init__(self):
        super().__init__()
        sizes = {"MAX_BUFFERED_BYTES": BUFFERED_ROWS * ROW_BYTES, "SLICE_BYTES": SLICE_ROWS * ROW_BYTES}
        self.small_buffers = mock.patch.multiple("scheduler.image_rows", **sizes)
        self.small_buffers.start()

    @rule(batch=st.lists(st.tuples(requests, layouts), min_size=1, max_size=3))
    def submit(self, batch):
        ready = self.rig.engine.ready
        for request, layout in batch:
            spans, end, prompt_length = [], 0, len(request["prompt"])
            for gap, length, name in layout:
                length = min(length, prompt_length - end - gap, ready.chunk_size if ready.needs_whole_spans else length)
                if length > 0:
                    spans.append(image(end + gap, length, name))
                    end = spans[-1].end
            super().submit([request | {"images": spans}])

    @precondition(lambda self: self.rig.unanswered)
    @rule(choice=st.integers(0, 5), count=st.integers(1, 8))
    def answer(self, choice, count):
        for _ in range(min(count, len(self.rig.unanswered))):
            self.rig.answer(self.rig.unanswered[choice % len(self.rig.unanswered)].request_id)
            self.send()

    def check_the_oldest_advances(self, oldest):
        if self.rig.unanswered:
            self.oldest = None  # the wait may be the gateway's
        super().check_the_oldest_advances(oldest)

    @invariant()
    def the_rows_are_bounded(self):
        ready, supply = self.rig.engine.ready, self.rig.scheduler._rows
        num_rows = sum(each.count for buffer in supply.buffers for each in (*buffer.held, *buffer.asked))
        assert num_rows == supply._num_rows
        assert num_rows <= BUFFERED_ROWS + ready.max_batch_size * (
            LONGEST_SPAN if ready.needs_whole_spans else SLICE_ROWS
        )

    def teardown(self):
        try:
            super().teardown()
        finally:
            self.small_buffers.stop()


SEEDED = settings(stateful_step_count=25, derandomize=True, deadline=None, database=None)
TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(SEEDED, max_examples=300)
TestSchedulerWithImages = ImageMachine.TestCase
TestSchedulerWithImages.settings = settings(SEEDED, max_examples=100)
