"""What a test does and sees on the chat page."""

import re

import pytest

from tests.gateway.harness import wait_until

expect = pytest.importorskip("playwright.sync_api").expect

# The page hears of no save until it is mended or left. Each arrives or not, and fails or stays unanswered.
BREAK_SAVES = """([arrives, fails]) => {
    const real = (window.realFetch = fetch);
    window.fetch = async (address, options) => {
        if (options.method !== "POST" || !address.includes("conversations")) return real(address, options);
        if (arrives) await real(address, options);
        if (fails) throw new TypeError("Failed to fetch");
        return new Promise(() => {});
    };
}"""


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def box(page):
    return page.get_by_role("textbox", name="Message", exact=True)


def another_tab(page, address="/"):
    """It shares the browser's storage with `page`."""
    tab = page.context.new_page()
    tab.goto(address)
    return tab


def send(page, text):
    box(page).fill(text)
    page.keyboard.press("Enter")


def expect_messages(page, *texts):
    expect(page.locator("article > .bubble, article > .markdown")).to_have_text(list(texts))


def address_of(page):
    page.wait_for_url(re.compile("#chat_"))
    return f"/conversations/{page.url.partition('#')[2]}"


def stored(http, address):
    return tuple(message["content"] for message in http.get(address).json().get("messages", []))


def await_stored(page, http, *texts):
    address = address_of(page)
    wait_until(lambda: stored(http, address) == texts)
