"""Results directories and TOML settings of format 2 load completely, and can be extended."""

import csv
import shutil
import tomllib
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from gym_minegrid import load_mdp
from gym_minegrid.env_resolver import resolve_env
from minegrid_agents import REINFORCE, action_probabilities
from minegrid_benchmarks import compare
from minegrid_benchmarks.config.catalogue import Catalogue
from minegrid_benchmarks.execution import training
from minegrid_benchmarks.runs import load_run, load_runs, save_run

STORED_DIRECTORY = Path(__file__).parents[2] / "stored/format-2"


@pytest.fixture(autouse=True)
def stored_files(tmp_path):
    shutil.copytree(STORED_DIRECTORY, tmp_path, dirs_exist_ok=True)


def read_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_run_files(directory):
    return {path: path.read_bytes() for path in directory.glob("runs/**/*.npz")}


@pytest.mark.parametrize(
    ("name", "run_count"), [("comparison", 12), ("variants", 3), ("objects", 1)]
)
def test_report_is_rebuilt_without_the_source_files(minegrid, tmp_path, name, run_count):
    for source in ("machine.npz", "map.txt", "custom.py"):
        (tmp_path / source).unlink()
    assert minegrid(f"report {name}").exit_code == 0
    expected = read_rows(STORED_DIRECTORY / name / "runs.csv")
    assert len(expected) == run_count
    for expected_row, actual_row in zip(
        expected, read_rows(tmp_path / name / "runs.csv"), strict=True
    ):
        assert expected_row.items() <= actual_row.items()


@pytest.mark.parametrize(
    ("name", "options", "reused_count", "total_count"),
    [
        ("comparison", "--algo small --algo a2c --seeds 3", 12, 18),
        ("variants", "--env icy --algo curious --algo custom --algo actor-critic --seeds 2", 3, 6),
    ],
)
@pytest.mark.usefixtures("no_charts")
def test_comparison_is_extended_with_more_seeds(
    minegrid, tmp_path, name, options, reused_count, total_count
):
    initial_files = read_run_files(tmp_path / name)
    result = minegrid(f"compare --config settings.toml {options} --out {name}")
    assert (result.exit_code, f"Reusing {reused_count} of {total_count}" in result.output) == (
        0,
        True,
    )
    assert initial_files.items() < read_run_files(tmp_path / name).items()
    assert [run.status for run in load_runs(tmp_path / name)] == ["finished"] * total_count
    assert {(run.job.schedule, run.clock) for run in load_runs(name)} == {("uniform", "wall")}


def test_search_is_resumed_with_no_training(minegrid, tmp_path):
    initial_files = read_run_files(tmp_path / "tuned.trials")
    options = "--config settings.toml --env Corridor7-v0 --algo small --trials 2 --seeds 1"
    assert minegrid(f"tune {options}").exit_code == 0
    assert len(initial_files) == 12
    assert read_run_files(tmp_path / "tuned.trials") == initial_files


def test_trained_model_continues_on_its_mdp(tmp_path):
    run = load_run(tmp_path / "train")
    env = gym.make("FiniteMDP-v0", **load_mdp(tmp_path / "machine.npz"), max_episode_steps=200)
    model = REINFORCE.load(tmp_path / "train/model.zip", env)
    assert action_probabilities(model) == pytest.approx(run.policies[-1], abs=1e-6)
    assert model.learn(100, reset_num_timesteps=False).num_timesteps >= run.get_final("steps") + 100


def test_tuned_settings_are_used(minegrid, tmp_path):
    options = "--config tuned.toml --env Corridor7-v0 --algo small --steps 50 --out new"
    assert minegrid(f"train {options}").exit_code == 0
    tuned_table = tomllib.loads((STORED_DIRECTORY / "tuned.toml").read_text("utf-8"))["algo"][
        "small"
    ]
    expected = tuned_table["env"]["Corridor7-v0"]
    settings = load_run(tmp_path / "new").settings
    for name in ("learning_rate", "ent_coef", "episodes_per_update", "critic_rate"):
        assert settings[name] == expected[name]


def test_stored_mdp_runs_keep_their_horizon(tmp_path):
    run = load_run(tmp_path / "train")
    assert run.env.make().spec.max_episode_steps == 200
    assert training.get_scorer(run.env).optimum == pytest.approx(run.optimum)


@pytest.mark.usefixtures("no_charts")
def test_mdp_that_disabled_its_horizon_keeps_the_earlier_default(minegrid):
    np.savez("endless.npz", **load_mdp("machine.npz"), max_episode_steps=-1)
    [job] = Catalogue().create_jobs(["endless.npz"], ["q-learning"], seeds=1, steps=10)
    job = replace(
        job, env=replace(job.env, options={"max_episode_steps": 1000}), schedule="uniform"
    )
    save_run(training.train_model(job)[0], Path("results/runs/endless.npz/q-learning/seed-0.npz"))
    result = minegrid("compare --env endless.npz --algo q-learning --steps 10 --seeds 2")
    assert (result.exit_code, "truncated at 1,000 steps" in result.stderr) == (0, True)


@pytest.mark.usefixtures("no_charts")
def test_runs_with_different_schedules_are_never_pooled(minegrid):
    minegrid("compare --env FrozenLake-v1 --algo q-learning --steps 10 --seeds 1")
    shutil.copytree("results/runs", "objects/runs", dirs_exist_ok=True)
    assert "schedules are uniform and dense" in minegrid("report objects").stderr


def test_stored_fingerprint_is_refused_with_rerun_instructions(minegrid):
    settings = {"learning_rate": lambda p: 1e-3 * p, "policy_kwargs": {"net_arch": [16]}}
    algorithm_tables = {"scheduled": {"base": "reinforce", **settings}}
    with pytest.raises(ValueError, match="To train again, move or delete objects/runs"):
        compare("Corridor7-v0", algorithm_tables, steps=400, seeds=1, out="objects", quiet=True)


def test_removed_schedule_in_a_toml_file_is_migrated(minegrid, tmp_path):
    (tmp_path / "old.toml").write_text('[algo.reinforce]\nent_schedule = "anneal-each-call"\n')
    assert (
        minegrid("train --env Corridor7-v0 --steps 10 --config old.toml --out new").exit_code == 0
    )
    assert load_run("new").settings["ent_schedule"] == "anneal"


@pytest.mark.usefixtures("no_charts")
def test_deleted_run_is_retrained_as_the_release_trained_it(minegrid, tmp_path):
    path = tmp_path / "comparison/runs/Corridor7-v0/small/seed-1.npz"
    expected = load_run(path).policies[-1]
    path.unlink()
    options = "--config settings.toml --env Corridor7-v0 --algo small --seeds 2 --jobs 1"
    assert minegrid(f"compare {options} --out comparison").exit_code == 0
    assert load_run(path).policies[-1] == pytest.approx(expected, abs=1e-4)


@pytest.mark.usefixtures("no_charts")
def test_mdp_that_is_now_refused_still_extends_its_stored_runs(minegrid):
    np.savez("old.npz", **load_mdp("machine.npz"))
    [job] = Catalogue().create_jobs(["old.npz"], ["q-learning"], seeds=1, steps=10)
    np.savez("old.npz", **load_mdp("machine.npz") | {"terminal": [1]})  # drops state 1's rewards
    command = "compare --env old.npz --algo q-learning --steps 10 --seeds 2"
    assert "terminal" in minegrid(command).stderr
    env = replace(resolve_env("old.npz"), options=job.env.options, is_strict=False)
    run, _ = training.train_model(replace(job, env=env, schedule="uniform"))
    save_run(run, Path("results/runs/old.npz/q-learning/seed-0.npz"))
    result = minegrid(command)
    assert (result.exit_code, "Reusing 1 of 2" in result.stderr) == (0, True)
