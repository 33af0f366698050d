"""Renders a report section for the terminal, as Markdown and as LaTeX."""

import re
import textwrap
from itertools import zip_longest

from rich import box
from rich.table import Table
from rich.text import Text

from minegrid_benchmarks.report.sections import ReportSection, TableCell
from minegrid_benchmarks.storage.files import sanitize_file_name

INTERVAL_NOTE = "Brackets give 95% confidence intervals."
# Widths in points: the text block of LaTeX's article class, an 8 pt digit, and the column gap.
TEXT_WIDTH, CHARACTER_WIDTH, COLUMN_GAP = 345, 4.25, 6
_NARROW_GLYPHS = re.compile(r"[][ .,filt-]")  # glyphs of about 2/3 CHARACTER_WIDTH
_EMPTY_CELL = TableCell("")
_LATEX_ESCAPES = str.maketrans(
    {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
    | {character: f"\\{character}" for character in "&%$#_{}"}
)


def build_terminal_table(section: ReportSection) -> Table:
    """Build a table of the main columns, without intervals."""
    headings = section.main_headings
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("Algorithm", overflow="fold")
    for heading in headings:
        table.add_column("\n".join(_wrap_heading(heading)), justify="right")
    for name, row in section.rows.items():
        table.add_row(Text(name), *(row.get(heading, _EMPTY_CELL).text for heading in headings))
    return table


def format_markdown(section: ReportSection) -> str:
    headings = section.headings
    lines = [list(map(_escape_markdown, ["Algorithm", *headings]))]
    lines.append(["---", *["--:"] * len(headings)])
    for name, row in section.rows.items():
        cells = (" ".join(row.get(heading, _EMPTY_CELL)).strip() for heading in headings)
        lines.append([_escape_markdown(name), *cells])
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    title, summary, caption = map(
        _escape_markdown, (section.title, section.summary, _get_caption(section))
    )
    return f"### {title}\n\n{summary}\n\n{table}\n\n{caption}\n"


def format_latex(section: ReportSection) -> str:
    """Format the table at 8 pt, with intervals for the primary metric only.

    Detail columns, and any that exceed TEXT_WIDTH, continue in further tables.
    """
    # Columns are indexed [row][line]. Row 0 is the heading; the others hold an
    # algorithm's value and interval.
    name_column = [["Algorithm"], *(textwrap.wrap(name, 24) for name in section.rows)]
    tables = [[name_column]]
    for heading in [*section.main_headings, *section.detail_headings]:
        cells = [row.get(heading, _EMPTY_CELL) for row in section.rows.values()]
        n_lines = 2 if heading.startswith("Mean ") and any(cell.interval for cell in cells) else 1
        column = [_wrap_heading(heading), *(list(cell[:n_lines]) for cell in cells)]
        is_too_wide = sum(map(_estimate_width, [*tables[-1], column])) > TEXT_WIDTH
        if is_too_wide or heading in section.detail_headings[:1]:
            tables.append([name_column])
        tables[-1].append(column)
    label = f"tab:{sanitize_file_name(section.label)}"
    latex_floats = [
        _format_table_environment(tables[0], f"{section.title}. {_get_caption(section)}", label)
    ]
    for table_number, columns in enumerate(tables[1:], start=2):
        latex_floats.append(
            _format_table_environment(
                columns, f"{section.title}, continued.", f"{label}:{table_number}"
            )
        )
    return "\n".join(latex_floats)


def _format_table_environment(columns: list[list[list[str]]], caption: str, label: str) -> str:
    heading, *body_rows = (
        "\n".join(
            " & ".join(map(_escape_latex, line)) + r" \\"
            for line in zip_longest(*cells, fillvalue="")
        )
        for cells in zip(*columns, strict=True)
    )
    return "\n".join(
        [
            r"\begin{table*}\centering % needs \usepackage{booktabs}",
            rf"\caption{{{_escape_latex(caption)}}}\label{{{label}}}\smallskip",
            rf"\fontsize{{8}}{{9.5}}\selectfont\setlength{{\tabcolsep}}{{{COLUMN_GAP / 2:g}pt}}",
            rf"\begin{{tabular}}{{l{'r' * (len(columns) - 1)}}}",
            f"\\toprule\n{heading}\n\\midrule",
            "\\addlinespace[2pt]\n".join(body_rows),
            "\\bottomrule\n\\end{tabular}\n\\end{table*}\n",
        ]
    )


def _estimate_width(column: list[list[str]]) -> float:
    lengths = (
        len(line) - len(_NARROW_GLYPHS.findall(line)) / 3 for lines in column for line in lines
    )
    return COLUMN_GAP + CHARACTER_WIDTH * max(lengths)


def _wrap_heading(heading: str) -> list[str]:
    return textwrap.wrap(heading, 7, break_long_words=False)


def _get_caption(section: ReportSection) -> str:
    return " ".join([*section.notes, section.definitions, INTERVAL_NOTE])


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_|<>\[\]&$~#]|(?<=\w):(?=/))", r"\\\1", text)


def _escape_latex(text: str) -> str:
    return re.sub(r"(?<![\w-])-(?=\d)", "$-$", text.translate(_LATEX_ESCAPES))
