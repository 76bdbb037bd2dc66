"""Runs steps and drafts with the reference operations."""

from collections.abc import Iterator, Sequence

import torch

from engine.backends.interface import Chunk
from engine.backends.mtp import with_next_tokens
from engine.backends.reference.operations import Costs, ReferenceOperations
from engine.backends.tensor_pages import TensorPages
from engine.model import Model
from engine.model.decoder import Decoder
from engine.placement.capacity import Capacity
from engine.placement.devices import count_weight_bytes, place
from engine.sampling.sampler import HostSampler
from engine.weights.formats import Floats
from ktcore.messages import Profile


class ReferenceBackend:
    """Runs the decoder afresh for each step, and keeps the last step's chunks for the MTP layer."""

    def __init__(self, model: Model, capacity: Capacity, threads: int, kv_dtype: str = "f16") -> None:
        torch.set_num_threads(threads)
        sizes = {spec: capacity.pool_size(spec) for spec in model.description.cache_groups}
        self._operations = ReferenceOperations(sizes, kv_dtype)
        self._decoder = Decoder(model, self._operations)
        self.capacity = capacity
        self.sampler = HostSampler()
        self.weight_bytes = count_weight_bytes(model, place(model, []))
        self.predictor = self if model.description.prediction_layer else None
        self._chunks: Sequence[Chunk] = []
        self._finite_chunks: Sequence[bool] = []
        identity = f"reference torch={torch.__version__} {kv_dtype}"
        self.pools = {
            spec: TensorPages([self._operations.pool(layer, spec) for layer in layers], sizes[spec], identity)
            for spec, layers in model.description.cache_groups.items()
        }

    def run(self, chunks: Sequence[Chunk], outputs: Sequence[int]) -> Iterator[Floats]:
        self._operations.begin_step(chunks, outputs)
        with torch.inference_mode():
            logits = self._decoder.logits()
        self._chunks, self._finite_chunks = chunks, self._operations.finite_chunks
        return iter(logits.numpy())

    def predict(self, next_tokens: Sequence[int], outputs: Sequence[int]) -> list[int]:
        return self._draft(with_next_tokens(self._chunks, next_tokens), outputs)

    def chain(self, chunks: Sequence[Chunk], sources: Sequence[int]) -> list[int]:
        assert self._decoder.draft_rows is not None
        self._decoder.final_rows = self._decoder.draft_rows[list(sources)]
        return self._draft(chunks, range(len(chunks)))

    def _draft(self, chunks: Sequence[Chunk], outputs: Sequence[int]) -> list[int]:
        self._operations.begin_step(chunks, outputs)
        with torch.inference_mode():
            return self._decoder.head(self._decoder.draft_hidden()).argmax(-1).tolist()

    def reserve_pages(self, num_pages: int) -> None:
        """Nothing else can use the pool's memory here."""

    def finite_chunks(self) -> Sequence[bool]:
        return self._finite_chunks

    def take_profile(self) -> Profile:
        costs, self._operations.costs = self._operations.costs, Costs()
        load = [(layer, counts.tolist()) for layer, counts in costs.expert_load.items()]
        return Profile(costs.attention_seconds, costs.expert_seconds, expert_bytes=costs.expert_bytes, expert_load=load)
