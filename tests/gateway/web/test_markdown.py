"""Markdown to trees, without a browser. markdown-it's own rules are the oracle for what models commonly write."""

import random
import re
from html import escape
from textwrap import indent

import psutil
import pytest
from markdown_it import MarkdownIt

from gateway.web.markdown.formulas import allowed, to_mathml
from gateway.web.markdown.highlight import highlight
from gateway.web.markdown.rendering import render
from gateway.web.renderer import MAX_CHARACTERS, MAX_TEXTS
from tests.gateway.harness import running_gateway, wait_until
from tests.gateway.web.markdown_samples import COMMON, FORMULAS


def markup(node):
    if isinstance(node, str):
        return escape(node, quote=False)
    tag, attributes, children = node
    opening = tag + "".join(f' {name}="{escape(value)}"' for name, value in attributes.items())
    return f"<{opening}>" if tag in ("br", "hr", "input") else f"<{opening}>{''.join(map(markup, children))}</{tag}>"


def text_of(node):
    return node if isinstance(node, str) else "".join(map(text_of, node.children))


def skeleton(html):
    """Without what is a matter of style: attributes but links, wrappers, levels of headings, and tight lists."""
    html = re.sub(r'<span class="muted">.*?</copy-button>|</?span[^>]*>', "", html).replace("</p>\n", "</p>")
    html = re.sub(r"</?(div|p)\b[^>]*>", " ", html).replace("&quot;", '"')
    html = re.sub(r'<(\w+)[^>]*?( (?:href="[^"]*"|start="[2-9]"))[^>]*>|<(\w+)[^>]*>', r"<\1\3\2>", html)
    html = re.sub(r"<(/?)s>", r"<\1del>", re.sub(r"(</?h)\d", r"\1", html))
    return re.sub(r"\s*(</?(?:li|ul|ol|h|hr|br|blockquote|pre|t\w+)\b[^>]*>)\s*|\s+(</code>)", r"\1\2", html).strip()


def drawn(source):
    """What it becomes. Blocks that have settled on the way must be those of the whole."""
    whole, start, settled = render(source)["blocks"], 0, []
    for end in range(len(source) + 1):
        tail = render(source[start:end].rstrip())
        settled += tail["blocks"][: tail["settled_blocks"]]
        start += sum(map(len, source[start:].splitlines(keepends=True)[: tail["settled_lines"]]))
    assert settled + render(source[start:])["blocks"] == whole
    return skeleton("".join(map(markup, whole)))


def test_common_markdown_matches_the_oracle_however_it_arrives():
    oracle = MarkdownIt("commonmark", {"html": False, "breaks": True}).enable(["table", "strikethrough"])
    for source in [*COMMON, "\n\n".join(COMMON)]:
        assert drawn(source) == skeleton(oracle.render(source))


def test_what_has_settled_never_changes():
    pieces = ["\n", "\n", "\n\n", "- ", "1. ", "  ", "> ", "```", "$$", "a", "|a|b|", "|-|-|", "# ", "---", "*", "\\["]
    generator = random.Random(0)
    for _ in range(150):
        drawn("".join(generator.choices(pieces, k=20)))


@pytest.mark.parametrize(
    "source",
    [
        "Edit __init__.py, where __name__ == '__main__' and pkg/__pycache__/ and obj.__dict__",
        "It costs $5 and $10, or $5-$10, or $5/$10, (US$3) or $1,000.00 to $2,000",
        "From 5$ to 10$",
        'Use $HOME and $PATH, $HOME/$USER, ${A}${B}, "$a"/"$b", $1$2, $(pwd):$(id), $@ or $#, $a,$_b and $? or $!',
        "The shell's $$ is its pid, and $ is a prompt, as in $ ls",
        "Cheap ($), dear ($$) or dearest ($$$)",
        "2*x*y and x**2 + y**2",
        "A lone \\( and \\] stay, as does $\\nosuchcommand{a_1}*b*$",
        "[a](javascript:alert(1)) [b](JaVaScRiPt:alert(1)) [c](data:text/html,x) [d](/metrics) <ftp:x> ![e](//x/y)",
        "<script>alert(1)</script> <img src=x onerror=alert(1)> <math><mi>x</mi></math>",
    ],
)
def test_text_that_is_no_markup_stays_as_written(source):
    assert drawn(source) == escape(source, quote=False)


def test_emphasis_next_to_punctuation_and_chinese():
    assert drawn("**注意：**这是**“重点”**吗") == "<strong>注意：</strong>这是<strong>“重点”</strong>吗"
    assert drawn("**__init__.py** and __two words__") == "<strong>__init__.py</strong> and <strong>two words</strong>"


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("`int \\| None`", "<code>int | None</code>"),
        ("`int | None`", "<code>int | None</code>"),
        ("a \\| b", "a | b"),
        ("$a|b$", "<math><mi>a</mi><mo>|</mo><mi>b</mi></math>"),
        ("$\\|$", "<math><mo>‖</mo></math>"),
        ("one<br>two", "one<br>two"),
        ("`", "`"),
        ("$$", "$$"),
    ],
)
@pytest.mark.parametrize("prefix", ["", "> "])
def test_a_cell_holds_what_was_written(cell, expected, prefix):
    table = drawn(indent(f"| {cell} | {cell} |\n|-|-|\n| {cell} | {cell} |", prefix))
    assert re.findall("<t[hd]>(.*?)</t[hd]>", table) == [expected] * 4


def test_cells_beyond_the_last_column_are_not_dropped():
    assert "<td>1</td><td>2 | 3</td>" in drawn("a | b\n--|--\n1 | 2 | 3")


def test_a_task_list_has_boxes():
    [tasks] = render("- [x] done\n- [ ] open\n- [y] neither")["blocks"]
    assert [text_of(item) for item in tasks.children] == ["done", "open", "[y] neither"]
    assert [("<input" in item, "checked" in item) for item in map(markup, tasks.children)] == [
        (True, True),
        (True, False),
        (False, False),
    ]


def test_code_keeps_its_shape_however_a_list_indents_it():
    code = "a:\n  b:\n    c: 1"
    for mark, fence, lines in [("1. ", 3, 0), ("1. ", 2, 2), ("10. ", 3, 3), ("- ", 4, 0), ("", 2, 0), ("", 6, 6)]:
        source = f"{mark}Write:\n{' ' * fence}```\n{indent(code, ' ' * lines)}\n{' ' * fence}```"
        assert f"<code>{code}</code>" in drawn(source)


@pytest.mark.parametrize("language", ["python", "C", "yml", "console", "json", "html", "php", "robotframework", "none"])
def test_colours_change_no_character(language):
    code = "\n\ufeffif x:\t# <b>\n\n  y = 'a' + 1 \n$ ls\n"
    assert text_of(highlight(code, language)) == code


def test_code_is_coloured():
    spans = re.findall(r'class="(\w+)">(.*?)<', markup(highlight("def f(): return 1 # no", "py")))
    assert spans == [("keyword", "def"), ("call", "f"), ("keyword", "return"), ("number", "1"), ("comment", "# no")]


def test_a_link_leads_to_one_place_and_an_image_is_a_link():
    inner = {"![CI](http://a.invalid/)": "Image: CI", "see http://a.invalid/ now": "see http://a.invalid/ now"}
    for source, text in inner.items():
        assert drawn(f"[{source}](http://b.invalid/)") == f'<a href="http://b.invalid/">{text}</a>'
    assert drawn("![x](http://a.invalid/x.png)") == '<a href="http://a.invalid/x.png">Image: x</a>'
    assert drawn("(http://a.invalid/a_b_.)") == '(<a href="http://a.invalid/a_b">http://a.invalid/a_b</a>_.)'


@pytest.mark.parametrize(("source", "is_display"), FORMULAS.items())
def test_each_kind_of_formula_is_drawn(source, is_display):
    assert drawn(f"是{source}.") == "是<math><mfrac><mi>a</mi><mi>b</mi></mfrac></math>."
    assert ('display="block"' in markup(render(source)["blocks"][0])) == is_display


@pytest.mark.parametrize("source", ["the $n$th", "so $x = 1,$ and", "$5 or $2x$", "($a$)", "$ x^2 $", "**$a$**"])
def test_a_formula_is_found_in_its_sentence(source):
    assert drawn(source).count("<math>") == 1


@pytest.mark.parametrize(
    "tex",
    [
        r"$\mathbf{x}_i + x^* = (y)_{a} + (z)^*_{b}$",
        "\\[\n\\begin{pmatrix} a \\\\[2pt] b \\end{pmatrix}\n- \\|c\\|\n+ 5\\%\n\\]",
        "Then: $$\nx\n- y\n> \\{z\\}\n$$",
        r"$$\begin{equation}\begin{split}a &= \sum_{\substack{i\\j}} b\end{split}\tag{2}\end{equation}$$",
    ],
)
def test_markdown_means_nothing_within_a_formula(tex):
    before, _, after = re.split("(<math>.*</math>)", drawn(f"{tex}\n- *next*"))
    assert (before.removeprefix("Then: "), after) == ("", "<ul><li><em>next</em></li></ul>")
    assert "pt" not in text_of(render(tex)["blocks"][0])


def test_the_allow_list_keeps_only_layout():
    given = (
        '<math display="block" id="send" onclick="x"><maction href="javascript:x"><script>a</script></maction>'
        '<mspace width="9999em" height="0.25em"/>'
        '<mi style="color:#FF0000;position:fixed;width:url(x);padding-top: 500px;">&lt;</mi></math>'
    )
    assert markup(allowed(given)) == (
        '<math display="block"><mrow><mrow>a</mrow></mrow><mspace height="0.25em"></mspace>'
        '<mi style="color:#FF0000">&lt;</mi></math>'
    )


@pytest.mark.parametrize(
    "tex", ["x+" * 5000, "{" * 4000 + "x" + "}" * 4000, r"\sqrt{" * 65 + "}" * 65, r"\def\a#1{\a{#1#1}}\a x"], ids=len
)
def test_a_huge_or_deep_formula_is_refused(tex):
    assert to_mathml(tex, is_display=True) is None


def test_runs_of_marks_lose_no_text_and_do_not_nest_without_end():
    units = ["[", "[a](", "*a ", "> ", "- ", "` ``", " ", "|", "_", "http://a.", "~~a ", "$a ", "\\(", "\\[a"]
    for source in [unit * 300 + "END" for unit in units] + ["*a " * 300 + "a* " * 300 + "END"]:
        html = "".join(map(markup, render(source)["blocks"]))
        assert "END" in html and len(re.findall("<(?:blockquote|ul|em)", html)) < 40


def test_the_worker_starts_when_needed_is_replaced_and_ends_with_the_gateway(thinking_model):
    def blocks(*texts):
        answer = gateway.http.post("/markdown", json={"texts": texts}).json()
        return [rendering and rendering["blocks"] for rendering in answer]

    with running_gateway(thinking_model, web=True, store=False) as gateway:
        gateway.await_health(503)
        workers, rule = psutil.Process(gateway.process.pid).children, [["hr", {}, []]]
        assert workers() == []
        assert blocks("---", "x" * (MAX_CHARACTERS + 1), "") == [rule, None, []]
        [first] = workers()
        assert blocks("[" * MAX_CHARACTERS, "---") == [None, rule]  # the first is past the limit on CPU time
        [second] = workers()
        assert second.pid != first.pid
        assert gateway.http.post("/markdown", json={"texts": [""] * (MAX_TEXTS + 1)}).status_code == 400
    wait_until(lambda: not second.is_running() or second.status() == psutil.STATUS_ZOMBIE)
