"""How a reply is drawn, in Chromium."""

import pytest

from tests.gateway.harness import says, wait_until
from tests.gateway.web.actions import button, expect, send
from tests.gateway.web.markdown_samples import COMMON, FORMULAS

pytestmark = pytest.mark.slow

# A stream of its own in the thread, which `grow` feeds
START = """async () => {
    const { MarkdownStream } = await import("./js/markdown/stream.js");
    const { following } = await import("./js/dom.js");
    const stream = new MarkdownStream();
    document.getElementById("thread").replaceChildren(stream.node);
    let source = "";
    window.grow = (text) => following(stream.node.closest(".scroller"), () => stream.show((source += text)));
}"""


def grow(page, text):
    page.evaluate("text => grow(text)", text)
    expect(page.locator(".unrendered")).to_have_count(0)


def test_formulas_tables_and_tasks(visit, gateway, scheduler):
    prose = "Edit __init__.py for $5 and $10, in $HOME or $PATH"
    table = "| Type | Norm |\n|-|-|\n| `int \\| None` | `a | b` |"
    wide = r"$$\begin{aligned}a &= " + "x + " * 60 + r"y\end{aligned}$$"
    scheduler.script = says("\n\n".join([*FORMULAS, wide, prose, table, "- [x] tea\n- [ ] milk"]), tokens_per_update=20)
    page = visit(gateway.port, viewport={"width": 360, "height": 700})
    send(page, "go")
    expect(page.locator(".markdown li")).to_have_text(["tea", "milk"])
    expect(page.get_by_role("checkbox", name="Done")).to_be_checked()
    expect(page.get_by_role("checkbox", name="To do")).not_to_be_checked()
    expect(page.get_by_role("cell")).to_have_text(["int | None", "a | b"])
    expect(page.get_by_text(prose, exact=True)).to_be_visible()
    is_stacked = """fractions => fractions.map(({ children: [above, below] }) =>
        above.getBoundingClientRect().bottom < below.getBoundingClientRect().top)"""
    assert page.locator("mfrac").evaluate_all(is_stacked) == [True] * len(FORMULAS)
    assert page.locator("mtd").first.evaluate("cell => cell.style.textAlign") == "right"
    assert page.locator("#thread-scroller").evaluate("node => node.scrollWidth <= node.clientWidth")


def test_a_finished_code_block_is_copied_while_the_reply_grows(visit, gateway):
    page = visit(gateway.port, permissions=["clipboard-read", "clipboard-write"])
    expect(page.get_by_role("status")).to_have_text("Serving")  # or the header could move the button after the hover
    page.evaluate(START)
    grow(page, "1. Run:\n   ```py\n   x = ")
    grow(page, "1\n   ```\n2. Then")  # the list, and so the block that holds the code, is still open
    button(page, "Copy code").hover()
    page.mouse.down()
    grow(page, " wait" + "\n3. and scroll" * 40)
    page.mouse.up()
    wait_until(lambda: page.evaluate("navigator.clipboard.readText()") == "x = 1")
    expect(page.get_by_role("listitem").filter(has_text="and scroll").last).to_be_in_viewport()


def test_a_reply_is_the_same_however_it_arrives_and_settled_blocks_are_sent_once(visit, gateway):
    page, source, sent = visit(gateway.port), "\n\n".join(COMMON), []
    page.on(
        "request", lambda request: request.url.endswith("/markdown") and sent.extend(request.post_data_json["texts"])
    )
    page.evaluate(START)
    for start in range(0, len(source), 83):
        grow(page, source[start : start + 83])
    assert max(map(len, sent)) < len(source) / 3
    in_pieces = page.locator("#thread").inner_html()
    page.evaluate(START)
    grow(page, source)
    assert page.locator("#thread").inner_html() == in_pieces


def test_text_is_shown_while_the_server_cannot_be_reached(visit, gateway):
    page = visit(gateway.port)
    page.evaluate(START)
    grow(page, "**One** two")
    page.route("**/markdown", lambda route: route.abort())
    with page.expect_event("requestfailed"):
        page.evaluate("grow(' three\\n\\n**four**')")
    expect(page.locator(".markdown > *")).to_have_text(["One two three", "**four**"])
    expect(page.get_by_text("**four**")).to_have_css("opacity", "1")
    page.unroute("**/markdown")
    expect(page.locator(".markdown strong")).to_have_text(["One", "four"])
