"""Builds the manual's site once, and checks its links, API reference, search and mobile layout."""

import ast
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import typer
from playwright.sync_api import sync_playwright

from minegrid_cli.main import app

ROOT = Path(__file__).parent.parent
PACKAGES = [
    "gym_minegrid",
    "agents/minegrid_agents",
    "benchmarks/minegrid_benchmarks",
    "minegrid_cli",
]


class SitePage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self.ids, self.links, self.assets = html, set(), set(), set()
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        for name, value in attributes:
            if name == "id":
                self.ids.add(value)
            elif name in ("href", "src"):
                (self.links if tag == "a" else self.assets).add(value)


def read_pages(directory):
    paths = (path for path in directory.rglob("*.html") if "_static" not in path.parts)
    return {path.relative_to(directory).as_posix(): SitePage(path.read_text()) for path in paths}


def find_broken_links(directory, pages):
    """Return local links that open no page or anchor, and assets that are missing or remote."""
    broken_links = []
    for name, page in pages.items():
        parent = (directory / name).parent
        for link in page.links:
            url = urlsplit(link)
            if url.scheme in ("http", "https"):
                continue
            path = (parent / unquote(url.path)).resolve() if url.path else directory / name
            target = pages.get(path.relative_to(directory, walk_up=True).as_posix())
            # Links to manual pages must target the rendered page, not the source listing.
            is_raw_page = re.search(r"source/docs/.*\.(md|rst)\.html", link)
            if not target or is_raw_page or unquote(url.fragment) not in {"", *target.ids}:
                broken_links.append((name, link))
        for asset in page.assets:
            if not asset.startswith("#") and not (parent / urlsplit(asset).path).is_file():
                broken_links.append((name, asset))
    return sorted(broken_links)


def find_exported_names():
    """Yield the qualified name of each entry of each `__all__`."""
    for package in (ROOT / package for package in PACKAGES):
        for path in package.rglob("*.py"):
            module = ".".join(path.relative_to(package.parent).with_suffix("").parts)
            for exported_names in re.findall(
                r"^__all__ = (\[.*?\])", path.read_text(), re.M | re.S
            ):
                for name in ast.literal_eval(exported_names):
                    yield f"{module.removesuffix('.__init__')}.{name}"


def check_api_reference(pages):
    ids = {*page.ids for name, page in pages.items() if name.startswith("reference/")}
    exported_names = set(find_exported_names())
    assert {"minegrid_benchmarks.compare", "gym_minegrid.exact.solve"} <= exported_names
    # autodoc lists a constant under the module that defines it.
    constants = {anchor.rpartition(".")[2] for anchor in ids if re.search(r"\.[A-Z_]+$", anchor)}
    missing_names = sorted(
        name for name in exported_names - ids if name.rpartition(".")[2] not in constants
    )
    assert not missing_names, " ".join(missing_names)
    text = re.sub("<.*?>", "", pages["reference/agents.html"].html)
    assert "verbose (default 0)" in text
    assert "<sub>t</sub>" in pages["reference/agents.html"].html


def check_command_reference(pages):
    for command in typer.main.get_command(app).commands.values():
        for parameter in command.params:
            anchor = f"{command.name}-{parameter.opts[0].lstrip('-')}"
            assert anchor in pages["reference/cli.html"].ids
            assert parameter.help, anchor


def check_in_browser(directory):
    chromium_path = shutil.which("chromium")
    assert chromium_path, "this test requires chromium on PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium_path)
        page = browser.new_page(offline=True, viewport={"width": 390, "height": 800})
        page.goto(f"{(directory / 'search.html').as_uri()}?q=gae_lambda")
        first_result = page.locator("ul.search a").first.get_attribute("href")
        assert first_result.endswith("#minegrid_agents.REINFORCE.gae_lambda")

        page.goto((directory / "results.html").as_uri())
        table_locator = page.locator(".table-wrapper.overflows").first
        table_locator.evaluate("element => element.scrollTo(1000, 0)")
        assert table_locator.locator("td").first.bounding_box()["x"] >= 0
        assert page.locator("html").evaluate("element => element.scrollWidth") == 390
        page.locator("article img").first.click()
        page.wait_for_url("**/_images/*")
        browser.close()


def test_built_site(tmp_path, subtests):
    """One test with subtests, so that parallel workers do not each build the site."""
    directory = tmp_path.resolve()
    command = [sys.executable, "-m", "sphinx", "--quiet", "--fail-on-warning"]
    build_result = subprocess.run(
        [*command, ROOT / "docs", directory], capture_output=True, text=True
    )
    pages = read_pages(directory)
    with subtests.test("warnings"):
        assert build_result.returncode == 0, build_result.stderr
    with subtests.test("links"):
        assert find_broken_links(directory, pages) == []
    with subtests.test("API reference"):
        check_api_reference(pages)
    with subtests.test("command reference"):
        check_command_reference(pages)
    with subtests.test("browser"):
        check_in_browser(directory)


@pytest.mark.parametrize(
    "link", ["missing.html", "index.html#missing", "exact.rst", "source/docs/exact.rst.html"]
)
def test_broken_links_are_detected(tmp_path, link):
    (tmp_path / "source/docs").mkdir(parents=True)
    for name in ("exact.rst", "source/docs/exact.rst.html"):
        (tmp_path / name).touch()
    (tmp_path / "index.html").write_text(f'<a id="top" href="#top"></a><a href="{link}"></a>')
    assert find_broken_links(tmp_path, read_pages(tmp_path)) == [("index.html", link)]
