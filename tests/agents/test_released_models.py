"""Models saved by a release load completely, and resume training as they did in that release."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common import envs

from minegrid_agents import REINFORCE, Episodes, action_probabilities

STORED_DIRECTORY = Path(__file__).parent.parent / "stored"
ENVS = {
    "grid": lambda: gym.make("MineGrid6x6-v0"),
    "one-hot": lambda: gym.make("Corridor7-v0", observation="one-hot"),
    "pendulum": lambda: gym.make("Pendulum-v1", max_episode_steps=10),
    "table": lambda: gym.make("Corridor7-v0"),
    "dict": lambda: envs.BitFlippingEnv(n_bits=3),
    "image": lambda: envs.FakeImageEnv(screen_height=36, screen_width=36),
}
PRESET_NAMES = ["textbook", "explore", "actor-critic", "clipped"]


def list_models(names):
    return [f"format-1/models/{name}" for name in names] + [
        f"format-2/models/{name}" for name in (*names, *PRESET_NAMES)
    ]


def load_model(path):
    """Return the stored model, and the arrays that its release computed from it."""
    make_env = ENVS.get(Path(path).name, ENVS["grid"])
    return REINFORCE.load(STORED_DIRECTORY / path, make_env()), np.load(
        STORED_DIRECTORY / f"{path}.npz"
    )


def read_episodes(arrays):
    """Rebuild the stored batch. An array's name is its field, then its key in a Dict space."""
    fields = {}
    for name, array in arrays.items():
        field, _, key = name.partition(" ")
        if key:
            fields.setdefault(field, {})[key] = array
        elif field in Episodes._fields:
            fields[field] = array
    return Episodes(**fields)


@pytest.mark.parametrize("path", list_models(ENVS))
def test_the_same_batch_makes_the_same_update(path):
    """This requires restoring the weights, the critic, the optimizer state and all settings."""
    model, expected = load_model(path)
    initial_weights = model.policy.parameters_to_vector()
    model._current_progress_remaining = 1.0
    model.train(read_episodes(expected))
    weight_change = (model.policy.parameters_to_vector() - initial_weights)[-2000:]
    assert abs(weight_change - expected["change"]).sum() < 1e-3 * abs(expected["change"]).sum()

    initial_timesteps = model.num_timesteps
    assert model.learn(20, reset_num_timesteps=False).num_timesteps >= initial_timesteps + 20


@pytest.mark.parametrize("path", list_models(["grid", "table"]))
def test_training_continues_as_in_the_release(path):
    model, expected = load_model(path)
    if path.startswith("format-2"):  # format 2's default schedule restarted at each `learn` call
        budget_fraction, initial_ent_coef = 300 / (model.num_timesteps + 300), model.ent_coef
        model.ent_coef = lambda progress: max(
            0, initial_ent_coef * (progress - 0.2 * budget_fraction) / 0.8
        )
    model.learn(300, reset_num_timesteps=False)
    assert model.num_timesteps == expected["steps"]
    assert action_probabilities(model) == pytest.approx(expected["policy"], abs=1e-5)
