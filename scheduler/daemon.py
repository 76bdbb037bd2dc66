"""kt-scheduler: carries messages between the gateways, the policy and the engine."""

import logging
import time
from contextlib import closing
from dataclasses import replace

import zmq

from ktcore import notify
from ktcore.daemon import run_daemon
from ktcore.link import Connection, Listener, PeerJoined, PeerLost
from ktcore.loading import LoadingInbox
from ktcore.messages import (
    Cancel,
    EngineReady,
    Fetched,
    ImageRows,
    Message,
    NotServing,
    Profile,
    ProtocolError,
    StepResult,
    Submit,
)
from ktcore.settings import Settings
from scheduler.failover import EngineFailover
from scheduler.gateways import Gateways
from scheduler.request import Request

log = logging.getLogger(__name__)

_POLL_TIMEOUT_MS = int(1000 * notify.HEARTBEAT_SECONDS)


class _Daemon:
    """Owns the poll loop. After any event it sends every step that is ready, and then the gateways' news."""

    def __init__(
        self, listener: Listener, engine: Connection, loading: LoadingInbox, stream_gap_seconds: float
    ) -> None:
        self._listener = listener
        self._engine = engine
        self._loading = loading
        self._requests = EngineFailover(stream_gap_seconds)
        self._gateways = Gateways(listener, self._requests.cancel)

    def run(self) -> None:
        poller = zmq.Poller()
        for socket in (*self._listener.sockets, *self._engine.sockets, self._loading.fileno()):
            poller.register(socket, zmq.POLLIN)
        notify.ready()
        while True:
            notify.alive()
            ready = dict(poller.poll(_POLL_TIMEOUT_MS))
            if self._loading.fileno() in ready:
                for report in self._loading.receive():
                    self._gateways.pass_on(report)
            if not ready.keys().isdisjoint(self._engine.sockets):
                for event in self._engine.receive():
                    self._on_engine_event(event)
            if not ready.keys().isdisjoint(self._listener.sockets):
                for peer, message in self._listener.receive():
                    self._on_gateway_event(peer, message)
            self._send_steps()
            # Finding a gateway gone cancels its requests, which is news for the engine and the other gateways.
            while not self._gateways.flush(self._requests.counts):
                self._send_steps()

    def _on_engine_event(self, event: Message | PeerLost) -> None:
        scheduler = self._requests.scheduler
        match event:
            case StepResult() if scheduler:
                self._gateways.queue_updates(scheduler.complete(event))
            case Fetched() if scheduler:
                scheduler.complete_fetch(event)
            case Profile():
                self._gateways.pass_on(event)
            case EngineReady():
                self._lose_engine("the engine restarted")
                self._gain_engine(event)
            case PeerLost():
                self._lose_engine("the engine stopped")
            case _:
                raise ProtocolError(f"the engine sent an unexpected {type(event).__name__}")

    def _on_gateway_event(self, peer: bytes, event: Message | PeerJoined) -> None:
        # Not only on joining: a gateway's last messages can arrive after a send to it has failed.
        self._gateways.add(peer)
        match event:
            case Submit():
                if refusal := self._requests.submit(Request(event, time.monotonic())):
                    self._gateways.queue_refusal(peer, refusal)
                else:
                    self._gateways.open_request(peer, event.request_id)
            case Cancel():
                self._gateways.cancel_request(peer, event.request_id)
            case ImageRows():
                if self._requests.scheduler and self._gateways.owns(peer, event.request_id):
                    self._gateways.queue_updates(self._requests.scheduler.receive_rows(event))
            case PeerJoined():
                if self._requests.scheduler:
                    self._gateways.greet(peer, self._requests.scheduler.limits)
                else:
                    for report in self._loading.latest.values():
                        self._listener.send(peer, report)
            case _:
                log.warning("ignored an unexpected %s from a gateway", type(event).__name__)

    def _lose_engine(self, reason: str) -> None:
        if self._requests.scheduler is None:
            return
        culprits = self._requests.lose_engine()
        log.warning("%s; %d open requests wait for the next", reason, self._requests.counts[1])
        for update in culprits:
            log.error("failed request %s: %s", update.request_id, update.error)
        self._gateways.queue_updates(culprits)
        self._gateways.flush(self._requests.counts)
        self._gateways.announce(NotServing(reason))

    def _gain_engine(self, engine: EngineReady) -> None:
        self._loading.latest.clear()
        self._gateways.queue_updates(self._requests.gain_engine(engine))
        assert self._requests.scheduler
        log.info("serving from a pool of %d tokens", engine.num_pages * engine.page_size)
        self._gateways.announce(self._requests.scheduler.limits)

    def _send_steps(self) -> None:
        if (scheduler := self._requests.scheduler) is None:
            return
        # A send fails only when the engine is gone, and the PeerLost that follows deals with that.
        while step := scheduler.next_step(time.monotonic()):
            for rows in step.rows:  # together they could exceed the largest frame of a TCP link
                self._engine.send(rows)
            self._engine.send(replace(step, rows=[]) if step.rows else step)
        for wanted in scheduler.ask_for_rows():
            self._gateways.ask_for_rows(wanted)
        if scheduler.num_preemptions:
            self._gateways.queue_preemptions(scheduler.num_preemptions)
            scheduler.num_preemptions = 0


def serve(settings: Settings) -> None:
    with (
        closing(Listener(settings.scheduler_address)) as listener,
        closing(Connection(settings.engine_address)) as engine,
        closing(LoadingInbox(settings.loading_socket)) as loading,
    ):
        _Daemon(listener, engine, loading, settings.stream_gap_ms / 1000).run()


def main() -> None:
    run_daemon("kt-scheduler", serve)


if __name__ == "__main__":
    main()
