"""A vocabulary's tokens for fill in the middle (FIM), and the order in which its model was trained to read them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokenizers import Tokenizer


class _Spelling(NamedTuple):
    prefix: str
    suffix: str
    middle: str | None
    is_suffix_first: bool = False


_SPELLINGS = (
    _Spelling("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    _Spelling("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3, MiniMax
    _Spelling("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Spelling("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    _Spelling("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM-4.5 and later
    _Spelling("▁<PRE>", "▁<SUF>", "▁<MID>"),  # CodeLlama
    _Spelling("<PRE>", "<SUF>", "<MID>"),
    _Spelling("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon-H1
    _Spelling("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", is_suffix_first=True),  # Seed-Coder
    _Spelling("[PREFIX]", "[SUFFIX]", None, is_suffix_first=True),  # Mistral has a [MIDDLE], and prompts without it
)
_OPTIONAL_NAMES = {
    "pad": ("<|fim_pad|>", "<fim_pad>", "<fim-pad>"),
    "repository": ("<|repo_name|>", "<|fim_repo|>", "<repo_name>", "<reponame>", "<fim-repo>", "<REPO>"),
    "file_separator": ("<|file_sep|>", "<file_sep>", "<|file_separator|>"),
}
_OTHER_END_NAMES = ("▁<EOT>", "<EOT>", "<filename>", "[MIDDLE]")


@dataclass(frozen=True)
class FimTokens:
    prefix: int
    suffix: int
    middle: int | None
    is_suffix_first: bool
    repository: int | None
    file_separator: int | None
    markers: frozenset[int]  # the tokens above, and the pad
    ends: frozenset[int]  # what ends a middle: any marker, since it would start another part or file, and a few more

    def arrange(self, prefix: Sequence[int], suffix: Sequence[int], other_files: Sequence[int] = ()) -> list[int]:
        """The prompt, without a BOS. The other files change least, so they come first and stay in the prefix cache."""
        middle = [] if self.middle is None else [self.middle]
        if self.is_suffix_first:
            return [*other_files, self.suffix, *suffix, self.prefix, *prefix, *middle]
        return [*other_files, self.prefix, *prefix, self.suffix, *suffix, *middle]


def find_fim_tokens(tokenizer: Tokenizer, declared: Mapping[str, int]) -> FimTokens | None:
    """`declared` has the ids that the model's files give, by role. They win over the known spellings."""
    for spelling in _candidates(tokenizer, declared):
        names = {"prefix": spelling.prefix, "suffix": spelling.suffix, "middle": spelling.middle}
        sought = {role: declared.get(role, tokenizer.token_to_id(name)) for role, name in names.items() if name}
        found = {role: token for role, token in sought.items() if token is not None}
        if found == sought:
            return _with_optional_tokens(tokenizer, declared, found, spelling.is_suffix_first)
    return None


def _candidates(tokenizer: Tokenizer, declared: Mapping[str, int]) -> Sequence[_Spelling]:
    """Files declare no order. So a declared token of a known spelling brings that spelling's order with it."""
    name = tokenizer.id_to_token(declared["prefix"]) if "prefix" in declared else None
    return [spelling for spelling in _SPELLINGS if spelling.prefix == name] or _SPELLINGS


def _with_optional_tokens(
    tokenizer: Tokenizer, declared: Mapping[str, int], found: Mapping[str, int], is_suffix_first: bool
) -> FimTokens:
    def named(names: Sequence[str]) -> list[int]:
        return [token for token in map(tokenizer.token_to_id, names) if token is not None]

    roles = {role: tokens[0] for role, names in _OPTIONAL_NAMES.items() if (tokens := named(names))}
    roles |= {**declared, **found}
    return FimTokens(
        prefix=found["prefix"],
        suffix=found["suffix"],
        middle=found.get("middle"),
        is_suffix_first=is_suffix_first,
        repository=roles.get("repository"),
        file_separator=roles.get("file_separator"),
        markers=frozenset(roles.values()),
        ends=frozenset((*roles.values(), *named(_OTHER_END_NAMES))),
    )
