"""Progress through many bytes, as log lines: several daemons share one terminal or journal."""

import logging
import time
from types import TracebackType
from typing import Self

from ktcore import notify
from ktcore.sizes import describe_size

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 3


class LoadProgress:
    """Counts one activity's bytes, and reports them every few seconds to the log and to the supervisor."""

    def __init__(self, activity: str, total_bytes: int) -> None:
        self._activity = activity
        self._total = total_bytes
        self._done = 0
        self._started = self._reported = time.monotonic()

    def advance(self, nbytes: int) -> None:
        self._done += nbytes
        if time.monotonic() - self._reported >= _SECONDS_BETWEEN_REPORTS:
            self._reported = time.monotonic()
            report = f"{self._activity}: {100 * self._done // self._total}% of {describe_size(self._total)}"
            logger.info("%s", report)
            notify.status(report, self._done / self._total)

    def __enter__(self) -> Self:
        notify.status(f"{self._activity}: 0% of {describe_size(self._total)}", 0.0)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            elapsed = time.monotonic() - self._started
            logger.info("%s: %s done in %.1f s", self._activity, describe_size(self._done), elapsed)
            notify.status(f"{self._activity}: done", 1.0)
