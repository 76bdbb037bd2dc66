"""The expert cache's policy, and the benchmark that compares it with others."""

import functools
import itertools

import numpy as np
import pytest

from benchmarks.expert_cache import Step, optimum, replay
from engine.placement.cache_policy import EMPTY, CachePolicy

SIZES = np.full((2, 8), 100)


def token(*experts):
    """One token that chooses these experts in both layers."""
    return np.tile(np.bincount(experts, minlength=8), (2, 1))


def filled(slots=4, counts=None, **options):
    policy = CachePolicy([100] * slots, SIZES, 1000 * token(0, 1) if counts is None else counts)
    policy.fill(**options)
    return policy


def follow(policy, steps):
    for counts in steps:
        policy.observe(counts)
        policy.finish(policy.choose())
    return sorted(policy.owners.tolist())


def test_the_starting_set_goes_by_an_experts_share_of_its_layer():
    # The last layer sees only the tokens whose logits are wanted, so its counts are smaller.
    counts = np.array([[2400, 2600, 3000, 2000, 0, 0, 0, 0], [5, 0, 0, 95, 0, 0, 0, 0]])
    assert filled(4, counts).owners.tolist() == [11, 2, 1, 0]
    assert filled(4, counts, most_per_layer=2).owners.tolist() == [11, 2, 1, 8]
    assert filled(4, 0 * counts).owners.tolist() == [0, 8, 1, 9]


def test_it_follows_a_change_of_subject_but_not_a_stray_token():
    policy = filled()
    assert follow(policy, [token(0, 1), token(0, 1), token(6, 7)] * 50) == [0, 1, 8, 9] and policy.num_evictions == 0
    assert follow(policy, [token(4, 5)] * 200) == [4, 5, 12, 13] and policy.num_evictions == 4


def test_even_routing_causes_few_copies():
    random = np.random.default_rng(0)
    steps = [Step(token(*random.choice(8, 2, replace=False)), True) for _ in range(500)]
    hits, copies = replay(CachePolicy([100] * 4, SIZES, 0 * SIZES), steps)
    assert copies < 0.05 * (4 * len(steps) - hits)


def test_a_long_prompt_warms_the_cache_and_the_workload_outlasts_it():
    policy = filled(6, 1000 * token(0, 0, 1, 2))
    assert follow(policy, [10**6 * token(6, 7), 0 * SIZES]) == [0, 6, 7, 8, 14, 15]
    assert policy.scores()[1] > 0.5 and policy.scores()[3] < 0.01


def test_a_layer_that_a_step_skips_keeps_its_experts():
    assert follow(filled(), [token(4, 5) * [[1], [0]]] * 200) == [4, 5, 8, 9]


def test_an_expert_takes_only_a_slot_of_its_size_and_padding_takes_none():
    sizes = np.array([[100] * 8, [200] * 6 + [0] * 2])
    policy = CachePolicy([200, 100, 200, 100], sizes, 0 * sizes)
    policy.fill()
    follow(policy, [token(4, 5) * [[1], [0]] + token(2, 3) * [[0], [1]]] * 50)
    assert (set(policy.owners[::2]), set(policy.owners[1::2])) == ({10, 11}, {4, 5})


@pytest.mark.parametrize(("nbytes", "in_flight"), [(100, 2), (2**30, 1)])
def test_refills_in_flight_are_bounded_and_not_ready(nbytes, in_flight):
    policy = CachePolicy([nbytes] * 4, np.full((2, 8), nbytes), 0 * SIZES)
    policy.fill()
    policy.observe(1000 * token(4, 5))
    slots = policy.choose()
    assert len(slots) == in_flight and policy.choose() == []
    assert sorted([*policy.ready_slots, *slots]) == [0, 1, 2, 3]
    policy.finish(slots)
    assert len(policy.ready_slots) == 4 and policy.choose()


def test_closing_slots_costs_the_coldest_experts_and_opening_them_brings_those_back():
    policy = filled(4, np.array([[400, 300, 200, 200, 0, 0, 0, 0], [1] * 8]))
    policy.observe(token(3, 3, 3, 1, 1, 0) * [[100], [0]])
    before = policy.owners.copy()
    ((source, target),) = policy.resize(2)
    assert policy.owners.tolist() == [3, 1, EMPTY, EMPTY] and (before[source], before[target]) == (3, 0)
    assert policy.resize(3) == [] and follow(policy, [0 * SIZES]) == [EMPTY, 0, 1, 3]


@pytest.mark.parametrize("seed", range(5))
def test_the_optimum_is_the_best_of_all_schedules(seed):
    random = np.random.default_rng(seed)
    used = [frozenset(random.choice(6, 2, replace=False).tolist()) for _ in range(12)]
    is_scored = (random.random(len(used)) < 0.8).tolist()

    @functools.cache
    def best(number, candidates):
        if number == len(used):
            return 0
        sets = map(frozenset, itertools.combinations(candidates, 2))
        return max(
            is_scored[number] * len(held & used[number]) + best(number + 1, held | used[number]) for held in sets
        )

    steps = [
        Step(np.bincount([*each], minlength=6)[None], scored) for each, scored in zip(used, is_scored, strict=True)
    ]
    assert optimum(steps, 2).hits == best(0, frozenset(range(6)))
