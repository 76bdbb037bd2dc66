"""Progress through many bytes, as log lines: several daemons share one terminal or journal."""

import logging
import time
from types import TracebackType
from typing import Self

from ktcore import notify
from ktcore.sizes import describe_size

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 0.25  # open requests wait only while these come
_SECONDS_BETWEEN_LOG_LINES = 3


class LoadProgress:
    """Counts one activity's bytes, and reports them to the log, the supervisor and the scheduler."""

    def __init__(self, activity: str, total_bytes: int) -> None:
        self._activity = activity
        self._total = total_bytes
        self._done = 0
        self._started = self._reported = self._logged = time.monotonic()

    def advance(self, nbytes: int) -> None:
        self._done += nbytes
        if (now := time.monotonic()) - self._reported < _SECONDS_BETWEEN_REPORTS:
            return
        self._reported = now
        report = f"{self._activity}: {100 * self._done // self._total}% of {describe_size(self._total)}"
        notify.status(report, self._done / self._total)
        if now - self._logged >= _SECONDS_BETWEEN_LOG_LINES:
            self._logged = now
            logger.info("%s", report)

    def __enter__(self) -> Self:
        notify.status(f"{self._activity}: 0% of {describe_size(self._total)}", 0.0)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            elapsed = time.monotonic() - self._started
            logger.info("%s: %s done in %.1f s", self._activity, describe_size(self._done), elapsed)
            notify.status(f"{self._activity}: done", 1.0)
