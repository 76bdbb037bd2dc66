"""Expanded MLA and int8 KV caches in the whole backend."""

from dataclasses import replace

import numpy as np
import pytest

from engine.backends.cuda.attention.mla import ExpandedMla
from engine.backends.cuda.attention.triton_prefill import TritonPrefill
from engine.backends.cuda.self_check import Shapes
from tests.engine.cuda.whole import PAGES, logits_of, prompt_logits, settings_for, started, torch_kernels
from tests.engine.rig import FLOAT16_CACHE_ERROR, PROMPT, assert_close, chunk_of, load, logits_in_chunks


def test_long_chunks_are_expanded_and_a_decode_beside_them_is_not(tiny):
    expanded = []

    def prefill(queries, keys, *rest):
        expanded.append((len(queries), len(keys)))
        return TritonPrefill(99 << 10)(queries, keys, *rest)

    def kernels(model, device, **options):
        forms = {shape.heads: ExpandedMla(shape, prefill, 16, 1 << 16) for shape in Shapes.of(model).expanded_mla}
        return replace(torch_kernels(model, device, **options), expanded_mla=forms)

    model = tiny("deepseek_v3")
    with started(settings_for(model.folder, max_batch_size=2), kernels=kernels) as backend:
        expanded.clear()
        assert_close(prompt_logits(backend, [0, 21, 49], end=50), model.expected[:50], FLOAT16_CACHE_ERROR)
        mixed = [chunk_of(PROMPT[50:51], 50, PAGES), chunk_of(PROMPT[:17], 0, [0, 3])]
        assert_close(logits_of(backend, mixed, range(18)), model.expected[[50, *range(17)]], FLOAT16_CACHE_ERROR)
    assert set(expanded) == {(21, 21), (28, 49), (17, 17)}


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "deepseek_v4"])
def test_an_int8_cache_means_what_it_does_on_the_reference_backend(tiny, family):
    model = tiny(family)
    expected = logits_in_chunks(load(model.folder, "reference", kv_dtype="int8"), PROMPT, [0])
    with started(settings_for(model.folder, max_batch_size=1, kv_dtype="int8")) as backend:
        logits, pools = prompt_logits(backend), backend.pools
    # Medians, since rounding may tip a router's near tie.
    gap, int8_error = (np.median(np.abs(expected - other).max(axis=1)) for other in (logits, model.expected))
    assert gap < int8_error / 4
    assert all("int8" in pool.identity for pool in pools.values())
