"""Outages, full queues and clients that do not read, against schedulers that die on cue."""

import contextlib
import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from ktcore.messages import NotServing, Progress, RequestUpdate, Serving
from tests.gateway.accounts import logged, metric
from tests.gateway.harness import (
    CONTEXT,
    PATIENCE,
    VOCAB_SIZE,
    ScriptedScheduler,
    running_gateway,
    says,
    score_of,
    stays_silent,
    wait_until,
)

COMPLETE = "/v1/completions"
MAX_QUEUE = 6


class Cue(ScriptedScheduler):
    """Silent from the moment that it listens."""

    def reset(self):
        super().reset()
        self.script = stays_silent

    def say(self, submit, text, finish_reason=None, num_cached_tokens=0):
        update = RequestUpdate(submit.request_id, list(text.encode()), num_cached_tokens, finish_reason=finish_reason)
        self.send(Progress([update], 0, 0, 0.0))


class Stage:
    def __init__(self, gateway, pool):
        self.gateway = gateway
        self._pool = pool
        self.scheduler = None

    def kill_scheduler(self):
        self.scheduler.close()
        self.gateway.await_health(503)

    def start_scheduler(self):
        self.scheduler = Cue(self.gateway.scheduler_socket)
        self.gateway.await_health(200)

    def restart_scheduler(self):
        self.kill_scheduler()
        self.start_scheduler()

    def post(self, prompt, **options):
        return self._pool.submit(self.gateway.http.post, COMPLETE, json={"prompt": prompt, **options})

    def open(self, prompt, **options):
        return self.post(prompt, **options), self.scheduler.next_submit()

    def await_open(self, count):
        wait_until(lambda: metric(self.gateway, "ktserve:open_generations") == count)

    @contextlib.contextmanager
    def hearing(self, num_tokens):
        """Ends once the gateway has these tokens, which a scheduler's death would otherwise take along."""
        expected = metric(self.gateway, "vllm:generation_tokens_total") + num_tokens
        yield
        wait_until(lambda: metric(self.gateway, "vllm:generation_tokens_total") == expected)


@pytest.fixture(scope="module")
def patient_gateway(model_folder):
    with running_gateway(model_folder, recovery_timeout=10 * PATIENCE, max_queue=MAX_QUEUE, log_prompts=1) as gateway:
        gateway.await_health(503)
        # Before the first load nobody waits: this would outlast the client's patience.
        early = gateway.http.post(COMPLETE, json={"prompt": "early"})
        assert (early.status_code, early.headers["retry-after"]) == (503, "5")
        yield gateway


@pytest.fixture
def stage(patient_gateway):
    with ThreadPoolExecutor(MAX_QUEUE) as pool:
        stage = Stage(patient_gateway, pool)
        stage.start_scheduler()
        try:
            yield stage
            stage.await_open(0)
        finally:
            stage.kill_scheduler()
    assert "Traceback" not in patient_gateway.log_path.read_text()


def text_of(reply):
    return reply.result().json()["choices"][0]["text"]


def test_a_new_scheduler_gets_the_open_requests_in_order_with_their_output(stage):
    restarts = metric(stage.gateway, "ktserve:restarts_total", daemon="scheduler")
    replies, before = zip(*(stage.open(prompt, max_tokens=9) for prompt in ("one", "two", "six")), strict=True)
    with stage.hearing(3):
        stage.scheduler.say(before[1], "abc", num_cached_tokens=1)
    stage.restart_scheduler()

    after = [stage.scheduler.next_submit() for _ in before]
    assert [(each.prompt, each.sampling, each.max_tokens) for each in after] == [
        (each.prompt, each.sampling, 9) for each in before
    ]
    assert [each.output for each in after] == [[], list(b"abc"), []]
    stage.scheduler.say(before[1], "stale")  # as from a copy that reached this scheduler before the loss was seen
    for submit in after:
        stage.scheduler.say(submit, "de", "length", num_cached_tokens=2)
    assert [text_of(reply) for reply in replies] == ["de", "abcde", "de"]
    usage = replies[1].result().json()["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (3, 5)
    assert usage["prompt_tokens_details"]["cached_tokens"] == 1
    assert metric(stage.gateway, "ktserve:restarts_total", daemon="scheduler") == restarts + 1


def test_a_prompt_is_scored_until_its_scores_have_come(stage):
    reply, _ = stage.open("abc", echo=True, logprobs=0)
    stage.restart_scheduler()
    unanswered = stage.scheduler.next_submit()
    assert unanswered.score_prompt
    with stage.hearing(1):
        stage.scheduler.send(Progress(says("d", finishes=False)(unanswered), 0, 0, 0.0))
    stage.restart_scheduler()
    answered = stage.scheduler.next_submit()
    assert not answered.score_prompt
    last = RequestUpdate(answered.request_id, list(b"e"), 0, [score_of(0, 0)], finish_reason="length")
    stage.scheduler.send(Progress([last], 0, 0, 0.0))
    assert reply.result().json()["choices"][0]["logprobs"]["tokens"] == list("abcde")


def test_a_request_that_sees_three_schedulers_die_without_advancing_fails(stage):
    replies = [stage.open(prompt)[0] for prompt in ("first", "poison")]
    stage.restart_scheduler()
    for _ in replies:
        stage.scheduler.next_submit()
    stage.restart_scheduler()
    with stage.hearing(1):
        stage.scheduler.say(stage.scheduler.next_submit(), "a")
    assert bytes(stage.scheduler.next_submit().prompt) == b"poison"
    stage.restart_scheduler()

    assert replies[1].result().status_code == 500
    assert "the scheduler died 3 times" in replies[1].result().text
    stage.scheduler.say(stage.scheduler.next_submit(), "b", "length")
    assert text_of(replies[0]) == "ab"


def test_open_and_new_requests_wait_for_the_next_engine(stage):
    restarts = metric(stage.gateway, "ktserve:restarts_total", daemon="engine")
    early, kept = stage.open("early")
    stage.scheduler.send(NotServing("the engine stopped"))
    stage.gateway.await_health(503)
    assert metric(stage.gateway, "ktserve:healthy") == 0
    late = stage.post("late")
    stage.await_open(2)

    stage.scheduler.send(Serving(CONTEXT, VOCAB_SIZE))
    new = stage.scheduler.next_submit()
    assert bytes(new.prompt) == b"late"  # the scheduler still has the other
    stage.scheduler.say(kept, "a", "length")
    stage.scheduler.say(new, "b", "length")
    assert (text_of(early), text_of(late)) == ("a", "b")
    assert metric(stage.gateway, "ktserve:restarts_total", daemon="engine") == restarts + 1
    assert metric(stage.gateway, "ktserve:healthy") == 1


def test_a_client_that_leaves_during_an_outage_is_not_resubmitted(stage):
    leaver = http.client.HTTPConnection("127.0.0.1", stage.gateway.port)
    leaver.request("POST", COMPLETE, json.dumps({"prompt": "leaver"}))
    stage.scheduler.next_submit()
    stayer, _ = stage.open("stayer")
    stage.kill_scheduler()
    leaver.close()
    stage.await_open(1)
    stage.start_scheduler()
    stage.scheduler.say(stage.scheduler.next_submit(), "a", "length")
    assert text_of(stayer) == "a"
    assert stage.scheduler.submits.empty()


def test_an_engine_with_another_model_is_refused_and_adds_nothing_to_a_reply(stage):
    reply, submit = stage.open("prompt")
    stage.scheduler.say(submit, "a")
    stage.scheduler.send(NotServing("the engine stopped"))
    stage.scheduler.send(Serving(CONTEXT, VOCAB_SIZE, "an-impostor"))
    stage.scheduler.say(submit, "wrong")
    stage.scheduler.await_cancel(submit)
    health = stage.gateway.http.get("/health")
    assert health.status_code == 503
    assert "another model" in health.text
    assert "it has loaded another model (an-impostor)" in stage.gateway.log_path.read_text()

    stage.scheduler.send(Serving(CONTEXT, VOCAB_SIZE))
    stage.scheduler.say(stage.scheduler.next_submit(), "b", "length")
    assert text_of(reply) == "ab"


def test_a_full_queue_refuses_whole_requests_at_once(stage):
    rejections = metric(stage.gateway, "vllm:admission_rejections_total")
    batch = stage.post(["a"] * (MAX_QUEUE - 1))
    submits = [stage.scheduler.next_submit() for _ in range(MAX_QUEUE - 1)]
    refusal = stage.post(["b", "c"]).result()
    assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "5")
    assert stage.post(["d"] * (MAX_QUEUE + 1)).result().status_code == 400  # no retry could help

    stage.scheduler.send(NotServing("the engine stopped"))
    stage.gateway.await_health(503)
    waiter = stage.post("e")
    stage.await_open(MAX_QUEUE)
    assert stage.post("f").result().status_code == 429
    stage.scheduler.send(Serving(CONTEXT, VOCAB_SIZE))
    for submit in [*submits, stage.scheduler.next_submit()]:
        stage.scheduler.say(submit, "z", "length")
    assert (text_of(batch), text_of(waiter)) == ("z", "z")
    assert stage.scheduler.submits.empty()
    assert metric(stage.gateway, "vllm:admission_rejections_total") == rejections + 2


def test_a_client_that_stops_reading_is_paused_and_then_gets_every_token(stage):
    reader = http.client.HTTPConnection("127.0.0.1", stage.gateway.port, timeout=PATIENCE)
    reader.connect()
    reader.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    reader.request("POST", COMPLETE, json.dumps({"prompt": "p", "stream": True, "logprobs": 20}))
    submit = stage.scheduler.next_submit()

    said = []
    while submit.request_id not in stage.scheduler.cancelled:
        assert len(said) < 100_000, "the generation was never paused"
        heard = metric(stage.gateway, "vllm:generation_tokens_total")
        tokens = [ord("a") + (len(said) + step) % 26 for step in range(500)]
        updates = [RequestUpdate(submit.request_id, [token], 0, [score_of(token, 20)]) for token in tokens]
        stage.scheduler.send(Progress(updates, 1, 0, 0.0))
        said += tokens
        wait_until(
            lambda heard=heard: (
                metric(stage.gateway, "vllm:generation_tokens_total") > heard
                or submit.request_id in stage.scheduler.cancelled
            )
        )
    assert metric(stage.gateway, "ktserve:stream_pauses_total") == 1
    assert stage.scheduler.submits.empty()

    stage.scheduler.script = says("!")
    # A stream that was held up for long also has keep-alive comments.
    events = [line[6:] for line in reader.getresponse().read().splitlines() if line and not line.startswith(b":")]
    reader.close()
    resumed = stage.scheduler.next_submit()
    assert resumed.output == said[: len(resumed.output)]
    assert events.pop() == b"[DONE]"
    assert "".join(json.loads(event)["choices"][0]["text"] for event in events) == bytes(resumed.output).decode() + "!"


def test_prompts_are_logged_when_asked_for_and_stay_on_their_line(stage):
    prompt = 'one\n00:00:00 kt-gateway INFO id=forged "\x1b[2J\u2028\\'
    reply, submit = stage.open(prompt)
    stage.scheduler.say(submit, "a", "length")
    assert logged(stage.gateway, reply.result().json()["id"])["prompt"] == prompt
