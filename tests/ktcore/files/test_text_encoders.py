import json

import pytest

from ktcore.errors import UserError
from ktcore.files.text_encoders import locate_text_encoder, text_encoder_kind
from ktcore.settings import Settings
from ktserve.models.commands import run_rm
from tests.mock_hub import mock_hub


def config(architecture):
    return json.dumps({"architectures": [architecture]}).encode()


def modules(*listed):
    return json.dumps([{"type": f"sentence_transformers.models.{kind}", "path": at} for kind, at in listed]).encode()


BASE = {"config.json": config("BertModel"), "tokenizer.json": b"{}", "model.safetensors": b"weights"}
EMBEDDER = BASE | {
    "modules.json": modules(("Transformer", ""), ("Pooling", "1_Pooling"), ("Dense", "2_Dense"), ("Normalize", "3")),
    "sentence_bert_config.json": b"{}",
    "1_Pooling/config.json": b"{}",
    "2_Dense/config.json": b"{}",
    "2_Dense/model.safetensors": b"dense",
}
CHAT = BASE | {"config.json": config("Qwen3ForCausalLM")}
RERANKER = BASE | {"config.json": config("BertForSequenceClassification")}
OTHER_COPIES = dict.fromkeys(["onnx/model.onnx", "pytorch_model.bin", "2_Dense/pytorch_model.bin", "train.py"], b"x")
KINDS = [
    (EMBEDDER, "embedder"),
    (EMBEDDER | CHAT, "embedder"),
    (EMBEDDER | CHAT | {"config_sentence_transformers.json": b'{"model_type": "CrossEncoder"}'}, "reranker"),
    (RERANKER, "reranker"),
    (CHAT, None),
    ({"model.gguf": b"GGUF"}, None),
]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        yield hub


def written(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return Settings(model=str(folder))


@pytest.mark.parametrize(("files", "kind"), KINDS)
def test_the_files_tell_the_kind_here_and_on_the_hub(files, kind, hub, tmp_path):
    hub.repos["org/model"] = files
    assert text_encoder_kind(written(tmp_path / "model", files)) == kind
    assert text_encoder_kind(Settings(model="org/model")) == kind
    assert all(name.endswith(".json") for name in hub.downloads)


def test_a_name_that_cannot_be_found_is_left_to_the_engine(hub):
    for name in ("org/absent", "org/absent:Q4_K_M", "/no/such/folder"):
        assert text_encoder_kind(Settings(model=name)) is None


@pytest.mark.parametrize("files", [EMBEDDER, RERANKER])
def test_only_what_is_needed_is_downloaded_and_only_once(files, hub):
    hub.repos["org/model"], settings = files | OTHER_COPIES, Settings(model="org/model")
    locate_text_encoder(settings, weights=False)
    assert "model.safetensors" not in hub.downloads
    found = locate_text_encoder(settings)
    assert {str(path.relative_to(found.folder)) for path in found.folder.rglob("*.*")} == set(files)
    assert found.name == "org/model"
    hub.requests.clear()
    assert text_encoder_kind(settings) and locate_text_encoder(settings) == found
    assert not hub.requests


def test_removing_an_embedder_leaves_none_of_its_files(hub, tmp_path):
    hub.repos["org/model"] = EMBEDDER
    folder = locate_text_encoder(Settings(model="org/model")).folder
    run_rm(["org/model", "--cache-dir", str(tmp_path / "conversions")])
    assert not folder.exists()


def test_an_embedder_that_transformers_cached_without_its_modules_is_completed(hub):
    from huggingface_hub import hf_hub_download

    hub.repos["org/model"], settings = EMBEDDER, Settings(model="org/model")
    for name in BASE:
        hf_hub_download("org/model", name, revision=hub.commit)
    assert text_encoder_kind(settings) == "embedder"
    assert (locate_text_encoder(settings).folder / "2_Dense/model.safetensors").is_file()


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"modules.json": b"{"}, "not a JSON list of modules"),
        ({"modules.json": modules(("Transformer", ""), ("Pooling", "../x"))}, "outside its folder"),
        ({"modules.json": b'[{"type": "custom_st.Transformer", "path": ""}]'}, "starts with custom_st.Transformer"),
        ({"1_Pooling/config.json": None}, "1_Pooling/config.json"),
        ({"model.safetensors": None, "pytorch_model.bin": b"x"}, "only pickled weights"),
    ],
)
def test_a_broken_model_is_refused_here_and_on_the_hub(changes, complaint, hub, tmp_path):
    hub.repos["org/model"] = files = {name: content for name, content in (EMBEDDER | changes).items() if content}
    for settings in (written(tmp_path / "model", files), Settings(model="org/model")):
        with pytest.raises(UserError, match=complaint):
            locate_text_encoder(settings)
    assert "model.safetensors" not in hub.downloads
