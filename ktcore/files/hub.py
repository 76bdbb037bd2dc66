"""Brings the files that a hub name stands for into the Hugging Face cache, and no others.

A complete model in the cache is used with no network call. Completeness is judged from the files alone,
so they are fetched in an order that makes this sound: the tokenizer, config.json, the MTP and mmproj files,
the weights.
"""

import contextlib
import itertools
import logging
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ktcore.errors import PermanentError, UserError
from ktcore.files import hub_cache, mmproj_file, mtp_file, naming
from ktcore.files.disk import explaining_full_disk
from ktcore.files.hub_headers import copy_headers
from ktcore.files.hub_repository import HubError, Repository
from ktcore.files.naming import CONFIG_AND_TOKENIZER_FILES, CONFIG_FILE, INDEX_FILE

logger = logging.getLogger(__name__)

_HUB_NAME = re.compile(rf"(?P<repo>\w[\w.-]*/\w[\w.-]*)(:(?P<quant>{naming.QUANT_PATTERN}))?", re.ASCII)
_WHOLE_FOLDER = "."  # the path of a safetensors model within its repository
_WITHOUT = "carrying on without %s: %s"
_VISION_FILES = "ktserve-vision-files"  # no file of the hub: it is noted as absent once they have been looked for


@dataclass(frozen=True)
class HubName:
    repo: str
    quant: str | None

    @staticmethod
    def parse(text: str) -> "HubName | None":
        name = _HUB_NAME.fullmatch(text.rstrip("/"))
        if name is None or name["repo"].lower().endswith((".gguf", ".safetensors")):
            return None
        return HubName(name["repo"], name["quant"])

    def __str__(self) -> str:
        return f"{self.repo}:{self.quant}" if self.quant else self.repo


def find_cached_model(name: HubName, *, prefer_gguf: bool) -> Path | None:
    """A complete model's safetensors folder or first GGUF shard."""
    snapshots = hub_cache.cached_snapshots(name.repo)
    found = [(snapshot, model) for snapshot in snapshots if (model := _complete_model(name, snapshot, prefer_gguf))]
    for snapshot, model in found:
        if not naming.is_ud_variant(model, name.quant):
            return snapshot / model
    return next((snapshot / model for snapshot, model in found[:1] if _is_best_match(name, snapshot, model)), None)


def in_each_snapshot(name: HubName, model: Path) -> list[Path]:
    """Where a cached model is, and where it would be in the other snapshots. Its MTP file may have come later."""
    snapshots = hub_cache.cached_snapshots(name.repo)
    within = [model.relative_to(snapshot) for snapshot in snapshots if model.is_relative_to(snapshot)]
    return [model, *(snapshot / path for path in within for snapshot in snapshots)]


def download_model(
    name: HubName,
    *,
    prefer_gguf: bool,
    with_mtp: bool = False,
    with_mmproj: bool = False,
    check: Callable[[Path], object] | None = None,
) -> Path:
    """The safetensors folder or first GGUF shard. Files that an earlier attempt finished are kept.

    `check` is first given the same, as files that hold only their headers, and may refuse the model. `with_mtp` and
    `with_mmproj` also fetch those files of a GGUF that needs them. A failure to fetch one is only a warning.
    """
    repository = Repository(name.repo)
    model, weights = _choose_weights(name, repository, prefer_gguf)
    mtp = _choose_mtp(repository, model) if with_mtp else []
    mmproj = _offered_mmproj(repository, model) if with_mmproj else []
    if check or mtp or mmproj:
        try:
            with _headers(repository, weights, mtp, mmproj) as folder:
                if check:
                    check(folder / model)
                mtp = mtp if mtp and mtp_file.is_needed(folder / model) else []
                mmproj = _choose_mmproj(folder / model, folder, mmproj)
        except HubError:
            raise
        except UserError as error:
            if check:
                raise PermanentError(f"{error} (the weights were not downloaded)") from error
            mtp, mmproj = [], []  # only `check` may refuse a model
    _download_weights(repository, weights, [mtp, mmproj])
    repository.record_as_main()
    if naming.is_ud_variant(model, name.quant):
        hub_cache.note_absent(repository.snapshot, naming.without_ud(model))
    return repository.snapshot / model


def download_mtp(name: HubName) -> None:
    """For a cached GGUF that came without its MTP file. The model itself is not updated."""
    repository = Repository(name.repo)
    repository.download(_choose_mtp(repository, _choose_gguf(name, repository.files)))


def download_vision_files(name: HubName, model: Path) -> None:
    """For a cached model that came without its mmproj file or its processor's settings. The hub is asked once."""
    snapshots = hub_cache.cached_snapshots(name.repo)
    snapshot = next((snapshot for snapshot in snapshots if model.is_relative_to(snapshot)), None)
    if snapshot is None or hub_cache.is_noted_absent(name.repo, snapshot, _VISION_FILES):
        return
    try:
        if model.is_dir():
            repository = Repository(name.repo, commit=snapshot.name)
            files = [file for file in naming.PROCESSOR_FILES if file in repository.files]
        else:
            repository = Repository(name.repo)
            offered = _offered_mmproj(repository, model.relative_to(snapshot).as_posix())
            with _headers(repository, [], [], offered) as folder:
                files = _choose_mmproj(model, folder, offered)
                if not (files or all((folder / file).is_file() for file in offered)):
                    return  # a header could not be read, so the next start asks again
        repository.download(files)
    except UserError as error:
        logger.warning(_WITHOUT, "images", error)
    else:
        if not files:
            hub_cache.note_absent(snapshot, _VISION_FILES)


@contextlib.contextmanager
def remote_headers(
    name: HubName, *, prefer_gguf: bool, with_mtp: bool = False, with_mmproj: bool = False
) -> Iterator[Path]:
    """What `download_model` would return, as temporary files that hold only their headers."""
    repository = Repository(name.repo)
    model, weights = _choose_weights(name, repository, prefer_gguf)
    mtp = _choose_mtp(repository, model) if with_mtp else []
    with _headers(repository, weights, mtp, _offered_mmproj(repository, model) if with_mmproj else []) as folder:
        yield folder / model


def fetch_config_and_tokenizer(repo: str) -> Path | None:
    """The folder that holds them. They are optional beside GGUF weights, so a failure is only a warning."""
    if snapshot := next(filter(_has_config_and_tokenizer, hub_cache.cached_snapshots(repo)), None):
        return snapshot
    try:
        repository = Repository(repo)
        if CONFIG_FILE not in repository.files:
            raise UserError(f"{repo} has no {CONFIG_FILE}")
        repository.download_if_offered(CONFIG_AND_TOKENIZER_FILES)
        repository.record_as_main()
    except UserError as error:
        logger.warning("carrying on without --model-path, with the GGUF's own config and tokenizer: %s", error)
        return None
    return repository.snapshot


def _complete_model(name: HubName, snapshot: Path, prefer_gguf: bool) -> str | None:
    present = naming.list_folder(snapshot)
    if _wants_safetensors(name, present, prefer_gguf):
        needed = naming.safetensors_files(snapshot, present)
        complete = _has_config_and_tokenizer(snapshot) and all((snapshot / file).is_file() for file in needed)
        return _WHOLE_FOLDER if complete else None
    models = naming.gguf_models(present, name.quant)
    return models[0] if len(models) == 1 and set(naming.sibling_shards(models[0])) <= set(present) else None


def _is_best_match(name: HubName, snapshot: Path, variant: str) -> bool:
    """A cached `UD-Q4_K_M` must not stand in for a `Q4_K_M` that the hub has. The hub is asked about that once."""
    if hub_cache.is_noted_absent(name.repo, snapshot, naming.without_ud(variant)):
        return True
    try:
        offered = naming.gguf_models(Repository(name.repo).files, name.quant)
    except HubError:
        logger.warning("using the cached %s, since the hub cannot be asked for a plain %s", variant, name.quant)
        return True
    if not all(naming.is_ud_variant(model, name.quant) for model in offered):
        return False
    hub_cache.note_absent(snapshot, naming.without_ud(variant))
    return True


def _choose_weights(name: HubName, repository: Repository, prefer_gguf: bool) -> tuple[str, list[str]]:
    """The model's path within the repository, and its weight files. Safetensors' small files are fetched here."""
    if _wants_safetensors(name, repository.files, prefer_gguf):
        repository.download_if_offered([*CONFIG_AND_TOKENIZER_FILES, INDEX_FILE])
        model, weights = _WHOLE_FOLDER, naming.safetensors_files(repository.snapshot, repository.files)
    else:
        model = _choose_gguf(name, repository.files)
        weights = naming.sibling_shards(model)
    repository.require(weights)
    return model, weights


def _choose_mtp(repository: Repository, model: str) -> list[str]:
    return [] if model == _WHOLE_FOLDER else naming.mtp_shards(repository.files, model)


def _offered_mmproj(repository: Repository, model: str) -> list[str]:
    return [] if model == _WHOLE_FOLDER else naming.mmproj_files(repository.files, model)


def _choose_mmproj(model: Path, headers: Path, offered: Sequence[str]) -> list[str]:
    match = mmproj_file.first_match(model, (headers / file for file in offered))
    return [match.relative_to(headers).as_posix()] if match else []


def _download_weights(repository: Repository, weights: Sequence[str], extras: list[list[str]]) -> None:
    """Each of `extras` is a group of files that the model can do without."""
    try:
        repository.download([*itertools.chain(*extras), *weights])
    except UserError as error:
        missing = [files for files in extras if not all((repository.snapshot / file).is_file() for file in files)]
        if not missing:
            raise
        logger.warning(_WITHOUT, missing[0][0], error)
        _download_weights(repository, weights, missing[1:])


def _copy_extra_headers(repository: Repository, files: Sequence[str], folder: Path) -> None:
    try:
        copy_headers(repository, files, folder)
    except UserError as error:
        logger.warning(_WITHOUT, files[0], str(error).replace(str(folder), repository.repo))
        for file in files:
            (folder / file).unlink(missing_ok=True)


@contextlib.contextmanager
def _headers(
    repository: Repository, weights: Sequence[str], mtp: Sequence[str], mmproj: Sequence[str]
) -> Iterator[Path]:
    """A complaint about the copies names the repository, and not their temporary folder."""
    config = naming.config_file(repository.snapshot)
    wanted = (config, INDEX_FILE, *naming.PROCESSOR_FILES)
    small_files = [file for file in wanted if (repository.snapshot / file).is_file()]
    with tempfile.TemporaryDirectory(prefix="ktserve-headers-") as folder:
        try:
            with explaining_full_disk(Path(folder).parent, "set TMPDIR to a folder on another disk"):
                copy_headers(repository, [*small_files, *weights], Path(folder))
                for files in (mtp, *([file] for file in mmproj)):
                    _copy_extra_headers(repository, files, Path(folder))
            yield Path(folder)
        except UserError as error:
            raise type(error)(str(error).replace(folder, repository.repo)) from error


def _wants_safetensors(name: HubName, files: Sequence[str], prefer_gguf: bool) -> bool:
    if name.quant or (prefer_gguf and naming.gguf_models(files)):
        return False
    return naming.has_safetensors(files)


def _choose_gguf(name: HubName, files: Sequence[str]) -> str:
    offered, matching = naming.gguf_models(files), naming.gguf_models(files, name.quant)
    if len(matching) == 1:
        return matching[0]
    if not matching:
        naming.refuse_raw_parts(name.repo, files, name.quant, steps="download and join")
    if not offered:
        raise UserError(f"{name.repo} has no {'GGUF' if name.quant else 'safetensors or GGUF'} weights")
    fault = "names several models" if matching else "names no model"
    choices = ", ".join(naming.model_stem(model) for model in matching or offered)
    raise UserError(f"{name} {fault}; write {name.repo}:QUANT, with the end of one of these as QUANT: {choices}")


def _has_config_and_tokenizer(folder: Path) -> bool:
    has_tokenizer = any((folder / file).is_file() for file in naming.VOCABULARY_FILES)
    return has_tokenizer and (folder / naming.config_file(folder)).is_file()
