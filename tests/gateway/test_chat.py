import math

import pytest

from ktcore.messages import RequestUpdate, TokenScore
from tests.gateway.harness import CONTEXT, END, TURN, VOCAB_SIZE, chat_body, says, stream_data

PROMPT = [TURN, *b"user:Hi", END, TURN, *b"assistant:"]


def ask(client, content="Hi", **options):
    return client.chat.completions.create(**chat_body(content, **options))


def streamed_text(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def test_plain_reply(client, scheduler):
    reply = ask(client)
    assert scheduler.next_submit().prompt == PROMPT
    assert (reply.object, reply.model) == ("chat.completion", "tiny")
    [choice] = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", "Hello", "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (20, 6, 26)
    assert reply.usage.prompt_tokens_details.cached_tokens == 10


def test_stream_equals_the_plain_reply_and_keeps_characters_whole(client, scheduler):
    scheduler.script = says("é世🙂\u2028")
    plain = ask(client)
    *chunks, last = ask(client, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].delta.content for chunk in chunks] == ["", "é", "世", "🙂", "\u2028", None]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 5 + ["stop"]
    assert streamed_text(chunks) == plain.choices[0].message.content
    assert (last.choices, last.usage) == ([], plain.usage)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1


def test_stream_ends_with_done_and_has_no_usage_unasked(http, scheduler):
    scheduler.script = says("a\u2028b\x85c")
    response = http.post("/v1/chat/completions", json=chat_body(stream=True))
    *chunks, done = stream_data(response)
    assert response.headers["content-type"].startswith("text/event-stream")
    assert done == "[DONE]"
    assert all(chunk["choices"] and "usage" not in chunk for chunk in chunks)


def test_cap_in_mid_character_is_visible(client, scheduler):
    scheduler.script = says("a世")
    [choice] = ask(client, max_tokens=3).choices
    assert (choice.message.content, choice.finish_reason) == ("a\ufffd", "length")


def test_control_tokens_and_ids_beyond_the_tokenizer_print_nothing(client, scheduler):
    scheduler.script = says([*b"a", TURN, VOCAB_SIZE - 1, *b"b"])
    assert ask(client).choices[0].message.content == "ab"


@pytest.mark.parametrize("tokens_per_update", [1, 4, 100])
def test_stop_string_ends_the_reply_the_work_and_the_count(client, scheduler, tokens_per_update):
    scheduler.script = says("one two three four", finishes=False, tokens_per_update=tokens_per_update)
    reply = ask(client, stop=["never", " thr"])
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("one two", "stop")
    assert reply.usage.completion_tokens == len("one two thr")
    scheduler.await_cancel(scheduler.next_submit())
    assert streamed_text(ask(client, stop=" thr", stream=True)) == "one two"


def test_start_of_a_stop_string_is_released_at_the_end(client):
    assert streamed_text(ask(client, stop="lo!", stream=True)) == "Hello"


@pytest.mark.parametrize(
    ("options", "stop_tokens"),
    [
        ({}, [END]),
        ({"ignore_eos": True}, []),
        ({"ignore_eos": True, "stop_token_ids": [9]}, [9]),
        ({"stop": "<|im_start|>"}, [TURN, END]),
    ],
)
def test_stop_tokens(client, scheduler, options, stop_tokens):
    ask(client, extra_body=options)
    assert scheduler.next_submit().stop_tokens == stop_tokens


@pytest.mark.parametrize(
    ("options", "max_tokens"),
    [
        ({}, CONTEXT - len(PROMPT)),
        ({"max_tokens": 10**30}, CONTEXT - len(PROMPT)),
        ({"max_tokens": 5.0}, 5),
        ({"max_tokens": 9, "max_completion_tokens": 3}, 3),
    ],
)
def test_output_cap(client, scheduler, options, max_tokens):
    ask(client, **options)
    assert scheduler.next_submit().max_tokens == max_tokens


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"temperature": 0.5, "top_k": 7, "top_p": 1.0, "repetition_penalty": 1.0, "num_logprobs": None}),
        ({"temperature": 0, "top_k": 0}, {"temperature": 0.0, "top_k": 0}),
        ({"top_p": 0.3, "top_k": 4, "repetition_penalty": 1.1}, {"top_p": 0.3, "top_k": 4, "repetition_penalty": 1.1}),
        ({"top_k": -1}, {"top_k": 0}),
        ({"top_k": 10**30}, {"top_k": 0}),
        ({"top_p": 0}, {"temperature": 0.0}),
        ({"temperature": 1e-40}, {"temperature": 0.0}),
        ({"seed": 0}, {"seed": 0}),
        ({"seed": -2}, {"seed": 2**64 - 2}),
        ({"seed": 2**70 + 5}, {"seed": 5}),
    ],
)
def test_sampling(client, scheduler, options, expected):
    ask(client, extra_body=options)
    sampling = scheduler.next_submit().sampling
    assert {name: getattr(sampling, name) for name in expected} == expected


def test_each_unseeded_request_gets_its_own_seed(client, scheduler):
    ask(client)
    ask(client)
    assert scheduler.next_submit().sampling.seed != scheduler.next_submit().sampling.seed


def test_null_neutral_and_unknown_options_change_nothing(client, scheduler):
    nulls = dict.fromkeys(["temperature", "stop", "stream", "stream_options", "logprobs", "top_logprobs", "tools"])
    neutral = {"n": 1, "presence_penalty": 0.0, "logit_bias": {}, "response_format": {"type": "text"}}
    ask(client, seed=1)
    ask(client, seed=1, extra_body=nulls | neutral | {"made_up": [1], "model": "gpt-4o"})
    bare, decorated = scheduler.next_submit(), scheduler.next_submit()
    assert (decorated.prompt, decorated.sampling) == (bare.prompt, bare.sampling)


def test_content_parts_and_a_null_assistant_turn(client, scheduler):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    ask(client, messages=[{"role": "system", "content": parts}, {"role": "assistant", "content": None}])
    assert scheduler.next_submit().prompt == [TURN, *b"system:a\nb", END, TURN, *b"assistant:", END, *PROMPT[-11:]]


def test_logprobs_cover_every_counted_token(client, scheduler):
    scheduler.script = says("aé")
    entries = ask(client, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert [entry.token for entry in entries] == ["a", r"bytes:\xc3", r"bytes:\xa9", "<|im_end|>"]
    assert [entry.bytes for entry in entries[:3]] == [[0x61], [0xC3], [0xA9]]
    assert [(top.token, top.logprob) for top in entries[0].top_logprobs] == [("a", -0.5), ("b", -1.5)]
    assert entries[-1].top_logprobs[1].token == f"token_id:{END + 1}"

    choices = [chunk.choices[0] for chunk in ask(client, logprobs=True, top_logprobs=2, stream=True)]
    assert [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content] == entries


def test_impossible_tokens_have_a_finite_logprob(client, scheduler):
    score = TokenScore(-math.inf, [1, 2], [-math.inf, math.nan])
    scheduler.script = lambda submit: [RequestUpdate(submit.request_id, [1], 0, [score], finish_reason="length")]
    [entry] = ask(client, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert [entry.logprob, *(top.logprob for top in entry.top_logprobs)] == [-9999] * 3


def test_models(client):
    [model] = client.models.list()
    assert (model.id, model.max_model_len) == ("tiny", CONTEXT)
    assert client.models.retrieve("some/other").id == "tiny"
