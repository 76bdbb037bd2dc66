"""Copies the headers of a repository's weight files, which are enough to check and plan a model."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from ktcore.errors import UserError
from ktcore.files.gguf_header import read_gguf_header
from ktcore.files.hub_repository import Repository
from ktcore.files.reading import TruncatedHeaderError
from ktcore.files.safetensors_header import read_safetensors_header

# A GGUF does not state its header's length. That is a few KB, or about 10 MB with a vocabulary.
_PREFIX_SIZES = tuple(2**16 * 4**step for step in range(7))
_THREADS = 8
_SETTINGS_TENSOR = "rope_freqs.weight"  # a few hundred bytes, which are part of the model's description


def copy_headers(repository: Repository, files: Sequence[str], folder: Path) -> None:
    """Each copy has its file's name. Files that are in the cache are linked."""
    pool = ThreadPoolExecutor(_THREADS)
    try:
        list(pool.map(partial(_copy_header, repository, folder), files))
    finally:
        pool.shutdown(cancel_futures=True)


def _copy_header(repository: Repository, folder: Path, file: str) -> None:
    path = folder / file
    if not path.resolve().is_relative_to(folder.resolve()):
        raise UserError(f"{repository.repo} lists {file!r}, which is not a file of its folder")
    path.parent.mkdir(parents=True, exist_ok=True)
    if (repository.snapshot / file).is_file():
        path.symlink_to(repository.snapshot / file)
        return
    with path.open("wb") as copy:
        for size in _PREFIX_SIZES:
            copy.write(repository.read(file, copy.tell(), size))
            copy.flush()
            try:
                if path.suffix.lower() != ".gguf":
                    read_safetensors_header(path, check_sizes=False)
                elif entry := read_gguf_header(path, check_sizes=False).tensors.get(_SETTINGS_TENSOR):
                    copy.seek(entry.offset)
                    copy.write(repository.read(file, entry.offset, entry.offset + min(entry.nbytes, size)))
                return
            except TruncatedHeaderError:
                if copy.tell() < size:
                    raise UserError(f"{path} is truncated on the hub: it ends inside its header") from None
    raise UserError(f"{path} has a header of more than {_PREFIX_SIZES[-1] >> 20} MB")
