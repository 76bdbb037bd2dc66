"""`ktserve cache`: shows or clears the disk cache."""

import argparse
import contextlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from ktcore.errors import UserError
from ktcore.flags import FlagParser
from ktcore.settings import absolute_path
from ktcore.sizes import describe_size
from kvpool.folder import CacheFolder, Entry


def cache_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "ktserve cache", description="Show or clear the disk cache, even while it is in use."
    )
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    parser.add_argument("--disk-cache", "--disk_cache", metavar="DIR", help="as for `ktserve run`; or KT_DISK_CACHE")
    return parser


def run_cache(arguments: Sequence[str]) -> int:
    given, rest = cache_parser().parse_known_args(arguments)
    parent = absolute_path(given.disk_cache) if given.disk_cache else keyless_parser("cache").parse(rest)[0].disk_cache
    if parent is None:
        raise UserError("name the cache's folder with --disk-cache DIR")
    with explaining_os_errors(f"{given.action} the cache in {parent}"):
        print(_clear(parent) if given.action == "clear" else _show(parent))
    return 0


def keyless_parser(command: str, description: str = "") -> FlagParser:
    """For a command that looks after what a server keeps on disk, and so must find it as the server does."""
    parser = FlagParser(f"ktserve {command}", description=description)
    parser.reads_api_keys = False
    return parser


@contextlib.contextmanager
def explaining_os_errors(task: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = f" ({error.filename})" if error.filename and str(error.filename) not in task else ""
        raise UserError(f"cannot {task}: {error.strerror}{place}") from error


def _show(parent: Path) -> str:
    folder = CacheFolder(parent)
    if not (entries := folder.entries()):
        return f"{folder.path}: no pages"
    oldest, newest = (time.strftime("%F %T", time.localtime(pick(entries).used_ns / 1e9)) for pick in (min, max))
    return f"{folder.path}: {_describe(entries)}, last used between {oldest} and {newest}"


def _clear(parent: Path) -> str:
    folder = CacheFolder(parent)
    return f"{folder.path}: removed {_describe(folder.clear() if folder.path.exists() else [])}"


def _describe(entries: list[Entry]) -> str:
    return f"{len(entries)} pages, {describe_size(sum(entry.size for entry in entries))}"
