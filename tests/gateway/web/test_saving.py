"""What the chat page saves when tabs disagree, requests fail, or it is left."""

import signal

import pytest

from tests.gateway.harness import running_gateway, says, wait_until
from tests.gateway.web.actions import (
    BREAK_SAVES,
    address_of,
    await_stored,
    button,
    expect,
    expect_messages,
    send,
    stored,
)

pytestmark = pytest.mark.slow

MEND_SAVES = "() => { window.fetch = realFetch; document.dispatchEvent(new Event('visibilitychange')); }"
# The page catches up. This resolves once the server has answered for `path`, which the page hears at `release()`.
HOLD_ANSWER = """(path) => new Promise((onHeld) => {
    const real = fetch;
    window.fetch = async (address, options) => {
        const answer = await real(address, options);
        if (address.endsWith(path) && !window.release) await new Promise((go) => onHeld(void (window.release = go)));
        return answer;
    };
    document.dispatchEvent(new Event("visibilitychange"));
})"""
# As a proxy answers while the server behind it is down.
LOSE_ROUTES = """() => {
    window.realFetch = fetch;
    window.fetch = async (address, options) =>
        address.includes("conversations") ? new Response("", { status: 404 }) : realFetch(address, options);
}"""


def outbox(page):
    return page.evaluate("Object.keys(localStorage).filter(key => key.includes('outbox'))")


def after_one_turn(visit, gateway):
    page = visit(gateway.port)
    send(page, "a")
    await_stored(page, gateway.http, "a", "Hello")
    page.reload()  # so that the page knows what the server has
    expect_messages(page, "a", "Hello")
    return page


def test_a_stale_browser_adds_a_version_and_drops_nothing(visit, gateway, scheduler):
    first = after_one_turn(visit, gateway)
    second = visit(gateway.port, first.url)
    send(second, "b")
    await_stored(second, gateway.http, "a", "Hello", "b", "Hello")
    send(first, "c")
    await_stored(first, gateway.http, "a", "Hello", "c", "Hello")
    first.reload()
    button(first, "Previous version").click()
    expect_messages(first, "a", "Hello", "b", "Hello")


@pytest.mark.parametrize("arrives", [False, True])
@pytest.mark.parametrize("is_first", [False, True])
def test_a_save_that_fails_is_made_good_once(visit, gateway, scheduler, arrives, is_first):
    """The connection breaks before the server has the request, or after."""
    page = visit(gateway.port) if is_first else after_one_turn(visit, gateway)
    before = () if is_first else ("a", "Hello")
    num_chats = len(gateway.http.get("/conversations").json()["data"])
    page.evaluate(BREAK_SAVES, [arrives, True])
    send(page, "b")
    expect(page.locator(".figures")).to_have_count(2 - is_first)
    expect(page.locator("#alert")).to_contain_text("not saved")
    page.evaluate(MEND_SAVES)
    await_stored(page, gateway.http, *before, "b", "Hello")
    expect(page.locator("#alert")).to_be_hidden()
    send(page, "c")
    await_stored(page, gateway.http, *before, "b", "Hello", "c", "Hello")
    assert len(gateway.http.get("/conversations").json()["data"]) == num_chats + is_first


@pytest.mark.parametrize("arrives", [False, True])
@pytest.mark.parametrize("is_first", [False, True])
def test_a_reload_keeps_a_reply_while_earlier_saves_are_unanswered(visit, gateway, scheduler, arrives, is_first):
    page = visit(gateway.port) if is_first else after_one_turn(visit, gateway)
    expected = (*(() if is_first else ("a", "Hello")), "b", "Half")
    page.evaluate(BREAK_SAVES, [arrives, False])
    scheduler.script = says("Half", finishes=False)
    send(page, "b")
    expect_messages(page, *expected)
    page.reload()
    expect_messages(page, *expected)
    assert (stored(gateway.http, address_of(page)), outbox(page)) == (expected, [])


def test_a_reload_keeps_a_regeneration_too_large_to_send_on_leaving(visit, gateway, scheduler):
    page = after_one_turn(visit, gateway)
    long = "🌍" * 17_000
    scheduler.script = says(long, finishes=False, tokens_per_update=4000)
    button(page, "Regenerate").click()
    expect_messages(page, "a", long)
    page.reload()
    await_stored(page, gateway.http, "a", long)


def test_a_page_that_never_comes_back_saves_as_it_goes(visit, gateway, scheduler):
    page = after_one_turn(visit, gateway)
    page.evaluate(BREAK_SAVES, [True, False])
    scheduler.script = says("Half", finishes=False)
    send(page, "b")
    expect_messages(page, "a", "Hello", "b", "Half")
    page.evaluate("dispatchEvent(new Event('pagehide'))")
    await_stored(page, gateway.http, "a", "Hello", "b", "Half")


@pytest.mark.parametrize("meanwhile", ["deleted", "continued"])
def test_a_late_save_undoes_nothing_that_was_done_elsewhere(visit, gateway, scheduler, meanwhile):
    page = after_one_turn(visit, gateway)
    address = address_of(page)
    page.evaluate(BREAK_SAVES, [False, False])
    scheduler.script = says("Half", finishes=False)
    button(page, "Regenerate").click()
    expect_messages(page, "a", "Half")
    if meanwhile == "deleted":
        gateway.http.delete(address)
    else:
        gateway.http.post(f"{address}/messages", json={"messages": [{"role": "user", "content": "b"}]})
    newest = gateway.http.get("/conversations").json()["data"][:1]
    page.reload()
    if meanwhile == "deleted":
        expect(page.locator("#alert")).to_contain_text("cannot be opened")
        assert gateway.http.get("/conversations").json()["data"][:1] == newest
    else:
        expect_messages(page, "a", "Half")
        button(page, "Previous version").click()
        expect_messages(page, "a", "Hello", "b")
    assert outbox(page) == []


@pytest.mark.parametrize("repeated_by", ["a reload", "a retry"])
def test_a_repeated_first_save_brings_no_deleted_conversation_back(visit, gateway, scheduler, repeated_by):
    page = visit(gateway.port)
    page.evaluate(BREAK_SAVES, [True, True])
    send(page, "Regretted")
    await_stored(page, gateway.http, "Regretted", "Hello")
    gateway.http.delete(address_of(page))
    if repeated_by == "a reload":
        page.reload()
    else:
        page.evaluate(MEND_SAVES)
    expect(page.locator("#alert")).to_contain_text("No conversation found")
    assert "Regretted" not in gateway.http.get("/conversations").text


@pytest.mark.parametrize("is_confirmed", [False, True])
def test_a_deleted_conversation_that_is_continued_is_saved_anew(visit, gateway, scheduler, is_confirmed):
    page = visit(gateway.port)
    if not is_confirmed:
        page.evaluate(BREAK_SAVES, [True, True])
    send(page, "a")
    await_stored(page, gateway.http, "a", "Hello")
    deleted = page.url
    gateway.http.delete(address_of(page))
    page.evaluate("() => { window.fetch = window.realFetch ?? fetch; }")
    send(page, "b")
    expect(page).not_to_have_url(deleted)
    await_stored(page, gateway.http, "a", "Hello", "b", "Hello")


def test_a_proxys_404_is_no_deletion(visit, gateway, scheduler):
    gateway.http.post("/conversations", json={"title": "Listed"})
    page = after_one_turn(visit, gateway)
    expect(page.get_by_role("link", name="Listed")).to_be_visible()  # or the first list could end after the next
    address = address_of(page)
    page.evaluate(LOSE_ROUTES)
    send(page, "b")
    expect(page.locator(".figures")).to_have_count(2)
    page.evaluate("dispatchEvent(new Event('pagehide')); document.dispatchEvent(new Event('visibilitychange'))")
    expect(page.get_by_text("The list cannot be loaded")).to_be_visible()
    assert len(outbox(page)) == 1
    page.reload()
    expect_messages(page, "a", "Hello", "b", "Hello")
    assert address_of(page) == address


def test_a_late_list_brings_no_deleted_conversation_back(visit, gateway):
    gateway.http.post("/conversations", json={"title": "Unwanted"})
    page = visit(gateway.port)
    expect(page.get_by_role("link", name="Unwanted")).to_be_visible()
    gateway.http.post("/conversations", json={"title": "Newcomer"})
    page.evaluate(HOLD_ANSWER, "/conversations")
    button(page, "Delete Unwanted").press("Enter")
    button(page, "Delete").click()
    expect(page.get_by_role("link", name="Unwanted")).to_have_count(0)
    page.evaluate("release()")
    expect(page.get_by_role("link", name="Newcomer")).to_be_visible()
    assert page.get_by_role("link", name="Unwanted").count() == 0


def test_a_late_answer_brings_no_old_title_back(visit, gateway):
    chat_id = gateway.http.post("/conversations", json={"title": "Before"}).json()["id"]
    page = visit(gateway.port, f"/web/#{chat_id}")
    expect(page).to_have_title("Before · ktserve")
    gateway.http.post(f"/conversations/{chat_id}/messages", json={"messages": [{"role": "user", "content": "a"}]})
    page.evaluate(HOLD_ANSWER, f"{chat_id}/tree")
    button(page, "Rename Before").press("Enter")
    page.get_by_label("Title").fill("After")
    page.keyboard.press("Enter")
    expect(page).to_have_title("After · ktserve")
    page.evaluate("release()")
    expect_messages(page, "a")
    assert page.title() == "After · ktserve"


def test_a_save_waits_for_a_key_of_the_name_that_it_was_made_under(visit, thinking_model, tmp_path):
    def enter(key):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")

    def replace_keys(text):
        num_reloads = gateway.log_path.read_text().count("reloaded")
        keys.write_text(text)
        gateway.process.send_signal(signal.SIGHUP)
        wait_until(lambda: gateway.log_path.read_text().count("reloaded") > num_reloads)
        page.evaluate("() => document.dispatchEvent(new Event('visibilitychange'))")

    def titles(key):
        return [chat["title"] for chat in gateway.http.get("/conversations", headers={"x-api-key": key}).json()["data"]]

    (keys := tmp_path / "keys").write_text("key-1 # ada")
    with running_gateway(thinking_model, web=True, api_key_file=keys, state_dir=tmp_path) as gateway:
        with gateway.scheduled():
            page = visit(gateway.port)
            with page.expect_response(lambda response: response.url.endswith("/conversations") and response.ok):
                enter("key-1")
            page.evaluate(BREAK_SAVES, [False, False])
            send(page, "private")
            expect_messages(page, "private", "Hello")

        replace_keys("key-2 # ada")
        with page.expect_response(lambda response: response.url.endswith("/conversations") and response.ok):
            enter("key-2")
        expect_messages(page, "private", "Hello")

        replace_keys("key-3 # bob")
        with page.expect_response(lambda response: response.url.endswith("/conversations") and response.ok):
            enter("key-3")
        expect_messages(page)
        assert outbox(page) and titles("key-3") == []

        replace_keys("key-4 # ada")
        enter("key-4")
        wait_until(lambda: titles("key-4") == ["private"])
