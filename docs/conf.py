"""Sphinx configuration for `make docs`. The site builds and works offline."""

import sys
from importlib import metadata
from pathlib import Path

EXTENSIONS_DIRECTORY = Path(__file__).parent / "_site"
sys.path.insert(0, str(EXTENSIONS_DIRECTORY))

project = "gym-minegrid"
release = metadata.version(project)
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.viewcode",
    "api_reference",
    "command_reference",
    "formulas",
    "repository_links",
]
exclude_patterns = ["_site"]

# The pages use GitHub Flavored Markdown: $inline$ formulas, ```math blocks and #heading links.
myst_enable_extensions = ["dollarmath"]
myst_dmath_allow_space = False
myst_fence_as_directive = ["math"]
myst_heading_anchors = 3
smartquotes_action = "D"  # convert dashes only, since quotes in docstrings are Python syntax

# Render `name` in a docstring as code, cross-referenced if the API reference defines it.
default_role = "py:obj"
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
autodoc_typehints = "none"
add_module_names = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = project
pygments_dark_style = "github-dark"
html_math_renderer = "mathml"
html_static_path = ["_site/style.css", "_site/site.js"]
html_js_files = ["site.js"]
html_search_scorer = str(EXTENSIONS_DIRECTORY / "search_scorer.js")
html_css_files = ["style.css"]
html_copy_source = False
html_show_copyright = False
