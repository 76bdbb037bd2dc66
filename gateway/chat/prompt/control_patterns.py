"""Find where a text spells the name of a control token."""

import itertools
import json
import re
from collections.abc import Callable, Iterable

Forms = Callable[[str], list[str]]  # the patterns for the ways to write a character


class ControlPatterns:
    """Each pattern matches only the first character of a name, and so finds names that overlap too."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names = frozenset(filter(None, names))
        self.in_text = _first_characters(sorted(self.names), lambda character: [re.escape(character)])
        self.in_json = _first_characters(sorted(self.names), _forms_in_json)


def _first_characters(names: list[str], forms: Forms) -> re.Pattern[str]:
    """Every branch starts with a literal, which lets `re` skip to the next candidate."""
    branches = [f"{form}(?={rest})" for first, rest in _branches(names, forms) for form in forms(first)]
    return re.compile("|".join(branches) or "(?!)")


def _branches(names: list[str], forms: Forms) -> list[tuple[str, str]]:
    """As a tree, since a vocabulary may have a thousand names that start alike."""
    groups = itertools.groupby(names, lambda name: name[0])
    return [(first, _any_of([name[1:] for name in alike], forms)) for first, alike in groups]


def _any_of(names: list[str], forms: Forms) -> str:
    if not names[0]:
        return ""
    if len(names) == 1:
        return "".join(_either(forms(character)) for character in names[0])
    return _either([_either(forms(first)) + rest for first, rest in _branches(names, forms)])


def _either(patterns: list[str]) -> str:
    return patterns[0] if len(patterns) == 1 else f"(?:{'|'.join(patterns)})"


def _forms_in_json(character: str) -> list[str]:
    """Go writes < as \\u003c, and PHP writes / as \\/."""
    units = character.encode("utf-16-be").hex(" ", 2).split()
    short = {character, r"\/" if character == "/" else json.dumps(character, ensure_ascii=False)[1:-1]}
    return [*map(re.escape, sorted(short)), "".join(rf"\\u(?i:{unit})" for unit in units)]
