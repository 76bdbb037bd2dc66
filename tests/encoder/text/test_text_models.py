"""Tiny random embedders and rerankers, against sentence-transformers reading the same folders."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from encoder.interface import InputError
from encoder.text.load import load_text_encoder
from ktcore.encoder_messages import Embed, Rerank
from ktcore.errors import UserError
from tests.tiny_text_encoders import (
    MAX_LENGTH,
    MEAN,
    NORMALIZE,
    TOKENS,
    WIDTH,
    write_embedder,
    write_json,
    write_modules,
    write_reranker,
)

LONG = "The quick brown fox jumps over the lazy dog. " * 200
TEXTS = ["A cat.", "Paris is in France", "x", " Two  spaces? ", LONG]
PROMPTS = {"prompts": {"query": "ask: ", "passage": "read: ", "other": "so, "}, "default_prompt_name": "other"}
EVERY_MODE = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
TEMPLATE = (
    "{% for each in messages %}{{ each.role[0] }}:{{ each.content }},{% endfor %}{{ '?' * add_generation_prompt }}"
)


def pooling(**settings):
    return "Pooling", {"embedding_dimension": WIDTH, **settings}


def dense(in_features=WIDTH, **settings):
    return "Dense", {"in_features": in_features, "out_features": 12, **settings}


def through_template(task, output, name):
    method = {"method": "forward", "method_output_name": output}
    return {
        "max_seq_length": MAX_LENGTH,
        "transformer_task": task,
        "modality_config": {"text": method, "message": method | {"format": "flat"}},
        "module_output_name": name,
        "processing_kwargs": {"chat_template": {"add_generation_prompt": True}},
    }


def with_template(folder):
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def amend(file, **changes):
    write_json(file, json.loads(file.read_text()) | changes)


def rows_of(model, task):
    with torch.inference_mode():
        return model.run(list(model.tokenize(task)))


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def oracle():
    import sentence_transformers

    return sentence_transformers


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return load_text_encoder(write_embedder(tmp_path_factory.mktemp("embedder")), "cpu")


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return load_text_encoder(write_reranker(tmp_path_factory.mktemp("reranker")), "cpu")


EMBEDDERS = {
    "mean": {},
    "old switches": {"modules": [pooling(pooling_mode_lasttoken=True, pooling_mode_cls_token=True)]},
    "every mode": {"modules": [pooling(pooling_mode=EVERY_MODE)], "settings": PROMPTS},
    "without the prompt": {"modules": [pooling(pooling_mode=EVERY_MODE, include_prompt=False)], "settings": PROMPTS},
    "dense layers": {
        "modules": [
            MEAN,
            dense(use_residual=True),
            dense(12, bias=False, activation_function="torch.nn.modules.linear.Identity"),
            ("LayerNorm", {"dimension": 12}),
            NORMALIZE,
        ],
        "settings": {"truncate_dim": 8},
    },
    "lower case": {"transformer": {"do_lower_case": True, "max_seq_length": 20}},
    "decoder": {
        "architecture": "qwen3",
        "modules": [pooling(pooling_mode="lasttoken"), NORMALIZE],
        "settings": PROMPTS,
    },
    "roberta": {"architecture": "xlm-roberta"},
    "mpnet": {"architecture": "mpnet"},
    "modernbert": {"architecture": "modernbert"},
    "gemma": {"architecture": "gemma3_text"},
    "encoder of a T5": {"architecture": "t5"},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EMBEDDERS)
def test_embeddings_match_in_the_old_layout_and_the_new(name, oracle, tmp_path):
    write_embedder(tmp_path / "old", **EMBEDDERS[name])
    for layout in ("old", "new"):
        theirs = oracle.SentenceTransformer(str(tmp_path / layout), device="cpu")
        if layout == "old":
            theirs.save(str(tmp_path / "new"), create_model_card=False)
        ours = load_text_encoder(tmp_path / layout, "cpu")
        assert_close(rows_of(ours, Embed(TEXTS, truncate=True)), theirs.encode(TEXTS))
        if "prompts" in EMBEDDERS[name].get("settings", {}):
            asked = Embed(TEXTS, truncate=True, input_type="query")
            assert_close(rows_of(ours, asked), theirs.encode(TEXTS, prompt_name="query"))


@pytest.mark.slow
def test_an_embedder_with_a_chat_template_or_left_truncation_matches(oracle, tmp_path):
    declared = through_template("feature-extraction", "last_hidden_state", "token_embeddings")
    chat = write_embedder(tmp_path / "chat", architecture="qwen3", transformer=declared, settings=PROMPTS)
    amend(write_embedder(tmp_path / "left") / "tokenizer_config.json", truncation_side="left")
    for folder in (with_template(chat), tmp_path / "left"):
        theirs = oracle.SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
        assert_close(rows_of(load_text_encoder(folder, "cpu"), Embed(TEXTS, truncate=True)), theirs)


def write_yes_or_no_reranker(folder):
    write_reranker(folder, architecture="qwen3", auto_class=transformers.AutoModelForCausalLM)
    score = "LogitScore", {"true_token_id": TOKENS.index("y"), "false_token_id": TOKENS.index("n")}
    settings = {"model_type": "CrossEncoder", "activation_fn": "torch.nn.Identity", **PROMPTS}
    write_modules(folder, [score], through_template("text-generation", "logits", "causal_logits"), settings)
    return with_template(folder)


RERANKERS = {
    "sigmoid by default": write_reranker,
    "oldest": lambda folder: write_reranker(folder, sbert_ce_default_activation_function="torch.nn.Identity"),
    "older": lambda folder: write_reranker(folder, sentence_transformers={"activation_fn": "torch.nn.Tanh"}),
    "decoder": lambda folder: write_reranker(folder, architecture="qwen3"),
    "deberta": lambda folder: write_reranker(folder, architecture="deberta-v2"),
    "yes or no": write_yes_or_no_reranker,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RERANKERS)
def test_scores_match_in_the_old_layout_and_the_new(name, oracle, tmp_path):
    theirs = oracle.CrossEncoder(str(RERANKERS[name](tmp_path / "old")), device="cpu")
    theirs.save(str(tmp_path / "new"), create_model_card=False)
    for layout in ("old", "new"):
        ours = load_text_encoder(tmp_path / layout, "cpu")
        for query in ("Where?", "Which city is the capital of France?"):
            scores = rows_of(ours, Rerank(query, TEXTS, truncate=True))[:, 0]
            assert_close(scores, theirs.predict([(query, text) for text in TEXTS]))


def test_a_padded_batch_gives_what_transformers_gives_for_each_text(tmp_path):
    folder = write_embedder(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(folder).requires_grad_(False)
    means = [model(**tokenizer(text, truncation=True, return_tensors="pt"))[0][0].mean(0) for text in TEXTS]
    expected = torch.nn.functional.normalize(torch.stack(means))
    assert_close(rows_of(load_text_encoder(folder, "cpu"), Embed(TEXTS, truncate=True)), expected)


def test_pairs_are_truncated_as_the_tokenizer_would(tmp_path):
    folder = write_reranker(tmp_path)
    ours, tokenizer = load_text_encoder(folder, "cpu"), transformers.AutoTokenizer.from_pretrained(folder)
    texts = [LONG.replace(" ", "")[:length] for length in (1, 13, 14, 15, 16, 28, 29, 60)]
    for query in texts:
        for document, pair in zip(texts, ours.tokenize(Rerank(query, texts, truncate=True)), strict=True):
            expected = tokenizer(query, document, truncation=True)
            assert (pair.tokens, pair.token_types) == (expected["input_ids"], expected["token_type_ids"])


def test_token_ids_mean_their_text_with_or_without_the_special_tokens(embedder):
    (text,) = embedder.tokenize(Embed(["A cat."]))
    assert list(embedder.tokenize(Embed([text.tokens, text.tokens[1:-1]]))) == [text, text]


def test_limits_that_the_request_sets(embedder, reranker):
    (short,) = embedder.tokenize(Embed(["a b c d e"], truncate=True, max_tokens=5))
    assert [TOKENS[token] for token in short.tokens] == ["[CLS]", "a", "b", "c", "[SEP]"]
    (pair,) = reranker.tokenize(Rerank("q", ["a b c d e"], truncate=True, max_document_tokens=2))
    assert [TOKENS[token] for token in pair.tokens] == ["[CLS]", "q", "[SEP]", "a", "b", "[SEP]"]


def test_the_kind_of_input_picks_the_prompt(tmp_path):
    model = load_text_encoder(write_embedder(tmp_path, settings=PROMPTS), "cpu")
    options = [{}, {"input_type": "query"}, {"input_type": "document"}, {"prompt_name": "passage"}]
    firsts = [TOKENS[next(model.tokenize(Embed(["x"], **each))).tokens[1]] for each in options]
    assert firsts == ["s", "a", "r", "r"]


@pytest.mark.parametrize(
    ("task", "complaint"),
    [
        (Embed(["a" * 30, "a" * 31]), r"input\[1\]: .* is 32 tokens, but it has 33 tokens"),
        (Embed([LONG * 100], is_list=False), "input: .* more than 32 tokens"),
        (Embed([[5] * 31]), r"input\[0\]: .* has 33 tokens"),
        (Embed([[5], [len(TOKENS)]]), r"input\[1\]: .* beyond .*check_embedding_ctx_length=False"),
        (Embed(["a"], prompt_name="query"), "no prompt named 'query'; it has none"),
        (Embed(["a"], truncate=True, max_tokens=2), "at least 3"),
        (Rerank("a" * 20, ["a" * 9, "a" * 10]), r"documents\[1\]: .* with the query, it has 33 tokens"),
    ],
)
def test_bad_input_is_named(task, complaint, embedder, reranker):
    with pytest.raises(InputError, match=complaint):
        list((embedder if isinstance(task, Embed) else reranker).tokenize(task))


@pytest.mark.parametrize(
    ("file", "changes", "complaint"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "1_Pooling/config.json .* pooling_mode"),
        ("1_Pooling/config.json", {"pooling_mode_attention": True}, "pooling_mode_attention: it is not supported"),
        ("2_Dense/config.json", {"activation_function": "os.getcwd"}, "activation os.getcwd"),
        ("2_Dense/config.json", {"out_features": 3}, "does not fit"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("sentence_bert_config.json", {"tokenizer_args": {"add_eos_token": True}}, "tokenizer_args.add_eos_token"),
        ("sentence_bert_config.json", {"transformer_task": "text-generation"}, "for text-generation"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "model_type"),
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}, "no prompt named 'query'"),
        ("config.json", {"auto_map": {"AutoModel": "modeling.Bert"}}, "own Python code"),
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"model_type": "unheard-of"}, "transformers cannot run"),
    ],
)
def test_what_is_not_understood_is_refused(file, changes, complaint, tmp_path):
    amend(write_embedder(tmp_path, [MEAN, dense()]) / file, **changes)
    with pytest.raises(UserError, match=complaint):
        load_text_encoder(tmp_path, "cpu")


@pytest.mark.parametrize(
    ("write", "complaint"),
    [
        (lambda folder: write_embedder(folder, [NORMALIZE]), "needs one Pooling module"),
        (lambda folder: write_embedder(folder, [MEAN, ("LSTM", {})]), "not supported: LSTM"),
        (lambda folder: write_reranker(folder, num_labels=3), "3 labels"),
    ],
)
def test_other_kinds_of_model_are_refused(write, complaint, tmp_path):
    with pytest.raises(UserError, match=complaint):
        load_text_encoder(write(tmp_path), "cpu")


def test_a_missing_tensor_is_not_made_up(tmp_path):
    file = write_reranker(tmp_path) / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(file).items() if name != "classifier.bias"}, file)
    with pytest.raises(UserError, match=r"lacks the tensor classifier\.bias"):
        load_text_encoder(tmp_path, "cpu")


def test_the_length_is_never_beyond_the_learned_positions(tmp_path):
    model = load_text_encoder(
        write_embedder(tmp_path, architecture="xlm-roberta", transformer={"max_seq_length": 99}), "cpu"
    )
    assert model.context_length == 63
    assert rows_of(model, Embed([LONG], truncate=True)).shape == (1, WIDTH)
