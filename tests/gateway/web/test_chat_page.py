"""The chat, in Chromium, against a real gateway and store."""

import re

import pytest

from ktcore.messages import RequestUpdate
from tests.gateway.dialects.agent import prompt_of
from tests.gateway.harness import running_gateway, says, stays_silent, wait_until
from tests.gateway.web.actions import another_tab, await_stored, box, button, expect, expect_messages, send

pytestmark = pytest.mark.slow


def test_a_conversation_by_keyboard_survives_a_reload(visit, gateway, scheduler):
    page = visit(gateway.port, "/web/index.html#/chat", permissions=["clipboard-read", "clipboard-write"])
    scheduler.script = says("<think>Let me *see*.</think>Use:\n```py\nx = 1\n```")
    expect(page.get_by_label("Message", exact=True)).to_be_focused()
    page.keyboard.type("one")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("two\n")
    submit = scheduler.next_submit()
    assert prompt_of(submit) == "|user:one\ntwo;|assistant:"
    await_stored(page, gateway.http, "one\ntwo", "Use:\n```py\nx = 1\n```")
    for _ in range(2):
        cached = f"{len(submit.prompt) // 2} of {len(submit.prompt)} prompt tokens cached"
        expect(page.locator(".figures")).to_contain_text(cached)
        expect(page.get_by_text("Let me see.")).to_be_hidden()
        page.get_by_text("Reasoning").press("Enter")
        expect(page.get_by_text("Let me see.")).to_be_visible()
        page.reload()
    button(page, "Copy code").click()
    wait_until(lambda: page.evaluate("navigator.clipboard.readText()") == "x = 1")

    button(page, "Rename one two").press("Enter")
    page.get_by_label("Title").fill("<b>Mine</b>")
    page.keyboard.press("Enter")
    expect(page).to_have_title("<b>Mine</b> · ktserve")
    page.get_by_role("link", name="New chat").click()
    expect_messages(page)
    page.get_by_role("link", name="<b>Mine</b>").click()
    expect(page.locator("article")).to_have_count(2)
    button(page, "Delete <b>Mine</b>").click()
    button(page, "Delete").click()
    expect_messages(page)
    assert "Mine" not in gateway.http.get("/conversations").text


def test_stop_regenerate_edit_and_failures(visit, gateway, scheduler):
    page = visit(gateway.port)
    scheduler.script = says("Once", finishes=False)
    send(page, "story")
    expect_messages(page, "story", "Once")
    button(page, "Stop").click()
    scheduler.await_cancel(scheduler.next_submit())
    expect(page.locator(".figures")).to_contain_text("stopped")
    await_stored(page, gateway.http, "story", "Once")

    scheduler.script = stays_silent
    button(page, "Regenerate").click()
    silent = scheduler.next_submit()
    page.keyboard.press("Escape")
    scheduler.await_cancel(silent)
    expect_messages(page, "story", "Once")  # a regeneration that gave nothing has cost nothing

    scheduler.script = lambda submit: [RequestUpdate(submit.request_id, [], 0, finish_reason="error", error="boom")]
    button(page, "Regenerate").click()
    expect(page.get_by_role("alert")).to_contain_text("boom")
    scheduler.reset()
    button(page, "Try again").click()
    assert prompt_of(scheduler.next_submit()) == "|user:story;|assistant:"
    await_stored(page, gateway.http, "story", "Hello")

    send(page, "forbidden")
    expect(page.get_by_role("alert")).to_contain_text("Not that word")
    expect(box(page)).to_have_value("forbidden")
    scheduler.script = says("Half", finishes=False)
    send(page, "allowed")
    assert prompt_of(scheduler.next_submit()) == "|user:story;|assistant:Hello;|user:allowed;|assistant:"
    expect_messages(page, "story", "Hello", "allowed", "Half")
    page.reload()  # in mid-reply
    expect_messages(page, "story", "Hello", "allowed", "Half")
    await_stored(page, gateway.http, "story", "Hello", "allowed", "Half")


def test_a_conversation_that_was_deleted_elsewhere_leaves_the_list(visit, gateway):
    chat = gateway.http.post("/conversations", json={"title": "Doomed"}).json()
    link = visit(gateway.port).get_by_role("link", name="Doomed")
    expect(link).to_be_visible()
    gateway.http.delete(f"/conversations/{chat['id']}")
    link.click()
    expect(link).to_have_count(0)


def test_hostile_text_stays_text(visit, gateway, scheduler):
    other = "http://127.0.0.1:1"  # another origin, on a port that browsers refuse
    literal = [
        "<script>document.title = 'owned'</script>",
        "<img src=x onerror=\"document.title = 'owned'\"> <style>*{display:none}</style> <iframe></iframe>",
        "[a](javascript:alert(1)) [b](JaVaScRiPt:alert(1)) [c](data:text/html,x) [d](/metrics) [e](//x/y)",
    ]
    links = f'![secret]({other}/leak.png) [fine]({other}/"onclick="x)'
    scheduler.script = says("\n\n".join([*literal, links, '```"><img>\n</code><img src=x>\n```']), tokens_per_update=5)
    page = visit(gateway.port)
    send(page, literal[1])
    expect(page.locator(".figures")).to_be_visible()
    expect(page.locator(".unrendered")).to_have_count(0)
    assert page.locator(".markdown p").all_inner_texts() == [*literal, "Image: secret fine"]
    assert page.locator("#thread, #chats").locator("script, img, style, iframe, [onclick]").count() == 0
    found = page.locator("#thread a").evaluate_all("links => links.map(a => [a.href, a.rel, a.target])")
    safely = ["noopener noreferrer nofollow", "_blank"]
    assert found == [[f"{other}/leak.png", *safely], [f"{other}/%22onclick=%22x", *safely]]


def test_a_key_settings_and_no_store(visit, thinking_model, tmp_path):
    with running_gateway(thinking_model, web=True, api_key="sésame", store=False, state_dir=tmp_path) as gateway:
        gateway.await_health(503)
        page = visit(gateway.port)
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_text("did not accept that key")).to_be_visible()
        page.get_by_label("API key").fill(" sésame ")
        page.keyboard.press("Enter")
        expect(page.get_by_text("only until this page is reloaded")).to_be_visible()
        expect(page.get_by_text("it is still loading")).to_be_visible()

        button(page, "Settings").click()
        page.get_by_label("System prompt").fill("Be brief")
        page.get_by_label("Temperature").fill("0")
        page.get_by_label("Most tokens").fill("2")
        page.get_by_label("Theme").select_option("dark")
        button(page, "Save").click()
        with gateway.scheduled() as scheduler:
            send(page, "hi")
            submit = scheduler.next_submit()
            assert (prompt_of(submit), submit.sampling.temperature) == ("|system:Be brief;|user:hi;|assistant:", 0)
            expect(page.locator(".figures")).to_contain_text("cut off at the token limit")
            page.get_by_role("link", name="New chat").click()
            expect_messages(page)
            page.get_by_role("link", name="hi", exact=True).click()
            expect_messages(page, "hi", "He")
            expect(page.locator("#alert")).to_be_hidden()
            page.reload()
            expect(page.get_by_role("status")).to_have_text("Serving")  # with the key that the tab has kept
        expect_messages(page)
        expect(page.locator("html")).to_have_css("color-scheme", "dark")
        assert "sésame" not in page.evaluate("JSON.stringify(localStorage)") and not list(tmp_path.iterdir())

        other = another_tab(page)
        other.get_by_label("API key").fill("sésame")
        other.keyboard.press("Enter")
        button(other, "Settings").click()
        button(other, "Forget the key").click()
        for tab in (other, page):
            expect(tab.get_by_text("This server needs a key")).to_be_visible()
            assert "sésame" not in tab.evaluate("JSON.stringify([localStorage, sessionStorage])")


def test_settings_hold_for_a_message_sent_before_the_next_frame(visit, gateway, scheduler):
    """A dialog's close event waits for a frame, which a busy browser puts off."""
    page = visit(gateway.port)
    page.get_by_label("Message", exact=True).fill("hi")
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief")
    button(page, "Save").evaluate("""async (save) => {
        save.click();
        for (let turn = 0; turn < 10; turn++) await null;
        document.getElementById("send").click();
    }""")
    assert prompt_of(scheduler.next_submit()) == "|system:Be brief;|user:hi;|assistant:"
    await_stored(page, gateway.http, "hi", "Hello")


def test_a_phone_has_a_drawer_and_nothing_wider_than_its_screen(visit, gateway, scheduler):
    page = visit(gateway.port, viewport={"width": 360, "height": 700}, is_mobile=True, has_touch=True)
    scheduler.script = says(f"{'w' * 200}\n```\n{'c' * 200}\n```\n|{'t' * 200}|\n|-|", tokens_per_update=50)
    send(page, "x" * 100)
    expect(page.get_by_label("Message", exact=True)).to_have_value("x" * 100 + "\n")  # its Enter is a new line
    button(page, "Send").tap()
    expect(page.locator(".figures")).to_be_visible()
    expect(page.locator("#thread table")).to_be_visible()
    expect(page.get_by_role("link", name="Live view")).to_be_hidden()
    is_too_wide = "nodes => nodes.some(node => node.scrollWidth > 360)"
    assert not page.locator("html, .scroller").evaluate_all(is_too_wide)
    assert not re.search(r"- (button|link|textbox|img)(:|$)", page.locator("body").aria_snapshot(), re.MULTILINE)
    button(page, "Menu").tap()
    page.get_by_role("link", name="Live view").tap()
    expect(page.get_by_text("tokens made")).to_be_visible()
    assert not page.locator("html, .scroller").evaluate_all(is_too_wide)
