"""The vocabulary in a GGUF file's metadata."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer

from ktcore.vocabulary.builders import (
    Kind,
    Merge,
    byte_fallback_tokenizer,
    byte_level_tokenizer,
    sentencepiece_tokenizer,
)
from ktcore.vocabulary.splits import SPLIT_RULES
from ktcore.vocabulary.vocabulary import Vocabulary

_PREFIX = "tokenizer.ggml."
# These are control tokens in Gemma 4's folder. The converter calls them user-defined so that llama.cpp prints them.
_GEMMA_4_MARKS = frozenset(
    {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'}
)
# For each role in fill in the middle, the key that files have today, and then the older one.
_FIM_KEYS = {
    "prefix": ("fim_pre", "prefix"),
    "suffix": ("fim_suf", "suffix"),
    "middle": ("fim_mid", "middle"),
    "pad": ("fim_pad",),
    "repository": ("fim_rep",),
    "file_separator": ("fim_sep",),
}


class UnusableTokenizer(Exception):
    """The message says what the file has, and reads on from the file's name."""


def gguf_vocabulary(metadata: Mapping[str, Any]) -> Vocabulary:
    fields = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    if not fields.get("tokens"):
        raise UnusableTokenizer("has no tokenizer")
    try:
        tokenizer, adds_bos_by_default = _tokenizer(fields)
    except UnusableTokenizer:
        raise
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise UnusableTokenizer(f"has a damaged tokenizer ({type(error).__name__}: {error})") from error

    # Gemma 4 needs its BOS, and its first files wrongly declare that it does not.
    adds_bos = bool(fields.get("add_bos_token", adds_bos_by_default)) or fields["model"] == "gemma4"
    return Vocabulary(
        tokenizer,
        bos=_special_token(fields, "bos"),
        eos=_special_token(fields, "eos"),
        other_end_tokens=[token for name in ("eot", "eom") if (token := _special_token(fields, name)) is not None],
        bos_before_text=adds_bos,
        # Some publishers take the BOS out of a GGUF's template because llama.cpp adds it.
        bos_before_chat=adds_bos,
        declared_fim_tokens=_fim_tokens(fields),
    )


def gguf_chat_template(metadata: Mapping[str, Any]) -> str | None:
    template = metadata.get("tokenizer.chat_template")
    return template if template and isinstance(template, str) else None


def _tokenizer(fields: Mapping[str, Any]) -> tuple[Tokenizer, bool]:
    """The tokenizer, and whether its family starts a text with BOS."""
    pieces = fields["tokens"]
    kinds = fields.get("token_type") or [Kind.NORMAL] * len(pieces)
    model, split_name = fields.get("model"), fields.get("pre", "default")
    if model == "llama":
        return sentencepiece_tokenizer(pieces, kinds, fields["scores"], fields.get("add_space_prefix", True)), True
    if model == "gemma4":
        kinds = [Kind.CONTROL if piece in _GEMMA_4_MARKS else kind for piece, kind in zip(pieces, kinds, strict=True)]
        return byte_fallback_tokenizer(pieces, kinds, [*map(_merge, fields["merges"])], adds_space=False), True
    if model != "gpt2":
        raise UnusableTokenizer(f"has the unknown tokenizer model {model!r}")
    if split_name not in SPLIT_RULES:
        raise UnusableTokenizer(f"has the unknown pre-tokenizer {split_name!r}")
    rule = SPLIT_RULES[split_name]
    rule = replace(rule, composes_unicode=bool(fields.get("normalizer.nfc", rule.composes_unicode)))
    return byte_level_tokenizer(pieces, kinds, [_merge(line) for line in fields["merges"]], rule), rule.adds_bos


def _fim_tokens(fields: Mapping[str, Any]) -> dict[str, int]:
    given = ((role, _special_token(fields, key)) for role, keys in _FIM_KEYS.items() for key in reversed(keys))
    return {role: token for role, token in given if token is not None}


def _merge(line: str) -> Merge:
    left, right = line.split(" ")
    return left, right


def _special_token(fields: Mapping[str, Any], name: str) -> int | None:
    # Converters write an id beyond the vocabulary to mean "none".
    token = fields.get(f"{name}_token_id")
    return token if isinstance(token, int) and 0 <= token < len(fields["tokens"]) else None
