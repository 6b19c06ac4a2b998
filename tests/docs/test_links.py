import re

import pytest

from tests.support.pages import PAGES, ROOT, tokens

PAGE_AT = {path.resolve(): page for page, path in PAGES.items()}


def links(page):
    children = (child for token in tokens(page) for child in token.children or ())
    found = (child.attrs.get("href") or child.attrs.get("src") for child in children)
    return [link for link in found if link and "://" not in link]


def anchors(page):
    """The anchors that GitHub makes of the page's headings."""
    pairs = zip(tokens(page), tokens(page)[1:], strict=False)
    headings = (text.content for mark, text in pairs if mark.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for link in links(page):
        file, _, anchor = link.partition("#")
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), link
        assert not anchor or anchor in anchors(PAGE_AT[target.resolve()]), link


def test_the_readme_leads_to_every_page():
    assert set(PAGES.values()) <= {ROOT / link for link in ["README.md", *links("README")]}
