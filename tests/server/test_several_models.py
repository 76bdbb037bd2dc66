"""Two real models behind one gateway."""

import contextlib
import os
import shutil

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from ktserve.api_client import ApiClient
from tests.gateway.harness import stream_data
from tests.server.harness import serving, unstarted_server, wait_until
from tests.tiny_models import save_tiny_model

pytestmark = pytest.mark.slow

FIRST, SECOND = NAMES = ["a/model", "b/model"]  # both folders are called `model`
CONTEXTS = {FIRST: 512, SECOND: 256}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
ROUTES = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
    "/v1/messages": CHAT,
    "/api/chat": {"messages": CHAT["messages"], "stream": False, "options": {"num_predict": 1}},
    "/api/generate": {"prompt": "Hi", "stream": False, "options": {"num_predict": 1}},
}
OTHER_ROUTES = {
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1]},
    "/v1/messages/count_tokens": CHAT,
    "/infill": {"input_prefix": "a", "input_suffix": "b"},
    "/api/show": {},
    "/v1/assistants": {},
    "/v1/threads/runs": {"assistant_id": "asst_1"},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("several")
    for name, family in zip(NAMES, ("granitemoe", "qwen3_moe"), strict=True):
        save_tiny_model(family, root / name, max_position_embeddings=CONTEXTS[name])
    return {name: root / name for name in NAMES}


@pytest.fixture(scope="module")
def server(folders):
    with serving("run", *folders.values(), "--web", "--recovery-timeout", 0.2) as server:
        yield server


def scores(server, name):
    body = {"model": name, "prompt": list(range(40, 60)), "max_tokens": 0, "echo": True, "logprobs": 0}
    return server.http.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]["token_logprobs"]


def daemon_of(server, name, kind="kt-engine"):
    return next(each for each in server.daemons() if each.name() == kind and each.environ()["KT_MODEL_NAME"] == name)


def health(server, name):
    return server.http.get("/health", params={"model": name}).status_code


def test_each_has_its_own_cores_and_gives_what_it_gives_alone(server, folders):
    with serving("run", folders[SECOND]) as alone:
        assert scores(server, SECOND) == scores(alone, "any name") != scores(server, FIRST)
    first, second = (set(daemon_of(server, name).cpu_affinity()) for name in NAMES)
    assert first | second == os.sched_getaffinity(0)
    assert not first & second or "so each gets one thread" in server.log


@pytest.mark.parametrize("route", ROUTES)
def test_model_picks_one_and_the_first_is_the_default(server, route):
    for asked, name in [({"model": SECOND}, SECOND), ({"model": f"{SECOND}:latest"}, SECOND), ({}, FIRST)]:
        assert server.http.post(route, json=ROUTES[route] | asked).json()["model"] == name


@pytest.mark.parametrize(("route", "body"), (ROUTES | OTHER_ROUTES).items())
def test_an_unknown_name_is_a_404_that_lists_the_names(server, route, body):
    reply = server.http.post(route, json=body | {"model": "neither"})
    error = reply.json()["error"]
    assert reply.status_code == 404
    assert "'neither' was not found. This server has: a/model, b/model" in str(error)
    if route.startswith("/api/"):
        assert isinstance(error, str)
    elif route.startswith("/v1/messages"):
        assert error["type"] == "not_found_error"
    elif route.startswith("/v1/"):
        assert (error["code"], error["param"]) == ("model_not_found", "model")
    assert server.http.post(route, json=body | {"model": ["a list"]}).status_code == 400


def test_the_catalogues_and_queries_tell_the_models_apart(server):
    http = server.http
    assert {each.id: each.max_model_len for each in server.client.models.list()} == CONTEXTS
    assert server.client.models.retrieve(SECOND).max_model_len == CONTEXTS[SECOND]
    assert http.get("/v1/models/neither").status_code == health(server, "neither") == 404
    assert [each["name"] for each in http.get("/api/tags").json()["models"]] == NAMES
    assert {each["name"]: each["context_length"] for each in http.get("/api/ps").json()["models"]} == CONTEXTS
    for field in ("model", "name"):
        assert http.post("/api/show", json={field: f"{SECOND}:latest"}).json()["details"]["family"] == "qwen3_moe"
    assert http.post("/tokenize", json={"model": SECOND, "prompt": "Hi"}).json()["max_model_len"] == CONTEXTS[SECOND]
    assert ApiClient(server.url, None).choose_model(None)["id"] == FIRST


def test_runs_and_stored_responses_keep_to_their_model(server):
    http, thread = server.http, {"messages": CHAT["messages"]}
    assistant = http.post("/v1/assistants", json={"model": SECOND}).json()["id"]
    for asked, name in [({}, SECOND), ({"model": FIRST}, FIRST)]:
        before = server.metric("generation_tokens_total", model_name=name)
        body = {"assistant_id": assistant, "thread": thread, "max_completion_tokens": 1, "stream": True}
        *_, run, _ = stream_data(http.post("/v1/threads/runs", json=body | asked))
        assert run["model"] == name
        assert server.metric("generation_tokens_total", model_name=name) == before + 1
    stored = http.post("/v1/responses", json=ROUTES["/v1/responses"] | {"model": SECOND}).json()["id"]
    assert http.get(f"/v1/responses/{stored}").json()["model"] == SECOND
    assert f"route=/v1/responses model={SECOND} " in server.log


def test_each_family_of_metrics_comes_once_with_a_series_for_each_model(server):
    families = list(text_string_to_metric_families(server.http.get("/metrics").text))
    samples = [(each.name, *sorted(each.labels.items())) for family in families for each in family.samples]
    assert len({family.name for family in families}) == len(families) and len(set(samples)) == len(samples)
    assert [server.metric("ktserve:healthy", model_name=name) for name in NAMES] == [1, 1]


def test_a_model_that_breaks_and_is_replaced_never_disturbs_the_other(server, folders, tmp_path):
    body = {"model": FIRST, "prompt": "Hi", "max_tokens": 32, "ignore_eos": True, "temperature": 0}
    expected = server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]
    gateway, engine = server.daemon("kt-gateway"), daemon_of(server, FIRST)
    engine.suspend()  # so that its stream stays open throughout
    with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as stream:
        folders[SECOND].rename(tmp_path / "gone")
        daemon_of(server, SECOND).kill()
        wait_until(lambda: f"kt-engine ({SECOND}): error" in server.log)
        assert (server.health(), health(server, FIRST), health(server, SECOND)) == (503, 200, 503)
        assert SECOND in server.http.get("/health").text
        assert server.http.post("/v1/completions", json=body | {"model": SECOND}).status_code == 503

        shutil.copytree(folders[FIRST], tmp_path / "new").rename(folders[SECOND])
        wait_until(lambda: server.health() == 200)
        engine.resume()
        *chunks, _ = stream_data(stream)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected
    assert scores(server, SECOND) == scores(server, FIRST)
    assert server.daemon("kt-gateway") == gateway
    shutil.rmtree(folders[SECOND])
    (tmp_path / "gone").rename(folders[SECOND])


def test_daemons_that_start_by_themselves_serve_the_sections_even_if_one_is_broken(folders, tmp_path):
    sections = f"[one]\nKT_MODEL={folders[FIRST]}\nKT_CACHE_LENS=128\n[two]\nKT_MODEL={tmp_path / 'late'}\n"
    (tmp_path / "settings").write_text(f"KT_EXPERT_WORKERS=0\n{sections}KT_EXPERT_WORKERS=1\n")
    with unstarted_server() as server:

        def start(command, *flags):
            return server.start(command, *flags, KT_SETTINGS_FILE=str(tmp_path / "settings"))

        start("kt-gateway")
        start("kt-scheduler", "--instance", "one")
        first = start("kt-engine", "--instance", "one")
        wait_until(lambda: server.health() and health(server, "one") == 200)
        assert [(each.id, each.max_model_len) for each in server.client.models.list()] == [("one", 128), ("two", None)]
        assert server.http.post("/v1/chat/completions", json=CHAT | {"model": "two"}).status_code == 503
        assert len(server.http.get("/api/tags").json()["models"]) == 2

        shutil.copytree(folders[SECOND], tmp_path / "incoming").rename(tmp_path / "late")
        start("kt-scheduler", "--instance", "two")
        others = [start("kt-experts", "--instance", "two:0"), start("kt-engine", "--instance", "two")]
        server.wait_until_healthy()
        assert scores(server, "one") != scores(server, "two")
        own, *theirs = (set(psutil.Process(each.pid).cpu_affinity()) for each in (first, *others))
        assert not own & set.union(*theirs) or "so each gets one thread" in server.log
        assert start("kt-engine").wait() == os.EX_CONFIG
        assert "--instance takes one of its sections: one, two" in server.log


def test_a_gateway_that_restarts_beside_a_broken_model_serves_the_other(folders, tmp_path):
    broken = shutil.copytree(folders[SECOND], tmp_path / "broken")
    with serving("run", folders[FIRST], broken) as server:
        gateway = server.daemon("kt-gateway")
        shutil.rmtree(broken)
        gateway.kill()
        with contextlib.suppress(psutil.NoSuchProcess):
            gateway.wait()
        wait_until(lambda: server.health() and health(server, "model") == 200)
        assert len(scores(server, "model")) == 20
        assert health(server, "broken") == 503
        server.processes[0].terminate()
        assert server.processes[0].wait() == 0
        assert not list(server.runtime_root.iterdir())
