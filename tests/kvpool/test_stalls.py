"""A disk that stops answering costs a warning, and never a request."""

import logging
import subprocess
import sys
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest

from ktcore.messages import Fetch, Fetched, Transfer
from kvpool import disk
from kvpool.folder import CacheFolder
from kvpool.snapshot_store import SnapshotStore
from kvpool.tiers import Tiers
from tests.kvpool.test_disk import PAGE_BYTES, contents, fill, key, tier
from tests.kvpool.test_tiers_properties import PAGE_SIZE, TieredRig


class Mount:
    """Reads take time by its own clock, which is the tier's too. So no real delay can make one stall."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        self.seconds_per_read = 0.0
        self.reads_before_stall = None
        self.is_back = threading.Event()
        real_read = CacheFolder.read

        def read(folder, name, parts):
            self._delay()
            return real_read(folder, name, parts)

        monkeypatch.setattr(CacheFolder, "read", read)
        monkeypatch.setattr(disk, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(disk, "STALL_SECONDS", 0.01)

    def _delay(self):
        self.now += self.seconds_per_read
        if self.reads_before_stall == 0 and not self.is_back.is_set():
            self.now += 1
            self.is_back.wait()
        elif self.reads_before_stall:
            self.reads_before_stall -= 1

    def come_back(self, cache):
        self.is_back.set()
        cache._given_up.result()


@pytest.fixture
def mount(monkeypatch):
    mount = Mount(monkeypatch)
    yield mount
    mount.is_back.set()


class Pool(dict):
    page_bytes = PAGE_BYTES

    def write(self, page, contents):
        self[page] = bytes(contents)


def test_a_fetch_ends_at_a_stalled_read_which_writes_nothing_when_it_returns(tmp_path, mount, caplog):
    pool, cache, transfer = Pool(), tier(tmp_path), Transfer([0, 1, 2], [key(0), key(1), key(2)])
    fill(cache, range(3))
    mount.reads_before_stall = 1
    with closing(Tiers(pool, None, cache)) as tiers:
        assert [tiers.fetch(Fetch(transfer)).result() for _ in range(3)] == [
            Fetched(0, 1),
            Fetched(0, 0),
            Fetched(0, 0),
        ]
        assert [(each.levelno, "cannot read" in each.message) for each in caplog.records] == [(logging.WARNING, True)]
        mount.come_back(cache)
        tiers.drain()
        assert pool == {0: contents(0)}
        assert tiers.fetch(Fetch(transfer)).result() == Fetched(0, 3)
        assert pool == {index: contents(index) for index in range(3)}


def test_a_request_computes_what_a_stalled_disk_holds(tmp_path, mount):
    rig = TieredRig(0, 30, tmp_path)
    for name, reads_before_stall in (("first", None), ("stalled", 2), ("stalled at once", 0)):
        mount.reads_before_stall = reads_before_stall
        rig.submit(name, [1] * 13, max_tokens=4)
        rig.finish()
        rig.restart_engine()
    rig.engine.close()
    assert [reply.num_cached_tokens for reply in rig.replies.values()] == [0, 2 * PAGE_SIZE, 0]
    assert rig.replies["first"].tokens == rig.replies["stalled"].tokens == rig.replies["stalled at once"].tokens


def test_a_snapshot_in_ram_serves_while_the_disk_stalls(tmp_path, mount):
    cache, keys = tier(tmp_path), [None, key(1), key(2), key(3)]
    fill(cache, [2])
    mount.reads_before_stall = 0
    with closing(SnapshotStore(PAGE_BYTES, 4, cache)) as store:
        store.put(0, contents(0))
        assert (store.search(1, keys), store.get(0)) == (None, contents(0))
        mount.come_back(cache)
        assert (store.search(1, keys), store.get(1)) == (key(2), contents(2))


def test_a_long_search_that_makes_progress_is_no_stall(tmp_path, mount):
    with closing(tier(tmp_path)) as cache:
        fill(cache, [99])
        mount.seconds_per_read = disk.STALL_SECONDS / 4
        assert cache.find([key(index) for index in range(100)]) == (key(99), contents(99))


def test_a_process_exits_while_all_its_reads_and_writes_hang(tmp_path):
    script = """
import pathlib, sys, threading, types
from ktcore.messages import Fetch, SnapshotSave, Transfer
from kvpool import disk, snapshot_store, tiers
from kvpool.folder import CacheFolder

hung = threading.Semaphore(0)
def hang(*_):
    hung.release()
    threading.Event().wait()
CacheFolder.read = CacheFolder._locked = hang
disk.STALL_SECONDS, tiers.FLUSH_SECONDS, snapshot_store.FLUSH_SECONDS = 10**6, 0, 0

for_pages, for_snapshots = (disk.DiskTier(pathlib.Path(sys.argv[1]), 10**6, "", 8) for _ in range(2))
pages = tiers.Tiers(types.SimpleNamespace(page_bytes=8), None, for_pages)
pages.fetch(Fetch(Transfer([0], [b"page"])))
store = snapshot_store.SnapshotStore(8, 4, for_snapshots)
store.put(0, memoryview(bytes(8)))
store.save(SnapshotSave(0, b"kept", to_disk=True))
threading.Thread(target=store.search, args=(1, [b"lost"])).start()
for _ in range(4):
    hung.acquire()
store.close()
pages.close()
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
