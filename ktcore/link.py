"""ZeroMQ links that carry typed messages and report when a peer comes or goes.

No call here blocks. Callers wait by polling `sockets`, and must do so: ZeroMQ opens and closes a
connection only while its socket is attended to.
"""

import logging
import socket as unix
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils.monitor import parse_monitor_message

from ktcore.errors import UserError
from ktcore.link_keys import LinkKeys, read_keys
from ktcore.messages import Message, ProtocolError, decode, encode
from ktcore.settings.service import TcpAddress

log = logging.getLogger(__name__)

_RECONNECT_MS = 20
_TCP_RECONNECT_MS = 250
# A machine that loses power closes nothing. ZeroMQ's own thread answers these, even during a long step.
_TCP_PING_MS, _TCP_SILENCE_MS = 2000, 15000
_MAX_TCP_FRAME_BYTES = 2**28

# Every token crosses these links, on cores that the engine wants. So they avoid the slow parts of pyzmq:
# arithmetic on its enums, its multipart helpers, and the exception that reports an empty socket.
_POLLIN, _RCVMORE, _NOBLOCK = int(zmq.POLLIN), int(zmq.RCVMORE), int(zmq.NOBLOCK)
_NOBLOCK_WITH_MORE = int(zmq.NOBLOCK | zmq.SNDMORE)


@dataclass(frozen=True)
class PeerJoined:
    pass


@dataclass(frozen=True)
class PeerLost:
    pass


def _open(kind: int, context: zmq.Context[zmq.Socket[bytes]] | None = None) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = (context or zmq.Context.instance()).socket(kind)
    socket.linger = 0
    # ZeroMQ drops or blocks at its high-water mark, and no message here may be lost.
    socket.sndhwm = socket.rcvhwm = 0
    return socket


def _prepare_for_tcp(socket: zmq.Socket[bytes], url: str, keys: LinkKeys) -> None:
    socket.curve_publickey, socket.curve_secretkey = keys.public, keys.secret
    socket.heartbeat_ivl, socket.heartbeat_timeout = _TCP_PING_MS, _TCP_SILENCE_MS
    socket.reconnect_ivl = _TCP_RECONNECT_MS
    socket.ipv6 = "[" in url


def _with_numeric_host(url: str) -> str:
    """ZeroMQ resolves names when it connects, but not when it binds."""
    parts = urlsplit(url)
    return url if "[" in url else f"tcp://{unix.gethostbyname(parts.hostname or '')}:{parts.port}"


def _drain(socket: zmq.Socket[bytes]) -> Iterator[list[bytes]]:
    readable = [(socket, _POLLIN)]
    while zmq.zmq_poll(readable, 0):
        parts = [socket.recv(_NOBLOCK)]
        while socket.get(_RCVMORE):
            parts.append(socket.recv(_NOBLOCK))
        yield parts


def _has_listener(path: Path) -> bool:
    with unix.socket(unix.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except OSError as error:
            return isinstance(error, BlockingIOError)  # a full backlog
        return True


def _bind_path(path: Path, cleanup: ExitStack) -> zmq.Socket[bytes]:
    # ZeroMQ replaces whatever is at the path, which is right only for a socket that a crash left behind.
    if _has_listener(path):
        raise UserError(f"another process already listens on {path}; give each server its own --runtime-dir")
    socket = cleanup.enter_context(_open(zmq.ROUTER))
    socket.bind(f"ipc://{path}")
    cleanup.callback(path.unlink, missing_ok=True)
    return socket


def _bind_tcp(address: TcpAddress, cleanup: ExitStack) -> zmq.Socket[bytes]:
    keys = read_keys(address.key_file)
    # CURVE alone admits whoever knows the public key. The authenticator, one to a context, asks for the secret too.
    context = cleanup.enter_context(zmq.Context())
    authenticator = ThreadAuthenticator(context)
    authenticator.configure_curve_callback(credentials_provider=keys)
    authenticator.start()
    cleanup.callback(authenticator.stop)
    socket = cleanup.enter_context(_open(zmq.ROUTER, context))
    _prepare_for_tcp(socket, address.url, keys)
    socket.curve_server = True
    socket.maxmsgsize = _MAX_TCP_FRAME_BYTES
    socket.bind(_with_numeric_host(address.url))
    return socket


class Listener:
    """The serving end. Each connection is a new peer, even when it comes from the same process."""

    def __init__(self, address: Path | TcpAddress) -> None:
        self._place = address if isinstance(address, Path) else address.url
        with ExitStack() as cleanup:
            try:
                if isinstance(address, Path):
                    self._socket = _bind_path(address, cleanup)
                else:
                    self._socket = _bind_tcp(address, cleanup)
            except (zmq.ZMQError, OSError, UnicodeError) as error:
                raise UserError(f"cannot listen on {self._place}: {error}") from error
            self._cleanup = cleanup.pop_all()
        self._socket.router_mandatory = True
        self.sockets = (self._socket,)

    def receive(self) -> list[tuple[bytes, Message | PeerJoined]]:
        """A frame that cannot be read is logged and dropped, so that one peer cannot end the others' service."""
        events: list[tuple[bytes, Message | PeerJoined]] = []
        for peer, frame, *_ in _drain(self._socket):
            try:
                events.append((peer, decode(frame) if frame else PeerJoined()))
            except ProtocolError as error:
                log.warning("refused a message on %s: %s", self._place, error)
        return events

    def send(self, peer: bytes, message: Message) -> bool:
        """False if the peer has gone."""
        # The first part is the address, which ZeroMQ strips. The peer checks the copy in the second.
        frame = peer + encode(message)
        try:
            self._socket.send(peer, _NOBLOCK_WITH_MORE)
            self._socket.send(frame, _NOBLOCK)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            return False
        return True

    def close(self) -> None:
        self._cleanup.close()


class Connection:
    """The calling end. It connects whenever a listener is there, so daemons may start in any order.

    All the messages between two losses come from one listener, starting with its first. Those still
    unread when it is lost are dropped.
    """

    def __init__(self, address: Path | TcpAddress) -> None:
        self._address = f"ipc://{address}" if isinstance(address, Path) else address.url
        self._keys = None if isinstance(address, Path) else read_keys(address.key_file)
        self._was_admitted = self._has_warned = False
        self._socket = _open(zmq.DEALER)
        self._socket.immediate = True  # queue nothing for a future peer
        self._socket.probe_router = True  # the empty frame that a listener reports as PeerJoined
        self._socket.reconnect_ivl = _RECONNECT_MS
        events = zmq.EVENT_DISCONNECTED
        if self._keys:
            _prepare_for_tcp(self._socket, self._address, self._keys)
            self._socket.curve_serverkey = self._keys.public
            events |= zmq.EVENT_HANDSHAKE_SUCCEEDED
        self._monitor = self._socket.get_monitor_socket(events)
        self.sockets = (self._socket, self._monitor)
        try:
            self._connect()
        except zmq.ZMQError as error:
            self.close()
            raise UserError(f"cannot connect to {self._address.removeprefix('ipc://')}: {error}") from error

    def receive(self) -> list[Message | PeerLost]:
        # A successor's frame can only arrive after the loss is signalled, so the frames are read first.
        frames = [frame for frame, *_ in _drain(self._socket)]
        if self._has_lost_peer():
            # ZeroMQ reconnects by itself, and mixes the dead peer's frames with its successor's.
            # Starting again under a new name makes the successor greet anew, and marks the rest as stale.
            self._socket.disconnect(self._address)
            self._connect()
            return [PeerLost()]
        try:
            return [decode(frame.removeprefix(self._name)) for frame in frames if frame.startswith(self._name)]
        except ProtocolError as error:
            raise ProtocolError(f"refused {self._address}: {error}; run one release on every daemon") from error

    def send(self, message: Message) -> bool:
        """False if there is no peer.

        ZeroMQ reports a loss before it closes the dead peer's queue, so for a moment after a `PeerLost` a message
        can still be accepted and dropped. Callers therefore wait for the next listener's greeting.
        """
        try:
            self._socket.send(encode(message), _NOBLOCK)
        except zmq.Again:
            return False
        return True

    def close(self) -> None:
        self._socket.disable_monitor()
        self._monitor.close()
        self._socket.close()

    def _has_lost_peer(self) -> bool:
        """A listener that never admitted us is no loss, and ZeroMQ tries it again at its own pace."""
        lost = False
        for event in _drain(self._monitor):
            if parse_monitor_message(event)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._was_admitted, self._has_warned = True, False
            elif self._was_admitted or not self._keys:
                lost, self._was_admitted = True, False
            elif not self._has_warned:
                self._has_warned = True
                log.warning("%s did not admit us; both ends need the same --link-key-file", self._address)
        return lost

    def _connect(self) -> None:
        self._name = uuid.uuid4().hex.encode()
        self._socket.routing_id = self._name
        self._socket.connect(self._address)
