"""Turns a text, or a query and a document, into the tokens that the model was trained to read."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenizers import Encoding, Tokenizer, normalizers

from encoder.text.declarations import TransformerSettings
from ktcore.errors import UserError

_CHARACTERS_PER_TOKEN = 8  # a first guess, on the high side
_MARGIN = 128  # of tokens: cutting a text in mid-word changes no more than these at its end


class Tokens(NamedTuple):
    ids: list[int]  # no more than the limit that was asked for
    types: list[int]  # BERT's segment ids
    full_length: int  # before any truncation
    counted_all: bool = True  # or else there are more than `full_length`


class _Text(NamedTuple):
    ids: list[int]
    is_whole: bool


class InputFormat(ABC):
    def __init__(self, tokenizer: Any) -> None:
        """`tokenizer` is one of transformers' fast ones."""
        self._backend: Tokenizer = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._keeps_end = tokenizer.truncation_side == "left"

    @abstractmethod
    def tokenize(self, texts: Sequence[str], prompt: str, limit: int) -> Tokens:
        """`texts` is one text, or a query and a document."""

    @abstractmethod
    def num_added(self, num_texts: int) -> int:
        """The tokens that truncation never removes."""

    def from_ids(self, ids: list[int], limit: int) -> Tokens:
        kept = self._cut(ids, limit)
        return Tokens(kept, [0] * len(kept), len(ids))

    def prompt_length(self, prompt: str) -> int:
        """The positions that a pooling which leaves out the prompt skips."""
        return 0

    def first_tokens(self, text: str, count: int) -> str:
        encoding, _ = self._encode_enough(text, count, from_end=False)
        return text[: encoding.offsets[count - 1][1]] if len(encoding) > count else text

    def _read(self, text: str, limit: int) -> _Text:
        encoding, is_whole = self._encode_enough(text, limit, from_end=self._keeps_end)
        return _Text(encoding.ids, is_whole)

    def _encode_enough(self, text: str, limit: int, *, from_end: bool) -> tuple[Encoding, bool]:
        """Of a text that is far too long, only the part that shows it. The whole could hold others up for seconds."""
        size = (limit + _MARGIN) * _CHARACTERS_PER_TOKEN
        while True:
            part = text[-size:] if from_end else text[:size]
            (encoding,) = self._backend.encode_batch([part], add_special_tokens=False)  # `encode` would keep the GIL
            if len(part) == len(text) or len(encoding) > limit + _MARGIN:
                return encoding, len(part) == len(text)
            size *= 4

    def _cut(self, ids: list[int], count: int) -> list[int]:
        return ids[max(0, len(ids) - count) :] if self._keeps_end else ids[:count]


class _Slot(NamedTuple):
    """A special token, or else the place of the text with this number."""

    text: int | None
    token: int
    type: int


class PlainFormat(InputFormat):
    """The texts between the tokenizer's special tokens, as in [CLS] query [SEP] document [SEP]."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        self._special_ids = set(tokenizer.all_special_ids)
        self._frames = {count: self._find_frame(count) for count in (1, 2)}

    def tokenize(self, texts: Sequence[str], prompt: str, limit: int) -> Tokens:
        read = [self._read(text, limit) for text in (prompt + texts[0], *texts[1:])]
        tokens = self._framed([text.ids for text in read], limit)
        return tokens if all(text.is_whole for text in read) else tokens._replace(counted_all=False)

    def num_added(self, num_texts: int) -> int:
        return len(self._frames[num_texts]) - num_texts

    def from_ids(self, ids: list[int], limit: int) -> Tokens:
        """OpenAI's clients send a text's ids without the special tokens, and vLLM's with them."""
        frame = self._frames[1]
        at = next(at for at, slot in enumerate(frame) if slot.text is not None)
        before, after = [slot.token for slot in frame[:at]], [slot.token for slot in frame[at + 1 :]]
        ids = ids[len(before) :] if ids[: len(before)] == before else ids
        ids = ids[: -len(after)] if after and ids[-len(after) :] == after else ids
        return self._framed([ids], limit)

    def prompt_length(self, prompt: str) -> int:
        ids = self._backend.encode(prompt).ids if prompt else []
        return len(ids) - (bool(ids) and ids[-1] in self._special_ids)

    def _framed(self, texts: list[list[int]], limit: int) -> Tokens:
        lengths, num_added = [len(text) for text in texts], self.num_added(len(texts))
        kept = list(map(self._cut, texts, _share(limit - num_added, lengths)))
        ids: list[int] = []
        types: list[int] = []
        for slot in self._frames[len(texts)]:
            part = [slot.token] if slot.text is None else kept[slot.text]
            ids += part
            types += [slot.type] * len(part)
        return Tokens(ids, types, sum(lengths) + num_added)

    def _find_frame(self, num_texts: int) -> list[_Slot]:
        probe = self._backend.encode("a", "a" if num_texts == 2 else None)
        frame: list[_Slot] = []
        for text, token, kind in zip(probe.sequence_ids, probe.ids, probe.type_ids, strict=True):
            if text is None or not frame or frame[-1].text != text:
                frame.append(_Slot(text, token, kind))
        return frame


def _share(room: int, lengths: list[int]) -> list[int]:
    """transformers' "longest_first": the longer text gives way until the two are level."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]


class ChatFormat(InputFormat):
    """The texts as messages in the model's chat template. The prompt is the system message."""

    def __init__(self, tokenizer: Any, settings: TransformerSettings, num_texts: int) -> None:
        super().__init__(tokenizer)
        assert settings.modality_config.message
        self._tokenizer, self._keeps_end = tokenizer, False
        self._is_flat = settings.modality_config.message.format == "flat"
        self._options = settings.processing_kwargs.chat_template.model_dump(exclude_none=True)
        marks = ["\x02first\x03", "\x02second\x03"][:num_texts]
        probe = self._render(marks, "")
        if not all(mark in probe for mark in marks):
            raise UserError(f"its chat template leaves out a message with one of the roles {_roles(num_texts)}")
        ending = probe[max(probe.rindex(mark) + len(mark) for mark in marks) :]
        self._ending: list[int] = self._backend.encode(ending, add_special_tokens=False).ids

    def tokenize(self, texts: Sequence[str], prompt: str, limit: int) -> Tokens:
        """Truncation keeps the template's ending, since the model answers at its last token."""
        ids, is_whole = self._read(self._render(texts, prompt), limit)
        kept = ids if len(ids) <= limit else ids[: limit - len(self._ending)] + self._ending
        return Tokens(kept, [0] * len(kept), len(ids), is_whole)

    def num_added(self, num_texts: int) -> int:
        return len(self._ending)

    def _render(self, texts: Sequence[str], prompt: str) -> str:
        turns = [("system", prompt)] * bool(prompt) + list(zip(_roles(len(texts)), texts, strict=True))
        messages = [
            {"role": role, "content": text if self._is_flat else [{"type": "text", "text": text}]}
            for role, text in turns
        ]
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **self._options))


def _roles(num_texts: int) -> tuple[str, ...]:
    return ("user",) if num_texts == 1 else ("query", "document")


def input_format(tokenizer: Any, settings: TransformerSettings, num_texts: int) -> InputFormat:
    if settings.do_lower_case:
        own = tokenizer.backend_tokenizer.normalizer
        steps = [normalizers.Lowercase(), *([] if own is None else [own])]
        tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(steps)
    return ChatFormat(tokenizer, settings, num_texts) if settings.modality_config.message else PlainFormat(tokenizer)
