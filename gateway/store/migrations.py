"""The stored format. Its version, SQLite's `user_version`, counts the migrations that a file has been through."""

import sqlite3
from collections.abc import Sequence

APPLICATION_ID = int.from_bytes(b"ktsv")

Migration = Sequence[str]

# To change the format, append a migration. Never edit one that has been released.
MIGRATIONS: Sequence[Migration] = [
    [
        """CREATE TABLE records (
            position INTEGER PRIMARY KEY,
            id TEXT NOT NULL UNIQUE,
            kind TEXT NOT NULL,
            parent TEXT REFERENCES records (id) ON DELETE CASCADE,
            run TEXT,
            body TEXT NOT NULL
        )""",
        "CREATE INDEX records_by_parent ON records (parent, kind)",
        "CREATE TABLE items (key BLOB PRIMARY KEY, previous BLOB REFERENCES items (key), body TEXT NOT NULL)",
        "CREATE INDEX items_by_previous ON items (previous)",
        """CREATE TABLE responses (
            id TEXT PRIMARY KEY,
            expires_at REAL NOT NULL,
            last_item BLOB REFERENCES items (key),
            num_inputs INTEGER NOT NULL,
            body TEXT NOT NULL
        )""",
        "CREATE INDEX responses_by_expiry ON responses (expires_at)",
        "CREATE INDEX responses_by_last_item ON responses (last_item)",
    ],
    # Rows get an owner. Clients choose some ids, so a record's is unique only for its owner, which takes a new table.
    [
        "ALTER TABLE records RENAME TO old_records",
        """CREATE TABLE records (
            position INTEGER PRIMARY KEY,
            id TEXT NOT NULL,
            owner TEXT NOT NULL,
            kind TEXT NOT NULL,
            parent TEXT,
            run TEXT,
            body TEXT NOT NULL,
            UNIQUE (id, owner),
            FOREIGN KEY (parent, owner) REFERENCES records (id, owner) ON DELETE CASCADE
        )""",
        "CREATE INDEX records_in_parent ON records (parent, kind)",
        "INSERT INTO records SELECT position, id, '*', kind, parent, run, body FROM old_records",
        "DROP TABLE old_records",
        "ALTER TABLE responses ADD COLUMN owner TEXT NOT NULL DEFAULT '*'",
    ],
    # A chat's messages become a tree: each names its parent, and the chat names the last one of the version in use.
    # A message's record id is its chat's id, a slash and its own. A damaged body is left for its reader to report.
    [
        """UPDATE records SET body = json_set(body, '$.parent', coalesce((
            SELECT substr(earlier.id, length(earlier.parent) + 2) FROM records AS earlier
            WHERE (earlier.parent, earlier.kind, earlier.owner) = (records.parent, records.kind, records.owner)
                AND earlier.position < records.position
            ORDER BY earlier.position DESC LIMIT 1
        ), '')) WHERE kind = 'conversation.message' AND json_valid(body)""",
        """UPDATE records SET body = json_set(body, '$.model', '', '$.current', coalesce((
            SELECT substr(message.id, length(message.parent) + 2) FROM records AS message
            WHERE (message.parent, message.kind, message.owner) = (records.id, 'conversation.message', records.owner)
            ORDER BY message.position DESC LIMIT 1
        ), '')) WHERE kind = 'conversation' AND json_valid(body)""",
    ],
]


class UnknownFormat(Exception):
    """Its text completes a sentence that starts with the file's name."""


def readable_version(connection: sqlite3.Connection, migrations: Sequence[Migration] = MIGRATIONS) -> int:
    """0 for an empty file."""
    version: int
    application, version, num_tables = connection.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != APPLICATION_ID and (application or version or num_tables):
        raise UnknownFormat("is another program's database")
    if version > len(migrations):
        raise UnknownFormat(f"is from a newer ktserve: its format is {version}, and this one knows {len(migrations)}")
    return int(version)


def migrate(connection: sqlite3.Connection, migrations: Sequence[Migration] = MIGRATIONS) -> None:
    """All of the missing migrations or none, and once, however many servers start together."""
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        for migration in migrations[readable_version(connection, migrations) :]:
            for statement in migration:
                connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {len(migrations)}")
