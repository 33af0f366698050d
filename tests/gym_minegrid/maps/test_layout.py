import random
import re

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_minegrid import generate_layout
from gym_minegrid.env_resolver import resolve_env
from gym_minegrid.maps.layout import format_layout, read_layout

CANONICAL_LAYOUT = "..S#\n....\nL.MG"


def normalize_layout(layout):
    return format_layout(read_layout(layout))


@pytest.mark.parametrize(
    "layout",
    [
        CANONICAL_LAYOUT.lower(),
        CANONICAL_LAYOUT.replace("\n", "\r\n") + "\r\n",
        "\ufeff" + CANONICAL_LAYOUT,
        "\n\n  ..S#  \n\n\t....\t\n    L.MG\n \n",
        ". . S #\n.  .  .  .\nL . M G ",
        "..S#\n….\nL.MG",
        ",,S,#\n,,,\nL,,M,G\n\n",
        "  ., ., S, #\n  ., ., ., .\n  L, ., M, G",
        ";;s;#\r\n;;;\r\nl;;m;g\r\n",
        '"","","S","#"\n"","","",""\n"L","","M","G"',
        '"..S#"\n"...."\n"L.MG"',
        "\t\tS\t#\n\t\t\t\nL\t\tM\tG\n\t\n",
        "\t.\t.\tS\t#\t\n\t.\t.\t.\t.\n\tL\t.\tM\tG\t\t",
        "sep=;\r\n;;S;#\r\n;;;\r\nL;;M;G",
        [["", " ", "S", "#"], "....", ("L", "", "M", "G")],
        CANONICAL_LAYOUT.splitlines(keepends=True),
        [list(row) for row in CANONICAL_LAYOUT.split()],
        np.array([list(row) for row in CANONICAL_LAYOUT.split()]),
    ],
)
def test_formatting_variants_parse_identically(layout):
    assert normalize_layout(layout) == CANONICAL_LAYOUT


def test_empty_csv_fields_are_floor():
    assert normalize_layout("S\t\t\n\t\t\n\t\tG\n") == "S..\n...\n..G"
    assert normalize_layout([["S"], [""], ["G"]]) == normalize_layout("\tS\n\t.\n\tG") == "S\n.\nG"


@pytest.mark.parametrize(
    "layout",
    [
        "SFH\nFFG",
        np.asarray(["SFH", "FFG"], dtype="c"),
        "Lab 2\nS.M\n..G",
        "# Lab 2, part 1.\nDue on Friday\n\nS.M\n..G",
        "Level 1,,\nS,,M\n,,G",
        ",,,,\n,S,.,M,\n,.,.,G,\n,,,,",
        "Level 1,,\n,,\nS,.,M\n.,.,G",
        "Level 1;;\n;;\n;;\nS;F;H\nF;F;G",
        "Level 1,,,\n,,,\n,0,1,2\n0,S,,M\n1,,,G",
        "```csv\nS,,M\n,,G\n```\n",
        "Level 1\n\n~~~\nS.M\n..G\n~~~",
        "|   | 0 | 1 | 2 |\n|---|---|---|---|\n| 0 | S |   | M |\n| 1 |   |   | G |",
        "      col0  col1  col2\nrow0  [ S ] [   ] [ M ]\nrow1  [   ] [   ] [ G ]",
        "row0 [S][ ][M]\nrow1 [ ][ ][G]",
        "| S | . | M |\n|---|---|---|\n| . | . | G |",
        "[S] [ ] [M]\n[ ] [ ] [G]",
        "S |   | M\n  |   | G",
        "  A B C\n1 S . M\n2 . . G",
        "0: S.M\n1: ..G",
        "row,col 1,col 2,col 3,\nrow 1,S,,M,\nrow 2,,,G,\n,,,,",
        '"","V1","V2","V3"\n"1","S","","M"\n"2","","","G"',
        # Output of the pandas methods to_csv, to_string and to_markdown.
        ",0,1,2\n0,S,,M\n1,,,G\n",
        "0,1,2\nS,,M\n,,G\n",
        "0,S,,M\n1,,,G\n",
        "\t0\t1\t2\n0\tS\t\tM\n1\t\t\tG\n",
        "   0  1  2\n0  S  .  M\n1  .  .  G",
        "   0 1  2\n0  S    M\n1       G",
        "     0     1  2\n0    S  None  M\n1  NaN  None  G",
        "|    | 0   | 1   | 2   |\n|---:|:----|:----|:----|\n"
        "|  0 | S   |     | M   |\n|  1 | nan |     | G   |",
    ],
)
def test_titled_and_labelled_formats(layout):
    assert normalize_layout(layout) == "S.M\n..G"


def test_spaces_inside_walls_are_floor():
    assert normalize_layout("#####\n#S M#\n#  G#\n#####") == "#####\n#S.M#\n#..G#\n#####"
    assert normalize_layout("# # # #\n# S G #\n# # # #") == "####\n#SG#\n####"


def test_labels_preserve_empty_rows_and_columns():
    assert normalize_layout("0,,\n1,S,G") == "..\nSG"
    assert normalize_layout(",0\n0,S\n1,G\n2,") == "S\nG\n."
    # With more than ten columns, pandas pads the short labels on the right.
    assert (
        normalize_layout("  0  1  2  3  4  5  6  7  8  9  10\n0     S                          G")
        == ".S........G"
    )


def add_labels(rows, start_index=0):
    """Add a header row and an index column."""
    header = ["", *(str(start_index + i) for i in range(len(rows[0])))]
    return [header, *([str(start_index + i), *row] for i, row in enumerate(rows))]


def blank_floor(rows):
    return [[cell.strip(".") for cell in row] for row in rows]


def join_cells(rows, delimiter, border="", width=0):
    return "\n".join(
        border + delimiter.join(cell.rjust(width) for cell in row) + border for row in rows
    )


def format_markdown(rows):
    header, *body_rows = add_labels(blank_floor(rows))
    return join_cells([header, ["---"] * len(header), *body_rows], " | ", "|", 3)


def format_boxed(rows):
    separator = "+---" * len(rows[0]) + "+"
    return f"{separator}\n" + "".join(
        f"{join_cells([row], '|', '|', 3)}\n{separator}\n" for row in blank_floor(rows)
    )


def format_bracketed(rows):
    header = " ".join(f"col{i}" for i in range(len(rows[0])))
    cells = ("".join(f" [{cell:^3}]" for cell in row) for row in blank_floor(rows))
    return "\n".join([header, *(f"row{i}{row}" for i, row in enumerate(cells))])


FORMATTERS = {
    "plain": lambda rows: join_cells(rows, ""),
    "titled": lambda rows: "Week 3, the maze\n" + join_cells(rows, ""),
    "lake": lambda rows: join_cells(rows, "").replace(".", "F").replace("M", "H"),
    "spaces": lambda rows: join_cells(rows, " ", "  "),
    "commas": lambda rows: join_cells(rows, ","),
    "semicolons": lambda rows: join_cells(rows, "; "),
    "tabs": lambda rows: join_cells(rows, "\t"),
    "numbered commas": lambda rows: join_cells(add_labels(blank_floor(rows)), ","),
    "numbered tabs": lambda rows: join_cells(add_labels(blank_floor(rows), 1), "\t"),
    "numbered spaces": lambda rows: join_cells(add_labels(rows), " ", width=2),
    "numbered blanks": lambda rows: join_cells(add_labels(blank_floor(rows)), " ", width=2),
    "markdown": format_markdown,
    "boxed": format_boxed,
    "bracketed": format_bracketed,
    "walled": lambda rows: join_cells(rows, "").replace(".", " "),
}


def generate_maps(form, map_count):
    rng = random.Random(form)
    for _ in range(map_count):
        height, width, density = rng.randint(2, 12), rng.randint(2, 12), rng.choice([0, 0.1, 0.5])
        weights = [1 - density, *[density / 3] * 3]
        rows = [rng.choices(".ML#", weights, k=width) for _ in range(height)]
        row, column = rng.randrange(height), rng.randrange(width - 1)
        rows[row][column : column + 2] = rng.sample("SG", 2)
        if form == "walled":
            rows = [["#", *row, "#"] for row in [["#"] * width, *rows, ["#"] * width]]
        yield rng, rows


@pytest.mark.parametrize("form", FORMATTERS)
def test_random_maps_round_trip(form):
    for rng, rows in generate_maps(form, 150):
        text = rng.choice([str, str.lower])(FORMATTERS[form](rows))
        lines = [rng.choice([line, line.rstrip(" ")]) for line in text.split("\n")]
        assert normalize_layout(rng.choice(["\n", "\r\n", "\n\n"]).join(lines)) == join_cells(
            rows, ""
        ), text


@pytest.mark.parametrize("form", FORMATTERS)
def test_typo_is_rejected_or_harmless(form):
    """Insert or substitute a character, or delete a delimiter or label."""
    rejected_count = 0
    for rng, rows in generate_maps(form, 200):
        text = FORMATTERS[form](rows)
        index = rng.choice([rng.randrange(len(text)), rng.randrange(text.index("\n"))])
        stop_index = index + (text[index] != "\n" and rng.randrange(2))
        mutated_texts = [text[:index] + rng.choice("xoOe01*?-_") + text[stop_index:]]
        # Skip the label of an empty row, because deleting it would remove the row.
        if delimiter_indices := [
            match.start() for match in re.finditer(r"(?m)[,;|\[\]]|\d(?![\d, \t]*$)", text)
        ]:
            index = rng.choice(delimiter_indices)
            mutated_texts.append(text[:index] + text[index + 1 :])
        for mutated_text in mutated_texts:
            try:
                assert normalize_layout(mutated_text) == join_cells(rows, ""), mutated_text
            except ValueError:
                rejected_count += 1
    assert rejected_count > 50


def test_random_text_parses_or_raises_value_error():
    rng = random.Random(0)
    tokens = [*'SG.#F01A|[],;\t \n\n"', "--", "row0", "Title", "NaN"]
    for _ in range(5000):
        text = "".join(rng.choices(rng.sample(tokens, 7), k=rng.randrange(12)))
        try:
            message = "line " + normalize_layout(text)
        except ValueError as error:
            message = str(error)
        assert message.startswith(("line ", "the map ")), text


@pytest.mark.parametrize("layout", [[[0, 1], [2, 3]], np.zeros((2, 2)), [1, 2], [["S", 0, "G"]]])
def test_numeric_cells_are_rejected(layout):
    with pytest.raises(TypeError, match=r"row 1 holds .* cells are letters"):
        read_layout(layout)


def test_unordered_rows_are_rejected():
    with pytest.raises(TypeError, match="list of rows"):
        read_layout({"S.", ".G"})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_encodings(tmp_path, encoding):
    path = tmp_path / "map.csv"
    path.write_text(",,S,#\n,,,\nL,,M,G\n", encoding=encoding)
    assert resolve_env(str(path)).options == {"layout": CANONICAL_LAYOUT}


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("S..\n\n.G", "line 3, column 3: this row has 2 cells, but line 1 has 3"),
        ("S.\n.X\n.G", "line 2, column 2: 'X' is not a cell"),
        ("Map\nS.G", "line 1, column 2: 'a' .* title"),
        ("Maze\nS..G", "line 1, column 2: 'a' .* title"),
        (".x.o\nS.G", "line 1, column 2: 'x' is not a cell"),
        ("0\nS\nG", "line 1, column 1: '0' is not a cell"),
        ("0 S G", "line 1, column 1: '0' is not a cell"),
        ("S.G\nLab 2", "line 2, column 1: 'Lab' is not a cell"),
        ("S.F\n..G", "line 1, column 3: 'F' is FrozenLake's"),
        ("0,S,.\n2,.,G", "labels must count every row"),
        ("  0 1 ... 99\n0 S . ... G", "labels must count every row or column"),
        (",0,1,2\n0,S,.\n1,.,G", "line 2: this row has 2 cells under 3 column labels"),
        ("0  1  2\n0  S   \n1     G", "line 2: the cells are not under their labels"),
        ("0 1\n   \nS G", "blank rows could be floor"),
        ("  | S\n  | G", "line 1, column 1: this outer column is empty"),
        ("[S][G", "is not a cell"),
        ("S \n G", "line 2, column 1: spaces only separate cells"),
        ("SM\n LG", "line 2, column 1: spaces only separate cells"),
        ("S;G\n;", "line 2, column 1: this outer row is empty"),
        ("S,,\n,G,", "line 1, column 3: this outer column is empty"),
        ("\t\nS\tG", "line 1, column 1: this outer row is empty"),
        ("|  |  |\n|--|--|\n|S |G |", "line 1: this could be a row of floor or an empty heading"),
        ("maps/level.txt", "pathlib.Path"),
        ("S   G", "line 1, column 2: spaces only separate cells"),
        ("Level 1,,\n,,\nS,,M\n,,G", "line 2, column 1: this outer row is empty"),
        ("```\nS.G\n```\n```\nS.G\n```", "line 1, column 1: '`' is not a cell"),
        ("```text\nS.\nxG\n```", "line 3, column 1: 'x' is not a cell"),
        ("..G", "no start"),
        ("S..", "no goal"),
        (" \n", "empty"),
        ("\nS#G", "line 2, column 3: this goal is unreachable"),
        ("SG\nMM\nS.", "line 3, column 1: every goal is unreachable"),
        ("S,.,\n,G,", "line 1, column 3: this outer column is empty"),
        ("S,.\n,G\n,", "line 3, column 1: this outer row is empty"),
        pytest.param("S" + "." * 999 + "G", "1,000 columns", id="wide"),
        pytest.param("S\n" + ".\n" * 999 + "G", "1,000 rows", id="tall"),
        pytest.param("SG" + "L" * 998 + "\n" + "L" * 1000, "1,998 lightning", id="lightning"),
    ],
)
def test_invalid_map_error_gives_location_and_cause(layout, message):
    with pytest.raises(ValueError, match=message):
        read_layout(layout)


def test_unknown_env_id_suggests_closest_match():
    with pytest.raises(ValueError, match="did you mean 'MineGrid6x6-v0'"):
        resolve_env("minegrid6x6")
    assert resolve_env("gym_minegrid:Corridor7-v0") == resolve_env("Corridor7-v0")


@given(st.integers(0, 10**6))
def test_map_is_valid_iff_start_and_goal_are_connected(seed):
    rng = np.random.default_rng(seed)
    cells = rng.choice(list(".#M"), (7, 9), p=[0.65, 0.2, 0.15])
    endpoints = rng.choice(cells.size, 2, replace=False)
    cells.flat[endpoints] = "S", "G"
    reached_cells = {divmod(int(endpoints[0]), 9)}
    passable_cells = {(int(r), int(c)) for r, c in np.argwhere(~np.isin(cells, ["#", "M"]))}
    for _ in passable_cells:
        neighbor_offsets = (0, 1), (1, 0), (0, -1), (-1, 0)
        reached_cells |= passable_cells & {
            (r + row_offset, c + column_offset)
            for r, c in reached_cells
            for row_offset, column_offset in neighbor_offsets
        }
    if divmod(int(endpoints[1]), 9) in reached_cells:
        assert normalize_layout(cells).split() == ["".join(row) for row in cells]
    else:
        with pytest.raises(ValueError, match="unreachable"):
            read_layout(cells)


@given(st.integers(1, 12), st.integers(4, 12), st.integers(0, 10**6))
def test_generated_maps_are_seeded_and_solvable(rows, columns, seed):
    layout = generate_layout(rows, columns, mines=0.6, walls=0.4, seed=seed)
    assert layout == generate_layout(rows, columns, mines=0.6, walls=0.4, seed=seed)
    assert layout.count("L") == 2
    assert gym.make("MineGrid-v0", layout=layout).observation_space.n == rows * columns
