"""A real scheduler joined to a model engine, with time under the test's control."""

from collections import deque
from contextlib import ExitStack
from unittest import mock

from ktcore.messages import ImageRows
from scheduler.failover import EngineFailover
from scheduler.request import Request
from tests.scheduler.model_engine import ModelEngine, Reply, engine_ready, image_rows, solo_reply, submission


def impatient():
    """Until it is closed, ageing and turns take so few steps that tiny requests meet them."""
    stack = ExitStack()
    steps = {"PATIENCE": 6, "TURN": 2, "_STEPS_BETWEEN_LOOKS": 2, "_STEPS_BETWEEN_SEARCHES": 2}
    stack.enter_context(mock.patch.multiple("scheduler.batch", **steps))
    stack.enter_context(mock.patch("scheduler.claims._SHORTEST_RUN", 2))
    return stack


class Rig:
    def __init__(self, late_masks=0.0, **limits):
        self.requests = EngineFailover()
        self.tiers = {}
        self.steps = []
        self.submits = {}
        self.replies = {}
        self.asked = []  # all that the gateway has been asked for
        self.unanswered = deque()
        self._late_masks = late_masks
        self._limits = limits
        self.restart_engine()

    @property
    def scheduler(self):
        return self.requests.scheduler

    @property
    def is_busy(self):
        return bool(self.in_flight or self.engine.fetches)

    def new_engine(self, ready):
        return ModelEngine(ready, self.tiers, self._late_masks)

    def restart_engine(self, **changes):
        self.engine = self.new_engine(engine_ready(**self._limits | changes))
        self.in_flight = deque()
        self._deliver(self.requests.lose_engine() + self.requests.gain_engine(self.engine.ready))

    def _deliver(self, updates):
        for update in updates:
            self.replies[update.request_id].add(update)

    def submit(self, request_id, *args, **options):
        self.submits[request_id] = submission(request_id, *args, **options)
        self.replies[request_id] = Reply()
        assert self.requests.submit(Request(self.submits[request_id])) is None
        return self.replies[request_id]

    def cancel(self, request_id):
        """Any later update for the request is a KeyError."""
        self.scheduler.cancel(request_id)
        del self.replies[request_id]

    def send(self):
        while step := self.scheduler.next_step():
            self.steps.append(step)
            self.in_flight.append(step)
            assert len(self.in_flight) <= 2
        for wanted in self.scheduler.ask_for_rows():
            self.asked.append(wanted)
            if wanted.count:  # answers to what is taken back may be on their way already
                self.unanswered.append(wanted)

    def answer(self, request_id=None):
        """The oldest of the open requests for rows, or of one request's."""
        wanted = next(each for each in self.unanswered if request_id in (None, each.request_id))
        self.unanswered.remove(wanted)
        rows = image_rows(self.submits[wanted.request_id].images)
        values = b"".join(rows[wanted.start + index] for index in range(wanted.count))
        self._deliver(self.scheduler.receive_rows(ImageRows(wanted.request_id, wanted.start, wanted.count, values)))

    def positions_asked_by(self, request_id):
        asked = [each for each in self.asked if each.request_id == request_id]
        return [each.start + index for each in asked for index in range(each.count)]

    def complete(self):
        """The next step, or with none a fetch."""
        if self.in_flight:
            self._deliver(self.scheduler.complete(self.engine.run(self.in_flight.popleft())))
            self.scheduler.audit()
        else:
            self.complete_fetch()

    def complete_fetch(self):
        self.scheduler.complete_fetch(self.engine.fetch())
        self.scheduler.audit()

    def advance(self, num_steps):
        for _ in range(num_steps):
            self.send()
            self.complete()
        self.send()

    def finish(self):
        """Run until idle, and check that nothing is left behind and that every reply is its solo run's."""
        self.send()
        for _ in range(5000):
            while self.unanswered:
                self.answer()
                self.send()
            if not self.is_busy:
                break
            self.advance(1)
        assert (self.scheduler.num_running, self.scheduler.num_waiting, self.scheduler.kv_usage) == (0, 0, 0)
        assert not self.is_busy and not self.engine.sequences
        for request_id, reply in self.replies.items():
            assert reply.error or reply == solo_reply(self.submits[request_id])

    def chunks_of(self, request_id):
        return [chunk for step in self.steps for chunk in step.chunks if chunk.request_id == request_id]

    def admissions_of(self, request_id):
        return [entry for step in self.steps for entry in step.admitted if entry.request_id == request_id]
