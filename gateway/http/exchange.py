"""What a dialect provides for one request and its reply."""

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Any, ClassVar

from pydantic import BaseModel

from gateway.errors import ApiError
from gateway.events import Block, CallStart, Choice, Event, Finish, Reply, Usage
from gateway.generation.job import Job
from gateway.json_encoding import Framer, Json, to_json
from gateway.request import Caller, GenerationRequest
from ktcore.settings import Settings


class Exchange(ABC):
    schema: ClassVar[type[BaseModel]]
    stream_media_type = "text/event-stream; charset=utf-8"
    streams_overflow = False  # a stream's prompt that is too long is told by `failure`, not by a 400

    num_recalled_bytes = 0  # of what `recall` has added

    request: GenerationRequest
    id: str
    streamed: bool

    @abstractmethod
    def __init__(self, fields: Json, model_name: str, reads_images: bool = False) -> None:
        """Translate a request body, or raise `ApiError`."""

    def adapt(self, caller: Caller, settings: Settings) -> None:
        """Suit the reply's form to the client that will read it."""
        return

    async def recall(self) -> None:
        """Complete `request` from what the server has stored."""
        return

    def prepared(self, jobs: Sequence[Job]) -> None:
        """Take note of the choices that will run, for a dialect that reports on each."""
        return

    def recording(self, events: AsyncIterator[Event]) -> AsyncIterator[Event]:
        """The same events. A dialect that stores its reply does so before it lets the last one through."""
        return events

    @abstractmethod
    def whole(self, reply: Reply) -> Json | list[Json]:
        """The body of a plain reply. Its arrays of scores are iterators, for `json_pieces`."""

    def opening(self, num_prompt_tokens: int) -> str:
        """What a stream starts with."""
        return ""

    @abstractmethod
    def frames(self, event: Event) -> str:
        """What a stream says for one event."""

    @abstractmethod
    def keep_alive(self) -> str:
        """What a stream says when it has nothing to say."""

    @abstractmethod
    def failure(self, error: ApiError) -> str:
        """What a stream that failed ends with."""


class BlockExchange(Exchange):
    """A dialect with one choice, whose stream opens and closes each block of it in turn."""

    _choice: Choice
    _extend: Framer  # for the open block

    def frames(self, event: Event) -> str:
        if isinstance(event, Usage):
            return self._ending(event)
        blocks = self._choice.blocks
        last = len(blocks) - 1
        self._choice.add(event)
        is_new = len(blocks) > last + 1
        frames = self._close(last, blocks[last]) if (is_new or isinstance(event, Finish)) and last >= 0 else ""
        if is_new:
            frames += self._open(last + 1, blocks[-1])
            self._extend = self._extender(last + 1, blocks[-1])
        if isinstance(event, (CallStart, Finish)) or not event.text:
            return frames
        return frames + self._extend(event.text)

    @abstractmethod
    def _open(self, index: int, block: Block) -> str: ...

    @abstractmethod
    def _extender(self, index: int, block: Block) -> Framer: ...

    @abstractmethod
    def _close(self, index: int, block: Block) -> str: ...

    @abstractmethod
    def _ending(self, usage: Usage) -> str: ...


def named_event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\ndata: {to_json({'type': kind, **fields})}\n\n"


def arguments_object(call: Block) -> Json:
    """For dialects that carry arguments as an object. Broken ones are kept, in a form that no tool accepts."""
    try:
        arguments = json.loads(call.text)
        to_json(arguments)  # Python reads numbers that JSON cannot hold
    except (ValueError, RecursionError):
        arguments = None
    return arguments if isinstance(arguments, dict) else {"invalid_json": call.text}
