"""Turns the names given to `ktserve rm` into files, and removes those. Nothing goes unless every name is sound."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

from filelock import BaseFileLock, Timeout

from ktcore.errors import UserError
from ktcore.files import hub_cache
from ktcore.files.conversions import conversion_lock
from ktcore.files.hub import HubName
from ktcore.files.hub_downloads import CachedRepo, Download
from ktcore.settings import absolute_path
from ktcore.sizes import describe_size
from ktserve.models.inventory import Conversion, Inventory


class Removal:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._downloads: dict[CachedRepo, dict[Download, None]] = defaultdict(dict)  # as sets that keep their order
        self._conversions: dict[Conversion, None] = {}
        self._whole_repos: set[CachedRepo] = set()

    def add(self, text: str, quantize: str | None, everything: bool) -> None:
        """As for `run`, a path that exists wins over a hub name."""
        path, name = absolute_path(text), HubName.parse(text)
        unknown = [each for each in self._inventory.conversions if not each.has_source and each.model == text]
        if unknown:
            self._conversions |= dict.fromkeys(unknown)
        elif name is None or path.exists() or self._conversions_of(str(path.resolve())):
            self._add_of_folder(text, quantize, everything)
        elif quantize or (name.repo not in self._inventory.repos and self._conversions_of(str(name))):
            self._add_conversions(text, str(name), quantize)
        else:
            self._add_downloads(name, everything)

    def run(self) -> Iterator[str]:
        """Yields a line for each thing as it goes."""
        with contextlib.ExitStack() as locks:
            for repo in self._downloads:
                _take(locks, hub_cache.repo_lock(repo.repo, timeout=0), f"{repo.repo} is being downloaded")
            for conversion in self._conversions:
                for path in {path.with_suffix(".gguf") for path in conversion.paths}:
                    _take(locks, conversion_lock(path, timeout=0), f"{conversion.name} is being converted")
            for conversion in self._conversions:
                freed = conversion.size
                for path in conversion.paths:
                    path.unlink(missing_ok=True)
                yield _removed(conversion.name, freed)
            for repo, downloads in self._downloads.items():
                yield _remove_downloads(repo, list(downloads), repo in self._whole_repos)

    def _add_of_folder(self, text: str, quantize: str | None, everything: bool) -> None:
        path = absolute_path(text)
        folder = str(path.resolve())
        if quantize or everything:
            self._add_conversions(text, folder, quantize)
        elif path.exists() or self._conversions_of(folder):
            choices = _choices([each.name for each in self._conversions_of(folder)])
            raise UserError(f"{text} is a path of your own, and only downloads and conversions are removed; {choices}")
        else:
            raise UserError(f"{text} is not on this machine; {_choices([])}")

    def _add_conversions(self, text: str, model: str, quantize: str | None) -> None:
        conversions = self._conversions_of(model)
        chosen = [each for each in conversions if quantize in (None, each.format)]
        if not chosen:
            missing = f"{text} has no conversion" + (f" to {quantize}" if quantize else "")
            raise UserError(f"{missing} in --cache-dir; {_choices([each.name for each in conversions])}")
        self._conversions |= dict.fromkeys(chosen)

    def _add_downloads(self, name: HubName, everything: bool) -> None:
        repo = self._inventory.repos.get(name.repo)
        if repo is None:
            folder = f"{hub_cache.cache_folder(name.repo).name}/"
            if fault := next((each for each in self._inventory.faults if folder in each.replace(")", "/")), None):
                raise UserError(f"cannot tell which files are {name}'s, since its folder is damaged: {fault}")
            raise UserError(f"{name} is not on this machine; {_choices([])}")
        is_whole_repo = everything and name.quant is None
        chosen = repo.downloads if is_whole_repo else repo.named(name)
        if not chosen and name.quant is not None:
            raise UserError(f"{name} is not on this machine; {_choices([str(each.name) for each in repo.downloads])}")
        if not chosen and not everything:
            raise UserError(f"{name} has no GGUF or safetensors weights here; --all removes its other files")
        if len(chosen) > 1 and not everything:
            names = ", ".join(str(each.name) for each in chosen)
            raise UserError(f"{name} names several models; give --all, or some of these: {names}")
        _refuse_own_files(repo, chosen)
        self._downloads[repo] |= dict.fromkeys(chosen)
        if is_whole_repo:
            self._whole_repos.add(repo)
        if is_whole_repo or any(each.gguf is None for each in chosen):
            # A conversion is of no use without its source, and would not match a second download of that.
            self._conversions |= dict.fromkeys(self._conversions_of(name.repo))

    def _conversions_of(self, model: str) -> list[Conversion]:
        return [each for each in self._inventory.conversions if each.model == model]


def _refuse_own_files(repo: CachedRepo, downloads: list[Download]) -> None:
    for download in downloads:
        if own := sorted(file.file_path for file in download.weights if not hub_cache.is_download(repo.repo, file)):
            raise UserError(f"{download.name} has a file that was not downloaded; move or delete it yourself: {own[0]}")


def _remove_downloads(repo: CachedRepo, downloads: list[Download], is_whole_repo: bool) -> str:
    others = repo.all_files() if is_whole_repo else repo.companions(downloads)
    files = {file for download in downloads for file in download.weights}
    files |= {file for file in others if hub_cache.is_download(repo.repo, file)}
    freed = hub_cache.remove_files(repo.repo, {file.file_path for file in files})
    return _removed(", ".join(str(download.name) for download in downloads) or repo.repo, freed)


def _take(locks: contextlib.ExitStack, lock: BaseFileLock, reason: str) -> None:
    try:
        locks.enter_context(lock)
    except Timeout:
        raise UserError(f"{reason}, so nothing was removed; stop that first") from None


def _removed(name: str, freed: int) -> str:
    return f"Removed {name}, which freed {describe_size(freed)}"


def _choices(names: list[str]) -> str:
    return f"there is {', '.join(names)}" if names else "`ktserve list` shows what there is"
