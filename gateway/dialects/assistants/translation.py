"""A run and its thread, as the gateway's one request."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from gateway.dialects.assistants.objects import MESSAGE
from gateway.dialects.common.conversations import FunctionTool, with_assistant_turns_joined, with_effort, with_tools
from gateway.dialects.openai.options import ResponseFormat
from gateway.errors import bad_field
from gateway.json_encoding import Json
from gateway.request import Conversation, GenerationRequest, Message, ToolCall


def to_request(run: Json, thread: Sequence[Json]) -> GenerationRequest:
    """`thread` has the messages and the steps of all its runs, oldest first."""
    messages = [Message("system", run["instructions"])] if run["instructions"] else []
    messages += with_assistant_turns_joined(_messages(_truncated(_without_erased_runs(thread), run)))
    if not messages:
        raise bad_field("thread", "there is nothing to answer")
    cap, answer_format = run["max_completion_tokens"], run["response_format"]
    return GenerationRequest(
        prompts=[with_effort(offering_tools(Conversation(messages), run), run["reasoning_effort"])],
        prompt_field="thread",
        max_tokens=None if cap is None else cap - run["_spent"]["completion_tokens"],
        temperature=run["temperature"],
        top_p=run["top_p"],
        answer_schema=None if answer_format == "auto" else ResponseFormat(**answer_format).answer_schema(),
    )


def offering_tools(conversation: Conversation, run: Json) -> Conversation:
    tools = [FunctionTool(**tool).function.to_tool() for tool in run["tools"]]
    choice: Any = "auto" if run["_turn"] else run["tool_choice"]  # or a run that must call would never end
    if isinstance(choice, dict):
        return with_tools(conversation, tools, "required", choice["function"]["name"], run["parallel_tool_calls"])
    return with_tools(conversation, tools, choice, None, run["parallel_tool_calls"])


def _without_erased_runs(thread: Sequence[Json]) -> list[Json]:
    """No route deletes a step, so a run's calls and their outputs go with the last of its messages."""
    wrote = {record["run_id"] for record in thread if record.get("type") == "message_creation"}
    erased = wrote - {record["run_id"] for record in thread if record["object"] == MESSAGE.name}
    return [record for record in thread if record["run_id"] not in erased]


def _truncated(thread: Sequence[Json], run: Json) -> Sequence[Json]:
    """The run's own messages do not count, or they would push out the question."""
    strategy = run["truncation_strategy"]
    places = [
        place
        for place, record in enumerate(thread)
        if record["object"] == MESSAGE.name and record["run_id"] != run["id"]
    ]
    if strategy["type"] == "auto" or strategy["last_messages"] >= len(places):
        return thread
    return thread[places[-strategy["last_messages"]] :]


def _messages(thread: Sequence[Json]) -> Iterator[Message]:
    """The model may write text after its calls, so their outputs wait for the end of its turn."""
    for _, turn in groupby(thread, lambda record: (record["run_id"], record.get("_turn"))):
        outputs: list[Message] = []
        for record in turn:
            reasoning = record.get("_reasoning", "")
            if record["object"] == MESSAGE.name:
                text = "\n".join(part["text"]["value"] for part in record["content"])
                if text or record["status"] == "completed":
                    yield Message(record["role"], text, reasoning=reasoning)
            elif record["type"] == "tool_calls" and record["status"] == "completed":
                functions = {call["id"]: call["function"] for call in record["step_details"]["tool_calls"]}
                calls = [ToolCall(key, each["name"], each["arguments"]) for key, each in functions.items()]
                yield Message("assistant", reasoning=reasoning, tool_calls=calls)
                outputs += [Message("tool", each["output"], tool_call_id=key) for key, each in functions.items()]
        yield from outputs
