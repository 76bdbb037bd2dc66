import re

import anthropic
import pytest

from tests.gateway.dialects.agent import CONTEXT, FULL_TURN, PARAMETERS, after_full_turn, call, prompt_of
from tests.gateway.harness import says

TOOLS = [{"name": "weather", "input_schema": PARAMETERS, "cache_control": {"type": "ephemeral"}}]
QUESTION = {"role": "user", "content": "Weather?"}
THINKING = {"type": "enabled", "budget_tokens": 1024}


def body(**options):
    return {"model": "claude", "max_tokens": 128_000, "messages": [QUESTION]} | options


def final_message(claude, streamed, **options):
    if not streamed:
        return claude.messages.create(**body(**options))
    with claude.messages.stream(**body(**options)) as stream:
        return stream.get_final_message()


@pytest.mark.parametrize("streamed", [False, True])
def test_a_turn_with_thinking_and_calls_returns_to_the_prompt_as_the_model_wrote_it(claude, scheduler, streamed):
    scheduler.script = says(FULL_TURN)
    reply = final_message(claude, streamed, tools=TOOLS, thinking=THINKING)
    thought, text, *calls = reply.content
    assert (thought.thinking, text.text, reply.stop_reason) == ("Two cities.", "Checking.", "tool_use")
    assert thought.signature
    assert [(each.name, each.input["city"]) for each in calls] == [("weather", "Tromsø"), ("weather", "Lima")]
    submit = scheduler.next_submit()
    assert submit.sampling.thought.budget == 1024
    size, usage = len(submit.prompt), reply.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (size - size // 2, size // 2)
    assert usage.output_tokens == len(FULL_TURN.encode()) + 1

    results = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": "cold"},
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": [{"type": "text", "text": "mild"}]},
    ]
    history = [QUESTION, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    final_message(claude, streamed, messages=history, tools=TOOLS, thinking={"type": "adaptive"})
    assert prompt_of(scheduler.next_submit()).endswith(after_full_turn(calls[0].id, calls[1].id))


@pytest.mark.parametrize("as_blocks", [False, True])
def test_the_billing_line_never_reaches_the_prompt(claude, scheduler, as_blocks):
    lines = ["x-anthropic-billing-header: cc_version=2.1.1.a1; cc_entrypoint=cli; cch=1fdf3;", "Be brief."]
    claude.messages.create(
        **body(system=[{"type": "text", "text": t} for t in lines] if as_blocks else "\n".join(lines))
    )
    assert prompt_of(scheduler.next_submit()).startswith("|system:Be brief.;|user:Weather?;")


def test_system_messages_failed_results_and_text_keep_their_places(claude, scheduler):
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "no sky", "is_error": True}
    messages = [
        QUESTION,
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, use]},
        {"role": "user", "content": [result, {"type": "text", "text": "Again."}]},
        {"role": "system", "content": "Hurry."},
        {"role": "assistant", "content": "It is"},
    ]
    claude.messages.create(**body(messages=messages, tools=TOOLS))
    ending = f"</think>{call(city='Oslo')};|tool:[a]Error: no sky;|user:Again.;|system:Hurry.;|assistant:It is"
    assert prompt_of(scheduler.next_submit()).endswith(ending)


@pytest.mark.parametrize("kind", ["image", "document"])
def test_the_model_is_told_of_a_result_that_it_cannot_read(claude, scheduler, kind):
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    parts = [{"type": "text", "text": "A map:"}, {"type": kind, "source": {"type": "base64", "data": "AAAA"}}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": parts}
    messages = [QUESTION, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    claude.messages.create(**body(messages=messages, tools=TOOLS))
    told = f"|tool:[a]A map:\nError: you can read only text, so this {kind} is not shown.;"
    assert told in prompt_of(scheduler.next_submit())


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({}, ("end_turn", None)),
        ({"stop_sequences": ["x", "ll"]}, ("stop_sequence", "ll")),
        ({"max_tokens": 2}, ("max_tokens", None)),
        ({"messages": [{"role": "user", "content": "a" * (CONTEXT - 35)}]}, ("model_context_window_exceeded", None)),
    ],
)
def test_stop_reasons(claude, streamed, options, ending):
    reply = final_message(claude, streamed, **options)
    assert (reply.stop_reason, reply.stop_sequence) == ending


def test_a_cut_off_call_has_no_arguments_that_a_tool_would_take(claude, scheduler):
    scheduler.script = says(call(city="x" * 100))
    reply = claude.messages.create(**body(tools=TOOLS, max_tokens=90))
    assert (reply.stop_reason, list(reply.content[0].input)) == ("max_tokens", ["invalid_json"])


def test_a_forced_tool_and_a_schema_become_grammars(claude, scheduler):
    claude.messages.create(**body(tools=TOOLS, tool_choice={"type": "any"}))
    assert "weather" in scheduler.next_submit().sampling.grammar
    claude.messages.create(**body(output_config={"format": {"type": "json_schema", "schema": PARAMETERS}}))
    assert "city" in scheduler.next_submit().sampling.grammar


def test_the_count_is_the_prompts_and_an_overflow_is_worded_as_claude_code_reads_it(claude, scheduler):
    prompt = {"model": "claude", "messages": [QUESTION], "system": "Be brief.", "tools": TOOLS}
    claude.messages.create(**body(**prompt))
    assert claude.messages.count_tokens(**prompt).input_tokens == len(scheduler.next_submit().prompt)

    prompt["system"] = "a" * CONTEXT
    with pytest.raises(anthropic.BadRequestError) as caught:
        claude.messages.create(**body(**prompt), stream=True)
    error = caught.value.body["error"]
    counted, limit = re.fullmatch(r"prompt is too long: (\d+) tokens > (\d+) maximum", error["message"]).groups()
    assert (int(counted), int(limit)) == (claude.messages.count_tokens(**prompt).input_tokens, CONTEXT - 1)
    assert error["type"] == "invalid_request_error"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]},
            r"\[0\]: Could not process image.*only text",
        ),
        ({"messages": [{"role": "user", "content": [{"type": "tool_use"}]}]}, "cannot hold a tool_use"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "not among the tools"),
    ],
)
def test_what_cannot_be_honoured_is_named(claude, options, words):
    with pytest.raises(anthropic.BadRequestError, match=words):
        claude.messages.create(**body(**options))
