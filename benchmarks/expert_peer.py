"""Expert layers at DeepSeek-V3's shape against llama.cpp, on a synthetic GGUF that is nearly all experts.

python -m benchmarks.expert_peer --llama-bench PATH [FORMAT ...]

The model has two layers with one small attention head. Both programs skip the last layer's experts for
tokens whose logits are not wanted, so a prompt runs one expert layer and a decoded token runs two.
"""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.expert_layer import ACTIVE, EXPERTS, HIDDEN, INNER, PREFILL_TOKENS, deepseek_experts
from benchmarks.peer import compare, peer_parser, write_model
from benchmarks.random_weights import random_tensor
from engine.weights.gated import GATED_PARTS
from engine.weights.tensor import Tensor, from_array

_LAYERS, _HEAD_SIZE, _VOCABULARY = 2, 64, 512
_METADATA = {
    **{"block_count": _LAYERS, "context_length": 4096, "vocab_size": _VOCABULARY, "embedding_length": HIDDEN},
    **{"feed_forward_length": INNER, "expert_count": EXPERTS, "expert_used_count": ACTIVE},
    **{"attention.head_count": 1, "attention.key_length": _HEAD_SIZE, "attention.value_length": _HEAD_SIZE},
}


def _tensors(format: str) -> dict[str, Tensor]:
    """Embeddings dwarf what the layers add, so that random tokens spread evenly over the experts."""
    embeddings = np.random.default_rng(0).standard_normal((_VOCABULARY, HIDDEN), np.float32) * 1e4
    ones = from_array(np.ones(HIDDEN, np.float32))
    layer = {
        **{f"attn_{part}": random_tensor("Q8_0", 1, _HEAD_SIZE, HIDDEN) for part in "qkv"},
        **{f"ffn_{part}_exps": tensor for part, tensor in zip(GATED_PARTS, deepseek_experts(format), strict=True)},
        "attn_output": random_tensor("Q8_0", 1, HIDDEN, _HEAD_SIZE),
        "ffn_gate_inp": random_tensor("F32", 1, EXPERTS, HIDDEN),
        "attn_norm": ones,
        "ffn_norm": ones,
    }
    return {
        "token_embd": from_array(embeddings),
        "output": random_tensor("Q8_0", 1, _VOCABULARY, HIDDEN),
        "output_norm": ones,
        **{f"blk.{index}.{name}": tensor for index in range(_LAYERS) for name, tensor in layer.items()},
    }


def main() -> None:
    parser = peer_parser(__doc__)
    parser.add_argument("formats", nargs="*", default=["IQ1_S", "IQ2_XXS", "Q2_K", "Q3_K", "IQ4_XS", "MXFP4"])
    options = parser.parse_args()
    for format in options.formats:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "experts.gguf"
            write_model(path, "llama", _METADATA, _tensors(format))
            compare(path, options, PREFILL_TOKENS, titles=(f"{format:8} 1 token", f"{format:8} 32 per expert"))


if __name__ == "__main__":
    main()
