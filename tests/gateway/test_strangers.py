"""Web pages that were not invited, and clients that stall."""

import asyncio
import contextlib
import http.client
import json
import socket
from unittest.mock import Mock

import pytest
import uvicorn
from starlette.responses import Response
from uvicorn.server import ServerState

from gateway.server.connections import MAX_HEADER_BYTES, WatchedConnection
from ktcore.messages import Progress
from tests.gateway.harness import PATIENCE, chat_body, running_gateway, says, stays_silent, wait_until

INVITED = "https://chat.example.com"


@pytest.fixture(scope="module")
def strict(model_folder):
    """A request that it must not drop is sent while it is frozen, since the test too can stall."""
    with running_gateway(model_folder, client_timeout=2) as gateway, gateway.scheduled() as scheduler:
        yield gateway, scheduler
        assert "Traceback" not in gateway.log_path.read_text()


@pytest.fixture
def inviting(model_folder):
    settings = {"allowed_origins": f"{INVITED}/, http://other", "allowed_hosts": "llm.example.com"}
    with running_gateway(model_folder, **settings) as gateway, gateway.scheduled():
        yield gateway
        assert "Traceback" not in gateway.log_path.read_text()


@pytest.mark.parametrize(
    ("origin", "host", "status"),
    [
        (None, "localhost:PORT", 200),
        (None, "[::1]:PORT", 200),
        (None, "host.docker.internal:PORT", 200),
        (None, "ktserve:PORT", 200),
        (None, "proxy.example.com", 200),
        ("http://127.0.0.1:PORT", "127.0.0.1:PORT", 200),
        ("app://obsidian.md", "localhost:PORT", 200),
        ("vscode-file://vscode-app", "localhost:PORT", 200),
        ("http://tauri.localhost", "localhost:PORT", 200),
        ("https://foreign.example", "localhost:PORT", 403),
        ("http://localhost:3000", "localhost:PORT", 403),
        ("null", "localhost:PORT", 403),
        ("http://rebound.example:PORT", "rebound.example:PORT", 403),
        ("http://rebound.example:8000", "rebound.example:8000", 403),  # through a mapped port
        (None, "rebound.example:PORT", 403),
        (None, "127.0.0.1.rebound.example:PORT", 403),
        (None, "[oops", 400),
    ],
)
def test_who_may_drive_a_keyless_server(gateway, origin, host, status):
    headers = {"Host": host} | ({"Origin": origin} if origin else {})
    headers = {name: value.replace("PORT", str(gateway.port)) for name, value in headers.items()}
    reply = gateway.http.post("/v1/chat/completions", content=json.dumps(chat_body()), headers=headers)
    assert reply.status_code == status
    assert "access-control-allow-origin" not in reply.headers
    assert gateway.http.get("/health", headers=headers).status_code == 200


def test_named_origins_and_hosts_are_let_in(inviting):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    preflight = inviting.http.options("/v1/chat/completions", headers={"Origin": INVITED, **asking})
    for reply in (preflight, inviting.http.get("/v1/models", headers={"Origin": INVITED})):
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, INVITED)
    assert inviting.http.get("/v1/models", headers={"Origin": f"{INVITED}.example"}).status_code == 403
    assert inviting.http.get("/v1/models", headers={"Host": f"llm.example.com:{inviting.port}"}).status_code == 200


def read_to_the_end(connection):
    with connection, connection.makefile("rb") as stream:
        try:
            return stream.read()
        except ConnectionResetError:
            return b""


def test_unfinished_requests_are_dropped_but_not_one_that_waits_for_us(strict):
    gateway, scheduler = strict
    scheduler.reset()
    scheduler.script = stays_silent
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", gateway.port, timeout=PATIENCE)) as waiting:
        with gateway.frozen():
            waiting.request("POST", "/v1/chat/completions", json.dumps(chat_body(stream=True)))
        submit = scheduler.next_submit()
        post = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
        beginnings = [b"", post, post + b"Content-Length: 9\r\n\r\n{"]
        with gateway.frozen():
            connections = [socket.create_connection(("127.0.0.1", gateway.port), PATIENCE) for _ in beginnings]
            for connection, beginning in zip(connections, beginnings, strict=True):
                connection.sendall(beginning)
        assert [read_to_the_end(connection) for connection in connections] == [b""] * len(beginnings)
        scheduler.send(Progress(says("Hi", tokens_per_update=9)(submit), 0, 0, 0.0))
        assert waiting.getresponse().read().endswith(b"[DONE]\n\n")


@pytest.mark.parametrize(("unread", "is_dropped"), [(b"GET / HTTP/1.1\r\n\r\n", False), (b"", True)])
def test_a_gateway_that_was_held_up_reads_what_has_come_before_it_drops_a_client(monkeypatch, unread, is_dropped):
    clock, transport = Mock(), Mock(**{"get_extra_info.return_value": None})
    monkeypatch.setattr("gateway.server.connections.time", clock)

    async def wake_up_late():
        connection = WatchedConnection(uvicorn.Config(Response(), log_config=None), ServerState(), {})
        clock.monotonic.return_value = 0
        connection.connection_made(transport)
        clock.monotonic.return_value = 100
        connection.drop_if_stalled(timeout=2)
        connection.data_received(unread)
        connection.drop_if_stalled(timeout=2)

    asyncio.run(wake_up_late())
    assert transport.abort.called == is_dropped


def test_endless_headers_are_cut_short(gateway):
    with socket.create_connection(("127.0.0.1", gateway.port), PATIENCE) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET / HTTP/1.1\r\nX: " + b"x" * 100 * MAX_HEADER_BYTES)


def test_a_client_that_stops_reading_loses_its_generation(strict):
    gateway, scheduler = strict
    scheduler.reset()
    scheduler.script = says("a" * 100, finishes=False)
    body = json.dumps(chat_body(stream=True)).encode()
    request = b"POST /v1/chat/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        with gateway.frozen():
            connection.connect(("127.0.0.1", gateway.port))
            connection.sendall(request)
        submit = scheduler.next_submit()
        wait_until(lambda: submit.request_id in scheduler.cancelled)
