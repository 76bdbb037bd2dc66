"""End a completion at a line's edge, as an editor asks with llama-server's `n_indent` and `t_max_predict_ms`."""

import time
from collections.abc import Callable, Sequence

from gateway.chat.parsing.event_buffer import EventBuffer
from gateway.request import LineLimits


class LineLimitedBuffer(EventBuffer):
    """The first line continues the cursor's, so only later ones have an indentation. Nothing is held back."""

    def __init__(
        self, choice: int, stop_strings: Sequence[str], limits: LineLimits, clock: Callable[[], float] = time.monotonic
    ) -> None:
        super().__init__(choice, stop_strings)
        self._limits = limits
        self._clock = clock
        self._began: float | None = None
        self._indent: int | None = None  # while a later line has had nothing but white space

    def say(self, text: str, final: bool = False) -> None:
        if self.is_over:
            return
        end, limit = self._find_limit(text)
        super().say(text[:end], final or limit is not None)
        if limit is not None and not self.is_over:
            self.is_over, self.limit_reached = True, limit

    def _find_limit(self, text: str) -> tuple[int, str | None]:
        """How much of the text may be said, and the limit in words, if one ends the reply there."""
        now, seconds = self._clock(), self._limits.seconds
        self._began = now if self._began is None else self._began
        for position, character in enumerate(text):
            if self._indent is not None:
                if character in " \t":
                    self._indent += 1
                    continue
                if self._indent < self._limits.indent:
                    return position, f"a line indented by less than {self._limits.indent}"
            self._indent = 0 if character == "\n" else None
            if character == "\n" and seconds is not None and now - self._began > seconds:
                return position + 1, f"the request's limit of {seconds:g} s"
        return len(text), None
