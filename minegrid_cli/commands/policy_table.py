"""A policy and its values as a table, for the terminal or a CSV file."""

import csv
import io
from collections.abc import Sequence

import numpy as np

from gym_minegrid.mdp.model import MDP, Floats

MAX_PRINTED_ROWS = 40

type TableRow = tuple[int | float | str, ...]


def build_table(
    mdp: MDP, policy: Floats, values: Floats, action_names: Sequence[str] = ()
) -> list[TableRow]:
    """Return a header, then a row for each observation and action with non-zero probability."""
    observations, actions = np.nonzero(policy)
    states = np.arange(mdp.n_states).repeat(np.diff(mdp.first_outcome[:: mdp.n_actions]))
    is_absorbing = (mdp.next_state == states) & mdp.terminated & (mdp.reward == 0)
    has_action = np.isin(observations, mdp.observation[states[~is_absorbing]])
    action_labels = np.array(action_names or range(mdp.n_actions), object)[actions]
    columns = {
        "state" if mdp.shows_state and not mdp.n_pickups else "observation": observations,
        "action": np.where(has_action, action_labels, "terminal"),
        "probability": policy[observations, actions],
        "value": values[observations],
    }
    if len(observations) == len(policy):
        del columns["probability"]
    return [tuple(columns), *zip(*(column.tolist() for column in columns.values()), strict=True)]


def format_table(table: list[TableRow]) -> str:
    """Align the columns. Past `MAX_PRINTED_ROWS` rows, omit the middle ones."""
    omitted_count, half_row_count = len(table) - 1 - MAX_PRINTED_ROWS, MAX_PRINTED_ROWS // 2
    visible_rows = (
        table[: half_row_count + 1] + table[-half_row_count:] if omitted_count > 0 else table
    )
    cells = [[f"{x:.6g}" if isinstance(x, float) else str(x) for x in row] for row in visible_rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths, strict=True)) for row in cells]
    if omitted_count > 0:
        lines.insert(
            half_row_count + 1, f"... {omitted_count:,} more; --out FILE.csv writes every row"
        )
    return "\n".join(lines)


def encode_csv(table: list[TableRow]) -> str:
    csv.writer(buffer := io.StringIO()).writerows(table)
    return buffer.getvalue()
