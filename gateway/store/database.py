"""The event loop's way to the store: whole transactions, one at a time, on a thread of their own."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from gateway.errors import ApiError
from gateway.store.file import FAULTS, FILE_NAME, is_damage, open_file
from gateway.store.leases import Leases
from gateway.store.migrations import UnknownFormat, readable_version
from gateway.store.records import Records
from gateway.store.responses import Responses
from ktcore.settings import Settings

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_SWEEP_SECONDS = 3600


class StoreDisabled(ApiError):
    def __init__(self, reason: str) -> None:
        super().__init__(404, f"This server stores nothing: {reason}", code="store_disabled")


@dataclass(frozen=True)
class Tables:
    records: Records
    responses: Responses
    leases: Leases


class Store:
    """A store that cannot be used says why to those who need it, and stops nothing else."""

    def __init__(self, settings: Settings) -> None:
        self._path = settings.state_dir / FILE_NAME
        self._response_seconds = settings.response_days * 86400
        self._thread = ThreadPoolExecutor(1, "store")
        self._connection: sqlite3.Connection | None = None
        self._why_disabled = "it was started with --no-store"
        self._sweeping: asyncio.Task[None] | None = None
        self.writers: set[asyncio.Task[None]] = set()
        # Checking a large file takes a while, and only those who use it need wait.
        self._opening = self._thread.submit(self._open) if settings.store else None

    async def run(self, transaction: Callable[[Tables], Result], key_name: str = "") -> Result:
        """When this returns, the changes are on disk. When `transaction` raises, there are none.

        The tables show it only what keys of this name may see, and what it adds is theirs.
        """
        return await asyncio.wrap_future(self._thread.submit(self._transact, transaction, key_name))

    async def is_usable(self) -> bool:
        if self._opening is not None and not self._opening.done():
            await asyncio.shield(asyncio.wrap_future(self._opening))
        return self._connection is not None

    def start_writer(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """For work that outlives its request. The store stays open for it."""
        task = asyncio.create_task(work)
        self.writers.add(task)
        task.add_done_callback(self.writers.discard)
        return task

    def start_sweeping(self) -> None:
        self._sweeping = asyncio.create_task(self._sweep())

    async def close(self) -> None:
        if self._sweeping is not None:
            self._sweeping.cancel()
        if self.writers:
            await asyncio.wait(self.writers)
        await asyncio.wrap_future(self._thread.submit(self._disable, "it is shutting down"))

    async def _sweep(self) -> None:
        """Expired responses are hidden at once. This frees their room, in steps that let other transactions in."""
        while True:
            try:
                while await self.run(lambda tables: tables.responses.drop_some_expired()):
                    pass
            except StoreDisabled:
                return
            except ApiError:
                pass  # it is in the log, and the next sweep tries again
            await asyncio.sleep(min(_SWEEP_SECONDS, max(1, self._response_seconds)))

    def _open(self) -> None:
        try:
            self._connection = open_file(self._path)
            self._leases = Leases(self._path.with_suffix(".lock"))
        except (*FAULTS, OSError) as error:
            self._give_up(error)

    def _transact(self, transaction: Callable[[Tables], Result], key_name: str) -> Result:
        if self._connection is None:
            raise StoreDisabled(self._why_disabled)
        responses = Responses(self._connection, self._response_seconds, key_name)
        tables = Tables(Records(self._connection, key_name), responses, self._leases)
        try:
            with self._connection:
                self._connection.execute("BEGIN IMMEDIATE")
                readable_version(self._connection)  # a newer server may have migrated the file meanwhile
                return transaction(tables)
        except FAULTS as error:
            if isinstance(error, UnknownFormat) or is_damage(error):
                self._give_up(error)
                raise StoreDisabled(self._why_disabled) from None
            if not isinstance(error, sqlite3.OperationalError):
                raise
            logger.warning("%s failed: %s", self._path, error)
            raise ApiError(503, f"The store failed: {error}", code="store_unavailable", retry_after=1) from None

    def _give_up(self, error: Exception) -> None:
        if isinstance(error, UnknownFormat) or is_damage(error):
            fault = f"is damaged ({error})" if is_damage(error) else error
            reason = f"{self._path} {fault}, and is left as it is. Move it away, or name another --state-dir"
        else:
            cause = error.strerror if isinstance(error, OSError) else error
            reason = f"{self._path} cannot be written ({cause}). Name another --state-dir, or give --no-store"
        logger.warning("serving without stored conversations: %s", reason)
        self._disable(reason)

    def _disable(self, reason: str) -> None:
        self._why_disabled = reason
        if self._connection is not None:
            self._connection.close()
            self._connection = None
