"""The docs name files and functions, and a reader who looks for them must find them."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
PATH = r"(?:benchmarks|cpp_ext|deploy|engine|gateway|ktcore|ktserve|kvpool|scheduler|tests)/[\w./-]*"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_path_that_a_page_names_exists(page):
    assert [path for path in re.findall(f"`({PATH})`", page.read_text()) if not (ROOT / path).exists()] == []


def test_the_map_of_a_request_names_what_each_file_defines():
    named = re.findall(rf"`([\w.]+)`\s+\(`({PATH}\.(?:py|h))`\)", (ROOT / "docs/architecture.md").read_text())
    assert len(named) > 15
    for name, path in named:
        for part in name.split("."):
            assert re.search(rf"(class|def) {part}\b", (ROOT / path).read_text()), f"{path} has no {name}"
