"""A prompt with images gets the same answer, to the last bit, from every tier and whatever interrupts it."""

import base64
import contextlib
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.server.harness import has_ended, unstarted_server, wait_until
from tests.server.scoring import cached_tokens, complete, random_prompt
from tests.tiny_vision import encoded, picture, save_tiny_vision_model

pytestmark = pytest.mark.slow

POOL_TOKENS = 256
INSIDE_THE_FIRST_IMAGE = 20


def image_part(width, height, seed):
    data = base64.b64encode(encoded(picture(width, height, seed))).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def ask(server, seed=0, salt=None, max_tokens=8):
    """Two images, of 48 and 35 tokens. By default it has a salt of its own, and so owes nothing to the KV cache."""
    content = [
        image_part(64, 48, seed),
        image_part(40, 56, seed),
        {"type": "text", "text": "Which of the two is darker?"},
    ]
    return server.client.chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": content}],
        max_tokens=max_tokens,
        temperature=0,
        logprobs=True,
        extra_body={"ignore_eos": True, "cache_salt": salt or uuid.uuid4().hex},
    )


@pytest.fixture(scope="module")
def switches(tmp_path_factory):
    return tmp_path_factory.mktemp("switches")


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory, switches):
    """Its model has M-RoPE, and a recurrent state that resumes from snapshots."""
    folder = tmp_path_factory.mktemp("vision")
    save_tiny_vision_model("qwen3_5_moe", folder / "model")
    flags = ["--cpu-infer", 1, "--cache-lens", POOL_TOKENS, "--chunk-size", 24, "--max-batch-size", 4]
    flags += ["--host-cache", "16MB", "--disk-cache", folder / "cache", "--recovery-timeout", 600]
    flags += ["--expert-workers", 0]  # on a machine with two NUMA nodes, each engine would start two more processes
    planted = {"PYTHONPATH": str(Path(__file__).with_name("faults")), "FAULT_SWITCHES": str(switches)}
    with unstarted_server() as server:
        server.start("ktserve", "run", folder / "model", *flags, **planted)
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.wait_until_healthy()
    return shared_server


@contextlib.contextmanager
def held_inside_an_image(switches):
    """Yields what waits until the engine stands still there."""
    held = switches / f"held-at-{INSIDE_THE_FIRST_IMAGE}"
    held.unlink(missing_ok=True)
    (switches / "next").write_text(str(INSIDE_THE_FIRST_IMAGE))
    (switches / "next").replace(switches / "hold-step")
    try:
        yield lambda: wait_until(held.exists)
    finally:
        (switches / "hold-step").unlink()


def kill(server, name):
    daemon = server.daemon(name)
    daemon.kill()
    wait_until(lambda: has_ended(daemon))


def ask_and_kill_inside_an_image(server, switches, seed, victim):
    with ThreadPoolExecutor(1) as pool:
        with held_inside_an_image(switches) as wait_until_held:
            reply = pool.submit(ask, server, seed)
            wait_until_held()
            kill(server, victim)
        return reply.result()


def count_from(server, source):
    return server.metric("prompt_tokens_cached_by_source_total", source=source)


def test_two_images_of_one_size_share_no_page(server):
    first, other, again = (ask(server, seed, salt="sizes") for seed in (1, 2, 1))
    assert first.usage.prompt_tokens == other.usage.prompt_tokens
    assert cached_tokens(other) == 0 and other.choices != first.choices
    assert cached_tokens(again) > first.usage.prompt_tokens - 17 and again.choices == first.choices


def test_a_preempted_request_keeps_its_answer(server, switches):
    """An urgent prompt needs the whole pool."""
    expected, before = ask(server, max_tokens=60).choices, server.metric("num_preemptions_total")
    with ThreadPoolExecutor(2) as pool:
        with held_inside_an_image(switches) as wait_until_held:
            reply = pool.submit(ask, server, max_tokens=60)
            wait_until_held()
            urgent = pool.submit(complete, server, random_prompt(POOL_TOKENS - 12, seed=2), extra_body={"priority": -1})
            wait_until(lambda: server.metric("num_requests_running", "num_requests_waiting") == 2)
        assert reply.result().choices == expected and urgent.result().choices
    wait_until(lambda: server.metric("num_preemptions_total") > before)


def test_an_evicted_image_comes_back_from_ram_and_needs_no_encoder(server):
    cold = ask(server, 5, salt="host")
    complete(server, random_prompt(POOL_TOKENS - 12, seed=0))
    encoder, before = server.daemon("kt-encoder"), count_from(server, "host")
    encoder.suspend()
    try:
        warm = ask(server, 5, salt="host")
    finally:
        encoder.resume()
    assert warm.choices == cold.choices and count_from(server, "host") - before == cached_tokens(warm) > 0


def test_an_engine_that_dies_inside_an_image_loses_nothing_and_the_next_reads_images_from_disk(server, switches):
    (switches / "sync-disk").touch()
    cold = ask(server, 6, salt="disk")
    assert ask_and_kill_inside_an_image(server, switches, 6, "kt-engine").choices == cold.choices
    warm, other = ask(server, 6, salt="disk"), ask(server, 7, salt="disk")
    assert warm.choices == cold.choices and count_from(server, "disk") == cached_tokens(warm) > 0
    assert cached_tokens(other) == 0


def test_a_scheduler_that_dies_inside_an_image_loses_nothing(server, switches):
    expected = ask(server).choices
    assert ask_and_kill_inside_an_image(server, switches, 0, "kt-scheduler").choices == expected


def test_a_request_outlasts_its_encoder_and_text_is_served_meanwhile(server):
    expected = ask(server).choices  # the gateway now has the layouts, so the next needs the encoder only for rows
    server.daemon("kt-encoder").suspend()
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(ask, server)
        try:
            wait_until(lambda: server.metric("ktserve:encoder_open_calls") == 1)
            assert complete(server, random_prompt(20, seed=1)).usage.completion_tokens == 12
        finally:
            kill(server, "kt-encoder")
        assert reply.result().choices == expected
