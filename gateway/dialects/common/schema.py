"""The pieces that every dialect's request schema is made of."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from gateway import limits
from gateway.errors import unsupported
from gateway.http.body import CannotHonour, model_reads_images
from gateway.json_encoding import Json, to_json

Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]  # or a million bad items would make a million errors


class Schema(BaseModel):
    """Unknown fields are ignored, and a null field counts as absent."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


def refuse_unless_neutral(fields: Json, neutral_values: Mapping[str, Sequence[object]], path: str = "") -> None:
    """For options that would change the answer and that we cannot honour, given the values that change nothing."""
    for name, neutral in neutral_values.items():
        value = fields.get(name)
        if value is not None and value not in neutral:
            advice = f"leave it out or set it to {to_json(neutral[0] if neutral else None)}"
            raise unsupported(path + name, "this option", advice)


def or_string(full_form: Any, key: str) -> BeforeValidator:
    """For an object that may be given as a string, which is then its field `key`."""
    return BeforeValidator(lambda given: {key: given} if isinstance(given, str) else given, str | full_form)


def or_text(part: Any) -> BeforeValidator:
    """For a list of parts that may be given as a string."""

    def as_parts(given: object) -> object:
        if not isinstance(given, str | list):
            raise ValueError("must be a string or a list of content parts")
        return [{"type": "text", "text": given}] if isinstance(given, str) else given

    return BeforeValidator(as_parts, str | list[part])


def readable(info: ValidationInfo) -> str:
    return "text and images" if model_reads_images(info) else "text"


def not_text(kind: str, info: ValidationInfo) -> CannotHonour:
    if kind in IMAGE_KINDS and model_reads_images(info):
        return CannotHonour("outside a message or a tool's result, an image")
    return CannotHonour(f"the model reads only {readable(info)}, so a part of type {kind[:40]!r}")


def _ignored_if_unreadable(given: object, read: ValidatorFunctionWrapHandler) -> object:
    try:
        return read(given)
    except ValidationError:
        return None


def _unless_minus_one(value: object) -> object:
    return None if value == -1 else value


def _whole_number(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _small_enough(schema: Json) -> Json:
    if (size := len(to_json(schema))) > limits.MAX_SCHEMA_BYTES:
        raise ValueError(f"a schema may take {limits.MAX_SCHEMA_BYTES} bytes, and this one takes {size}")
    return schema


_WHOLE = BeforeValidator(_whole_number)  # JSON does not tell 5.0 from 5
Integer = Annotated[int, _WHOLE]
Count = Annotated[int, Field(ge=0), _WHOLE]
Positive = Annotated[int, Field(ge=1), _WHOLE]
NumLogprobs = Annotated[int, Field(ge=0, le=limits.MAX_LOGPROBS), _WHOLE]
TopK = Annotated[int, Field(ge=-1), _WHOLE]
Temperature = Annotated[float, Field(ge=0, le=100)]
Probability = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
# llama.cpp's clients send -1 for a seed or a cap that they do not want to set.
OrUnset = Annotated[Item | None, BeforeValidator(_unless_minus_one)]
# Another server's field. Clients give such names other meanings too, so a value of another shape is an unknown field.
Borrowed = Annotated[Item | None, WrapValidator(_ignored_if_unreadable)]
Label = Annotated[str, Field(max_length=limits.MAX_NAME_LENGTH)]
Name = Annotated[Label, Field(min_length=1)]
JsonSchema = Annotated[dict[str, Any], AfterValidator(_small_enough)]
_StopList = Annotated[
    Many[Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]], Field(max_length=limits.MAX_STOP_STRINGS)
]
StopStrings = Annotated[_StopList, BeforeValidator(_listed, str | _StopList)]
History = Annotated[Many[Item], Field(max_length=limits.MAX_MESSAGES)]
Tools = Annotated[Many[Item], Field(max_length=limits.MAX_TOOLS)]

ANY_OBJECT = {"type": "object"}
IMAGE_KINDS = ("image", "image_url", "input_image")
_TEXT_KINDS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")


class Sharing(Schema):
    """Who is asking and how urgently, which decides when a request runs and nothing of its reply."""

    user: Borrowed[str | int] = None
    safety_identifier: Borrowed[str] = None  # OpenAI's successor to `user`
    priority: Borrowed[Integer] = None  # vLLM's

    def user_name(self) -> str:
        return (self.safety_identifier or "") if self.user in (None, "") else str(self.user)


class TextPart(Schema):
    type: str = Field(examples=["text"])
    text: str | None = None
    refusal: str | None = None

    @model_validator(mode="after")
    def _is_readable(self, info: ValidationInfo) -> Self:
        self.require_readable(info)
        return self

    def require_readable(self, info: ValidationInfo) -> None:
        if self.type not in _TEXT_KINDS:
            raise self.refusal_of_kind(info)
        if self.text is None and self.refusal is None:
            raise ValueError('must be an object like {"type": "text", "text": "..."}')

    def refusal_of_kind(self, info: ValidationInfo) -> CannotHonour:
        return not_text(self.type, info)


Content = Annotated[Many[TextPart], or_text(TextPart)]


def text_of(parts: Sequence[TextPart]) -> str:
    return "\n".join(part.text or part.refusal or "" for part in parts)
