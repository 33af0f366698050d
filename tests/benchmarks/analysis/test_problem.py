"""Properties of an env that do not depend on a run."""

import warnings
from pathlib import Path

import numpy as np
import pytest

from gym_minegrid import exact
from gym_minegrid.env_resolver import EnvDefinition
from minegrid_benchmarks.analysis import problem
from minegrid_benchmarks.runs import Span


def test_truncation_probability_matches_enumeration():
    env = EnvDefinition("short", "Corridor7-v0", {"max_episode_steps": 4}).make()
    # Of the 16 action sequences from cell 2, 6 terminate at the left end and 1 at the right end.
    probability = problem.compute_truncation_probability(env, np.full((7, 2), 0.5), 0.9)
    assert probability == pytest.approx(9 / 16)


@pytest.mark.parametrize(
    ("env_id", "options", "expected"),
    [
        ("MineGrid6x6-v0", {}, (-99.382613, 94.115906)),
        ("Corridor7-v0", {}, (0.296470, 0.729)),
        ("ShortCorridor-v0", {"max_episode_steps": 300}, (-12, -6 - 4 * 2**0.5)),
    ],
)
def test_progress_spans_the_uniform_and_best_policies(env_id, options, expected):
    env = EnvDefinition(env_id, env_id, options).make()
    solution = exact.solve(env)
    span = problem.compute_span(env, solution.gamma, solution.value)
    assert span == pytest.approx(expected, abs=1e-5)
    values = np.array([expected[0] - 1, np.mean(expected), span.target, expected[1] + 1])
    assert span.compute_progress(values) == pytest.approx([0, 0.5, 0.95, 1], abs=1e-4)


def test_progress_is_one_if_the_uniform_policy_is_optimal():
    assert Span(-5.0, -5.0).compute_progress(np.array([-5.0000001])).tolist() == [1]


@pytest.mark.parametrize("command", ["compare --seeds 1", "train", "tune --seeds 1 --trials 1"])
def test_unreachable_goal_warns_before_training(minegrid, command):
    walls = ["#" * 32 + ".", "." + "#" * 32]
    layout_rows = [walls[y // 2 % 2] if y % 2 else "." * 33 for y in range(33)]
    Path("maze.txt").write_text("S" + "\n".join(layout_rows)[1:-1] + "G")
    with (
        pytest.raises(UserWarning, match=r"\b576\b.*\b500\b"),
        warnings.catch_warnings(action="error", category=UserWarning),
    ):
        minegrid(f"{command} --env maze.txt --algo q-learning --steps 50")
    assert not list(Path().rglob("*.npz"))


@pytest.mark.parametrize(
    ("env_id", "options"),
    [("MineGrid6x6-v0", {"slip": 0.2}), ("FrozenLake8x8-v1", {}), ("Taxi-v4", {})],
)
def test_goal_distance_matches_the_solver(env_id, options):
    definition = EnvDefinition(env_id, env_id, options)
    distance = exact.solve(definition.make()).steps_to_goal
    assert problem.describe_unreachable_goal(definition.make(max_episode_steps=distance)) == ""
    message = problem.describe_unreachable_goal(definition.make(max_episode_steps=distance - 1))
    assert f" {distance} " in message
