"""Qwen3.8-Flash-Next: Qwen3.5's layers, with gated residual streams, block-sparse attention and an n-gram table."""

import re
from dataclasses import replace
from itertools import accumulate

from engine.families import mtp, qwen_hybrid
from engine.families.config import Config
from engine.families.parts import (
    Family,
    LayerSource,
    ModuleNames,
    count_streams,
    index_budget,
    regrouped,
    require_indexer,
)
from engine.weights.stored import MappedFiles, read_integers
from engine.weights.tensor import Tensor, stack
from ktcore.description import (
    MAX_NGRAM_SIZE,
    Compressor,
    GatedDeltaNet,
    GatedStreams,
    GroupedQueryAttention,
    Indexer,
    Layer,
    ModelDescription,
    NgramEmbedding,
)
from ktcore.files.checkpoint import Checkpoint

_HASH_CONSTANTS = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")
_HASH_TENSOR = re.compile(rf"layers\.(\d+)\.ple\.ple_embedding\.({'|'.join(_HASH_CONSTANTS)})$")


def describe_layer(layer: LayerSource) -> Layer:
    config, plain = layer.config, qwen_hybrid.describe_layer(layer)
    layer.own("layer_types").choice("layer_types", "linear_attention", "full_attention", "indexed_attention")
    for name in ("hc_attn", "hc_ffn"):
        streams, rank = count_streams(config), config.count("hc_lowrank")
        layer.regroup(f"{name}_norm", streams)
        if f"{name}_down_inject" in layer:
            layer.unfuse(f"{name}_down_inject", {f"{name}_down": rank, f"{name}_inject": streams})
    mixer = plain.mixer
    if isinstance(mixer, GatedDeltaNet):
        # A GGUF does not record the function, which is a sigmoid in every release.
        gate = config.choice("output_gate_type", *(("sigmoid",) if config.is_gguf else ("silu", "sigmoid")))
        mixer = replace(mixer, gate_function=gate)
    else:
        assert isinstance(mixer, GroupedQueryAttention)
        mixer = replace(mixer, indexer=_indexer(layer, mixer))
    return replace(plain, mixer=mixer, ngrams=_ngrams(layer) if layer.index in _ngram_layers(config) else None)


def _indexer(layer: LayerSource, attention: GroupedQueryAttention) -> Indexer:
    config = layer.own("compress_ratios")
    if layer.is_mtp and config.is_gguf and not config.is_set("compress_ratios"):
        # Early converters wrote a zero here. The layer was trained with an indexer like the others'.
        config = config.with_values({"compress_ratios": max(layer.config.whole_numbers("compress_ratios"), default=0)})
    require_indexer(layer, "indexer_qk" if "indexer_qk" in layer else "indexer_q")
    config.choice("indexer_kv_heads", 1)
    heads, size, ratio = (config.count(key) for key in ("index_n_heads", "index_head_dim", "compress_ratios"))
    if attention.rope.size > size:
        raise config.complaint(f"{attention.rope.size} rotated values do not fit an indexer's head of {size}")
    if "indexer_qk" in layer:
        layer.unfuse("indexer_qk", {"indexer_q": heads * size, "indexer_k": size})
    return Indexer(
        heads,
        size,
        index_budget(config, ratio),
        config.norm_epsilon(),
        attention.rope,
        compressor=Compressor(ratio, size, is_gated=False),
        key_norm="rms",
        has_query_norm=True,
        weighs_heads=False,
        span=ratio,
        selects_tail=True,
    )


def _ngram_layers(config: Config) -> list[int]:
    """A config.json counts them from one."""
    numbers = config.whole_numbers("ple_layer_ids") if "ple_layer_ids" in config else []
    return [number - (not config.is_gguf) for number in numbers]


def _ngrams(layer: LayerSource) -> NgramEmbedding:
    config = layer.config
    if not config.is_gguf:
        config = config.with_values({key: config.get(f"{key}.{layer.index}") for key in _HASH_CONSTANTS})
        layer.discard(*(f"ple.ple_embedding.{key}" for key in _HASH_CONSTANTS))
    multipliers, sizes, offsets = (config.whole_numbers(key) for key in _HASH_CONSTANTS)
    length, heads = config.count("ngram_size", 3), config.count("heads_per_ngram", 8)
    if not 2 <= length <= MAX_NGRAM_SIZE or len(multipliers) != length or len(sizes) != (length - 1) * heads:
        raise config.complaint(f"the hash constants do not fit n-grams of {length} tokens with {heads} heads each")
    rows, table = _join_table(layer)
    is_packed = min(sizes) > 0 and offsets == [0, *accumulate(sizes[:-1])] and sum(sizes) <= rows
    if not is_packed or max(multipliers) * (layer.tensors["token_embd"].rows - 1) >= 2**63:
        raise config.complaint(f"the hash constants do not fit the vocabulary and an n-gram table of {rows} rows")
    config.choice("ple_row_size", table.columns)
    streams = count_streams(config)
    for name in ("ple_norm_key", "ple_norm_query", "ple_norm_conv"):
        layer.regroup(name, streams)
    channels, taps = streams * config.count("hidden_size"), config.count("ple_conv_kernel_size", 4)
    return NgramEmbedding(tuple(multipliers), tuple(sizes), _end_token(layer), table.shape, channels, taps)


def _join_table(layer: LayerSource) -> tuple[int, Tensor]:
    """Its rows in all, and the table as a stack. Safetensors have it in shards, of which the last may be short."""
    if "per_layer_token_embd" in layer.tensors:
        layer["ple_table"] = layer.tensors.pop("per_layer_token_embd")
    shards: list[Tensor] = []
    while (name := f"ple.ple_embedding.ngram_embedding.shard_{len(shards)}") in layer:
        shards.append(layer.pop(name))
    *full, last = shards = shards or [layer["ple_table"]]
    kinds = {(shard.format, shard.count, shard.columns) for shard in shards}
    if kinds != {(last.format, 1, last.columns)} or any(not last.rows <= each.rows == full[0].rows for each in full):
        raise layer.config.complaint(f"the n-gram table's shards in layer {layer.index} differ in type or shape")
    layer["ple_table"] = stack(shards)
    return sum(shard.rows for shard in shards), layer["ple_table"]


def _end_token(layer: LayerSource) -> int:
    """Of several, transformers takes the first."""
    stated = layer.config.get("eos_token_id")
    token = stated[0] if isinstance(stated, list) and stated else stated
    if type(token) is not int or not 0 <= token < layer.tensors["token_embd"].rows:
        raise layer.config.complaint(f"n-grams end at the eos_token_id, which must be a token, not {stated!r:.40}")
    return token


def _read_hash_constants(config: Config, checkpoint: Checkpoint) -> Config:
    """Safetensors keep as tensors what a GGUF has as settings. Files of headers alone get stand-ins, to plan with."""
    files, constants = MappedFiles(), {}
    for name, entry in checkpoint.tensors.items():
        if (match := _HASH_TENSOR.search(name)) and entry.dtype == "I64" and len(entry.shape) == 1 and entry.shape[0]:
            count = entry.shape[0]
            if entry.path.stat().st_size >= entry.offset + 8 * count:
                constants[f"{match[2]}.{match[1]}"] = read_integers(files, entry)[0].tolist()
            else:
                constants[f"{match[2]}.{match[1]}"] = list(range(count)) if "offsets" in name else [1] * count
    return config.with_values(constants)


def _arrange(tensors: dict[str, Tensor], config: Config) -> None:
    if norm := tensors.get(name := "output_hc_norm"):
        tensors[name] = regrouped(norm, count_streams(config), config, name)


def _finish(description: ModelDescription, config: Config) -> ModelDescription:
    if any(not 0 <= index < len(description.layers) for index in _ngram_layers(config)):
        raise config.complaint("ple_layer_ids (ple.layers) names a layer that the model does not have")
    return replace(description, residual=GatedStreams(count_streams(config), config.count("hc_lowrank")))


_STREAM_NAMES = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}
QWEN4_EXP = Family(
    "qwen4exp",
    ("qwen4_exp", "qwen4_exp_text"),
    ModuleNames("Qwen4ExpText", "Qwen4ExpTextSparseMoeBlock", "Qwen4ExpTextTopKRouter", shared_expert="shared_expert"),
    describe_layer,
    {
        **qwen_hybrid.QWEN35_MOE.tensor_names,
        **{f"attn_hyper_connection.{theirs}": f"hc_attn_{ours}" for theirs, ours in _STREAM_NAMES.items()},
        **{f"mlp_hyper_connection.{theirs}": f"hc_ffn_{ours}" for theirs, ours in _STREAM_NAMES.items()},
        "self_attn.indexer.index_qk_proj": "indexer_qk",
        "self_attn.indexer.q_layernorm": "indexer_q_norm",
        "self_attn.indexer.k_layernorm": "indexer_k_norm",
        "ple.ple_embedding.ngram_embedding": "ple_table",
        "ple.key_proj": "ple_key",
        "ple.value_proj": "ple_value",
        **{f"ple.{part}": f"ple_{part}" for part in ("conv1d", "norm_key", "norm_query", "norm_conv")},
    },
    _finish,
    defaults={"hc_lowrank": 320, "mrope_section": qwen_hybrid.MROPE_SECTION},
    zero_centred_norms=(
        *("attn_q_norm", "attn_k_norm", "indexer_q_norm", "indexer_k_norm", "hc_attn_norm", "hc_ffn_norm"),
        *("output_hc_norm", "ple_norm_key", "ple_norm_query", "ple_norm_conv", *mtp.NORMS),
    ),
    gguf_keys={
        **qwen_hybrid.QWEN35_MOE.gguf_keys,
        "hyper_connection.low_rank": "hc_lowrank",
        "embedding_length_per_layer_input": "ple_row_size",
        "ple.layers": "ple_layer_ids",
        "ple.conv_kernel": "ple_conv_kernel_size",
        "ple.head_vocab_sizes": "ngram_heads_vocab_sizes",
        "ple.head_offsets": "ngram_heads_offsets",
        **{f"ple.{key}": key for key in ("ngram_size", "heads_per_ngram", "eos_token_id", "layer_multipliers")},
    },
    folder_keys={
        "hc_count": "hc_mult",
        "indexer_n_heads": "index_n_heads",
        "indexer_head_dim": "index_head_dim",
        "indexer_budget": "index_topk",
        "indexer_compress_ratio": "compress_ratios",
    },
    settle=_read_hash_constants,
    arrange=_arrange,
)
