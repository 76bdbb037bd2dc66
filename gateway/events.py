"""The one stream of events that every dialect is translated from.

Each choice has any `Reasoning`, then any mix of `Text` and tool calls, and then a `Finish`. Only gpt-oss may
reason again after text. A call's `CallArguments` directly follow its `CallStart`. `Usage` comes last, once.
A stream that fails raises `ApiError` in place of its remaining events.
"""

import math
import time
from array import array
from collections.abc import AsyncIterable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from gateway.errors import bad_field
from gateway.limits import MAX_HELD_LOGPROBS

StopReason = Literal["stop", "length", "tool_calls"]  # after "length", the last call may be incomplete


@dataclass(slots=True)  # not frozen, which would triple the time to make one
class Candidate:
    token: int
    spelling: bytes
    logprob: float


@dataclass(frozen=True, slots=True)
class ScoredToken:
    token: int
    spelling: bytes
    offset: int  # in characters, from the start of the choice's text
    logprob: float | None  # None for a prompt's first token, which nothing predicts
    alternatives: Sequence[Candidate]


class Scores:
    """A choice's scored tokens, packed: 20 bytes for each log-probability, and no objects for the collector to walk.

    The first three arrays have an entry for each token, followed by one for each of its alternatives.
    """

    def __init__(self) -> None:
        self._tokens = array("i")
        self._control_patterns: list[bytes] = []  # shared with the vocabulary
        self._logprobs = array("d")  # NaN for None
        self._offsets = array("q")
        self._ends = array("q")  # of each token's entries

    def extend(self, scores: Iterable[ScoredToken]) -> None:
        for score in scores:
            own = Candidate(score.token, score.spelling, math.nan if score.logprob is None else score.logprob)
            entries = [own, *score.alternatives]
            self._tokens.fromlist([entry.token for entry in entries])
            self._control_patterns += [entry.spelling for entry in entries]
            self._logprobs.fromlist([entry.logprob for entry in entries])
            self._offsets.append(score.offset)
            self._ends.append(len(self._tokens))

    def __len__(self) -> int:
        return len(self._ends)

    def __iter__(self) -> Iterator[ScoredToken]:
        start = 0
        for offset, end in zip(self._offsets, self._ends, strict=True):
            own, *others = map(
                Candidate, self._tokens[start:end], self._control_patterns[start:end], self._logprobs[start:end]
            )
            yield ScoredToken(own.token, own.spelling, offset, None if math.isnan(own.logprob) else own.logprob, others)
            start = end


@dataclass(frozen=True, slots=True)
class Text:
    """`scores` cover every token of the reply, reasoning and calls too. So `text` may be empty, at any point."""

    choice: int
    text: str
    scores: Sequence[ScoredToken]


@dataclass(frozen=True, slots=True)
class Reasoning:
    choice: int
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    choice: int
    index: int  # among the choice's calls
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    """The pieces of a call join into a JSON object, whatever form the model writes its calls in."""

    choice: int
    index: int
    text: str


@dataclass(frozen=True, slots=True)
class Finish:
    choice: int
    reason: StopReason
    stop_string: str | None = None  # the one that ended it


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int  # each prompt counts once, however many choices it has
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int = 0  # among the completion tokens


ChoiceEvent = Text | Reasoning | CallStart | CallArguments | Finish
Event = ChoiceEvent | Usage


@dataclass(slots=True)
class Block:
    """An unbroken stretch of reasoning or of text, or one call with its arguments as the text."""

    kind: Literal["reasoning", "text", "call"]
    pieces: list[str] = field(default_factory=list)
    call_id: str = ""
    name: str = ""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass
class Choice:
    """What one choice's events add up to so far."""

    blocks: list[Block] = field(default_factory=list)
    scores: Scores = field(default_factory=Scores)
    reason: StopReason | None = None
    stop_string: str | None = None
    began: float | None = None  # when the first event came, by `time.monotonic`

    def add(self, event: ChoiceEvent) -> None:
        if self.began is None:
            self.began = time.monotonic()
        if isinstance(event, Text):
            self.scores.extend(event.scores)
            self._extend("text", event.text)
        elif isinstance(event, Reasoning):
            self._extend("reasoning", event.text)
        elif isinstance(event, CallArguments):
            self.blocks[-1].pieces.append(event.text)
        elif isinstance(event, CallStart):
            self.blocks.append(Block("call", call_id=event.id, name=event.name))
        else:
            self.reason, self.stop_string = event.reason, event.stop_string

    @property
    def text(self) -> str:
        return "".join(block.text for block in self.blocks if block.kind == "text")

    @property
    def reasoning(self) -> str:
        return "".join(block.text for block in self.blocks if block.kind == "reasoning")

    @property
    def calls(self) -> list[Block]:
        return [block for block in self.blocks if block.kind == "call"]

    def is_cut_off(self, block: Block) -> bool:
        return self.reason == "length" and block is self.blocks[-1]

    def _extend(self, kind: Literal["reasoning", "text"], text: str) -> None:
        if not text:
            return
        if not self.blocks or self.blocks[-1].kind != kind:
            self.blocks.append(Block(kind))
        self.blocks[-1].pieces.append(text)


@dataclass(frozen=True)
class Reply:
    choices: list[Choice]
    usage: Usage


async def collect(events: AsyncIterable[Event], num_choices: int) -> Reply:
    """A plain reply is the collected stream, so the two cannot differ."""
    choices = [Choice() for _ in range(num_choices)]
    num_logprobs = 0
    async for event in events:
        if isinstance(event, Usage):
            usage = event
            continue
        if isinstance(event, Text) and event.scores:
            num_logprobs += sum(1 + len(score.alternatives) for score in event.scores)
            if num_logprobs > MAX_HELD_LOGPROBS:
                problem = f"a reply that is not streamed may hold {MAX_HELD_LOGPROBS} log-probabilities"
                raise bad_field("logprobs", f"{problem}; stream it, or ask for fewer")
        choices[event.choice].add(event)
    return Reply(choices, usage)
