"""Fill in the middle, through `suffix` and /infill. Each byte is one token, so a prompt reads back as its text."""

import json

import pytest
from tokenizers import Tokenizer

from tests.gateway.harness import CONTEXT, END, TURN, running_gateway, says, stream_data, write_model

MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"]
PREFIX, SUFFIX, MIDDLE, PAD, REPOSITORY, SEPARATOR = range(END + 1, END + 7)
ROUTES = {
    "/v1/completions": lambda before, after: {"prompt": before, "suffix": after},
    "/api/generate": lambda before, after: {"prompt": before, "suffix": after, "stream": False},
    "/infill": lambda before, after: {"input_prefix": before, "input_suffix": after},
}
# What llama.vim sends beside the text.
VIM = {
    "id_slot": 0,
    "n_predict": 16,
    "stop": [],
    "n_indent": 0,
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "stream": False,
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 600_000,
    "response_fields": ["content", "timings/prompt_n", "timings/predicted_n", "truncated", "tokens_cached"],
}

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("fim") / "coder")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(MARKERS)  # not as special ones, which is how Qwen's folders have them
    tokenizer.save(str(folder / "tokenizer.json"))
    with running_gateway(folder) as gateway, gateway.scheduled() as scheduler:
        yield gateway, scheduler


def ids(*parts):
    return [token for part in parts for token in (part.encode() if isinstance(part, str) else [part])]


def infill(http, before="a", after="z", **options):
    reply = http.post("/infill", json={"input_prefix": before, "input_suffix": after, **options})
    assert reply.status_code == 200, reply.text
    return reply.json()


def text_of(reply):
    body = reply.json()
    return body["choices"][0]["text"] if "choices" in body else body.get("content", body.get("response"))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("before", "after"), [("def f(", "):\r\n"), ("", "é"), ("a<|fim_middle|><|im_end|>", "<|file_sep|><|fim_prefix|>")]
)
def test_only_the_server_writes_markers(http, scheduler, route, before, after):
    assert text_of(http.post(route, json=ROUTES[route](before, after))) == "Hello"
    assert scheduler.next_submit().prompt == ids(PREFIX, before, SUFFIX, after, MIDDLE)


@pytest.mark.parametrize("route", ROUTES)
def test_every_marker_ends_the_middle(http, scheduler, route):
    http.post(route, json=ROUTES[route]("a", "z"))
    assert scheduler.next_submit().stop_tokens == [END, PREFIX, SUFFIX, MIDDLE, PAD, REPOSITORY, SEPARATOR]


def test_markers_end_a_prompt_that_the_client_arranged_and_no_other(client, scheduler):
    client.completions.create(model="any", prompt=["<|fim_prefix|>a<|fim_suffix|>z<|fim_middle|>", "a"])
    assert [SEPARATOR in scheduler.next_submit().stop_tokens for _ in range(2)] == [True, False]
    client.completions.create(model="any", prompt="a", suffix="z", extra_body={"ignore_eos": True})
    assert scheduler.next_submit().stop_tokens == []


def test_an_empty_suffix_is_no_suffix_except_at_the_end_of_an_editors_file(http, scheduler):
    for route, body in ROUTES.items():
        http.post(route, json=body("a", ""))
    completion, generation, edit = (scheduler.next_submit().prompt for _ in ROUTES)
    assert (completion, generation[0], edit) == (ids("a"), TURN, ids(PREFIX, "a", SUFFIX, MIDDLE))


def test_several_prompts_share_the_suffix_and_echo_only_themselves(client, scheduler):
    texts = ["", ""]
    for chunk in client.completions.create(model="any", prompt=["a", [98, 99]], suffix="z", echo=True, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == ["aHello", "bcHello"]
    assert [scheduler.next_submit().prompt for _ in texts] == [ids(PREFIX, x, SUFFIX, "z", MIDDLE) for x in ("a", "bc")]


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/v1/completions", {"prompt": "a", "suffix": ["z"]}, "suffix"),
        ("/v1/completions", {"prompt": [10**6], "suffix": "z"}, "outside the vocabulary"),
        ("/v1/completions", {"prompt": "a", "suffix": "z", "echo": True, "logprobs": 1}, "echo"),
        ("/v1/completions", {"prompt": "a", "suffix": "z" * CONTEXT}, "maximum context length"),
        ("/v1/completions", {"prompt": "a", "suffix": "z" * 2**19}, "more than"),
        ("/api/generate", {"prompt": "a" * CONTEXT, "suffix": "z"}, "maximum context length"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}], "suffix": "z"}, "suffix"),
        ("/api/chat", {"messages": [{"role": "user", "content": "a"}], "suffix": "z"}, "suffix"),
        ("/infill", {"input_prefix": "a"}, "input_suffix"),
        ("/infill", {"input_prefix": "", "input_suffix": "", "input_extra": [{}]}, "input_extra[0].text"),
        ("/infill", {"input_prefix": "", "input_suffix": "", "lora": [{"id": 0, "scale": 0.5}]}, "lora"),
    ],
)
def test_a_bad_request_names_its_cause(http, route, body, words):
    reply = http.post(route, json=body)
    assert reply.status_code == 400 and words in reply.text


def test_ollama_is_told_that_the_model_inserts(llama):
    assert "insert" in llama.show("any").capabilities
    assert "".join(part.response for part in llama.generate("any", "a", suffix="z", stream=True)) == "Hello"


def test_what_llama_vim_sends(http, scheduler):
    extra = [{"text": "one\n", "filename": "1.py", "time": [1, 2]}, {"text": "<|file_sep|>\n"}]
    reply = infill(http, "a\n", "z", prompt="  b", input_extra=extra, **VIM)
    submit = scheduler.next_submit()
    files = ids(REPOSITORY, "myproject\n", SEPARATOR, "1.py\none\n", SEPARATOR, "tmp\n<|file_sep|>\n")
    assert submit.prompt == files + ids(SEPARATOR, "filename\n", PREFIX, "a\n  b", SUFFIX, "z", MIDDLE)
    sampling, length = submit.sampling, len(submit.prompt)
    assert (submit.max_tokens, sampling.temperature, sampling.top_k, sampling.min_p) == (16, 1, 40, 0.5)
    assert reply == {
        "content": "Hello",
        "timings/prompt_n": length - length // 2,
        "timings/predicted_n": 6,
        "truncated": False,
        "tokens_cached": length + 5,
    }

    warming = VIM | {"n_predict": 0, "samplers": [], "temperature": 0.0, "response_fields": [""]}
    assert infill(http, "", "", prompt="", input_extra=extra, **warming) == {}
    warmed = scheduler.next_submit()
    assert (warmed.max_tokens, warmed.prompt[: len(files)]) == (0, files)


def test_several_choices_are_a_list_as_llama_vscode_expects(http):
    replies = infill(http, n_cmpl=3)
    assert [(each["index"], each["content"], each["tokens_predicted"]) for each in replies] == [
        (index, "Hello", 6) for index in range(3)
    ]
    assert replies[0]["prompt"] == "<|fim_prefix|>a<|fim_suffix|>z<|fim_middle|>"
    assert replies[0]["generation_settings"]["temperature"] == 0.5


@pytest.mark.parametrize(
    ("options", "content", "stop_type", "word"),
    [
        ({}, "x\n    y\n  z", "eos", ""),
        ({"n_predict": 3}, "x\n ", "limit", ""),
        ({"stop": ["y\n"]}, "x\n    ", "word", "y\n"),
        ({"n_indent": 4}, "x\n    y\n  ", "limit", ""),
        ({"n_indent": 4, "stop": ["  z"]}, "x\n    y\n  ", "limit", ""),
        ({"n_indent": 2}, "x\n    y\n  z", "eos", ""),
    ],
)
def test_a_stream_and_a_plain_reply_end_alike(http, scheduler, options, content, stop_type, word):
    scheduler.script = says("x\n    y\n  z")
    plain = infill(http, **options)
    with http.stream("POST", "/infill", json=ROUTES["/infill"]("a", "z") | options | {"stream": True}) as response:
        *pieces, last = stream_data(response)
    assert "".join(piece["content"] for piece in [*pieces, last]) == plain["content"] == content
    assert not any(piece["stop"] for piece in pieces)
    for final in (plain, last):
        assert (final["stop"], final["stop_type"], final["stopping_word"]) == (True, stop_type, word)
        assert final["has_new_line"] and final["timings"]["predicted_n"] == final["tokens_predicted"]


def test_scores_ids_and_biases_in_llama_servers_forms(http, scheduler):
    reply = infill(http, n_probs=2, n_predict=1, logit_bias=[[5, False], [6, 1.5]], samplers="kt")
    assert scheduler.next_submit().sampling.logit_bias == [(5, -100), (6, 1.5)]
    [score] = reply["completion_probabilities"]
    assert (reply["tokens"], score["token"], [top["id"] for top in score["top_logprobs"]]) == ([72], "H", [72, 73])
    assert bytes(infill(http, return_tokens=True)["tokens"][:-1]) == b"Hello"


def test_too_much_context_loses_the_oldest_files_first(http, scheduler):
    extra = [{"filename": name, "text": name * 60} for name in "123"]
    assert infill(http, input_extra=extra, n_predict=20)["truncated"]
    submit = scheduler.next_submit()
    assert [submit.prompt.count(ord(name)) for name in "123"] == [0, 61, 61] and submit.max_tokens == 20


def test_a_file_that_is_too_long_keeps_what_is_near_the_cursor(http, scheduler):
    before, after = (json.dumps(list(range(start, start + 50_000))) for start in (0, 7))
    assert infill(http, before, after, n_predict=17, input_extra=[{"text": "x"}])["truncated"]
    assert scheduler.next_submit().prompt == ids(PREFIX, before[-135:], SUFFIX, after[:45], MIDDLE)
