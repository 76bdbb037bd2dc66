import json

import pytest

from gateway import limits
from tests.gateway.harness import CONTEXT, VOCAB_SIZE, chat_body

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.fixture
def refusal(http, scheduler):
    def post(path, body, status=400):
        response = http.post(path, content=body if isinstance(body, bytes) else json.dumps(body))
        assert response.status_code == status, response.text
        assert scheduler.submits.empty()
        error = response.json()["error"]
        assert (error.keys(), error["type"]) == ({"message", "type", "param", "code"}, "invalid_request_error")
        return error

    return post


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("messages", []),
        ("messages", None),
        ("messages", "Hi"),
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", 10**400),
        ("top_p", 7),
        ("top_p", "0.5"),
        ("top_k", -2),
        ("repetition_penalty", 0),
        ("max_tokens", "many"),
        ("max_tokens", 0),
        ("max_tokens", True),
        ("max_tokens", float("inf")),
        ("max_completion_tokens", 1.5),
        ("seed", "x"),
        ("stream", "yes"),
        ("stream_options", 3),
        ("stop", 3),
        ("stop", ["x"] * (limits.MAX_STOP_STRINGS + 1)),
        ("stop", "x" * (limits.MAX_STOP_LENGTH + 1)),
        ("stop_token_ids", [VOCAB_SIZE]),
        ("top_logprobs", limits.MAX_LOGPROBS + 1),
        ("top_logprobs", 1),
        ("n", 0),
        ("n", limits.MAX_CHOICES_PER_PROMPT + 1),
        ("presence_penalty", 2.5),
        ("min_p", 1.5),
        ("logit_bias", {"five": 1}),
        ("logit_bias", {"5": 101}),
        ("logit_bias", {str(VOCAB_SIZE): 1}),
        ("logit_bias", {str(token): 1 for token in range(limits.MAX_LOGIT_BIASES + 1)}),
        ("cache_salt", "x" * (limits.MAX_NAME_LENGTH + 1)),
        ("messages", [{"role": "user"}] * (limits.MAX_MESSAGES + 1)),
        ("tools", [TOOL] * (limits.MAX_TOOLS + 1)),
        ("tools", [{"function": {"name": "f", "parameters": {"title": "x" * limits.MAX_SCHEMA_BYTES}}}]),
        ("tools", [{"function": {"name": "f", "parameters": {"minimum": float("nan")}}}]),
        ("tools", [{"type": "function"}]),
        ("tool_choice", "required"),
        ("tool_choice", TOOL),
        ("tool_choice", "maybe"),
        ("response_format", {"type": "json_schema"}),
        ("response_format", {"type": "json_schema", "schema": {"title": "x" * limits.MAX_SCHEMA_BYTES}}),
        ("continue_final_message", True),
        ("reasoning_budget", -2),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_field_is_named(refusal, field, value):
    error = refusal(CHAT, chat_body() | {field: value})
    assert error["message"].startswith(field)
    assert error["param"].startswith(field)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("best_of", 2),
        ("guided_regex", "a+"),
        ("modalities", ["audio"]),
        ("add_generation_prompt", False),
        ("echo", True),
    ],
)
def test_option_that_cannot_be_honoured_is_refused(refusal, field, value):
    error = refusal(CHAT, chat_body() | {field: value})
    assert (error["param"], error["code"]) == (field, "unsupported_parameter")


@pytest.mark.parametrize(
    ("message", "param", "words"),
    [
        ("Hi", "messages[0]", "dictionary"),
        ({"role": "king", "content": "x"}, "messages[0].role", "'user'"),
        ({"role": "user", "content": 5}, "messages[0].content", "string"),
        ({"role": "user", "content": [{"type": "text", "text": 3}]}, "messages[0].content[0].text", "string"),
        ({"role": "user", "content": [{"type": "image_url"}]}, "messages[0].content[0]", "image_url"),
        ({"role": "assistant", "tool_calls": [{"id": "a"}]}, "messages[0].tool_calls[0].function", "required"),
        ({"role": "user", "content": "forbidden"}, "messages", "Not that word"),
    ],
)
def test_bad_message_is_located(refusal, message, param, words):
    error = refusal(CHAT, {"messages": [message]})
    assert error["param"] == param
    assert words in error["message"]


@pytest.mark.parametrize(
    "prompt",
    [None, "", [], [[]], 5, [1.5], [True], [1, "a"], [-1], [VOCAB_SIZE], [2**70], [[1], [VOCAB_SIZE]], ["a"] * 2049],
    ids=lambda value: str(value)[:20],
)
def test_bad_prompt_sends_nothing_to_the_scheduler(refusal, prompt):
    assert refusal(COMPLETIONS, {"prompt": prompt})["param"] == "prompt"


@pytest.mark.parametrize("length", [CONTEXT, CONTEXT + 37])
def test_overflow_gives_both_numbers_before_any_stream(refusal, length):
    error = refusal(COMPLETIONS, {"prompt": "a" * length, "stream": True})
    assert error["code"] == "context_length_exceeded"
    assert f"maximum context length is {CONTEXT} tokens, but the prompt has {length} tokens" in error["message"]


def test_huge_prompt_is_refused_without_tokenizing_all_of_it(refusal):
    error = refusal(CHAT, chat_body("word " * 2_000_000))
    assert error["code"] == "context_length_exceeded"
    assert "has more than" in error["message"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"seed": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"x":' + b"[" * 100 + b"]" * 100 + b"}", "nested"),
        (b"[" * 100_000, "nested"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_body(refusal, body, words):
    assert words in refusal(COMPLETIONS, body)["message"]


def test_too_many_choices_in_all(refusal):
    assert str(limits.MAX_CHOICES) in refusal(COMPLETIONS, {"prompt": ["a"] * 100, "n": 100})["message"]


def test_oversized_body(refusal):
    assert str(limits.MAX_BODY_BYTES) in refusal(CHAT, b" " * (limits.MAX_BODY_BYTES + 1), status=413)["message"]


def test_unknown_route_and_method(refusal):
    assert "/v1/moderations" in refusal("/v1/moderations", {}, status=404)["message"]
    assert "POST" in refusal("/v1/models", {}, status=405)["message"]


@pytest.mark.parametrize("headers", [{}, {"content-type": "application/x-www-form-urlencoded"}])
@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_content_type_and_byte_order_mark_do_not_matter(http, headers, mark):
    response = http.post(COMPLETIONS, content=mark + b'{"prompt": "a"}', headers=headers)
    assert response.json()["choices"][0]["text"] == "Hello"


def test_lone_surrogate_becomes_a_replacement_character(http, scheduler):
    assert http.post(COMPLETIONS, content=rb'{"prompt": "\ud83d\ude42\ud83da\ude42"}').status_code == 200
    assert bytes(scheduler.next_submit().prompt).decode() == "🙂\ufffda\ufffd"
