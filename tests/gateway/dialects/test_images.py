"""Images through each dialect's official client, to a real kt-encoder. The oracle is transformers' processor."""

import asyncio
import base64
import contextlib
import threading
from pathlib import Path

import openai
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from encoder.startup import load_and_serve
from gateway import limits
from ktcore.encoder_models import find_encoder_model
from ktcore.settings import Settings
from tests.gateway.harness import running_gateway, says
from tests.gateway.image_host import image_host
from tests.tiny_vision import TINY_VISION, encoded, picture, reference_inputs, save_tiny_vision_model

FAMILY, CONTEXT = "idefics3", 8000
PLACEHOLDER = TINY_VISION[FAMILY].ids["<image>"]
VOCAB_SIZE = max(TINY_VISION[FAMILY].ids.values()) + 1
WIDE, TALL = picture(48, 20, seed=1), picture(30, 48, seed=2)
CHAT, RESPONSES, MESSAGES, OLLAMA = "/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"


def letters(image):
    return base64.b64encode(image if isinstance(image, bytes) else encoded(image)).decode()


def part(path, piece):
    if isinstance(piece, str):
        return {"type": "input_text" if path == RESPONSES else "text", "text": piece}
    if path == MESSAGES:
        return {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": letters(piece)}}
    url = f"data:image/png;base64,{letters(piece)}"
    return (
        {"type": "image_url", "image_url": {"url": url}} if path == CHAT else {"type": "input_image", "image_url": url}
    )


def said(path, *pieces, role="user"):
    if path != OLLAMA:
        return {"role": role, "content": [part(path, piece) for piece in pieces]}
    images = [letters(piece) for piece in pieces if not isinstance(piece, str)]
    return {"role": role, "content": "".join(piece for piece in pieces if isinstance(piece, str)), "images": images}


def post(http, path, *history, **options):
    return http.post(path, json={"input" if path == RESPONSES else "messages": history, "stream": False} | options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny_vision_model(FAMILY, folder := tmp_path_factory.mktemp("images") / "tiny")
    return folder


@contextlib.contextmanager
def running_encoder(folder, runtime_dir):
    """On a thread, as a process would take seconds to import what this one has."""
    settings = Settings(model=str(folder), runtime_dir=runtime_dir, encoder_threads=torch.get_num_threads())
    model = find_encoder_model(settings)
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        loop = runner.get_loop()
        serving = loop.create_task(load_and_serve(settings, [model], {model.name: "cpu"}))
        thread = threading.Thread(target=runner.run, args=[asyncio.wait([serving])])
        thread.start()
        try:
            yield
        finally:
            loop.call_soon_threadsafe(serving.cancel)
            thread.join()


@pytest.fixture(scope="module")
def shared_server(folder):
    settings = {"allowed_media_domains": "127.0.0.1", "log_prompts": True, "web": True, "vision": True}
    with (
        running_gateway(folder, prelude="import os; os.environ['no_proxy'] = '*'", **settings) as gateway,
        running_encoder(folder, gateway.scheduler_socket.parent),
        gateway.scheduled(CONTEXT, VOCAB_SIZE) as scheduler,
    ):
        yield gateway, scheduler


@pytest.fixture
def scheduler(scheduler):
    scheduler.script = says([40, 41], finishes=True)
    return scheduler


@pytest.fixture
def expected(folder):
    return lambda *pieces: reference_inputs(FAMILY, folder, list(pieces))["input_ids"][0].tolist()


def digests(submit):
    """One for each image, after a check that the spans cover the placeholders and no more."""
    covered = [position for span in submit.images for position in range(span.start, span.end)]
    assert covered == [position for position, token in enumerate(submit.prompt) if token == PLACEHOLDER]
    return [span.digest for span in submit.images if span.first_row == 0]


def test_the_official_clients_send_images_among_text(client, claude, http, scheduler, expected):
    pieces = ["Is ", WIDE, " like ", TALL, "?"]
    counts = [
        client.chat.completions.create(model="m", messages=[said(CHAT, *pieces)]).usage.prompt_tokens,
        client.responses.create(model="m", input=[said(RESPONSES, *pieces)]).usage.input_tokens,
        claude.messages.count_tokens(model="m", messages=[said(MESSAGES, *pieces)]).input_tokens,
    ]
    usage = claude.messages.create(model="m", max_tokens=9, messages=[said(MESSAGES, *pieces)]).usage
    tokens, submits = expected(*pieces), [scheduler.next_submit() for _ in range(3)]
    assert [*counts, usage.input_tokens + usage.cache_read_input_tokens] == [len(tokens)] * 4
    assert [submit.prompt for submit in submits] == [tokens] * 3
    assert len(set(digests(submits[0]))) == 2 and submits[0].images == submits[1].images == submits[2].images
    assert post(http, "/tokenize", said(CHAT, *pieces)).json()["tokens"] == tokens


def test_ollama_puts_images_before_the_text(llama, http, scheduler, expected):
    images, tokens = [encoded(WIDE), encoded(TALL)], expected(WIDE, TALL, "Alike?")
    assert llama.chat("m", [{"role": "user", "content": "Alike?", "images": images}]).prompt_eval_count == len(tokens)
    llama.generate("m", "Alike?", images=images)
    llama.generate("m", images=images[:1])
    assert [scheduler.next_submit().prompt for _ in range(3)] == [tokens, tokens, expected(WIDE)]
    assert "vision" in llama.show("m").capabilities and http.get("/status").json()["reads_images"]
    refusal = http.post("/api/generate", json={"prompt": "<image>", "raw": True, "images": [letters(WIDE)]})
    assert refusal.status_code == 400 and "no chat template" in refusal.text


def tool_loop(path, *pieces):
    parts, call = [part(path, piece) for piece in pieces], {"id": "a", "function": {"name": "shoot", "arguments": {}}}
    if path == RESPONSES:
        output = {"type": "function_call_output", "call_id": "a", "output": parts}
        return [{"type": "function_call", "call_id": "a", "name": "shoot"}, output]
    if path == MESSAGES:
        result = {"type": "tool_result", "tool_use_id": "a", "content": parts}
        use = {"type": "tool_use", "id": "a", "name": "shoot", "input": {}}
        return [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    return [{"role": "assistant", "tool_calls": [call]}, said(path, *pieces, role="tool") | {"tool_call_id": "a"}]


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, OLLAMA])
def test_images_in_the_history_and_in_results_reach_the_model(http, scheduler, path):
    post(http, path, said(path, WIDE, TALL, "Hi")).raise_for_status()
    post(http, path, said(path, WIDE, "Hi"), *tool_loop(path, TALL, "Done", WIDE)).raise_for_status()
    (wide, tall), later = (digests(scheduler.next_submit()) for _ in range(2))
    assert later == [wide, tall, wide]


def test_a_stored_response_keeps_its_images(client, scheduler):
    first = client.responses.create(model="m", input=[said(RESPONSES, WIDE, "Hi"), *tool_loop(RESPONSES, "See", TALL)])
    client.responses.create(model="m", input=[said(RESPONSES, "And", WIDE)], previous_response_id=first.id)
    before, after = (scheduler.next_submit() for _ in range(2))
    assert after.prompt[: len(before.prompt) - 1] == before.prompt[:-1]
    assert digests(after) == [*digests(before), digests(before)[0]] and len(digests(before)) == 2
    listed = client.responses.input_items.list(first.id, order="asc").data[0].content[0]
    assert listed.image_url == part(RESPONSES, WIDE)["image_url"]
    with pytest.raises(openai.BadRequestError, match=r"input\[0\].content\[0\]: Could not process image 3 of 3"):
        client.responses.create(model="m", input=[said(RESPONSES, b"no image")], previous_response_id=first.id)


def test_a_url_of_a_listed_host_is_the_same_image(http, scheduler):
    with image_host(encoded(WIDE)) as host:
        by_url = {
            CHAT: {"type": "image_url", "image_url": host.url},
            RESPONSES: {"type": "input_image", "image_url": host.url},
            MESSAGES: {"type": "image", "source": {"type": "url", "url": host.url}},
        }
        for path, image in by_url.items():
            post(http, path, {"role": "user", "content": [image, part(path, WIDE)]}).raise_for_status()
            fetched, sent = digests(scheduler.next_submit())
            assert fetched == sent


def test_a_url_stays_out_of_the_log(gateway, scheduler):
    with image_host(encoded(WIDE)) as host:
        image = {"type": "image_url", "image_url": f"{host.url}/a?signature=hush"}
        post(gateway.http, CHAT, {"role": "user", "content": [image]}).raise_for_status()
    assert digests(scheduler.next_submit()) and "hush" not in gateway.log_path.read_text()


def prompt_text(http, submit):
    return http.post("/detokenize", json={"tokens": submit.prompt}).json()["prompt"]


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, OLLAMA])
def test_a_broken_image_that_was_answered_becomes_a_note(http, scheduler, path):
    question, answer = said(path, WIDE, b"no image", TALL, "Hi"), said(path, "Well", role="assistant")
    post(http, path, said(path, WIDE, TALL, WIDE)).raise_for_status()
    post(http, path, question, answer, said(path, WIDE, "So?")).raise_for_status()
    whole, noted = (scheduler.next_submit() for _ in range(2))
    assert digests(noted) == digests(whole) and prompt_text(http, noted).count("this image cannot be read") == 1
    assert "image 4 of 4" in post(http, path, question, answer, said(path, b"no image")).text
    if path in (MESSAGES, OLLAMA):  # there a last message of the assistant's is only the start of the answer
        assert "image 2 of 3" in post(http, path, question, answer).text


@pytest.mark.parametrize("path", [CHAT, RESPONSES, OLLAMA])
def test_an_image_among_reasoning_reaches_the_model(http, scheduler, path):
    thought = said(path, "Hmm", TALL, role="thinking")
    if path == RESPONSES:
        thought = {"type": "reasoning", "content": thought["content"]}
    post(http, path, said(path, WIDE, TALL)).raise_for_status()
    post(http, path, said(path, WIDE), thought, said(path, "So", role="assistant"), said(path, "?")).raise_for_status()
    assert digests(scheduler.next_submit()) == digests(scheduler.next_submit())


def test_an_image_in_a_document_keeps_its_place(http, scheduler, expected):
    def document(*pieces):
        return {"type": "document", "source": {"type": "content", "content": [part(MESSAGES, each) for each in pieces]}}

    post(http, MESSAGES, {"role": "user", "content": [document("Is", WIDE, "like", TALL)]}).raise_for_status()
    first = scheduler.next_submit()
    assert first.prompt == expected("<document>\nIs", WIDE, "like", TALL, "</document>")
    call, results = tool_loop(MESSAGES)
    results["content"][0]["content"] = [document(WIDE), document(TALL)]
    post(http, MESSAGES, said(MESSAGES, "Hi"), call, results).raise_for_status()
    assert digests(scheduler.next_submit()) == digests(first)
    refusal = post(http, MESSAGES, {"role": "user", "content": [document("See", b"no image")]})
    assert "messages[0].content[0].source.content[1]: Could not process image 1 of 1" in refusal.text


@pytest.mark.parametrize(
    ("path", "param"),
    [
        (CHAT, "messages[2].content[1]"),
        (RESPONSES, "input[2].output[1]"),
        (MESSAGES, "messages[2].content[0].content[1]"),
        (OLLAMA, "messages[2].images[0]"),
    ],
)
def test_a_broken_image_is_a_400_that_says_which(gateway, scheduler, path, param):
    cut_off = encoded(TALL)[:200]
    refusal = post(gateway.http, path, said(path, WIDE), *tool_loop(path, "See", cut_off), stream=True)
    assert refusal.status_code == 400 and f"{param}: Could not process image 2 of 2: " in refusal.text
    post(gateway.http, path, said(path, TALL)).raise_for_status()
    assert len(digests(scheduler.next_submit())) == 1 and letters(TALL)[40:80] not in gateway.log_path.read_text()


def test_a_placeholder_is_text_in_a_message_and_a_plain_token_in_a_raw_prompt(http, scheduler, expected):
    post(http, CHAT, said(CHAT, "<image>", WIDE, "<image>")).raise_for_status()
    submit = scheduler.next_submit()
    assert len(digests(submit)) == 1 and submit.prompt.count(PLACEHOLDER) == expected(WIDE).count(PLACEHOLDER)
    for prompt in ("<image>", [PLACEHOLDER]):
        http.post("/v1/completions", json={"prompt": prompt}).raise_for_status()
        submit = scheduler.next_submit()
        assert submit.prompt[-1] == PLACEHOLDER and not submit.images


def test_other_media_are_refused_or_noted_in_words_that_are_true(http):
    sound = {"role": "user", "content": [{"type": "input_audio"}]}
    assert "reads only text and images, so a part of type 'input_audio'" in post(http, CHAT, sound).text
    tokens = post(http, "/tokenize", sound, said(CHAT, "Well", role="assistant"), said(CHAT, "So?")).json()["tokens"]
    assert "read only text and images, so this audio" in http.post("/detokenize", json={"tokens": tokens}).text


def test_the_context_and_the_number_of_images_are_limits(http, expected):
    each = len(expected(WIDE, WIDE)) - len(expected(WIDE))
    count = CONTEXT // each + 1
    error = post(http, CHAT, said(CHAT, *[WIDE] * count)).json()["error"]
    assert f"the prompt has {len(expected(WIDE)) + (count - 1) * each} tokens" in error["message"]
    too_many = said(CHAT, *[b"never decoded"] * (limits.MAX_IMAGES + 1))
    assert f"may have {limits.MAX_IMAGES} images" in post(http, CHAT, too_many).text


def num_described(http):
    samples = (
        sample for family in text_string_to_metric_families(http.get("/metrics").text) for sample in family.samples
    )
    wanted = {"describe", "done"}
    return sum(each.value for each in samples if each.name.endswith("_total") and wanted <= {*each.labels.values()})


def test_a_hundred_screenshots_pass_the_usual_body_limit_and_are_described_once(http, scheduler):
    padding = bytes(limits.MAX_BODY_BYTES // 120)  # decoders stop at a PNG's last chunk
    history = [said(CHAT, encoded(picture(20, 20, seed)) + padding) for seed in range(100)]
    before = num_described(http)
    post(http, CHAT, *history[:-1]).raise_for_status()
    reply = post(http, CHAT, *history)
    assert reply.status_code == 200 and len(reply.request.content) > limits.MAX_BODY_BYTES
    assert [len(set(digests(scheduler.next_submit()))) for _ in range(2)] == [99, 100]
    assert num_described(http) - before == 100
    as_text = [said(CHAT, letters(padding))] * 100
    assert post(http, CHAT, *as_text).status_code == 413


def test_the_gateway_loads_neither_pillow_nor_torch(gateway):
    post(gateway.http, CHAT, said(CHAT, WIDE)).raise_for_status()
    libraries = Path(f"/proc/{gateway.process.pid}/maps").read_text()
    assert "tokenizers" in libraries and "_imaging" not in libraries and "libtorch" not in libraries


@pytest.mark.slow
def test_a_stored_image_is_noted_for_a_model_that_reads_only_text(client, folder):
    first = client.responses.create(model="m", input=[said(RESPONSES, WIDE, "Hi"), *tool_loop(RESPONSES, TALL)])
    with running_gateway(folder, vision=False) as blind, blind.scheduled(CONTEXT, VOCAB_SIZE) as scheduler:
        post(blind.http, RESPONSES, said(RESPONSES, "So?"), previous_response_id=first.id).raise_for_status()
        text = blind.http.post("/detokenize", json={"tokens": scheduler.next_submit().prompt}).text
    assert text.count("you can read only text, so this image is not shown") == 2
