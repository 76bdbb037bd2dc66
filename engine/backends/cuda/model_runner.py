"""Queues a forward pass on the cards, in the same way whether it runs eagerly or is captured in a CUDA graph."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from engine.backends.cuda.attention import AttentionMetadata, Heads, KvDtype
from engine.backends.cuda.cards import Cards, MixerTimer, Rows
from engine.backends.cuda.driver import Card, Event
from engine.backends.cuda.experts import RoutedExperts
from engine.backends.cuda.operations import CudaOperations
from engine.backends.cuda.pools import Pools
from engine.backends.cuda.recurrence import StateMetadata
from engine.backends.cuda.sparse import SparseGroup, SparseMetadata
from engine.backends.cuda.step_inputs import StepInputs
from engine.backends.cuda.weights import CardWeights
from engine.backends.interface import Chunk
from engine.model import Model
from engine.model.decoder import Decoder
from engine.model.image_lookups import has_image_tokens, is_for_image_tokens
from engine.model.lookups import Lookup
from engine.placement.capacity import Capacity
from engine.placement.devices import CPU, count_weight_bytes
from engine.weights.formats import to_floats
from ktcore.description import KvSpec


class ForwardResult(NamedTuple):
    rows: Rows  # hidden states from `hidden`, or logits from `logits`
    is_finite: torch.Tensor  # for each of the step's tokens
    final_rows: Rows | None  # what the MTP layer starts from, if there is one


class Drafts(NamedTuple):
    hidden: Rows  # what the next draft of a chain starts from
    tokens: torch.Tensor


class ModelRunner:
    """Owns the cache pools and the decoder, and builds the metadata that a step's operations read.

    Queueing a forward pass does not wait for it. Call `finish` before reading its results.
    """

    def __init__(
        self,
        model: Model,
        cards: Cards,
        weights: CardWeights,
        experts: RoutedExperts,
        capacity: Capacity,
        kv_dtype: KvDtype = "f16",
    ) -> None:
        self.cards, self.experts, self.description = cards, experts, model.description
        homes = weights.cache_cards
        self.pools = Pools(model.description, homes, capacity, kv_dtype)
        self.mixer_timer = MixerTimer([layer.mixer for layer in model.description.layers], homes)
        self.operations = CudaOperations(cards, weights, experts, self.pools, self.mixer_timer)
        self.decoder = Decoder(model, self.operations)
        self.output_card = weights.home(model.tensors["output"])
        self._model = model
        self._weights = weights
        self._embedding_format = model.tensors["token_embd"].format
        layers = model.description.attention_layers.items()
        mixers = [(homes[index], mixer) for index, mixer in layers if not mixer.cache.is_sparse]
        # Both by whether the step has image tokens.
        self._attentions = {has: {(card, Heads.of(mixer, has)) for card, mixer in mixers} for has in (False, True)}
        lookups = self.decoder.lookups
        self._lookups = {False: [each for each in lookups if not is_for_image_tokens(each)], True: lookups}
        groups = {spec: group for group, spec in enumerate(self.pools.groups)}
        dense = [spec for spec in groups if isinstance(spec, KvSpec) and not spec.is_sparse]
        self._main = next((spec for spec in dense if spec.kind == "paged"), None)
        # The index of each group's table in a chunk. All states have the same slots, so they share their metadata.
        self._kv_groups: dict[tuple[Card, KvSpec | None], int | None] = {
            (card, self._main): groups[self._main] if self._main else None for card in cards
        }
        self._state_groups: dict[Card, int] = {}
        self._sparse_groups: list[tuple[Card, KvSpec]] = []
        for spec, members in self.pools.groups.items():
            for card in {homes[layer] for layer in members}:
                if not isinstance(spec, KvSpec):
                    self._state_groups[card] = groups[spec]
                elif spec.is_sparse:
                    self._sparse_groups.append((card, spec))
                else:
                    self._kv_groups[card, spec] = groups[spec]

    @property
    def suits_graphs(self) -> bool:
        kernels = self.cards.kernels
        is_dense_suited = all(kernels[card].attention[heads].suits_graphs for card, heads in self._attentions[False])
        return is_dense_suited and all(kernels[card].sparse.suits_graphs for card, _ in self._sparse_groups)

    def count_weight_bytes(self) -> dict[str, Counter[str]]:
        placement = self._weights.placement
        held = count_weight_bytes(self._model, placement)
        for index, layer in self.experts.layers.items():
            if layer.held and placement.experts(index) == CPU:
                nbytes = sum(tensor.nbytes for tensor in layer.weights)
                held[layer.card.name]["copies of busy experts"] += nbytes * len(layer.held) // layer.count
        return held

    def allocate_pool(self, pages: int) -> None:
        self.pools.allocate_paged(pages)
        self.cards.synchronize()

    def eager_step(self, chunks: Sequence[Chunk], outputs: Sequence[int]) -> StepInputs:
        attention_metadata = {
            (card, spec): AttentionMetadata.for_step(chunks, card.device, spec.window if spec else None, group)
            for (card, spec), group in self._kv_groups.items()
        }
        states = {
            card: StateMetadata.for_step(chunks, card.device, group) for card, group in self._state_groups.items()
        }
        sparse = {
            (card, spec): SparseMetadata.for_step(self._sparse_group(spec), chunks, card.device)
            for card, spec in self._sparse_groups
        }
        rows, has_images = sum(len(chunk.tokens) for chunk in chunks), has_image_tokens(chunks)
        embedded, lookups = self._embedding_buffer(rows), self._lookup_buffers(rows, has_images)
        step = StepInputs(attention_metadata, self._main, states, embedded, outputs, None, sparse, lookups, has_images)
        self._plan(step)
        self._look_up(step, chunks)
        return step

    def bucket_step(self, rows: int, context: int) -> StepInputs:
        attention_metadata = {
            (card, spec): AttentionMetadata.for_bucket(
                rows, context, self.pools.size(spec), card.device, spec.window if spec else None, group
            )
            for (card, spec), group in self._kv_groups.items()
        }
        states = {
            card: StateMetadata.for_bucket(rows, card.device, group) for card, group in self._state_groups.items()
        }
        sparse = {
            (card, spec): SparseMetadata.for_bucket(self._sparse_group(spec), rows, context, card.device)
            for card, spec in self._sparse_groups
        }
        embedded, looked_up = self._embedding_buffer(rows), self._lookup_buffers(rows)
        return StepInputs(attention_metadata, self._main, states, embedded, None, self.pools.pages, sparse, looked_up)

    def refill(self, step: StepInputs, chunks: Sequence[Chunk]) -> None:
        self.place(step, chunks)
        self._look_up(step, chunks)

    def place(self, step: StepInputs, chunks: Sequence[Chunk]) -> None:
        """The part of `refill` that does not depend on the tokens. It never waits for a card."""
        for metadata in step.attention_metadata.values():
            metadata.fill(chunks)
        for states in step.state_metadata.values():
            states.fill(chunks)
        for sparse in step.sparse_metadata.values():
            sparse.fill(chunks)
        self._plan(step)

    def set_tokens(self, step: StepInputs, chunks: Sequence[Chunk]) -> None:
        """The rest of `refill`, for chunks that differ only in their tokens from those that were placed."""
        step.metadata(self._weights.embedding_card).replace_tokens([each for chunk in chunks for each in chunk.tokens])
        self._look_up(step, chunks)

    def hidden(self, step: StepInputs) -> ForwardResult:
        self.operations.begin(step)
        if step.outputs is not None:
            tokens = len(step.metadata(self._weights.embedding_card).host.tokens)
            self.experts.prefetch(self.description, tokens, len(step.outputs))
        return ForwardResult(self.decoder.hidden(), self.operations.is_finite, self.decoder.final_rows)

    def logits(self, step: StepInputs) -> ForwardResult:
        result = self.hidden(step)
        return result._replace(rows=self.decoder.head(result.rows))

    def replace_tokens(self, step: StepInputs, tokens: Sequence[int]) -> None:
        step.metadata(self._weights.embedding_card).replace_tokens(tokens)
        self._embed_on_host(step)

    def drafts(self, step: StepInputs, final_rows: Rows | None) -> Drafts:
        """Runs the MTP layer on a step's final rows, once each of the step's tokens has been replaced by the next."""
        self.operations.begin(step)
        self.decoder.final_rows = final_rows
        tokens = self.decoder.head(self.decoder.draft_hidden()).values.argmax(1)
        assert self.decoder.draft_rows is not None
        return Drafts(self.decoder.draft_rows, tokens)

    def finish(self, events: Sequence[Event] = ()) -> None:
        """Waits for the step, or for events that follow it, and raises if a worker was lost in it."""
        for event in events:
            event.synchronize()
        if not events:
            self.cards.synchronize()
        self.experts.check_workers()

    def count_step(self) -> None:
        """After a step of the main layers has finished."""
        self.experts.count_step()
        self.mixer_timer.count_step()

    def _embedding_buffer(self, rows: int) -> torch.Tensor | None:
        if self._weights.host_embedding is None:
            return None
        return torch.zeros(rows, self.description.hidden_size, device=self._weights.embedding_card.device)

    def _sparse_group(self, spec: KvSpec) -> SparseGroup:
        return SparseGroup.of(spec, list(self.pools.groups), self.pools.size(spec))

    def _lookup_buffers(self, rows: int, has_images: bool = False) -> dict[tuple[Card, Lookup], torch.Tensor]:
        """Every card gets its own, since a copy between cards would end a graph."""
        pairs = ((card, lookup) for card in self.cards for lookup in self._lookups[has_images])
        return {(card, lookup): torch.zeros(rows, lookup.width, device=card.device) for card, lookup in pairs}

    def _look_up(self, step: StepInputs, chunks: Sequence[Chunk]) -> None:
        """Uploads the rows of the tables that stay in RAM."""
        self._embed_on_host(step)
        for lookup in self._lookups[step.has_images] if chunks else ():
            rows = torch.from_numpy(lookup.rows(chunks))
            for card in self.cards:
                step.looked_up[card, lookup][: len(rows)].copy_(rows, non_blocking=True)

    def _plan(self, step: StepInputs) -> None:
        for card, heads in self._attentions[step.has_images]:
            self.cards.use(card).plan_attention(heads, step.metadata(card, heads.cache))

    def _embed_on_host(self, step: StepInputs) -> None:
        if step.embedded is not None and (table := self._weights.host_embedding) is not None:
            rows = to_floats(self._embedding_format, table[step.metadata(self._weights.embedding_card).host.tokens])
            step.embedded.copy_(torch.from_numpy(rows), non_blocking=True)
