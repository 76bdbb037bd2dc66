"""The request of /v1/responses."""
# ruff: noqa: RUF012  (pydantic copies defaults)

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from gateway.dialects.common.conversations import (
    refuse_lone_hosted_tool,
    with_allowed_tools,
    with_assistant_turns_joined,
    with_tools,
)
from gateway.dialects.common.custom_tools import InputFormat, as_function
from gateway.dialects.common.media import noting_past_media
from gateway.dialects.common.schema import (
    Borrowed,
    History,
    Integer,
    JsonSchema,
    Label,
    Many,
    NumLogprobs,
    OrUnset,
    Penalty,
    Positive,
    Probability,
    RepetitionPenalty,
    Schema,
    Sharing,
    Temperature,
    Tools,
    TopK,
    or_string,
)
from gateway.dialects.common.thinking import ReasoningOptions, ThinkingSwitches
from gateway.dialects.openai.options import ResponseFormat
from gateway.dialects.responses.items import InputItem, flat_name
from gateway.errors import bad_field, unsupported
from gateway.http.body import validate
from gateway.json_encoding import Json
from gateway.limits import MAX_TOOLS
from gateway.request import Conversation, GenerationRequest, Message, Tool

_ALTERNATIVES = {
    "conversation": "use previous_response_id",
    "prompt": "send instructions",
    "background": "stream the response, or use an Assistants run",
}


class ResponsesTool(Schema):
    type: str = Field(examples=["function", "custom", "namespace"])
    name: Label = ""
    description: str = ""
    parameters: JsonSchema | None = None
    format: InputFormat | None = None
    tools: "Tools[ResponsesTool]" = []  # a namespace's

    @model_validator(mode="after")
    def _is_named(self) -> Self:
        if self.type in ("function", "custom", "namespace") and not self.name:
            raise ValueError("a tool needs a name beside its type")
        return self


class ToolReference(Schema):
    type: str = Field("function", examples=["function", "custom"])
    namespace: Label = ""
    name: Label = ""


class ResponsesToolChoice(ToolReference):
    type: Literal["auto", "none", "required", "function", "custom", "allowed_tools"]
    mode: Literal["auto", "required"] = "auto"  # this and the next go with allowed_tools
    tools: Tools[ToolReference] = []


class TextOptions(Schema):
    format: ResponseFormat = Field(default_factory=ResponseFormat)


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


@dataclass(frozen=True)
class ToolOptions:
    """A tool as the client knows it."""

    namespace: str
    tool: ResponsesTool

    def to_tool(self) -> Tool:
        name, tool = flat_name(self.namespace, self.tool.name), self.tool
        if tool.type == "function":
            return Tool(name, tool.description, tool.parameters)
        return as_function(name, tool.description, tool.format)


class ResponsesRequest(ThinkingSwitches, Sharing):
    model: str | None = None
    input: Annotated[History[InputItem], noting_past_media(), BeforeValidator(_as_items, str | History[InputItem])] = []
    instructions: str | None = None
    previous_response_id: Label = ""
    store: bool = True
    tools: Tools[ResponsesTool] = []
    tool_choice: Annotated[ResponsesToolChoice, or_string(ResponsesToolChoice, "type")] | None = None
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    text: TextOptions = Field(default_factory=TextOptions)
    stream: bool = False
    max_output_tokens: OrUnset[Positive] = None
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    min_p: Borrowed[Probability] = None
    repetition_penalty: Borrowed[RepetitionPenalty] = None
    repeat_penalty: Borrowed[RepetitionPenalty] = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty = 0.0
    seed: OrUnset[Integer] = None
    top_logprobs: NumLogprobs = 0
    include: Many[str] = []
    metadata: dict[str, str] = {}
    chat_template_kwargs: dict[str, Any] = {}
    cache_salt: Label = ""

    def refers_to_the_store(self) -> bool:
        return bool(self.previous_response_id) or any(item.type == "item_reference" for item in self.input)

    def offers(self) -> dict[str, ToolOptions]:
        """By the name that the model sees."""
        return {flat_name(offer.namespace, offer.tool.name): offer for offer in _offers(self.tools, "")}

    def to_request(self, num_recalled: int = 0) -> GenerationRequest:
        """The input starts with `num_recalled` items of the previous response."""
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            raise unsupported("top_logprobs", "in this dialect, scoring tokens", "use /v1/chat/completions")
        return GenerationRequest(
            prompts=[self.with_thinking(self._with_tools(self._conversation(num_recalled)))],
            prompt_field="input",
            max_tokens=self.max_output_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty or self.repeat_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            seed=self.seed,
            answer_schema=self.text.format.answer_schema(),
            reasoning_budget=self.thinking_budget,
            cache_salt=self.cache_salt,
            user=self.user_name(),
            priority=self.priority or 0,
        )

    def _conversation(self, num_recalled: int) -> Conversation:
        messages = [Message("system", self.instructions)] if self.instructions else []
        messages += with_assistant_turns_joined(
            item.to_message(f"input[{index}]" if index >= 0 else f"previous_response_id[{index + num_recalled}]")
            for index, item in enumerate(self.input, -num_recalled)
        )
        if not messages:
            raise bad_field("input", "there is nothing to answer")
        return Conversation(messages, template_options=self.chat_template_kwargs)

    def _with_tools(self, conversation: Conversation) -> Conversation:
        tools = [offer.to_tool() for offer in self.offers().values()]
        if len(tools) > MAX_TOOLS:
            raise bad_field("tools", f"a request may have {MAX_TOOLS} tools, and this one has {len(tools)}")
        refuse_lone_hosted_tool([tool.type for tool in self.tools if tool.type != "namespace"], tools)
        choice = self.tool_choice or ResponsesToolChoice(type="auto")
        if choice.type == "function" or choice.type == "custom":
            name = flat_name(choice.namespace, choice.name)
            return with_tools(conversation, tools, "required", name, self.parallel_tool_calls)
        if choice.type == "allowed_tools":
            offering = with_tools(conversation, tools, choice.mode, None, self.parallel_tool_calls)
            return with_allowed_tools(offering, self._allowed_names(choice.tools))
        return with_tools(conversation, tools, choice.type, None, self.parallel_tool_calls)

    def _allowed_names(self, references: Sequence[ToolReference]) -> list[str]:
        """A namespace stands for all its tools. The provider's own tools were never offered."""
        namespaces = {each.name for each in references if each.type == "namespace"}
        names = [flat_name(each.namespace, each.name) for each in references if each.type in ("function", "custom")]
        return names + [name for name, offer in self.offers().items() if offer.namespace in namespaces]


def read_request(fields: Json, reads_images: bool = False) -> ResponsesRequest:
    for name, advice in _ALTERNATIVES.items():
        if fields.get(name):
            raise unsupported(name, "this option", advice)
    return validate(ResponsesRequest, fields, reads_images)


def _offers(tools: Sequence[ResponsesTool], namespace: str) -> Iterator[ToolOptions]:
    for tool in tools:
        if tool.type == "namespace":
            yield from _offers(tool.tools, tool.name)
        elif tool.type in ("function", "custom"):
            yield ToolOptions(namespace, tool)
