"""Tools that join a conversation late must not change the prompt before that point."""

import anthropic
import pytest

from gateway.limits import MAX_TOOLS
from tests.gateway.dialects.agent import PARAMETERS, call, prompt_of
from tests.gateway.harness import says

SEARCH = {"name": "search", "input_schema": {"type": "object"}}
WEATHER = {"name": "weather", "description": "Of a city", "input_schema": PARAMETERS, "defer_loading": True}
QUESTION = {"role": "user", "content": "Weather?"}
BY_NAME = {"type": "tool_reference", "name": "weather"}
BY_VALUE = {"type": "tool_definition", "definition": WEATHER}
SEARCHED = [
    {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "search", "input": {}}]},
    {
        "role": "user",
        "content": [
            {
                "type": "tool_result",
                "tool_use_id": "a",
                "content": [{"type": "tool_reference", "tool_name": "weather"}],
            },
            {"type": "text", "text": "Tool loaded."},
        ],
    },
]


def changed(kind, tool):
    return [
        {"role": "assistant", "content": "How?"},
        {"role": "system", "content": [{"type": f"tool_{kind}", "tool": tool}]},
    ]


@pytest.fixture
def ask(claude, scheduler):
    def ask(tools, later=(), **options):
        reply = claude.beta.messages.create(
            model="any", max_tokens=200, messages=[QUESTION, *later], tools=tools, **options
        )
        return prompt_of(scheduler.next_submit()).removesuffix("<think></think>"), reply

    return ask


@pytest.mark.parametrize(
    ("declared", "later"),
    [([WEATHER], SEARCHED), ([WEATHER], changed("addition", BY_NAME)), ([], changed("addition", BY_VALUE))],
    ids=["found by a search", "added by name", "added by value"],
)
def test_a_late_tool_is_described_in_place_and_can_be_called(ask, scheduler, declared, later):
    before, _ = ask([SEARCH])
    assert ask([*declared, SEARCH])[0] == before
    scheduler.script = says(call(city="Oslo"))
    after, reply = ask([*declared, SEARCH], later * 2)
    assert after.startswith(before)
    assert '{"name": "weather", "description": "Of a city", "parameters": {"type": "object", "prop' in after
    assert after.count("|user:") == 1
    assert [(block.name, block.input) for block in reply.content] == [("weather", {"city": "Oslo"})]


def test_a_tool_that_is_found_again_is_not_described_again(ask):
    assert ask([WEATHER, SEARCH], SEARCHED * 3)[0].count("Of a city") == 1


def test_a_removal_is_told_in_place(ask):
    tools = [WEATHER | {"defer_loading": False}]
    told = "<think></think>How?;|system:The tool weather is no longer available.;|assistant:"
    assert ask(tools, changed("removal", BY_NAME))[0] == ask(tools)[0] + told


@pytest.mark.parametrize(
    ("tools", "options"),
    [
        ([WEATHER], {}),
        ([WEATHER, SEARCH, {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}], {}),
        ([WEATHER, SEARCH], {"tool_choice": {"type": "tool", "name": "weather"}}),
        ([], {"later": changed("addition", BY_VALUE)}),
    ],
    ids=["alone", "left to the provider's search", "required", "added to none"],
)
def test_a_tool_that_the_model_could_not_otherwise_use_is_listed(ask, tools, options):
    assert "Of a city" in ask(tools, **options)[0].partition("|user:")[0]


@pytest.mark.parametrize(
    ("later", "words"),
    [
        (changed("addition", None), "needs a tool"),
        (changed("removal", {"type": "tool_reference"}), "needs a name"),
        (changed("addition", {"type": "mcp_toolset_reference"}), r"tool\.type"),
        (changed("addition", BY_VALUE) * MAX_TOOLS, f"more than {MAX_TOOLS} tools"),
    ],
)
def test_a_bad_change_is_named(ask, later, words):
    with pytest.raises(anthropic.BadRequestError, match=words):
        ask([SEARCH], later)
