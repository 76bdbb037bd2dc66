"""The tensors that a description needs: their names, and their shapes as (count, rows, columns)."""

from ktcore.description import (
    CompressedAttention,
    Compressor,
    Dense,
    Experts,
    GatedDeltaNet,
    GatedStreams,
    GroupedQueryAttention,
    HyperConnections,
    Indexer,
    LatentAttention,
    Layer,
    Mixer,
    ModelDescription,
    NgramEmbedding,
    ResidualRule,
)

Shapes = dict[str, tuple[int, int, int]]


def expected_shapes(description: ModelDescription) -> Shapes:
    hidden = description.hidden_size
    table = (1, description.vocab_size, hidden)
    shapes = {"token_embd": table, "output": table, **_residual(description.residual, hidden, "output")}
    for index, layer in enumerate(description.all_layers):
        rule = description.residual_of(index)
        own = _residual(rule, hidden, "attn") | _residual(rule, hidden, "ffn")
        own |= _layer(layer, hidden, description.vocab_size)
        shapes |= {f"blk.{index}.{name}": shape for name, shape in own.items()}
    if description.prediction_layer:
        index = len(description.layers)
        shapes |= _named(f"blk.{index}.nextn", _mtp(description.residual_of(index), hidden))
    return shapes


def _mtp(rule: ResidualRule, hidden: int) -> Shapes:
    """What an MTP layer has before and after an ordinary layer's tensors."""
    streams, head = rule.streams if rule else 1, _residual(rule, hidden, "output")
    return {
        "enorm": (1, 1, hidden),
        "hnorm": (1, 1, hidden * streams if isinstance(rule, GatedStreams) else hidden),
        "embedding_proj": (1, hidden, hidden),
        "hidden_proj": (streams, hidden, hidden),
        **{"shared_head_norm" if name == "output_norm" else name: shape for name, shape in head.items()},
    }


def _residual(rule: ResidualRule, hidden: int, reader: str) -> Shapes:
    """What "attn", "ffn" or "output" reads the residual stream with."""
    is_output = reader == "output"
    name, norm = "output_hc" if is_output else f"hc_{reader}", {f"{reader}_norm": (1, 1, hidden)}
    match rule:
        case GatedStreams(streams, rank):
            width = streams * hidden
            shapes = {"norm": (1, streams, hidden), "down": (1, rank, width), "up": (1, width, rank)}
            return _named(name, shapes if is_output else shapes | {"inject": (1, streams, width)})
        case HyperConnections(streams) if rule.has_learned_head or not is_output:
            logits, scales = (streams, 1) if is_output else (streams * (2 + streams), 3)
            shapes = {"fn": (1, logits, streams * hidden), "base": (1, 1, logits), "scale": (1, 1, scales)}
            return norm | _named(name, shapes)
    return norm


def _layer(layer: Layer, hidden: int, vocab_size: int) -> Shapes:
    network = layer.feed_forward
    shapes = _mixer(layer.mixer, hidden)
    shapes |= _gated("", 1, network, hidden) if isinstance(network, Dense) else _experts(network, hidden, vocab_size)
    if layer.has_post_norms:
        shapes |= dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (1, 1, hidden))
    if layer.has_output_scale:
        shapes["layer_output_scale"] = (1, 1, 1)
    return shapes | _ngrams(layer.ngrams, hidden) if layer.ngrams else shapes


def _ngrams(ngrams: NgramEmbedding, hidden: int) -> Shapes:
    shapes = {
        "table": ngrams.table_shape,
        "key": (1, ngrams.channels, ngrams.width),
        "value": (1, hidden, ngrams.width),
        "conv1d": (1, ngrams.channels, ngrams.taps),
        **dict.fromkeys(("norm_key", "norm_query", "norm_conv"), (1, ngrams.channels // hidden, hidden)),
    }
    return _named("ple", shapes)


def _mixer(mixer: Mixer, hidden: int) -> Shapes:
    match mixer:
        case GroupedQueryAttention():
            return _gqa(mixer, hidden) | _indexer(mixer.indexer, hidden, hidden)
        case LatentAttention():
            return _mla(mixer, hidden) | _indexer(mixer.indexer, hidden, mixer.query_rank or hidden)
        case CompressedAttention():
            return _compressed_attention(mixer, hidden) | _indexer(mixer.indexer, hidden, mixer.query_rank)
        case GatedDeltaNet():
            return _delta_net(mixer, hidden)


def _delta_net(net: GatedDeltaNet, hidden: int) -> Shapes:
    keys, values, rank = net.key_heads * net.key_size, net.value_heads * net.value_size, net.kda_rank
    shapes = {
        "ssm_beta": (1, net.value_heads, hidden),
        "ssm_conv1d": (1, net.channels, net.taps),
        "ssm_a": (1, 1, net.value_heads),
        "ssm_dt.bias": (1, 1, net.dt_size),
        "ssm_norm": (1, 1, net.value_size),
        "ssm_out": (1, hidden, values),
    }
    if rank:
        widths = {"attn_q": keys, "attn_k": keys, "attn_v": values, "ssm_f_a": rank, "ssm_g_a": rank}
        shapes |= {"ssm_f_b": (1, net.dt_size, rank), "ssm_g_b": (1, values, rank)}
    else:
        widths = {"attn_qkv": net.channels, "attn_gate": values, "ssm_alpha": net.dt_size}
    return {name: (1, width, hidden) for name, width in widths.items()} | shapes


def _compressed_attention(attention: CompressedAttention, hidden: int) -> Shapes:
    size, rank, groups = attention.head_size, attention.query_rank, attention.output_groups
    shapes = {
        "q_a": (1, rank, hidden),
        "q_a_norm": (1, 1, rank),
        "q_b": (1, attention.channels, rank),
        "kv": (1, size, hidden),
        "kv_a_norm": (1, 1, size),
        "sinks": (1, 1, attention.heads),
        "output_a": (groups, attention.output_rank, attention.channels // groups),
        "output": (1, hidden, groups * attention.output_rank),
    }
    if compressor := attention.compressor:
        shapes |= {"compressor_kv": (1, compressor.width, hidden), "compressor_norm": (1, 1, size)}
    return _named("attn", shapes | _compressor_gates(compressor, hidden))


def _indexer(indexer: Indexer | None, hidden: int, query_source: int) -> Shapes:
    if indexer is None:
        return {}
    size, compressor = indexer.head_size, indexer.compressor
    shapes = {
        "q": (1, indexer.heads * size, query_source),
        "k": (1, compressor.width if compressor else size, hidden),
        "k_norm": (1, 1, size),
    }
    if indexer.key_norm == "layer":
        shapes["k_norm.bias"] = (1, 1, size)
    if indexer.has_query_norm:
        shapes["q_norm"] = (1, 1, size)
    if indexer.weighs_heads:
        shapes["proj"] = (1, indexer.heads, hidden)
    return _named("indexer", shapes | _compressor_gates(compressor, hidden))


def _compressor_gates(compressor: Compressor | None, hidden: int) -> Shapes:
    if compressor is None or not compressor.is_gated:
        return {}
    return {"compressor_gate": (1, compressor.width, hidden), "compressor_ape": (1, compressor.ratio, compressor.width)}


def _gqa(attention: GroupedQueryAttention, hidden: int) -> Shapes:
    queries, keys = attention.heads * attention.head_size, attention.kv_heads * attention.head_size
    widths = {"attn_q": queries, "attn_k": keys} | ({} if attention.keys_are_values else {"attn_v": keys})
    shapes = {name: (1, width, hidden) for name, width in widths.items()} | {"attn_output": (1, hidden, queries)}
    if attention.has_qkv_bias:
        shapes |= {f"{name}.bias": (1, 1, width) for name, width in widths.items()}
    if attention.has_output_bias:
        shapes["attn_output.bias"] = (1, 1, hidden)
    if attention.has_qk_norm:
        for name in ("attn_q", "attn_k"):
            shapes[f"{name}_norm"] = (1, 1, widths[name] if attention.qk_norm_spans_heads else attention.head_size)
    if attention.has_sinks:
        shapes["attn_sinks"] = (1, 1, attention.heads)
    if attention.is_gated:
        shapes["attn_gate"] = (1, queries, hidden)
    return shapes


def _mla(attention: LatentAttention, hidden: int) -> Shapes:
    queries, rank = attention.heads * (attention.content_size + attention.rope.size), attention.query_rank
    shapes = {
        "attn_kv_a_mqa": (1, attention.cache.key_size, hidden),
        "attn_kv_a_norm": (1, 1, attention.latent_size),
        "attn_k_b": (attention.heads, attention.latent_size, attention.content_size),
        "attn_v_b": (attention.heads, attention.value_size, attention.latent_size),
        "attn_output": (1, hidden, attention.heads * attention.value_size),
    }
    if rank is None:
        return shapes | {"attn_q": (1, queries, hidden)}
    return shapes | {"attn_q_a": (1, rank, hidden), "attn_q_a_norm": (1, 1, rank), "attn_q_b": (1, queries, rank)}


def _experts(experts: Experts, hidden: int, vocab_size: int) -> Shapes:
    shapes = {"ffn_gate_inp": (1, experts.count, hidden), **_gated("_exps", experts.count, experts, hidden)}
    if experts.has_biases:
        shapes |= {f"{name}.bias": (1, count, rows) for name, (count, rows, _) in shapes.items()}
    if experts.routing.has_bias:
        shapes["exp_probs_b.bias"] = (1, 1, experts.count)
    if experts.routing.has_expert_scales:
        shapes["exp_scales"] = (1, 1, experts.count)
    if experts.routing.is_hashed:
        shapes["ffn_gate_tid2eid"] = (1, vocab_size, experts.routing.active)
    if experts.has_branch_norms:
        norms = "ffn_gate_inp_norm", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"
        shapes |= dict.fromkeys(norms, (1, 1, hidden))
    if experts.shared:
        shapes |= _gated("_shexp", 1, experts.shared, hidden)
    if experts.shared_is_gated:
        shapes["ffn_gate_inp_shexp"] = (1, 1, hidden)
    return shapes


def _gated(suffix: str, count: int, network: Dense | Experts, hidden: int) -> Shapes:
    gate_up = (count, network.inner_size, hidden)
    down = (count, hidden, network.inner_size)
    return {f"ffn_gate{suffix}": gate_up, f"ffn_up{suffix}": gate_up, f"ffn_down{suffix}": down}


def _named(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}_{name}": shape for name, shape in shapes.items()}
