"""The routes under /conversations, where the web page keeps its chats. They generate nothing.

A page that is being left cannot wait for an answer. So it names its chats, messages and images itself, and its saves
may arrive twice or out of order: a chat takes each id once, and the ids of deleted chats are remembered.
"""
# ruff: noqa: RUF012  (pydantic copies defaults)

import secrets
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from fastapi import Response
from pydantic import AfterValidator, Field

from gateway.dialects.common.schema import Count, History, Label, Many, Schema
from gateway.errors import bad_field
from gateway.http.store_routes import Routes, json_response
from gateway.json_encoding import Json, to_json
from gateway.limits import MAX_MESSAGES
from gateway.request import Caller
from gateway.store.chats import CHAT, StoredChat
from gateway.store.database import StoreDisabled, Tables
from gateway.store.paging import Paging
from gateway.web.search import search_chats

_MAX_FIGURES_BYTES = 16 * 2**10
_MAX_IMAGES = 64  # in a message
_TITLE_LENGTH = 60  # of one that is taken from a message

ChatId = Annotated[str, Field(pattern=r"^chat_[0-9a-f]{30}$")]
MessageId = Annotated[str, Field(pattern=r"^[0-9A-Za-z_-]{1,64}$")]
ImageId = MessageId
Place = Annotated[str, Field(pattern=r"^[0-9A-Za-z_-]{0,64}$")]  # a message's id, or empty for the start of the chat


def _few_enough(figures: Json) -> Json:
    if len(to_json(figures)) > _MAX_FIGURES_BYTES:
        raise ValueError(f"a message's figures may take {_MAX_FIGURES_BYTES} bytes")
    return figures


class NamedImage(Schema):
    id: ImageId
    name: Label = ""


class NewImage(Schema):
    id: ImageId
    url: str = Field(pattern=r"^data:image/(png|jpeg|webp|gif);base64,[0-9A-Za-z+/]+={0,2}$")


class KeptMessage(Schema):
    id: MessageId = Field(default_factory=lambda: f"msg_{secrets.token_hex(15)}")
    parent: Place | None = None
    role: Literal["system", "user", "assistant"]
    content: str = ""
    reasoning: str = ""
    figures: Annotated[dict[str, Any], AfterValidator(_few_enough)] = {}
    images: Annotated[Many[NamedImage], Field(max_length=_MAX_IMAGES)] = []

    def stored(self) -> Json:
        return self.model_dump(exclude={"id", "parent"} if self.images else {"id", "parent", "images"})


class MoreMessages(Schema):
    """A message without a `parent` follows the one before it, or else the chat's `current`. By default the last one
    becomes `current`. Naming a message that the chat lacks is a 409.

    With `keep`, the messages follow the first `keep` of the version in use, and the rest become an earlier version.
    With `replacing` too, it is a 409 if one of the rest is not in that list.
    """

    messages: History[KeptMessage]
    current: Place | None = None
    model: Label | None = None
    keep: Count | None = None
    replacing: History[MessageId] | None = None


class NewConversation(MoreMessages):
    """An `id` that exists is appended to, and a deleted one is a 404. The first question is the default title."""

    id: ChatId | None = None
    title: Label = ""
    messages: History[KeptMessage] = []


class NewTitle(Schema):
    title: Label


class ConversationPaging(Paging):
    limit: int = Field(100, ge=1, le=1000)
    search: Label = ""


def add_chat_routes(routes: Routes) -> None:
    async def list_chats(caller: Caller, paging: ConversationPaging) -> Response:
        """This is how the page learns whether anything is kept, and under which name."""
        try:
            if paging.search:
                page = await search_chats(routes.store, caller.key_name, paging.search, paging)
            else:
                page = await routes.store.run(lambda tables: tables.records.page(CHAT, paging), caller.key_name)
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
            ("GET /conversations/{chat_id}/tree", _read_tree, None),
            ("POST /conversations/{chat_id}/messages", _extend, MoreMessages),
            ("POST /conversations/{chat_id}/images", _add_image, NewImage),
            ("GET /conversations/{chat_id}/images/{image_id}", _read_image, None),
        ]
    )


def _create(tables: Tables, new: NewConversation) -> Json:
    return _save(StoredChat.open_or_create(tables.records, new.id, new.title), new)


def _read(tables: Tables, chat_id: str) -> Json:
    chat = StoredChat(tables.records, chat_id)
    return chat.summary | {"messages": chat.path()}


def _read_tree(tables: Tables, chat_id: str) -> Json:
    chat = StoredChat(tables.records, chat_id)
    return chat.summary | {"messages": chat.tree()}


def _rename(tables: Tables, new: NewTitle, chat_id: str) -> Json:
    return StoredChat(tables.records, chat_id).update(title=new.title)


def _delete(tables: Tables, chat_id: str) -> Json:
    return StoredChat(tables.records, chat_id).delete()


def _extend(tables: Tables, more: MoreMessages, chat_id: str) -> Json:
    return _save(StoredChat(tables.records, chat_id), more)


def _add_image(tables: Tables, image: NewImage, chat_id: str) -> Json:
    StoredChat(tables.records, chat_id).add_image(image.id, image.url)
    return {"id": image.id}


def _read_image(tables: Tables, chat_id: str, image_id: str) -> Json:
    return {"id": image_id, "url": StoredChat(tables.records, chat_id).image_url(image_id)}


def _save(chat: StoredChat, more: MoreMessages) -> Json:
    given = {message.id: message for message in more.messages}
    new = [message for message in given.values() if not chat.has_seen(message.id)]
    if given and not new:  # a repeated or overtaken save, whose `current` and `model` are stale
        return chat.summary
    if chat.num_messages() + len(new) > MAX_MESSAGES:
        raise bad_field("messages", f"a conversation may have {MAX_MESSAGES} messages")
    end = chat.summary["current"] if more.keep is None else chat.cut(more.keep, given, more.replacing)
    for message in new:
        chat.add(message.id, end if message.parent is None else message.parent, message.stored())
        end = message.id
    if new or more.keep is not None:
        chat.note_writing()
    return chat.update(
        title=chat.summary["title"] or _title(more.messages),
        current=end if more.current is None else chat.require("current", more.current),
        model=chat.summary["model"] if more.model is None else more.model,
    )


def _title(messages: Sequence[KeptMessage]) -> str:
    question = next((message.content for message in messages if message.role == "user"), "")
    return question.lstrip()[:_TITLE_LENGTH].partition("\n")[0].rstrip()
