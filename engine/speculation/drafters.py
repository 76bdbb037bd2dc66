"""Where a request's drafts come from, and how often they have been right.

A guess is scored whether or not it was verified. So it costs no step to learn that drafting would pay again.
"""

from array import array
from collections import deque
from collections.abc import Iterator
from itertools import zip_longest
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

MAX_DRAFT = 15
MAX_MTP_DRAFT = 4

_SHORTEST_MATCH = 2
_SEARCHED_LENGTHS = (_SHORTEST_MATCH, 3, 5, 8, 16)
# How often the token after a match of each length is assumed to repeat, until the request has shown.
_FIRST_CHANCES = (0.0, 0.0, 0.25, 0.35, 0.5, 0.6, 0.6, 0.7, 0.8, 0.9)
_LENGTH_CLASSES = (0, 1, 2, 3, 4, 5, 6, 7, *[8] * 8, 9)
_LEARNING_RATE = 0.06
_FASTEST_LEARNING_RATE = 0.25
_SLOW_LEARNING_RATE = 0.02
_TOKEN_BYTES = array("I").itemsize
# Searching ahead must not outlast a step. It covers this many drafts, and gives up on a token that occurs more often.
_ANTICIPATED_DRAFTS = 1
_MOST_OCCURRENCES = 4096

# By the length of a match and then by the token that would complete it: the position after the latest such match.
_Matches = dict[int, dict[int, int]]


class Drafter(Protocol):
    def guesses(self) -> Iterator[tuple[int | None, float]]:
        """The next tokens, each with its chance of being right if those before it are.

        None stands for a token that it would take one more pass of the MTP layer to draft.
        """

    def note(self, token: int) -> None:
        """The reply's next token."""


class NgramDrafter:
    """Prompt lookup: copies from the last place where the context had the tokens that it now ends with."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = array("I", tokens)
        self._text = bytearray(self._tokens)  # the same, for `rfind`
        self._chances = list(_FIRST_CHANCES)
        self._source = 0  # the position of the token to copy next
        self._length = 0  # of the match that ends before it
        self._anticipated: deque[tuple[_Matches | None, int | None]] = deque()  # each with its token's draft
        self._search()

    def guesses(self) -> Iterator[tuple[int, float]]:
        if self._length:
            period = len(self._tokens) - self._source  # a copy that reaches the end goes on to copy itself
            for index in range(MAX_DRAFT):
                yield self._tokens[self._source + index % period], self._chances[_class_of(self._length + index)]

    def anticipate(self, drafts: list[int]) -> None:
        """Searches the context now, for whatever the next token or two may be, so that noting them is a lookup."""
        if self._length >= _SEARCHED_LENGTHS[-1]:
            return  # the copy will most likely go on, which needs no search
        drafts = drafts[:_ANTICIPATED_DRAFTS]
        tokens = np.array(self._tokens + array("I", drafts))
        ends = range(len(self._tokens), len(tokens) + 1)
        self._anticipated = deque(zip((_find_matches(tokens[:end]) for end in ends), [*drafts, None], strict=True))

    def note(self, token: int) -> None:
        matches, draft = self._anticipated.popleft() if self._anticipated else (None, None)
        if token != draft:
            self._anticipated.clear()
        is_right = self._length > 0 and self._tokens[self._source] == token
        if self._length:
            kind = _class_of(self._length)
            self._chances[kind] += _LEARNING_RATE * (is_right - self._chances[kind])
        self._tokens.append(token)
        self._text += self._tokens[-1:].tobytes()
        self._source, self._length = (self._source + 1, self._length + 1) if is_right else (0, 0)
        if self._length < _SEARCHED_LENGTHS[-1]:
            self._search(matches)

    def _search(self, matches: _Matches | None = None) -> None:
        """Looks for a longer match than the one in hand."""
        for length in _SEARCHED_LENGTHS:
            if length > self._length:
                source = self._find(length) if matches is None else matches[length].get(self._tokens[-1], 0)
                if not source:
                    return
                self._source, self._length = source, length

    def _find(self, length: int) -> int:
        """The position after the latest earlier copy of the last `length` tokens, or 0."""
        tail, end = self._text[-length * _TOKEN_BYTES :], len(self._text) - _TOKEN_BYTES
        while (found := self._text.rfind(tail, 0, end)) >= 0 and found % _TOKEN_BYTES:
            end = found + len(tail) - 1
        return 0 if found < 0 else found // _TOKEN_BYTES + length


def _find_matches(tokens: NDArray[np.uint32]) -> _Matches | None:
    """Where the tokens' end has occurred before, and what followed it there."""
    matches: _Matches = {}
    followers = np.flatnonzero(tokens[:-1] == tokens[-1]) + 1
    if len(followers) > _MOST_OCCURRENCES:
        return None
    for length in range(_SHORTEST_MATCH, _SEARCHED_LENGTHS[-1] + 1):
        if length in _SEARCHED_LENGTHS:
            matches[length] = dict(zip(tokens[followers].tolist(), (followers + 1).tolist(), strict=True))
        if len(followers):
            followers = followers[followers >= length]
            followers = followers[tokens[followers - length] == tokens[-min(length, len(tokens))]]
    return matches


def _class_of(length: int) -> int:
    return _LENGTH_CLASSES[min(length, len(_LENGTH_CLASSES) - 1)]


class MtpDrafter:
    """Holds the chain of drafts that the model's MTP layer gave, and how often each depth has been right.

    A request starts from the `typical` chances, which all requests update. So a useless layer is found out only once.
    """

    FIRST_CHANCES = (0.8, 0.7, 0.6, 0.5)

    def __init__(self, typical: list[float]) -> None:
        self.drafts: list[int] = []
        self._typical = typical
        self._chances = list(typical)
        self._num_right = 0  # of the drafts
        self._num_unscored = 0  # tokens, since the last that had a draft

    def restart(self) -> None:
        """The next draft is for the reply's next token."""
        self.drafts, self._num_right = [], 0

    def guesses(self) -> Iterator[tuple[int | None, float]]:
        return zip_longest(self.drafts, self._chances)

    def note(self, token: int) -> None:
        depth = self._num_right
        if depth >= len(self.drafts):
            self._num_unscored += 1
            return
        is_right = token == self.drafts[depth]
        # While the layer is only probed, its last scores are many tokens old, so a new one counts for more.
        rate = min(_LEARNING_RATE * max(self._num_unscored, 1), _FASTEST_LEARNING_RATE)
        self._chances[depth] += rate * (is_right - self._chances[depth])
        self._typical[depth] += _SLOW_LEARNING_RATE * (is_right - self._typical[depth])
        self._num_unscored = 0
        if not is_right:
            self.restart()
            return
        self._num_right += 1
        if self._num_right == len(self.drafts) < MAX_MTP_DRAFT:
            # A depth that is no longer drafted is never scored, so its chance creeps up until it is tried again.
            self._chances[depth + 1] += _SLOW_LEARNING_RATE * max(self._chances[depth] - self._chances[depth + 1], 0)
