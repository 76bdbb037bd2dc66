"""The kinds of stored object, and how each begins. Messages, runs and steps are all kept inside their thread."""

import time
from collections.abc import Sequence

from gateway.dialects.assistants.bodies import Behaviour, NewMessage, NewRun, NewThread
from gateway.dialects.common.schema import text_of
from gateway.errors import bad_field
from gateway.json_encoding import Json
from gateway.limits import MAX_MESSAGES
from gateway.store.records import Kind, Records

ASSISTANT = Kind("assistant", "asst")
THREAD = Kind("thread", "thread")
MESSAGE = Kind("thread.message", "msg")
RUN = Kind("thread.run", "run")
STEP = Kind("thread.run.step", "step")

_INHERITED = set(Behaviour.model_fields) - {"metadata", "model"}
_RUN_OPTIONS = {"metadata", "parallel_tool_calls", "max_prompt_tokens", "max_completion_tokens", "truncation_strategy"}
_ENDINGS = ("cancelled_at", "completed_at", "failed_at", "last_error", "usage")


def now() -> int:
    return int(time.time())


def text_part(text: str) -> Json:
    return {"type": "text", "text": {"value": text, "annotations": []}}


def add_thread(records: Records, new: NewThread) -> Json:
    thread = records.add(THREAD, {"metadata": new.metadata, "tool_resources": {}})
    add_messages(records, thread["id"], new.messages)
    return thread


def add_messages(records: Records, thread_id: str, messages: Sequence[NewMessage]) -> list[Json]:
    if messages and records.count(MESSAGE, thread_id) + len(messages) > MAX_MESSAGES:
        raise bad_field("thread_id", f"a thread may have {MAX_MESSAGES} messages")
    return [
        _add_message(
            records,
            thread_id,
            role=message.role,
            content=[text_part(text_of([part])) for part in message.content],
            metadata=message.metadata,
            status="completed",
            completed_at=now(),
        )
        for message in messages
    ]


def add_run(records: Records, thread_id: str, new: NewRun, model_name: str, lease: int) -> Json:
    assistant = records.get(ASSISTANT, new.assistant_id)
    run = {name: assistant[name] for name in _INHERITED & assistant.keys()}
    run |= new.model_dump(include=_INHERITED & new.model_fields_set | _RUN_OPTIONS)
    run |= dict.fromkeys((*_ENDINGS, "expires_at", "incomplete_details", "required_action", "started_at"))
    run |= {
        "assistant_id": assistant["id"],
        "thread_id": thread_id,
        "status": "queued",
        "model": model_name,
        "instructions": "\n\n".join(filter(None, [run["instructions"], new.additional_instructions])),
        "tool_choice": new.tool_choice.model_dump() if new.tool_choice.type == "function" else new.tool_choice.type,
        "_lease": lease,
        "_turn": 0,  # counts the times that the run has been given tool outputs
        "_spent": {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0},
    }
    return records.add(RUN, run, thread_id)


def add_reply(records: Records, run: Json, reasoning: str) -> Json:
    """An empty message, for the run to write."""
    return _add_message(records, run["thread_id"], role="assistant", content=[], **_made_by(run, reasoning))


def add_step(records: Records, run: Json, details: Json, reasoning: str = "") -> Json:
    step = {"type": details["type"], "step_details": details, "thread_id": run["thread_id"], "metadata": {}}
    step |= dict.fromkeys((*_ENDINGS, "expired_at")) | _made_by(run, reasoning)
    return records.add(STEP, step, run["thread_id"])


def _made_by(run: Json, reasoning: str) -> Json:
    """The dialect has no place for reasoning, but some templates give it back to the model."""
    hidden = {"_turn": run["_turn"], "_reasoning": reasoning}
    return {"assistant_id": run["assistant_id"], "run_id": run["id"], "status": "in_progress", **hidden}


def _add_message(records: Records, thread_id: str, **fields: object) -> Json:
    blank = dict.fromkeys(("assistant_id", "run_id", "completed_at", "incomplete_at", "incomplete_details"))
    return records.add(MESSAGE, {"thread_id": thread_id, "attachments": [], "metadata": {}} | blank | fields, thread_id)
