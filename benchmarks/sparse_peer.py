"""Decode and prefill against llama.cpp, at the start and deep in a context, at the layer shapes of a sparse model.

python -m benchmarks.sparse_peer {qwen4exp,deepseek4,glm5next} [--llama-bench PATH] [--depth 16000]

The synthetic GGUF has one period of the pattern of layers that the real model repeats, with fewer experts and a small
n-gram table. The types are those of Q4_K_M, except that DeepSeek-V4 keeps its MXFP4 experts. On its way to the depth it
prints our attention's own time, and apart from it the indexers'. Without a peer it prints only that, and our speed.

For Qwen, both programs run the last feed-forward only for a prompt's last token, and the vocabulary shrinks with the
number of layers. For the others llama.cpp runs it for every token, which would flatter us in so short a model. So
there we compute every token's logits, over a vocabulary too small to matter.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import real_shapes
from benchmarks.peer import DECODE_TOKENS, LlamaBench, OurBackend, compare_at, peer_parser, write_model
from benchmarks.random_weights import random_tensor
from benchmarks.real_shapes import ModelShapes
from engine.weights.formats import block_of
from engine.weights.tensor import Tensor, from_array, stack_shape

_PERIOD = range(4, 8)  # of the real model's layers, past those that only its start has
_MODELS: dict[str, Callable[..., ModelShapes]] = {
    "qwen4exp": partial(real_shapes.qwen4exp, _PERIOD, experts=256, vocabulary=20480, ngram_rows=20000),
    "deepseek4": partial(real_shapes.deepseek4, _PERIOD[:2], experts=48, vocabulary=1024),
    "glm5next": partial(real_shapes.glm5next, _PERIOD, experts=48, vocabulary=1024),
}
_DEPTHS = (512, 1024, 2048, 4096, 8192)  # each indexer's budget covers 2,048 tokens

# What llama.cpp's converter and quantiser make an exception of, by a part of the name.
_EXCEPTIONS = {"ssm_conv1d": "F32", "ffn_gate_inp": "F32", "ple_conv1d": "F16"}
_OWN_EXCEPTIONS = {
    "qwen4exp": {"indexer.": "BF16"},
    "deepseek4": {"_exps": "MXFP4"},
    "glm5-next": {
        **dict.fromkeys(("hc_", "indexer_compressor", "indexer.proj"), "F32"),
        **dict.fromkeys(("indexer.", "ssm_", "attn_kv_a_mqa", "attn_k_b", "attn_v_b"), "BF16"),
        **dict.fromkeys(("attn_q_a", "attn_q_b"), "Q8_0"),
    },
}
_FOR_ODD_ROWS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}


def write_sparse(path: Path, model: ModelShapes) -> None:
    tensors = {name: _tensor(model, name, seed) for seed, name in enumerate(model.tensors)}
    write_model(path, model.architecture, model.metadata, tensors)


def _tensor(model: ModelShapes, name: str, seed: int) -> Tensor:
    """Embeddings dwarf what the layers add, so that random tokens spread over the experts and over the context."""
    shape = model.tensors[name]
    if name == "token_embd":
        return from_array(np.random.default_rng(seed).standard_normal(shape, np.float32) * 1e3, "F16")
    if len(shape) == 1:
        value = 1 if "norm" in name else -0.1 if name.endswith("ssm_a") else 0.1 if name.endswith("scale") else 0
        return from_array(np.full(shape, value, np.float32))
    return random_tensor(format_of(model.architecture, name, shape[-1]), *stack_shape(shape), seed)


def format_of(architecture: str, name: str, columns: int) -> str:
    for part, format in (_EXCEPTIONS | _OWN_EXCEPTIONS.get(architecture, {})).items():
        if part in name:
            return format
    is_odd_layer = name.startswith("blk.") and int(name.split(".")[1]) % 2
    # The recipe gives some tensors more bits in half of the layers.
    is_finer = name == "output" or (is_odd_layer and any(part in name for part in ("ffn_down", "attn_v", "attn_qkv")))
    format = "Q6_K" if is_finer else "Q4_K"
    return _FOR_ODD_ROWS[format] if columns % block_of(format)[0] else format


def _profile_attention(ours: OurBackend, depth: int, prompt_tokens: int) -> None:
    ours.fill(depth)
    figures = []
    for steps, step_size in ((DECODE_TOKENS, 1), (1, prompt_tokens)):
        ours.backend.take_profile()
        speed = ours.run(steps, step_size)
        profile, scale = ours.backend.take_profile(), 1e6 / (steps * step_size)
        own_seconds = profile.attention_seconds - profile.indexer_seconds
        figures += [scale * own_seconds, scale * profile.indexer_seconds, 1e6 / speed]
    print(f"{depth:6}" + "".join(f"{figure:11.0f}" for figure in figures), flush=True)


def main() -> None:
    parser = peer_parser(__doc__, needs_peer=False)
    parser.add_argument("model", choices=_MODELS)
    parser.add_argument("--depth", type=int, default=16000)
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--experts", type=int, help="in each layer; the default makes a file of 2 to 4 GB")
    parser.add_argument("--file", type=Path, help="where to keep the model; one that is there is used as it is")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = options.file or Path(folder) / "sparse.gguf"
        if not path.exists():
            write_sparse(path, _MODELS[options.model](**({"experts": options.experts} if options.experts else {})))
        prompt, depths = options.prompt_tokens, sorted({0, options.depth})
        ours = OurBackend(path, options, prompt, options.depth, scores_every_row=options.model != "qwen4exp")
        with LlamaBench(path, options, prompt, depths) as peer:
            for depth in depths:
                if depth:
                    print("Microseconds per token, of decode and then of prefill:")
                    print(" depth" + 2 * "".join(f"{title:>11}" for title in ("attention", "indexer", "all")))
                    for each in (*(each for each in _DEPTHS if each < depth), depth):
                        _profile_attention(ours, each, prompt)
                compare_at(ours, peer, options, prompt, titles=(f"decode at {depth}", f"prefill at {depth}"))


if __name__ == "__main__":
    main()
