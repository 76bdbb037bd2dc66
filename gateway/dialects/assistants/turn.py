"""One turn of the model in a run: from `queued` until the run ends or waits for tool outputs."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from gateway.dialects.assistants import lifecycle
from gateway.dialects.assistants.lifecycle import Notice, PendingOutput, notice
from gateway.dialects.assistants.objects import MESSAGE, RUN, STEP, add_reply, add_step
from gateway.dialects.assistants.stream import RunStream
from gateway.dialects.assistants.translation import to_request
from gateway.dialects.openai.reply import error_body
from gateway.errors import ApiError, internal_failure
from gateway.events import CallArguments, CallStart, Choice, Event, Text, Usage
from gateway.generation.generator import Generator
from gateway.generation.preparation import prepare_off_loop
from gateway.generation.sharing import client_of
from gateway.json_encoding import Json, to_json
from gateway.observability.request_log import log_refusal
from gateway.request import Caller
from gateway.store.database import Result, Store, Tables
from gateway.store.records import Records
from gateway.threads import off_loop

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 1  # between looks for a cancellation that another server took, or for the thread's deletion
_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}

Change = Callable[[Records, Json], list[Notice]]  # given the run as it is stored


class Turn:
    """Each change is stored before it is announced. Text is stored when its message ends."""

    def __init__(self, run: Json, store: Store, generator: Generator, stream: RunStream, caller: Caller) -> None:
        self._run = run
        self._store = store
        self._generator = generator
        self._stream = stream
        self._caller = caller
        self._choice = Choice()
        self._usage: Json | None = None
        self._message_id = self._calls_id = ""  # of the message and the step that deltas go to
        self._text: list[str] = []  # of that message, which reasoning may interrupt
        self._stored_reasoning_length = 0
        self._cancelled = asyncio.Event()

    def note_cancellation(self, run_id: str) -> None:
        if run_id == self._run["id"]:
            self._cancelled.set()

    async def take(self) -> None:
        try:
            await self._change(await self._outcome())
        except ApiError as error:  # the thread is gone or the store has failed, so only the stream can be told
            self._stream.send("error", error_body(error))
        finally:
            self._stream.close()

    async def _outcome(self) -> Change:
        writing, watching = asyncio.create_task(self._write()), asyncio.create_task(self._until_cancelled())
        try:
            await asyncio.wait((writing, watching), return_when=asyncio.FIRST_COMPLETED)
        finally:
            writing.cancel()
            watching.cancel()
        await asyncio.wait([writing])
        if writing.cancelled():
            return self._cancellation
        error = writing.exception()
        if error is None:
            return writing.result()
        if not isinstance(error, ApiError):
            logger.error("run %s failed", self._run["id"], exc_info=error)
            error = internal_failure()
        cause = {"code": _ERROR_CODES.get(error.status, "server_error"), "message": error.message}
        return self._ending("failed", last_error=cause)

    async def _until_cancelled(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._cancelled.wait(), _LOOK_SECONDS)
            try:
                if (await self._transact(lambda tables: self._stored(tables.records)))["status"] == "cancelling":
                    return
            except ApiError as error:
                if error.status == 404 or self._cancelled.is_set():
                    return

    async def _write(self) -> Change:
        await self._change(lifecycle.start)
        thread, size = await self._transact(self._read_thread)
        try:
            serving = await self._generator.scheduler.wait_until_serving()
            request = await off_loop(size, lambda: to_request(self._run, thread))
            jobs = await prepare_off_loop(
                request, size, self._generator.model, serving, client_of(request, self._caller)
            )
        except ApiError as error:
            log_refusal(self._caller, error)
            raise
        if limit := self._spent_limit(len(jobs[0].submit.prompt)):
            self._usage = {}
            return self._ending("incomplete", incomplete_details={"reason": limit})
        with self._generator.generating(request, jobs, self._caller) as events:
            async for event in events:
                await self._note(event)
        if self._choice.reason == "length":
            return self._ending("incomplete", incomplete_details={"reason": "max_completion_tokens"})
        if self._calls_id:
            patience = self._generator.scheduler.settings.tool_output_timeout
            return lambda records, run: lifecycle.await_outputs(records, run, self._pending(), patience)
        if not self._message_id:  # clients take the thread's newest message for the reply
            await self._open_message()
        return self._ending("completed")

    def _read_thread(self, tables: Tables) -> tuple[list[Json], int]:
        """Its messages and steps, and their size with the run's, in bytes."""
        thread = tables.records.within(self._run["thread_id"], MESSAGE, STEP)
        return thread, sum(len(to_json(record)) for record in (self._run, *thread))

    def _spent_limit(self, num_prompt_tokens: int) -> str | None:
        """The limit that leaves no room for this turn. Both count over all of a run's turns."""
        for name, least in (("prompt_tokens", num_prompt_tokens), ("completion_tokens", 1)):
            if (limit := self._run[f"max_{name}"]) is not None and self._run["_spent"][name] + least > limit:
                return f"max_{name}"
        return None

    async def _note(self, event: Event) -> None:
        if isinstance(event, Usage):
            self._usage = {"prompt_tokens": event.prompt_tokens, "completion_tokens": event.completion_tokens}
            self._usage["total_tokens"] = event.prompt_tokens + event.completion_tokens
            return
        self._choice.add(event)
        if isinstance(event, Text) and event.text:
            self._text.append(event.text)
            if not self._message_id:
                await self._open_message()
            part = {"index": 0, "type": "text", "text": {"value": event.text, "annotations": []}}
            self._send_delta(MESSAGE.name, self._message_id, content=[part])
        elif isinstance(event, CallStart):
            await self._begin_call()
            self._send_call(event.index, {"name": event.name, "arguments": "", "output": None}, id=event.id)
        elif isinstance(event, CallArguments):
            self._send_call(event.index, {"arguments": event.text})

    async def _open_message(self) -> None:
        reasoning = self._unstored_reasoning()

        def open_message(records: Records, run: Json) -> list[Notice]:
            message = add_reply(records, run, reasoning)
            step = add_step(
                records, run, {"type": "message_creation", "message_creation": {"message_id": message["id"]}}
            )
            return [notice(step, "created"), notice(step), notice(message, "created"), notice(message)]

        self._message_id = (await self._change(open_message))["id"]

    async def _begin_call(self) -> None:
        if self._message_id:
            await self._change(lambda records, run: lifecycle.close_message(records, run, "completed", self._pending()))
            self._message_id, self._text = "", []
        if not self._calls_id:
            reasoning = self._unstored_reasoning()

            def open_step(records: Records, run: Json) -> list[Notice]:
                step = add_step(records, run, {"type": "tool_calls", "tool_calls": []}, reasoning)
                return [notice(step, "created"), notice(step)]

            self._calls_id = (await self._change(open_step))["id"]

    def _unstored_reasoning(self) -> str:
        reasoning = self._choice.reasoning[self._stored_reasoning_length :]
        self._stored_reasoning_length += len(reasoning)
        return reasoning

    def _send_call(self, index: int, function: Json, **fields: str) -> None:
        call = {"index": index, **fields, "type": "function", "function": function}
        self._send_delta(STEP.name, self._calls_id, step_details={"type": "tool_calls", "tool_calls": [call]})

    def _send_delta(self, kind: str, record_id: str, **delta: object) -> None:
        self._stream.send(f"{kind}.delta", {"id": record_id, "object": f"{kind}.delta", "delta": delta})

    def _pending(self) -> PendingOutput:
        calls = [
            {"id": call.call_id, "type": "function", "function": {"name": call.name, "arguments": call.text}}
            for call in self._choice.calls
        ]
        return PendingOutput("".join(self._text), calls, self._usage)

    def _ending(self, status: str, **details: Json) -> Change:
        return lambda records, run: lifecycle.end(records, run, status, self._pending(), **details)

    def _cancellation(self, records: Records, run: Json) -> list[Notice]:
        return [notice(run), *lifecycle.end(records, run, "cancelled", self._pending())]

    async def _transact(self, transaction: Callable[[Tables], Result]) -> Result:
        return await self._store.run(transaction, self._caller.key_name)

    def _stored(self, records: Records) -> Json:
        return records.get(RUN, self._run["id"], self._run["thread_id"])

    async def _change(self, change: Change) -> Json:
        """Returns the last object that changed."""
        notices = await self._transact(lambda tables: change(tables.records, self._stored(tables.records)))
        self._stream.announce(notices)
        return notices[-1].record if notices else {}
