"""What every process does around its real work: its name, logging, private folder and ways to exit."""

import contextlib
import ctypes
import logging
import operator
import os
import shutil
import signal
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ktcore import hangup, notify
from ktcore.errors import PermanentError, UserError
from ktcore.flags import FlagParser
from ktcore.link_keys import check_links
from ktcore.packages import check_packages_are_ours
from ktcore.settings import Settings
from ktcore.several import in_own_folder, models_from_supervisor, refuse_clashes
from ktcore.stop_signals import exiting_on

logger = logging.getLogger(__name__)

# Set by `ktserve run`: a pipe that closes when it exits, where its sockets are, and a folder that must not outlive it.
SUPERVISOR_PIPE_VARIABLE = "KTSERVE_SUPERVISOR_PIPE"
SOCKET_DIR_VARIABLE = "KTSERVE_SOCKET_DIR"
TEMPORARY_DIR_VARIABLE = "KTSERVE_TEMPORARY_DIR"
LISTENER_VARIABLE = "KTSERVE_LISTENER"  # the descriptor of a port that `ktserve run` has opened already
LOG_NAME_VARIABLE = "KTSERVE_LOG_NAME"  # with several models, the daemon's name with its model's

MODEL_MARKER = "model-opened"  # in the runtime folder; see ktcore/files/watch.py
ENCODER_LOCK = "encoder.lock"  # there too; see ktcore/encoder_lock.py

# The supervisor's orders. SIGTERM cannot carry them, since a second one means something else than the first.
STOP_SIGNAL = signal.SIGUSR1
DRAIN_SIGNAL = signal.SIGUSR2

# The supervisor tells these apart: after the first two, the user has already been told what is wrong.
EXIT_USER_ERROR = 1
EXIT_PERMANENT_ERROR = os.EX_CONFIG  # the units list it in RestartPreventExitStatus=
EXIT_CRASH = os.EX_SOFTWARE
EXIT_NOT_NEEDED = os.EX_UNAVAILABLE  # kt-encoder's, on a text-only server; its unit counts that as success

_INSTANCE = "--instance"
_ORPHAN_GRACE_SECONDS = 3
_MAX_SOCKET_PATH_BYTES = 107
_SOCKET_KINDS = ("scheduler", "engine", "experts", "encoder", "notify", "loading")
_PR_SET_PDEATHSIG = 1
_CHATTY_LIBRARIES = ("httpx", "httpx2", "httpcore", "httpcore2", "filelock", "gguf")


def run_daemon(
    name: str,
    serve: Callable[[Settings], None],
    *,
    take_share: Callable[[Sequence[Settings], int], Settings] = operator.getitem,
) -> None:
    """Runs `serve` as this process's whole life. SIGTERM and Ctrl-C raise SystemExit(0) inside it.

    `take_share` makes the settings for `serve` from all the server's models and the index of this daemon's.
    """
    with _living(name):
        parser = FlagParser(name)
        parser.add_option(_INSTANCE, metavar="NAME[:WORKER]", help="the section of the settings file to serve")
        models, options = _read_models(parser, reads_api_keys=False)
        section, _, worker = options.get("instance", "").partition(":")
        own = _index_of(section, parser.sections)
        if worker:
            if not (worker.isascii() and worker.isdecimal()):
                raise PermanentError(f"{_INSTANCE} should be like {section} or {section}:0")
            models[own] = models[own].model_copy(update={"worker_index": int(worker)})
        _prepare(models[own])
        serve(take_share(models, own))


def run_for_all_models(name: str, serve: Callable[[Sequence[Settings]], None], *, reads_api_keys: bool = True) -> None:
    """As `run_daemon`, for the gateway and the encoder."""
    with _living(name):
        models, _ = _read_models(FlagParser(name), reads_api_keys)
        models = models_from_supervisor(models[0]) or models
        refuse_clashes(models)
        for settings in models:
            _prepare(settings)
        serve(models)


@contextlib.contextmanager
def _living(name: str) -> Iterator[None]:
    log_name = os.environ.pop(LOG_NAME_VARIABLE, name)
    start_logging(log_name)
    if SUPERVISOR_PIPE_VARIABLE not in os.environ:  # or else the supervisor minds the terminal
        hangup.listen(STOP_SIGNAL)
    stop_signals = (STOP_SIGNAL, DRAIN_SIGNAL, signal.SIGTERM, signal.SIGINT)
    with exiting_on(*stop_signals), reporting_errors(log_name), _bound_to_supervisor():
        name_process(name)
        check_packages_are_ours()
        yield


def _read_models(parser: FlagParser, reads_api_keys: bool) -> tuple[list[Settings], dict[str, Any]]:
    parser.reads_api_keys = reads_api_keys
    models, options = parser.parse_models(sys.argv[1:])
    set_log_level(models[0])
    notify.set_watchdog(models[0].step_timeout)
    if len(models) > max(1, len(parser.sections)):
        raise UserError("only `ktserve run` takes several MODEL words; give each model a [section] of --settings-file")
    if parser.sections:
        prepare_runtime_dir(models[0])
        models = [in_own_folder(*each) for each in zip(models, parser.sections, strict=True)]
    return models, options


def _index_of(section: str, sections: Sequence[str]) -> int:
    if section in sections:
        return sections.index(section)
    if not section and len(sections) <= 1:
        return 0
    problem = f"no section is named [{section}]" if section else "the settings file has several models"
    raise PermanentError(f"{problem}; {_INSTANCE} takes one of its sections: {', '.join(sections) or 'it has none'}")


def _prepare(settings: Settings) -> None:
    check_links(settings)
    prepare_runtime_dir(settings)


def name_process(title: str) -> None:
    """Replaces the command line that `ps` shows."""
    # Without this, setproctitle makes room for long titles by overwriting /proc/PID/environ.
    os.environ["SPT_NOENV"] = "1"
    from setproctitle import setproctitle

    setproctitle(title)


def start_logging(name: str) -> None:
    layout = f"%(asctime)s {name.replace('%', '%%')} %(levelname)s %(message)s"
    logging.basicConfig(format=layout, datefmt="%H:%M:%S", level=logging.INFO)
    for library in _CHATTY_LIBRARIES:
        logging.getLogger(library).setLevel(logging.WARNING)


def set_log_level(settings: Settings) -> None:
    logging.getLogger().setLevel(settings.log_level.upper())


@contextlib.contextmanager
def reporting_errors(name: str) -> Iterator[None]:
    """Exits with one line for a UserError, and with a traceback for anything else, which is our bug."""
    try:
        yield
    except UserError as error:
        # One write, so that lines from several daemons do not interleave.
        sys.stderr.write(f"{name}: error: {' '.join(str(error).splitlines())}\n")
        raise SystemExit(EXIT_PERMANENT_ERROR if isinstance(error, PermanentError) else EXIT_USER_ERROR) from None
    except Exception:
        logger.exception("crashed")
        raise SystemExit(EXIT_CRASH) from None


def prepare_runtime_dir(settings: Settings) -> None:
    """Whoever can enter this folder can talk to the daemons with no key, so it must be ours alone."""
    folder = settings.runtime_dir
    sockets = (settings.scheduler_socket, settings.worker_socket(settings.expert_workers))  # the longest names
    if max(len(os.fsencode(path)) for path in sockets) > _MAX_SOCKET_PATH_BYTES:
        raise UserError(f"{folder} is too long a path for Unix sockets; give a shorter --runtime-dir")
    try:
        _make_private(folder)
    except OSError as error:
        raise UserError(f"cannot use {folder} for sockets: {error.strerror}; give another --runtime-dir") from error


def _make_private(folder: Path) -> None:
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700, parents=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode):
        raise UserError(f"{folder} is a link or a file, not a folder; give another --runtime-dir")
    # The sticky bit marks a shared folder such as /tmp, which root owns but must not close to others.
    if status.st_uid != os.geteuid() or status.st_mode & stat.S_ISVTX:
        raise UserError(f"{folder} is shared or belongs to another user; give another --runtime-dir")
    folder.chmod(0o700)


def remove_sockets(folder: Path, *kinds: str) -> None:
    """With no kinds named, the marker and the lock go too."""
    if not kinds:
        for name in (MODEL_MARKER, ENCODER_LOCK):
            (folder / name).unlink(missing_ok=True)
    # Orphaned daemons all tidy at once, so another may remove the folder while this one lists it.
    with contextlib.suppress(FileNotFoundError):
        for kind in kinds or _SOCKET_KINDS:
            for path in folder.glob(f"{kind}*.sock"):
                path.unlink(missing_ok=True)


@contextlib.contextmanager
def _bound_to_supervisor() -> Iterator[None]:
    """Under `ktserve run`, ends this process when the supervisor is gone, and does its tidying for it."""
    pipe = os.environ.pop(SUPERVISOR_PIPE_VARIABLE, None)
    socket_dir = os.environ.pop(SOCKET_DIR_VARIABLE, None)
    temporary_dir = os.environ.pop(TEMPORARY_DIR_VARIABLE, None)
    orphaned = threading.Event()

    def tidy() -> None:
        if socket_dir and orphaned.is_set():
            remove_sockets(Path(socket_dir))
        if temporary_dir and orphaned.is_set():
            shutil.rmtree(temporary_dir, ignore_errors=True)

    def watch(descriptor: int) -> None:
        os.read(descriptor, 1)
        orphaned.set()
        signal.pthread_kill(main_thread, STOP_SIGNAL)
        # The main thread may be deep in native code, and nobody is left to kill us.
        time.sleep(_ORPHAN_GRACE_SECONDS)
        tidy()
        os._exit(0)

    main_thread = threading.get_ident()
    try:
        if socket_dir:
            # By default systemd signals every process at once, yet open requests need us while they drain.
            # So we only report SIGTERM, and the supervisor stops us when that does no harm.
            signal.signal(signal.SIGTERM, lambda *_: notify.stopping())
        if pipe:
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT.value)  # a stopped process would never notice
            threading.Thread(target=watch, args=(int(pipe),), name="supervisor-watch", daemon=True).start()
        yield
    finally:
        tidy()
