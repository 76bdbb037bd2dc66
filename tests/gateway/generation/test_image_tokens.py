"""Placeholders and spans, with no encoder."""

from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer

from gateway.errors import ApiError
from gateway.generation import model as model_module
from gateway.generation.images import RequestImages, expand_placeholders
from gateway.generation.preparation import tokenize
from gateway.request import Conversation, Image, Message
from ktcore.encoder_messages import ImageLayout, ImageRun
from ktcore.files.vision_families import GLM
from ktcore.messages import ImageSpan
from ktcore.settings import Settings
from tests.gateway.harness import write_model

A, B = Image("", "a"), Image("", "b")
LAYOUTS = {
    "a": ImageLayout(b"a", [7, 9, 9, 7, 9], [ImageRun(1, 2, 0, (1, 2)), ImageRun(4, 1, 2, (1, 1))]),
    "b": ImageLayout(b"b", [9], [ImageRun(0, 1, 0, (1, 1))]),
}


def test_each_placeholder_becomes_its_layout():
    tokens, spans = expand_placeholders([9, 1, 9, 2], 9, [B, A], LAYOUTS, "messages")
    assert tokens == [9, 1, 7, 9, 9, 7, 9, 2]
    assert spans == [
        ImageSpan(0, 1, b"b", 0, (1, 1)),
        ImageSpan(3, 2, b"a", 0, (1, 2)),
        ImageSpan(6, 1, b"a", 2, (1, 1)),
    ]


def test_a_template_that_writes_too_many_placeholders_is_refused():
    with pytest.raises(ApiError, match="wrote 2 placeholders for 1 images"):
        expand_placeholders([9, 9], 9, [A], LAYOUTS, "messages")


def test_a_marker_stays_text_even_if_the_tokenizer_does_not_call_it_special(tmp_path, monkeypatch):
    folder, names = write_model(tmp_path / "tiny"), ["<|begin_of_image|>", "<|image|>", "<|end_of_image|>"]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(names)
    tokenizer.save(str(folder / "tokenizer.json"))
    monkeypatch.setattr(model_module, "find_vision", lambda files: SimpleNamespace(family=GLM))
    model = model_module.load_model(Settings(model=str(folder)))
    conversation = Conversation([Message("user", GLM.marker, images=[B])])
    layouts = {"b": ImageLayout(b"b", [model.placeholder] * 2, [ImageRun(0, 2, 0, (1, 2))])}
    tokens = tokenize(conversation, "messages", model, images=RequestImages(None, "tiny", (), [B], layouts))
    begin, image, end = map(tokenizer.token_to_id, names)
    assert tokens[6 : 10 + len(GLM.marker)] == [begin, image, image, end, *GLM.marker.encode()]
