"""Embeddings and reranking through a whole server, with the clients that people use."""

import base64
import json
import socket

import numpy as np
import ollama
import openai
import pytest
import torch
import transformers

from gateway import limits
from tests.server.harness import serving, wait_until
from tests.tiny_text_encoders import MAX_LENGTH, MEAN, TOKENS, WIDTH, write_embedder, write_reranker

pytestmark = pytest.mark.slow

KEY = "the-key"
TEXTS = ["Paris is in France.", "A cat", "Kettles boil"]
LONG = "a" * 50
QUERY = "Where?"
RERANK_PATHS = ["/v1/rerank", "/v2/rerank", "/rerank", "/v1/reranking", "/reranking"]
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    write_embedder(root / "embedder")
    write_embedder(root / "prompted", [MEAN], settings={"prompts": {"query": "ask "}})
    write_reranker(root / "reranker")
    (root / "keys").write_text(f"{KEY}  # ada\n")
    return root


@pytest.fixture(scope="module")
def server(root):
    folders = [root / name for name in ("embedder", "prompted", "reranker")]
    with serving("run", *folders, "--api-key-file", root / "keys", "--encoder-threads", 1) as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        server.client = server.client_with_key(KEY)
        yield server


@pytest.fixture(scope="module")
def tokenizer(root):
    return transformers.AutoTokenizer.from_pretrained(root / "embedder")


@pytest.fixture(scope="module")
def expected(root, tokenizer):
    model = transformers.AutoModel.from_pretrained(root / "embedder").requires_grad_(False)

    def embed(texts, normalize=True):
        states = [model(**tokenizer(text, truncation=True, return_tensors="pt"))[0][0] for text in texts]
        means = torch.stack([each.mean(0) for each in states])
        return (torch.nn.functional.normalize(means) if normalize else means).numpy()

    return embed


def post(server, path, **body):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def embed(server, given, **options):
    return [item["embedding"] for item in post(server, "/v1/embeddings", input=given, **options)["data"]]


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def test_the_openai_client_sends_each_form_of_input(server, expected, tokenizer):
    ids = tokenizer(TEXTS)["input_ids"]
    for given, count in [(TEXTS, 3), (TEXTS[0], 1), (ids, 3), (ids[0], 1)]:
        reply = server.client.embeddings.create(model="embedder", input=given)
        assert_close([item.embedding for item in reply.data], expected(TEXTS[:count]))
        assert [item.index for item in reply.data] == list(range(count)) and reply.model == "embedder"
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids[:count]))


def test_base64_holds_the_same_floats(server):
    packed = embed(server, TEXTS, encoding_format="base64")
    assert [np.frombuffer(base64.b64decode(each), "<f4").tolist() for each in packed] == embed(server, TEXTS)


def test_fewer_dimensions_have_unit_length_only_if_the_model_normalizes(server, expected):
    start = expected(TEXTS)[:, :5]
    assert_close(embed(server, TEXTS, dimensions=5), start / np.linalg.norm(start, axis=1, keepdims=True))
    assert_close(embed(server, TEXTS, dimensions=5, model="prompted"), expected(TEXTS, normalize=False)[:, :5])


@pytest.mark.parametrize("options", [{"prompt_name": "query"}, {"input_type": "search_query"}])
def test_a_prompt_goes_before_the_text(options, server, expected):
    assert_close(embed(server, "A cat", model="prompted", **options), expected(["ask A cat"], normalize=False))


@pytest.mark.parametrize("options", [{"truncate": True}, {"truncate": "END"}, {"truncate_prompt_tokens": -1}])
def test_truncation_on_request(options, server, expected):
    assert_close(embed(server, ["", LONG], **options), expected(["", LONG]))


def test_the_largest_batch_keeps_its_order(server, expected):
    texts = [LONG[: index % 29] for index in range(limits.MAX_ENCODED_INPUTS)]
    assert_close(embed(server, texts), expected(texts[:29])[np.arange(len(texts)) % 29])


def test_the_ollama_client(server, expected):
    with ollama.Client(server.url, headers={"authorization": f"Bearer {KEY}"}, trust_env=False) as client:
        assert_close(client.embed("embedder:latest", TEXTS).embeddings, expected(TEXTS))
        assert_close([client.embeddings("embedder", TEXTS[0]).embedding], expected(TEXTS[:1]))
        assert client.embed("embedder").embeddings == client.embeddings("embedder").embedding == []
        assert client.embed("embedder", LONG, truncate=True).prompt_eval_count == MAX_LENGTH
        with pytest.raises(ollama.ResponseError, match=r'input\[1\]: .* send "truncate": true'):
            client.embed("embedder", ["a", LONG])


def test_only_ollamas_newer_route_always_normalizes(server, expected):
    assert_close(post(server, "/api/embed", model="prompted", input=TEXTS)["embeddings"], expected(TEXTS))
    older = post(server, "/api/embeddings", model="prompted", prompt=TEXTS[0])["embedding"]
    assert_close([older], expected(TEXTS[:1], normalize=False))


def test_reranking_as_each_client_asks_for_it(server, root, tokenizer):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(root / "reranker").requires_grad_(False)
    pairs = tokenizer([QUERY] * 3, TEXTS, padding=True, return_tensors="pt")
    scores = model(**pairs).logits[:, 0].sigmoid()
    order = scores.argsort(descending=True).tolist()
    for path in RERANK_PATHS:
        reply = post(server, path, query=QUERY, documents=[TEXTS[0], {"text": TEXTS[1], "id": 7}, TEXTS[2]])
        assert [(each["index"], each["document"]["text"]) for each in reply["results"]] == [
            (i, TEXTS[i]) for i in order
        ]
        assert_close([each["relevance_score"] for each in reply["results"]], scores[order])
        assert reply["usage"]["total_tokens"] == pairs["attention_mask"].sum()
    best = post(server, "/v1/rerank", query=QUERY, documents=TEXTS, top_n=1, return_documents=False)["results"]
    assert best == [{"index": order[0], "relevance_score": pytest.approx(scores.max().item(), abs=1e-4)}]
    assert [each["text"] for each in post(server, "/rerank", query=QUERY, texts=TEXTS, return_text=True)] == [
        TEXTS[index] for index in order
    ]
    assert post(server, "/v2/rerank", query="q", documents=[LONG], max_tokens_per_doc=4)["usage"]["total_tokens"] == 8


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        ("/v1/embeddings", {}, "input", "required"),
        ("/v1/embeddings", {"input": []}, "input", "from 1 to 2048"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "input", "from 1 to 2048"),
        ("/v1/embeddings", {"input": ["a", None]}, "input[1]", "must be a string"),
        ("/v1/embeddings", {"input": [[5], []]}, "input[1]", "one or more token ids"),
        ("/v1/embeddings", {"input": [5, True]}, "input", "token ids"),
        ("/v1/embeddings", {"input": [5, 2**70]}, "input", "a token id must be"),
        ("/v1/embeddings", {"input": [[-1]]}, "input[0]", "a token id must be"),
        ("/v1/embeddings", {"input": [[len(TOKENS)]]}, "input[0]", "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": ["a", LONG]}, "input[1]", "32 tokens, but it has 52"),
        ("/v1/embeddings", {"input": "a" * (2**21 + 1), "truncate": True}, "input", "2097152 characters"),
        ("/v1/embeddings", {"input": "a", "dimensions": WIDTH + 1}, "dimensions", f"only {WIDTH}"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format", "base64"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "query"}, "prompt_name", "no prompt named"),
        ("/v1/embeddings", {"input": [5], "prompt_name": "query"}, "prompt_name", "token ids"),
        ("/v1/embeddings", {"input": "a", "input_type": "poem"}, "input_type", "search_query"),
        ("/v1/embeddings", {"input": "a", "add_special_tokens": False}, "add_special_tokens", "not supported"),
        ("/v1/embeddings", {"input": "a", "model": "reranker"}, "model", "not an embedding model"),
        ("/v1/rerank", {"documents": ["a"]}, "query", "required"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents", "at least 1"),
        ("/v1/rerank", {"query": "a", "documents": ["a", {"image": "x"}]}, "documents[1].text", "required"),
        ("/v1/rerank", {"query": "a", "documents": ["a", LONG]}, "documents[1]", "with the query"),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "rank_fields": ["title"]}, "rank_fields", "not supported"),
    ],
)
def test_bad_input_is_a_400_that_names_its_field(path, body, param, words, server):
    reply = server.http.post(path, json=body)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, param) and words in error["message"], error


def test_keys_logs_and_metrics(server):
    with pytest.raises(openai.AuthenticationError):
        server.client_with_key("wrong").embeddings.create(model="embedder", input="a")
    before = server.metric("ktserve:key_prompt_tokens_total", model_name="embedder", key_name="ada")
    reply = post(server, "/v1/embeddings", input=["secret", "b"])
    assert server.metric("ktserve:key_prompt_tokens_total", model_name="embedder", key_name="ada") == before + 11
    wait_until(lambda: reply["id"] in server.log)
    (line,) = [line for line in server.log.splitlines() if reply["id"] in line]
    assert "key_name=ada" in line and "model=embedder inputs=2 prompt_tokens=11" in line and "secret" not in server.log


def test_a_client_that_leaves_cancels_its_call(server):
    def count(name, **labels):
        return server.metric(f"ktserve:encoder_{name}", model_name="embedder", **labels)

    body, encoder = json.dumps({"input": TEXTS}), server.daemon("kt-encoder")
    head = f"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nx-api-key: {KEY}\r\nContent-Length: {len(body)}\r\n\r\n"
    encoder.suspend()
    try:
        with socket.create_connection(("127.0.0.1", server.port)) as client:
            client.sendall((head + body).encode())
            wait_until(lambda: count("open_calls") == 1)
        wait_until(lambda: count("calls_total", outcome="abort") == 1 and "the client left" in server.log)
    finally:
        encoder.resume()
    assert count("open_calls") == 0 and len(embed(server, TEXTS)) == 3


def test_real_models_match_sentence_transformers(monkeypatch):
    import sentence_transformers
    import tiktoken
    from langchain_openai import OpenAIEmbeddings

    query = "Which city is the French capital?"
    texts = ["The kettle boils water.", "Paris is the capital of France.", "Ça va? 你好 🙂\r\n", ""]
    long = "A cat sleeps on the sofa. " * 100
    with serving("run", EMBEDDER, RERANKER, "--encoder-threads", 1, patience=600) as server:
        embedder = sentence_transformers.SentenceTransformer(EMBEDDER, device="cpu")
        vectors = embedder.encode([*texts, long])
        reply = server.client.embeddings.create(model=EMBEDDER, input=texts)
        assert_close([item.embedding for item in reply.data], vectors[:-1])
        with ollama.Client(server.url, trust_env=False) as client:
            assert_close(client.embed(EMBEDDER, [*texts, long], truncate=True).embeddings, vectors)

        common = {"model": EMBEDDER, "client": server.client.embeddings, "api_key": "unused"}
        truncating = {"check_embedding_ctx_length": False, "model_kwargs": {"extra_body": {"truncate": True}}}
        assert_close(OpenAIEmbeddings(**common, **truncating).embed_documents([*texts, long]), vectors)
        assert_close(OpenAIEmbeddings(**common, tiktoken_enabled=False).embed_query(texts[1]), vectors[1])
        # By default it sends the ids of OpenAI's tokenizer, whose table tiktoken would download. This one stands in.
        ranks = {bytes([byte]): 50_000 + byte for byte in range(256)}
        stand_in = tiktoken.Encoding("stand-in", pat_str=".", mergeable_ranks=ranks, special_tokens={})
        monkeypatch.setattr(tiktoken, "get_encoding", lambda name: stand_in)
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            OpenAIEmbeddings(**common).embed_query(query)

        results = post(server, "/v1/rerank", query=query, documents=[*texts, long], truncate=True)["results"]
        reranker = sentence_transformers.CrossEncoder(RERANKER, device="cpu")
        scores = reranker.predict([(query, text) for text in [*texts, long]])
        assert results[0]["index"] == 1 and "Loading weights" not in server.log
        assert_close([each["relevance_score"] for each in results], scores[[each["index"] for each in results]])
