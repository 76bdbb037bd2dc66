"""Tells embedders and rerankers from chat models by their files, and brings theirs from the hub.

They are safetensors folders, most of them in sentence-transformers' layout: modules.json lists a transformer and the
modules after it, each with a folder of its own. Their repositories also hold copies for other runtimes, such as ONNX,
which are never fetched.
"""

import json
import os
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ktcore.encoder_messages import TextEncoderKind
from ktcore.errors import UserError
from ktcore.files import hub, hub_cache, naming
from ktcore.files.hub import HubName
from ktcore.files.hub_repository import HubError, Repository
from ktcore.files.locate import ModelFiles
from ktcore.files.naming import CONFIG_FILE, INDEX_FILE
from ktcore.files.reading import mapped, read_json_object
from ktcore.settings import Settings, absolute_path

MODULES_FILE = "modules.json"
MODEL_SETTINGS_FILE = "config_sentence_transformers.json"
MODULE_WEIGHTS_FILE = "model.safetensors"
# Early releases of sentence-transformers named this file after the architecture.
TRANSFORMER_SETTINGS_FILES = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
_VOCABULARY_FILES = (*naming.VOCABULARY_FILES, "vocab.txt", "sentencepiece.bpe.model", "spiece.model", "spm.model")
_TRANSFORMER_FILES = (*_VOCABULARY_FILES, *TRANSFORMER_SETTINGS_FILES, INDEX_FILE, *naming.CONFIG_AND_TOKENIZER_FILES)
# In the order of their download: each file says less than the one before it, and must not be found without it.
_TELLING_FILES = (MODEL_SETTINGS_FILE, MODULES_FILE, CONFIG_FILE)
_FILES_OF_MODULE = {
    "Pooling": (CONFIG_FILE,),
    "LogitScore": (CONFIG_FILE,),
    "Dense": (CONFIG_FILE, MODULE_WEIGHTS_FILE),
    "LayerNorm": (CONFIG_FILE, MODULE_WEIGHTS_FILE),
}


class Module(NamedTuple):
    type: str  # the class's name if it is one of sentence-transformers' own, and else its whole import path
    path: PurePosixPath  # of its folder, within the model's


def text_encoder_kind(settings: Settings) -> TextEncoderKind | None:
    """None for a chat model, and for a name that cannot be found, which `locate_model` explains.

    A cached model costs no network call. Of any other, only the small files that tell are fetched.
    """
    source = _source(settings)
    if not isinstance(source, HubName):
        return kind_of_folder(source) if source else None
    if kind := next(filter(None, map(kind_of_folder, hub_cache.cached_snapshots(source.repo))), None):
        return kind
    cached = hub.find_cached_model(source, prefer_gguf=False)
    if cached and not _is_headless(cached):
        return None
    try:
        repository = Repository(source.repo)
        if MODULES_FILE not in repository.files and not naming.has_safetensors(repository.files):
            return None
        repository.download_if_offered(_TELLING_FILES)
    except HubError:
        return None
    return kind_of_folder(repository.snapshot)


def kind_of_folder(folder: Path) -> TextEncoderKind | None:
    if (folder / MODULES_FILE).is_file():
        declared = read_json_object(folder / MODEL_SETTINGS_FILE) if (folder / MODEL_SETTINGS_FILE).is_file() else {}
        return "reranker" if declared.get("model_type") == "CrossEncoder" else "embedder"
    return "reranker" if _architecture(folder).endswith("ForSequenceClassification") else None


def locate_text_encoder(settings: Settings, *, weights: bool = True) -> ModelFiles:
    """Downloads what is missing. With `weights` off, only the settings and the tokenizer are sure to be there."""
    source = _source(settings)
    if source is None:
        raise UserError("an embedder or a reranker must be a safetensors folder, or the hub name of one")
    if isinstance(source, Path):
        naming.require_files(source, _needed_files(source))
        return ModelFiles(settings.model_name or Path(os.path.normpath(source)).name, (), source)
    folder = next(filter(_is_complete, hub_cache.cached_snapshots(source.repo)), None)
    return ModelFiles(settings.model_name or source.repo, (), folder or _download(source.repo, weights))


def read_modules(folder: Path) -> list[Module]:
    """The transformer comes first. A folder with no modules.json has only that."""
    file = folder / MODULES_FILE
    if not file.is_file():
        return [Module("Transformer", PurePosixPath())]
    try:
        with mapped(file) as data:
            modules = [Module(_short_type(each["type"]), PurePosixPath(each["path"])) for each in json.loads(data[:])]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise UserError(f"{file} is not a JSON list of modules, each with a type and a path") from error
    if outside := [module.path for module in modules if module.path.is_absolute() or ".." in module.path.parts]:
        raise UserError(f"{file} names {outside[0]}, which is outside its folder")
    if not modules or modules[0].type != "Transformer":
        first = modules[0].type if modules else "nothing"
        raise UserError(f"{file} starts with {first}, and only sentence-transformers' own Transformer is supported")
    return modules


def companion_files(names: Collection[str]) -> set[str]:
    """Those of a repository's files that `locate_text_encoder` fetches beside the transformer's weights."""
    fetched = {*_TELLING_FILES, *_TRANSFORMER_FILES}
    if MODULES_FILE not in names:
        return fetched.intersection(names)
    return {name for name in names if PurePosixPath(name).name in {*fetched, MODULE_WEIGHTS_FILE}}


def _short_type(path: str) -> str:
    """The classes have moved within the package from release to release."""
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path


def _source(settings: Settings) -> Path | HubName | None:
    """None for what can only be GGUF weights, or is no name at all."""
    text = settings.model or settings.model_path
    if settings.gguf_path or not text:
        return None
    path = absolute_path(text)
    try:
        if path.is_dir():
            return path
        if path.exists():
            return path.parent if path.suffix in (".safetensors", ".json") else None
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from error
    name = HubName.parse(text)
    return name if name and not name.quant else None


def _architecture(folder: Path) -> str:
    try:
        listed = read_json_object(folder / CONFIG_FILE).get("architectures")
    except UserError:  # a GGUF needs no config.json, and the engine explains a broken one
        return ""
    return str(listed[0]) if isinstance(listed, list) and listed else ""


def _is_headless(cached: Path) -> bool:
    """Such as a BertModel. transformers fetches an embedder without its modules.json, so the hub may have more."""
    return cached.is_dir() and _architecture(cached).endswith("Model")


def _needed_files(folder: Path) -> list[str]:
    transformer, *others = read_modules(folder)
    base = folder / transformer.path
    own = [CONFIG_FILE, *_weight_files(base, naming.list_folder(base))]
    return [*(str(transformer.path / file) for file in own), *_module_files(others)]


def _module_files(modules: Iterable[Module]) -> list[str]:
    return [str(module.path / file) for module in modules for file in _FILES_OF_MODULE.get(module.type, ())]


def _weight_files(base: Path, names: Collection[str]) -> list[str]:
    if not naming.has_safetensors(names) and any(name.startswith("pytorch_model") for name in names):
        raise UserError(f"{base} has only pickled weights, which are never loaded; use a copy in safetensors")
    return naming.safetensors_files(base, names) or [MODULE_WEIGHTS_FILE]


def _is_complete(snapshot: Path) -> bool:
    """The transformer's weights are fetched last, so the optional files are there if they are."""
    try:
        naming.require_files(snapshot, _needed_files(snapshot))
    except UserError:
        return False
    base = snapshot / read_modules(snapshot)[0].path
    return bool(kind_of_folder(snapshot)) and any((base / file).is_file() for file in _VOCABULARY_FILES)


def _download(repo: str, with_weights: bool) -> Path:
    repository = Repository(repo)
    repository.download_if_offered(_TELLING_FILES)
    transformer, *others = read_modules(repository.snapshot)
    small = [*(transformer.path / file for file in _TRANSFORMER_FILES), *(each.path / CONFIG_FILE for each in others)]
    repository.download_if_offered(list(dict.fromkeys(map(str, small))))
    offered = [path.name for path in map(PurePosixPath, repository.files) if path.parent == transformer.path]
    weights = _weight_files(repository.snapshot / transformer.path, offered)
    needed = [*_module_files(others), *(str(transformer.path / file) for file in weights)]
    repository.require(needed)
    if with_weights:
        repository.download(needed)
        repository.record_as_main()
    return repository.snapshot
