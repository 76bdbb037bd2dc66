"""Keeps the open requests running on whichever scheduler there is, with no token lost or repeated."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from gateway.errors import ApiError
from gateway.link.row_feed import RowFeed
from gateway.link.submission import Inbox, Submission
from gateway.observability.metrics import Metrics
from ktcore.messages import Cancel, Message, RequestUpdate, RowsWanted

# Updates that a client may leave unread, beyond what its socket holds, before its generation is paused.
MAX_BACKLOG = 2048
MAX_UNREAD_PROMPT_SCORES = 2**16  # the same for prompts' scores, of which one update has a whole prompt's
# Encoding this many takes some milliseconds, and a long prompt is encoded again for each of its choices.
_PROMPT_TOKENS_PER_TURN = 2**18
# The scheduler hashes each prompt as it arrives, and runs no step meanwhile. So beyond this many tokens of prompts that
# have yet to be answered, a request's other choices wait here.
MAX_QUEUED_TOKENS = 2**21
# Each new scheduler is sent the open requests again. If one of them is what kills it, this ends the loop.
MAX_LOST_SCHEDULERS = 3


def generation_failed(cause: str | None) -> ApiError:
    return ApiError(500, f"Generation failed: {cause}", code="generation_failed")


class Dispatcher:
    """A choice that is not over is sent, held for sending, or paused. Requests take turns to send."""

    def __init__(self, send: Callable[[Message], bool], metrics: Metrics) -> None:
        self._send = send
        self._metrics = metrics
        self._sent: dict[str, Submission] = {}
        self._held: dict[Inbox, dict[Submission, None]] = {}  # each is an ordered set, and none is empty
        self.inboxes: dict[Inbox, None] = {}  # an ordered set
        self._may_send = False
        self._is_resting = False  # from sending, until the event loop has gone round
        self.num_open = 0

    @property
    def num_held(self) -> int:
        return sum(map(len, self._held.values()))

    def start_sending(self) -> None:
        self._may_send = True
        self._send_held()

    def stop_sending(self) -> None:
        self._may_send = False

    def open(self, inbox: Inbox) -> None:
        self.inboxes[inbox] = None
        self.num_open += len(inbox.submissions)
        self._hold(inbox)
        self._send_held()

    def close(self, inbox: Inbox) -> None:
        del self.inboxes[inbox]
        self.num_open -= len(inbox.submissions)
        inbox.clear_deadline()
        self.end(*inbox.submissions)
        inbox.submissions = []  # they point back at it, and the cycle would keep every token until a full collection

    def end(self, *submissions: Submission) -> None:
        for submission in submissions:
            submission.is_over = True
            self._withdraw(submission)
        self._send_held()

    def fail(self, inbox: Inbox, error: ApiError) -> None:
        inbox.unread.put_nowait(error)
        self.end(*inbox.submissions)

    async def read(self, inbox: Inbox) -> tuple[int, RequestUpdate]:
        """The next update, after the index of its choice."""
        if inbox.is_paused and inbox.unread.empty():
            inbox.is_paused = False
            self._hold(inbox)
            self._send_held()
        news = await inbox.unread.get()
        if isinstance(news, ApiError):
            raise news
        inbox.num_unread_prompt_scores -= len(news[1].prompt_scores)
        return news

    def deliver(self, updates: list[RequestUpdate]) -> None:
        now, num_tokens = time.monotonic(), 0
        for update in updates:
            if (submission := self._sent.get(update.request_id)) is not None:
                num_tokens += len(update.tokens)
                self._deliver(submission, update, now)
        self._metrics.generation_tokens.inc(num_tokens)
        self._send_held()

    def supply(self, wanted: RowsWanted) -> None:
        if (submission := self._sent.get(wanted.request_id)) is None:
            return
        if not wanted.count:
            submission.stop_feeding()
            return
        if submission.feed is None:
            assert submission.row_source
            inbox, spans = submission.inbox, submission.submit.images
            submission.feed = RowFeed(spans, submission.row_source, inbox.images, self._send, partial(self.fail, inbox))
        submission.feed.ask(wanted)

    def recall(self) -> None:
        """Take everything back from the scheduler, and hold it in order of arrival."""
        self.stop_sending()
        for inbox in self.inboxes:
            for submission in inbox.submissions:
                self._withdraw(submission)
            self._hold(inbox)

    def lose_scheduler(self) -> None:
        lost, self._sent = self._sent, {}
        for submission in lost.values():
            submission.wire_id = None
            submission.num_losses += 1
        self.recall()
        for submission in lost.values():
            if submission.num_losses == MAX_LOST_SCHEDULERS and not submission.is_over:
                cause = f"the scheduler died {MAX_LOST_SCHEDULERS} times while this request made no progress"
                self.fail(submission.inbox, generation_failed(cause))

    def _deliver(self, submission: Submission, update: RequestUpdate, now: float) -> None:
        inbox = submission.inbox
        if submission.num_queued_tokens:
            submission.count_as_queued(0)
        # Its prompt has been read. But if it has been preempted since, its new requests for rows came before this news.
        if submission.feed and (submission.feed.is_idle or update.finish_reason):
            submission.stop_feeding()
        if update.finish_reason is not None:
            del self._sent[update.request_id]
            submission.wire_id, submission.is_over = None, True
            if update.finish_reason == "error":
                self.fail(inbox, generation_failed(update.error))
                return
        if submission.start is None:
            submission.advance(update, now)
            self._metrics.record_start(submission)
        else:
            self._metrics.inter_token_latency.observe(now - submission.last_token_at)
            submission.advance(update, now)
        inbox.unread.put_nowait((submission.index, update))
        if inbox.unread.qsize() >= MAX_BACKLOG or inbox.num_unread_prompt_scores >= MAX_UNREAD_PROMPT_SCORES:
            self._pause(inbox)
        inbox.num_unread_prompt_scores += len(update.prompt_scores)

    def _pause(self, inbox: Inbox) -> None:
        inbox.is_paused = True
        self._metrics.pauses.inc()
        for submission in inbox.submissions:
            self._withdraw(submission)

    def _hold(self, inbox: Inbox) -> None:
        if not inbox.is_paused and (held := [each for each in inbox.submissions if not each.is_over]):
            self._held[inbox] = dict.fromkeys(held)

    def _unhold(self, submission: Submission) -> None:
        if held := self._held.get(submission.inbox):
            held.pop(submission, None)
            if not held:
                del self._held[submission.inbox]

    def _withdraw(self, submission: Submission) -> None:
        self._unhold(submission)
        submission.count_as_queued(0)
        submission.stop_feeding()
        if submission.wire_id is not None:
            del self._sent[submission.wire_id]
            self._send(Cancel(submission.wire_id))
            submission.wire_id = None

    def _send_held(self) -> None:
        num_tokens = 0
        while self._may_send and not self._is_resting and (inbox := self._next_to_send()):
            if num_tokens >= _PROMPT_TOKENS_PER_TURN:
                self._is_resting = True
                asyncio.get_running_loop().call_soon(self._end_rest, inbox)
                return
            submission = next(iter(self._held[inbox]))
            submit = submission.next_attempt()
            if not self._send(submit):
                return  # the scheduler is gone, and the link is about to say so
            self._unhold(submission)
            submission.wire_id = submit.request_id
            submission.count_as_queued(len(submit.prompt))
            self._sent[submit.request_id] = submission
            num_tokens += len(submit.prompt)

    def _next_to_send(self) -> Inbox | None:
        return next((inbox for inbox in self._held if inbox.num_queued_tokens < MAX_QUEUED_TOKENS), None)

    def _end_rest(self, interrupted: Inbox) -> None:
        if interrupted in self._held:
            self._held[interrupted] = self._held.pop(interrupted)  # behind the others
        self._is_resting = False
        self._send_held()
