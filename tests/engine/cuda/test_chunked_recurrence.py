"""Our calls go through the installed flash-linear-attention. Without a card its kernels run in the interpreter."""

import sys

import pytest

from engine.backends.cuda.choice import KernelSelector
from engine.backends.cuda.recurrence import StateMetadata, TorchRecurrence, chunked
from engine.backends.cuda.self_check import Shapes, select_kernels
from engine.backends.cuda.self_check.comparison import compare
from engine.backends.cuda.self_check.recurrence_check import RecurrenceTrial, state_chunk
from ktcore.description import GatedDeltaNet
from tests.engine.cuda.test_choice import CARDS, EVERYTHING

pytestmark = pytest.mark.slow

NETS = {
    "gated delta net": GatedDeltaNet(2, 4, 16, 32, 4, heads_are_tiled=True),
    "kda": GatedDeltaNet(1, 1, 32, 16, 4, kda_rank=8, decay_floor=-5.0),
}


@pytest.fixture
def rules(monkeypatch, device):
    pytest.importorskip("fla")
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.kda import chunk_kda

    if device.type == "cpu":
        fit_the_interpreter(monkeypatch)
    return chunk_gated_delta_rule, chunk_kda


def fit_the_interpreter(monkeypatch):
    """It cannot time the autotuner's candidates, and its loops count in plain integers, which have no `to`."""
    import triton.language as tl
    from triton.runtime.autotuner import Autotuner

    class Counter(int):
        def to(self, dtype):
            return tl.full([], int(self), dtype)

    monkeypatch.setattr(Autotuner, "_bench", lambda *_, **__: [0.0] * 3)
    module = sys.modules["fla.ops.common.chunk_delta_h"]
    monkeypatch.setattr(module, "range", lambda *bounds: map(Counter, range(*bounds)), raising=False)


@pytest.mark.parametrize("net", NETS.values(), ids=NETS)
def test_long_chunks_beside_short_ones_leave_the_same_results_and_checkpoints(monkeypatch, device, rules, net):
    monkeypatch.setattr(chunked, "SHORTEST_CHUNK", 20)
    monkeypatch.setattr(chunked, "_MOST_HEADS", 70 * net.value_heads)
    kernel, trial = chunked.ChunkedRecurrence(TorchRecurrence(), *rules), RecurrenceTrial(net, device)
    for chunks in (
        [state_chunk(2, None, (1, 0), (2, 4)), state_chunk(90, None, (16, 2), (90, 1))],
        [state_chunk(20, 1, (20, 1)), state_chunk(1, 2, (1, 3))],
    ):
        compare(*trial.step(kernel, chunks, StateMetadata.for_step(chunks, device)))
        trial.compare_states()


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_rule_that_forgets_its_state_is_dropped_for_the_recurrent_kernel(
    monkeypatch, caplog, device, rules, is_faulty
):
    if is_faulty:
        target = "fla.ops.gated_delta_rule.chunk_gated_delta_rule"
        monkeypatch.setattr(target, lambda initial_state, **options: rules[0](**options))
    selector = KernelSelector(CARDS["4090"], EVERYTHING)
    (report,) = select_kernels(Shapes(delta_net=[GatedDeltaNet(1, 1, 16, 16, 4)]), device, selector).reports
    assert report.library == ("Triton" if is_faulty else "flash-linear-attention")
    assert ("flash-linear-attention failed its check: its result for 134 tokens" in caplog.text) == is_faulty
