"""Recast a conversation so that all of it reaches the prompt through a template whose capabilities are known.

What a message becomes depends only on the messages before it and on its neighbours of the same turn. So a longer
conversation starts with the same text, and its prefix stays cached.
"""

import itertools
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gateway.chat.formats import TAGGED_RESULTS, CallFormat, PastCall, ResultForm, fill
from gateway.chat.prompt.efforts import EFFORTS
from gateway.chat.prompt.past_calls import with_past_calls
from gateway.request import Message, Tool

Entry = dict[str, Any]  # a message, as templates take it


@dataclass(frozen=True)
class SystemTurn:
    """A family's system turn. The template renders another role in its place, and that turn is then exchanged."""

    opening: str
    header: str
    stand_in: str  # a role that changes nothing about how other messages are rendered


@dataclass(frozen=True)
class TemplateCaps:
    """What a chat template can render by itself, as probing.py found it. The defaults need no help."""

    calls: CallFormat
    end_of_turn: str = ""
    needs_parts: bool = False  # it reads a message's content only as a list of parts
    image_roles: Sequence[str] = ()  # those in which it shows a part that is an image
    takes_system: bool = True  # at the start, where it stays
    takes_late_system: bool = True
    system_turn: SystemTurn | None = None
    takes_developer: bool = True
    takes_late_developer: bool = True
    must_alternate: bool = False
    needs_user: bool = False
    takes_tools: bool = True
    moves_tools: bool = False  # to the last user message
    hidden_traits: Sequence[str] = ()  # of a tool's schema, as hidden_schemas.py names them
    call_instruction: str = ""  # what the template says about calls only if there is no system message
    arguments_as: Literal["text", "object"] = "text"
    takes_stray_results: bool = True  # whose calls the client has left out
    results: ResultForm | None = None  # set if past calls and results must be written for the template
    efforts: Sequence[str] = EFFORTS
    # With thinking off, some templates put an empty thought before a reply, and leave it out of the same turn later.
    dropped_empty_thought: str = ""
    leaves_closing_mark: bool = False  # of that thought, in the later prompt
    thinks_by_default: bool = True


class TemplateInput:
    """Messages for the template. Text that it must not touch stands in them as keys, which `complete` replaces."""

    def __init__(
        self,
        caps: TemplateCaps,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        continues_last: bool = False,
        thinking: bool | None = None,
    ) -> None:
        self._caps = caps
        self._prefix = f"kt{secrets.token_hex(8)}x"
        self._reserved: list[str] = []
        self._system_turns: set[str] = set()
        self._last_key = ""
        self._empty_thoughts: dict[str, bool] = {}  # by key: whether text follows it in its entry
        self._names_called: dict[str, str] = {}  # by the call's id
        self._keeps_empty = bool(caps.dropped_empty_thought) and not (
            caps.thinks_by_default if thinking is None else thinking
        )
        entries = self._with_instructions([self._entry(*each) for each in with_past_calls(messages, caps.calls)], tools)
        if caps.results:
            entries = list(self._with_results(entries, caps.results))
        elif not caps.takes_stray_results:
            entries = list(self._without_stray_results(entries))
        if caps.must_alternate:
            entries = _alternating(entries)
        if caps.needs_user and all(entry["role"] != "user" for entry in entries):
            entries.insert(len(_leading(entries)), {"role": "user", "content": ""})
        self.entries = entries
        if self._keeps_empty:
            self._keep_empty_thoughts(entries[: len(entries) - continues_last])
        if continues_last or (entries and entries[-1].get("is_unfinished")):
            self._last_key = entries[-1]["content"] = self._reserve(entries[-1]["content"])

    @property
    def ends_within_turn(self) -> bool:
        """The model goes on from the last entry, so the template is not to open a turn for it."""
        return bool(self._last_key)

    def complete(self, rendered: str) -> str:
        """The prompt, from what the template made of the entries."""
        if not self._reserved:
            return rendered
        if self._last_key:
            rendered = rendered[: rendered.index(self._last_key) + len(self._last_key)]
        return self._expanded(rendered)

    def _expanded(self, text: str) -> str:
        pieces = re.split(rf"({self._prefix}\d+x)", text)
        for index in range(1, len(pieces), 2):
            key = pieces[index]
            pieces[index] = self._expanded(self._reserved[int(key[len(self._prefix) : -1])])
            if key in self._system_turns and (turn := self._caps.system_turn):
                pieces[index - 1] = pieces[index - 1].rpartition(turn.opening)[0] + turn.opening + turn.header
            elif key in self._empty_thoughts and self._caps.leaves_closing_mark:
                pieces[index - 1] = pieces[index - 1].removesuffix(self._caps.calls.thought.closing)
            elif key in self._empty_thoughts:
                if pieces[index - 1].rstrip().endswith(self._caps.calls.thought.closing):
                    pieces[index] = ""  # the template has written this turn's thought
                if not self._empty_thoughts[key]:  # it took the key for text, and set the calls apart from it
                    pieces[index + 1] = pieces[index + 1].lstrip("\n")
        return "".join(pieces)

    def _keep_empty_thoughts(self, entries: list[Entry]) -> None:
        """Each of the model's turns then stays as it was when the model wrote it, and stays cached."""
        for entry in entries:
            text = entry["content"].lstrip()
            is_own_turn = entry["role"] == "assistant" and text not in self._system_turns
            if is_own_turn and not text.startswith(self._caps.calls.thought.opening):
                key = self._reserve(self._caps.dropped_empty_thought)
                self._empty_thoughts[key] = bool(text)
                entry["content"] = key + text

    def _reserve(self, text: str) -> str:
        self._reserved.append(text)
        return f"{self._prefix}{len(self._reserved) - 1}x"

    def _entry(self, message: Message, calls: list[PastCall]) -> Entry:
        entry: Entry = {"role": message.role, "content": self._content(message)}
        given = {"name": message.name, "reasoning_content": message.reasoning, "tool_call_id": message.tool_call_id}
        entry |= {key: value for key, value in given.items() if value}
        self._names_called |= {call.id: call.name for call in calls}
        if message.role == "tool" and self._caps.results:
            entry["called"] = self._names_called.get(message.tool_call_id or "", message.name or "unknown")
        if calls and self._caps.results:
            form = self._caps.calls
            gap = "\n" if message.content and form.separator and not form.opening else ""
            entry["content"] += gap + self._reserve(form.write(calls))
        elif calls:
            as_text = self._caps.arguments_as == "text"
            entry["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.as_json if as_text else call.arguments},
                }
                for call in calls
            ]
        return entry

    def _content(self, message: Message) -> str:
        """Templates drop what precedes a thought's closing mark, even where an answer only mentions the mark."""
        marks, text = self._caps.calls.thought, message.content
        if message.role != "assistant" or marks.closing not in text:
            return text
        thought = ""
        if text.lstrip().startswith(marks.opening):  # some clients send it back this way
            thought, closing, text = text.partition(marks.closing)
            thought += closing
        return thought + text.replace(marks.closing, self._reserve(marks.closing))

    def _with_instructions(self, entries: list[Entry], tools: Sequence[Tool]) -> list[Entry]:
        caps = self._caps
        leading = _leading(entries)
        later = entries[len(leading) :]
        if not caps.takes_developer:
            leading = [entry | {"role": "system"} for entry in leading]
        takes_more = all(self._takes_late(entry["role"]) for entry in leading[1:])
        if not takes_more or (leading and not caps.takes_system):
            leading = [_joined(leading)]
        if tools and (addition := self._about_tools(tools, has_system=bool(leading))):
            leading[:1] = [_joined([*leading[:1], {"role": "system", "content": addition}])]
        later = [self._late(entry) for entry in later]
        if leading and not caps.takes_system:
            num_joined = 1 if later and later[0]["role"] == "user" else 0
            return [_joined([*leading, *later[:num_joined]]) | {"role": "user"}, *later[num_joined:]]
        return leading + later

    def _about_tools(self, tools: Sequence[Tool], has_system: bool) -> str:
        if not self._caps.takes_tools:
            return self._caps.calls.describe(tools)
        return self._caps.call_instruction if has_system else ""

    def _takes_late(self, role: str) -> bool:
        return {"system": self._caps.takes_late_system, "developer": self._caps.takes_late_developer}.get(role, True)

    def _late(self, entry: Entry) -> Entry:
        if self._takes_late(entry["role"]):
            return entry
        if self._caps.takes_late_system:
            return entry | {"role": "system"}
        if turn := self._caps.system_turn:
            key = self._reserve(entry["content"])
            self._system_turns.add(key)
            return {"role": turn.stand_in, "content": key}
        return {"role": "user", "content": entry["content"]}

    def _with_results(self, entries: list[Entry], form: ResultForm) -> Iterator[Entry]:
        if form.role != "assistant":
            for is_result, run in itertools.groupby(entries, lambda entry: entry["role"] == "tool"):
                alike = list(run)
                yield from self._results(alike, form) if is_result else alike
            return
        if form.is_within_turn and not self._keeps_empty:
            self._show_thoughts(entries)
        for is_models, run in itertools.groupby(entries, lambda entry: entry["role"] in ("assistant", "tool")):
            turn = list(run)
            has_results = is_models and any(entry["role"] == "tool" for entry in turn)
            yield from [self._as_one_turn(turn, form)] if has_results else turn

    def _show_thoughts(self, entries: list[Entry]) -> None:
        """Those that led to calls, since the last user message."""
        marks = self._caps.calls.thought
        task = itertools.takewhile(lambda entry: entry["role"] != "user", reversed(entries))
        for later, entry in itertools.pairwise(task):
            if later["role"] == "tool" and entry.get("reasoning_content"):
                entry["content"] = marks.begun(entry["reasoning_content"]) + marks.ending + entry["content"]

    def _without_stray_results(self, entries: list[Entry]) -> Iterator[Entry]:
        follows_calls = False
        for entry in entries:
            if entry["role"] == "assistant":
                follows_calls = "tool_calls" in entry
            yield from (
                self._results([entry], TAGGED_RESULTS) if entry["role"] == "tool" and not follows_calls else [entry]
            )

    def _results(self, results: list[Entry], form: ResultForm) -> list[Entry]:
        texts = [
            fill(form.result, id=each.get("tool_call_id", ""), name=each.get("called", ""), content=each["content"])
            for each in results
        ]
        if form.separator is not None:
            texts = [form.opening + form.separator.join(texts) + form.closing]
        return [{"role": form.role, "content": text} | ({"name": form.name} if form.name else {}) for text in texts]

    def _as_one_turn(self, turn: list[Entry], form: ResultForm) -> Entry:
        """The template opens the model's turn and ends it. All that comes between is written here."""
        text: list[str] = []
        end = "" if form.is_within_turn else self._caps.end_of_turn
        for is_result, run in itertools.groupby(turn, lambda entry: entry["role"] == "tool"):
            if is_result:
                text += [end if text else "", self._results(list(run), form)[0]["content"]]
            else:
                text.append(end.join(entry["content"] for entry in run))
        return {"role": "assistant", "content": self._reserve("".join(text)), "is_unfinished": is_result}


def _leading(entries: list[Entry]) -> list[Entry]:
    return list(itertools.takewhile(lambda entry: entry["role"] in ("system", "developer"), entries))


def _joined(entries: list[Entry]) -> Entry:
    return entries[0] | {"content": "\n\n".join(entry["content"] for entry in entries if entry["content"])}


def _alternating(entries: list[Entry]) -> list[Entry]:
    merged = []
    for role, run in itertools.groupby(entries, lambda entry: entry["role"]):
        same = list(run)
        can_join = role in ("user", "assistant") and not any("tool_calls" in entry for entry in same)
        merged += [same[-1] | {"content": _joined(same)["content"]}] if can_join else same
    first = len(_leading(merged))
    if first < len(merged) and merged[first]["role"] != "user":
        merged.insert(first, {"role": "user", "content": ""})
    return merged
