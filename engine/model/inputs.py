"""The decoder's input: each token's embedding, or the row that a vision tower made for it."""

from typing import Generic

from engine.model.block import Block
from engine.model.image_lookups import ImageRowsLookup, TextMaskLookup
from engine.model.lookups import Lookup
from engine.model.operations import Rows


class Inputs(Generic[Rows]):
    """Images come in as lookups, which leave text as it is: its embedding is multiplied by one, and zeros are added."""

    def __init__(self, model: Block[Rows]) -> None:
        description = model.model.description
        self._model, self._scale = model, description.embedding_scale
        self._splices: dict[int, tuple[Lookup, Lookup]] = {}  # by lead
        self.deepstack: dict[int, Lookup] = {}  # what is added after each of the first layers
        if images := description.images:
            size = description.hidden_size
            leads = (0, 1) if description.prediction_layer else (0,)
            self._splices = {lead: (TextMaskLookup(lead), ImageRowsLookup(size, lead=lead)) for lead in leads}
            layers = range(min(images.deepstack_layers, len(description.layers)))
            self.deepstack = {layer: ImageRowsLookup(size, 1 + layer) for layer in layers}

    @property
    def lookups(self) -> list[Lookup]:
        return [*(lookup for pair in self._splices.values() for lookup in pair), *self.deepstack.values()]

    def embed(self, lead: int = 0) -> Rows:
        """`lead` is 1 for the MTP layer, whose tokens are those of the next positions."""
        ops = self._model.ops
        embedded = ops.embed(self._model.tensor("token_embd"), self._scale)
        if not (self._splices and ops.may_have_images()):
            return embedded
        is_text, image_rows = map(ops.look_up, self._splices[lead])
        return ops.spread(embedded, 1, is_text, image_rows)

    def add_deepstack(self, x: Rows, layer: int) -> Rows:
        ops = self._model.ops
        if not (layer in self.deepstack and ops.may_have_images()):
            return x
        return ops.add(x, ops.look_up(self.deepstack[layer]), 1.0)
