"""`allowed_tools`, and custom tools in chat."""

import json

import openai
import pytest

from tests.gateway.dialects.agent import WEATHER, call, prompt_of
from tests.gateway.harness import chat_body, says, stream_data

CLOCK = {"name": "clock"}
TOOLS = [{"type": "function", "function": each} for each in (WEATHER, CLOCK)]
GRAMMAR = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "SELECT .*"}}
SQL = {"type": "custom", "custom": {"name": "sql", "description": "Runs a query", "format": GRAMMAR}}
QUERY = 'SELECT "å"\nFROM b'


def in_chat(client, mode=None, names=()):
    allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": name}} for name in names]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed} if mode else "auto"
    message = client.chat.completions.create(**chat_body(tools=TOOLS, tool_choice=choice)).choices[0].message
    return message.content or "", [each.function.name for each in message.tool_calls or []]


def in_responses(client, mode=None, names=()):
    allowed = [{"type": "web_search"}, *({"type": "function", "name": name} for name in names)]
    choice = {"type": "allowed_tools", "mode": mode, "tools": allowed} if mode else "auto"
    tools = [{"type": "function", **each} for each in (WEATHER, CLOCK)]
    reply = client.responses.create(model="any", input="Hi", tools=tools, tool_choice=choice, store=False)
    assert reply.to_dict()["tool_choice"] == choice
    return reply.output_text, [item.name for item in reply.output if item.type == "function_call"]


in_each_dialect = pytest.mark.parametrize("ask", [in_chat, in_responses])


@in_each_dialect
def test_allowed_tools_keep_the_prompt_and_narrow_the_grammar(client, scheduler, ask):
    ask(client)
    ask(client, "auto", ["clock"])
    ask(client, "required", ["clock"])
    free, optional, required = (scheduler.next_submit() for _ in range(3))
    assert free.prompt == optional.prompt == required.prompt
    assert "clock" in required.sampling.grammar and "weather" not in required.sampling.grammar


@in_each_dialect
def test_a_call_of_a_tool_that_is_not_allowed_is_only_text(client, scheduler, ask):
    scheduler.script = says(call(city="Lima") + call("clock"))
    text, called = ask(client, "auto", ["clock"])
    assert (json.loads(text), called) == ({"name": "weather", "arguments": {"city": "Lima"}}, ["clock"])
    assert ask(client, "auto", [])[1] == []


@in_each_dialect
@pytest.mark.parametrize(("mode", "names", "words"), [("auto", ["other"], "not among"), ("required", [], "none of")])
def test_allowed_tools_must_be_offered(client, ask, mode, names, words):
    with pytest.raises(openai.BadRequestError, match=words):
        ask(client, mode, names)


def test_a_custom_call_returns_to_the_prompt_as_the_model_wrote_it(client, scheduler):
    turn = call("sql", input=QUERY) + call("clock")
    scheduler.script = says(turn)
    body = chat_body(tools=[SQL, *TOOLS])
    message = client.chat.completions.create(**body).choices[0].message
    custom, function = message.tool_calls
    assert (custom.type, custom.custom.name, custom.custom.input, function.type) == ("custom", "sql", QUERY, "function")
    assert "regex grammar:\\nSELECT .*" in prompt_of(scheduler.next_submit())

    result = {"role": "tool", "tool_call_id": custom.id, "content": "1"}
    client.chat.completions.create(**body | {"messages": [*body["messages"], message, result]})
    assert f"|assistant:{turn};" in prompt_of(scheduler.next_submit())


@pytest.mark.parametrize("logprobs", [False, True])
def test_a_streamed_custom_call_has_its_text_before_whatever_follows(http, scheduler, logprobs):
    scheduler.script = says(call("sql", input=QUERY) + call("sql", input="2"))
    body = chat_body(tools=[SQL], stream=True, n=2, logprobs=logprobs)
    *chunks, _ = stream_data(http.post("/v1/chat/completions", json=body))
    for index in range(2):
        *choices, last = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        deltas = [each for choice in choices for each in choice["delta"].get("tool_calls", [])]
        start = {"name": "sql", "input": ""}
        expected = [(0, start), (0, {"input": QUERY}), (1, start), (1, {"input": "2"})]
        assert [(each["index"], each["custom"]) for each in deltas] == expected
        assert last["finish_reason"] == "tool_calls"


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "custom", "custom": {"name": "sql"}},
        {"type": "allowed_tools", "mode": "required", "tools": [SQL]},
    ],
)
def test_a_custom_tool_can_be_required(client, scheduler, choice):
    client.chat.completions.create(**chat_body(tools=[SQL, *TOOLS], tool_choice=choice))
    grammar = scheduler.next_submit().sampling.grammar
    assert "sql" in grammar and "clock" not in grammar
