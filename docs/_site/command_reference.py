"""The `command-reference` directive: a section for each command, generated from its `--help`."""

import inspect
import re

import typer
from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective
from typer.core import TyperCommand

from minegrid_cli.main import app as cli


class CommandReference(SphinxDirective):
    def run(self) -> list[nodes.Node]:
        return list(map(self.build_section, typer.main.get_command(cli).commands.values()))

    def build_section(self, command: TyperCommand) -> nodes.section:
        context, title = typer.Context(command), f"minegrid {command.name}"
        section = nodes.section("", nodes.title(text=title), ids=[command.name])
        usage = " ".join([title, *command.collect_usage_pieces(context)])
        section += nodes.literal_block(usage, usage, language="text")
        for paragraph in inspect.cleandoc(command.help).split("\n\n"):
            if paragraph.startswith("\b"):  # Click's marker for preformatted text
                code = paragraph.strip("\b\n")
                section += nodes.literal_block(code, code, language="text")
            else:
                section += build_paragraph(paragraph)
        options = nodes.definition_list()
        for parameter in command.params:
            if help_record := parameter.get_help_record(context):
                syntax, help_text = help_record
                anchor = f"{command.name}-{parameter.opts[0].lstrip('-')}"
                term = nodes.term("", "", nodes.literal(text=syntax), ids=[anchor])
                definition = nodes.definition("", build_paragraph(help_text))
                options += nodes.definition_list_item("", term, definition)
        section += options
        return section


def build_paragraph(help_text: str) -> nodes.paragraph:
    """Format `quoted text` and --options as code."""
    paragraph = nodes.paragraph()
    for index, text in enumerate(re.split(r"(`[^`]+`|--[\w-]*)", help_text)):
        paragraph += nodes.literal(text=text.strip("`")) if index % 2 else nodes.Text(text)
    return paragraph


def setup(app: Sphinx) -> None:
    app.add_directive("command-reference", CommandReference)
