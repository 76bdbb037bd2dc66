"""A model's marks, as the parser meets them.

A control token reaches the parser as a lone surrogate, which no decoded text can hold. So the same
letters spelled in ordinary tokens stay text, and a control token that turns out to mark nothing is easy to drop.
"""

import re
from collections.abc import Mapping

from gateway.chat.formats import CallFormat, json_dumps, literals

STAND_INS = "\ud800-\udfff"  # for a class of characters
_NUM_STAND_INS = 2048

Words = tuple[str, ...]

_WORD = re.compile(r"<[^<>\s]*>?|\[[A-Z_]+\]|[^\s<]+")
_CONTROL = re.compile(f"([{STAND_INS}])")
_MARK = re.compile(rf"<.+>|\[.+\]|[{STAND_INS}]")


def call_marks(calls: CallFormat) -> list[str]:
    """The words of a format's fixed text. The first opens a call."""
    fixed = [calls.opening, *literals(calls.call), *calls.other_leads]
    fixed += [calls.closing, *literals(calls.argument), calls.separator]
    return [word for text in fixed for word in _WORD.findall(text)]


class CallSyntax:
    """Each stretch of a format's fixed text is a sequence of words, and any white space may stand before a word."""

    def __init__(self, calls: CallFormat, control_tokens: Mapping[str, int]) -> None:
        self.format = calls
        self.thought_marks = _WORD.findall(calls.thought.opening + calls.thought.closing)
        marks = {*call_marks(calls), *self.thought_marks}
        controls = sorted(control_tokens, key=lambda word: word not in marks)[:_NUM_STAND_INS]
        self._stand_in_of = {word: chr(0xD800 + index) for index, word in enumerate(controls)}
        self.stand_ins = {control_tokens[word]: stand_in for word, stand_in in self._stand_in_of.items()}
        # Tables for `str.translate`. Within an argument, a control token is only its letters.
        self.spelled = {ord(stand_in): word for word, stand_in in self._stand_in_of.items()}
        self.spelled_in_json = {code: json_dumps(word)[1:-1] for code, word in self.spelled.items()}
        self.dropped = dict.fromkeys(self.spelled)

        head, *middle, tail = literals(calls.call)
        self.head, self.middle, self.tail = self.words(head), self.words("".join(middle[-1:])), self.words(tail)
        self.id_lead = self.words("".join(middle[:-1]))
        self.separator, self.closing = self.words(calls.separator), self.words(calls.closing)
        leads = (self.words(calls.opening + head), self.head, *map(self.words, calls.other_leads))
        self.leads = {lead[0]: lead for lead in leads if lead}
        self.first_mark = call_marks(calls)[0]

    def words(self, text: str) -> Words:
        return tuple(self._stand_in_of.get(word, word) for word in _WORD.findall(text))

    def is_mark(self, word: str) -> bool:
        """Whether the word is a whole tag or a control token, and not punctuation."""
        return bool(_MARK.fullmatch(word))

    def split_at_controls(self, text: str) -> list[str]:
        return _CONTROL.split(text)

    def forms_of(self, mark: str) -> Words:
        """For a mark that counts whichever tokens spell it."""
        return tuple({mark, self._stand_in_of.get(mark, mark)})
