"""Find the chats that have some words in their title or in any version of a message."""

import re
import unicodedata
from collections.abc import Sequence

from gateway.json_encoding import Json
from gateway.store.chats import CHAT, StoredChat
from gateway.store.database import Store, Tables
from gateway.store.paging import Paging, page_of

_CHATS_PER_TRANSACTION = 20  # there is no index, so a search reads in steps that let other transactions in
_EXCERPT_BEFORE, _EXCERPT_AFTER = 30, 70  # characters around a word


async def search_chats(store: Store, key_name: str, words: str, paging: Paging) -> Json:
    """A page of the list. Each chat has an `excerpt`, which is empty if its title has all of the words."""
    patterns = [re.compile(re.escape(word), re.IGNORECASE) for word in dict.fromkeys(_normal(words).split())]
    step = paging.model_copy(update={"limit": _CHATS_PER_TRANSACTION})

    def take_step(tables: Tables) -> tuple[list[Json], bool]:
        page = tables.records.page(CHAT, step)
        chats = [StoredChat(tables.records, chat["id"]) for chat in page["data"]]
        if paging.walks_backwards:
            step.before, chats = page["first_id"], chats[::-1]
        else:
            step.after = page["last_id"]
        return [match for chat in chats if (match := _match(chat, patterns))], page["has_more"]

    found: dict[str, Json] = {}  # a chat that is written in meanwhile moves, and may be met twice
    has_more = True
    while has_more and len(found) <= paging.limit:
        matches, has_more = await store.run(take_step, key_name)
        found |= {match["id"]: match for match in matches}
    return page_of(list(found.values()), paging)


def _match(chat: StoredChat, patterns: Sequence[re.Pattern[str]]) -> Json | None:
    title = _normal(chat.summary["title"])
    wanted = [pattern for pattern in patterns if not pattern.search(title)]
    text = _normal("\n".join(message["content"] for message in chat.tree())) if wanted else ""
    hits = []
    for pattern in wanted:
        if not (hit := pattern.search(text)):
            return None
        hits.append(hit)
    return chat.summary | {"excerpt": _excerpt(hits[0]) if hits else ""}


def _excerpt(hit: re.Match[str]) -> str:
    start, end = max(0, hit.start() - _EXCERPT_BEFORE), hit.end() + _EXCERPT_AFTER
    return "…" * (start > 0) + " ".join(hit.string[start:end].split()) + "…" * (end < len(hit.string))


def _normal(text: str) -> str:
    """Keyboards and pasted text spell accents, ligatures and wide letters in several ways."""
    return unicodedata.normalize("NFKC", text)
