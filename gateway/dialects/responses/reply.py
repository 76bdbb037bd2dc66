"""The reply of /v1/responses."""

import itertools
import time
import uuid
from collections.abc import Callable
from typing import Any

from gateway.dialects.common.custom_tools import free_text
from gateway.dialects.responses.request import ResponsesRequest, read_request
from gateway.errors import ApiError, ContextOverflow
from gateway.events import Block, Choice, Reply, Usage
from gateway.http.exchange import BlockExchange, named_event
from gateway.json_encoding import Framer, Json, stencil

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_EVENT_END = "}\n\n"


class ResponsesExchange(BlockExchange):
    schema = ResponsesRequest
    streams_overflow = True  # Codex knows an overflow only as a failed response

    def __init__(self, fields: Json, model_name: str, reads_images: bool = False) -> None:
        self._options = options = read_request(fields, reads_images)
        if not options.refers_to_the_store():  # or `recall` makes the request
            self.request = options.to_request()
        self.streamed = options.stream
        self._key = uuid.uuid4().hex
        self.id = f"resp_{self._key}"
        self._offers = options.offers()
        self._choice = Choice()
        self._numbered = _numbering()
        self._constant = {"id": self.id, "object": "response", "created_at": int(time.time()), "model": model_name}
        self._constant |= _echo(options)

    def whole(self, reply: Reply) -> Json:
        [choice] = reply.choices
        is_cut_off = choice.reason == "length"
        return self._response(
            "incomplete" if is_cut_off else "completed",
            output=[self._item(index, block, _status(choice, block)) for index, block in enumerate(choice.blocks)],
            incomplete_details={"reason": "max_output_tokens"} if is_cut_off else None,
            usage=_usage(reply.usage),
        )

    def opening(self, num_prompt_tokens: int) -> str:
        return self._event("created", response=self._response("in_progress")) + self.keep_alive()

    def keep_alive(self) -> str:
        """Codex's idle timer ignores comments."""
        return self._event("in_progress", response=self._response("in_progress"))

    def failure(self, error: ApiError) -> str:
        code = error.code if isinstance(error, ContextOverflow) else "server_error"
        return self._event("failed", response=self._response("failed", error={"code": code, "message": error.message}))

    def _open(self, index: int, block: Block) -> str:
        frames = self._event("output_item.added", output_index=index, item=self._item(index, block, "in_progress"))
        if block.kind == "call":
            return frames
        return frames + self._event("content_part.added", **self._place(index, block), part=_part(block, ""))

    def _extender(self, index: int, block: Block) -> Framer:
        if self._is_custom(block):
            return lambda _: ""  # its text is inside a JSON string, and is sent when that is whole
        delta = stencil(lambda text: self._content_event(index, block, "delta", delta=text))
        numbered = self._numbered  # a cycle through `self` would keep the reply until a full collection
        return lambda text: numbered(delta(text))

    def _close(self, index: int, block: Block) -> str:
        item = self._item(index, block, _status(self._choice, block))
        place = self._place(index, block)
        if block.kind != "call":
            frames = self._numbered(self._content_event(index, block, "done", text=block.text))
            frames += self._event("content_part.done", **place, part=item["content"][0])
        elif self._choice.is_cut_off(block):
            return ""  # Codex runs every call that is reported done, whatever its status
        elif self._is_custom(block):
            frames = self._event("custom_tool_call_input.delta", **place, delta=item["input"])
            frames += self._event("custom_tool_call_input.done", **place, input=item["input"])
        else:
            call = {"name": item["name"], "arguments": item["arguments"]}
            frames = self._numbered(self._content_event(index, block, "done", **call))
        return frames + self._event("output_item.done", output_index=index, item=item)

    def _ending(self, usage: Usage) -> str:
        response = self.whole(Reply([self._choice], usage))
        return self._event(response["status"], response=response)

    def _item(self, index: int, block: Block, status: str) -> Json:
        item = {"id": self._item_id(index, block), "status": status}
        is_opening = status == "in_progress"
        if block.kind != "call":
            content = [] if is_opening else [_part(block, block.text)]
            if block.kind == "text":
                return {"type": "message", **item, "role": "assistant", "content": content}
            return {"type": "reasoning", **item, "summary": [], "content": content}
        offer = self._offers.get(block.name)
        item |= {"call_id": block.call_id, "name": offer.tool.name if offer else block.name}
        if offer and offer.namespace:
            item["namespace"] = offer.namespace
        if self._is_custom(block):
            return {"type": "custom_tool_call", **item, "input": "" if is_opening else free_text(block)}
        return {"type": "function_call", **item, "arguments": block.text}

    def _is_custom(self, block: Block) -> bool:
        return block.name in self._offers and self._offers[block.name].tool.type == "custom"

    def _item_id(self, index: int, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._key}{index}"

    def _place(self, index: int, block: Block) -> Json:
        place = {"item_id": self._item_id(index, block), "output_index": index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _content_event(self, index: int, block: Block, step: str, **fields: Any) -> str:
        if block.kind == "text":
            fields["logprobs"] = []
        return named_event(f"response.{_EVENT_NAMES[block.kind]}.{step}", **self._place(index, block), **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        return self._numbered(named_event(f"response.{kind}", **fields))

    def _response(self, status: str, **fields: Any) -> Json:
        blank: Json = {"output": [], "error": None, "incomplete_details": None, "usage": None}
        return {**self._constant, "status": status, **blank, **fields}


def _numbering() -> Callable[[str], str]:
    """Gives each event that passes through it the next number."""
    sequence = itertools.count()
    return lambda event: f'{event.removesuffix(_EVENT_END)},"sequence_number":{next(sequence)}{_EVENT_END}'


def _echo(options: ResponsesRequest) -> Json:
    """A response repeats its request's settings."""
    echo = options.model_dump(
        include={"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p"}
    )
    choice = options.tool_choice.model_dump(exclude_unset=True) if options.tool_choice else {"type": "auto"}
    return echo | {
        "tools": [tool.model_dump(exclude_unset=True) for tool in options.tools if tool.name],
        "tool_choice": choice if "name" in choice or choice["type"] == "allowed_tools" else choice["type"],
        "previous_response_id": options.previous_response_id or None,
        "store": False,
    }


def _status(choice: Choice, block: Block) -> str:
    return "incomplete" if choice.is_cut_off(block) else "completed"


def _part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
