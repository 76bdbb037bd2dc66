"""Joins the parts: finds or starts a server, and holds a session with it or asks it one question."""

import contextlib
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator

from ktcore.errors import UserError
from ktcore.files.locate import with_local_paths
from ktcore.settings import Settings
from ktserve.chat.conversation import Conversation, Reply
from ktserve.chat.display import Display
from ktserve.chat.options import ChatOptions
from ktserve.chat.session import Session
from ktserve.chat.text import printable, read_file, read_message
from ktserve.private_server import on_loopback, running_server


def run_chat(settings: Settings, options: ChatOptions) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the locale may lack a character
    message = _first_message(options)  # before a load that may take minutes
    try:
        with contextlib.nullcontext(options.url) if options.url else _own_server(settings) as url:
            conversation, display = Conversation(url, settings, options.system), Display()
            if sys.stdin.isatty():
                history_file = settings.state_dir / "chat-history" if settings.store else None
                Session(conversation, display, history_file).run(message)
            else:
                reply = Reply()
                display.show(conversation.ask(message, reply, 0))
                display.note(reply.figures())
    except UserError as error:
        raise UserError(printable(str(error))) from error  # it may quote the server
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would flush it again at exit
        return 128 + signal.SIGPIPE
    return 0


def _first_message(options: ChatOptions) -> str:
    parts = [read_file(options.prompt_file)] if options.prompt_file else []
    if not sys.stdin.isatty():
        if (piped := read_message(sys.stdin.buffer, "standard input")).strip():
            parts.append(piped)
        if not parts:
            raise UserError("standard input is empty; pipe a message in, or run this at a terminal")
    return "\n\n".join(parts)


@contextlib.contextmanager
def _own_server(settings: Settings) -> Iterator[str]:
    from engine.model import fetch_model  # late, since a chat at --url needs no engine
    from engine.placement.preflight import preflight

    files = fetch_model(settings)
    planned = on_loopback(preflight(with_local_paths(settings, files), files))
    is_quiet = threading.Event()
    read_end, write_end = os.pipe()
    relay = threading.Thread(target=_relay_log, args=(read_end, is_quiet), daemon=True)
    relay.start()
    try:
        with running_server(planned, write_end) as url:
            if "log_level" not in settings.model_fields_set:
                is_quiet.set()
            yield url
    finally:
        os.close(write_end)
        relay.join(timeout=1)  # its last line may say why the server stopped


def _relay_log(descriptor: int, is_quiet: threading.Event) -> None:
    """Progress is welcome while the model loads. After that, a line for each request would litter the chat."""
    with open(descriptor, errors="replace") as log:
        for line in log:
            if not (is_quiet.is_set() and line.split()[2:3] == ["INFO"]):
                sys.stderr.write(printable(line))
