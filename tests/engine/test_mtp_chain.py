"""Chains of MTP drafts, as a real scheduler and step runner make and verify them."""

from dataclasses import replace
from itertools import zip_longest
from unittest import mock

import numpy as np
import pytest

from engine.speculation.drafters import MAX_MTP_DRAFT, MtpDrafter
from engine.speculation.policy import DraftPolicy
from engine.step.drafting import Drafting
from tests.engine import stepping
from tests.engine.rig import FLOAT_ERRORS, PROMPT, chunk_of, fitted, open_path, read_weights, write_weights
from tests.engine.stepping import Stepper
from tests.engine.test_speculation import assert_same_replies
from tests.tiny_models import save_tiny_predicting_model

CYCLE = 61


def make_drafts_cheap(monkeypatch):
    monkeypatch.setattr(DraftPolicy, "record", lambda *_: None)
    monkeypatch.setattr(DraftPolicy, "exponent", 0.05)
    monkeypatch.setattr(DraftPolicy, "pass_cost", 0.01)


@pytest.fixture(autouse=True)
def nothing_depends_on_the_clock(monkeypatch):
    make_drafts_cheap(monkeypatch)


def watch_chains(monkeypatch):
    """Has every step draft as deep as it can, and collects each chain with the tokens before it."""
    chains, add_drafts = [], Drafting.add_drafts

    def watched(drafting, chunks, scheduled):
        count = add_drafts(drafting, chunks, scheduled)
        chains.extend((list(each.tokens), chunk.tokens[1:]) for each, chunk in chunks.items() if chunk.tokens[1:])
        return count

    make_drafts_cheap(monkeypatch)
    monkeypatch.setattr(MtpDrafter, "guesses", lambda self: zip_longest(self.drafts, [0.9] * MAX_MTP_DRAFT))
    monkeypatch.setattr(Drafting, "add_drafts", watched)
    return chains


def assert_chains_are_the_layers_own(chains, draft_logits, error):
    assert max(len(drafts) for _, drafts in chains) == MAX_MTP_DRAFT
    assert len({token for _, drafts in chains for token in drafts[1:]}) > 6, "or agreeing would be easy"
    for tokens, drafts in chains:
        expected = draft_logits(tokens + drafts[:-1], len(drafts) - 1)[-len(drafts) :]
        shortfalls = expected.max(1) - expected[range(len(drafts)), drafts]
        assert shortfalls.max() <= error * np.abs(expected).max(), (len(tokens), shortfalls)


def run_two_requests_and_a_prefix_hit(stepper):
    """The chains cross a page's end, have unequal depths in one step, and follow rejected ones."""
    first, second = (stepper.submit(PROMPT[:length], count, stop_tokens=()) for length, count in ((12, 6), (33, 8)))
    stepper.finish(first)
    stepper.finish(second)
    assert stepper.generate(PROMPT[:35], 7, stop_tokens=()).num_cached_tokens == 32


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        *((family, "cpu") for family in ("deepseek_v3", "qwen3_next", "glm5_next", "deepseek_v4", "qwen4_exp_text")),
        ("glm4_moe", "reference"),
    ],
)
def test_each_draft_is_the_likeliest_after_those_before_it(tmp_path, monkeypatch, family, backend):
    """DeepSeek-V4's layer has a window, which the prefix hit gets from a snapshot."""
    _, draft_logits = save_tiny_predicting_model(family, tmp_path)
    chains = watch_chains(monkeypatch)
    run_two_requests_and_a_prefix_hit(Stepper(tmp_path, "mtp", backend=backend))
    assert_chains_are_the_layers_own(chains, draft_logits, FLOAT_ERRORS[backend])


def test_a_chain_leaves_the_state_of_a_recurrent_layer_as_it_was(tmp_path, monkeypatch):
    save_tiny_predicting_model("qwen3_next", tmp_path)
    model = open_path(tmp_path, speculate="mtp")
    first = {name.replace("blk.0.", "blk.3."): each for name, each in model.tensors.items() if "blk.0." in name}
    description = replace(model.description, prediction_layer=model.description.layers[0])
    model = replace(model, description=description, tensors={**model.tensors, **first})
    with mock.patch.object(stepping, "open_path", return_value=model):
        stepper, alone = Stepper(tmp_path, "mtp"), Stepper(tmp_path, "mtp").backend
    chains = watch_chains(monkeypatch)
    run_two_requests_and_a_prefix_hit(stepper)

    assert max(len(drafts) for _, drafts in chains) == MAX_MTP_DRAFT
    for tokens, drafts in chains:  # each from nothing, in one slot
        list(alone.run(fitted(alone, [chunk_of(tokens[:-1], 0, [0, 1, 2])]), []))
        expected = alone.predictor.predict(tokens[1:], [len(tokens) - 2])
        for position in range(len(tokens) - 1, len(tokens) + len(drafts) - 2):
            expected += alone.predictor.chain(fitted(alone, [chunk_of(expected[-1:], position, [0, 1, 2])]), [0])
        assert drafts == expected


def save_counting_model(family, folder):
    """It most likely follows token t with t + 1, and its MTP layer knows that.

    A token is one large channel, beside which the layers add little. The MTP layer moves the hidden state on by a
    channel and ignores its token, so a deeper draft is right only if it was given the right hidden state.
    """
    save_tiny_predicting_model(family, folder, tie_word_embeddings=False)
    weights, shift = read_weights(folder), np.roll(np.eye(CYCLE), 1, 0)
    (projection,) = (each for name, each in weights.items() if name.endswith(("eh_proj.weight", "mtp.fc.weight")))
    weights["model.embed_tokens.weight"][:CYCLE] = 100 * np.eye(CYCLE, 64)
    weights["lm_head.weight"][:CYCLE, :CYCLE] = shift
    projection[:] = 0
    projection[:CYCLE, 64 : 64 + CYCLE] = 12 * shift
    write_weights(folder, weights)


def count_to(stepper):
    samplings = [{}, {"temperature": 1.0, "seed": 1}, {"temperature": 1.2, "seed": 2}]
    replies = [
        stepper.submit([*PROMPT[:i], 7 * i], 90, stop_tokens=(), num_logprobs=2, **each)
        for i, each in enumerate(samplings, 1)
    ]
    return [stepper.finish(reply) for reply in replies]


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next"])
def test_right_drafts_are_accepted_four_deep_and_change_nothing(tmp_path, family):
    save_counting_model(family, tmp_path)
    plain, alone = Stepper(tmp_path), Stepper(tmp_path, "mtp")
    assert alone.generate([3, 4], 51).tokens == list(range(5, 56))
    assert [len(outcome.results[0].tokens) for outcome in alone.outcomes[:10]] == [1, *[5] * 9]

    expected = count_to(plain)
    for stepper in (Stepper(tmp_path, "mtp"), Stepper(tmp_path, "mtp+ngram", pages=12)):
        assert [(each.tokens, each.scores) for each in count_to(stepper)] == [(e.tokens, e.scores) for e in expected]
        lengths = {len(result.tokens) for outcome in stepper.outcomes for result in outcome.results}
        assert {1, 2, 4} <= lengths, "chains must have been cut at several depths"
    assert stepper.scheduler.num_preemptions > 0


def test_ngrams_and_a_useless_layer_change_no_token_and_no_logprob(tmp_path, monkeypatch):
    save_tiny_predicting_model("deepseek_v3", tmp_path)
    assert_same_replies(tmp_path, "mtp+ngram", monkeypatch)


def test_a_useless_layer_is_soon_only_probed(tmp_path, monkeypatch):
    monkeypatch.setattr(DraftPolicy, "exponent", 0.6)
    monkeypatch.setattr(DraftPolicy, "pass_cost", 0.1)
    save_tiny_predicting_model("deepseek_v3", tmp_path)
    stepper = Stepper(tmp_path, "mtp")
    reply = stepper.submit(PROMPT, 200, stop_tokens=(), temperature=2.0, seed=0)
    stepper.finish(reply, 40)
    stepper.outcomes.clear()
    with mock.patch.object(stepper.backend.predictor, "predict", wraps=stepper.backend.predictor.predict) as predict:
        stepper.finish(reply, 140)
    assert not any(outcome.num_drafted for outcome in stepper.outcomes)
    assert predict.call_count == 100 and sum(bool(call.args[1]) for call in predict.call_args_list) == 10
