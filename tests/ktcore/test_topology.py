import os

import pytest

from ktcore import hardware, topology
from ktcore.settings import Settings
from tests.ktcore.machines import EPYC, EPYC_NPS2, ONE_SOCKET, THREADRIPPER, XEON, XEON_ALTERNATING, XEON_CXL, install


@pytest.fixture
def use(tmp_path, monkeypatch):
    return lambda machine, **limits: install(machine, tmp_path, monkeypatch, **limits)


def plan(workers=None, threads=None):
    workers, threads = workers or topology.default_worker_count(), threads or hardware.usable_cores()
    return [sorted(cpus) for cpus in topology.assign_cpus(topology.usable_nodes(), workers, threads)]


def span(start, stop, step=1):
    return list(range(start, stop, step))


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        (XEON, [span(0, 8), span(8, 16)]),
        (XEON_ALTERNATING, [span(0, 16, 2), span(1, 16, 2)]),
        (XEON_CXL, [span(0, 8), span(8, 16)]),
        (EPYC, [span(0, 16), span(16, 32)]),
        (EPYC_NPS2, [span(0, 16, 2), span(16, 32, 2), span(32, 48, 2), span(48, 64, 2)]),
        (THREADRIPPER, [span(0, 4) + span(8, 12), span(4, 8) + span(12, 16)]),
    ],
)
def test_each_node_with_memory_gets_a_worker_with_a_thread_per_core(use, machine, expected):
    use(machine)
    assert plan() == expected
    assert Settings().expert_workers == len(expected)


@pytest.mark.parametrize(
    ("machine", "limits"),
    [
        (ONE_SOCKET, {}),
        (XEON, {"affinity": span(8, 16)}),
        (XEON, {"memory_nodes": "1"}),
        (XEON, {"affinity": span(0, 9)}),
    ],
)
def test_no_workers_without_two_comparable_nodes(use, machine, limits):
    use(machine, **limits)
    assert topology.default_worker_count() == 0


def test_a_kernel_without_numa_has_one_node(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {2, 3})
    assert topology.usable_nodes() == [[(2,), (3,)]]


def test_an_affinity_mask_may_leave_only_a_cores_second_thread(use):
    use(XEON, affinity=[0, 16, 17, 8, 9, 10, 26])
    assert plan() == [[0, 17], [8, 9, 10]]


def test_a_quota_is_shared_between_nodes_and_spread_over_chiplets(use):
    use(EPYC, quota=8.5)
    assert plan() == [[0, 4, 8, 12], [16, 20, 24, 28]]


@pytest.mark.parametrize(
    ("machine", "workers", "threads", "expected"),
    [
        (XEON, 2, 16, [span(0, 8), span(8, 16)]),
        (XEON, 2, 4, [[0, 1], [8, 9]]),
        (XEON_ALTERNATING, 0, 16, [span(0, 16, 2) + span(1, 16, 2)]),
        (XEON_ALTERNATING, 1, 4, [[0, 2, 1, 3]]),
        (XEON, 0, 4, []),
        (ONE_SOCKET, 1, 8, [span(0, 8)]),
        (ONE_SOCKET, 1, 7, []),
        (ONE_SOCKET, 0, 8, []),
    ],
)
def test_pinned_threads_come_in_the_order_of_their_nodes(use, machine, workers, threads, expected):
    use(machine)
    assert topology.pinned_cpus(workers, threads) == expected


def test_a_cpu_with_no_memory_of_its_own_uses_the_nearest_node(use):
    use(THREADRIPPER)
    assert topology.nodes_of([0, 8, 4, 12, 28]) == [0, 0, 2, 2, 2]


def test_threads_beyond_the_cores_go_to_siblings(use):
    use(XEON)
    assert plan(threads=19) == [[*span(0, 8), 16, 17], [*span(8, 16), 24]]


@pytest.mark.parametrize(
    ("workers", "expected"),
    [
        (1, [span(0, 16)]),
        (3, [span(0, 8), span(8, 12), span(12, 16)]),
        (4, [span(0, 4), span(4, 8), span(8, 12), span(12, 16)]),
    ],
)
def test_a_chosen_number_of_workers(use, workers, expected):
    use(XEON)
    assert plan(workers) == expected


@pytest.mark.parametrize("machine", [ONE_SOCKET, XEON_ALTERNATING, EPYC_NPS2, THREADRIPPER])
def test_any_numbers_give_every_worker_a_cpu_and_none_twice_while_cores_last(use, machine):
    use(machine)
    nodes = topology.usable_nodes()
    num_cores, num_cpus = hardware.usable_cores(), hardware.allowed_cpus()
    for workers in range(1, 65):
        for threads in (1, 5, num_cores, num_cpus):
            shares = topology.assign_cpus(nodes, workers, threads)
            cpus = [cpu for share in shares for cpu in share]
            assert len(shares) == workers and all(shares)
            assert len(cpus) == max(threads, workers)
            assert workers > num_cores or len(set(cpus)) == len(cpus)
