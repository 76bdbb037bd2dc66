"""Options that clients bring from other servers, and those that they leave to this one."""

import pytest

from tests.gateway.dialects.agent import CONTEXT, TEMPLATE, prompt_of
from tests.gateway.harness import chat_body, running_gateway, says, stream_data, write_model

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
MESSAGES, OLLAMA = "/v1/messages", "/api/chat"
BODIES = {
    CHAT: chat_body(),
    COMPLETIONS: {"prompt": "Hi"},
    RESPONSES: {"input": "Hi", "store": False},
    MESSAGES: chat_body(),
    OLLAMA: chat_body(stream=False),
}
BOTH = {"reasoning_content", "reasoning"}
ZED = "Zed/0.230.1 (linux; x86_64)"


def submitted(http, scheduler, path, options):
    response = http.post(path, json=BODIES[path] | ({"options": options} if path == OLLAMA else options))
    assert response.status_code == 200, response.text
    return scheduler.next_submit()


def reasoning_fields(http, scheduler, user_agent):
    """Those of a plain reply, which a stream must share."""
    scheduler.script = says("<think>Hm.</think>Yes")
    headers = {"User-Agent": user_agent}
    message = http.post(CHAT, json=chat_body(), headers=headers).json()["choices"][0]["message"]
    *chunks, _ = stream_data(http.post(CHAT, json=chat_body(stream=True), headers=headers))
    streamed = {name: "".join(chunk["choices"][0]["delta"].get(name, "") for chunk in chunks) for name in BOTH}
    assert streamed == {name: "Hm." if name in message else "" for name in BOTH}
    return {name for name in BOTH if message.get(name) == "Hm."}


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, OLLAMA])
def test_a_seed_of_minus_one_is_drawn_anew(http, scheduler, path):
    first, second, fixed = (submitted(http, scheduler, path, {"seed": seed}).sampling.seed for seed in (-1, -1, -2))
    assert first != second and fixed == 2**64 - 2


@pytest.mark.parametrize(
    ("path", "name"),
    [
        (CHAT, "max_tokens"),
        (CHAT, "max_completion_tokens"),
        (COMPLETIONS, "max_tokens"),
        (RESPONSES, "max_output_tokens"),
        (MESSAGES, "max_tokens"),
    ],
)
def test_a_cap_of_minus_one_is_none(http, scheduler, path, name):
    submit = submitted(http, scheduler, path, {name: -1})
    assert submit.max_tokens == CONTEXT - len(submit.prompt)
    assert http.post(path, json=BODIES[path] | {name: -2}).status_code == 400


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES])
def test_repeat_penalty_is_the_repetition_penalty(http, scheduler, path):
    given = [{"repeat_penalty": 1.3}, {"repeat_penalty": 1.3, "repetition_penalty": 1.1}, {"repeat_penalty": "x"}]
    assert [submitted(http, scheduler, path, each).sampling.repetition_penalty for each in given] == [1.3, 1.1, 1]


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({"thinking": {"type": "disabled"}}, "<think></think>"),
        ({"thinking": False}, "<think></think>"),
        ({"enable_thinking": False}, "<think></think>"),
        ({"think": False}, "<think></think>"),
        ({"reasoning": {"enabled": False}}, "<think></think>"),
        ({"reasoning": {"effort": "none"}}, "<think></think>"),
        ({"reasoning": {"effort": "low"}}, "(low)"),
        ({"reasoning": {"effort": "low"}, "thinking": {"type": "enabled"}}, "(low)"),
        ({"reasoning": {"effort": "low"}, "thinking": {"type": "disabled"}}, "<think></think>"),
        ({"reasoning": {"effort": "none"}, "enable_thinking": True}, ""),
        ({"enable_thinking": False, "chat_template_kwargs": {"enable_thinking": True}}, ""),
        ({"thinking": "deep", "enable_thinking": [], "think": {}}, ""),
    ],
)
def test_thinking_switches(http, scheduler, path, options, ending):
    assert prompt_of(submitted(http, scheduler, path, options)).endswith(f"|assistant:{ending}")


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
@pytest.mark.parametrize("options", [{"thinking": {"budget_tokens": 7}}, {"reasoning": {"max_tokens": 7}}])
def test_a_budget_beside_a_switch(http, scheduler, path, options):
    assert submitted(http, scheduler, path, options).sampling.thought.budget == 7


@pytest.mark.parametrize(
    ("user_agent", "fields"),
    [
        ("OpenAI/Python 3.76.1", BOTH),
        ("Customized/1.0", BOTH),
        (ZED, {"reasoning_content"}),
        ("kimi-code-cli/2.0.1", {"reasoning_content"}),
        ("kimi-code-vscode/0.6.0", {"reasoning_content"}),
    ],
)
def test_a_client_that_would_show_reasoning_twice_gets_it_once(http, scheduler, user_agent, fields):
    assert reasoning_fields(http, scheduler, user_agent) == fields


@pytest.mark.parametrize(("setting", "fields"), [("reasoning", {"reasoning"}), ("both", BOTH)])
def test_the_servers_settings_hold_for_every_client(tmp_path, setting, fields):
    settings = {"reasoning_field": setting, "min_p": 0.05, "presence_penalty": 1.5}
    with (
        running_gateway(write_model(tmp_path / "tiny", TEMPLATE), **settings) as gateway,
        gateway.scheduled(CONTEXT) as scheduler,
    ):
        for path in BODIES:
            sampling = submitted(gateway.http, scheduler, path, {}).sampling
            assert (sampling.min_p, sampling.presence_penalty) == (0.05, 1.5)
        for path in BODIES.keys() - {MESSAGES}:
            sampling = submitted(gateway.http, scheduler, path, {"min_p": 0, "presence_penalty": 0}).sampling
            assert (sampling.min_p, sampling.presence_penalty) == (0, 0)
        for user_agent in (ZED, "curl/8"):
            assert reasoning_fields(gateway.http, scheduler, user_agent) == fields
