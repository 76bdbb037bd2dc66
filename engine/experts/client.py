"""The engine's end of the channel to its expert workers."""

import contextlib
import logging
import os
import socket
import time
from pathlib import Path

import cpp_ext
from engine.experts import handshake
from engine.experts.staging import StagingRing
from engine.model import Model
from ktcore import notify
from ktcore.errors import UserError
from ktcore.settings import Settings

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.02


class ExpertWorkers:
    """Owns the shared-memory channel that the expert hand-off goes through, and a socket to each worker.

    The hand-off itself has no Python in it: see `Channel` in cpp_ext/src/ops/channel.h. The channel is made before the
    workers are connected, so that the engine can load its own weights while they load theirs.
    """

    def __init__(self, settings: Settings, model: Model, capacity: int) -> None:
        count = settings.expert_workers
        self._paths = [settings.worker_socket(index) for index in range(count)]
        self._terms = handshake.terms_for(model, settings)
        self._capacity = capacity
        shape = handshake.channel_shape(model, capacity, count)
        self._memory = os.memfd_create("kt-experts")
        os.ftruncate(self._memory, shape.size_in_bytes)
        # Once connected, one of these becomes readable only when its worker dies.
        self.sockets = [handshake.open_socket() for _ in self._paths]
        self.channel = cpp_ext.Channel(self._memory, shape, [peer.fileno() for peer in self.sockets])
        self._ring: StagingRing | None = None
        self._is_connected = False

    def open_ring(self, nbytes: int) -> StagingRing:
        """Before `connect`, which hands it to the workers."""
        self._ring = StagingRing(nbytes, len(self.sockets))
        return self._ring

    def connect(self) -> None:
        """Waits until every worker has loaded its weights and accepted the channel. A second call does nothing."""
        if self._is_connected:
            return
        for index, (peer, path) in enumerate(zip(self.sockets, self._paths, strict=True)):
            _connect_when_listening(peer, path)
            try:
                with contextlib.ExitStack() as stack:
                    descriptors = stack.enter_context(self._ring.handing_over(index)) if self._ring else []
                    socket.send_fds(peer, [self._terms.encode(self._capacity)], [self._memory, *descriptors])
                answer = peer.recv(handshake.MAX_MESSAGE_BYTES)
            except ConnectionError:
                answer = b""
            if not answer:
                raise UserError(f"the expert worker at {path} died while starting")
            if self._terms.accept(answer) is None:
                raise UserError(f"the expert worker at {path} has {handshake.MISMATCH}")
        self._is_connected = True

    def close(self) -> None:
        for peer in self.sockets:
            peer.close()
        os.close(self._memory)
        if self._ring:
            self._ring.close()


def _connect_when_listening(peer: socket.socket, path: Path) -> None:
    if peer.connect_ex(str(path)) != 0:
        logger.info("waiting for the expert worker at %s", path)
        notify.status(f"waiting for the expert worker at {path}")
        while peer.connect_ex(str(path)) != 0:
            notify.alive()
            time.sleep(_RETRY_SECONDS)
