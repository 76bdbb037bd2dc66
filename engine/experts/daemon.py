"""kt-experts: holds one slice of the routed experts, and serves one engine after another."""

import contextlib
import logging
import os
import socket
from collections.abc import Callable
from pathlib import Path

import cpp_ext
from engine.experts import handshake
from engine.experts.filling import FileReader, RingFiller, load_slice
from engine.experts.slicing import slice_experts
from engine.model import Model, fetch_model
from engine.placement.memory_claims import MemoryClaim
from engine.placement.mtp_agreement import MtpAgreement
from engine.placement.numa import WeightBinding
from engine.placement.preflight import open_for_daemon, resolve_settings
from engine.placement.sharing import take_share
from engine.weights.chunk_claims import ChunkClaims
from engine.weights.native import NativeWeights, choose_instruction_set
from engine.weights.progress import LoadProgress
from ktcore import notify, topology
from ktcore.daemon import run_daemon
from ktcore.errors import UserError
from ktcore.files.watch import ModelWatch
from ktcore.loading import report_to
from ktcore.settings import Settings

logger = logging.getLogger(__name__)


def start_device(settings: Settings) -> tuple[cpp_ext.Device, list[int]]:
    """The list has a CPU for each thread. It is empty if they are not pinned."""
    workers, index, threads = settings.expert_workers, settings.worker_index, settings.cpu_infer or 1
    own_threads = len(topology.assign_cpus(topology.usable_nodes(), workers, threads)[index])
    device = cpp_ext.Device(own_threads, choose_instruction_set(settings))
    if not (shares := topology.pinned_cpus(workers, threads)):
        return device, []
    cpus = shares[index]
    device.pin(cpus)
    logger.info("worker %d is pinned to CPUs %s", index, ",".join(map(str, sorted(cpus))))
    return device, cpus


class Worker:
    """Owns a thread pool and its slice of each layer's routed experts. It keeps both when an engine dies."""

    def __init__(self, settings: Settings, model: Model, on_loaded: Callable[[], None] = lambda: None) -> None:
        self._index, self._count = settings.worker_index, settings.expert_workers
        self._model = model
        self._terms = handshake.terms_for(model, settings)
        plain = model.without_mtp_layer()
        self._terms_without_mtp = handshake.terms_for(plain if plain.description.expert_layers else model, settings)
        self._device, cpus = start_device(settings)
        binding = WeightBinding(self._device, cpus)
        whole = {layer: model.gated_weights(layer, "_exps") for layer in self._terms.layers}
        slices = {i: slice_experts(each, self._index, self._count) for i, each in whole.items()}
        total = sum(part.nbytes for parts in slices.values() for part in parts)
        with LoadProgress(f"loading slice {self._index + 1} of {self._count}", total) as progress:

            def advance(nbytes: int) -> None:
                progress.advance(nbytes)
                binding.check_room()
                on_loaded()

            self._weights = NativeWeights(self._device, advance)
            from_file = settings.mmap != "none"
            with self._weights.deferring(ChunkClaims(settings.runtime_dir, self._index, self._count)):
                loaded = {
                    i: [load_slice(self._weights, part, from_file=from_file) for part in parts]
                    for i, parts in slices.items()
                }

        self._layers = {i: [part.layer for part in parts] for i, parts in loaded.items()}
        reader = FileReader(whole, self._index, self._count, (settings.cpu_infer or 1) // self._count, cpus)
        self._filler = RingFiller(self._device, cpus, whole, loaded, reader)

    def serve(self, engine: socket.socket, heartbeat: Callable[[], None] = notify.alive) -> None:
        """Returns when the engine has gone, or was refused."""
        message, descriptors, _, _ = socket.recv_fds(engine, handshake.MAX_MESSAGE_BYTES, 3)
        try:
            terms = self._terms if self._terms_without_mtp.accept(message) is None else self._terms_without_mtp
            capacity = terms.accept(message)
            engine.send(terms.encode(capacity or 0))
            if capacity is None or not descriptors:
                logger.warning("refused an engine with %s", handshake.MISMATCH)
                return
            shape = handshake.channel_shape(self._model, capacity, self._count)
            channel = cpp_ext.Channel(descriptors[0], shape, [engine.fileno()])
            if len(descriptors) == 3:
                self._filler.start(*descriptors[1:])
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        while channel.serve(self._device, self._index, self._layers):
            heartbeat()


def serve(settings: Settings) -> None:
    report_to(settings.loading_socket, f"kt-experts {settings.worker_index}")
    files, path = fetch_model(settings), settings.worker_socket(settings.worker_index)
    with ModelWatch(settings, files) as watch, MtpAgreement(settings, path) as agreement:
        _load_and_serve(settings, open_for_daemon(settings, files, agreement), watch)


def _load_and_serve(settings: Settings, model: Model, watch: ModelWatch) -> None:
    settings = resolve_settings(settings, model)
    if settings.worker_index >= settings.expert_workers:
        raise UserError(
            f"--worker-index {settings.worker_index} must be below --expert-workers, which is {settings.expert_workers}"
        )
    path = settings.worker_socket(settings.worker_index)
    with contextlib.closing(MemoryClaim(path)) as claim:
        worker = Worker(settings, model, claim.publish)
        watch.finish_loading(settings, model.converted_files)
        _serve_engines(worker, path, watch)


def _serve_engines(worker: Worker, path: Path, watch: ModelWatch) -> None:
    def heartbeat() -> None:
        notify.alive()
        watch.check()

    with handshake.open_socket() as listener:
        path.unlink(missing_ok=True)
        listener.bind(str(path))
        listener.listen()
        listener.settimeout(notify.HEARTBEAT_SECONDS)
        notify.ready()
        try:
            while True:
                heartbeat()
                with contextlib.suppress(TimeoutError, ConnectionError), listener.accept()[0] as engine:
                    watch.check()  # the handshake would not notice a change in a few weights
                    worker.serve(engine, heartbeat)
        finally:
            path.unlink(missing_ok=True)


def main() -> None:
    run_daemon("kt-experts", serve, take_share=take_share)


if __name__ == "__main__":
    main()
