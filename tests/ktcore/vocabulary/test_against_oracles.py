"""Our tokenizers against the libraries and published files that define them."""

import base64
import io
import json
from unittest import mock

import pytest
import sentencepiece
import tiktoken
from tiktoken_ext import openai_public
from tokenizers import Tokenizer, models, normalizers, trainers
from transformers import GemmaTokenizer, Qwen3_5Tokenizer
from transformers.integrations.mistral import MistralConverter

from ktcore.errors import UserError
from ktcore.vocabulary.alphabet import from_byte_level
from ktcore.vocabulary.builders import Kind, byte_level_tokenizer
from ktcore.vocabulary.from_folder import folder_chat_template, folder_vocabulary
from ktcore.vocabulary.from_gguf import gguf_vocabulary
from ktcore.vocabulary.splits import SPLIT_RULES
from tests.ktcore.vocabulary.samples import byte_level_metadata, gguf_fields, spelled, texts, trained_tokenizer
from tests.published import tokenizer_folder

TEXTS = texts(300, seed=1)


@pytest.mark.parametrize(
    ("repository", "split_name", "end"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm", "<|im_end|>"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "gpt-2", "<|end_of_text|>"),
    ],
)
def test_published_tokenizer(repository, split_name, end):
    folder = tokenizer_folder(repository)
    oracle = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert end in folder_chat_template(folder)
    for vocabulary in (folder_vocabulary(folder), gguf_vocabulary(byte_level_metadata(oracle, pre=split_name))):
        assert oracle.token_to_id(end) in vocabulary.end_tokens
        for text in [*TEXTS, f"a {end} b"]:
            assert vocabulary.encode(text) == oracle.encode(text).ids
            assert spelled(vocabulary, vocabulary.encode(text)) == text


def train_sentencepiece(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text.replace("🙂", "") for text in texts(300, seed=0)),  # so that it falls back to bytes
        model_writer=model,
        vocab_size=450,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def sentencepiece_metadata(oracle, user_defined, adds_space):
    def kind(token):
        special = {Kind.UNKNOWN: oracle.is_unknown, Kind.CONTROL: oracle.is_control, Kind.BYTE: oracle.is_byte}
        ordinary = Kind.USER_DEFINED if oracle.id_to_piece(token) in user_defined else Kind.NORMAL
        return next((kind for kind, applies in special.items() if applies(token)), ordinary)

    ids = range(oracle.vocab_size())
    return gguf_fields(
        model="llama",
        tokens=[oracle.id_to_piece(token) for token in ids],
        scores=[oracle.get_score(token) for token in ids],
        token_type=[kind(token) for token in ids],
        bos_token_id=oracle.bos_id(),
        add_space_prefix=adds_space,
    )


@pytest.mark.parametrize(("adds_space", "user_defined"), [(True, []), (False, ["▁▁▁", "\n\n"])])
def test_sentencepiece(tmp_path, adds_space, user_defined):
    model = train_sentencepiece(add_dummy_prefix=adds_space, user_defined_symbols=user_defined)
    oracle = sentencepiece.SentencePieceProcessor(model_proto=model)
    (tmp_path / "tokenizer.model").write_bytes(model)
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": "<s>"}')
    metadata = sentencepiece_metadata(oracle, user_defined, adds_space)
    for vocabulary in (folder_vocabulary(tmp_path), gguf_vocabulary(metadata)):
        for text in filter(None, TEXTS):
            tokens = vocabulary.encode(text)
            assert tokens == oracle.encode(text, add_bos=True)
            assert spelled(vocabulary, tokens[1:]) == " " * adds_space + text


def test_added_tokens_rename_sentencepiece_pieces(tmp_path):
    model = train_sentencepiece(add_dummy_prefix=False, user_defined_symbols=["[UNUSED_TOKEN_1]"])
    oracle = sentencepiece.SentencePieceProcessor(model_proto=model)
    marker = oracle.piece_to_id("[UNUSED_TOKEN_1]")
    added = {marker: {"content": "<|im_end|>", "special": True}, 455: {"content": "<think>", "special": False}}
    (tmp_path / "tokenizer.model").write_bytes(model)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    vocabulary = folder_vocabulary(tmp_path)
    assert vocabulary.encode_chat("<think>the fox<|im_end|>") == [455, *oracle.encode("the fox"), marker]
    assert vocabulary.end_tokens == {oracle.eos_id(), marker}


def test_tiktoken(tmp_path):
    ranks = {from_byte_level(piece): rank for piece, rank in trained_tokenizer().get_vocab().items()}
    special = {"[BOS]": len(ranks), "<|im_end|>": len(ranks) + 9}
    [pattern] = SPLIT_RULES["kimi-k2"].patterns
    oracle = tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)
    lines = [f"{base64.b64encode(raw).decode()} {rank}\n" for raw, rank in ranks.items()]
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    added = {token: {"content": text, "special": True} for text, token in special.items()}
    config = {"added_tokens_decoder": added, "bos_token": "[BOS]", "auto_map": {"AutoTokenizer": ["custom.Tokenizer"]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "custom.py").write_text("raise SystemExit('code from the repository ran')")

    vocabulary = folder_vocabulary(tmp_path)
    assert vocabulary.end_tokens == {special["<|im_end|>"]}
    for text in [*TEXTS, "the<|im_end|> fox"]:
        assert vocabulary.encode(text) == oracle.encode(text, allowed_special="all")
        assert spelled(vocabulary, vocabulary.encode(text)) == text


def write_tekken(folder, **changes):
    """As in Mistral's files, there is room for more control tokens than are named, and the last pieces are unused."""
    pieces = sorted(trained_tokenizer().get_vocab().items(), key=lambda entry: entry[1])
    tekken = {
        "config": {
            "pattern": SPLIT_RULES["tekken"].patterns[0],
            "default_vocab_size": 400,
            "default_num_special_tokens": 10,
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(from_byte_level(piece)).decode()} for piece, rank in pieces
        ],
        "special_tokens": [
            {"rank": rank, "token_str": name} for rank, name in enumerate(["<unk>", "<s>", "</s>", "[TOOL_CALLS]"])
        ],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken | changes))
    return folder / "tekken.json"


def test_tekken(tmp_path):
    oracle = MistralConverter(str(write_tekken(tmp_path))).converted()
    vocabulary = folder_vocabulary(tmp_path)
    assert (vocabulary.end_tokens, vocabulary.control_tokens["[TOOL_CALLS]"]) == ({2}, 3)
    for text in [*TEXTS, "the[TOOL_CALLS] fox<SPECIAL_9>"]:
        assert vocabulary.encode(text) == [1, *oracle.encode(text).ids]
        assert spelled(vocabulary, vocabulary.encode_chat(text)) == text


@pytest.mark.parametrize(
    ("special_tokens", "words"), [(None, "does not list its special"), ([{"rank": 1, "token_str": "<s>"}], "ranks")]
)
def test_a_tekken_file_whose_control_tokens_are_unknown_is_refused(tmp_path, special_tokens, words):
    write_tekken(tmp_path, special_tokens=special_tokens)
    with pytest.raises(UserError, match=f"tekken.json cannot be read as a tokenizer: .*{words}"):
        folder_vocabulary(tmp_path)


def gemma_tokenizer(marks):
    trained = Tokenizer(models.BPE())
    trained.normalizer = normalizers.Replace(" ", "▁")
    first = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *marks, *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=first, show_progress=False)
    trained.train_from_iterator((text.replace("🙂", "") for text in texts(200, seed=0)), trainer)
    model = json.loads(trained.to_str())["model"]
    tokenizer = GemmaTokenizer(model["vocab"], [*map(tuple, model["merges"])], add_bos_token=True)
    tokenizer.add_tokens(marks, special_tokens=True)
    return tokenizer


def test_gemma_4(tmp_path):
    oracle = gemma_tokenizer(["<turn|>", "<|tool_response>", '<|"|>'])
    oracle.save_pretrained(tmp_path)
    metadata = byte_level_metadata(oracle.backend_tokenizer, model="gemma4", bos_token_id=2, add_bos_token=False)
    quote = oracle.convert_tokens_to_ids('<|"|>')
    metadata["tokenizer.ggml.token_type"][quote] = Kind.USER_DEFINED  # as llama.cpp's converter has it
    for vocabulary in (folder_vocabulary(tmp_path), gguf_vocabulary(metadata)):
        assert vocabulary.end_tokens == set(oracle.convert_tokens_to_ids(["<eos>", "<turn|>", "<|tool_response>"]))
        assert quote in vocabulary.hidden_tokens
        for text in [*TEXTS, 'a <|"|> b']:
            tokens = vocabulary.encode(text)
            assert tokens == oracle.encode(text)
            assert spelled(vocabulary, tokens[1:]) == text


MARKED_TEXTS = [*TEXTS, "नमस्ते दुनिया, cafe\u0301 I'LL don't a/b.\n/c"]


def test_gpt_oss_cuts_text_as_tiktokens_o200k_does():
    with mock.patch.object(openai_public, "load_tiktoken_bpe"):  # only the pattern is wanted
        pattern = openai_public.o200k_base()["pat_str"]
    tokenizer = trained_tokenizer()
    ranks = {from_byte_level(piece): rank for piece, rank in tokenizer.get_vocab().items()}
    oracle = tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    vocabulary = gguf_vocabulary(byte_level_metadata(tokenizer, pre="gpt-4o"))
    for text in MARKED_TEXTS:
        assert vocabulary.encode(text) == oracle.encode(text)


def test_qwen35_cuts_text_as_transformers_does():
    ours = byte_level_tokenizer(["a"], [Kind.NORMAL], [], SPLIT_RULES["qwen35"])
    oracle = Qwen3_5Tokenizer().backend_tokenizer
    for text in MARKED_TEXTS:
        words = [each.pre_tokenizer.pre_tokenize_str(each.normalizer.normalize_str(text)) for each in (ours, oracle)]
        assert words[0] == words[1]
