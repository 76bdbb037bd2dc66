"""A model on the hub is planned, and checked before its download, from its headers alone."""

import json
import struct

import pytest

from engine.model import fetch_model
from ktcore.daemon import EXIT_PERMANENT_ERROR
from ktcore.errors import PermanentError, UserError
from ktcore.settings import Settings
from ktserve.cli import parse_plan
from ktserve.plan import show_plan
from tests.engine.gguf_files import convert
from tests.engine.placement.full_size import write_r1_header
from tests.mock_hub import mock_hub
from tests.server.harness import PATIENCE_S, unstarted_server
from tests.tiny_models import save_tiny_model

GGUF = "m-F32.gguf"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        yield hub


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its GGUF has RoPE settings in a tensor, far behind the header."""
    folder = tmp_path_factory.mktemp("llama")
    save_tiny_model("llama", folder, intermediate_size=1024)
    return folder


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def plan_of(capsys, model):
    """Without the model's name."""
    show_plan(*parse_plan([str(model), "--gpus", "24GB", "--ram", "512GB"]))
    return capsys.readouterr().out.partition(": ")[2]


def has_fetched_weights(hub):
    return any(name.endswith((".gguf", ".safetensors")) for name in hub.downloads)


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_the_plan_of_a_remote_gguf_is_that_of_the_local_file(hub, llama, tmp_path, capsys, honours_ranges):
    contents = convert(llama)
    contents.metadata["feed_forward_length"] = [1024] * 30_000  # so that the header takes several requests
    path = contents.write(tmp_path / GGUF)
    hub.repos["org/m"], hub.honours_ranges = {GGUF: path.read_bytes()}, honours_ranges
    assert plan_of(capsys, "org/m:F32") == plan_of(capsys, path)
    assert hub.downloads == [] and hub.bytes_in_ranges < path.stat().st_size / 4


def test_the_plan_of_remote_safetensors_is_that_of_the_local_folder(hub, llama, capsys):
    hub.repos["org/m"] = files_of(llama)
    assert plan_of(capsys, "org/m") == plan_of(capsys, llama)
    assert not has_fetched_weights(hub)


def test_a_full_size_model_is_planned_from_a_header_in_a_subfolder(hub, tmp_path, capsys):
    write_r1_header(tmp_path / "r1.gguf")
    hub.repos["org/r1"] = {"Q4_K_M/r1-Q4_K_M.gguf": (tmp_path / "r1.gguf").read_bytes()}
    assert "379.1 GB of weights" in plan_of(capsys, "org/r1:Q4_K_M")


def with_type(data, tensor, type_id):
    start = data.index(tensor) + len(tensor) + 4 + 2 * 8  # after a matrix's name, rank and two sizes
    return data[:start] + struct.pack("<I", type_id) + data[start + 4 :]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data.replace(b"llama", b"mamba"), "the architecture 'mamba' is not supported"),
        (lambda data: with_type(data, b"blk.1.ffn_down.weight", 34), "has the type TQ1_0"),
        (
            lambda data: with_type(with_type(data, b"blk.1.ffn_down.weight", 144), b"blk.0.ffn_up.weight", 337),
            r"ik_llama\.cpp's own quant types \(IQ2_K_R4, IQ4_KS\)",
        ),
        (lambda data: data[:200], "truncated on the hub"),
    ],
)
def test_a_gguf_that_cannot_run_is_refused_before_its_download(hub, llama, tmp_path, change, cause):
    hub.repos["org/m"] = {GGUF: change(convert(llama).write(tmp_path / GGUF).read_bytes())}
    with pytest.raises(PermanentError, match=f"^org/m/{GGUF}.*{cause}"):
        fetch_model(Settings(model="org/m"))
    assert hub.downloads == []


def test_a_hub_that_fails_during_the_check_may_be_tried_again(hub, llama):
    hub.repos["org/m"], hub.failing = files_of(llama), {"model.safetensors"}
    with pytest.raises(UserError, match="the hub answered 410") as refusal:
        fetch_model(Settings(model="org/m"))
    assert not isinstance(refusal.value, PermanentError)
    hub.failing.clear()
    assert files_of(fetch_model(Settings(model="org/m")).folder) == files_of(llama)


@pytest.mark.parametrize("command", ["ktserve", "kt-engine", "kt-experts"])
def test_each_command_refuses_before_the_download_with_the_status_that_ends_restarts(hub, llama, command):
    config = json.loads((llama / "config.json").read_text()) | {"quantization_config": {"quant_method": "awq"}}
    hub.repos["org/m"] = files_of(llama) | {"config.json": json.dumps(config).encode()}
    with unstarted_server() as server:
        assert server.start(command, "org/m").wait(PATIENCE_S) == EXIT_PERMANENT_ERROR
        assert "org/m/config.json: 'awq' quantisation is not supported" in server.log
    assert not has_fetched_weights(hub)
