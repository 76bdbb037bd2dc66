"""The real scheduler against an engine whose step times come from a cost model."""

import random
from collections import deque
from dataclasses import replace
from itertools import pairwise

import pytest

from ktcore.messages import ChunkResult, StepResult
from scheduler.policy import Scheduler
from scheduler.request import Request
from tests.scheduler.model_engine import Costs, Streaming, engine_ready, submission

TARGET = 0.5
CHUNK, STREAMED_CHUNK = 512, 4096

SMALL = Costs(dense=0.006, all_experts=0.03, active_share=1 / 4, token=0.003, position=1.5e-6)
STEEP = replace(SMALL, position=1e-5)
SPARSE = Costs(dense=0.02, all_experts=0.9, active_share=1 / 32, token=0.002, position=1e-6)
SLOW = Costs(dense=0.3, all_experts=2.0, active_share=1 / 32, token=0.01, position=2e-6)
WIDE = Costs(dense=0.02, all_experts=0.3, active_share=1 / 16, token=0.006, position=1e-6)
FAST = Costs(dense=0.004, all_experts=0.02, active_share=1 / 4, token=2e-4, position=2e-8)
# DeepSeek-R1's sizes. By default a step is streamed from where that beats the workers, and --stream-experts moves that.
STREAMED = Costs(0.03, 2.0, 1 / 32, token=0.02, position=2e-8, streamed=Streaming(700, seconds=15, token=5e-4))
STREAMED_EARLY = replace(SMALL, streamed=Streaming(24, seconds=2, token=1e-4))
STREAMED_FAST = replace(SMALL, position=1e-8, streamed=Streaming(24, seconds=0.08, token=2e-5))


class Simulation:
    def __init__(self, costs, target=TARGET, noise=0.0, **features):
        if costs.streamed:
            features |= {"chunk_size": STREAMED_CHUNK, "min_streamed_tokens": costs.streamed.min_tokens}
        limits = {"num_pages": 8192, "page_size": 16, "chunk_size": CHUNK, "max_batch_size": 32}
        ready = engine_ready(context_length=50_000, **limits | features)
        self.scheduler = Scheduler(ready, target)
        self.costs, self.noise, self.random = costs, noise, random.Random(0)
        self.in_flight = deque()
        self.prompt_lengths, self.token_times = {}, {}
        self.now = 0.0
        self.steps = []

    def submit(self, name, length, max_tokens=1, token=None, **fields):
        prompt = [len(self.prompt_lengths) if token is None else token] * length
        self.prompt_lengths[name], self.token_times[name] = length, []
        assert self.scheduler.submit(Request(replace(submission(name, prompt, max_tokens), **fields))) is None

    def start_stream(self, name="stream", length=20):
        self.submit(name, length, max_tokens=20_000)
        self.run_until_tokens(name, 3)

    def advance(self):
        self.in_flight += iter(self.scheduler.next_step, None)
        step = self.in_flight.popleft()
        seconds = self.costs.of([(chunk.start, chunk.count) for chunk in step.chunks])
        seconds *= 1 + self.random.uniform(-self.noise, self.noise)
        self.now += seconds
        self.steps.append(step)
        results = [
            ChunkResult(
                chunk.request_id,
                [0] if chunk.start + chunk.count >= self.prompt_lengths[chunk.request_id] else [],
                num_unused=chunk.num_lookahead_slots,
            )
            for chunk in step.chunks
        ]
        for update in self.scheduler.complete(StepResult(step.step_id, results, seconds)):
            self.token_times[update.request_id].append(self.now)
        self.in_flight += iter(self.scheduler.next_step, None)

    def run_until_tokens(self, name, count=1):
        while len(self.token_times[name]) < count:
            self.advance()

    def prefill(self, name="long", length=4000, **options):
        """The simulated seconds to its first token."""
        started = self.now
        self.submit(name, length, **options)
        self.run_until_tokens(name)
        return self.now - started

    def gaps(self, name="stream"):
        times = self.token_times[name]
        return [later - earlier for earlier, later in pairwise(times)]

    def chunks(self, name="long"):
        return [chunk.count for chunk in self.chunks_of(name)]

    def chunks_of(self, name):
        return [chunk for step in self.steps for chunk in step.chunks if chunk.request_id == name]


@pytest.mark.parametrize("costs", [SMALL, STEEP, SPARSE])
@pytest.mark.parametrize("noise", [0, 0.25])
@pytest.mark.parametrize("stream_length", [20, 3000])
def test_no_gap_passes_the_target(costs, noise, stream_length):
    simulation = Simulation(costs, noise=noise)
    simulation.start_stream(length=stream_length)
    simulation.prefill()
    assert TARGET / 2 < max(simulation.gaps()) < TARGET


@pytest.mark.parametrize("costs", [SMALL, STEEP])
def test_the_prompt_is_not_starved(costs):
    simulation = Simulation(costs, noise=0.25)
    simulation.start_stream()
    assert simulation.prefill() < 1.4 * Simulation(costs).prefill()


def test_chunks_shrink_as_positions_grow():
    simulation = Simulation(STEEP)
    simulation.start_stream()
    simulation.prefill()
    chunks = simulation.chunks()
    assert max(chunks[-10:]) < max(chunks[:20]) / 3


@pytest.mark.parametrize("costs", [SMALL, STEEP, SPARSE, SLOW, WIDE, FAST, STREAMED, STREAMED_FAST])
@pytest.mark.parametrize("noise", [0, 0.05])
def test_a_lone_prompt_keeps_its_speed(costs, noise):
    paced, unpaced = Simulation(costs, noise=noise), Simulation(costs, target=0)
    for length in (4000, 330, 520, 700, 1100, 9000):
        paced.prefill(f"paced {length}", length)
        steps = [[(chunk.start, chunk.count)] for chunk in paced.chunks_of(f"paced {length}")]
        assert sum(map(costs.of, steps)) < 1.05 * unpaced.prefill(length, length)


def test_a_prompt_gets_whole_chunks_where_they_are_quick():
    simulation = Simulation(FAST)
    simulation.prefill("before")
    simulation.start_stream()
    simulation.scheduler.cancel("stream")
    simulation.prefill("after")
    assert simulation.chunks("after") == [CHUNK] * 7 + [416]


def first_token_waits(costs, length, num_long=1, noise=0.0):
    """For a short request that arrives just after a step has begun, at each of several depths of a long prompt."""
    for num_steps in (0, 1, 2, 3, 7, 12):
        simulation = Simulation(costs, noise=noise)
        for index in range(num_long):
            simulation.submit(f"long {index}", 12_000)
        for _ in range(num_steps):
            simulation.advance()
        simulation.in_flight += iter(simulation.scheduler.next_step, None)
        yield simulation.prefill("short", length)


@pytest.mark.parametrize("costs", [SMALL, STEEP, FAST])
@pytest.mark.parametrize(("length", "num_long"), [(2, 1), (40, 1), (40, 5)])
@pytest.mark.parametrize("noise", [0, 0.05])
def test_a_short_request_gets_its_first_token_within_about_three_gaps(costs, length, num_long, noise):
    assert max(first_token_waits(costs, length, num_long, noise)) < 3.3 * TARGET


@pytest.mark.parametrize("costs", [SPARSE, SLOW, WIDE])
def test_where_short_steps_are_wasteful_a_short_request_waits_for_one_chunk(costs):
    one_chunk, own_step = costs.of([(12 * CHUNK, CHUNK)]), costs.of([(13 * CHUNK, 20), (0, 40)])
    assert max(first_token_waits(costs, 40)) < one_chunk + own_step


@pytest.mark.parametrize("costs", [SMALL, SPARSE])
def test_a_batch_job_that_decodes_does_not_slow_a_prompt_and_a_stream_beside_it_is_still_paced(costs):
    simulation = Simulation(costs)
    for index in range(6):
        simulation.submit(f"choice {index}", 10, max_tokens=5000, client_path=["batch"], is_paced=False)
    simulation.run_until_tokens("choice 5", 3)
    assert simulation.prefill() < 1.1 * Simulation(costs).prefill()
    simulation.submit("longer", 20_000)
    simulation.advance()
    simulation.start_stream()
    simulation.run_until_tokens("stream", 20)
    assert max(simulation.gaps()) < max(TARGET, 4 * costs.of([(100, 1)] * 7))


def test_one_slow_measurement_does_not_keep_steps_long():
    """The first step of a model whose weights are mapped also reads them from the disk."""
    simulation = Simulation(replace(SMALL, dense=3))
    simulation.submit("long", 40_000)
    simulation.advance()
    simulation.costs = replace(SMALL, position=1e-7)
    simulation.run_until_tokens("long")
    assert max(simulation.chunks()[-10:]) < 0.7 * CHUNK


def test_a_burst_of_short_prompts_is_not_held_up_to_measure():
    simulation = Simulation(SMALL)
    simulation.submit("earlier", 10, max_tokens=4)
    simulation.run_until_tokens("earlier", 4)
    num_steps = len(simulation.steps)
    simulation.submit("first", 10, max_tokens=64)
    simulation.advance()
    for index in range(7):
        simulation.submit(index, 10, max_tokens=64)
    simulation.run_until_tokens(6)
    assert len(simulation.steps) - num_steps <= 7


def test_a_later_prompt_starts_larger_than_the_first_could():
    simulation = Simulation(SMALL)
    simulation.start_stream()
    simulation.submit("first", 4000)
    simulation.run_until_tokens("stream", 12)
    simulation.scheduler.cancel("first")
    simulation.run_until_tokens("stream", 30)
    simulation.prefill("second", 300)
    assert simulation.chunks("second")[0] > 2 * simulation.chunks("first")[0]
    assert max(simulation.gaps()) < TARGET


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (SMALL, Costs(dense=0.036, all_experts=0.18, active_share=1 / 4, token=0.018, position=9e-6)),
        (replace(SPARSE, all_experts=SPARSE.all_experts / 32, active_share=1), SPARSE),
    ],
    ids=["the machine has slowed", "the first read few experts"],
)
def test_a_later_prompt_is_not_misled_by_a_cheaper_one(before, after):
    simulation = Simulation(before)
    simulation.start_stream()
    simulation.prefill("first", 2000)
    simulation.costs = after
    simulation.run_until_tokens("stream", len(simulation.gaps()) + 10)
    num_gaps = len(simulation.gaps())
    simulation.prefill("second", 500)
    assert max(simulation.gaps()[num_gaps:]) < TARGET


def test_a_target_of_zero_turns_pacing_off():
    simulation = Simulation(SMALL, target=0)
    simulation.start_stream()
    simulation.prefill()
    assert simulation.chunks()[:7] == [CHUNK - 1] * 7


@pytest.mark.parametrize("costs", [SMALL, STEEP, SPARSE])
def test_a_stream_that_starts_in_mid_prefill_needs_no_history(costs):
    simulation = Simulation(costs)
    simulation.submit("long", 4000)
    for _ in range(3):
        simulation.advance()
    simulation.start_stream()
    simulation.run_until_tokens("long")
    assert len(simulation.gaps()) > 5 and max(simulation.gaps()) < TARGET


def test_a_prompt_that_resumes_deep_in_the_cache_is_not_sized_like_the_shallow_one_before_it():
    simulation = Simulation(STEEP)
    simulation.prefill("earlier", 8000, token=40)
    simulation.start_stream()
    simulation.submit("shallow", 600)
    while sum(simulation.chunks("shallow")) < 300:
        simulation.advance()
    simulation.prefill("deep", 8400, token=40)
    assert sum(simulation.chunks("deep")) == 400
    assert max(simulation.gaps()) < TARGET


@pytest.mark.parametrize(("costs", "target"), [(SLOW, TARGET), (SMALL, 0.001)])
def test_the_target_is_never_under_four_decode_steps(costs, target):
    simulation = Simulation(costs, target)
    simulation.start_stream()
    decode_step = simulation.gaps()[-1]
    simulation.prefill(length=200)
    assert 2 * decode_step < max(simulation.gaps()) < 4 * decode_step


def test_the_floor_follows_the_number_of_streams():
    simulation = Simulation(SPARSE)
    simulation.start_stream()
    simulation.submit("long", 30_000)
    crowd = [f"crowd {index}" for index in range(24)]
    for name in crowd:
        simulation.submit(name, 2, max_tokens=1000)
    simulation.run_until_tokens(crowd[-1], 20)
    assert min(simulation.chunks()[-5:]) > 50, "the crowd's decode step alone is longer than the target"

    for name in crowd:
        simulation.scheduler.cancel(name)
    num_gaps = len(simulation.gaps()) + len(simulation.in_flight)
    simulation.run_until_tokens("stream", num_gaps + 30)
    assert max(simulation.gaps()[num_gaps:]) < TARGET


def test_steps_follow_a_machine_that_slows_down_and_recovers():
    simulation = Simulation(SMALL)
    simulation.start_stream()
    simulation.submit("long", 4000)
    simulation.run_until_tokens("stream", 20)
    simulation.costs = replace(SMALL, token=4 * SMALL.token)
    simulation.run_until_tokens("stream", 30)
    assert sum(gap > TARGET for gap in simulation.gaps()) == 2, "only the steps that were already in flight"
    simulation.costs = SMALL
    simulation.run_until_tokens("stream", 40)
    assert simulation.gaps()[-1] == pytest.approx(TARGET / 2, rel=0.1), "back at the aim"


@pytest.mark.parametrize("costs", [STREAMED, STREAMED_EARLY])
@pytest.mark.parametrize("starts_first", [True, False])
def test_no_streamed_step_stalls_a_stream(costs, starts_first):
    simulation = Simulation(costs)
    if starts_first:
        simulation.start_stream()
    simulation.submit("long", 5 * STREAMED_CHUNK)
    simulation.advance()
    if not starts_first:
        simulation.start_stream()
    simulation.run_until_tokens("stream", 150)
    assert max(simulation.gaps()) < TARGET and simulation.chunks()[-1] > 1


def test_a_prompt_that_is_alone_is_streamed_in_whole_chunks():
    simulation = Simulation(STREAMED)
    simulation.prefill(length=2 * STREAMED_CHUNK + 100)
    assert simulation.chunks() == [STREAMED_CHUNK, STREAMED_CHUNK, 100]


def test_steps_are_streamed_beside_a_stream_once_that_has_proved_fast_enough():
    simulation = Simulation(STREAMED_FAST)
    simulation.prefill("earlier", 1000)
    simulation.start_stream()
    simulation.prefill(length=20_000)
    assert min(simulation.chunks()[:-1]) > 100 and max(simulation.gaps()) < TARGET


def test_a_short_request_waits_only_for_the_streamed_step_that_is_running():
    simulation = Simulation(STREAMED)
    simulation.submit("long", 5 * STREAMED_CHUNK)
    simulation.advance()
    one_step = simulation.now
    assert simulation.prefill("short", 20) < 1.25 * one_step


def test_a_cancelled_prompt_costs_only_the_streamed_step_that_is_running():
    simulation = Simulation(STREAMED)
    simulation.submit("long", 5 * STREAMED_CHUNK)
    simulation.advance()
    simulation.scheduler.cancel("long")
    simulation.prefill("next", 20)
    assert simulation.chunks() == [STREAMED_CHUNK] * 2


@pytest.mark.parametrize("num_tokens_before", [2, 3, 4, 5])
def test_a_stream_is_still_paced_while_drafts_hold_its_last_positions(num_tokens_before):
    """They are all rejected here, so it needs more steps although nothing of it is left to schedule."""
    simulation = Simulation(STREAMED, max_draft=8)
    simulation.submit("stream", 20, max_tokens=12)
    simulation.run_until_tokens("stream", num_tokens_before)
    simulation.submit("long", 5 * STREAMED_CHUNK)
    simulation.run_until_tokens("stream", 12)
    assert max(simulation.gaps()) < TARGET
