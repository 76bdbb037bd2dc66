"""Counts the nodes that one MoE layer adds to a decode step's CUDA graph. It needs no card.

    python -m benchmarks.graph_nodes

It captures a step on a stand-in card, at a model's real shapes and with Triton's kernels, once with two layers and once
with three, and lists the difference. Experts are shared between the card's cache and the workers. No kernel is run.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch

import cpp_ext
from benchmarks.stand_in import StandInCard, intercepting_triton
from engine.backends.cuda.cards import Cards
from engine.backends.cuda.choice import KernelSelector
from engine.backends.cuda.driver import Card
from engine.backends.cuda.experts import RoutedExperts
from engine.backends.cuda.hand_off import HandOff
from engine.backends.cuda.model_runner import ModelRunner
from engine.backends.cuda.self_check import Kernels, Shapes
from engine.backends.cuda.self_check.libraries import Libraries
from engine.backends.cuda.self_check.samples import SAMPLES, random_model
from engine.backends.cuda.weights import CardWeights
from engine.experts.handshake import channel_shape
from engine.model import Model
from engine.placement.capacity import Capacity
from engine.placement.devices import place

MODELS = "DeepSeek-V3", "Qwen3-235B"
_CONTEXT = 4096  # long enough for attention to split it, which takes a second kernel
_PROCESSORS = 128


class _ListingCard(StandInCard):
    """Keeps the names of the nodes that it captures."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes: Counter[str] = Counter()

    def begin_capture(self) -> Callable[[], Callable[[], None]]:
        end, capture = super().begin_capture(), self._capture
        assert capture

        def list_and_end() -> Callable[[], None]:
            self.nodes.update(name for node in capture.nodes if (name := _name_of(node)))
            return end()

        return list_and_end


def _name_of(node: Any) -> str | None:
    """None for an allocation, which leaves nothing in a graph."""
    if not isinstance(node, functools.partial):
        return "event record"
    subject = node.args[0]
    if isinstance(subject, int):
        return "host function"
    if hasattr(subject, "fn"):
        return f"kernel {subject.fn.__name__}"
    return None if "empty" in str(subject) else "copy" if "copy_" in str(subject) else f"kernel {subject}"


def count_nodes(name: str = MODELS[0], tokens: int = 1) -> dict[str, int]:
    """By name. Triton's interpreter must be on."""
    few, more = (_capture(name, layers, tokens) for layers in (2, 3))
    return dict(more - few)


def _capture(name: str, layers: int, tokens: int) -> Counter[str]:
    sample, listing = SAMPLES[name], _ListingCard()
    card = cast(Card, listing)
    model = random_model(replace(sample, layers=sample.layers * layers))
    cards = Cards({card: _triton_kernels(model)})
    with tempfile.TemporaryFile() as memory, intercepting_triton(lambda _: None):
        weights = CardWeights(model, place(model, [2**40], None, has_workers=True), {card.name: card})
        experts, shape = RoutedExperts(cards, weights.expert_layers), channel_shape(model, tokens, 1)
        for layer in experts.layers.values():
            layer.use_arena(torch.empty(layer.slot_bytes, dtype=torch.uint8))
        memory.truncate(shape.size_in_bytes)
        experts.hand_off = HandOff(cpp_ext.Channel(memory.fileno(), shape, []), card)
        experts.hand_off.uses_signals = True
        runner = ModelRunner(model, cards, weights, experts, Capacity(1, tokens, tokens))
        runner.allocate_pool(1)
        step = runner.bucket_step(tokens, _CONTEXT)
        runner.refill(step, [])
        runner.logits(step)  # which loads the vectors
        with cards.capturing():
            runner.logits(step)
    return listing.nodes


def _triton_kernels(model: Model) -> Kernels:
    device = torch.device("cpu")
    selector = KernelSelector.of(device)
    libraries = Libraries(replace(selector, card=replace(selector.card, processors=_PROCESSORS)), device)
    attention = {heads: libraries.attention("Triton", heads) for heads in Shapes.of(model).attention}
    others = libraries.recurrence("Triton"), libraries.sparse("Triton")
    fused = libraries.fused("Triton")
    return Kernels(
        torch.float16, libraries.matmul("Triton"), libraries.rowwise("Triton"), attention, *others, [], fused
    )


def main() -> None:
    for name in MODELS:
        for tokens in (1, 8):
            nodes = count_nodes(name, tokens)
            print(f"{name}, a bucket of {tokens}: {sum(nodes.values())} nodes", json.dumps(nodes), flush=True)


if __name__ == "__main__":
    if os.environ.get("TRITON_INTERPRET") != "1":  # Triton reads it when it is imported
        sys.exit(subprocess.call([sys.executable, *sys.orig_argv[1:]], env={**os.environ, "TRITON_INTERPRET": "1"}))
    main()
