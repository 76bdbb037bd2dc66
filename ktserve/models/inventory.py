"""What is kept on this machine: downloads in the Hugging Face cache, and `--quantize` results in `--cache-dir`."""

import shlex
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from ktcore.errors import UserError
from ktcore.files.checkpoint import open_checkpoint
from ktcore.files.conversions import ConvertedFile, converted_files, identify
from ktcore.files.hub_cache import repo_holding
from ktcore.files.hub_downloads import scan_repos
from ktcore.files.locate import ModelFiles


@dataclass(frozen=True)
class Conversion:
    """All the files of one model in one format: its MTP layer's, and those of its earlier versions."""

    model: str  # a hub name, a folder, or else, where the source is unknown, the name of the file
    format: str
    paths: tuple[Path, ...]
    has_source: bool

    @property
    def name(self) -> str:
        return f"{shlex.quote(self.model)} --quantize {self.format}" if self.has_source else self.model

    @property
    def size(self) -> int:
        return sum(path.lstat().st_size for path in self.paths)

    @property
    def modified(self) -> float:
        return max(path.lstat().st_mtime for path in self.paths)

    @property
    def is_complete(self) -> bool:
        return any(path.suffix == ".gguf" for path in self.paths)


class Inventory:
    def __init__(self, cache_dirs: set[Path], folders: list[Path]) -> None:
        """A result may not say what it was made from. It is then matched with the downloads, and with `folders`."""
        self.repos, self.faults = scan_repos()
        files = [file for cache_dir in sorted(cache_dirs) for file in converted_files(cache_dir)]
        sources = {file.source_id: file.source for file in files if file.source}
        if any(file.source_id not in sources for file in files):
            snapshots = [snapshot for repo in self.repos.values() for snapshot in repo.snapshots]
            sources |= {found: folder for folder in (*snapshots, *folders) if (found := _source_id(folder))}
        self.conversions = _grouped(files, sources)


def _grouped(files: list[ConvertedFile], sources: dict[str, Path]) -> list[Conversion]:
    groups: dict[tuple[str, str, bool], list[Path]] = defaultdict(list)
    for file in files:
        source = sources.get(file.source_id)
        model = (repo_holding(source) or str(source)) if source else f"{file.source_id}-{file.format}"
        groups[model, file.format, source is not None].append(file.path)
    return [Conversion(model, form, tuple(paths), known) for (model, form, known), paths in sorted(groups.items())]


def _source_id(folder: Path) -> str | None:
    try:
        checkpoint = open_checkpoint(ModelFiles(folder.name, (), folder))
    except (UserError, OSError):
        return None
    return identify(checkpoint) if checkpoint.tensors else None
