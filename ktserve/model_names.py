"""Names for several models, which requests must be able to tell apart."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ktcore.errors import UserError
from ktcore.files.locate import ModelFiles
from ktcore.settings import Settings


def with_distinct_names(models: Sequence[Settings], files: Sequence[ModelFiles]) -> list[Settings]:
    """Models whose files have the same name get as many of their folders in front as it takes: `a/model`, `b/model`."""
    names = [each.name for each in files]
    folders = [[] if settings.model_name else _folders(each) for settings, each in zip(models, files, strict=True)]
    while clashes := [index for index, name in enumerate(names) if Counter(names)[name] > 1]:
        if not any(folders[index] for index in clashes):
            raise UserError(
                f"two models are both named {files[clashes[0]].name}; "
                "to serve one model twice, give each a [section] of --settings-file"
            )
        for index in clashes:
            names[index] = f"{folders[index].pop()}/{names[index]}" if folders[index] else names[index]
    return [settings.model_copy(update={"model_name": name}) for settings, name in zip(models, names, strict=True)]


def _folders(files: ModelFiles) -> list[str]:
    if "/" in files.name:  # a hub name, whose folders say nothing
        return []
    path = files.gguf_shards[0] if files.gguf_shards else files.folder
    return list(Path(os.path.normpath(str(path))).parent.parts[1:])
