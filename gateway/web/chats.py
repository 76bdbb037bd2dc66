"""The routes under /conversations, where the web page keeps its chats. They generate nothing.

A page that is being left cannot wait for an answer. So it names its chats and messages itself, and its saves may arrive
twice or out of order: a chat takes each id once, and the ids of dropped messages and deleted chats are remembered.
"""
# ruff: noqa: RUF012  (pydantic copies defaults)

import secrets
import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from fastapi import Response
from pydantic import AfterValidator, Field

from gateway.dialects.common.schema import Count, History, Label, Schema
from gateway.errors import ApiError, bad_field
from gateway.http.store_routes import Routes, json_response
from gateway.json_encoding import Json, to_json
from gateway.limits import MAX_MESSAGES
from gateway.request import Caller
from gateway.store.database import StoreDisabled, Tables
from gateway.store.paging import Paging
from gateway.store.records import Kind, not_found

_CHAT = Kind("conversation", "chat")
_MESSAGE = Kind("conversation.message", "msg")
_DROPPED = Kind("conversation.dropped", "msg")
_DELETED = Kind("conversation.deleted", "chat")
_MAX_FIGURES_BYTES = 16 * 2**10
_TITLE_LENGTH = 60  # of one that is taken from a message

ChatId = Annotated[str, Field(pattern=r"^chat_[0-9a-f]{30}$")]
MessageId = Annotated[str, Field(pattern=r"^[0-9A-Za-z_-]{1,64}$")]


def _few_enough(figures: Json) -> Json:
    if len(to_json(figures)) > _MAX_FIGURES_BYTES:
        raise ValueError(f"a message's figures may take {_MAX_FIGURES_BYTES} bytes")
    return figures


class KeptMessage(Schema):
    id: MessageId = Field(default_factory=lambda: f"msg_{secrets.token_hex(15)}")
    role: Literal["system", "user", "assistant"]
    content: str = ""
    reasoning: str = ""
    figures: Annotated[dict[str, Any], AfterValidator(_few_enough)] = {}


class MoreMessages(Schema):
    messages: History[KeptMessage]
    keep: Count | None = None
    replacing: History[MessageId] | None = None


class NewConversation(MoreMessages):
    id: ChatId | None = None
    title: Label = ""
    messages: History[KeptMessage] = []


class NewTitle(Schema):
    title: Label


class ConversationPaging(Paging):
    limit: int = Field(100, ge=1, le=1000)


def add_chat_routes(routes: Routes) -> None:
    async def list_chats(caller: Caller, paging: Paging) -> Response:
        """This is how the page learns whether anything is kept, and under which name."""
        try:
            page = await routes.store.run(lambda tables: tables.records.page(_CHAT, paging), caller.key_name)
        except StoreDisabled as refusal:
            page = {"stored": False, "reason": refusal.message, "data": [], "has_more": False}
        return json_response(to_json({"stored": True, "owner": caller.key_name} | page))

    routes.add("GET /conversations", list_chats, ConversationPaging)
    routes.add_transactions(
        [
            ("POST /conversations", _create, NewConversation),
            ("GET /conversations/{chat_id}", _read, None),
            ("PATCH /conversations/{chat_id}", _rename, NewTitle),
            ("DELETE /conversations/{chat_id}", _delete, None),
            ("POST /conversations/{chat_id}/messages", _extend, MoreMessages),
        ]
    )


def _create(tables: Tables, new: NewConversation) -> Json:
    if new.id and tables.records.has(_deletion_id(new.id)):
        raise not_found(_CHAT.noun, new.id)
    if new.id and tables.records.has(new.id):
        return _extend(tables, new, new.id)
    chat = tables.records.add(_CHAT, {"title": new.title, "updated_at": int(time.time())}, record_id=new.id)
    return _extend(tables, new, chat["id"])


def _read(tables: Tables, chat_id: str) -> Json:
    chat = tables.records.get(_CHAT, chat_id)
    records = tables.records.within(chat_id, _MESSAGE)
    return chat | {"messages": [{"id": _message_id(record), **record["message"]} for record in records]}


def _rename(tables: Tables, new: NewTitle, chat_id: str) -> Json:
    return tables.records.update(tables.records.get(_CHAT, chat_id), title=new.title)


def _delete(tables: Tables, chat_id: str) -> Json:
    chat = tables.records.get(_CHAT, chat_id)
    tables.records.add(_DELETED, {}, record_id=_deletion_id(chat_id), like=chat_id)
    return tables.records.delete(chat)


def _extend(tables: Tables, more: MoreMessages, chat_id: str) -> Json:
    chat = tables.records.get(_CHAT, chat_id)
    by_record_id = {_record_id(chat_id, message.id): message for message in more.messages}
    new = {record_id: message for record_id, message in by_record_id.items() if not tables.records.has(record_id)}
    if more.messages and not new:
        return chat
    if more.keep is not None:
        _replace_after(tables, chat_id, more.keep, more)
    if tables.records.count(_MESSAGE, chat_id) + len(new) > MAX_MESSAGES:
        raise bad_field("messages", f"a conversation may have {MAX_MESSAGES} messages")
    for record_id, message in new.items():
        tables.records.add(_MESSAGE, {"message": message.model_dump(exclude={"id"})}, chat_id, record_id)
    tables.records.make_newest(chat)
    return tables.records.update(chat, title=chat["title"] or _title(more.messages), updated_at=int(time.time()))


def _replace_after(tables: Tables, chat_id: str, keep: int, more: MoreMessages) -> None:
    """Drops what follows the first `keep` messages, but for those that the request has again."""
    if keep > (count := tables.records.count(_MESSAGE, chat_id)):
        raise ApiError(409, f"keep: the conversation has only {count} messages", param="keep", code="conflict")
    staying = {message.id for message in more.messages}
    following = {_message_id(record): record for record in tables.records.after_first(_MESSAGE, chat_id, keep)}
    going = (following.keys() if more.replacing is None else set(more.replacing)) - staying
    if following.keys() - staying - going:
        reason = "replacing: the conversation has other messages after those to keep"
        raise ApiError(409, reason, param="replacing", code="conflict")
    for message_id in going:
        if message_id in following:
            tables.records.delete(following[message_id])
        if not tables.records.has(record_id := _record_id(chat_id, message_id)):
            tables.records.add(_DROPPED, {}, chat_id, record_id)


def _record_id(chat_id: str, message_id: str) -> str:
    """A message's id is unique only in its chat."""
    return f"{chat_id}/{message_id}"


def _deletion_id(chat_id: str) -> str:
    """Not the chat's own id, which may still be a client's place in the list."""
    return f"deleted/{chat_id}"


def _message_id(record: Json) -> str:
    return str(record["id"].rpartition("/")[2])


def _title(messages: Sequence[KeptMessage]) -> str:
    question = next((message.content for message in messages if message.role == "user"), "")
    return question.lstrip()[:_TITLE_LENGTH].partition("\n")[0].rstrip()
