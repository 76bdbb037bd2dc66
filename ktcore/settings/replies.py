"""What a request gets when it does not say."""

from typing import Annotated, Literal

from pydantic import Field

from ktcore.settings.group import IGNORE_CASE, Group


class ReplySettings(Group):
    """Defaults for replies"""

    max_new_tokens: int | None = Field(
        None,
        ge=1,
        description="the most tokens in a reply, if the request sets no limit (default: the rest of the context)",
    )
    temperature: float | None = Field(
        None, ge=0, description="the sampling temperature, if the request gives none (default: the model's)"
    )
    top_p: float | None = Field(
        None, gt=0, le=1, description="the top_p, if the request gives none (default: the model's)"
    )
    top_k: int | None = Field(None, ge=0, description="the top_k, if the request gives none (default: the model's)")
    min_p: float | None = Field(
        None, ge=0, le=1, description="the min_p, if the request gives none (default: the model's)"
    )
    repetition_penalty: float | None = Field(
        None, gt=0, description="the repetition penalty, if the request gives none (default: the model's)"
    )
    presence_penalty: float | None = Field(
        None, ge=-2, le=2, description="the presence penalty, if the request gives none (default: the model's)"
    )
    force_think: bool = Field(False, description="make every chat reply start with reasoning")
    reasoning_budget: int | None = Field(None, ge=0, description="end a reply's reasoning after this many tokens")
    reasoning_field: Annotated[Literal["auto", "both", "reasoning_content", "reasoning"], IGNORE_CASE] = Field(
        "auto",
        description="the field that holds a chat reply's reasoning; auto fills both, except for clients that would "
        "show it twice",
    )
