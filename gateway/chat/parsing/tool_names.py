"""Which offered tool a model means by the name or the id that it wrote."""

import re
from collections.abc import Collection

_PREFIX = "functions."
_WELL_FORMED_ID = re.compile(r"(?:functions\.)?(.+):\d+")
_NOT_ALPHANUMERIC = re.compile(r"[\W_]")
_MAX_DIGITS = 6  # of a call's number


def name_meant(name: str, offered: Collection[str]) -> str:
    """Models that have seen OpenAI's `functions` namespace put it before names in other formats too."""
    return name.removeprefix(_PREFIX) if name not in offered and name.removeprefix(_PREFIX) in offered else name


def name_before_id(text: str, offered: Collection[str]) -> str:
    """Mistral's ids have nine characters, and run into the name if the model drops the mark between them."""
    return text[:-9] if text not in offered and text[:-9] in offered else name_meant(text, offered)


def name_in_id(call_id: str, offered: Collection[str]) -> str:
    """Kimi's ids are `functions.NAME:NUMBER`. Clients strip or replace the punctuation, and the model imitates that."""
    if well_formed := _WELL_FORMED_ID.fullmatch(call_id):
        if well_formed[1] in offered or call_id.startswith(_PREFIX):
            return well_formed[1]
    elif call_id in offered or (call_id.startswith(_PREFIX) and call_id.removeprefix(_PREFIX) in offered):
        return name_meant(call_id, offered)
    bodies = (re.sub(r"^functions[\W_]?", "", call_id), call_id)
    names = [name for body in bodies for name in _without_number(body)]
    for spell in (str, _letters):
        for name in map(spell, names):
            if len(meant := [each for each in offered if spell(each) == name]) == 1:
                return meant[0]
    return well_formed[1] if well_formed else call_id.removeprefix(_PREFIX)


def _without_number(text: str) -> list[str]:
    """The likeliest first. A name may itself end in digits, so without a separator any of them may be the number."""
    stem = text.rstrip("0123456789")
    if stem != text and _NOT_ALPHANUMERIC.match(stem[-1:]):
        return [stem[:-1], text]
    return [*(text[:-length] for length in range(1, min(len(text) - len(stem), _MAX_DIGITS) + 1)), text]


def _letters(name: str) -> str:
    return _NOT_ALPHANUMERIC.sub("", name)
