"""How a card's spare memory is divided between the KV pool and the expert cache."""

import itertools
from collections import Counter

import numpy as np
import pytest

from engine.placement.vram_arena import LayerExperts, VramBudget, divide_memory
from ktcore.errors import UserError
from ktcore.settings import Settings

PAGE, EXPERT = 256, 25600
LAYER = LayerExperts(4, EXPERT)


def divide(spare_pages, **flags):
    budget = VramBudget("cuda:0", spare_pages * PAGE, [PAGE], {0: LAYER, 1: LAYER})
    return divide_memory([budget], Settings(**flags), wanted_pages=599, useful_pages=1000)


@pytest.mark.parametrize(
    ("spare_pages", "flags", "pages", "reserved_pages", "dedicated", "shared"),
    [
        (50, {}, 49, 49, 0, 0),
        (500, {}, 499, 299, 0, 2),
        (850, {}, 649, 349, 2, 3),
        (850, {"cache_lens": 599 * 16}, 599, 299, 2, 3),
        (850, {"expert_cache": "fixed"}, 649, 649, 2, 0),
        (1300, {}, 599, 499, 7, 1),
        (10**4, {}, 1000, 1000, 8, 0),
        (700, {"gpu_experts": 1}, 499, 499, 2, 0),
        (850, {"gpu_experts": 0}, 849, 849, 0, 0),
        (10**4, {"gpu_experts": 9}, 1000, 1000, 8, 0),
    ],
)
def test_an_allocation(spare_pages, flags, pages, reserved_pages, dedicated, shared):
    allocation = divide(spare_pages, **flags)
    (arena,) = allocation.arenas
    assert (allocation.pages, allocation.reserved_pages) == (pages, reserved_pages)
    assert arena.expert_bytes(pages) == dedicated * EXPERT
    assert arena.expert_bytes(reserved_pages) == (dedicated + shared) * EXPERT


def test_the_tightest_card_sets_the_pool_and_the_other_keeps_experts():
    budgets = [
        VramBudget("cuda:0", 50 * PAGE, [PAGE], {0: LAYER}),
        VramBudget("cuda:1", 250 * PAGE, [PAGE], {1: LAYER}),
        VramBudget("cuda:2", 0, [], {}),
    ]
    allocation = divide_memory(budgets, Settings(), 99, 500)
    assert (allocation.pages, [len(arena.slots) for arena in allocation.arenas]) == (49, [0, 2, 0])


@pytest.mark.parametrize(
    ("spare_pages", "flags", "advice"),
    [
        (50, {"cache_lens": 9584}, "lower --cache-lens from 9584 to 784 or less"),
        (400, {"gpu_experts": 2}, "; lower --gpu-experts"),
        (-1, {}, "cuda:0 is too small.*; lower --chunk-size"),
    ],
)
def test_a_refusal_names_the_flag(spare_pages, flags, advice):
    with pytest.raises(UserError, match=advice):
        divide(spare_pages, **flags)


@pytest.mark.parametrize("seed", range(20))
def test_an_open_slot_touches_no_other_and_no_page_in_use(seed):
    random = np.random.default_rng(seed)
    page_bytes = (16 * random.integers(1, 40, random.integers(1, 5))).tolist()
    experts = {layer: LayerExperts(40, 256 * int(random.integers(20, 24))) for layer in range(6)}
    budget = VramBudget("cuda:0", int(random.integers(700, 1500)) * sum(page_bytes), page_bytes, experts)
    pages, reserved_pages, (arena,) = divide_memory([budget], Settings(), 1000, 2000)
    assert arena.nbytes <= budget.spare + 256 * len(page_bytes) and reserved_pages < pages
    for used in {reserved_pages, *(slot.first_page for slot in arena.slots)}:
        spans = [(slot.offset, slot.offset + slot.nbytes) for slot in arena.slots if slot.first_page >= used]
        assert all(start % 256 == 0 for start, _ in spans) and spans == [
            (slot.offset, slot.offset + slot.nbytes) for slot in arena.slots[: len(spans)]
        ]
        for start, nbytes in zip(arena.pool_offsets, page_bytes, strict=True):
            spans += [(start, start + used * nbytes), (start + pages * nbytes, start + (pages + 1) * nbytes)]
        edges = list(itertools.chain(*sorted(spans), [arena.nbytes]))
        assert edges == sorted(edges)


def test_r1_lends_most_of_a_full_contexts_pool_and_takes_it_back_evenly():
    """Q4_K_M has two sizes of expert, since some layers' down matrices are Q6_K."""
    small, large = 24_772_608, 28_557_312
    experts = {layer: LayerExperts(256, large if layer % 2 else small) for layer in range(58)}
    budget = VramBudget("cuda:0", 10241 * 61 * 18432, [18432] * 61, experts)
    pages, reserved_pages, (arena,) = divide_memory([budget], Settings(), 10240, 10240)
    assert pages == 10240 and arena.expert_bytes(pages) == 0
    assert arena.expert_bytes(reserved_pages) > 0.85 * budget.spare
    assert 0.4 * budget.spare < arena.expert_bytes(pages // 2) <= 0.5 * budget.spare
    halfway = Counter(slot.nbytes for slot in arena.slots if slot.first_page >= pages // 2)
    assert 0.8 < halfway[small] / halfway[large] < 1.25
