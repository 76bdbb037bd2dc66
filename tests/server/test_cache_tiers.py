"""Pages that come back from RAM or disk give the very logprobs that computing them gave."""

import contextlib
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from tests.server.harness import has_ended, serving, wait_until
from tests.server.scoring import cached_tokens, complete, random_prompt
from tests.tiny_models import save_tiny_model

pytestmark = pytest.mark.slow

POOL = ["--cache-lens", 256]
PROMPT = random_prompt(200, seed=1)


def page_files(folder):
    return list(folder.glob("*/*.page"))


def cache_command(*arguments):
    command = [Path(sysconfig.get_path("scripts")) / "ktserve", "cache", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_an_evicted_prefix_comes_back_from_ram_for_its_own_tenant(tiny_moe):
    with serving("run", tiny_moe.folder, *POOL, "--host-cache", "16MB") as server:
        cold = complete(server, PROMPT)
        other_tenant = complete(server, PROMPT, extra_body={"ignore_eos": True, "cache_salt": "other"})
        complete(server, random_prompt(240, seed=2))
        warm = complete(server, PROMPT)
        assert [cached_tokens(reply) for reply in (cold, other_tenant, warm)] == [0, 0, 192]
        assert cold.choices == other_tenant.choices == warm.choices
        assert server.metric("prompt_tokens_cached_by_source_total", source="host") == 192


def test_a_server_that_is_killed_while_it_writes_leaves_a_folder_that_gives_right_answers(tiny_moe, tmp_path):
    command = ["run", tiny_moe.folder, *POOL, "--disk-cache", tmp_path]
    answers = {}

    def ask_until_killed(server, first_seed):
        with contextlib.suppress(openai.APIError):
            for seed in range(first_seed, 10_000, 4):
                answers[seed] = complete(server, random_prompt(200, seed), max_tokens=2).choices

    with serving(*command) as server, ThreadPoolExecutor(4) as clients:
        asking = [clients.submit(ask_until_killed, server, seed) for seed in range(4)]
        # A prompt's 12 pages are written from its end, and are of no use until the first is there.
        wait_until(lambda: 0 in answers and len(answers) >= 12 and len(page_files(tmp_path)) >= 12 * 12)
        engine = server.daemon("kt-engine")
        wait_until(lambda: list(tmp_path.glob("*/incoming")), pause=0)
        server.kill_all()
        wait_until(lambda: has_ended(engine))  # a write that is under way may yet land
        for client in asking:
            client.result()

    assert f"{len(page_files(tmp_path))} pages" in cache_command("--disk-cache", tmp_path).stdout
    for path in page_files(tmp_path)[::25]:  # as a power cut can leave them
        path.write_bytes(bytes(path.stat().st_size))
    with serving(*command) as server:
        for seed, choices in answers.items():
            assert complete(server, random_prompt(200, seed), max_tokens=2).choices == choices
        assert 0 < server.metric("prompt_tokens_cached_by_source_total", source="disk") < 192 * len(answers)
        assert "removed" in cache_command("clear", "--disk-cache", tmp_path).stdout
        assert complete(server, random_prompt(200, 0), max_tokens=2).choices == answers[0]


@pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss"])
def test_snapshots_outlast_a_restart_and_a_crash_in_mid_reply(family, tmp_path):
    save_tiny_model(family, tmp_path / "model")
    command = ["run", tmp_path / "model", "--disk-cache", tmp_path / "cache", "--expert-workers", 1]
    with serving(*command) as server:
        cold = complete(server, PROMPT, max_tokens=300).choices[0].logprobs.token_logprobs
        server.processes[0].terminate()
        server.processes[0].wait()
    with serving(*command) as server:
        stream = complete(server, PROMPT, max_tokens=300, stream=True, stream_options={"include_usage": True})
        chunks = [next(stream)]
        server.daemon("kt-engine").kill()
        *chunks, last = [*chunks, *stream]
    scores = [chunk.choices[0].logprobs for chunk in chunks]
    assert [logprob for each in scores if each for logprob in each.token_logprobs] == cold
    assert cached_tokens(last) == 192


def test_snapshots_in_ram_outlast_the_scheduler(tmp_path):
    save_tiny_model("qwen3_next", tmp_path)
    with serving("run", tmp_path, *POOL, "--host-cache", "16MB") as server:
        cold = complete(server, PROMPT)
        scheduler = server.daemon("kt-scheduler")
        scheduler.kill()
        wait_until(lambda: has_ended(scheduler))
        warm = complete(server, PROMPT)
    assert (cached_tokens(warm), warm.choices) == (192, cold.choices)


def test_pages_are_kept_apart_by_all_that_changes_them(tmp_path):
    model, cache = tmp_path / "model", tmp_path / "cache"

    def ask(*flags):
        with serving("run", model, *POOL, "--disk-cache", cache, "--cache-dir", tmp_path, *flags) as server:
            reply = complete(server, PROMPT)
            server.processes[0].terminate()
            server.processes[0].wait()
        return reply

    save_tiny_model("deepseek_v3", model)
    cold, warm = ask(), ask("--chunk-size", 16, "--cpu-infer", 1)
    assert (cached_tokens(warm), warm.choices) == (192, cold.choices)
    for flags in (["--kv-dtype", "int8"], ["--quantize", "q8_0"], ["--expert-workers", 2], ["--cpu-isa", "portable"]):
        assert cached_tokens(ask(*flags)) == 0, flags
    assert cached_tokens(ask("--kv-dtype", "int8")) == 192
    save_tiny_model("deepseek_v3", model)  # whether or not a sample of the file would show a change
    assert cached_tokens(ask()) == 0


def test_the_command_names_what_it_lacks(tmp_path):
    assert "--disk-cache" in cache_command().stderr
    assert "no pages" in cache_command("--disk_cache", tmp_path / "absent").stdout
    assert cache_command("clear", "--disk-cache", tmp_path / "absent").returncode == 0
    assert not (tmp_path / "absent").exists()
