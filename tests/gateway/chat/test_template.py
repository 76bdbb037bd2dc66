import pytest

from gateway.chat.prompt.template import ChatTemplate
from gateway.errors import ApiError
from gateway.request import Conversation, Message

MESSAGES = [Message("user", "Hi")]


def render(source, messages=MESSAGES):
    return ChatTemplate(source, bos_token="<s>", eos_token="</s>").render(Conversation(messages)).text


def test_template_sees_special_tokens_and_the_generation_flag():
    assert (
        render("{{ bos_token }}{{ messages[0].content }}{{ eos_token }}{{ add_generation_prompt }}") == "<s>Hi</s>True"
    )


def test_messages_are_never_evaluated():
    assert render("{{ messages[0].content }}", [Message("user", "{{ 1 + 1 }}")]) == "{{ 1 + 1 }}"


@pytest.mark.parametrize("source", ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}"])
def test_template_runs_in_a_sandbox(source):
    with pytest.raises(ApiError, match="unsafe"):
        render(source)


@pytest.mark.parametrize(("source", "words"), [(None, "has no chat template"), ("\n{% if %}", "error on line 2")])
def test_unusable_template_is_reported_at_load_and_to_the_client(caplog, source, words):
    template = ChatTemplate(source, "", "")
    assert words in caplog.text
    with pytest.raises(ApiError, match=words):
        template.render(Conversation(MESSAGES))


def test_developer_message_passes_when_the_template_renders_it():
    source = "{% for m in messages %}{{ m.role }}:{{ m.content }}{% endfor %}"
    assert render(source, [Message("developer", "Be brief")]) == "developer:Be brief"
