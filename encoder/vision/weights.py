"""Reads a tower's tensors as float32, and puts them into its modules under transformers' names."""

import re
from collections.abc import Mapping

import gguf
import numpy as np
import torch

from ktcore.errors import UserError
from ktcore.files.tensor_entry import TensorEntry
from ktcore.files.vision import VisionFiles

Weights = dict[str, torch.Tensor]


def read_weights(files: VisionFiles) -> Weights:
    return {name: _read(entry) for name, entry in files.tensors.items()}


def _read(entry: TensorEntry) -> torch.Tensor:
    """A copy, so that a file which changes later does no harm. safetensors names its float types as GGUF does."""
    stored = np.fromfile(entry.path, np.uint8, entry.nbytes, offset=entry.offset)
    try:
        values = gguf.dequantize(stored, gguf.GGMLQuantizationType[entry.dtype])
    except (KeyError, NotImplementedError) as error:
        raise UserError(f"{entry.path} has tensors of the type {entry.dtype}; use an F16 or Q8_0 mmproj") from error
    # torch aligns its own allocations alike every time, and a matmul's last bits can depend on the alignment.
    return torch.tensor(values, dtype=torch.float32).reshape(entry.shape)


def in_layers(stored: str, own: str, names: Mapping[str, str]) -> dict[str, str]:
    """Rules for `renamed` that hold in every layer of a stack."""
    return {f"{stored}.{{}}.{old}": f"{own}.{{}}.{new}" for old, new in names.items()}


def renamed(weights: Weights, rules: Mapping[str, str]) -> Weights:
    """A rule replaces the start of a name, and `{}` in it stands for the layer. The first rule that fits is used."""

    def rename(name: str) -> str:
        layer = next(iter(re.findall(r"\.(\d+)\.", name)), "")
        for old, new in rules.items():
            if f"{name}.".startswith(f"{old.format(layer)}."):
                return new.format(layer) + name.removeprefix(old.format(layer))
        return name

    return {rename(name): values for name, values in weights.items()}


def fill(module: torch.nn.Module, weights: Weights, files: VisionFiles) -> None:
    """Every tensor must be used, and none may be missing."""
    wanted = module.state_dict()
    if unknown := sorted(weights.keys() - wanted.keys()):
        raise UserError(f"the vision tower in {files.source} has the unknown tensor {unknown[0]!r}")
    for name, own in wanted.items():
        if name not in weights:
            raise UserError(f"the vision tower in {files.source} lacks the tensor {name!r}")
        if weights[name].shape != own.shape:
            shapes = f"{list(weights[name].shape)}, where its settings need {list(own.shape)}"
            raise UserError(f"the vision tower in {files.source} has a tensor {name!r} of the shape {shapes}")
    module.load_state_dict(weights, assign=True)
