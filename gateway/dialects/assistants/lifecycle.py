"""How a run changes state. Each function is part of a transaction, and returns what a stream should announce.

    queued ─▶ in_progress ─▶ completed, incomplete or failed
      ▲            └─▶ requires_action ─▶ expired or cancelled
      └─── tool outputs ─────┘

A run that is queued or in progress is cancelled by way of `cancelling`. Only a thread's newest run can be open.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gateway.dialects.assistants.bodies import ToolOutput
from gateway.dialects.assistants.objects import ASSISTANT, MESSAGE, RUN, STEP, THREAD, now, text_part
from gateway.errors import ApiError, bad_field
from gateway.json_encoding import Json
from gateway.store.database import Tables
from gateway.store.records import Kind, Records

_WORKING = ("queued", "in_progress", "cancelling")
_CUT_OFF = {"code": "server_error", "message": "The server stopped, or could not write its store, during this run"}
_WHY_INCOMPLETE = {"incomplete": "max_tokens", "cancelled": "run_cancelled", "failed": "run_failed"}


class Notice(NamedTuple):
    event: str
    record: Json


def notice(record: Json, what: str | None = None) -> Notice:
    return Notice(f"{record['object']}.{what or record['status']}", record)


@dataclass(frozen=True)
class PendingOutput:
    """What the model has written since the run was last queued, and is not stored yet."""

    text: str = ""  # of the message in progress
    calls: Sequence[Json] = ()
    usage: Json | None = None  # known once the model has finished


def refresh_run(tables: Tables, thread_id: str) -> Json | None:
    """Returns the thread's open run, after ending one that has expired or that no server is working on any more.

    Whatever reads a thread does this first. So no server need look for such runs, at its start or by a timer.
    """
    tables.records.get(THREAD, thread_id)
    run = tables.records.newest(RUN, thread_id)
    if run is None or run["status"] not in (*_WORKING, "requires_action"):
        return None
    if run["status"] in _WORKING and not tables.leases.is_held(run["_lease"]):
        end(tables.records, run, "failed", PendingOutput(), last_error=_CUT_OFF)
    elif run["status"] == "requires_action" and time.time() >= run["expires_at"]:
        end(tables.records, run, "expired", PendingOutput())
    else:
        return run
    return None


def find(kind: Kind, tables: Tables, **ids: str) -> Json:
    """By the ids in a route's path."""
    if kind in (ASSISTANT, THREAD):
        return tables.records.get(kind, ids[f"{kind.noun}_id"])
    refresh_run(tables, ids["thread_id"])
    return tables.records.get(kind, ids[f"{kind.noun}_id"], ids["thread_id"])


def require_idle(tables: Tables, thread_id: str) -> None:
    if run := refresh_run(tables, thread_id):
        message = f"Thread {thread_id} already has an active run {run['id']}. Wait for it to end, or cancel it."
        raise ApiError(400, message, code="run_active")


def start(records: Records, run: Json) -> list[Notice]:
    if run["status"] != "queued":
        return []
    return [notice(records.update(run, status="in_progress", started_at=run["started_at"] or now()))]


def cancel(records: Records, run: Json) -> Json:
    if run["status"] in _WORKING:
        return records.update(run, status="cancelling")
    if run["status"] != "requires_action":
        raise ApiError(400, f"Cannot cancel run with status {run['status']!r}", code="run_ended")
    return end(records, run, "cancelled", PendingOutput())[-1].record


def await_outputs(records: Records, run: Json, pending: PendingOutput, patience: int) -> list[Notice]:
    if run["status"] == "cancelling":
        return end(records, run, "cancelled", pending)
    notices = close_message(records, run, "completed", PendingOutput(pending.text))
    for step in _open_steps(records, run, "tool_calls"):
        records.update(step, step_details=_call_details(pending.calls), _usage=pending.usage)
    action = {"type": "submit_tool_outputs", "submit_tool_outputs": {"tool_calls": list(pending.calls)}}
    changes = {"required_action": action, "expires_at": now() + 1 + patience, "_spent": _spent(run, pending)}
    return [*notices, notice(records.update(run, status="requires_action", **changes))]


def resume(records: Records, run: Json, outputs: Sequence[ToolOutput], lease: int) -> list[Notice]:
    if run["status"] != "requires_action":
        raise ApiError(400, f"Runs in status {run['status']!r} do not accept tool outputs", code="run_not_waiting")
    [step] = _open_steps(records, run, "tool_calls")
    calls = step["step_details"]["tool_calls"]
    expected = [call["id"] for call in calls]
    if sorted(output.tool_call_id for output in outputs) != sorted(expected):
        raise bad_field("tool_outputs", f"there must be one output for each of {', '.join(expected)}")
    by_id = {output.tool_call_id: output.output for output in outputs}
    for call in calls:
        call["function"]["output"] = by_id[call["id"]]
    step = records.update(step, status="completed", completed_at=now(), usage=step["_usage"])
    changes = {"required_action": None, "expires_at": None, "_lease": lease, "_turn": run["_turn"] + 1}
    return [notice(step), notice(records.update(run, status="queued", **changes))]


def end(records: Records, run: Json, status: str, pending: PendingOutput, **details: Json) -> list[Notice]:
    """A cancellation that has been acknowledged wins over any other ending."""
    if run["status"] == "cancelling":
        status, details = "cancelled", {}
    notices = close_message(records, run, status, pending)
    for step in _open_steps(records, run, "tool_calls"):
        written = {"step_details": _call_details(pending.calls)} if pending.calls else {}
        notices.append(_end_step(records, step | written, "cancelled" if status == "incomplete" else status, pending))
    is_counted = pending.usage is not None or run["status"] == "requires_action"
    changes: Json = {"status": status, "required_action": None, "usage": _spent(run, pending) if is_counted else None}
    if status != "expired":
        changes |= {"completed_at" if status == "incomplete" else f"{status}_at": now(), "expires_at": None}
    return [*notices, notice(records.update(run, **changes, **details))]


def close_message(records: Records, run: Json, run_status: str, pending: PendingOutput) -> list[Notice]:
    """Ends the message in progress, if there is one, and its step."""
    notices = []
    for step in _open_steps(records, run, "message_creation"):
        message = records.get(MESSAGE, step["step_details"]["message_creation"]["message_id"], run["thread_id"])
        ending: Json = {"status": "completed", "completed_at": now()}
        if reason := _WHY_INCOMPLETE.get(run_status):
            ending = {"status": "incomplete", "incomplete_at": now(), "incomplete_details": {"reason": reason}}
        notices.append(notice(records.update(message, content=[text_part(pending.text)], **ending)))
        notices.append(_end_step(records, step, "completed" if run_status == "incomplete" else run_status, pending))
    return notices


def _end_step(records: Records, step: Json, status: str, pending: PendingOutput) -> Notice:
    return notice(records.update(step, status=status, usage=pending.usage, **{f"{status}_at": now()}))


def _open_steps(records: Records, run: Json, step_type: str) -> list[Json]:
    steps = records.within(run["thread_id"], STEP, run=run["id"])
    return [step for step in steps if step["status"] == "in_progress" and step["type"] == step_type]


def _call_details(calls: Sequence[Json]) -> Json:
    unanswered = [call | {"function": call["function"] | {"output": None}} for call in calls]
    return {"type": "tool_calls", "tool_calls": unanswered}


def _spent(run: Json, pending: PendingOutput) -> Json:
    return {name: count + (pending.usage or {}).get(name, 0) for name, count in run["_spent"].items()}
