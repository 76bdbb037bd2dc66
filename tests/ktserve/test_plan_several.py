"""`ktserve plan` with several full-size models, from their headers. `ktserve run` divides memory in the same way."""

import os
import re

import pytest

from benchmarks import real_shapes
from ktcore import hardware, topology
from ktcore.errors import UserError
from ktcore.flags import FlagParser
from ktcore.hardware import parse_size
from ktserve.plan import show_plans
from tests.engine.placement.full_size import write_q8_header, write_r1_header
from tests.ktcore.machines import EPYC, install

GB = 2**30


@pytest.fixture
def plan(tmp_path, capsys):
    """Plans two sections of DeepSeek-R1, each 377 GB. Returns the text, and the sum's rows in GB."""
    write_r1_header(tmp_path / "r1.gguf")

    def plan(gpus, ram, first="", second="", words=()):
        model = f"KT_MODEL={tmp_path / 'r1.gguf'}"
        (tmp_path / "file").write_text(f"[a]\n{model}\n{first}\n[b]\n{model}\n{second}")
        models, _ = FlagParser("kt").parse_models([*map(str, words), "--settings-file", str(tmp_path / "file")])
        show_plans(models, gpus and [size * GB for size in gpus], ram * GB)
        text = capsys.readouterr().out
        rows = (re.split(r"\s{2,}", line.strip()) for line in text.partition("Together:")[2].splitlines()[4:])
        return text, {title: [0 if cell == "-" else parse_size(cell) / GB for cell in cells] for title, *cells in rows}

    return plan


def shares(text):
    """In GB, of each device of each model."""
    rows = re.findall(r"^ +free +(.*)", text.partition("Together:")[0], re.MULTILINE)
    return [[parse_size(cell) / GB for cell in re.split(r"\s{2,}", row.strip())] for row in rows]


def test_the_default_pools_together_take_half_of_the_spare_ram(plan):
    text, rows = plan([], 770)
    assert rows["needed"][0] == pytest.approx(rows["a"][0] + rows["b"][0], abs=0.2)
    assert rows["a"] == rows["b"] and rows["free"] == [770] and shares(text) == [[385], [385]]
    pools = [parse_size(size) / GB for size in re.findall(r"KV pool, \d+ tokens +(\S+ GB)", text)]
    assert len(pools) == 2 and sum(pools) == pytest.approx(770 - rows["needed"][0], abs=0.3)


def test_the_model_that_does_not_fit_beside_the_other_runs_from_its_files(plan):
    text, rows = plan([], 512)
    assert text.count("of routed experts stay in their files") == 1
    assert rows["a"][0] > 377 and rows["b"][0] < 40


def test_a_card_is_divided_and_a_limit_leaves_the_rest_to_the_other(plan):
    assert [own[1] for own in shares(plan([80], 1024)[0])] == [40, 40]
    text, rows = plan([80], 1024, second="KT_VRAM_LIMIT=16GB\nKT_RAM_LIMIT=400GB")
    assert shares(text) == [[624, 64], [400, 16]] and rows["b"][1] <= 16


def test_models_on_cards_of_their_own_have_them_whole(plan):
    text, rows = plan([24, 48], 1024, "CUDA_VISIBLE_DEVICES=1", "CUDA_VISIBLE_DEVICES=0")
    assert [own[1] for own in shares(text)] == [48, 24]
    assert rows["free"][1:] == [48, 24] and rows["a"][2] == rows["b"][1] == 0


def test_this_machines_cards_are_told_apart_by_number_or_uuid(plan, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf '0, GPU-aa, 24576\\n1, GPU-bb, 81920\\n'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(hardware, "missing_cuda_software", lambda: None)
    text, _ = plan(None, 1024, "CUDA_VISIBLE_DEVICES=1", "CUDA_VISIBLE_DEVICES=GPU-b")
    assert [own[1] for own in shares(text)] == [40, 40] and "CUDA_VISIBLE_DEVICES" not in os.environ


def test_a_model_for_which_the_card_has_no_room_runs_on_the_cpu_unless_it_insists(plan, caplog):
    _, rows = plan([16], 1024, second="KT_BACKEND=cuda")
    assert rows["a"][1] == 0 < rows["b"][1] and "a runs on the CPU" in caplog.text
    with pytest.raises(UserError, match=r"card 0 is too small for the models together: .* a needs .* and b needs"):
        plan([16], 1024, "KT_BACKEND=cuda", "KT_BACKEND=cuda")


def test_models_that_fit_only_one_at_a_time_are_refused(plan):
    with pytest.raises(UserError, match=r"RAM is too small for the models together: it has 512\.0 GB"):
        plan([], 512, "KT_MMAP=none", "KT_MMAP=none")


@pytest.fixture
def big_and_small(tmp_path):
    write_q8_header(tmp_path / "small.gguf", real_shapes.qwen35moe(range(24), experts=8, vocabulary=32000))
    return [tmp_path / "r1.gguf", tmp_path / "small.gguf"]


@pytest.mark.parametrize("gpus", [[], [24]])
def test_a_small_model_leaves_a_large_one_most_of_the_cores(plan, big_and_small, tmp_path, monkeypatch, gpus):
    install(EPYC, tmp_path, monkeypatch)
    monkeypatch.setattr(os, "sched_setaffinity", lambda *_: None)
    text, _ = plan(gpus, 512, words=big_and_small)
    big, small = (set(topology.parse_list(cpus)) for cpus in re.findall(r"computes on CPUs (\S+)", text))
    assert len(big) >= 48 and not big & small and len(topology.usable_nodes(small)) == 2


@pytest.mark.parametrize(("gpus", "ram"), [([], 395), ([24], 512)])
def test_a_small_model_leaves_a_large_one_most_of_its_pool(plan, big_and_small, gpus, ram):
    def pools(words):
        return [int(count) for count in re.findall(r"KV pool, (\d+) tokens", plan(gpus, ram, words=words)[0])]

    [alone], [big, small] = pools(big_and_small[:1]), pools(big_and_small)
    assert big > alone / 2 and small >= 8192


def test_files_of_one_name_are_named_by_their_folders(plan, tmp_path):
    paths = [tmp_path / folder / "q4/r1.gguf" for folder in ("old", "new")]
    for path in paths:
        path.parent.mkdir(parents=True)
        path.symlink_to(tmp_path / "r1.gguf")
    assert {"old/q4/r1", "new/q4/r1"} < plan([], 1024, words=[*paths, "--quantize", "q8_0"])[1].keys()
    with pytest.raises(UserError, match="two models are both named r1"):
        plan([], 1024, words=paths[:1] * 2)
