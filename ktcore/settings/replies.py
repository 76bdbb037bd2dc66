"""What a request gets when it does not say."""

from typing import Annotated, Literal

from pydantic import Field

from ktcore.settings.group import IGNORE_CASE, Group


class ReplySettings(Group):
    """Defaults for replies"""

    max_new_tokens: int | None = Field(
        None, ge=1, description="the cap for a request that gives none (default: the rest of the context)"
    )
    temperature: float | None = Field(None, ge=0, description="for a request that gives none (default: the model's)")
    top_p: float | None = Field(None, gt=0, le=1, description="for a request that gives none (default: the model's)")
    top_k: int | None = Field(None, ge=0, description="for a request that gives none (default: the model's)")
    min_p: float | None = Field(None, ge=0, le=1, description="for a request that gives none (default: the model's)")
    repetition_penalty: float | None = Field(
        None, gt=0, description="for a request that gives none (default: the model's)"
    )
    presence_penalty: float | None = Field(
        None, ge=-2, le=2, description="for a request that gives none (default: the model's)"
    )
    force_think: bool = Field(False, description="start every chat reply inside a thought")
    reasoning_budget: int | None = Field(None, ge=0, description="close a thought after this many tokens")
    reasoning_field: Annotated[Literal["auto", "both", "reasoning_content", "reasoning"], IGNORE_CASE] = Field(
        "auto", description="where a chat reply has its reasoning; auto is both, but one for clients that show both"
    )
