"""Turn connections away, and say so, before the process runs out of file descriptors.

Once they are used up, libuv closes each new connection without a word, and the store and the link to the scheduler
cannot open anything either.
"""

import logging
import math
import resource
import time

logger = logging.getLogger(__name__)

_WANTED = 65536  # as the systemd units set it
_MOST_RESERVED = 64
_SECONDS_BETWEEN_WARNINGS = 10


def raise_descriptor_limit() -> None:
    """A shell's soft limit is often 1,024, which is fewer than the requests that --max-queue admits."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED)), hard))


class DescriptorReserve:
    """Keeps the last few descriptors from connections. It counts those it refuses, to warn without flooding the log."""

    def __init__(self) -> None:
        self._num_refused = 0
        self._warned_at = -math.inf

    def admits(self, descriptor: int) -> bool:
        """The kernel hands out the lowest free number, so all below this one are in use."""
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if descriptor < limit - min(_MOST_RESERVED, limit // 8):
            return True
        self._num_refused += 1
        if time.monotonic() - self._warned_at >= _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = time.monotonic()
            logger.warning(
                "too many open files: refusing new connections (%d so far), as nearly all %d file descriptors are "
                "in use; raise LimitNOFILE or `ulimit -n`",
                self._num_refused,
                limit,
            )
        return False
