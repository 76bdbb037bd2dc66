"""A GGUF that holds only a model's multi-token-prediction (MTP) layer, as llama.cpp's converter writes with `--mtp`."""

import contextlib
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from ktcore.errors import UserError
from ktcore.files import naming
from ktcore.files.gguf_header import GgufHeader, read_gguf_header

_IN_LAYER = re.compile(r"blk\.(\d{1,9})\.(nextn\.)?")
# After the architecture's prefix. The tensors' shapes are checked later, but would not name the cause as plainly.
_SHARED_KEYS = ("embedding_length", "attention.head_count", "expert_count", "expert_used_count")


def find_beside(model: Path) -> tuple[Path, ...]:
    """The shards of the MTP file that is named after this GGUF and lies near it, if there is one."""
    names: list[str] = []
    for folder in naming.mtp_folders(str(model)):
        with contextlib.suppress(OSError):
            names += (str(path) for path in Path(folder).iterdir() if path.is_file())
    return tuple(map(Path, naming.mtp_shards(names, str(model))))


def has_layer(shards: Sequence[Path]) -> bool:
    return bool(_layers(_read(shards).tensors)[1])


def is_only_a_layer(tensor_names: Collection[str]) -> bool:
    ordinary, predicting = _layers(tensor_names)
    return bool(predicting) and not ordinary


def check_match(model_shards: Sequence[Path], mtp_shards: Sequence[Path]) -> None:
    """Reads headers only. Two releases with the same shapes and vocabulary cannot be told apart."""
    model, mtp = _read(model_shards), _read(mtp_shards)
    mismatch = f"{mtp_shards[0]} is not the MTP layer of {model_shards[0]}"
    architecture = model.metadata.get("general.architecture")
    for key in ("general.architecture", *(f"{architecture}.{key}" for key in _SHARED_KEYS)):
        if (own := mtp.metadata.get(key)) != (wanted := model.metadata.get(key)):
            raise UserError(f"{mismatch}: its {key} is {own!r:.40}, and the model's is {wanted!r:.40}")
    depth, predicting = len(_layers(model.tensors)[0]), _layers(mtp.tensors)[1]
    if not predicting:
        raise UserError(f"{mismatch}: it has no nextn tensors")
    if min(predicting) != depth:
        raise UserError(f"{mismatch}: it follows {min(predicting)} layers, and the model has {depth}")
    # Publishers respell a few special tokens after converting, so only the sizes must agree.
    own, wanted = (header.metadata.get("tokenizer.ggml.tokens") for header in (mtp, model))
    if isinstance(own, list) and isinstance(wanted, list) and len(own) != len(wanted):
        raise UserError(f"{mismatch}: its vocabulary has {len(own)} tokens, and the model's has {len(wanted)}")


def is_needed(model: Path) -> bool:
    """Whether this GGUF lacks an MTP layer, and the file beside it has one that matches."""
    shards = [model.with_name(name) for name in naming.sibling_shards(model.name)]
    if not (beside := find_beside(model)) or has_layer(shards):
        return False
    try:
        check_match(shards, beside)
    except UserError:
        return False
    return True


def _read(shards: Sequence[Path]) -> GgufHeader:
    headers = [read_gguf_header(shard, check_sizes=False) for shard in shards]
    return GgufHeader(headers[0].metadata, {name: entry for each in headers for name, entry in each.tensors.items()})


def _layers(tensor_names: Iterable[str]) -> tuple[set[int], set[int]]:
    """The numbers of the ordinary layers, and of the MTP layers."""
    matches = [match for name in tensor_names if (match := _IN_LAYER.match(name))]
    predicting = {int(match[1]) for match in matches if match[2]}
    return {int(match[1]) for match in matches} - predicting, predicting
