"""Reduce a JSON schema to what a grammar can enforce. The model still sees all of it, so the rest is a hint.

Each change only allows more values. llguidance's lenient mode passes over the keywords that it lacks, so this deals
with what it would still refuse, and with what decides how a tagged argument is written.
"""

import re
from typing import Any

from gateway.chat.formats import json_dumps
from gateway.chat.json_schema import JsonSchema, named_in, rewritten

_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_VERSIONED_UUID = re.compile(r"uuid([1-8])")  # pydantic's UUID4 and its like
_ANNOTATIONS = ("discriminator", "deprecated")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_STRING_RULES = ("pattern", "format", "minLength", "maxLength")
_REGEX_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+(?:\]|\Z)|\(\?<?[=!]|.", re.DOTALL)


class Relaxer:
    """Collects, over all the schemas that it is given, words for what became a hint."""

    def __init__(self) -> None:
        self.hints: set[str] = set()

    def relaxed(self, schema: JsonSchema) -> JsonSchema:
        result: JsonSchema = rewritten(schema, self._relax)
        return result

    def without_rules(self, schema: JsonSchema, refused: set[str]) -> JsonSchema:
        """`refused` holds those of `doubtful_rules` that do not compile."""

        def drop(node: dict[str, Any]) -> dict[str, Any]:
            if _string_rule(node) in refused:
                self.hints.add(f"pattern {json_dumps(node.pop('pattern'))}")
            if _keys_rule(node) in refused:
                self.hints.add(f"patternProperties {json_dumps(list(node.pop('patternProperties')))}")
                node.pop("additionalProperties", None)
            if _number_rule(node) in refused:
                self.hints.update(f"{keyword} {node.pop(keyword)}" for keyword in _extreme_bounds(node))
            return node

        result: JsonSchema = rewritten(schema, drop)
        return result

    def _relax(self, node: dict[str, Any]) -> dict[str, Any]:
        # llguidance refuses a reference that is part of a loop if an annotation that it does not know stands beside it.
        node = {key: value for key, value in node.items() if key not in _ANNOTATIONS and not key.startswith("x-")}
        name = node.get("format")
        if isinstance(name, str) and name not in _FORMATS:
            del node["format"]
            if uuid := _VERSIONED_UUID.fullmatch(name):
                node |= {"format": "uuid", "pattern": node.get("pattern", f"^.{{14}}{uuid[1]}.{{4}}[89abAB]")}
            elif node.get("type") not in ("integer", "number"):
                self.hints.add(f"format {json_dumps(name)}")
        pattern = node.get("pattern")
        if isinstance(pattern, str) and (simpler := _without_assertions(pattern)) != pattern:
            self.hints.add(f"the look-arounds in pattern {json_dumps(pattern)}")
            node["pattern"] = simpler
        return node


def doubtful_rules(schema: JsonSchema) -> set[str]:
    """For each regular expression and extreme bound, the JSON of a small schema that tells whether it compiles."""
    rules: set[str] = set()

    def collect(node: dict[str, Any]) -> dict[str, Any]:
        rules.update(filter(None, [_string_rule(node), _keys_rule(node), _number_rule(node)]))
        return node

    rewritten(schema, collect)
    return rules


def _string_rule(node: JsonSchema) -> str:
    if not isinstance(node.get("pattern"), str):
        return ""
    return json_dumps({"type": "string"} | {keyword: node[keyword] for keyword in _STRING_RULES if keyword in node})


def _keys_rule(node: JsonSchema) -> str:
    """The patterns must also be disjoint."""
    patterns = dict.fromkeys(named_in(node, "patternProperties"), True)
    return json_dumps({"type": "object", "patternProperties": patterns}) if patterns else ""


def _number_rule(node: JsonSchema) -> str:
    rule = {keyword: node[keyword] for keyword in ("type", *_BOUNDS) if keyword in node}
    return json_dumps(rule) if _extreme_bounds(node) else ""


def _extreme_bounds(node: JsonSchema) -> list[str]:
    """Generators give the whole range of an int64 or a double, which llguidance cannot always write as digits."""
    bounds = {keyword: node[keyword] for keyword in _BOUNDS if isinstance(node.get(keyword), int | float)}
    return [keyword for keyword, bound in bounds.items() if bound and not 1e-4 <= abs(bound) <= 2**53]


def _without_assertions(pattern: str) -> str:
    """Look-arounds and word boundaries consume nothing, so what matched with them matches without."""
    kept, depth = [], 0
    for token in _REGEX_TOKEN.findall(pattern):
        if depth or token.startswith("(?"):
            depth += token.startswith("(") - (token == ")")
        elif token not in (r"\b", r"\B"):
            kept.append(token)
    return "".join(kept)
