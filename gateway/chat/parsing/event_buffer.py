"""Collect what a reply says, and hand it over as few events."""

import secrets
from collections.abc import Sequence

from gateway.events import CallArguments, CallStart, ChoiceEvent, Reasoning, ScoredToken, Text
from gateway.text import StopFilter


class EventBuffer:
    """Owns one choice's events until they are drained. Stop strings apply to text alone, and end it for good."""

    def __init__(self, choice: int, stop_strings: Sequence[str] = (), one_call: bool = False) -> None:
        self._choice = choice
        self._stops = StopFilter(stop_strings)
        self._one_call = one_call
        self._events: list[ChoiceEvent] = []
        self._kind: type[Text | Reasoning | CallArguments] = Text
        self._pieces: list[str] = []
        self.num_calls = 0
        self.is_in_call = False
        self.is_over = False  # by a stop string, a limit, or the only call that was allowed
        self.limit_reached: str | None = None  # in words, if that is why it is over

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    def reason(self, text: str) -> None:
        self._add(Reasoning, text)

    def say(self, text: str, final: bool = False) -> None:
        if not self.is_over:
            self._add(Text, self._stops.feed(text, final))
            self.is_over = self._stops.found is not None

    def start_call(self, name: str) -> None:
        self.say("", final=True)
        if not self.is_over:
            self._close_run()
            self._events.append(CallStart(self._choice, self.num_calls, f"call_{secrets.token_hex(12)}", name))
            self.num_calls += 1
            self.is_in_call = True

    def add_arguments(self, text: str) -> None:
        self._add(CallArguments, text)

    def end_call(self) -> None:
        self.is_in_call = False
        self.is_over |= self._one_call

    def drain(self, scores: Sequence[ScoredToken] = ()) -> list[ChoiceEvent]:
        """The events since the last time."""
        if scores and self._kind is not Text:
            self._close_run()
            self._kind = Text
        self._close_run(scores)
        events, self._events = self._events, []
        return events

    def _add(self, kind: type[Text | Reasoning | CallArguments], text: str) -> None:
        if text and not self.is_over:
            if kind is not self._kind:
                self._close_run()
                self._kind = kind
            self._pieces.append(text)

    def _close_run(self, scores: Sequence[ScoredToken] = ()) -> None:
        if not self._pieces and not scores:
            return
        text = "".join(self._pieces)
        self._pieces.clear()
        if self._kind is Text:
            self._events.append(Text(self._choice, text, scores))
        elif self._kind is Reasoning:
            self._events.append(Reasoning(self._choice, text))
        else:
            self._events.append(CallArguments(self._choice, self.num_calls - 1, text))
