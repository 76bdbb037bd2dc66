import numpy as np
import pytest

from engine.sampling.sampler import Draw, HostSampler
from engine.sampling.state import SamplingState
from ktcore.messages import Sampling

pytestmark = pytest.mark.filterwarnings("error")

CHANCES = np.array([0.1, 0.4, 0.05, 0.25, 0.2])
LOGITS = np.log(CHANCES).astype(np.float32)
LARGEST = np.finfo(np.float32).max
DRAWS = 2000
score = HostSampler().score


def sample(logits, sampling, prompt, reply=()):
    return HostSampler().pick(logits, SamplingState(sampling, [*prompt, *reply], len(prompt)).next())


def assert_drawn_in_proportion(picks, weights):
    """Within four standard deviations of each count, which for a weight of zero is never."""
    chances = np.array(weights) / np.sum(weights)
    counts = np.bincount(picks, minlength=len(chances))
    assert (np.abs(counts - len(picks) * chances) <= 4 * np.sqrt(len(picks) * chances * (1 - chances))).all()


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 1e300}, [1, 1, 1, 1, 1]),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_k": 10**12}, CHANCES),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_p": 0.7, "top_k": 3}, [0, 0.4, 0, 0.25, 0]),  # of what top_k leaves
        ({"top_p": 0.7, "temperature": 0.5}, [0, 0.4**2, 0, 0.25**2, 0]),  # after the temperature
        ({"min_p": 0.45}, [0, 0.4, 0, 0.25, 0.2]),
        ({"min_p": 0.3, "temperature": 0.5}, [0, 0.4**2, 0, 0.25**2, 0]),
        ({"logit_bias": [(0, np.log(3)), (1, -100)]}, [0.3, 0, 0.05, 0.25, 0.2]),
        ({"presence_penalty": 2.0, "frequency_penalty": 2.0}, CHANCES),  # the prompt does not count
        ({"repetition_penalty": 2.0}, [0.1, 0.4**2, 0.05, 0.25, 0.2]),  # once, however often it was seen
    ],
    ids=str,
)
def test_the_distribution_over_seeds(settings, weights):
    picks = [sample(LOGITS, Sampling(**{"temperature": 1.0, **settings}, seed=seed), [1, 1]) for seed in range(DRAWS)]
    assert_drawn_in_proportion(picks, weights)


def test_one_seed_draws_afresh_at_each_position_and_the_same_each_time():
    def picks(seed):
        return [sample(LOGITS, Sampling(temperature=1.0, seed=seed), range(length)) for length in range(DRAWS)]

    first = picks(2**64 - 1)
    assert_drawn_in_proportion(first, CHANCES)
    assert first == picks(2**64 - 1) != picks(0)


def test_presence_counts_once_and_frequency_each_time():
    options = {"temperature": 1.0, "presence_penalty": np.log(2), "frequency_penalty": np.log(1.5)}
    picks = [sample(LOGITS, Sampling(**options, seed=seed), [0], [1, 3, 1]) for seed in range(DRAWS)]
    assert_drawn_in_proportion(picks, CHANCES / [1, 2 * 1.5**2, 1, 2 * 1.5, 1])


@pytest.mark.parametrize(
    ("settings", "weights"),
    [({}, [0.1, 0, 0.05, 0, 0.2]), ({"top_k": 2}, [0.1, 0, 0, 0, 0.2]), ({"temperature": 0}, [0, 0, 0, 0, 1])],
    ids=str,
)
def test_a_mask_applies_before_the_filters(settings, weights):
    sampling, mask = Sampling(**{"temperature": 1.0, **settings}), np.array([0b10101], np.uint8)
    picks = [HostSampler().pick(LOGITS, Draw(sampling, index / DRAWS, allowed=mask)) for index in range(DRAWS)]
    assert_drawn_in_proportion(picks, weights)


def test_a_nucleus_of_many_tokens_ends_at_the_right_one():
    logits = np.zeros(4000, np.float32)
    picks = [sample(logits, Sampling(temperature=1.0, top_p=0.5, seed=seed), []) for seed in range(400)]
    assert_drawn_in_proportion([pick // 500 for pick in picks], [1, 1, 1, 1, 0, 0, 0, 0])


@pytest.mark.parametrize("settings", [{"temperature": 0.0}, {"top_k": 1}, {"top_p": 1e-300}], ids=str)
def test_a_greedy_pick_takes_the_first_of_the_best(settings):
    logits = np.array([1, 3, 3, 2], np.float32)
    assert {sample(logits, Sampling(**{"temperature": 1.0, **settings}, seed=seed), []) for seed in range(20)} == {1}


@pytest.mark.parametrize("values", [[3, 2, 0], [-2, -3, -9]])
def test_a_penalty_lowers_logits_of_either_sign_and_leaves_the_row_to_be_scored(values):
    logits = np.array(values, np.float32)
    assert sample(logits, Sampling(repetition_penalty=2.0), [0]) == 1
    assert logits.tolist() == values


@pytest.mark.parametrize("temperature", [5e-324, 1e-30, 1.0, 1e308])
@pytest.mark.parametrize("penalty", [5e-324, 1.0, 1e308])
@pytest.mark.parametrize("top_p", [1.0, 1 - 2**-53])
def test_extreme_values_still_pick_a_token(temperature, penalty, top_p):
    logits = np.array([-LARGEST, 0, LARGEST, 1], np.float32)
    assert sample(logits, Sampling(temperature, top_p, repetition_penalty=penalty), [0, 1, 3]) in range(4)


def test_scores_are_log_probabilities_with_the_best_first():
    result = score(LOGITS + 7, 2, 3)
    assert result.top_tokens == [1, 3, 4]
    assert [result.logprob, *result.top_logprobs] == pytest.approx(np.log(CHANCES[[2, 1, 3, 4]]), abs=8 * 2.0**-23)
    assert score(LOGITS, 0, 0).top_tokens == []
    assert score(LOGITS, 0, 20).top_tokens == [1, 3, 4, 0, 2]


def test_scores_of_extreme_logits_are_finite_as_json_needs():
    result = score(np.array([-LARGEST, LARGEST], np.float32), 0, 2)
    assert np.isfinite([result.logprob, *result.top_logprobs]).all()
