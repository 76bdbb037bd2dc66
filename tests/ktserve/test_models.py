"""`ktserve list`, `pull` and `rm`, with the real huggingface_hub and a hub on loopback."""

import shutil

import huggingface_hub
import pytest

from engine.weights import quantize
from ktcore.errors import UserError
from ktcore.files import hub as hub_files
from ktcore.files import hub_cache
from ktcore.files.conversions import conversion_lock
from ktcore.files.hub import HubName
from ktserve.cli import COMMANDS
from tests.engine.gguf_files import convert
from tests.mock_hub import mock_hub
from tests.tiny_models import save_tiny_model

MB = 2**20
SHARDS = [f"Q4_K_M/m-Q4_K_M-0000{number}-of-00002.gguf" for number in (1, 2)]
QUANTS = [*SHARDS, "m-Q8_0.gguf", "m-UD-Q2_K_XL.gguf", "mtp-m-Q8_0.gguf", "README.md"]


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("KT_CACHE_DIR", str(tmp_path / "converted"))
    monkeypatch.chdir(tmp_path)
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.repos["org/q"] = {name: name.encode().ljust(MB) for name in QUANTS}
        yield hub


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my llama")
    save_tiny_model("llama", folder)
    return folder


@pytest.fixture
def ktserve(capsys):
    def run(command, *arguments):
        COMMANDS[command].run([str(argument) for argument in arguments])
        return capsys.readouterr().out

    return run


@pytest.fixture
def listed(ktserve):
    return lambda: [line.split("  ")[0] for line in ktserve("list").splitlines()[1:]]


def fetch(*files, repo="org/q"):
    """As `hf download` does, since these files are not models that `pull` would take."""
    commit = huggingface_hub.HfApi().model_info(repo).sha
    return [huggingface_hub.hf_hub_download(repo, file, revision=commit) for file in files]


def offer(hub, folder):
    hub.repos["org/m"] = {path.name: path.read_bytes() for path in folder.iterdir()}


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("**/blobs/*"))


def test_an_empty_machine_says_how_to_get_a_model(ktserve):
    assert "ktserve pull" in ktserve("list")


def test_each_listed_name_is_one_that_run_finds(hub, ktserve, listed):
    hub.repos["org/two"] = {f"{size}-Q8_0.gguf": size.encode() for size in ("7B", "70B")}
    fetch(*QUANTS[1:])
    assert "incomplete" in next(line for line in ktserve("list").splitlines() if "Q4_K_M" in line)
    fetch(*QUANTS), fetch(*hub.repos["org/two"], repo="org/two")
    hub.go_offline()
    names = listed()
    assert names == ["org/q:Q4_K_M", "org/q:Q8_0", "org/q:UD-Q2_K_XL", "org/two:70B-Q8_0", "org/two:7B-Q8_0"]
    assert len({hub_files.find_cached_model(HubName.parse(name), prefer_gguf=False) for name in names} - {None}) == 5
    assert "2.0 MB" in ktserve("list") and "incomplete" not in ktserve("list")


def test_removing_a_quant_leaves_the_others_and_what_they_need(hub, ktserve, listed, tmp_path):
    fetch(*QUANTS)
    hub.commit = "2" * 40
    fetch(*SHARDS)
    assert ktserve("rm", "org/q:q4_k_m") == "Removed org/q:Q4_K_M, which freed 2.0 MB\n"
    assert (listed(), stored_bytes(tmp_path)) == (["org/q:Q8_0", "org/q:UD-Q2_K_XL"], 4 * MB)
    assert "1.0 MB" in ktserve("rm", "org/q:Q8_0")
    assert "2.0 MB" in ktserve("rm", "org/q")  # the MTP file goes with the last model
    with pytest.raises(UserError, match="--all"):
        ktserve("rm", "org/q")  # the README is no part of a model
    assert "1.0 MB" in ktserve("rm", "org/q", "--all") and not hub_cache.cache_folder("org/q").exists()


def test_the_last_model_takes_its_folder_but_not_a_fork_with_the_same_commit(hub, ktserve, listed):
    forks = [f"fork{number}/q" for number in range(4)]
    for repo in ("org/q", *forks):
        hub.repos[repo] = hub.repos["org/q"]
        fetch("m-Q8_0.gguf", repo=repo)
    (hub_cache.cache_folder("org/q") / "blobs/etag.1234.incomplete").write_bytes(bytes(MB))
    assert "2.0 MB" in ktserve("rm", "org/q")
    assert not hub_cache.cache_folder("org/q").exists() and listed() == [f"{fork}:Q8_0" for fork in forks]


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["org/q"], "names several models; give --all"),
        (["org/q:Q8_0", "org/q:Q5_K_M"], "there is org/q:Q4_K_M, org/q:Q8_0"),
        (["org/q:Q2_K_XL"], "not on this machine"),
        (["org/other"], "not on this machine"),
        (["org/a--b"], "no valid name"),
        (["org/q", "--quantize", "q8_0"], "no conversion to q8_0"),
        (["cache"], "a path of your own"),
        (["org/.."], "not on this machine"),
        ([""], "a path of your own"),
    ],
)
def test_one_unsound_name_removes_nothing(ktserve, tmp_path, names, words):
    fetch(*QUANTS)
    with pytest.raises(UserError, match=words):
        ktserve("rm", *names)
    assert stored_bytes(tmp_path) == len(QUANTS) * MB


@pytest.mark.parametrize("is_link", [False, True])
def test_a_file_that_the_user_put_in_the_cache_stays(ktserve, tmp_path, is_link):
    fetch("m-Q8_0.gguf")
    [snapshot] = hub_cache.cached_snapshots("org/q")
    mine = (tmp_path if is_link else snapshot) / "m-Q6_K.gguf"
    mine.write_text("mine")
    if is_link:
        (snapshot / mine.name).symlink_to(mine)
    with pytest.raises(UserError, match="was not downloaded"):
        ktserve("rm", "org/q:Q6_K")
    ktserve("rm", "org/q:Q8_0")
    assert (snapshot / mine.name).read_text() == "mine"


def test_a_damaged_repo_is_named(ktserve, caplog):
    fetch("m-Q8_0.gguf")
    shutil.rmtree(hub_cache.cache_folder("org/q") / "blobs")
    ktserve("list")
    assert "models--org--q" in caplog.text
    with pytest.raises(UserError, match="damaged"):
        ktserve("rm", "org/q:Q8_0")


def test_pull_fetches_one_quant_once(hub, llama, ktserve, listed, tmp_path):
    model = convert(llama).write(tmp_path / "m.gguf").read_bytes()
    hub.repos["org/m"] = {"m-UD-F32.gguf": model, "m-F16.gguf": b"other"}
    assert ktserve("pull", "org/m:F32").startswith("org/m:F32: ")
    ktserve("pull", "org/m:F32")
    assert (hub.downloads, listed()) == (["m-UD-F32.gguf"], ["org/m:UD-F32"])
    ktserve("rm", "org/m:F32")
    assert listed() == []


@pytest.mark.parametrize("records_source", [True, False])
def test_conversions_go_by_their_models_name(hub, llama, ktserve, listed, tmp_path, monkeypatch, records_source):
    if not records_source:
        monkeypatch.setattr(quantize, "SOURCE_KEY", "unread")
    offer(hub, llama)
    for form in ("q8_0", "q4_0"):
        ktserve("pull", "org/m", "--quantize", form)
    assert listed() == ["org/m", "org/m --quantize q4_0", "org/m --quantize q8_0"]
    ktserve("rm", "--quantize", "Q4_0", "org/m")
    assert listed() == ["org/m", "org/m --quantize q8_0"]
    assert ktserve("rm", "org/m").count("Removed") == 2
    assert not list(tmp_path.glob("converted/*.gguf")) and not hub_cache.cache_folder("org/m").exists()


def test_only_the_conversion_of_a_users_folder_is_removed(llama, ktserve, listed, tmp_path):
    ktserve("pull", llama, "--quantize", "q8_0")
    mine = convert(llama).write(tmp_path / "converted" / f"{'0' * 24}-q8_0.gguf")
    (tmp_path / "converted" / f"{'1' * 24}-q4_0.partial").touch()
    before = sorted(llama.iterdir())
    assert listed() == [f"'{llama}' --quantize q8_0", f"{'1' * 24}-q4_0"]
    with pytest.raises(UserError, match=r"your own.*--quantize q8_0"):
        ktserve("rm", llama)
    ktserve("rm", f"{llama}/", "--quantize", "q8_0"), ktserve("rm", f"{'1' * 24}-q4_0")
    assert (listed(), sorted(llama.iterdir()), mine.exists()) == ([], before, True)


def test_what_is_being_written_is_not_removed(hub, llama, ktserve, listed, tmp_path):
    offer(hub, llama)
    ktserve("pull", "org/m", "--quantize", "q8_0")
    [converted] = tmp_path.glob("converted/*.gguf")
    for lock in (hub_cache.repo_lock("org/m"), conversion_lock(converted)):
        with lock, pytest.raises(UserError, match="nothing was removed"):
            ktserve("rm", "org/m")
    assert len(listed()) == 2


def test_a_conversion_keeps_its_name_when_another_tool_removes_the_download(hub, llama, ktserve, listed):
    offer(hub, llama)
    ktserve("pull", "org/m", "--quantize", "q8_0")
    shutil.rmtree(hub_cache.cache_folder("org/m"))
    assert listed() == ["org/m --quantize q8_0"]
    ktserve("rm", "org/m")
    assert listed() == []


@pytest.mark.parametrize(
    "files",
    [
        ["m-Q4_K_M.gguf", "m-Q4_K_M-imat.gguf"],
        ["m-Q4_K_M.gguf", "old/m-Q4_K_M.gguf"],
        ["my model Q4_K_M (1).gguf", "m-Q8_0+imat.gguf", "a model.gguf"],
    ],
)
def test_run_and_rm_take_the_names_of_files_that_are_alike_or_odd(hub, ktserve, listed, files):
    hub.repos["org/odd"] = {file: file.encode() for file in files}
    paths = fetch(*files, repo="org/odd")
    names = listed()
    assert {str(hub_files.find_cached_model(HubName.parse(name), prefer_gguf=False)) for name in names} == set(paths)
    for left, name in reversed(list(enumerate(names))):
        ktserve("rm", name)
        assert len(listed()) == left


def test_two_listed_conversions_on_one_line_do_not_share_the_last_format(hub, llama, ktserve, listed):
    offer(hub, llama)
    for model in ("org/m", llama):
        ktserve("pull", model, "--quantize", "q4_0")
    with pytest.raises(UserError, match="one format"):
        ktserve("rm", "org/m", "--quantize", "q8_0", llama, "--quantize", "q4_0")
    assert len(listed()) == 3


def test_a_link_to_a_users_folder_keeps_the_repos_folder(ktserve, tmp_path):
    fetch("m-Q8_0.gguf")
    link = hub_cache.cached_snapshots("org/q")[0] / "mine"
    (tmp_path / "mine").mkdir()
    link.symlink_to(tmp_path / "mine")
    ktserve("rm", "org/q:Q8_0")
    assert link.is_dir()


def test_an_unreadable_reference_in_another_repo_stops_no_download(hub, llama, ktserve):
    fetch("m-Q8_0.gguf")
    (hub_cache.cache_folder("org/q") / "refs").mkdir(exist_ok=True)
    (hub_cache.cache_folder("org/q") / "refs/._main").write_bytes(b"\0\5\x16\7\xb0")  # as a copy from macOS leaves
    offer(hub, llama)
    assert ktserve("pull", "org/m").startswith("org/m: ")
    with pytest.raises(UserError, match="refs"):
        ktserve("list")


def test_each_model_of_a_settings_file_may_have_its_own_cache_dir(llama, ktserve, tmp_path, monkeypatch):
    monkeypatch.delenv("KT_CACHE_DIR")
    sections = (f"[{form}]\nmodel={llama}\nquantize={form}\ncache-dir={tmp_path / form}\n" for form in ("q8_0", "q4_0"))
    (tmp_path / "team.conf").write_text("".join(sections))
    ktserve("pull", "--settings-file", "team.conf")
    assert ktserve("list", "--settings-file", "team.conf").count("--quantize") == 2
    ktserve("rm", llama, "--all", "--settings-file", "team.conf")
    assert not list(tmp_path.glob("q?_0/*.gguf"))
