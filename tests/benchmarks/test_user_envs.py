"""Users' envs: an MDP file, a local module, action masks and a declared discount."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from gym_minegrid import exact
from minegrid_benchmarks.config.catalogue import Catalogue
from minegrid_benchmarks.execution import training
from minegrid_benchmarks.runs import load_run, load_runs

pytestmark = pytest.mark.usefixtures("no_charts")

# State 1 has a self-loop with reward 1, and the MDP has no goal state.
SWITCH_MDP = {
    "transitions": [[[1, 0], [0, 1]], [[0, 1], [1, 0]]],
    "rewards": [[0.1, 0], [1, 0]],
    "gamma": 0.5,
    "max_episode_steps": 3,
}
OPTIMUM = 0 + 0.5 + 0.25
MODULE_SOURCE = """
import gymnasium as gym
import numpy as np
from gymnasium.envs.toy_text import FrozenLakeEnv

class Lake(FrozenLakeEnv):
    metadata = FrozenLakeEnv.metadata | {"gamma": 0.95}

    def __init__(self):
        super().__init__(desc=["SFG"], is_slippery=False)

class Masked(Lake):
    def action_masks(self):
        return np.array([True, True, False, True])  # anything but right, toward the goal

for env in (Lake, Masked):
    gym.register(f"{env.__name__}-v0", f"user_envs:{env.__name__}", max_episode_steps=10)
"""


@pytest.fixture
def user_envs(minegrid):
    Path("user_envs.py").write_text(MODULE_SOURCE)
    yield
    sys.modules.pop("user_envs", None)
    for name in ("Lake-v0", "Masked-v0"):
        gym.registry.pop(name, None)


def test_mdp_file_works_in_every_command_without_goal_metrics(minegrid, workspace):
    np.savez("switch.npz", **SWITCH_MDP)
    options = "--env switch.npz --algo q-learning --steps 100"
    commands = [
        "solve --env switch.npz",
        "train --env switch.npz --steps 100 --out one",
        f"tune {options} --trials 2 --seeds 1",
        f"compare {options} --algo a2c --seeds 2 --config tuned.toml",
    ]
    results = [minegrid(command) for command in commands]
    assert [result.exit_code for result in results] == [0] * 4
    assert f"horizon 3\nOptimum: {OPTIMUM:.6f}" in results[0].stdout
    assert "not tuned on this env: a2c." in results[3].stdout
    report_paths = [Path("results", name) for name in ("table.md", "table.tex", "report.html")]
    for text in [r.stdout for r in results] + [path.read_text("utf-8") for path in report_paths]:
        assert not {"goal", "success", "nan"} & set(text.lower().split())
    for row in workspace.read_rows("results"):
        assert row["goal"] == row["success_rate"] == row["greedy_success_rate"] == ""
        assert float(row["regret"]) == pytest.approx(OPTIMUM - float(row["value"]))

    Path("switch.npz").unlink()
    assert minegrid("report").exit_code == 0
    for run in (load_run("one"), *load_runs("results")):
        assert run.gamma == 0.5
        value = exact.evaluate(run.env.make(), run.policies[-1]).value
        assert value == pytest.approx(run.get_final("value"))


def test_large_mdp_is_stored_once_and_identified_by_content(minegrid):
    rng = np.random.default_rng(0)
    arrays = {"transitions": rng.dirichlet(np.ones(100), (100, 2)), "rewards": np.ones((100, 2))}
    np.savez("big.npz", **arrays)
    Path("c.toml").write_text('[env.mine]\nid = "big.npz"\ngamma = 0.5\nmax_episode_steps = 2')
    command = "compare --config c.toml --algo q-learning --steps 10"
    minegrid(f"{command} --seeds 2")
    large_files = [
        path for path in Path("results").rglob("*.[nj][ps]*") if path.stat().st_size > 20_000
    ]
    assert [path.read_bytes() for path in large_files] == [Path("big.npz").read_bytes()]
    assert load_runs("results")[0].optimum == pytest.approx(1.5)

    np.savez_compressed("big.npz", **arrays | {"rewards": np.ones((100, 2), int)})
    assert "Reusing 2 of 3" in minegrid(f"{command} --seeds 3").stderr
    np.savez("big.npz", **arrays | {"rewards": np.zeros((100, 2))})
    assert "the env's file or code has changed" in minegrid(f"{command} --seeds 3").stderr

    shutil.copy("results/runs/mine/q-learning/seed-0.npz", "alone.npz")
    with pytest.raises(ValueError, match="is missing from"):
        load_run("alone.npz").env.make()


@pytest.mark.usefixtures("user_envs")
def test_worker_needs_neither_the_module_nor_the_mdp_on_its_disk(tmp_path):
    np.savez("switch.npz", **SWITCH_MDP)
    envs = ["user_envs:Lake-v0", "switch.npz"]
    jobs = Catalogue().create_jobs(envs, ["q-learning"], seeds=1, steps=10)
    Path("user_envs.py").write_text(MODULE_SOURCE.replace("SFG", "SFFG"))
    jobs += [*Catalogue().create_jobs(envs[:1], ["q-learning"], seeds=1, steps=10), jobs[0]]
    for name in ("user_envs.py", "switch.npz"):
        Path(name).unlink()
    worker_source = (
        "import pickle, sys; from minegrid_benchmarks.execution.training import train_model\n"
        "for job in pickle.load(sys.stdin.buffer): \n"
        "    run, model = train_model(job); print(run.optimum, model.observation_space.n)"
    )
    stdout = subprocess.check_output(
        [sys.executable, "-c", worker_source], input=pickle.dumps(jobs)
    )
    assert list(map(float, stdout.split())) == pytest.approx(
        [0.95, 3, OPTIMUM, 2, 0.95**2, 4, 0.95, 3]
    )


@pytest.mark.usefixtures("user_envs")
def test_local_env_module_with_declared_discount(minegrid):
    assert "Optimum: 0.950000" in minegrid("solve --env user_envs:Lake-v0").stdout
    command = "compare --env user_envs:Lake-v0 --algo reinforce --algo a2c --steps 50 --seeds 1"
    assert minegrid(command).exit_code == 0
    assert {(run.gamma, run.settings["gamma"]) for run in load_runs("results")} == {(0.95, 0.95)}
    Path("user_envs.py").write_text(MODULE_SOURCE.replace("SFG", "SG"))
    assert "the env's file or code has changed" in minegrid(command).stderr

    del sys.modules["user_envs"], gym.registry["Lake-v0"]
    assert minegrid("report").exit_code == 0
    assert "user_envs" not in sys.modules


def test_unimportable_module_gives_one_line_error(minegrid):
    Path("broken.py").write_text("def f(:")
    assert "broken: SyntaxError" in minegrid("solve --env broken:X-v0").stderr


@pytest.mark.usefixtures("user_envs")
def test_masked_model_is_scored_with_its_masks():
    Path("c.toml").write_text(
        '[algo.masked]\nclass = "sb3_contrib:MaskablePPO"\nn_steps = 16\nbatch_size = 16'
    )
    catalogue = Catalogue([Path("c.toml")])
    names = ["masked", "q-learning", "a2c"]
    jobs = catalogue.create_jobs(["user_envs:Masked-v0"], names, seeds=1, steps=16)
    masked_run, tabular_run, unmasked_run = (training.train_model(job)[0] for job in jobs)
    assert masked_run.optimum is unmasked_run.optimum is None
    assert (
        masked_run.curves["value"].max()
        == tabular_run.curves["value"].max()
        == 0
        < unmasked_run.curves["value"].max()
    )


def test_short_corridor_in_every_command(minegrid):
    options = "--env ShortCorridor-v0 --algo reinforce --steps 200"
    for command in (
        f"train {options} --out one",
        f"tune {options} --trials 1 --seeds 1",
        f"compare {options} --algo q-learning --seeds 1 --config tuned.toml",
        "report",
        "watch one --out a.gif",
        "watch random --env ShortCorridor-v0 --out a.gif",
    ):
        result = minegrid(command)
        assert result.exit_code == 0, result.output
    run = load_run("one")
    right_probability = float(run.policies[-1, 0, 1])
    assert run.get_final("value") == pytest.approx(
        -2 * (2 - right_probability) / (right_probability * (1 - right_probability)), rel=1e-4
    )
    assert run.span.uniform_value < run.span.best_value < run.optimum


def test_mdp_without_horizon_is_truncated_at_200_steps(minegrid):
    np.savez("loop.npz", transitions=[[[1.0]]], rewards=[[1.0]], gamma=1.0)
    for command in ("compare --seeds 1", "train --out one"):
        result = minegrid(f"{command} --env loop.npz --algo q-learning --steps 10")
        assert "truncated at 200 steps" in result.stderr
    assert load_run("one").optimum == load_runs("results")[0].optimum == pytest.approx(200)


@pytest.mark.parametrize(
    ("algo", "is_mask_aware"),
    [("maskable-ppo", True), ("q-learning", True), ("reinforce", True), ("ppo", False)],
)
def test_masked_mdp_is_scored_exactly(tmp_path, algo, is_mask_aware):
    rewards = [[-np.inf, -3.0, -1.0]]
    np.savez(
        tmp_path / "m.npz",
        transitions=np.ones((1, 3, 1)),
        rewards=rewards,
        max_episode_steps=1,
        gamma=1,
    )
    catalogue = Catalogue()
    jobs = catalogue.create_jobs([str(tmp_path / "m.npz")], seeds=1)
    assert "maskable-ppo" in [job.algorithm.name for job in jobs]
    [job] = catalogue.create_jobs([str(tmp_path / "m.npz")], [algo], seeds=1, steps=400)
    run, _ = training.train_model(job)
    assert run.span == pytest.approx((-2, -1))
    assert (run.policies[:, 0, 0] == 0).all() == is_mask_aware
    # The infeasible action 0 is executed as action 1.
    assert run.curves["value"] == pytest.approx(run.policies[:, 0] @ [-3, -3, -1], abs=1e-5)
    assert run.get_final("greedy_value") == -1 or not is_mask_aware
