"""Which buckets are captured."""

import pytest

from engine.backends.cuda.graphs import bucket_sizes
from ktcore.settings import Settings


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
