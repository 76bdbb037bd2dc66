"""Pages that the scheduler moves down the pool, on real models."""

from dataclasses import replace

import pytest
import torch

from engine.backends.tensor_pages import TensorPages
from engine.placement.capacity import page_size_for
from kvpool.page_copies import PageCopies
from tests.engine.rig import random_tokens
from tests.engine.stepping import Stepper, stores_for


def test_a_page_of_tensors_moves_in_every_layer():
    layers = [torch.arange(12.0).view(3, 4), torch.arange(6.0).half().view(3, 2)]
    TensorPages(layers, 3, "").move(2, 0)
    assert [layer[:, 0].tolist() for layer in layers] == [[8, 4, 8], [4, 2, 4]]


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v4"])
def test_a_prefix_that_was_moved_gives_the_same_reply(tiny, monkeypatch, family):
    """DeepSeek-V4 has several paged groups, and resumes from a snapshot."""
    monkeypatch.setattr("kvpool.elastic.LEASE_FACTOR", 1)
    stepper = Stepper(tiny(family).folder)
    backend, moves, start = stepper.backend, [], PageCopies.start
    backend.capacity = replace(backend.capacity, reserved_pages=1)
    monkeypatch.setattr(PageCopies, "start", lambda self, step: moves.extend(step.moves) or start(self, step))
    stepper.start(backend, "off", *stores_for(backend, 100))
    page_size = page_size_for(backend.pools)
    tokens = random_tokens(4 * page_size + 4)
    earlier, prompt = tokens[: 2 * page_size + 2], tokens[-2 * page_size - 2 :]

    stepper.generate(earlier, 1)  # whose lease ends while the next is read, and leaves a gap below that
    first = stepper.generate(prompt, 6, stop_tokens=(), num_logprobs=1)
    stepper.generate([1], 3, stop_tokens=())
    again = stepper.generate(prompt, 6, stop_tokens=(), num_logprobs=1)
    assert moves and again == first and again.num_cached_tokens == 2 * page_size
