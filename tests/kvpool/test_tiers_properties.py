"""The real scheduler, pool, tiers, threads and files under random traffic, damage and restarts."""

import tempfile
import threading
from array import array
from collections import deque
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from ktcore.messages import Fetch, Fetched, PageMove, Step, Transfer
from kvpool.disk import DiskTier
from kvpool.folder import CacheFolder
from kvpool.host import HostTier
from kvpool.page_copies import PageCopies
from kvpool.tiers import Tiers
from tests.scheduler.model_engine import ModelEngine
from tests.scheduler.rig import Rig

PAGE_SIZE, NUM_PAGES, BLOCK = 2, 10, 4096


class TieredEngine(ModelEngine):
    """Its samples are hashes of what its pages hold, so a wrong copy changes a reply."""

    page_bytes = 4 * PAGE_SIZE

    def attach(self, host_pages, disk_pages, folder):
        self.host = HostTier(host_pages) if host_pages else None
        self.disk = DiskTier(folder, disk_pages * BLOCK, "", self.page_bytes) if disk_pages else None
        self.real_tiers, self._futures = Tiers(self, self.host, self.disk), deque()
        self._copies = PageCopies(self, NUM_PAGES, self.reserve_pages, self.real_tiers)
        return self

    def read(self, page):
        return memoryview(array("i", self._slots[self._span(page)]).tobytes())

    def write(self, page, contents):
        self._slots[self._span(page)] = array("i", bytes(contents))

    def move(self, source, target):
        self.write(target, self.read(source))

    def written_pages(self, chunk):
        return chunk.new_pages[0]

    def start_transfers(self, step):
        self._futures += self._copies.start(step)

    def fetch_pages(self, transfer):
        return self._futures.popleft().result()

    def close(self):
        self.real_tiers.flush()  # closing alone gives the disk only a few seconds
        self.real_tiers.close()


class TieredRig(Rig):
    def __init__(self, *tiers, **limits):
        self._tiers, self.engine = tiers, None
        super().__init__(page_size=PAGE_SIZE, num_pages=NUM_PAGES, chunk_size=6, has_tiers=True, max_draft=2, **limits)

    def new_engine(self, ready):
        if self.engine:
            self.engine.close()
        return TieredEngine(ready).attach(*self._tiers)


class TiersMachine(RuleBasedStateMachine):
    rig = None
    short_leases = mock.patch("kvpool.elastic.LEASE_STEPS", 6)

    @initialize(sizes=st.sampled_from([(30, 0), (0, 30), (12, 40), (3, 5)]), reserved=st.sampled_from([None, 2]))
    def start(self, sizes, reserved):
        self.short_leases.start()
        self.temporary = tempfile.TemporaryDirectory()
        self.folder, self.sizes = CacheFolder(Path(self.temporary.name)), sizes
        self.rig = TieredRig(*sizes, Path(self.temporary.name), num_reserved_pages=reserved)

    @rule(stems=st.lists(st.integers(0, 3), min_size=1, max_size=3), length=st.integers(3, 13))
    def submit(self, stems, length):
        for stem in stems:
            self.rig.submit(str(len(self.rig.submits)), [stem] * length, max_tokens=6)

    @rule(num_steps=st.sampled_from([1, 3, 40]))
    def run(self, num_steps):
        for _ in range(num_steps):
            self.rig.send()
            if self.rig.is_busy:
                self.rig.complete()

    @rule()
    def cancel(self):
        for name in [name for name, reply in self.rig.replies.items() if reply.finish_reason is None][:1]:
            self.rig.cancel(name)

    @rule()
    def restart(self):
        self.rig.restart_engine()

    @precondition(lambda self: self.sizes[1])
    @rule(stride=st.integers(1, 4))
    def corrupt(self, stride):
        self.rig.engine.real_tiers.flush()
        for path in sorted(self.folder.path.glob("*.page"))[::stride]:
            path.write_bytes(path.read_bytes()[:-1] + b"!")

    @invariant()
    def the_books_balance_and_the_caps_hold(self):
        self.rig.scheduler.audit()
        with self.folder._locked():
            assert len(self.folder.entries()) <= self.sizes[1]
        if host := self.rig.engine.host:
            with host._lock:
                assert len(host._pages) <= self.sizes[0]

    def teardown(self):
        if self.rig:
            self.short_leases.stop()
            self.rig.finish()
            self.rig.engine.close()
            self.temporary.cleanup()


TestTiers = TiersMachine.TestCase
TestTiers.settings = settings(max_examples=40, stateful_step_count=25, derandomize=True, deadline=None, database=None)


def test_a_sequence_that_is_too_long_for_a_tier_keeps_its_head(tmp_path):
    rig = TieredRig(2, 4, tmp_path)
    for name in ("first", "again"):
        rig.submit(name, [1] * 19, max_tokens=1)
        rig.finish()
        rig.engine.real_tiers.flush()  # closing would wait only for seconds
        rig.restart_engine()
    assert rig.replies["again"].num_cached_tokens == rig.replies["again"].start.num_disk_tokens == 4 * PAGE_SIZE


def test_a_stuck_disk_holds_up_no_step_and_loses_no_page(tmp_path, monkeypatch):
    is_free = threading.Event()
    monkeypatch.setattr(DiskTier, "open", lambda _: is_free.wait(60))
    engine = TieredRig(0, 8, tmp_path).engine
    engine.real_tiers.save(Transfer([0], [bytes(32)]))
    engine.real_tiers.wait_for_saves([0])
    assert engine.real_tiers.fetch(Fetch(Transfer([1], [bytes(32)]))).result() == Fetched(0, 1)
    assert not CacheFolder(tmp_path).entries()
    is_free.set()
    engine.real_tiers.flush()
    engine.close()
    assert len(CacheFolder(tmp_path).entries()) == 1


@pytest.mark.parametrize("change", [{"num_used_pages": 1}, {"moves": [PageMove(2, 1)]}], ids=["given up", "moved into"])
def test_a_page_outlasts_its_slow_save(tmp_path, monkeypatch, change):
    """The save reads its page only once somebody waits for it."""
    engine, key, is_awaited = TieredRig(8, 0, tmp_path).engine, bytes(32), threading.Event()
    engine.write(1, contents := array("i", [7, 8]).tobytes())
    look_up, wait = engine.host.get, engine.real_tiers.wait_for_saves

    def wait_for_saves(pages):
        if 1 in pages:
            is_awaited.set()
        wait(pages)

    monkeypatch.setattr(engine.host, "get", lambda key: is_awaited.wait(60) and look_up(key))
    monkeypatch.setattr(engine.real_tiers, "wait_for_saves", wait_for_saves)
    engine.start_transfers(Step(0, [], [], [], saves=[Transfer([1], [key])]))
    engine.start_transfers(Step(1, [], [], [], **change))
    is_awaited.set()
    engine.close()
    assert bytes(engine.read(1)) != contents == bytes(look_up(key))
