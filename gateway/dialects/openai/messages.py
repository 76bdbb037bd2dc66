"""The fields of an OpenAI chat request that make its prompt. /tokenize takes them too."""
# ruff: noqa: RUF012  (pydantic copies defaults)

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from gateway.dialects.common.conversations import (
    Function,
    arguments_text,
    with_allowed_tools,
    with_thoughts_attached,
    with_tools,
)
from gateway.dialects.common.custom_tools import InputFormat, as_arguments, as_function
from gateway.dialects.common.images import as_reasoning, pieces_of
from gateway.dialects.common.media import noting_past_media
from gateway.dialects.common.schema import History, Label, Many, Name, Schema, Tools, or_string, or_text
from gateway.dialects.common.thinking import MessagePart, ThinkingSwitches, with_parts
from gateway.errors import bad_field
from gateway.request import Conversation, Message, Tool, ToolCall


class CalledFunction(Schema):
    name: Label
    arguments: str | dict[str, Any] = "{}"


class PastCall(Schema):
    id: Label = ""
    function: CalledFunction


class CustomCall(Schema):
    name: Label
    input: str = ""


def _as_function_call(call: object) -> object:
    if not isinstance(call, dict) or call.get("function") is not None or call.get("custom") is None:
        return call
    custom = CustomCall.model_validate(call["custom"])
    return call | {"function": {"name": custom.name, "arguments": as_arguments(custom.input)}}


class ReasoningDetail(Schema):
    text: str = ""  # an encrypted one has none


class ChatMessage(Schema):
    role: Literal["system", "developer", "user", "assistant", "thinking", "tool", "function"]
    content: Annotated[Many[MessagePart], or_text(MessagePart)] = []
    refusal: str = ""
    name: str | None = None
    reasoning_content: str = ""
    reasoning: str = ""
    reasoning_details: Many[ReasoningDetail] = []  # MiniMax's and OpenRouter's form
    tool_calls: Many[Annotated[PastCall, BeforeValidator(_as_function_call)]] = []
    tool_call_id: Label | None = None
    function_call: CalledFunction | None = None
    prefix: bool = False  # DeepSeek's and Mistral's word for `continue_final_message`
    partial: bool = False  # Kimi's


class FunctionName(Schema):
    name: Name


class CustomFormat(Schema):
    grammar: InputFormat | None = None


class CustomTool(Schema):
    name: Name
    description: str = ""
    format: CustomFormat = Field(default_factory=CustomFormat)

    def to_tool(self) -> Tool:
        return as_function(self.name, self.description, self.format.grammar)


class ChatTool(Schema):
    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: CustomTool | None = None

    def definition(self, index: int) -> Function | CustomTool:
        if (definition := self.custom if self.type == "custom" else self.function) is None:
            raise bad_field(f"tools[{index}].{self.type}", "Field required")
        return definition


class ToolReference(Schema):
    type: str = Field("function", examples=["function", "custom"])
    function: FunctionName | None = None
    custom: FunctionName | None = None

    def name(self, param: str) -> str:
        field, named = ("custom", self.custom) if self.type == "custom" else ("function", self.function)
        if named is None:
            raise bad_field(f"{param}.{field}", "this must name the tool to call")
        return named.name


class AllowedTools(Schema):
    mode: Literal["auto", "required"] = "auto"
    tools: Tools[ToolReference]


class NamedChoice(ToolReference):
    type: Literal["auto", "none", "required", "function", "custom", "allowed_tools"]
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="before")
    @classmethod
    def _nested(cls, given: object) -> object:
        """Some clients put the mode and the tools beside the type, as Responses does."""
        if isinstance(given, dict) and given.get("type") == "allowed_tools" and given.get("allowed_tools") is None:
            return given | {"allowed_tools": given}
        return given


class ChatPrompt(ThinkingSwitches):
    messages: Annotated[History[ChatMessage], Field(min_length=1), noting_past_media()]
    tools: Tools[ChatTool] = []
    tool_choice: Annotated[NamedChoice, or_string(NamedChoice, "type")] | None = None
    parallel_tool_calls: bool = True
    functions: Tools[Function] = []
    function_call: Annotated[FunctionName, or_string(FunctionName, "name")] | None = None
    reasoning_effort: Label | None = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    @property
    def is_legacy(self) -> bool:
        return bool(self.functions) and not self.tools

    def to_conversation(self) -> Conversation:
        last = self.messages[-1]
        continues_last = self.continue_final_message or last.prefix or last.partial
        if continues_last and last.role != "assistant":
            raise bad_field("continue_final_message", "the last message must be the assistant's")
        messages = [_message(message, index) for index, message in enumerate(self.messages)]
        conversation = Conversation(
            with_thoughts_attached(messages, [message.role for message in self.messages]),
            continues_last=continues_last,
            invites_reply=self.add_generation_prompt or continues_last,
            template_options=self.chat_template_kwargs,
        )
        return self.with_thinking(self._with_tools(conversation), self.reasoning_effort)

    def _with_tools(self, conversation: Conversation) -> Conversation:
        definitions = self.functions if self.is_legacy else [tool.definition(i) for i, tool in enumerate(self.tools)]
        tools = [definition.to_tool() for definition in definitions]
        parallel = self.parallel_tool_calls and not self.is_legacy
        choice = self.tool_choice
        if choice is None:
            return with_tools(conversation, tools, *self._legacy_choice(), parallel)
        if choice.type == "auto" or choice.type == "none" or choice.type == "required":
            return with_tools(conversation, tools, choice.type, None, parallel)
        if choice.type != "allowed_tools" or choice.allowed_tools is None:
            return with_tools(conversation, tools, "required", choice.name("tool_choice"), parallel)
        allowed = choice.allowed_tools
        names = [each.name(f"tool_choice.allowed_tools.tools[{index}]") for index, each in enumerate(allowed.tools)]
        return with_allowed_tools(with_tools(conversation, tools, allowed.mode, None, parallel), names)

    def _legacy_choice(self) -> tuple[Literal["auto", "none", "required"], str | None]:
        if self.function_call is None or self.function_call.name == "auto":
            return "auto", None
        return ("none", None) if self.function_call.name == "none" else ("required", self.function_call.name)


def _message(message: ChatMessage, index: int) -> Message:
    if message.role == "thinking":
        return as_reasoning(pieces_of(message.content, f"messages[{index}].content"))
    whole = with_parts(_without_content(message, index), message.content, f"messages[{index}].content")
    is_refusal = whole.role == "assistant" and message.refusal and not whole.content
    return replace(whole, content=message.refusal) if is_refusal else whole


def _without_content(message: ChatMessage, index: int) -> Message:
    assert message.role != "thinking"
    # Legacy calls have no ids, but each result directly follows its call.
    if message.role == "function":
        return Message("tool", name=message.name, tool_call_id=f"call_{index - 1}")
    if message.role != "assistant":
        return Message(message.role, name=message.name, tool_call_id=message.tool_call_id)
    called = [(call.id, call.function) for call in message.tool_calls]
    if message.function_call and not called:
        called = [(f"call_{index}", message.function_call)]
    calls = [ToolCall(call_id, function.name, arguments_text(function.arguments)) for call_id, function in called]
    reasoning = (
        message.reasoning_content or message.reasoning or "".join(each.text for each in message.reasoning_details)
    )
    return Message("assistant", "", message.name, reasoning, calls)
