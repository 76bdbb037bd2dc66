"""How conversations become prompts."""

import json
from typing import Annotated, Literal

from pydantic import Field, field_validator

from ktcore.settings.group import IGNORE_CASE, Group, UserPath


class TemplateSettings(Group):
    """The chat template"""

    chat_template_file: UserPath | None = Field(None, description="a Jinja chat template to use instead of the model's")
    chat_template_kwargs: str | None = Field(
        None, description="a JSON object of variables for the chat template, which a request may override"
    )
    reasoning: Annotated[Literal["auto", "on", "off"], IGNORE_CASE] = Field(
        "auto", description="whether the model thinks when a request does not say; auto leaves it to the template"
    )

    @field_validator("chat_template_kwargs")
    @classmethod
    def _is_json_object(cls, text: str | None) -> str | None:
        try:
            is_object = text is None or isinstance(json.loads(text), dict)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"is not JSON ({error}); in a shell, put it in single quotes") from error
        if not is_object:
            raise ValueError('must be a JSON object, such as {"enable_thinking": false}')
        return text
