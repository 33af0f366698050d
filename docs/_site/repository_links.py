"""Rewrites the manual's links, which are repository paths, for the site.

The README and the changelog become pages, and any other linked text file gets a source page.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from sphinx.application import Sphinx

DOCS = Path(__file__).resolve().parents[1]
ROOT = DOCS.parent
INCLUDED_PAGES = {ROOT / "README.md": "index.md", ROOT / "CHANGELOG.md": "changelog.md"}
LINK_TARGET = re.compile(r"(?<=\]\()[^)#\s:]+(?=[)#])")

linked_files: set[Path] = set()


def rewrite_links(text: str, directory: Path) -> str:
    """Convert links relative to `directory` into links relative to the site's root."""

    def rewrite_target(match: re.Match[str]) -> str:
        path = (directory / match[0]).resolve()
        if path in INCLUDED_PAGES:
            return INCLUDED_PAGES[path]
        if not path.is_file():
            return match[0]  # code that resembles a link, or a broken link that MyST reports
        is_page = path.suffix in (".md", ".rst") and path.is_relative_to(DOCS)
        if is_page or path.suffix in (".png", ".gif", ".svg"):
            return path.relative_to(DOCS, walk_up=True).as_posix()
        linked_files.add(path)
        return f"source:{path.relative_to(ROOT).as_posix()}"

    return LINK_TARGET.sub(rewrite_target, text)


def on_source_read(app: Sphinx, page_name: str, source: list[str]) -> None:
    source[0] = rewrite_links(source[0], DOCS)


def on_include_read(app: Sphinx, path: Path, page_name: str, source: list[str]) -> None:
    source[0] = rewrite_links(source[0], (DOCS / path).parent)


def collect_source_pages(app: Sphinx) -> Iterator[tuple[str, dict[str, str], str]]:
    for path in sorted(linked_files):
        name, language = path.relative_to(ROOT).as_posix(), path.suffix[1:] or "text"
        code = app.builder.highlighter.highlight_block(path.read_text("utf-8"), language)
        yield f"source/{name}", {"title": name, "body": f"<h1>{name}</h1>{code}"}, "page.html"


def setup(app: Sphinx) -> None:
    app.config.myst_url_schemes = {"http": None, "https": None, "source": "source/{{path}}.html"}
    app.connect("source-read", on_source_read)
    app.connect("include-read", on_include_read)
    app.connect("html-collect-pages", collect_source_pages)
