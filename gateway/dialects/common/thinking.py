"""The ways in which OpenAI-style requests turn reasoning on or off, and hand it back."""

from dataclasses import replace

from pydantic import Field, ValidationInfo

from gateway.dialects.common.conversations import with_effort
from gateway.dialects.common.images import ContentPart, pieces_of
from gateway.dialects.common.schema import Borrowed, Content, Count, Label, Schema, text_of
from gateway.request import Conversation, Message, with_content

_SWITCH_TYPES = {"enabled": True, "adaptive": True, "disabled": False}
_THOUGHT_KINDS = ("thinking", "redacted_thinking", "reasoning")


class ThinkingOptions(Schema):
    """Anthropic's form, which DeepSeek, GLM and Kimi take in chat."""

    type: Borrowed[str] = Field(None, examples=list(_SWITCH_TYPES))
    budget_tokens: Borrowed[Count] = None


class ReasoningOptions(Schema):
    effort: Label | None = None
    enabled: Borrowed[bool] = None  # this and the next are OpenRouter's
    max_tokens: Borrowed[Count] = None


class ThinkingSwitches(Schema):
    reasoning: Borrowed[ReasoningOptions] = None
    thinking: Borrowed[ThinkingOptions | bool] = None
    enable_thinking: Borrowed[bool] = None  # Qwen's
    think: Borrowed[bool] = None  # Ollama's

    @property
    def thinking_budget(self) -> int | None:
        budget = self.thinking.budget_tokens if isinstance(self.thinking, ThinkingOptions) else None
        return self.reasoning.max_tokens if budget is None and self.reasoning else budget

    def with_thinking(self, conversation: Conversation, effort: str | None = None) -> Conversation:
        """A switch wins over an effort, as clients send their usual effort even with thinking turned off."""
        reasoning, thinking = self.reasoning or ReasoningOptions(), self.thinking
        typed = _SWITCH_TYPES.get(thinking.type or "") if isinstance(thinking, ThinkingOptions) else thinking
        switches = (self.enable_thinking, typed, self.think, reasoning.enabled)
        switch = next((each for each in switches if each is not None), None)
        if switch is not False:
            conversation = with_effort(conversation, effort or reasoning.effort)
        return conversation if switch is None else replace(conversation, thinking=switch)


class MessagePart(ContentPart):
    """Text, an image, or a thought as Anthropic, Mistral or the AI SDK spell it."""

    thinking: Borrowed[Content] = None

    @property
    def is_thought(self) -> bool:
        return self.type in _THOUGHT_KINDS

    def require_readable(self, info: ValidationInfo) -> None:
        if not self.is_thought:
            super().require_readable(info)
        elif self.thinking:
            self.text = text_of(self.thinking)


def with_parts(message: Message, parts: list[MessagePart], param: str) -> Message:
    """Templates show only an assistant's reasoning, so a thought in another's message stays text."""
    pieces = pieces_of(parts, param)
    if message.role != "assistant":
        return with_content(message, pieces)
    thoughts = [part for part in parts if part.is_thought and part.text]
    said = (piece for part, piece in zip(parts, pieces, strict=True) if not part.is_thought)
    return with_content(replace(message, reasoning=message.reasoning or text_of(thoughts)), said)
