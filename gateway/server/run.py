"""Run the HTTP server and the links to the schedulers on one event loop."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import time
from collections.abc import Sequence
from types import FrameType

import uvicorn

from gateway.generation.model import load_model
from gateway.generation.model_table import ModelTable
from gateway.link.scheduler_client import SchedulerClient
from gateway.server.access import guard
from gateway.server.app import create_app_for
from gateway.server.connections import WatchedConnection
from gateway.server.descriptors import raise_descriptor_limit
from gateway.server.encoder_keeper import EncoderKeeper
from gateway.server.model_keeper import ModelKeeper, ReloadingKeeper
from gateway.store.database import Store
from gateway.threads import tune_process
from ktcore import notify
from ktcore.daemon import DRAIN_SIGNAL, STOP_SIGNAL
from ktcore.settings import Settings

__all__ = ["load_model", "run_server", "serve_models"]

logger = logging.getLogger(__name__)

# Longer than clients and proxies keep an idle connection, so that they never reuse one that we are closing.
_KEEP_ALIVE_SECONDS = 120
# Open requests are failed first, so this only bounds the wait for a client that has stalled.
_SHUTDOWN_SECONDS = 1
_SHUTDOWN_STEPS = 10


class _Server(uvicorn.Server):
    def __init__(
        self,
        config: uvicorn.Config,
        keepers: Sequence[ModelKeeper],
        encoder: EncoderKeeper,
        models: ModelTable,
        store: Store,
        settings: Settings,
    ) -> None:
        super().__init__(config)
        self._keepers = keepers
        self._encoder = encoder
        self._models = models
        self._store = store
        self._settings = settings
        self.fault: Exception | None = None  # once set, the process must exit
        self._should_drain = self._had_sigterm = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == DRAIN_SIGNAL or (sig == signal.SIGTERM and not self._had_sigterm):
            self._should_drain = True
        else:
            self.should_exit = True
        self._had_sigterm |= sig == signal.SIGTERM

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        for keeper in self._keepers:
            keeper.connect()
        self._encoder.check(self._models)
        self._store.start_sweeping()
        await super().startup(sockets)
        gc.freeze()  # a full collection would otherwise walk every route and schema, and stall the streams
        notify.ready()

    async def main_loop(self) -> None:
        """In place of uvicorn's, which wakes an idle server ten times a second."""
        while not self._should_drain:
            if not await self._tick():
                return
        await self._drain()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for scheduler in self._schedulers:
            scheduler.close()
        self._encoder.client.close()
        # uvicorn's own deadline would cancel each handler and log its traceback.
        dropping = asyncio.create_task(self._drop_connections_soon())
        await super().shutdown(sockets)
        dropping.cancel()
        await self._store.close()

    async def _tick(self) -> bool:
        """False when it is time to exit."""
        notify.alive()
        for connection in list(self.server_state.connections):
            assert isinstance(connection, WatchedConnection)
            connection.drop_if_stalled(self._settings.client_timeout)
        await self.on_tick(0)  # renews the Date header
        await asyncio.sleep(notify.HEARTBEAT_SECONDS)
        for keeper in self._keepers:
            self.fault = self.fault or keeper.check()
        self.fault = self.fault or self._encoder.check(self._models)
        return not self.should_exit and self.fault is None

    @property
    def _schedulers(self) -> list[SchedulerClient]:
        return [keeper.entry.scheduler for keeper in self._keepers]

    @property
    def _num_open(self) -> int:
        return sum(scheduler.num_open for scheduler in self._schedulers) + self._encoder.client.num_open

    async def _drain(self) -> None:
        timeout = self._settings.drain_timeout
        notify.stopping(within_seconds=timeout)
        for scheduler in self._schedulers:
            scheduler.drain()
        self._encoder.client.drain()
        if self._num_open:
            logger.info("giving %d open requests up to %g s to finish", self._num_open, timeout)
        handlers, deadline = set(self.server_state.tasks), time.monotonic() + timeout
        while self._num_open or handlers & self.server_state.tasks or self._has_unsent_replies() or self._store.writers:
            if time.monotonic() >= deadline:
                logger.warning("--drain-timeout has passed; ending %d open requests", self._num_open)
                return
            if not await self._tick():
                return

    def _has_unsent_replies(self) -> bool:
        return any(connection.transport.get_write_buffer_size() for connection in self.server_state.connections)

    async def _drop_connections_soon(self) -> None:
        """Waits in steps, so that a pause of our own cannot use up the time in which clients are told why."""
        for _ in range(_SHUTDOWN_STEPS):
            await asyncio.sleep(_SHUTDOWN_SECONDS / _SHUTDOWN_STEPS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def run_server(settings: Settings, listener: socket.socket) -> None:
    """Serves one model."""
    serve_models([settings], listener)


def serve_models(models: Sequence[Settings], listener: socket.socket) -> None:
    """What is set for the whole server, such as its keys, is the same in each model's settings."""
    tune_process()
    raise_descriptor_limit()
    keep = ModelKeeper if len(models) == 1 else ReloadingKeeper
    encoder = EncoderKeeper(models[0])
    with contextlib.ExitStack() as stack:
        keepers = [stack.enter_context(keep(settings)) for settings in models if not encoder.adopt(settings)]
        _serve(models[0], listener, keepers, encoder)


def _serve(settings: Settings, listener: socket.socket, keepers: Sequence[ModelKeeper], encoder: EncoderKeeper) -> None:
    store, models = Store(settings), ModelTable([keeper.entry for keeper in keepers], encoder.entries)
    app = create_app_for(models, store, web=settings.web)
    config = uvicorn.Config(
        guard(app, settings, [*(entry.metrics for entry in models), encoder.client.metrics]),
        loop="uvloop",
        http=WatchedConnection,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
    )
    server = _Server(config, keepers, encoder, models, store, settings)
    for number in (STOP_SIGNAL, DRAIN_SIGNAL):  # uvicorn takes SIGTERM and SIGINT itself
        signal.signal(number, server.handle_exit)
    server.run([listener])
    if server.fault:
        raise server.fault
