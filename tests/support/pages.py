"""The manual's pages, and the samples in them."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
PAGES["benchmarks"] = ROOT / "benchmarks" / "README.md"


class Sample(NamedTuple):
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}.md:{self.line}"


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(PAGES[page].read_text(encoding="utf-8"))


def samples(*languages):
    return [
        Sample(page, token.map[0] + 1, token.info, token.content)
        for page in PAGES
        for token in tokens(page)
        if token.type == "fence" and (token.info in languages or not languages)
    ]


def sample(page, marker):
    """The only sample on the page that holds `marker`."""
    found = [each for each in samples() if each.page == page and marker in each.text]
    assert len(found) == 1, f"{len(found)} samples in {page}.md hold {marker!r}"
    return found[0]
