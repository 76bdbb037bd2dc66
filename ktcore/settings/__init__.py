"""Every setting, shared by all the processes. Each is a flag and a `KT_` variable; the flag wins."""

from pydantic import SecretStr

from ktcore.settings.batching import BatchingSettings
from ktcore.settings.compute import ComputeSettings
from ktcore.settings.encoder import EncoderSettings
from ktcore.settings.group import absolute_path
from ktcore.settings.model import ModelSettings
from ktcore.settings.replies import ReplySettings
from ktcore.settings.service import ServiceSettings
from ktcore.settings.store import StoreSettings
from ktcore.settings.template import TemplateSettings

__all__ = ["Settings", "absolute_path", "variable_name"]


# `--help` lists the last group first.
class Settings(
    EncoderSettings,
    ComputeSettings,
    BatchingSettings,
    StoreSettings,
    TemplateSettings,
    ReplySettings,
    ServiceSettings,
    ModelSettings,
):
    def to_variables(self) -> dict[str, str]:
        """The `KT_` variables from which another process would read these same settings."""
        return {
            variable_name(name): value.get_secret_value() if isinstance(value, SecretStr) else str(value)
            for name, value in self
            if value is not None and not (name == "api_key" and self.api_key_file)  # that key came from the file
        }


def variable_name(field: str) -> str:
    return f"KT_{field.upper()}"
