"""MTP drafts after an image has moved M-RoPE's positions, against the layer built from transformers' parts."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from ktcore.messages import ImageSpan
from tests import tiny_models
from tests.engine.rig import FLOAT_ERRORS, PROMPT
from tests.engine.stepping import Stepper
from tests.engine.test_images import with_any_tower
from tests.engine.test_mtp_chain import assert_chains_are_the_layers_own, watch_chains

IMAGE = ImageSpan(4, 20, b"cat", 0, (4, 5))
# Each token's time, row and column. The text after the image is 15 behind its place.
POSITIONS = [
    *[(place,) * 3 for place in range(4)],
    *[(4, 4 + row, 4 + column) for row in range(4) for column in range(5)],
    *[(place,) * 3 for place in range(9, 64)],
]
TOKENS, REPLY_LENGTH = PROMPT[:27], 12


class DraftsAfterAnImage:
    """The image's rows are its tokens' own embeddings, so that transformers needs only to be given the positions."""

    def __init__(self, folder, monkeypatch):
        self._model, self._draft_logits = tiny_models.save_tiny_predicting_model("qwen3_5_text", folder)
        positions = torch.tensor(POSITIONS).T[:, None]
        self._model.get_decoder().rotary_emb.register_forward_pre_hook(
            lambda _, inputs: (inputs[0], positions[..., : inputs[0].shape[1]])
        )
        self.rows = self._model.get_input_embeddings().weight[TOKENS].numpy()
        self._chains = watch_chains(monkeypatch)

    def submit(self, stepper):
        receive = stepper.scheduler.receive_rows
        stepper.row_size = self.rows.shape[1]
        stepper.scheduler.receive_rows = mock.Mock(
            side_effect=lambda rows: receive(replace(rows, values=self.rows[rows.start :][: rows.count].tobytes()))
        )
        return stepper.submit(TOKENS, REPLY_LENGTH, stop_tokens=(), images=[IMAGE])

    def check(self, reply, error):
        assert_chains_are_the_layers_own(self._chains, self._draft_logits, error)
        logits = self._model(torch.tensor([TOKENS + reply.tokens[:-1]])).logits[0, -REPLY_LENGTH:].numpy()
        assert (logits.max(1) - logits[range(REPLY_LENGTH), reply.tokens]).max() <= error * np.abs(logits).max()


@pytest.mark.parametrize("chunk", [13, 48])
def test_drafts_are_the_layers_own_and_change_no_token(tmp_path, monkeypatch, chunk):
    drafts = DraftsAfterAnImage(tmp_path, monkeypatch)
    with with_any_tower():
        steppers = [Stepper(tmp_path, speculate, chunk=chunk) for speculate in ("mtp", "off")]
    drafted, plain = (stepper.finish(drafts.submit(stepper)) for stepper in steppers)
    drafts.check(drafted, FLOAT_ERRORS["cpu"])
    assert drafted.tokens == plain.tokens
