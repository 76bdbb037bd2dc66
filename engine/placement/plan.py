"""What goes where, and whether it fits. Computed from headers alone, before any weight is read."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from engine.model import Model
from engine.model.lookups import is_lookup_table
from engine.placement import working_memory
from engine.placement.capacity import (
    PAGE_SIZE,
    WORKERS_CHUNK,
    Capacity,
    entries_per_page,
    page_size_for,
    round_up_to_pages,
    usable_chunk_size,
)
from engine.placement.devices import CPU, Placement, place, stays_on_disk
from engine.placement.modules import Role, owner_of
from engine.placement.rules import Rules
from engine.placement.served_experts import ExpertCachePlan, ServedExperts
from engine.placement.vram_arena import count_useful_pages, divide_memory
from engine.weights.tensor import Tensor
from ktcore.description import CacheKind, CacheSpec, ModelDescription, StateSpec
from ktcore.errors import UserError
from ktcore.settings import Settings
from ktcore.sizes import describe_size

Mmap = Literal["none", "experts", "all"]

DEFAULT_CHUNK_SIZE = 512
_CARD_CHUNK_SIZES = (8192, 6144, 4096, 3072, 2048, 1024)
# Streaming a layer takes as long for few tokens as for many, so the rate of a prefill grows with the chunk.
_SHORTEST_STREAMED_CHUNK, _GOOD_CHUNK = 2048, 4096
_GOOD_CHUNK_SHARE = 1 / 4  # of the KV pool, if a card has no room for both
_LONGER_CHUNK_SHARE = 1 / 6  # of the spare VRAM, since it comes out of the expert cache for good
# The default is the first whose recurrent states and windows take at most a share of what each device has left.
BATCH_SIZES = (32, 16, 8, 4)
_SEQUENCES_SHARE = 0.25
# By default the pool holds one whole context, and at least this many tokens, if memory allows.
_ROOMY_POOL = 32768
SMALLEST_DEFAULT_POOL = 1024


@dataclass(frozen=True)
class Machine:
    ram: int  # bytes free
    gpus: Sequence[int] = ()


@dataclass(frozen=True)
class DevicePlan:
    """The bytes that one card, or the host's RAM, has and needs."""

    free: int
    weights: Mapping[Role, int]  # bytes held in this device's memory
    cache_bytes_per_token: float  # a compressed entry's bytes are shared by its tokens
    working_bytes: int
    state_bytes: int  # the slots of the recurrent layers
    window_bytes: int  # the pages of the layers with a sliding window
    snapshot_bytes: int  # only if asked for: by default snapshots take a share of whatever is left
    channel_bytes: int = 0  # the shared memory between a card and the workers
    staging_bytes: int = 0  # what experts pass through on their way to a card: a ring in RAM, and buffers there
    slot_bytes: int = 0  # only for --gpu-experts N: by default the expert cache takes whatever is left

    @property
    def sequence_bytes(self) -> int:
        """What grows with the batch, whatever the lengths."""
        return self.state_bytes + self.window_bytes

    @property
    def spare(self) -> int:
        """What is left for the KV pool, and on a card for the expert cache."""
        for_steps = self.working_bytes + self.channel_bytes + self.staging_bytes
        asked_for = self.snapshot_bytes + self.slot_bytes
        return self.free - sum(self.weights.values()) - for_steps - self.sequence_bytes - asked_for

    def needed(self, pool_tokens: int) -> int:
        return self.free - self.spare + self.pool_bytes(pool_tokens)

    def pool_bytes(self, pool_tokens: int) -> int:
        return round(pool_tokens * self.cache_bytes_per_token)


@dataclass(frozen=True)
class Plan:
    """What each device will hold, and the sizes of the KV pool, a step and a batch that follow from that."""

    devices: Mapping[str, DevicePlan]
    mmap: Mmap
    bytes_in_files: int  # weights that are read through the page cache instead
    bytes_read_per_token: Mapping[str, int]  # of weights, by device, in a decode step
    pool_tokens: int
    chunk_size: int
    max_batch_size: int
    ram_remedy: str  # what to change if the weights alone overfill RAM
    card_remedy: str
    page_size: int = PAGE_SIZE  # in tokens
    bytes_on_disk: int = 0  # of an n-gram table, which needs no room in the page cache either
    expert_cache: ExpertCachePlan | None = None

    @property
    def tokens_that_fit(self) -> int:
        return _tokens_within(self.devices, self.page_size, ram_share=1)

    def shortfalls(self) -> list[str]:
        """For each device that is too small, a sentence that says what to change."""
        return [
            f"{'RAM' if name == CPU else name} is too small: it has {describe_size(device.free)} free and needs "
            f"{describe_size(device.needed(self.pool_tokens))}; {self._remedy(name, device)}"
            for name, device in self.devices.items()
            if device.needed(self.pool_tokens) > device.free
        ]

    def _remedy(self, name: str, device: DevicePlan) -> str:
        if device.spare >= self.page_size * device.cache_bytes_per_token:
            tokens = _tokens_within({name: device}, self.page_size, ram_share=1)
            return f"lower --cache-lens from {self.pool_tokens} to {tokens} or less"
        if device.slot_bytes and device.spare + device.slot_bytes > 0:
            return "lower --gpu-experts"
        if device.snapshot_bytes and device.spare + device.snapshot_bytes > 0:
            return "lower --state-cache"
        if device.sequence_bytes and device.spare + device.sequence_bytes > 0 and self.max_batch_size > 1:
            return f"lower --max-batch-size from {self.max_batch_size}"
        if (
            device.spare + device.working_bytes + device.channel_bytes > working_memory.PROCESS_BYTES
            and self.chunk_size > DEFAULT_CHUNK_SIZE
        ):
            return "lower --chunk-size"
        return self.ram_remedy if name == CPU else self.card_remedy


def make_plan(model: Model, settings: Settings, machine: Machine, rules: Rules | None = None) -> Plan:
    """Unless told otherwise, weights are left in their files only when they would not fit beside a small pool."""
    machine = Machine(settings.limit_ram(machine.ram), settings.limit_cards(machine.gpus))
    if settings.backend not in (None, "cuda"):
        machine = replace(machine, gpus=())
    planner = _Planner(model, settings, machine, place_on_cards(model, settings, machine.gpus, rules))
    wanted = settings.chunk_size or max(DEFAULT_CHUNK_SIZE, settings.max_batch_size or 0)
    chunk_size = usable_chunk_size(model.description, wanted)
    choices: Sequence[Mmap] = [settings.mmap] if settings.mmap else ["none", "experts", "all"]
    plans = [planner.plan(mmap, chunk_size) for mmap in choices]
    least_pool = min(plans[0].pool_tokens, SMALLEST_DEFAULT_POOL)
    plan = next((plan for plan in plans if plan.devices[CPU].needed(least_pool) <= machine.ram), plans[-1])
    if not machine.gpus:
        return plan
    return planner.divide_cards(plan if settings.chunk_size else planner.lengthen_chunk(plan))


def place_on_cards(model: Model, settings: Settings, gpus: Sequence[int], rules: Rules | None) -> Placement:
    if rules and 0 < len(gpus) < rules.num_gpus:
        needs = f"{settings.optimize_config_path} places layers on {rules.num_gpus} GPUs"
        raise UserError(f"{needs}, but the machine has {len(gpus)}; give another --optimize-config-path")
    return place(model, gpus, rules, has_workers=not _declines_workers(settings))


def roomy_pool_tokens(description: ModelDescription) -> int:
    return max(description.context_length, _ROOMY_POOL)


def _declines_workers(settings: Settings) -> bool:
    return settings.expert_workers == 0 and "expert_workers" in settings.model_fields_set


class _Planner:
    def __init__(self, model: Model, settings: Settings, machine: Machine, placement: Placement) -> None:
        self._model, self._settings, self._placement = model, settings, placement
        self._free = {CPU: machine.ram} | {f"cuda:{index}": free for index, free in enumerate(machine.gpus)}
        self._owners = {name: owner_of(model, name) for name in model.tensors}
        self._on_disk = {name for name in model.tensors if stays_on_disk(model, name)}
        self._groups = model.description.cache_groups
        self._is_reference = settings.backend == "reference"
        self._served = ServedExperts(model, settings, placement)

    def plan(self, mmap: Mmap, chunk_size: int, batch_size: int | None = None) -> Plan:
        settings, description = self._settings, self._model.description
        weights, in_files = self._place_weights(mmap)
        batch_size = batch_size or settings.max_batch_size
        for wanted in [batch_size] if batch_size else BATCH_SIZES:
            max_batch_size = min(wanted, chunk_size)
            devices = {name: self._device(name, weights[name], chunk_size, max_batch_size) for name in self._free}
            if all(map(_affords_batch, devices.values())):
                break
        # The pool fills over time, so by default it leaves half of the spare RAM to the page cache and to others.
        page_size = page_size_for(self._groups)
        affordable = max(_tokens_within(devices, page_size, ram_share=0.5), SMALLEST_DEFAULT_POOL)
        pool_tokens = settings.cache_lens or min(roomy_pool_tokens(description), affordable)
        pool_tokens = round_up_to_pages(pool_tokens, self._groups)
        reads, remedies = self._reads_per_token(), (self._ram_remedy(mmap), self._card_remedy())
        sizes = pool_tokens, chunk_size, max_batch_size
        on_disk = sum(self._model.tensors[name].nbytes for name in self._on_disk)
        return Plan(devices, mmap, in_files, reads, *sizes, *remedies, page_size, on_disk)

    def lengthen_chunk(self, least: Plan) -> Plan:
        """A card takes the longest chunk that leaves the pool whole. If that is too short to stream, the pool gives."""
        served = self._served
        longest = _CARD_CHUNK_SIZES[0] if served.is_streaming else WORKERS_CHUNK if served.num_workers else _GOOD_CHUNK
        sizes = (size for size in _CARD_CHUNK_SIZES if least.chunk_size < size <= longest)
        plans = (self.plan(least.mmap, size, least.max_batch_size) for size in sizes)
        affordable = [plan for plan in plans if _affords_chunk(plan, least)]
        whole = next((plan for plan in affordable if plan.pool_tokens == least.pool_tokens), least)
        if served.is_streaming and whole.chunk_size < _SHORTEST_STREAMED_CHUNK:
            return next((plan for plan in affordable if plan.chunk_size <= _GOOD_CHUNK), least)
        return whole

    def divide_cards(self, plan: Plan) -> Plan:
        """Gives out the cards' spare bytes by the functions that start-up uses, which has measured them instead."""
        if plan.shortfalls():
            return plan
        description, page_size, devices, budgets = self._model.description, plan.page_size, dict(plan.devices), []
        wanted_pages = -(-(self._settings.cache_lens or roomy_pool_tokens(description)) // page_size)
        cards = [name for name, device in devices.items() if name != CPU and device.weights]
        for card in cards:
            page_bytes = self._page_bytes(card)
            spare = devices[card].spare + devices[card].slot_bytes + sum(page_bytes)  # the division counts those
            budget = self._served.budget(card, spare, page_bytes)
            prefetch = self._served.prefetch_bytes(budget, wanted_pages)
            devices[card] = replace(devices[card], staging_bytes=devices[card].staging_bytes + prefetch)
            budgets.append(budget._replace(spare=budget.spare - prefetch))
        useful_pages = count_useful_pages(description.context_length, plan.max_batch_size, page_size)
        allocation = divide_memory(budgets, self._settings, wanted_pages, useful_pages, page_size)
        cache = self._served.describe_cache(cards, allocation, page_size)
        return replace(plan, devices=devices, pool_tokens=allocation.pages * page_size, expert_cache=cache)

    def _device(self, name: str, weights: Mapping[Role, int], chunk_size: int, max_batch_size: int) -> DevicePlan:
        capacity, groups = Capacity(0, chunk_size, 0, max_batch_size), self._groups
        nbytes: Counter[CacheKind] = Counter()  # of a page if paged, and otherwise of the whole pools
        for spec, layers in groups.items():
            count = sum(self._placement.caches[layer] == name for layer in layers)
            nbytes[spec.kind] += count * self._cache_bytes(spec, capacity)
        has_snapshots = name == CPU and any(spec.kind != "paged" for spec in groups)
        return DevicePlan(
            self._free[name],
            weights,
            cache_bytes_per_token=nbytes["paged"] / page_size_for(groups),
            working_bytes=self._working_bytes(name, capacity) if weights or name == CPU else 0,
            state_bytes=nbytes["state"],
            window_bytes=nbytes["window"],
            snapshot_bytes=(self._settings.state_cache or 0) if has_snapshots else 0,
            channel_bytes=self._served.channel_bytes(chunk_size) if name == CPU else 0,
            staging_bytes=self._served.staging_bytes(name),
            slot_bytes=self._served.slot_bytes(name),
        )

    def _working_bytes(self, name: str, step: Capacity) -> int:
        description = self._model.description
        if name != CPU:
            has_output = self._placement.tensors["output"] == name
            resolved = {"max_batch_size": step.requests, "expert_workers": self._served.num_workers}
            settings = self._settings.model_copy(update=resolved)
            spare_page = sum(self._page_bytes(name))  # which a CUDA graph's padded rows write to
            return working_memory.on_card(description, settings, step.tokens, has_output=has_output) + spare_page
        if len(self._free) > 1:
            return working_memory.beside_cards(description, step.tokens, self._served.num_workers)
        expansion = working_memory.for_expanded_mla(self._model, step.tokens) if self._settings.expand_mla else 0
        return working_memory.on_cpu(description, step.tokens, step.requests) + expansion

    def _page_bytes(self, card: str) -> list[int]:
        """Of a page in each of the card's paged tensors."""
        paged = ((spec, layer) for spec, layers in self._groups.items() if spec.kind == "paged" for layer in layers)
        here = (spec for spec, layer in paged if self._placement.caches[layer] == card)
        return [self._cache_bytes(spec, Capacity(0, 0, 0)) for spec in here]

    def _cache_bytes(self, spec: CacheSpec, capacity: Capacity) -> int:
        if isinstance(spec, StateSpec):
            return 4 * spec.size * capacity.pool_size(spec)
        kv_dtype = self._settings.card_kv_dtype if len(self._free) > 1 else self._settings.cpu_kv_dtype
        entry = 4 * spec.values_per_entry if self._is_reference else spec.bytes_per_entry(kv_dtype)
        return entry * entries_per_page(spec, self._groups) * (capacity.pool_size(spec) if spec.window else 1)

    def _ram_remedy(self, mmap: Mmap) -> str:
        if self._is_reference:
            return "use --backend cpu, which does not widen the weights to float32"
        if any(name.endswith("_exps") and not tensor.is_mapped for name, tensor in self._model.tensors.items()):
            return "these experts are rearranged as they load and cannot run from their files, so use a GGUF"
        if mmap != "all":
            return f"leave out --mmap {mmap}, so that weights may stay in their files"
        return "free some memory, or lower --chunk-size"

    def _card_remedy(self) -> str:
        if _declines_workers(self._settings) and self._model.description.expert_layers:
            return "leave out --expert-workers 0, which puts every expert on the card"
        return "put fewer layers there with --optimize-config-path, or use a smaller quantisation or --backend cpu"

    def _bytes_of(self, tensor: Tensor) -> int:
        return 4 * tensor.size if self._is_reference else tensor.nbytes

    def _place_weights(self, mmap: Mmap) -> tuple[dict[str, Counter[Role]], int]:
        weights: dict[str, Counter[Role]] = {name: Counter() for name in self._free}
        in_files, counted = 0, set()
        for name, tensor in self._model.tensors.items():
            owner = self._owners[name]
            device = self._placement.tensors[name]
            if (tensor, device) in counted or name in self._on_disk:  # tied embeddings count once
                continue
            counted.add((tensor, device))
            is_wanted_mapped = mmap == "all" or (mmap == "experts" and owner.role == "routed experts")
            if is_wanted_mapped and tensor.is_mapped and device == CPU and not self._is_reference:
                in_files += tensor.nbytes
            else:
                weights[device][owner.role] += self._bytes_of(tensor)
        return weights, in_files

    def _reads_per_token(self) -> Counter[str]:
        reads: Counter[str] = Counter()
        expert_layers = self._model.description.expert_layers
        for name, tensor in self._model.tensors.items():
            owner, nbytes = self._owners[name], self._bytes_of(tensor)
            if owner.layer is not None and owner.role == "n-gram table":
                ngrams = self._model.description.all_layers[owner.layer].ngrams
                assert ngrams
                nbytes = tensor.nbytes * ngrams.width // tensor.size
            elif owner.role == "embedding" or is_lookup_table(name):
                nbytes //= tensor.rows
            elif owner.role == "routed experts" and owner.layer is not None:
                experts = expert_layers[owner.layer]
                nbytes = nbytes // experts.count * experts.routing.active
            reads[self._placement.tensors[name]] += nbytes
        return reads


def _affords_batch(device: DevicePlan) -> bool:
    return device.sequence_bytes <= max(0, _SEQUENCES_SHARE * (device.spare + device.sequence_bytes))


def _affords_chunk(plan: Plan, least: Plan) -> bool:
    if plan.shortfalls() or plan.pool_tokens < (1 - _GOOD_CHUNK_SHARE) * least.pool_tokens:
        return False
    spares = ((plan.devices[name].spare, device.spare) for name, device in least.devices.items())
    return plan.chunk_size <= _GOOD_CHUNK or all(left >= (1 - _LONGER_CHUNK_SHARE) * spare for left, spare in spares)


def _tokens_within(devices: Mapping[str, DevicePlan], page_size: int, ram_share: float) -> int:
    limits = (
        device.spare * (ram_share if name == CPU else 1) / device.cache_bytes_per_token
        for name, device in devices.items()
        if device.cache_bytes_per_token
    )
    return max(0, int(min(limits, default=sys.maxsize)) // page_size * page_size)
