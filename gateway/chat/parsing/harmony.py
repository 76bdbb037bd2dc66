"""Read a reply in Harmony, gpt-oss's form: a series of messages, each with a header that says who it is for."""

import re

from gateway.chat.parsing.cursor import Sink, Waiting, discard
from gateway.chat.parsing.event_buffer import EventBuffer
from gateway.chat.parsing.json_text import stream_value
from gateway.chat.parsing.reply import ReplyForm, ReplyParser

# Models write the parts of a header in any order, repeat them, and slip stray words between them.
_RECIPIENT = re.compile(r"\bto=(?!assistant\b)(?:functions\.)?([\w.:/-]+)")
_CHANNEL = re.compile(r"\b(analysis|commentary|final)")
_HEADER_PARTS = re.compile(r"(?:\s|<\|\w+\|>|to=[^\s<]*|(?:assistant|analysis|commentary|final|json)\b)*")
_BETWEEN_MESSAGES = "\n\n"


class HarmonyParser(ReplyParser):
    """The analysis channel is reasoning. A message with a recipient is a call, and any other is text."""

    def __init__(self, form: ReplyForm, buffer: EventBuffer) -> None:
        super().__init__(form, buffer)
        words = form.syntax.words
        self._body_mark, self._start_mark, channel = words("<|message|><|start|><|channel|>")
        self._ends = words("<|end|><|call|><|return|>")
        self._body_ends = (*self._ends, self._start_mark, channel)
        self._header_starts = (self._start_mark, channel, self._body_mark, *words("<|constrain|>"), "to=")
        self._is_in_new_message = False
        self._has_reasoned = self._has_spoken = False

    def _read(self) -> Waiting[None]:
        if self.is_thinking or self._form.is_begun:
            yield from self._read_body()
        while (yield from self._cursor.peek()):
            yield from self._read_message()

    def _read_message(self) -> Waiting[None]:
        cursor = self._cursor
        self._is_in_new_message = True
        space = yield from cursor.space()
        if not (yield from self._cursor.which(self._header_starts)):
            if (yield from cursor.peek()) and not (yield from self._take_end()):
                self._pass_on(space)
                yield from self._read_body()
            return
        pieces: list[str] = []
        mark = yield from cursor.until((self._body_mark, *self._ends), pieces.append)
        while mark and (yield from cursor.accept(mark)):  # models sometimes write a mark twice
            pass
        header = "".join(pieces).translate(self._form.syntax.spelled)
        recipients = _RECIPIENT.findall(header)
        if mark != self._body_mark:
            if mark or not self._cursor.is_cut:
                self._keep_stray_words(header)
        elif recipients and self._form.offer:
            yield from self._read_call(recipients[-1])
        else:
            self.is_thinking = bool(recipients) or _channel_of(header) == "analysis"
            yield from self._read_body()

    def _keep_stray_words(self, header: str) -> None:
        """The model went on without ending the header."""
        parts = _HEADER_PARTS.match(header)
        length = parts.end() if parts else 0
        self.is_thinking = _channel_of(header[:length]) != "final"
        self._pass_on(re.sub(r"<\|\w+\|>", "", header[length:]))
        self._end_message()

    def _read_body(self) -> Waiting[None]:
        if (yield from self._until_the_end(self._pass_on)):
            self._end_message()

    def _read_call(self, name: str) -> Waiting[None]:
        cursor = self._cursor
        self._buffer.start_call(name)
        yield from cursor.space()
        first = yield from cursor.peek()
        if first == "{":
            is_whole = yield from stream_value(cursor, self._add_arguments)
        elif not first or (yield from self._cursor.which(self._body_ends)):
            is_whole = bool(first) or not self._cursor.is_cut
            self._add_arguments("{}" if is_whole else "")
        else:  # such as code for a tool that the model knows from its training
            is_whole = (yield from self._until_the_end(self._add_arguments)) or not self._cursor.is_cut
        if is_whole:
            self._buffer.end_call()
        if first == "{":
            yield from self._until_the_end(discard)

    def _until_the_end(self, sink: Sink) -> Waiting[bool]:
        """False if the text ends before the message does. The start of the next message also ends it."""
        mark = yield from self._cursor.until(self._body_ends, sink)
        yield from self._take_end()
        return bool(mark)

    def _take_end(self) -> Waiting[bool]:
        mark = yield from self._cursor.which(self._ends)
        return bool(self._cursor.take(len(mark)))

    def _end_message(self) -> None:
        self._buffer.say("", final=True)
        self.is_thinking = False

    def _add_arguments(self, text: str) -> None:
        self._buffer.add_arguments(text.translate(self._form.syntax.spelled_in_json))

    def _pass_on(self, text: str) -> None:
        if not (text := text.translate(self._form.syntax.dropped)):
            return
        if self._is_in_new_message and (self._has_reasoned if self.is_thinking else self._has_spoken):
            text = _BETWEEN_MESSAGES + text
        self._is_in_new_message = False
        if self.is_thinking:
            self._has_reasoned = True
            self._buffer.reason(text)
        else:
            self._has_spoken = True
            self._buffer.say(text)


def _channel_of(header: str) -> str:
    channels = _CHANNEL.findall(header)
    return channels[-1] if channels else ""
