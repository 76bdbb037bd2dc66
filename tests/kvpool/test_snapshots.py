from contextlib import closing

from ktcore.messages import SnapshotSave
from kvpool.checkpoints import SnapshotPool
from kvpool.snapshot_store import SnapshotStore
from tests.kvpool.test_disk import PAGE_BYTES, contents, fill, kept, key, tier


def test_a_snapshot_that_pages_pushed_off_the_disk_is_written_again(tmp_path):
    with closing(SnapshotStore(PAGE_BYTES, 4, tier(tmp_path, identity="snapshot"))) as store:
        for _ in range(2):
            fill(tier(tmp_path), range(8))
            assert kept(tier(tmp_path, identity="snapshot")) == []
            store.put(3, contents(0))
            store.save(SnapshotSave(3, key(0), to_disk=True))
            store.flush()
            assert kept(tier(tmp_path, identity="snapshot")) == [0]


def test_a_search_reads_nothing_from_before_a_snapshot_that_is_in_ram(tmp_path):
    fill(tier(tmp_path), [0])
    with closing(SnapshotStore(PAGE_BYTES, 4, tier(tmp_path))) as store:
        assert store.search(0, [key(0), None, key(2)]) is None
        assert store.search(0, [key(0), key(1), key(2)]) == key(0)


def test_pinned_snapshots_outlast_newer_ones_within_a_quarter_of_the_room():
    pool = SnapshotPool(8, [])
    for index in range(20):
        pool.publish(slot := pool.allocate(), key(index))
        pool.release(slot)
        if index < 3:
            pool.pin(key(index))
    assert [index for index in range(20) if key(index) in pool] == [1, 2, *range(14, 20)]


def test_a_new_scheduler_inherits_the_snapshots_whose_keys_are_known():
    with closing(SnapshotStore(PAGE_BYTES, 4)) as store:
        for slot in range(3):
            store.put(slot, contents(slot))
            store.save(SnapshotSave(slot, key(slot), to_disk=False))
        store.put(1, contents(9))  # and its scheduler was lost before it could name this one
        pool = SnapshotPool(4, store.keys())
    pool.audit([])
    assert [pool.acquire(key(index)) for index in range(3)] == [0, None, 2]
