"""The Hugging Face cache. Its library finds, scans and deletes; only what it has no function for is done by hand."""

import contextlib
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ktcore.errors import UserError

if TYPE_CHECKING:
    from filelock import FileLock
    from huggingface_hub import CachedFileInfo, HFCacheInfo

_REPO_PARTS = {"blobs", "refs", "snapshots", "trees", ".no_exist"}  # all that the library keeps in a repo's folder


def cache_root() -> Path:
    # Imported late, here and in the other hub modules: the library takes longer to load than all of this package.
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute()


def cache_folder(repo: str) -> Path:
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.file_download import repo_folder_name

    try:
        return cache_root() / repo_folder_name(repo_id=repo, repo_type="model")
    except HFValidationError as error:
        raise UserError(
            f"{repo} is neither a path here nor a model that the hub offers: it is no valid name"
        ) from error


def repo_holding(folder: Path) -> str | None:
    """The repo in whose part of the cache a resolved path is, or was."""
    root = cache_root().resolve()
    top = next((parent.name for parent in folder.parents if parent.parent == root), "")
    kind, *repo = top.split("--")
    return "/".join(repo) if kind == "models" else None


def lock_folder(repo: str) -> Path:
    return cache_root() / ".locks" / cache_folder(repo).name


def repo_lock(repo: str, timeout: float = -1) -> "FileLock":
    """Held by a ktserve that downloads or removes the repo's files."""
    from filelock import FileLock

    return FileLock(lock_folder(repo) / "ktserve.lock", timeout=timeout)


def scan() -> "HFCacheInfo":
    """Its paths are resolved. A repo with any fault, such as a broken link, is left out, with a warning."""
    from huggingface_hub import HFCacheInfo, scan_cache_dir

    if not cache_root().is_dir():
        return HFCacheInfo(0, frozenset(), frozenset(), [])
    try:
        return scan_cache_dir(cache_root())
    except UnicodeDecodeError as error:
        raise UserError(f"a file in {cache_root()}/*/refs is not text, as macOS's ._main is not; delete it") from error


def cached_snapshots(repo: str) -> list[Path]:
    """That of `main` and then the older ones, newest first, without those of other branches.

    Each download comes from the hub's newest commit, so two quants that were fetched at different times lie in two.
    Every start asks this. `scan` would read the whole cache, and let one quant's broken link hide the others.
    """
    folder = cache_folder(repo)
    try:
        references = [path for path in folder.glob("refs/**/*") if path.is_file()]
        commits = {path: path.read_text(errors="replace").strip() for path in references}
        main = commits.get(folder / "refs/main")
        snapshots = [
            path for path in folder.glob("snapshots/*/") if path.name == main or path.name not in commits.values()
        ]
        return sorted(snapshots, key=lambda path: (path.name == main, path.stat().st_mtime_ns), reverse=True)
    except OSError:
        return []


def note_absent(snapshot: Path, file: str) -> None:
    """Records, as the library does, that a commit has no such file. A cache that is read-only does without."""
    note = snapshot.parents[1] / ".no_exist" / snapshot.name / file
    with contextlib.suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()


def is_noted_absent(repo: str, snapshot: Path, file: str) -> bool:
    from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache

    return try_to_load_from_cache(repo, file, cache_root(), snapshot.name) is _CACHED_NO_EXIST


def remove_abandoned_downloads(repo: str) -> int:
    """A killed download leaves `ETAG.RANDOM.incomplete`, which the library never resumes. Returns the bytes freed."""
    from filelock import FileLock

    freed = 0
    # Every download asks this, and `scan` would let a fault in any other repo stop it.
    for path in cache_folder(repo).glob("blobs/*.*.incomplete"):
        lock = FileLock(lock_folder(repo) / f"{path.name.partition('.')[0]}.lock", timeout=0)
        with contextlib.suppress(OSError), lock:  # a download that is still going holds this lock
            size = path.stat().st_size
            path.unlink()
            freed += size
    return freed


def is_download(repo: str, file: "CachedFileInfo") -> bool:
    """A snapshot may also hold a file that the user put there, or a link to one, which the library would delete."""
    from huggingface_hub.file_download import are_symlinks_supported

    if file.blob_path == file.file_path:  # where it cannot make links, the library keeps the files themselves there
        return not are_symlinks_supported(cache_folder(repo))
    return file.blob_path.parent.resolve() == (cache_folder(repo) / "blobs").resolve()


def remove_files(repo: str, paths: Collection[Path]) -> int:
    """Returns the bytes freed. A blob stays while another file links to it, and the repo's folder while it has any."""
    cache = _only(repo)
    files = [file for each in cache.repos for revision in each.revisions for file in revision.files]
    strategy = cache.delete_files(*(file for file in files if file.file_path in paths))
    strategy.execute()
    if kept := [blob for blob in strategy.blobs if blob.exists()]:  # the library only logs that it was refused
        raise UserError(f"cannot remove {kept[0]}: Permission denied")
    freed = strategy.expected_freed_size + remove_abandoned_downloads(repo)
    if _is_empty(cache_folder(repo)):
        cache = _only(repo)
        cache.delete_revisions(*(revision.commit_hash for each in cache.repos for revision in each.revisions)).execute()
    return freed


def _only(repo: str) -> "HFCacheInfo":
    """The library deletes a revision by its commit, from whichever repo has it, and a fork has its origin's commits."""
    cache = scan()
    return replace(cache, repos=frozenset(each for each in cache.repos if each.cache_id == f"model/{repo}"))


def _is_empty(folder: Path) -> bool:
    """This does not go by `scan`, which overlooks a link to a folder."""
    contents = [*folder.glob("blobs/*"), *folder.glob("snapshots/**/*")]
    has_files = any(path.is_symlink() or not path.is_dir() for path in contents)
    return not has_files and {path.name for path in folder.glob("*")} <= _REPO_PARTS
