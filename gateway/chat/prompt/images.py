"""Put a conversation's images where its chat template wants them.

Each image stands in its message's text as a key, so it stays in place however the history is recast. At the last
moment the text becomes a list of parts, for the roles whose images the template shows. In any other role the key
stays, and is exchanged for the family's own marker once the template has run.
"""

import secrets
from collections.abc import Iterator
from dataclasses import replace

from gateway.chat.prompt.history import Entry, TemplateCaps
from gateway.request import Conversation, Image, Message


class ImageKeys:
    """Owns the keys of one rendering. They are random, so no request's text holds one."""

    def __init__(self) -> None:
        self._prefix = f"kt{secrets.token_hex(8)}i"
        self._images: list[Image] = []

    def conversation(self, given: Conversation) -> Conversation:
        return replace(given, messages=[self.message(each) if each.images else each for each in given.messages])

    def message(self, given: Message) -> Message:
        pieces = (piece if isinstance(piece, str) else self._key(piece) for piece in given.pieces())
        return replace(given, content="".join(pieces), images=())

    def found_in(self, text: str) -> list[Image]:
        return [self._images[int(number)] for number in self._split(text)[1::2]]

    def with_markers(self, text: str, marker: str) -> str:
        return marker.join(self._split(text)[::2])

    def as_parts(self, entry: Entry, caps: TemplateCaps) -> Entry:
        texts = self._split(entry["content"])[::2]
        if len(texts) == 1 or entry["role"] not in caps.image_roles:
            return entry
        return entry | {"content": list(_parts(texts))}

    def _key(self, image: Image) -> str:
        self._images.append(image)
        return f"{self._prefix}{len(self._images) - 1}x"

    def _split(self, text: str) -> list[str]:
        """Texts, with the number of an image between each two."""
        if not self._images or self._prefix not in text:
            return [text]
        first, *rest = text.split(self._prefix)
        return [first, *(piece for each in rest for piece in each.partition("x")[::2])]


def _parts(texts: list[str]) -> Iterator[Entry]:
    for index, text in enumerate(texts):
        if index:
            yield {"type": "image"}
        if text:
            yield {"type": "text", "text": text}
