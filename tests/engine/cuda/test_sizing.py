"""How spare memory is divided, which buckets are captured, and when streaming is chosen."""

import numpy as np
import pytest

from engine.backends.cuda.graphs import bucket_sizes
from engine.backends.cuda.sizing import VramBudget, divide_memory
from ktcore.errors import UserError
from ktcore.settings import Settings

PAGE, EXPERT = 10, 1000
UNCOUNTED = {0: np.zeros(4, np.int64), 1: np.zeros(4, np.int64)}
# The last layer sees only the tokens whose logits are wanted, so its counts are smaller.
COUNTED = {0: np.array([2400, 2600, 3000, 2000]), 1: np.array([5, 0, 0, 95])}


def divide(spare, counts=COUNTED, **flags):
    budget = VramBudget("cuda:0", spare, PAGE, {0: EXPERT, 1: EXPERT})
    return divide_memory([budget], counts, Settings(**flags), wanted_pages=99, useful_pages=500)


@pytest.mark.parametrize(
    ("spare", "flags", "pages", "experts"),
    [
        (500, {}, 49, {0: [], 1: []}),
        (2000, {}, 99, {0: [], 1: [3]}),
        (4500, {}, 149, {0: [1, 2], 1: [3]}),
        (4500, {"cache_lens": 99 * 16}, 99, {0: [1, 2], 1: [3]}),
        (5000, {"counts": UNCOUNTED}, 99, {0: [0, 1], 1: [0, 1]}),
        (2500, {"gpu_experts": 1}, 49, {0: [2], 1: [3]}),
        (4500, {"gpu_experts": 0}, 449, {0: [], 1: []}),
        (10**6, {"gpu_experts": 9}, 500, {0: [0, 1, 2, 3], 1: [0, 1, 2, 3]}),
    ],
)
def test_an_allocation(spare, flags, pages, experts):
    assert divide(spare, **flags) == (pages, experts)


def test_the_tightest_card_sets_the_pool_and_the_other_keeps_experts():
    budgets = [
        VramBudget("cuda:0", 500, PAGE, {0: EXPERT}),
        VramBudget("cuda:1", 2500, PAGE, {1: EXPERT}),
        VramBudget("cuda:2", 0, 0, {}),
    ]
    assert divide_memory(budgets, COUNTED, Settings(), 99, 500) == (49, {0: [], 1: [0, 3]})


@pytest.mark.parametrize(
    ("spare", "flags", "advice"),
    [
        (500, {"cache_lens": 1584}, "lower --cache-lens from 1584 to 784 or less"),
        (4000, {"gpu_experts": 2}, "; lower --gpu-experts"),
        (-1, {}, "cuda:0 is too small.*; lower --chunk-size"),
    ],
)
def test_a_refusal_names_the_flag(spare, flags, advice):
    with pytest.raises(UserError, match=advice):
        divide(spare, **flags)


@pytest.mark.parametrize(
    ("flags", "chunk_size", "sizes"),
    [
        ({"max_batch_size": 1, "speculate": "off"}, 512, [1]),
        ({"max_batch_size": 20, "speculate": "off"}, 512, [1, 2, 4, 8, 16, 20]),
        ({"max_batch_size": 2}, 12, [1, 2, 4, 8, 12]),
        ({"max_batch_size": 8, "use_cuda_graph": False}, 512, []),
    ],
)
def test_buckets(flags, chunk_size, sizes):
    assert bucket_sizes(Settings(**flags), chunk_size) == sizes
