"""Keeps a model's entry in the table in step with the model's files."""

import contextlib
import logging
import threading
import time
from concurrent.futures import Future

from gateway.generation.model import ServedModel, load_model
from gateway.generation.model_table import ModelEntry
from gateway.link.scheduler_client import SchedulerClient
from gateway.observability.metrics import Metrics
from ktcore.files.locate import ModelFiles, locate_model, wait_for_model, with_local_paths
from ktcore.files.watch import ModelWatch
from ktcore.settings import Settings

logger = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 30.0

_Opened = tuple[ServedModel, ModelWatch]


class ModelKeeper(contextlib.ExitStack):
    """Owns one entry and the watch on its files. This one is for a lone model, whose gateway restarts to reload it."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self._watch: ModelWatch | None = None
        self.entry = self._first_entry()

    def connect(self) -> None:
        self.entry.scheduler.connect()

    def check(self) -> Exception | None:
        """For each heartbeat. Returns why the gateway must exit, if it must."""
        scheduler = self.entry.scheduler
        has_refused, scheduler.has_refused_engine = scheduler.has_refused_engine, False
        assert self._watch is not None
        return scheduler.fault or self._watch.find_other_model(is_suspected=has_refused)

    def _first_entry(self) -> ModelEntry:
        model, watch = _open(self._settings, wait_for_model(self._settings))
        self._watch, metrics = self.enter_context(watch), Metrics(model.name)
        return ModelEntry(model.name, model, SchedulerClient(self._settings, model.id, metrics), metrics)


class ReloadingKeeper(ModelKeeper):
    """For one of several models. A restart would cut the others' replies, so this model alone is read again.

    The entry has a model exactly while there is a watch. Without one, a reload is running or is due at `_retry_at`.
    """

    def __init__(self, settings: Settings) -> None:
        self._reload: Future[_Opened] | None = None
        self._retry_at, self._retry_seconds = 0.0, _FIRST_RETRY_SECONDS
        super().__init__(settings)

    def connect(self) -> None:
        if self.entry.model is not None:
            super().connect()

    def check(self) -> None:
        if self.entry.model is not None:
            if cause := super().check():
                self._drop(cause)
            elif self.entry.scheduler.serving:
                self._retry_seconds = _FIRST_RETRY_SECONDS
        elif self._reload is None:
            if time.monotonic() >= self._retry_at:
                self._start_reload()
        elif self._reload.done() and not self.entry.scheduler.is_draining:
            self._finish_reload(self._reload)

    def _first_entry(self) -> ModelEntry:
        settings, name = self._settings, self._settings.model_name
        assert name is not None
        metrics = Metrics(name)
        self.entry = ModelEntry(name, None, SchedulerClient(settings, "", metrics), metrics)
        with contextlib.suppress(Exception):  # the first reload waits for a download, or logs the fault
            self._adopt(*_open(settings, locate_model(settings, weights=False, mtp=False)))
        return self.entry

    def _adopt(self, model: ServedModel, watch: ModelWatch) -> None:
        self._watch = self.enter_context(watch)
        self.entry.model, self.entry.scheduler = model, SchedulerClient(self._settings, model.id, self.entry.metrics)

    def _drop(self, cause: BaseException) -> None:
        logger.error("%s is not served until the gateway has read it again: %s", self.entry.name, cause)
        reason = "it is being loaded again" if self._watch else "the gateway cannot read its files"
        self.entry.scheduler.give_up(reason)
        self.close()
        self.entry.model = self._watch = None
        self._retry_at = time.monotonic() + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)

    def _start_reload(self) -> None:
        reload = self._reload = Future()

        def read() -> None:
            try:
                reload.set_result(_open(self._settings, wait_for_model(self._settings)))
            except Exception as error:
                reload.set_exception(error)

        # A pool's thread would hold up the exit for as long as it waits for a download.
        threading.Thread(target=read, name="reload", daemon=True).start()

    def _finish_reload(self, reload: Future[_Opened]) -> None:
        self._reload = None
        if error := reload.exception():
            self._drop(error)
        else:
            self._adopt(*reload.result())
            self.connect()


def _open(settings: Settings, files: ModelFiles) -> _Opened:
    with contextlib.ExitStack() as stack:
        watch = stack.enter_context(ModelWatch(settings, files))
        model = load_model(with_local_paths(settings, files))
        stack.pop_all()
    return model, watch
