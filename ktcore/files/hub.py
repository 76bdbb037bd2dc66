"""Brings the files that a hub name stands for into the Hugging Face cache, and no others.

A complete model in the cache is used with no network call. Completeness is judged from the files alone,
so they are fetched in an order that makes this sound: the tokenizer, then config.json, then the weights.
"""

import contextlib
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ktcore.errors import UserError
from ktcore.files import naming
from ktcore.files.naming import CONFIG_AND_TOKENIZER_FILES, CONFIG_FILE, INDEX_FILE

logger = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(:(?P<quant>[\w./-]+))?", re.ASCII)
_LISTING_TIMEOUT_SECONDS = 10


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
    snapshot = _cached_snapshot(name.repo)
    if snapshot is None:
        return None
    present = naming.list_folder(snapshot)
    if _wants_safetensors(name, present, prefer_gguf):
        needed = naming.safetensors_files(snapshot, present)
        complete = _has_config_and_tokenizer(snapshot) and all((snapshot / file).is_file() for file in needed)
        return snapshot if complete else None
    models = naming.gguf_models(present, name.quant)
    if len(models) == 1 and set(naming.sibling_shards(models[0])) <= set(present):
        return snapshot / models[0]
    return None


def download_model(name: HubName, *, prefer_gguf: bool) -> Path:
    """The safetensors folder or first GGUF shard. Files that an earlier attempt finished are kept."""
    repository = _Repository(name.repo)
    if _wants_safetensors(name, repository.files, prefer_gguf):
        repository.download_if_offered([*CONFIG_AND_TOKENIZER_FILES, INDEX_FILE])
        repository.download(naming.safetensors_files(repository.snapshot, repository.files))
        return repository.snapshot
    first_shard = _choose_gguf(name, repository.files)
    repository.download(naming.sibling_shards(first_shard))
    return repository.snapshot / first_shard


def fetch_config_and_tokenizer(repo: str) -> Path | None:
    """The folder that holds them. They are optional beside GGUF weights, so a failure is only a warning."""
    snapshot = _cached_snapshot(repo)
    if snapshot and _has_config_and_tokenizer(snapshot):
        return snapshot
    try:
        repository = _Repository(repo)
        if CONFIG_FILE not in repository.files:
            raise UserError(f"{repo} has no {CONFIG_FILE}")
        repository.download_if_offered(CONFIG_AND_TOKENIZER_FILES)
    except UserError as error:
        logger.warning("carrying on without --model-path, with the GGUF's own config and tokenizer: %s", error)
        return None
    return repository.snapshot


def _wants_safetensors(name: HubName, files: Sequence[str], prefer_gguf: bool) -> bool:
    if name.quant or (prefer_gguf and naming.gguf_models(files)):
        return False
    return naming.has_safetensors(files)


def _choose_gguf(name: HubName, files: Sequence[str]) -> str:
    offered, matching = naming.gguf_models(files), naming.gguf_models(files, name.quant)
    if len(matching) == 1:
        return matching[0]
    if not offered:
        raise UserError(f"{name.repo} has no {'GGUF' if name.quant else 'safetensors or GGUF'} weights")
    fault = "names several models" if matching else "names no model"
    choices = ", ".join(naming.model_stem(model) for model in matching or offered)
    raise UserError(f"{name} {fault}; write {name.repo}:QUANT, with the end of one of these as QUANT: {choices}")


def _has_config_and_tokenizer(folder: Path) -> bool:
    return (folder / CONFIG_FILE).is_file() and any((folder / file).is_file() for file in naming.VOCABULARY_FILES)


def _cache_folder(repo: str) -> Path:
    # Imported late, here and below: the library takes longer to load than all the rest of this package.
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute() / f"models--{repo.replace('/', '--')}"


def _cached_snapshot(repo: str) -> Path | None:
    try:
        commit = (_cache_folder(repo) / "refs/main").read_text().strip()
    except OSError:
        return None
    snapshot = _cache_folder(repo) / "snapshots" / commit
    return snapshot if commit and snapshot.is_dir() else None


class _Repository:
    """A repository at its newest commit. All files come from that commit, however long they take."""

    def __init__(self, repo: str) -> None:
        from huggingface_hub import HfApi

        with _explaining_failures(repo):
            listing = HfApi().model_info(repo, timeout=_LISTING_TIMEOUT_SECONDS)
        self._repo = repo
        self._commit = str(listing.sha)
        self.files = [sibling.rfilename for sibling in listing.siblings or []]
        self.snapshot = _cache_folder(repo) / "snapshots" / self._commit

    def download_if_offered(self, files: Sequence[str]) -> None:
        self.download([file for file in files if file in self.files])

    def download(self, files: Sequence[str]) -> None:
        # One at a time and on this thread, because Ctrl-C cannot interrupt snapshot_download's pool.
        from huggingface_hub import hf_hub_download

        if absent := [file for file in files if file not in self.files]:
            raise UserError(f"{self._repo} is incomplete on the hub: it lacks {absent[0]}")
        with _explaining_failures(self._repo):
            for file in files:
                if not (self.snapshot / file).is_file():
                    logger.info("downloading %s from %s", file, self._repo)
                    hf_hub_download(self._repo, file, revision=self._commit)
            # The library records what `main` is only when asked for it by that name.
            reference = _cache_folder(self._repo) / "refs/main"
            reference.parent.mkdir(parents=True, exist_ok=True)
            reference.write_text(self._commit)


@contextlib.contextmanager
def _explaining_failures(repo: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError

    unknown = f"{repo} is neither a path here nor a model that the hub offers (a private one needs HF_TOKEN)"
    try:
        yield
    except GatedRepoError as error:
        raise UserError(f"{repo} is gated; accept its terms on the hub and set HF_TOKEN") from error
    except HFValidationError as error:
        raise UserError(unknown) from error
    except HfHubHTTPError as error:
        status = error.response.status_code
        raise UserError(unknown if status in (401, 403, 404) else f"the hub answered {status} for {repo}") from error
    except Exception as error:  # the transport's errors share no base class across the library's releases
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise UserError(f"{repo} is not a path here, and fetching it from the hub failed: {cause}") from error
