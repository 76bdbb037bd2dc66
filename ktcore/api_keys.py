"""Reads the file of API keys: one `KEY  # name priority=N` a line. No message quotes a line, since it holds a key."""

import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

from ktcore.errors import UserError
from ktcore.settings_file import read_text

MAX_NAME_LENGTH = 200

_COMMENT = re.compile(r"(?:^|\s)#+")
_PRIORITY = re.compile(r"\bpriority ?= ?", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"[+-]?[0-9]{1,9}")
_SHORTEST_TELLING_KEY = 8  # a shorter one may be part of a name by chance


@dataclass(frozen=True)
class KeyEntry:
    secret: str = field(repr=False)
    name: str = ""
    most_urgent_priority: int = 0
    line: int = field(default=0, compare=False)

    @property
    def looks_like_a_comment(self) -> bool:
        return self.secret.startswith("#")


def read_api_keys(path: Path) -> list[KeyEntry]:
    """At least one, each once, in the file's order."""
    source = f"--api-key-file {path}"
    entries: dict[str, KeyEntry] = {}
    lines = _filled_lines(read_text(path, "--api-key-file"))
    for number, line in lines.items():
        secret, comment = _split(line, is_alone=len(lines) == 1)
        if not secret:
            continue
        entry = KeyEntry(secret, *_read_comment(comment, f"{source}, line {number}"), line=number)
        if (first := entries.setdefault(secret, entry)) != entry:
            raise UserError(f"{source}, line {number}: this key is on line {first.line} with another name or priority")
    if not entries:
        raise UserError(f"{source} holds no key, only blank lines or comments")
    _refuse_keys_in_names(list(entries.values()), source)
    return list(entries.values())


def can_be_read_again(path: Path) -> bool:
    """A pipe is used up by reading, and a path such as /dev/stdin means another file to each process."""
    return path.is_file() and not re.match(r"/dev/(stdin|fd/)|/proc/self/", str(path))


def key_file_settings(path: Path) -> dict[str, object]:
    """The values of the two settings for keys. `api_key` is the file's first, which ktserve's own clients send."""
    first, *others = read_api_keys(path)
    if can_be_read_again(path):
        return {"api_key": first.secret, "api_key_file": path}
    if others or first != KeyEntry(first.secret):
        raise UserError(f"--api-key-file {path} can be read only once, so it may hold only one key, with no comment")
    return {"api_key": first.secret, "api_key_file": None}


def _filled_lines(text: str) -> dict[int, str]:
    """By their numbers. Files that were joined may have a byte-order mark on any line."""
    stripped = (line.lstrip("\ufeff").strip() for line in text.split("\n"))
    return {number: line for number, line in enumerate(stripped, 1) if line}


def _split(line: str, is_alone: bool) -> tuple[str, str]:
    """The key and the comment. A file that is just a generated password works even if that starts with a #."""
    if is_alone and re.fullmatch(r"#+[^#\s]\S*", line):
        return line, ""
    secret, *comment = _COMMENT.split(line, maxsplit=1)
    return secret.strip(), "".join(comment)


def _read_comment(comment: str, place: str) -> tuple[str, int]:
    name, *priority = _PRIORITY.split(_normalized(comment), maxsplit=1)
    if priority and not _WHOLE_NUMBER.fullmatch(priority[0]):
        raise UserError(f"{place}: priority= must end the line, with a whole number such as priority=-10")
    name = name.rstrip(" ,;")
    if len(name) > MAX_NAME_LENGTH:
        raise UserError(f"{place}: a key's name may have {MAX_NAME_LENGTH} characters")
    return name, int(priority[0]) if priority else 0


def _normalized(text: str) -> str:
    """A name owns conversations, so it must stay the same when another editor saves the file."""
    saved = text.encode(errors="surrogateescape")
    try:
        text = saved.decode()
    except UnicodeDecodeError:
        text = saved.decode("cp1252", errors="backslashreplace")
    return " ".join(unicodedata.normalize("NFC", text).split())


def _refuse_keys_in_names(entries: list[KeyEntry], source: str) -> None:
    """Names go into the log and the metrics, and a comment such as `# replaces KEY` would take a key there."""
    names = "\n".join(entry.name for entry in entries)
    words = set(names.split())
    for entry in entries:
        if entry.secret in (names if len(entry.secret) >= _SHORTEST_TELLING_KEY else words):
            raise UserError(f"{source}, line {entry.line}: this key is also in a name, and names are not secret")
