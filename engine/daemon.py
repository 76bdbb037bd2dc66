"""kt-engine: carries messages between the scheduler, the step runner and the cache tiers."""

import contextlib
import gc
import os
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import replace

import zmq

from cpp_ext import WorkerLost
from engine.backends.interface import AsyncBackend
from engine.model import fetch_model
from engine.placement.capacity import page_size_for
from engine.placement.sharing import take_share
from engine.sampling.guide import Guides
from engine.speculation.drafters import MAX_DRAFT, MAX_MTP_DRAFT
from engine.startup.cache_tiers import open_snapshots, open_tiers
from engine.startup.loading import LoadedModel, loading
from engine.step.overlap import OverlappedRunner
from engine.step.pools import PagedMemory, describe_groups
from engine.step.runner import StepRunner
from ktcore import notify
from ktcore.daemon import run_daemon
from ktcore.errors import UserError
from ktcore.files.gguf_header import read_gguf_header
from ktcore.files.identity import model_id
from ktcore.files.locate import ModelFiles
from ktcore.files.watch import ModelWatch
from ktcore.link import Listener, PeerJoined
from ktcore.loading import report_to
from ktcore.messages import EngineReady, Fetched, ImageRows, Message, PlacementReport, Step, StepResult
from ktcore.settings import Settings
from ktcore.vocabulary.load import load_vocabulary
from ktcore.vocabulary.vocabulary import Vocabulary
from kvpool.page_copies import PageCopies
from kvpool.snapshot_store import SnapshotStore
from kvpool.tiers import Tiers

_SECONDS_BETWEEN_PROFILES = 1.0
_FLOAT32_BYTES = 4


class _StepStats:
    """Counts the steps since the last profile was sent."""

    def __init__(self) -> None:
        self.due = time.monotonic() + _SECONDS_BETWEEN_PROFILES
        self.num_steps = self.num_drafted = self.num_accepted = 0
        self.seconds = 0.0

    @property
    def is_due(self) -> bool:
        return self.num_steps > 0 and time.monotonic() >= self.due

    def add(self, outcome: StepResult) -> None:
        self.num_steps += bool(outcome.results)
        self.seconds += outcome.seconds
        if outcome.num_drafted:
            self.num_drafted += outcome.num_drafted
            self.num_accepted += sum(len(result.tokens[1:]) for result in outcome.results)


class _Daemon:
    """Serves the scheduler that joined last, with a runner of its own, and answers its steps and fetches in order.

    Messages wait in an inbox, so that they can be read while a device runs a step.
    """

    def __init__(
        self, loaded: LoadedModel, files: ModelFiles, tiers: Tiers | None, snapshots: SnapshotStore | None
    ) -> None:
        self._loaded = loaded
        self._tiers = tiers
        self._ready = _ready_message(loaded, model_id(files), tiers, snapshots)
        self._snapshots = snapshots
        self._guides = Guides(_read_vocabulary(files), self._ready.vocab_size, self._ready.max_batch_size)
        self._scheduler = b""
        self._runner = self._new_runner()
        self._stats = _StepStats()
        backend = loaded.backend
        self._copies = PageCopies(PagedMemory(backend), backend.capacity.pages, backend.reserve_pages, tiers)
        self._inbox: deque[tuple[bytes, Step | PeerJoined]] = deque()
        self._rows: list[ImageRows] = []  # for the scheduler's next step
        self._poller = zmq.Poller()
        self._workers = [peer.fileno() for peer in loaded.workers.sockets] if loaded.workers else []
        self._fetches: deque[Future[Fetched]] = deque()
        self._fetch_finished = os.eventfd(0, os.EFD_CLOEXEC)
        backend.take_profile()  # the warm-up's

    def run(self, listener: Listener, watch: ModelWatch) -> None:
        for source in (*listener.sockets, self._fetch_finished, *self._workers):
            self._poller.register(source, zmq.POLLIN)
        while True:
            notify.alive()
            watch.check()
            self._receive(listener, 0 if self._inbox else notify.HEARTBEAT_SECONDS)
            if self._inbox:
                peer, message = self._inbox.popleft()
                if isinstance(message, PeerJoined):
                    self._greet(listener, peer)
                elif peer == self._scheduler:
                    self._run_steps(message, listener, watch)
            if self._stats.is_due:
                self._send_profile(listener)

    def _receive(self, listener: Listener, seconds: float) -> None:
        """Fills the inbox, and passes on the fetches that have finished."""
        for source, _ in self._poller.poll(int(1000 * seconds)):
            if source in self._workers:
                raise WorkerLost(f"expert worker {self._workers.index(source)} has died")
            if source == self._fetch_finished:
                os.eventfd_read(self._fetch_finished)
            else:
                for peer, message in listener.receive():
                    self._enqueue(peer, message)
        while self._fetches and self._fetches[0].done():
            listener.send(self._scheduler, self._fetches.popleft().result())

    def _enqueue(self, peer: bytes, message: Message | PeerJoined) -> None:
        if isinstance(message, ImageRows) and peer == self._scheduler:
            self._rows.append(message)
        elif isinstance(message, Step) and peer == self._scheduler and self._rows:
            self._inbox.append((peer, replace(message, rows=self._rows)))
            self._rows = []
        elif isinstance(message, Step | PeerJoined):
            self._inbox.append((peer, message))

    def _run_steps(self, step: Step, listener: Listener, watch: ModelWatch) -> None:
        """Runs this step. On a device, it goes on with those that follow for as long as they only decode."""
        self._start_copies(step)
        runner = self._runner
        if not isinstance(runner, OverlappedRunner):
            self._answer(runner.run(step), listener, watch)
            return
        with runner.abandoning():
            runner.launch(step)
            while True:
                runner.overlap()
                follower = self._prepare_follower(runner, listener)
                outcome = runner.finish()
                if follower:
                    self._start_copies(follower)
                    runner.launch(follower)
                self._answer(outcome, listener, watch)
                if not follower:
                    return
                notify.alive()
                watch.check()

    def _prepare_follower(self, runner: OverlappedRunner, listener: Listener) -> Step | None:
        """Waits for the next step for as long as the device is busy, and prepares it if it can be launched at once.

        Any other step takes long to launch, which would hold back the result of the one in flight. A profile is read
        from an idle device.
        """
        self._receive(listener, 0)
        while not self._inbox and not runner.is_done():
            self._receive(listener, 0)
        if not self._inbox or self._stats.is_due:
            return None
        peer, step = self._inbox[0]
        if peer != self._scheduler or isinstance(step, PeerJoined) or not runner.can_look_ahead(step):
            return None
        self._inbox.popleft()
        if self._tiers:  # a step saves only pages whose own steps have been answered
            while step.saves:
                self._tiers.save(step.saves.pop(0))
        runner.look_ahead(step)
        return step

    def _answer(self, outcome: StepResult, listener: Listener, watch: ModelWatch) -> None:
        self._stats.add(outcome)
        watch.check_mapped()  # no token from weights that changed under the step may leave
        listener.send(self._scheduler, outcome)

    def _new_runner(self) -> StepRunner:
        kind = OverlappedRunner if isinstance(self._loaded.backend, AsyncBackend) else StepRunner
        return kind(self._loaded.backend, self._guides, self._loaded.settings.speculate, self._snapshots)

    def _greet(self, listener: Listener, scheduler: bytes) -> None:
        """A new scheduler takes every page for blank, but inherits the snapshots, to go with the tiers' pages."""
        if self._tiers:
            self._tiers.drain()
        keys = self._snapshots.keys() if self._snapshots else []
        if listener.send(scheduler, replace(self._ready, snapshot_keys=keys)):  # it may have left already
            self._fetches.clear()
            self._rows.clear()
            self._scheduler, self._runner = scheduler, self._new_runner()

    def _start_copies(self, step: Step) -> None:
        for fetch in self._copies.start(step):
            self._fetches.append(fetch)
            fetch.add_done_callback(lambda _: os.eventfd_write(self._fetch_finished, 1))

    def _send_profile(self, listener: Listener) -> None:
        stats, self._stats = self._stats, _StepStats()
        profile = replace(
            self._loaded.backend.take_profile(),
            num_steps=stats.num_steps,
            step_seconds=stats.seconds,
            num_drafted=stats.num_drafted,
            num_accepted=stats.num_accepted,
            tiers=self._tiers.fill() if self._tiers else [],
        )
        listener.send(self._scheduler, profile)
        self._loaded.record(profile)


def _ready_message(
    loaded: LoadedModel, identity: str, tiers: Tiers | None, snapshots: SnapshotStore | None
) -> EngineReady:
    assert loaded.settings.max_batch_size  # resolved
    return EngineReady(
        num_pages=loaded.backend.capacity.pages,
        page_size=page_size_for(loaded.backend.pools),
        context_length=loaded.model.description.context_length,
        vocab_size=loaded.model.description.vocab_size,
        chunk_size=loaded.backend.capacity.scheduled_tokens or loaded.backend.capacity.tokens,
        max_batch_size=loaded.settings.max_batch_size,
        model_id=identity,
        max_draft={"off": 0, "mtp": MAX_MTP_DRAFT}.get(loaded.settings.speculate, MAX_DRAFT),
        has_tiers=tiers is not None,
        has_disk=tiers is not None and tiers.has_disk,
        layout=_report_placement(loaded, tiers),
        groups=describe_groups(loaded.backend),
        num_snapshots=snapshots.num_slots if snapshots else 0,
        num_reserved_pages=loaded.backend.capacity.reserved_pages,
        min_streamed_tokens=loaded.backend.capacity.min_streamed_tokens,
        image_row_bytes=loaded.model.description.image_row_size * _FLOAT32_BYTES,
        needs_whole_spans=loaded.model.description.needs_whole_spans,
    )


def _report_placement(loaded: LoadedModel, tiers: Tiers | None) -> PlacementReport:
    settings, backend = loaded.settings, loaded.backend
    return PlacementReport(
        backend=settings.backend or "",
        threads=settings.cpu_infer or 0,
        expert_workers=settings.expert_workers,
        mmap=settings.mmap or "none",
        pool_tokens=backend.capacity.pages * page_size_for(backend.pools),
        weights={device: dict(roles) for device, roles in backend.weight_bytes.items()},
        tiers=tiers.fill() if tiers else [],
    )


def _read_vocabulary(files: ModelFiles) -> Vocabulary:
    first_shard = files.gguf_shards[0] if files.gguf_shards else None
    return load_vocabulary(first_shard, read_gguf_header(first_shard).metadata if first_shard else {}, files.folder)


def serve(settings: Settings) -> None:
    report_to(settings.loading_socket, "kt-engine")
    files = fetch_model(settings)
    try:
        with (
            ModelWatch(settings, files) as watch,
            loading(settings, files) as loaded,
            contextlib.ExitStack() as cleanup,
        ):
            snapshots = open_snapshots(loaded, files)
            if tiers := open_tiers(loaded, files, snapshots):
                cleanup.callback(tiers.close)
            daemon = _Daemon(loaded, files, tiers, snapshots)
            listener = cleanup.enter_context(contextlib.closing(Listener(settings.engine_address)))
            has_ngrams = any(layer.ngrams for layer in loaded.model.description.layers)
            watch.finish_loading(loaded.settings, loaded.model.converted_files, has_ngrams=has_ngrams)
            gc.freeze()  # a full collection would otherwise walk every tensor in mid-stream
            notify.ready()
            daemon.run(listener, watch)
    except WorkerLost as error:
        raise UserError(str(error)) from error


def main() -> None:
    run_daemon("kt-engine", serve, take_share=take_share)


if __name__ == "__main__":
    main()
