"""The routes that start, resume and cancel runs, and the turns that this server is taking."""

import asyncio
import functools
from collections.abc import Callable
from dataclasses import replace

from fastapi import Response

from gateway.dialects.assistants import lifecycle
from gateway.dialects.assistants.bodies import NewRun, NewThreadAndRun, ToolOutputs
from gateway.dialects.assistants.lifecycle import Notice, find, notice
from gateway.dialects.assistants.objects import ASSISTANT, RUN, add_messages, add_run, add_thread
from gateway.dialects.assistants.stream import RunStream
from gateway.dialects.assistants.translation import offering_tools
from gateway.dialects.assistants.turn import Turn
from gateway.generation.model_table import ModelEntry, ModelTable
from gateway.http.store_routes import Routes, json_response
from gateway.json_encoding import Json, to_json
from gateway.request import Caller, Conversation
from gateway.store.database import Store, Tables
from gateway.store.records import shown

# Queues a run under the lease that it is given. Its last notice is of that run.
Queueing = Callable[[Tables, int], list[Notice]]


class Runs:
    def __init__(self, store: Store, models: ModelTable) -> None:
        self._store = store
        self._models = models
        self._turns: dict[asyncio.Task[None], Turn] = {}

    def add_routes(self, routes: Routes) -> None:
        routes.add("POST /v1/threads/runs", self._create_with_thread, NewThreadAndRun)
        routes.add("POST /v1/threads/{thread_id}/runs", self._create, NewRun)
        routes.add("POST /v1/threads/{thread_id}/runs/{run_id}/submit_tool_outputs", self._resume, ToolOutputs)
        routes.add("POST /v1/threads/{thread_id}/runs/{run_id}/cancel", self._cancel, None)

    async def _create(self, caller: Caller, new: NewRun, thread_id: str) -> Response:
        entry = await self._model_of(new, caller)
        queue = functools.partial(_queue, thread_id=thread_id, new=new, model_name=entry.name)
        return await self._launch(entry, queue, new.stream, caller)

    async def _create_with_thread(self, caller: Caller, new: NewThreadAndRun) -> Response:
        entry = await self._model_of(new, caller)

        def queue(tables: Tables, lease: int) -> list[Notice]:
            thread = add_thread(tables.records, new.thread)
            return [notice(thread, "created"), *_queue(tables, lease, thread["id"], new, entry.name)]

        return await self._launch(entry, queue, new.stream, caller)

    async def _resume(self, caller: Caller, given: ToolOutputs, **ids: str) -> Response:
        def queue(tables: Tables, lease: int) -> list[Notice]:
            return lifecycle.resume(tables.records, find(RUN, tables, **ids), given.tool_outputs, lease)

        name = await self._store.run(lambda tables: find(RUN, tables, **ids)["model"], caller.key_name)
        return await self._launch(self._models.find(name), queue, given.stream, caller)

    async def _cancel(self, caller: Caller, **ids: str) -> Response:
        def cancel(tables: Tables) -> Json:
            return lifecycle.cancel(tables.records, find(RUN, tables, **ids))

        run = await self._store.run(cancel, caller.key_name)
        for turn in self._turns.values():
            turn.note_cancellation(run["id"])
        return json_response(to_json(shown(run)))

    async def _model_of(self, new: NewRun, caller: Caller) -> ModelEntry:
        """A run's own `model` comes before its assistant's."""
        if new.model or len(self._models) == 1:
            return self._models.find(new.model)
        assistant = await self._store.run(
            lambda tables: tables.records.get(ASSISTANT, new.assistant_id), caller.key_name
        )
        return self._models.find(assistant["model"])

    async def _launch(self, entry: ModelEntry, queue: Queueing, streamed: bool, caller: Caller) -> Response:
        generator, _ = await entry.wait_until_serving()
        caller = self._models.logged(caller, entry.name)
        leases = await self._store.run(lambda tables: tables.leases)
        lease = leases.take()
        try:
            notices = await self._store.run(lambda tables: queue(tables, lease), caller.key_name)
        except BaseException:
            leases.release(lease)
            raise
        run, stream = notices[-1].record, RunStream(streamed)
        turn = Turn(run, self._store, generator, stream, replace(caller, reply_id=run["id"]))
        task = self._store.start_writer(turn.take())
        self._turns[task] = turn
        task.add_done_callback(self._turns.pop)
        task.add_done_callback(lambda _: leases.release(lease))
        stream.announce(notices)
        return stream.response() if streamed else json_response(to_json(shown(run)))


def _queue(tables: Tables, lease: int, thread_id: str, new: NewRun, model_name: str) -> list[Notice]:
    lifecycle.require_idle(tables, thread_id)
    add_messages(tables.records, thread_id, new.additional_messages)
    run = add_run(tables.records, thread_id, new, model_name, lease)
    offering_tools(Conversation([]), run)  # a `tool_choice` that cannot be met is a 400, and not a failed run
    return [notice(run, "created"), notice(run)]
