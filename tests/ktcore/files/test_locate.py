import re
import subprocess

import pytest

from ktcore.errors import UserError
from ktcore.files.locate import ModelFiles, locate_model, with_local_paths
from ktcore.files.naming import gguf_models
from ktcore.settings import Settings

SHARDS = [f"R1-Q4_K_M-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
SAFETENSORS = ["config.json", "model.safetensors"]


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return tuple(folder / name for name in names)


def locate(**fields):
    return locate_model(Settings(**{"model": None} | {name: str(value) for name, value in fields.items()}))


@pytest.mark.parametrize("field", ["model", "gguf_path", "model_path"])
@pytest.mark.parametrize("name", ["~/r1/q4", "r1/q4/", "r1", f"r1/q4/{SHARDS[0]}", f"~/r1/q4/{SHARDS[2]}"])
def test_every_way_to_name_shards(tmp_path, monkeypatch, field, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    shards = touch(tmp_path / "r1/q4", *SHARDS)
    touch(tmp_path / "r1/q4", "mmproj-F16.gguf", "imatrix_unsloth.gguf", f"._{SHARDS[0]}", "README.md")
    assert locate(**{field: name}) == ModelFiles("R1-Q4_K_M", shards, None)


def test_links_into_a_blob_store_keep_their_names(tmp_path):
    for shard, blob in zip(SHARDS, touch(tmp_path / "blobs", "a", "b", "c"), strict=True):
        (tmp_path / shard).symlink_to(blob)
    assert [shard.name for shard in locate(model=tmp_path / SHARDS[1]).gguf_shards] == SHARDS


@pytest.mark.parametrize("name", ["tiny", "tiny/", "tiny/model.safetensors"])
def test_a_safetensors_folder(tmp_path, name):
    touch(tmp_path / "tiny", *SAFETENSORS)
    assert locate(model=f"{tmp_path}/{name}") == ModelFiles("tiny", (), tmp_path / "tiny")


def test_the_flag_decides_between_two_formats_in_one_folder(tmp_path):
    *_, gguf = touch(tmp_path, *SAFETENSORS, "model.gguf")
    assert locate(model=tmp_path).gguf_shards == ()
    assert locate(gguf_path=tmp_path).gguf_shards == (gguf,)


def test_which_setting_names_the_weights(tmp_path):
    first, second = touch(tmp_path, "first.gguf", "second.gguf")
    folder = touch(tmp_path / "hf", *SAFETENSORS)[0].parent
    assert locate(gguf_path=first, model=second, model_path=folder) == ModelFiles("first", (first,), folder)
    assert locate(model=second, model_path=folder, model_name="R1") == ModelFiles("R1", (second,), folder)


@pytest.mark.parametrize("fields", [{"model": "hf"}, {"model": "m.gguf"}, {"gguf_path": ".", "model_path": "hf"}])
def test_local_paths_lead_to_the_same_files_from_anywhere(tmp_path, monkeypatch, fields):
    touch(tmp_path, "m.gguf", "hf/config.json", "hf/model.safetensors")
    monkeypatch.chdir(tmp_path)
    files = locate(**fields)
    monkeypatch.chdir("/")
    assert locate_model(with_local_paths(Settings(**fields), files)) == files


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (SHARDS[::2], f"{SHARDS[1]} is missing;"),
        (SHARDS[2:], f"{SHARDS[0]} is missing, as are 1 more"),
        ([*SHARDS, "other.gguf"], f"holds 2 models; name one of them: {SHARDS[0]}, other.gguf"),
        (["config.json"], "no GGUF or safetensors weights; name the weights with --gguf-path"),
        (["model.safetensors"], "config.json is missing"),
        (["config.json", "model-00001-of-00002.safetensors"], "model-00002-of-00002.safetensors is missing"),
    ],
)
def test_an_unusable_folder_is_explained(tmp_path, names, message):
    touch(tmp_path, *names)
    with pytest.raises(UserError, match=message):
        locate(model=tmp_path)


@pytest.mark.parametrize("name", ["/no/such", "./no/such", "~nobody-has-this-name/x", "models/absent.gguf", "absent"])
def test_a_wrong_path_is_not_taken_for_a_hub_name(tmp_path, name):
    with pytest.raises(UserError, match="does not exist"):
        locate(model=name)
    with pytest.raises(UserError, match="does not exist"):
        locate(gguf_path=touch(tmp_path, "m.gguf")[0], model_path=name)


def test_no_model_at_all():
    with pytest.raises(UserError, match="no model is named"):
        locate()


@pytest.mark.parametrize(
    ("quant", "expected"),
    [("Q2_K", "m-Q2_K"), ("f16", "m.F16"), ("Q2_K_XL", "m-UD-Q2_K_XL"), ("IQ4_XS", "m-IQ4_XS-imatrix")],
)
def test_a_quant_selects_only_itself(quant, expected):
    stems = ["m-Q2_K", "m-Q2_K_L", "m-UD-Q2_K_XL", "m.F16", "m-BF16", "mmproj-F16", "m-IQ4_XS-imatrix"]
    assert gguf_models([f"{stem}.gguf" for stem in stems], quant) == [f"{expected}.gguf"]


def test_drafts_in_a_folder_are_skipped(tmp_path):
    model, *_ = touch(tmp_path, "m-Q8_0.gguf", "mtp-m-Q8_0.gguf", "eagle3-m-F16.gguf")
    assert locate(model=tmp_path).gguf_shards == (model,)


@pytest.mark.parametrize("name", [".", "q8", "q8/m x.gguf", "q8/m x.gguf.part1of10", "q8/m x.gguf.part10of10"])
def test_raw_parts_come_with_the_command_that_joins_them(tmp_path, name):
    parts = touch(tmp_path / "q8", *(f"m x.gguf.part{number}of10" for number in range(1, 11)))
    for number, part in enumerate(parts):
        part.write_text(str(number))
    with pytest.raises(UserError) as refusal:
        locate(model=tmp_path / name)
    place, command = re.fullmatch(r"(.*) holds .* join them: (.*)", str(refusal.value)).groups()
    subprocess.run(command, shell=True, cwd=place, check=True)
    assert [shard.read_text() for shard in locate(model=tmp_path).gguf_shards] == ["0123456789"]


@pytest.mark.parametrize(
    ("names", "message"),
    [(["m.gguf.part1of3", "m.gguf.part3of3"], "Only 2 of the 3 parts"), (["m.gguf-split-a", "m.gguf-split-b"], "join")],
)
def test_other_raw_parts(tmp_path, names, message):
    touch(tmp_path, *names)
    with pytest.raises(UserError, match=message):
        locate(model=tmp_path)
