"""The device's sampler against the host's."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from engine.backends.cuda.sampler import DeviceSampler
from engine.sampling.sampler import Draw, HostSampler, Offsets
from ktcore.messages import Sampling

VOCABULARY = 1003  # not whole bytes of a mask
LARGEST = np.finfo(np.float32).max
LAST_UNIFORM = 1 - 2.0**-53
host, sampler = HostSampler(), DeviceSampler()


def row_on(device, logits):
    return sampler.rows(torch.tensor(logits, dtype=torch.float32, device=device)[None])[0]


def random_logits(random):
    """Half of the time they have many ties."""
    logits = (3 * random.standard_normal(VOCABULARY)).astype(np.float32)
    return logits.round() if random.random() < 0.5 else logits


def random_draw(random):
    def one_of(*values):
        return values[random.integers(len(values))]

    def some_tokens():
        return random.permutation(VOCABULARY)[:400]

    sampling = Sampling(
        temperature=one_of(0, 1e-300, 0.3, 1, 1, 2, 1e300),
        top_k=one_of(0, 0, 1, 40, 10**12),
        top_p=one_of(1, 1, 0, 0.37, 0.951),
        min_p=one_of(0, 0, 0.05, 1),
        repetition_penalty=one_of(0.5, 1.3, 1e-300, 1e300),
    )
    offsets = Offsets(some_tokens(), (4 * random.standard_normal(400)).astype(np.float32))
    mask = np.packbits(random.random(one_of(VOCABULARY, 1024)) < 0.1, bitorder="little")
    return Draw(sampling, random.random(), one_of(None, some_tokens()), one_of(None, offsets), one_of(None, mask))


def test_every_part_of_a_draw_picks_what_the_host_picks(device):
    random = np.random.default_rng(0)
    for _ in range(600):
        logits, draw = random_logits(random), random_draw(random)
        row = row_on(device, logits)
        assert sampler.pick(row, draw) == host.pick(logits, draw), draw.sampling
        np.testing.assert_array_equal(row.logits.cpu(), logits)


@pytest.mark.parametrize("uniform", [0.0, LAST_UNIFORM])
@pytest.mark.parametrize("settings", [{}, {"top_k": 5}, {"top_p": 0.99}], ids=str)
def test_the_ends_of_the_range_pick_no_barred_token(device, uniform, settings):
    logits, allowed = np.zeros(24, np.float32), np.array([0, 0b00011000, 0], np.uint8)
    draw = Draw(Sampling(temperature=1, **settings), uniform, allowed=allowed)
    assert sampler.pick(row_on(device, logits), draw) == host.pick(logits, draw) == (12 if uniform else 11)


@pytest.mark.parametrize("alternatives", [0, 1, 20, 2 * VOCABULARY])
def test_scores_are_the_hosts(device, alternatives):
    random = np.random.default_rng(alternatives)
    for logits in [*(random_logits(random) for _ in range(6)), np.array([LARGEST, 0, -LARGEST] * 3, np.float32)]:
        actual, expected = sampler.score(row_on(device, logits), 5, alternatives), host.score(logits, 5, alternatives)
        assert actual.top_tokens == expected.top_tokens
        assert [actual.logprob, *actual.top_logprobs] == pytest.approx(
            [expected.logprob, *expected.top_logprobs], abs=1e-6
        )


def test_each_row_knows_whether_it_is_finite(device):
    logits = torch.tensor([[0, torch.nan], [LARGEST, LARGEST], [-torch.inf, 0], [0, torch.inf]], device=device)
    assert [sampler.is_finite(row) for row in sampler.rows(logits)] == [False, True, False, False]


class Waits(TorchFunctionMode):
    """Counts the calls that bring values to the host."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("tolist", "item", "__int__", "__float__", "__bool__", "cpu", "numpy")
        return function(*args, **(kwargs or {}))


def test_a_greedy_step_waits_once_and_any_other_pick_once_more():
    random = np.random.default_rng(1)
    with Waits() as waits:
        rows = sampler.rows(torch.randn(8, VOCABULARY))
        assert all(sampler.is_finite(row) and sampler.pick(row, Draw(Sampling(), 0)) >= 0 for row in rows)
    assert waits.count == 1
    for _ in range(30):
        with Waits() as waits:
            sampler.pick(rows[0], random_draw(random))
        assert waits.count <= 1
