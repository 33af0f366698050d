"""An episode's table, with a column for each step. The window and the terminal share its rows."""

import textwrap
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gym_minegrid.drawing.theme import format_number
from gym_minegrid.learner import LEFT, RIGHT
from minegrid_cli.windows.lesson.cursor import RETURN, ROLLOUT, UPDATE
from minegrid_cli.windows.lesson.demos import Demo
from minegrid_cli.windows.lesson.history import WORLD, History, StepRecord


class StepRow(NamedTuple):
    phase: str
    name: str
    symbol: str
    format_entry: Callable[[StepRecord], str]


STEP_ROWS = (
    StepRow(ROLLOUT, "state", "s", lambda step: f"s{step.cell}"),
    StepRow(ROLLOUT, "probability", "π(left)", lambda step: f"{step.p_left:.2f}"),
    StepRow(ROLLOUT, "sample", "u", lambda s: "fixed" if s.sample is None else f"{s.sample:.2f}"),
    StepRow(ROLLOUT, "action", "a", lambda step: WORLD.action_names[step.action]),
    StepRow(ROLLOUT, "reward", "r", lambda step: format_number(step.reward)),
    StepRow(RETURN, "return", "G", lambda step: format_number(step.return_, ".2f")),
    StepRow(UPDATE, "baseline", "b", lambda step: format_number(step.baseline, ".2f")),
    StepRow(UPDATE, "advantage", "A", lambda step: format_number(step.advantage, "+.2f")),
    StepRow(UPDATE, "gradient", "∇log π", lambda step: format_number(step.gradient, "+.2f")),
    StepRow(UPDATE, "update", "Δθ", lambda step: format_number(step.delta_theta, "+.2f")),
)


def format_demo(demo: Demo) -> str:
    episode_tables = map(_format_last_episode, demo.histories)
    return "\n\n".join([demo.title, textwrap.fill(demo.caption, 80), *episode_tables])


def _format_row(heading: str, entries: Iterable[object]) -> str:
    return f"{heading:8}" + "".join(f"{entry:>6}" for entry in entries)


def _format_last_episode(history: History) -> str:
    steps, cells = history.episodes[history.episode_count - 1], range(1, WORLD.n_cells - 1)
    initial_value, final_snapshot = history.snapshots[0].expected_return, history.final_snapshot
    episode_tables = {
        "π(left)": final_snapshot.policy[:, LEFT],
        "π(right)": final_snapshot.policy[:, RIGHT],
        "θ": final_snapshot.theta,
    }
    if history.config.use_critic:
        episode_tables["V"] = final_snapshot.values
    lines = [
        f"Episode {history.episode_count} ({history.config})",
        _format_row("t", range(len(steps))),
        *(_format_row(row.symbol, map(row.format_entry, steps)) for row in STEP_ROWS),
        f"\nAfter the update J = {final_snapshot.expected_return:.3f}, "
        f"from {initial_value:.3f} at the start",
        _format_row("", (f"s{cell}" for cell in cells)),
    ]
    for name, episode_table in episode_tables.items():
        lines.append(
            _format_row(name, (format_number(episode_table[cell], ".2f") for cell in cells))
        )
    return "\n".join(lines)
