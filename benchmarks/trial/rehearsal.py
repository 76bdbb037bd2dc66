"""Puts a stand-in where the card would be, for `--stand-in`."""

from unittest import mock

import torch

from benchmarks.stand_in import StandInCard
from engine.backends.cuda import driver
from engine.backends.cuda.attention import TorchAttention
from ktcore import hardware


def use_stand_in() -> None:
    """For the rest of this process.

    The kernels are torch's, since Triton's interpreter would take many minutes. So the hand-off has no signals.
    """
    torch.set_num_threads(1)
    card = StandInCard()
    card.activate()
    mock.patch.object(driver, "find_cards", lambda: [card]).start()
    mock.patch.object(hardware, "gpu_memory", lambda *_: [card.free]).start()
    mock.patch.object(hardware, "missing_cuda_software", lambda: None).start()
    mock.patch.object(TorchAttention, "suits_graphs", True).start()  # in a pool this small
