"""The gateway's end of the link to the scheduler, driven by the event loop: who may come in, and who must wait."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator, Sequence

from gateway.errors import ApiError, unavailable
from gateway.link.dispatcher import Dispatcher
from gateway.link.queue_limit import QueueLimit
from gateway.link.reload_progress import ReloadProgress
from gateway.link.row_feed import RowSource
from gateway.link.submission import Inbox
from gateway.observability.metrics import Metrics
from ktcore.link import Connection, PeerLost
from ktcore.messages import Loading, Message, NotServing, Profile, Progress, ProtocolError, RowsWanted, Serving, Submit
from ktcore.settings import Settings

logger = logging.getLogger(__name__)

_RETRY_AFTER_SECONDS = 5
_SHUTTING_DOWN = "the server is shutting down"
_IDLE = Progress([], num_running=0, num_waiting=0, kv_usage=0.0)


class SchedulerClient:
    """Every open request ends with a last update for each choice, or with an error, in its inbox."""

    def __init__(self, settings: Settings, model_id: str, metrics: Metrics) -> None:
        self.settings = settings
        self._model_id = model_id
        self._metrics = metrics
        self._connection: Connection | None = None
        self.dispatcher = Dispatcher(self._send, metrics)
        self._outage = "it is still loading"
        self._lost_daemons: set[str] = set()  # in this outage
        self._reload = ReloadProgress()  # likewise
        self._has_served = False
        self.is_draining = False
        self._wait_is_over = asyncio.Event()  # for new requests; clear only during an outage that may pass
        self._wait_is_over.set()
        self._num_at_the_door = 0
        self._queue_limit = QueueLimit(settings.max_queue)
        self.serving: Serving | None = None
        self.loading: dict[str, Loading] = {}  # each daemon's last word since the server last served
        self.fault: ProtocolError | None = None  # once set, the link has ended
        self.has_refused_engine = False  # since the server last looked
        metrics.healthy.set_function(lambda: self.serving is not None and not self.is_draining)
        metrics.open_generations.set_function(lambda: self.num_open)
        metrics.waiting.set_function(lambda: self.num_waiting)

    def connect(self) -> None:
        self._connection = Connection(self.settings.scheduler_address)
        loop = asyncio.get_running_loop()
        for socket in self._connection.sockets:
            loop.add_reader(socket.fileno(), self._receive)
        self._receive_soon()

    def drain(self) -> None:
        """Refuse new requests from now on, and let the open ones finish."""
        self.is_draining = True
        self._wait_is_over.set()

    def close(self) -> None:
        self.drain()
        self.give_up(_SHUTTING_DOWN)

    def give_up(self, reason: str) -> None:
        """Ends the link for good, and fails the open requests and all later ones with this reason."""
        self.serving, self._outage, self._has_served = None, reason, False
        self._wait_is_over.set()
        self._metrics.record_load(_IDLE)
        self.dispatcher.stop_sending()
        for inbox in self.dispatcher.inboxes:
            self.dispatcher.fail(inbox, self._unavailable())
        if self._connection is not None:
            for socket in self._connection.sockets:
                asyncio.get_running_loop().remove_reader(socket.fileno())
            self._connection.close()
            self._connection = None

    @property
    def num_open(self) -> int:
        """The choices of the requests that are not yet answered in full, and the requests that wait out an outage."""
        return self.dispatcher.num_open + self._num_at_the_door

    @property
    def num_waiting(self) -> int:
        """In the scheduler's queue, or here, as all are that arrive during an outage."""
        return self._metrics.activity.num_waiting + self.dispatcher.num_held + self._num_at_the_door

    @property
    def outage(self) -> str | None:
        """Why a request would not succeed now."""
        if self.is_draining:
            return _SHUTTING_DOWN
        return self._outage if self.serving is None else None

    def require_serving(self) -> Serving:
        if self.serving is None or self.is_draining:
            raise self._unavailable()
        return self.serving

    async def wait_until_serving(self) -> Serving:
        """Waits for a restart, but not for the first load, which may take many minutes."""
        self._require_room(1, self._queue_limit.highest)  # whose request it is will be known once it is parsed
        if not self._wait_is_over.is_set():
            self._require_room(1, self.settings.max_queue)
            self._num_at_the_door += 1
            try:
                await self._wait_out_outage()
            finally:
                self._num_at_the_door -= 1
        return self.require_serving()

    @contextlib.contextmanager
    def running(
        self, submits: Sequence[Submit], arrived: float, row_sources: Sequence[RowSource | None] = ()
    ) -> Iterator[Inbox]:
        """However the block is left, nothing of the request keeps running."""
        if self.is_draining or not self._has_served:
            raise self._unavailable()
        self._require_room(len(submits), self._queue_limit.limit_for(submits))
        inbox = Inbox(submits, arrived, row_sources)
        self._queue_limit.add(submits)
        try:
            self.dispatcher.open(inbox)
            if self.serving is None:
                self._set_deadline(inbox)
            yield inbox
        finally:
            self._queue_limit.remove(submits)
            self.dispatcher.close(inbox)

    async def _wait_out_outage(self) -> None:
        since = time.monotonic()
        while not self._wait_is_over.is_set():  # another outage may begin before this task runs
            if (seconds := self._seconds_left(since)) <= 0:
                raise self._stalled()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._wait_is_over.wait()

    def _seconds_left(self, waiting_since: float) -> float:
        """Each sign of progress starts --recovery-timeout anew."""
        return max(waiting_since, self._reload.advanced_at) + self.settings.recovery_timeout - time.monotonic()

    def _require_room(self, num_choices: int, own_limit: int) -> None:
        limit = self.settings.max_queue
        if num_choices > limit:
            message = f"The request asks for {num_choices} choices, and this server holds {limit} (--max-queue)"
            raise ApiError(400, message, code="too_many_choices")
        if self.num_open + num_choices > own_limit:
            self._metrics.rejections.inc()
            message = f"The queue is full: {self.num_open} of {limit} generations are open (--max-queue)"
            raise ApiError(429, message, code="queue_full", retry_after=_RETRY_AFTER_SECONDS)

    def _stalled(self) -> ApiError:
        return self._unavailable(f", and {self._reload.explain_stall(self.settings.recovery_timeout)}")

    def _unavailable(self, details: str = "") -> ApiError:
        error = unavailable(_SHUTTING_DOWN if self.is_draining else self._outage + details)
        error.retry_after = _RETRY_AFTER_SECONDS
        return error

    def _send(self, message: Message) -> bool:
        self._receive_soon()
        return self._connection is not None and self._connection.send(message)

    def _receive_soon(self) -> None:
        """ZeroMQ's descriptor signals only changes, and sending or connecting can swallow such a signal."""
        asyncio.get_running_loop().call_soon(self._receive)

    def _receive(self) -> None:
        if self._connection is None:
            return
        try:
            messages = self._connection.receive()
        except ProtocolError as error:
            self.fault = error
            self.give_up("its scheduler speaks another protocol")
            return
        for message in messages:
            self._handle(message)

    def _handle(self, message: Message | PeerLost) -> None:
        match message:
            case Progress():
                self.dispatcher.deliver(message.updates)
                self._metrics.record_load(message)
            case RowsWanted():
                self.dispatcher.supply(message)
            case Profile():
                self._metrics.record_profile(message)
            case Loading():
                self.loading[message.daemon] = message
                self._reload.note(message, time.monotonic())
            case Serving() if message.model_id not in ("", self._model_id):
                self._refuse_model(message.model_id)
            case Serving():
                self._end_outage(message)
            case NotServing(reason):
                if self.serving is not None:
                    self._lost_daemons.add("engine")
                self._begin_outage(reason)
            case PeerLost():
                self._lose_scheduler()
            case _:
                logger.warning("ignoring an unexpected %s from the scheduler", type(message).__name__)

    def _refuse_model(self, their_id: str) -> None:
        logger.error(
            "refusing the engine: it has loaded another model (%s) than this gateway's %s (%s); "
            "give every daemon the same model, and restart the ones that differ",
            their_id,
            self.settings.model,
            self._model_id,
        )
        self.has_refused_engine = True
        self._begin_outage("the engine has loaded another model than the gateway")
        self.dispatcher.recall()  # or the scheduler would carry on with them on that model

    def _lose_scheduler(self) -> None:
        if self._has_served:
            self._lost_daemons.add("scheduler")
        self._begin_outage("the scheduler has stopped")
        self.dispatcher.lose_scheduler()
        self._metrics.record_load(_IDLE)
        self._receive_soon()

    def _begin_outage(self, reason: str) -> None:
        self._outage = reason
        if self.serving is None:
            return
        self.serving, self._reload = None, ReloadProgress()
        self.dispatcher.stop_sending()
        if not self.is_draining:
            self._wait_is_over.clear()
        if inboxes := self.dispatcher.inboxes:
            logger.warning("%s; %d open requests wait for as long as a restart makes progress", reason, len(inboxes))
        for inbox in inboxes:
            self._set_deadline(inbox)

    def _end_outage(self, serving: Serving) -> None:
        if self._lost_daemons:
            logger.info("serving again, with %d open requests", len(self.dispatcher.inboxes))
        while self._lost_daemons:
            self._metrics.restarts[self._lost_daemons.pop()].inc()
        self.serving, self._has_served = serving, True
        self.loading.clear()
        for inbox in self.dispatcher.inboxes:
            inbox.clear_deadline()
        self.dispatcher.start_sending()
        self._wait_is_over.set()

    def _set_deadline(self, inbox: Inbox) -> None:
        loop, since = asyncio.get_running_loop(), time.monotonic()

        def check() -> None:
            if (seconds := self._seconds_left(since)) > 0:
                inbox.deadline = loop.call_later(seconds, check)
            else:
                self.dispatcher.fail(inbox, self._stalled())

        inbox.deadline = loop.call_later(self.settings.recovery_timeout, check)
