"""Turns the name that a user gives a model into local files."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ktcore import notify
from ktcore.errors import UserError
from ktcore.files import hub, mmproj_file, mtp_file, naming
from ktcore.files.hub import HubName
from ktcore.files.naming import CONFIG_FILE
from ktcore.files.reading import read_json_object
from ktcore.files.vision_families import family_of_config
from ktcore.settings import Settings, absolute_path

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 1


@dataclass(frozen=True)
class ModelFiles:
    name: str  # what the API reports
    gguf_shards: tuple[Path, ...]
    folder: Path | None  # Hugging Face config and tokenizer files; the weights too when there are no shards
    mtp_shards: tuple[Path, ...] = ()  # a separate GGUF with the MTP layer, unless --speculate rules out its use
    mmproj: Path | None = None  # the GGUF with the vision tower of `gguf_shards`
    allows_images: bool = True  # False if the settings rule out a vision tower


def locate_model(
    settings: Settings, *, weights: bool = True, mtp: bool = True, check: Callable[[ModelFiles], object] | None = None
) -> ModelFiles:
    """Downloads what is missing. With `weights` off, a model whose weights are not here yet is refused.

    Before a download, `check` is given files that hold only their headers, and may refuse the model.
    With `mtp` off, no separate MTP file is looked for.
    """
    source = _Source(settings, mtp=mtp)
    found = source.find_local()
    if found is None and not weights:
        raise UserError(f"{source.hub_name} is not on this machine, and a plan needs local files or their headers")
    check_path = (lambda path: check(source.files_at(path))) if check else None
    found = found or hub.download_model(
        source.hub_name,
        prefer_gguf=source.prefers_gguf,
        with_mtp=source.seeks_mtp,
        with_mmproj=source.seeks_mmproj,
        check=check_path,
    )
    if weights and source.must_fetch_mtp(found):
        hub.download_mtp(source.hub_name)
    if weights and source.lacks_vision_files(found):
        hub.download_vision_files(source.hub_name, found)
    return source.files_at(found)


@contextlib.contextmanager
def locate_headers(settings: Settings) -> Iterator[ModelFiles]:
    """Downloads no weights. For a model that is not on this machine, the files hold only their headers."""
    source = _Source(settings)
    if (found := source.find_local()) and not source.must_fetch_mtp(found):
        yield source.files_at(found)
    else:
        wanted = {"with_mtp": source.seeks_mtp, "with_mmproj": source.seeks_mmproj}
        with hub.remote_headers(source.hub_name, prefer_gguf=source.prefers_gguf, **wanted) as path:
            yield source.files_at(path)


def wait_for_model(settings: Settings) -> ModelFiles:
    """For the gateway. It cannot tell whether a model would run, so it leaves the download to an engine beside it."""
    if settings.scheduler_url or settings.engine_url:
        return locate_model(settings, mtp=False)
    source = _Source(settings, mtp=False)
    if (found := source.find_local()) is None:
        logger.info("waiting for kt-engine to download %s", source.hub_name)
        notify.status(f"waiting for kt-engine to download {source.hub_name}")
    while found is None:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        found = source.find_local()
    return source.files_at(found)


def has_moved(settings: Settings, files: ModelFiles) -> bool:
    """Whether the model's name now stands for other files, as a hub name does after `hf download`."""
    try:
        source = _Source(settings)
        found = source.find_local()
        now = source.weights_at(found) if found else files
    except UserError:
        return False
    return now.gguf_shards != files.gguf_shards or (not now.gguf_shards and now.folder != files.folder)


def with_local_paths(settings: Settings, files: ModelFiles) -> Settings:
    """Settings from which `locate_model` finds the same files again, without the hub."""
    return settings.model_copy(
        update={
            "model": None,
            "gguf_path": str(files.gguf_shards[0]) if files.gguf_shards else None,
            "model_path": str(files.folder) if files.folder else None,
            "model_name": files.name,
            "mtp_path": files.mtp_shards[0] if files.mtp_shards else None,
            "mmproj": files.mmproj,
        }
    )


class _Source:
    """Where the settings say that the weights are: a path, or else a hub name."""

    def __init__(self, settings: Settings, *, mtp: bool = True) -> None:
        text = settings.gguf_path or settings.model or settings.model_path
        if not text:
            raise UserError("no model is named; give a hub name, a safetensors folder, or a GGUF file or folder")
        if settings.gguf_path and settings.model:
            logger.warning("--gguf-path names the weights, so %r is ignored", settings.model)
        self._settings, self._text, self._path = settings, text, absolute_path(text)
        self.prefers_gguf = bool(settings.gguf_path)
        may_use_mtp = mtp and (settings.uses_mtp or settings.speculate == "auto")
        self._mtp_path = settings.mtp_path if may_use_mtp else None
        self.seeks_mtp = may_use_mtp and settings.mtp_path is None
        self.seeks_mmproj = settings.vision and settings.mmproj is None
        with _explaining_os_errors():
            self._is_path = self._path.exists()
            _refuse_raw_parts(self._path)

    @property
    def hub_name(self) -> HubName:
        return _hub_name(self._text)

    def find_local(self) -> Path | None:
        with _explaining_os_errors():
            return self._path if self._is_path else hub.find_cached_model(self.hub_name, prefer_gguf=self.prefers_gguf)

    def weights_at(self, path: Path) -> ModelFiles:
        with _explaining_os_errors():
            return _from_path(path, self.prefers_gguf and self._is_path)

    def files_at(self, path: Path) -> ModelFiles:
        settings, files = self._settings, self.weights_at(path)
        with _explaining_os_errors():
            if files.gguf_shards and settings.model_path and (settings.gguf_path or settings.model):
                files = replace(files, folder=_locate_config(settings.model_path))
            files = replace(files, mtp_shards=self._locate_mtp(files.gguf_shards))
            files = replace(files, mmproj=self._locate_mmproj(files.gguf_shards), allows_images=settings.vision)
        return replace(files, name=settings.model_name or (files.name if self._is_path else str(self.hub_name)))

    def must_fetch_mtp(self, path: Path) -> bool:
        """A cached model costs no network call, unless --speculate asks outright for an MTP layer that is not here."""
        if self._is_path or not (self.seeks_mtp and self._settings.uses_mtp):
            return False
        shards = self.weights_at(path).gguf_shards
        return bool(shards) and not self._find_mtp(shards[0]) and not mtp_file.has_layer(shards)

    def lacks_vision_files(self, path: Path) -> bool:
        """Whether a model in the cache would read images with its mmproj file, or with its processor's settings."""
        if self._is_path or not self.seeks_mmproj:
            return False
        if path.is_dir():
            return _has_known_tower(path) and not any((path / file).exists() for file in naming.PROCESSOR_FILES)
        return mmproj_file.may_have_one(path) and self._locate_mmproj((path,)) is None

    def _locate_mtp(self, shards: tuple[Path, ...]) -> tuple[Path, ...]:
        """--mtp-path comes first, then the model's own layer, and then a file that is found."""
        if self._mtp_path:
            return _named_mtp(self._mtp_path, shards)
        found = self._find_mtp(shards[0]) if shards and self.seeks_mtp else ()
        try:
            if not found or mtp_file.has_layer(shards):
                return ()
            mtp_file.check_match(shards, found)
        except UserError as error:
            if self._settings.uses_mtp:
                raise
            logger.warning("ignoring an MTP file: %s", error)
            return ()
        return found

    def _find_mtp(self, model: Path) -> tuple[Path, ...]:
        return next(filter(None, map(mtp_file.find_beside, self._places(model))), ())

    def _locate_mmproj(self, shards: tuple[Path, ...]) -> Path | None:
        if self._settings.vision and self._settings.mmproj:
            return _named_mmproj(self._settings.mmproj, shards)
        if not (shards and self.seeks_mmproj):
            return None
        found = (mmproj for place in self._places(shards[0]) for mmproj in mmproj_file.find_beside(place))
        return mmproj_file.first_match(shards[0], found)

    def _places(self, model: Path) -> list[Path]:
        return [model] if self._is_path else hub.in_each_snapshot(self.hub_name, model)


def _named_mtp(path: Path, model_shards: tuple[Path, ...]) -> tuple[Path, ...]:
    if not model_shards:
        raise UserError("--mtp-path goes with GGUF weights, and the model is safetensors; leave it out")
    if not path.is_file():
        raise UserError(f"--mtp-path {path} is not a file; name an mtp-*.gguf on this machine")
    shards = _from_gguf(path).gguf_shards
    mtp_file.check_match(model_shards, shards)
    return shards


def _named_mmproj(path: Path, model_shards: tuple[Path, ...]) -> Path:
    if not model_shards:
        raise UserError("--mmproj goes with GGUF weights, and the model is safetensors; leave it out")
    if not path.is_file():
        raise UserError(f"--mmproj {path} is not a file; name an mmproj GGUF on this machine")
    mmproj_file.check_match(model_shards[0], path)
    return path


def _has_known_tower(folder: Path) -> bool:
    try:
        return family_of_config(read_json_object(folder / CONFIG_FILE)) is not None
    except UserError:  # the engine explains a broken config
        return False


@contextlib.contextmanager
def _explaining_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from error


def _refuse_raw_parts(path: Path) -> None:
    """The user may name a part, or the file that the parts would make."""
    whole = naming.whole_name(path.name)
    if (whole != path.name or not path.exists()) and whole.lower().endswith(".gguf") and path.parent.is_dir():
        names = (sibling.name for sibling in path.parent.iterdir())
        naming.refuse_raw_parts(path.parent, [name for name in names if naming.whole_name(name) == whole])


def _locate_config(source: str) -> Path | None:
    path = absolute_path(source)
    if not path.exists():
        return hub.fetch_config_and_tokenizer(_hub_name(source).repo)
    if not path.is_dir():
        raise UserError(f"--model-path {path} is a file; give the folder that holds the config and tokenizer")
    return path


def _hub_name(source: str) -> HubName:
    name = HubName.parse(source)
    if name is None:
        raise UserError(f"{source} does not exist, and is not a hub name such as org/repo or org/repo:Q4_K_M")
    return name


def _from_path(path: Path, prefer_gguf: bool) -> ModelFiles:
    if path.is_dir():
        return _from_folder(path, prefer_gguf)
    if path.suffix == ".safetensors" or path.name in (CONFIG_FILE, naming.MISTRAL_CONFIG_FILE, naming.INDEX_FILE):
        return _from_folder(path.parent, prefer_gguf=False)
    return _from_gguf(path)


def _from_gguf(shard: Path) -> ModelFiles:
    shards = naming.require_files(shard.parent, naming.sibling_shards(shard.name))
    return ModelFiles(naming.model_stem(shard.name), shards, None)


def _from_folder(folder: Path, prefer_gguf: bool) -> ModelFiles:
    names = naming.list_folder(folder)
    models = naming.gguf_models(name for name in names if "/" not in name) or naming.gguf_models(names)
    if naming.has_safetensors(names) and not (prefer_gguf and models):
        naming.require_files(folder, [naming.config_file(folder)])
        naming.require_files(folder, naming.safetensors_files(folder, names))
        return ModelFiles(Path(os.path.normpath(folder)).name, (), folder)
    if len(models) > 1:
        raise UserError(f"{folder} holds {len(models)} models; name one of them: {', '.join(models)}")
    if not models:
        naming.refuse_raw_parts(folder, names)
        advice = "; name the weights with --gguf-path" if CONFIG_FILE in names else ""
        raise UserError(f"{folder} holds no GGUF or safetensors weights{advice}")
    return _from_gguf(folder / models[0])
