"""Several tasks as one benchmark: the built-in suite and its tuning."""

import csv
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from gym_minegrid import generate_layout
from minegrid_benchmarks.config.catalogue import Catalogue
from minegrid_benchmarks.execution import models, training
from minegrid_benchmarks.runs import load_runs


def test_tasks_are_exact_and_maps_are_generated():
    for env in Catalogue(suite=True).get_envs() + Catalogue(suite=True, tuned=False).get_envs():
        span = training.get_scorer(env).span
        assert span.uniform_value < span.best_value
        if layout_rows := env.options.get("layout", "").split():
            layout_shape = len(layout_rows), len(layout_rows[0])
            assert (
                layout_rows
                == generate_layout(
                    *layout_shape, mines=0.15, walls=0.05, seed=np.prod(layout_shape)
                ).split()
            )


def test_each_algorithm_has_one_setting_and_peers_were_tuned_on_other_tasks():
    suite, practice_envs = Catalogue(suite=True), Catalogue(suite=True, tuned=False).get_envs()
    tasks = suite.get_envs()
    assert len(tasks) == 8
    assert not any((a.id, a.options) == (b.id, b.options) for a in tasks for b in practice_envs)
    origins = set()
    for name in suite.get_default_names():
        first_row, *other_rows = (suite.get_algorithm(name, task) for task in tasks)
        assert all(row.settings == first_row.settings for row in other_rows)
        if name == "reinforce":
            assert first_row.settings == {}
        elif suite.get_search_space(name):
            origins.add(first_row.origin)
    [origin] = origins  # every peer has the same tuning origin
    assert origin.endswith(", ".join(env.label for env in practice_envs))


@pytest.mark.parametrize(
    ("env", "max_abs_reward"), [("minegrid", 100), ("corridor", 1), ("taxi", 20)]
)
def test_max_reward_normalises_rewards(env, max_abs_reward):
    catalogue = Catalogue(overrides=["max_reward=3", "reward_scale=2"], suite=True)
    [job] = catalogue.create_jobs([env], ["ppo"], seeds=1)
    assert models.make_envs(job).scale == pytest.approx(6 / max_abs_reward)


@pytest.mark.usefixtures("no_charts")
def test_suite_uses_separate_directory_and_resumes(minegrid):
    command = "compare --suite --algo q-learning --steps 5 --env corridor --env frozen-lake"
    minegrid(f"{command} --seeds 1")
    result = minegrid(f"{command} --env slippery --seeds 1")
    assert "Reusing 2 of 3 runs from suite" in result.stderr
    assert "All 3 tasks" in result.stdout


def test_shared_setting_is_tuned_on_several_envs(minegrid):
    envs = "--env practice-corridor --env Corridor7-v0"
    command = f"tune --suite {envs} --algo q-learning --steps 80 --trials 2 --seeds 1"
    assert minegrid(f"{command} --screen 0.5").exit_code == 0
    for run in load_runs("tuned.trials"):
        assert (run.get_final("steps") < 80) <= run.algo.endswith("-screen")
    with Path("tuned.trials/trials.csv").open(encoding="utf-8") as file:
        best_trial = next(csv.DictReader(file))
    final_runs = [
        r for r in load_runs("tuned.trials") if r.algo == f"q-learning-trial-{best_trial['trial']}"
    ]
    assert len(final_runs) == 12
    scores = [
        run.compute_mean(run.compute_progress()) + 0.1 * run.is_greedy_optimal()
        for run in final_runs
    ]
    assert float(best_trial["score"]) == pytest.approx(np.mean(scores))
    best_settings = tomllib.loads(Path("tuned.toml").read_text("utf-8"))["algo"]["q-learning"]
    [job] = Catalogue([Path("tuned.toml")]).create_jobs(["MineGrid6x6-v0"], ["q-learning"], seeds=1)
    assert (
        job.algorithm.settings["epsilon"]
        == best_settings["epsilon"]
        == float(best_trial["epsilon"])
    )
    assert "last step was 40, now 20" in minegrid(f"{command} --screen 0.25").stderr


@pytest.mark.parametrize("algo", ["reinforce", "dqn"])
def test_screening_run_is_prefix_of_full_run(algo):
    [job] = Catalogue(tuned=False).create_jobs(["Corridor7-v0"], [algo], seeds=1, steps=1600)
    full_run, screening_run = (
        training.train_model(replace(job, stop=stop))[0] for stop in (None, 400)
    )
    assert 400 <= screening_run.get_final("steps") < 500
    assert (
        screening_run.curves["value"].tolist()
        == full_run.curves["value"][: len(screening_run.policies)].tolist()
    )
