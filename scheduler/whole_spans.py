"""Keeps chunks from ending inside an image, for a model whose image tokens attend to the later ones."""

from scheduler.request import Request

# Beside a stream a prompt's share grows only as its steps are measured, which does not happen while it saves.
MOST_STEPS_SAVING = 32


class WholeSpans:
    """A request whose share of a step would split its next span saves that share, until it has enough for the span.

    So it gets about the tokens that it would get anyway, only at once. Such a stretched step may take longer than the
    stream gap, and may leave others out to stay within the chunk size. While anyone else has work, no two are in a row.
    """

    def __init__(self, chunk_size: int) -> None:
        self._chunk_size = chunk_size
        self._was_stretched = False
        # What the last `align` would change.
        self._is_stretched = False
        self._savings: dict[Request, int] = {}

    def align(self, counts: dict[Request, int]) -> dict[Request, int]:
        """The counts, none of which ends inside a span. If they become a step, call `commit`."""
        aligned, lengths, self._savings = {}, {}, {}
        for request, count in counts.items():
            start = request.num_scheduled
            span = request.rows.span_around(start + count) if request.rows else None
            if span is None or span.start > start:
                aligned[request] = span.start - start if span else count
            else:
                lengths[request] = span.end - start  # a prefix hit may end inside it
                self._savings[request] = request.num_saved_tokens + max(count, -(-span.length // MOST_STEPS_SAVING))
        due = [
            each
            for each in lengths
            if not aligned or (self._savings[each] >= lengths[each] and not self._was_stretched)
        ]
        self._is_stretched = bool(due)
        if due:
            request = min(due, key=lambda each: each.served_at)
            while sum(aligned.values()) + lengths[request] > self._chunk_size:
                del aligned[max(aligned, key=aligned.__getitem__)]
            aligned[request] = lengths[request]
        return aligned

    def commit(self, aligned: dict[Request, int]) -> None:
        self._was_stretched = self._is_stretched
        for request, num_tokens in self._savings.items():
            request.num_saved_tokens = num_tokens
        for request in aligned:
            request.num_saved_tokens = 0
