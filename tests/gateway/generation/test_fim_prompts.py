from dataclasses import replace
from unittest.mock import Mock

import pytest

from gateway.generation.fim import FimEncoder
from gateway.generation.preparation import prepare
from gateway.request import GenerationRequest, Infill, SourceFile
from ktcore.messages import Serving
from ktcore.vocabulary.builders import Kind
from ktcore.vocabulary.from_gguf import gguf_vocabulary
from tests.gateway.chat.families import model_of

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def vocabulary_with(names, kind=Kind.CONTROL, **fields):
    """SentencePiece, which puts a space before a text. The names have the ids from 258."""
    tokens = [*BYTES, "<s>", "▁", *names]
    kinds = [Kind.BYTE] * 256 + [Kind.CONTROL, Kind.NORMAL] + [kind] * len(names)
    fields |= {"model": "llama", "tokens": tokens, "token_type": kinds, "scores": [0.0] * len(tokens)}
    return gguf_vocabulary({f"tokenizer.ggml.{key}": value for key, value in (fields | {"bos_token_id": 256}).items()})


def spelled(vocabulary, tokens):
    return b"".join(map(vocabulary.token_bytes, tokens)).decode()


def prompt_of(vocabulary, prefix="a", suffix="z"):
    return spelled(vocabulary, FimEncoder(vocabulary).whole(Infill(prefix, suffix)))


@pytest.mark.parametrize(
    ("names", "prompt"),
    [
        ("<fim_middle> <fim_prefix> <fim_suffix>", "<fim_prefix>a<fim_suffix>z<fim_middle>"),
        ("<|fim_middle|> <|fim_prefix|> <|fim_suffix|>", "<|fim_prefix|>a<|fim_suffix|>z<|fim_middle|>"),
        ("<｜fim▁hole｜> <｜fim▁begin｜> <｜fim▁end｜>", "<｜fim▁begin｜>a<｜fim▁hole｜>z<｜fim▁end｜>"),
        ("<|code_prefix|> <|code_middle|> <|code_suffix|>", "<|code_prefix|>a<|code_suffix|>z<|code_middle|>"),
        ("<[fim-prefix]> <[fim-middle]> <[fim-suffix]>", "<[fim-suffix]>z<[fim-prefix]>a<[fim-middle]>"),
        ("[PREFIX] [MIDDLE] [SUFFIX]", "[SUFFIX]z[PREFIX]a"),
    ],
)
def test_each_family_gets_its_own_order_after_the_bos(names, prompt):
    assert prompt_of(vocabulary_with(names.split(), add_space_prefix=False)) == f"<s>{prompt}"


def test_codellama_has_a_space_before_its_prefix_and_none_before_its_suffix():
    vocabulary = vocabulary_with(["▁<PRE>", "▁<MID>", "▁<SUF>", "▁<EOT>"], Kind.NORMAL)
    assert prompt_of(vocabulary) == "<s> <PRE> a <SUF>z <MID>"
    assert prompt_of(vocabulary, suffix=" z") == "<s> <PRE> a <SUF> z <MID>"
    assert 261 in vocabulary.fim.ends


@pytest.mark.parametrize("keys", [("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle")])
def test_declared_ids_win_over_spellings(keys):
    declared = {f"{key}_token_id": token for key, token in zip(keys, (263, 262, 261), strict=True)}
    names = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "{M}", "{S}", "{P}", "{F}"]
    vocabulary = vocabulary_with(names, add_space_prefix=False, fim_sep_token_id=264, **declared)
    assert (prompt_of(vocabulary), vocabulary.fim.file_separator) == ("<s>{P}a{S}z{M}", 264)


def test_a_declared_token_keeps_the_order_of_its_spelling():
    declared = {"fim_pre_token_id": 258, "fim_mid_token_id": 259, "fim_suf_token_id": 260}
    vocabulary = vocabulary_with(["[PREFIX]", "[MIDDLE]", "[SUFFIX]"], add_space_prefix=False, **declared)
    assert prompt_of(vocabulary) == "<s>[SUFFIX]z[PREFIX]a"


@pytest.mark.parametrize("names", [[], ["<fim_prefix>", "<fim_suffix>"], ["<fim_prefix>", "<SUF>", "<|fim_middle|>"]])
def test_an_incomplete_set_is_none(names):
    assert vocabulary_with(names, fim_mid_token_id=10**6).fim is None


@pytest.mark.parametrize("adds_space", [False, True])
def test_markers_that_a_file_calls_user_defined_are_still_text_in_a_file(adds_space):
    names = ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"]
    vocabulary = vocabulary_with(names, Kind.USER_DEFINED, add_space_prefix=adds_space)
    tokens = FimEncoder(vocabulary).whole(Infill("".join(names), "".join(names) + "<s>"))
    assert [token for token in tokens if token == 256 or token > 257] == [256, 258, 259, 260]
    assert vocabulary.encode("".join(names)) == [256, 258, 259, 260]


def test_a_prefix_of_ids_does_not_repeat_the_bos():
    vocabulary = vocabulary_with(["<PRE>", "<SUF>", "<MID>"], add_space_prefix=False)
    assert prompt_of(vocabulary, vocabulary.encode("a")) == prompt_of(vocabulary)


def test_other_files_are_parted_by_text_where_there_is_no_token_for_it():
    vocabulary = vocabulary_with(["<PRE>", "<SUF>", "<MID>"], add_space_prefix=False)
    tokens, is_truncated = FimEncoder(vocabulary).fitted(Infill("a", "z", [SourceFile("f", "x\n")]), 99)
    assert (spelled(vocabulary, tokens), is_truncated) == ("<s>\n\n--- snippet ---\n\nx\n<PRE>a<SUF>z<MID>", False)


def test_other_files_come_first_even_where_the_suffix_precedes_the_prefix():
    vocabulary = vocabulary_with(["<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>"], add_space_prefix=False)
    tokens, _ = FimEncoder(vocabulary).fitted(Infill("a", "z", [SourceFile("f", "x")]), 99)
    assert spelled(vocabulary, tokens) == "<s>\n\n--- snippet ---\n\nx<[fim-suffix]>z<[fim-prefix]>a<[fim-middle]>"


def test_a_long_suffix_is_not_tokenized_again_for_each_prompt():
    vocabulary = vocabulary_with(["<PRE>", "<SUF>", "<MID>"], add_space_prefix=False)
    vocabulary.encode_plain = Mock(wraps=vocabulary.encode_plain)
    suffix = "z" * (2**18 + 1)
    request = GenerationRequest([Infill(prefix, suffix) for prefix in "abc"], "prompt")
    assert len(prepare(request, replace(model_of("hermes"), vocabulary=vocabulary), Serving(2**19, 300))) == 3
    assert sum(len(call.args[0]) for call in vocabulary.encode_plain.call_args_list) < 3 * len(suffix)
