"""The mixers: the part of a layer in which a token reads earlier tokens."""

from dataclasses import replace
from typing import Generic

from engine.model.block import Block, ones
from engine.model.image_lookups import ImageEndsLookup, MropePositionsLookup
from engine.model.lookups import Lookup, TemperatureLookup
from engine.model.operations import DeltaWeights, LatentWeights, RopeInput, Rows, Source
from ktcore.description import (
    CompressedAttention,
    Compressor,
    GatedDeltaNet,
    GroupedQueryAttention,
    Indexer,
    LatentAttention,
    Rope,
    Temperature,
)


class Mixers(Generic[Rows]):
    """Runs any layer's mixer. Between layers it keeps the last indexer's selection, which later layers may share."""

    def __init__(self, blocks: list[Block[Rows]]) -> None:
        self._blocks = blocks
        self._selection: Rows | None = None
        mixers = (layer.mixer for layer in blocks[0].model.description.all_layers)
        temperatures = {mixer.temperature for mixer in mixers if isinstance(mixer, LatentAttention)}
        self.temperatures: dict[Temperature, Lookup] = {each: TemperatureLookup(each) for each in temperatures if each}

    @property
    def lookups(self) -> list[Lookup]:
        """Those that the mixers ask for, and those that a backend's `rope` does."""
        description, ropes = self._blocks[0].model.description, []
        for attention in description.attention_layers.values():
            ropes.append(attention.rope)
            if (indexer := attention.indexer) and indexer.rope:
                ropes += [indexer.rope, _of_group(indexer.rope, indexer.compressor)]
        positions = dict.fromkeys(MropePositionsLookup(rope.lag) for rope in ropes if rope.axes)
        return [*self.temperatures.values(), *positions, *[ImageEndsLookup()] * description.needs_whole_spans]

    def run(self, layer: int, x: Rows) -> Rows:
        block = self._blocks[layer]
        match block.model.description.all_layers[layer].mixer:
            case GroupedQueryAttention() as attention:
                return block.project_through(self._gqa(layer, x, attention), "attn_output")
            case LatentAttention() as attention:
                return block.project_through(self._mla(layer, x, attention), "attn_output")
            case CompressedAttention() as attention:
                return block.project_through(self._compressed(layer, x, attention), "attn_output_a", "attn_output")
            case GatedDeltaNet() as net:
                return block.project_through(self._delta_net(layer, x, net), "ssm_out")

    def _gqa(self, layer: int, x: Rows, attention: GroupedQueryAttention) -> Rows:
        block, size = self._blocks[layer], attention.head_size
        names = ["attn_q", "attn_k", *["attn_v"] * (not attention.keys_are_values), *["attn_gate"] * attention.is_gated]
        projected = dict(zip(names, block.project(x, *names), strict=True))
        queries, keys = projected["attn_q"], projected["attn_k"]
        values = projected.get("attn_v", keys)
        query_norm = key_norm = None
        if attention.has_qk_norm and attention.qk_norm_spans_heads:
            queries, keys = block.norm(queries, "attn_q_norm"), block.norm(keys, "attn_k_norm")
        elif attention.has_qk_norm:
            query_norm, key_norm = block.tensor("attn_q_norm"), block.tensor("attn_k_norm")
        if attention.has_value_norm:
            values = block.plain_norm(values, size)
        inputs = RopeInput(queries, size, 0, query_norm), RopeInput(keys, size, 0, key_norm)
        queries = block.ops.rope_and_cache(layer, attention.cache, attention.rope, block.epsilon, *inputs, values)
        if attention.indexer:
            self._selection = self._select(layer, attention.indexer, x, x)
        mixed = self._attend(layer, attention, queries)
        return block.ops.gate(mixed, projected["attn_gate"], "sigmoid") if attention.is_gated else mixed

    def _mla(self, layer: int, x: Rows, attention: LatentAttention) -> Rows:
        """Multi-head latent attention (MLA). With an indexer it is always absorbed, since tokens share no entries."""
        block, epsilon = self._blocks[layer], attention.norm_epsilon
        queries, keys = block.project(x, "attn_q_a" if attention.query_rank else "attn_q", "attn_kv_a_mqa")
        if attention.query_rank:
            compressed = block.norm(queries, "attn_q_a_norm", epsilon=epsilon)
            queries = block.project_through(compressed, "attn_q_b")
            if attention.indexer:
                self._selection = self._select(layer, attention.indexer, x, compressed)
        queries = block.ops.rope_and_cache(
            *(layer, attention.cache, attention.rope, epsilon or block.epsilon),
            RopeInput(queries, attention.content_size + attention.rope.size, attention.content_size),
            RopeInput(keys, attention.cache.key_size, attention.latent_size, block.tensor("attn_kv_a_norm")),
        )
        if attention.temperature:
            queries = block.ops.spread(queries, 1, block.ops.look_up(self.temperatures[attention.temperature]))
        if attention.cache.is_sparse:
            mixed = self._attend(layer, attention, block.project_through(queries, "attn_k_b"))
            return block.project_through(mixed, "attn_v_b")
        weights = LatentWeights(block.tensor("attn_k_b"), block.tensor("attn_v_b"))
        return block.ops.attend_latent(layer, attention.cache, queries, attention.scale, weights)

    def _attend(self, layer: int, attention: GroupedQueryAttention | LatentAttention, queries: Rows) -> Rows:
        block, spec = self._blocks[layer], attention.cache
        if spec.is_sparse:
            return block.ops.attend_sparse(layer, [Source(spec, self._selection)], queries, attention.scale)
        looks_ahead = isinstance(attention, GroupedQueryAttention) and attention.sees_whole_images
        ends = block.ops.look_up(ImageEndsLookup()) if looks_ahead and block.ops.may_have_images() else None
        return block.ops.attend(layer, spec, queries, attention.scale, block.optional("attn_sinks"), ends)

    def _compressed(self, layer: int, x: Rows, attention: CompressedAttention) -> Rows:
        block, size, rope = self._blocks[layer], attention.head_size, attention.rope
        ops, offset = block.ops, size - rope.size
        compressed_queries, keys = block.project(x, "attn_q_a", "attn_kv")
        compressed_queries = block.norm(compressed_queries, "attn_q_a_norm")
        queries = ops.rope_and_cache(
            *(layer, attention.cache, rope, block.epsilon),
            RopeInput(block.project_through(compressed_queries, "attn_q_b"), size, offset, ones(size)),
            RopeInput(keys, size, offset, block.tensor("attn_kv_a_norm")),
        )
        sources = [Source(attention.cache)]
        if compressor := attention.compressor:
            entries = self._compress(layer, "attn", compressor, x, block.project_through(x, "attn_compressor_kv"))
            entries = ops.rope(block.norm(entries, "attn_compressor_norm"), _of_group(rope, compressor), size, offset)
            ops.write_cache(layer, attention.compressed_cache, entries, entries)
            selection = self._select(layer, attention.indexer, x, compressed_queries) if attention.indexer else None
            sources.append(Source(attention.compressed_cache, selection))
        mixed = ops.attend_sparse(layer, sources, queries, attention.scale, block.tensor("attn_sinks"))
        return ops.rope(mixed, replace(rope, frequencies=tuple(-each for each in rope.frequencies)), size, offset)

    def _compress(self, layer: int, name: str, compressor: Compressor, x: Rows, values: Rows) -> Rows:
        block, spec = self._blocks[layer], compressor.open_groups(name)
        gates = block.project_through(x, f"{name}_compressor_gate") if compressor.is_gated else values
        block.ops.write_cache(layer, spec, values, gates)
        return block.ops.compress(layer, spec, compressor, block.optional(f"{name}_compressor_ape"))

    def _select(self, layer: int, indexer: Indexer, x: Rows, query_source: Rows) -> Rows:
        """Stores the tokens' index keys, and picks the entries that each token will attend to."""
        block, size, epsilon = self._blocks[layer], indexer.head_size, indexer.norm_epsilon
        keys, *head_weights = block.project(x, "indexer_k", *["indexer_proj"] * indexer.weighs_heads)
        if indexer.key_norm == "layer":
            weight, bias = block.tensor("indexer_k_norm"), block.tensor("indexer_k_norm.bias")
            keys = block.ops.layer_norm(keys, weight, bias, epsilon)
        if indexer.compressor:
            keys = self._compress(layer, "indexer", indexer.compressor, x, keys)
        if indexer.key_norm == "rms":
            keys = block.norm(keys, "indexer_k_norm", epsilon=epsilon)
        queries = block.project_through(query_source, "indexer_q")
        if indexer.has_query_norm:
            queries = block.norm(queries, "indexer_q_norm", size, epsilon)
        if indexer.rope:
            queries = block.ops.rope(queries, indexer.rope, size, indexer.rope_offset)
            keys = block.ops.rope(keys, _of_group(indexer.rope, indexer.compressor), size, indexer.rope_offset)
        block.ops.write_cache(layer, indexer.cache, keys, keys)
        return block.ops.select(layer, indexer, queries, head_weights[0] if head_weights else None)

    def _delta_net(self, layer: int, x: Rows, net: GatedDeltaNet) -> Rows:
        block = self._blocks[layer]
        if net.kda_rank:
            *qkv, gates, dt, beta = block.project(x, "attn_q", "attn_k", "attn_v", "ssm_g_a", "ssm_f_a", "ssm_beta")
            mixed = block.ops.concatenate(*qkv)
            gates, dt = block.project_through(gates, "ssm_g_b"), block.project_through(dt, "ssm_f_b")
        else:
            mixed, gates, dt, beta = block.project(x, "attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta")
        mixed = block.ops.convolve(layer, net.convolution_state, block.tensor("ssm_conv1d"), mixed)
        weights = DeltaWeights(block.tensor("ssm_a"), block.tensor("ssm_dt.bias"))
        recalled = block.ops.delta_rule(layer, net, weights, mixed, dt, beta)
        return block.ops.gate(block.norm(recalled, "ssm_norm", net.value_size), gates, net.gate_function)


def _of_group(rope: Rope, compressor: Compressor | None) -> Rope:
    """A pooled entry is in the row of its group's last token, but has the position of the first."""
    return replace(rope, lag=compressor.ratio - 1) if compressor else rope
