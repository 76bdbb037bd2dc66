"""Images in chat templates that take them in different ways, or not at all."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from gateway.chat.prompt.template import ChatTemplate
from gateway.request import Conversation, Image, Message, ToolCall, with_content
from ktcore.files.vision_families import QWEN
from tests.gateway.chat.families import TEMPLATES, TOOLS
from tests.gateway.dialects import agent

A, B, SHOWN = Image("a", "a"), Image("b", "b"), QWEN.marker
CALLS = [ToolCall("call0000a", "rest", "{}"), ToolCall("call0000b", "rest", "{}")]
# It reads only lists, and spaces a turn by its first part, as SmolVLM's does.
ONLY_PARTS = (
    "{% for m in messages %}{{ m.role }}{{ ':' if m.content[0].type == 'image' else ': ' }}{% for part in m.content %}"
    f"{{{{ '{SHOWN}' if part.type == 'image' else part.text }}}}{{% endfor %}};{{% endfor %}}"
)


def with_parts(image):
    """The agent's template, with this expression for an image. It trims each text, as Gemma's does."""
    parts = (
        f"{{% for part in m.content %}}{{{{ {image} if part.type == 'image' else part.text | trim }}}}{{% endfor %}}"
    )
    text_or_parts = f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{parts}{{% endif %}}"
    return agent.TEMPLATE.replace("{{- m.content }}", text_or_parts)


def said(role, *pieces, **fields):
    return with_content(Message(role, **fields), pieces)


def render(source, *messages, **chat):
    return ChatTemplate(source, "<s>", "</s>", vision=QWEN).render(Conversation(messages, **chat))


def agent_loop():
    results = [said("tool", "first", A, tool_call_id=CALLS[0].id), said("tool", "second", B, tool_call_id=CALLS[1].id)]
    return [Message("user", "Go"), Message("assistant", tool_calls=CALLS), *results]


@pytest.mark.parametrize("source", [ONLY_PARTS, with_parts(f"'{SHOWN}'")])
@pytest.mark.parametrize("pieces", [[A, "What?"], ["Is ", A, " like ", B, "?"], [A, B], ["Only text"]])
def test_a_template_gets_the_parts_that_transformers_would_give_it(source, pieces):
    parts = [{"type": "text", "text": each} if isinstance(each, str) else {"type": "image"} for each in pieces]
    messages = [{"role": "user", "content": parts}]
    [expected], _ = render_jinja_template([messages], chat_template=source, add_generation_prompt=True)
    prompt = render(source, said("user", *pieces))
    assert prompt.text == expected
    assert [image.param for image in prompt.images] == [each.param for each in pieces if isinstance(each, Image)]


@pytest.mark.parametrize(
    "source",
    [
        ONLY_PARTS,
        with_parts(f"('' if m.role == 'tool' else '{SHOWN}')"),
        with_parts("'You cannot see.'"),
        *TEMPLATES.values(),
    ],
    ids=["only parts", "drops a tool's", "drops all", *TEMPLATES],
)
def test_every_image_reaches_the_prompt_in_its_place(source):
    history = [said("system", "rules", Image("", "s")), said("user", "this", Image("", "u"), "one"), *agent_loop()[1:]]
    prompt = render(source, *history, tools=TOOLS)
    assert [image.param for image in prompt.images] == ["s", "u", "a", "b"] and prompt.text.count(SHOWN) == 4
    for text in (f"rules{SHOWN}", f"this{SHOWN}one", f"first{SHOWN}", f"second{SHOWN}"):
        assert text in prompt.text


def test_images_follow_their_results_when_a_template_sorts_those():
    by_call = "{%- for m in (messages[:2] + messages[2:] | sort(attribute='tool_call_id') if sorts else messages) %}"
    source = with_parts(f"'{SHOWN}'").replace("{%- for m in messages %}", by_call)
    *start, first, second = agent_loop()
    prompt = render(source, *start, second, first, template_options={"sorts": True})
    assert prompt.text.index("first") < prompt.text.index("second")
    assert [image.param for image in prompt.images] == ["a", "b"]


def test_a_tools_image_leaves_the_earlier_prompt_as_it_was():
    source, question = with_parts(f"('' if m.role == 'tool' else '{SHOWN}')"), said("user", Image("", "u"), " Go")
    assert render(source, question, *agent_loop()[1:]).text.startswith(render(source, question).text)
