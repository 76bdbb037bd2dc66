"""What the gateway tells the scheduler of a request's client, and how it shares its own queues."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.link.dispatcher import MAX_QUEUED_TOKENS, Dispatcher
from gateway.link.queue_limit import QueueLimit
from gateway.link.submission import Inbox
from gateway.observability.metrics import Metrics
from gateway.threads import off_loop
from ktcore.messages import Progress, RequestUpdate, Sampling, Submit
from tests.gateway.harness import PATIENCE, chat_body, running_gateway, says, stays_silent

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MAX_QUEUE = 8


@pytest.fixture(scope="module")
def team(model_folder, tmp_path_factory):
    keys = tmp_path_factory.mktemp("team") / "keys"
    keys.write_text("plain\nurgent  # boss priority=-10\nhumble  # crawler priority=5\n")
    with running_gateway(model_folder, api_key_file=keys, max_queue=MAX_QUEUE) as gateway, gateway.scheduled() as it:
        yield gateway, it


def post(gateway, key, body, route=CHAT):
    return gateway.http.post(route, json=body, headers={"authorization": f"Bearer {key}"})


def submitted(gateway, scheduler, body, route=CHAT, key="any"):
    assert post(gateway, key, body, route).status_code == 200
    return scheduler.next_submit()


def test_an_http_request_is_one_client_however_many_choices_it_has(gateway, scheduler):
    first = submitted(gateway, scheduler, {"prompt": ["a", "b"], "n": 2}, COMPLETIONS)
    assert [scheduler.next_submit().client_path for _ in range(3)] == [first.client_path] * 3
    [name], [other] = first.client_path, submitted(gateway, scheduler, chat_body()).client_path
    assert name != other


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, chat_body(safety_identifier="ann")),
        (COMPLETIONS, {"prompt": "a", "user": "ann"}),
        ("/v1/responses", {"input": "a", "user": "ann", "store": False}),
        ("/v1/messages", chat_body(max_tokens=9, metadata={"user_id": "ann"})),
    ],
)
def test_every_dialect_names_the_same_user_and_takes_a_priority(gateway, scheduler, route, body):
    ann, bob = (submitted(gateway, scheduler, chat_body(user=name)).client_path[0] for name in ("ann", "bob"))
    submit = submitted(gateway, scheduler, body | {"priority": -3}, route)
    assert submit.client_path[0] == ann != bob and submit.priority == -3


@pytest.mark.parametrize(
    ("fields", "depth", "priority"),
    [
        ({"user": 17, "priority": 2.0}, 2, 2),
        ({"user": "é" * 100_000, "priority": -(10**30)}, 2, -(2**63)),
        ({"user": "", "priority": 10**30}, 1, 2**63 - 1),
        ({"user": {"id": 1}, "priority": "high"}, 1, 0),
    ],
)
def test_odd_users_and_priorities_are_served(gateway, scheduler, fields, depth, priority):
    submit = submitted(gateway, scheduler, chat_body(**fields))
    assert (len(submit.client_path), submit.priority) == (depth, priority) and len(submit.client_path[0]) < 50


@pytest.mark.parametrize(("n", "stream", "is_paced"), [(4, False, True), (5, True, True), (5, False, False)])
def test_only_a_plain_batch_job_goes_unpaced(gateway, scheduler, n, stream, is_paced):
    assert submitted(gateway, scheduler, chat_body(n=n, stream=stream)).is_paced == is_paced


def test_a_key_is_the_client_and_its_users_share_its_part(team):
    ann, bob, other = (
        submitted(*team, chat_body(user=user), key=key).client_path
        for key, user in [("plain", "ann"), ("plain", "bob"), ("urgent", "ann")]
    )
    assert ann[0] == bob[0] != other[0] and ann[1] != bob[1] and "plain" not in ann[0]


@pytest.mark.parametrize(
    ("key", "asked", "granted"),
    [("plain", -1, 0), ("plain", 7, 7), ("urgent", -4, -4), ("urgent", -99, -10), ("humble", None, 5)],
)
def test_a_priority_is_clamped_to_what_the_key_is_allowed(team, key, asked, granted):
    assert submitted(*team, chat_body(priority=asked), key=key).priority == granted


def test_the_client_that_fills_the_queue_is_the_one_refused(team):
    gateway, scheduler = team
    scheduler.script = stays_silent
    with ThreadPoolExecutor(1) as pool:
        batch = pool.submit(post, gateway, "plain", chat_body(n=MAX_QUEUE))
        submits = [scheduler.next_submit() for _ in range(MAX_QUEUE)]
        scheduler.script = says("Hello")
        refusal, chat = post(gateway, "plain", chat_body()), post(gateway, "urgent", chat_body())
        for submit in submits:
            scheduler.send(Progress([RequestUpdate(submit.request_id, [65], 0, finish_reason="length")], 0, 0, 0))
        assert [reply.status_code for reply in (refusal, chat, batch.result())] == [429, 200, 200]
    assert "The queue is full" in refusal.text
    scheduler.reset()


def submits_of(path, count=1, length=1):
    prompt = [1] * length
    return [Submit(f"{path}{i}", prompt, Sampling(), 1, [], client_path=path.split("/")) for i in range(count)]


def test_lighter_clients_get_more_of_the_queue():
    queue, batch = QueueLimit(4096), submits_of("a/ann/1", 2048)
    queue.add(batch)
    asked = [
        submits_of("b/2", 65),
        submits_of("7"),
        submits_of("a/ann/3"),
        submits_of("a/bob/4"),
        submits_of("b/5", 64),
    ]
    assert [queue.limit_for(submits) for submits in asked] == [4096, 4096, 4096, 4352, 4608]
    queue.remove(batch)
    assert queue.limit_for(submits_of("a/ann/6")) == 4608


def test_a_chat_is_sent_ahead_of_a_batch_of_long_prompts():
    async def send():
        sent, window = [], 16
        dispatcher = Dispatcher(lambda message: sent.append(message) or True, Metrics("tiny"))
        dispatcher.start_sending()
        batch, [chat] = submits_of("batch", 40, MAX_QUEUED_TOKENS // window), submits_of("chat")
        for submits in (batch, [chat]):
            dispatcher.open(Inbox(submits, arrived=0))
        for _ in batch:
            await asyncio.sleep(0)
        assert sent.index(chat) == 2 and len(sent) == window + 1
        for submit in batch:
            dispatcher.deliver([RequestUpdate(submit.request_id, [1], 0)])
            await asyncio.sleep(0)
        assert [submit for submit in sent if submit is not chat] == batch

    asyncio.run(send())


def test_one_clients_prompts_do_not_queue_ahead_of_anothers_for_the_threads():
    done, may_go = [], threading.Event()

    def work(name):
        return off_loop(2**22, lambda: may_go.wait(PATIENCE) and done.append(name), client=(name,))

    async def race():
        everything = asyncio.gather(*map(work, ["heavy"] * 10 + ["light"]))
        await asyncio.sleep(0)
        may_go.set()
        await everything

    asyncio.run(race())
    assert done.index("light") == 1
