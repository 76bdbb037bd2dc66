"""The models in the Hugging Face cache, each with the name that `ktserve run` takes for it."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ktcore.errors import UserError
from ktcore.files import hub, hub_cache, naming, text_encoders
from ktcore.files.hub import HubName

if TYPE_CHECKING:
    from huggingface_hub import CachedFileInfo, CachedRepoInfo


@dataclass(frozen=True)
class Download:
    name: HubName
    gguf: str | None  # its first shard's path within the repo; None for safetensors
    weights: frozenset["CachedFileInfo"]  # in every snapshot that has some
    is_complete: bool

    @property
    def size(self) -> int:
        return sum({file.blob_path: file.size_on_disk for file in self.weights}.values())

    @property
    def modified(self) -> float:
        return max(file.blob_last_modified for file in self.weights)


class CachedRepo:
    """As it was when the cache was scanned, without the snapshots of other branches, which `run` never uses."""

    def __init__(self, scanned: "CachedRepoInfo") -> None:
        self.repo = scanned.repo_id
        commits = {snapshot.name for snapshot in hub_cache.cached_snapshots(self.repo)}
        self.snapshots = {
            revision.snapshot_path: {
                file.file_path.relative_to(revision.snapshot_path).as_posix(): file for file in revision.files
            }
            for revision in scanned.revisions
            if revision.commit_hash in commits
        }
        self._names = sorted({name for files in self.snapshots.values() for name in files})
        self.downloads = [*self._safetensors(), *self._ggufs()]

    def named(self, name: HubName) -> list[Download]:
        """Those that the name may stand for."""
        exact = [download for download in self.downloads if download.name == name]
        if exact or name.quant is None:
            return exact or self.downloads
        models = [model for model in naming.gguf_models(self._names, name.quant) if self._answers_to(name, model)]
        return [download for download in self.downloads if download.gguf in models]

    def companions(self, leaving: Collection[Download]) -> set["CachedFileInfo"]:
        """What came with these and no other model here needs: MTP and mmproj files, or the config and tokenizer."""
        staying = [download for download in self.downloads if download not in leaving]
        names = self._extra_files(leaving) - self._extra_files(staying)
        if not staying and any(download.gguf is None for download in leaving):
            names |= {*naming.CONFIG_AND_TOKENIZER_FILES, *text_encoders.companion_files(self._names)}
        return self._files(names)

    def all_files(self) -> set["CachedFileInfo"]:
        return self._files(self._names)

    def _answers_to(self, name: HubName, model: str) -> bool:
        """`Q4_K_M` stands for a cached `UD-Q4_K_M` only if the hub was found to have no plain one."""
        plain = naming.without_ud(model)
        is_stand_in = any(hub_cache.is_noted_absent(self.repo, snapshot, plain) for snapshot in self.snapshots)
        return is_stand_in or not naming.is_ud_variant(model, name.quant)

    def _extra_files(self, downloads: Iterable[Download]) -> set[str]:
        models = [each.gguf for each in downloads if each.gguf]
        finders = (naming.mtp_shards, naming.mmproj_files)
        return {name for model in models for find in finders for name in find(self._names, model)}

    def _files(self, names: Collection[str]) -> set["CachedFileInfo"]:
        return {files[name] for files in self.snapshots.values() for name in names if name in files}

    def _safetensors(self) -> list[Download]:
        name, weights = HubName(self.repo, None), naming.loose_safetensors(self._names)
        if not weights:
            return []
        try:
            found = hub.find_cached_model(name, prefer_gguf=False)
        except UserError:  # its index is damaged
            found = None
        files = frozenset(self._files([*weights, naming.INDEX_FILE]))
        return [Download(name, None, files, found is not None and found.is_dir())]

    def _ggufs(self) -> Iterable[Download]:
        models = naming.gguf_models(self._names)
        for model in models:
            shards = naming.sibling_shards(model)
            is_complete = any(files.keys() >= set(shards) for files in self.snapshots.values())
            name = HubName(self.repo, naming.quant_naming(model, models))
            yield Download(name, model, frozenset(self._files(shards)), is_complete)


def scan_repos() -> tuple[dict[str, CachedRepo], list[str]]:
    """The cache's model repos by name, and the library's complaint about each that it could not read."""
    cache = hub_cache.scan()
    scanned = [each for each in cache.repos if each.repo_type == "model" and HubName.parse(each.repo_id)]
    repos = {each.repo_id: CachedRepo(each) for each in sorted(scanned, key=lambda each: each.repo_id.lower())}
    return repos, [str(warning) for warning in cache.warnings if "models--" in str(warning)]
