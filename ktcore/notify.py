"""Tells whoever started this daemon, systemd or `ktserve run`, how it is doing. Without either, it does nothing."""

import contextlib
import os
import socket
import time

from ktcore import loading

SOCKET_VARIABLE = "NOTIFY_SOCKET"
WATCHDOG_VARIABLES = ("WATCHDOG_USEC", "WATCHDOG_PID")

# A loop that has nothing to do must still call `alive` this often.
HEARTBEAT_SECONDS = 0.25
SHORTEST_WATCHDOG_SECONDS = 4 * HEARTBEAT_SECONDS

_EXIT_SECONDS = 15

_is_ready = False
_last_heartbeat = 0.0
_watchdog_seconds: float | None = None
# Linux may queue as few as ten datagrams, so a supervisor that is held up for seconds has no room for more.
_unsent_changes: list[str] = []


def set_watchdog(seconds: float) -> None:
    """Replaces the unit's WatchdogSec=, if it has one. That waits for `ready`, or it would time the loading."""
    global _watchdog_seconds
    _watchdog_seconds = max(seconds, SHORTEST_WATCHDOG_SECONDS) if "WATCHDOG_USEC" in os.environ else None


def ready() -> None:
    global _is_ready
    _is_ready = True
    watchdog = f"\nWATCHDOG_USEC={round(1e6 * _watchdog_seconds)}" if _watchdog_seconds else ""
    _announce(f"READY=1\nSTATUS=ready{watchdog}")


def stopping(within_seconds: float = 0) -> None:
    _announce(f"STOPPING=1\nEXTEND_TIMEOUT_USEC={round(1e6 * (within_seconds + _EXIT_SECONDS))}")


def status(text: str, share: float | None = None) -> None:
    """`share` is how much of a long job is done. The web page draws it."""
    loading.report(text, share)
    _send(f"STATUS={' '.join(text.splitlines())}")


def alive() -> None:
    """Feeds the watchdog. Call it from the loop that does the work, as often as is convenient.

    Before `ready` it sends no heartbeat. systemd's manual has the watchdog start with readiness, but its code starts
    the timer at any WATCHDOG=1, and would then kill a daemon in the first long silence of its loading.
    """
    global _last_heartbeat
    if time.monotonic() - _last_heartbeat >= HEARTBEAT_SECONDS:
        _last_heartbeat = time.monotonic()
        while _unsent_changes and _send(_unsent_changes[0]):
            del _unsent_changes[0]
        if _is_ready and not _unsent_changes:
            _send("WATCHDOG=1")


def _announce(change: str) -> None:
    """Nothing later makes up for a lost change of state, so one that finds no room goes with a heartbeat."""
    if _unsent_changes or not _send(change):
        _unsent_changes.append(change)


def _send(message: str) -> bool:
    """False if the listener's queue is full."""
    if address := os.environ.get(SOCKET_VARIABLE):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            target = "\0" + address[1:] if address.startswith("@") else address
            try:
                sender.sendto(message.encode(errors="replace"), socket.MSG_DONTWAIT, target)
            except BlockingIOError:
                return False
    return True
