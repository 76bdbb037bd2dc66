"""What the gateway keeps of conversations, and where."""

import os
from pathlib import Path

from pydantic import Field

from ktcore.settings.group import Group, UserPath


def _default_state_dir() -> Path:
    if from_systemd := os.environ.get("STATE_DIRECTORY"):
        return Path(from_systemd.split(":")[0])
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "ktserve"


class StoreSettings(Group):
    """Stored conversations"""

    store: bool = Field(True, description="keep responses, threads and the web page's chats; --no-store keeps nothing")
    state_dir: UserPath = Field(
        default_factory=_default_state_dir,
        description="the folder for stored conversations "
        "(default: systemd's state directory, or ~/.local/state/ktserve)",
    )
    response_days: float = Field(30, gt=0, le=36500, description="days after which a stored response expires")
    tool_output_timeout: int = Field(
        600, ge=1, le=10**9, description="seconds after which an Assistants run that waits for tool outputs expires"
    )
