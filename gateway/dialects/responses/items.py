"""The items of a Responses history."""
# ruff: noqa: RUF012  (pydantic copies defaults)

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from gateway.dialects.common.conversations import arguments_text
from gateway.dialects.common.custom_tools import as_arguments
from gateway.dialects.common.images import ContentPart, as_reasoning, pieces_of
from gateway.dialects.common.media import InResult
from gateway.dialects.common.schema import (
    Content,
    Label,
    Many,
    Schema,
    TextPart,
    or_text,
    text_of,
)
from gateway.dialects.common.thinking import MessagePart, with_parts
from gateway.http.body import CannotHonour
from gateway.json_encoding import Json
from gateway.request import Message, ToolCall, with_content

_CALLS = ("function_call", "custom_tool_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")


class InputItem(Schema):
    type: str = Field("message", examples=["message", "reasoning", *_CALLS, *_OUTPUTS])
    id: Label = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Annotated[Many[MessagePart], or_text(MessagePart)] = []
    summary: Content = []
    call_id: Label = ""
    namespace: Label = ""
    name: Label = ""
    arguments: str | dict[str, Any] = "{}"
    input: str = ""
    output: Annotated[Many[InResult[ContentPart]], or_text(ContentPart)] = []

    @model_validator(mode="after")
    def _is_known(self) -> Self:
        if self.id and self.model_fields_set == {"id"}:
            self.type = "item_reference"
        if self.type not in ("message", "reasoning", "item_reference", *_CALLS, *_OUTPUTS):
            raise CannotHonour(f"an item of type {self.type[:40]!r}")
        if self.type == "message" and self.role is None:
            raise ValueError("a message needs a role")
        return self

    def to_stored(self) -> Json:
        """In full form, as the list of a response's input shows it. It reads back as the same message."""
        item: Json = {"type": self.type, "status": "completed"} | ({"id": self.id} if self.id else {})
        if self.type == "reasoning":
            content, summary = _parts(self.content, "reasoning_text"), _parts(self.summary, "summary_text")
            return item | {"content": content, "summary": summary}
        if self.type == "message":
            kind = "output_text" if self.role == "assistant" else "input_text"
            return item | {"role": self.role, "content": _parts(self.content, kind)}
        item["call_id"] = self.call_id
        if self.type in _OUTPUTS:
            has_images = any(part.is_image for part in self.output)
            return item | {"output": _parts(self.output, "input_text") if has_images else text_of(self.output)}
        item |= {"name": self.name} | ({"namespace": self.namespace} if self.namespace else {})
        is_function = self.type == "function_call"
        return item | ({"arguments": arguments_text(self.arguments)} if is_function else {"input": self.input})

    def to_message(self, param: str = "input") -> Message:
        if self.type == "reasoning":
            return as_reasoning(pieces_of(self.content, f"{param}.content") or [text_of(self.summary)])
        if self.type in _CALLS:
            arguments = arguments_text(self.arguments if self.type == "function_call" else as_arguments(self.input))
            call = ToolCall(self.call_id, flat_name(self.namespace, self.name), arguments)
            return Message("assistant", tool_calls=[call])
        if self.type == "message" and self.role is not None:
            return with_parts(Message(self.role), self.content, f"{param}.content")
        return with_content(Message("tool", tool_call_id=self.call_id), pieces_of(self.output, f"{param}.output"))


def _parts(parts: Sequence[TextPart], kind: str) -> list[Json]:
    return [_part(part, kind) for part in parts]


def _part(part: TextPart, kind: str) -> Json:
    if isinstance(part, ContentPart) and part.is_image:
        return {"type": "input_image", "image_url": part.image_source(), "detail": "auto"}
    if kind != "output_text":
        return {"type": kind, "text": text_of([part])}
    if isinstance(part, MessagePart) and part.is_thought:
        return {"type": "thinking", "thinking": text_of([part])}
    return {"type": kind, "text": text_of([part]), "annotations": []}


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name
