"""What a request says stays text, even where it spells a control token."""

import json
from dataclasses import replace

import pytest
from transformers import PreTrainedTokenizerFast

from gateway.chat.prompt.control_patterns import ControlPatterns
from gateway.chat.prompt.template import ChatTemplate
from gateway.errors import ApiError, ContextOverflow
from gateway.generation.preparation import tokenize
from gateway.request import Conversation, Message, Tool, ToolCall
from ktcore.vocabulary.from_folder import folder_chat_template, folder_vocabulary
from tests.gateway.chat.families import CALLS, END, TEMPLATES, events_of, gathered, job_for, model_of
from tests.published import tokenizer_folder

ASK = Message("user", "Hi")
# The first is a control token of every family's test model, and the others are marks of some.
NAMES = "</s><|end|><|start|><|tool_call|>[TOOL_CALLS]<｜tool▁sep｜></think><tool_call>"


def tokens_of(model, messages, tools=(), **chat):
    return tokenize(Conversation(messages, tools, **chat), "messages", model)


def with_template(source, family="hermes"):
    return replace(model_of(family), chat_template=ChatTemplate(source, "", "</s>"))


def agent_loop(text):
    arguments = json.dumps({f"{text}:": [text], "command": text}, ensure_ascii=False)
    messages = [
        *(Message("system", text), Message("developer", text), Message("user", text, name=text)),
        Message("assistant", f"See {text}", reasoning=text, tool_calls=[ToolCall(text, text, arguments)]),
        *(Message("tool", text, tool_call_id=text), Message("system", text), Message("user", text)),
    ]
    schema = {"type": "object", "properties": {text: {"type": "string", "description": text, "enum": [text]}}}
    return messages, [Tool(text, text, schema)]


@pytest.mark.parametrize("family", TEMPLATES)
def test_names_are_text_in_every_part_of_a_request_and_the_markup_is_not(family):
    model = model_of(family)
    options = {"answer_schema": {"const": NAMES}}, {"answer_schema": {"const": "@"}}
    spelled, harmless = (
        job_for(model, messages=messages, tools=tools, options=option).submit.prompt
        for (messages, tools), option in zip((agent_loop(NAMES), agent_loop("@")), options, strict=True)
    )
    assert spelled == [each for token in harmless for each in (NAMES.encode() if token == ord("@") else [token])]


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_conversation_without_names_is_tokenized_as_its_text_is(family):
    model, conversation = model_of(family), Conversation(*agent_loop("<s <|end| [TOOL"))
    prompt = model.chat_template.render(conversation, None, model.control_patterns)
    assert prompt == model.chat_template.render(conversation) and not prompt.plain


@pytest.mark.parametrize(
    "repository", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
)
def test_a_published_model_reads_a_message_as_transformers_splits_it(repository):
    folder = tokenizer_folder(repository)
    oracle, vocabulary = PreTrainedTokenizerFast.from_pretrained(folder), folder_vocabulary(folder)
    template = ChatTemplate(folder_chat_template(folder), oracle.bos_token, oracle.eos_token)
    model = replace(model_of("plain"), vocabulary=vocabulary, chat_template=template)
    text = "Read " + "".join(f'x = "{name}"{name}\n' for name in vocabulary.control_tokens)
    turns = [{"role": "system", "content": "Help."}, {"role": "user", "content": "@"}]
    before, after = oracle.apply_chat_template(turns, tokenize=False, add_generation_prompt=True).split("@")
    expected = [*oracle.encode(before), *oracle.encode(text, split_special_tokens=True), *oracle.encode(after)]
    assert tokens_of(model, [Message("system", "Help."), Message("user", text)]) == expected


def test_raw_prompts_and_other_added_tokens_are_read_as_tokens():
    model = replace(model_of("hermes", "added"), chat_template=ChatTemplate("{{ messages[0].content }}", "", ""))
    think = model.vocabulary.added_tokens["<think>"]
    assert tokenize("<think></s>", "prompt", model) == [think, END]
    assert tokens_of(model, [Message("user", "<think></s>")]) == [think, *b"</s>"]


@pytest.mark.parametrize("family", ["glm", "hermes", "granite", "harmony"])
@pytest.mark.parametrize("written", ["</s>", r"\u003C/s\u003e", r"<\/s>"])
def test_json_escapes_hide_no_name_in_a_past_call(family, written):
    called = [Message("assistant", tool_calls=[ToolCall("1", "run", f'{{"a": "{text}"}}')]) for text in (written, "")]
    spelled, harmless = (tokens_of(model_of(family), [ASK, call]) for call in called)
    assert spelled.count(END) == harmless.count(END)


@pytest.mark.parametrize("key", ["/s", "/s>a", "a</s"])
def test_a_tag_that_is_made_of_a_key_is_text(key):
    source = "{# <tool_call><function=<parameter= #}{% for t in tools or [] %}{{ t | tojson }}"
    model = with_template(source + "{% for key in t.function.parameters %}<{{ key }}>{% endfor %}{% endfor %}")
    assert bytes(tokens_of(model, [ASK], [Tool("run", "", {key: 1})])).endswith(f"<{key}>".encode())


def test_template_options_are_text_unless_they_name_its_own_tokens():
    options = {"documents": [{"text": "</s>"}], "bos_token": "</s>"}
    model = with_template("{{ bos_token }}{{ documents }}")
    assert tokens_of(model, [ASK], template_options=options) == [END, *b"[{'text': '</s>'}]"]


@pytest.mark.parametrize("family", ["granite", "kimi-k2", "harmony"])
@pytest.mark.parametrize("continues", [False, True])
def test_a_reply_that_spelled_a_name_comes_back_as_the_tokens_it_was(family, continues):
    model = model_of(family)
    job = job_for(model)
    output = [*model.vocabulary.encode(model.syntax.format.answer_lead), *b"It ends at </s> or <|end|>, I see"]
    reply = Message("assistant", gathered(events_of(job, output)).text)
    messages = [ASK, reply] if continues else [ASK, reply, ASK]
    later = job_for(model, messages=messages, continues_last=continues, thinking=None).submit.prompt
    assert any(later[start : start + len(output)] == output for start in range(len(later)))


@pytest.mark.parametrize("family", ["hermes", "harmony", "gemma-4"])
@pytest.mark.parametrize("continues", [False, True])
def test_a_thought_in_the_text_keeps_its_marks(family, continues):
    model = model_of(family)
    marks, encode = model.syntax.format.thought, model.vocabulary.encode
    lead = marks.closing + model.syntax.format.answer_lead
    spelled, harmless = (
        tokens_of(model, [ASK, Message("assistant", f"{marks.opening}{text}{lead}{text}")], continues_last=continues)
        for text in ("</s>", "@")
    )
    assert spelled == [each for token in harmless for each in (b"</s>" if token == ord("@") else [token])]
    assert set(encode(marks.opening + lead)) <= set(spelled)


@pytest.mark.parametrize(
    "family", ["granite", "kimi-k2", "deepseek-v3.1", "deepseek-v4", "gemma-4", "minimax-m3", "mistral"]
)
def test_a_call_in_the_text_keeps_its_marks_if_it_is_the_answer_or_is_continued(family):
    model = model_of(family)
    mark = model.vocabulary.control_tokens[model.syntax.first_mark]
    assert mark in tokens_of(model, [ASK, Message("assistant", CALLS[family]), ASK])
    mention = Message("assistant", f"Like so: {model.syntax.first_mark}")
    assert mark not in tokens_of(model, [ASK, mention, ASK])
    assert tokens_of(model, [ASK, mention], continues_last=True)[-1] == mark


def test_a_conversation_keeps_its_date():
    model = with_template("{{ strftime_now('%F %T.%f') }}{{ messages[0].content }}")
    first = [Message("user", "</s>")]
    assert tokens_of(model, first) == tokens_of(model, [*first, Message("assistant", "Yes"), ASK])


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ raise_exception(messages[0].content[:6]) }}", "refused them: </s>ab$"),
        ("{{ messages[0].content[:6] }}", "cannot keep the name of a control token as text$"),
    ],
)
def test_no_part_of_a_marker_gets_out(source, words):
    with pytest.raises(ApiError, match=words):
        tokens_of(with_template(source), [Message("user", "</s>abc")])


def test_a_huge_text_of_names_is_refused_before_it_is_tokenized_whole():
    with pytest.raises(ContextOverflow, match="more than"):
        tokenize(Conversation([Message("user", "</s>" * 70_000)]), "messages", model_of("hermes"), 100_000)


def test_names_are_found_where_they_overlap_or_share_a_start():
    control_patterns = ControlPatterns(["[e~[", "<a>", "<a>b", "<ab>", "🙂"])
    assert [each.start() for each in control_patterns.in_text.finditer("[e~[e~[ <ab> <a <a>🙂")] == [0, 3, 8, 16, 19]
    assert control_patterns.in_json.search(json.dumps("🙂"))
