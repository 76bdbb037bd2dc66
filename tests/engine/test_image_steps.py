"""However a prompt's images are cut into slices and chunks, and whatever is drafted, the reply keeps its bits."""

import pytest

from engine.speculation.policy import DraftPolicy
from ktcore.messages import ImageSpan
from tests.engine.rig import random_tokens
from tests.engine.stepping import Stepper
from tests.engine.test_speculation import NARROW
from tests.tiny_vision import save_tiny_vision_model

# The placeholder is one of the reply's few likely tokens, so drafts copy runs of it.
PROMPT = random_tokens(5) + [40] * 42 + [41] + [40] * 40 + random_tokens(3, seed=1)
SAMPLING = {"logit_bias": NARROW, "temperature": 0.7, "repetition_penalty": 1.01, "num_logprobs": 2}


def spans(second):
    return [ImageSpan(5, 42, b"cat", 0, (6, 7)), ImageSpan(48, 40, second, 0, (8, 5))]


@pytest.mark.parametrize(("family", "chunk"), [("qwen3_vl_moe", 13), ("qwen3_5_moe", 13), ("gemma4", 70)])
def test_slices_chunks_drafts_hits_and_preemptions_change_nothing(family, chunk, tmp_path, monkeypatch):
    save_tiny_vision_model(family, tmp_path)
    names = [b"dog", b"fox", b"dog", b"owl"]
    expected = {
        name: Stepper(tmp_path, chunk=128).generate(PROMPT, 60, images=spans(name), **SAMPLING) for name in set(names)
    }
    assert expected[b"dog"].scores[0] != expected[b"fox"].scores[0]

    monkeypatch.setattr(DraftPolicy, "exponent", 0.05)
    monkeypatch.setattr("scheduler.image_rows.SLICE_BYTES", 4096)
    stepper = Stepper(tmp_path, "ngram", chunk=chunk, pages=16)
    replies = [stepper.submit(PROMPT, 60, images=spans(name), **SAMPLING) for name in names]
    for name, reply in zip(names, replies, strict=True):
        stepper.finish(reply, 1)
        assert not any(each.image_rows for each in stepper.runner._sequences.values() if each.num_computed >= 88)
        assert stepper.finish(reply) == expected[name]
    assert stepper.scheduler.num_preemptions and any(outcome.num_drafted for outcome in stepper.outcomes)
