import logging
import subprocess
import sys

import pytest
import torch

from engine.model import open_model
from engine.placement.devices import CPU
from engine.placement.plan import Machine, make_plan
from engine.placement.preflight import preflight, resolve_settings
from ktcore import hardware, topology
from ktcore.errors import UserError
from ktcore.files.locate import locate_model
from ktcore.settings import Settings
from ktserve.supervisor import daemons_for
from tests.ktcore.machines import EPYC_NPS2, ONE_SOCKET, THREADRIPPER, XEON, install
from tests.tiny_models import save_tiny_model


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for family in ("mixtral", "llama"):
        save_tiny_model(family, folder / family)
    return folder


@pytest.fixture
def run(models, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.WARNING)
    monkeypatch.setattr(hardware, "gpu_memory", lambda *_: [])

    def run(machine=ONE_SOCKET, family="mixtral", quota=None, **flags):
        install(machine, tmp_path, monkeypatch, quota=quota)
        settings = Settings(model=str(models / family), **flags)
        return preflight(settings, locate_model(settings))

    return run


def opened(settings):
    return open_model(settings, locate_model(settings))


@pytest.mark.parametrize(
    ("machine", "options", "workers", "threads"),
    [
        (ONE_SOCKET, {}, 0, 8),
        (ONE_SOCKET, {"expert_workers": 3}, 3, 8),
        (XEON, {}, 2, 16),
        (XEON, {"expert_workers": 0}, 0, 16),
        (XEON, {"expert_workers": 5, "cpu_infer": 2}, 5, 2),
        (XEON, {"cpu_infer": 1}, 0, 1),
        (XEON, {"family": "llama"}, 0, 16),
        (XEON, {"backend": "reference"}, 0, 16),
        (EPYC_NPS2, {}, 4, 32),
        (EPYC_NPS2, {"quota": 2}, 2, 2),
    ],
)
def test_workers_and_threads(run, caplog, machine, options, workers, threads):
    planned = run(machine, **options)
    assert (planned.expert_workers, planned.cpu_infer) == (workers, threads)
    assert sum("experts" in daemon.name for daemon in daemons_for(planned)) == workers
    assert caplog.messages == []


def test_the_variable_counts_as_a_choice(run, monkeypatch):
    monkeypatch.setenv("KT_EXPERT_WORKERS", "3")
    assert run(XEON, cpu_infer=1).expert_workers == 3


def test_workers_asked_for_a_dense_model_get_a_warning(run, caplog):
    assert run(family="llama", expert_workers=2).expert_workers == 0
    assert caplog.messages[0].startswith("--expert-workers is ignored")


@pytest.mark.parametrize(("quota", "threads"), [(None, 16), (3.5, 3)])
def test_too_many_threads_are_capped(run, caplog, quota, threads):
    assert run(quota=quota, cpu_infer=65).cpu_infer == threads
    assert caplog.messages == [f"--cpu-infer 65 is more than this process may use; using {threads}"]


@pytest.mark.parametrize(("mmap", "num_warnings"), [(None, 1), ("experts", 0)])
def test_a_model_too_large_for_ram_stays_in_its_file_with_a_warning(run, monkeypatch, caplog, mmap, num_warnings):
    roomy = run(cache_lens=64)
    assert roomy.mmap == "none"
    needed = make_plan(opened(roomy), roomy, Machine(1 << 40)).devices[CPU].needed(64)
    monkeypatch.setattr(hardware, "available_memory", lambda: needed - 1)
    assert run(cache_lens=64, mmap=mmap).mmap == "experts"
    assert ["runs from the file mapping" in message for message in caplog.messages] == [True] * num_warnings


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ({"cache_lens": 1 << 40}, "lower --cache-lens"),
        ({"chunk_size": 1 << 40}, "lower --chunk-size"),
        ({"cpu_isa": "MMX"}, "--cpu-isa mmx: this CPU runs only .*portable"),
    ],
)
def test_a_refusal_names_the_flag(run, flags, advice):
    with pytest.raises(UserError, match=advice):
        run(**flags)


def test_daemons_repeat_neither_the_plan_nor_its_warnings(run, tmp_path, monkeypatch, caplog):
    rules = tmp_path / "rules.yaml"
    rules.write_text("- match: {name: lm_head}\n  replace: {class: default, kwargs: {generate_device: cuda}}\n")
    planned = run(XEON, optimize_config_path=rules, cpu_infer=99)
    for name, value in planned.to_variables().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(hardware, "available_memory", lambda: 0)  # its peers have loaded their weights

    assert resolve_settings(Settings(), opened(planned)).model_dump() == planned.model_dump()
    rule_warning, thread_warning = caplog.messages
    assert "this machine has no GPU" in rule_warning and "--cpu-infer" in thread_warning


def test_a_daemon_that_is_given_every_size_makes_them_consistent(models):
    settings = Settings(
        model=str(models / "mixtral"), cache_lens=100, chunk_size=4, max_batch_size=8, cpu_infer=1, mmap="none"
    )
    resolved = resolve_settings(settings, opened(settings))
    assert (resolved.cache_lens, resolved.max_batch_size) == (112, 4)


@pytest.fixture
def cards(run, monkeypatch):
    """What nvidia-smi would say, with a CUDA build of torch."""
    cards = {"free": [24 << 30], "total": [24 << 30]}
    monkeypatch.setattr(hardware, "gpu_memory", lambda kind="free": cards[kind])
    monkeypatch.setattr(hardware, "missing_cuda_software", lambda: None)
    return cards


@pytest.mark.parametrize(
    ("machine", "options", "backend", "workers"),
    [
        (ONE_SOCKET, {}, "cuda", 1),
        (XEON, {}, "cuda", 2),
        (XEON, {"cpu_infer": 1}, "cuda", 1),
        (XEON, {"family": "llama"}, "cuda", 0),
        (ONE_SOCKET, {"expert_workers": 0}, "cuda", 0),
        (ONE_SOCKET, {"backend": "cpu"}, "cpu", 0),
    ],
)
def test_a_card_is_used_with_a_worker_and_its_pool_is_left_to_the_engine(
    run, cards, machine, options, backend, workers
):
    planned = run(machine, **options)
    assert (planned.backend, planned.expert_workers) == (backend, workers)
    assert (planned.cache_lens is None) == (backend == "cuda")
    assert resolve_settings(planned, opened(planned)) == planned


@pytest.mark.parametrize(
    ("missing", "memory", "reason"),
    [
        ("cuda-bindings is not installed", 24 << 30, "cuda-bindings is not installed"),
        (None, 1 << 20, "cuda:0 is too small"),
    ],
)
def test_an_obstacle_means_the_cpu_unless_cuda_was_asked_for(run, cards, monkeypatch, caplog, missing, memory, reason):
    cards.update(free=[memory], total=[memory])
    monkeypatch.setattr(hardware, "missing_cuda_software", lambda: missing)
    assert run().backend == "cpu"
    assert [reason in message for message in caplog.messages] == [True]
    with pytest.raises(UserError, match=reason):
        run(backend="cuda")


def test_an_int8_cache_is_no_obstacle(run, cards, monkeypatch):
    cards.update(free=[24 << 30], total=[24 << 30])
    monkeypatch.setattr(hardware, "missing_cuda_software", lambda: None)
    assert run(kv_dtype="int8").backend == "cuda"


def test_an_int16_cache_is_refused_on_a_card(run, cards, monkeypatch):
    cards.update(free=[24 << 30], total=[24 << 30])
    monkeypatch.setattr(hardware, "missing_cuda_software", lambda: None)
    with pytest.raises(UserError, match="int16 is for the cpu backend"):
        run(backend="cuda", kv_dtype="int16")


@pytest.mark.parametrize(
    ("machine", "options", "threads", "free_cores"),
    [
        (ONE_SOCKET, {}, 7, 1),
        (XEON, {}, 15, 1),
        (XEON, {"expert_workers": 1}, 15, 1),
        (XEON, {"expert_workers": 5}, 15, 1),
        (EPYC_NPS2, {}, 31, 1),
        (THREADRIPPER, {}, 15, 1),
        (XEON, {"quota": 6.5}, 5, 11),
        (XEON, {"quota": 3}, 3, 13),
        (XEON, {"cpu_infer": 16}, 16, 0),
        (XEON, {"backend": "cpu"}, 16, 0),
    ],
)
def test_on_cuda_the_workers_leave_the_engine_a_whole_core(run, cards, models, machine, options, threads, free_cores):
    planned = run(machine, **options)
    alone = Settings(model=str(models / "mixtral"), **{name: options[name] for name in options.keys() - {"quota"}})
    for settings in (planned, alone):  # a daemon of `ktserve run`, and one that systemd starts
        assert resolve_settings(settings, opened(settings)).cpu_infer == threads
    shares = topology.assign_cpus(topology.usable_nodes(), planned.expert_workers, threads)
    assert machine.cores - len({machine.siblings(cpu) for cpus in shares for cpu in cpus}) == free_cores


def test_cuda_without_a_card_is_refused(run):
    with pytest.raises(UserError, match="--backend cuda needs an NVIDIA card"):
        run(backend="cuda")


def test_a_worker_that_starts_after_the_engine_has_filled_the_card_agrees_with_it(run, cards, models):
    planned = run()
    cards["free"] = [0]
    alone = Settings(model=str(models / "mixtral"))
    assert resolve_settings(alone, opened(alone)).model_dump() == planned.model_dump()


def test_choosing_the_backend_does_not_import_torch(models):
    program = """
import sys
from engine.placement.preflight import preflight
from ktcore import hardware
from ktcore.files.locate import locate_model
from ktcore.settings import Settings
settings = Settings(model=sys.argv[1])
preflight(settings, locate_model(settings))
print(hardware.missing_cuda_software(), "torch" in sys.modules)
"""
    said = subprocess.check_output([sys.executable, "-c", program, models / "mixtral"], text=True)
    assert said.endswith(" False\n")
    assert ("built without CUDA" in said) == (torch.version.cuda is None)
