"""The command lines of `list`, `pull` and `rm`, and what they print."""

import argparse
import logging
import time
from collections.abc import Sequence

from ktcore.daemon import set_log_level
from ktcore.encoder_models import text_encoder_weights
from ktcore.errors import UserError
from ktcore.files.hub_downloads import Download
from ktcore.files.identity import weight_files
from ktcore.files.text_encoders import locate_text_encoder, text_encoder_kind
from ktcore.flags import FlagParser
from ktcore.settings import Settings, absolute_path
from ktcore.sizes import describe_size
from ktserve.cache import explaining_os_errors, keyless_parser
from ktserve.models.inventory import Conversion, Inventory
from ktserve.models.removal import Removal

logger = logging.getLogger(__name__)


def list_parser() -> argparse.ArgumentParser:
    return _parser("list", "Show the downloads and --quantize results on this machine, by the names that `run` takes.")


def pull_parser() -> FlagParser:
    description = "Download MODEL, and convert it if --quantize is given, as `run` would with the same flags."
    return keyless_parser("pull", description)


def rm_parser() -> argparse.ArgumentParser:
    parser = _parser("rm", "Remove downloads and --quantize results. Your own files and folders are never removed.")
    parser.add_argument("models", nargs="+", metavar="MODEL", help="a name that `ktserve list` shows")
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument(
        "--quantize", action="append", type=str.lower, choices=("q8_0", "q4_0"), help="remove only this conversion"
    )
    scope.add_argument("--all", action="store_true", help="remove every download and conversion of MODEL")
    return parser


def run_list(arguments: Sequence[str]) -> None:
    given = list_parser().parse_args(arguments)
    with explaining_os_errors("list the models"):
        inventory = _inventory("list", given, [])
        kept: list[Download | Conversion] = [each for repo in inventory.repos.values() for each in repo.downloads]
        kept += inventory.conversions
        rows = sorted(_row(str(each.name), each.size, each.modified, each.is_complete) for each in kept)
    for fault in inventory.faults:
        logger.warning("a model in the cache is left out: %s", fault)
    print(_table(rows) if rows else "No models yet; `ktserve pull org/repo:QUANT` downloads one.")


def run_pull(arguments: Sequence[str]) -> None:
    for settings in pull_parser().parse_models(arguments)[0]:
        set_log_level(settings)
        _pull(settings)


def _pull(settings: Settings) -> None:
    from engine.model import fetch_model, open_model  # late, so that a mistake in the flags is reported at once

    if text_encoder_kind(settings):
        files, model = locate_text_encoder(settings), None
        paths = text_encoder_weights(files)
    else:
        files = fetch_model(settings)
        paths, model = weight_files(files), open_model(settings, files)
    print(f"{files.name}: {describe_size(sum(path.stat().st_size for path in paths))} in {paths[0].parent}")
    for cache in filter(None, (model.quantize_cache, model.mtp_quantize_cache) if model else ()):
        if cache.ensure():
            print(f"as {settings.quantize}: {describe_size(cache.path.stat().st_size)} in {cache.path}")


def run_rm(arguments: Sequence[str]) -> None:
    given = rm_parser().parse_intermixed_args(arguments)
    names = [name.strip() for name in given.models]
    quantize, *other_formats = set(given.quantize or [None])
    if other_formats:
        raise UserError("--quantize applies to every MODEL, so nothing was removed; give one format to a command")
    with explaining_os_errors(f"remove {', '.join(names)}"):
        removal = Removal(_inventory("rm", given, names))
        for name in names:
            removal.add(name, quantize, given.all)
        for line in removal.run():
            print(line, flush=True)


def _parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"ktserve {command}", description=description, allow_abbrev=False)
    parser.add_argument("--cache-dir", "--cache_dir", metavar="DIR", help="as for `ktserve run`; or KT_CACHE_DIR")
    parser.add_argument("--settings-file", "--settings_file", metavar="FILE", help="for its cache-dir and HF_HOME")
    return parser


def _inventory(command: str, given: argparse.Namespace, names: list[str]) -> Inventory:
    flags = {"--cache-dir": given.cache_dir, "--settings-file": given.settings_file}
    arguments = [f"{flag}={value}" for flag, value in flags.items() if value]
    cache_dirs = {settings.cache_dir.resolve() for settings in keyless_parser(command).parse_models(arguments)[0]}
    return Inventory(cache_dirs, [path.resolve() for path in map(absolute_path, names) if path.is_dir()])


def _row(name: str, size: int, modified: float, is_complete: bool) -> tuple[str, str, str]:
    when = time.strftime("%F %H:%M", time.localtime(modified))
    return name, describe_size(size), when if is_complete else f"{when}  incomplete"


def _table(rows: list[tuple[str, str, str]]) -> str:
    width = max(len(name) for name, _, _ in rows)
    return "\n".join(f"{name:{width}}  {size:>9}  {when}" for name, size, when in [("NAME", "SIZE", "MODIFIED"), *rows])
