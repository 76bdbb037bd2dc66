"""The requests of /api/chat and /api/generate."""
# ruff: noqa: RUF012  (pydantic copies defaults)

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from gateway.dialects.common.conversations import (
    FunctionTool,
    arguments_text,
    ends_in_mid_turn,
    with_effort,
    with_thoughts_attached,
)
from gateway.dialects.common.media import notice, noting_past_media
from gateway.dialects.common.schema import (
    ANY_OBJECT,
    History,
    Integer,
    JsonSchema,
    Label,
    Many,
    NumLogprobs,
    OrUnset,
    Penalty,
    Probability,
    RepetitionPenalty,
    Schema,
    StopStrings,
    Temperature,
    Tools,
    TopK,
)
from gateway.dialects.openai.messages import PastCall
from gateway.errors import unsupported
from gateway.http.body import CannotHonour, model_reads_images
from gateway.json_encoding import Json
from gateway.request import Conversation, GenerationRequest, Image, Infill, Message, Prompt, ToolCall


def _readable(images: list[Any], info: ValidationInfo) -> list[str]:
    if images and not model_reads_images(info):
        raise CannotHonour("the model reads only text, so an image")
    if not all(isinstance(image, str) for image in images):
        raise ValueError("each image must be a string of base64")
    return images


def _with_images_noted(message: Json, info: ValidationInfo) -> Json:
    images, text = message.get("images"), message.get("content") or ""
    if not images or not isinstance(text, str) or model_reads_images(info):
        return message
    return message | {"images": [], "content": "\n".join(filter(None, (text, notice("image", info))))}


def _as_schema(given: object) -> object:
    if isinstance(given, str) and given not in ("", "json"):
        raise ValueError('must be "json" or a JSON schema')
    return {"": None, "json": ANY_OBJECT}[given] if isinstance(given, str) else given


Images = Annotated[list[Any], AfterValidator(_readable)]


class OllamaOptions(Schema):
    """Those that Ollama applies when it loads a model, such as num_ctx, are the server's flags here."""

    num_predict: Integer = -1
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    min_p: Probability | None = None
    repeat_penalty: RepetitionPenalty | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty = 0.0
    seed: OrUnset[Integer] = None
    stop: StopStrings = []


class OllamaRequest(Schema):
    model: str | None = None
    stream: bool = True
    options: OllamaOptions = Field(default_factory=OllamaOptions)
    format: Annotated[JsonSchema | None, BeforeValidator(_as_schema, Literal["", "json"] | dict[str, Any])] = None
    think: bool | Label | None = None
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0

    def _request(self, prompts: Sequence[Prompt], prompt_field: str) -> GenerationRequest:
        options = self.options
        return GenerationRequest(
            prompts=prompts,
            prompt_field=prompt_field,
            max_tokens=options.num_predict if options.num_predict > 0 else None,
            temperature=options.temperature,
            top_p=options.top_p,
            top_k=options.top_k,
            min_p=options.min_p,
            repetition_penalty=options.repeat_penalty,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            seed=options.seed,
            stop_strings=options.stop,
            num_logprobs=self.top_logprobs if self.logprobs else None,
            answer_schema=self.format,
        )

    def _with_thinking(self, conversation: Conversation) -> Conversation:
        if isinstance(self.think, str):
            return with_effort(conversation, self.think)
        return replace(conversation, thinking=self.think)


class OllamaMessage(Schema):
    role: Literal["system", "developer", "user", "assistant", "thinking", "tool"]
    content: str = ""
    thinking: str = ""
    images: Images = []
    tool_calls: Many[PastCall] = []
    tool_name: Label | None = None
    tool_call_id: Label | None = None


class OllamaChatRequest(OllamaRequest):
    messages: Annotated[History[OllamaMessage], noting_past_media(_with_images_noted)] = []
    tools: Tools[FunctionTool] = []

    def to_request(self) -> GenerationRequest:
        messages = with_thoughts_attached(_paired(self.messages), [message.role for message in self.messages])
        tools = [tool.function.to_tool() for tool in self.tools]
        conversation = Conversation(messages, tools, continues_last=ends_in_mid_turn(messages))
        return self._request([self._with_thinking(conversation)] if messages else [], "messages")


class OllamaGenerateRequest(OllamaRequest):
    prompt: str = ""
    suffix: str = ""  # the text after the reply, for fill in the middle
    system: str = ""
    raw: bool = False
    images: Images = []

    def to_request(self) -> GenerationRequest:
        if self.images and (self.raw or self.suffix):
            raise unsupported("images", "with raw or suffix there is no chat template to place it, so an image")
        if self.suffix:
            return self._request([Infill(self.prompt, self.suffix)], "prompt")
        system = [Message("system", self.system)] if self.system else []
        question = _with_images(Message("user", self.prompt), self.images, "images")
        prompt = self.prompt if self.raw else self._with_thinking(Conversation([*system, question]))
        return self._request([prompt] if self.prompt or self.images else [], "prompt")


def _with_images(message: Message, sources: Sequence[str], param: str) -> Message:
    """As in Ollama, they come before the text."""
    return replace(message, images=tuple(Image(source, f"{param}[{index}]") for index, source in enumerate(sources)))


def _paired(given: Sequence[OllamaMessage]) -> list[Message]:
    """Templates tie a result to its call by id. Ollama's clients go by the tool's name and the order."""
    messages: list[Message] = []
    unanswered: dict[str, list[str]] = {}  # ids by the tool's name, last call first
    for index, message in enumerate(given):
        if message.role == "thinking":
            thought = Message("assistant", reasoning=message.content or message.thinking)
            messages.append(_with_images(thought, message.images, f"messages[{index}].images"))
            continue
        calls = [
            ToolCall(call.id or f"call_{index}_{place}", call.function.name, arguments_text(call.function.arguments))
            for place, call in enumerate(message.tool_calls)
        ]
        call_id = message.tool_call_id
        if calls:
            unanswered = {"": [call.id for call in reversed(calls)]}
            for call in reversed(calls):
                unanswered.setdefault(call.name, []).append(call.id)
        elif message.role == "tool" and not call_id and (ids := unanswered.get(message.tool_name or "")):
            call_id = ids.pop()
        said = Message(message.role, message.content, message.tool_name, message.thinking, calls, call_id)
        messages.append(_with_images(said, message.images, f"messages[{index}].images"))
    return messages
