"""Thoughts, documents and media in the histories that clients send."""

import pytest

from tests.gateway.dialects.agent import prompt_of

CHAT, RESPONSES, MESSAGES, OLLAMA = "/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"
NOTICE = "Error: you can read only text, so this image is not shown."
LOOK = {"type": "text", "text": "Look"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
WITH_IMAGE = {
    CHAT: {"content": [LOOK, IMAGE]},
    RESPONSES: {"content": [LOOK, {"type": "input_image"}]},
    MESSAGES: {"content": [LOOK, {"type": "image", "source": {}}]},
    OLLAMA: {"content": "Look", "images": ["AA=="]},
}
CALLING = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "shoot", "arguments": {}}}]}


def said(role, content):
    return {"role": role, "content": content}


def post(http, path, history):
    return http.post(path, json={"input" if path == RESPONSES else "messages": history, "stream": False})


@pytest.fixture
def prompt(http, scheduler):
    def render(path, *history):
        response = post(http, path, history)
        assert response.status_code == 200, response.text
        return prompt_of(scheduler.next_submit())

    return render


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
@pytest.mark.parametrize(
    "thought",
    [
        {"type": "thinking", "thinking": "Hm.", "signature": "x"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
        {"type": "reasoning", "text": "Hm."},
    ],
)
def test_a_thinking_part_is_the_turns_reasoning(prompt, path, thought):
    turn = said("assistant", [thought, {"type": "redacted_thinking", "data": "x"}, LOOK])
    assert "|assistant:<think>Hm.</think>Look;" in prompt(path, said("user", "Hi"), turn, said("user", "So?"))


def test_a_thought_that_is_given_in_two_forms_counts_once(prompt):
    turn = said("assistant", [{"type": "thinking", "thinking": "Hm."}, LOOK]) | {"reasoning_content": "Hm."}
    assert prompt(CHAT, said("user", "Hi"), turn, said("user", "So?")).count("Hm.") == 1


def test_a_stored_response_keeps_a_thinking_part_apart(http, scheduler):
    turn = said("assistant", [{"type": "thinking", "thinking": "Hm."}, LOOK])
    first = post(http, RESPONSES, [said("user", "Hi"), turn, said("user", "So?")]).json()
    http.post(RESPONSES, json={"input": "And?", "previous_response_id": first["id"]}).raise_for_status()
    before, after = (prompt_of(scheduler.next_submit()) for _ in range(2))
    assert after.startswith(before)


@pytest.mark.parametrize("path", [CHAT, OLLAMA])
def test_a_thinking_message_joins_its_turn(prompt, path):
    history = [said("user", "Hi"), said("thinking", "Hm."), said("assistant", "Hello"), said("user", "So?")]
    assert prompt(path, *history) == "|user:Hi;|assistant:<think>Hm.</think>Hello;|user:So?;|assistant:"


@pytest.mark.parametrize("path", WITH_IMAGE)
def test_only_an_image_that_was_just_attached_is_refused(http, prompt, path):
    attached, answer = {"role": "user", **WITH_IMAGE[path]}, said("assistant", "Well")
    for history in ([attached], [said("user", "Hi"), answer, attached], [attached, answer]):
        refusal = post(http, path, history)
        assert refusal.status_code == 400 and "only text" in refusal.text
    for later in ([answer, said("user", "So?")], [said("user", "Never mind")]):
        assert prompt(path, attached, *later).startswith(f"|user:Look\n{NOTICE};")


@pytest.mark.parametrize("path", [CHAT, OLLAMA])
def test_an_image_from_a_tool_is_noted_wherever_the_agent_puts_it(prompt, path):
    start, result = [said("user", "Hi"), CALLING], {"role": "tool", "tool_call_id": "a"}
    assert f"|tool:[a]Look\n{NOTICE};" in prompt(path, *start, result | WITH_IMAGE[path])
    beside = [result | {"content": "Attached"}, {"role": "user", **WITH_IMAGE[path]}]
    assert f"|user:Look\n{NOTICE};" in prompt(path, *start, *beside)


@pytest.mark.parametrize(("kind", "noun"), [("input_audio", "audio"), ("file", "file"), ("video_url", "video")])
def test_other_media_are_noted_too(prompt, kind, noun):
    history = [said("user", [{"type": kind}]), said("assistant", "Well"), said("user", "So?")]
    assert f"this {noun} is not shown" in prompt(CHAT, *history)


@pytest.mark.parametrize(
    ("block", "text"),
    [
        (
            {"type": "document", "source": {"type": "text", "data": "Grass"}, "title": "Notes", "context": "Old"},
            "<document>\nTitle: Notes\nContext: Old\n\nGrass\n</document>",
        ),
        (
            {"type": "document", "source": {"type": "content", "content": [LOOK, {"type": "image"}]}, "title": None},
            f"<document>\nLook\n{NOTICE}\n</document>",
        ),
        (
            {"type": "search_result", "source": "wiki/Grass", "title": "Grass", "content": [LOOK, LOOK]},
            "<search_result>\nTitle: Grass\nSource: wiki/Grass\n\nLook\nLook\n</search_result>",
        ),
    ],
)
def test_anthropics_text_documents_are_read_wherever_they_stand(prompt, block, text):
    use = {"type": "tool_use", "id": "a", "name": "find", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block]}
    rendered = prompt(MESSAGES, said("user", [block, LOOK]), said("assistant", [use]), said("user", [result, block]))
    assert rendered.startswith(f"|user:{text}\nLook;") and f"|tool:[a]{text};|user:{text};" in rendered


def test_a_pdf_that_was_just_attached_is_refused(http):
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AA=="}}
    assert "'document' is not supported" in post(http, MESSAGES, [said("user", [pdf])]).text
