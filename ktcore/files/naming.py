"""Picks one model's files out of a list of names, which may come from a folder or from the hub."""

import re
import shlex
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from ktcore.errors import UserError
from ktcore.files.reading import read_json_object

CONFIG_FILE = "config.json"
MISTRAL_CONFIG_FILE = "params.json"  # some of Mistral's folders have only this, beside "consolidated" weights
INDEX_FILE = "model.safetensors.index.json"
PREPROCESSOR_FILE = "preprocessor_config.json"
PROCESSOR_FILE = "processor_config.json"
PROCESSOR_FILES = (PREPROCESSOR_FILE, PROCESSOR_FILE)
DEFAULT_QUANT = "latest"  # stands for the quant that llama.cpp picks when none is named
QUANT_PATTERN = r"[\w./-]+"  # what may follow `org/repo:`; a file's name may also hold spaces and brackets
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "tiktoken.model", "tekken.json", "vocab.json")
# Data only: a repository's Python files are never fetched.
CONFIG_AND_TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    *PROCESSOR_FILES,
    MISTRAL_CONFIG_FILE,
    CONFIG_FILE,
)

_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5,6})(?P<suffix>\.gguf|\.safetensors)", re.I)
# Pieces of one file, cut at arbitrary bytes to fit an upload limit. Unlike shards, they are not GGUF files.
_RAW_PART = re.compile(r"(?P<whole>.*\.gguf)(?:\.part(?P<number>\d{1,4})of(?P<count>\d{1,4})|-split-[a-z]+)", re.I)
_DRAFT_PREFIXES = ("mtp-", "dflash-", "eagle3-", "dspark-")  # small models that only draft for the one beside them
_NAME_BREAK = re.compile(r"[-_ ]|\.(?!\d)")  # a version such as 3.5 is one word
_NOT_OF_A_NAME = frozenset(("", "mtp", "shared", "ud"))  # a "shared" MTP file lacks the model's embedding and output
_UD = r"(?<![a-z0-9])ud[-_]"  # Unsloth's mark on its own mixes of quant types
_QUANT_TAG = re.compile(r"(?<![a-z0-9])(i?q\d|b?f16|f32|(?:mx|nv)fp4|f8_e4m3)", re.I)


def sibling_shards(name: str) -> list[str]:
    """Every file of the model that `name` is a file of, in order."""
    shard = _SHARD.fullmatch(name)
    if shard is None or not 1 <= int(shard["number"]) <= int(shard["count"]):
        return [name]
    numbers = range(1, int(shard["count"]) + 1)
    return [f"{shard['stem']}-{number:05}-of-{shard['count']}{shard['suffix']}" for number in numbers]


def model_stem(name: str) -> str:
    """`name` without its shard number and `.gguf`."""
    shard = _SHARD.fullmatch(name)
    return shard["stem"] if shard else re.sub(r"(?i)\.gguf$", "", name)


def gguf_models(names: Iterable[str], quant: str | None = None) -> list[str]:
    """The first file of each GGUF model among `names`, whether or not that very file is among them."""
    models = sorted({sibling_shards(name)[0] for name in names if _is_gguf_model(name)})
    if quant is None:
        return models
    if quant == DEFAULT_QUANT:
        return gguf_models(models, "Q4_K_M") or gguf_models(models, "Q8_0") or models
    # A whole name wins over the longer ones that contain it, or nothing could select its model.
    if named := [model for model in models if model_stem(model) == model_stem(quant)]:
        return named
    # Q2_K must not select Q2_K_L, nor F16 BF16.
    tag = re.compile(rf"(?<![a-z0-9]){re.escape(model_stem(quant))}(?![a-z0-9_])", re.I)
    matching = [model for model in models if tag.search(model_stem(model))]
    return [model for model in matching if not is_ud_variant(model, quant)] or matching


def quant_naming(model: str, models: Collection[str]) -> str:
    """What to write after `org/repo:` for `model`: its quant, or more of its name if others have that too."""
    stem = model_stem(PurePosixPath(model).name)
    tag = re.search(f"({_UD})?{_QUANT_TAG.pattern}.*", stem, re.I)
    endings = [tag[0], stem, model_stem(model)] if tag else [stem, model_stem(model)]
    words = (word for ending in endings for word in re.findall(QUANT_PATTERN, ending, re.ASCII))
    return next((word for word in words if gguf_models(models, word) == [model]), model_stem(model))


def home_folders(model: str) -> list[PurePosixPath]:
    """Where the files that go with a GGUF may be, nearest first. A folder for one quant shares those of its parent."""
    own = PurePosixPath(model).parent
    return [own, own.parent] if _QUANT_TAG.search(own.name) else [own]


def mtp_folders(model: str) -> list[PurePosixPath]:
    return list(dict.fromkeys(home / below for home in home_folders(model) for below in ("", "MTP", "mtp")))


def mtp_shards(names: Collection[str], model: str) -> list[str]:
    """The files of the complete `mtp-*.gguf` among `names` that suits the GGUF `model` best, if any is named after it.

    llama.cpp's converter may leave words of the model's name out, such as its size. The fullest name wins, then the
    nearest folder, and then the quant nearest to the model's.
    """
    folders, stem = mtp_folders(model), model_stem(PurePosixPath(model).name)
    ranked = []
    for name in names:
        path = PurePosixPath(name)
        if not re.fullmatch(r"(?i)mtp-.*\.gguf", path.name) or path.parent not in folders:
            continue
        own, shards = model_stem(path.name), sibling_shards(name)
        words = _words(_QUANT_TAG.split(own)[0])
        if words <= _words(stem) and all(shard in names for shard in shards):
            ranked.append((-len(words), folders.index(path.parent), abs(_bits(own) - _bits(stem)), shards))
    return min(ranked)[-1] if ranked else []


def mmproj_files(names: Collection[str], model: str) -> list[str]:
    """The mmproj files among `names` that may belong to the GGUF `model`, best first.

    Many are named after no model, such as `mmproj-F16.gguf`. One that is named after another model among `names` is
    left out. The fullest name wins, then the nearest folder, and then 16 bits, in which towers are published.
    """
    folders, own = home_folders(model), _file_words(model)
    others = [_file_words(other) for other in gguf_models(names)]
    ranked = []
    for name in names:
        path = PurePosixPath(name)
        if not re.fullmatch(r"(?i)(?!\.).*mmproj.*\.gguf", path.name) or path.parent not in folders:
            continue
        stem = model_stem(path.name)
        words = _words(_QUANT_TAG.split(stem)[0]) - {"mmproj", "model"}
        if words <= own or not any(words <= other for other in others):
            ranked.append((len(words - own), -len(words), folders.index(path.parent), abs(_bits(stem) - 16), name))
    return [name for *_, name in sorted(ranked)]


def _file_words(name: str) -> set[str]:
    return _words(model_stem(PurePosixPath(name).name))


def _words(stem: str) -> set[str]:
    return set(_NAME_BREAK.split(stem.lower())) - _NOT_OF_A_NAME


def _bits(stem: str) -> int:
    """For each weight, by the quant in a file's name. With none there, Q8_0 suits an MTP layer."""
    tag = _QUANT_TAG.search(stem)
    return int(re.findall(r"\d+", tag[0])[0]) if tag else 8


def is_ud_variant(model: str, quant: str | None) -> bool:
    """Whether `quant` selects this model only with `UD-` put before it."""
    return quant is not None and re.search(_UD + re.escape(model_stem(quant)), model, re.I) is not None


def without_ud(model: str) -> str:
    return re.sub(_UD, "", model, flags=re.I)


def refuse_raw_parts(place: object, names: Iterable[str], quant: str | None = None, steps: str = "join") -> None:
    """For where no model was found: says how to make one, if `names` has the parts of one."""
    parts = [part for name in sorted(names) if (part := _RAW_PART.fullmatch(name))]
    for whole in gguf_models((part["whole"] for part in parts), quant):
        own = [part for part in parts if part["whole"] == whole] or parts
        own.sort(key=lambda part: int(part["number"] or 0))
        count = int(own[0]["count"] or len(own))
        lacking = f" Only {len(own)} of the {count} parts are there." if len(own) < count else ""
        command = f"cat {shlex.join(part[0] for part in own)} > {shlex.quote(own[0]['whole'])}"
        raise UserError(f"{place} holds {whole} cut into raw parts.{lacking} First {steps} them: {command}")


def whole_name(name: str) -> str:
    """The name of the file that `name` is a raw part of, or else `name`."""
    part = _RAW_PART.fullmatch(name)
    return part["whole"] if part else name


def _is_gguf_model(name: str) -> bool:
    file = PurePosixPath(name).name.lower()
    # "model-Q4_K_M-imatrix.gguf" is a model made with an importance matrix, and not the matrix.
    is_imatrix = "imatrix" in file and not _QUANT_TAG.search(file)
    return file.endswith(".gguf") and not (file.startswith((".", *_DRAFT_PREFIXES)) or "mmproj" in file or is_imatrix)


def config_file(folder: Path) -> str:
    """The name of the file that describes the safetensors in this folder, or that should."""
    is_mistrals = not (folder / CONFIG_FILE).exists() and (folder / MISTRAL_CONFIG_FILE).exists()
    return MISTRAL_CONFIG_FILE if is_mistrals else CONFIG_FILE


def has_safetensors(names: Collection[str]) -> bool:
    return INDEX_FILE in names or bool(loose_safetensors(names))


def safetensors_files(folder: Path, names: Collection[str]) -> list[str]:
    """The weight files that the model needs. If `names` has an index, `folder` must hold it."""
    if INDEX_FILE in names:
        return sorted(set(read_weight_map(folder).values()))
    if "model.safetensors" in names:
        return ["model.safetensors"]
    loose = loose_safetensors(names)
    # Mistral's repositories hold a second copy of the weights, "consolidated", under other tensor names.
    preferred = [name for name in loose if not name.startswith("consolidated")] or loose
    return sorted({shard for name in preferred for shard in sibling_shards(name)})


def loose_safetensors(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.endswith(".safetensors") and "/" not in name and not name.startswith(".")]


def read_weight_map(folder: Path) -> dict[str, str]:
    """Which file holds each tensor, by the folder's index."""
    weight_map = read_json_object(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise UserError(f"{folder / INDEX_FILE} has no weight_map")
    for file in weight_map.values():
        if not isinstance(file, str) or file.startswith("/") or ".." in file.split("/"):
            raise UserError(f"{folder / INDEX_FILE} names {file!r}, which is not a file of its folder")
    return weight_map


def list_folder(folder: Path) -> list[str]:
    """The names of the files in a folder, and of the GGUF files up to two levels below, where downloads put them."""
    try:
        paths = [*folder.iterdir(), *folder.glob("*/*.gguf*"), *folder.glob("*/*/*.gguf*")]
        return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]
    except OSError as error:
        raise UserError(f"cannot read {folder}: {error.strerror}") from error


def require_files(folder: Path, names: Collection[str]) -> tuple[Path, ...]:
    missing = [name for name in names if not (folder / name).is_file()]
    if missing:
        others = f", as are {len(missing) - 1} more of the model's {len(names)} files" if missing[1:] else ""
        raise UserError(f"{folder / missing[0]} is missing{others}; finish the download")
    return tuple(folder / name for name in names)
