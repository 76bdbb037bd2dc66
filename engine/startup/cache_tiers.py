"""Joins the backend's memory to the cache tiers and the snapshots that the settings ask for."""

import logging
from importlib.metadata import version

from engine.startup.loading import LoadedModel
from engine.step.pools import PagedMemory, SnapshotMemory
from ktcore.errors import UserError
from ktcore.files.identity import fingerprint, weight_files
from ktcore.files.locate import ModelFiles
from ktcore.hardware import available_memory
from ktcore.sizes import describe_size
from kvpool.disk import DiskTier
from kvpool.host import HostTier
from kvpool.snapshot_store import SnapshotStore
from kvpool.tiers import Tiers

logger = logging.getLogger(__name__)

_DEFAULT_STATE_CACHE = 4 * 2**30
_FEWEST_SNAPSHOTS = 5  # about what one request takes, in its prompt and its reply
_MOST_SNAPSHOTS = 2**16  # the scheduler spends memory on every slot, however small a snapshot is


def open_tiers(loaded: LoadedModel, files: ModelFiles, snapshots: SnapshotStore | None) -> Tiers | None:
    settings, pool = loaded.settings, PagedMemory(loaded.backend)
    host = disk = None
    if settings.host_cache:
        _check_fits("--host-cache", settings.host_cache)
        host = HostTier(settings.host_cache // pool.page_bytes)
        if host.capacity <= loaded.backend.capacity.pages:
            logger.warning("--host-cache also holds the pages that are in the KV pool, so make it larger than the pool")
    if settings.disk_cache:
        disk = DiskTier(settings.disk_cache, settings.disk_cache_size, _identity(loaded, files), pool.page_bytes)
        if not disk.capacity:
            logger.warning("--disk-cache-size is less than a page of %d bytes, so nothing is kept", pool.page_bytes)
    return Tiers(pool, host, disk, snapshots) if host or disk else None


def open_snapshots(loaded: LoadedModel, files: ModelFiles) -> SnapshotStore | None:
    if not loaded.model.description.needs_snapshots:
        return None
    settings, nbytes = loaded.settings, max(SnapshotMemory(loaded.backend).nbytes, 1)
    if settings.state_cache is None:
        capacity = max(min(_DEFAULT_STATE_CACHE, available_memory() // 4) // nbytes, _FEWEST_SNAPSHOTS)
    else:
        _check_fits("--state-cache", settings.state_cache)
        capacity = settings.state_cache // nbytes
    capacity = min(capacity, _MOST_SNAPSHOTS)
    level = logging.INFO if capacity >= _FEWEST_SNAPSHOTS else logging.WARNING
    logger.log(
        level, "--state-cache has room for %d snapshots of %s, to resume prompts from", capacity, describe_size(nbytes)
    )
    identity = f"snapshot {_identity(loaded, files)}"
    disk = DiskTier(settings.disk_cache, settings.disk_cache_size, identity, nbytes) if settings.disk_cache else None
    return SnapshotStore(nbytes, capacity, disk)


def _check_fits(flag: str, nbytes: int) -> None:
    if nbytes > (free := available_memory()):
        raise UserError(f"{flag} is more than the {describe_size(free)} of RAM that the model leaves free")


def _identity(loaded: LoadedModel, files: ModelFiles) -> str:
    """Everything that changes a page's bits. The files' times catch an edit that sampling them would miss."""
    settings = loaded.settings
    paths = [*weight_files(files), *(files.mtp_shards if loaded.model.description.prediction_layer else ())]
    weights = fingerprint(paths), [path.stat().st_mtime_ns for path in paths], settings.quantize
    arithmetic = version("ktserve"), [pool.identity for pool in loaded.backend.pools.values()], settings.expert_workers
    return repr((weights, loaded.model.description, arithmetic))
