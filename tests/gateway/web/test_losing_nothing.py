"""Versions, refused messages, drafts, other tabs and search, in Chromium."""

import json
import re
import secrets

import pytest

from ktcore.messages import RequestUpdate
from tests.gateway.dialects.agent import prompt_of
from tests.gateway.harness import says
from tests.gateway.web.actions import (
    address_of,
    another_tab,
    await_stored,
    box,
    button,
    expect,
    expect_messages,
    send,
)

pytestmark = pytest.mark.slow

# The next reply's connection breaks after its first word.
DROP_CONNECTION = """() => {
    const real = fetch;
    window.fetch = async (address, options) => {
        if (!address.includes("chat/completions")) return real(address, options);
        window.fetch = real;
        return new Response('data: {"choices": [{"delta": {"content": "Frag"}}]}\\n\\n');
    };
}"""


def fails(submit):
    return [RequestUpdate(submit.request_id, [], 0, finish_reason="error", error="boom")]


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def visit_chat(visit, gateway, *texts, **fields):
    chat = gateway.http.post("/conversations", json={"messages": turns(*texts), **fields}).json()
    page = visit(gateway.port, f"/web/#{chat['id']}")
    expect_messages(page, *texts)
    return page


def test_a_failed_edit_or_regeneration_hides_nothing_and_each_version_can_be_reached(visit, gateway, scheduler):
    old = ("a", "A", "b", "B")
    page = visit_chat(visit, gateway, *old)
    scheduler.script = fails
    button(page, "Edit").first.click()
    page.get_by_label("Edited message").fill("c")
    page.reload()  # an edit is a draft too
    button(page, "Send the edit").click()
    expect(page.get_by_role("alert")).to_contain_text("boom")
    expect_messages(page, *old)
    await_stored(page, gateway.http, *old)

    scheduler.reset()
    button(page, "Try again").click()
    assert prompt_of(scheduler.next_submit()) == "|user:c;|assistant:"
    await_stored(page, gateway.http, "c", "Hello")
    button(page, "Previous version").click()
    expect_messages(page, *old)
    expect(button(page, "Previous version")).to_be_focused()

    page.evaluate(DROP_CONNECTION)
    button(page, "Regenerate").last.click()
    expect(page.get_by_role("alert")).to_contain_text("connection was lost")
    expect_messages(page, *old)
    page.reload()
    expect_messages(page, *old)
    expect(page.locator(".versions:visible")).to_have_text(["1 / 2", "1 / 2"])
    button(page, "Next version").last.click()
    expect_messages(page, "a", "A", "b", "Frag")
    button(page, "Next version").first.click()
    expect_messages(page, "c", "Hello")


def test_a_message_beyond_the_context_is_given_back_and_blocks_no_other(visit, gateway, scheduler):
    long = "x" * 100_001
    page = visit(gateway.port)
    send(page, long)
    expect(page.get_by_role("alert")).to_contain_text("maximum context length")
    expect(box(page)).to_have_value(long)
    expect_messages(page)
    send(page, "short")
    assert prompt_of(scheduler.next_submit()) == "|user:short;|assistant:"
    await_stored(page, gateway.http, "short", "Hello")
    expect(page).to_have_title("short · ktserve")

    # As an earlier page left such a conversation, or a failure of another kind does.
    gateway.http.post(f"{address_of(page)}/messages", json={"messages": turns(long)})
    page.reload()
    expect(page.get_by_text("This message has no reply")).to_be_visible()
    send(page, "again")
    expect_messages(page, "short", "Hello", "again", "Hello")
    expect(box(page)).to_have_value(long)


def test_each_chat_and_each_tab_has_its_draft_after_a_reload(visit, gateway, scheduler):
    page = visit_chat(visit, gateway, "Drafty", "A")
    box(page).fill("for the old chat")
    page.get_by_role("link", name="New chat").click()
    expect(box(page)).to_have_value("")
    box(page).fill("for a new one")
    other = another_tab(page)
    expect(box(other)).to_have_value("for a new one")
    box(other).fill("from the other tab")
    page.reload()
    expect(box(page)).to_have_value("for a new one")
    box(page).press("Enter")
    await_stored(page, gateway.http, "for a new one", "Hello")
    page.get_by_role("link", name="New chat").click()
    expect_messages(page)
    expect(box(page)).to_have_value("")
    page.get_by_role("link", name="Drafty").click()
    expect(box(page)).to_have_value("for the old chat")


def test_what_is_typed_while_the_server_starts_joins_the_earlier_draft(visit, gateway):
    page = visit(gateway.port)
    box(page).fill("before")
    page.route("**/conversations*", lambda route: route.fulfill(status=503))  # so the draft's owner is not known
    page.reload()
    box(page).fill("meanwhile")
    page.unroute("**/conversations*")
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    expect(box(page)).to_have_value("before\n\nmeanwhile")
    page.reload()
    expect(box(page)).to_have_value("before\n\nmeanwhile")


def test_tabs_share_settings_messages_and_deletions(visit, gateway, scheduler):
    first = visit_chat(visit, gateway, "Shared", "A")
    second = another_tab(first, first.url)
    button(second, "Settings").click()  # and it stays open meanwhile
    button(first, "Settings").click()
    first.get_by_label("System prompt").fill("Be brief")
    button(first, "Save").click()
    second.wait_for_function("() => localStorage.getItem('ktserve.preferences.v1')")
    second.get_by_label("Theme").select_option("dark")
    button(second, "Save").click()
    expect(first.locator("html")).to_have_css("color-scheme", "dark")
    send(second, "b")
    assert prompt_of(scheduler.next_submit()).startswith("|system:Be brief;")
    expect_messages(first, "Shared", "A", "b", "Hello")

    box(second).fill("unsent")
    button(first, "Delete Shared").press("Enter")
    button(first, "Delete").click()
    expect(second.get_by_role("link", name="Shared")).to_have_count(0)
    expect_messages(second)
    expect(box(second)).to_have_value("unsent")


def test_a_double_click_presses_one_button(visit, gateway, scheduler):
    page = visit(gateway.port)
    scheduler.script = says("Going", finishes=False)
    box(page).fill("go")
    button(page, "Send").dblclick()
    expect_messages(page, "go", "Going")
    box(page).fill("not yet")
    button(page, "Stop").dblclick()
    scheduler.await_cancel(scheduler.next_submit())
    await_stored(page, gateway.http, "go", "Going")
    expect(box(page)).to_have_value("not yet")


def test_one_of_many_chats_that_start_alike_is_found(visit, gateway, scheduler):
    start = "Please review the following function and tell me what is wrong with it:"
    for number in range(24):
        body = {"title": f"{start} f{number}", "messages": turns("Q", f"It leaks handle no{number}.")}
        gateway.http.post("/conversations", json=body)
    page = visit(gateway.port, locale="en-GB")
    send(page, f"{start}\n\ndef parse(): ...")
    rows = page.get_by_role("listitem").filter(has_text=start)
    expect(rows).to_have_count(25)
    expect(rows.first.get_by_role("link")).to_have_text(f"{start} def parse(): ...")
    assert rows.get_by_role("link").evaluate_all("links => links.every(a => a.scrollHeight <= a.clientHeight + 1)")
    expect(rows.last.locator("time")).to_have_text(re.compile(r"\d+ \w+, \d+:\d\d"))

    page.get_by_role("searchbox").fill("review F17")
    expect(rows.get_by_role("link")).to_have_text([f"{start} f17"])
    page.get_by_role("searchbox").fill("no13")
    expect(rows).to_contain_text(["It leaks handle no13."])
    rows.click()
    expect_messages(page, "Q", "It leaks handle no13.")
    page.get_by_role("searchbox").fill("")
    expect(rows).to_have_count(25)


def test_what_an_earlier_page_left_in_the_outbox_arrives(visit, gateway):
    chat_id = f"chat_{secrets.token_hex(15)}"
    question, old, new = (
        {"id": f"msg_{index}", "role": role, "content": text}
        for index, (role, text) in enumerate([("user", "a"), ("assistant", "Old"), ("assistant", "New")])
    )
    saves = [
        {"path": "conversations", "body": {"id": chat_id, "title": "a", "messages": [question, old]}},
        {"path": f"conversations/{chat_id}/messages", "body": {"messages": [new], "keep": 1, "replacing": ["msg_1"]}},
    ]
    entries = [{"name": f"ktserve.outbox.v1 / msg_{n}", "value": json.dumps(save)} for n, save in enumerate(saves)]
    state = {"origins": [{"origin": f"http://127.0.0.1:{gateway.port}", "localStorage": entries}]}
    page = visit(gateway.port, f"/web/#{chat_id}", storage_state=state)
    expect_messages(page, "a", "New")
    button(page, "Previous version").click()
    expect_messages(page, "a", "Old")
