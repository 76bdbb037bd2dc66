"""What all groups of settings have in common."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator
from pydantic_settings import BaseSettings, SettingsConfigDict


def absolute_path(path: str | Path) -> Path:
    """Expands `~`, which a shell leaves alone in `--flag=~/x`. Links stay, since a link's name may matter."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (pathlib raises for an unknown user)


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


# For a field's annotation.
IGNORE_CASE = BeforeValidator(_lower)
UserPath = Annotated[Path, AfterValidator(absolute_path)]


class Group(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="KT_",
        env_ignore_empty=True,
        frozen=True,
        allow_inf_nan=False,
        protected_namespaces=(),
        defer_build=True,  # only `Settings` validates, so a validator for each group would just delay every start
    )
