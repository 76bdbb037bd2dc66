"""The page's files and /status, without a browser."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gateway.web
from ktcore.messages import Loading, NotServing, PlacementReport, Profile, Progress, Serving, TierFill
from tests.gateway.accounts import metric
from tests.gateway.harness import VOCAB_SIZE, chat_body, running_gateway, stays_silent, wait_until

FILES = [path for path in (Path(gateway.web.__file__).parent / "static").rglob("*") if path.is_file()]


def test_every_file_is_served_under_the_policy(http):
    assert http.get("/", follow_redirects=True).text == http.get("/web/index.html").text
    assert http.head("/").status_code == 200  # still Ollama's probe
    for path in FILES:
        address = "/web/" + str(path).rpartition("/static/")[2]
        response = http.get(address)
        assert response.content == path.read_bytes()
        policy = response.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        assert http.get(address, headers={"If-None-Match": response.headers["etag"]}).status_code == 304
    assert http.get("/web/%2e%2e/page.py").status_code == 404


def test_no_script_parses_text_as_html():
    assert [path.name for path in FILES if re.search(r"(inner|outer|Adjacent)HTML|eval\(", path.read_text())] == []


@pytest.mark.parametrize(("web", "page", "status"), [(True, 200, 200), (False, 401, 404)])
def test_only_the_files_need_no_key_and_only_with_the_flag(thinking_model, web, page, status):
    with running_gateway(thinking_model, web=web, api_key="k") as gateway:
        gateway.await_health(503)
        assert gateway.http.get("/web/").status_code == page
        for path in ("/status", "/conversations", "/web/missing.js", "/web/%2e%2e/status"):
            assert gateway.http.get(path).status_code == 401
        assert gateway.http.get("/status", headers={"x-api-key": "k"}).status_code == status
        for key, expected in (("wrong", 401), ("k", status)):
            assert (
                gateway.http.post("/markdown", json={"texts": []}, headers={"x-api-key": key}).status_code == expected
            )


def test_status_follows_the_scheduler(http, scheduler):
    def status():
        return http.get("/status?experts").json()

    scheduler.send(NotServing("the engine stopped"))
    scheduler.send(Loading("kt-engine", "loading weights", 0.5))
    wait_until(lambda: status()["loading"])
    assert status()["loading"] == [{"daemon": "kt-engine", "activity": "loading weights", "share": 0.5}]
    assert status()["outage"] == "the engine stopped"

    scheduler.send(
        Serving(90, VOCAB_SIZE, layout=PlacementReport("cpu", 2, 0, "none", 96, {}, [TierFill("disk", 0, 50)]))
    )
    wait_until(lambda: status()["layout"])
    assert (status()["loading"], status()["tiers"][0]["used_bytes"], status()["step_seconds"]) == ([], None, None)

    usage = http.post("/v1/chat/completions", json=chat_body()).json()["usage"]
    scheduler.send(Progress([], 3, 4, 0.25))
    scheduler.send(
        Profile(1, 2, 0, 600, [(5, [0, 2, 6, 0])], num_steps=2, step_seconds=4, tiers=[TierFill("disk", 7, 50)])
    )
    wait_until(lambda: status()["experts"])
    seen = status()
    assert (seen["running"], seen["waiting"], seen["kv_usage"], seen["tiers"][0]["used_bytes"]) == (3, 4, 0.25, 7)
    assert seen["step_seconds"] == {"attention": 0.5, "experts": 1, "hand_off": 0, "other": 0.5}
    assert (seen["expert_bytes_per_second"], seen["experts"]) == (300, [{"layer": 5, "use": [0, 100, 300, 0]}])
    prompt = usage["prompt_tokens"]
    assert seen["totals"] == {"prompt": prompt, "cached": prompt // 2, "generated": usage["completion_tokens"]}
    assert seen["last_reply"]["first_token_seconds"] > 0 and "experts" not in http.get("/status").json()

    assert seen["expert_cache_hit_rate"] is None
    scheduler.send(Profile(expert_cache_hits=3, expert_cache_lookups=4))
    wait_until(lambda: status()["expert_cache_hit_rate"] == 0.75)


def test_requests_that_wait_out_a_restart_are_counted(thinking_model):
    def is_counted(number):
        return metric(gateway, "vllm:num_requests_waiting") == gateway.http.get("/status").json()["waiting"] == number

    def ask():
        return pool.submit(gateway.http.post, "/v1/chat/completions", json=chat_body())

    with ThreadPoolExecutor() as pool, running_gateway(thinking_model, web=True, store=False) as gateway:
        with gateway.scheduled() as scheduler:
            scheduler.script = stays_silent
            stranded = ask()
            scheduler.next_submit()
            scheduler.send(NotServing("the engine stopped"))
            scheduler.send(Progress([], 0, 1, 0.0))
            gateway.await_health(503)
            late = ask()
            wait_until(lambda: is_counted(2))
        wait_until(lambda: "the scheduler has stopped" in gateway.http.get("/health").text)
        assert is_counted(2)
        with gateway.scheduled():
            assert [reply.result().status_code for reply in (stranded, late)] == [200, 200]
            assert is_counted(0)
