"""The memory and the device that kt-encoder's models get, in `ktserve plan` and in daemons that start by themselves."""

import re

import pytest

from engine.placement import sharing
from engine.placement.encoders import RAM
from ktcore import hardware
from ktcore.errors import PermanentError, UserError
from ktcore.flags import FlagParser
from ktcore.hardware import parse_size
from ktserve.launch import prepare_models
from ktserve.plan import show_plans
from ktserve.supervisor import daemons_for_models
from tests.engine.placement.full_size import write_r1_header
from tests.tiny_text_encoders import write_embedder
from tests.tiny_vision import save_tiny_vision_model

GB = 2**30


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    write_r1_header(folder / "r1.gguf")
    write_embedder(folder / "embedder")
    save_tiny_vision_model("idefics3", folder / "seeing")
    (folder / "blind").mkdir()
    for file in (folder / "seeing").iterdir():
        if "processor" not in file.name:
            (folder / "blind" / file.name).symlink_to(file)
    return folder


@pytest.fixture
def models(folder, monkeypatch):
    monkeypatch.chdir(folder)
    return lambda line: FlagParser("kt").parse_models(line.split())[0]


@pytest.fixture
def plan(models, capsys):
    def plan(line, gpus=(), ram=512):
        capsys.readouterr()  # what a refused plan has printed
        show_plans(models(line), [int(size * GB) for size in gpus], ram * GB)
        return capsys.readouterr().out

    return plan


def row(text, title):
    """In GB, of each device, from the first row with this title."""
    cells = re.search(rf"^ +{title}  +(.*)", text, re.MULTILINE)[1].strip()
    return [0 if cell == "-" else parse_size(cell) / GB for cell in re.split(r"\s{2,}", cells)]


def test_the_engine_is_planned_for_what_the_encoder_leaves(plan):
    text = plan("r1.gguf embedder", [24])
    encoder = row(text, "kt-encoder")
    assert min(encoder) > 0 and row(text, "the embedder embedder")[0] == 0
    assert [own + other for own, other in zip(row(text, "free"), encoder, strict=True)] == pytest.approx(
        [512, 24], abs=0.1
    )


def test_the_encoder_runs_on_the_cpu_if_the_card_has_no_room_or_a_flag_says_so(plan):
    both = "r1.gguf embedder --cache-lens 4096 --backend cuda"
    with pytest.raises(UserError, match=r"card 0 is too small .* kt-encoder needs .* --encoder-device cpu") as refusal:
        plan(f"{both} --encoder-device cuda", [8])
    least = parse_size(re.search(r"r1 needs (\S+ GB)", str(refusal.value))[1]) / GB
    assert row(plan(both, [least + 0.3]), "kt-encoder")[1] == 0
    assert row(plan(f"{both} --no-mmproj-offload", [24]), "kt-encoder")[1] == 0
    with pytest.raises(UserError, match="--encoder-device cuda needs an NVIDIA card"):
        plan("embedder --encoder-device cuda")


def test_a_lone_models_tower_and_its_cache_are_counted(plan):
    text = plan("seeing --image-cache 3GB", ram=16)
    assert row(text, "image cache") == [3] and row(text, "the vision tower of seeing")[0] > 0
    assert row(text, "free")[0] + row(text, "kt-encoder")[0] == pytest.approx(16, abs=0.1)
    assert "kt-encoder" not in plan("seeing --no-vision")
    assert "Serving text only" in plan("blind") and "kt-encoder" not in plan("blind")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("seeing", "engine scheduler encoder gateway"),
        ("seeing --no-mmproj", "engine scheduler gateway"),
        ("blind", "engine scheduler gateway"),
        ("embedder", "encoder gateway"),
        ("embedder --mmproj for-another-model.gguf", "encoder gateway"),
        ("embedder blind", "engine scheduler encoder gateway"),
    ],
)
def test_only_the_daemons_that_are_needed_start(models, caplog, line, expected):
    planned = prepare_models(models(f"{line} --backend cpu --expert-workers 0"))
    assert [daemon.name.split()[0].removeprefix("kt-") for daemon in daemons_for_models(planned)] == expected.split()
    assert caplog.text.count("serving text only") == ("blind" in line)
    assert all(settings.cpus is None for settings in planned)  # a lone engine keeps every core


def test_daemons_that_start_by_themselves_agree_on_the_card(models, monkeypatch):
    monkeypatch.setattr(hardware, "_query_cards", lambda kind: [("0", "GPU-aa", 24 * GB)])
    monkeypatch.setattr(hardware, "missing_cuda_software", lambda: None)
    monkeypatch.setattr(hardware, "has_cuda_torch", lambda: True)
    monkeypatch.setattr(hardware, "total_memory", lambda: 512 * GB)
    both = models("embedder r1.gguf")
    encoders, engine = sharing.plan_encoders(both), sharing.take_share(both, 1)
    assert [device for _, device in encoders.placed] == ["card 0"]
    assert engine.vram_limit_of(0) + encoders.needed("card 0") == 24 * GB
    assert engine.ram_limit + encoders.needed(RAM) == 512 * GB
    with pytest.raises(PermanentError, match="this embedder runs in kt-encoder"):
        sharing.take_share(both, 0)
