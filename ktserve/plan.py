"""`ktserve plan`: prints what goes where, and what fits."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import get_args

from rich import box
from rich.console import Console
from rich.table import Table

from engine.model import Model, open_model
from engine.placement.devices import CPU
from engine.placement.encoders import ENCODER, Guest
from engine.placement.modules import Role
from engine.placement.mtp import add_mtp_layer
from engine.placement.plan import Machine, Plan, make_plan
from engine.placement.preflight import obstacle_to_cuda
from engine.placement.rules import Rules, rules_of
from engine.placement.served_experts import CacheSize, ExpertCachePlan
from engine.placement.sharing import (
    Cards,
    cards_here,
    device_sizes,
    guest_among,
    guest_here,
    open_tenant,
    share_machine,
)
from ktcore import hardware
from ktcore.cores import confined
from ktcore.encoder_models import EncoderModel
from ktcore.errors import UserError
from ktcore.files.locate import ModelFiles
from ktcore.files.vision import text_only_notice
from ktcore.settings import Settings
from ktcore.sizes import describe_size
from ktserve.launch import Located, located


def show_plan(settings: Settings, gpus: list[int] | None, ram: int | None) -> None:
    show_plans([settings], gpus, ram)


def show_plans(models: Sequence[Settings], gpus: list[int] | None, ram: int | None) -> None:
    """`gpus` and `ram` are those of another machine."""
    console = Console(markup=False, highlight=False, emoji=False)
    ram = hardware.available_memory() if ram is None else ram
    with located(models) as found:
        if len(found) == 1 and not found[0].in_encoder():
            shortfalls = _show_model(console, models[0], found[0].files, gpus, ram).shortfalls()
        else:
            shortfalls = _show_several(console, found, gpus, ram)
    if shortfalls:
        raise UserError(". ".join(shortfalls))


def _show_model(console: Console, settings: Settings, files: ModelFiles, gpus: list[int] | None, ram: int) -> Plan:
    model, obstacle = open_model(settings, files, check_sizes=False), None
    if gpus is None:  # then the plan is the one that `ktserve run` would follow here
        with confined(settings):
            if settings.backend is None and (cards := hardware.gpu_memory("total")):
                obstacle = obstacle_to_cuda(settings, model, cards)
            gpus = [] if obstacle else hardware.gpu_memory()
    else:
        gpus = [nbytes for _, nbytes in _visible(gpus, settings)]
    machine, rules = Machine(ram, gpus), rules_of(settings)
    model = add_mtp_layer(model, settings, files, lambda: machine, is_dry_run=True)
    plan = make_plan(model, settings, machine, rules)

    console.print(f"{settings.model_name or files.name}: {_summary(model)}", soft_wrap=True)
    console.print(_table(plan), crop=False)
    for note in _notes(plan, model, rules, obstacle):
        console.print(note, soft_wrap=True)
    if notice := model.text_only_notice or text_only_notice(files):
        console.print(f"{notice[0].upper()}{notice[1:]}.", soft_wrap=True)
    return plan


def _show_several(console: Console, found: Sequence[Located], gpus: list[int] | None, ram: int) -> list[str]:
    """Each model's plan within its share of the machine, and then their sum. Returns the shortfalls."""

    def find_cards(settings: Settings, model: Model) -> Cards:
        return cards_here(settings, model) if gpus is None else _visible(gpus, settings)

    def find_guest(model: EncoderModel) -> Guest:
        return guest_here(model) if gpus is None else guest_among(model, _visible(gpus, model.settings))

    generating = [each for each in found if not each.kind]
    tenants = [open_tenant(each.settings, each.files, find_cards) for each in generating]
    guests = [find_guest(model) for each in found if (model := each.in_encoder())]
    division, needs, shortfalls = share_machine(tenants, ram, guests), {}, []
    sizes = device_sizes(tenants, ram, guests)
    for tenant, settings, each in zip(tenants, division.models, generating, strict=True):
        plan = _show_model(console, settings, each.files, gpus, ram)
        console.print(f"It computes on CPUs {settings.cpus} of this machine.\n" if tenants[1:] else "", soft_wrap=True)
        own = {tenant.devices[name]: device.needed(plan.pool_tokens) for name, device in plan.devices.items()}
        own[tenant.devices[CPU]] += settings.host_cache
        needs[str(settings.model_name)] = own
        shortfalls += [f"{settings.model_name}: {shortfall}" for shortfall in plan.shortfalls()]
    if guests:
        console.print(f"{ENCODER}, whose working space is an estimate:")
        console.print(_sum_table(division.encoders.rows(), sizes), crop=False)
        needs[ENCODER] = {device: division.encoders.needed(device) for device in sizes}
    if tenants:
        console.print("Together:")
        console.print(_sum_table(needs, sizes), crop=False)
    return division.shortfalls or shortfalls


def _visible(gpus: Sequence[int], settings: Settings) -> Cards:
    """Of another machine's cards, those that --visible-devices names by their numbers."""
    cards = {str(number): nbytes for number, nbytes in enumerate(gpus)}
    numbers = map(str.strip, settings.visible_devices.split(",")) if settings.visible_devices else cards
    return [(number, cards[number]) for number in itertools.takewhile(cards.__contains__, numbers)]


def _sum_table(needs: Mapping[str, Mapping[str, int]], sizes: Mapping[str, int]) -> Table:
    table = Table("", box=box.SIMPLE)
    for device in sizes:
        table.add_column(device, justify="right")
    for name, own in needs.items():
        table.add_row(name, *(describe_size(own[device]) if own.get(device) else "-" for device in sizes))
    table.add_section()
    table.add_row("needed", *(describe_size(sum(own.get(device, 0) for own in needs.values())) for device in sizes))
    table.add_row("free", *map(describe_size, sizes.values()))
    return table


def _summary(model: Model) -> str:
    weights = describe_size(sum(tensor.nbytes for tensor in set(model.tensors.values())))
    experts = next(iter(model.description.expert_layers.values()), None)
    mixture = f"{experts.routing.active} of {experts.count} experts per token" if experts else "dense"
    layers = f"{len(model.description.layers)} layers{' and an MTP layer' * bool(model.description.prediction_layer)}"
    return f"{model.family.model_types[0]}, {layers}, {mixture}, {weights} of weights"


def _table(plan: Plan) -> Table:
    table = Table("", box=box.SIMPLE)
    for name in plan.devices:
        table.add_column("RAM" if name == CPU else name, justify="right")
    if plan.bytes_on_disk:
        table.add_column("disk", justify="right")

    def add(title: str, amounts: Iterable[int]) -> None:
        table.add_row(title, *(describe_size(size) if size else "-" for size in amounts))

    devices = plan.devices.values()
    for role in get_args(Role):
        sizes = [device.weights.get(role, 0) for device in devices]
        if role == "n-gram table" and plan.bytes_on_disk:
            sizes.append(plan.bytes_on_disk)
        if any(sizes):
            add(role, sizes)
    add(f"KV pool, {plan.pool_tokens} tokens", [device.pool_bytes(plan.pool_tokens) for device in devices])
    for title, sizes in {
        f"recurrent state, {plan.max_batch_size} requests": [device.state_bytes for device in devices],
        f"sliding windows, {plan.max_batch_size} requests": [device.window_bytes for device in devices],
        "snapshots": [device.snapshot_bytes for device in devices],
        "copies of experts": [device.slot_bytes for device in devices],
        "channel to the workers": [device.channel_bytes for device in devices],
        "staging of experts": [device.staging_bytes for device in devices],
    }.items():
        if any(sizes):
            add(title, sizes)
    add(f"working space, {plan.chunk_size} tokens", [device.working_bytes for device in devices])
    table.add_section()
    add("needed", [device.needed(plan.pool_tokens) for device in devices])
    add("free", [device.free for device in devices])
    add("read per token", [plan.bytes_read_per_token.get(name, 0) for name in plan.devices])
    if cache := plan.expert_cache:
        table.add_section()
        for tokens, sizes_by_card in {cache.reserved_tokens: cache.largest, plan.pool_tokens: cache.smallest}.items():
            nbytes = {card: size.nbytes for card, size in sizes_by_card.items()}
            add(f"expert cache beside {tokens} tokens", [nbytes.get(name, 0) for name in plan.devices])
    return table


def _notes(plan: Plan, model: Model, rules: Rules | None, obstacle: str | None) -> list[str]:
    longest = model.description.context_length
    notes = [f"Context that fits: {min(plan.tokens_that_fit, longest)} tokens, of the model's {longest}."]
    if plan.expert_cache:
        notes.append(_cache_note(plan, plan.expert_cache))
    if plan.bytes_in_files:
        mapped = "routed experts" if plan.mmap == "experts" else "weights"
        notes.append(f"{describe_size(plan.bytes_in_files)} of {mapped} stay in their files, read at the disk's speed.")
    if plan.bytes_on_disk:
        notes.append("The n-gram table is never loaded: each token reads a few of its rows, so keep it on an SSD.")
    if obstacle:
        notes.append(f"The GPU is not used: {obstacle}.")
    if len(plan.devices) > 1:
        notes.append(
            "A card's working space is an estimate. The engine measures it, and divides what is left in this way."
        )
    elif rules and rules.num_gpus:
        notes.append("The rule file places layers on GPUs, but none is in use: everything runs on the CPU.")
    return notes


def _cache_note(plan: Plan, cache: ExpertCachePlan) -> str:
    vram = sum(plan.devices[card].free for card in cache.largest)

    def describe(sizes: Mapping[str, CacheSize]) -> str:
        nbytes, count = (sum(values) for values in zip(*sizes.values(), strict=True))
        return f"{count} in {nbytes / vram:.0%} of the VRAM" if count else "none"

    if cache.reserved_tokens == plan.pool_tokens:
        return f"Of the {cache.num_experts} experts, the cache holds {describe(cache.largest)}."
    return (
        f"Of the {cache.num_experts} experts, the cache holds {describe(cache.largest)} beside a short context, "
        f"and {describe(cache.smallest)} beside a full KV pool."
    )
