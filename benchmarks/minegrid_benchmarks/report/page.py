"""Renders the report as one self-contained HTML file."""

import base64
import hashlib
import json
import re
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from minegrid_benchmarks.analysis.statistics import compare_pairs
from minegrid_benchmarks.report import algorithms, formatting, notes, pictures, sections

_MEDIA_TYPES = {"png": "image/png", "svg": "image/svg+xml", "pdf": "application/pdf"}


def render_page(**context: Any) -> str:
    """Render report.html.jinja, whose first comment lists the variables of `context`."""
    template, stylesheet, script = (
        Path(__file__).with_name(name).read_text("utf-8")
        for name in ("report.html.jinja", "report.css", "report.js")
    )
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template_functions: list[Any] = [
        *(_encode_data_url, _inline_svg, _format_settings),
        *(formatting.format_value, formatting.join_words, algorithms.describe_algorithm),
        *(compare_pairs, notes.count_machines, sections.build_seed_rows, pictures.GridImages),
    ]
    environment.globals |= {
        function.__name__.lstrip("_"): function for function in template_functions
    }
    return environment.from_string(template).render(
        **context,
        foreground=algorithms.THEME["foreground"],
        stylesheet=Markup(stylesheet),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _encode_data_url(content: bytes | str, extension: str = "") -> str:
    content_bytes = content.encode() if isinstance(content, str) else content
    media_type = _MEDIA_TYPES.get(extension, "application/octet-stream")
    return f"data:{media_type};base64,{base64.b64encode(content_bytes).decode()}"


def _inline_svg(svg: bytes) -> Markup:
    """Make a chart follow the page's theme. Only tags change; matplotlib has escaped the text."""

    def rewrite_tag(match: re.Match[str]) -> str:
        tag = match[0].replace('<g id="', '<g class="')  # group ids repeat across charts
        for name, colour in algorithms.THEME.items():
            tag = tag.replace(colour, f"var(--{name})")
        return " ".join(tag.split())

    markup = svg.decode()
    markup = re.sub("<metadata>.*?</metadata>", "", markup[markup.index("<svg") :], flags=re.S)
    return Markup(re.sub("<[^>]*>", rewrite_tag, markup))


def _format_settings(settings: dict[str, object]) -> str:
    return ", ".join(f"{key}={json.dumps(settings[key], ensure_ascii=False)}" for key in settings)
