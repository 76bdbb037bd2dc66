"""The real scheduler, cache manager, runner and tiers, on many mixes of caches.

The backend is a toy. Each entry and state is a hash of all that its layer could see, and so are the logits. So one
wrong byte in any group changes the reply. The oracle runs the same layers on plain lists, a token at a time.
"""

import random
import zlib
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import pytest

from engine.placement.capacity import PAGE_SIZE, Capacity, page_size_for
from engine.sampling.sampler import HostSampler
from engine.speculation.policy import DraftPolicy
from ktcore.description import (
    CompressedAttention,
    Compressor,
    Dense,
    Indexer,
    KvSpec,
    Layer,
    ModelDescription,
    Rope,
    StateSpec,
)
from tests.engine.stepping import BATCH, CHUNK, Stepper, stores_for
from tests.tiny_models import VOCAB_SIZE

KEYS, WINDOW = KvSpec(2, 64, 64), KvSpec(1, 64, 64, window=24)
INDEXER, POOLED_INDEXER = KvSpec(1, 32, 0), KvSpec(1, 32, 0, tokens_per_entry=4)
BY_4, BY_128 = (KvSpec(1, 64, 64, tokens_per_entry=ratio) for ratio in (4, 128))
OPEN_4, OPEN_128, DELTA = StateSpec("compressor", 8), StateSpec("compressor", 128), StateSpec("delta rule", 64)
V4 = CompressedAttention(1, 64, 1, 1, 1, window=128, rope=Rope((), 1, True))
V4_INDEXER = Indexer(1, 32, 8, 0, compressor=Compressor(4, 32, overlaps=True))
V4_BY_4 = replace(V4, compressor=Compressor(4, 64, overlaps=True), indexer=V4_INDEXER)
V4_BY_128 = replace(V4, compressor=Compressor(128, 64))
# Each layer's caches, and the tokens in a page.
MODELS = {
    "an indexer beside the keys": ([(KEYS, INDEXER), (KEYS,)], 16),
    "a delta net and a pooled indexer": ([(DELTA,), (KEYS, OPEN_4, POOLED_INDEXER)], 16),
    "a window, a compressed cache and a state": (
        [(WINDOW,), (WINDOW, OPEN_4, BY_4, POOLED_INDEXER), (WINDOW, OPEN_128, BY_128)],
        128,
    ),
    "two windows": ([(WINDOW,), (KvSpec(1, 8, 8, window=70),), (KEYS,)], 16),
    "DeepSeek-V4's windows of 8 and 128, beside pages of 128": ([V4_BY_4.caches, V4_BY_128.caches], 128),
}


@dataclass(frozen=True)
class Mixer:
    caches: tuple


def digest(*values):
    return zlib.crc32(np.array(values, np.uint32))


def forward(description, token, position, entries):
    """`entries(layer, spec, first, stop)` gives views of those entries. A state is entry 0."""
    x = token
    for layer, mixer in enumerate(layer.mixer for layer in description.layers):
        for spec in mixer.caches:
            if spec.kind == "state":
                (state,) = entries(layer, spec, 0, 1)
                x = state[0] = digest(x, state[0] if position else 0)
                continue
            count, is_open = divmod(position + 1, spec.tokens_per_entry)
            visible = entries(layer, spec, max(count - (spec.window or count), 0), count)
            if not is_open:
                visible[-1][0] = x
            x = digest(x, *(entry[0] for entry in visible))
    # Mostly a short cycle, so that drafts are often right, and often not.
    return x, (token + 1) % 3 if x % 4 else x % 3


def expected_reply(description, prompt, length):
    """Its tokens, and the score of each."""
    memory, tokens, scores = {}, list(prompt), []

    def entries(layer, spec, first, stop):
        kept = memory.setdefault((layer, spec), [])
        kept += [[0] for _ in range(len(kept), stop)]
        return kept[first:stop]

    for position in range(len(prompt) + length - 1):
        x, token = forward(description, tokens[position], position, entries)
        if position + 1 == len(tokens):
            tokens.append(token)
            scores.append(HostSampler().score(logits_of(x, token), token, 0))
    return tokens[len(prompt) :], scores


def logits_of(x, token):
    logits = np.zeros(VOCAB_SIZE, np.float32)
    logits[token] = 1 + x % 4096 / 4096
    return logits


class ToyPool:
    def __init__(self, pages, layers, entries):
        self.data = np.full((pages, layers, entries, 1), 0xBAD, np.uint32)
        self.nbytes = self.data[0].nbytes

    def read(self, page, out):
        out[:] = self.data[page].ravel().view(np.uint8)

    def write(self, page, source):
        self.data[page].ravel().view(np.uint8)[:] = source


class ToyBackend:
    predictor, sampler = None, HostSampler()

    def __init__(self, description, pool_tokens):
        self._description, self._groups = description, description.cache_groups
        page_size = page_size_for(self._groups)
        self.capacity, self.pools = Capacity(pool_tokens // page_size, CHUNK, 16, BATCH), {}
        for spec, layers in self._groups.items():
            entries = {"state": 1, "window": PAGE_SIZE}.get(spec.kind) or page_size // spec.tokens_per_entry
            self.pools[spec] = ToyPool(self.capacity.pool_size(spec), len(layers), entries)

    def run(self, chunks, outputs):
        self._num_chunks, rows = len(chunks), [row for chunk in chunks for row in self._rows(chunk)]
        return (logits_of(*rows[row]) for row in outputs)

    def reserve_pages(self, num_pages):
        """Its pages are all its own."""

    def finite_chunks(self):
        return [True] * self._num_chunks

    def _rows(self, chunk):
        tables = dict(zip(self.pools, chunk.tables, strict=True))
        states = {spec: self.pools[spec].data[table] for spec, table in tables.items() if spec.kind == "state"}

        def entries(layer, spec, first, stop):
            data, table = (states[spec], [0]) if spec in states else (self.pools[spec].data, tables[spec])
            pages, size = data[:, self._groups[spec].index(layer)], data.shape[2]
            return [pages[table[entry // size], entry % size] for entry in range(first, stop)]

        for count, token in enumerate(chunk.tokens, 1):
            yield forward(self._description, token, chunk.start + count - 1, entries)
            if (slot := dict(chunk.kept_states).get(count)) is not None:
                for spec, state in states.items():
                    self.pools[spec].data[slot] = state[0]


class ToyStepper(Stepper):
    def __init__(self, description, pool_tokens, folder=None):
        self.description, self.guides, backend = description, None, ToyBackend(description, pool_tokens)
        self.start(backend, "ngram", *stores_for(backend, 20, folder))

    def check(self, prompt, reply):
        self.finish(reply)
        assert (reply.tokens, reply.scores) == expected_reply(self.description, prompt, len(reply.tokens))
        return reply

    def ask(self, prompt, length):
        return self.check(prompt, self.submit(prompt, length, stop_tokens=(), num_logprobs=0))


@pytest.fixture(params=MODELS)
def model(request, monkeypatch):
    monkeypatch.setattr(DraftPolicy, "exponent", 0.05)  # so that how much is drafted does not depend on this machine
    layers, page_size = MODELS[request.param]
    return ModelDescription(VOCAB_SIZE, 1, 4096, 0, tuple(Layer(Mixer(each), Dense(1)) for each in layers)), page_size


def prompt_of(length, seed):
    return random.Random(seed).choices(range(3), k=length)


def test_equal_specs_form_a_group_across_layers():
    layers = tuple(Layer(Mixer(each), Dense(1)) for each in [(WINDOW,), (WINDOW, OPEN_4, BY_4), (WINDOW, BY_128, BY_4)])
    groups = ModelDescription(1, 1, 1, 0, layers).cache_groups
    assert list(groups.items()) == [(WINDOW, [0, 1, 2]), (OPEN_4, [1]), (BY_4, [1, 2]), (BY_128, [2])]


def test_a_hit_is_the_longest_position_from_which_every_group_resumes(model):
    description, page_size = model
    server, prompt = ToyStepper(description, 2048), prompt_of(300, 0)
    reply = server.ask(prompt, 110).tokens
    is_paged = all(spec.kind == "paged" for spec in description.cache_groups)
    assert server.ask(prompt, 3).num_cached_tokens == 300 // page_size * page_size
    assert server.ask(prompt + reply, 3).num_cached_tokens == (400 if is_paged else 384)
    # Nobody has forked here before, so there are pages but no snapshot, until the first fork has taken one.
    forks = [server.ask(prompt[:130] + [token] * 9, 3).num_cached_tokens for token in (5, 6)]
    assert forks == [128 if is_paged else 0, 128]


def test_a_next_turn_that_drops_the_generation_prompt_loses_at_most_its_page(model):
    server, prompt = ToyStepper(model[0], 1024), prompt_of(288, 0)
    server.ask(prompt + [7] * 6, 1)
    assert server.ask(prompt[:270] + [5] * 9, 1).num_cached_tokens == 256


def test_crowded_requests_are_preempted_and_draft_and_change_nothing(model):
    server = ToyStepper(model[0], 768)
    prompts = [prompt_of(130, seed % 2) + prompt_of(7 * seed + 1, seed) for seed in range(5)]
    replies = [server.submit(prompt, 260, stop_tokens=(), num_logprobs=0) for prompt in prompts]
    assert [len(server.check(*pair).tokens) for pair in zip(prompts, replies, strict=True)] == [260] * 5
    num_accepted = sum(len(result.tokens[1:]) for outcome in server.outcomes for result in outcome.results)
    assert 0 < num_accepted < sum(outcome.num_drafted for outcome in server.outcomes)
    assert server.scheduler.num_preemptions > 0


def test_every_group_comes_back_from_disk_in_another_engine(model, tmp_path):
    description, page_size = model
    cached = []
    for _ in range(2):
        server = ToyStepper(description, 512, tmp_path)
        with closing(server.tiers):
            cached.append(server.ask(prompt_of(300, 0), 8).start.num_disk_tokens)
            server.tiers.flush()  # closing alone gives the disk only a few seconds
            server.snapshots.flush()
    assert cached == [0, 300 // page_size * page_size]
