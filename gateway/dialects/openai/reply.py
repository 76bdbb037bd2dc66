"""The reply framing that OpenAI's chat and completions share."""

import time
import uuid
from abc import abstractmethod
from dataclasses import replace

from gateway.dialects.openai.options import Options
from gateway.errors import ApiError
from gateway.events import (
    Candidate,
    Choice,
    ChoiceEvent,
    Event,
    Finish,
    Reasoning,
    Reply,
    ScoredToken,
    StopReason,
    Text,
    Usage,
)
from gateway.http.exchange import Exchange
from gateway.json_encoding import Framer, Json, stencil, to_json


class OpenAIExchange(Exchange):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def _begin(self, options: Options, model_name: str) -> None:
        self.streamed = options.stream
        self._streams_usage = options.stream_options.include_usage
        self.id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._header = {"id": self.id, "created": int(time.time()), "model": model_name}
        # Only the choice changes from token to token, so the rest of a chunk is encoded once.
        constant = {**self._header, "object": self.chunk_object} | ({"usage": None} if self._streams_usage else {})
        self._chunk_start = f'data: {to_json(constant).removesuffix("}")},"choices":['
        self._stencils: dict[tuple[type, int], Framer] = {}

    @abstractmethod
    def _whole_choice(self, choice: Choice) -> Json: ...

    @abstractmethod
    def _streamed_choice(self, event: ChoiceEvent) -> Json: ...

    def _finish_reason(self, reason: StopReason | None) -> str | None:
        return reason

    def whole(self, reply: Reply) -> Json:
        choices = [
            {"index": index, **self._whole_choice(choice), "finish_reason": self._finish_reason(choice.reason)}
            for index, choice in enumerate(reply.choices)
        ]
        return {**self._header, "object": self.whole_object, "choices": choices, "usage": _usage(reply.usage)}

    def frames(self, event: Event) -> str:
        if isinstance(event, Usage):
            usage = _data({**self._header, "object": self.chunk_object, "choices": [], "usage": _usage(event)})
            return f"{usage if self._streams_usage else ''}data: [DONE]\n\n"
        if isinstance(event, Reasoning) or (isinstance(event, Text) and not event.scores):
            return (self._stencils.get((type(event), event.choice)) or self._cut_stencil(event))(event.text)
        reason = self._finish_reason(event.reason) if isinstance(event, Finish) else None
        return self._chunk(event.choice, self._streamed_choice(event), reason)

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def failure(self, error: ApiError) -> str:
        """No [DONE] follows, so that a client which skips the error does not take the reply for whole."""
        return _data(error_body(error))

    def _cut_stencil(self, like: Reasoning | Text) -> Framer:
        cut = stencil(lambda text: self._chunk(like.choice, self._streamed_choice(replace(like, text=text))))
        self._stencils[type(like), like.choice] = cut
        return cut

    def _chunk(self, index: int, fields: Json, reason: str | None = None) -> str:
        return self._chunk_start + to_json({"index": index, **fields, "finish_reason": reason}) + "]}\n\n"


def token_label(token: Candidate | ScoredToken) -> str:
    """Tokens that are not text get distinct labels, because completions use labels as keys."""
    try:
        return token.spelling.decode() or f"token_id:{token.token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.spelling)


def logprob_entry(score: ScoredToken) -> Json:
    return {**_logprob(score), "top_logprobs": [_logprob(other) for other in score.alternatives]}


def _logprob(token: Candidate | ScoredToken) -> Json:
    return {"token": token_label(token), "logprob": token.logprob, "bytes": list(token.spelling)}


def error_body(error: ApiError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    if error.status == 429:
        kind = "rate_limit_error"
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def _data(body: Json) -> str:
    return f"data: {to_json(body)}\n\n"
