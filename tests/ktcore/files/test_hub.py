"""The real huggingface_hub client, against a small hub on loopback."""

import errno
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest
from filelock import FileLock

from ktcore.errors import PermanentError, UserError
from ktcore.files import hub_cache
from ktcore.files import locate as locating
from ktcore.files.hub import HubName, download_model
from ktcore.files.locate import locate_model
from ktcore.files.watch import ModelWatch
from ktcore.settings import Settings
from tests.mock_hub import mock_hub
from tests.server.harness import wait_until

DATA = {"config.json", "tokenizer.json", "chat_template.jinja"}
WEIGHTS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"
SHARDS = ["Q4_K_M/m-Q4_K_M-00001-of-00002.gguf", "Q4_K_M/m-Q4_K_M-00002-of-00002.gguf"]
REPOS = {
    "org/plain": [*DATA, *WEIGHTS, INDEX, "modeling.py", "pytorch_model.bin", "consolidated.safetensors"],
    "org/quants": [*SHARDS, "m-Q8_0.gguf", "mmproj-Q8_0.gguf", "config.json"],
}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        for repo, names in REPOS.items():
            offer(hub, repo, *names)
        hub.repos["org/plain"][INDEX] = json.dumps({"weight_map": dict(enumerate(WEIGHTS))}).encode()
        yield hub


def offer(hub, repo, *names):
    """Each file holds its own name."""
    hub.repos[repo] = {name: name.encode() for name in names}


def leave_free(monkeypatch, nbytes):
    usage = shutil.disk_usage("/")._replace(free=nbytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)


def locate(model=None, *, weights=True, **fields):
    return locate_model(Settings(model=model, **fields), weights=weights)


@pytest.fixture
def gguf(tmp_path):
    (tmp_path / "local.gguf").touch()
    return str(tmp_path / "local.gguf")


def test_only_the_needed_safetensors_and_data_files_are_fetched(hub):
    files = locate("org/plain")
    assert (files.name, files.gguf_shards) == ("org/plain", ())
    assert set(hub.downloads) == {path.name for path in files.folder.iterdir()} == {*DATA, *WEIGHTS, INDEX}


@pytest.mark.parametrize(("quant", "expected"), [("Q4_K_M", SHARDS), ("q8_0", ["m-Q8_0.gguf"])])
def test_only_the_named_quant_is_fetched(hub, quant, expected):
    files = locate(f"org/quants:{quant}")
    assert hub.downloads == [shard.read_text() for shard in files.gguf_shards] == expected


@pytest.mark.parametrize("name", ["org/plain", "org/quants:Q4_K_M"])
def test_a_cached_model_needs_no_network(hub, name):
    files = locate(name)
    hub.requests.clear()
    assert locate(name) == locate(name, weights=False) == files
    assert hub.requests == []


@pytest.mark.parametrize(("name", "last"), [("org/plain", WEIGHTS[1]), ("org/quants:Q4_K_M", SHARDS[1])])
def test_an_interrupted_download_fetches_only_what_is_left(hub, name, last):
    hub.failing.add(last)
    with pytest.raises(UserError, match="the hub answered 410"):
        locate(name)
    hub.failing.clear()
    hub.downloads.clear()
    locate(name)
    assert hub.downloads == [last]


def test_beside_gguf_only_config_and_tokenizer_are_fetched_and_only_once(hub, gguf):
    files = locate(gguf_path=gguf, model_path="org/plain")
    assert set(hub.downloads) == {path.name for path in files.folder.iterdir()} == DATA
    hub.requests.clear()
    assert locate(gguf_path=gguf, model_path="org/plain") == files
    assert hub.requests == []


def test_a_cached_tokenizer_is_not_taken_for_the_whole_model(hub, gguf):
    locate(gguf_path=gguf, model_path="org/plain")
    locate("org/plain")
    assert set(WEIGHTS) <= set(hub.downloads)


def test_offline_gguf_carries_on_and_a_hub_model_is_refused(hub, gguf, caplog):
    hub.go_offline()
    assert locate(gguf_path=gguf, model_path="org/plain").folder is None
    assert "carrying on without --model-path" in caplog.text
    with pytest.raises(UserError, match=r"org/plain is not a path here, and fetching it from the hub failed"):
        locate("org/plain")


def test_weights_are_not_downloaded_against_the_callers_wish(hub):
    with pytest.raises(UserError, match="a plan needs local files"):
        locate("org/quants:Q4_K_M", weights=False)
    assert hub.downloads == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("org/absent", "org/absent is neither a path here nor a model"),
        ("org/gated", "org/gated is gated"),
        ("org/quants", "names several models.*m-Q4_K_M, m-Q8_0$"),
        ("org/quants:Q4_K", "names no model.*m-Q4_K_M, m-Q8_0$"),
        ("org/plain:Q8_0", "has no GGUF weights"),
    ],
)
def test_a_name_that_gives_no_one_model_is_explained(hub, name, message):
    with pytest.raises(UserError, match=message):
        locate(name)
    assert hub.downloads == []


@pytest.mark.parametrize("name", ["org/drafts", "org/drafts:Q8_0"])
def test_drafts_are_not_taken_for_the_model(hub, name):
    drafts = [f"{kind}-m-Q8_0.gguf" for kind in ("mtp", "dflash", "eagle3", "dspark", "drafts/MTP")]
    offer(hub, "org/drafts", *drafts, "m-MTP-Q8_0.gguf")
    locate(name)
    assert hub.downloads == ["m-MTP-Q8_0.gguf"]


def test_an_exact_quant_beats_its_ud_variant_even_when_that_is_cached(hub):
    offer(hub, "org/ud", "m-Q4_K_M.gguf", "UD-Q4_K_M/m-UD-Q4_K_M.gguf")
    variant, exact = locate("org/ud:UD-Q4_K_M"), locate("org/ud:Q4_K_M")
    assert hub.downloads == ["UD-Q4_K_M/m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf"]
    hub.go_offline()
    assert (locate("org/ud:UD-Q4_K_M"), locate("org/ud:Q4_K_M")) == (variant, exact)


@pytest.mark.parametrize("first", ["UD-Q4_K_XL", "Q4_K_XL"])
def test_a_ud_variant_with_no_rival_goes_by_its_short_name_with_no_network(hub, first):
    offer(hub, "org/ud", "m-UD-Q4_K_XL.gguf", "m-Q8_0.gguf")
    locate(f"org/ud:{first}")
    files = locate("org/ud:Q4_K_XL")
    assert hub.downloads == ["m-UD-Q4_K_XL.gguf"]
    hub.requests.clear()
    assert locate("org/ud:Q4_K_XL") == files
    assert hub.requests == []


def test_offline_a_cached_ud_variant_stands_in_with_a_warning(hub, caplog):
    offer(hub, "org/ud", "m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf")
    shards = locate("org/ud:UD-Q4_K_M").gguf_shards
    hub.go_offline()
    assert locate("org/ud:Q4_K_M").gguf_shards == shards
    assert "using the cached m-UD-Q4_K_M.gguf" in caplog.text


def test_a_second_quant_from_a_later_commit_does_not_hide_the_first(hub):
    first = locate("org/quants:Q4_K_M")
    hub.commit = "2" * 40
    second = locate("org/quants:Q8_0")
    hub.go_offline()
    assert (locate("org/quants:Q4_K_M"), locate("org/quants:Q8_0")) == (first, second)


def test_another_branch_in_the_cache_is_not_taken_for_main(hub):
    locate("org/quants:Q8_0")
    references = hub_cache.cache_folder("org/quants") / "refs"
    (references / "main").rename(references / "experiment")
    hub.commit = "2" * 40
    assert locate("org/quants:Q8_0").gguf_shards[0].parent.name == hub.commit


@pytest.mark.parametrize("lists_sizes", [True, False])
def test_the_disk_must_have_room_for_what_is_missing_and_no_more(hub, monkeypatch, lists_sizes):
    hub.lists_sizes, size = lists_sizes, len(SHARDS[0])
    leave_free(monkeypatch, 2 * size - 1)
    with pytest.raises(PermanentError, match=f"needs {2 * size} bytes.* has {2 * size - 1} free.*HF_HOME"):
        locate("org/quants:Q4_K_M")
    assert hub.downloads == []

    leave_free(monkeypatch, 2 * size)
    hub.failing.add(SHARDS[1])
    with pytest.raises(UserError, match="410"):
        locate("org/quants:Q4_K_M")
    hub.failing.clear()
    hub.commit = "2" * 40  # which shares the first shard's blob
    leave_free(monkeypatch, size)
    locate("org/quants:Q4_K_M")
    assert hub.downloads == SHARDS


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.EDQUOT, os.strerror(errno.EDQUOT)),
        RuntimeError("I/O error: No space left on device (os error 28)"),
    ],
)
def test_a_disk_that_fills_during_the_download_is_a_permanent_error(monkeypatch, error):
    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    with pytest.raises(PermanentError, match=r"cannot write to .*make room"):
        locate("org/quants:Q8_0")


def test_what_a_killed_download_left_is_removed_and_a_running_one_is_not(hub):
    blobs = hub_cache.cache_folder("org/quants") / "blobs"
    blobs.mkdir(parents=True)
    for etag in ("killed", "running"):
        (blobs / f"{etag}.12345678.incomplete").touch()
    with FileLock(hub_cache.lock_folder("org/quants") / "running.lock"):
        locate("org/quants:Q8_0")
    assert [path.name for path in blobs.glob("*.incomplete")] == ["running.12345678.incomplete"]


@pytest.mark.parametrize("others", [[], ["m.Q2_K.gguf"]])
def test_raw_parts_on_the_hub_say_to_join_them(hub, others):
    offer(hub, "org/cut", "m.Q8_0.gguf.part2of2", "m.Q8_0.gguf.part1of2", "m.Q6_K.gguf.part1of1", *others)
    with pytest.raises(UserError, match=r"download and join them: cat m.Q8_0.gguf.part1of2 m.Q8_0.gguf.part2of2 > m"):
        locate("org/cut:Q8_0")


def test_the_gateway_leaves_the_download_to_the_engine(hub, monkeypatch, caplog):
    monkeypatch.setattr(locating, "_SECONDS_BETWEEN_LOOKS", 0.01)
    caplog.set_level("INFO")
    with ThreadPoolExecutor(1) as pool:
        gateway = pool.submit(locating.wait_for_model, Settings(model="org/quants:Q4_K_M"))
        wait_until(lambda: "waiting for kt-engine" in caplog.text or gateway.done())
        requests, engine = list(hub.requests), locate("org/quants:Q4_K_M")
        assert (requests, gateway.result()) == ([], engine)


def test_a_daemon_makes_way_when_a_peer_starts_on_an_updated_download(hub, tmp_path):
    settings = Settings(model="org/quants:Q8_0", runtime_dir=tmp_path)
    with ModelWatch(settings, locate_model(settings)) as gateway:
        assert gateway.find_other_model(is_suspected=True) is None
        hub.commit, hub.repos["org/quants"]["m-Q8_0.gguf"] = "2" * 40, b"better"
        download_model(HubName("org/quants", "Q8_0"), prefer_gguf=False)
        assert "org/quants:Q8_0 has changed" in str(gateway.find_other_model(is_suspected=True))
