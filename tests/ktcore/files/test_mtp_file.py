"""Finding, fetching and checking a separate mtp-*.gguf."""

import shutil

import gguf
import numpy as np
import pytest

from ktcore.errors import UserError
from ktcore.files import naming
from ktcore.files.identity import model_id
from ktcore.files.locate import locate_headers, locate_model, with_local_paths
from ktcore.files.watch import ModelWatch
from ktcore.settings import Settings
from tests.mock_hub import mock_hub

MODEL, MTP = "Q4_K_M/m-Q4_K_M.gguf", "MTP/mtp-m-Q8_0.gguf"
LAYERS, MTP_LAYER = ["blk.0.attn_q", "blk.1.attn_q"], ["blk.2.attn_q", "blk.2.nextn.eh_proj"]


def write(path, tensors, *, architecture="qwen35", size=8, tokens=3, tensors_per_shard=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_shard)
    writer.add_embedding_length(size)
    writer.add_token_list(["a"] * tokens)
    for name in tensors:
        writer.add_tensor(f"{name}.weight", np.ones((2, 8), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tuple(writer.format_shard_names(path))


def locate(model, speculate="auto", **fields):
    return locate_model(Settings(model=str(model), speculate=speculate, **fields))


@pytest.mark.parametrize(
    ("model", "others", "expected"),
    [
        ("Qwen3.5-35B-A3B-BF16", [], "mtp-Qwen3.5-BF16"),
        ("Qwen3.5-9B-Q8_0", ["mtp-Qwen3.5-Q8_0", "mtp-Qwen3.5-27B-Q8_0"], "mtp-qwen3.5-9b-F16"),
        ("UD-IQ4_XS/m-UD-IQ4_XS", ["MTP/mtp-m-BF16", "MTP/mtp-m-Q8_0"], "MTP/mtp-m-shared-Q4_K_M"),
        ("Q4_0/m-Q4_0", ["mtp-m-Q4_0"], "Q4_0/mtp-m-Q8_0"),
        ("m.Q4_0", [], "mtp-m"),
        ("GLM-5.2-Q4_0", ["mtp-GLM-5-Q4_0", "dspark-GLM-5.2-Q4_0", "other/mtp-GLM-5.2-Q4_0"], None),
        ("one/m-Q4_0", ["mtp-m-Q4_0", "one/mtp-m-Q4_0-00001-of-00002"], None),
    ],
)
def test_the_file_that_is_named_after_the_model_is_chosen(model, others, expected):
    chosen = [f"{expected}.gguf"] if expected else []
    assert naming.mtp_shards([*(f"{name}.gguf" for name in [model, *others]), *chosen], f"{model}.gguf") == chosen


@pytest.mark.parametrize("name", [".", "Q4_K_M", MODEL])
def test_it_is_found_and_is_not_the_model(tmp_path, name):
    shards, mtp = write(tmp_path / MODEL, LAYERS), write(tmp_path / MTP, MTP_LAYER, tensors_per_shard=1)
    files = locate(tmp_path / name)
    assert (files.gguf_shards, files.mtp_shards) == (shards, mtp) and len(mtp) == 2
    assert locate_model(with_local_paths(Settings(speculate="mtp"), files)) == files
    without = locate(tmp_path / name, "ngram")
    assert without.mtp_shards == () and model_id(without) == model_id(files)


def test_the_flag_comes_before_the_models_own_layer_and_that_before_a_file_beside_it(tmp_path):
    write(tmp_path / MODEL, LAYERS + MTP_LAYER)
    write(tmp_path / MTP, MTP_LAYER)
    named = write(tmp_path / "elsewhere/layer.gguf", MTP_LAYER)
    assert locate(tmp_path / MODEL).mtp_shards == ()
    assert locate(tmp_path / MODEL, mtp_path=named[0]).mtp_shards == named


@pytest.mark.parametrize(
    ("tensors", "changes", "cause"),
    [
        (MTP_LAYER, {"architecture": "gemma4-assistant"}, "general.architecture is 'gemma4-assistant'"),
        (MTP_LAYER, {"size": 16}, "qwen35.embedding_length is 16, and the model's is 8"),
        (MTP_LAYER, {"tokens": 4}, "vocabulary has 4 tokens"),
        (["blk.3.nextn.eh_proj"], {}, "follows 3 layers, and the model has 2"),
        (LAYERS, {}, "no nextn tensors"),
    ],
)
def test_another_models_file_is_an_error_only_if_it_was_asked_for(tmp_path, caplog, tensors, changes, cause):
    (model,), (mtp,) = write(tmp_path / MODEL, LAYERS), write(tmp_path / MTP, tensors, **changes)
    assert locate(model).mtp_shards == () and cause in caplog.text
    for flags in ({"speculate": "mtp"}, {"mtp_path": mtp}):
        with pytest.raises(UserError, match=f"{mtp} is not the MTP layer of {model}: .*{cause}"):
            locate(model, **flags)


def test_a_flag_that_cannot_apply_is_explained(tmp_path):
    (model,), (mtp,) = write(tmp_path / MODEL, LAYERS), write(tmp_path / MTP, MTP_LAYER)
    with pytest.raises(UserError, match=r"--mtp-path .*lost.gguf is not a file"):
        locate(model, mtp_path=tmp_path / "lost.gguf")
    assert locate_model(Settings(model=str(model), speculate="mtp", mtp_path="lost.gguf"), mtp=False).mtp_shards == ()
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).touch()
    with pytest.raises(UserError, match="--mtp-path goes with GGUF weights"):
        locate(tmp_path, mtp_path=mtp)


def test_overwriting_a_mapped_file_is_noticed(tmp_path):
    (model,), (mtp,) = write(tmp_path / MODEL, LAYERS), write(tmp_path / MTP, MTP_LAYER)
    settings = Settings(model=str(model), speculate="mtp", mmap="all", runtime_dir=tmp_path)
    with ModelWatch(settings, locate_model(settings)) as watch:
        watch.finish_loading(settings, [])
        mtp.write_bytes(b"other")
        with pytest.raises(UserError, match=f"{mtp} was overwritten"):
            watch.check_mapped()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.repos["org/m"] = {}
        offer(hub, tmp_path, MODEL, LAYERS)
        offer(hub, tmp_path, MTP, MTP_LAYER)
        offer(hub, tmp_path, "MTP/mtp-m-BF16.gguf", MTP_LAYER, size=16)
        yield hub


def offer(hub, tmp_path, name, tensors, **changes):
    hub.repos["org/m"][name] = write(tmp_path / "offered.gguf", tensors, **changes)[0].read_bytes()


def test_it_is_fetched_before_the_model_and_then_needs_no_network(hub):
    files = locate("org/m")
    assert hub.downloads == [MTP, MODEL] and files.mtp_shards[0].read_bytes() == hub.repos["org/m"][MTP]
    hub.requests.clear()
    assert locate("org/m", "mtp") == files and hub.requests == []


@pytest.mark.parametrize("reason", ["speculate", "own layer", "mismatch", "damage", "hub failure", "full disk"])
def test_the_model_comes_alone_if_the_file_is_of_no_use(hub, tmp_path, monkeypatch, reason):
    if reason == "own layer":
        offer(hub, tmp_path, MODEL, LAYERS + MTP_LAYER)
    elif reason == "mismatch":
        offer(hub, tmp_path, MTP, MTP_LAYER, size=16)
    elif reason == "damage":
        hub.repos["org/m"][MTP] = b"GGUF"
    elif reason == "hub failure":
        hub.failing.add(MTP)
    elif reason == "full disk":
        usage = shutil.disk_usage("/")._replace(free=len(hub.repos["org/m"][MODEL]))
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert locate("org/m", "ngram" if reason == "speculate" else "auto").mtp_shards == ()
    assert hub.downloads == [MODEL]


def test_a_cached_model_gets_its_file_when_asked_and_is_not_updated(hub, tmp_path):
    before = locate("org/m", "off")
    hub.commit = "2" * 40
    offer(hub, tmp_path, MODEL, [*LAYERS, "output"])
    hub.requests.clear()
    assert locate("org/m") == before and hub.requests == []
    with locate_headers(Settings(model="org/m", speculate="mtp")) as headers:
        assert headers.mtp_shards and hub.downloads == [MODEL]
    after = locate("org/m", "mtp")
    assert after.gguf_shards == before.gguf_shards and hub.downloads == [MODEL, MTP]
    assert after.mtp_shards and locate("org/m") == after
