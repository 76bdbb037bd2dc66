"""The reply of /v1/messages."""

import uuid

from gateway.dialects.anthropic.request import MessagesRequest
from gateway.dialects.common.schema import refuse_unless_neutral
from gateway.errors import ApiError, ContextOverflow
from gateway.events import Block, Choice, Reply, Usage
from gateway.http.body import validate
from gateway.http.exchange import BlockExchange, arguments_object, named_event
from gateway.json_encoding import Framer, Json, stencil

_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {"mcp_servers": ([],), "container": ()}
# Clients expect a thought to be signed, and hand the signature back unread. We never check one.
_SIGNATURE = "unsigned"
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class MessagesExchange(BlockExchange):
    schema = MessagesRequest

    def __init__(self, fields: Json, model_name: str, reads_images: bool = False) -> None:
        options = validate(MessagesRequest, fields, reads_images)
        refuse_unless_neutral(fields, _NEUTRAL_VALUES)
        self.request = options.to_request()
        self.streamed = options.stream
        self.id = f"msg_{uuid.uuid4().hex}"
        self._header = {"id": self.id, "type": "message", "role": "assistant", "model": model_name}
        self._choice = Choice()

    def whole(self, reply: Reply) -> Json:
        [choice] = reply.choices
        content = [_content(block) for block in choice.blocks]
        return {**self._header, "content": content, **self._stop(choice, reply.usage), "usage": _usage(reply.usage)}

    def opening(self, num_prompt_tokens: int) -> str:
        """How much of the prompt is cached is not known yet. The last usage corrects this one."""
        usage = _usage(Usage(num_prompt_tokens, 0, 0))
        message: Json = {**self._header, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return named_event("message_start", message=message)

    def keep_alive(self) -> str:
        return named_event("ping")

    def failure(self, error: ApiError) -> str:
        return named_event("error", error=error_body(error)["error"])

    def _open(self, index: int, block: Block) -> str:
        empty: dict[str, Json] = {
            "reasoning": {"type": "thinking", "thinking": "", "signature": ""},
            "text": {"type": "text", "text": ""},
            "call": {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}},
        }
        return named_event("content_block_start", index=index, content_block=empty[block.kind])

    def _extender(self, index: int, block: Block) -> Framer:
        kind, field = _DELTAS[block.kind]
        return stencil(lambda text: named_event("content_block_delta", index=index, delta={"type": kind, field: text}))

    def _close(self, index: int, block: Block) -> str:
        stop = named_event("content_block_stop", index=index)
        if block.kind != "reasoning":
            return stop
        signature = {"type": "signature_delta", "signature": _SIGNATURE}
        return named_event("content_block_delta", index=index, delta=signature) + stop

    def _ending(self, usage: Usage) -> str:
        delta = named_event("message_delta", delta=self._stop(self._choice, usage), usage=_usage(usage))
        return delta + named_event("message_stop")

    def _stop(self, choice: Choice, usage: Usage) -> Json:
        if choice.reason == "length":
            is_below_cap = usage.completion_tokens < (self.request.max_tokens or 0)
            reason = "model_context_window_exceeded" if is_below_cap else "max_tokens"
        elif choice.reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "end_turn" if choice.stop_string is None else "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": choice.stop_string if reason == "stop_sequence" else None}


def error_body(error: ApiError) -> Json:
    message = error.message
    if isinstance(error, ContextOverflow):
        # Claude Code reads the two numbers to decide how much to compact. A reply needs one position.
        message = f"prompt is too long: {error.num_tokens} tokens > {error.context_length - 1} maximum"
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments_object(block)}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
    }
