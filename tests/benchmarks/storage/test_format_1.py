"""Results directories and TOML settings of format 1 load completely, and can be extended."""

import csv
import shutil
from pathlib import Path

import gymnasium as gym
import pytest

from minegrid_agents import REINFORCE, action_probabilities
from minegrid_agents.policies import MlpPolicy
from minegrid_benchmarks.runs import load_run, load_runs, save_run

STORED_DIRECTORY = Path(__file__).parents[2] / "stored/format-1"


@pytest.fixture(autouse=True)
def stored_files(tmp_path):
    shutil.copytree(STORED_DIRECTORY, tmp_path, dirs_exist_ok=True)


def read_rows(directory):
    with (directory / "runs.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_run_files(directory):
    return {path: path.read_bytes() for path in directory.glob("runs/*/*/*.npz")}


def test_report_is_rebuilt(minegrid, tmp_path):
    assert minegrid("report comparison").exit_code == 0
    page = (tmp_path / "comparison/report.html").read_text("utf-8")
    assert ("icy" in page, page.count("data-episode")) == (True, 4)
    expected, actual = (
        read_rows(STORED_DIRECTORY / "comparison"),
        read_rows(tmp_path / "comparison"),
    )
    assert len(expected) == 8
    for expected_row, actual_row in zip(expected, actual, strict=True):
        assert expected_row.items() <= actual_row.items()


@pytest.mark.usefixtures("no_charts")
def test_comparison_is_extended_with_more_seeds(minegrid, tmp_path):
    initial_files = read_run_files(tmp_path / "comparison")
    result = minegrid(
        "compare --config settings.toml --algo small --algo a2c --seeds 3 --out comparison"
    )
    assert (result.exit_code, "Reusing 8 of 12" in result.output) == (0, True)
    assert initial_files.items() < read_run_files(tmp_path / "comparison").items()
    assert len(load_runs(tmp_path / "comparison")) == 12


@pytest.mark.usefixtures("no_charts")
def test_unrecorded_rates_survive_a_changed_default(minegrid, tmp_path, monkeypatch):
    for path in tmp_path.glob("comparison/runs/*/small/*.npz"):
        run = load_run(path)
        for settings in (run.settings, run.job.algorithm.settings):
            del settings["learning_rate"]
        save_run(run, path)
    monkeypatch.setattr(MlpPolicy, "default_learning_rate", staticmethod(lambda *_, **__: 0.05))
    minegrid("compare --config settings.toml --env icy --algo small --seeds 3 --out comparison")
    added_run = load_run(tmp_path / "comparison/runs/icy/small/seed-2.npz")
    assert added_run.settings["learning_rate"] == 1e-3


def test_user_settings_are_recovered_from_origin(minegrid, tmp_path):
    path = tmp_path / "settings.toml"
    path.write_text(path.read_text("utf-8").replace("policy_kwargs", "# policy_kwargs"))
    result = minegrid("compare --config settings.toml --algo small --seeds 3 --out comparison")
    assert "policy_kwargs was {'net_arch': [16]}, now unset" in result.stderr


def test_search_is_resumed(minegrid, tmp_path):
    initial_files = read_run_files(tmp_path / "tuned.trials")
    options = "--config settings.toml --env Corridor7-v0 --algo small --trials 2 --seeds 1"
    assert minegrid(f"tune {options}").exit_code == 0
    final_files = read_run_files(tmp_path / "tuned.trials")
    # The final stage uses 6 seeds, whereas format 1 used 3.
    assert len(final_files) == 2 * len(initial_files)
    assert dict(initial_files).items() <= dict(final_files).items()


def test_train_directory_is_watched_and_resumed(minegrid, tmp_path):
    assert minegrid("watch train --out rollout.gif").exit_code == 0
    assert (tmp_path / "rollout.gif").read_bytes().startswith(b"GIF")
    run = load_run(tmp_path / "train")
    env = gym.make("MineGrid-v0", layout=tmp_path / "map.txt", slip=0.2)
    model = REINFORCE.load(tmp_path / "train/model.zip", env)
    assert action_probabilities(model) == pytest.approx(run.policies[-1], abs=1e-6)
    assert model.learn(100, reset_num_timesteps=False).num_timesteps >= run.get_final("steps") + 100


def test_tuned_settings_are_used(minegrid, tmp_path):
    assert (
        minegrid(
            "train --config tuned.toml --env Corridor7-v0 --algo small --steps 50 --out new"
        ).exit_code
        == 0
    )
    tuned_settings = {
        "policy_kwargs": {"net_arch": [16]},
        "episodes_per_update": 8,
        "ent_coef": 0.1,
    }
    assert tuned_settings.items() <= load_run(tmp_path / "new").settings.items()
