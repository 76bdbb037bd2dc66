"""Which gateway waits for which request, and what each has yet to be told."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ktcore.link import Listener
from ktcore.messages import Message, Progress, RequestUpdate, RowsWanted

Counts = tuple[int, int, float]  # running requests, waiting requests and KV usage, as in `Progress`


@dataclass
class _Outbox:
    updates: list[RequestUpdate] = field(default_factory=list)
    counts_sent: Counts | None = None
    num_preemptions: int = 0


class Gateways:
    """Owns each gateway's unsent updates. Every open request belongs to exactly one gateway that has an outbox.

    A gateway's departure shows only as a failed send. `cancel` is then called for each of its requests.
    """

    def __init__(self, listener: Listener, cancel: Callable[[str], None]) -> None:
        self._listener = listener
        self._cancel = cancel
        self._outboxes: dict[bytes, _Outbox] = {}
        self._owners: dict[str, bytes] = {}

    def add(self, peer: bytes) -> None:
        if peer not in self._outboxes:
            self._outboxes[peer] = _Outbox()

    def open_request(self, peer: bytes, request_id: str) -> None:
        self._owners[request_id] = peer

    def cancel_request(self, peer: bytes, request_id: str) -> None:
        """Ignored unless the request is open and this gateway's own."""
        if self.owns(peer, request_id):
            del self._owners[request_id]
            self._cancel(request_id)

    def owns(self, peer: bytes, request_id: str) -> bool:
        return self._owners.get(request_id) == peer

    def ask_for_rows(self, wanted: RowsWanted) -> None:
        """A failed send is left to the next `flush`, which must then send something to find the gateway gone."""
        peer = self._owners.get(wanted.request_id)
        if peer is not None and not self._listener.send(peer, wanted):
            self._outboxes[peer].counts_sent = None

    def queue_refusal(self, peer: bytes, refusal: RequestUpdate) -> None:
        self._outboxes[peer].updates.append(refusal)

    def queue_updates(self, updates: list[RequestUpdate]) -> None:
        for update in updates:
            self._outboxes[self._owners[update.request_id]].updates.append(update)
            if update.finish_reason:
                del self._owners[update.request_id]

    def queue_preemptions(self, count: int) -> None:
        for outbox in self._outboxes.values():
            outbox.num_preemptions += count

    def pass_on(self, message: Message) -> None:
        for peer in list(self._outboxes):
            self._send(peer, message)

    def announce(self, message: Message) -> None:
        for peer in list(self._outboxes):
            self.greet(peer, message)

    def greet(self, peer: bytes, message: Message) -> None:
        """Send a change of state, which the next `flush` follows with the counts."""
        self._outboxes[peer].counts_sent = None
        self._send(peer, message)

    def flush(self, counts: Counts) -> bool:
        """Send a `Progress` to each gateway for which there is news. False if one turned out to be gone."""
        num_gateways = len(self._outboxes)
        for peer, outbox in list(self._outboxes.items()):
            if outbox.updates or outbox.num_preemptions or outbox.counts_sent != counts:
                progress = Progress(outbox.updates, *counts, outbox.num_preemptions)
                self._outboxes[peer] = _Outbox(counts_sent=counts)
                self._send(peer, progress)
        return len(self._outboxes) == num_gateways

    def _send(self, peer: bytes, message: Message) -> None:
        if not self._listener.send(peer, message):
            del self._outboxes[peer]
            for request_id in list(self._owners):
                self.cancel_request(peer, request_id)
