"""The trial's models: GGUF files of random weights at real shapes, cut down to what this machine holds."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks import real_shapes
from benchmarks.peer import write_model
from benchmarks.random_weights import random_tensor
from benchmarks.real_shapes import ModelShapes
from benchmarks.sparse_peer import format_of
from benchmarks.trial.context import Trial
from engine.model import Model, open_model
from engine.weights.tensor import Tensor, from_array, stack_shape
from ktcore import hardware
from ktcore.files.locate import locate_model
from ktcore.settings import Settings

R1_LAYERS, QWEN_LAYERS, R1_WHOLE = "DeepSeek-R1 layers", "Qwen3.8-Flash-Next layers", "DeepSeek-R1"
CARD_BYTES = 24 << 30  # of the card that `R1_WHOLE` is started on, if this one is larger

_SMALL_VOCABULARY = 4096  # so that a step's time is its layers'
_R1_EXPERT_BYTES = 27 << 20
_R1_CARD_BYTES_PER_LAYER = 400 << 20  # its weights, with their share of the KV pool and the working space
_ROOMY_RAM = 24 << 30
# The length of a norm's result. These keep the mixers from making all tokens alike, which would leave most experts
# unused, and give the experts a large say in the logits, so that a wrong one shows.
_NORM_LENGTHS = {"attn_kv_a_norm": 1, "ssm_norm": 2, "ffn_norm": 12, "hc_ffn_norm": 64}


def layer_models(trial: Trial) -> list[str]:
    return [R1_LAYERS] if trial.is_rehearsal else [R1_LAYERS, QWEN_LAYERS]


def model_file(trial: Trial, name: str) -> Path:
    """Writes it, unless an earlier stage has."""
    path = trial.folder / f"{name.replace(' ', '-')}.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial")
        write_random_model(partial, _tiny_shapes(name) if trial.is_rehearsal else _shapes(name))
        partial.rename(path)
    return path


def open_file(path: Path) -> Model:
    settings = Settings(model=str(path))
    return open_model(settings, locate_model(settings))


def _shapes(name: str) -> ModelShapes:
    """Experts have their real size, but a layer has fewer, since loading them all would take the ten minutes."""
    ram = hardware.available_memory()
    share = 1 if ram >= _ROOMY_RAM else 4
    if name == R1_LAYERS:
        return real_shapes.deepseek2(range(3, 7), 64 // share, _SMALL_VOCABULARY)
    if name == QWEN_LAYERS:
        return real_shapes.qwen4exp(range(8), 256 // share, _SMALL_VOCABULARY, ngram_rows=20000)
    experts, vram = 16, min([*hardware.gpu_memory("total")[:1], CARD_BYTES])
    layers = min(61, ram // 2 // (experts * _R1_EXPERT_BYTES), vram // _R1_CARD_BYTES_PER_LAYER)
    return real_shapes.deepseek2(range(max(layers, 4)), experts)


def _tiny_shapes(name: str) -> ModelShapes:
    layers = range(2, 4) if name == R1_WHOLE else range(3, 5)
    return real_shapes.deepseek2(layers, 16, 256, hidden=64, heads=2, inner=32, context=640)


def write_random_model(path: Path, model: ModelShapes) -> None:
    """Layers share their bytes in the file, so that it is small. The card and the workers still hold a copy of each."""
    groups = defaultdict(list)
    for name, shape in model.tensors.items():
        role = name.split(".", 2)[-1] if name.startswith("blk.") else name
        owner = name if role == "ffn_gate_inp" else ""  # with one router, a token would pick the same in each layer
        groups[role, shape, format_of(model.architecture, name, shape[-1]), owner].append(name)
    tensors: dict[str, Tensor] = {}
    for seed, ((role, shape, format, _), names) in enumerate(groups.items()):
        tensors |= dict.fromkeys(names, _tensor(role, shape, format, seed))
    aliases = {name for names in groups.values() for name in names[:-1]}
    write_model(path, model.architecture, model.metadata, tensors, aliases)


def _tensor(role: str, shape: tuple[int, ...], format: str, seed: int) -> Tensor:
    if len(shape) > 1:
        return random_tensor(format, *stack_shape(shape), seed)
    value = _NORM_LENGTHS.get(role, 8) * shape[0] ** -0.5 if "norm" in role else -0.1 if role == "ssm_a" else 0
    return from_array(np.full(shape, value, np.float32))
