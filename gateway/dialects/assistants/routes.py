"""The Assistants routes that only read and write the store."""

import contextlib
from functools import partial

from gateway.dialects.assistants.bodies import AssistantBody, NewMessage, NewThread, Tagged
from gateway.dialects.assistants.lifecycle import find, refresh_run, require_idle
from gateway.dialects.assistants.objects import ASSISTANT, MESSAGE, RUN, STEP, THREAD, add_messages, add_thread
from gateway.errors import ApiError
from gateway.generation.model_table import ModelTable
from gateway.http.store_routes import Routes
from gateway.json_encoding import Json
from gateway.store.database import Tables
from gateway.store.paging import Paging
from gateway.store.records import Kind, not_found, shown


class MessagePaging(Paging):
    run_id: str = ""


def add_assistant_routes(routes: Routes, models: ModelTable) -> None:
    assistant, thread = "/v1/assistants/{assistant_id}", "/v1/threads/{thread_id}"
    message, run = f"{thread}/messages/{{message_id}}", f"{thread}/runs/{{run_id}}"
    routes.add_transactions(
        [
            ("POST /v1/assistants", partial(_create_assistant, models), AssistantBody),
            ("GET /v1/assistants", _list_assistants, Paging),
            ("GET /v1/assistants/status", _list_built_assistants, Paging),
            (f"GET {assistant}", partial(_retrieve, ASSISTANT), None),
            (f"POST {assistant}", partial(_modify_assistant, models), AssistantBody),
            (f"DELETE {assistant}", partial(_delete, ASSISTANT), None),
            ("POST /v1/threads", _create_thread, NewThread),
            ("GET /v1/threads", _list_previews, Paging),
            (f"GET {thread}", partial(_retrieve, THREAD), None),
            (f"POST {thread}", partial(_modify, THREAD), Tagged),
            (f"DELETE {thread}", partial(_delete, THREAD), None),
            (f"POST {thread}/messages", _create_message, NewMessage),
            (f"GET {thread}/messages", _list_messages, MessagePaging),
            (f"GET {message}", partial(_retrieve, MESSAGE), None),
            (f"POST {message}", partial(_modify, MESSAGE), Tagged),
            (f"DELETE {message}", partial(_delete, MESSAGE), None),
            (f"GET {thread}/runs", _list_runs, Paging),
            (f"GET {run}", partial(_retrieve, RUN), None),
            (f"POST {run}", partial(_modify, RUN), Tagged),
            (f"GET {run}/steps", _list_steps, Paging),
            (f"GET {run}/steps/{{step_id}}", _retrieve_step, None),
        ]
    )


def _retrieve(kind: Kind, tables: Tables, **ids: str) -> Json:
    return shown(find(kind, tables, **ids))


def _modify(kind: Kind, tables: Tables, changes: Tagged, **ids: str) -> Json:
    return shown(tables.records.update(find(kind, tables, **ids), **changes.model_dump(exclude_unset=True)))


def _delete(kind: Kind, tables: Tables, **ids: str) -> Json:
    record = find(kind, tables, **ids)
    if record.get("status") == "in_progress":
        raise ApiError(400, f"Run {record['run_id']} is writing this message. Cancel it first.", code="run_active")
    return tables.records.delete(record)


def _modify_assistant(models: ModelTable, tables: Tables, changes: AssistantBody, **ids: str) -> Json:
    models.find(changes.model)
    return _modify(ASSISTANT, tables, changes, **ids)


def _create_assistant(models: ModelTable, tables: Tables, new: AssistantBody) -> Json:
    models.find(new.model)  # a wrong name is refused now, and not at the first run
    return tables.records.add(ASSISTANT, new.model_dump() | {"tool_resources": {}})


def _create_thread(tables: Tables, new: NewThread) -> Json:
    return add_thread(tables.records, new)


def _create_message(tables: Tables, new: NewMessage, thread_id: str) -> Json:
    require_idle(tables, thread_id)
    return add_messages(tables.records, thread_id, [new])[0]


def _list_assistants(tables: Tables, paging: Paging) -> Json:
    return tables.records.page(ASSISTANT, paging)


def _list_messages(tables: Tables, paging: MessagePaging, thread_id: str) -> Json:
    refresh_run(tables, thread_id)
    return tables.records.page(MESSAGE, paging, thread_id, paging.run_id or None)


def _list_runs(tables: Tables, paging: Paging, thread_id: str) -> Json:
    refresh_run(tables, thread_id)
    return tables.records.page(RUN, paging, thread_id)


def _list_steps(tables: Tables, paging: Paging, thread_id: str, run_id: str) -> Json:
    find(RUN, tables, thread_id=thread_id, run_id=run_id)
    return tables.records.page(STEP, paging, thread_id, run_id)


def _retrieve_step(tables: Tables, **ids: str) -> Json:
    step = _retrieve(STEP, tables, **ids)
    if step["run_id"] != ids["run_id"]:
        raise not_found("step", step["id"])
    return step


def _list_built_assistants(tables: Tables, paging: Paging) -> list[Json]:
    """KTransformers' own route, whose clients use only the assistants that are completed."""
    return [each | {"build_status": {"status": "completed"}} for each in _list_assistants(tables, paging)["data"]]


def _list_previews(tables: Tables, paging: Paging) -> list[Json]:
    """KTransformers' own route. OpenAI has no list of threads."""
    return [_preview(tables, thread) for thread in tables.records.page(THREAD, paging)["data"]]


def _preview(tables: Tables, thread: Json) -> Json:
    first = tables.records.page(MESSAGE, Paging(limit=1, order="asc"), thread["id"])["data"]
    run, assistant = tables.records.newest(RUN, thread["id"]), None
    with contextlib.suppress(ApiError):  # it may have been deleted
        assistant = tables.records.get(ASSISTANT, run["assistant_id"]) if run else None
    return {"thread": thread, "first_message": first[0] if first else None, "assistant": assistant}
