"""The page on a server with several models."""

import contextlib

import pytest

from tests.gateway.harness import ScriptedScheduler, running_gateway, says, wait_until
from tests.gateway.web.actions import expect, expect_messages, send

pytestmark = pytest.mark.slow


def test_the_chosen_model_answers_and_is_remembered_while_the_server_has_it(thinking_model, tmp_path, visit):
    (tmp_path / "settings").write_text("".join(f"[{name}]\nKT_MODEL={thinking_model}\n" for name in ("big", "small")))
    options = {"settings_file": tmp_path / "settings", "web": True, "state_dir": tmp_path}
    with running_gateway("", **options) as gateway, contextlib.ExitStack() as stack:
        wait_until(gateway.health)
        for name in ("big", "small"):
            socket = gateway.scheduler_socket.parent / name / "scheduler.sock"
            stack.enter_context(contextlib.closing(ScriptedScheduler(socket))).script = says(f"I am {name}")
        gateway.await_health(200)
        page = visit(gateway.port)
        choice = page.get_by_role("combobox", name="Model")
        send(page, "Who?")
        expect_messages(page, "Who?", "I am big")
        choice.select_option("small")
        send(page, "And now?")
        expect_messages(page, "Who?", "I am big", "And now?", "I am small")
        page.reload()
        expect(choice).to_have_value("small")
        page.evaluate("""localStorage.setItem("ktserve.preferences.v1", '{"model": "retired"}')""")
        page.reload()
        expect(choice).to_have_value("big")
