"""The `ktserve` command."""

import argparse
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pkgutil import resolve_name
from typing import Any

from ktcore import hangup, notify
from ktcore.daemon import STOP_SIGNAL, name_process, reporting_errors, set_log_level, start_logging
from ktcore.errors import UserError
from ktcore.flags import FlagParser
from ktcore.foreign_flags.translation import count_launcher_words, warn_of_foreign_variables
from ktcore.hardware import parse_size
from ktcore.link_keys import check_links, write_new_keys
from ktcore.packages import check_packages_are_ours
from ktcore.settings import Settings, absolute_path
from ktcore.spelling import intended
from ktcore.stop_signals import exiting_on
from ktserve import endpoint
from ktserve.bench.options import BenchOptions, add_bench_options
from ktserve.chat.options import ChatOptions, add_chat_options
from ktserve.early_page import showing_progress
from ktserve.supervisor import daemons_for_models, supervise

_EXIT_INTERRUPTED = 128 + signal.SIGINT
_MODEL_SOURCES = {"model", "gguf_path", "model_path"}
# With these, MODEL need not be a path: the weights are named elsewhere, or it names a section of the file.
_FREES_MODEL_WORD = re.compile(r"(--|KT_)(gguf[-_]path|settings[-_]file)", re.IGNORECASE)
_SEVERAL_MODELS_USAGE = "%(prog)s [MODEL...] [flags]"
_FIRST_FLAGS = """\
--cache-lens N sets the context (-c or --ctx-size in llama-server).
The flags of KTransformers and llama-server are taken too; docs/moving.md lists them."""


@dataclass(frozen=True)
class Command:
    """A line of COMMANDS. Help and completion read its flags from `parser`; `run` gets the words after its name."""

    operands: str
    summary: str
    parser: Callable[[], argparse.ArgumentParser]
    run: Callable[[list[str]], int | None]


def main() -> None:
    start_logging("ktserve")
    try:
        with exiting_on(signal.SIGTERM, STOP_SIGNAL), reporting_errors("ktserve"):
            check_packages_are_ours()
            sys.exit(_dispatch(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(_EXIT_INTERRUPTED)


def _dispatch(arguments: list[str]) -> int:
    if arguments[:1] in (["--version"], ["-V"]):
        print(f"ktserve {version('ktserve')}")
        return 0
    if arguments and arguments[0] in COMMANDS:
        return COMMANDS[arguments[0]].run(arguments[1:]) or 0
    _refuse_mistyped_command(arguments)
    return _run(arguments)


def _refuse_mistyped_command(arguments: list[str]) -> None:
    """`run` may be left out, so any other first word is MODEL. A plain word is seldom that, unless it is a path."""
    word = arguments[0] if arguments else ""
    if not re.fullmatch(r"[A-Za-z][A-Za-z-]*", word) or os.path.lexists(word) or count_launcher_words(arguments):
        return
    meant = intended(word, [*COMMANDS, "--version"])
    if meant or not any(map(_FREES_MODEL_WORD.match, [*arguments, *os.environ])):
        advice = f"did you mean `ktserve {meant}`?" if meant else "`ktserve help` lists the commands"
        raise UserError(f"{word} does not exist as a model, and is not a command; {advice}")


def _overview() -> str:
    lines = {f"{name} {command.operands}": command.summary for name, command in COMMANDS.items() if name != "run"}
    lines["--version"] = "print the version"
    width = max(map(len, lines))
    listing = "".join(f"  ktserve {usage:{width}}  {summary}\n" for usage, summary in lines.items())
    purpose = "Serve a model over HTTP, or several on one port: ktserve run BIG SMALL. The word `run` may be left out."
    return f"{purpose}\n{_FIRST_FLAGS}\n\nother commands, each with its own --help:\n{listing}"


def _run_parser() -> FlagParser:
    parser = FlagParser(
        "ktserve run",
        description=_overview(),
        epilog="Flags take dashes or underscores, and each is also a variable:\n--cache-lens is KT_CACHE_LENS.",
    )
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.usage = _SEVERAL_MODELS_USAGE
    return parser


def parse_run(arguments: Sequence[str]) -> Settings:
    return _run_parser().parse(arguments)[0]


def _plan_parser() -> FlagParser:
    parser = FlagParser("ktserve plan", description="Show what goes where and what fits, from a model's headers alone.")
    parser.usage = _SEVERAL_MODELS_USAGE
    parser.add_option("--gpus", type=_card_sizes, metavar="SIZE,...", help="plan for these cards: 24GB,24GB or none")
    parser.add_option("--ram", type=parse_size, metavar="SIZE", help="plan for this much RAM, such as 512GB")
    return parser


def parse_plan(arguments: Sequence[str]) -> tuple[Settings, list[int] | None, int | None]:
    """The settings, and the bytes on each card and in RAM, where they are not to be this machine's."""
    settings, machine = _plan_parser().parse(arguments)
    return settings, machine.get("gpus"), machine.get("ram")


def _bench_parser() -> FlagParser:
    parser = FlagParser("ktserve bench", description="Measure MODEL on a server of its own, or the server at --url.")
    add_bench_options(parser)
    return parser


def parse_bench(arguments: Sequence[str]) -> tuple[Settings, BenchOptions]:
    parser = _bench_parser()
    settings, given = parser.parse(arguments)
    options = BenchOptions(**given)
    _refuse_model_beside_url(parser, options.url)
    if not options.url and not any(getattr(settings, name) for name in _MODEL_SOURCES):
        raise UserError("give a MODEL to start, or the --url of a running server")
    return settings, options


def _chat_parser() -> FlagParser:
    description = "Chat with MODEL on a server of its own, or else with the server at --url, or at --host and --port."
    parser = FlagParser("ktserve chat", description=description)
    add_chat_options(parser)
    return parser


def parse_chat(arguments: Sequence[str]) -> tuple[Settings, ChatOptions]:
    parser = _chat_parser()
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


def _run(arguments: list[str]) -> int:
    warn_of_foreign_variables()
    hangup.listen(STOP_SIGNAL)
    models, _ = _run_parser().parse_models(arguments)
    settings = models[0]  # what is set for the whole server is the same in each
    set_log_level(settings)
    _hide_key(settings, "ktserve run")
    endpoint.check_can_listen(settings)
    for each in models:
        check_links(each)
    notify.status("finding the model")

    from ktserve.launch import prepare_models  # late, so that a mistake above is reported at once

    with showing_progress(settings) as listener:
        first, *others = planned = prepare_models(models)
    *daemons, gateway = daemons_for_models(planned)
    daemons.append(replace(gateway, listener=listener))
    greeting = endpoint.ready_message(first, others)
    return supervise(daemons, first, partial(endpoint.is_healthy, first), greeting)


def _keys_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ktserve keys", description="Make the keys for daemons that talk over TCP.")
    parser.add_argument("file", type=absolute_path, metavar="FILE", help="a new file, which only you can read")
    return parser


def _keys(arguments: list[str]) -> None:
    path = _keys_parser().parse_args(arguments).file
    write_new_keys(path)
    print(f"Wrote {path}. Copy it to each of the server's machines, and name it with --link-key-file.")


def _hide_key(settings: Settings, title: str) -> None:
    if settings.api_key:
        name_process(title)  # the key may be on our command line, which every user can read


def _bench(arguments: list[str]) -> None:
    settings, options = parse_bench(arguments)

    from ktserve.bench.command import run_bench

    set_log_level(settings)
    _hide_key(settings, "ktserve bench")
    run_bench(settings, options)


def _chat(arguments: list[str]) -> int:
    settings, options = parse_chat(arguments)

    from ktserve.chat.command import run_chat

    set_log_level(settings)
    _hide_key(settings, "ktserve chat")
    return run_chat(settings, options)


def _plan(arguments: list[str]) -> None:
    models, machine = _plan_parser().parse_models(arguments)

    from ktserve.plan import show_plans

    set_log_level(models[0])
    show_plans(models, machine.get("gpus"), machine.get("ram"))


def _help_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ktserve help", description="Show the commands, or one command's flags.")
    parser.add_argument("command", nargs="?", choices=list(COMMANDS), default="run", metavar="COMMAND")
    return parser


def _help(arguments: list[str]) -> None:
    COMMANDS[_help_parser().parse_args(arguments).command].parser().print_help()


def _completion_parser() -> argparse.ArgumentParser:
    description = "Print a script for shell completion. docs/settings.md says where to save it."
    parser = argparse.ArgumentParser("ktserve completion", description=description)
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))
    return parser


def _completion(arguments: list[str]) -> None:
    from ktserve.completion import completion_script

    shell = _completion_parser().parse_args(arguments).shell
    print(completion_script(shell, {name: (command.summary, command.parser()) for name, command in COMMANDS.items()}))


def _late(name: str) -> Callable[..., Any]:
    """The function at `module:name`, imported when it is called, so that no command waits for another's imports."""
    return lambda *arguments: resolve_name(name)(*arguments)


def _models_command(name: str, operands: str, summary: str) -> Command:
    module = "ktserve.models.commands"
    return Command(operands, summary, _late(f"{module}:{name}_parser"), _late(f"{module}:run_{name}"))


COMMANDS = {
    "run": Command("MODEL...", "serve one or more models over HTTP", _run_parser, _run),
    "serve": Command("MODEL...", "the same as run", _run_parser, _run),
    "chat": Command("[MODEL]", "chat in the terminal, with a model or a running server", _chat_parser, _chat),
    "plan": Command("MODEL...", "show what the models need, without loading them", _plan_parser, _plan),
    "bench": Command("MODEL", "measure how fast it runs", _bench_parser, _bench),
    "list": _models_command("list", "", "show the downloads and --quantize results on this machine"),
    "pull": _models_command("pull", "MODEL...", "download models, without starting them"),
    "rm": _models_command("rm", "MODEL...", "remove downloads and --quantize results"),
    "doctor": Command(
        "",
        "check this machine, its GPU and the kernels",
        _late("ktserve.doctor:doctor_parser"),
        _late("ktserve.doctor:run_doctor"),
    ),
    "cache": Command(
        "",
        "list or clear what is cached on disk",
        _late("ktserve.cache:cache_parser"),
        _late("ktserve.cache:run_cache"),
    ),
    "keys": Command("FILE", "make the keys for daemons that talk over TCP", _keys_parser, _keys),
    "completion": Command("SHELL", "print a completion script for bash, zsh or fish", _completion_parser, _completion),
    "help": Command("[COMMAND]", "show this, or a command's flags", _help_parser, _help),
}
