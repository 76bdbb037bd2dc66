"""Some templates start with the date. At midnight that would have every running conversation read again in full."""

import hashlib
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta

from gateway.request import Message

LONGEST_PAUSE = timedelta(hours=8)
MAX_CONVERSATIONS = 4096

_ASKS_THE_DATE = re.compile(r"""\bstrftime_now\(\s*(['"])([^'"\\]+)\1\s*\)""")


class DatedTemplate:
    """transformers gives a template only plain data, so its calls of `strftime_now` are made to look at a variable."""

    def __init__(self, source: str) -> None:
        self._formats = [call[2] for call in _ASKS_THE_DATE.finditer(source)]
        self._dates = ConversationDates()
        self.source = _ASKS_THE_DATE.sub(r"(conversation_dates[\1\2\1] if conversation_dates else \g<0>)", source)

    def variables(self, messages: Sequence[Message]) -> dict[str, object]:
        if not self._formats:
            return {}
        date = self._dates.date_of(messages)
        return {"conversation_dates": {each: date.strftime(each) for each in self._formats}}


class ConversationDates:
    """A conversation, known by its messages up to the user's first, keeps its date until it pauses for long."""

    def __init__(self, now: Callable[[], datetime] = datetime.now) -> None:
        self._now = now
        self._known: OrderedDict[bytes, tuple[datetime, datetime]] = OrderedDict()  # its date, and its last turn
        self._lock = threading.Lock()

    def date_of(self, messages: Sequence[Message]) -> datetime:
        key, now = _key(messages), self._now()
        is_first_turn = all(message.role != "assistant" for message in messages)
        with self._lock:
            date, last_turn = self._known.pop(key, (now, now))
            if is_first_turn or now - last_turn > LONGEST_PAUSE:
                date = now
            self._known[key] = date, now
            if len(self._known) > MAX_CONVERSATIONS:
                self._known.popitem(last=False)
        return date


def _key(messages: Sequence[Message]) -> bytes:
    digest = hashlib.sha256()
    for message in messages:
        digest.update(message.content.encode(errors="replace") + b"\0")
        if message.role == "user":
            break
    return digest.digest()
