"""One daemon under `ktserve run`: its process, what it says through NOTIFY_SOCKET, and when it is next started."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ktcore import notify
from ktcore.daemon import LISTENER_VARIABLE, STOP_SIGNAL

logger = logging.getLogger(__name__)

TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGHUP)

# Only starts that never reach readiness count. A daemon that requests keep killing is restarted without end.
MAX_FAILED_STARTS = 10
_FIRST_BACK_OFF_SECONDS = 0.25
_LONGEST_BACK_OFF_SECONDS = 10.0
_SECONDS_BETWEEN_LAST_RESORTS = 60.0  # past that limit, while other models keep the server running
_LEAST_SECONDS_BETWEEN_STARTS = 1.0
_MAX_NOTICE_BYTES = 4096


@dataclass(frozen=True)
class Daemon:
    name: str
    module: str
    variables: Mapping[str, str] = field(default_factory=dict)
    drains: bool = False  # it has clients, whose requests may finish before the server stops
    # On a server with several models: the one that it serves, and where in the runtime folder its peers are.
    model: str = ""
    folder: str = ""
    listener: socket.socket | None = None  # an open port for its first process; a later one opens the port itself
    visited_folders: Sequence[str] = ()  # for a daemon that serves all the models
    is_optional: bool = False  # once the server is up, it goes on even if this one can no longer start


class Child:
    def __init__(self, daemon: Daemon, environment: Mapping[str, str], descriptors: Sequence[int], inbox: Path) -> None:
        """`descriptors` are passed on to each process. `inbox` is where to bind its NOTIFY_SOCKET."""
        self.daemon = daemon
        self._environment = {**environment, **daemon.variables, notify.SOCKET_VARIABLE: str(inbox)}
        self._descriptors = descriptors
        self._listener = daemon.listener
        self._inbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._inbox.bind(str(inbox))
        self.failed_starts = 0
        self.start()

    def start(self) -> None:
        self.is_ready = False
        self.was_told_to_stop = False  # by someone else, with SIGTERM
        self.status = "starting"
        self.restart_at: float | None = None
        self._silent_seconds = 0.0
        self._was_hung = False
        self._started_at = time.monotonic()
        environment, descriptors = dict(self._environment), list(self._descriptors)
        listener, self._listener = self._listener, None
        if listener:
            environment[LISTENER_VARIABLE] = str(listener.fileno())
            descriptors.append(listener.fileno())
        # A terminal signals the whole process group. Children inherit this mask, and so leave the stopping to us,
        # even while they are still importing and would answer Ctrl-C with a traceback.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, TERMINAL_SIGNALS)
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", self.daemon.module],  # -P: an `engine` in the current folder is not ours
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if listener:
            listener.close()

    def read_notices(self, elapsed_seconds: float) -> None:
        self._silent_seconds += elapsed_seconds
        with contextlib.suppress(BlockingIOError):
            while True:
                for line in self._inbox.recv(_MAX_NOTICE_BYTES).decode(errors="replace").splitlines():
                    self._note(*line.partition("=")[::2])

    def kill_if_hung(self, timeout: float) -> None:
        """As under systemd, the watchdog runs from readiness on. Loading may take any time, unless it is frozen."""
        if self._silent_seconds > timeout and self.process.poll() is None and (self.is_ready or self._is_frozen()):
            logger.error("%s made no progress for %g s, so it is being killed", self.daemon.name, timeout)
            self._silent_seconds, self._was_hung = 0.0, True
            self.process.kill()

    def schedule_restart(self) -> None:
        self.read_notices(0)  # its last words must not be taken for its successor's
        self.failed_starts = 0 if self.is_ready else self.failed_starts + 1
        self.restart_at = max(
            time.monotonic() + self._back_off_seconds(),
            0 if self.failed_starts else self._started_at + _LEAST_SECONDS_BETWEEN_STARTS,
        )
        self.is_ready, self.status = False, "restarting"

    def ask_to_stop(self) -> None:
        self.process.send_signal(STOP_SIGNAL)
        self.process.send_signal(signal.SIGCONT)

    def describe_exit(self) -> str:
        name, status = self.daemon.name, self.process.returncode
        if self._was_hung:
            return f"{name} hung"
        if status >= 0:
            return f"{name} exited with status {status}"
        if -status == signal.SIGKILL:
            return f"{name} was killed by SIGKILL (the kernel does that when memory runs out)"
        return f"{name} was killed by signal {-status} ({signal.strsignal(-status)})"

    def close(self) -> None:
        self._inbox.close()

    def _back_off_seconds(self) -> float:
        if self.failed_starts >= MAX_FAILED_STARTS:
            return _SECONDS_BETWEEN_LAST_RESORTS
        doubled: float = _FIRST_BACK_OFF_SECONDS * 2 ** (self.failed_starts - 1) if self.failed_starts else 0
        return min(doubled, _LONGEST_BACK_OFF_SECONDS)

    def _is_frozen(self) -> bool:
        # WEXITED only keeps a process that has just ended from being an error.
        change = os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return change is not None and change.si_code == os.CLD_STOPPED

    def _note(self, key: str, value: str) -> None:
        match key:
            case "READY":
                self.is_ready, self._silent_seconds = True, 0.0
            case "WATCHDOG":
                self._silent_seconds = 0.0
            case "STATUS":
                self.status = value
                if not self.is_ready:  # there are no heartbeats yet
                    self._silent_seconds = 0.0
            case "STOPPING":
                self.was_told_to_stop = True
