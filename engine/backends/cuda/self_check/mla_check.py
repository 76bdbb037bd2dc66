"""Runs MLA's expanded form against the reference's absorbed one."""

from collections.abc import Sequence

import torch

from engine.backends.cuda.attention import Attention, KvDtype, TorchAttention
from engine.backends.cuda.attention.mla import ExpandedMla, MlaLayer, MlaShape, Prefill
from engine.backends.cuda.matmul.torch_matmul import TorchMatmul
from engine.backends.cuda.matmul.weights import upload
from engine.backends.cuda.self_check.attention_check import SCORE_SPREAD, AttentionTrial
from engine.backends.cuda.self_check.comparison import compare, random_rows
from engine.model.operations import LatentWeights
from engine.weights.tensor import from_array

_HISTORIES = (0, 45, 171)
_COUNTS = (19, 1, 133)  # a fresh prompt, a decode, and more queries than one tile takes
_SHORTEST = 16
_PIECE = 150  # tokens, so that the longest context is two pieces and a few tokens


class MlaTrial:
    """An `AttentionTrial` with the weights of one MLA layer."""

    def __init__(
        self, shape: MlaShape, device: torch.device, histories: Sequence[int], context: int, kv_dtype: KvDtype = "f16"
    ) -> None:
        self._shape, self._device = shape, device
        self._trial = AttentionTrial(shape.heads, device, histories, context, kv_dtype=kv_dtype)
        heads, latent_size = shape.heads.count, shape.heads.cache.value_size
        sizes = (latent_size, shape.content_size), (shape.value_size, latent_size)
        stacks = (
            random_rows(heads, rows * columns, seed).view(heads, rows, columns)
            for seed, (rows, columns) in enumerate(sizes)
        )
        self._weights = LatentWeights(*(from_array((stack / latent_size**0.5).numpy()) for stack in stacks))

    def step(self, mla: ExpandedMla, attention: Attention, counts: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """The kernels' result and the reference's, for the next step with this many tokens of each request."""
        trial, shape, heads = self._trial, self._shape, self._shape.heads
        chunks, rows = trial.advance(counts), sum(counts)
        gain = SCORE_SPREAD / (heads.scale * shape.key_size**0.5)
        queries, keys = (
            gain * random_rows(rows, heads.count * shape.key_size),
            random_rows(rows, heads.cache.key_size, 1),
        )

        metadata, (k_b, v_b) = trial.metadata(chunks), (upload(tensor, self._device) for tensor in self._weights)
        attention.plan(*mla.split(metadata))
        attention.store(metadata, trial.cache, keys.to(self._device), keys.to(self._device))
        actual = mla.attend(
            MlaLayer(trial.cache, k_b, v_b, attention, TorchMatmul()), metadata, queries.to(self._device)
        )

        trial.reference.begin_step(chunks, [])
        trial.reference.write_cache(0, heads.cache, keys, keys)
        return actual, trial.reference.attend_latent(0, heads.cache, queries, heads.scale, self._weights)


def check_expanded_mla(
    prefill: Prefill | None, shape: MlaShape, device: torch.device, kv_dtype: KvDtype = "f16"
) -> None:
    """With small bounds, so that the longest chunk takes several pieces of its context and two groups of heads."""
    if prefill is None:
        return  # the absorbed form is checked with the other attention
    group = -(-shape.heads.count // 2)
    mla = ExpandedMla(
        shape, prefill, _SHORTEST, _PIECE * group * (shape.key_size + shape.value_size), group * max(_COUNTS)
    )
    trial = MlaTrial(shape, device, _HISTORIES, max(_HISTORIES) + max(_COUNTS), kv_dtype)
    compare(*trial.step(mla, TorchAttention(shape.heads), _COUNTS))
