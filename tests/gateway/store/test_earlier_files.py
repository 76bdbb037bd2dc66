"""Files that earlier versions wrote open whole. `earlier/` has a dump of each, and what its own server answered."""

import contextlib
import json
import sqlite3
from pathlib import Path

import pytest

from gateway.store.chats import CHAT, StoredChat
from gateway.store.file import FILE_NAME, open_file
from gateway.store.migrations import MIGRATIONS
from gateway.store.paging import Paging
from gateway.store.records import Records

EARLIER = Path(__file__).parent / "earlier"


def restored(folder, version):
    with contextlib.closing(sqlite3.connect(folder / FILE_NAME)) as connection:
        connection.executescript((EARLIER / f"version-{version}.sql").read_text())
    return folder / FILE_NAME


@pytest.mark.parametrize("version", range(1, len(MIGRATIONS)))
def test_each_chat_is_as_it_was_and_takes_versions(tmp_path, version):
    with contextlib.closing(open_file(restored(tmp_path, version))) as connection:
        for key, answers in json.loads((EARLIER / f"version-{version}.json").read_text()).items():
            records = Records(connection, key.removeprefix("key-"))
            listed = [chat["id"] for chat in records.page(CHAT, Paging())["data"]]
            assert sorted(listed) == sorted(answer["id"] for answer in answers.values())
            for answer in answers.values():
                chat = StoredChat(records, answer["id"])
                ids = ["", *(message["id"] for message in answer["messages"])]
                assert chat.summary | {"messages": chat.path()} == answer | {"model": "", "current": ids[-1]}
                assert [message["parent"] for message in chat.tree()] == ids[:-1]

            chat = StoredChat(records, "chat_" + "a" * 30)
            assert chat.has_seen("y")  # it was replaced, and a late save must not bring it back
            chat.add("new", "z", {"content": "Again"})
            chat.update(current="new")
            assert ([message["id"] for message in chat.path()], len(chat.tree())) == (["z", "new"], 5)


def test_one_damaged_message_does_not_stop_the_migration(tmp_path):
    with contextlib.closing(sqlite3.connect(restored(tmp_path, 1))) as connection, connection:
        assert connection.execute("UPDATE records SET body = '{' WHERE body LIKE '%That is all%'").rowcount == 1
    with contextlib.closing(open_file(tmp_path / FILE_NAME)) as connection:
        assert StoredChat(Records(connection), "chat_" + "b" * 30).path()[0]["content"] == "Another chat"
