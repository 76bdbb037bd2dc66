"""The tools of a Messages request, some of which are introduced only in mid-conversation."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, Self

from pydantic import model_validator

from gateway.dialects.common.conversations import refuse_lone_hosted_tool
from gateway.dialects.common.schema import JsonSchema, Label, Name, Schema
from gateway.errors import bad_field
from gateway.limits import MAX_TOOLS
from gateway.request import Tool


class AnthropicTool(Schema):
    type: str = "custom"
    name: Name
    description: str = ""
    input_schema: JsonSchema | None = None
    defer_loading: bool = False

    def to_tool(self) -> Tool:
        return Tool(self.name, self.description, self.input_schema, self.defer_loading)


class ChangedTool(Schema):
    """What a `tool_addition` or `tool_removal` block is about."""

    type: Literal["tool_reference", "tool_definition"]
    name: Label = ""
    definition: AnthropicTool | None = None

    @model_validator(mode="after")
    def _is_named(self) -> Self:
        if not (self.name or self.definition):
            raise ValueError("needs a name or a definition")
        return self


class Toolbox:
    """A deferred tool is described where the history first names it.

    The prompt's list of tools comes before all messages, so a tool that joined it would cost their whole cache.
    """

    def __init__(self, declared: Sequence[AnthropicTool], required_name: str | None) -> None:
        own = [tool.to_tool() for tool in declared if tool.type == "custom"]
        refuse_lone_hosted_tool([tool.type for tool in declared], own)
        # The provider's own search does not run here, so nothing would find a tool that is deferred to it.
        is_search_hosted = any(tool.type.startswith("tool_search") for tool in declared)
        lists_all = is_search_hosted or all(tool.is_deferred for tool in own)
        self.tools = [replace(t, is_deferred=False) if lists_all or t.name == required_name else t for t in own]
        self._has_list = bool(own)  # without one, a template does not say how to call a tool
        self._undescribed = {tool.name: tool for tool in self.tools if tool.is_deferred}

    def introduce(self, name: str) -> str:
        if (tool := self._undescribed.pop(name, None)) is None:
            return f"The tool {name} is available."
        definition = {"name": name, "description": tool.description, "parameters": tool.parameters or {}}
        return f"You can now call this tool: {json.dumps(definition, ensure_ascii=False)}"

    def add(self, change: ChangedTool) -> str:
        if change.definition is None:
            return self.introduce(change.name)
        if change.definition.type != "custom":
            return ""
        if len(self.tools) == MAX_TOOLS:
            raise bad_field("messages", f"with those that they add, there are more than {MAX_TOOLS} tools")
        tool = replace(change.definition.to_tool(), is_deferred=self._has_list)
        self.tools.append(tool)
        if tool.is_deferred:
            self._undescribed[tool.name] = tool
        return self.introduce(tool.name)
