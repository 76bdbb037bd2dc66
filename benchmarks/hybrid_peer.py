"""Decode and prefill against llama.cpp, on a synthetic GGUF with Qwen3.5-35B-A3B's layer shapes and fewer layers.

python -m benchmarks.hybrid_peer --llama-bench PATH [--layers 8]

The types are those that llama.cpp's quantiser chooses for Q4_K_M. The vocabulary shrinks with the number of layers, so
that the output matrix has the share of the work that it has in the whole model. In a prompt, both programs run the
last layer's experts only for the last token.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peer import compare, peer_parser, write_model
from benchmarks.random_weights import random_tensor
from engine.weights.tensor import Tensor, from_array
from ktcore.description import GatedDeltaNet

_REAL_LAYERS, _REAL_VOCABULARY, _HIDDEN = 40, 248320, 2048
_ATTENTION_INTERVAL, _HEADS, _KV_HEADS, _HEAD_SIZE = 4, 16, 2, 256
_EXPERTS, _ACTIVE, _INNER = 256, 8, 512
_NET = GatedDeltaNet(key_heads=16, value_heads=32, key_size=128, value_size=128, taps=4)
_VALUES = _NET.value_heads * _NET.value_size
_METADATA = {
    **{"context_length": 262144, "embedding_length": _HIDDEN, "full_attention_interval": _ATTENTION_INTERVAL},
    **{"attention.head_count": _HEADS, "attention.head_count_kv": _KV_HEADS},
    **{"attention.key_length": _HEAD_SIZE, "attention.value_length": _HEAD_SIZE},
    **{"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0], "rope.freq_base": 1e7},
    **{"expert_count": _EXPERTS, "expert_used_count": _ACTIVE},
    **{"expert_feed_forward_length": _INNER, "expert_shared_feed_forward_length": _INNER},
    **{"ssm.conv_kernel": _NET.taps, "ssm.state_size": _NET.key_size, "ssm.inner_size": _VALUES},
    **{"ssm.group_count": _NET.key_heads, "ssm.time_step_rank": _NET.value_heads},
}


def hybrid_model(layers: int, vocabulary: int | None = None) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The metadata and the tensors."""
    vocabulary = vocabulary or _REAL_VOCABULARY * layers // _REAL_LAYERS
    tensors = {
        "token_embd": random_tensor("Q4_K", 1, vocabulary, _HIDDEN),
        "output": random_tensor("Q6_K", 1, vocabulary, _HIDDEN),
        "output_norm": _constant(1, _HIDDEN),
        **{f"blk.{index}.{name}": tensor for index in range(layers) for name, tensor in _layer(index).items()},
    }
    return _METADATA | {"block_count": layers, "vocab_size": vocabulary}, tensors


def _layer(index: int) -> dict[str, Tensor]:
    """The norms are small, so that a token outweighs what the layers add and random ones spread over the experts."""
    finer = "Q6_K" if index % 2 else "Q4_K"  # the recipe gives some tensors more bits in half of the layers
    is_attention = (index + 1) % _ATTENTION_INTERVAL == 0
    return {
        **(_attention(finer) if is_attention else _delta_net(finer)),
        **_experts("_exps", _EXPERTS, finer),
        **_experts("_shexp", 1, finer),
        "ffn_gate_inp": random_tensor("F32", 1, _EXPERTS, _HIDDEN, seed=index),
        "ffn_gate_inp_shexp": random_tensor("F32", 1, 1, _HIDDEN),
        "attn_norm": _constant(0.002, _HIDDEN),
        "post_attention_norm": _constant(0.02, _HIDDEN),
    }


def _attention(finer: str) -> dict[str, Tensor]:
    queries, keys = _HEADS * _HEAD_SIZE, _KV_HEADS * _HEAD_SIZE
    return {
        "attn_q": random_tensor("Q4_K", 1, 2 * queries, _HIDDEN),  # with the gates
        "attn_k": random_tensor("Q4_K", 1, keys, _HIDDEN),
        "attn_v": random_tensor(finer, 1, keys, _HIDDEN),
        "attn_output": random_tensor("Q4_K", 1, _HIDDEN, queries),
        "attn_q_norm": _constant(1, _HEAD_SIZE),
        "attn_k_norm": _constant(1, _HEAD_SIZE),
    }


def _delta_net(finer: str) -> dict[str, Tensor]:
    return {
        "attn_qkv": random_tensor(finer, 1, _NET.channels, _HIDDEN),
        "attn_gate": random_tensor("Q4_K", 1, _VALUES, _HIDDEN),
        "ssm_alpha": random_tensor("Q4_K", 1, _NET.value_heads, _HIDDEN),
        "ssm_beta": random_tensor("Q4_K", 1, _NET.value_heads, _HIDDEN, seed=1),
        "ssm_conv1d": random_tensor("F32", 1, _NET.channels, _NET.taps),
        "ssm_a": _constant(-0.1, _NET.value_heads),
        "ssm_dt.bias": _constant(0, _NET.value_heads),
        "ssm_norm": _constant(1, _NET.value_size),
        "ssm_out": random_tensor("Q4_K", 1, _HIDDEN, _VALUES),
    }


def _experts(suffix: str, count: int, finer: str) -> dict[str, Tensor]:
    return {
        f"ffn_gate{suffix}": random_tensor("Q4_K", count, _INNER, _HIDDEN),
        f"ffn_up{suffix}": random_tensor("Q4_K", count, _INNER, _HIDDEN, seed=1),
        f"ffn_down{suffix}": random_tensor(finer, count, _HIDDEN, _INNER),
    }


def _constant(value: float, size: int) -> Tensor:
    return from_array(np.full(size, value, np.float32))


def main() -> None:
    parser = peer_parser(__doc__)
    parser.add_argument("--layers", type=int, default=4, choices=range(4, _REAL_LAYERS + 1, 4), help="0.5 GB each")
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--file", type=Path, help="where to keep the model; one that is there is used as it is")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = options.file or Path(folder) / "hybrid.gguf"
        if not path.exists():
            write_model(path, "qwen35moe", *hybrid_model(options.layers))
        compare(path, options, options.prompt_tokens, titles=("decode", f"prefill of {options.prompt_tokens}"))


if __name__ == "__main__":
    main()
