"""The `ktserve` command."""

import argparse
import signal
import sys
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version

from ktcore import notify
from ktcore.daemon import name_process, reporting_errors, set_log_level, start_logging
from ktcore.errors import UserError
from ktcore.files.locate import with_local_paths
from ktcore.flags import FlagParser
from ktcore.hardware import parse_size
from ktcore.link_keys import check_links, write_new_keys
from ktcore.packages import check_packages_are_ours
from ktcore.settings import Settings, absolute_path
from ktcore.stop_signals import exiting_on
from ktserve import endpoint
from ktserve.bench.options import BenchOptions, add_bench_options
from ktserve.chat.options import ChatOptions, add_chat_options
from ktserve.supervisor import daemons_for, supervise

_EXIT_INTERRUPTED = 128 + signal.SIGINT
_MODEL_SOURCES = {"model", "gguf_path", "model_path"}
_OVERVIEW = """\
Serve a model over HTTP. The word `run` may be left out.

other commands, each with its own --help:
  ktserve chat [MODEL]  chat in the terminal, with a model or a running server
  ktserve plan MODEL    show what a model needs, without loading it
  ktserve bench MODEL   measure how fast it runs
  ktserve doctor        check this machine, its GPU and the kernels
  ktserve cache         list or clear what is cached on disk
  ktserve keys FILE     make the keys for daemons that talk over TCP
  ktserve --version     print the version
"""


def main() -> None:
    start_logging("ktserve")
    try:
        with exiting_on(signal.SIGTERM), reporting_errors("ktserve"):
            check_packages_are_ours()
            sys.exit(_dispatch(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(_EXIT_INTERRUPTED)


def _dispatch(arguments: list[str]) -> int:
    if arguments[:1] in (["--version"], ["-V"]):
        print(f"ktserve {version('ktserve')}")
        return 0
    if arguments[:1] == ["keys"]:
        _keys(arguments[1:])
        return 0
    if arguments[:1] == ["plan"]:
        _plan(*parse_plan(arguments[1:]))
        return 0
    if arguments[:1] == ["bench"]:
        _bench(*parse_bench(arguments[1:]))
        return 0
    if arguments[:1] == ["chat"]:
        return _chat(*parse_chat(arguments[1:]))
    if arguments[:1] == ["doctor"]:
        from ktserve.doctor import run_doctor

        return run_doctor(arguments[1:])
    if arguments[:1] == ["cache"]:
        from ktserve.cache import run_cache

        return run_cache(arguments[1:])
    return _run(parse_run(arguments[1:] if arguments[:1] == ["run"] else arguments))


def parse_run(arguments: Sequence[str]) -> Settings:
    parser = FlagParser(
        "ktserve run",
        description=_OVERVIEW,
        epilog="Flags take dashes or underscores, and each is also a variable:\n--cache-lens is KT_CACHE_LENS.",
    )
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    return parser.parse(arguments)[0]


def parse_plan(arguments: Sequence[str]) -> tuple[Settings, list[int] | None, int | None]:
    """The settings, and the bytes on each card and in RAM, where they are not to be this machine's."""
    parser = FlagParser("ktserve plan", description="Show what goes where and what fits, from a model's headers alone.")
    parser.add_option("--gpus", type=_card_sizes, metavar="SIZE,...", help="plan for these cards: 24GB,24GB or none")
    parser.add_option("--ram", type=parse_size, metavar="SIZE", help="plan for this much RAM, such as 512GB")
    settings, machine = parser.parse(arguments)
    return settings, machine.get("gpus"), machine.get("ram")


def parse_bench(arguments: Sequence[str]) -> tuple[Settings, BenchOptions]:
    parser = FlagParser("ktserve bench", description="Measure MODEL on a server of its own, or the server at --url.")
    add_bench_options(parser)
    settings, given = parser.parse(arguments)
    options = BenchOptions(**given)
    _refuse_model_beside_url(parser, options.url)
    if not options.url and not any(getattr(settings, name) for name in _MODEL_SOURCES):
        raise UserError("give a MODEL to start, or the --url of a running server")
    return settings, options


def parse_chat(arguments: Sequence[str]) -> tuple[Settings, ChatOptions]:
    description = "Chat with MODEL on a server of its own, or else with the server at --url, or at --host and --port."
    parser = FlagParser("ktserve chat", description=description)
    add_chat_options(parser)
    settings, given = parser.parse(arguments)
    _refuse_model_beside_url(parser, given.get("url"))
    if not _MODEL_SOURCES & parser.flagged_settings:
        given.setdefault("url", endpoint.base_url(settings))
    return settings, ChatOptions(**given)


def _refuse_model_beside_url(parser: FlagParser, url: str | None) -> None:
    # A variable or file that is meant for `ktserve run` does not stand in the way of using that server.
    if url and _MODEL_SOURCES & parser.flagged_settings:
        raise UserError("give MODEL or --url, not both; --model-name chooses among a server's models")


def _card_sizes(text: str) -> list[int]:
    return [] if text.lower() in ("none", "0") else [parse_size(size) for size in text.split(",")]


def _run(settings: Settings) -> int:
    set_log_level(settings)
    _hide_key(settings, "ktserve run")
    endpoint.check_can_listen(settings)
    check_links(settings)
    notify.status("finding the model")

    from engine.model import fetch_model  # late, so that a mistake above is reported at once
    from engine.placement.preflight import preflight

    files = fetch_model(settings)
    planned = preflight(with_local_paths(settings, files), files)
    if planned.web:
        print(f"Watch it load at {endpoint.page_url(planned)}#live", flush=True)
    return supervise(
        daemons_for(planned), planned, partial(endpoint.is_healthy, planned), endpoint.ready_message(planned)
    )


def _keys(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("ktserve keys", description="Make the keys for daemons that talk over TCP.")
    parser.add_argument("file", type=absolute_path, metavar="FILE", help="a new file, which only you can read")
    path = parser.parse_args(arguments).file
    write_new_keys(path)
    print(f"Wrote {path}. Copy it to each of the server's machines, and name it with --link-key-file.")


def _hide_key(settings: Settings, title: str) -> None:
    if settings.api_key:
        name_process(title)  # the key may be on our command line, which every user can read


def _bench(settings: Settings, options: BenchOptions) -> None:
    from ktserve.bench.command import run_bench

    set_log_level(settings)
    _hide_key(settings, "ktserve bench")
    run_bench(settings, options)


def _chat(settings: Settings, options: ChatOptions) -> int:
    from ktserve.chat.command import run_chat

    set_log_level(settings)
    _hide_key(settings, "ktserve chat")
    return run_chat(settings, options)


def _plan(settings: Settings, gpus: list[int] | None, ram: int | None) -> None:
    from ktserve.plan import show_plan

    set_log_level(settings)
    show_plan(settings, gpus, ram)
