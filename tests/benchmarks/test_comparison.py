"""`compare`, as a script or a notebook calls it."""

import math
import os
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from stable_baselines3 import A2C

from minegrid_benchmarks import compare
from minegrid_benchmarks.runs import load_runs

pytestmark = pytest.mark.usefixtures("minegrid", "no_charts")
QUICK_OPTIONS = {"steps": 100, "seeds": 2, "quiet": True}

# This script defines an env, a class and a schedule, and has no `__main__` guard.
SCRIPT_SOURCE = """
import gymnasium as gym, torch
from gymnasium.envs.toy_text import FrozenLakeEnv
from stable_baselines3 import A2C
from minegrid_benchmarks import compare, report
report.write_report = lambda *args, **kwargs: None

class TinyLake(FrozenLakeEnv):
    def __init__(self):
        super().__init__(desc=["SG"], is_slippery=False)

gym.register("TinyLake-v0", entry_point=TinyLake, max_episode_steps=1)
BIAS = 50.0

class BiasedA2C(A2C):
    def _setup_model(self):
        super()._setup_model()
        assert self.lr_schedule(1) == 0.125 and self.policy.activation_fn is torch.nn.ELU
        self.policy.action_net.bias.data[2] = BIAS

custom = {"learning_rate": lambda p: p / 8, "policy_kwargs": {"activation_fn": torch.nn.ELU}}
rows = {"mine": {"class": BiasedA2C, **custom}}
result = compare("TinyLake-v0", rows, steps=5, seeds=1, jobs=1, quiet=True)
print([round(row["value"], 6) for row in result.rows])
"""


def test_import_loads_no_heavy_dependencies():
    code = (
        "import sys; from minegrid_benchmarks import compare; "
        "print({'torch', 'scipy', 'matplotlib', 'pandas', 'numba', 'pygame'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_rows_and_curves_match_cli_and_load_in_pandas(minegrid, capsys):
    Path("m.txt").write_text("S.\n.G", "utf-8")
    envs = {"icy": {"id": Path("m.txt"), "slip": np.float64(0.2)}, "CartPole-v1": {}}
    result = compare(envs, {"a2c": {"n_envs": 2}, "q": "q-learning"}, **QUICK_OPTIONS)
    assert capsys.readouterr() == ("", "")
    run_records, curves = pd.DataFrame(result.rows), pd.DataFrame(result.curves)
    assert list(run_records.status) == ["finished"] * 6 + ["unsupported"] * 2
    assert run_records.regret.dtype == curves.regret.dtype == float
    assert list(run_records.regret.isna()) == [False] * 4 + [True] * 4
    final_checkpoints = curves.groupby(["env", "algo", "seed"], sort=False).last()
    assert list(final_checkpoints.value) == list(run_records.value.dropna())
    assert "icy (slip=0.2)" in result.answer
    assert result.report.is_file()

    Path("c.toml").write_text(
        '[env.icy]\nid = "m.txt"\nslip = 0.2\n[algo.q]\nbase = "q-learning"', "utf-8"
    )
    minegrid("compare --config c.toml --algo q --steps 100 --seeds 2 --out from_cli")
    cli_rows = pd.read_csv("from_cli/runs.csv")
    assert list(cli_rows.columns) == list(run_records.columns)
    assert list(cli_rows.mean_value) == pytest.approx(list(run_records.mean_value[2:4]))


def test_only_requested_runs_are_returned():
    compare("Corridor7-v0", "q-learning", **QUICK_OPTIONS)
    result = compare("Corridor7-v0", A2C, **QUICK_OPTIONS)
    assert [row["algo"] for row in result.rows] == ["A2C", "A2C"]
    assert "q-learning" in result.report.read_text("utf-8")


def test_mdp_as_a_file_or_as_arrays():
    arrays = {"transitions": np.full((2, 2, 2), 0.5), "rewards": np.eye(2), "gamma": 0.5}
    np.savez("m.npz", **arrays)
    result = compare(
        {"m.npz": {}, "arrays": {"id": "FiniteMDP-v0", **arrays}}, "q-learning", **QUICK_OPTIONS
    )
    assert [row["value"] + row["regret"] for row in result.rows] == pytest.approx([2] * 4)
    assert math.isnan(result.rows[0]["goal"])


def test_non_toml_settings_are_accepted():
    custom_settings = {"train_freq": (1, "episode"), "n_envs": 1, "max_grad_norm": math.inf}
    assert (
        compare("Corridor7-v0", {"dqn": custom_settings}, **QUICK_OPTIONS).rows[0]["status"]
        == "finished"
    )


def test_class_resumes_until_its_behaviour_changes():
    def create_variant(factor):
        class Mine(A2C):
            def train(self):
                self.ent_coef *= factor
                super().train()

        return Mine

    compare("Corridor7-v0", create_variant(0.5), **QUICK_OPTIONS)
    assert (
        len(compare("Corridor7-v0", create_variant(0.5), **QUICK_OPTIONS | {"seeds": 3}).rows) == 3
    )
    with pytest.raises(ValueError, match="already contains other results for Mine"):
        compare("Corridor7-v0", create_variant(0.6), **QUICK_OPTIONS)
    with pytest.raises(ValueError, match="two algorithms are named Mine"):
        compare("Corridor7-v0", [create_variant(0.5), create_variant(0.6)], **QUICK_OPTIONS)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"envs": gym.make("Corridor7-v0")}, TypeError, "gym.register"),
        ({"algorithms": [lambda env: None]}, TypeError, "a name or a class"),
        ({"algorithms": torch.nn.ReLU}, ValueError, "not a subclass"),
        ({"algorithms": {"a2c": {"n_step": 3}}}, ValueError, "did you mean 'n_steps'"),
        ({"algorithms": {"a2c": {"tensorboard_log": threading.Lock()}}}, ValueError, "be sent"),
        ({"envs": {"MineGrid6x6-v0": {"slipp": 0.1}}}, ValueError, "Did you mean 'slip'"),
    ],
)
def test_invalid_arguments_raise_before_training(arguments, error, message):
    with pytest.raises(error, match=message):
        compare(**arguments, **QUICK_OPTIONS)
    assert not list(Path().rglob("*.npz"))


def test_script_class_and_env_run_in_worker_and_resume_in_new_process(workspace):
    def run_python(*arguments):
        environment = os.environ | {"PYTHONHASHSEED": "random"}
        return workspace.wait_for_result(workspace.spawn(*arguments, env=environment))

    Path("study.py").write_text(SCRIPT_SOURCE)
    result = run_python("study.py")
    assert (result.stdout, result.stderr) == ("[1.0]\n", "")
    [run] = load_runs("results")
    assert run.settings["policy_kwargs"] == {"activation_fn": "torch.nn.modules.activation:ELU"}

    # Execute the script without a source file, as a notebook does. `jobs=0` raises immediately
    # after the reuse notice.
    source = SCRIPT_SOURCE.replace("jobs=1, quiet=True", "jobs=0").replace(
        "=TinyLake,", '="__main__:TinyLake",'
    )
    assert "Reusing 1 of 1" in run_python("-c", "\n\n" + source).stderr


def test_changed_wrapper_argument_is_refused(monkeypatch):
    def compare_clipped(max_reward):
        wrappers = (gym.wrappers.ClipReward.wrapper_spec(min_reward=0, max_reward=max_reward),)
        spec = replace(gym.spec("FrozenLake-v1"), id="Clipped-v0", additional_wrappers=wrappers)
        monkeypatch.setitem(gym.registry, "Clipped-v0", spec)
        compare("Clipped-v0", "q-learning", steps=1, seeds=1, quiet=True)

    compare_clipped(1)
    compare_clipped(1)
    with pytest.raises(ValueError, match="the env's file or code has changed"):
        compare_clipped(0.01)
