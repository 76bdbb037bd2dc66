"""Grammars and reasoning budgets, on a random model that would never follow them by itself."""

import json
import re
import threading

import jsonschema
import pytest
from llguidance import LLMatcher

from engine.sampling.guide import Guide
from engine.sampling.reasoning import ReasoningReader
from ktcore.messages import Thought
from tests.engine.rig import PROMPT
from tests.engine.stepping import Stepper
from tests.tiny_models import BOS, EOS

SCHEMA = {
    "type": "object",
    "properties": {"mood": {"enum": ["calm", "Ω 龘🦉"]}, "n": {"type": "integer", "minimum": 0, "maximum": 999}},
    "required": ["mood", "n"],
    "additionalProperties": False,
}
JSON = LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False})
DIGITS = LLMatcher.grammar_from_regex("[0-9]{5}")


@pytest.fixture
def stepper(tiny):
    return Stepper(tiny("granitemoe").folder)


@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 1.0}, {"temperature": 2.0, "top_k": 20, "top_p": 0.9}], ids=str
)
def test_a_reply_follows_its_grammar_and_then_ends(stepper, sampling):
    replies = [stepper.submit(PROMPT[seed:], 80, grammar=JSON, seed=seed, **sampling) for seed in range(6)]
    for reply in map(stepper.finish, replies):
        assert (reply.tokens[-1], reply.finish_reason) == (EOS, "stop")
        jsonschema.validate(json.loads(stepper.spell(reply.tokens[:-1])), SCHEMA)


@pytest.mark.parametrize("budget", [0, 7])
def test_a_spent_thought_is_closed_and_the_grammar_starts_after_it(stepper, budget):
    thought = Thought("<think>", "</think>", is_open=True, budget=budget)
    reply = stepper.generate(PROMPT, 40, grammar=DIGITS, thought=thought, logit_bias=[(EOS, 100)])
    assert re.fullmatch(rb"</think>[0-9]{5}</s>", stepper.spell(reply.tokens[budget:]))


def test_a_budget_alone_leaves_the_answer_free(stepper):
    closed = stepper.generate(PROMPT, 30, stop_tokens=(), thought=Thought("<t>", "</t>", True, 4)).tokens
    assert closed[:8] == stepper.generate(PROMPT, 4, stop_tokens=()).tokens + stepper.tokens_of("</t>")
    assert closed[8:] == stepper.generate(PROMPT + closed[:8], 22, stop_tokens=()).tokens


@pytest.mark.parametrize(("bias", "form"), [(100, rb"<s>(<s>){2}\)[0-9]{5}</s>"), (-100, rb"[0-9]{5}</s>")])
def test_under_a_grammar_the_model_chooses_whether_to_think(stepper, bias, form):
    thought = Thought("<s>", ")", is_open=False, budget=3)
    reply = stepper.generate(PROMPT, 40, grammar=DIGITS, thought=thought, logit_bias=[(BOS, bias)])
    assert re.fullmatch(form, stepper.spell(reply.tokens))


def test_an_opening_of_several_tokens_may_share_its_start_with_the_grammar(stepper):
    grammar, thought = LLMatcher.grammar_from_regex("qa[0-9]"), Thought("qzj", ")", is_open=False, budget=3)
    for letter, form in (("z", rb"qzj\)qa[0-9]</s>"), ("a", rb"qa[0-9]</s>")):
        bias = [(*stepper.tokens_of("q"), 50), (*stepper.tokens_of(letter), 100)]
        reply = stepper.generate(PROMPT, 40, grammar=grammar, thought=thought, logit_bias=bias)
        assert re.fullmatch(form, stepper.spell(reply.tokens))


def test_a_budget_that_runs_out_inside_the_closing_mark_only_finishes_it(stepper):
    mark = stepper.tokens_of("</t>")
    reply = stepper.generate(PROMPT, 20, output=mark[:2], grammar=DIGITS, thought=Thought("<t>", "</t>", True, 2))
    assert re.fullmatch(rb"</t>[0-9]{5}</s>", stepper.spell(mark[:2] + reply.tokens))


def test_a_reply_resumes_from_any_point_with_the_same_tokens(stepper):
    options = {"grammar": JSON, "thought": Thought("<t>", "</t>", True, 3), "temperature": 1.0}
    options |= {"frequency_penalty": 0.7, "presence_penalty": 0.3, "repetition_penalty": 1.2}
    whole = stepper.generate(PROMPT, 60, **options).tokens
    for cut in range(1, len(whole)):
        assert stepper.generate(PROMPT, 60, output=whole[:cut], **options).tokens == whole[cut:]


def test_a_broken_grammar_fails_only_its_own_request(stepper):
    bad, good = stepper.submit(PROMPT, 9, grammar="start: nothing"), stepper.submit(PROMPT, 9, grammar=DIGITS)
    assert "could not be enforced" in stepper.finish(bad).error
    assert stepper.finish(good).finish_reason == "stop"


def test_a_slow_grammar_holds_up_only_its_own_request(stepper, monkeypatch):
    expected = stepper.generate(PROMPT[:32], 9, grammar=DIGITS, num_logprobs=1)
    compiled, begin = threading.Event(), Guide._begin
    monkeypatch.setattr(Guide, "_begin", lambda guide, reply: compiled.wait(60) and begin(guide, reply))
    slow = stepper.submit(PROMPT[:32], 9, grammar=DIGITS, num_logprobs=1)
    assert len(stepper.generate(PROMPT, 20, stop_tokens=()).tokens) == 20
    assert slow.tokens == []
    compiled.set()
    assert stepper.finish(slow) == expected


@pytest.mark.parametrize(
    ("pieces", "states", "rest"),
    [
        (["\n", "<th", "ink>a", "</", "think> {"], "??++-", b" {"),
        (["<think></think>"], "-", b""),
        (["<th", "e", "<think>"], "?--", b""),
    ],
)
def test_marks_are_found_whatever_tokens_spell_them(pieces, states, rest):
    reader, seen = ReasoningReader(Thought("<think>", "</think>", is_open=False)), ""
    for piece in pieces:
        last = reader.read(piece.encode())
        seen += "+" if reader.is_open else "?" if reader.may_open else "-"
    assert (seen, last) == (states, rest)
