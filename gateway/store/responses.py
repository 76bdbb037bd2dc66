"""Stored responses and the items that they read and wrote.

An item's key is a hash of it and of all before it, so histories that start alike share those rows. A conversation
takes room in proportion to its length, whether its client names the previous response or sends everything again.
"""

import hashlib
import json
import sqlite3
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from gateway.json_encoding import Json, to_json
from gateway.store.owners import IS_VISIBLE, owner_named
from gateway.store.records import not_found

_SWEEP_BATCH = 64


class Link(NamedTuple):
    key: bytes
    previous: bytes | None
    body: str


def link(items: Iterable[Json]) -> list[Link]:
    links: list[Link] = []
    for item in items:
        previous, body = links[-1].key if links else None, to_json(item)
        links.append(Link(hashlib.sha256((previous or b"") + body.encode()).digest(), previous, body))
    return links


class Responses:
    """Those that one key's name may see. Items have no owner, since only a response leads to them."""

    def __init__(self, connection: sqlite3.Connection, lifetime_seconds: float, key_name: str = "") -> None:
        self._owner = owner_named(key_name)
        self._connection = connection
        self._execute = connection.execute
        self._lifetime_seconds = lifetime_seconds

    def add(self, response: Json, history: Sequence[Link], num_inputs: int) -> None:
        """`history` is whole, as the response that it continues may have been deleted while this one was written."""
        num_known = len(history)
        while num_known and not self._has_item(history[num_known - 1].key):
            num_known -= 1
        self._connection.executemany("INSERT INTO items VALUES (?, ?, ?)", history[num_known:])
        last_item = history[-1].key if history else None
        row = (response["id"], time.time() + self._lifetime_seconds, last_item, num_inputs, to_json(response))
        self._execute("INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?)", (*row, self._owner))

    def get(self, response_id: str) -> Json:
        response: Json = json.loads(self._field("body", response_id))
        return response

    def history(self, response_id: str) -> list[Json]:
        """What it read, and then what it wrote."""
        return [json.loads(each.body) for each in self._links(response_id)]

    def inputs(self, response_id: str) -> list[Json]:
        """Each has an id."""
        links = self._links(response_id)[: self._field("num_inputs", response_id)]
        return [{"id": f"item_{each.key[:16].hex()}"} | json.loads(each.body) for each in links]

    def delete(self, response_id: str) -> None:
        self._drop(response_id, self._field("last_item", response_id))

    def drop_some_expired(self) -> bool:
        """Of any owner. False once none is left."""
        query = "SELECT id, last_item FROM responses WHERE expires_at <= ? LIMIT ?"
        expired = self._execute(query, (time.time(), _SWEEP_BATCH)).fetchall()
        for response_id, last_item in expired:
            self._drop(response_id, last_item)
        return bool(expired)

    def _has_item(self, key: bytes) -> bool:
        return self._execute("SELECT 1 FROM items WHERE key = ?", (key,)).fetchone() is not None

    def _field(self, column: str, response_id: str) -> Any:
        query = f"SELECT {column} FROM responses WHERE id = ? AND expires_at > ? AND {IS_VISIBLE}"
        if row := self._execute(query, (response_id, time.time(), self._owner)).fetchone():
            return row[0]
        raise not_found("response", response_id)

    def _links(self, response_id: str) -> list[Link]:
        key, newest_first = self._field("last_item", response_id), []
        while key is not None:
            newest_first.append(Link(*self._execute("SELECT * FROM items WHERE key = ?", (key,)).fetchone()))
            key = newest_first[-1].previous
        return newest_first[::-1]

    def _drop(self, response_id: str, key: bytes | None) -> None:
        """With the items that no other response's history holds."""
        self._execute("DELETE FROM responses WHERE id = ?", (response_id,))
        users = "SELECT 1 FROM items WHERE previous = :key UNION ALL SELECT 1 FROM responses WHERE last_item = :key"
        while key is not None and not self._execute(f"{users} LIMIT 1", {"key": key}).fetchone():
            (previous,) = self._execute("SELECT previous FROM items WHERE key = ?", (key,)).fetchone()
            self._execute("DELETE FROM items WHERE key = ?", (key,))
            key = previous
