"""Ordered JSON records, each of a kind and possibly inside a parent, which takes them along when it is deleted.

A field whose name starts with an underscore is the server's own, and `shown` leaves it out.
"""

import json
import re
import secrets
import sqlite3
import time
from dataclasses import dataclass

from gateway.errors import ApiError, bad_field
from gateway.json_encoding import Json, to_json
from gateway.store.owners import IS_VISIBLE, owner_named
from gateway.store.paging import Paging, page_of

_ID = re.compile(r"[a-z]+_([0-9a-f]{14})[0-9a-f]{16}")


@dataclass(frozen=True)
class Kind:
    name: str
    id_prefix: str

    @property
    def noun(self) -> str:
        return self.name.rpartition(".")[2]


def not_found(name: str, wanted_id: str) -> ApiError:
    return ApiError(404, f"No {name} found with id {wanted_id[:80]!r}", code="not_found")


def shown(record: Json) -> Json:
    return {name: value for name, value in record.items() if not name.startswith("_")}


class Records:
    """Those that one key's name may see. To every method, any other record does not exist."""

    def __init__(self, connection: sqlite3.Connection, key_name: str = "") -> None:
        self._execute = connection.execute
        self._owner = owner_named(key_name)

    def add(
        self, kind: Kind, fields: Json, parent: str | None = None, record_id: str | None = None, like: str | None = None
    ) -> Json:
        """It has the owner of its parent, or of the record `like`, if one is given."""
        owner = self._owner_of(relative) if (relative := parent or like) else self._owner
        position = self._next_position()
        record_id = record_id or f"{kind.id_prefix}_{position:014x}{secrets.token_hex(8)}"
        record = {"id": record_id, "object": kind.name, "created_at": int(time.time()), **fields}
        row = (position, record_id, owner, kind.name, parent, fields.get("run_id"), to_json(record))
        self._execute("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        return record

    def get(self, kind: Kind, record_id: str, parent: str | None = None) -> Json:
        found = self._select("id = ? AND kind = ? AND parent IS ?", record_id, kind.name, parent)
        if not found:
            raise not_found(kind.noun, record_id)
        return found[0]

    def has(self, record_id: str, kind: Kind | None = None) -> bool:
        row = self._where("SELECT kind FROM records", "id = ?", record_id).fetchone()
        return row is not None and (kind is None or row[0] == kind.name)

    def update(self, record: Json, /, **changes: object) -> Json:
        record = record | changes
        self._set(record, "body", to_json(record))
        return record

    def make_newest(self, record: Json) -> None:
        self._set(record, "position", self._next_position())

    def delete(self, record: Json) -> Json:
        """Returns the receipt."""
        self._where("DELETE FROM records", "id = ?", record["id"])
        return {"id": record["id"], "object": f"{record['object']}.deleted", "deleted": True}

    def count(self, kind: Kind, parent: str) -> int:
        counted = self._where("SELECT count(*) FROM records", "parent = ? AND kind = ?", parent, kind.name)
        return int(counted.fetchone()[0])

    def within(self, parent: str, *kinds: Kind, run: str | None = None) -> list[Json]:
        """Oldest first."""
        marks = ", ".join("?" * len(kinds))
        condition = f"parent = ? AND kind IN ({marks}) AND (? IS NULL OR run = ?) ORDER BY position"
        return self._select(condition, parent, *(kind.name for kind in kinds), run, run)

    def newest(self, kind: Kind, parent: str) -> Json | None:
        found = self._select("parent = ? AND kind = ? ORDER BY position DESC LIMIT 1", parent, kind.name)
        return found[0] if found else None

    def page(self, kind: Kind, paging: Paging, parent: str | None = None, run: str | None = None) -> Json:
        after, before = self._cursor("after", paging.after), self._cursor("before", paging.before)
        low, high = (after, before) if paging.order == "asc" else (before, after)
        direction = "ASC" if (paging.order == "asc") != paging.walks_backwards else "DESC"
        condition = "parent IS ? AND kind = ? AND (? IS NULL OR run = ?) AND position > ? AND position < ?"
        values = (parent, kind.name, run, run, low or 0, high or 2**62, paging.limit + 1)
        walked = self._select(f"{condition} ORDER BY position {direction} LIMIT ?", *values)
        return page_of([shown(record) for record in walked], paging)

    def _select(self, condition: str, *values: object) -> list[Json]:
        return [json.loads(body) for (body,) in self._where("SELECT body FROM records", condition, *values)]

    def _where(self, statement: str, condition: str, *values: object) -> sqlite3.Cursor:
        return self._execute(f"{statement} WHERE {IS_VISIBLE} AND {condition}", (self._owner, *values))

    def _set(self, record: Json, column: str, value: object) -> None:
        statement = f"UPDATE records SET {column} = ? WHERE {IS_VISIBLE} AND id = ?"
        self._execute(statement, (value, self._owner, record["id"]))

    def _owner_of(self, record_id: str) -> str:
        if row := self._where("SELECT owner FROM records", "id = ?", record_id).fetchone():
            return str(row[0])
        raise not_found("record", record_id)

    def _next_position(self) -> int:
        """The clock keeps a deleted record's position from being used again."""
        last: int = self._execute("SELECT coalesce(max(position), 0) FROM records").fetchone()[0]
        return max(last + 1, time.time_ns() // 1000)

    def _cursor(self, name: str, record_id: str) -> int | None:
        """An id spells its first position, so a client can delete entries while it pages through them."""
        if not record_id:
            return None
        if row := self._where("SELECT position FROM records", "id = ?", record_id).fetchone():
            return int(row[0])
        if match := _ID.fullmatch(record_id):
            return int(match[1], 16)
        raise bad_field(name, "this is not the id of an entry")
