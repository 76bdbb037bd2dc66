"""Finds the name that a mistyped flag, setting or command was meant to be."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher

_LEAST_LIKENESS = 0.75  # two letters of four changing places
_OFTEN_LEFT_OFF = ("path", "file")


def intended(typed: str, names: Iterable[str]) -> str | None:
    """Only for a slip of the fingers: each word must be nearly that of the name, and one name must be the nearest.

    Likeness of whole names is not enough. It would turn --ctx-size into --chunk-size, and --no-wbe into --web.
    """
    words = _words(typed)
    likeness = {name: _likeness("".join(words), "".join(_words(name))) for name in names if _could_be(words, name)}
    most = max(likeness.values(), default=0)
    nearest = [name for name in likeness if likeness[name] == most]
    return nearest[0] if len(nearest) == 1 else None


def is_about_context(typed: str) -> bool:
    return re.search(r"\b(ctx|context|(seq|model) len(gth)?)\b", " ".join(_words(typed))) is not None


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _likeness(one: str, other: str) -> float:
    return SequenceMatcher(None, one, other).ratio()


def _could_be(words: list[str], name: str) -> bool:
    wanted = _words(name)
    if "".join(words) == "".join(wanted) or (words and words == wanted[:-1] and wanted[-1] in _OFTEN_LEFT_OFF):
        return True
    return len(words) == len(wanted) and all(map(_is_slip, words, wanted))


def _is_slip(word: str, wanted: str) -> bool:
    """Also for a word that is cut short or spelt out, as `len` and `length` are for `lens`."""
    if word == wanted or (len(word) > 2 and sorted(word) == sorted(wanted)):
        return True
    if word[0] != wanted[0]:
        return False  # gpus is not cpus
    shorter, longer = sorted((word.removesuffix("s"), wanted.removesuffix("s")), key=len)
    return len(shorter) > 2 and (longer.startswith(shorter) or _likeness(word, wanted) >= _LEAST_LIKENESS)
