"""What the gateway remembers of an open request: enough to carry on with it on any scheduler."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from gateway.errors import ApiError
from ktcore.messages import RequestUpdate, Start, Submit


@dataclass(eq=False, slots=True)
class Submission:
    """One choice. Its times are by `time.monotonic`, and are those at which the gateway heard."""

    inbox: "Inbox"
    index: int
    submit: Submit
    submitted_at: float
    output: list[int] = field(default_factory=list)
    wire_id: str | None = None  # what a scheduler knows it by, while one does
    num_attempts: int = 0
    num_losses: int = 0  # schedulers that died holding it, since it last advanced
    is_over: bool = False  # no more updates are wanted, or none will come
    # These four mean something only once it has started.
    start: Start | None = None
    num_cached_tokens: int = 0
    first_token_at: float = 0.0
    last_token_at: float = 0.0

    @property
    def admitted_at(self) -> float:
        return self.submitted_at + (self.start.queue_seconds if self.start else 0.0)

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

    def __init__(self, submits: Sequence[Submit], arrived: float) -> None:
        now = time.monotonic()
        self.arrived = arrived
        self.submissions = [Submission(self, index, submit, now) for index, submit in enumerate(submits)]
        self.unread = asyncio.Queue[tuple[int, RequestUpdate] | ApiError]()
        self.num_unread_prompt_scores = 0
        self.is_paused = False  # until its client has caught up
        self.deadline: asyncio.TimerHandle | None = None  # set during an outage

    def clear_deadline(self) -> None:
        if self.deadline is not None:
            self.deadline.cancel()
            self.deadline = None
