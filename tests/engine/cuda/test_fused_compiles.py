"""The fused kernels compile for cards old and new, at DeepSeek-V3's shapes, and a layer has few enough of them."""

from types import SimpleNamespace

import pytest
import torch

from benchmarks.ahead_of_time import compile_launches
from engine.backends.cuda.attention import LayerCache
from engine.backends.cuda.fused import MappedChannel, Norm, RopeRows, Sum
from engine.backends.cuda.fused.triton_fused import TritonFused
from ktcore.description import KvSpec, Rope

pytestmark = pytest.mark.slow

HIDDEN = 7168


def integers(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype)


def launch_all(capability):
    workers = 1 if capability < 80 else 2  # Triton makes a constant of a one
    fused, x, norm = TritonFused(), torch.empty(3, HIDDEN), Norm(torch.empty(HIDDEN), 1e-6)
    routing = integers(3, 8), torch.empty(3, 1, dtype=torch.bool), *integers(2, 256, dtype=torch.int64)
    rows = torch.empty(3, HIDDEN + 16), integers(3, 8), torch.empty(3, 8), torch.empty(workers, 3, HIDDEN + 16)
    channel = MappedChannel(*rows, integers(1), integers(2), integers(1), integers(workers, 32))
    job = fused.submit(*routing, channel, 5, x, torch.empty(3, 8))[1]
    fused.add_and_norm(Sum.of(x, x, x).plus(Sum((), job)), norm)

    metadata = SimpleNamespace(device=SimpleNamespace(row_pages=integers(3), row_slots=integers(3)))
    queries = RopeRows(torch.empty(3, 128 * 192), 192, 128, None)
    keys = RopeRows(torch.empty(3, 576), 576, 512, Norm(torch.empty(512), 1e-6))
    angles = Rope((1.0,) * 32, 1.0, True), torch.empty(32), integers(3)
    fused.rope_and_cache(queries, keys, None, *angles, metadata, LayerCache(KvSpec(1, 576, 512, True), 1, x.device))

    # Qwen3.5's, with M-RoPE.
    queries, keys = (RopeRows(torch.empty(3, heads * 256), 256, 0, Norm(torch.empty(256), 1e-6)) for heads in (16, 2))
    angles = Rope((1.0,) * 32, 1.0, False, axes=(0, 1) * 16), torch.empty(64), torch.empty(3, 3)
    fused.rope_and_cache(queries, keys, keys.values, *angles, metadata, LayerCache(KvSpec(2, 256, 256), 1, x.device))


@pytest.mark.parametrize("capability", [61, 90])
def test_they_compile(capability):
    assert {kernel.name for kernel in compile_launches(launch_all, capability)} == {
        "divide",
        "add_and_norm",
        "rope_and_cache",
    }


def test_a_deepseek_layer_is_at_most_18_nodes_and_all_are_kernels():
    from benchmarks.graph_nodes import count_nodes

    nodes = count_nodes("DeepSeek-V3")
    assert 0 < sum(nodes.values()) <= 18 and all(name.startswith("kernel") for name in nodes), nodes
