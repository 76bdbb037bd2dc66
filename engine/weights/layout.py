"""The tensors that a description needs: their names, and their shapes as (count, rows, columns)."""

from ktcore.description import (
    Dense,
    Experts,
    GatedDeltaNet,
    GroupedQueryAttention,
    LatentAttention,
    Layer,
    Mixer,
    ModelDescription,
)

Shapes = dict[str, tuple[int, int, int]]


def expected_shapes(description: ModelDescription) -> Shapes:
    hidden = description.hidden_size
    table = (1, description.vocab_size, hidden)
    shapes = {"token_embd": table, "output": table, "output_norm": (1, 1, hidden)}
    for index, layer in enumerate(description.all_layers):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in _layer(layer, hidden).items()}
    if description.prediction_layer:
        prefix = f"blk.{len(description.layers)}.nextn"
        shapes |= {f"{prefix}_{name}": (1, 1, hidden) for name in ("enorm", "hnorm", "shared_head_norm")}
        shapes |= {f"{prefix}_{name}": (1, hidden, hidden) for name in ("embedding_proj", "hidden_proj")}
    return shapes


def _layer(layer: Layer, hidden: int) -> Shapes:
    feed_forward = layer.feed_forward
    return {
        "attn_norm": (1, 1, hidden),
        **_mixer(layer.mixer, hidden),
        "ffn_norm": (1, 1, hidden),
        **(_gated("", 1, feed_forward, hidden) if isinstance(feed_forward, Dense) else _experts(feed_forward, hidden)),
    }


def _mixer(mixer: Mixer, hidden: int) -> Shapes:
    match mixer:
        case GroupedQueryAttention():
            return _gqa(mixer, hidden)
        case LatentAttention():
            return _mla(mixer, hidden)
        case GatedDeltaNet():
            return _delta_net(mixer, hidden)


def _delta_net(net: GatedDeltaNet, hidden: int) -> Shapes:
    values = net.value_heads * net.value_size
    return {
        "attn_qkv": (1, net.channels, hidden),
        "attn_gate": (1, values, hidden),
        "ssm_alpha": (1, net.value_heads, hidden),
        "ssm_beta": (1, net.value_heads, hidden),
        "ssm_conv1d": (1, net.channels, net.taps),
        "ssm_a": (1, 1, net.value_heads),
        "ssm_dt.bias": (1, 1, net.value_heads),
        "ssm_norm": (1, 1, net.value_size),
        "ssm_out": (1, hidden, values),
    }


def _gqa(attention: GroupedQueryAttention, hidden: int) -> Shapes:
    queries, keys = attention.heads * attention.head_size, attention.kv_heads * attention.head_size
    widths = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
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


def _experts(experts: Experts, hidden: int) -> Shapes:
    shapes = {"ffn_gate_inp": (1, experts.count, hidden), **_gated("_exps", experts.count, experts, hidden)}
    if experts.has_biases:
        shapes |= {f"{name}.bias": (1, count, rows) for name, (count, rows, _) in shapes.items()}
    if experts.routing.has_bias:
        shapes["exp_probs_b.bias"] = (1, 1, experts.count)
    if experts.shared:
        shapes |= _gated("_shexp", 1, experts.shared, hidden)
    if experts.shared_is_gated:
        shapes["ffn_gate_inp_shexp"] = (1, 1, hidden)
    return shapes


def _gated(suffix: str, count: int, network: Dense | Experts, hidden: int) -> Shapes:
    gate_up = (count, network.inner_size, hidden)
    down = (count, hidden, network.inner_size)
    return {f"ffn_gate{suffix}": gate_up, f"ffn_up{suffix}": gate_up, f"ffn_down{suffix}": down}
