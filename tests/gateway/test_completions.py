from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import pytest

from ktcore.messages import Progress
from tests.gateway.harness import CONTEXT, TURN, VOCAB_SIZE, says, stays_silent

# The client marks the whole completions API as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def complete(client, prompt, **options):
    return client.completions.create(model="any", prompt=prompt, **options)


@pytest.mark.parametrize(
    ("prompt", "tokens"),
    [
        ("ab", [[97, 98]]),
        ([5, VOCAB_SIZE - 1], [[5, VOCAB_SIZE - 1]]),
        (["a", "b"], [[97], [98]]),
        ([[1], [2]], [[1], [2]]),
    ],
)
def test_every_form_of_prompt(client, scheduler, prompt, tokens):
    reply = complete(client, prompt)
    assert [scheduler.next_submit().prompt for _ in tokens] == tokens
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(["Hello"] * len(tokens)))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, tokens)), 6 * len(tokens))


def test_batch_keeps_its_order_when_updates_interleave(client, scheduler):
    scheduler.script = stays_silent
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(complete, client, ["a", "b"])
        first, second = says("uno")(scheduler.next_submit()), says("dos")(scheduler.next_submit())
        for updates in zip(second, first, strict=True):
            scheduler.send(Progress(list(updates), 0, 0, 0.0))
        assert [choice.text for choice in reply.result().choices] == ["uno", "dos"]


def test_streamed_batch_with_echo(client):
    texts, reasons = ["", ""], [[], []]
    for chunk in complete(client, ["é ", [TURN, 97]], echo=True, stream=True, max_tokens=2):
        [choice] = chunk.choices
        texts[choice.index] += choice.text
        reasons[choice.index] += [choice.finish_reason] if choice.finish_reason else []
    assert texts == ["é He", "<|im_start|>aHe"]
    assert reasons == [["length"], ["length"]]


def test_echo_scores_the_prompt(client, scheduler):
    [choice] = complete(client, "aéb", echo=True, logprobs=2, max_tokens=2).choices
    assert scheduler.next_submit().score_prompt
    assert choice.text == "aébHe"
    assert choice.logprobs.tokens == ["a", r"bytes:\xc3", r"bytes:\xa9", "b", "H", "e"]
    assert choice.logprobs.token_logprobs == [None] + [-0.5] * 5
    assert choice.logprobs.text_offset == [0, 1, 1, 2, 3, 4]
    assert (choice.logprobs.top_logprobs[0], choice.logprobs.top_logprobs[3]) == (None, {"b": -0.5, "c": -1.5})


def test_logprobs_without_echo_leave_the_prefix_cache_usable(client, scheduler):
    [choice] = complete(client, "ab", logprobs=0, max_tokens=1).choices
    assert not scheduler.next_submit().score_prompt
    assert (choice.logprobs.top_logprobs, choice.logprobs.text_offset) == ([{"H": -0.5}], [0])


def test_a_prompt_that_fills_the_context_can_be_scored(client):
    reply = complete(client, "a" * CONTEXT, echo=True, logprobs=1, max_tokens=0)
    assert len(reply.choices[0].logprobs.token_logprobs) == CONTEXT
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (0, "length")


def test_stop_strings_do_not_look_at_the_echo(client):
    assert complete(client, "all ", echo=True, stop="ll").choices[0].text == "all He"


@pytest.mark.parametrize("route", ["/v1/completions", "/api/generate", "/infill"])
def test_a_model_without_fim_tokens_refuses_a_suffix(http, route):
    body = {"input_prefix": "a", "input_suffix": "z"} if route == "/infill" else {"prompt": "a", "suffix": "z"}
    reply = http.post(route, json=body)
    assert reply.status_code == 400 and "has no FIM tokens" in reply.text
    assert "insert" not in http.post("/api/show", json={}).json()["capabilities"]


def test_our_version_is_shown_and_ollamas_is_kept(http):
    ours = version("ktserve")
    assert http.get("/version").json() == {"version": ours} != http.get("/api/version").json()
    assert f'ktserve:build_info{{engine="0",model_name="tiny",version="{ours}"}} 1.0' in http.get("/metrics").text
