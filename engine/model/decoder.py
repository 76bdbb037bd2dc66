"""The one decoder, which runs any description on any backend."""

from typing import Generic

from engine.model.loader import Model
from engine.model.operations import DeltaWeights, Operations, Projection, Rows
from engine.weights.tensor import Tensor, from_array
from ktcore.description import Dense, Experts, GatedDeltaNet, GroupedQueryAttention, LatentAttention, RoutingRule

# A gated shared expert is a mixture of one.
_SIGMOID_GATE = RoutingRule(active=1, scoring="sigmoid")


class Decoder(Generic[Rows]):
    """The forward pass, as calls to a backend's operations.

    The `reference` and `cuda` backends compute each call as it comes. The `cpu` backend records one pass and replays it
    for every step, so nothing here may branch on a step's tokens or on their number.
    """

    def __init__(self, model: Model, operations: Operations[Rows]) -> None:
        self._model = model
        self._ops = operations
        # Scaling the last norm scales the logits, without a pass over the whole vocabulary.
        self._output_norm = from_array(model.tensors["output_norm"].vector() * model.description.logit_scale)
        self.final_rows: Rows | None = None  # with an MTP layer: the last step's, all of them

    def logits(self) -> Rows:
        return self.head(self.hidden())

    def head(self, x: Rows) -> Rows:
        return self._ops.linear(x, Projection(self._model.tensors["output"]))[0]

    def hidden(self) -> Rows:
        """What `head` turns into logits, for the rows that are selected."""
        ops, description, tensors = self._ops, self._model.description, self._model.tensors
        x = ops.embed(tensors["token_embd"], description.embedding_scale)
        last = len(description.layers) - 1
        for index in range(last):
            x = self._layer(x, index)
        x = self._layer(x, last, selecting=description.prediction_layer is None)
        x = ops.rms_norm(x, self._output_norm, description.norm_epsilon)
        if description.prediction_layer is None:
            return x
        self.final_rows = x
        return ops.select_outputs(x)

    def draft_hidden(self) -> Rows:
        """Runs the multi-token-prediction (MTP) layer, whose output is `hidden` for the token after next.

        The backend first sets up the last step again, with each token replaced by the one that followed it.
        """
        ops, description, tensors = self._ops, self._model.description, self._model.tensors
        assert self.final_rows is not None
        index = len(description.layers)

        def norm(x: Rows, name: str) -> Rows:
            return ops.rms_norm(x, tensors[f"blk.{index}.nextn_{name}"], description.norm_epsilon)

        def project(x: Rows, name: str) -> Rows:
            return ops.linear(x, Projection(tensors[f"blk.{index}.nextn_{name}"]))[0]

        embedded = project(
            norm(ops.embed(tensors["token_embd"], description.embedding_scale), "enorm"), "embedding_proj"
        )
        x = ops.add(embedded, project(norm(self.final_rows, "hnorm"), "hidden_proj"), 1.0)
        return norm(self._layer(x, index, selecting=True), "shared_head_norm")

    def _layer(self, x: Rows, index: int, *, selecting: bool = False) -> Rows:
        ops, scale = self._ops, self._model.description.residual_scale
        layer = _Layer(self._model, ops, index)
        x = ops.add(x, layer.mix(x), scale)
        if selecting:
            x = ops.select_outputs(x)  # after the last attention, only the rows that are sampled matter
        return ops.add(x, layer.feed_forward(x), scale)


class _Layer(Generic[Rows]):
    """One layer's two sublayers: its mixer (attention or a delta net) and its feed-forward."""

    def __init__(self, model: Model, operations: Operations[Rows], index: int) -> None:
        self._model = model
        self._ops = operations
        self._index = index

    def mix(self, x: Rows) -> Rows:
        x = self._norm(x, "attn_norm")
        match self._model.description.all_layers[self._index].mixer:
            case GroupedQueryAttention() as attention:
                x = self._gqa(x, attention)
            case LatentAttention() as attention:
                x = self._mla(x, attention)
            case GatedDeltaNet() as net:
                return self._project(self._delta_net(x, net), "ssm_out")[0]
        return self._project(x, "attn_output")[0]

    def feed_forward(self, x: Rows) -> Rows:
        x = self._norm(x, "ffn_norm")
        match self._model.description.all_layers[self._index].feed_forward:
            case Dense():
                return self._ops.feed_forward(x, self._model.gated_weights(self._index, ""))
            case Experts() as experts:
                return self._experts(x, experts)

    def _gqa(self, x: Rows, attention: GroupedQueryAttention) -> Rows:
        queries, keys, values, *gates = self._project(
            x, "attn_q", "attn_k", "attn_v", *["attn_gate"] * attention.is_gated
        )
        if attention.has_qk_norm:
            span = None if attention.qk_norm_spans_heads else attention.head_size
            queries, keys = self._norm(queries, "attn_q_norm", span), self._norm(keys, "attn_k_norm", span)
        queries, keys = (self._ops.rope(heads, attention.rope, attention.head_size, 0) for heads in (queries, keys))
        self._ops.write_cache(self._index, attention.cache, keys, values)
        mixed = self._ops.attend(self._index, attention.cache, queries, attention.scale, self._optional("attn_sinks"))
        return self._ops.gate(mixed, gates[0], "sigmoid") if gates else mixed

    def _delta_net(self, x: Rows, net: GatedDeltaNet) -> Rows:
        mixed, gates, dt, beta = self._project(x, "attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta")
        mixed = self._ops.convolve(self._index, net.convolution_state, self._tensor("ssm_conv1d"), mixed)
        weights = DeltaWeights(self._tensor("ssm_a"), self._tensor("ssm_dt.bias"))
        recalled = self._ops.delta_rule(self._index, net, weights, mixed, dt, beta)
        return self._ops.gate(self._norm(recalled, "ssm_norm", net.value_size), gates, "silu")

    def _mla(self, x: Rows, attention: LatentAttention) -> Rows:
        """Multi-head latent attention (MLA), in the absorbed form: `attn_k_b` acts on queries, `attn_v_b` on outputs.

        Other engines expand the keys and values for a prefill. That rounds differently, so a token's logits would
        depend on whether it was computed in a prefill or in a decode step.
        """

        def norm(compressed: Rows, name: str) -> Rows:
            return self._ops.rms_norm(compressed, self._tensor(name), attention.norm_epsilon)

        if attention.query_rank is None:
            queries, keys = self._project(x, "attn_q", "attn_kv_a_mqa")
        else:
            queries, keys = self._project(x, "attn_q_a", "attn_kv_a_mqa")
            (queries,) = self._project(norm(queries, "attn_q_a_norm"), "attn_q_b")
        rope, content_size = attention.rope, attention.content_size
        (queries,) = self._project(self._ops.rope(queries, rope, content_size + rope.size, content_size), "attn_k_b")
        keys = self._ops.rope(norm(keys, "attn_kv_a_norm"), rope, attention.cache.key_size, attention.latent_size)
        self._ops.write_cache(self._index, attention.cache, keys, keys)
        latents = self._ops.attend(self._index, attention.cache, queries, attention.scale)
        return self._project(latents, "attn_v_b")[0]

    def _experts(self, x: Rows, experts: Experts) -> Rows:
        """The MoE block. The shared expert is computed while the expert workers, if any, compute the routed ones."""
        ops, model = self._ops, self._model
        routing = ops.route(self._project(x, "ffn_gate_inp")[0], experts.routing, self._optional("exp_probs_b.bias"))
        finish_routed = ops.start_experts(self._index, x, model.gated_weights(self._index, "_exps"), routing)
        if experts.shared is None:
            return finish_routed()
        gate = None
        if experts.shared_is_gated:
            gate = ops.route(self._project(x, "ffn_gate_inp_shexp")[0], _SIGMOID_GATE, None)
        shared = ops.feed_forward(x, model.gated_weights(self._index, "_shexp"), gate)
        return ops.add(finish_routed(), shared, 1.0)

    def _norm(self, x: Rows, name: str, head_size: int | None = None) -> Rows:
        return self._ops.rms_norm(x, self._tensor(name), self._model.description.norm_epsilon, head_size)

    def _project(self, x: Rows, *names: str) -> list[Rows]:
        return self._ops.linear(x, *(Projection(self._tensor(name), self._optional(f"{name}.bias")) for name in names))

    def _tensor(self, name: str) -> Tensor:
        return self._model.tensors[f"blk.{self._index}.{name}"]

    def _optional(self, name: str) -> Tensor | None:
        return self._model.tensors.get(f"blk.{self._index}.{name}")
