"""The layout of the Hugging Face cache, for what its library has no function for."""

import contextlib
from pathlib import Path


def cache_folder(repo: str) -> Path:
    # Imported late, here and in the other hub modules: the library takes longer to load than all of this package.
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute() / f"models--{repo.replace('/', '--')}"


def lock_folder(repo: str) -> Path:
    return cache_folder(repo).parent / ".locks" / cache_folder(repo).name


def cached_snapshots(repo: str) -> list[Path]:
    """That of `main` and then the older ones, newest first, without those of other branches.

    Each download comes from the hub's newest commit, so two quants that were fetched at different times lie in two.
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
    note = _absence_note(snapshot, file)
    with contextlib.suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()


def is_noted_absent(snapshot: Path, file: str) -> bool:
    return _absence_note(snapshot, file).exists()


def _absence_note(snapshot: Path, file: str) -> Path:
    return snapshot.parents[1] / ".no_exist" / snapshot.name / file


def remove_abandoned_downloads(repo: str) -> None:
    """A killed download leaves `ETAG.RANDOM.incomplete`, which the library neither resumes nor removes."""
    from filelock import FileLock

    for path in cache_folder(repo).glob("blobs/*.*.incomplete"):
        lock = FileLock(lock_folder(repo) / f"{path.name.partition('.')[0]}.lock", timeout=0)
        with contextlib.suppress(OSError), lock:  # a download that is still going holds this lock
            path.unlink()
