"""A schema is served or refused before the first byte, and no daemon dies of it."""

import re

import pytest


def closed(properties, is_required=True):
    required = list(properties) if is_required else []
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def chain(length, link):
    links = {f"d{index}": link({"$ref": f"#/$defs/d{index + 1}"}) for index in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "object"}}, "$ref": "#/$defs/d0"}


SCHEMAS = {
    "a chain of references": (chain(1000, lambda rest: closed({"x": rest})), None),
    "many optional properties": (closed({f"field_{n}": {"type": "string"} for n in range(1000)}, False), None),
    "a wide union": (closed({"x": {"anyOf": [closed({f"k{n}": {}}) for n in range(1500)]}}), None),
    "a longer chain": (chain(12000, lambda rest: {"properties": {"x": rest}}), "chained too deeply|more than"),
    "doubling at each link": (
        chain(40, lambda rest: closed(dict.fromkeys("ab", {"type": "object"} | rest))),
        "more than",
    ),
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_large_schema_is_served_or_refused_and_kills_nothing(tiny_server, name):
    schema, refusal = SCHEMAS[name]
    options = {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}
    before = {daemon.pid for daemon in tiny_server.daemons()}
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 40, "temperature": 0, **options}
    reply = tiny_server.http.post("/v1/chat/completions", json=body)
    assert reply.status_code == (400 if refusal else 200), reply.text
    assert not refusal or re.search(refusal, reply.json()["error"]["message"])
    assert {daemon.pid for daemon in tiny_server.daemons()} == before and tiny_server.health() == 200
