"""Which buckets are captured."""

import pytest

from engine.placement.working_memory import bucket_sizes
from ktcore.settings import Settings


@pytest.mark.parametrize(
    ("flags", "chunk_size", "sizes"),
    [
        ({"max_batch_size": 1, "speculate": "off"}, 512, [1]),
        ({"max_batch_size": 20, "speculate": "off"}, 512, [1, 2, 4, 8, 16, 20]),
        ({"max_batch_size": 2}, 12, [1, 2, 4, 8, 12]),
        ({"max_batch_size": 8, "use_cuda_graph": False}, 512, []),
        ({"max_batch_size": 12, "expert_workers": 0}, 512, [1, 2, 4, 8, 16, 24, 32, 48, 64, 96]),
        ({"max_batch_size": 12, "expert_workers": 1}, 512, [1, 2, 4, 8, 16, 24, 32, 48, 64]),
        ({"max_batch_size": 70, "expert_workers": 1}, 512, [1, 2, 4, 8, 16, 24, 32, 48, 64, 70]),
    ],
)
def test_buckets(flags, chunk_size, sizes):
    assert bucket_sizes(Settings(**flags), chunk_size) == sizes
