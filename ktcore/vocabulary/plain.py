"""Tokenize a text in which only some names of control tokens stand for those tokens.

The library reads either all such names or none. So the names that count are exchanged for aliases, and a tokenizer that
reads only aliases gets the whole text. Tokenizing stretch by stretch would misplace SentencePiece's prefix space, and
keep the white space that some tokens swallow.
"""

import bisect
import secrets
from collections.abc import Iterator, Sequence

from tokenizers import AddedToken, Tokenizer, models


class PlainEncoder:
    """Safe to share between threads. It shares the tokenizer's model, and so takes little memory."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        added = tokenizer.get_added_tokens_decoder()
        secret = secrets.token_hex(16)  # it never leaves this object, so no text holds an alias
        aliases = {token: _alias(each, f"<{secret}:{token}>") for token, each in added.items() if each.special}

        self._finder = _with_added(Tokenizer(models.WordLevel({secret: 0}, secret)), tokenizer, [*added.values()])
        self._renamings = {
            self._finder.token_to_id(added[token].content): (added[token].content, alias.content)
            for token, alias in aliases.items()
        }

        # New ids count on from the number of pieces, which is too low if the model's ids have gaps.
        ids = tokenizer.get_vocab(with_added_tokens=False).values()
        fillers = [AddedToken(f"<{secret}-{gap}>") for gap in range(max(ids, default=0) + 1 - len(ids))]
        self._reader = _with_added(
            Tokenizer(tokenizer.model), tokenizer, [*fillers, *added.values(), *aliases.values()]
        )
        self._reader.pre_tokenizer = tokenizer.pre_tokenizer
        self._reader.encode_special_tokens = True
        self._true_ids = {
            self._reader.token_to_id(each.content): token for token, each in (*added.items(), *aliases.items())
        }

    def encode(self, text: str, plain: Sequence[int]) -> list[int]:
        """`plain` holds positions in the text, in order. A name that covers one is ordinary text."""
        return self.encode_all_as_text("".join(self._with_aliases(text, plain)))

    def encode_all_as_text(self, text: str) -> list[int]:
        tokens = self._reader.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return list(map(self._true_ids.get, tokens, tokens))

    def _with_aliases(self, text: str, plain: Sequence[int]) -> Iterator[str]:
        """The library finds the names, as a token's options can rule out a match."""
        found, done = self._finder.encode_batch([text])[0], 0
        for token, (start, end) in zip(found.ids, found.offsets, strict=True):
            if token in self._renamings and bisect.bisect_left(plain, start) == bisect.bisect_left(plain, end):
                start = max(start, done)  # two tokens may swallow the same white space
                yield text[done:start]
                yield text[start:end].replace(*self._renamings[token])
                done = end
        yield text[done:]


def _alias(token: AddedToken, name: str) -> AddedToken:
    options = {option: getattr(token, option) for option in ("single_word", "lstrip", "rstrip", "normalized")}
    return AddedToken(name, special=False, **options)


def _with_added(fresh: Tokenizer, original: Tokenizer, added: list[AddedToken]) -> Tokenizer:
    fresh.normalizer = original.normalizer
    fresh.add_tokens(added)
    return fresh
