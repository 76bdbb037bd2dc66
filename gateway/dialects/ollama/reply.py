"""The replies of /api/chat and /api/generate. A stream is one JSON object on each line."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import ClassVar

from gateway.dialects.common.schema import refuse_unless_neutral
from gateway.dialects.ollama.request import OllamaChatRequest, OllamaGenerateRequest
from gateway.dialects.openai.reply import logprob_entry
from gateway.errors import ApiError
from gateway.events import Choice, Event, Finish, Reasoning, Reply, ScoredToken, Text, Usage
from gateway.http.body import validate
from gateway.http.exchange import Exchange, arguments_object
from gateway.json_encoding import Json, stencil, to_json

_NEUTRAL_FIELDS: dict[str, tuple[object, ...]] = {"suffix": ("",), "template": ("",), "context": ([],)}
_NEUTRAL_OPTIONS = {"typical_p": (1,), "tfs_z": (1,), "mirostat": (0,)}


class OllamaExchange(Exchange):
    schema: ClassVar[type[OllamaChatRequest | OllamaGenerateRequest]]
    stream_media_type = "application/x-ndjson"
    neutral_fields: ClassVar = _NEUTRAL_FIELDS

    def __init__(self, fields: Json, model_name: str, reads_images: bool = False) -> None:
        options = validate(self.schema, fields, reads_images)
        refuse_unless_neutral(fields, self.neutral_fields)
        refuse_unless_neutral(fields.get("options") or {}, _NEUTRAL_OPTIONS, "options.")
        self.request = options.to_request()
        self.streamed = options.stream
        self.id = f"ollama-{uuid.uuid4().hex}"
        self._header = {"model": model_name, "created_at": timestamp()}
        self._arrived = time.monotonic()
        self._choice = Choice()
        self._text_line = stencil(lambda text: _line(self._body(text)))
        self._reasoning_line = stencil(lambda text: _line(self._body(reasoning=text)))

    @abstractmethod
    def _said(self, text: str, reasoning: str, calls: list[Json]) -> Json: ...

    def whole(self, reply: Reply) -> Json:
        if not reply.choices:  # a request with no prompt asks Ollama to load the model
            return self._body() | {"done": True, "done_reason": "load"}
        [choice] = reply.choices
        body = self._body(choice.text, choice.reasoning, _calls(choice), choice.scores)
        return body | self._summary(choice, reply.usage)

    def frames(self, event: Event) -> str:
        if isinstance(event, Usage):
            return _line(self._body() | self._summary(self._choice, event))
        self._choice.add(event)
        if isinstance(event, Text):
            return _line(self._body(event.text, scores=event.scores)) if event.scores else self._text_line(event.text)
        if isinstance(event, Reasoning):
            return self._reasoning_line(event.text)
        if isinstance(event, Finish) and (calls := _calls(self._choice)):
            return _line(self._body(calls=calls))
        return ""

    def keep_alive(self) -> str:
        """Clients parse every line, so it cannot be blank."""
        return _line(self._body())

    def failure(self, error: ApiError) -> str:
        return _line(error_body(error))

    def _body(
        self, text: str = "", reasoning: str = "", calls: Sequence[Json] = (), scores: Iterable[ScoredToken] = ()
    ) -> Json:
        body = {**self._header, **self._said(text, reasoning, list(calls)), "done": False}
        return body | {"logprobs": map(logprob_entry, scores)} if scores else body

    def _summary(self, choice: Choice, usage: Usage) -> Json:
        now = time.monotonic()
        began = choice.began or now
        return {
            "done": True,
            "done_reason": "length" if choice.reason == "length" else "stop",
            "total_duration": _nanoseconds(now - self._arrived),
            "load_duration": 0,
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(began - self._arrived),
            "eval_count": usage.completion_tokens,
            "eval_duration": _nanoseconds(now - began),
        }


class OllamaChatExchange(OllamaExchange):
    schema = OllamaChatRequest

    def _said(self, text: str, reasoning: str, calls: list[Json]) -> Json:
        message: Json = {"role": "assistant", "content": text}
        if reasoning:
            message["thinking"] = reasoning
        if calls:
            message["tool_calls"] = calls
        return {"message": message}


class OllamaGenerateExchange(OllamaExchange):
    schema = OllamaGenerateRequest
    neutral_fields: ClassVar = {name: values for name, values in _NEUTRAL_FIELDS.items() if name != "suffix"}

    def _said(self, text: str, reasoning: str, calls: list[Json]) -> Json:
        return {"response": text, "thinking": reasoning} if reasoning else {"response": text}


def error_body(error: ApiError) -> Json:
    return {"error": error.message}


def timestamp() -> str:
    return datetime.now(UTC).isoformat().replace("+00:00", "Z")


def _calls(choice: Choice) -> list[Json]:
    """The dialect has no way to say that a call was cut off, so such a call is left out."""
    return [
        {"id": call.call_id, "function": {"index": index, "name": call.name, "arguments": arguments_object(call)}}
        for index, call in enumerate(choice.calls)
        if not choice.is_cut_off(call)
    ]


def _nanoseconds(seconds: float) -> int:
    return max(1, round(seconds * 1e9))  # clients divide by it


def _line(body: Json) -> str:
    return to_json(body) + "\n"
