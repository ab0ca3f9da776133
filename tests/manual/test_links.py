import re

import pytest

from tests.manual.pages import FENCE, ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")])


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def links(page):
    """Each local link's file and anchor."""
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path), f"{path.name}#{anchor}"


def test_every_page_is_linked_from_another():
    linked = {path for page in PAGES for path, _ in links(page) if path != page}
    assert set(PAGES) - linked <= {ROOT / "README.md"}
