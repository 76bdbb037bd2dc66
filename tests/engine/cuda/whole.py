"""Starts the whole cuda backend in this process, with real expert workers."""

import itertools
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.stand_in import StandInCard, intercepting_triton
from engine.backends.cuda import graphs, measuring, startup
from engine.backends.cuda.attention import TorchAttention
from engine.backends.cuda.choice import KernelSelector
from engine.backends.cuda.fused.triton_fused import TritonFused
from engine.backends.cuda.matmul.torch_matmul import TorchMatmul
from engine.backends.cuda.recurrence import TorchRecurrence
from engine.backends.cuda.rowwise.torch_rowwise import TorchRowwise
from engine.backends.cuda.self_check import Kernels, Shapes
from engine.backends.cuda.self_check.libraries import Libraries
from engine.backends.cuda.sparse import TorchSparse
from engine.experts.client import ExpertWorkers
from engine.model import open_model
from engine.placement.routing_counts import RoutingCounts
from ktcore.files.locate import locate_model
from ktcore.settings import Settings
from tests.engine.rig import FLOAT16_CACHE_ERROR, PROMPT, RigCapacity, chunk_of, fitted, poisoned

EXPERT_BYTES = 3 * 64 * 64 * 4
PAGES = [4, 1, 5, 2]
# Steps of 21 and 28 tokens are eager. Then graphs take 3 tokens with a padded row, 2, 1 and 1.
STARTS = [0, 21, 49, 52, 54, 55]
_SETTLED = {"backend": "cuda", "cpu_infer": 1, "mmap": "none", "chunk_size": 32, "max_batch_size": 4, "cache_lens": 96}


class CapturedTorchAttention(TorchAttention):
    suits_graphs = True  # in a pool this small


class CapturedTorchSparse(TorchSparse):
    suits_graphs = True


def torch_kernels(model, device, **options):
    """Hundreds of times quicker than the interpreter, for tests that are not about kernels."""
    heads = Shapes.of(model).attention
    attention = {each: CapturedTorchAttention(each) for each in heads}
    return Kernels(
        torch.float32, TorchMatmul(), TorchRowwise(), attention, TorchRecurrence(), CapturedTorchSparse(), reports=[]
    )


def fused_kernels(model, device, **options):
    """torch's, but for the fused kernels and with them the hand-off by signals."""
    return replace(torch_kernels(model, device, **options), fused=TritonFused())


def triton_kernels(model, device, **options):
    """Unchecked, since the checks take the interpreter longer than a model does."""
    libraries = Libraries(KernelSelector.of(device), device)
    heads = Shapes.of(model).attention
    attention = {each: libraries.attention("Triton", each) for each in heads}
    matmul, rowwise = libraries.matmul("Triton"), libraries.rowwise("Triton")
    recurrence, sparse = libraries.recurrence("Triton"), libraries.sparse("Triton")
    return Kernels(torch.float16, matmul, rowwise, attention, recurrence, sparse, [], libraries.fused("Triton"))


def settings_for(path, **flags):
    return Settings(model=str(path), **{**_SETTLED, "expert_workers": 0, "speculate": "off", **flags})


@contextmanager
def workers_for(path, count=1, **flags):
    """Yields the settings of an engine for them, and their processes."""
    with ExitStack() as stack:
        runtime_dir = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short enough for sockets
        settings = settings_for(path, expert_workers=count, runtime_dir=runtime_dir, **flags)
        processes = []
        for index in range(count):
            variables = settings.to_variables() | {"KT_WORKER_INDEX": str(index)}
            command = [sys.executable, "-m", "engine.experts.daemon"]
            processes.append(stack.enter_context(subprocess.Popen(command, env=variables)))
            stack.callback(processes[-1].kill)
        yield settings, processes


@contextmanager
def started(settings, cards=None, *, kernels=torch_kernels, load=(), pages=6, rehearses=False, **flags):
    """With `kernels=None` the backend chooses and checks its own. Otherwise it saves the time of some trial steps."""
    settings = Settings(**settings.model_dump() | flags)
    model = open_model(settings, locate_model(settings))
    capacity = RigCapacity(pages=pages, tokens=32, outputs=8)
    counts = RoutingCounts(model.description)
    counts.add(load)
    with ExitStack() as stack:
        workers = None
        if settings.expert_workers:
            workers = stack.enter_context(closing(ExpertWorkers(settings, model, capacity.tokens)))
        with ExitStack() as patches:
            if kernels:
                patches.enter_context(mock.patch.object(startup, "checked_kernels", kernels))
            if kernels and not rehearses:
                patches.enter_context(mock.patch.object(graphs, "measure_graphs", lambda *_: defaultdict(int)))
                patches.enter_context(mock.patch.object(measuring, "rehearse"))
            backend = startup.start_backend(cards or [StandInCard()], model, capacity, settings, workers, counts)
        yield poisoned(backend)


def logits_of(backend, chunks, outputs=None):
    outputs = range(sum(len(chunk.tokens) for chunk in chunks)) if outputs is None else outputs
    return np.array([row.logits.cpu().numpy().copy() for row in backend.run(fitted(backend, chunks), list(outputs))])


def prompt_logits(backend, starts=STARTS, end=None):
    spans = zip(starts, [*starts[1:], end or len(PROMPT)], strict=True)
    chunks = [chunk_of(PROMPT[start:end], start, PAGES, 1, PROMPT[:start]) for start, end in spans]
    return np.concatenate([logits_of(backend, [chunk]) for chunk in chunks])


def churning_logits(backend):
    """PROMPT's logits and the cache's hits, checking that experts were evicted and that their successors were used.

    The workers finish each step's refills before the next, except before the long step, which so has some in flight.
    """
    experts, logits, hits, refilled_hits = backend.runner.experts, [], 0, 0
    first = {index: layer.held for index, layer in experts.layers.items()}
    for start, end in itertools.pairwise([0, 12, 17, 19, 21, 49, 52, 55, 56]):
        before = {index: (layer.held, layer.load.cpu().clone()) for index, layer in experts.layers.items()}
        logits.append(logits_of(backend, [chunk_of(PROMPT[start:end], start, PAGES, 1, PROMPT[:start])]))
        for index, (held, load) in before.items():
            tokens = (experts.layers[index].load.cpu() - load).tolist()
            hits += sum(tokens[expert] for expert in held)
            refilled_hits += sum(tokens[expert] for expert in held if expert not in first[index])
        if end != 21:
            experts.feed.drain()
    assert refilled_hits and sum(cache.policy.num_evictions for cache in experts.caches)
    return np.concatenate(logits), hits


def two_cards():
    return [StandInCard(0), StandInCard(1)]


def assert_no_value_is_read(backend, vocab_size=258):
    """Fake tensors have no values, so reading one raises. A Triton launch takes only addresses and scalars."""
    graph = backend.graphs[-1]
    with pytest.MonkeyPatch.context() as patch, intercepting_triton(lambda _: None):
        patch.setattr(StandInCard, "queue", lambda *_: None)
        patch.setattr(StandInCard, "synchronize", lambda _: pytest.fail("the step waited for a card"))
        with FakeTensorMode(allow_non_fake_inputs=True):
            assert backend.runner.logits(graph.step).rows.values.shape == (graph.rows, vocab_size)


def assert_within_card_rounding(logits, expected):
    """A card may round both sides of each of a layer's eight matmuls to float16. That can tip a router's near tie."""
    errors = np.abs(logits - expected).max(axis=1) / np.abs(expected).max()
    assert np.quantile(errors, 0.9) < FLOAT16_CACHE_ERROR + 2 * 8 * 2 * 2.0**-11
    assert np.median(errors[-7:]) < FLOAT16_CACHE_ERROR + 2 * 8 * 2 * 2.0**-11
