"""OpenAI's custom tools take free text. Models know only functions, so each is shown as a function of one string."""

from gateway.dialects.common.schema import Schema
from gateway.events import Block
from gateway.http.exchange import arguments_object
from gateway.json_encoding import Json
from gateway.request import Tool

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class InputFormat(Schema):
    type: str = "text"
    syntax: str = ""
    definition: str = ""


def as_function(name: str, description: str, grammar: InputFormat | None) -> Tool:
    description += "\nPut the raw text in the `input` argument."
    if grammar and grammar.definition:
        description += f" It must follow this {grammar.syntax} grammar:\n{grammar.definition}"
    return Tool(name, description.lstrip(), _FREE_TEXT)


def as_arguments(text: str) -> Json:
    return {"input": text}


def free_text(call: Block) -> str:
    """The one string among the arguments, whatever the model named it, or else all that it wrote."""
    match list(arguments_object(call).values()):
        case [str(text)]:
            return text
    return call.text
