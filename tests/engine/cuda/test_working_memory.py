"""`plan`'s estimate of a step's VRAM, against what a step allocates at real widths on tensors with no storage."""

import os
import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import real_shapes
from benchmarks.stand_in import StandInCard, intercepting_triton
from engine.backends.cuda.attention.mla import ExpandedMla
from engine.backends.cuda.cards import Cards
from engine.backends.cuda.choice import KernelSelector
from engine.backends.cuda.experts import RoutedExperts
from engine.backends.cuda.matmul.triton_matmul import TritonMatmul
from engine.backends.cuda.model_runner import ModelRunner
from engine.backends.cuda.self_check import Shapes
from engine.backends.cuda.self_check.libraries import Libraries
from engine.backends.cuda.weights import CardWeights
from engine.backends.interface import Chunk
from engine.placement.capacity import PAGE_SIZE, Capacity
from engine.placement.devices import place
from engine.placement.working_memory import card_activation_bytes
from tests.engine.cuda.whole import triton_kernels
from tests.engine.placement.full_size import write_q8_header
from tests.engine.rig import open_path

TOKENS, CACHED = 4096, 8192
CUT = {"layers": range(5), "experts": 16, "vocabulary": 1024}
MODELS = {
    "DeepSeek-R1": lambda: real_shapes.deepseek2(**CUT),
    "DeepSeek-V4-Flash": lambda: real_shapes.deepseek4(**CUT),
    "Qwen3.8-Flash-Next": lambda: real_shapes.qwen4exp(**CUT, ngram_rows=100),
    "GLM-5.3-Flash": lambda: real_shapes.glm5next(**CUT),
}


def storages(values):
    tensors = (value for value in pytree.tree_leaves(values) if isinstance(value, torch.Tensor) and value.is_meta)
    return {id(storage): storage for storage in map(torch.Tensor.untyped_storage, tensors)}


class PeakMemory(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.peak, self._live = 0, {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        inputs, result = storages((args, kwargs)), operation(*args, **(kwargs or {}))
        for key, storage in storages(result).items():
            if key not in inputs and key not in self._live:
                self._live[key] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, key)
        self.peak = max(self.peak, sum(self._live.values()))
        return result


def runner_without_storage(model):
    """Its card holds every expert, which takes a step more than streaming a few at a time."""
    card = StandInCard()
    prefill = Libraries(KernelSelector.of(card.device), card.device).prefill("Triton")
    expanded = {shape.heads: ExpandedMla(shape, prefill) for shape in Shapes.of(model).expanded_mla}
    kernels = replace(triton_kernels(model, card.device), matmul=TritonMatmul(torch.float16), expanded_mla=expanded)
    card.device = torch.device("meta")
    cards, weights = Cards({card: kernels}), CardWeights(model, place(model, [1], has_workers=False), {card.name: card})
    runner = ModelRunner(model, cards, weights, RoutedExperts(cards, weights.expert_layers), Capacity(1, TOKENS, 1))
    runner.allocate_pool(1)
    return runner


@pytest.mark.parametrize("name", MODELS)
def test_the_estimate_is_a_little_above_a_full_step(name, tmp_path, monkeypatch):
    path = tmp_path / "model.gguf"
    nbytes = sum(write_q8_header(path, MODELS[name]()).values())
    os.truncate(path, path.stat().st_size + nbytes + 2**20)  # a hole, which reads as zeros
    monkeypatch.setattr("engine.backends.cuda.matmul.weights.upload_into", lambda *_: None)
    monkeypatch.setattr("engine.backends.cuda.expert_layer.upload_into", lambda *_: None)
    model, pages = open_path(path), [0] * ((CACHED + TOKENS) // PAGE_SIZE)
    with intercepting_triton(lambda _: None):
        runner = runner_without_storage(model)
        tables = [[0] if spec.kind == "state" else pages for spec in runner.pools.groups]
        with PeakMemory() as memory:
            runner.hidden(runner.eager_step([Chunk([0] * TOKENS, CACHED, tables, (), [0] * 8)], range(TOKENS)))
    assert memory.peak <= card_activation_bytes(model.description, TOKENS) <= 1.5 * memory.peak
