"""How daemons that start by themselves agree on `--speculate auto`, though each sees its own flags, files and memory.

An engine can use the MTP layer only if every worker holds it. A worker that holds it also serves an engine without it.
Each daemon keeps its verdict in a file of the runtime folder, and a lock on that file. A crash releases the lock.
"""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from engine.model import Model
from engine.placement.memory_claims import read_if_locked
from ktcore.settings import Settings

_SUFFIX = ".mtp"
_LOCK = "mtp.lock"
_LOADED, _LEFT_OUT = b"loaded\n", b"left out\n"


class MtpAgreement(contextlib.ExitStack):
    """Holds the verdict of the daemon that listens at `socket`, until it is closed."""

    def __init__(self, settings: Settings, socket: Path) -> None:
        super().__init__()
        self._path, self._engine = socket.with_suffix(_SUFFIX), settings.engine_socket.with_suffix(_SUFFIX)

    def decide(self, choose: Callable[[bool | None], Model]) -> Model:
        """`choose` is told whether the live peers need the layer loaded or left out, or None if it is free."""
        if not self._path.parent.is_dir():  # so there are no peers
            return choose(None)
        with _taking_turns(self._path.with_name(_LOCK)):
            model = choose(self._verdict_of_peers())
            self._publish(_LOADED if model.description.prediction_layer else _LEFT_OUT)
        return model

    def _verdict_of_peers(self) -> bool | None:
        peers = {path: read_if_locked(path) for path in self._path.parent.glob(f"*{_SUFFIX}") if path != self._path}
        if peers.get(self._engine) == _LOADED:
            return True
        return False if _LEFT_OUT in peers.values() else None

    def _publish(self, verdict: bytes) -> None:
        file = self.enter_context(self._path.open("wb", buffering=0))
        self.callback(self._path.unlink, missing_ok=True)
        file.write(verdict)
        fcntl.flock(file, fcntl.LOCK_SH)


@contextlib.contextmanager
def _taking_turns(path: Path) -> Iterator[None]:
    """For daemons that start together. Each removes the file after its turn, so one that waited opens it again."""
    while True:
        with path.open("wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if os.fstat(file.fileno()).st_nlink:
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return
