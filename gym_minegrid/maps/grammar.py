"""Tokenisation of a map's text into rows of cells, which `layout` then validates.

1. A title, and then a header of column labels, may precede the map.
2. One delimiter separates the cells: pipes or brackets, commas, semicolons, tabs, or else spaces.
3. A first column of consecutive integers is a row index.
4. A blank is floor only where a delimiter, label or wall shows that it is a cell.
"""

import csv
import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise
from string import ascii_uppercase

MAX_SIDE = 1_000
LETTERS = frozenset(".#SGMLFHsgmlfh")

Lines = dict[int, str]  # by line number
Rows = dict[int, Sequence[str]]  # line number -> cells; an empty string is a floor cell

_WORD_PATTERN = re.compile(r'(?:(?:row|col|column) (?=\d))?[^\s,;|"\[\]]+', re.I)
_LABEL_PATTERN = re.compile(r"(?:row|col|column|[rcvxy])?[ _]?(0|[1-9]\d{0,3}):?", re.I)
_CODE_FENCE = re.compile(r"\s*(```+|~~~+)[\w ]*\s*")
# Matches a table border, such as Markdown's header separator.
_TABLE_BORDER = re.compile(r"[ |+:]*[-=:][-=][-=+|: ]*")
_NO_WORDS_PATTERN = re.compile(rf'[\s,;|"\[\]]*|{_TABLE_BORDER.pattern}')


def split_rows(text: str) -> Rows:
    """Return the cells of each line, without the code fence, title, labels and borders."""
    # NFKC reverts word processor substitutions: no-break spaces, and "…" for three dots.
    text = unicodedata.normalize("NFKC", text.removeprefix("\ufeff"))
    text = re.sub(r"\Asep=[,;\t]", "", text)  # remove Excel's delimiter directive
    lines = {
        line_number: line
        for line_number, line in enumerate(text.splitlines(), 1)
        if line.strip(" ")
    }
    # These size checks bound the parsing time; the divisors allow for borders and padding.
    _validate_side(len(lines) // 3, "rows")
    _validate_side(max(map(len, map(str.strip, lines.values())), default=0) // 100, "columns")

    fence_lines = [
        line_number for line_number, line in lines.items() if _CODE_FENCE.fullmatch(line)
    ]
    if len(fence_lines) == 2 and fence_lines[1] == max(lines):
        lines = {
            line_number: line
            for line_number, line in lines.items()
            if line_number not in fence_lines
        }
    lines, header = _strip_heading(lines)
    if header:  # pandas prints an empty cell as NaN or None
        for line_number, line in lines.items():
            lines[line_number] = re.sub(
                "NaN|nan|None", lambda match: ".".rjust(len(match[0])), line
            )
    body = "".join(lines.values())
    has_floor_symbol = any(floor_symbol in body for floor_symbol in ".Ff")
    lines, delimiter = _detect_delimiter(lines, body)
    rows: Rows = {line_number: _split_line(line, delimiter) for line_number, line in lines.items()}

    nonempty_lines = {
        line_number: row for line_number, row in rows.items() if any(row) or delimiter == "|"
    }
    first_column = ["".join(row[:1]) for row in nonempty_lines.values()]
    has_index = len(nonempty_lines) + bool(header) > 1 and _is_sequential(first_column)
    if has_index:
        rows = {line_number: row[1:] for line_number, row in nonempty_lines.items()}

    if delimiter is None:
        rows = _parse_whitespace_rows(rows, lines, header, has_floor_symbol, has_index)
    elif delimiter != "|":
        rows = _strip_margins(rows, has_index, len(header), has_floor_symbol, delimiter)
    _validate_side(len(rows), "rows")
    for line_number, row in rows.items():
        _validate_side(len(row), "columns")
        if header and len(row) != len(header):
            raise ValueError(
                f"line {line_number}: this row has {len(row)} cells under "
                f"{len(header)} column labels"
            )
    return rows


def _validate_side(length: int, unit: str) -> None:
    if length > MAX_SIDE:
        raise ValueError(f"the map has more than the limit of {MAX_SIDE:,} {unit}")


def _strip_heading(lines: Lines) -> tuple[Lines, list[re.Match[str]]]:
    """Return the lines below the title and column labels, and those labels."""
    text_lines = [
        line_number for line_number, line in lines.items() if not _NO_WORDS_PATTERN.fullmatch(line)
    ]
    heading_end, header = 0, []
    for line_number, next_line_number in pairwise(text_lines):
        labels = list(_WORD_PATTERN.finditer(lines[line_number]))
        if len(labels) > 2 and labels[0][0].lower() in ("row", "index"):  # the index column's name
            labels = labels[1:]
        words = [label[0] for label in labels]
        is_header = _is_sequential(words) or "".join(words).upper() == ascii_uppercase[: len(words)]
        # A single label may be a typo or an empty row's index; treat it as a header
        # only if a later row repeats it.
        if is_header and (
            len(words) > 1 or words == _WORD_PATTERN.findall(lines[next_line_number])[:1]
        ):
            heading_end, header = line_number, labels
            break
        if not _is_title(lines[line_number], len(lines[next_line_number].strip())):
            break
        heading_end = line_number
    return {
        line_number: line for line_number, line in lines.items() if line_number > heading_end
    }, header


def _is_title(line: str, width: int) -> bool:
    """Whether the line is prose, and cannot be a mistyped row of `width` characters."""
    words = _WORD_PATTERN.findall(line.lstrip("# "))
    invalid_chars = [char for char in "".join(words) if char.isalnum() and char not in LETTERS]
    return (
        len(set(invalid_chars)) >= 3
        and 3 * len(invalid_chars) >= len("".join(words))
        and re.search(r"[^\W\d]{3}", line) is not None
        and not any(map(LETTERS.issuperset, words))
        and not _LABEL_PATTERN.fullmatch(words[0])
        and (len(words) > 1 or len(line.strip()) != width or words[0] != line.strip())
    )


def _is_sequential(words: list[str]) -> bool:
    """Whether the words are consecutive integer labels that start at 0 or 1."""
    label_numbers = [
        int(label[1]) if (label := _LABEL_PATTERN.fullmatch(word)) else None for word in words
    ]
    return label_numbers in (list(range(len(words))), list(range(1, len(words) + 1)))


def _detect_delimiter(lines: Lines, body: str) -> tuple[Lines, str | None]:
    """Return the lines without table borders, and the delimiter; None means whitespace."""
    nonempty_lines = {line_number: line for line_number, line in lines.items() if line.strip()}
    if "|" in body or "[" in body:
        border_lines = [
            line_number
            for line_number, line in nonempty_lines.items()
            if _TABLE_BORDER.fullmatch(line)
        ]
        first_line = next(iter(nonempty_lines))
        if border_lines == [first_line + 1] and not nonempty_lines[first_line].strip("| "):
            raise ValueError(
                f"line {first_line}: this could be a row of floor or an empty heading; "
                "fill it with dots, or number the columns"
            )
        for line_number in border_lines:
            del nonempty_lines[line_number]
        nonempty_lines = {
            line_number: _replace_brackets(line.strip())
            for line_number, line in nonempty_lines.items()
        }
        if all(line[0] == line[-1] == "|" for line in nonempty_lines.values()):
            return {line_number: line[1:-1] for line_number, line in nonempty_lines.items()}, "|"
        # Without an outer border, pipes are equivalent to commas.
        return {
            line_number: line.replace("|", ",") for line_number, line in nonempty_lines.items()
        }, ","
    if "," in body or ";" in body:
        return nonempty_lines, "," if "," in body else ";"
    # With one filled cell per row, tabs appear only as indentation that varies by row.
    indent_widths = {line.rstrip().count("\t") for line in nonempty_lines.values()}
    line_contents = [line.strip() for line in nonempty_lines.values()]
    is_sparse = len(indent_widths) > 1 and all(
        len(line_content.strip('"')) == 1 for line_content in line_contents
    )
    if is_sparse or any("\t" in line_content for line_content in line_contents):
        # A whitespace-only line is a floor row only if it has `tab_count` tabs, like the first row.
        tab_count = nonempty_lines[min(nonempty_lines)].count("\t")
        aligned_lines = {
            line_number: line
            for line_number, line in lines.items()
            if line.count("\t") == tab_count
        }
        return dict(sorted((aligned_lines | nonempty_lines).items())), "\t"
    return nonempty_lines, None


def _replace_brackets(line: str) -> str:
    """Replace balanced brackets with pipes."""
    is_balanced = re.fullmatch(r"[^][|]*(\[[^][|]*\]\s*)+", line)
    return "|" + re.sub(r"\]\s*\[|[][]", "|", line.removeprefix("[")) if is_balanced else line


def _split_line(line: str, delimiter: str | None) -> list[str]:
    if delimiter is None:
        cells = line.split()
    else:
        [fields] = csv.reader([line.strip(" ") or " "], delimiter=delimiter, skipinitialspace=True)
        cells = [field.strip() for field in fields]
    _validate_side(len(cells) - 1, "columns")  # the first cell may be a row label
    return cells


def _parse_whitespace_rows(
    words: Rows, lines: Lines, header: list[re.Match[str]], has_floor_symbol: bool, has_index: bool
) -> Rows:
    """Parse a map without delimiters. If it has no floor symbol, spaces may be floor."""
    # Strip the quotes that a spreadsheet adds to a row entered in a single cell.
    rows = {
        line_number: row[0].strip('"') if len(row) == 1 else row
        for line_number, row in words.items()
    }
    if has_floor_symbol or not rows:
        return rows
    if header and not has_index:
        raise ValueError(
            f"line {min(rows)}: blank rows could be floor; write floor as '.', or label the rows"
        )
    if header:
        if all(len(row) == len(header) for row in rows.values()):
            return rows
        return {
            line_number: _split_fixed_width(header, line_number, lines[line_number])
            for line_number in rows
        }
    stripped_lines = [line.strip() for line in lines.values()]
    has_outer_wall = (
        len(set(map(len, stripped_lines))) == 1
        and " " not in stripped_lines[0] + stripped_lines[-1]
    )
    if has_outer_wall and any(" " in line for line in stripped_lines):
        return {line_number: line.strip().replace(" ", ".") for line_number, line in lines.items()}
    indent = min(len(line) - len(line.lstrip()) for line in lines.values())
    for line_number, line in lines.items():
        if gap_match := re.search(
            r"(?<=\S)  +\S" if has_index else r"(?<=\S)  +\S|^\s", line[indent:]
        ):
            raise ValueError(
                f"line {line_number}, column {gap_match.start() + 1}: spaces only separate "
                "cells; write floor as '.', or align the rows and leave one space between cells"
            )
    return rows


def _split_fixed_width(header: list[re.Match[str]], line_number: int, line: str) -> list[str]:
    """Split a labelled row at the offsets of the column labels."""
    label, *words = re.finditer(r"\S+", line)
    column_offsets = [column.start() for column in header]
    label_width = max(len(column[0]) for column in header)
    cells = [
        line[start:end][:label_width].strip()
        for start, end in pairwise([*column_offsets, len(line)])
    ]
    if label.end() > column_offsets[0] or list(filter(None, cells)) != [word[0] for word in words]:
        raise ValueError(
            f"line {line_number}: the cells are not under their labels; write floor as '.'"
        )
    return cells


def _strip_margins(
    rows: Rows, has_index: bool, label_count: int, has_floor_symbol: bool, delimiter: str
) -> Rows:
    """Strip export padding, or raise ValueError if an empty outer row or column is ambiguous."""
    filled_rows = [line_number for line_number, row in rows.items() if any(row)]
    if not filled_rows:
        return rows
    first_line, last_line = (
        (min(rows), max(rows)) if has_index else (filled_rows[0], filled_rows[-1])
    )
    filled_columns = {index for row in rows.values() for index, cell in enumerate(row) if cell}
    start_column, stop_column = min(filled_columns), max(filled_columns) + 1
    if label_count:
        start_column, stop_column = 0, max(stop_column, label_count)
        rows = {line_number: row[:stop_column] for line_number, row in rows.items()}
    inner_rows = {
        line_number: row[start_column:stop_column]
        for line_number, row in rows.items()
        if first_line <= line_number <= last_line
    }
    # If the map has explicit floor symbols, the surrounding empty cells are margins or indentation.
    has_blanks = not all(map(all, inner_rows.values()))
    if inner_rows == rows or (has_floor_symbol and (delimiter == "\t" or not has_blanks)):
        return inner_rows
    error_line = next(
        line_number for line_number in rows if inner_rows.get(line_number) != rows[line_number]
    )
    error_column = stop_column + 1 if error_line in inner_rows and not start_column else 1
    raise ValueError(
        f"line {error_line}, column {error_column}: this outer "
        f"{'column' if error_line in inner_rows else 'row'} is empty, so it could be floor or a "
        "margin; fill it with dots or delete it"
    )
