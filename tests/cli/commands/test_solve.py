import csv

import gymnasium as gym
import numpy as np
import pytest
import typer
from PIL import Image
from typer.testing import CliRunner

from minegrid_cli.commands.solve import solve
from minegrid_cli.errors import report_errors

app = typer.Typer()
app.command()(report_errors()(solve))


def run_solve(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def get_output(*arguments):
    result = run_solve(*arguments)
    assert result.exit_code == 0, result.output
    return " ".join(result.stdout.split())


def write_map(directory, text):
    (directory / "map.txt").write_text(text)
    return directory / "map.txt"


def test_default_map(tmp_path):
    output = get_output("--out", tmp_path / "best.png")
    assert "Optimum: 94.115906" in output
    assert "10 steps: down ×2, right ×3, down ×3, right ×2" in output
    assert "S↓94.1" in output
    assert "beyond" not in output
    with Image.open(tmp_path / "best.png") as image:
        assert len(image.getcolors(10**6)) > 50


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["--env", "Corridor7-v0"], "Optimum: 0.729000 Optimal trajectory, 4 steps: right ×4"),
        (["--env", "Corridor7-v0", "--gamma", 0.5], "4 steps away, but at this discount"),
        (["--env", "FrozenLake-v1"], "Optimum: 0.744190 Transitions are stochastic"),
        (["--env", "CliffWalking-v1"], "infinite horizon Optimum: -13.000000"),
        (["--step-limit", 9], "beyond the horizon: it is 10 steps away and an episode has 9"),
        (["--step-limit", 10], "Optimum: 94.115906"),
    ],
)
def test_summary_lines(arguments, expected_text):
    assert expected_text in get_output(*arguments)


def test_goal_beyond_default_horizon(tmp_path):
    path = write_map(tmp_path, "S" + "." * 599 + "G")
    assert "it is 600 steps away and an episode has 500" in get_output("--env", path)
    output = get_output("--env", path, "--step-limit", 0)
    assert "600 steps: right ×600" in output
    assert "too large to print" in output


def test_history_dependent_policy_is_reported(tmp_path):
    output = get_output("--env", write_map(tmp_path, "LS.G"), "--gamma", 1)
    assert "Optimum: 103.000000 Optimal trajectory, 4 steps: left, right ×3" in output
    assert "its value is 99.000000" in output


def test_short_corridor_matches_sutton_and_barto(tmp_path):
    output = get_output("--env", "ShortCorridor-v0", "--out", tmp_path / "best.png")
    assert "Optimum: -3.000000 Optimal trajectory, 3 steps: right, left, right" in output
    assert f"policy with value {-6 - 4 * 2**0.5:.6f}. It is at best a local optimum" in output
    assert "observation 0: left 0.414, right 0.586" in output
    assert "S←→-11.7 ←→-9.95 ←→-5.12 G" in output


def test_aliased_states(tmp_path):
    # Action s gives reward 1 in state s, so the best memoryless policy is uniform.
    transitions = [[[0, 1], [1, 0]], [[0, 1], [1, 0]]]
    mdp_arrays = {"rewards": np.eye(2), "start": [0.5, 0.5], "observations": [0, 0], "gamma": 0.5}
    np.savez(tmp_path / "two.npz", transitions=transitions, **mdp_arrays)
    output = get_output("--env", tmp_path / "two.npz", "--step-limit", 0)
    assert "Optimum: 2.000000" in output
    assert "policy with value 1.000000" in output
    assert "success" not in output


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--env", "CartPole-v1"], "no tables"),
        (["--env", "Coridor7-v0"], "did you mean 'Corridor7-v0'"),
        (["--env", "FrozenLake-v1", "--out", "lake.png"], "draws only"),
        (["--gamma", "nan"], "gamma must be finite"),
        (["--step-limit", 10**12], "step limit of up to"),
        (["--out", "map.txt"], "must name a .csv or .png"),
        (["--out", f"{__file__}/best.png"], "best.png: Not a directory"),
    ],
)
def test_invalid_input_gives_one_line_error(arguments, expected_message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run_solve(*arguments)
    assert result.exit_code == 1
    [line] = result.stderr.splitlines()
    assert expected_message in line
    assert not list(tmp_path.iterdir())


def test_invalid_file_error_omits_arrays(tmp_path):
    np.savez(tmp_path / "a.npz", transitions=[[[1]]], rewards=[[1]], gamma=[0.9])
    assert run_solve("--env", tmp_path / "a.npz").stderr.endswith("be a number, not array([0.9])\n")
    np.save(tmp_path / "a.npy", [[[1]]])
    assert "save an MDP with np.savez" in run_solve("--env", tmp_path / "a.npy").stderr


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


FOREST = {
    "transitions": [[[0.1, 0.9, 0], [1, 0, 0]], *[[[0.1, 0, 0.9], [1, 0, 0]]] * 2],
    "rewards": [[0, 0], [0, 1], [4, 2]],
    "gamma": 0.9,
}


def test_mdp_table_matches_published_forest_values(tmp_path):
    np.savez(tmp_path / "forest.npz", **FOREST)
    path = tmp_path / "policy.csv"
    output = get_output("--env", tmp_path / "forest.npz", "--step-limit", 0, "--out", path)
    assert "infinite horizon" in output
    assert "state action value 0 0 26.244 1 0 29.484 2 0 33.484" in output
    values = [float(row["value"]) for row in read_csv(path)]
    assert values == pytest.approx([26.244, 29.484, 33.484])


def test_long_table_is_abridged_and_csv_is_complete(tmp_path):
    path = tmp_path / "policy.csv"
    output = get_output("--env", "CliffWalking-v1", "--out", path)
    assert "... 8 more; --out FILE.csv" in output
    csv_rows = read_csv(path)
    assert [int(row["state"]) for row in csv_rows] == list(range(48))
    env = gym.make("CliffWalking-v1")
    state, _ = env.reset(seed=0)
    for steps_remaining in range(13, 0, -1):
        assert float(csv_rows[state]["value"]) == pytest.approx(-steps_remaining)
        state, _, terminated, _, _ = env.step(int(csv_rows[state]["action"]))
    assert terminated


def test_terminal_states_have_no_action(tmp_path):
    assert "horizon 100" in get_output("--env", "FrozenLake-v1", "--out", tmp_path / "a.csv")
    csv_rows = read_csv(tmp_path / "a.csv")
    assert [int(row["state"]) for row in csv_rows if row["action"] == "terminal"] == [
        5,
        7,
        11,
        12,
        15,
    ]


def test_stochastic_policy_has_a_probability_column(tmp_path):
    get_output("--env", "ShortCorridor-v0", "--out", tmp_path / "a.csv")
    probabilities = {
        row["action"]: float(row["probability"]) for row in read_csv(tmp_path / "a.csv")
    }
    assert probabilities == pytest.approx({"left": 2**0.5 - 1, "right": 2 - 2**0.5}, abs=1e-3)


def test_infeasible_actions_are_never_listed(tmp_path):
    # The infeasible action 0 of state 1 is executed as action 1, so their values tie.
    transitions = [[[0.5, 0.5], [0, 1]], [[0.5, 0.5], [0, 1]]]
    rewards = [[5, 10], [-np.inf, -1]]
    np.savez(tmp_path / "masked.npz", transitions=transitions, rewards=rewards, gamma=0.95)
    output = get_output("--env", tmp_path / "masked.npz")
    assert "infinite horizon" in output
    assert output.endswith("state action value 0 0 -8.57143 1 1 -20")
