"""The routes that start, resume and cancel runs, and the turns that this server is taking."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from fastapi import Response

from gateway.dialects.assistants import lifecycle
from gateway.dialects.assistants.bodies import NewRun, NewThreadAndRun, ToolOutputs
from gateway.dialects.assistants.lifecycle import Notice, find, notice
from gateway.dialects.assistants.objects import RUN, add_messages, add_run, add_thread
from gateway.dialects.assistants.stream import RunStream
from gateway.dialects.assistants.translation import offering_tools
from gateway.dialects.assistants.turn import Turn
from gateway.generation.generator import Generator
from gateway.http.store_routes import Routes, json_response
from gateway.json_encoding import to_json
from gateway.request import Caller, Conversation
from gateway.store.database import Store, Tables
from gateway.store.records import shown

# Queues a run under the lease that it is given. Its last notice is of that run.
Queueing = Callable[[Tables, int], list[Notice]]


class Runs:
    def __init__(self, store: Store, generator: Generator) -> None:
        self._store = store
        self._generator = generator
        self._turns: dict[asyncio.Task[None], Turn] = {}

    def add_routes(self, routes: Routes) -> None:
        routes.add("POST /v1/threads/runs", self._create_with_thread, NewThreadAndRun)
        routes.add("POST /v1/threads/{thread_id}/runs", self._create, NewRun)
        routes.add("POST /v1/threads/{thread_id}/runs/{run_id}/submit_tool_outputs", self._resume, ToolOutputs)
        routes.add("POST /v1/threads/{thread_id}/runs/{run_id}/cancel", self._cancel, None)

    async def _create(self, caller: Caller, new: NewRun, thread_id: str) -> Response:
        return await self._launch(lambda tables, lease: self._queue(tables, thread_id, new, lease), new.stream, caller)

    async def _create_with_thread(self, caller: Caller, new: NewThreadAndRun) -> Response:
        def queue(tables: Tables, lease: int) -> list[Notice]:
            thread = add_thread(tables.records, new.thread)
            return [notice(thread, "created"), *self._queue(tables, thread["id"], new, lease)]

        return await self._launch(queue, new.stream, caller)

    async def _resume(self, caller: Caller, given: ToolOutputs, **ids: str) -> Response:
        def queue(tables: Tables, lease: int) -> list[Notice]:
            return lifecycle.resume(tables.records, find(RUN, tables, **ids), given.tool_outputs, lease)

        return await self._launch(queue, given.stream, caller)

    async def _cancel(self, caller: Caller, **ids: str) -> Response:
        run = await self._store.run(lambda tables: lifecycle.cancel(tables.records, find(RUN, tables, **ids)))
        for turn in self._turns.values():
            turn.note_cancellation(run["id"])
        return json_response(to_json(shown(run)))

    def _queue(self, tables: Tables, thread_id: str, new: NewRun, lease: int) -> list[Notice]:
        lifecycle.require_idle(tables, thread_id)
        add_messages(tables.records, thread_id, new.additional_messages)
        run = add_run(tables.records, thread_id, new, self._generator.model.name, lease)
        offering_tools(Conversation([]), run)  # a `tool_choice` that cannot be met is a 400, and not a failed run
        return [notice(run, "created"), notice(run)]

    async def _launch(self, queue: Queueing, streamed: bool, caller: Caller) -> Response:
        await self._generator.scheduler.wait_until_serving()
        leases = await self._store.run(lambda tables: tables.leases)
        lease = leases.take()
        try:
            notices = await self._store.run(lambda tables: queue(tables, lease))
        except BaseException:
            leases.release(lease)
            raise
        run, stream = notices[-1].record, RunStream(streamed)
        turn = Turn(run, self._store, self._generator, stream, replace(caller, reply_id=run["id"]))
        task = self._store.start_writer(turn.take())
        self._turns[task] = turn
        task.add_done_callback(self._turns.pop)
        task.add_done_callback(lambda _: leases.release(lease))
        stream.announce(notices)
        return stream.response() if streamed else json_response(to_json(shown(run)))
