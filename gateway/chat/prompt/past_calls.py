"""Put the history's calls and results in a state that any template takes."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gateway.chat.formats import CallFormat, PastCall, json_dumps
from gateway.limits import MAX_JSON_DEPTH
from gateway.request import Message, ToolCall


def with_past_calls(messages: Sequence[Message], calls: CallFormat) -> Iterator[tuple[Message, list[PastCall]]]:
    """Calls get ids that the model knows. Results come in their calls' order, which is all that most templates show."""
    numbers = itertools.count()
    awaited: list[tuple[str, str]] = []  # the client's id and ours
    for is_result, run in itertools.groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            yield from ((result, []) for result in _in_order(list(run), awaited))
            continue
        for message in run:
            past = [_past_call(call, calls, next(numbers)) for call in message.tool_calls]
            if past:
                awaited = [(given.id, ours.id) for given, ours in zip(message.tool_calls, past, strict=True)]
            yield message, past


def _in_order(results: list[Message], awaited: list[tuple[str, str]]) -> list[Message]:
    places = {given: place for place, (given, _) in enumerate(awaited)}
    if len(places) < len(awaited):  # ids that repeat tell nothing
        places = {}
    placed = [(places.get(result.tool_call_id or "", place), result) for place, result in enumerate(results)]
    return [
        replace(result, tool_call_id=awaited[place][1]) if place < len(awaited) else result
        for place, result in sorted(placed, key=lambda pair: pair[0])
    ]


def _past_call(call: ToolCall, calls: CallFormat, number: int) -> PastCall:
    call_id = calls.id.format(name=call.name, number=number) or call.id or f"call_{number}"
    text = call.arguments.strip() or "{}"
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError):
        arguments = text
    if isinstance(arguments, dict) and _is_shallow(arguments):
        return PastCall(call_id, call.name, arguments, text)
    # Templates take an object, and the model is best served by seeing what it wrote.
    arguments = {} if arguments is None else {"invalid_json": text}
    return PastCall(call_id, call.name, arguments, json_dumps(arguments))


def _is_shallow(value: object) -> bool:
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        containers = [
            each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
        ]
        level = [item for container in containers for item in container]
    return not level
