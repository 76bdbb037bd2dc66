"""The counts and times of one choice, from which the metrics and the request log are made."""

from dataclasses import dataclass, field

from ktcore.messages import Start, Submit


@dataclass(eq=False, slots=True)
class ChoiceStats:
    """Its times are by `time.monotonic`, and are those at which the gateway heard."""

    submit: Submit
    arrived_at: float  # of the HTTP request
    submitted_at: float
    output: list[int] = field(default_factory=list)
    # These four mean something only once it has started.
    start: Start | None = None
    num_cached_tokens: int = 0
    first_token_at: float = 0.0
    last_token_at: float = 0.0

    @property
    def admitted_at(self) -> float:
        return self.submitted_at + (self.start.queue_seconds if self.start else 0.0)
