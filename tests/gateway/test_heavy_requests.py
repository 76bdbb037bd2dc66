"""Large requests must not hold up small ones, stall the event loop, or keep memory."""

import asyncio
import contextlib
import json
import resource
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from gateway import limits
from gateway.errors import ApiError
from gateway.events import Candidate, ScoredToken, Scores
from gateway.generation import preparation
from gateway.generation.generator import _Generation
from gateway.http.body import TooManyValues, parse_object
from gateway.json_encoding import json_pieces, to_json
from gateway.link.dispatcher import MAX_UNREAD_PROMPT_SCORES, Dispatcher
from gateway.link.submission import Inbox
from gateway.observability.metrics import Metrics
from gateway.request import Conversation, GenerationRequest, Message, Tool
from ktcore.messages import Cancel, RequestUpdate, Sampling, Serving, Submit, TokenScore
from tests.gateway.chat.families import model_of
from tests.gateway.harness import (
    PATIENCE,
    chat_body,
    running_gateway,
    says,
    stays_silent,
    stream_data,
    wait_until,
)

pytestmark = pytest.mark.slow

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
CONTEXT = 2**20
HI = [Message("user", "Hi")]
WIDE_SCHEMA = {"type": "object", "properties": {f"field_{index}": {"type": "string"} for index in range(520)}}
LOWER_LIMITS = """
from gateway import limits
limits.MAX_OPEN_BODY_BYTES, limits.MAX_HELD_LOGPROBS, limits.MAX_DETOKENIZED_BYTES = 2**20, 10_000, 100
"""
HOLD_LARGE_COUNTS = """
import pathlib, time
from gateway.dialects import tokens
validate = tokens.validate
def held(schema, fields, *rest):
    while "hold" in fields and not pathlib.Path(fields["hold"]).exists():
        pathlib.Path(fields["hold"] + ".held").touch()
        time.sleep(0.01)
    return validate(schema, fields, *rest)
tokens.validate = held
"""


@pytest.fixture(scope="module")
def shared_server(model_folder):
    prelude = LOWER_LIMITS + HOLD_LARGE_COUNTS
    with running_gateway(model_folder, prelude=prelude) as gateway, gateway.scheduled(CONTEXT) as scheduler:
        yield gateway, scheduler


def test_a_short_chat_passes_large_counts(http, tmp_path):
    body = chat_body("word " * 10_000, hold=str(tmp_path / "go"))
    with ThreadPoolExecutor(40) as clients:  # more than asyncio's own pool ever has threads
        counts = [clients.submit(http.post, "/v1/messages/count_tokens", json=body) for _ in range(40)]
        try:
            wait_until((tmp_path / "go.held").exists)
            assert http.post(CHAT, json=chat_body()).status_code == 200
            assert http.post("/v1/messages/count_tokens", json=chat_body()).status_code == 200
        finally:
            (tmp_path / "go").touch()
        assert {count.result().status_code for count in counts} == {200}


@pytest.mark.parametrize(
    ("heavy", "light"),
    [
        ({"answer_schema": {"pattern": "a{9999}"}}, {}),
        ({"answer_schema": WIDE_SCHEMA}, {"answer_schema": {"type": "object"}}),
        ({"prompts": [Conversation(HI, [Tool("fill", "", WIDE_SCHEMA)], "required")]}, {}),
    ],
)
def test_schemas_that_compile_slowly_hold_up_no_lighter_request(monkeypatch, heavy, light):
    slow, quick = (
        GenerationRequest(**{"prompts": [Conversation(HI)], "prompt_field": ""} | each) for each in (heavy, light)
    )
    began, may_end = threading.Event(), threading.Event()

    def prepare(request, *_):
        if request is slow:
            began.set()
            may_end.wait()

    monkeypatch.setattr(preparation, "prepare", prepare)

    async def race():
        waiting = asyncio.gather(*(preparation.prepare_off_loop(slow, 100, None, None) for _ in range(40)))
        try:
            await asyncio.to_thread(began.wait, PATIENCE)
            for _ in range(3):  # by the last, every slow one has been weighed and waits for its thread
                await asyncio.wait_for(preparation.prepare_off_loop(quick, 100, None, None), PATIENCE)
        finally:
            may_end.set()
            await waiting

    asyncio.run(race())


def test_memory_is_given_back_after_large_prompts(gateway):
    process = psutil.Process(gateway.process.pid)
    before = process.memory_info().rss
    body = chat_body("some words, " * 40_000)
    with ThreadPoolExecutor(4) as clients:
        replies = clients.map(lambda _: gateway.http.post("/v1/messages/count_tokens", json=body), range(4))
        assert {reply.status_code for reply in replies} == {200}
    wait_until(lambda: process.memory_info().rss - before < 30 * 2**20)


def test_open_bodies_have_a_limit_that_spares_small_ones(http, scheduler):
    scheduler.script = stays_silent
    large = chat_body(padding=" " * (2 * 2**20 - 1000))
    with http.stream("POST", CHAT, json=large | {"stream": True}):
        scheduler.next_submit()
        scheduler.script = says("Hello")
        refusal = http.post(CHAT, json=large)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "5")
        assert http.post(CHAT, json=chat_body(padding=" " * 2**19)).status_code == 200
    wait_until(lambda: http.post(CHAT, json=large).status_code == 200)


def test_a_stored_history_counts_among_the_open_bodies(http, scheduler):
    scheduler.script = says("Hello")
    thought = {"type": "reasoning", "content": "Hmm", "summary": " " * (3 * 2**19)}  # stored, but not in the prompt

    def ask(*items, **options):
        return http.post("/v1/responses", json={"input": [*items, {"role": "user", "content": "Hi"}]} | options)

    replies = []
    wait_until(lambda: replies.append(ask(thought)) or replies[-1].status_code == 200)
    previous = replies[-1].json()["id"]
    wait_until(lambda: ask(previous_response_id=previous).status_code == 200)
    assert ask(thought, previous_response_id=previous).status_code == 429


@pytest.mark.parametrize(("item", "count"), [(b"1,", limits.MAX_JSON_VALUES), (b"[],", limits.MAX_JSON_PARTS)])
def test_millions_of_values_are_refused_unparsed(item, count):
    with pytest.raises(TooManyValues, match=str(count)):
        parse_object(b'{"path": "C:\\\\", "unparsable": [' + item * (count + 1))


def test_punctuation_in_strings_is_no_value():
    fields = {"a": "\\", "b": '"' + "[{:," * limits.MAX_JSON_PARTS, "c": "," * limits.MAX_JSON_VALUES}
    assert parse_object(json.dumps(fields).encode()) == fields


def test_millions_of_token_ids_are_a_prompt_that_is_too_long(model_folder):
    with running_gateway(model_folder) as gateway, gateway.scheduled():
        refusal = gateway.http.post(COMPLETIONS, content=b'{"prompt": [' + b"1, " * 7_999_999 + b"1]}").json()["error"]
    assert refusal["code"] == "context_length_exceeded" and "has 8000000 tokens" in refusal["message"]


def test_a_lone_surrogate_after_numbers_is_still_replaced():
    assert parse_object(rb'{"a": [1, 2, "\ud83d"]}') == {"a": [1, 2, "\ufffd"]}


def test_the_text_of_token_ids_has_a_limit(http):
    assert http.post("/detokenize", json={"tokens": [97] * 100}).json() == {"prompt": "a" * 100}
    assert "longer than 100 bytes" in http.post("/detokenize", json={"tokens": [97] * 101}).text


def test_prompts_count_once_for_each_choice():
    request = GenerationRequest([[1] * 2**17] * 3, "prompt", choices_per_prompt=128)
    with pytest.raises(ApiError, match=str(limits.MAX_SUBMITTED_TOKENS)):
        preparation.prepare(request, model_of("hermes"), Serving(CONTEXT, 300))


def test_scores_are_kept_whole_in_little_memory():
    def scored(index):
        alternatives = [Candidate(index + rank, b"b", -0.1 * rank) for rank in range(20 if index else 0)]
        return ScoredToken(index, b"a", 3 * index, -1 / index if index else None, alternatives)

    scores = Scores()
    tracemalloc.start()
    try:
        scores.extend(map(scored, range(1000)))
        num_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert list(scores) == list(map(scored, range(1000))) and num_bytes < 600 * 1000


@pytest.mark.parametrize("length", [0, 1, 64, 1000])
def test_json_in_pieces_is_the_same_text(length):
    def document(array):
        return {"a": [{"b": array(range(length))}, {"b": array("é" * length)}], "c": None}

    pieces = list(json_pieces(document(iter)))
    assert "".join(pieces) == to_json(document(list)) and max(map(len, pieces)) < 1000


def test_only_a_plain_reply_has_a_limit_on_its_scores(http, scheduler):
    scheduler.script = says("a" * 500, tokens_per_update=50)
    body = chat_body(logprobs=True, top_logprobs=20)
    refusal = http.post(CHAT, json=body)
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "logprobs")
    *chunks, done = stream_data(http.post(CHAT, json=body | {"stream": True}))
    assert (sum(len((each["choices"][0]["logprobs"] or {}).get("content", [])) for each in chunks), done) == (
        501,
        "[DONE]",
    )


def test_a_long_scored_prompt_is_streamed_in_pieces_that_add_up(http):
    prompt = "añb€" * 200
    body = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 1}
    [whole] = http.post(COMPLETIONS, json=body).json()["choices"]
    *chunks, _ = stream_data(http.post(COMPLETIONS, json=body | {"stream": True}))
    pieces = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["logprobs"]]
    assert "".join(piece["text"] for piece in pieces) == whole["text"] == prompt + "H"
    assert max(len(piece["logprobs"]["tokens"]) for piece in pieces) < 300
    for name, values in whole["logprobs"].items():
        assert [value for piece in pieces for value in piece["logprobs"][name]] == values


def dispatching(submits):
    """Needs a running loop. The list fills with what is sent to the scheduler."""
    sent, inbox = [], Inbox(submits, arrived=0)
    dispatcher = Dispatcher(lambda message: sent.append(message) or True, Metrics("tiny"))
    dispatcher.start_sending()
    dispatcher.open(inbox)
    return dispatcher, inbox, sent


def submits_of(prompt, count):
    return [Submit(str(index), prompt, Sampling(), 1, []) for index in range(count)]


def test_many_copies_of_a_long_prompt_are_sent_over_several_turns_of_the_loop():
    async def send():
        submits = submits_of([1] * 100_000, 20)
        _, _, sent = dispatching(submits)
        assert 0 < len(sent) < 5
        for _ in submits:
            await asyncio.sleep(0)
        assert sent == submits

    asyncio.run(send())


def test_unread_scores_of_prompts_pause_their_request():
    async def deliver():
        dispatcher, inbox, sent = dispatching(submits_of([1], 3))
        scores = [TokenScore(0, [], [])] * MAX_UNREAD_PROMPT_SCORES
        first, second = (RequestUpdate(name, [], 0, prompt_scores=scores, finish_reason="length") for name in "01")
        dispatcher.deliver([first])
        assert not inbox.is_paused
        dispatcher.deliver([second])
        assert sent[-1] == Cancel("2")
        assert [await dispatcher.read(inbox) for _ in range(2)] == [(0, first), (1, second)]
        assert inbox.num_unread_prompt_scores == 0

    asyncio.run(deliver())


def test_a_request_with_a_backlog_lets_others_run(monkeypatch):
    monkeypatch.setattr("gateway.generation.generator._LONGEST_TURN_SECONDS", -1)
    request = GenerationRequest(["Hi"], "prompt")
    [job] = preparation.prepare(request, model_of("hermes"), Serving(100, 300))

    async def read():
        dispatcher, inbox, _ = dispatching([job.submit])
        dispatcher.deliver(says("abc")(job.submit))
        order = []
        asyncio.get_running_loop().call_soon(order.append, "another")
        async for event in _Generation(request, [job], inbox, dispatcher, Metrics("tiny")).events():
            order.append(event)
        return order

    assert asyncio.run(read())[1] == "another"


def test_a_connection_that_finds_no_descriptors_is_told_and_logged(model_folder):
    prelude = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 128))"
    with running_gateway(model_folder, prelude=prelude) as gateway, gateway.scheduled():
        process = psutil.Process(gateway.process.pid)
        assert process.rlimit(resource.RLIMIT_NOFILE) == (128, 128)
        with contextlib.ExitStack() as stack:
            for _ in range(128):
                connection = stack.enter_context(socket.create_connection(("127.0.0.1", gateway.port), PATIENCE))
                connection.sendall(b"HEAD /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
                if not (reply := connection.recv(1000)).startswith(b"HTTP/1.1 200"):
                    break
            assert reply.startswith(b"HTTP/1.1 503") and b"too many open connections" in reply
            assert gateway.log_path.read_text().count("too many open files") == 1
            assert gateway.http.post(CHAT, json=chat_body()).status_code == 200  # on a connection that was open
        wait_until(lambda: process.num_fds() < 64)
        gateway.http.get("/health", headers={"Connection": "close"})
        assert gateway.health() == 200  # on a new one
