"""Carries load progress to the scheduler, from daemons that are not yet on any link. A lost report does no harm."""

import contextlib
import socket
from pathlib import Path

from ktcore.errors import UserError
from ktcore.messages import Loading, ProtocolError, decode, encode

_MAX_REPORT_BYTES = 4096

_destination: tuple[Path, str] | None = None
latest: Loading | None = None  # this process's own, for `ktserve run` to show before there is a scheduler


def report_to(path: Path, daemon: str) -> None:
    global _destination
    _destination = path, daemon


def report(activity: str, share: float | None = None) -> None:
    global latest
    path, daemon = _destination or (None, "ktserve")
    latest = Loading(daemon, activity, share)
    if path:
        with contextlib.suppress(OSError, UnicodeError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto(encode(latest), socket.MSG_DONTWAIT, str(path))


class LoadingInbox:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self.latest: dict[str, Loading] = {}  # by daemon, for the gateways that join later
        try:
            path.unlink(missing_ok=True)
            self._socket.bind(str(path))
        except OSError as error:
            self._socket.close()
            raise UserError(f"cannot listen on {path}: {error}") from error

    def fileno(self) -> int:
        return self._socket.fileno()

    def receive(self) -> list[Loading]:
        reports = []
        with contextlib.suppress(BlockingIOError, ProtocolError):
            while isinstance(message := decode(self._socket.recv(_MAX_REPORT_BYTES)), Loading):
                self.latest[message.daemon] = message
                reports.append(message)
        return reports

    def close(self) -> None:
        self._socket.close()
        self._path.unlink(missing_ok=True)
