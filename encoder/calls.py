"""Carries calls from the gateways to the service, and their answers back."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch

from encoder.interface import InputError
from encoder.service import Computed, Service
from ktcore import notify
from ktcore.encoder_messages import (
    Call,
    CallFailed,
    CancelCall,
    Described,
    EncoderReady,
    ImageLayout,
    NextSlice,
    RowSlice,
    StillWorking,
)
from ktcore.errors import UserError
from ktcore.link import Listener, PeerJoined
from ktcore.messages import Message

logger = logging.getLogger(__name__)

_SLICE_BYTES = 2**21


@dataclass
class _OpenCall:
    task: asyncio.Task[None]
    may_send: asyncio.Event  # its next slice


class CallServer:
    """Owns a task for each open call. The task ends with the call's answer, or when its gateway cancels or leaves."""

    def __init__(self, service: Service, listener: Listener, ready: EncoderReady) -> None:
        self._service = service
        self._listener = listener
        self._ready = ready
        self._calls: dict[tuple[bytes, int], _OpenCall] = {}
        self._fault: Exception | None = None
        self._is_listening = False

    async def run(self, check: Callable[[], None]) -> None:
        """Never returns. `check` is called at each heartbeat."""
        loop, descriptor = asyncio.get_running_loop(), self._listener.sockets[0].fileno()
        loop.add_reader(descriptor, self._receive)
        self._is_listening = True
        try:
            while self._fault is None:
                self._receive()
                check()
                if self._service.has_advanced():
                    notify.alive()
                for peer in {peer for peer, _ in self._calls}:
                    self._send(peer, StillWorking())
                await asyncio.sleep(notify.HEARTBEAT_SECONDS)
            raise self._fault
        finally:
            self._is_listening = False
            loop.remove_reader(descriptor)
            for call in self._calls.values():
                call.task.cancel()

    def _receive(self) -> None:
        for peer, message in self._listener.receive() if self._is_listening else ():
            match message:
                case PeerJoined():
                    self._send(peer, self._ready)
                case Call():
                    self._open(peer, message)
                case NextSlice(call_id) if call := self._calls.get((peer, call_id)):
                    call.may_send.set()
                case CancelCall(call_id) if call := self._calls.get((peer, call_id)):
                    call.task.cancel()

    def _send(self, peer: bytes, message: Message) -> None:
        # ZeroMQ's descriptor signals only changes, and sending can swallow such a signal.
        asyncio.get_running_loop().call_soon(self._receive)
        if not self._listener.send(peer, message):
            for (caller, _), call in self._calls.items():
                if caller == peer:
                    call.task.cancel()

    def _open(self, peer: bytes, call: Call) -> None:
        may_send = asyncio.Event()
        task = asyncio.create_task(self._answer(peer, call, may_send))
        self._calls[peer, call.call_id] = _OpenCall(task, may_send)
        task.add_done_callback(lambda _: self._calls.pop((peer, call.call_id), None))

    async def _answer(self, peer: bytes, call: Call, may_send: asyncio.Event) -> None:
        try:
            answer = await self._service.answer(call)
        except torch.AcceleratorError as error:
            self._fault = error  # CUDA stays broken for this process, and the gateway asks the next one
        except Exception as error:
            self._send(peer, _failure(call, error))
        else:
            if isinstance(answer, ImageLayout):
                self._send(peer, Described(call.call_id, answer))
            else:
                await self._send_rows(peer, call.call_id, answer, may_send)

    async def _send_rows(self, peer: bytes, call_id: int, answer: Computed, may_send: asyncio.Event) -> None:
        num_rows, width = answer.rows.shape
        count = max(1, _SLICE_BYTES // (width * answer.rows.itemsize))
        for first in range(0, max(1, num_rows), count):
            if first:
                await may_send.wait()
                may_send.clear()
            data = answer.rows[first : first + count].tobytes()
            self._send(peer, RowSlice(call_id, (num_rows, width), first, data, answer.num_tokens, answer.was_cached))


def _failure(call: Call, error: Exception) -> CallFailed:
    if isinstance(error, InputError):
        return CallFailed(call.call_id, str(error), True, error.param, error.code)
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        error = UserError("it ran out of memory; send a smaller input, or start the server with --encoder-device cpu")
    is_explained = isinstance(error, UserError)
    logger.error("%s could not %s: %s", call.model, call.task.kind, error, exc_info=None if is_explained else error)
    return CallFailed(call.call_id, f"kt-encoder failed: {error if is_explained else 'its log has the cause'}", False)
