"""Finding a model's vision tower: in its folder, beside its GGUF, on the hub, or by --mmproj."""

import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import save

from ktcore.errors import UserError
from ktcore.files import naming
from ktcore.files.hub_downloads import scan_repos
from ktcore.files.locate import locate_headers, locate_model, with_local_paths
from ktcore.files.vision import find_vision, text_only_notice
from ktcore.settings import Settings
from tests.mock_hub import mock_hub

MODEL = {"qwen35.embedding_length": 64, "tokenizer.ggml.tokens": ["a", "<|image_pad|>"]}
TOWER = {"clip.has_vision_encoder": True, "clip.projector_type": "qwen3vl_merger", "clip.vision.projection_dim": 64}
CONFIG = {"model_type": "qwen3_5", "vision_config": {"depth": 1}}
WEIGHTS = np.zeros((2, 8), np.float32)
FOLDER = {
    "config.json": json.dumps(CONFIG).encode(),
    "tokenizer.json": b"{}",
    "preprocessor_config.json": b'{"patch_size": 4}',
    "model.safetensors": save({"model.visual.a": WEIGHTS, "model.language_model.a": WEIGHTS}),
}


def write_gguf(path, architecture, metadata):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.add_tensor("v.a", WEIGHTS)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def model(tmp_path):
    return write_gguf(tmp_path / "m-Q8_0.gguf", "qwen35", MODEL)


@pytest.fixture
def hub(tmp_path, model, monkeypatch):
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        own, other = (
            write_gguf(tmp_path / "tower", "clip", TOWER | {"clip.vision.projection_dim": width}).read_bytes()
            for width in (64, 32)
        )
        towers = {"mmproj-BF16.gguf": other, "mmproj-F16.gguf": own, "mmproj-F32.gguf": own}
        hub.repos["org/q"] = {"m-Q8_0.gguf": model.read_bytes(), "m-Q4_0.gguf": model.read_bytes(), **towers}
        hub.repos["org/folder"] = dict(FOLDER)
        yield hub


def locate(model, **flags):
    return locate_model(Settings(model=str(model), **flags))


def folder_with(path, changes):
    for name, content in (FOLDER | changes).items():
        if content is not None:
            (path / name).write_bytes(content)
    return path


def test_mmproj_files_are_ranked_by_their_names():
    ranked = ["mmproj-Big-9B-Q8_0.gguf", "Q4_0/mmproj-F32.gguf", "mmproj-model-f16.gguf", "mmproj-Q8_0.gguf"]
    ranked += ["Renamed.mmproj-f16.gguf"]
    others = ["Small-2B-Q8_0.gguf", "mmproj-Small-2B-F16.gguf", "._mmproj-F16.gguf", "Q8_0/mmproj-F16.gguf"]
    assert naming.mmproj_files(sorted(ranked + others), "Q4_0/Big-9B-Q4_0.gguf") == ranked


def test_the_mmproj_beside_a_model_is_used_unless_the_flags_say_otherwise(model, tmp_path):
    assert find_vision(locate(model)) is None and text_only_notice(locate(model)) is None
    beside, named = (write_gguf(tmp_path / name, "clip", TOWER) for name in ("mmproj-F16.gguf", "tower.gguf"))
    vision = find_vision(locate(model))
    assert (vision.source, vision.family.placeholder, vision.num_weights) == (beside, "<|image_pad|>", 16)
    assert locate(model, mmproj=named).mmproj == named
    assert find_vision(locate(model, vision=False)) is None and text_only_notice(locate(model, vision=False)) is None


@pytest.mark.parametrize(
    ("tower", "text", "cause"),
    [
        ({"clip.vision.projection_dim": 32}, {}, "its rows are 32 wide, and the model's are 64"),
        ({"clip.projector_type": "idefics3"}, {}, "does not go with a 'qwen35' model"),
        ({"clip.projector_type": "pixtral"}, {}, "'pixtral', which is not supported"),
        ({"clip.has_vision_encoder": False}, {}, "holds no vision tower"),
        ({"clip.vision.is_deepstack_layers": [True, False]}, {}, "1 deepstack layers, and the model takes 0"),
        ({}, {"tokenizer.ggml.tokens": ["a"]}, "vocabulary lacks <|image_pad|>"),
    ],
)
def test_a_mismatch_is_refused_if_it_was_named_and_left_with_a_notice_if_it_was_found(tmp_path, tower, text, cause):
    model = write_gguf(tmp_path / "m.gguf", "qwen35", MODEL | text)
    mmproj = write_gguf(tmp_path / "mmproj.gguf", "clip", TOWER | tower)
    with pytest.raises(UserError) as refusal:
        locate(model, mmproj=mmproj)
    assert cause in str(refusal.value)
    assert locate(model).mmproj is None and cause in text_only_notice(locate(model))


def test_the_flag_must_name_an_mmproj_for_a_gguf(model, tmp_path):
    for path, cause in ((tmp_path / "absent", "is not a file"), (model, "is not an mmproj file")):
        with pytest.raises(UserError, match=cause):
            locate(model, mmproj=path)
    with pytest.raises(UserError, match="goes with GGUF weights"):
        locate(folder_with(tmp_path, {}), mmproj=model)


def test_a_folder_gives_only_its_towers_tensors(tmp_path):
    vision = find_vision(locate(folder_with(tmp_path, {})))
    assert (list(vision.tensors), vision.processor) == (["visual.a"], {"patch_size": 4})
    folder_with(tmp_path, {"processor_config.json": b'{"image_processor": {"patch_size": 8}}'})
    assert find_vision(locate(tmp_path)).processor == {"patch_size": 8}
    assert find_vision(locate(tmp_path, vision=False)) is None


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"preprocessor_config.json": None}, "lacks preprocessor_config.json"),
        ({"preprocessor_config.json": b"{"}, "not valid JSON"),
        ({"config.json": json.dumps(CONFIG | {"model_type": "minimax_m3_vl"}).encode()}, "not supported"),
        ({"model.safetensors": save({"model.language_model.a": WEIGHTS})}, "lacks the weights"),
        ({"model.safetensors": save({"model.visual.a": WEIGHTS.astype(np.int32)})}, "is quantised"),
    ],
)
def test_a_folder_whose_tower_cannot_be_used_serves_text_with_a_notice(tmp_path, changes, cause):
    files = locate(folder_with(tmp_path, changes))
    assert find_vision(files) is None and cause in text_only_notice(files)


def test_the_matching_mmproj_is_downloaded_once_and_before_the_weights(hub):
    with locate_headers(Settings(model="org/q:Q8_0")) as headers:
        assert find_vision(headers, check_sizes=False).num_weights == 16
    files = locate("org/q:Q8_0")
    assert hub.downloads == ["mmproj-F16.gguf", "m-Q8_0.gguf"]
    hub.requests.clear()
    assert locate("org/q:Q8_0") == files == locate_model(with_local_paths(Settings(model="org/q:Q8_0"), files))
    assert files.mmproj.name == "mmproj-F16.gguf" and not hub.requests


def test_a_model_that_was_cached_without_its_mmproj_gets_it_later(hub):
    assert locate("org/q:Q8_0", vision=False).mmproj is None
    assert hub.downloads == ["m-Q8_0.gguf"]
    hub.commit = "2" * 40
    assert locate("org/q:Q8_0").mmproj.name == "mmproj-F16.gguf"
    assert hub.downloads == ["m-Q8_0.gguf", "mmproj-F16.gguf"]


def test_a_folder_that_was_cached_without_its_processor_gets_it_later(hub):
    (locate("org/folder").folder / "preprocessor_config.json").unlink()
    assert find_vision(locate("org/folder")).processor == {"patch_size": 4}


def test_a_repository_with_no_mmproj_is_asked_only_once(hub):
    hub.repos["org/q"] = {"m-Q8_0.gguf": hub.repos["org/q"]["m-Q8_0.gguf"]}
    locate("org/q:Q8_0")
    hub.requests.clear()
    assert locate("org/q:Q8_0").mmproj is None and not hub.requests


def test_a_failure_to_fetch_the_mmproj_is_a_warning_and_the_next_start_tries_again(hub, caplog):
    hub.failing = {"mmproj-F16.gguf", "mmproj-F32.gguf"}
    assert locate("org/q:Q8_0").mmproj is None
    assert "carrying on without mmproj-F16.gguf" in caplog.text
    hub.failing = set()
    assert locate("org/q:Q8_0").mmproj is not None


def test_an_mmproj_is_removed_with_the_last_quant_that_uses_it(hub):
    locate("org/q:Q8_0"), locate("org/q:Q4_0")
    repo = scan_repos()[0]["org/q"]
    assert not repo.companions(repo.downloads[:1])
    assert [file.file_name for file in repo.companions(repo.downloads)] == ["mmproj-F16.gguf"]
