"""The prompt for fill in the middle (FIM). Only this module writes its markers: the user's files are plain text."""

import functools
from collections.abc import Sequence

from gateway.errors import ApiError
from gateway.request import Infill, SourceFile
from ktcore.vocabulary.vocabulary import Vocabulary

# Editors name neither the project nor the open file. These are llama-server's stand-ins, so both give one prompt.
_PROJECT_LINE, _OPEN_FILE_LINE = "myproject\n", "filename\n"
_BETWEEN_FILES = "\n\n--- snippet ---\n\n"  # for a model that has no token to part them
_CHARACTERS_PER_TOKEN = 8  # a first guess, and more than code has
_SUFFIX_SHARE = 1 / 4  # of the room, when both sides of the cursor are too long


class FimEncoder:
    """For one request, whose prompts may share a suffix."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        if vocabulary.fim is None:
            message = (
                "This model cannot fill in the middle: its vocabulary has no FIM tokens, so infill with a suffix is "
                "not supported. Use a model that was trained for it, such as Qwen3-Coder."
            )
            raise ApiError(400, message, param="suffix", code="unsupported_parameter")
        self._fim = vocabulary.fim
        self._start = vocabulary.raw_prompt_start
        self._encode = vocabulary.encode_plain
        self._encode_suffix = functools.cache(functools.partial(vocabulary.encode_plain, continues=True))

    def whole(self, prompt: Infill) -> list[int]:
        """However long it is."""
        if isinstance(prompt.prefix, str):
            prefix = self._encode(prompt.prefix)
        else:  # ids from /tokenize start with the BOS, which belongs before the markers
            prefix = prompt.prefix[len(self._start) :] if prompt.prefix[:1] == self._start else prompt.prefix
        return [*self._start, *self._fim.arrange(prefix, self._encode_suffix(prompt.suffix))]

    def fitted(self, prompt: Infill, length: int) -> tuple[list[int], bool]:
        """At most `length` tokens, and whether anything was left out.

        The other files go first, from the oldest, and then the text that is farthest from the cursor.
        """
        assert isinstance(prompt.prefix, str)
        room = max(0, length - len(self._start) - len(self._fim.arrange((), ())))
        prefix, suffix = self._encode_up_to(prompt.prefix, room), self._encode_up_to(prompt.suffix, room, True)
        num_suffix = min(len(suffix), max(room - len(prefix), int(room * _SUFFIX_SHARE)))
        num_prefix = min(len(prefix), room - num_suffix)
        others, num_files = self._other_files(prompt.other_files, room - num_prefix - num_suffix)
        tokens = self._fim.arrange(prefix[len(prefix) - num_prefix :], suffix[:num_suffix], others)
        is_truncated = (num_prefix, num_suffix, num_files) != (len(prefix), len(suffix), len(prompt.other_files))
        return [*self._start, *tokens], is_truncated

    def _encode_up_to(self, text: str, room: int, is_suffix: bool = False) -> list[int]:
        """All of the text, or else more than `room` tokens from its end that is nearest to the cursor.

        Tokenizing takes some hundred bytes of memory per character, so a huge text is never tokenized whole.
        """
        size = _CHARACTERS_PER_TOKEN * (room + 1)
        while True:
            tokens = self._encode(text[:size] if is_suffix else text[-size:], continues=is_suffix)
            if size >= len(text) or len(tokens) > room + 1:  # the token at the cut may be half a word
                return tokens
            size *= 2

    def _other_files(self, files: Sequence[SourceFile], room: int) -> tuple[list[int], int]:
        """The last of them that fit whole, in Qwen's and StarCoder's form of a repository, and how many those are."""
        opening = self._headed(self._fim.repository, _PROJECT_LINE) or []
        closing = self._headed(self._fim.file_separator, _OPEN_FILE_LINE) or []
        room -= len(opening) + len(closing)
        kept: list[list[int]] = []
        for file in reversed(files):
            heading = self._headed(self._fim.file_separator, f"{file.name}\n") or self._encode(_BETWEEN_FILES)
            tokens = heading + self._encode_up_to(file.text, max(0, room), is_suffix=True)
            if (room := room - len(tokens)) < 0:
                break
            kept.append(tokens)
        if not kept:
            return [], 0
        return [*opening, *(token for tokens in reversed(kept) for token in tokens), *closing], len(kept)

    def _headed(self, marker: int | None, line: str) -> list[int] | None:
        return None if marker is None else [marker, *self._encode(line, continues=True)]
