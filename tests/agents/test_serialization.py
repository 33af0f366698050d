"""Saving never destroys the previous file, and loading never runs another Python's bytecode."""

import io
import sys
import zipfile
from pathlib import Path

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecNormalize

from minegrid_agents import REINFORCE, Episodes, action_probabilities, make_vec_env
from minegrid_agents.policies import MlpPolicy

STORED_MODELS = Path(__file__).parent.parent / "stored/format-2/models"


@pytest.mark.parametrize("save_policy", [False, True])
def test_a_failed_write_leaves_the_previous_file(save_policy, tmp_path):
    resource = pytest.importorskip("resource")
    model, path = REINFORCE("MlpPolicy", "Corridor7-v0"), tmp_path / "checkpoint.zip"
    save_function = model.policy.save if save_policy else model.save
    save_function(path)
    expected, original_rlimits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, original_rlimits[1]))
    try:
        with pytest.raises(OSError, match="checkpoint"):
            save_function(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_rlimits)
    assert path.read_bytes() == expected
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "expected"), [("a", "a.zip"), ("a.v2", "a.v2"), ("new/a", "new/a.zip")]
)
def test_save_follows_sb3s_suffix_rule(name, expected, tmp_path):
    REINFORCE("MlpPolicy", "Corridor7-v0").save(str(tmp_path / name))
    assert zipfile.is_zipfile(tmp_path / expected)
    assert REINFORCE.load(tmp_path / name).gamma == 0.9


def test_save_writes_through_a_symlink_and_to_an_open_file(tmp_path):
    model = REINFORCE("MlpPolicy", "Corridor7-v0")
    (tmp_path / "latest.zip").symlink_to(tmp_path / "target.zip")
    model.save(tmp_path / "latest")
    assert (tmp_path / "latest.zip").is_symlink()
    with (tmp_path / "open.zip").open("wb") as file:
        model.save(file)
        assert not file.closed
    for name in ("target", "open"):
        assert REINFORCE.load(tmp_path / name).gamma == 0.9


def test_schedules_from_python_3_11_are_not_unpickled(monkeypatch):
    monkeypatch.setattr(cloudpickle.cloudpickle, "_make_function", None)
    model = REINFORCE.load(STORED_MODELS / "schedule", gym.make("MineGrid6x6-v0"))
    model.save(file := io.BytesIO())
    model = REINFORCE.load(file, gym.make("MineGrid6x6-v0"))
    expected, step_count = np.load(STORED_MODELS / "schedule.npz"), model.num_timesteps
    initial_weights = model.policy.parameters_to_vector()
    assert np.array_equal(initial_weights[-2000:], expected["parameters"])
    for name, schedule in (("learning_rate", lambda p: 1e-3 * p), ("ent_coef", lambda p: 0.1 * p)):
        with pytest.raises(ValueError, match=rf"Python 3\.11.*set model\.{name}"):
            model.learn(100)
        setattr(model, name, schedule)
    assert model.num_timesteps == step_count

    model._current_progress_remaining = 1.0
    model.train(Episodes(*(expected.get(f"{field} ") for field in Episodes._fields)))
    weight_change = (model.policy.parameters_to_vector() - initial_weights)[-2000:]
    assert abs(weight_change - expected["change"]).sum() < 1e-3 * abs(expected["change"]).sum()


@pytest.mark.parametrize("name", ["policy_kwargs", "policy_class"])
def test_other_code_from_another_python_must_be_replaced(name):
    class LocalPolicy(MlpPolicy):
        pass

    policy = LocalPolicy if name == "policy_class" else MlpPolicy
    policy_kwargs = {"activation_fn": lambda: th.nn.Tanh()} if name == "policy_kwargs" else {}
    model = REINFORCE(policy, "Corridor7-v0", policy_kwargs=policy_kwargs)
    model.save(original_file := io.BytesIO())
    version = "Python: {}.{}".format(*sys.version_info).encode()
    with (
        zipfile.ZipFile(original_file) as source_archive,
        zipfile.ZipFile(file := io.BytesIO(), "w") as target_archive,
    ):
        for member in source_archive.namelist():
            target_archive.writestr(
                member, source_archive.read(member).replace(version, b"Python: 3.14")
            )
    with pytest.raises(ValueError, match=rf"Python 3\.14.*custom_objects.*{name}"):
        REINFORCE.load(file)
    loaded_model = REINFORCE.load(file, custom_objects={name: getattr(model, name)})
    assert np.array_equal(action_probabilities(loaded_model), action_probabilities(model))


@pytest.mark.parametrize("algorithm", [REINFORCE, PPO])
def test_empty_observation_statistics_are_refused(algorithm, tmp_path):
    def make_env():
        return make_vec_env("Corridor7-v0", env_kwargs={"observation": "one-hot"})

    options = {"n_steps": 64} if algorithm is PPO else {}
    model = algorithm("MlpPolicy", VecNormalize(make_env()), seed=0, device="cpu", **options)
    model.set_logger(Logger(None, []))
    model.learn(128).save(tmp_path / "model")
    model.env.save(tmp_path / "statistics.pkl")
    for is_training in (True, False):
        env = VecNormalize(make_env(), training=is_training)
        env.reset()
        with pytest.raises(ValueError, match=r"VecNormalize\.load"):
            action_probabilities(algorithm.load(tmp_path / "model", env))
    env = VecNormalize.load(tmp_path / "statistics.pkl", make_env())
    loaded_model = algorithm.load(tmp_path / "model", env)
    assert np.array_equal(action_probabilities(loaded_model), action_probabilities(model))
