"""The request of /v1/messages and /v1/messages/count_tokens."""
# ruff: noqa: RUF012  (pydantic copies defaults)

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, model_validator

from gateway.dialects.anthropic.documents import OrDocument, ReadableBlock
from gateway.dialects.anthropic.tools import AnthropicTool, ChangedTool, Toolbox
from gateway.dialects.common.conversations import (
    arguments_text,
    ends_in_mid_turn,
    with_assistant_turns_joined,
    with_tools,
)
from gateway.dialects.common.media import InResult, noting_past_media
from gateway.dialects.common.schema import (
    Borrowed,
    Content,
    Count,
    History,
    Label,
    Many,
    OrUnset,
    Probability,
    Schema,
    Sharing,
    StopStrings,
    Temperature,
    Tools,
    TopK,
    not_text,
    or_text,
)
from gateway.dialects.openai.options import ResponseFormat
from gateway.errors import bad_field
from gateway.http.body import CannotHonour, model_reads_images
from gateway.request import Conversation, GenerationRequest, Image, Message, ToolCall, with_content

# Claude Code heads its system prompt with this line, and changes it on every request. It is not meant for the model.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*", re.IGNORECASE)
# It puts this after a tool search's result. As a user's turn, it would make templates drop the earlier reasoning.
_AFTER_TOOL_SEARCH = "Tool loaded."
_ASSISTANT_KINDS = ("text", "thinking", "redacted_thinking", "tool_use")
_TOOL_CHANGES = ("tool_addition", "tool_removal")
_OTHER_KINDS = ("text", "tool_result", *_TOOL_CHANGES)


class ResultBlock(ReadableBlock):
    type: str = Field(examples=["text", "image"])
    tool_name: str = ""  # all that a tool_reference holds

    @model_validator(mode="after")
    def _is_readable(self, info: ValidationInfo) -> Self:
        if self.type not in ("text", "tool_reference") and not (self.is_image and model_reads_images(info)):
            raise not_text(self.type, info)
        return self

    def to_pieces(self, toolbox: Toolbox, param: str) -> list[str | Image]:
        return [toolbox.introduce(self.tool_name)] if self.type == "tool_reference" else self.pieces(param)


class ContentBlock(ReadableBlock):
    type: str = Field(examples=[*_ASSISTANT_KINDS, "image", "tool_result"])
    thinking: str = ""
    id: Label = ""
    name: Label = ""
    input: dict[str, Any] | str = {}
    tool_use_id: Label = ""
    content: Annotated[Many[InResult[OrDocument[ResultBlock]]], or_text(ResultBlock)] = []
    is_error: bool = False
    tool: ChangedTool | None = None

    @model_validator(mode="after")
    def _is_known(self, info: ValidationInfo) -> Self:
        if self.is_image and model_reads_images(info):
            return self
        if self.type == "image":  # at these first words, Claude Code takes it out of the conversation
            raise CannotHonour("Could not process image: the model reads only text, so an image")
        if self.type not in _ASSISTANT_KINDS + _OTHER_KINDS:
            raise not_text(self.type, info)
        if self.type in _TOOL_CHANGES and self.tool is None:
            raise ValueError(f"a {self.type} block needs a tool")
        return self

    def to_pieces(self, toolbox: Toolbox, param: str) -> list[str | Image]:
        if self.tool is None or self.type not in _TOOL_CHANGES:
            return self.pieces(param)
        if self.type == "tool_addition":
            return [toolbox.add(self.tool)]
        return [f"The tool {self.tool.name} is no longer available."]


class AnthropicMessage(Schema):
    role: Literal["system", "user", "assistant"]
    content: Annotated[Many[OrDocument[ContentBlock]], or_text(ContentBlock)] = []

    @model_validator(mode="after")
    def _blocks_suit_the_role(self) -> Self:
        for block in self.content:
            if not block.is_image and block.type not in (
                _ASSISTANT_KINDS if self.role == "assistant" else _OTHER_KINDS
            ):
                raise ValueError(f"a message of role {self.role} cannot hold a {block.type} block")
        return self

    def to_messages(self, toolbox: Toolbox, param: str = "") -> Iterator[Message]:
        placed = [(block, f"{param}.content[{index}]") for index, block in enumerate(self.content)]
        if self.role == "assistant":
            yield from (_assistant_piece(block, toolbox, place) for block, place in placed)
            return
        has_search = any(part.type == "tool_reference" for block in self.content for part in block.content)
        meant = [(block, place) for block, place in placed if not (has_search and block.text == _AFTER_TOOL_SEARCH)]
        for are_results, run in groupby(meant, lambda pair: pair[0].type == "tool_result"):
            if are_results:
                yield from (_result(block, toolbox, place) for block, place in run)
                continue
            pieces = [piece for block, place in run for piece in block.to_pieces(toolbox, place)]
            yield from _system(pieces) if self.role == "system" else [with_content(Message("user"), pieces)]


class AnthropicToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Label = ""
    disable_parallel_tool_use: bool = False


class Thinking(Schema):
    type: str = Field("disabled", examples=["enabled", "adaptive", "disabled"])
    budget_tokens: Count | None = None


class OutputConfig(Schema):
    effort: Label | None = None
    format: ResponseFormat | None = None


class MessagesPrompt(Schema):
    model: str | None = None
    messages: Annotated[History[AnthropicMessage], Field(min_length=1), noting_past_media()]
    system: Content = []
    tools: Tools[AnthropicTool] = []
    tool_choice: AnthropicToolChoice = Field(default_factory=AnthropicToolChoice)
    thinking: Thinking = Field(default_factory=Thinking)
    output_config: OutputConfig = Field(default_factory=OutputConfig)

    def to_conversation(self) -> Conversation:
        choice, parallel = self.tool_choice, not self.tool_choice.disable_parallel_tool_use
        required_name = choice.name if choice.type == "tool" else None
        toolbox = Toolbox(self.tools, required_name)
        pieces = (
            piece
            for index, each in enumerate(self.messages)
            for piece in each.to_messages(toolbox, f"messages[{index}]")
        )
        messages = _system([part.text or "" for part in self.system]) + with_assistant_turns_joined(pieces)
        if not messages:
            raise bad_field("messages", "they are all empty")
        thinks = self.thinking.type != "disabled"
        conversation = Conversation(
            messages,
            continues_last=ends_in_mid_turn(messages),
            thinking=thinks,
            reasoning_effort=self.output_config.effort if thinks else None,
        )
        if choice.type == "auto" or choice.type == "none":
            return with_tools(conversation, toolbox.tools, choice.type, None, parallel)
        return with_tools(conversation, toolbox.tools, "required", required_name, parallel)


class Metadata(Schema):
    user_id: str = ""


class MessagesRequest(MessagesPrompt, Sharing):
    stream: bool = False
    max_tokens: OrUnset[Count] = None
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    stop_sequences: StopStrings = []
    output_format: ResponseFormat | None = None  # the earlier name of output_config.format
    cache_salt: Label = ""
    metadata: Borrowed[Metadata] = None

    def to_request(self) -> GenerationRequest:
        answer_format = self.output_config.format or self.output_format
        return GenerationRequest(
            prompts=[self.to_conversation()],
            prompt_field="messages",
            max_tokens=self.max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            stop_strings=self.stop_sequences,
            answer_schema=answer_format.answer_schema() if answer_format else None,
            reasoning_budget=self.thinking.budget_tokens,
            cache_salt=self.cache_salt,
            user=(self.metadata.user_id if self.metadata else "") or self.user_name(),
            priority=self.priority or 0,
        )


def _system(pieces: Sequence[str | Image]) -> list[Message]:
    kept = list(filter(None, (_BILLING_LINE.sub("", each) if isinstance(each, str) else each for each in pieces)))
    return [with_content(Message("system"), kept)] if kept else []


def _assistant_piece(block: ContentBlock, toolbox: Toolbox, param: str) -> Message:
    calls = [ToolCall(block.id, block.name, arguments_text(block.input))] if block.type == "tool_use" else []
    message = Message("assistant", reasoning=block.thinking, tool_calls=calls)
    return with_content(message, block.to_pieces(toolbox, param))


def _result(block: ContentBlock, toolbox: Toolbox, param: str) -> Message:
    parts = enumerate(block.content)
    pieces = [piece for index, part in parts for piece in part.to_pieces(toolbox, f"{param}.content[{index}]")]
    if block.is_error:  # templates have no flag for a failed call
        pieces[:1] = [f"Error: {pieces[0]}"] if pieces and isinstance(pieces[0], str) else ["Error: ", *pieces[:1]]
    return with_content(Message("tool", tool_call_id=block.tool_use_id), pieces)
