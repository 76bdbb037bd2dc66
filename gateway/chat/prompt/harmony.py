"""Write a conversation in Harmony, as OpenAI documents it for gpt-oss.

The template gives only the start: the system message, the instructions and the tools. Of the rest it would drop later
instructions and all calls but a message's first, pass preambles off as reasoning, and quote results a second time.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gateway.chat.formats import HARMONY, json_dumps
from gateway.chat.json_schema import JsonSchema, followed, named_in
from gateway.chat.prompt.history import Entry
from gateway.chat.prompt.past_calls import with_past_calls
from gateway.request import Message, Tool

REMEDY = "all that follows the instructions and the tools, in Harmony's documented form"

_ASSISTANT, _DEVELOPER, _USER = "<|start|>assistant", "<|start|>developer<|message|>", "<|start|>user<|message|>"
_END = "<|end|>"
_SCALARS = ("string", "number", "integer", "boolean")
_STRUCTURE = {"properties", "items", "prefixItems", "anyOf", "oneOf", "allOf", "$ref", "const", "enum"}


def harmony_prompt(
    run_template: Callable[[list[Entry], Sequence[Tool]], str],
    messages: Sequence[Message],
    tools: Sequence[Tool],
    answer_schema: JsonSchema | None,
) -> str:
    """Up to the end of the last message."""
    leading = list(itertools.takewhile(lambda message: message.role in ("system", "developer"), messages))
    instructions = "\n\n".join(message.content for message in leading if message.content)
    entries: list[Entry] = [{"role": "system", "content": instructions}] if instructions else []
    rendered = run_template([*entries, {"role": "user", "content": ""}], [_legible(tool) for tool in tools])
    start = rendered[: rendered.rindex(_USER)]
    if answer_schema is not None:
        start = start.removesuffix(_END).rstrip("\n") + "\n\n" if instructions or tools else start + _DEVELOPER
        start += f"# Response Formats\n\n## answer\n\n{json_dumps(answer_schema)}{_END}"
    return start + "".join(_turns(messages[len(leading) :]))


def _turns(messages: Sequence[Message]) -> Iterator[str]:
    """Reasoning is kept until a final answer follows it, as in the model's training."""
    answers = [index for index, each in enumerate(messages) if each.role == "assistant" and not each.tool_calls]
    last_answer = answers[-1] if answers else -1
    names: dict[str | None, str] = {}
    for index, (message, calls) in enumerate(with_past_calls(messages, HARMONY)):
        if message.role == "tool":
            name = names.get(message.tool_call_id) or message.name or "unknown"
            yield f"<|start|>functions.{name} to=assistant<|channel|>commentary<|message|>{message.content}{_END}"
        elif message.role != "assistant":
            yield (_USER if message.role == "user" else _DEVELOPER) + message.content + _END
        elif not calls:
            yield _ASSISTANT + HARMONY.answer_lead + message.content + _END
        else:
            if message.reasoning and index > last_answer:
                yield _ASSISTANT + HARMONY.thought.opening + message.reasoning + _END
            if message.content:
                yield f"{_ASSISTANT}<|channel|>commentary<|message|>{message.content}{_END}"
            yield f"{_ASSISTANT}{HARMONY.write(calls)}<|call|>"
            names |= {call.id: call.name for call in calls}


def _legible(tool: Tool) -> Tool:
    """The template shows a nested type as `any`, or fails on it. So its schema goes into the description."""
    root = tool.parameters or {}
    top = followed(root, root)
    unshown = {key: top[key] for key in ("$defs", "definitions", "anyOf", "oneOf", "allOf") if key in top}
    properties = {name: _legible_parameter(schema) for name, schema in named_in(top, "properties").items()}
    required = top["required"] if isinstance(top.get("required"), list) else []
    parameters = {"type": "object", "properties": properties, "required": required}
    return replace(tool, description=_with_schema(tool.description, unshown), parameters=parameters)


def _legible_parameter(schema: object) -> dict[str, Any]:
    if not isinstance(schema, Mapping):
        return {}
    description = str(schema.get("description") or "")
    if _is_flat(schema):
        return {**schema, "description": description}
    unshown = {key: value for key, value in schema.items() if key != "description"}
    kind = {"type": schema["type"]} if isinstance(schema.get("type"), str) else {}
    return {**kind, "description": _with_schema(description, unshown)}


def _is_flat(schema: JsonSchema) -> bool:
    structure, items = _STRUCTURE & schema.keys(), schema.get("items")
    if structure == {"items"}:
        return isinstance(items, Mapping) and items.get("type") in _SCALARS and not _STRUCTURE & items.keys()
    if structure == {"enum"}:
        is_text = schema.get("type") == "string" and isinstance(schema.get("default", ""), str)
        return is_text and isinstance(schema["enum"], list)
    return not structure


def _with_schema(description: str, schema: JsonSchema) -> str:
    return f"{description} JSON schema: {json_dumps(schema)}".lstrip() if schema else description
