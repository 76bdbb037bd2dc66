"""Fills in every setting that the user left open, and refuses what cannot run, before any weight is loaded."""

import logging
import sys
from collections.abc import Sequence
from typing import Literal

from engine.model import Model, open_model
from engine.placement.capacity import round_up_to_pages, usable_chunk_size
from engine.placement.memory_claims import held_by_daemons
from engine.placement.mtp import add_mtp_layer, resolve_speculation
from engine.placement.mtp_agreement import MtpAgreement
from engine.placement.plan import Machine, Plan, make_plan
from engine.placement.routing_counts import RoutingCounts
from engine.placement.rules import rules_of
from engine.weights.native import choose_instruction_set
from ktcore import hardware, topology
from ktcore.cores import confined
from ktcore.errors import UserError
from ktcore.files.locate import ModelFiles
from ktcore.settings import Settings
from ktcore.sizes import describe_size

logger = logging.getLogger(__name__)

_FEWEST_CORES_TO_SPARE_ONE = 4


def preflight(settings: Settings, files: ModelFiles) -> Settings:
    """For `ktserve run`. Its daemons get settings with nothing left open, so they cannot disagree.

    The exception is the default pool on a card, which the engine sizes from what it measures there.
    """
    ram = hardware.available_memory()
    with confined(settings):
        model = _open(settings, files, ram, "free")
        settings = _plan(_choose_backend(resolve_speculation(settings, model), model), model, ram, "free")
    if model.text_only_notice:
        logger.warning("%s", model.text_only_notice)
        settings = settings.model_copy(update={"vision": False, "mmproj": None})
    RoutingCounts(model.description, settings.routing_counts)  # refuses a damaged file
    for cache in filter(None, (model.quantize_cache, model.mtp_quantize_cache)):
        cache.ensure()
    return settings


def open_for_daemon(settings: Settings, files: ModelFiles, agreement: MtpAgreement) -> Model:
    """The model to give to `resolve_settings`: with its MTP layer if that is asked for, or is the default here."""
    if settings.speculate != "auto":
        return open_model(settings, files)
    return agreement.decide(lambda verdict: _open(settings, files, _ram_of_daemons(settings), "total", verdict))


def resolve_settings(settings: Settings, model: Model) -> Settings:
    """For a daemon. Its peers may have taken their memory already, and it must reach the answer that they did."""
    if model.text_only_notice:
        logger.warning("%s", model.text_only_notice)
    settings = _choose_backend(resolve_speculation(settings, model), model)
    has_pool = settings.cache_lens or settings.backend == "cuda"
    if not all((has_pool, settings.chunk_size, settings.max_batch_size, settings.cpu_infer, settings.mmap)):
        return _plan(settings, model, _ram_of_daemons(settings), "total")
    choose_instruction_set(settings)
    return settings.model_copy(update=_reconcile_sizes(settings, model) | _choose_threads_and_workers(settings, model))


def obstacle_to_cuda(settings: Settings, model: Model, cards: Sequence[int]) -> str | None:
    """Why the default is not the cuda backend on a machine with these cards. They are taken to be empty."""
    if obstacle := hardware.missing_cuda_software():
        return obstacle
    plan = make_plan(model, settings, Machine(sys.maxsize, cards), rules_of(settings))
    return next(iter(plan.shortfalls()), None)


def _ram_of_daemons(settings: Settings) -> int:
    return hardware.available_memory() + held_by_daemons(settings.runtime_dir)


def _open(
    settings: Settings, files: ModelFiles, ram: int, card_memory: Literal["free", "total"], verdict: bool | None = None
) -> Model:
    model = open_model(settings, files)

    def machine() -> Machine:
        """The backend is chosen for the model alone, so the MTP layer never drives it off the cards."""
        cards = hardware.gpu_memory("total") if settings.backend in (None, "cuda") else []
        uses_cards = cards and (settings.backend or not obstacle_to_cuda(settings, model, cards))
        return Machine(ram, hardware.gpu_memory(card_memory) if uses_cards else [])

    return add_mtp_layer(model, settings, files, machine, verdict=verdict)


def _choose_backend(settings: Settings, model: Model) -> Settings:
    if settings.backend:
        return settings
    cards = hardware.gpu_memory("total")
    if cards and (obstacle := obstacle_to_cuda(settings, model, cards)):
        logger.warning("running on the CPU, although there is a GPU: %s", obstacle)
    return settings.model_copy(update={"backend": "cuda" if cards and not obstacle else "cpu"})


def _reconcile_sizes(settings: Settings, model: Model) -> dict[str, int | None]:
    """What a plan would have made of sizes that were all given by hand."""
    assert settings.chunk_size and settings.max_batch_size
    chunk_size = usable_chunk_size(model.description, settings.chunk_size)
    _report_chunk_size(settings, chunk_size)
    return {
        "chunk_size": chunk_size,
        "cache_lens": settings.cache_lens and round_up_to_pages(settings.cache_lens, model.description.cache_groups),
        "max_batch_size": min(settings.max_batch_size, chunk_size),
    }


def _plan(settings: Settings, model: Model, ram: int, card_memory: Literal["free", "total"]) -> Settings:
    choose_instruction_set(settings)
    rules, uses_cards = rules_of(settings), settings.backend == "cuda"
    if uses_cards and settings.kv_dtype == "int16":
        raise UserError("--kv-dtype int16 is for the cpu backend: on a GPU use f16 or int8")
    cards = _required_cards(card_memory) if uses_cards else []
    plan = make_plan(model, settings, Machine(ram, cards), rules)
    if shortfalls := plan.shortfalls():
        raise UserError(shortfalls[0])
    if rules and rules.num_gpus and not uses_cards:
        reason = f"the backend is {settings.backend}" if hardware.gpu_memory() else "this machine has no GPU"
        logger.warning("%s places layers on GPUs, but %s: running on the CPU", settings.optimize_config_path, reason)
    _report(plan, model, settings)
    pool = None if uses_cards and settings.cache_lens is None else plan.pool_tokens
    sizes = {"cache_lens": pool, "chunk_size": plan.chunk_size, "max_batch_size": plan.max_batch_size}
    return settings.model_copy(update={**sizes, "mmap": plan.mmap, **_choose_threads_and_workers(settings, model)})


def _required_cards(kind: Literal["free", "total"]) -> list[int]:
    cards = hardware.gpu_memory(kind)
    if not cards:
        raise UserError("--backend cuda needs an NVIDIA card, and nvidia-smi shows none that this process may use")
    if missing := hardware.missing_cuda_software():
        raise UserError(f"--backend cuda cannot run: {missing}")
    return cards


def _report_chunk_size(settings: Settings, chunk_size: int) -> None:
    if settings.chunk_size and settings.chunk_size < chunk_size:
        reason = "this model computes each image in one step"
        logger.warning("using --chunk-size %d in place of %d, since %s", chunk_size, settings.chunk_size, reason)


def _report(plan: Plan, model: Model, settings: Settings) -> None:
    _report_chunk_size(settings, plan.chunk_size)
    if plan.bytes_in_files and settings.mmap is None:
        logger.warning(
            "the model is larger than the free RAM, so %s of it runs from the file mapping, at the speed of the disk",
            describe_size(plan.bytes_in_files),
        )
    if settings.backend != "cuda":  # which reports what it has measured
        context = min(plan.pool_tokens, model.description.context_length)
        logger.info("a context of %d tokens, in a pool of %d", context, plan.pool_tokens)


def _choose_threads_and_workers(settings: Settings, model: Model) -> dict[str, int]:
    threads = settings.cpu_infer or _default_threads(settings)
    if threads > hardware.allowed_cpus():
        threads = hardware.allowed_cpus()
        logger.warning("--cpu-infer %s is more than this process may use; using %d", settings.cpu_infer, threads)
    return {"cpu_infer": threads, "expert_workers": _count_workers(settings, model, threads)}


def _default_threads(settings: Settings) -> int:
    """On cuda the engine spins while the workers compute, and a thread that shared its core would hold up every layer.

    `topology.assign_cpus` gives each core a thread before any gets a second, so one thread fewer frees a whole core.
    """
    cores = hardware.usable_cores()
    return cores - 1 if settings.backend == "cuda" and cores >= _FEWEST_CORES_TO_SPARE_ONE else cores


def _count_workers(settings: Settings, model: Model, threads: int) -> int:
    """The default, one per node, gives way quietly to the model and the threads. A number that was asked for stays."""
    workers = settings.expert_workers
    can_use_workers = bool(model.description.expert_layers) and settings.backend != "reference"
    if "expert_workers" not in settings.model_fields_set:
        if settings.cpus and len(topology.usable_nodes()) < workers:  # --cpus has left a node out
            workers = topology.default_worker_count()
        if can_use_workers and settings.backend == "cuda":
            return max(1, min(workers, threads))
        return min(workers, threads) if can_use_workers and threads > 1 else 0
    if workers and not can_use_workers:
        logger.warning("--expert-workers is ignored: workers serve routed experts, for the cpu and cuda backends")
        return 0
    return workers
