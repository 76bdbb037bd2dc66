"""kt-encoder as a process: beside a chat model, by itself, and where nothing needs it."""

import base64
from concurrent.futures import ThreadPoolExecutor

import pytest

from ktcore.daemon import EXIT_NOT_NEEDED
from tests.server.harness import PATIENCE_S, serving, unstarted_server, wait_until
from tests.tiny_text_encoders import write_embedder, write_reranker
from tests.tiny_vision import encoded, picture, save_tiny_vision_model

pytestmark = pytest.mark.slow

EMBED = {"model": "embedder", "input": "abc"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    save_tiny_vision_model("idefics3", folder / "chat")
    write_embedder(folder / "embedder")
    write_reranker(folder / "reranker")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving("run", *(folder / name for name in ("embedder", "chat", "reranker")), "--web") as server:
        yield server


def chat(server, content="Hi", model="any"):
    body = {"model": model, "messages": [{"role": "user", "content": content}], "max_tokens": 4, "temperature": 0}
    return server.http.post("/v1/chat/completions", json=body)


def image_part(seed):
    url = f"data:image/png;base64,{base64.b64encode(encoded(picture(40, 30, seed))).decode()}"
    return [{"type": "image_url", "image_url": {"url": url}}]


def test_one_encoder_serves_them_all_and_only_it_loads_torch_or_pillow(server):
    assert chat(server, image_part(0)).status_code == 200
    assert sorted(each.name() for each in server.daemons()) == ["kt-encoder", "kt-engine", "kt-gateway", "kt-scheduler"]
    for daemon in server.daemons():
        paths = " ".join(each.path for each in daemon.memory_maps())
        assert ("libtorch" in paths) == ("PIL/" in paths) == (daemon.name() == "kt-encoder"), daemon.name()


def test_every_model_is_listed_and_only_the_chat_model_generates(server):
    listed = server.http.get("/v1/models").json()["data"]
    assert [each["id"] for each in listed] == ["chat", "embedder", "reranker"] and all(
        each["max_model_len"] for each in listed
    )
    for route in ("/api/tags", "/api/ps"):
        assert [each["name"] for each in server.http.get(route).json()["models"]] == ["chat", "embedder", "reranker"]
    assert server.http.post("/api/show", json={"model": "embedder"}).json()["capabilities"] == ["embedding"]
    assert "vision" in server.http.post("/api/show", json={"model": "chat"}).json()["capabilities"]
    assert chat(server).json()["model"] == "chat"
    refusal = chat(server, model="embedder")
    assert refusal.status_code == 400 and "/v1/embeddings" in refusal.text


def test_a_killed_encoder_loses_no_request_and_text_goes_on_without_it(server):
    vector, encoder = server.http.post("/v1/embeddings", json=EMBED).json()["data"], server.daemon("kt-encoder")
    encoder.suspend()
    with ThreadPoolExecutor() as pool:
        embedding, seeing = (
            pool.submit(server.http.post, "/v1/embeddings", json=EMBED),
            pool.submit(chat, server, image_part(1)),
        )
        wait_until(
            lambda: all(server.metric("ktserve:encoder_open_calls", model_name=name) for name in ("chat", "embedder"))
        )
        supervisor = encoder.parent()
        supervisor.suspend()  # so that the outage lasts for as long as we look at it
        encoder.kill()
        wait_until(lambda: server.health() == 503)
        assert "kt-encoder has stopped" in server.http.get("/health?model=embedder").text
        for name in ("chat", "embedder"):
            assert server.http.get(f"/status?model={name}").json()["outage"] == "kt-encoder has stopped"
        assert server.metric("ktserve:healthy", model_name="chat", engine="encoder") == 0
        assert chat(server).status_code == 200
        supervisor.resume()
        assert embedding.result().json()["data"] == vector
        assert seeing.result().json()["choices"] == chat(server, image_part(1)).json()["choices"]
    assert server.health() == 200 and server.metric("ktserve:restarts_total", daemon="encoder") == 1


def test_an_embedder_alone_needs_only_a_gateway_and_an_encoder_that_start_by_themselves(folder):
    with unstarted_server() as server:
        (settings := server.runtime_root / "settings").write_text(f"[search]\nKT_MODEL={folder / 'embedder'}\n")
        for command in ("kt-gateway", "kt-encoder"):
            server.start(command, "--settings-file", settings)
        server.wait_until_healthy()
        assert server.http.post("/v1/embeddings", json=EMBED).json()["model"] == "search"
        assert chat(server).status_code == 400 and server.metric("ktserve:healthy") == 1
        for process in server.processes:
            process.terminate()
            assert process.wait(PATIENCE_S) == 0


def test_without_an_encoder_a_model_with_a_tower_serves_text_and_then_reads_images_once_one_starts(folder):
    with unstarted_server() as server:
        for command in ("kt-gateway", "kt-scheduler", "kt-engine"):
            server.start(command, folder / "chat", KT_WEB="true")
        server.wait_until_healthy()
        text, refusal = chat(server).json()["choices"], chat(server, image_part(0))
        assert refusal.status_code == 400 and "reads only text" in refusal.text
        assert server.log.count("serves text only, since kt-encoder is not running") == 1
        assert 'engine="encoder"' not in server.http.get("/metrics").text
        encoder = server.start("kt-encoder", folder / "chat")
        wait_until(lambda: server.http.get("/status").json()["reads_images"] or encoder.poll() is not None)
        server.wait_until_healthy()
        assert chat(server, image_part(0)).status_code == 200
        encoder.kill()
        wait_until(lambda: server.health() == 503)
        assert chat(server).json()["choices"] == text


def test_on_a_text_only_server_it_exits_at_once(tiny_moe):
    with unstarted_server() as server:
        assert server.start("kt-encoder", tiny_moe.folder).wait(PATIENCE_S) == EXIT_NOT_NEEDED
        assert "nothing to do" in server.log
