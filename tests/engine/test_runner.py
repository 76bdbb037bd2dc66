"""The scheduler's steps, run on real backends."""

import numpy as np
import pytest
import torch

from engine.step.runner import StepRunner
from ktcore.messages import Admission, Sampling, ScheduledChunk, Step
from tests.engine.rig import BACKENDS, FLOAT_ERRORS, PROMPT, load, read_weights, write_weights

PAGES = [3, 0, 2, 1]
POISON = 257


def run(runner, *chunks, admitted=(), released=()):
    return runner.run(Step(0, list(released), list(admitted), list(chunks))).results


def generate(runner, tokens, sampling, count):
    results = run(runner, ScheduledChunk("a", 0, len(tokens), [PAGES]), admitted=[Admission("a", tokens, sampling)])
    for position in range(len(tokens), len(tokens) + count - 1):
        results += run(runner, ScheduledChunk("a", position, 1, []))
    return [token for result in results for token in result.tokens]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_prompt_is_scored_across_chunks_as_transformers_scores_it(tiny, backend):
    folder, logits = tiny("deepseek_v3")
    runner = StepRunner(load(folder, backend, outputs=5))
    admission = Admission("a", PROMPT, Sampling(num_logprobs=2), num_scored_tokens=len(PROMPT))
    (first,) = run(runner, ScheduledChunk("a", 0, 23, [PAGES[:2]]), admitted=[admission])
    (last,) = run(runner, ScheduledChunk("a", 23, len(PROMPT) - 23, [PAGES[2:]]))

    assert (first.tokens, len(first.prompt_scores), last.tokens) == ([], 23, [logits[-1].argmax()])
    scores, expected = first.prompt_scores + last.prompt_scores + last.scores, torch.tensor(logits).log_softmax(-1)
    tolerance = 2 * FLOAT_ERRORS[backend] * np.abs(logits).max()  # a logit's error, and the normaliser's
    chosen = expected[range(len(PROMPT)), PROMPT[1:] + last.tokens]
    np.testing.assert_allclose([score.logprob for score in scores], chosen, rtol=0, atol=tolerance)
    np.testing.assert_allclose(
        [score.top_logprobs for score in scores], expected.topk(2).values, rtol=0, atol=tolerance
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen2_moe", "llama"])
def test_steps_that_want_no_logits(tiny, family, backend):
    folder, logits = tiny(family)
    runner = StepRunner(load(folder, backend))
    assert run(runner, admitted=[Admission("a", PROMPT, Sampling())], released=["unknown"]) == []
    assert run(runner, ScheduledChunk("a", 0, 40, [PAGES]))[0].tokens == []
    (last,) = run(runner, ScheduledChunk("a", 40, len(PROMPT) - 40, []))
    assert (last.tokens, last.scores, last.prompt_scores) == ([logits[-1].argmax()], [], [])


def test_a_request_resumes_on_a_new_engine_with_the_same_tokens(tiny):
    folder, _ = tiny("granitemoe")
    sampling = Sampling(temperature=0.9, top_p=0.9, top_k=50, repetition_penalty=1.3, seed=5)
    whole = generate(StepRunner(load(folder)), PROMPT[:20], sampling, 30)
    assert len(whole) == 30
    assert generate(StepRunner(load(folder)), PROMPT[:20] + whole[:11], sampling, 19) == whole[11:]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", ["deepseek_v3", "granitemoe"])
def test_nan_logits_fail_only_their_own_request(tiny, family, backend):
    folder, logits = tiny(family)
    weights = read_weights(folder)
    weights["model.embed_tokens.weight"][POISON] = np.nan
    write_weights(folder, weights)
    runner = StepRunner(load(folder, backend))
    admitted = [Admission("bad", [1, POISON, 2], Sampling(), 3), Admission("good", PROMPT, Sampling())]

    bad, good = run(
        runner, ScheduledChunk("bad", 0, 3, [[7]]), ScheduledChunk("good", 0, len(PROMPT), [PAGES]), admitted=admitted
    )
    assert "NaN" in bad.error
    assert (bad.tokens, bad.prompt_scores) == ([], [])
    assert (good.error, good.tokens) == (None, [logits[-1].argmax()])

    # A chunk that wants no logits fails too, or its pages would be cached.
    unscored = Admission("unscored", [POISON, *PROMPT], Sampling())
    assert "NaN" in run(runner, ScheduledChunk("unscored", 0, 16, [[6]]), admitted=[unscored])[0].error

    # The scheduler sent this step before it heard of the failure.
    bad, good = run(runner, ScheduledChunk("bad", 3, 1, []), ScheduledChunk("good", len(PROMPT), 1, []))
    assert "NaN" in bad.error
    assert (good.error, len(good.tokens)) == (None, 1)
