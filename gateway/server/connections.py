"""Drop a client that never finishes its request, and turn one away when descriptors are short.

uvicorn alone would wait for a request, and buffer its headers, without end.
"""

import asyncio
import time

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gateway.limits import MAX_BODY_BYTES
from gateway.server.descriptors import DescriptorReserve

MAX_HEADER_BYTES = 256 * 2**10
# A large request on a slow line earns the time that it needs.
_SLOWEST_BYTES_PER_SECOND = 4096
# Sent before any request is read, so in no dialect's own shape. Clients retry on the status alone.
_NO_ROOM = (
    b"HTTP/1.1 503 Service Unavailable\r\nretry-after: 5\r\nconnection: close\r\ncontent-type: application/json\r\n\r\n"
    b'{"error":{"message":"The server has too many open connections","type":"server_error"}}'
)
# Closing with the request unread resets the connection, and the client would lose the refusal.
_REFUSAL_SECONDS = 0.25


class WatchedConnection(HttpToolsProtocol):
    _reserve = DescriptorReserve()  # the process's
    _is_refused = False
    _was_late: bool

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_request()
        if (socket := transport.get_extra_info("socket")) and not self._reserve.admits(socket.fileno()):
            self._is_refused = True
            transport.write(_NO_ROOM)
            self.loop.call_later(_REFUSAL_SECONDS, transport.close)

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        if not self._is_receiving and self.cycle.response_complete:
            self._expect_request()  # blank lines stop uvicorn's keep-alive timer, yet begin no request
        super().data_received(data)
        self._received_bytes += len(data)
        if self._is_in_headers and self._received_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are larger than {MAX_HEADER_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._expect_request()

    def on_headers_complete(self) -> None:
        self._is_in_headers = False
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        # After an early refusal uvicorn has no timer running either, so ours goes on.
        self._is_receiving = self.cycle.response_complete
        super().on_message_complete()

    def drop_if_stalled(self, timeout: float) -> None:
        """Takes two looks: after a pause of our own, the request may be waiting unread at the first."""
        if not self._is_receiving or self.flow.read_paused:  # the next move is ours
            self._start_waiting()
            return
        earned = min(self._received_bytes, MAX_BODY_BYTES) / _SLOWEST_BYTES_PER_SECOND
        is_late = time.monotonic() - self._waiting_since > timeout + earned
        if is_late and self._was_late:
            self.transport.abort()
        self._was_late = is_late

    def _expect_request(self) -> None:
        self._is_receiving = self._is_in_headers = True
        self._received_bytes = 0
        self._start_waiting()

    def _start_waiting(self) -> None:
        self._waiting_since = time.monotonic()
        self._was_late = False
