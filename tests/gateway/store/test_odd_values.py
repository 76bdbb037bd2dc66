"""A fuzzer that works from the API's description never guesses an id, so this puts odd values behind real ones."""

import json

import pytest

from gateway.dialects.assistants.bodies import AssistantBody, NewMessage, NewRun
from gateway.web.chats import MoreMessages
from tests.gateway.store.threads import TOOLS, asked

ODD = [None, 10**30, float("nan"), "", "\0\ud83d", [], [{}], {"type": []}, {"type": "json_object", "schema": {}}]


@pytest.mark.parametrize(
    ("path", "schema"),
    [
        ("/v1/assistants/{assistant_id}", AssistantBody),
        ("/v1/threads/{thread_id}/messages", NewMessage),
        ("/v1/threads/{thread_id}/runs", NewRun),
        ("/conversations/{chat_id}/messages", MoreMessages),
    ],
)
@pytest.mark.slow
def test_no_odd_value_is_a_server_error_then_or_in_the_next_run(http, client, path, schema):
    ids = asked(client, tools=TOOLS) | {"chat_id": http.post("/conversations").json()["id"]}
    sound = ids | {"content": "Hi", "messages": [], "stream": True}
    statuses = set()
    for field in sorted(schema.model_fields.keys() - {"stream"}):
        for value in ODD:
            response = http.post(path.format(**ids), content=json.dumps(sound | {field: value}))
            statuses.add(response.status_code)
            if response.is_success:
                run = http.post(f"/v1/threads/{ids['thread_id']}/runs", json=sound)
                assert run.is_success and "server_error" not in response.text + run.text, (field, value)
    assert {200, 400} <= statuses <= {200, 400, 404, 409}
