"""A thread for calls to a disk, which the process can exit without."""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

logger = logging.getLogger(__name__)

MAX_UNWRITTEN_BYTES = 2**30  # past this the disk has fallen behind, and writes are skipped for now
FLUSH_SECONDS = 3

Value = TypeVar("Value")


class DiskThread:
    """Runs jobs in order. Unlike an executor's thread, it is never joined: a call to a disk may not return."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._is_stopped = False
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def submit(self, job: Callable[[], Value]) -> Future[Value]:
        outcome: Future[Value] = Future()
        self._jobs.put((job, outcome))
        return outcome

    def stop(self) -> None:
        """Jobs that have not begun never finish."""
        self._is_stopped = True
        self._jobs.put(None)

    def _work(self) -> None:
        while (task := self._jobs.get()) and not self._is_stopped:
            _run(*task)
            del task  # it may hold a large page


def log_failure(job: Future[None]) -> None:
    if error := job.exception():
        logger.error("the disk cache failed", exc_info=error)


def _run(job: Callable[[], Value], outcome: Future[Value]) -> None:
    try:
        outcome.set_result(job())
    except Exception as error:
        outcome.set_exception(error)
