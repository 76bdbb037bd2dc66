"""Drafts change how many steps a reply takes, and nothing else."""

import random
from itertools import zip_longest

import numpy as np
import pytest
from llguidance import LLMatcher

from engine.speculation.drafters import MAX_DRAFT, MAX_MTP_DRAFT, MtpDrafter, NgramDrafter
from engine.speculation.policy import DraftPolicy
from ktcore.messages import Thought
from tests.engine.rig import PROMPT, read_weights, write_weights
from tests.engine.stepping import Stepper
from tests.tiny_models import save_tiny_predicting_model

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


@pytest.mark.parametrize(("family", "num_cached"), [("deepseek_v3", 144), ("glm4_moe", 144), ("qwen3_next", 128)])
def test_mtp_drafts_change_no_token_and_no_logprob(tmp_path, family, num_cached, monkeypatch):
    def narrowed(drafter):
        """A random layer is rarely right. With its first guess narrowed as the replies are, many are accepted."""
        drafter.drafts[:] = [40 + token % 3 for token in drafter.drafts]
        return zip_longest(drafter.drafts, [0.9] * MAX_MTP_DRAFT)

    save_tiny_predicting_model(family, tmp_path)
    monkeypatch.setattr(MtpDrafter, "guesses", narrowed)
    monkeypatch.setattr(DraftPolicy, "pass_cost", 0.01)
    assert_same_replies(tmp_path, "mtp", monkeypatch, num_cached)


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
