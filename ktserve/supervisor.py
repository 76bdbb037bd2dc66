"""Runs the daemons as one server: starts them, restarts one that dies or hangs, and stops them all when asked."""

import contextlib
import fcntl
import itertools
import logging
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ktcore import hangup, notify
from ktcore.daemon import (
    DRAIN_SIGNAL,
    EXIT_PERMANENT_ERROR,
    EXIT_USER_ERROR,
    LOG_NAME_VARIABLE,
    SOCKET_DIR_VARIABLE,
    STOP_SIGNAL,
    SUPERVISOR_PIPE_VARIABLE,
    TEMPORARY_DIR_VARIABLE,
    prepare_runtime_dir,
    remove_sockets,
)
from ktcore.errors import UserError
from ktcore.files.text_encoders import text_encoder_kind
from ktcore.settings import Settings, variable_name
from ktcore.several import MODELS_VARIABLE, gateway_variables, in_own_folder, own_variables
from ktserve.child import MAX_FAILED_STARTS, Child, Daemon

logger = logging.getLogger(__name__)

# A signal, a child's death included, ends the wait early.
_BUSY_TICK_SECONDS = 0.05
_IDLE_TICK_SECONDS = 0.5
_STOP_SECONDS = 5.0
_EXPLAINED = (EXIT_USER_ERROR, EXIT_PERMANENT_ERROR)


def daemons_for(settings: Settings) -> list[Daemon]:
    """Each comes after those that it depends on."""
    workers = [
        Daemon(f"kt-experts {index}", "engine.experts.daemon", {variable_name("worker_index"): str(index)})
        for index in range(settings.expert_workers)
    ]
    return [
        *workers,
        Daemon("kt-engine", "engine.daemon"),
        Daemon("kt-scheduler", "scheduler.daemon"),
        Daemon("kt-gateway", "gateway.daemon", drains=True),
    ]


def daemons_for_models(models: Sequence[Settings]) -> list[Daemon]:
    """One gateway, one encoder if any model needs it, and the other daemons once for each model that generates.

    `models` have been prepared, so `vision` is on only for those with a tower.
    """
    generates = [text_encoder_kind(settings) is None for settings in models]
    needs_encoder = not all(generates) or any(settings.vision for settings in models)
    encoder = Daemon("kt-encoder", "ktserve.encoder_daemon", is_optional=any(generates))
    *own, gateway = daemons_for(models[0])
    shared = [encoder, gateway] if needs_encoder else [gateway]
    if len(models) == 1:
        return [*own, *shared] if generates[0] else shared
    folders, daemons = [str(number) for number in range(1, len(models) + 1)], []
    for folder, settings in itertools.compress(zip(folders, models, strict=True), generates):
        for daemon in daemons_for(settings)[:-1]:
            name = f"{daemon.name} ({settings.model_name})"
            variables = {**own_variables(settings), **daemon.variables, LOG_NAME_VARIABLE: name}
            daemons.append(Daemon(name, daemon.module, variables, model=str(settings.model_name), folder=folder))
    variables = gateway_variables(folders, models)
    return [*daemons, *(replace(daemon, variables=variables, visited_folders=folders) for daemon in shared)]


def supervise(daemons: Sequence[Daemon], settings: Settings, is_ready: Callable[[], bool], greeting: str) -> int:
    """Prints `greeting` once `is_ready`. Returns the exit status, which is 0 only if the user asked to stop."""
    with _Signals() as signals, _running(daemons, settings) as children:
        hangup.reload_with(lambda: _reload(children))
        supervisor = _Supervisor(children, signals, settings)
        if supervisor.wait_until(is_ready):
            print(greeting, flush=True)
            notify.ready()
            supervisor.keep_running()
        elif supervisor.has_loaded_model:
            supervisor.drain()
        notify.stopping()
    return 0 if signals.stop_requests else 1


class _Signals(contextlib.ExitStack):
    """Signals are noted and not raised, so that an impatient second Ctrl-C cannot cut the tidying short."""

    def __init__(self) -> None:
        super().__init__()
        self.stop_requests: list[int] = []
        self._alarm, alarm_input = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.callback(os.close, self._alarm)
        self.callback(os.close, alarm_input)
        self.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(alarm_input, warn_on_full_buffer=False))
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, STOP_SIGNAL):
            self.callback(signal.signal, number, signal.signal(number, self._note))

    def sleep(self, seconds: float) -> None:
        if select.select([self._alarm], [], [], seconds)[0]:
            os.read(self._alarm, select.PIPE_BUF)

    def _note(self, number: int, _: object) -> None:
        if number != signal.SIGCHLD:
            self.stop_requests.append(number)


class _Supervisor:
    def __init__(self, children: Sequence[Child], signals: _Signals, settings: Settings) -> None:
        self._children = children
        self._signals = signals
        self._watchdog_seconds = max(settings.step_timeout, notify.SHORTEST_WATCHDOG_SECONDS)
        self._drain_seconds = settings.drain_timeout
        self._last_tick = time.monotonic()
        self._status = ""
        self._models: dict[str, list[Child]] = {}  # empty with a lone model
        for child in children:
            if child.daemon.model:
                self._models.setdefault(child.daemon.model, []).append(child)
        self._loaded_models: set[str] = set()

    def wait_until(self, is_ready: Callable[[], bool]) -> bool:
        """False if the user asks to stop, or if a daemon refuses to start and has said why."""
        self._report_status()
        while not is_ready():
            self._tick()
            if self._signals.stop_requests:
                return False
            dead = [child for child in self._revive_loaded_models() if child.process.poll() is not None]
            if dead and all(child.is_ready for child in self._children):
                return True  # it was serving, between two of our looks
            if causes := [child.describe_exit() for child in dead if child.process.returncode not in _EXPLAINED]:
                raise UserError(f"{' and '.join(causes)}, so the server has stopped")
            if dead:
                return False
        return True

    def _revive_loaded_models(self) -> list[Child]:
        """A small model may serve for minutes while a large one loads. Returns the children of all that do not yet."""
        for model, children in self._models.items():
            if all(child.is_ready for child in children):
                self._loaded_models.add(model)
            if model in self._loaded_models:
                for child in children:
                    self._revive(child)
        return [child for child in self._children if child.daemon.model not in self._loaded_models]

    def keep_running(self) -> None:
        while not self._signals.stop_requests:
            for child in self._children:
                self._revive(child)
            self._tick()
        self.drain()

    @property
    def has_loaded_model(self) -> bool:
        """Such a model may have open requests, although another still loads."""
        return bool(self._loaded_models)

    def drain(self) -> None:
        """Only a single SIGTERM is patient. The daemon that drains keeps the deadline; ours is in case it hangs."""
        draining = [child for child in self._children if child.daemon.drains]
        if self._signals.stop_requests != [signal.SIGTERM]:
            return
        notify.stopping(within_seconds=self._drain_seconds)
        for child in draining:
            child.process.send_signal(DRAIN_SIGNAL)
        deadline = time.monotonic() + self._drain_seconds + _STOP_SECONDS
        while any(child.process.poll() is None for child in draining):
            if self._signals.stop_requests[1:] or time.monotonic() > deadline:
                return
            for child in self._children:
                if child not in draining:
                    self._revive(child)
            self._tick()

    def _tick(self) -> None:
        is_calm = all(child.is_ready or child.failed_starts >= MAX_FAILED_STARTS for child in self._children)
        self._signals.sleep(_IDLE_TICK_SECONDS if is_calm else _BUSY_TICK_SECONDS)
        # Time in which we were stopped ourselves, as by Ctrl-Z, is nobody's silence.
        elapsed, self._last_tick = min(time.monotonic() - self._last_tick, _IDLE_TICK_SECONDS), time.monotonic()
        for child in self._children:
            child.read_notices(elapsed)
            child.kill_if_hung(self._watchdog_seconds)
            if child.was_told_to_stop and not child.daemon.drains and not self._signals.stop_requests:
                child.was_told_to_stop = False
                child.ask_to_stop()
        notify.alive()
        self._report_status()

    def _revive(self, child: Child) -> None:
        if child.restart_at is None and child.process.poll() is not None:
            child.schedule_restart()
            failure = f"{child.describe_exit()}, and has failed to start {child.failed_starts} times in a row"
            if child.failed_starts < MAX_FAILED_STARTS:
                logger.warning("%s; restarting it", child.describe_exit())
            elif child.daemon.is_optional:
                logger.error("%s; requests for text go on, and it is tried again every minute", failure)
            elif child.daemon.model and self._has_model_left():
                logger.error("%s; the other models go on, and it is tried again every minute", failure)
            else:
                raise UserError(f"{failure}, so the server has stopped")
        if child.restart_at is not None and time.monotonic() >= child.restart_at:
            child.start()

    def _has_model_left(self) -> bool:
        return any(all(child.failed_starts < MAX_FAILED_STARTS for child in own) for own in self._models.values())

    def _report_status(self) -> None:
        waiting = [f"{child.daemon.name}: {child.status}" for child in self._children if not child.is_ready]
        status = "stopping" if self._signals.stop_requests else "; ".join(waiting) or "serving"
        if status != self._status:
            self._status = status
            notify.status(status)


@contextlib.contextmanager
def _running(daemons: Sequence[Daemon], settings: Settings) -> Iterator[list[Child]]:
    ours = {variable_name(name) for name in Settings.model_fields} | {*notify.WATCHDOG_VARIABLES, MODELS_VARIABLE}
    environment = {name: value for name, value in os.environ.items() if name.upper() not in ours}
    with contextlib.ExitStack() as stack:
        if "runtime_dir" not in settings.model_fields_set:
            folder = stack.enter_context(
                tempfile.TemporaryDirectory(prefix="ktserve-", dir=settings.runtime_dir.parent)
            )
            settings = settings.model_copy(update={"runtime_dir": Path(folder)})
            environment[TEMPORARY_DIR_VARIABLE] = folder
        prepare_runtime_dir(settings)
        lock = stack.enter_context(_claimed(settings.runtime_dir))
        # Only we hold the write end, so the children read end-of-file however we die.
        read_end, write_end = os.pipe()
        stack.callback(os.close, read_end)
        stack.callback(os.close, write_end)
        environment |= settings.to_variables()
        environment |= {SUPERVISOR_PIPE_VARIABLE: str(read_end), SOCKET_DIR_VARIABLE: str(settings.runtime_dir)}

        folders = {
            folder: stack.enter_context(_model_folder(in_own_folder(settings, folder)))
            for folder in {
                folder for daemon in daemons for folder in (daemon.folder, *daemon.visited_folders) if folder
            }
        }

        children: list[Child] = []
        stack.callback(_stop, children)
        for index, daemon in enumerate(daemons):
            # The children hold the lock too, so that orphans never tidy away a successor's sockets.
            own = environment | folders.get(daemon.folder, {})
            children.append(Child(daemon, own, (read_end, lock), settings.notify_socket(index)))
        yield children


@contextlib.contextmanager
def _model_folder(settings: Settings) -> Iterator[dict[str, str]]:
    """Yields the variables that lead a model's daemons to its runtime folder."""
    prepare_runtime_dir(settings)
    try:
        yield dict.fromkeys((variable_name("runtime_dir"), SOCKET_DIR_VARIABLE), str(settings.runtime_dir))
    finally:
        remove_sockets(settings.runtime_dir)
        with contextlib.suppress(OSError):
            settings.runtime_dir.rmdir()


@contextlib.contextmanager
def _claimed(folder: Path) -> Iterator[int]:
    """Keeps a second server from taking over our sockets, and removes those that a killed daemon left."""
    with contextlib.ExitStack() as stack:
        lock = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another server is using {folder}; give another --runtime-dir") from None
        remove_sockets(folder, "notify")
        stack.callback(remove_sockets, folder)
        yield lock


def _reload(children: Sequence[Child]) -> None:
    """The daemon that has clients holds their keys. If it is still starting, the signal waits for it."""
    for child in children:
        if child.daemon.drains:
            child.process.send_signal(signal.SIGHUP)


def _stop(children: Sequence[Child]) -> None:
    # Each daemon is told before the one that it depends on, so that none reports a lost peer.
    for child in reversed(children):
        child.ask_to_stop()
    deadline = time.monotonic() + _STOP_SECONDS
    for child in children:
        try:
            child.process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            logger.warning("%s did not stop within %g s, so it is being killed", child.daemon.name, _STOP_SECONDS)
            child.process.kill()
            child.process.wait()
        child.close()
