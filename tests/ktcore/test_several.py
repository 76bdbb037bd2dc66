"""Each model's settings, from the command line and the sections of the settings file, and its share of the cores."""

import os
import random

import pytest

from ktcore import topology
from ktcore.cores import describe_cpus, share_cores
from ktcore.errors import UserError
from ktcore.flags import FlagParser
from ktcore.settings import Settings
from ktcore.several import gateway_variables, keep_apart, models_from_supervisor
from tests.ktcore.machines import EPYC, EPYC_NPS2, ONE_SOCKET, THREADRIPPER, XEON, XEON_ALTERNATING, install

FILE = """\
KT_CACHE_LENS=4096
KT_QUANTIZE=q8_0
KT_PORT=8000

[big]
KT_MODEL=org/big
KT_CACHE_LENS=8192
KT_QUANTIZE=
CUDA_VISIBLE_DEVICES=1

  [ small ]  # for autocomplete
KT_GGUF_PATH=small.gguf
KT_MODEL_NAME=org/small
CUDA_VISIBLE_DEVICES=
"""


@pytest.fixture
def parse(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})

    def parse(line="", text=FILE):
        (tmp_path / "file").write_text(text, encoding="utf-8-sig", newline="\r\n")
        return FlagParser("kt").parse_models([*line.split(), "--settings-file", str(tmp_path / "file")])[0]

    return parse


def fields(models, *names):
    return [tuple(getattr(each, name) for name in names) for each in models]


def test_a_section_beats_the_lines_above_and_a_flag_beats_both(parse):
    found = fields(parse(), "model_name", "cache_lens", "quantize", "visible_devices", "port")
    assert found == [("big", 8192, None, "1", 8000), ("org/small", 4096, "q8_0", "-1", 8000)]
    assert fields(parse("--cache-lens 64"), "cache_lens") == [(64,), (64,)]
    assert "CUDA_VISIBLE_DEVICES" not in os.environ


def test_words_choose_sections_or_name_other_models(parse):
    assert fields(parse("x.gguf big"), "model", "cache_lens") == [("x.gguf", 4096), ("org/big", 8192)]
    assert fields(parse("big --model-name mine"), "model", "model_name") == [("org/big", "mine")]
    assert fields(parse("--gguf-path y.gguf"), "gguf_path", "model") == [("y.gguf", None)]
    assert fields(parse("a --web b", "KT_MODEL=c"), "model", "web") == [("a", True), ("b", True)]


def test_a_command_for_one_model_takes_the_first_section(parse, tmp_path):
    parse()
    assert FlagParser("kt").parse(["--settings-file", str(tmp_path / "file")])[0].model_name == "big"


@pytest.mark.parametrize(
    ("line", "text", "message"),
    [
        ("a b --model-name x", "", "--model-name is for one model, and there are several"),
        ("a b --gguf-path x", "", "--gguf-path is for one model"),
        ("a b", "KT_MTP_PATH=x", "line 1: KT_MTP_PATH is for one model"),
        ("", "KT_MODEL=a\n[b]\nKT_MODEL=b", "line 1: KT_MODEL is for one model, so move it under"),
        ("", "[a]\nKT_MODEL=a\nKT_PORT=1", "line 3: KT_PORT is for the whole server"),
        ("", "[a]\nKT_MODEL=a\nHF_TOKEN=x", "line 3: HF_TOKEN is for the whole server"),
        ("", "[a]\nKT_MODEL=a\n\n[a]", r"line 4: there is a section \[a\] already"),
        ("", "[../a]\nKT_MODEL=a", "line 1: a section's name is"),
        ("", "[a]\nKT_CACHE_LENS=64", r"the section \[a\] names no model"),
        ("", "[a]\nKT_MODEL=a\nKT_CPUS=3-1", "line 3: KT_CPUS should be a list of CPUs"),
        ("a --vram-limit 8GB,8", "", "--vram-limit should be a size"),
    ],
)
def test_what_cannot_be_meant_is_refused_by_its_place(parse, line, text, message):
    with pytest.raises(UserError, match=message):
        parse(line, text)


def test_the_gateway_gets_each_models_settings_and_no_others(monkeypatch, tmp_path):
    models = [Settings(model_name="a", temperature=0.5, port=1), Settings(model_name="b", max_queue=2, port=1)]
    for name, value in (models[0].to_variables() | gateway_variables(["1", "2"], models)).items():
        monkeypatch.setenv(name, value)
    found = models_from_supervisor(Settings(runtime_dir=tmp_path))
    assert fields(found, "model_name", "temperature", "max_queue", "port") == [("a", 0.5, 4096, 1), ("b", None, 2, 1)]
    assert [each.scheduler_socket.parent for each in found] == [tmp_path / "1", tmp_path / "2"]


def test_files_are_kept_apart_and_names_must_differ():
    models = keep_apart([Settings(model_name=name, routing_counts="/x/counts.json") for name in ("a", "org/b")])
    assert [str(each.routing_counts) for each in models] == ["/x/counts.a.json", "/x/counts.org%2Fb.json"]
    with pytest.raises(UserError, match="2 models have KT_MODEL_NAME=a"):
        keep_apart([Settings(model_name="a")] * 2)


@pytest.mark.parametrize(
    ("machine", "limits", "asked", "expected"),
    [
        (ONE_SOCKET, {}, [{}, {}], [("0-3,8-11", None), ("4-7,12-15", None)]),
        (ONE_SOCKET, {}, [{}, {"cpu_infer": 2}], [("0-5,8-13", None), ("6-7,14-15", 2)]),
        (ONE_SOCKET, {}, [{"cpu_infer": 16}] * 2, [("0-3,8-11", 8), ("4-7,12-15", 8)]),
        (ONE_SOCKET, {}, [{"cpus": "0,8"}, {}], [("0,8", None), ("1-7,9-15", None)]),
        (ONE_SOCKET, {}, [{"cpus": "0 - 3"}] * 2, [("0-1", None), ("2-3", None)]),
        (ONE_SOCKET, {"quota": 4}, [{}, {}], [("0-3,8-11", 2), ("4-7,12-15", 2)]),
        (ONE_SOCKET, {"affinity": [0, 1]}, [{}] * 3, [("0-1", 1)] * 3),
        (XEON, {}, [{}, {}], [("0-3,8-11,16-19,24-27", None), ("4-7,12-15,20-23,28-31", None)]),
    ],
)
def test_the_division_of_cores(tmp_path, monkeypatch, machine, limits, asked, expected):
    install(machine, tmp_path, monkeypatch, **limits)
    assert fields(share_cores([Settings(**each) for each in asked]), "cpus", "cpu_infer") == expected


@pytest.mark.parametrize("machine", [XEON, XEON_ALTERNATING, EPYC, EPYC_NPS2, THREADRIPPER])
def test_models_share_no_core_and_each_is_on_every_node(tmp_path, monkeypatch, machine):
    install(machine, tmp_path, monkeypatch)
    draw = random.Random(0)
    for _ in range(5):
        models = share_cores([Settings(cpu_infer=draw.choice([None, 1, 4, 64])) for _ in range(draw.randint(2, 4))])
        shares = [set(topology.parse_list(each.cpus)) for each in models]
        assert sorted(cpu for share in shares for cpu in share) == list(range(2 * machine.cores))
        for settings, share in zip(models, shares, strict=True):
            assert all(share.issuperset(topology.parse_list(machine.siblings(cpu))) for cpu in share)
            assert len(topology.usable_nodes(share)) == len(topology.usable_nodes())
            assert (settings.cpu_infer or 1) <= len(share) and describe_cpus(frozenset(share)) == settings.cpus
