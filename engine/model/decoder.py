"""The one decoder, which runs any description on any backend."""

from functools import partial
from typing import Generic

from engine.model.block import Block
from engine.model.inputs import Inputs
from engine.model.loader import Model
from engine.model.lookups import HashRoutingLookup, Lookup
from engine.model.mixers import Mixers
from engine.model.operations import Operations, Rows
from engine.model.residuals import NgramInjection, Residual, residual_for
from engine.weights.tensor import from_array
from ktcore.description import Dense, Experts, GatedStreams, RoutingRule

# A gated shared expert is a mixture of one.
_SIGMOID_GATE = RoutingRule(active=1, scoring="sigmoid")


class Decoder(Generic[Rows]):
    """The forward pass, as calls to a backend's operations.

    The `reference` and `cuda` backends compute each call as it comes. The `cpu` backend records one pass and replays it
    for every step, so nothing here may branch on a step's tokens or on their number.
    """

    def __init__(self, model: Model, operations: Operations[Rows]) -> None:
        description = self._description = model.description
        layers = dict(enumerate(description.all_layers))
        self._ops = operations
        self._model = Block(model, operations, "")
        self._blocks = [Block(model, operations, f"blk.{index}.") for index in layers]
        self._inputs = Inputs(self._model)
        self._mixers = Mixers(self._blocks)
        self._residual: Residual[Rows] = residual_for(description.residual)
        self._has_input_norms = not isinstance(description.residual, GatedStreams)
        self._ngrams = {i: NgramInjection(self._blocks[i], i, each.ngrams) for i, each in layers.items() if each.ngrams}
        self._hash_routes = {
            index: HashRoutingLookup(self._blocks[index].tensor("ffn_gate_tid2eid"), experts.count)
            for index, experts in description.expert_layers.items()
            if experts.routing.is_hashed
        }
        self._output_scales = {
            index: float(self._blocks[index].tensor("layer_output_scale").vector()[0])
            for index, layer in layers.items()
            if layer.has_output_scale
        }
        # Scaling the last norm scales the logits, without a pass over the whole vocabulary.
        norm = model.tensors.get("output_norm")
        self._output_norm = from_array(norm.vector() * description.logit_scale) if norm else None
        # With an MTP layer: its input for all of a step's rows, and its own result for the rows that it selected. The
        # two are equally wide, since a chain of drafts feeds the second back as the first.
        self.final_rows: Rows | None = None
        self.draft_rows: Rows | None = None

    @property
    def lookups(self) -> list[Lookup]:
        """All that a pass gives to `Operations.look_up`."""
        ngrams = (each.lookup for each in self._ngrams.values())
        return [*self._inputs.lookups, *ngrams, *self._hash_routes.values(), *self._mixers.lookups]

    def logits(self) -> Rows:
        return self.head(self.hidden())

    def head(self, x: Rows) -> Rows:
        logits, cap = self._model.project_through(x, "output"), self._description.logit_cap
        return self._ops.activate(logits, "tanh", 1 / cap, cap) if cap else logits

    def hidden(self) -> Rows:
        """What `head` turns into logits, for the rows that are selected."""
        description, last = self._description, len(self._description.layers) - 1
        # The MTP layer needs every row's result, and hash routing and deepstack have a lookup for every row.
        selects_early = description.prediction_layer is None and last not in self._hash_routes | self._inputs.deepstack
        x = self._residual.start(self._model, self._inputs.embed())
        for index in range(last + 1):
            x = self._layer(x, index, selecting=selects_early and index == last)
            x = self._inputs.add_deepstack(x, index)
        streams, x = x, self._residual.finish(self._model, x)
        if self._output_norm:
            x = self._ops.rms_norm(x, self._output_norm, description.norm_epsilon)
        if description.prediction_layer:
            self.final_rows = streams if description.residual_of(last + 1) else x
        return x if selects_early else self._ops.select_outputs(x)

    def draft_hidden(self) -> Rows:
        """Runs the multi-token-prediction (MTP) layer, whose output is `hidden` for the token after next.

        The backend first sets up the last step again, with each token replaced by the one that followed it. For a
        deeper draft it sets up the next position instead, with the draft as its token and `draft_rows` as `final_rows`.
        """
        assert self.final_rows is not None
        index = len(self._description.layers)
        block, rule = self._blocks[index], self._description.residual_of(index)
        embedded = block.project_through(block.norm(self._inputs.embed(lead=1), "nextn_enorm"), "nextn_embedding_proj")
        # DeepSeek-V4 normalises each stream by itself. Qwen3.8 normalises them as one, so its weight is as wide as all.
        hidden = block.norm(self.final_rows, "nextn_hnorm", block.tensor("nextn_hnorm").columns)
        hidden = block.project_through(hidden, "nextn_hidden_proj")
        x = self._ops.spread(embedded, rule.streams, None, hidden) if rule else self._ops.add(embedded, hidden, 1.0)
        streams = self._layer(x, index, selecting=True)
        residual: Residual[Rows] = residual_for(rule)
        x = residual.finish(Block(block.model, self._ops, f"blk.{index}.nextn_"), streams)
        if self._has_input_norms:
            x = block.norm(x, "nextn_shared_head_norm")
        self.draft_rows = streams if rule else x  # one stream goes on after its norm, as in vLLM and llama.cpp
        return x

    def _layer(self, x: Rows, index: int, *, selecting: bool) -> Rows:
        block = self._blocks[index]
        residual: Residual[Rows] = residual_for(self._description.residual_of(index))
        if ngrams := self._ngrams.get(index):
            x = ngrams.add_to(x)
        x = residual.around(block, "attn", x, partial(self._mix, index))
        if selecting:
            x = self._ops.select_outputs(x)  # after the last attention, only the rows that are sampled matter
        x = residual.around(block, "ffn", x, partial(self._feed_forward, index))
        return self._ops.activate(x, "identity", self._output_scales[index]) if index in self._output_scales else x

    def _mix(self, index: int, x: Rows) -> Rows:
        block = self._blocks[index]
        x = self._mixers.run(index, block.norm(x, "attn_norm") if self._has_input_norms else x)
        return block.norm(x, "post_attention_norm") if self._description.all_layers[index].has_post_norms else x

    def _feed_forward(self, index: int, x: Rows) -> Rows:
        block, layer = self._blocks[index], self._description.all_layers[index]
        normed = block.norm(x, "ffn_norm") if self._has_input_norms else x
        match layer.feed_forward:
            case Dense():
                x = self._ops.feed_forward(normed, block.model.gated_weights(index, ""))
            case Experts() as experts:
                x = self._experts(index, experts, x, normed)
        return block.norm(x, "post_ffw_norm") if layer.has_post_norms else x

    def _experts(self, index: int, experts: Experts, x: Rows, normed: Rows) -> Rows:
        """The MoE block. The shared expert is computed while the expert workers, if any, compute the routed ones."""
        ops, block, weights = self._ops, self._blocks[index], self._model.model.gated_weights
        for_router = for_routed = normed
        if experts.has_branch_norms:
            for_router, for_routed = block.norm(x, "ffn_gate_inp_norm"), block.norm(x, "pre_ffw_norm_2")
        routing = self._route(index, experts.routing, for_router)
        finish_routed = ops.start_experts(index, for_routed, weights(index, "_exps"), routing)
        if experts.shared is None:
            return finish_routed()
        gate = None
        if experts.shared_is_gated:
            gate = ops.route(block.project_through(normed, "ffn_gate_inp_shexp"), _SIGMOID_GATE, None)
        shared = ops.feed_forward(normed, weights(index, "_shexp"), gate)
        if experts.has_branch_norms:
            return ops.add(block.norm(shared, "post_ffw_norm_1"), block.norm(finish_routed(), "post_ffw_norm_2"), 1.0)
        return ops.add(finish_routed(), shared, 1.0)

    def _route(self, index: int, rule: RoutingRule, x: Rows) -> tuple[Rows, Rows]:
        block = self._blocks[index]
        hashed = self._ops.look_up(self._hash_routes[index]) if rule.is_hashed else None
        logits = block.project_through(x, "ffn_gate_inp")
        return self._ops.route(logits, rule, block.optional("exp_probs_b.bias"), block.optional("exp_scales"), hashed)
