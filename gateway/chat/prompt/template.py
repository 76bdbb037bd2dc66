"""Render a conversation with the model's own template, in transformers' Jinja sandbox."""

import bisect
import contextlib
import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import render_jinja_template

from gateway.chat.formats import HARMONY, CallFormat, tool_definition
from gateway.chat.json_schema import JsonSchema
from gateway.chat.prompt.control_patterns import ControlPatterns
from gateway.chat.prompt.dates import DatedTemplate
from gateway.chat.prompt.efforts import nearest_effort
from gateway.chat.prompt.escaping import ControlTokenEscaper
from gateway.chat.prompt.harmony import harmony_prompt
from gateway.chat.prompt.hidden_schemas import with_hidden_schema
from gateway.chat.prompt.history import Entry, TemplateCaps, TemplateInput
from gateway.chat.prompt.images import ImageKeys
from gateway.chat.prompt.probing import THINKING_SWITCHES, probe, remedies
from gateway.chat.prompt.template_source import without_list_mutation
from gateway.errors import ApiError, bad_field
from gateway.request import Conversation, Image, Message, Tool
from ktcore.files.vision_families import VisionFamily
from ktcore.messages import Thought

logger = logging.getLogger(__name__)

# These are the renderer's own arguments. One of them would replace the template itself.
RESERVED_OPTIONS = frozenset(
    {"messages", "conversations", "tools", "chat_template", "add_generation_prompt", "continue_final_message"}
    | {"return_assistant_tokens_mask"}
)
_NO_CONTROL_TOKENS = ControlPatterns()
_MODES = {True: "enabled", False: "disabled"}


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    thought: Thought | None  # None if the reply cannot have one
    plain: Sequence[int] = ()  # a position within each name of a control token that is only text, in order
    images: Sequence[Image] = ()  # one for each placeholder in the text, in order

    def between(self, start: int, end: int) -> tuple[str, list[int]]:
        """A slice of the text, and its own plain positions."""
        within = self.plain[bisect.bisect_left(self.plain, start) : bisect.bisect_left(self.plain, end)]
        return self.text[start:end], [position - start for position in within]


class ChatTemplate:
    """A model's Jinja template, with what probing it found. Safe to share between threads."""

    def __init__(
        self,
        source: str | None,
        bos_token: str,
        eos_token: str,
        has_thought_tokens: bool = False,
        force_think: bool = False,
        default_options: Mapping[str, Any] | None = None,
        default_thinking: bool | None = None,
        vision: VisionFamily | None = None,
    ) -> None:
        """The defaults are the server's, for requests that do not say."""
        defaults = {name: value for name, value in (default_options or {}).items() if value is not None}
        self._template = DatedTemplate(without_list_mutation(source or ""))
        self._default_effort = defaults.pop("reasoning_effort", None)
        switches = [defaults.pop(name, None) for name in THINKING_SWITCHES]
        self._default_thinking = _first_wish(
            default_thinking, *switches, _wish_in(self._default_effort), force_think or None
        )
        self._variables: dict[str, Any] = {"bos_token": bos_token, "eos_token": eos_token, **defaults}
        self._force_think = force_think
        self.defect = "the model has no chat template" if source is None else self._find_defect()
        self._image_marker = vision.marker if vision else ""
        self._caps = probe(source or "", eos_token, self._render, vision.placeholder if vision else "")
        has_tags = any(mark in (source or "") for mark in (self.calls.thought.opening, self.calls.thought.closing))
        self.can_think = force_think or has_tags or self.calls is HARMONY
        self._may_think = self.can_think or has_thought_tokens  # a fine-tune may think, whatever its template
        if self.defect:
            logger.warning("%s, so only /v1/completions will work", self.defect)
        else:
            help_given = "; ".join(remedies(self._caps)) or "nothing"
            logger.info("tool calls: %s format. Supplied for the chat template: %s", self.calls.name, help_given)

    @property
    def calls(self) -> CallFormat:
        return self._caps.calls

    def render(
        self,
        conversation: Conversation,
        answer_schema: JsonSchema | None = None,
        control_patterns: ControlPatterns = _NO_CONTROL_TOKENS,
    ) -> ChatPrompt:
        """The prompt that asks for the assistant's next turn, or for the rest of its last one."""
        if self.defect:
            raise bad_field("messages", f"{self.defect}; use /v1/completions")
        if reserved := sorted(RESERVED_OPTIONS & conversation.template_options.keys()):
            raise bad_field("chat_template_kwargs", f"{reserved[0]} is not an option of the template")
        dates = self._template.variables(conversation.messages)
        conversation = replace(conversation, tools=[tool for tool in conversation.tools if not tool.is_deferred])
        keys = ImageKeys()
        conversation = keys.conversation(conversation)

        def write_escaped(escaper: ControlTokenEscaper) -> ChatPrompt:
            marked = self._write(escaper.conversation(conversation), escaper.value(answer_schema), dates, keys)
            text, plain = escaper.lift(marked.text)
            return replace(marked, text=text, plain=plain)

        escaper = ControlTokenEscaper(control_patterns, self.calls)
        with contextlib.suppress(ApiError):  # its words may hold a marker
            prompt = write_escaped(escaper)
            # A template that cuts a marker leaves digits behind, and other digits for another marker.
            if not escaper.is_used or prompt == write_escaped(escaper.twin()):
                return prompt
        self._write(conversation, answer_schema, dates, keys)  # for the template's own refusal
        raise bad_field("messages", "the model's chat template cannot keep the name of a control token as text")

    def _write(
        self, conversation: Conversation, answer_schema: JsonSchema | None, dates: dict[str, object], keys: ImageKeys
    ) -> ChatPrompt:
        """A template may sort tool results, and its placeholders all look alike. So the keys first show the order."""
        prompt = self._write_once(conversation, answer_schema, dates)
        if not (images := keys.found_in(prompt.text)):
            return prompt
        prompt = self._write_once(conversation, answer_schema, dates, keys)
        return replace(prompt, text=keys.with_markers(prompt.text, self._image_marker), images=images)

    def _write_once(
        self,
        conversation: Conversation,
        answer_schema: JsonSchema | None,
        dates: dict[str, object],
        keys: ImageKeys | None = None,
    ) -> ChatPrompt:
        messages, begun = list(conversation.messages), ""
        continues = conversation.continues_last
        if continues:
            if not messages or messages[-1].role != "assistant" or messages[-1].tool_calls:
                raise bad_field("messages", "only a last assistant message without tool calls can be continued")
            # Templates rewrite thoughts, so a turn with one is written here.
            begun = self._begun_thought(messages[-1])
            if begun or not messages[-1].content:
                messages.pop()
                continues = False

        thinking = self._thinking(conversation)
        options = self._options(conversation, thinking) | dates
        try:
            if self.calls is HARMONY:
                text = self._render_harmony(messages, conversation.tools, options, continues, answer_schema)
            else:
                text = self._render(self._caps, messages, conversation.tools, options, continues, image_keys=keys)
        except Exception as error:  # a template is a program, and can raise anything
            raise bad_field("messages", f"the model's chat template refused them: {error}") from error
        text = text.encode(errors="replace").decode()  # an escape in a past call may have made half a character
        if continues or not (conversation.invites_reply or conversation.continues_last):
            return ChatPrompt(text, None)
        return self._with_thought(text, thinking, begun)

    def _thinking(self, conversation: Conversation) -> bool | None:
        options = conversation.template_options
        mode = options.get(self.calls.thought.mode_variable)
        switches = [*(is_on for is_on, name in _MODES.items() if name == mode), *map(options.get, THINKING_SWITCHES)]
        efforts = map(_wish_in, (conversation.reasoning_effort, options.get("reasoning_effort")))
        return _first_wish(*switches, conversation.thinking, *efforts, self._default_thinking)

    def _options(self, conversation: Conversation, thinking: bool | None) -> dict[str, Any]:
        options: dict[str, Any] = {} if thinking is None else dict.fromkeys(THINKING_SWITCHES, thinking)
        options["add_generation_prompt"] = conversation.invites_reply or conversation.continues_last
        default_effort = None if thinking and self._default_effort == "none" else self._default_effort
        options["reasoning_effort"] = conversation.reasoning_effort or default_effort
        options |= {name: value for name, value in conversation.template_options.items() if value is not None}
        if isinstance(effort := options["reasoning_effort"], str):
            options["reasoning_effort"] = nearest_effort(effort, self._caps.efforts)
        return {name: value for name, value in options.items() if value is not None}

    def _begun_thought(self, message: Message) -> str:
        """The turn so far, if it starts with a thought."""
        if not self._may_think:
            return ""
        marks = self.calls.thought
        if message.reasoning:
            answer = marks.ending + self.calls.answer_lead + message.content if message.content else ""
            return marks.begun(message.reasoning) + answer
        return message.content.lstrip() if message.content.lstrip().startswith(marks.opening) else ""

    def _with_thought(self, text: str, thinking: bool | None, begun: str) -> ChatPrompt:
        """The template may leave a thought open, close one to prevent it, or leave the choice to the model."""
        if not self._may_think:
            return ChatPrompt(text, None)
        marks, end = self.calls.thought, text.rstrip()
        # Harmony's closing mark also opens the turn, so there it says nothing. Nor has that template a switch.
        is_open, is_closed = end.endswith(marks.opening), end.endswith(marks.closing) and self.calls is not HARMONY
        if not begun and self._force_think and thinking and not is_open:
            begun = marks.begun()
        elif not begun and thinking is False and self.calls is HARMONY:
            begun = marks.begun() + marks.ending
        if begun:
            if is_open or is_closed:
                text = end.removesuffix(marks.closing).rstrip().removesuffix(marks.opening)
            text, is_closed = text + begun, marks.closing in begun
            is_open = not is_closed
        elif is_open and thinking is False:
            text, is_closed = text + marks.ending, True
        return ChatPrompt(text, None if is_closed else Thought(marks.opening, marks.closing, is_open))

    def _render_harmony(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        options: dict[str, Any],
        continues: bool,
        answer_schema: JsonSchema | None,
    ) -> str:
        text = harmony_prompt(functools.partial(self._run, options=options), messages, tools, answer_schema)
        if continues:
            return text.removesuffix("<|end|>")
        return text + "<|start|>assistant" if options["add_generation_prompt"] else text

    def _render(
        self,
        caps: TemplateCaps,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        given_options: Mapping[str, Any],
        continues: bool = False,
        *,
        image_keys: ImageKeys | None = None,
    ) -> str:
        options = {"add_generation_prompt": True, **given_options}
        thinking = options.get(THINKING_SWITCHES[0])
        if caps.calls.thought.mode_variable and isinstance(thinking, bool):
            options.setdefault(caps.calls.thought.mode_variable, _MODES[thinking])
        template_input = TemplateInput(caps, messages, tools, continues, thinking)
        options["add_generation_prompt"] &= not template_input.ends_within_turn
        tools = [with_hidden_schema(tool, caps.hidden_traits) for tool in tools if caps.takes_tools]
        entries = [image_keys.as_parts(each, caps) if image_keys else each for each in template_input.entries]
        if caps.needs_parts:
            entries = list(map(_with_text_as_part, entries))
        if not (tools and caps.moves_tools):
            return template_input.complete(self._run(entries, tools, options))
        # The start of the prompt is the one that the first turn had.
        first_user = next((index for index, entry in enumerate(entries) if entry["role"] == "user"), 0)
        first_turn, alone = entries[: first_user + 1], {**options, "add_generation_prompt": False}
        whole, start = self._run(entries, (), options), self._run(first_turn, (), alone)
        if not whole.startswith(start):
            return template_input.complete(self._run(entries, tools, options))
        return template_input.complete(self._run(first_turn, tools, alone) + whole[len(start) :])

    def _run(self, entries: list[Entry], tools: Sequence[Tool], options: Mapping[str, Any]) -> str:
        variables = {**self._variables, **options}
        definitions: list[Any] = [tool_definition(tool) for tool in tools]
        source = self._template.source
        return render_jinja_template([entries], definitions or None, chat_template=source, **variables)[0][0]

    def _find_defect(self) -> str | None:
        try:
            self._run([{"role": "user", "content": "Hello"}], (), {"add_generation_prompt": True})
        except TemplateSyntaxError as error:
            return f"the model's chat template has an error on line {error.lineno}: {error.message}"
        except Exception as error:  # it may still accept other conversations
            logger.warning("the model's chat template refuses a lone user message: %s", error)
        return None


def _with_text_as_part(entry: Entry) -> Entry:
    content = entry["content"]
    return entry | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else entry


def _wish_in(effort: object) -> bool | None:
    return None if effort is None else effort != "none"


def _first_wish(*wishes: object) -> bool | None:
    return next((wish for wish in wishes if isinstance(wish, bool)), None)
