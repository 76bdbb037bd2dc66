"""Files of published models."""

from pathlib import Path

from huggingface_hub import hf_hub_download, model_info

_TOKENIZER_FILES = "tokenizer.json", "tokenizer_config.json", "config.json", "generation_config.json"


def tokenizer_folder(repository):
    """File by file, as ktserve does, because `snapshot_download` needs a listing that some mirrors of the hub lack."""
    commit = model_info(repository).sha
    paths = [hf_hub_download(repository, name, revision=commit) for name in _TOKENIZER_FILES]
    return Path(paths[0]).parent
