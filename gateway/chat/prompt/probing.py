"""Find out what a template drops, moves or refuses, by rendering sample conversations."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from gateway.chat.formats import HARMONY, HERMES, TAGGED_RESULTS, detect_format
from gateway.chat.prompt.efforts import HARMONY_EFFORTS, probe_efforts
from gateway.chat.prompt.harmony import REMEDY
from gateway.chat.prompt.hidden_schemas import SHOWN, TRAIT_SAMPLES
from gateway.chat.prompt.history import SystemTurn, TemplateCaps
from gateway.chat.prompt.images import ImageKeys
from gateway.chat.prompt.past_calls import with_past_calls
from gateway.request import Image, Message, Tool, ToolCall

THINKING_SWITCHES = ("enable_thinking", "thinking")
_ON, _OFF = (dict.fromkeys(THINKING_SWITCHES, is_on) for is_on in (True, False))
_SYSTEM_TURNS = (
    SystemTurn("<|im_start|>", "system\n", stand_in="assistant"),
    SystemTurn("]~b]", "developer\n", stand_in="assistant"),  # MiniMax-M3 keeps its system turn for its own identity
    SystemTurn("]~b]", "system\n", stand_in="assistant"),
)
_TOOL = Tool("probe_tool", "Probes.", {"type": "object", "properties": {"probe_key": {"type": "string"}}})
_SYSTEM, _LATE_SYSTEM = Message("system", "probe-rules"), Message("system", "probe-note")
_DEVELOPER = Message("developer", "probe-advice")
_ASK, _ASK_AGAIN = Message("user", "probe-question"), Message("user", "probe-more")
_ANSWER = Message("assistant", "probe-answer")
_CALLS = [ToolCall(f"probe000{n}", _TOOL.name, f'{{"probe_key": "value-{n}", "count": {n}}}') for n in range(4)]
_RESULTS = [Message("tool", f"probe-result-{n}", tool_call_id=call.id) for n, call in enumerate(_CALLS)]
_AGENT_LOOP = [
    *(_ASK, Message("assistant", "probe-remark", tool_calls=_CALLS[:2]), *_RESULTS[:2]),
    *(Message("assistant", tool_calls=_CALLS[2:3]), _RESULTS[2], _ANSWER),
    *(_ASK_AGAIN, Message("assistant", tool_calls=_CALLS[3:]), _RESULTS[3], Message("user", "probe-interruption")),
]


class Render(Protocol):
    def __call__(
        self,
        caps: TemplateCaps,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        options: Mapping[str, Any],
        /,
        *,
        image_keys: ImageKeys | None = None,
    ) -> str: ...


def probe(source: str, end_of_turn: str, render: Render, placeholder: str = "") -> TemplateCaps:
    """`placeholder` is the token that stands for an image, if the model reads them."""
    known = detect_format(source)
    if known is HARMONY:
        return TemplateCaps(HARMONY, efforts=HARMONY_EFFORTS)
    prober = _Prober(render, TemplateCaps(known or HERMES, end_of_turn))
    prober.probe_parts()
    prober.probe_roles()
    if known:
        prober.probe_tools()
        prober.probe_hidden_traits()
    else:  # whatever the template would tell the model about calls, they could not be read
        prober.caps = replace(prober.caps, takes_tools=False)
    prober.probe_past_calls(may_be_native=known is not None)
    prober.probe_stray_results()
    prober.probe_efforts(source)
    prober.probe_empty_thought()
    if placeholder:
        prober.probe_images(placeholder)
    return prober.caps


def remedies(caps: TemplateCaps) -> Iterator[str]:
    """What is done for the template, in words for the log."""
    if caps.calls is HARMONY:
        yield REMEDY
    if caps.needs_parts:
        yield "a message's text is given as a list of parts"
    if not caps.takes_system:
        yield "the system prompt leads the first user message"
    if not caps.takes_late_system:
        yield f"later system messages stay in place, as {'system' if caps.system_turn else 'user'} turns"
    if not (caps.takes_developer and caps.takes_late_developer):
        yield "developer messages count as system messages"
    if caps.must_alternate:
        yield "neighbouring messages of one role are joined"
    if not caps.takes_tools:
        yield "tools are listed in the system prompt"
    if caps.moves_tools:
        yield "tools stay before the first user message"
    if caps.hidden_traits:
        yield f"a tool's description gets its schema if that has {' or '.join(caps.hidden_traits)}"
    if caps.call_instruction:
        yield "its instruction for calls is added to a request's own system prompt"
    if caps.results:
        yield "past calls and their results are written out for it"
    if not caps.takes_stray_results:
        yield "a result without its call is a user turn"
    if caps.dropped_empty_thought:
        yield "with thinking off, past turns keep their empty thoughts"


class _Prober:
    def __init__(self, render: Render, caps: TemplateCaps) -> None:
        self._render = render
        self.caps = caps

    def probe_parts(self) -> None:
        if not self._shows([_ASK]):
            self.caps = replace(self.caps, needs_parts=True)
            prints_the_list = repr(_ASK.content) in self._prompt([_ASK])
            self.caps = replace(self.caps, needs_parts=self._shows([_ASK]) and not prints_the_list)

    def probe_roles(self) -> None:
        if not self._shows([_ASK, _ANSWER, _ASK_AGAIN]):
            return  # it is no template for conversations, and nothing done here would make it one
        self.caps = replace(
            self.caps,
            takes_system=self._shows([_SYSTEM, _ASK, _ANSWER, _ASK_AGAIN]),
            takes_late_system=self._shows([_SYSTEM, _ASK, _ANSWER, _LATE_SYSTEM, _ASK_AGAIN]),
            takes_developer=self._shows([_DEVELOPER, _ASK, _ANSWER, _ASK_AGAIN]),
            takes_late_developer=self._shows([_ASK, _ANSWER, _DEVELOPER, _ASK_AGAIN]),
            must_alternate=not self._shows([_ASK, _ASK_AGAIN]),
            needs_user=not self._prompt([_SYSTEM]),
        )
        if not self.caps.takes_late_system and not self.caps.must_alternate:
            prompt = self._prompt([_SYSTEM, _ASK])
            turn = next((each for each in _SYSTEM_TURNS if each.opening + each.header in prompt), None)
            self.caps = replace(self.caps, system_turn=turn)

    def probe_tools(self) -> None:
        prompt = self._prompt([_ASK, _ANSWER, _ASK_AGAIN], [_TOOL])
        takes_tools = "probe_key" in prompt
        moves_tools = takes_tools and prompt.find(_ANSWER.content) < prompt.find("probe_key")
        instruction = ""
        mark = self.caps.calls.signs[0]
        if takes_tools and mark not in self._prompt([_SYSTEM, _ASK], [_TOOL]):
            sentence = re.search(rf"[^.>\n]*{re.escape(mark)}[^.<\n]*\.", prompt)
            instruction = sentence[0].strip() if sentence else ""
        self.caps = replace(self.caps, takes_tools=takes_tools, moves_tools=moves_tools, call_instruction=instruction)

    def probe_hidden_traits(self) -> None:
        def is_hidden(properties: Mapping[str, Any]) -> bool:
            tool = replace(_TOOL, parameters={"type": "object", "properties": properties})
            return SHOWN not in self._prompt([_ASK], [tool])

        self.caps = replace(self.caps, hidden_traits=[name for name, each in TRAIT_SAMPLES.items() if is_hidden(each)])

    def probe_past_calls(self, may_be_native: bool) -> None:
        """The first way that shows a whole agent loop faithfully is taken."""
        caps = self.caps
        native = [caps, replace(caps, arguments_as="object")] if may_be_native else []
        for self.caps in (*native, replace(caps, results=caps.calls.results)):
            if self._shows(_AGENT_LOOP, [_TOOL]):
                return
        self.caps = replace(caps, results=TAGGED_RESULTS)

    def probe_stray_results(self) -> None:
        if not self.caps.results:
            self.caps = replace(self.caps, takes_stray_results=self._shows([_ASK, _ANSWER, _RESULTS[0]], [_TOOL]))

    def probe_efforts(self, source: str) -> None:
        efforts = probe_efforts(source, lambda effort: self._prompt([_ASK], **_ON, reasoning_effort=effort))
        self.caps = replace(self.caps, efforts=efforts)

    def probe_empty_thought(self) -> None:
        marks, first, turns = self.caps.calls.thought, self._prompt([_ASK], **_OFF), [_ASK, _ANSWER, _ASK_AGAIN]
        thought = re.search(rf"{re.escape(marks.opening)}\s*{re.escape(marks.closing)}\s*\Z", first)
        if not thought or self._prompt(turns, **_OFF).startswith(first):
            return
        unaided = replace(self.caps, thinks_by_default=not self._prompt([_ASK]).endswith(thought[0]))
        kept = replace(unaided, dropped_empty_thought=thought[0])
        for self.caps in (kept, replace(kept, leaves_closing_mark=True)):
            if self._prompt(turns, **_OFF).startswith(first):
                return
        self.caps = unaided

    def probe_images(self, placeholder: str) -> None:
        def shows_image(*messages: Message) -> bool:
            keys, last = ImageKeys(), messages[-1]
            pictured = keys.message(replace(last, images=[Image("", "", len(last.content))]))
            caps = replace(self.caps, image_roles=[last.role])
            try:
                prompt = self._render(caps, [*messages[:-1], pictured], [_TOOL], {}, image_keys=keys)
            except Exception:  # a template is a program, and can raise anything
                return False
            return prompt.count(placeholder) == 1 and last.content in prompt

        samples = ([_ASK], [_ASK, Message("assistant", tool_calls=_CALLS[:1]), _RESULTS[0]])
        self.caps = replace(self.caps, image_roles=[sample[-1].role for sample in samples if shows_image(*sample)])

    def _prompt(self, messages: Sequence[Message], tools: Sequence[Tool] = (), /, **options: object) -> str:
        try:
            return self._render(self.caps, messages, tools, options)
        except Exception:  # a template is a program, and can raise anything
            return ""

    def _shows(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> bool:
        """Whether the prompt has all of them, in order. White space does not count."""
        rest = "".join(self._prompt(messages, tools).split())
        for message, calls in with_past_calls(messages, self.caps.calls):
            for text in (message.content, self.caps.calls.write(calls) if calls else ""):
                if wanted := "".join(text.split()):
                    _, found, rest = rest.partition(wanted)
                    if not found:
                        return False
        return True
