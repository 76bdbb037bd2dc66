"""A download reports its bytes."""

from huggingface_hub import constants

from ktcore import notify
from ktcore.files import hub_progress
from ktcore.files.hub_repository import Repository
from tests.mock_hub import mock_hub


def test_the_share_grows_within_each_file(tmp_path, monkeypatch):
    reports = {}
    monkeypatch.setattr(notify, "status", reports.__setitem__)
    monkeypatch.setattr(hub_progress, "_SECONDS_BETWEEN_REPORTS", 0)
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 2**18)
    with mock_hub(tmp_path, monkeypatch) as hub:
        hub.repos["org/m"] = {"a": b"a" * 2**19, "b": b"b" * 2**19}
        Repository("org/m").download(["a", "b"])
    assert reports == {f"downloading org/m: {percent}% of 1.0 MB": percent / 100 for percent in range(0, 101, 25)}


def test_two_bars_for_one_file_count_it_once(monkeypatch):
    shares = []
    monkeypatch.setattr(notify, "status", lambda text, share: shares.append(share))
    monkeypatch.setattr(hub_progress, "_SECONDS_BETWEEN_REPORTS", 0)
    bar = hub_progress.DownloadProgress("org/m", 100).next_file(20)
    network, disk = bar(disable=True), bar(disable=True)
    for each, num_bytes in [(network, 30), (disk, 10), (disk, 30)]:
        each.update(num_bytes)
    assert shares == [0.2, 0.5, 0.5, 0.6]
