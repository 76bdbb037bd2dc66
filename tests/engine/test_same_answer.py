"""On the cpu backend a token's logits depend on its request's tokens alone, to the last bit."""

from itertools import product

import numpy as np
import pytest
import torch

from engine.placement.capacity import PAGE_SIZE
from tests.engine.gguf_files import convert
from tests.engine.rig import FLOAT_ERRORS, assert_close, chunk_of, load, logits_in_chunks, random_tokens, step_logits
from tests.tiny_models import save_tiny_model

LENGTH = 35 * PAGE_SIZE  # attention splits its work at 256 and 512
TOKENS = random_tokens(LENGTH)
POISON = 257  # a token whose embedding is NaN
CAPACITY = {"pages": 80, "tokens": LENGTH}


@pytest.fixture(
    params=[
        *product(("qwen2_moe", "deepseek_v3"), ("F16", "Q4_0")),
        ("qwen3_next", "F16"),
        ("qwen3_5_moe_text", "Q4_0"),
        ("gpt_oss", "MXFP4"),
        ("minimax_m2", "Q8_0"),
    ],
    ids=str,
)
def path(request, tiny, tmp_path):
    family, kind = request.param
    contents = convert(tiny(family).folder)
    contents.tensors["token_embd.weight"][POISON] = np.nan
    return contents.write(tmp_path / "model.gguf", lambda name: "F16" if "token_embd" in name else kind)


@pytest.fixture
def alone(path):
    logits = logits_in_chunks(load(path, **CAPACITY), TOKENS, [0])
    assert np.isfinite(logits).all()
    return logits


def test_chunk_sizes(path, alone):
    backend = load(path, **CAPACITY)
    for starts in (range(LENGTH), range(0, LENGTH, 7), [0, 3, 255, 257, 511, 512, 513]):
        np.testing.assert_array_equal(logits_in_chunks(backend, TOKENS, list(starts)), alone)


def test_thread_counts_and_capacities(path, alone):
    for threads, tokens, outputs in ((2, 300, 300), (3, 100, 7)):
        backend = load(path, pages=35, tokens=tokens, outputs=outputs, threads=threads)
        np.testing.assert_array_equal(logits_in_chunks(backend, TOKENS, [*range(0, 558, tokens), 558, 559]), alone)


def test_batch_mates(path, alone):
    backend, random = load(path, **CAPACITY), np.random.default_rng(1)
    mate, start, rows = random_tokens(LENGTH, seed=1), 0, []
    while start < LENGTH:
        end = start + int(random.choice([1, 2, 5, 33, 70]))
        chunks = [
            chunk_of([POISON] * int(random.integers(1, 17)), 0, [70], state=0),
            chunk_of(TOKENS[start:end], start, list(range(35)), state=3),
            chunk_of(mate[start:end], start, list(range(35, 70)), state=1),
        ]
        shift = int(random.integers(3))
        rows.append(step_logits(backend, chunks[shift:] + chunks[:shift])[1 - shift])
        start = end
    np.testing.assert_array_equal(np.concatenate(rows), alone)


def test_scattered_pages_that_a_failed_request_left_full_of_nan(path, alone):
    backend, pages = load(path, **CAPACITY), np.random.default_rng(2).permutation(80)[:35].tolist()
    assert np.isnan(logits_in_chunks(backend, [POISON] * LENGTH, [0], pages)).all()
    np.testing.assert_array_equal(logits_in_chunks(backend, TOKENS, list(range(0, LENGTH, 37)), pages[::-1]), alone)


def test_a_prefix_that_another_request_computed(path, alone):
    backend, shared = load(path, **CAPACITY), 17 * PAGE_SIZE
    other = chunk_of(TOKENS[:shared] + random_tokens(40, seed=3), 0, list(range(20)))
    step_logits(backend, [other._replace(kept_states=[(shared, 2), *other.kept_states])])
    (logits,) = step_logits(backend, [chunk_of(TOKENS[shared:], shared, [*range(17), *range(50, 68)], state=2)])
    np.testing.assert_array_equal(logits, alone[shared:])


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {}),
        ("deepseek_v3", {"first_k_dense_replace": 2}),
        ("qwen3_5_text", {}),
        ("gpt_oss", {"num_experts_per_tok": 8}),
    ],
)
def test_the_one_answer_is_the_right_one_at_these_lengths(tmp_path, family, overrides):
    """Models that choose no experts, since among this many tokens rounding would tip some router's near tie."""
    expected = save_tiny_model(family, tmp_path, **overrides)(torch.tensor([TOKENS])).logits[0].numpy()
    for backend, error in FLOAT_ERRORS.items():
        assert_close(logits_in_chunks(load(tmp_path, backend, **CAPACITY), TOKENS, [0, 300, 559]), expected, error)
