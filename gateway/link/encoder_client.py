"""The gateway's end of the link to kt-encoder, driven by the event loop."""

import asyncio
import hashlib
import itertools
import logging
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gateway.errors import ApiError, unavailable
from gateway.link.reload_progress import ReloadProgress
from gateway.observability.encoder_metrics import EncoderMetrics
from ktcore.encoder_messages import (
    Call,
    CallFailed,
    CancelCall,
    Describe,
    Described,
    Embed,
    Encode,
    EncoderInfo,
    EncoderKind,
    EncoderReady,
    ImageLayout,
    NextSlice,
    Rerank,
    RowSlice,
    StillWorking,
    Task,
)
from ktcore.link import Connection, PeerLost
from ktcore.loading import LoadingInbox
from ktcore.messages import Loading, Message, ProtocolError
from ktcore.settings import Settings

logger = logging.getLogger(__name__)

_RETRY_AFTER_SECONDS = 5
_SHUTTING_DOWN = "the server is shutting down"
_LEFT_OUT = "kt-encoder has not loaded it; see its log, give it the gateway's settings, and restart it"
_MAX_LAYOUTS = 2048
_MAX_BYTES_HASHED_ON_LOOP = 2**18
_MAX_CRASHES = 3  # in all but the first of them, the call was the only one that the encoder had


class Rows(NamedTuple):
    values: NDArray[np.float32]
    num_tokens: int  # of the texts that they stand for
    was_cached: bool = False


@dataclass
class _OpenCall:
    call: Call
    answer: asyncio.Future[ImageLayout | Rows]
    is_sent: bool = False  # to the encoder that runs now
    num_crashes: int = 0  # of encoders that had it
    rows: NDArray[np.float32] | None = None  # filled slice by slice


class EncoderClient:
    """Owns the open calls, each of which ends with its answer or an ApiError. Cancelling a caller cancels its work.

    The calls that a lost encoder had are asked of the next, one at a time, which shows if one of them is the cause.
    """

    def __init__(self, settings: Settings, models: Mapping[str, EncoderKind]) -> None:
        self.settings = settings
        self._connection: Connection | None = None
        self._reports: LoadingInbox | None = None
        self._calls: dict[int, _OpenCall] = {}
        self._call_ids = itertools.count()
        self._layouts = OrderedDict[tuple[str, bytes], ImageLayout]()  # by model and hash, the least recent first
        self._outage: str | None = "kt-encoder is still loading"
        self._lost_at, self._reload = 0.0, ReloadProgress()
        self._has_ended = False
        self.ready: EncoderReady | None = None  # the last greeting, which outlasts an outage
        self.loading: Loading | None = None  # its last word in this outage
        self.fault: ProtocolError | None = None  # once set, the link has ended
        self.is_draining = False
        self.metrics = EncoderMetrics(models, self._is_healthy)

    async def describe(self, model: str, image: bytes, client: Sequence[str] = ()) -> ImageLayout:
        """A broken image is a 400, whose message does not say which of a request's images it is."""
        if reason := self.why_text_only(model):
            raise ApiError(400, f"This model cannot read images: {reason}", code="unsupported_parameter")
        is_small = len(image) <= _MAX_BYTES_HASHED_ON_LOOP
        key = model, (hashlib.sha256(image) if is_small else await asyncio.to_thread(hashlib.sha256, image)).digest()
        if key in self._layouts:
            self._layouts.move_to_end(key)
            self.metrics.record_call(model, "describe", "cached")
            return self._layouts[key]
        layout = await self._ask(model, Describe(image), client)
        assert isinstance(layout, ImageLayout)
        shared: dict[int, int] = {}  # a few ids are repeated thousands of times, and each came as an object of its own
        layout = self._layouts[key] = replace(layout, tokens=[shared.setdefault(each, each) for each in layout.tokens])
        if len(self._layouts) > _MAX_LAYOUTS:
            self._layouts.popitem(last=False)
        return layout

    async def encode(self, model: str, image: bytes, digest: bytes, client: Sequence[str] = ()) -> NDArray[np.float32]:
        """All the image's rows, as [rows, width]."""
        rows = await self._ask(model, Encode(image, digest), client)
        assert isinstance(rows, Rows)
        return rows.values

    async def run(self, model: str, task: Embed | Rerank, client: Sequence[str] = ()) -> Rows:
        """A row for each input or document, in their order."""
        if self.is_draining or not self.info(model):
            self.require_serving(model)
        if self.num_open >= self.settings.max_queue:
            message = f"The queue is full: kt-encoder has {self.num_open} open calls (--max-queue)"
            raise ApiError(429, message, code="queue_full", retry_after=_RETRY_AFTER_SECONDS)
        rows = await self._ask(model, task, client)
        assert isinstance(rows, Rows)
        return rows

    def info(self, model: str) -> EncoderInfo | None:
        """None until the model has been loaded for the first time."""
        return self.ready.models.get(model) if self.ready else None

    def why_text_only(self, model: str) -> str | None:
        """Set if the model's files have a tower, and the encoder has started without it."""
        return self.ready.text_only.get(model, _LEFT_OUT) if self.ready and model not in self.ready.models else None

    @property
    def num_open(self) -> int:
        return len(self._calls)

    @property
    def outage(self) -> str | None:
        """Why a call would not succeed now."""
        return _SHUTTING_DOWN if self.is_draining else self._outage

    def outage_of(self, model: str) -> str | None:
        """An encoder leaves out a model whose files it cannot read, so that the others are served."""
        return self.outage or (None if self.info(model) else _LEFT_OUT)

    def require_serving(self, model: str) -> None:
        if reason := self.outage_of(model):
            raise _unavailable(reason)

    def connect(self) -> None:
        loop = asyncio.get_running_loop()
        self._reports = LoadingInbox(self.settings.encoder_loading_socket)
        loop.add_reader(self._reports.fileno(), self._read_reports, self._reports)
        self._connection = Connection(self.settings.encoder_socket)
        for socket in self._connection.sockets:
            loop.add_reader(socket.fileno(), self._receive)
        self._receive_soon()

    def drain(self) -> None:
        """Refuses new texts. Images may belong to requests that are open already."""
        self.is_draining = True

    def close(self, reason: str = _SHUTTING_DOWN) -> None:
        """Ends the link for good, and fails the open calls and all later ones."""
        self._outage, self._has_ended = reason, True
        for open_call in self._unanswered():
            open_call.answer.set_exception(_unavailable(self.outage))
        if self._connection and self._reports:
            for source in (*self._connection.sockets, self._reports):
                asyncio.get_running_loop().remove_reader(source.fileno())
            self._connection.close()
            self._reports.close()
            self._connection = self._reports = None

    async def _ask(self, model: str, task: Task, client: Sequence[str]) -> ImageLayout | Rows:
        """Waits for a restart, but not for the first load, which may include a download."""
        if self.ready is None or self._has_ended:
            raise _unavailable(self.outage)
        call, asked_at = Call(next(self._call_ids), model, task, list(client)), time.monotonic()
        open_call = self._calls[call.call_id] = _OpenCall(call, asyncio.get_running_loop().create_future())
        outcome, num_tokens = "abort", 0
        try:
            with self.metrics.open_calls.labels(model).track_inprogress():
                self._send_calls()
                answer = await self._wait_for(open_call, asked_at)
            outcome = "cached" if isinstance(answer, Rows) and answer.was_cached else "done"
            num_tokens = (answer.num_tokens or len(answer.values)) if isinstance(answer, Rows) else 0
            return answer
        except ApiError as error:
            outcome = "refused" if error.status == 400 else "error"
            raise
        finally:
            del self._calls[call.call_id]
            if open_call.answer.cancel() and open_call.is_sent:
                self._send(CancelCall(call.call_id))
            if open_call.num_crashes:
                self._send_calls()
            self.metrics.record_call(model, task.kind, outcome, time.monotonic() - asked_at, num_tokens)

    async def _wait_for(self, open_call: _OpenCall, since: float) -> ImageLayout | Rows:
        """Work may take any time. In an outage, each sign of progress starts --recovery-timeout anew."""
        timeout = self.settings.recovery_timeout
        while not open_call.answer.done():
            left = max(since, self._lost_at, self._reload.advanced_at) + timeout - time.monotonic()
            if self._outage and left <= 0:
                raise _unavailable(f"{self.outage}, and {self._reload.explain_stall(timeout)}")
            await asyncio.wait([open_call.answer], timeout=left if self._outage else max(timeout, 1))
        return open_call.answer.result()

    def _unanswered(self) -> list[_OpenCall]:
        return [each for each in self._calls.values() if not each.answer.done()]

    def _is_healthy(self, model: str, kind: EncoderKind) -> bool:
        """As /health has it: a model whose tower was not loaded serves text, and needs no encoder."""
        return not self.outage_of(model) or (kind == "tower" and self.why_text_only(model) is not None)

    def _send_calls(self) -> None:
        waiting = [] if self._outage else self._unanswered()
        for open_call in [each for each in waiting if each.num_crashes][:1] or waiting:
            open_call.is_sent = open_call.is_sent or self._send(open_call.call)

    def _send(self, message: Message) -> bool:
        self._receive_soon()
        return self._connection is not None and self._connection.send(message)

    def _receive_soon(self) -> None:
        """ZeroMQ's descriptor signals only changes, and sending or connecting can swallow such a signal."""
        asyncio.get_running_loop().call_soon(self._receive)

    def _read_reports(self, reports: LoadingInbox) -> None:
        for report in reports.receive():
            if self._outage:
                self.loading = report
                self._reload.note(report, time.monotonic())

    def _receive(self) -> None:
        try:
            messages = self._connection.receive() if self._connection else []
        except ProtocolError as error:
            self.fault = error
            self.close("kt-encoder speaks another protocol")
            return
        for message in messages:
            match message:
                case EncoderReady():
                    self._end_outage(message)
                case PeerLost():
                    self._begin_outage()
                case Described() | RowSlice() | CallFailed():
                    if (open_call := self._calls.get(message.call_id)) and not open_call.answer.done():
                        self._deliver(open_call, message)
                case StillWorking():
                    pass
                case _:
                    logger.warning("ignoring an unexpected %s from kt-encoder", type(message).__name__)

    def _deliver(self, open_call: _OpenCall, message: Described | RowSlice | CallFailed) -> None:
        if isinstance(message, Described):
            open_call.answer.set_result(message.layout)
        elif isinstance(message, CallFailed):
            status = 400 if message.is_bad_input else 500
            open_call.answer.set_exception(ApiError(status, message.message, param=message.param, code=message.code))
        else:
            if message.first_row == 0 or open_call.rows is None:
                open_call.rows = np.empty(message.shape, np.float32)
            rows = np.frombuffer(message.data, np.float32).reshape(-1, message.shape[1])
            end = message.first_row + len(rows)
            open_call.rows[message.first_row : end] = rows
            if end < message.shape[0]:
                self._send(NextSlice(message.call_id))
            else:
                open_call.answer.set_result(Rows(open_call.rows, message.num_tokens, message.was_cached))

    def _begin_outage(self) -> None:
        self._receive_soon()
        if self._outage:
            return
        self._outage, self._lost_at, self._reload = "kt-encoder has stopped", time.monotonic(), ReloadProgress()
        for open_call in self._unanswered():
            open_call.num_crashes += open_call.is_sent
            open_call.is_sent = False
            if open_call.num_crashes >= _MAX_CRASHES:
                message = f"kt-encoder stopped {_MAX_CRASHES} times while it worked on this input, so it was given up"
                open_call.answer.set_exception(ApiError(500, message))
        logger.warning("%s; %d open calls wait for its restart", self._outage, len(self._unanswered()))

    def _end_outage(self, ready: EncoderReady) -> None:
        if self.ready is not None:
            self.metrics.record_restart()
        if ready != self.ready:
            self._layouts.clear()
        self.ready, self._outage, self.loading = ready, None, None
        self._send_calls()


def _unavailable(reason: str | None) -> ApiError:
    error = unavailable(str(reason))
    error.retry_after = _RETRY_AFTER_SECONDS
    return error
