"""The model's files change under a running server, which ends up serving all of the new model and none of the old."""

import shutil
import uuid

import psutil
import pytest

from tests.engine.rig import read_weights, write_weights
from tests.server.harness import serving, wait_until
from tests.server.scoring import complete, random_prompt
from tests.tiny_models import save_tiny_model

pytestmark = pytest.mark.slow

WEIGHTS = "model.safetensors"
FLAGS = ("--cpu-infer", 1, "--expert-workers", 1, "--cache-lens", 256)


def answer(server):
    reply = complete(server, random_prompt(20, seed=0), max_tokens=4, extra_body={"cache_salt": uuid.uuid4().hex})
    return reply.choices[0].logprobs.token_logprobs


def pids(server):
    return {daemon.name(): daemon.pid for daemon in server.daemons()}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The old folder, the new one, and the new one's answer. They differ in an expert layer and in the output."""
    old = tmp_path_factory.mktemp("old")
    save_tiny_model("qwen3_moe", old)
    new = shutil.copytree(old, tmp_path_factory.mktemp("new") / "model")
    weights = read_weights(new)
    write_weights(new, {name: -w if "1.mlp.experts" in name or "lm_head" in name else w for name, w in weights.items()})
    with serving("run", new, *FLAGS) as server:
        return old, new, answer(server)


@pytest.fixture
def folder(models, tmp_path):
    return shutil.copytree(models[0], tmp_path / "model")


def wait_for_successors(server, before, names):
    wait_until(lambda: not any(psutil.pid_exists(before[name]) for name in names))
    server.wait_until_healthy()


@pytest.mark.parametrize("victim", ["kt-engine", "kt-gateway"])
def test_a_replaced_model_is_served_until_a_restart_and_then_every_daemon_changes_over(models, folder, victim):
    _, new, expected = models
    with serving("run", folder, *FLAGS, "--mmap", "all") as server:
        old_answer, before = answer(server), pids(server)
        shutil.copy(new / WEIGHTS, folder / "incoming").replace(folder / WEIGHTS)
        assert answer(server) == old_answer != expected
        assert pids(server) == before
        server.daemon(victim).kill()
        wait_for_successors(server, before, ("kt-engine", "kt-experts", "kt-gateway"))
        assert answer(server) == expected


def test_an_overwritten_mapping_is_noticed_with_no_request_and_loaded_again(models, folder):
    _, new, expected = models
    with serving("run", folder, *FLAGS, "--mmap", "experts") as server:
        before = pids(server)
        with (folder / WEIGHTS).open("r+b") as file:
            file.write((new / WEIGHTS).read_bytes())
        wait_for_successors(server, before, ("kt-engine", "kt-experts", "kt-gateway"))
        assert answer(server) == expected
        assert "was overwritten while weights were mapped" in server.log


def test_weights_that_were_copied_into_ram_outlive_their_file(folder):
    with serving("run", folder, *FLAGS, "--mmap", "none") as server:
        expected, before = answer(server), pids(server)
        (folder / WEIGHTS).write_bytes(b"")
        assert answer(server) == expected
        assert pids(server) == before
