"""Each activation of a feed-forward, dense or routed, against the reference."""

import pytest
import torch

from engine.backends.cuda.matmul.torch_matmul import TorchMatmul
from engine.backends.cuda.matmul.triton_matmul import TritonMatmul
from engine.backends.cuda.matmul.weights import upload, upload_extras
from engine.backends.cuda.self_check.comparison import random_rows
from engine.backends.reference.operations import ReferenceOperations
from engine.weights.gated import GatedWeights
from engine.weights.tensor import from_array
from ktcore.description import Clamp

ACTIVATIONS = {"gelu": {"activation": "gelu"}, "clamp with no offset": {"clamp": Clamp(1.5, 1.0, up_offset=0.0)}}


@pytest.mark.parametrize("matmul", [TorchMatmul(), TritonMatmul()], ids=["torch", "triton"])
@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
@pytest.mark.parametrize("tokens", [1, 17], ids=["gemv", "gemm"])
def test_dense_and_routed(device, matmul, activation, tokens):
    parts = (from_array(random_rows(32, 32, seed).numpy() / 4) for seed in range(3))
    weights, x = GatedWeights(*parts, **activation), random_rows(tokens, 32, 3)
    expected = ReferenceOperations().feed_forward(x, weights)
    matrices = [upload(tensor, device) for tensor in weights]
    extras = upload_extras(weights, device, [0])
    routing = torch.zeros(tokens, 1, dtype=torch.int32, device=device), torch.ones(tokens, 1, device=device)
    torch.testing.assert_close(matmul.feed_forward(x.to(device), *matrices, extras).cpu(), expected)
    torch.testing.assert_close(matmul.experts(x.to(device), *matrices, *routing, extras).cpu(), expected)
