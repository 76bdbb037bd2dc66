import contextlib
import socket
import uuid

import pytest

from ktcore import notify


@pytest.fixture
def supervisor(monkeypatch):
    name = uuid.uuid4().hex
    monkeypatch.setenv(notify.SOCKET_VARIABLE, f"@{name}")
    monkeypatch.setattr(notify, "HEARTBEAT_SECONDS", 0)
    monkeypatch.setattr(notify, "_is_ready", False)
    monkeypatch.setattr(notify, "_unsent_changes", [])
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as inbox:
        inbox.bind(f"\0{name}")
        yield inbox


def unread(inbox):
    """The first line of each notice."""
    lines = []
    with contextlib.suppress(BlockingIOError):
        while True:
            lines.append(inbox.recv(4096).decode().splitlines()[0])
    return lines


def test_a_supervisor_that_has_fallen_behind_hears_each_change_of_state_once_and_in_order(supervisor):
    for _ in range(10_000):  # more than a queue holds
        notify.status("loading")
    notify.ready()
    notify.alive()
    assert set(unread(supervisor)) == {"STATUS=loading"}

    notify.stopping()
    notify.alive()
    notify.alive()
    assert unread(supervisor) == ["READY=1", "STOPPING=1", "WATCHDOG=1", "WATCHDOG=1"]


def test_no_heartbeat_starts_systemds_timer_before_readiness(supervisor):
    notify.alive()
    notify.status("loading")
    notify.alive()
    notify.ready()
    notify.alive()
    assert unread(supervisor) == ["STATUS=loading", "READY=1", "WATCHDOG=1"]
