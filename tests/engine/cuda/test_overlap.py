"""The engine's loop on a stand-in card, with a real scheduler. The oracle is the plain runner and host sampler."""

import itertools
import os
import random
import re
import threading
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from llguidance import LLMatcher

from benchmarks import step_overhead
from benchmarks.stand_in import Event, StandInCard
from cpp_ext import WorkerLost
from engine import daemon
from engine.backends.cuda import driver
from engine.backends.cuda.attention import AttentionMetadata
from engine.backends.cuda.graphs import Graph
from engine.backends.interface import Chunk
from engine.placement.capacity import Capacity
from engine.sampling.guide import Guide, Guides
from engine.sampling.sampler import HostSampler
from engine.speculation import drafters
from engine.speculation.drafters import NgramDrafter
from engine.speculation.policy import DraftPolicy
from engine.startup.loading import LoadedModel
from engine.step import runner
from engine.step.overlap import OverlappedRunner
from ktcore.errors import UserError
from ktcore.files.locate import locate_model
from ktcore.link import PeerJoined
from ktcore.messages import Sampling, StepResult, Submit, decode, encode
from ktcore.vocabulary.load import load_vocabulary
from scheduler.request import Request
from tests.engine import rig
from tests.engine.cuda import whole
from tests.engine.stepping import BATCH, Stepper, stores_for
from tests.tiny_models import VOCAB_SIZE

PROMPT = rig.random_tokens(9, seed=3) * 3
TWO_TOKENS = [(97, 30.0), (98, 29.0)]  # so that a random model repeats itself, and many drafts are right


class Done(Exception):
    pass


class Harness(Stepper):
    """Stands in for the daemon's listener. Behind it, the scheduler answers every result at once."""

    def __init__(self, backend, settings, **features):
        self.vocabulary = load_vocabulary(None, {}, locate_model(settings).folder)
        self.guides = Guides(self.vocabulary, VOCAB_SIZE, BATCH)
        self.settings, self.watch, self.on_result = settings, mock.Mock(), lambda: None
        self.start(backend, settings.speculate, *stores_for(backend, 8), **features)
        self._messages = [PeerJoined()]

    def serve(self):
        loaded = LoadedModel(self.settings, rig.open_path(self.settings.model), self.backend, None, mock.Mock())
        self.sockets = (os.eventfd(1),)  # always readable
        try:
            daemon._Daemon(loaded, locate_model(self.settings), None, self.snapshots).run(self, self.watch)
        except Done:
            self.scheduler.audit()
        finally:
            os.close(self.sockets[0])

    def receive(self):
        if not self.scheduler.num_running + self.scheduler.num_waiting + len(self.scheduler._in_flight):
            raise Done
        messages, self._messages = self._messages, []
        messages += [decode(encode(step)) for step in iter(self.scheduler.next_step, None)]
        while self._send_rows():
            messages += [decode(encode(step)) for step in iter(self.scheduler.next_step, None)]
        return [(b"scheduler", message) for message in messages]

    def send(self, peer, message):
        if isinstance(message, StepResult):
            self.outcomes.append(message)
            for update in self.scheduler.complete(message):
                self.replies[update.request_id].add(update)
            self.on_result()
        return True


class OnTheHost:
    """A backend whose logits go to the host's sampler."""

    sampler = HostSampler()

    def __init__(self, backend):
        self._backend = backend

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def run(self, chunks, outputs):
        return (row.logits.cpu().numpy() for row in self._backend.run(chunks, outputs))


@pytest.fixture(autouse=True)
def nothing_depends_on_the_clock(monkeypatch):
    torch.set_num_threads(1)
    monkeypatch.setattr(DraftPolicy, "record", lambda *_: None)
    monkeypatch.setattr(daemon, "_SECONDS_BETWEEN_PROFILES", 1e9)
    for name in ("_MASK_WAIT_SECONDS", "_LONE_MASK_WAIT_SECONDS"):
        monkeypatch.setattr(runner, name, 60)


@contextmanager
def harness_for(folder, speculate="ngram", **options):
    settings = whole.settings_for(folder, speculate=speculate, max_batch_size=1, cache_lens=256)
    with (
        mock.patch.object(whole, "RigCapacity", lambda **_: Capacity(16, 32, 8, BATCH)),
        mock.patch("engine.backends.cuda.graphs._agrees", lambda *_: True),
        whole.started(settings, **options) as backend,
    ):
        yield Harness(backend, settings)


def submit_a_mix(stepper):
    penalties = {"repetition_penalty": 1.02, "presence_penalty": 0.3, "frequency_penalty": 0.05}
    grammar = LLMatcher.grammar_from_regex("(abc[01]){20}")
    stepper.scheduler.submit(Request(Submit("scored", PROMPT, Sampling(num_logprobs=2), 1, [], score_prompt=True)))
    return [
        stepper.replies["scored"],
        stepper.submit(PROMPT, 30, temperature=0.7, top_p=0.95, logit_bias=TWO_TOKENS, num_logprobs=1, **penalties),
        stepper.submit(PROMPT[:5], 20, temperature=1.0, top_k=2, grammar=grammar, seed=1),
    ]


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next"])
def test_replies_are_those_of_the_plain_runner_and_the_hosts_sampler(tiny, family):
    with harness_for(tiny(family).folder) as harness:
        replies = submit_a_mix(harness)
        harness.serve()
        plain = Harness(OnTheHost(harness.backend), harness.settings)
        expected = [plain.finish(reply) for reply in submit_a_mix(plain)]
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in expected]
    for ours, theirs in zip(replies, expected, strict=True):
        scores = [[each.logprob for each in reply.prompt_scores + reply.scores] for reply in (ours, theirs)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-5)
    longest = {each.request_id: 0 for outcome in harness.outcomes for each in outcome.results}
    for each in (each for outcome in harness.outcomes for each in outcome.results):
        longest[each.request_id] = max(longest[each.request_id], len(each.tokens))
    assert sorted(longest.values())[1] > 1, "both long replies had drafts accepted"


@pytest.mark.gpu
def test_on_a_real_card_replies_are_those_of_the_plain_runner(tiny, caplog):
    with harness_for(tiny("deepseek_v3").folder, cards=driver.find_cards()[:1], kernels=None) as harness:
        replies = submit_a_mix(harness)
        harness.serve()
        plain = Harness(OnTheHost(harness.backend), harness.settings)
        assert [reply.tokens for reply in replies] == [plain.finish(reply).tokens for reply in submit_a_mix(plain)]
    assert "not prepared ahead" not in caplog.text


def note_calls(monkeypatch, log, **methods):
    def noting(letter, original):
        return lambda *arguments: log.append(letter) or original(*arguments)

    for letter, (owner, name) in methods.items():
        monkeypatch.setattr(owner, name, noting(letter, getattr(owner, name)))


def test_between_two_decode_steps_nothing_is_planned_searched_or_sent(tiny, monkeypatch):
    with harness_for(tiny("llama").folder) as harness:
        log = []
        harness.submit(PROMPT[:9], 34, stop_tokens=(), temperature=50.0, top_p=0.95)
        harness.on_result = lambda: log.append("s")
        harness.watch.check_mapped.side_effect = lambda: log.append("m")
        calls = {"L": (Graph, "launch"), "f": (AttentionMetadata, "fill"), "r": (NgramDrafter, "_find")}
        note_calls(monkeypatch, log, w=(Event, "synchronize"), W=(StandInCard, "synchronize"), **calls)
        harness.serve()
    # Launch; check the files and send the last result; wait for the uploads, fill the next step, and wait for this one.
    assert len(re.findall("Lmswfw(?=L)", "".join(log))) >= 15, "".join(log)


def test_a_client_that_leaves_costs_two_more_steps_at_most(tiny):
    with harness_for(tiny("llama").folder, "off") as harness:
        harness.submit(PROMPT[:9], 50, stop_tokens=())
        harness.on_result = lambda: len(harness.outcomes) == 5 and harness.scheduler.cancel("0")
        harness.serve()
    assert sum(bool(outcome.results) for outcome in harness.outcomes) <= 5 + 2


@pytest.mark.parametrize("fault", ["files", "worker"])
def test_a_fault_sends_no_token_of_its_step_and_lets_the_card_finish(tiny, monkeypatch, fault):
    with harness_for(tiny("llama").folder, "off") as harness:
        log, error = [], UserError if fault == "files" else WorkerLost
        check = mock.Mock(side_effect=[None] * 4 + [error("failed")])
        owner, name = (
            (harness.watch, "check_mapped") if fault == "files" else (harness.backend.runner.experts, "check_workers")
        )
        monkeypatch.setattr(owner, name, check)
        note_calls(monkeypatch, log, L=(Graph, "launch"), W=(StandInCard, "synchronize"))
        harness.submit(PROMPT[:9], 50, stop_tokens=())
        with pytest.raises(error):
            harness.serve()
    assert len(harness.outcomes) == 4 and log[-2:] == ["L", "W"]


def test_a_wrong_guess_is_not_used(tiny):
    model, tables = tiny("llama"), [whole.PAGES]
    guesses = [Chunk([0] * 3, 19, tables), Chunk([0] * 4, 20, tables), Chunk([0] * 3, 20, [whole.PAGES[::-1]])]
    with whole.started(whole.settings_for(model.folder)) as backend:
        for guess in guesses:
            backend.launch([Chunk(rig.PROMPT[:20], 0, tables)], [])
            backend.prepare([[guess]])
            backend.wait()
            logits = [row.logits.numpy() for row in backend.run([Chunk(rig.PROMPT[20:23], 20, tables)], [0, 1, 2])]
            rig.assert_close(logits, model.expected[20:23], rig.FLOAT16_CACHE_ERROR)


def test_preparing_is_dropped_with_a_warning_if_it_changes_a_result(tiny, monkeypatch, caplog):
    settings = whole.settings_for(tiny("llama").folder, max_batch_size=1)
    with whole.started(settings, rehearses=True) as backend:
        assert backend.can_prepare(1)
    monkeypatch.setattr(AttentionMetadata, "replace_tokens", lambda *_: None)
    with whole.started(settings, rehearses=True) as backend:
        assert not backend.can_prepare(1) and "not prepared ahead" in caplog.text


def test_a_late_mask_loses_only_time(tiny, monkeypatch):
    options = {"grammar": LLMatcher.grammar_from_regex("(abc[01]){20}"), "temperature": 1.0}
    with harness_for(tiny("llama").folder) as harness:
        expected = harness.generate(PROMPT[:5], 20, **options).tokens
        chance, wait_for = random.Random(0), OverlappedRunner._wait_for
        monkeypatch.setattr(OverlappedRunner, "_wait_for", lambda *late: wait_for(*late) and chance.random() < 0.6)
        late = Harness(harness.backend, harness.settings)
        reply = late.submit(PROMPT[:5], 20, **options)
        late.serve()
    assert reply.tokens == expected and any(not each.tokens for outcome in late.outcomes for each in outcome.results)


def test_an_anticipated_search_finds_what_a_fresh_one_does(monkeypatch):
    chance = random.Random(0)
    ours, plain = NgramDrafter([1]), NgramDrafter([1])
    monkeypatch.setattr(ours, "_find", mock.Mock(wraps=ours._find))
    for _ in range(500):
        drafts = [token for token, _ in itertools.islice(ours.guesses(), chance.randrange(4))]
        is_copying, num_searches = ours._length >= 16, ours._find.call_count
        ours.anticipate(drafts)
        tokens = [*drafts[: chance.randrange(5)], chance.randrange(3)]
        for token in tokens:
            ours.note(token), plain.note(token)
        assert list(ours.guesses()) == list(plain.guesses())
        assert is_copying or len(tokens) > 2 or ours._find.call_count == num_searches


def test_searching_ahead_is_bounded_and_left_out_once_the_card_is_done(tiny, monkeypatch):
    searches = mock.Mock(wraps=drafters._find_matches)
    monkeypatch.setattr(drafters, "_find_matches", searches)
    NgramDrafter(PROMPT[:12]).anticipate([1] * 15)
    assert searches.call_count == 2 and drafters._find_matches(np.zeros(5000, np.uint32)) is None
    monkeypatch.setattr(Event, "query", lambda _: True)
    with harness_for(tiny("llama").folder) as harness:
        harness.submit(PROMPT[:9], 3)
        harness.serve()
    assert searches.call_count == 3


def test_a_slow_grammars_drafts_take_one_thread_and_stop_when_they_are_late(tiny, monkeypatch):
    gate, forks, num_masks, follow = threading.Event(), [], [], Guide._follow

    def slow_follow(fork, *arguments):
        forks.append(fork)
        gate.wait()
        num_masks.append(len(masks := follow(fork, *arguments)))
        return masks

    def wait_for_the_next_tokens_mask(runner, mask):
        return any(mask is each.guide.mask for each in runner._batch.chunks) and not mask.exception()

    monkeypatch.setattr(Guide, "_follow", slow_follow)
    monkeypatch.setattr(OverlappedRunner, "_wait_for", wait_for_the_next_tokens_mask)
    with harness_for(tiny("llama").folder) as harness:
        harness.submit(PROMPT[:5], 24, grammar=LLMatcher.grammar_from_regex("(abc){20}"))
        try:
            harness.serve()
        finally:
            gate.set()
    forks[0]._guides.threads.shutdown()
    assert sum(outcome.num_drafted > 0 for outcome in harness.outcomes) > 3 and num_masks == [0]


@pytest.mark.slow
def test_the_benchmark_serves_its_scripted_replies():
    new, copied = step_overhead.measure([200], steps=5)
    assert new.tokens_per_step < 1.5 < copied.tokens_per_step
