"""One view of a model's metadata and tensors, whatever its format and however many files it has."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ktcore.errors import UserError
from ktcore.files import naming
from ktcore.files.gguf_header import GgufHeader, read_gguf_header
from ktcore.files.locate import ModelFiles
from ktcore.files.reading import read_json_object
from ktcore.files.safetensors_header import read_safetensors_header
from ktcore.files.tensor_entry import TensorEntry
from ktcore.foreign_flags.ktransformers import AMX_ADVICE

# KTransformers' converter writes a slice of each expert for each NUMA node, packed for its own kernels.
_AMX_TENSOR = re.compile(r"blk\.\d+\.ffn_\w+_exps\.\d+\.numa\.\d+\.")


@dataclass(frozen=True)
class Checkpoint:
    files: ModelFiles
    metadata: Mapping[str, Any]  # the GGUF's; empty for safetensors
    config: Mapping[str, Any]  # config.json, or Mistral's params.json; empty if there is none
    tensors: Mapping[str, TensorEntry]

    @property
    def is_gguf(self) -> bool:
        return bool(self.files.gguf_shards)


def open_checkpoint(files: ModelFiles, *, check_sizes: bool = True) -> Checkpoint:
    """Reads headers only. With `check_sizes` off the files may hold nothing else, so no tensor may be read."""
    config = _read_config(files)
    if files.gguf_shards:
        headers = [read_gguf_header(shard, check_sizes=check_sizes) for shard in files.gguf_shards]
        _check_split(files.gguf_shards, headers)
        return Checkpoint(files, headers[0].metadata, config, _merge(header.tensors for header in headers))
    if files.folder is None:
        raise ValueError("a model with no GGUF shards must have a folder")
    return Checkpoint(files, {}, config, _read_safetensors(files.folder, check_sizes))


def _read_config(files: ModelFiles) -> dict[str, Any]:
    if files.folder is None:
        return {}
    path = files.folder / (naming.CONFIG_FILE if files.gguf_shards else naming.config_file(files.folder))
    return read_json_object(path) if path.exists() else {}  # beside GGUF, a folder may supply just the tokenizer


def _check_split(shards: Sequence[Path], headers: Sequence[GgufHeader]) -> None:
    """Shards are found by name, so make sure that they say the same of themselves."""
    num_tensors = sum(len(header.tensors) for header in headers)
    for index, (shard, header) in enumerate(zip(shards, headers, strict=True)):
        count = header.metadata.get("split.count") or 1  # a merged file says 0
        if count != len(shards):
            raise UserError(
                f"{shard} says that its model has {count} files, but the names give {len(shards)}; "
                "shards must keep names that end like -00001-of-00009.gguf"
            )
        if header.metadata.get("split.no", index) != index:
            raise UserError(f"{shard} is not the shard that its name says; download it again")
    if headers[0].metadata.get("split.tensors.count", num_tensors) != num_tensors:
        raise UserError(f"{shards[0]} and the shards beside it are not of the same model: the tensor counts differ")


def _read_safetensors(folder: Path, check_sizes: bool) -> dict[str, TensorEntry]:
    names = naming.list_folder(folder)
    headers = {
        file: read_safetensors_header(folder / file, check_sizes=check_sizes)
        for file in naming.safetensors_files(folder, names)
    }
    if any(_AMX_TENSOR.match(tensor) for header in headers.values() for tensor in header):
        raise UserError(f"{folder}: {AMX_ADVICE}")
    if naming.INDEX_FILE not in names:
        return _merge(headers.values())
    weight_map = naming.read_weight_map(folder)
    for tensor, file in weight_map.items():
        if tensor not in headers[file]:
            raise UserError(f"{folder / file} lacks the tensor {tensor!r}, which {naming.INDEX_FILE} puts there")
    return {tensor: headers[file][tensor] for tensor, file in weight_map.items()}


def _merge(shards: Iterable[Mapping[str, TensorEntry]]) -> dict[str, TensorEntry]:
    merged: dict[str, TensorEntry] = {}
    for tensors in shards:
        for name, entry in tensors.items():
            if name in merged:
                raise UserError(f"{merged[name].path} and {entry.path} both hold the tensor {name!r}")
            merged[name] = entry
    return merged
