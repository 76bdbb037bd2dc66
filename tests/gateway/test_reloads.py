"""Requests wait for as long as a reload makes progress."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.link.reload_progress import ReloadProgress
from ktcore.messages import Loading, NotServing, Progress, RequestUpdate, Serving
from tests.gateway.accounts import metric
from tests.gateway.harness import CONTEXT, VOCAB_SIZE, running_gateway, stays_silent, wait_until

TIMEOUT = 1.5


def loaded(share, daemon="kt-experts 0"):
    return Loading(daemon, f"loading slice 1 of 2: {share:.0%} of 190 GB", share)


@pytest.mark.parametrize(
    ("reports", "last_progress"),
    [
        ([loaded(0), loaded(0.001), loaded(0.002)], 2),
        ([loaded(0), loaded(0.5), loaded(0.5)], 1),
        ([loaded(0.5), loaded(0.1, "kt-experts 1"), loaded(0.5)], 1),
        ([Loading("kt-engine", "opening the model"), Loading("kt-engine", "running a first step")] * 2, 1),
        ([loaded(0), loaded(0.9), loaded(0), loaded(0.1)], 3),
        ([loaded(0), loaded(0.5)] * 9, 5),
    ],
)
def test_what_counts_as_progress(reports, last_progress):
    progress = ReloadProgress()
    for now, report in enumerate(reports):
        progress.note(report, now)
    assert progress.advanced_at == last_progress
    assert ("kt-experts 0 keeps starting over" in progress.explain_stall(60)) == (len(reports) > 6)


def test_requests_outlast_a_long_reload_and_fail_when_one_stalls(model_folder):
    with (
        running_gateway(model_folder, recovery_timeout=TIMEOUT) as gateway,
        gateway.scheduled() as scheduler,
        ThreadPoolExecutor(2) as pool,
    ):
        scheduler.script = stays_silent

        def lose_engine():
            """Under one request, and before another."""
            replies = [pool.submit(gateway.http.post, "/v1/completions", json={"prompt": "open"})]
            submit = scheduler.next_submit()
            scheduler.send(NotServing("the engine stopped"))
            gateway.await_health(503)
            return [*replies, pool.submit(gateway.http.post, "/v1/completions", json={"prompt": "new"})], submit

        replies, first = lose_engine()
        for percent in range(50):
            scheduler.send(loaded(percent / 100))
            time.sleep(2 * TIMEOUT / 50)
        assert not any(reply.done() for reply in replies)
        scheduler.send(Serving(CONTEXT, VOCAB_SIZE))
        for submit in (first, scheduler.next_submit()):
            scheduler.send(
                Progress([RequestUpdate(submit.request_id, list(b"ok"), 0, finish_reason="length")], 0, 0, 0.0)
            )
        assert [reply.result().json()["choices"][0]["text"] for reply in replies] == ["ok", "ok"]

        replies, _ = lose_engine()

        def is_refused():
            scheduler.send(loaded(0.25))
            return all(reply.done() for reply in replies)

        wait_until(is_refused)
        for reply in replies:
            assert (reply.result().status_code, reply.result().headers["retry-after"]) == (503, "5")
            assert (
                reply.result()
                .json()["error"]["message"]
                .endswith(
                    "the engine stopped, and the restart has made no progress for 1.5 s (--recovery-timeout); "
                    "kt-experts 0 last reported 'loading slice 1 of 2: 25% of 190 GB'"
                )
            )
        wait_until(lambda: metric(gateway, "ktserve:open_generations") == 0)
