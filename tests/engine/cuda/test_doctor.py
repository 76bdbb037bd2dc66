"""The doctor's checks of a card, and the benchmark, on a stand-in and on a real one."""

import subprocess
import sys

import pytest
import torch

from benchmarks.gpu import Benchmark, Sizes
from benchmarks.stand_in import StandInCard
from engine.backends.cuda.attention import TorchAttention
from engine.backends.cuda.matmul.torch_matmul import TorchMatmul
from engine.backends.cuda.self_check.libraries import Libraries
from ktcore.description import (
    Dense,
    Experts,
    GatedDeltaNet,
    GroupedQueryAttention,
    LatentAttention,
    Layer,
    ModelDescription,
    Rope,
    RoutingRule,
)
from ktcore.settings import Settings
from ktserve.doctor import cards, run_doctor

ROPE, EXPERTS = Rope((1.0, 0.1) * 4, 1.0, True), Experts(4, 32, RoutingRule(2), Dense(32))
MLA = LatentAttention(2, None, 32, 16, 16, 0.2, ROPE, 1e-6)
SLIDING = GroupedQueryAttention(2, 1, 16, 0.2, ROPE, window=20, has_sinks=True)
TINY = ModelDescription(
    32, 32, 64, 1e-6, tuple(Layer(mixer, EXPERTS) for mixer in (GatedDeltaNet(1, 1, 16, 16, 4), SLIDING, MLA))
)


@pytest.fixture
def card(monkeypatch):
    torch.set_num_threads(1)
    monkeypatch.setattr(cards, "SAMPLES", {"tiny": TINY})
    monkeypatch.setattr(cards, "COPIED_BYTES", 1 << 16)
    card = StandInCard()
    card.activate()
    return card


@pytest.mark.slow
def test_a_card_is_examined_and_a_dropped_kernel_fails(card, monkeypatch):
    class Wrong(TorchMatmul):
        def linear(self, *arguments):
            return 2 * super().linear(*arguments)

    monkeypatch.setattr(Libraries, "matmul", lambda _, library: Wrong() if library == "Triton" else TorchMatmul())
    findings = list(cards.examine_card(card, Settings()))
    assert [finding.subject.strip() for finding in findings if finding.status] == ["linear"], findings
    assert {"from RAM", "host functions", "  attention", "  delta_net", "  experts"} <= {
        finding.subject for finding in findings
    }
    assert findings[-1].text == "tiny: those for [1, 2, 4] tokens agree with an eager step"


@pytest.mark.slow
def test_the_benchmark_runs_to_its_end(card, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")  # which leaves only torch's kernels: the interpreter is slow
    monkeypatch.setattr(TorchAttention, "suits_graphs", True)
    sizes = Sizes(
        contexts=(32,), chunk=16, long_matmuls=(16,), batch=2, layers=2, vocabulary=100, rounds=1, bytes_beyond_cache=1
    )
    report = "\n".join(Benchmark(card, sizes, no_flash_attn=False).run({"tiny": TINY}))
    assert "failed" not in report
    for line in (
        "torch, 1 x 16 tokens",
        "torch, 2 x 1 tokens",
        "times cuBLAS",
        "graph, 1 x 1",
        "sliding",
        "delta net",
        "top-p",
    ):
        assert line in report


@pytest.mark.slow
def test_the_benchmark_skips_without_a_card(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = subprocess.run([sys.executable, "-m", "benchmarks.gpu"], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout[:14]) == (0, "skipped: torch")


@pytest.mark.gpu
def test_this_machine_passes(capsys):
    assert run_doctor([]) == 0, capsys.readouterr().out
