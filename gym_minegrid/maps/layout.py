"""Parsing a map into tiles, and validating it."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from scipy import ndimage

from gym_minegrid.maps.grammar import LETTERS, MAX_SIDE, Rows, split_rows
from gym_minegrid.world import Tile

Layout = str | Sequence[str] | Sequence[Sequence[str]] | os.PathLike[str]

MAX_LIGHTNING = 1_000
MAX_TEXT_LENGTH = 16_000_000  # characters or bytes; twice the largest quoted UTF-16 map

SYMBOLS = ".#SGMLE"  # indexed by Tile
_TILE_CODES = bytes([*Tile, Tile.FLOOR, Tile.MINE])  # indexed like SYMBOLS + "FH"
_LEGEND = "S start, G goal, M mine, L lightning, # wall, . floor"


def read_layout(layout: Layout, *, check_reachability: bool = True) -> NDArray[np.uint8]:
    """Parse and validate a map, and return its tiles [row, column].

    :param layout: text, a list of rows or a path
    :param check_reachability: False, for a built-in map, avoids the slow import of SciPy
    """
    if isinstance(layout, os.PathLike):
        try:
            return read_layout(_read_file(Path(layout)), check_reachability=check_reachability)
        except ValueError as error:
            raise ValueError(f"{os.fspath(layout)}: {error}") from None
    if not isinstance(layout, str):
        # Iterating over a DataFrame would give its column names.
        is_unordered = isinstance(layout, Set | Mapping | bytes) or hasattr(layout, "columns")
        if is_unordered or not isinstance(layout, Iterable):
            raise TypeError(f"layout must be text, a list of rows or a Path, not {layout!r:.60}")
        layout = "\n".join(
            _format_row(line_number, row) for line_number, row in enumerate(layout, 1)
        )
    _validate_length(len(layout))
    if not (rows := split_rows(layout)):
        raise ValueError(f"the map is empty; write rows of {_LEGEND}")
    _validate_rows(rows)
    letters = "".join([cell or "." for row in rows.values() for cell in row]).upper()
    _validate_alphabet(letters, rows)
    tile_codes = letters.encode().translate(bytes.maketrans(f"{SYMBOLS}FH".encode(), _TILE_CODES))
    tiles = np.frombuffer(tile_codes, np.uint8).reshape(len(rows), -1)
    _validate_tile_counts(tiles)
    if check_reachability:
        _validate_reachability(tiles, list(rows))
    return tiles


def format_layout(tiles: NDArray[np.uint8]) -> str:
    """Return the canonical text of a map: one letter per cell, one line per row."""
    letters = np.frombuffer(SYMBOLS.encode(), np.uint8)[tiles]
    return "\n".join(row.tobytes().decode() for row in letters)


def _format_row(line_number: int, row: Any) -> str:
    if isinstance(row, str):
        return row.rstrip("\r\n")
    cells = []
    for cell in row if isinstance(row, Sequence | np.ndarray) else [row]:
        if not isinstance(cell, str | bytes):  # FrozenLake's `desc` holds bytes
            raise TypeError(
                f"row {line_number} holds {cell!s:.20}, but cells are letters ({_LEGEND})"
            )
        cells.append((cell.decode() if isinstance(cell, bytes) else cell).strip() or ".")
    return " ".join(cells)


def _read_file(path: Path) -> str:
    with path.open("rb") as file:
        file_bytes = file.read(MAX_TEXT_LENGTH + 1)
    _validate_length(len(file_bytes))
    if file_bytes.startswith(b"PK\x03\x04"):
        raise ValueError("this is a workbook or an archive; save the map as CSV or plain text")
    if file_bytes.startswith(b"\x93NUMPY"):
        raise ValueError("this is a single NumPy array; save an MDP with np.savez, as FILE.npz")
    return file_bytes.decode(json.detect_encoding(file_bytes), errors="replace")


def _validate_length(length: int) -> None:
    if length > MAX_TEXT_LENGTH:
        raise ValueError(f"too large for a map, which has at most {MAX_SIDE:,}×{MAX_SIDE:,} cells")


def _validate_rows(rows: Rows) -> None:
    first_line, width = min(rows), len(rows[min(rows)])
    for line_number, row in rows.items():
        if invalid_cells := set(row) - LETTERS - {""}:
            column, cell = next((i, cell) for i, cell in enumerate(row, 1) if cell in invalid_cells)
            message = (
                f"line {line_number}, column {column}: {cell[:20]!r} is not a cell ({_LEGEND})"
            )
            if len(rows) == 1 and "".join(row).lower().endswith((".txt", ".csv", ".tsv", ".map")):
                message += "; to read a file, pass a pathlib.Path"
            elif any(map(str.isdigit, cell)) and cell.isascii():
                message += "; labels must count every row or column, from 0 or 1"
            if line_number == first_line and len(rows) > 1:
                message += "; if this line is a title or a header, delete it"
            raise ValueError(message)
        if len(row) != width:
            raise ValueError(
                f"line {line_number}, column {min(len(row), width) + 1}: this row has {len(row)} "
                f"cells, but line {first_line} has {width}"
            )


def _validate_alphabet(letters: str, rows: Rows) -> None:
    """Reject a mix of FrozenLake and MineGrid letters, in which F or H may be a typo."""
    frozen_lake_indices = [letters.index(letter) for letter in "FH" if letter in letters]
    if frozen_lake_indices and ("." in letters or "M" in letters):
        row, column = divmod(index := min(frozen_lake_indices), len(letters) // len(rows))
        raise ValueError(
            f"line {list(rows)[row]}, column {column + 1}: {letters[index]!r} is FrozenLake's "
            "letter; write floor and mines as F and H throughout, or as . and M"
        )


def _validate_tile_counts(tiles: NDArray[np.uint8]) -> None:
    for tile in (Tile.START, Tile.GOAL):
        if tile not in tiles:
            raise ValueError(f"the map has no {tile.name.lower()}; mark one with {SYMBOLS[tile]}")
    if (lightning_count := np.count_nonzero(tiles == Tile.LIGHTNING)) > MAX_LIGHTNING:
        raise ValueError(
            f"the map has {lightning_count:,} lightning cells; the limit is {MAX_LIGHTNING:,}"
        )


def _validate_reachability(tiles: NDArray[np.uint8], line_numbers: list[int]) -> None:
    components, _ = ndimage.label((tiles != Tile.WALL) & (tiles != Tile.MINE))
    start_mask, goal_mask = tiles == Tile.START, tiles == Tile.GOAL
    for source_mask, target_mask, message in (
        (start_mask, goal_mask, "this goal is unreachable from any start"),
        (goal_mask, start_mask, "every goal is unreachable from this start"),
    ):
        for row, column in np.argwhere(target_mask)[
            ~np.isin(components[target_mask], components[source_mask])
        ]:
            raise ValueError(f"line {line_numbers[row]}, column {column + 1}: {message}")
