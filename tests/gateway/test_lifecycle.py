"""Clients that leave, requests that fail, and the process's own start and end."""

import contextlib
import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgpack
import openai
import pytest
import zmq

from ktcore.messages import NotServing, Progress, RequestUpdate, Serving
from tests.gateway.accounts import metric
from tests.gateway.harness import (
    CONTEXT,
    PATIENCE,
    VOCAB_SIZE,
    chat_body,
    running_gateway,
    says,
    stays_silent,
    stream_data,
    wait_until,
)

CHAT = "/v1/chat/completions"
HALF_A_REQUEST = b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99\r\n\r\n{"
HELD_UP_AT_SHUTDOWN = """
import asyncio, time
from gateway.server import run as server
close = server.SchedulerClient.close
def close_and_stall(scheduler):
    asyncio.get_running_loop().call_soon(time.sleep, 1.1 * server._SHUTDOWN_SECONDS)
    close(scheduler)
server.SchedulerClient.close = close_and_stall
"""

# The client marks the whole completions API as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@contextlib.contextmanager
def open_requests_fail(gateway, scheduler, words):
    """A plain and a streamed request are under way when the block runs, and both then get an error."""
    scheduler.script = says("ab", finishes=False)
    with ThreadPoolExecutor(1) as pool, gateway.http.stream("POST", CHAT, json=chat_body(stream=True)) as response:
        plain = pool.submit(gateway.http.post, CHAT, json=chat_body())
        yield [scheduler.next_submit(), scheduler.next_submit()]
        *_, last = stream_data(response)
        assert words in last["error"]["message"]
        assert (plain.result().status_code, plain.result().json()) == (503, last)
        assert plain.result().headers["retry-after"] == "5"


@pytest.mark.parametrize("stream", [False, True])
def test_disconnect_cancels_even_before_the_first_token(gateway, scheduler, stream):
    scheduler.script = stays_silent
    body = json.dumps({"prompt": ["a", "b"], "stream": stream})
    with socket.create_connection(("127.0.0.1", gateway.port)) as connection:
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        submits = [scheduler.next_submit(), scheduler.next_submit()]
        assert not scheduler.cancelled & {submit.request_id for submit in submits}
    for submit in submits:
        scheduler.await_cancel(submit)


def test_disconnect_in_mid_body_is_quiet(gateway, scheduler):
    with socket.create_connection(("127.0.0.1", gateway.port)) as connection:
        connection.sendall(HALF_A_REQUEST)
    assert gateway.health() == 200
    assert scheduler.submits.empty()


def test_failed_choice_fails_the_request_and_cancels_the_others(client, scheduler):
    def fail_b(submit):
        failure = RequestUpdate(submit.request_id, [], 0, finish_reason="error", error="the logits are NaN")
        return [failure] if submit.prompt == list(b"b") else []

    scheduler.script = fail_b
    with pytest.raises(openai.InternalServerError, match="the logits are NaN"):
        client.completions.create(model="any", prompt=["a", "b"])
    scheduler.await_cancel(scheduler.next_submit())
    with pytest.raises(openai.APIError, match="the logits are NaN"):
        list(client.completions.create(model="any", prompt="b", stream=True))


def test_concurrent_streams_each_get_their_own_tokens(client, scheduler):
    scheduler.script = lambda submit: says(submit.prompt * 5)(submit)

    def ask(prompt):
        return "".join(
            chunk.choices[0].text for chunk in client.completions.create(model="", prompt=prompt, stream=True)
        )

    prompts = [f"<{number}>" for number in range(48)]
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, prompts)) == [prompt * 5 for prompt in prompts]


def test_outages_that_last_too_long_and_shutdown(model_folder):
    with running_gateway(model_folder, recovery_timeout=0.2, drain_timeout=0) as gateway:
        gateway.await_health(503)
        with gateway.scheduled() as scheduler:
            with open_requests_fail(gateway, scheduler, "the engine died") as submits:
                scheduler.send(NotServing("the engine died"))
            for submit in submits:
                scheduler.await_cancel(submit)
            latecomer = gateway.http.post(CHAT, json=chat_body(stream=True))
            assert (latecomer.status_code, latecomer.headers["retry-after"]) == (503, "5")
            scheduler.send(Serving(CONTEXT, VOCAB_SIZE))
            gateway.await_health(200)

            with open_requests_fail(gateway, scheduler, "the scheduler has stopped"):
                scheduler.send(Progress([], 2, 0, 0.5))
                wait_until(lambda: metric(gateway, "vllm:num_requests_running") == 2)
                scheduler.close()
            assert (gateway.health(), metric(gateway, "vllm:num_requests_running")) == (503, 0)

        with gateway.scheduled() as scheduler, socket.create_connection(("127.0.0.1", gateway.port)) as stalled:
            stalled.sendall(HALF_A_REQUEST)
            with open_requests_fail(gateway, scheduler, "shutting down"):
                gateway.process.terminate()
            assert scheduler.submits.empty()  # what had failed was not sent again
            assert gateway.process.wait(PATIENCE) == 0
        assert "Traceback" not in gateway.log_path.read_text()


def test_a_gateway_that_is_held_up_at_shutdown_still_tells_its_clients(model_folder):
    with (
        running_gateway(model_folder, prelude=HELD_UP_AT_SHUTDOWN, drain_timeout=0) as gateway,
        gateway.scheduled() as scheduler,
        open_requests_fail(gateway, scheduler, "shutting down"),
    ):
        gateway.process.terminate()


def test_scheduler_of_another_release_ends_the_process(model_folder):
    with running_gateway(model_folder) as gateway, zmq.Context.instance().socket(zmq.ROUTER) as stranger:
        stranger.rcvtimeo, stranger.linger = PATIENCE * 1000, 0
        stranger.bind(f"ipc://{gateway.scheduler_socket}")
        peer, _ = stranger.recv_multipart()
        stranger.send_multipart([peer, peer + msgpack.packb([999, "Serving", {}])])
        assert gateway.process.wait(PATIENCE) == 1
        [line] = [line for line in gateway.log_path.read_text().splitlines() if "tool calls:" not in line]
        assert "protocol version 999" in line


def test_taken_port_is_one_line_and_is_found_before_the_model():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with running_gateway("/no/such/model", port=port) as gateway:
            assert gateway.process.wait(PATIENCE) == 1
            [line] = gateway.log_path.read_text().splitlines()
    assert f"port {port} is already in use" in line


def test_imports_stay_light(model_folder):
    program = """
import sys
import gateway.daemon
assert not {"fastapi", "transformers"} & sys.modules.keys()
import gateway.server.run
from gateway.request import Conversation, Message
from ktcore.settings import Settings
model = gateway.server.run.load_model(Settings(model=sys.argv[1]))
model.vocabulary.encode_chat(model.chat_template.render(Conversation([Message("user", "Hi")])).text)
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program, model_folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
