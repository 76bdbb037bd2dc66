"""The fused kernels against the reference's separate operations."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from engine.backends.cuda.attention import LayerCache
from engine.backends.cuda.fused import Norm, RopeRows, Sum
from engine.backends.cuda.fused.triton_fused import TritonFused
from engine.backends.interface import Chunk
from engine.backends.reference.operations import ReferenceOperations
from engine.model.operations import RopeInput
from engine.weights.tensor import from_array
from ktcore.description import KvSpec, Rope
from tests.engine.cuda.matmul.oracle import normal

POSITIONS, PAGES, SLOTS = [3, 160_000, 160_001], [1, 0, 1], [15, 2, 0]
# The cache, the pairs that rotate, and for queries and keys their heads, size, rotated part's offset and norm's size.
CASES = {
    "gqa": (KvSpec(3, 12, 12, False), 6, (9, 12, 0, 0), (3, 12, 0, 0)),
    "norms and a partial rope": (KvSpec(5, 600, 600, False), 4, (10, 600, 0, 600), (5, 600, 0, 600)),
    "mla": (KvSpec(1, 52, 40, True), 6, (4, 28, 16, 0), (1, 52, 40, 40)),
    "no rope": (KvSpec(1, 40, 40, True), 0, (4, 16, 16, 0), (1, 40, 40, 40)),
}


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("spec", "pairs", "of_queries", "of_keys"), CASES.values(), ids=CASES)
def test_rope_and_cache(device, spec, pairs, of_queries, of_keys, interleaved):
    rope = Rope(tuple(np.geomspace(1, 1e-4, pairs, dtype=np.float32).tolist()), 1.2, interleaved)
    theirs, ours = [], []
    for seed, (heads, size, offset, norm_size) in enumerate((of_queries, of_keys)):
        x, weight = 3 * normal(3, heads * size, seed=seed), normal(norm_size, seed=seed + 2)
        theirs.append(RopeInput(x, size, offset, from_array(weight.numpy()) if norm_size else None))
        ours.append(RopeRows(x.to(device), size, offset, Norm(weight.to(device), 2.0) if norm_size else None))
    values = None if spec.latent else (1e5 * normal(3, spec.heads * spec.value_size, seed=4)).to(device)
    reference, stored = ReferenceOperations(), []
    reference.begin_step([Chunk([0], 3, []), Chunk([0, 0], 160_000, [])], [])
    reference.write_cache = lambda *arguments: stored.extend(arguments[2:])
    expected = reference.rope_and_cache(0, spec, rope, 2.0, *theirs, values)

    positions, pages, slots = (torch.tensor(each, device=device).int() for each in (POSITIONS, PAGES, SLOTS))
    metadata = SimpleNamespace(device=SimpleNamespace(row_pages=pages, row_slots=slots))
    cache, expected_cache = LayerCache(spec, 2, device), LayerCache(spec, 2, device)
    expected_cache.store(metadata, *(rows.to(device) for rows in stored))
    frequencies = torch.tensor(rope.frequencies, device=device)
    actual = TritonFused().rope_and_cache(*ours, values, rope, frequencies, positions, metadata, cache)
    assert_close(actual.cpu(), expected if spec.latent else expected.half())
    assert_close(cache.data, expected_cache.data)


@pytest.mark.parametrize("has_norm", [False, True])
def test_add_and_norm(device, has_norm):
    x, y, z, weight = 1e6 * normal(7, 301), (1e4 * normal(7, 301, seed=1)).half(), normal(7, 301, seed=2), normal(301)
    total = Sum.of(x.to(device)).plus(Sum.of(y.to(device)).plus(Sum.of(z.to(device)), -2), 0.5)
    added, normed = TritonFused().add_and_norm(total, Norm(weight.to(device), 1e11) if has_norm else None)
    expected = x + 0.5 * (y.float() - 2 * z)
    assert_close(added.cpu(), expected)
    if has_norm:
        expected = ReferenceOperations().rms_norm(expected, from_array(weight.numpy()), 1e11)
    assert_close(normed.cpu(), expected)
