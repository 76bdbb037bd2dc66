"""Guided decoding (structured output): the mask of tokens that a grammar or a reasoning budget allows next."""

import contextlib
import copy
import functools
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from engine.sampling.reasoning import ReasoningReader
from ktcore.grammar import STACK_BYTES, new_matcher
from ktcore.messages import Sampling
from ktcore.vocabulary.vocabulary import Vocabulary

Mask = NDArray[np.uint8]

_MAX_COMPILED_GRAMMARS = 4


class GrammarError(Exception):
    pass


class _CompiledGrammar:
    """The choices of a request, and an agent's turns, share one compilation and the memory that it takes."""

    def __init__(self, grammar: str) -> None:
        self._grammar = grammar
        self._matcher: LLMatcher | None = None  # it never takes a token
        self._compiling = threading.Lock()

    def fresh_matcher(self, tokenizer: LLTokenizer) -> LLMatcher:
        with self._compiling:
            if self._matcher is None:
                self._matcher = new_matcher(tokenizer, self._grammar)
            return self._matcher.deep_copy()


class Guides:
    """Masks are worked out on threads, during the step that needs them. A slow one holds up only its own request."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int, max_requests: int) -> None:
        self.vocabulary = vocabulary
        self.tokenizer = vocabulary.for_grammars(vocab_size)
        self.added_tokens = frozenset(vocabulary.added_tokens.values())
        self._vocab_size = vocab_size
        self._compiled = functools.lru_cache(_MAX_COMPILED_GRAMMARS)(_CompiledGrammar)
        self._looking_up = threading.Lock()
        threading.stack_size(STACK_BYTES)  # for the whole process, since a pool starts its threads as it needs them
        # A request may need one for its mask and one for its drafts', and a cancelled one's may still be running.
        self.threads = ThreadPoolExecutor(3 * max_requests, "mask")

    def start(self, sampling: Sampling, reply: Sequence[int]) -> "Guide | None":
        has_budget = sampling.thought is not None and sampling.thought.budget is not None
        return Guide(self, sampling, reply) if sampling.grammar is not None or has_budget else None

    def matcher_for(self, grammar: str) -> LLMatcher:
        with self._looking_up:
            compiled = self._compiled(grammar)
        return compiled.fresh_matcher(self.tokenizer)

    def mask_of(self, tokens: Iterable[int]) -> Mask:
        mask = np.zeros(-(-self._vocab_size // 8), np.uint8)
        for token in tokens:
            if token < self._vocab_size:
                mask[token // 8] |= 1 << token % 8
        return mask

    def mask_without(self, tokens: Iterable[int]) -> Mask:
        return self.trim((~self.mask_of(tokens)).tobytes())

    def trim(self, mask: bytes) -> Mask:
        """llguidance's mask, less any tokens that the tokenizer has and the model lacks."""
        trimmed = np.frombuffer(mask, np.uint8, -(-self._vocab_size // 8)).copy()
        trimmed[-1] &= 0xFF >> -self._vocab_size % 8
        return trimmed


class Guide:
    """Owns one request's place in its grammar and in its reasoning block.

    `mask` is for the next token. It is None if any is allowed, and raises GrammarError if none is.
    """

    def __init__(self, guides: Guides, sampling: Sampling, reply: Sequence[int]) -> None:
        self._guides = guides
        self._sampling = sampling
        self._thought = ReasoningReader(sampling.thought) if sampling.thought else None
        self._matcher: LLMatcher | None = None
        self._opening: list[int] = []
        self._closing: list[int] = []
        self._num_opening = self._num_closing = 0  # how many of each mark's tokens the reply ends with
        self._must_open = False  # the reply has left the grammar for the opening mark
        self._following: Future[list[Mask | None]] | None = None  # the last `masks_along`
        self.mask: Future[Mask | None] = guides.threads.submit(self._begin, list(reply))

    def advance(self, *tokens: int) -> None:
        """Only once `mask` is done, so that one thread at a time is in here."""
        is_thinking = self._thought and self._thought.is_open and not any(map(self._may_close, tokens))
        if self._matcher is None or is_thinking:
            self.mask = Future()  # no grammar is consulted, so this is quicker than a thread
            self.mask.set_result(self._mask_after(list(tokens)))
        else:
            self.mask = self._guides.threads.submit(self._mask_after, list(tokens))

    def masks_along(self, drafts: list[int], unwanted: threading.Event) -> Future[list[Mask | None]] | None:
        """The mask after each draft, up to the first draft that is barred. Only once `mask` has succeeded.

        A copy of the guide takes the drafts, so this one may advance meanwhile. It stops after the mask in hand once
        `unwanted` is set. Until then there is no other copy, or a slow grammar would take all the threads.
        """
        if self._following and not self._following.done():
            return None
        fork = copy.copy(self)
        fork._thought, fork._following = copy.copy(self._thought), None
        fork._matcher = None if self._matcher is None else self._matcher.deep_copy()
        self._following = self._guides.threads.submit(fork._follow, drafts, unwanted)
        return self._following

    def _follow(self, drafts: list[int], unwanted: threading.Event) -> list[Mask | None]:
        masks = [self.mask.result()]
        with contextlib.suppress(GrammarError):  # the guide itself will meet it, if the drafts are accepted
            for token in drafts:
                mask = masks[-1]
                if unwanted.is_set() or (mask is not None and not mask[token // 8] >> token % 8 & 1):
                    break
                masks.append(self._mask_after([token]))
        return masks[1:]

    def _may_close(self, token: int) -> bool:
        assert self._sampling.thought
        return self._sampling.thought.closing.encode()[-1:] in self._guides.vocabulary.token_bytes(token)

    def _begin(self, reply: list[int]) -> Mask | None:
        tokenizer, thought = self._guides.tokenizer, self._sampling.thought
        if self._sampling.grammar is not None:
            self._matcher = self._guides.matcher_for(self._sampling.grammar)
        if thought:
            marks = (tokenizer.tokenize_str(mark, parse_special=True) for mark in (thought.opening, thought.closing))
            self._opening, self._closing = marks
        return self._mask_after(reply)

    def _mask_after(self, tokens: list[int]) -> Mask | None:
        for token in tokens:
            self._read(token)
        thought = self._thought
        if thought and (owed := self._owed_token(thought)) is not None:
            return self._guides.mask_of([owed])
        if self._matcher is None:
            return self._without_second_thought()
        if thought and thought.is_open:
            return self._within_thought
        mask = self._grammar_mask(self._matcher)
        if thought and (thought.is_blank or (thought.may_open and self._num_opening)):
            mask |= self._guides.mask_of([self._opening[self._num_opening]])
        return mask

    @functools.cached_property
    def _within_thought(self) -> Mask:
        """The reply still owes what the grammar describes, so it may not end, nor leave by another channel's header."""
        header = [*self._opening, *self._closing[1:]] if len(self._opening) > 1 else []
        marks = self._guides.added_tokens.intersection(header)
        return self._guides.mask_without(self._guides.vocabulary.end_tokens | marks)

    def _owed_token(self, thought: ReasoningReader) -> int | None:
        """The next token of a mark that the reply has to finish."""
        if thought.may_open and self._must_open:
            return self._opening[self._num_opening]
        if thought.is_spent or (thought.is_open and self._num_closing and self._starts_a_mark(self._closing)):
            return self._closing[self._num_closing]
        return None

    def _without_second_thought(self) -> Mask | None:
        """gpt-oss could escape its budget by opening its reasoning channel again."""
        is_over = self._thought and not (self._thought.is_open or self._thought.may_open)
        if is_over and self._num_opening == 1 and self._starts_a_mark(self._opening):
            return self._guides.mask_without(self._opening[1:2])
        return None

    def _starts_a_mark(self, mark: list[int]) -> bool:
        """Whether the first token is no ordinary text, which could go on in any way."""
        return mark[0] in self._guides.added_tokens

    def _read(self, token: int) -> None:
        answer, thought = [token], self._thought
        if thought:
            self._num_opening = _num_matched(self._opening, self._num_opening, token)
            self._num_closing = _num_matched(self._closing, self._num_closing, token)
        if thought and (thought.is_open or thought.may_open):
            was_open = thought.is_open
            rest = thought.read(self._guides.vocabulary.token_bytes(token)).lstrip()
            if was_open:
                answer = self._guides.tokenizer.tokenize_bytes(rest) if rest else []
            elif thought.is_open and self._matcher:
                self._matcher.reset()  # it may have taken white space
                answer = []
            elif thought.may_open and self._num_opening and self._matcher:
                self._must_open = self._must_open or not self._matcher.validate_tokens(answer)
                answer = [] if self._must_open else answer
        if self._matcher and answer and not self._matcher.is_stopped():
            self._matcher.consume_tokens(answer)

    def _grammar_mask(self, matcher: LLMatcher) -> Mask:
        mask = self._guides.trim(matcher.compute_bitmask())
        if matcher.is_error():
            raise GrammarError(matcher.get_error().partition("\n")[0][:500])
        if not mask.any():
            raise GrammarError("no token of this model can go on with the reply")
        return mask


class MaskDeadline:
    """The time that one step has left to wait for grammar masks, which all its requests share."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def wait_for(self, mask: Future[Any]) -> bool:
        if not mask.done() and self._seconds > 0:
            started = time.perf_counter()
            wait([mask], self._seconds)
            self._seconds -= time.perf_counter() - started
        return mask.done()


def _num_matched(mark: list[int], num_before: int, token: int) -> int:
    """How many of the mark's tokens end the reply, with this one. A whole mark counts as none."""
    return (num_before + 1 if token == mark[num_before] else int(token == mark[0])) % len(mark)
