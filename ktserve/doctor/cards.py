"""The checks that the cuda backend makes before it serves, on each card."""

import os
import re
import shutil
import time
from functools import partial

import torch

from engine.backends.cuda import driver
from engine.backends.cuda.choice import CardProperties, KernelSelector, require_code_for, require_cuda_build
from engine.backends.cuda.probe import DriverProbe
from engine.backends.cuda.self_check import Shapes, select_kernels
from engine.backends.cuda.self_check.samples import SAMPLES, random_model, start_sample
from engine.model import Model, fetch_model, open_model
from engine.placement.working_memory import bucket_sizes
from ktcore import hardware
from ktcore.errors import UserError
from ktcore.settings import Settings
from ktcore.sizes import describe_size
from ktserve.doctor.findings import Finding, Findings, Status, gigabytes_per_second, guarded

COPIED_BYTES = 256 << 20
_COPIES = 8
_GRAPH_SETTINGS = {
    "cache_lens": 2048,
    "chunk_size": 32,
    "max_batch_size": 4,
    "use_cuda_graph": True,
    "speculate": "off",
    "optimize_config_path": None,
}


def examine(settings: Settings) -> Findings:
    yield Finding("torch's CUDA", torch.version.cuda or "none: this build is for CPUs")
    release = re.search(r"\d{3,}\.[\d.]+", hardware.read_system_file("proc/driver/nvidia/version"))
    yield Finding("driver", release[0] if release else "none found")
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        yield Finding("visible cards", f"CUDA_VISIBLE_DEVICES={visible}")
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # as the backend numbers them
    if not hardware.gpu_memory() and not torch.cuda.device_count():
        yield Finding("cards", "none, so models run on the CPU")
        return
    require_cuda_build()
    if missing := hardware.missing_cuda_software():
        raise UserError(missing)
    torch.cuda.init()  # type: ignore[no-untyped-call]  # its error says why, as when the driver is too old
    compilers = ", ".join(f"{name} {'found' if shutil.which(name) else 'not on PATH'}" for name in ("gcc", "nvcc"))
    yield Finding("compilers", f"{compilers}; Triton needs the first, and FlashInfer both")
    for card in driver.find_cards():
        yield from guarded(card.name, partial(examine_card, card, settings))


def examine_card(card: driver.Card, settings: Settings) -> Findings:
    yield from examine_driver(card, COPIED_BYTES)
    if settings.model or settings.gguf_path or settings.model_path:
        yield from guarded(
            "MODEL", lambda: kernels(card, "MODEL", open_model(settings, fetch_model(settings)), settings)
        )
    else:
        for name, description in SAMPLES.items():
            yield from guarded(name, partial(kernels, card, name, random_model(description), settings))
    for name in SAMPLES:
        yield from guarded("graphs", partial(captured_steps, card, name, settings))


def examine_driver(card: driver.Card, nbytes: int) -> Findings:
    """Rates are measured with copies of `nbytes`."""
    card.activate()
    facts = CardProperties.of(card.device)
    yield Finding(card.name, f"{facts}, {facts.processors} processors, {describe_size(card.free_bytes())} free")
    if card.device.type == "cuda":
        require_code_for(facts, torch.cuda.get_arch_list())
    yield from guarded("bandwidth", partial(bandwidth, card, nbytes))
    yield from guarded("driver", partial(driver_features, card, nbytes))


def driver_features(card: driver.Card, nbytes: int = COPIED_BYTES) -> Findings:
    probe = DriverProbe(card, nbytes)
    yield Finding("from RAM", f"{gigabytes_per_second(probe.copy_rate())}, which bounds the streaming of experts")
    probe.check_graph()
    yield Finding("host functions", "run in every replay of a graph, as the hand-off to expert workers needs")


def bandwidth(card: driver.Card, nbytes: int = COPIED_BYTES) -> Findings:
    source, target = torch.zeros(2, nbytes, dtype=torch.uint8, device=card.device)
    target.copy_(source)
    card.synchronize()
    started = time.perf_counter()
    for _ in range(_COPIES):
        target.copy_(source)
    card.synchronize()
    rate = 2 * _COPIES * nbytes / (time.perf_counter() - started)
    yield Finding("its memory", f"{gigabytes_per_second(rate)} read and written")


def kernels(card: driver.Card, name: str, model: Model, settings: Settings) -> Findings:
    yield Finding(name, "checking kernels at its shapes; compiling them can take minutes")
    selector = KernelSelector.of(card.device, no_flash_attn=settings.no_flash_attn, kv_dtype=settings.card_kv_dtype)
    for report in select_kernels(Shapes.of(model), card.device, selector).reports:
        status: Status = "FAIL" if report.dropped else "slow" if report.library in ("torch", "absorbed") else ""
        yield Finding(f"  {report.operation}", report.explanation, status)


def captured_steps(card: driver.Card, name: str, settings: Settings) -> Findings:
    """The backend keeps only the graphs that agree with an eager step."""
    settings = settings.model_copy(update=_GRAPH_SETTINGS)
    backend = start_sample(card, SAMPLES[name], 2, settings)
    kept = [graph.rows for graph in backend.graphs]
    if not backend.runner.suits_graphs:
        yield Finding("graphs", f"{name}: none, with torch's attention", "slow")
    elif lost := [rows for rows in bucket_sizes(settings, backend.capacity.tokens) if rows not in kept]:
        yield Finding("graphs", f"{name}: those for {lost} tokens failed, or disagree with an eager step", "FAIL")
    else:
        yield Finding("graphs", f"{name}: those for {kept} tokens agree with an eager step")
