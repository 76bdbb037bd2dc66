"""The RAM that a server's daemons hold already, so that one which starts among them does not plan for it twice.

Each keeps its figure in a file of the runtime folder, and a lock on that file. A crash releases the lock.
"""

import fcntl
import os
import re
from pathlib import Path

from ktcore import hardware

_SUFFIX = ".held"
_RECORD = "1 {:020}\n"  # a version, and bytes; of one length, so that a single write replaces it
_RECORD_PATTERN = re.compile(rb"1 (\d{20})\n")


class MemoryClaim:
    """This daemon's file, which it keeps locked for as long as it lives."""

    def __init__(self, socket: Path) -> None:
        self._path = socket.with_suffix(_SUFFIX)
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        self.publish()
        fcntl.flock(self._descriptor, fcntl.LOCK_SH)

    def publish(self) -> None:
        os.pwrite(self._descriptor, _RECORD.format(hardware.own_memory()).encode(), 0)

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        os.close(self._descriptor)


def held_by_daemons(runtime_dir: Path) -> int:
    return sum(map(_held, runtime_dir.glob(f"*{_SUFFIX}")))


def _held(path: Path) -> int:
    record = _RECORD_PATTERN.fullmatch(read_if_locked(path))
    return int(record[1]) if record else 0


def read_if_locked(path: Path) -> bytes:
    """What a daemon keeps in its file, or nothing if it has died."""
    try:
        with path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return file.read()
    except OSError:
        pass
    return b""
