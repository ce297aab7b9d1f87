"""Every link between the pages of the manual leads to a file and a heading that exist."""

import re
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.support.system import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def render(page):
    return MarkdownIt().enable("table").render(page.read_text())


def anchors(page):
    """Return the anchors that GitHub makes from the page's headings."""
    headings = re.findall(r"<h\d>(.*?)</h\d>", render(page))
    plain = (re.sub(r"<.*?>|&\w+;|[^\w -]", "", heading) for heading in headings)
    return {heading.lower().replace(" ", "-") for heading in plain}


def is_broken(link, page):
    url = urlsplit(link)
    if url.scheme:
        return False
    target = page.parent / unquote(url.path) if url.path else page
    return not target.exists() or (url.fragment and url.fragment not in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_no_link_is_broken(page):
    links = re.findall(r'<(?:a href|img src)="(.*?)"', render(page))
    assert [link for link in links if is_broken(link, page)] == []


def test_the_code_names_only_pages_that_exist():
    folders = (ROOT / name for name in ("orchestrator", "scripts", "topologies", "templates"))
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    texts = (path.read_text() for path in files if path.suffix in ("", ".py", ".yaml", ".j2"))
    named = {page for text in texts for page in re.findall(r"(?<![\w/])docs/[\w/-]+\.md", text)}
    assert [page for page in sorted(named) if not (ROOT / page).exists()] == []
