"""The device's sampler against the host's."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.ahead_of_time import compile_launches
from benchmarks.stand_in import intercepting_triton
from engine.backends.cuda.sampler import DeviceSampler
from engine.backends.cuda.sampling import TorchPicker
from engine.backends.cuda.sampling.triton_picker import TritonPicker
from engine.backends.cuda.self_check.sampler_check import check_picker
from engine.sampling.sampler import Draw, HostSampler, Offsets, RowQuery
from ktcore.messages import Sampling

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about infinities

VOCABULARY = 1003  # not whole bytes of a mask
LARGEST = np.finfo(np.float32).max
LAST_UNIFORM = 1 - 2.0**-53
host = HostSampler()


@pytest.fixture(params=["torch", "Triton"])
def picker(request):
    return TorchPicker() if request.param == "torch" else TritonPicker(lanes=256)  # so that a row has several blocks


def answers(picker, device, logits, queries):
    on_device = torch.tensor(np.array(logits), dtype=torch.float32, device=device)
    queued = DeviceSampler(picker).queue(on_device, queries)
    np.testing.assert_array_equal(on_device.cpu(), np.array(logits, np.float32))  # which also waits for a card
    return queued.read()


def random_logits(random):
    """Half of the time they have many ties, both zeros among them."""
    logits = (3 * random.standard_normal(VOCABULARY) - random.choice([0, 9])).astype(np.float32)
    return logits.round() if random.random() < 0.5 else logits


def random_draw(random):
    def one_of(*values):
        return values[random.integers(len(values))]

    def some_tokens():
        return random.permutation(VOCABULARY)[:400]

    sampling = Sampling(
        temperature=one_of(0, 1e-300, 0.3, 1, 1, 2, 1e300),
        top_k=one_of(0, 0, 1, 40, 300, 10**12),
        top_p=one_of(1, 1, 0, 0.37, 0.951),
        min_p=one_of(0, 0, 0.05, 1),
        repetition_penalty=one_of(0.5, 1.3, 1e-300, 1e300),
    )
    offsets = Offsets(some_tokens(), (4 * random.standard_normal(400)).astype(np.float32))
    mask = np.packbits(random.random(one_of(VOCABULARY, 1024)) < 0.1, bitorder="little")
    return Draw(sampling, random.random(), one_of(None, some_tokens()), one_of(None, offsets), one_of(None, mask))


def test_each_row_of_a_batch_picks_what_the_host_picks(picker, device):
    random = np.random.default_rng(0)
    count = 40 if isinstance(picker, TritonPicker) and device.type == "cpu" else 600
    logits, draws = zip(*((random_logits(random), random_draw(random)) for _ in range(count)), strict=True)
    picks = [answer.token for answer in answers(picker, device, logits, list(map(RowQuery, draws)))]
    assert picks == list(map(host.pick, logits, draws))


def test_the_ends_of_the_range_pick_no_barred_token(picker, device):
    allowed = np.array([0, 0b00011000, 0], np.uint8)
    samplings = [Sampling(temperature=1, **settings) for settings in ({}, {"top_k": 5}, {"top_p": 0.99})]
    queries = [RowQuery(Draw(each, uniform, allowed=allowed)) for each in samplings for uniform in (0, LAST_UNIFORM)]
    assert [answer.token for answer in answers(picker, device, np.zeros((6, 24)), queries)] == [11, 12] * 3


def test_each_row_knows_whether_it_is_finite_even_where_it_is_barred(picker, device):
    logits = [[0, np.nan], [LARGEST, LARGEST], [0, -np.inf], [0, np.inf]]
    query = RowQuery(Draw(Sampling(1, 0.9), 0.5, allowed=np.array([1], np.uint8)), 0, 1)
    assert [answer.is_finite for answer in answers(picker, device, logits, [query] * 4)] == [False, True, False, False]


def test_scores_are_the_hosts(device):
    random = np.random.default_rng(2)
    logits = [random_logits(random) for _ in range(15)] + [np.resize(np.float32([LARGEST, 0, -LARGEST]), VOCABULARY)]
    counts = [0, None, 1, 20, 2 * VOCABULARY] * 3 + [4]
    queries = [RowQuery(random_draw(random) if row % 2 else None, 5, count) for row, count in enumerate(counts)]
    for row, query, answer in zip(logits, queries, answers(TorchPicker(), device, logits, queries), strict=True):
        if query.alternatives is None:
            assert answer.score is None
            continue
        actual, expected = answer.score, host.score(row, answer.token if query.draw else 5, query.alternatives)
        assert actual.top_tokens == expected.top_tokens
        assert [actual.logprob, *actual.top_logprobs] == pytest.approx(
            [expected.logprob, *expected.top_logprobs], abs=1e-6
        )


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.append(operation.__name__)
        return operation(*args, **(kwargs or {}))


def test_a_pass_reads_no_value_sorts_nothing_and_launches_no_more_for_more_rows():
    def operations_for(rows):
        random = np.random.default_rng(1)
        queries = [RowQuery(random_draw(random), 0, 5) for _ in range(rows)]
        with (
            FakeTensorMode(allow_non_fake_inputs=True),  # these have no values, so reading one raises
            Operations() as operations,
            intercepting_triton(lambda _: operations.names.append("kernel")),
        ):
            DeviceSampler(TritonPicker()).queue(torch.empty(rows, VOCABULARY), queries)
        return operations.names

    names = operations_for(8)
    assert names == operations_for(64) and names.count("kernel") == 1
    assert not any("sort" in name for name in names)


def test_the_kernel_passes_its_check(device):
    check_picker(TritonPicker(), 129280, device)


def launch_for_a_real_vocabulary(capability):
    logits = torch.empty(1, 129280)
    TritonPicker().pick(logits, logits, torch.empty(1, 5, dtype=torch.float64))


@pytest.mark.slow
def test_the_kernel_compiles_without_spilling():
    (kernel,) = compile_launches(launch_for_a_real_vocabulary, 90)
    assert kernel.stack == 0
