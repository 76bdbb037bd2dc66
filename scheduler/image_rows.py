"""Gets the input rows of image tokens from the gateways, a little ahead of the chunks that need them."""

import sys
from bisect import bisect_right
from collections import deque

from ktcore.messages import EngineReady, ImageRows, ImageSpan, RowsWanted

MAX_BUFFERED_BYTES = 2**28  # over all requests, each of which may go beyond it by one slice or one whole span
SLICE_BYTES = 2**21  # a daemon copies this in about a millisecond
_MAX_OPEN_SLICES = 4  # for one request, so that no burst of answers holds up a step
_CHUNKS_AHEAD = 2
_NEVER = sys.maxsize


class RowBuffer:
    """One request's image rows, from when they are asked for until a chunk takes them to the engine.

    Since it was last reset, each image position from `first` to `next_to_ask` is in exactly one slice, which is in the
    engine, or `held`, or `asked`, in that order. No position below `ready_until` is still `asked`.
    """

    def __init__(self, request_id: str, spans: list[ImageSpan]) -> None:
        self.request_id = request_id
        self.spans = spans
        self._ends = [span.end for span in spans]
        self.held: deque[ImageRows] = deque()
        self.asked: deque[RowsWanted] = deque()
        self.reset(0)

    def reset(self, position: int) -> None:
        """Starts again, for a first chunk at this position."""
        self.first = self.next_to_ask = self.ready_until = self.next_image_position(position)
        self.num_rows = 0  # held or asked
        self.held.clear()
        self.asked.clear()

    def next_image_position(self, position: int) -> int:
        return max(self.span_from(position).start, position) if position < self._ends[-1] else _NEVER

    def span_from(self, position: int) -> ImageSpan:
        """The first that ends after this position. There must be one."""
        return self.spans[bisect_right(self._ends, position)]

    def span_around(self, position: int) -> ImageSpan | None:
        """The one that a chunk would split by ending here."""
        if position < self._ends[-1] and (span := self.span_from(position)).start < position:
            return span
        return None

    def ask(self, max_rows: int) -> RowsWanted:
        start = self.next_to_ask
        wanted = RowsWanted(self.request_id, start, min(max_rows, self.span_from(start).end - start))
        self.asked.append(wanted)
        self.num_rows += wanted.count
        self.next_to_ask = self.next_image_position(start + wanted.count)
        return wanted


class RowSupply:
    """Owns the buffers of the running requests that have rows still to take, and what the gateways have yet to be told.

    Only those buffers hold or ask for anything. Each may always have one slice, or one span if that is computed whole,
    so no request waits for another's memory.
    """

    def __init__(self, engine: EngineReady) -> None:
        self.buffers: dict[RowBuffer, None] = {}  # an ordered set
        self._row_bytes = engine.image_row_bytes
        self._needs_whole_spans = engine.needs_whole_spans
        self._slice_rows = max(SLICE_BYTES // max(self._row_bytes, 1), 1)
        self._max_rows = MAX_BUFFERED_BYTES // max(self._row_bytes, 1)
        self._max_rows_each = _CHUNKS_AHEAD * engine.chunk_size
        self._num_rows = 0  # over all the buffers
        self._outbox: list[RowsWanted] = []

    def start(self, buffer: RowBuffer, position: int) -> None:
        """Fetches the rows from a prefix hit on. Until the request's first chunk, it is called again as that moves."""
        if buffer in self.buffers and buffer.first == buffer.next_image_position(position):
            return
        self.stop(buffer)
        buffer.reset(position)
        if buffer.first != _NEVER:
            self.buffers[buffer] = None
            self._top_up(buffer)

    def stop(self, buffer: RowBuffer) -> None:
        if buffer in self.buffers:
            del self.buffers[buffer]
            self._num_rows -= buffer.num_rows
        if buffer.next_to_ask != buffer.first:  # the gateway may hold the image even if it has sent all of it
            self._outbox.append(RowsWanted(buffer.request_id, 0, 0))
        buffer.reset(0)

    def receive(self, buffer: RowBuffer, rows: ImageRows) -> str | None:
        """Returns what is wrong with them, if anything. An answer from before the buffer was reset may be ignored."""
        if not buffer.asked or buffer.asked[0] != RowsWanted(rows.request_id, rows.start, rows.count):
            return None
        if len(rows.values) != rows.count * self._row_bytes:
            return (
                f"the vision tower does not match the model: {rows.count} image tokens came as {len(rows.values)} "
                f"bytes, and the model takes {self._row_bytes} for each"
            )
        buffer.asked.popleft()
        buffer.held.append(rows)
        self._top_up(buffer)
        # A step for each slice would read the weights far too often. So a span's rows count once no more are coming.
        complete_until = buffer.span_from(buffer.asked[0].start).start if buffer.asked else buffer.next_to_ask
        buffer.ready_until = max(buffer.ready_until, complete_until)
        return None

    def take(self, buffer: RowBuffer, end: int) -> list[ImageRows]:
        """The slices that a chunk with this end is the first to need."""
        taken = []
        while buffer.held and buffer.held[0].start < end:
            taken.append(buffer.held.popleft())
            buffer.num_rows -= taken[-1].count
            self._num_rows -= taken[-1].count
        if taken and not buffer.num_rows and buffer.next_to_ask == _NEVER:
            del self.buffers[buffer]
        return taken

    def flush(self) -> list[RowsWanted]:
        for buffer in self.buffers:
            self._top_up(buffer)
        outbox, self._outbox = self._outbox, []
        return outbox

    def _top_up(self, buffer: RowBuffer) -> None:
        while buffer.next_to_ask != _NEVER and len(buffer.asked) < _MAX_OPEN_SLICES and self._has_room(buffer):
            self._outbox.append(buffer.ask(self._slice_rows))
            self._num_rows += self._outbox[-1].count

    def _has_room(self, buffer: RowBuffer) -> bool:
        if not buffer.num_rows or (self._needs_whole_spans and buffer.span_around(buffer.next_to_ask)):
            return True
        share = min(self._max_rows // len(self.buffers), self._max_rows_each)
        return buffer.num_rows < share and self._num_rows < self._max_rows
