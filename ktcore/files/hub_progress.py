"""Reports a download's bytes, which the hub's library tells only to its progress bars. It is imported when needed."""

import time
from typing import Any

from huggingface_hub.utils.tqdm import tqdm

from ktcore import notify
from ktcore.sizes import describe_size

_SECONDS_BETWEEN_REPORTS = 0.25


class DownloadProgress:
    """Of several files, which are fetched one after another."""

    def __init__(self, repo: str, total_bytes: int) -> None:
        self._repo = repo
        self._total = max(1, total_bytes)
        self._done = 0.0
        self._reported_at = 0.0

    def next_file(self, start: int) -> type[tqdm]:
        """The class of bar for a file that follows `start` bytes. It may get two: for the network, and for the disk."""
        self._reported_at = 0.0
        reach = self._reach
        reach(start)

        class Bar(tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **options)  # type: ignore[no-untyped-call]
                self._position = start + options.get("initial", 0)  # a bar that is not drawn does not count

            def update(self, n: float | None = 1) -> Any:
                self._position += n or 0
                reach(self._position)
                return super().update(n)

        return Bar

    def _reach(self, position: float) -> None:
        self._done = min(max(self._done, position), self._total)
        if (now := time.monotonic()) - self._reported_at >= _SECONDS_BETWEEN_REPORTS:
            self._reported_at, share = now, self._done / self._total
            notify.status(f"downloading {self._repo}: {int(100 * share)}% of {describe_size(self._total)}", share)
