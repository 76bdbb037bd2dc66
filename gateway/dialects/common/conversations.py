"""What the dialects share in building a `Conversation`."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Literal

from gateway.dialects.common.schema import JsonSchema, Name, Schema
from gateway.errors import bad_field, unsupported
from gateway.json_encoding import Json
from gateway.request import Conversation, Message, Tool, with_content


class Function(Schema):
    name: Name
    description: str = ""
    parameters: JsonSchema | None = None

    def to_tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters)


class FunctionTool(Schema):
    type: Literal["function"] = "function"
    function: Function


def arguments_text(arguments: Json | str) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def with_assistant_turns_joined(messages: Iterable[Message]) -> list[Message]:
    """Some dialects replay one turn as several items: its reasoning, its text and each call."""
    joined: list[Message] = []
    for role, run in groupby(messages, lambda message: message.role):
        pieces = list(run)
        joined += [_one_turn(pieces)] if role == "assistant" else pieces
    return joined


def with_thoughts_attached(messages: Sequence[Message], given_roles: Sequence[str]) -> list[Message]:
    """Some of Ollama's clients send a turn's reasoning as a message of its own, with the role `thinking`."""
    joined: list[Message] = []
    for _, run in groupby(zip(messages, given_roles, strict=True), lambda pair: pair[0].role):
        pieces, roles = zip(*run, strict=True)
        joined += [_one_turn(pieces)] if "thinking" in roles else pieces
    return joined


def _one_turn(pieces: Sequence[Message]) -> Message:
    turn = Message(
        "assistant",
        reasoning="\n".join(piece.reasoning for piece in pieces if piece.reasoning),
        tool_calls=[call for piece in pieces for call in piece.tool_calls],
    )
    return with_content(turn, (each for piece in pieces for each in piece.pieces()))


def ends_in_mid_turn(messages: Sequence[Message]) -> bool:
    """In Anthropic's and Ollama's dialects, the reply goes on with a last message that is the assistant's."""
    return bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls


def with_tools(
    conversation: Conversation,
    tools: Sequence[Tool],
    choice: Literal["auto", "none", "required"],
    required_tool: str | None = None,
    parallel: bool = True,
) -> Conversation:
    if choice == "required" and not tools:
        raise bad_field("tool_choice", "it requires a call, but the request has no tools")
    if required_tool is not None:
        _require_among(tools, [required_tool])
    return replace(
        conversation, tools=tools, tool_choice=choice, required_tool=required_tool, parallel_tool_calls=parallel
    )


def with_allowed_tools(conversation: Conversation, names: Sequence[str]) -> Conversation:
    """For a conversation that has its tools and its tool choice."""
    if conversation.tool_choice == "required" and not names:
        raise bad_field("tool_choice", "it requires a call, but allows none of the request's tools")
    _require_among(conversation.tools, names)
    return replace(conversation, allowed_tools=frozenset(names))


def _require_among(tools: Sequence[Tool], names: Sequence[str]) -> None:
    if unknown := set(names) - {tool.name for tool in tools}:
        raise bad_field("tool_choice", f"it names {min(unknown)!r}, which is not among the tools")


def with_effort(conversation: Conversation, effort: str | None) -> Conversation:
    if not effort:
        return conversation
    if effort == "none":
        return replace(conversation, thinking=False)
    return replace(conversation, thinking=True, reasoning_effort=effort)


def refuse_lone_hosted_tool(hosted_kinds: Sequence[str], own_tools: Sequence[Tool]) -> None:
    """Agents offer the provider's web search beside their own tools, and work without it. Alone, it is the point."""
    if hosted_kinds and not own_tools:
        raise unsupported("tools", f"the server runs no tools itself, so a tool of type {hosted_kinds[0][:40]!r}")
