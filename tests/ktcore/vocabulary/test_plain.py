"""Names of control tokens as ordinary text, against transformers' `split_special_tokens`."""

import itertools
import random

import pytest
import sentencepiece
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from ktcore.vocabulary.from_folder import folder_vocabulary
from ktcore.vocabulary.from_gguf import gguf_vocabulary
from ktcore.vocabulary.vocabulary import Vocabulary
from tests.ktcore.vocabulary.samples import texts, trained_tokenizer
from tests.ktcore.vocabulary.test_against_oracles import sentencepiece_metadata, train_sentencepiece
from tests.published import tokenizer_folder


def vocabulary_of(tokenizer):
    return Vocabulary(tokenizer, bos=None, eos=None, other_end_tokens=[], bos_before_text=False, bos_before_chat=False)


def published(repository):
    folder = tokenizer_folder(repository)
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def with_marks(tokenizer, **options):
    tokenizer.add_special_tokens([AddedToken(name, **{"normalized": False} | options) for name in ("<a>", "<|b|>")])
    tokenizer.add_tokens(["<think>"])
    return tokenizer


def sentencepiece_like(normalizer=None, pre_tokenizer=None):
    pieces = [*sorted(set("".join(texts(200, seed=0)) + "▁<>|abthink")), "?unknown"]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, [], unk_token="?unknown"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    return tokenizer


PREFIX = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
TOKENIZERS = {
    "granite": lambda: published("ibm-granite/granite-3.1-1b-a400m-instruct"),
    "smollm": lambda: published("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "swallows spaces": lambda: with_marks(trained_tokenizer(), lstrip=True, rstrip=True),
    "whole words only": lambda: with_marks(trained_tokenizer(), single_word=True),
    "a space after each mark": lambda: with_marks(sentencepiece_like(PREFIX)),
    "marks only after a space": lambda: with_marks(sentencepiece_like(PREFIX), normalized=True),
    "a space at the start": lambda: with_marks(
        sentencepiece_like(pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme="first", split=False))
    ),
}


def mixtures(names):
    """Lists of pieces, where every second one is a name."""
    generator = random.Random(0)
    for seed in range(100):
        gaps = [generator.choice(["", " ", "<think>", text]) for text in texts(5, seed)]
        yield [piece for gap in gaps for piece in (gap, generator.choice(names))] + texts(1, seed)


def starts_of(pieces):
    return [0, *itertools.accumulate(map(len, pieces))]


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_plain_names_are_split_as_transformers_splits_them(kind):
    vocabulary = vocabulary_of(TOKENIZERS[kind]())
    oracle = PreTrainedTokenizerFast(tokenizer_object=TOKENIZERS[kind](), split_special_tokens=True)
    for pieces in mixtures(sorted(vocabulary.control_tokens)):
        text = "".join(pieces)
        tokens = vocabulary.encode_chat(text, starts_of(pieces)[1:-1:2])
        assert tokens == oracle.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_the_other_names_are_read_as_ever(kind):
    vocabulary = vocabulary_of(TOKENIZERS[kind]())
    for pieces in mixtures(sorted(vocabulary.control_tokens)):
        text = "".join(pieces) + "the end"
        assert vocabulary.encode_chat(text, [len(text) - 1]) == vocabulary.encode_chat(text)


@pytest.mark.parametrize("adds_space", [True, False])
def test_sentencepiece_keeps_its_bos_and_its_space(adds_space):
    oracle = sentencepiece.SentencePieceProcessor(model_proto=train_sentencepiece(add_dummy_prefix=adds_space))
    vocabulary = gguf_vocabulary(sentencepiece_metadata(oracle, [], adds_space))
    expected = [oracle.bos_id(), *oracle.encode("<s>the</s>fox"), oracle.eos_id(), *oracle.encode("dogs")]
    assert vocabulary.encode_chat("<s>the</s>fox</s>dogs", [0, 6]) == expected
    assert vocabulary.encode_chat("<s><s>the</s>fox</s>dogs", [3, 9]) == expected


def test_a_gap_in_the_ids_turns_no_piece_into_a_control_token():
    tokenizer = Tokenizer(models.BPE({"<a>": 0, "<": 1, "a": 4, ">": 5}, []))
    tokenizer.add_special_tokens(["<a>"])
    assert vocabulary_of(tokenizer).encode_chat("<a><a>", [3]) == [0, 1, 4, 5]


@pytest.mark.parametrize("marker", ["<｜User｜>", "<|user_turn|>"])
@pytest.mark.parametrize("normalized", [False, True])
def test_a_role_marker_that_a_folder_does_not_flag_can_be_text_too(tmp_path, marker, normalized):
    saved = trained_tokenizer()
    saved.add_tokens([AddedToken(name, normalized=normalized) for name in (marker, "<think>")])
    saved.save(str(tmp_path / "tokenizer.json"))
    vocabulary, text = folder_vocabulary(tmp_path), f"{marker} says <think>"
    assert vocabulary.encode_chat(text) == saved.encode(text).ids
    as_text = vocabulary.encode_chat(text, plain=[0])
    assert saved.token_to_id(marker) not in as_text and as_text[-1] == saved.token_to_id("<think>")
    assert b"".join(map(vocabulary.token_bytes, as_text)).decode() == text
