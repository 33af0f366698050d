"""Typesets formulas at build time, so that pages need no script for them."""

import re

from docutils import nodes
from latex2mathml.converter import convert
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.writers.html5 import HTML5Translator

# Matches a subscript or superscript of a one-letter symbol, as in G_t, s_{t+1} and γ^(k-t).
SCRIPT_PATTERN = re.compile(r"(?<=\b[^\W\d_])([_^](?:\{[^}]+\}|\([^)]+\)|\w(?![a-z_])|(?<=Σ_)\w+))")


def convert_to_mathml(formula: nodes.Element, display: str) -> str:
    log_operator = '<mo lspace="0.17em" rspace="0.17em">log</mo>'  # TeX's operator spacing
    return convert(formula.astext(), display=display).replace("<mi>log</mi>", log_operator)


def visit_inline_math(translator: HTML5Translator, formula: nodes.math) -> None:
    translator.body.append(convert_to_mathml(formula, "inline"))
    raise nodes.SkipNode


def visit_block_math(translator: HTML5Translator, formula: nodes.math_block) -> None:
    translator.body.append(f'<div class="math">{convert_to_mathml(formula, "block")}</div>\n')
    raise nodes.SkipNode


def typeset_docstrings(app: Sphinx, doctree: nodes.document) -> None:
    """Typeset subscripts and superscripts in docstrings, which are plain text for `help()`."""
    for content_node in doctree.findall(addnodes.desc_content):
        for text in list(content_node.findall(nodes.Text)):
            if type(text.parent) not in (nodes.paragraph, nodes.inline):
                continue
            text_nodes = list(map(nodes.Text, SCRIPT_PATTERN.split(text)))
            for index in range(1, len(text_nodes), 2):
                node_class = nodes.subscript if text_nodes[index][0] == "_" else nodes.superscript
                text_nodes[index] = node_class(text=text_nodes[index][1:].strip("{}()"))
            text.parent.replace(text, text_nodes)


def setup(app: Sphinx) -> None:
    app.add_html_math_renderer("mathml", (visit_inline_math, None), (visit_block_math, None))
    app.connect("doctree-read", typeset_docstrings)
