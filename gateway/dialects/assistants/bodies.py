"""The bodies of the Assistants routes, in OpenAI's spelling and in KTransformers'."""
# ruff: noqa: RUF012  (pydantic copies defaults)

from typing import Annotated, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, ValidationInfo, field_serializer, model_validator

from gateway.dialects.common.conversations import Function, FunctionTool
from gateway.dialects.common.schema import (
    History,
    Label,
    Many,
    OrUnset,
    Positive,
    Probability,
    Schema,
    Temperature,
    TextPart,
    Tools,
    or_string,
    or_text,
)
from gateway.dialects.openai.options import NamedSchema, ResponseFormat
from gateway.http.body import CannotHonour
from gateway.json_encoding import Json

_CLEARED_BY_NULL = ("name", "description", "instructions", "temperature", "top_p", "reasoning_effort")


def _refuse_files(given: object) -> object:
    """Clients send empty forms, such as {"file_search": {"vector_store_ids": []}}."""
    if isinstance(given, dict | list):
        for inner in given.values() if isinstance(given, dict) else given:
            _refuse_files(inner)
    elif given is not None:
        raise CannotHonour("the server keeps no files, so this")
    return None


def _function_only(given: object) -> object:
    if isinstance(given, dict) and (kind := given.get("type") or "function") != "function":
        raise CannotHonour(f"the server runs no tools itself, so a tool of type {str(kind)[:40]!r}")
    return given


def _with_plain_text(part: object) -> object:
    """KTransformers takes a part as a stored message shows it."""
    if isinstance(part, dict) and isinstance(part.get("text"), dict):
        return part | {"text": part["text"].get("value")}
    return part


class _ThreadPart(TextPart):
    def refusal_of_kind(self, info: ValidationInfo) -> CannotHonour:
        """Any model may run the thread, so this does not say what the model reads."""
        return CannotHonour(f"a thread holds only text, so a part of type {self.type[:40]!r}")


class KeptFunction(Function):
    strict: bool = False  # only to be shown again


class KeptTool(FunctionTool):
    function: KeptFunction


class LabelledSchema(NamedSchema):
    name: Label = ""
    description: str = ""
    strict: bool = False


class AnswerFormat(ResponseFormat):
    json_schema: LabelledSchema | None = None


_NoFiles = Annotated[None, BeforeValidator(_refuse_files)]
_Functions = Tools[Annotated[KeptTool, BeforeValidator(_function_only)]]
_Format = Annotated[AnswerFormat, BeforeValidator(lambda given: {} if given == "auto" else given)]
_Metadata = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]
_Part = Annotated[_ThreadPart, BeforeValidator(_with_plain_text)]


class Tagged(Schema):
    metadata: _Metadata = Field({}, max_length=16, validation_alias=AliasChoices("metadata", "meta_data"))
    tool_resources: _NoFiles = Field(None, exclude=True)


class Behaviour(Tagged):
    """What an assistant sets, and a run may override."""

    model: Label = ""
    instructions: str | None = None
    tools: _Functions = []
    temperature: Temperature | None = None
    top_p: Probability | None = None
    reasoning_effort: Label | None = None
    response_format: _Format = Field(default_factory=AnswerFormat)

    @field_serializer("tools")
    def _tools_as_given(self, tools: list[KeptTool]) -> list[Json]:
        return [{"type": "function", "function": tool.function.model_dump(exclude_unset=True)} for tool in tools]

    @field_serializer("response_format")
    def _format_as_given(self, answer_format: AnswerFormat) -> Json | str:
        return answer_format.model_dump(exclude_unset=True, by_alias=True) or "auto"


class AssistantBody(Behaviour):
    name: Label | None = None
    description: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None or name in _CLEARED_BY_NULL}


class NewMessage(Tagged):
    role: Literal["user", "assistant"] = "user"
    content: Annotated[Many[_Part], or_text(_Part)]
    attachments: _NoFiles = None


class NewThread(Tagged):
    messages: History[NewMessage] = []


class ChosenFunction(Schema):
    name: Label


class RunToolChoice(Schema):
    type: Literal["auto", "none", "required", "function"]
    function: ChosenFunction | None = None

    @model_validator(mode="after")
    def _names_its_function(self) -> Self:
        if self.type == "function" and self.function is None:
            raise ValueError("the type is function, but no function is named")
        return self


class Truncation(Schema):
    type: Literal["auto", "last_messages"] = "auto"
    last_messages: Positive | None = Field(None, validation_alias=AliasChoices("last_messages", "last_message"))

    @model_validator(mode="after")
    def _has_its_count(self) -> Self:
        if self.type == "last_messages" and self.last_messages is None:
            raise ValueError("the type is last_messages, but their number is not given")
        return self


class NewRun(Behaviour):
    assistant_id: Label
    additional_instructions: str = ""
    additional_messages: History[NewMessage] = []
    tool_choice: Annotated[RunToolChoice, or_string(RunToolChoice, "type")] = RunToolChoice(type="auto")
    parallel_tool_calls: bool = True
    max_prompt_tokens: Positive | None = None
    max_completion_tokens: OrUnset[Positive] = None
    truncation_strategy: Truncation = Field(default_factory=Truncation)
    stream: bool = False


class NewThreadAndRun(NewRun):
    thread: NewThread = Field(default_factory=NewThread)


class ToolOutput(Schema):
    tool_call_id: Label
    output: str = ""


class ToolOutputs(Schema):
    tool_outputs: History[ToolOutput]
    stream: bool = False
