"""Divides the machine among a server's models, as a --ram-limit, a --vram-limit and --cpus for each.

Each model is then planned as if it were alone on a machine of that size. kt-encoder's memory is taken first.
"""

import contextlib
import logging
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

from engine.model import Model, open_model
from engine.placement.devices import CPU
from engine.placement.encoders import ENCODER, RAM, EncoderPlan, Guest, place_encoders
from engine.placement.mtp import without_warnings
from engine.placement.plan import (
    BATCH_SIZES,
    DEFAULT_CHUNK_SIZE,
    SMALLEST_DEFAULT_POOL,
    Machine,
    make_plan,
    roomy_pool_tokens,
)
from engine.placement.preflight import obstacle_to_cuda
from engine.placement.rules import rules_of
from ktcore import hardware
from ktcore.cores import confine, confined
from ktcore.encoder_models import EncoderModel, find_encoder_model
from ktcore.errors import PermanentError, UserError
from ktcore.files.locate import ModelFiles, locate_headers
from ktcore.files.text_encoders import text_encoder_kind
from ktcore.settings import Settings
from ktcore.several import keep_apart
from ktcore.sizes import describe_size

logger = logging.getLogger(__name__)

_USEFUL_POOL = 8192  # tokens that even the smallest model gets before a large one takes its greater part

Cards = Sequence[tuple[str, int]]  # the machine's number for each card, and its bytes


@dataclass(frozen=True)
class Tenant:
    """A model, and the cards that it runs on."""

    settings: Settings
    model: Model
    cards: Cards = ()

    @property
    def devices(self) -> dict[str, str]:
        """The machine's name for each device of this model's plan."""
        return {CPU: RAM} | {f"cuda:{index}": _card_name(number) for index, (number, _) in enumerate(self.cards)}


class Division(NamedTuple):
    models: list[Settings]  # with their limits
    shortfalls: list[str]  # a sentence for each device that cannot hold its models together
    core_parts: list[int]  # the ratio in which they can use the cores
    encoders: EncoderPlan


class _Claim(NamedTuple):
    """The bytes that a model can use of one device."""

    steps: Sequence[int]  # rising: the least that it runs in, and then with more of its weights loaded
    for_useful_pool: int  # on top of its step
    roomy: int  # with its whole default pool
    takes_more: bool  # as an expert cache does
    read_per_token: int


def open_tenant(settings: Settings, files: ModelFiles, find_cards: Callable[[Settings, Model], Cards]) -> Tenant:
    """Reads only headers. A --quantize that is for all the models passes over one that is a GGUF."""
    settings = settings.model_copy(update={"quantize": None}) if files.gguf_shards else settings
    with without_warnings():  # its own plan gives them
        model = open_model(settings, files, check_sizes=False)
    return Tenant(settings, model, find_cards(settings, model) if settings.backend in (None, "cuda") else ())


def cards_here(settings: Settings, model: Model, kind: Literal["free", "total"] = "free") -> Cards:
    """Those of this machine that the model would use if it were alone."""
    with confined(settings):
        cards = hardware.gpu_memory("total")
        if not cards or (settings.backend is None and obstacle_to_cuda(settings, model, cards)):
            return ()
        return hardware.visible_gpus(kind)


def guest_here(model: EncoderModel, kind: Literal["free", "total"] = "free") -> Guest:
    if not _may_use_card(model.settings) or not hardware.has_cuda_torch():
        return Guest(model)
    with confined(model.settings):
        return guest_among(model, hardware.visible_gpus(kind))


def guest_among(model: EncoderModel, cards: Cards) -> Guest:
    if not cards or not _may_use_card(model.settings):
        return Guest(model)
    number, nbytes = cards[0]
    return Guest(model, _card_name(number), nbytes)


def _may_use_card(settings: Settings) -> bool:
    """A model that --backend keeps off the cards takes its vision tower along."""
    if settings.encoder_device == "auto":
        return settings.backend in (None, "cuda")
    return settings.encoder_device == "cuda"


def device_sizes(tenants: Sequence[Tenant], ram: int, guests: Sequence[Guest] = ()) -> dict[str, int]:
    sizes = {RAM: ram} | {_card_name(number): nbytes for tenant in tenants for number, nbytes in tenant.cards}
    return sizes | {guest.card: guest.card_bytes for guest in guests if guest.card and guest.card not in sizes}


def share_machine(tenants: Sequence[Tenant], ram: int, guests: Sequence[Guest] = ()) -> Division:
    """For `ktserve run` and `plan`, which see all the models' files at once."""
    division = _share_memory(tenants, ram, guests)
    return division._replace(models=keep_apart(division.models, division.core_parts))


def _share_memory(tenants: Sequence[Tenant], ram: int, guests: Sequence[Guest]) -> Division:
    sizes = device_sizes(tenants, ram - sum(tenant.settings.host_cache for tenant in tenants), guests)
    tenants = _move_overflow_to_cpu(tenants, sizes)
    claims = [_claims_of(tenant) for tenant in tenants]
    parts = [_part_for(sum(claim.read_per_token for claim in own.values())) for own in claims]
    room = {
        device: size - sum(own[device].steps[0] + own[device].for_useful_pool for own in claims if device in own)
        for device, size in sizes.items()
    }
    encoders = place_encoders(guests, room)
    limits: list[dict[str, int]] = [{} for _ in tenants]
    shortfalls = []
    for device, size in sizes.items():
        here = {index: own[device] for index, own in enumerate(claims) if device in own}
        shares = _divide(size - encoders.needed(device), list(here.values()), [parts[index] for index in here])
        for index, share in zip(here, shares, strict=True):
            limits[index][device] = share
        needs = {str(tenants[index].settings.model_name): claim.steps[0] for index, claim in here.items()}
        needs |= {ENCODER: encoders.needed(device)} if encoders.needed(device) else {}
        if (len(here) > 1 or ENCODER in needs) and sum(needs.values()) > size:
            shortfalls.append(_shortfall(device, size, needs))
    models = [_limited(tenant, own) for tenant, own in zip(tenants, limits, strict=True)]
    return Division(models, shortfalls, [_part_for(own[RAM].read_per_token) for own in claims], encoders)


def take_share(models: Sequence[Settings], own: int) -> Settings:
    """For an engine or a worker: its model's settings, to whose CPUs and cards this process is then confined.

    Daemons that systemd starts come up in any order, so each divides the machine's whole memory, not what is free.
    Their cores follow from the settings alone: a model's files may arrive or change after another has taken its cores.
    """
    generating = _generating(models)
    if own not in generating:
        raise PermanentError(f"this {text_encoder_kind(models[own])} runs in kt-encoder, and has no use for an engine")
    apart = dict(zip(generating, keep_apart(list(generating.values())), strict=True))
    settings, guests = apart[own], _find_guests(models, is_needed=False)
    if len(apart) > 1 or guests:
        tenants = {index: tenant for index, each in apart.items() if (tenant := _try_to_open(each))}
        if own in tenants:
            division = _share_memory(list(tenants.values()), hardware.total_memory(), guests)
            for shortfall in division.shortfalls:
                logger.warning("%s", shortfall)
            settings = division.models[list(tenants).index(own)]
    confine(settings)
    return settings


def plan_encoders(models: Sequence[Settings]) -> EncoderPlan:
    """For kt-encoder, which reaches the division that `take_share` does."""
    guests = _find_guests(models, is_needed=True)
    has_choice = any(guest.card and guest.model.settings.encoder_device == "auto" for guest in guests)
    tenants = list(filter(None, map(_try_to_open, _generating(models).values()))) if has_choice else []
    return _share_memory(tenants, hardware.total_memory(), guests).encoders


def _generating(models: Sequence[Settings]) -> dict[int, Settings]:
    """Without the embedders and rerankers, which have no engine and take no cores for themselves."""
    generating = dict(enumerate(models))
    for index, settings in enumerate(models):
        with contextlib.suppress(UserError):
            if text_encoder_kind(settings):
                del generating[index]
    return generating


def _find_guests(models: Sequence[Settings], *, is_needed: bool) -> list[Guest]:
    """A model whose files cannot be read is left out, so that it does not stop the others."""
    guests = []
    for settings in models:
        try:
            if model := find_encoder_model(settings):
                guests.append(guest_here(model, "total"))
        except UserError as error:
            if is_needed and len(models) == 1:
                raise
            if is_needed:
                logger.warning("leaving out %s: %s", settings.model_name, error)
    return guests


def _card_name(number: str) -> str:
    """A plan's cuda:0 is whichever card the model sees first, so the machine's cards need other names."""
    return f"card {number}"


def _try_to_open(settings: Settings) -> Tenant | None:
    """A model that cannot be planned gets no memory, and its own daemons say what is wrong with it."""
    try:
        with locate_headers(settings) as files:
            tenant = open_tenant(settings, files, partial(cards_here, kind="total"))
        _claims_of(tenant)
    except UserError:
        return None
    return tenant


def _move_overflow_to_cpu(tenants: Sequence[Tenant], sizes: Mapping[str, int]) -> list[Tenant]:
    """Cards go first to the models with --backend cuda, and then to the others in their order, while they fit."""
    placed, left = list(tenants), dict(sizes)
    for index, tenant in sorted(enumerate(tenants), key=lambda each: each[1].settings.backend is None):
        needs = {device: claim.steps[0] for device, claim in _claims_of(tenant).items() if device != RAM}
        if tenant.settings.backend is None and any(nbytes > left[device] for device, nbytes in needs.items()):
            logger.warning("%s runs on the CPU, since the GPU has no room left for it", tenant.settings.model_name)
            placed[index] = replace(tenant, settings=tenant.settings.model_copy(update={"backend": "cpu"}), cards=())
        else:
            left |= {device: left[device] - nbytes for device, nbytes in needs.items()}
    return placed


def _claims_of(tenant: Tenant) -> dict[str, _Claim]:
    settings, description, rules = tenant.settings, tenant.model.description, rules_of(tenant.settings)
    machine = Machine(sys.maxsize, settings.limit_cards([nbytes for _, nbytes in tenant.cards]))
    roomy_pool = settings.cache_lens or roomy_pool_tokens(description)
    useful_pool = settings.cache_lens or _USEFUL_POOL
    least_pool = settings.cache_lens or SMALLEST_DEFAULT_POOL
    least = {
        "cache_lens": least_pool,
        "chunk_size": settings.chunk_size or max(DEFAULT_CHUNK_SIZE, settings.max_batch_size or 0),
        "max_batch_size": settings.max_batch_size or BATCH_SIZES[-1],
    }
    steps = [
        make_plan(tenant.model, settings.model_copy(update=least | {"mmap": mmap}), machine, rules)
        for mmap in ([settings.mmap] if settings.mmap else ["all", "experts", "none"])
    ]
    whole = make_plan(tenant.model, settings, machine, rules)
    claims = {}
    for index, (name, device) in enumerate(tenant.devices.items()):
        planned, reads = whole.devices[name], whole.bytes_read_per_token.get(name, 0)
        roomy, for_useful_pool = planned.needed(roomy_pool), planned.pool_bytes(useful_pool - least_pool)
        if name == CPU and settings.cache_lens is None:  # the default pool takes half of what is spare
            roomy += planned.pool_bytes(roomy_pool)
            for_useful_pool += planned.pool_bytes(useful_pool)
        if (limit := settings.ram_limit if name == CPU else settings.vram_limit_of(index - 1)) is None:
            needs = [plan.devices[name].needed(plan.pool_tokens) for plan in steps]
            claims[device] = _Claim(needs, for_useful_pool, roomy, name == CPU or whole.expert_cache is not None, reads)
        else:
            claims[device] = _Claim([limit], 0, limit, False, reads)
    return claims


def _part_for(bytes_per_token: int) -> int:
    """Equal parts would halve a large model for the sake of a tiny one, and parts by bytes would starve the tiny one.

    A token takes its bytes over its cores, and the sum of those times is least with cores by the square root.
    """
    return max(1, math.isqrt(bytes_per_token))


def _divide(size: int, claims: Sequence[_Claim], parts: Sequence[int]) -> list[int]:
    """Each model gets the least that it runs in. Then weights are loaded, and then the pools grow."""
    shares = [claim.steps[0] for claim in claims]
    everyone = range(len(claims))

    def left() -> int:
        return max(0, size - sum(shares))

    def grow(wants: Sequence[int], ratio: Sequence[int]) -> None:
        """A model that wants less than its part goes first, and leaves the difference to the others."""
        open_parts = sum(ratio)
        for index in sorted(everyone, key=lambda index: wants[index] / ratio[index]):
            shares[index] += min(max(0, wants[index]), left() * ratio[index] // open_parts)
            open_parts -= ratio[index]

    # Room for half of a step's weights loads none of them. The smallest go first, so that most models are whole.
    for index in sorted(everyone, key=lambda index: claims[index].steps[-1]):
        shares[index] = max(step for step in claims[index].steps if step <= shares[index] + left())
    grow([claim.for_useful_pool for claim in claims], [1] * len(claims))
    grow([claim.roomy - share for claim, share in zip(claims, shares, strict=True)], parts)
    has_takers = any(claim.takes_more for claim in claims)
    grow([size if claim.takes_more or not has_takers else 0 for claim in claims], parts)
    return shares


def _limited(tenant: Tenant, limits: Mapping[str, int]) -> Settings:
    settings = tenant.settings
    cards = ",".join(f"{limits[device]}B" for device in tenant.devices.values() if device != RAM)
    update = {"ram_limit": settings.ram_limit or limits[RAM], "vram_limit": settings.vram_limit or cards or None}
    return settings.model_copy(update=update)


def _shortfall(device: str, size: int, needs: Mapping[str, int]) -> str:
    each = " and ".join(f"{name} needs {describe_size(nbytes)}" for name, nbytes in needs.items())
    remedy = "lower --cache-lens, or serve fewer" if device == RAM else "give one --backend cpu or another card"
    if ENCODER in needs:
        remedy += ", or give --no-vision" if device == RAM else ", or give --encoder-device cpu"
    return f"{device} is too small for the models together: it has {describe_size(max(0, size))}, and {each}; {remedy}"
