"""Which images, sounds and files the model is only told about, as it cannot read them.

A client sends its whole history with every request, so refusing one part of it would end the conversation. Only what
the user has just attached is refused, since the user can still take that back. All this works on the request as it
came, and leaves whatever is malformed to the schema.
"""

from collections.abc import Callable, Sequence
from typing import Annotated, TypeVar

from pydantic import BeforeValidator, ValidationInfo

from gateway.dialects.common.schema import IMAGE_KINDS, readable
from gateway.http.body import model_reads_images
from gateway.json_encoding import Json

Part = TypeVar("Part")

_NOUNS = {
    **dict.fromkeys(IMAGE_KINDS, "image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("video", "video_url", "input_video"), "video"),
    **dict.fromkeys(("file", "input_file"), "file"),
    "document": "document",
}
_ROLES_OF_ITEMS = {  # Responses' items that have no role
    **dict.fromkeys(("reasoning", "function_call", "custom_tool_call"), "assistant"),
    **dict.fromkeys(("function_call_output", "custom_tool_call_output"), "tool"),
}
_RESULT_ROLES = ("tool", "function")


def notice(noun: str, info: ValidationInfo) -> str:
    return f"Error: you can read only {readable(info)}, so this {noun} is not shown."


def is_text_document(part: Json) -> bool:
    source = part.get("source")
    return part.get("type") == "document" and isinstance(source, dict) and source.get("type") in ("text", "content")


def _noted(part: object, info: ValidationInfo) -> object:
    if not isinstance(part, dict) or is_text_document(part) or (noun := _NOUNS.get(str(part.get("type")))) is None:
        return part
    return part if noun == "image" and model_reads_images(info) else {"type": "text", "text": notice(noun, info)}


InResult = Annotated[Part, BeforeValidator(_noted)]


def with_parts_noted(message: Json, info: ValidationInfo) -> Json:
    if not isinstance(content := message.get("content"), list):
        return message
    return message | {"content": [_noted(part, info) for part in content]}


def noting_past_media(with_notices: Callable[[Json, ValidationInfo], Json] = with_parts_noted) -> BeforeValidator:
    """For a history. `with_notices` takes the media out of one message."""

    def note(history: object, info: ValidationInfo) -> object:
        if not isinstance(history, list) or not all(isinstance(message, dict) for message in history):
            return history
        roles = [message.get("role") or _ROLES_OF_ITEMS.get(str(message.get("type"))) for message in history]
        new = _new_messages(roles)
        return [message if index in new else with_notices(message, info) for index, message in enumerate(history)]

    return BeforeValidator(note)


def _new_messages(roles: Sequence[object]) -> set[int]:
    """The places of the user's latest message and of any instructions, if nothing has answered them yet."""
    new: set[int] = set()
    has_user = False
    for index, role in reversed(list(enumerate(roles))):
        if role == "assistant" and index == len(roles) - 1:
            continue  # the reply goes on with it
        if role == "assistant" or role in _RESULT_ROLES:
            break
        # A tool message of OpenAI's cannot hold an image, so agents put it in a user message after the results.
        follows_result = index > 0 and roles[index - 1] in _RESULT_ROLES
        if role != "user" or not (has_user or follows_result):
            new.add(index)
        has_user |= role == "user"
    return new
