"""Llama, and two that share its GGUF architecture: SmolVLM's text model, and Mixtral, which has experts."""

from dataclasses import replace

from engine.families.parts import (
    Family,
    LayerSource,
    ModuleNames,
    dense_or_experts,
    grouped_query_attention,
    normalised_softmax,
)
from ktcore.description import Layer


def describe_layer(layer: LayerSource) -> Layer:
    # The GGUF converter reorders the query and key rows, so that rotated pairs are neighbours.
    attention = grouped_query_attention(layer, interleaved=layer.config.is_gguf)
    return Layer(attention, dense_or_experts(layer, normalised_softmax))


LLAMA = Family("llama", ("llama", "mistral"), ModuleNames("Llama"), describe_layer)

# Their text_config leaves out whatever is transformers' default for Llama.
SMOLVLM = replace(
    LLAMA,
    model_types=("idefics3", "smolvlm"),
    defaults={
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
    },
)

MIXTRAL = Family(
    "llama",
    ("mixtral",),
    ModuleNames("Mixtral", "MixtralSparseMoeBlock", expert_block="block_sparse_moe"),
    describe_layer,
    {
        "block_sparse_moe.gate": "ffn_gate_inp",
        "block_sparse_moe.experts.#.w1": "ffn_gate.#",
        "block_sparse_moe.experts.#.w3": "ffn_up.#",
        "block_sparse_moe.experts.#.w2": "ffn_down.#",
    },
)
