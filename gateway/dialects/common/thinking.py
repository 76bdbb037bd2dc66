"""The ways in which OpenAI-style requests turn reasoning on or off, and hand it back."""

from dataclasses import replace
from typing import Self

from pydantic import Field, model_validator

from gateway.dialects.common.conversations import with_effort
from gateway.dialects.common.schema import Borrowed, Content, Count, Label, Schema, TextPart, text_of
from gateway.request import Conversation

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


class MessagePart(TextPart):
    """Text, or a thought as Anthropic, Mistral or the AI SDK spell it."""

    thinking: Borrowed[Content] = None

    @property
    def is_thought(self) -> bool:
        return self.type in _THOUGHT_KINDS

    @model_validator(mode="after")
    def _is_text(self) -> Self:
        if not self.is_thought:
            self.require_text()
        elif self.thinking:
            self.text = text_of(self.thinking)
        return self


def text_and_reasoning(role: str, parts: list[MessagePart]) -> tuple[str, str]:
    """Templates show only an assistant's reasoning, so a thought in another's message stays text."""
    if role != "assistant":
        return text_of(parts), ""
    thoughts = [part for part in parts if part.is_thought and part.text]
    return text_of([part for part in parts if not part.is_thought]), text_of(thoughts)
