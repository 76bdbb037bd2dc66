"""Text to tokens and tokens to bytes, whichever file the vocabulary came from."""

import functools
import json
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from llguidance import LLTokenizer
from tokenizers import Tokenizer

from ktcore.vocabulary.alphabet import SPACE_MARK, from_byte_level
from ktcore.vocabulary.fim import find_fim_tokens
from ktcore.vocabulary.plain import PlainEncoder

# Files often declare one end token where the model uses several. A name counts only on an added token:
# to Qwen, "</s>" is ordinary text.
_END_OF_TURN_NAMES = (
    "</s>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",  # Llama 3
    "<|eom_id|>",
    "<｜end▁of▁sentence｜>",  # DeepSeek
    "<|EOT|>",
    "[EOS]",  # Kimi
    "[EOT]",
    "<|user|>",  # GLM ends its turn by opening the next one
    "<|observation|>",
    "<|return|>",  # gpt-oss
    "<|call|>",
    "[e~[",  # MiniMax
    "<eos>",  # Gemma 4
    "<turn|>",
    "<|tool_response>",  # it ends a call by opening the result
)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTE_LEVEL_DECODER = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
_SENTENCEPIECE_DECODER = {
    "type": "Sequence",
    "decoders": [{"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "}, {"type": "ByteFallback"}],
}


class Vocabulary:
    """Safe to share between threads."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        bos: int | None,
        eos: int | None,
        other_end_tokens: Iterable[int],
        bos_before_text: bool,
        bos_before_chat: bool,
        declared_fim_tokens: Mapping[str, int] | None = None,
    ) -> None:
        self.fim = find_fim_tokens(tokenizer, declared_fim_tokens or {})
        _flag_as_control(tokenizer, self.fim.markers if self.fim else ())
        self._tokenizer = tokenizer
        self._bos_before_text = bos_before_text
        self._bos_before_chat = bos_before_chat
        self._is_byte_level = tokenizer.decoder is not None and tokenizer.decoder.decode(["aĠb"]) == "a b"
        self._added = tokenizer.get_added_tokens_decoder()
        self._bytes_by_token: dict[int, bytes] = {}
        self._for_grammars: dict[int, LLTokenizer] = {}
        self._building = threading.Lock()

        self.bos = bos
        self.eos = eos
        self.added_tokens = {added.content: token for token, added in self._added.items()}
        self.control_tokens = {added.content: token for token, added in self._added.items() if added.special}
        named_ends = [token for token, added in self._added.items() if added.content in _END_OF_TURN_NAMES]
        self.end_tokens = frozenset(token for token in (eos, *other_end_tokens, *named_ends) if token is not None)
        if {"<|return|>", "<|call|>", "<|end|>"} <= self.added_tokens.keys():
            # Some gpt-oss files declare it, but it only ends one message of a reply, such as the reasoning.
            self.end_tokens -= {self.added_tokens["<|end|>"]}
        self.hidden_tokens = frozenset(self.control_tokens.values())

    def flag_as_control(self, names: Iterable[str]) -> None:
        """For added tokens that a user's text must not spell. Call it before the vocabulary is used or shared."""
        tokens = {name: self.added_tokens[name] for name in names}
        _flag_as_control(self._tokenizer, tokens.values())
        self._added = self._tokenizer.get_added_tokens_decoder()
        self.control_tokens |= tokens
        self.hidden_tokens = frozenset(self.control_tokens.values())

    def encode(self, text: str) -> list[int]:
        """Tokenize a raw prompt."""
        return self._with_bos(self._encode(text), self._bos_before_text)

    def encode_chat(self, text: str, plain: Sequence[int] = ()) -> list[int]:
        """Tokenize what a chat template wrote.

        `plain` holds positions in the text, in order. A control token's name that covers one is ordinary text.
        """
        tokens = self.plain_encoder.encode(text, plain) if plain else self._encode(text)
        return self._with_bos(tokens, self._bos_before_chat)

    def encode_plain(self, text: str, *, continues: bool = False) -> list[int]:
        """Tokenize a part of a prompt, with no BOS, and with every control token's name as ordinary text.

        SentencePiece puts a space before a text. One that `continues` another gets none.
        """
        encode = self.plain_encoder.encode_all_as_text
        if not (continues and self._spaced_line_break):
            return encode(text)
        tokens, skip = encode(f"\n{text}"), len(self._spaced_line_break)
        return tokens[skip:] if tokens[:skip] == self._spaced_line_break else encode(text)

    @property
    def raw_prompt_start(self) -> list[int]:
        """The BOS, if a raw prompt gets one."""
        return self._with_bos([], self._bos_before_text)

    @functools.cached_property
    def _spaced_line_break(self) -> list[int]:
        """The tokens of a lone line break, if the tokenizer puts a space before it."""
        tokens = self._encode("\n")
        return tokens if b"".join(map(self.token_bytes, tokens)) == b" \n" else []

    @functools.cached_property
    def plain_encoder(self) -> PlainEncoder:
        return PlainEncoder(self._tokenizer)

    def token_bytes(self, token: int) -> bytes:
        """Often only part of a character. Empty for an id that the model has and the tokenizer lacks."""
        spelling = self._bytes_by_token.get(token)
        if spelling is None:
            spelling = self._bytes_by_token[token] = self._spell(token)
        return spelling

    def special_text(self, token: int | None) -> str:
        return "" if token is None else self._tokenizer.id_to_token(token) or ""

    def for_grammars(self, vocab_size: int = 0) -> LLTokenizer:
        """As llguidance needs it, for a model with this many logits. The first call takes up to seconds.

        Raises ValueError for a tokenizer that llguidance cannot use.
        """
        size = max(vocab_size, self._tokenizer.get_vocab_size())
        with self._building:
            if size not in self._for_grammars:
                ends = sorted(token for token in self.end_tokens if token < size)
                self._for_grammars[size] = LLTokenizer(self._described_for_grammars(), size, ends or None)
            return self._for_grammars[size]

    def has_all_tokens_of(self, other: "Vocabulary") -> bool:
        return bool(other._tokenizer.get_vocab().items() <= self._tokenizer.get_vocab().items())

    def _described_for_grammars(self) -> str:
        """llguidance learns the tokens' bytes from the decoder, and tokenizes text from the middle of a reply."""
        description = json.loads(self._tokenizer.to_str())
        description["decoder"] = _BYTE_LEVEL_DECODER if self._is_byte_level else _SENTENCEPIECE_DECODER
        for stage in ("normalizer", "pre_tokenizer"):
            description[stage] = _without_prefix(description[stage])
        return json.dumps(description)

    def _encode(self, text: str) -> list[int]:
        # Only the batch calls release the GIL.
        tokens: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return tokens

    def _with_bos(self, tokens: list[int], needs_bos: bool) -> list[int]:
        if needs_bos and self.bos is not None and tokens[:1] != [self.bos]:
            return [self.bos, *tokens]
        return tokens

    def _spell(self, token: int) -> bytes:
        added = self._added.get(token)
        piece: str = added.content if added else self._tokenizer.id_to_token(token) or ""
        if added and (added.special or self._is_byte_level):
            return piece.encode()
        if self._is_byte_level:
            return from_byte_level(piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace(SPACE_MARK, " ").encode()


def _flag_as_control(tokenizer: Tokenizer, tokens: Iterable[int]) -> None:
    """Some files call their FIM tokens user-defined, which would let a user's text spell them."""
    added = tokenizer.get_added_tokens_decoder()
    unflagged = [added[token] for token in tokens if token in added and not added[token].special]
    for each in unflagged:
        each.special = True
    tokenizer.add_special_tokens(unflagged)


def _without_prefix(stage: Any) -> Any:
    """A stage of a tokenizer's description, changed to put no space before the text."""
    if isinstance(stage, list):
        return [changed for each in stage if (changed := _without_prefix(each)) is not None]
    if not isinstance(stage, dict):
        return stage
    if stage.get("type") == "Prepend":
        return None
    switches = {"add_prefix_space": False, "prepend_scheme": "never"}
    return {key: switches.get(key, _without_prefix(value)) for key, value in stage.items()}
