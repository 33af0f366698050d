"""Adapts autodoc's output: omits redundant entries, and annotates and indexes parameters."""

import re
from typing import Any

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx


def skip_member(app: Sphinx, kind: str, name: str, member: Any, *_: Any) -> bool | None:
    """Skip a named tuple's fields, which its class docstring describes."""
    return (member.__doc__ or "").startswith("Alias for field number") or None


def hide_signature(
    app: Sphinx, kind: str, name: str, member: Any, *_: Any
) -> tuple[str, str] | None:
    """Hide the constructor of a class with no `:param`: a result type, or one that inherits it."""
    return ("", "") if kind == "class" and ":param" not in (member.__doc__ or "") else None


def annotate_parameters(app: Sphinx, doctree: nodes.document) -> None:
    for description in doctree.findall(addnodes.desc):
        signature, content_node = description[0], description[-1]
        if description["domain"] != "py" or not signature["ids"]:
            continue
        parameters = (node.astext() for node in signature.findall(addnodes.desc_parameter))
        defaults = dict(parameter.split("=", 1) for parameter in parameters if "=" in parameter)
        for field_list in (child for child in content_node if isinstance(child, nodes.field_list)):
            for name_node in field_list.findall(addnodes.literal_strong):
                name, paragraph = name_node.astext(), name_node.parent
                anchor = f"{signature['ids'][0]}.{name}"
                paragraph["ids"].append(anchor)
                app.env.domains.standard_domain.note_object("parameter", anchor, anchor)
                if name in defaults and not re.search(r"\bdefault\b", paragraph.astext(), re.I):
                    default_node = nodes.literal(text=defaults[name])
                    paragraph[1:1] = [nodes.Text(" (default "), default_node, nodes.Text(")")]


def setup(app: Sphinx) -> None:
    app.add_crossref_type("parameter", "parameter")
    app.connect("autodoc-skip-member", skip_member)
    app.connect("autodoc-process-signature", hide_signature)
    app.connect("doctree-read", annotate_parameters)
