"""What the gateway remembers of an open request: enough to carry on with it on any scheduler."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from gateway.errors import ApiError
from gateway.link.row_feed import RowFeed, RowSource, SharedImages
from gateway.observability.stats import ChoiceStats
from ktcore.messages import RequestUpdate, Start, Submit


@dataclass(eq=False, slots=True, kw_only=True)
class Submission(ChoiceStats):
    """One choice of an open request, with its output so far and its place on the current scheduler."""

    inbox: "Inbox"
    index: int
    wire_id: str | None = None  # what a scheduler knows it by, while one does
    num_attempts: int = 0
    num_queued_tokens: int = 0  # its prompt's, from when it is sent until the first news of it
    num_losses: int = 0  # schedulers that died holding it, since it last advanced
    is_over: bool = False  # no more updates are wanted, or none will come
    row_source: RowSource | None = None
    feed: RowFeed | None = None  # from when the scheduler asks for rows until it has no more use for them

    def next_attempt(self) -> Submit:
        """Each attempt has its own id, since an earlier one may still be running, or its updates on their way."""
        self.num_attempts += 1
        if self.num_attempts == 1:
            return self.submit
        return replace(
            self.submit,
            request_id=f"{self.submit.request_id}.{self.num_attempts}",
            output=list(self.output),
            score_prompt=self.submit.score_prompt and self.start is None,
        )

    def count_as_queued(self, num_tokens: int) -> None:
        self.inbox.num_queued_tokens += num_tokens - self.num_queued_tokens
        self.num_queued_tokens = num_tokens

    def stop_feeding(self) -> None:
        if self.feed:
            self.feed.close()
            self.feed = None

    def advance(self, update: RequestUpdate, now: float) -> None:
        if self.start is None:
            self.start = update.start or Start(queue_seconds=0.0)
            self.num_cached_tokens = update.num_cached_tokens
            self.first_token_at = now
        self.last_token_at = now
        self.output += update.tokens
        self.num_losses = 0


class Inbox:
    """One request's choices, and the news of them that its client has yet to read. Nothing follows an error."""

    def __init__(self, submits: Sequence[Submit], arrived: float, row_sources: Sequence[RowSource | None] = ()) -> None:
        now = time.monotonic()
        self.submissions = [
            Submission(submit, arrived, now, inbox=self, index=index, row_source=source)
            for index, (submit, source) in enumerate(zip_longest(submits, row_sources))
        ]
        self.images = SharedImages()
        self.unread = asyncio.Queue[tuple[int, RequestUpdate] | ApiError]()
        self.num_unread_prompt_scores = 0
        self.num_queued_tokens = 0  # over its choices
        self.is_paused = False  # until its client has caught up
        self.deadline: asyncio.TimerHandle | None = None  # set during an outage

    def clear_deadline(self) -> None:
        if self.deadline is not None:
            self.deadline.cancel()
            self.deadline = None
