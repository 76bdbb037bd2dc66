"""The kernels of sparse attention, hyper-connections and KDA compile for real cards, at real models' shapes."""

import os
from dataclasses import replace

import pytest
import torch

from benchmarks.ahead_of_time import SHARED_BYTES, compile_launches
from engine.backends.cuda.attention import LayerCache
from engine.backends.cuda.recurrence import DeltaVectors, StateMetadata, new_states
from engine.backends.cuda.recurrence.triton_recurrence import TritonRecurrence
from engine.backends.cuda.rowwise.triton_rowwise import TritonRowwise
from engine.backends.cuda.sparse import CacheView, SparseGroup, SparseMetadata
from engine.backends.cuda.sparse.triton_sparse import TritonSparse
from engine.backends.interface import Chunk
from ktcore.description import Compressor, GatedDeltaNet, HyperConnections, Indexer, KvSpec, RoutingRule

META = torch.device("meta")
STEPS = (1, 2), (1, 9000), (3, 9001), (700, 300)  # a chunk's tokens and its start
V4_WINDOW = KvSpec(1, 512, 512, latent=True, window=128, is_sparse=True)
# The query heads, the caches, and the indexer of the last of them.
MODELS = {
    "deepseek-v4": (
        64,
        [V4_WINDOW, replace(V4_WINDOW, window=None, tokens_per_entry=4)],
        Indexer(64, 128, 512, 1e-6, compressor=Compressor(4, 128, overlaps=True)),
    ),
    "glm-5": (64, [KvSpec(1, 576, 512, latent=True, is_sparse=True)], Indexer(32, 128, 2048, 1e-6)),
    "qwen3.8": (
        24,
        [KvSpec(2, 256, 256, is_sparse=True)],
        Indexer(4, 128, 512, 1e-6, None, 0, Compressor(4, 128, False), weighs_heads=False, span=4, selects_tail=True),
    ),
    "minimax-m3": (
        64,
        [KvSpec(4, 128, 128, is_sparse=True)],
        Indexer(4, 128, 16, 1e-6, weighs_heads=False, span=128, local_blocks=1),
    ),
}


def empty(*shape):
    return torch.empty(shape, device=META)


def view_of(spec, rows, start):
    group = SparseGroup.of(spec, [spec], 1024)
    metadata = SparseMetadata.for_step(group, [Chunk([0] * rows, start, [range(1024)])], META)
    return CacheView(metadata, LayerCache(spec, 1024, META, entries=group.entries_per_page))


def launch_sparse(capability, names):
    kernel = TritonSparse(SHARED_BYTES[capability], 80)
    for heads, specs, indexer in map(MODELS.get, names):
        for rows, start in STEPS:
            keys, weights = view_of(indexer.cache, rows, start), empty(rows, indexer.heads)
            kernel.write_cache(keys, empty(rows, 128), empty(rows, 128))
            queries = empty(rows, indexer.heads * 128)
            selection = kernel.select(keys, indexer, queries, weights if indexer.weighs_heads else None)
            *views, last = (view_of(spec, rows, start) for spec in specs)
            queries, sinks = empty(rows, heads * specs[0].key_size), empty(heads) if views else None
            kernel.attend_sparse([*views, last._replace(selection=selection)], queries, 0.1, sinks)
            if compressor := indexer.compressor:
                bias = empty(compressor.ratio * compressor.width) if compressor.is_gated else None
                kernel.compress(view_of(compressor.open_groups("indexer"), rows, start), compressor, bias)


def launch_others(capability):
    heavy, rowwise, streams = Compressor(128, 512), TritonRowwise(), empty(3, 4 * 7168)
    TritonSparse(SHARED_BYTES[capability], 80).compress(view_of(heavy.open_groups("attn"), 1, 0), heavy, empty(1 << 16))
    rule = HyperConnections(4, 20, 1e-6, True)
    reading, writing, mixing = rowwise.stream_weights(empty(3, 24), rule, empty(3), empty(24))
    rowwise.spread(rowwise.merge_streams(streams, 4, reading), 4, writing, streams, mixing)
    rowwise.rms_norm(streams, empty(4 * 7168), 1e-6)
    rowwise.rms_norm(empty(3, 4 * 2560), empty(4, 2560), 1e-6, 2560)
    rowwise.route(empty(3, 256), RoutingRule(6, "sqrt_softplus", True, 1.5), None, empty(256), empty(3, 6))

    net = GatedDeltaNet(64, 64, 128, 128, taps=4, kda_rank=128, decay_floor=-5.0)
    metadata, vectors = StateMetadata.for_step([Chunk([0], 1, [[0]])], META), DeltaVectors(empty(64), empty(8192))
    inputs = empty(1, net.channels), empty(1, net.dt_size), empty(1, 64)
    TritonRecurrence().delta_rule(metadata, new_states(net.recurrent_state, 1, META), net, vectors, *inputs)
    TritonRecurrence().convolve(metadata, empty(2, 9 * 10240), empty(10 * 10240), empty(1, 10240))


def launch(capability, names):
    launch_sparse(capability, names)
    if "deepseek-v4" in names:
        launch_others(capability)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "name"), [(61, "glm-5"), (86, "deepseek-v4"), (90, "qwen3.8"), (120, "minimax-m3")]
)
def test_they_compile_and_no_step_needs_another_variant(capability, name):
    names = list(MODELS) if os.environ.get("COMPILE_EVERY_MODEL") else [name]
    kernels = compile_launches(launch, capability, names)
    # A norm over DeepSeek-V4-Pro's four streams spills a few words. A tile that is too large spills kilobytes.
    assert [kernel for kernel in kernels if kernel.stack > 128] == []
    for kernel_name in ("attend_entries", "score_keys"):
        variants = [kernel for kernel in kernels if kernel.name == kernel_name]
        assert [kernel.uses_tensor_cores for kernel in variants] == [capability >= 80] * len(names)
