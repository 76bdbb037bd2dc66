"""Takes out of a report what would identify its sender, since users post it in public."""

import contextlib
import getpass
import os
import re
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_SECRET_VARIABLE = re.compile("TOKEN|KEY|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_SHORTEST_SECRET = 8  # shorter values are switches, such as TOKENIZERS_PARALLELISM=false
_PATTERNS = {
    r"\b[a-z][a-z+]*://\S+": "<url>",  # pip prints its index, which may be private
    r"\bhost='[^']+'": "<url>",
    r"\b(?:GPU|MIG)-[0-9a-f-]{8,}": "<uuid>",
    r"(?<![\w>])/(?:home|Users)/[^/\s]+": "<home>",
}


class Redactor:
    """Replaces folders, the names of the host and the user, URLs, cards' UUIDs and the values of secret variables."""

    def __init__(self, folders: Mapping[str, Path | None]) -> None:
        paths = [*folders.items(), ("<python>", sys.prefix), ("<python>", sys.base_prefix)]
        paths.append(("<home>", os.environ.get("HOME")))
        words = {str(path): label for label, path in paths if path and len(str(path)) > 1}
        words[socket.gethostname()] = "<host>"
        with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
            words[getpass.getuser()] = "<user>"
        secrets = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
        self._rules = [(re.escape(value), "<secret>") for value in secrets if len(value) >= _SHORTEST_SECRET]
        longest_first = sorted(filter(None, words), key=len, reverse=True)
        self._rules += [(_whole(word), words[word]) for word in longest_first]
        self._rules += _PATTERNS.items()

    def redact(self, value: Any) -> Any:
        """Takes anything that fits JSON. The keys of a mapping are ours, and stay."""
        if isinstance(value, dict):
            return {key: self.redact(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.redact(each) for each in value]
        if isinstance(value, str):
            for pattern, label in self._rules:
                value = re.sub(pattern, label, value)
        return value


def _whole(word: str) -> str:
    """A path may follow a compiler's flag with no space, but a name must not be part of a longer word or a label."""
    return ("" if word.startswith("/") else r"(?<![\w<])") + re.escape(word) + r"(?!\w)"
