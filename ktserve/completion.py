"""`ktserve completion SHELL`: a script that completes commands and flags. It never runs ktserve, so Tab is instant."""

import argparse
from collections.abc import Mapping
from typing import Any

import shtab

_PATH_PLACEHOLDERS = ("PATH", "FILE", "DIR", "MODEL")
_MODEL_FLAGS = ("--model", "--gguf-path", "--model-path")
_SWITCH_PLACEHOLDER = "[true|false]"
# shtab offers only commands for the first word, which may be MODEL too.
_ENDINGS = {"bash": "\ncompopt -o default ktserve\n"}


def completion_script(shell: str, commands: Mapping[str, tuple[str, argparse.ArgumentParser]]) -> str:
    """`commands` has each one's summary and parser. shtab reads one tree of parsers, so this builds one from them."""
    root = argparse.ArgumentParser("ktserve")
    root.add_argument("--version", action="store_true", help="print the version")
    for action in commands["run"][1]._actions:
        if action.option_strings:
            _copy(action, root)
    branches = root.add_subparsers()
    for name, (summary, parser) in commands.items():
        branch = branches.add_parser(name, help=summary)
        for action in parser._actions:
            _copy(action, branch)
    return shtab.complete(root, shell) + _ENDINGS.get(shell, "")


def _copy(action: argparse.Action, parser: argparse.ArgumentParser) -> None:
    """Settings are checked by pydantic, so their choices and paths show only in the placeholders."""
    if "--help" in action.option_strings:
        return
    names, placeholder = action.option_strings or [action.dest], str(action.metavar)
    if action.nargs == 0 or placeholder == _SWITCH_PLACEHOLDER:
        parser.add_argument(*names, action="store_true", help=action.help)
        return
    choices = action.choices or (placeholder.split("|") if "|" in placeholder else None)
    copy: Any = parser.add_argument(*names, nargs=action.nargs, choices=choices, help=action.help)
    if placeholder in _PATH_PLACEHOLDERS or names[0] in _MODEL_FLAGS:
        copy.complete = shtab.FILE
