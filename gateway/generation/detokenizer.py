"""Detokenize the scheduler's updates for one choice, and turn them into events."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from gateway.chat.formats import json_dumps
from gateway.chat.parsing import parser_for
from gateway.chat.parsing.event_buffer import EventBuffer
from gateway.chat.parsing.reply import ReplyForm
from gateway.events import Candidate, ChoiceEvent, Finish, ScoredToken, StopReason, Text
from gateway.generation.line_limits import LineLimitedBuffer
from gateway.request import Conversation, GenerationRequest, Infill
from gateway.text import TextStream
from ktcore.messages import RequestUpdate, Submit, TokenScore
from ktcore.vocabulary.vocabulary import Vocabulary

# JSON has no infinities. This is what OpenAI reports for an impossible token.
_LOWEST_LOGPROB = -9999.0
_ECHO_TOKENS_PER_EVENT = 256


class _AllowedToolsBuffer(EventBuffer):
    """For `allowed_tools`. The model still sees every tool, and a call of another one is given as text."""

    def __init__(self, choice: int, stop_strings: Sequence[str], one_call: bool, allowed: Collection[str]) -> None:
        super().__init__(choice, stop_strings, one_call)
        self._allowed = allowed
        self._is_in_barred_call = False

    def start_call(self, name: str) -> None:
        self._is_in_barred_call = name not in self._allowed
        if self._is_in_barred_call:
            self.say(f'\n{{"name": {json_dumps(name)}, "arguments": ')
        else:
            super().start_call(name)

    def add_arguments(self, text: str) -> None:
        if self._is_in_barred_call:
            self.say(text)
        else:
            super().add_arguments(text)

    def end_call(self) -> None:
        if self._is_in_barred_call:
            self.say("}")
        else:
            super().end_call()


class Detokenizer:
    """Owns one choice's text: it decodes tokens incrementally, applies stop strings and runs the reply's parser."""

    def __init__(
        self,
        choice: int,
        request: GenerationRequest,
        submit: Submit,
        vocabulary: Vocabulary,
        form: ReplyForm | None = None,
        limit: str = "its limit",
    ) -> None:
        """`limit` names what `submit.max_tokens` comes from."""
        self._choice = choice
        self._request = request
        self._submit = submit
        self._vocabulary = vocabulary
        self._limit = limit
        self._text = TextStream()
        self._prompt = request.prompts[choice // request.choices_per_prompt]
        self._buffer = self._new_buffer(bool(form and form.offer and form.offer.is_one_call))
        self._parser = parser_for(form, self._buffer) if form else None  # while there is anything to parse
        self._stand_ins: Mapping[int, str] = form.syntax.stand_ins if form else {}
        self._stop_tokens = frozenset(submit.stop_tokens)
        self._echo_length = 0
        self.started = False
        self.finished = False
        self.num_prompt_tokens = len(submit.prompt)
        self.num_cached_tokens = 0
        self.num_output_tokens = 0
        self.num_reasoning_tokens = 0  # the thought's marks included
        self.ending = ""  # once finished: why, in words for the log

    def process_update(self, update: RequestUpdate) -> Iterator[ChoiceEvent]:
        """The events are made as they are read, since a scored prompt is too much work for one turn of the loop."""
        if not self.started:
            self.started = True
            self.num_cached_tokens = update.num_cached_tokens
            if self._request.echo:
                yield from self._echo(update.prompt_scores)

        scores = self._read(update)
        if update.finish_reason is None and not self._buffer.is_over:
            yield from self._buffer.drain(scores)
        else:
            finish = self._finish(is_cut=update.finish_reason != "stop")
            yield from [*self._buffer.drain(scores), finish]

    def prompt_text(self) -> str:
        """As the model reads it."""
        return self._decode(self._submit.prompt)

    def _decode(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self._vocabulary.token_bytes, tokens)).decode(errors="replace")

    def _new_buffer(self, one_call: bool) -> EventBuffer:
        if self._request.line_limits is not None:
            return LineLimitedBuffer(self._choice, self._request.stop_strings, self._request.line_limits)
        if isinstance(self._prompt, Conversation) and (allowed := self._prompt.allowed_tools) is not None:
            return _AllowedToolsBuffer(self._choice, self._request.stop_strings, one_call, allowed)
        return EventBuffer(self._choice, self._request.stop_strings, one_call)

    def _read(self, update: RequestUpdate) -> list[ScoredToken]:
        """Tokens after the one that ends the reply are neither shown nor counted."""
        scores = []
        for position, token in enumerate(update.tokens):
            self.num_output_tokens += 1
            if update.scores:
                offset = self._echo_length + self._text.num_characters
                scores.append(self._scored(token, offset, update.scores[position]))
            if token in self._stop_tokens:
                continue
            if token not in self._vocabulary.hidden_tokens:
                self._pass_on(self._text.feed(self._vocabulary.token_bytes(token)))
            elif self._parser:
                self._pass_on(self._stand_ins.get(token, ""))
            if self._buffer.is_over:
                break
        return scores

    def _pass_on(self, text: str) -> None:
        parser = self._parser
        if parser is None:
            self._buffer.say(text)
            return
        was_thinking = parser.is_thinking
        parser.feed(text)
        if was_thinking or parser.is_thinking:
            self.num_reasoning_tokens = self.num_output_tokens
        elif parser.is_plain:
            self._parser = None

    def _finish(self, is_cut: bool) -> Finish:
        buffer = self._buffer
        if not buffer.is_over:
            if rest := self._text.feed(b"", final=True):
                self._pass_on(rest)
            if self._parser:
                self._parser.finish(is_cut)
            buffer.say("", final=True)
        is_cut &= not buffer.is_over
        reason: StopReason = "tool_calls" if buffer.num_calls else "stop"
        if is_cut or buffer.is_in_call or buffer.limit_reached:
            reason = "length"
        self.finished = True
        self.ending = self._cause(is_cut) + self._place()
        return Finish(self._choice, reason, buffer.stop_string)

    def _cause(self, is_cut: bool) -> str:
        if self._buffer.stop_string is not None:
            return "a stop string"
        if self._buffer.limit_reached:
            return f"reached {self._buffer.limit_reached}"
        if self._buffer.is_over:
            return "the one tool call allowed"
        return f"reached {self._limit}" if is_cut else "an end token"

    def _place(self) -> str:
        if self._buffer.is_in_call:
            return " inside a tool call"
        return " inside reasoning" if self._parser and self._parser.is_thinking else ""

    def _echo(self, prompt_scores: list[TokenScore]) -> Iterator[Text]:
        spell, prompt = self._vocabulary.token_bytes, self._submit.prompt
        given = self._prompt.prefix if isinstance(self._prompt, Infill) else self._prompt
        decoded = self._decode(given if isinstance(given, list) else prompt)
        text = given if isinstance(given, str) else decoded
        self._echo_length = len(text)
        if not self._submit.score_prompt:
            yield Text(self._choice, text, [])
            return
        added_at_front = max(0, len(decoded) - len(text))  # a BOS, or SentencePiece's space
        stream, num_sent = TextStream(), 0
        scores: list[ScoredToken] = []
        for token, score in zip(prompt, [None, *prompt_scores], strict=True):
            offset = max(0, stream.num_characters - added_at_front)
            if len(scores) == _ECHO_TOKENS_PER_EVENT:
                yield Text(self._choice, text[num_sent:offset], scores)
                scores, num_sent = [], offset
            scores.append(self._scored(token, offset, score))
            stream.feed(spell(token))
        yield Text(self._choice, text[num_sent:], scores)

    def _scored(self, token: int, offset: int, score: TokenScore | None) -> ScoredToken:
        spell = self._vocabulary.token_bytes
        if score is None:
            return ScoredToken(token, spell(token), offset, None, [])
        alternatives = [
            Candidate(other, spell(other), _finite(logprob))
            for other, logprob in zip(score.top_tokens, score.top_logprobs, strict=True)
        ]
        return ScoredToken(token, spell(token), offset, _finite(score.logprob), alternatives)


def _finite(logprob: float) -> float:
    return min(logprob, 0.0) if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB
