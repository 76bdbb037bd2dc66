"""/v1/chat/completions."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from gateway.dialects.common.custom_tools import free_text
from gateway.dialects.common.schema import Integer, NumLogprobs, OrUnset, Positive, refuse_unless_neutral
from gateway.dialects.openai.messages import ChatPrompt
from gateway.dialects.openai.options import NEUTRAL_VALUES, Options
from gateway.dialects.openai.reply import OpenAIExchange, logprob_entry
from gateway.errors import bad_field, unsupported
from gateway.events import (
    Block,
    CallArguments,
    CallStart,
    Choice,
    ChoiceEvent,
    Event,
    Reasoning,
    ScoredToken,
    StopReason,
    Text,
    Usage,
)
from gateway.http.body import validate
from gateway.json_encoding import Json
from gateway.request import Caller
from ktcore.settings import Settings

Budget = Annotated[Integer, Field(ge=-1)]  # -1 is no budget of its own

_BOTH_REASONING_FIELDS = ("reasoning_content", "reasoning")
# Zed and Kimi Code append both fields to the thought that they show. Each reads reasoning_content alone too.
_DOUBLING_CLIENT = re.compile(r"(zed|kimi-code[\w-]*)/", re.IGNORECASE)


class ChatRequest(Options, ChatPrompt):
    max_tokens: OrUnset[Positive] = None
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    reasoning_budget: Budget = -1
    thinking_token_budget: Budget = -1  # vLLM's name


class ChatExchange(OpenAIExchange):
    schema = ChatRequest
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, fields: Json, model_name: str, reads_images: bool = False) -> None:
        options = validate(ChatRequest, fields, reads_images)
        refuse_unless_neutral(fields, NEUTRAL_VALUES | {"echo": (False,)})
        if options.top_logprobs and not options.logprobs:
            raise bad_field("top_logprobs", "this needs logprobs to be true")
        conversation = options.to_conversation()
        if not conversation.invites_reply:
            raise unsupported("add_generation_prompt", "without continue_final_message, turning this off")
        request = options.to_request([conversation], "messages", options.top_logprobs if options.logprobs else None)
        budget = max(options.reasoning_budget, options.thinking_token_budget)
        self.request = replace(request, reasoning_budget=options.thinking_budget if budget < 0 else budget)
        self._is_legacy = options.is_legacy
        self._reasoning_fields: Sequence[str] = _BOTH_REASONING_FIELDS
        self._custom_names = {tool.custom.name for tool in options.tools if tool.type == "custom" and tool.custom}
        self._open_custom_calls: dict[int, tuple[int, Block]] = {}  # by choice, each after its index
        self._begin(options, model_name)

    def adapt(self, caller: Caller, settings: Settings) -> None:
        if settings.reasoning_field in _BOTH_REASONING_FIELDS:
            self._reasoning_fields = [settings.reasoning_field]
        elif settings.reasoning_field == "auto" and _DOUBLING_CLIENT.match(caller.user_agent):
            self._reasoning_fields = ["reasoning_content"]

    def opening(self, num_prompt_tokens: int) -> str:
        first = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        return "".join(self._chunk(index, first) for index in range(self.request.choices_per_prompt))

    def frames(self, event: Event) -> str:
        """A custom tool's text is inside a JSON string, so it is held, and sent when its call is over."""
        if not self._custom_names or isinstance(event, Usage):
            return super().frames(event)
        if isinstance(event, CallArguments) and event.choice in self._open_custom_calls:
            self._open_custom_calls[event.choice][1].pieces.append(event.text)
            return ""
        is_only_scores = isinstance(event, Text) and not event.text
        held = "" if is_only_scores else self._close_custom_call(event.choice)
        if isinstance(event, CallStart) and event.name in self._custom_names:
            self._open_custom_calls[event.choice] = event.index, Block("call")
        return held + super().frames(event)

    def _close_custom_call(self, choice: int) -> str:
        if choice not in self._open_custom_calls:
            return ""
        index, call = self._open_custom_calls.pop(choice)
        delta = {"tool_calls": [{"index": index, "custom": {"input": free_text(call)}}]}
        return self._chunk(choice, {"delta": delta, "logprobs": None})

    def _whole_choice(self, choice: Choice) -> Json:
        message: Json = {"role": "assistant", "content": choice.text}
        if choice.reasoning:
            message |= dict.fromkeys(self._reasoning_fields, choice.reasoning)
        if choice.calls:
            calls = [self._call(call) for call in choice.calls]
            message |= {"content": choice.text or None, **self._calls(calls)}
        return {"message": message, "logprobs": self._logprobs(choice.scores)}

    def _streamed_choice(self, event: ChoiceEvent) -> Json:
        if isinstance(event, Text):
            return {"delta": {"content": event.text}, "logprobs": self._logprobs(event.scores)}
        delta: Json = {}
        if isinstance(event, Reasoning):
            delta = dict.fromkeys(self._reasoning_fields, event.text)
        elif isinstance(event, CallArguments):
            delta = self._calls([{"index": event.index, "function": {"arguments": event.text}}])
        elif isinstance(event, CallStart):
            delta = self._calls(
                [{"index": event.index, **self._call(Block("call", call_id=event.id, name=event.name))}]
            )
        return {"delta": delta, "logprobs": None}

    def _finish_reason(self, reason: StopReason | None) -> str | None:
        return "function_call" if self._is_legacy and reason == "tool_calls" else reason

    def _call(self, call: Block) -> Json:
        if call.name in self._custom_names:
            return {"id": call.call_id, "type": "custom", "custom": {"name": call.name, "input": free_text(call)}}
        return {"id": call.call_id, "type": "function", "function": {"name": call.name, "arguments": call.text}}

    def _calls(self, calls: list[Json]) -> Json:
        # The legacy form holds one call. A model that makes more all the same has them reported in the new form.
        if not self._is_legacy or calls[0].get("index"):
            return {"tool_calls": calls}
        return {"function_call": calls[0]["function"]} | ({"tool_calls": calls[1:]} if calls[1:] else {})

    def _logprobs(self, scores: Iterable[ScoredToken]) -> Json | None:
        return None if self.request.num_logprobs is None else {"content": map(logprob_entry, scores)}
