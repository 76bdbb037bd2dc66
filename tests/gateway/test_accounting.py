"""Usage, metrics and the log line of each request."""

import contextlib
import http.client
import json
from dataclasses import replace

import pytest

from ktcore.messages import Profile, Progress, RequestUpdate, Start
from tests.gateway.accounts import logged, metric, pick, samples
from tests.gateway.harness import says, wait_until

COMPLETE = "/v1/completions"


@contextlib.contextmanager
def increases(gateway):
    """Yields a function that tells by how much a metric has grown since."""
    wait_until(lambda: metric(gateway, "ktserve:open_generations") == 0)
    before = samples(gateway)
    yield lambda name, **labels: metric(gateway, name, **labels) - pick(before, name, **labels)


def test_a_request_is_counted_and_timed(gateway, scheduler):
    def script(submit):
        first, *rest = says("Hello", tokens_per_update=2)(submit)
        return [replace(first, start=Start(queue_seconds=0.25, num_host_tokens=2, num_disk_tokens=1)), *rest]

    scheduler.script = script
    with increases(gateway) as increase:
        gateway.http.post(COMPLETE, json={"prompt": "x" * 14})
        expected = {
            "prompt_tokens_total": 14,
            "generation_tokens_total": 6,
            "prefix_cache_queries_total": 14,
            "prefix_cache_hits_total": 7,
            "time_to_first_token_seconds_count": 1,
            "inter_token_latency_seconds_count": 2,
            "request_time_per_output_token_seconds_count": 1,
            "e2e_request_latency_seconds_count": 1,
            "request_queue_time_seconds_sum": 0.25,
            "request_prompt_tokens_sum": 14,
            "request_generation_tokens_sum": 6,
        }
        assert {name: increase(f"vllm:{name}") for name in expected} == pytest.approx(expected)
        tiers = ("device", "host", "disk")
        assert [increase("vllm:prompt_tokens_cached_by_source_total", source=tier) for tier in tiers] == [4, 2, 1]


def test_the_schedulers_counts_are_passed_on_with_vllms_labels(gateway, scheduler):
    with increases(gateway) as increase:
        scheduler.send(Progress([], num_running=3, num_waiting=2, kv_usage=0.25, num_preemptions=4))
        wait_until(lambda: metric(gateway, "vllm:num_requests_running") == 3)
        assert increase("vllm:num_preemptions_total") == 4
    assert metric(gateway, "vllm:num_requests_waiting", model_name="tiny", engine="0") == 2
    assert metric(gateway, "vllm:kv_cache_usage_perc") == 0.25


def test_a_full_size_profile_makes_few_series(gateway, scheduler):
    load = [(layer, [1] * 256) for layer in range(4, 61)] + [(3, [257] + [1] * 255), (2, [0] * 256)]
    with increases(gateway) as increase:
        scheduler.send(
            Profile(1.0, 2.0, 0.5, 10**12, load, num_steps=9, step_seconds=4.0, num_drafted=5, num_accepted=3)
        )
        wait_until(lambda: increase("ktserve:steps_total") == 9)
        parts = ("attention", "experts", "hand_off", "other")
        assert [increase("ktserve:step_seconds_total", part=part) for part in parts] == [1, 2, 0.5, 0.5]
        assert increase("ktserve:expert_read_bytes_total") == 10**12
        assert [increase(f"vllm:spec_decode_num_{kind}_tokens_total") for kind in ("draft", "accepted")] == [5, 3]
    scraped = samples(gateway)
    assert [pick(scraped, "ktserve:expert_load_imbalance", layer=layer) for layer in "34"] == [257 / 2, 1]
    assert [pick(scraped, "ktserve:expert_load_hot_share", layer=layer) for layer in "34"] == [288 / 512, 1 / 8]
    assert len(scraped) < 500


def test_the_expert_cache_is_counted(gateway, scheduler):
    with increases(gateway) as increase:
        scheduler.send(Profile(expert_cache_hits=3, expert_cache_lookups=8, expert_cache_copied_bytes=10**10))
        wait_until(lambda: increase("ktserve:expert_cache_copied_bytes_total") == 10**10)
        assert [increase(f"ktserve:expert_cache_{name}_total") for name in ("hits", "lookups")] == [3, 8]


def test_a_prompt_with_several_choices_counts_once(gateway):
    reply = gateway.http.post(COMPLETE, json={"prompt": ["abcd", "efghij"], "n": 3}).json()
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (10, 36)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 5


def test_the_log_line_has_the_counts_and_no_prompt(gateway):
    agent = 'curl" ended=forged \t\x85'
    headers = {"user-agent": agent.encode("latin-1")}
    reply = gateway.http.post(COMPLETE, json={"prompt": "Rosebud!", "max_tokens": 3}, headers=headers).json()
    fields = logged(gateway, reply["id"])
    expected = {"id": reply["id"], "client": "127.0.0.1", "agent": agent, "route": COMPLETE}
    expected |= {"prompt_tokens": "8", "cached_tokens": "4", "output_tokens": "3"}
    assert {name: fields[name] for name in expected} == expected
    assert float(fields["first_token_s"]) <= float(fields["total_s"])
    assert min(float(fields["prefill_tok_s"]), float(fields["decode_tok_s"])) > 0
    assert "Rosebud" not in gateway.log_path.read_text()


def test_each_ending_is_counted_and_named(gateway, scheduler):
    def post(name, **options):
        gateway.http.post(COMPLETE, json={"prompt": "a", **options}, headers={"user-agent": name})
        return logged(gateway, name)["ended"]

    with increases(gateway) as increase:
        endings = {post("ends-itself"), post("is-stopped", stop="l"), post("is-cut", max_tokens=1)}
        assert len(endings - {""}) == 3

        scheduler.script = lambda submit: [
            RequestUpdate(submit.request_id, [], 0, finish_reason="error", error="N\naN")
        ]
        assert post("fails-plain") == post("fails-streamed", stream=True) == "error 500: Generation failed: N\naN"

        scheduler.script = says("ab", finishes=False)
        leaver = http.client.HTTPConnection("127.0.0.1", gateway.port)
        leaver.request("POST", COMPLETE, json.dumps({"prompt": "a", "stream": True}), {"user-agent": "leaves"})
        with contextlib.closing(leaver), leaver.getresponse() as response:
            next(line for line in response if b'"b"' in line)
        fields = logged(gateway, "agent=leaves")
        assert (fields["ended"], fields["output_tokens"]) == ("the client left", "2")

        reasons = ("stop", "length", "error", "abort")
        assert [increase("vllm:request_success_total", finished_reason=reason) for reason in reasons] == [2, 1, 2, 1]
