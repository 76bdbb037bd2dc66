import shlex
import subprocess

import pytest

from ktcore.errors import UserError
from ktserve.cli import COMMANDS, _dispatch

# What bash does on Tab: it sets the words, and calls the function that the script registered.
_PRESS_TAB = """
source ./script
read -ra registered < <(complete -p ktserve)
COMP_WORDS=(ktserve "$@") COMP_CWORD=$#
"${registered[-2]}"
echo "${COMPREPLY[@]}"
"""


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_a_commands_flags(capsys, name):
    assert _dispatch(["help", name]) == 0
    assert capsys.readouterr().out.startswith(f"usage: ktserve {'run' if name == 'serve' else name} ")


def test_help_alone_lists_the_commands_and_says_what_sets_the_context(capsys):
    _dispatch(["help"])
    shown = capsys.readouterr().out
    assert [name for name in COMMANDS if f"ktserve {name} " not in shown] == []
    assert "--cache-lens N sets the context" in shown


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve m --port 0", "^--port should be"),
        ("serv m", "is not a command; did you mean `ktserve serve`"),
        ("pln --gguf-path m", "did you mean `ktserve plan`"),
        ("start m", "`ktserve help` lists the commands"),
        ("chats --port 0", "^--port should be"),
        ("name --gguf-path m --port 0", "^--port should be"),
        ("section --settings-file /dev/null --port 0", "^--port should be"),
        ("python -m sglang.launch_server --port 0", "^--port should be"),
    ],
)
def test_the_first_word_is_a_command_a_model_or_a_slip(tmp_path, monkeypatch, line, message):
    (tmp_path / "chats").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        _dispatch(line.split())


def test_bash_completes_commands_flags_values_and_files(tmp_path, capsys):
    _dispatch(["completion", "bash"])
    (tmp_path / "script").write_text(capsys.readouterr().out)
    (tmp_path / "tiny.gguf").touch()
    for line, offered in {
        "pla": "plan",
        "--cache-l": "--cache-lens",
        "plan m --ra": "--ram-limit --ram",
        "run --quantize ''": "q8_0 q4_0",
        "serve --web ti": "tiny.gguf",
        "help be": "bench",
    }.items():
        command = ["bash", "-c", _PRESS_TAB, "bash", *shlex.split(line)]
        assert subprocess.check_output(command, cwd=tmp_path, text=True).strip() == offered


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_get_a_script(capsys, shell):
    _dispatch(["completion", shell])
    assert "cache-lens" in capsys.readouterr().out
