"""One server with a key for each of several names, on a file that version 1 of the format left."""

import contextlib
import hashlib
import json
import sqlite3

import pytest

from gateway.store.file import FILE_NAME
from gateway.store.migrations import MIGRATIONS
from tests.gateway.dialects.agent import FULL_TURN
from tests.gateway.harness import says, wait_until
from tests.gateway.store.threads import TOOLS, last_prompt

KEYS = "key-ada # ada\nkey-ada-2 # ada\nkey-bob # bob\nkey-star # *\nkey-plain\nkey-plain-2\n"
STRANGERS = ["key-bob", "key-star", "key-plain"]

VERSION_1 = """
CREATE TABLE records (
    position INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    kind TEXT NOT NULL,
    parent TEXT REFERENCES records (id) ON DELETE CASCADE,
    run TEXT,
    body TEXT NOT NULL
);
CREATE INDEX records_by_parent ON records (parent, kind);
CREATE TABLE items (key BLOB PRIMARY KEY, previous BLOB REFERENCES items (key), body TEXT NOT NULL);
CREATE INDEX items_by_previous ON items (previous);
CREATE TABLE responses (
    id TEXT PRIMARY KEY,
    expires_at REAL NOT NULL,
    last_item BLOB REFERENCES items (key),
    num_inputs INTEGER NOT NULL,
    body TEXT NOT NULL
);
CREATE INDEX responses_by_expiry ON responses (expires_at);
CREATE INDEX responses_by_last_item ON responses (last_item);
PRAGMA application_id = 1802793846;
PRAGMA user_version = 1;
"""
OLD_CHAT, DOOMED_CHAT = "chat_" + "a" * 30, "chat_" + "b" * 30
OLD_MESSAGE = {"message": {"role": "user", "content": "old"}}
OLD_RECORDS = [
    (f"{OLD_CHAT}/m", "conversation.message", OLD_CHAT, OLD_MESSAGE),  # a chat moves behind its messages when written
    (OLD_CHAT, "conversation", None, {"title": "Old", "updated_at": 1}),
    (DOOMED_CHAT, "conversation", None, {"title": "Doomed", "updated_at": 1}),
    (f"{DOOMED_CHAT}/m", "conversation.message", DOOMED_CHAT, OLD_MESSAGE),
    ("asst_old", "assistant", None, {"name": "Old"}),
    ("thread_old", "thread", None, {"metadata": {}}),
    ("msg_old", "thread.message", "thread_old", {"thread_id": "thread_old", "role": "user"}),
]


def write_version_1(path):
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        connection.executescript(VERSION_1)
        for position, (record_id, kind, parent, fields) in enumerate(OLD_RECORDS, 1):
            row = (position, record_id, kind, parent, json.dumps({"id": record_id, "object": kind, **fields}))
            connection.execute("INSERT INTO records VALUES (?, ?, ?, ?, NULL, ?)", row)
        item = json.dumps({"type": "message", "role": "user", "content": "Long ago"})
        key = hashlib.sha256(item.encode()).digest()
        connection.execute("INSERT INTO items VALUES (?, NULL, ?)", (key, item))
        connection.execute("INSERT INTO responses VALUES ('resp_old', 1e12, ?, 1, ?)", (key, '{"id": "resp_old"}'))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("owners")
    (folder / "keys").write_text(KEYS)
    write_version_1(folder / FILE_NAME)
    return folder


@pytest.fixture(scope="module")
def shared_server(started, folder):
    with started(state_dir=folder, api_key_file=folder / "keys") as server:
        yield server


@pytest.fixture
def ask(http):
    def ask(key, route, **body):
        method, path = route.split()
        return http.request(method, path, json=body or None, headers={"x-api-key": key})

    return ask


@pytest.fixture
def get(ask):
    return lambda key, route, **body: ask(key, route, **body).raise_for_status().json()


@pytest.fixture
def assert_unknown(ask):
    def assert_unknown(hidden_id, route, status=404, **body):
        """To the letter, each stranger gets the answer that an id which was never used gets."""
        unused_id = hidden_id[:-8] + "0" * 8
        unused_body = json.loads(json.dumps(body).replace(hidden_id, unused_id))
        for key in STRANGERS:
            hidden, unused = ask(key, route, **body), ask(key, route.replace(hidden_id, unused_id), **unused_body)
            assert (hidden.status_code, hidden.text.replace(hidden_id, unused_id)) == (status, unused.text), route

    return assert_unknown


def test_a_response_belongs_to_its_name(get, assert_unknown, scheduler):
    response = get("key-ada", "POST /v1/responses", model="any", input="Mine")
    path, reference = f"/v1/responses/{response['id']}", {"type": "item_reference", "id": response["output"][0]["id"]}
    for route in (f"GET {path}", f"GET {path}/input_items", f"DELETE {path}"):
        assert_unknown(response["id"], route)
    assert_unknown(response["id"], "POST /v1/responses", 400, input="More", previous_response_id=response["id"])
    assert_unknown(reference["id"], "POST /v1/responses", 400, input=[reference])

    get("key-ada-2", "POST /v1/responses", input=[reference], previous_response_id=response["id"])
    assert last_prompt(scheduler).startswith("|user:Mine;|assistant:Hello")
    twin = get("key-bob", "POST /v1/responses", model="any", input="Mine")  # it shares the row of that item
    assert get("key-ada-2", f"DELETE {path}")["deleted"]
    assert len(get("key-bob", f"GET /v1/responses/{twin['id']}/input_items")["data"]) == 1


def test_unnamed_keys_share_an_owner(ask, get):
    path = f"/v1/threads/{get('key-plain', 'POST /v1/threads')['id']}"
    assert [ask(key, f"GET {path}").status_code for key in ("key-plain-2", "key-ada")] == [200, 404]


def test_assistants_and_threads_belong_to_their_name(get, assert_unknown, scheduler):
    scheduler.script = says(FULL_TURN)
    assistant = get("key-ada", "POST /v1/assistants", model="any", tools=TOOLS)["id"]
    run = get("key-ada", "POST /v1/threads/runs", assistant_id=assistant, thread={"messages": [{"content": "Hi"}]})
    thread = f"/v1/threads/{run['thread_id']}"
    run_path = f"{thread}/runs/{run['id']}"
    wait_until(lambda: get("key-ada-2", f"GET {run_path}")["status"] == "requires_action")
    message = f"{thread}/messages/{get('key-ada', f'GET {thread}/messages')['first_id']}"
    step = f"{run_path}/steps/{get('key-ada', f'GET {run_path}/steps')['first_id']}"
    calls = get("key-ada", f"GET {run_path}")["required_action"]["submit_tool_outputs"]["tool_calls"]
    outputs = [{"tool_call_id": call["id"], "output": "cold"} for call in calls]

    for method in ("GET", "POST", "DELETE"):
        assert_unknown(assistant, f"{method} /v1/assistants/{assistant}")
        assert_unknown(run["thread_id"], f"{method} {thread}")
        assert_unknown(run["thread_id"], f"{method} {message}")
    for path in (f"{thread}/messages", f"{thread}/runs", run_path, f"{run_path}/steps", step):
        assert_unknown(run["thread_id"], f"GET {path}")
    for path in (f"{thread}/messages", f"{thread}/runs", run_path, f"{run_path}/cancel"):
        assert_unknown(run["thread_id"], f"POST {path}", content="Mine", assistant_id=assistant)
    assert_unknown(run["thread_id"], f"POST {run_path}/submit_tool_outputs", tool_outputs=outputs)
    assert_unknown(assistant, "POST /v1/threads/runs", assistant_id=assistant)
    for path in ("/v1/assistants", "/v1/assistants/status", "/v1/threads"):
        assert [assistant in str(get(key, f"GET {path}")) for key in ("key-ada", "key-bob")] == [True, False]

    get("key-ada-2", f"POST {run_path}/submit_tool_outputs", tool_outputs=outputs)
    wait_until(lambda: get("key-ada", f"GET {run_path}")["status"] == "requires_action")
    assert get("key-ada", f"POST {run_path}/cancel")["status"] == "cancelled"


def test_names_may_choose_the_same_ids_for_their_chats(ask, get, assert_unknown):
    chat_id = "chat_" + "c" * 30
    path = f"/conversations/{chat_id}"

    def create(key):
        get(key, "POST /conversations", id=chat_id, messages=[{"id": "m", "role": "user", "content": key}])

    create("key-ada")
    image = {"id": "i", "url": "data:image/png;base64,AAAA"}
    get("key-ada", f"POST {path}/images", **image)
    for route in (f"GET {path}", f"PATCH {path}", f"DELETE {path}", f"POST {path}/messages"):
        assert_unknown(chat_id, route, title="Mine", messages=[])
    for route in (f"GET {path}/tree", f"GET {path}/images/i", f"POST {path}/images"):
        assert_unknown(chat_id, route, **image)
    found = [len(get(key, "GET /conversations?search=key-ada")["data"]) for key in ("key-ada", "key-bob")]
    assert found == [1, 0]
    listing = get("key-bob", "GET /conversations")
    assert listing["owner"] == "bob" and chat_id not in str(listing)

    create("key-bob")
    assert ask("key-bob", f"GET {path}/images/i").status_code == 404
    assert get("key-ada", f"GET {path}/images/i") == image
    get("key-bob", f"PATCH {path}", title="Renamed")
    assert get("key-ada", f"GET {path}")["title"] == "key-ada"
    get("key-ada", f"DELETE {path}")
    create("key-star")
    for key in ("key-bob", "key-star"):
        assert [message["content"] for message in get(key, f"GET {path}")["messages"]] == [key]


def test_what_version_1_stored_is_every_keys(ask, get, folder, scheduler):
    for key in ("key-ada", *STRANGERS):
        assert get(key, "GET /v1/responses/resp_old") == {"id": "resp_old"}
        assert get(key, "GET /v1/assistants/asst_old")["name"] == "Old"
        assert get(key, "GET /v1/threads/thread_old/messages")["first_id"] == "msg_old"
        assert get(key, f"GET /conversations/{OLD_CHAT}")["messages"] == [{"id": "m", **OLD_MESSAGE["message"]}]
        assert OLD_CHAT in str(get(key, "GET /conversations"))

    sequel = get("key-ada", "POST /v1/responses", input="Now", previous_response_id="resp_old")
    assert "Long ago" in last_prompt(scheduler)
    assert ask("key-bob", f"GET /v1/responses/{sequel['id']}").status_code == 404
    get("key-ada", f"POST /conversations/{OLD_CHAT}/messages", messages=[{"role": "user", "content": "new"}])
    assert len(get("key-bob", f"GET /conversations/{OLD_CHAT}")["messages"]) == 2

    get("key-ada", f"DELETE /conversations/{DOOMED_CHAT}")
    assert ask("key-bob", "POST /conversations", id=DOOMED_CHAT).status_code == 404
    with contextlib.closing(sqlite3.connect(folder / FILE_NAME)) as connection:
        assert connection.execute("PRAGMA user_version").fetchone() == (len(MIGRATIONS),)
        assert not connection.execute("SELECT * FROM records WHERE parent = ?", [DOOMED_CHAT]).fetchall()
        assert not connection.execute("PRAGMA foreign_key_check").fetchall()
