"""The web page's chats as records: a tree of messages in each, and the images that those name.

An edit or a regeneration adds a sibling and erases nothing. A chat's `current` is the last message of the version that
is in use. The empty id stands for the start of the chat, both there and as a message's `parent`.
"""

import time
from collections.abc import Collection

from gateway.errors import ApiError
from gateway.json_encoding import Json
from gateway.store.records import Kind, Records, not_found

CHAT = Kind("conversation", "chat")
_MESSAGE = Kind("conversation.message", "msg")
_IMAGE = Kind("conversation.image", "img")
_DROPPED = Kind("conversation.dropped", "msg")  # a message that was replaced before it arrived
_DELETED = Kind("conversation.deleted", "chat")


def conflict(param: str, reason: str) -> ApiError:
    return ApiError(409, f"{param}: {reason}", param=param, code="conflict")


class StoredChat:
    """One chat, for the length of a transaction. A message's parent is always older than it, so there are no cycles."""

    def __init__(self, records: Records, chat_id: str) -> None:
        self._records = records
        self.id = chat_id
        self.summary = records.get(CHAT, chat_id)

    @classmethod
    def open_or_create(cls, records: Records, chat_id: str | None, title: str) -> "StoredChat":
        if chat_id and records.has(_deletion_id(chat_id)):
            raise not_found(CHAT.noun, chat_id)
        if not (chat_id and records.has(chat_id)):
            fields = {"title": title, "updated_at": int(time.time()), "model": "", "current": ""}
            chat_id = str(records.add(CHAT, fields, record_id=chat_id)["id"])
        return cls(records, chat_id)

    def update(self, **changes: object) -> Json:
        self.summary = self._records.update(self.summary, **changes)
        return self.summary

    def note_writing(self) -> None:
        self._records.make_newest(self.summary)
        self.update(updated_at=int(time.time()))

    def delete(self) -> Json:
        self._records.add(_DELETED, {}, record_id=_deletion_id(self.id), like=self.id)
        return self._records.delete(self.summary)

    def num_messages(self) -> int:
        return self._records.count(_MESSAGE, self.id)

    def tree(self) -> list[Json]:
        """The messages of all versions, oldest first."""
        return [
            {"id": record["id"].rpartition("/")[2], "parent": record["parent"], **record["message"]}
            for record in self._records.within(self.id, _MESSAGE)
        ]

    def path(self) -> list[Json]:
        """The messages of the version in use, oldest first and without their parents."""
        path, wanted = [], self.summary["current"]
        for message in reversed(self.tree()):
            if message["id"] == wanted:
                wanted = message.pop("parent")
                path.append(message)
        return path[::-1]

    def has_seen(self, message_id: str) -> bool:
        return self._records.has(self._record_id(message_id))

    def require(self, param: str, message_id: str) -> str:
        if message_id and not self._records.has(self._record_id(message_id), _MESSAGE):
            raise conflict(param, f"the conversation has no message {message_id!r}")
        return message_id

    def add(self, message_id: str, parent: str, message: Json) -> None:
        fields = {"parent": self.require("parent", parent), "message": message}
        self._records.add(_MESSAGE, fields, self.id, self._record_id(message_id))

    def cut(self, keep: int, staying: Collection[str], replacing: Collection[str] | None) -> str:
        """Sets aside what follows the first `keep` messages, but for those in `staying`. Returns the new end."""
        path = [message["id"] for message in self.path()]
        if keep > len(path):
            raise conflict("keep", f"the conversation has only {len(path)} messages")
        if replacing is not None and set(path[keep:]).difference(staying, replacing):
            raise conflict("replacing", "the conversation has other messages after those to keep")
        for message_id in replacing or ():
            if message_id not in staying and not self.has_seen(message_id):
                self._records.add(_DROPPED, {}, self.id, self._record_id(message_id))
        end: str = path[keep - 1] if keep else ""
        for message_id in path[keep:]:
            if message_id in staying:
                self._records.update(self._records.get(_MESSAGE, self._record_id(message_id), self.id), parent=end)
                end = message_id
        return end

    def add_image(self, image_id: str, url: str) -> None:
        if not self._records.has(record_id := self._image_record_id(image_id)):
            self._records.add(_IMAGE, {"url": url}, self.id, record_id)

    def image_url(self, image_id: str) -> str:
        return str(self._records.get(_IMAGE, self._image_record_id(image_id), self.id)["url"])

    def _record_id(self, message_id: str) -> str:
        """A message's id is unique only in its chat."""
        return f"{self.id}/{message_id}"

    def _image_record_id(self, image_id: str) -> str:
        return f"{self.id}/images/{image_id}"


def _deletion_id(chat_id: str) -> str:
    """Not the chat's own id, which may still be a client's place in the list."""
    return f"deleted/{chat_id}"
