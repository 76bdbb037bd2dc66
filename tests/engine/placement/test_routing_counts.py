import json

import pytest

from engine.backends.interface import Chunk
from engine.placement import routing_counts
from engine.placement.routing_counts import RoutingCounts
from engine.startup.loading import loading
from ktcore.errors import UserError
from ktcore.files.locate import locate_model
from ktcore.settings import Settings
from tests.engine.rig import open_path
from tests.tiny_models import save_tiny_model, save_tiny_predicting_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    save_tiny_model("mixtral", folder)
    return folder


@pytest.fixture(scope="module")
def description(folder):
    return open_path(folder).description


def test_each_run_of_an_engine_adds_to_the_file(folder, tmp_path):
    path = tmp_path / "new" / "counts.json"
    settings = Settings(model=str(folder), backend="cpu", cpu_infer=1, cache_lens=16, routing_counts=path)
    for runs in (1, 2):
        with loading(settings, locate_model(settings)) as loaded:
            loaded.backend.take_profile()
            loaded.backend.run([Chunk([1, 2, 3], 0, [[0]])], [0, 1, 2])
            loaded.record(loaded.backend.take_profile())
        saved = json.loads(path.read_text())
        assert saved["version"] == 1
        assert {layer: sum(counts) for layer, counts in saved["layers"].items()} == {"0": 6 * runs, "1": 6 * runs}
    assert list(path.parent.iterdir()) == [path]


def test_counts_are_saved_as_time_passes_and_an_empty_file_is_a_start(description, tmp_path, monkeypatch):
    (tmp_path / "counts").touch()
    counts = RoutingCounts(description, tmp_path / "counts")
    monkeypatch.setattr(routing_counts, "_SECONDS_BETWEEN_SAVES", 0)
    counts.add([(1, [0, 7, 0, 1]), (2, [1])])
    counts._writer.join()
    assert RoutingCounts(description, tmp_path / "counts").layers[1].tolist() == [0, 7, 0, 1]


def test_the_mtp_layer_may_come_and_go(tmp_path):
    save_tiny_predicting_model("deepseek_v3", tmp_path)
    plain, drafting = (open_path(tmp_path, speculate=each).description for each in ("ngram", "mtp"))
    for description in (plain, drafting, plain):
        counts = RoutingCounts(description, tmp_path / "counts")
        counts.add((layer, [1] * len(row)) for layer, row in counts.layers.items())
        counts.save()
    layers = RoutingCounts(drafting, tmp_path / "counts").layers
    assert (set(layers[1]), set(layers[2])) == ({3}, {1})


def test_a_folder_that_cannot_be_written_warns_once(description, tmp_path, caplog):
    (tmp_path / "file").touch()
    counts = RoutingCounts(description, tmp_path / "file" / "counts")
    for _ in range(2):
        counts.add([(0, [1, 1, 1, 1])])
        counts.save()
    assert ["cannot save the routing counts" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("notes", "is not a file of routing counts"),
        ("[" * 10**5, "is not a file of routing counts"),
        ('{"version": 2, "layers": {}}', "has version 2"),
        ('{"version": 1, "layers": {"0": [1, 2, 3, 4]}}', "the layers of another model"),
        ('{"version": 1, "layers": {"0": [1], "1": [1]}}', "the experts of another model"),
        ('{"version": 1, "layers": {"0": [1, 2, 3, 4], "1": [1, 2, 3, -4]}}', "a count for layer 1"),
    ],
    ids=range(6),
)
def test_another_file_is_refused(description, tmp_path, text, fault):
    (tmp_path / "counts").write_text(text)
    with pytest.raises(UserError, match=f"{fault}.*--routing-counts"):
        RoutingCounts(description, tmp_path / "counts")
