"""Drafts change how many steps a reply takes, and nothing else."""

import random

import numpy as np
import pytest
from llguidance import LLMatcher

from engine.speculation.drafters import MAX_DRAFT, MAX_MTP_DRAFT, MtpDrafter, NgramDrafter
from engine.speculation.policy import DraftPolicy
from ktcore.messages import Thought
from tests.engine.rig import PROMPT, read_weights, write_weights
from tests.engine.stepping import Stepper

# Few likely tokens, so that a random model repeats itself often but not always.
NARROW = [(token, 30.0) for token in (40, 41, 42)]
SAMPLINGS = [
    {},
    {"logit_bias": NARROW, "temperature": 0.7, "seed": 1},
    {"logit_bias": NARROW, "temperature": 1.5, "seed": 2, "top_p": 0.9, "frequency_penalty": 0.1},
    {"grammar": LLMatcher.grammar_from_regex("(abcde[01]){12}"), "temperature": 1.0},
    {"logit_bias": NARROW, "temperature": 0.3, "thought": Thought("<t>", "</t>", True, 50)},
]


def replies_of(stepper):
    replies = [stepper.submit(PROMPT[i:], 100, num_logprobs=2, **sampling) for i, sampling in enumerate(SAMPLINGS)]
    return [stepper.finish(reply) for reply in replies]


def assert_same_replies(folder, speculate, monkeypatch, num_cached=144):
    monkeypatch.setattr(DraftPolicy, "exponent", 0.05)  # so that how much is drafted does not depend on this machine
    plain, drafting = Stepper(folder), Stepper(folder, speculate)
    assert replies_of(drafting) == replies_of(plain)
    num_drafted = sum(outcome.num_drafted for outcome in drafting.outcomes)
    num_accepted = sum(len(result.tokens[1:]) for outcome in drafting.outcomes for result in outcome.results)
    assert 0 < num_accepted < num_drafted

    # The pages that those replies left behind hold no rejected draft.
    follow_up = PROMPT[1:] + plain.replies["1"].tokens
    again = drafting.generate(follow_up, 5, num_logprobs=0)
    assert again == plain.generate(follow_up, 5, num_logprobs=0) and again.num_cached_tokens == num_cached


@pytest.mark.parametrize(
    ("family", "num_cached"), [("granitemoe", 144), ("deepseek_v3", 144), ("qwen3_next", 128), ("gpt_oss", 128)]
)
def test_ngram_drafts_change_no_token_and_no_logprob(tiny, family, num_cached, monkeypatch):
    assert_same_replies(tiny(family).folder, "ngram", monkeypatch, num_cached)


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "qwen3_next", "gpt_oss"])
def test_a_draft_that_computes_to_nan_changes_no_reply(tiny, family, monkeypatch):
    folder, poison = tiny(family, tie_word_embeddings=False).folder, 257
    weights = read_weights(folder)
    weights["model.embed_tokens.weight"][poison] = np.nan
    write_weights(folder, weights)
    monkeypatch.setattr(DraftPolicy, "exponent", 0.05)
    monkeypatch.setattr(NgramDrafter, "guesses", lambda self: iter([(poison, 0.9), (40, 0.9)]))

    def replies(speculate):
        stepper, drawn = Stepper(folder, speculate), {"logit_bias": [*NARROW, (poison, 29.0)], "temperature": 9.0}
        return [
            stepper.generate(PROMPT, 20, logit_bias=NARROW, num_logprobs=0),
            stepper.generate(PROMPT, 60, stop_tokens=[poison], top_k=4, **drawn),
            stepper.generate(PROMPT, 60, stop_tokens=[], top_k=4, **drawn),
        ]

    rejected, stopped, failed = expected = replies("off")
    assert [reply.finish_reason for reply in (rejected, stopped, failed)] == ["length", "stop", "error"]
    assert len(stopped.tokens) > 1 and replies("ngram") == expected


def guessed(drafter):
    return [token for token, _ in drafter.guesses()]


def test_the_longest_match_is_copied_and_may_run_into_itself():
    assert guessed(NgramDrafter([1, 2, 3, 4, 9, 2, 3, 5, 1, 2, 3]))[:3] == [4, 9, 2]
    assert guessed(NgramDrafter([7, 8, 7, 8])) == ([7, 8] * 8)[:MAX_DRAFT]


@pytest.mark.parametrize("tokens", [[1], [1, 1], [1, 2, 3, 2], [256, 256, 512, 9, 1, 1]])
def test_nothing_is_guessed_without_two_whole_matching_tokens(tokens):
    assert guessed(NgramDrafter(tokens)) == []


def drafts_on(text, policy):
    drafter, lengths = NgramDrafter(text[:200]), []
    for token in text[200:]:
        lengths.append(len(policy.choose([([drafter], MAX_DRAFT)])[0]))
        drafter.note(token)
    return lengths


def test_drafts_grow_on_a_copy_and_stop_on_matches_that_mislead():
    noise = random.Random(0).choices(range(8), k=600)
    assert drafts_on(noise[:200] * 2, DraftPolicy())[-1] == MAX_DRAFT
    assert sum(drafts_on(noise, DraftPolicy())[-200:]) < 10


@pytest.mark.parametrize("exponent", [0.2, 0.6, 1.0])
def test_the_cost_of_a_row_is_learnt_through_drift_and_hiccups(exponent):
    policy, chance = DraftPolicy(), random.Random(0)
    for step in range(200):
        rows = chance.choice([1, 1, 2, 4, 16])
        policy.record(1, rows, (1 + step / 50) * rows**exponent * (5 if step % 37 == 0 else chance.uniform(0.9, 1.1)))
    assert policy.exponent == pytest.approx(exponent, abs=0.1)
    if exponent == 1:
        assert sum(drafts_on([1, 2, 3, 1, 2, 4] * 40, policy)) == 0


class Simulation:
    """One request after another, on a machine with known costs and an MTP layer that is right at a known rate."""

    def __init__(self, exponent, pass_cost):
        self.exponent, self.pass_cost, self.random = exponent, pass_cost, random.Random(0)
        self.policy, self.typical = DraftPolicy(), list(MtpDrafter.FIRST_CHANCES)

    def speed(self, text, rates):
        """Against plain decoding, for each stretch of the text, which has one of `rates`."""
        mtp, ngrams, position, speeds = MtpDrafter(self.typical), NgramDrafter(text[:1]), 1, []
        for stretch, rate in enumerate(rates, 1):
            start, seconds = position, 0.0
            while position < (len(text) - MAX_DRAFT) * stretch // len(rates):
                num_tokens, step_seconds = self._step(mtp, ngrams, text[position:], rate)
                position, seconds = position + num_tokens, seconds + step_seconds
            speeds.append((position - start) / seconds)
        return speeds

    def _step(self, mtp, ngrams, ahead, rate):
        def draft():
            mtp.drafts.append(ahead[len(mtp.drafts)] if self.random.random() < rate else -1)

        mtp.restart()
        if self.policy.wants_mtp([([ngrams, mtp], MAX_DRAFT)]):
            draft()
        (drafts,) = self.policy.choose([([ngrams, mtp] if mtp.drafts else [ngrams], MAX_DRAFT)])
        for _ in range(drafts.count(None)):
            draft()
        drafts, passes = list(mtp.drafts) if None in drafts else drafts, [self.pass_cost] * len(mtp.drafts)
        num_tokens = 1 + next((i for i, token in enumerate(drafts) if token != ahead[i]), len(drafts))
        for token in ahead[:num_tokens]:
            mtp.note(token)
            ngrams.note(token)
        seconds = (1 + len(drafts)) ** self.exponent
        self.policy.record(1, 1 + len(drafts), seconds * self.random.uniform(0.9, 1.1), passes)
        return num_tokens, seconds + sum(passes)

    def best_fixed_speed(self, rate):
        return max(
            sum(rate**i for i in range(1 + depth)) / ((1 + depth) ** self.exponent + depth * self.pass_cost)
            for depth in range(1 + MAX_MTP_DRAFT)
        )


NO_REPEATS = list(range(3000))


@pytest.mark.parametrize("rate", [0, 0.4, 0.7, 0.9, 1])
@pytest.mark.parametrize(("exponent", "pass_cost"), [(0.2, 0.03), (0.6, 0.05), (0.4, 0.25), (1, 0.05)])
def test_the_depth_that_is_chosen_is_nearly_as_fast_as_the_best(exponent, pass_cost, rate):
    simulation = Simulation(exponent, pass_cost)
    assert simulation.speed(NO_REPEATS, [rate])[0] > 0.95 * simulation.best_fixed_speed(rate)


def test_a_useless_layer_costs_even_short_replies_little():
    simulation = Simulation(0.6, 0.2)
    speeds = [simulation.speed(NO_REPEATS[:60], [0])[0] for _ in range(30)]
    assert speeds[0] < 0.98 < min(speeds[-10:])


def test_a_layer_is_used_again_when_the_text_suits_it_again():
    simulation = Simulation(0.4, 0.1)
    assert simulation.speed(NO_REPEATS, [0.9, 0, 0.9, 0.9])[-1] > 0.9 * simulation.best_fixed_speed(0.9)


@pytest.mark.parametrize("num_slow_passes", [MAX_MTP_DRAFT, 100])
def test_a_slow_spell_does_not_switch_the_layer_off_for_good(num_slow_passes):
    simulation = Simulation(0.4, 0.1)
    simulation.policy.record(1, 1, 1.0, [50.0] * num_slow_passes)
    assert simulation.speed(NO_REPEATS, [0.8] * 3)[1] > 0.9 * simulation.best_fixed_speed(0.8)


def test_ngrams_take_over_on_a_copy():
    simulation = Simulation(0.4, 0.1)
    fresh, copied = simulation.speed(NO_REPEATS[:1000] * 2, [0.8, 0.8])
    assert fresh > 0.9 * simulation.best_fixed_speed(0.8) and copied > 2 * simulation.best_fixed_speed(1)
