"""gpt-oss's channels: read, written, and enforced by the engine's own masks."""

import json
import random

import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.sampling.guide import Guides
from gateway.chat.parsing import parser_for
from gateway.chat.parsing.calls import OfferedTools
from gateway.chat.parsing.event_buffer import EventBuffer
from gateway.chat.parsing.reply import ReplyForm
from gateway.events import CallArguments, Choice
from gateway.request import Conversation, Message, Tool, ToolCall
from tests.gateway.chat.families import (
    CALLED,
    END,
    HARMONY_CALL,
    MARK_KINDS,
    TOOLS,
    events_of,
    gathered,
    hear,
    job_for,
    model_of,
    template_of,
)
from tests.gateway.chat.test_calls import TYPED_ARGUMENTS, TYPED_TOOL, seeded
from tests.gateway.chat.test_grammars import MOOD, STRICT

MODEL = model_of("harmony")
ANALYSIS, PREAMBLE, FINAL = (f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final"))
NEXT = "<|end|><|start|>assistant"
WHOLE_TURN = f"{ANALYSIS}So, é.{NEXT}{PREAMBLE}Looking.{NEXT}{HARMONY_CALL}"
ASK = Message("user", "Hi")


def prompt_of(messages, tools=TOOLS, answer_schema=None, **chat):
    return template_of("harmony").render(Conversation(messages, tools, **chat), answer_schema).text


@pytest.mark.parametrize("marks", MARK_KINDS)
def test_each_channel_goes_to_its_place(marks):
    model = model_of("harmony", marks)
    heard = hear(model, WHOLE_TURN, thinking=None)
    assert (heard.reasoning, heard.text, heard.calls) == ("So, é.", "Looking.", CALLED[:1])
    assert heard.finish.reason == "tool_calls"
    job, thought = job_for(model, thinking=None, tools=[]), model.vocabulary.encode(f"{ANALYSIS}So.<|end|>")
    heard = gathered(events_of(job, thought + model.vocabulary.encode(f"<|start|>assistant{FINAL} Yes.\n")))
    assert (heard.reasoning, heard.text, heard.finish.reason) == ("So.", " Yes.\n", "stop")
    assert job.detokenizer.num_reasoning_tokens == len(thought)


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.run<|channel|>commentary json",
        "<|channel|>analysis to=functions.run code",
        "<|channel|>commentary to=functions.run<|channel|>commentary<|constrain|>json",
        "<|channel|>commentary to=assistant<|channel|>commentary to=run",
        "<|channel|>commentary?<|end|><|start|>assistant<|channel|>commentary to=functions.run",
    ],
)
def test_the_headers_that_models_really_write_are_understood(header):
    heard = hear(MODEL, header + '<|message|> {"command": "a\nb"}}')
    assert (heard.text, heard.calls, heard.finish.reason) == ("", [("run", {"command": "a\nb"})], "tool_calls")


@pytest.mark.parametrize(
    ("output", "reasoning", "text"),
    [
        (" No header.", "", " No header."),
        (f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}{PREAMBLE}c{NEXT}{FINAL}d", "a\n\nb", "c\n\nd"),
        (f"{ANALYSIS}a{FINAL}b", "a", "b"),
        (f"{PREAMBLE[:-11]}<|channel|>final <|constrain|>json<|message|>{{}}", "", "{}"),
        (f"<|channel|>We must look.{NEXT}{FINAL}b", "We must look.", "b"),
        ("<|channel|>final Hello", "", "Hello"),
        (HARMONY_CALL, HARMONY_CALL.partition("<|message|>")[2], ""),
    ],
)
def test_without_tools_no_words_are_lost_and_no_mark_leaks(output, reasoning, text):
    heard = hear(MODEL, output, tools=[])
    assert (heard.reasoning, heard.text, heard.calls) == (reasoning, text, [])


@pytest.mark.parametrize(("body", "arguments"), [("", "{}"), ("print(1)", "print(1)")])
def test_a_call_without_an_object_is_passed_on(body, arguments):
    heard = hear(MODEL, f"<|channel|>analysis to=python<|message|>{body}")
    assert (heard.raw_calls, heard.finish.reason) == ([["python", arguments]], "tool_calls")


def test_a_turn_cut_anywhere_reports_length_and_leaks_nothing():
    tokens = MODEL.vocabulary.encode(WHOLE_TURN.replace("é", "e"))
    whole = hear(MODEL, tokens)
    for length in range(1, len(tokens)):
        heard = hear(MODEL, tokens[:length], "length")
        assert whole.reasoning.startswith(heard.reasoning) and whole.text.startswith(heard.text)
        assert all(whole.raw_calls[0][1].startswith(arguments) for _, arguments in heard.raw_calls)
        assert heard.finish.reason == "length"
    assert hear(MODEL, tokens[:-3]).finish.reason == "length"


def test_arguments_stream():
    events = events_of(job_for(MODEL), MODEL.vocabulary.encode(HARMONY_CALL))
    assert [event.text for event in events if isinstance(event, CallArguments)] == list(json.dumps(CALLED[0][1]))


def test_stop_strings_never_end_the_reasoning():
    job = job_for(MODEL, thinking=None, options={"stop_strings": [".", "<|end|>"]})
    heard = gathered(events_of(job, MODEL.vocabulary.encode(f"{ANALYSIS}a. b.{NEXT}{FINAL}c. d")))
    assert (heard.reasoning, heard.text, set(job.submit.stop_tokens)) == ("a. b.", "c", MODEL.vocabulary.end_tokens)


def parsed(pieces, is_cut):
    buffer, choice = EventBuffer(0, ["stop"]), Choice()
    parser = parser_for(ReplyForm(model_of("harmony", "spelled").syntax, offer=OfferedTools({"run": {}})), buffer)
    for piece in pieces:
        parser.feed(piece)
    parser.finish(is_cut)
    buffer.say("", final=True)
    for event in buffer.drain():
        choice.add(event)
    return [(block.kind, block.name, block.text) for block in choice.blocks], buffer.is_in_call


_PLACES = st.integers(0, len(WHOLE_TURN))
_FRAGMENTS = st.one_of(
    st.sampled_from([WHOLE_TURN, ANALYSIS, FINAL, NEXT, "<|call|>", " to=run<|message|>", " ", "stop", "\\", '"']),
    _PLACES.map(lambda place: WHOLE_TURN[:place]),
    _PLACES.map(lambda place: WHOLE_TURN[place:]),
)


@seeded
@given(st.lists(_FRAGMENTS, max_size=6).map("".join), st.data(), st.booleans())
def test_any_split_of_any_output_gives_the_same_result(output, data, is_cut):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(output)))))
    pieces = [output[start:end] for start, end in zip([0, *cuts], [*cuts, len(output)], strict=True)]
    assert parsed([output], is_cut) == parsed(pieces, is_cut) == parsed(output, is_cut)


@seeded
@given(st.lists(TYPED_ARGUMENTS, min_size=1, max_size=3), st.sampled_from(MARK_KINDS))
def test_a_turn_in_the_history_parses_back_to_itself(arguments, marks):
    calls = [ToolCall(f"id{n}", TYPED_TOOL.name, json.dumps(each)) for n, each in enumerate(arguments)]
    prompt = prompt_of([ASK, Message("assistant", "Remark", reasoning="So", tool_calls=calls)], invites_reply=False)
    heard = hear(model_of("harmony", marks), prompt.partition(f"Hi{NEXT}")[2], tools=[TYPED_TOOL])
    assert (heard.reasoning, heard.text) == ("So", "Remark")
    assert heard.calls == [(TYPED_TOOL.name, each) for each in arguments]


def test_the_next_prompt_holds_the_turn_as_written_until_an_answer_drops_its_reasoning():
    call = ToolCall("a", "run", json.dumps(CALLED[0][1]))
    loop = [ASK, Message("assistant", "Looking.", reasoning="So, é.", tool_calls=[call]), Message("tool", 'a\n"b"')]
    result = '<|call|><|start|>functions.run to=assistant<|channel|>commentary<|message|>a\n"b"'
    opening = prompt_of([ASK])  # first, as it sets the conversation's date
    assert prompt_of(loop) == opening + WHOLE_TURN + result + NEXT
    later = prompt_of([*loop, Message("assistant", "Done", reasoning="Thus"), Message("system", "Note")])
    assert "analysis" not in later and later.endswith(f"{FINAL}Done<|end|><|start|>developer<|message|>Note{NEXT}")


@pytest.mark.parametrize(("effort", "level"), [(None, "medium"), ("low", "low"), ("minimal", "low"), ("max", "high")])
def test_an_effort_becomes_one_that_the_model_knows(effort, level):
    assert f"Reasoning: {level}<|end|>" in prompt_of([ASK], reasoning_effort=effort)


def test_thinking_is_turned_off_or_on_at_the_end_of_the_prompt():
    assert prompt_of([ASK], thinking=False) == prompt_of([ASK]) + ANALYSIS + NEXT
    assert template_of("harmony", True).render(Conversation([ASK], TOOLS)).text == prompt_of([ASK]) + ANALYSIS


@pytest.mark.parametrize(
    ("message", "ending", "reasoning", "text"),
    [
        (Message("assistant", reasoning="So"), f"{ANALYSIS}So", " to=3", ""),
        (Message("assistant", "Yes", reasoning="So"), f"{ANALYSIS}So{NEXT}{FINAL}Yes", "", " to=3"),
        (Message("assistant", "Yes"), f"{FINAL}Yes", "", " to=3"),
    ],
)
def test_a_thought_or_an_answer_is_continued(message, ending, reasoning, text):
    chat = {"messages": [ASK, message], "continues_last": True}
    assert prompt_of(**chat) == prompt_of([ASK]) + ending
    heard = hear(MODEL, " to=3", **chat)
    assert (heard.reasoning, heard.text) == (reasoning, text)


def test_schemas_that_the_template_would_lose_or_fail_on_reach_the_prompt():
    nested = {"type": "array", "items": {"$ref": "#/$defs/task"}}
    numbered = {"type": "integer", "enum": [1, 2], "default": 2}
    definitions = {"task": {"type": "object", "properties": {"due": {"type": "string"}}}}
    properties = {"tasks": nested, "level": numbered, "note": {"type": "string", "description": 7}, "any": True}
    prompt = prompt_of([ASK], [Tool("plan", parameters={"properties": properties, "$defs": definitions})])
    assert all(json.dumps(each) in prompt for each in (nested, numbered, definitions))
    assert "JSON schema" not in prompt_of([ASK])


@pytest.mark.parametrize("tools", [TOOLS, []])
def test_the_answers_schema_ends_the_instructions(tools):
    instructions = prompt_of([ASK], tools, MOOD).split("<|start|>")[2]
    assert instructions.startswith("developer") and instructions.endswith(f"## answer\n\n{json.dumps(MOOD)}<|end|>")


def guided(job, wish, seed=0):
    """A model that says `wish` as far as the masks let it, and then anything that they allow but more thought."""
    generator, wanted, reply = random.Random(seed), MODEL.vocabulary.encode(wish), []
    guides = Guides(MODEL.vocabulary, 300, 1)
    guide = guides.start(job.submit.sampling, [])
    with guides.threads:
        while True:
            mask = guide.mask.result()
            allowed = list(range(300)) if mask is None else np.flatnonzero(np.unpackbits(mask, bitorder="little"))
            if wanted and wanted[0] not in allowed:
                wanted = []
            endings = [token for token in (END, *MODEL.vocabulary.encode("<|end|>c")) if token in allowed]
            if len(allowed) > 100 and not any(token >= END for token in endings):  # within a string
                endings = [ord('"')] if generator.random() < 0.3 else []
            token = wanted.pop(0) if wanted else int(endings[0] if endings else generator.choice(allowed))
            if token in MODEL.vocabulary.end_tokens:
                resumed = guides.start(job.submit.sampling, reply).mask.result()
                assert np.array_equal(resumed, mask)
                return gathered(events_of(job, reply))
            reply.append(token)
            guide.advance(token)


@pytest.mark.parametrize(
    ("thinking", "wish", "reasoning"),
    [
        (None, f"{ANALYSIS}So<|end|>oops", "So"),
        (None, f"{ANALYSIS}So{FINAL}No", "So"),
        (None, f"{FINAL}No", ""),
        (False, f"{ANALYSIS}So", ""),
    ],
)
def test_calls_and_schemas_are_enforced_after_any_reasoning(thinking, wish, reasoning):
    for seed in range(3):
        job = job_for(MODEL, thinking=thinking, tools=[Tool("f", parameters=STRICT)], tool_choice="required")
        heard = guided(job, wish, seed)
        [(name, arguments)] = heard.calls
        assert (heard.reasoning, heard.text, name) == (reasoning, "", "f")
        jsonschema.validate(arguments, STRICT)
        heard = guided(job_for(MODEL, thinking=thinking, tools=[], options={"answer_schema": STRICT}), wish, seed)
        assert heard.reasoning == reasoning
        jsonschema.validate(json.loads(heard.text), STRICT)


def test_a_tool_can_be_called_beside_a_schema():
    assert guided(job_for(MODEL, options={"answer_schema": MOOD}), HARMONY_CALL).calls == CALLED[:1]


def test_choosing_no_tool_leaves_only_the_final_channel():
    heard = guided(job_for(MODEL, thinking=None, tool_choice="none"), f"{ANALYSIS}So{NEXT}{HARMONY_CALL}")
    assert heard.reasoning == "So" and "command" not in heard.text
    assert guided(job_for(MODEL, tool_choice="none"), f"{FINAL}Free <text>\n").text.startswith("Free <text>\n")


def test_a_budget_ends_the_reasoning_for_good():
    def job(**chat):
        budget = len(MODEL.vocabulary.encode(ANALYSIS + "abc"))
        return job_for(MODEL, thinking=None, options={"reasoning_budget": budget}, **chat)

    assert guided(job(tool_choice="required"), f"{ANALYSIS}abcdef").reasoning == "abc"
    assert guided(job(), f"{ANALYSIS}abc{NEXT}{HARMONY_CALL}").calls == CALLED[:1]
    assert guided(job(), f"{ANALYSIS}abc{NEXT}{ANALYSIS}more").reasoning == "abc"
