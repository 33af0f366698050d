"""How `format-1/` was written. It needs commit 636ff62, and is not run by the tests."""

import os
import shutil
import subprocess
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common import envs

from minegrid_agents import REINFORCE, action_probabilities

SMALL = {"net_arch": [16]}
SMALL_CNN = {"features_extractor_kwargs": {"features_dim": 4}, "optimizer_class": th.optim.SGD}
MODELS = {
    "grid": ("MlpPolicy", lambda: gym.make("MineGrid6x6-v0"), SMALL),
    "one-hot": ("MlpPolicy", lambda: gym.make("Corridor7-v0", observation="one-hot"), SMALL),
    "pendulum": ("MlpPolicy", lambda: gym.make("Pendulum-v1", max_episode_steps=10), SMALL),
    "table": ("TabularPolicy", lambda: gym.make("Corridor7-v0"), {}),
    "dict": ("MultiInputPolicy", lambda: envs.BitFlippingEnv(n_bits=3), SMALL),
    "image": ("CnnPolicy", lambda: envs.FakeImageEnv(screen_height=36, screen_width=36), SMALL_CNN),
}
COMMANDS = [
    "compare --config settings.toml --algo small --algo a2c --seeds 2 --out comparison",
    "train --config settings.toml --env icy --algo small --out train",
    "tune --config settings.toml --env Corridor7-v0 --algo small --trials 2 --seeds 1",
]


def write_model(name, policy, make, options):
    """The model, and beside it what that release went on to do with it."""
    model = REINFORCE(policy, make(), episodes_per_update=2, seed=0, policy_kwargs=options)
    model.learn(40).save(f"models/{name}")
    model = REINFORCE.load(f"models/{name}", make())
    facts = {}
    if name in ("grid", "table"):
        going_on = REINFORCE.load(f"models/{name}", make()).learn(300, reset_num_timesteps=False)
        facts = {"policy": action_probabilities(going_on), "steps": going_on.num_timesteps}
    observations, actions, rewards, lengths = episodes = model.collect()
    episodes.rewards[-1] = 1
    model._current_progress_remaining = 1.0
    before = model.policy.parameters_to_vector()
    model.train(episodes)
    parts = observations if isinstance(observations, dict) else {"": observations}
    facts |= {f"observations {key}": part for key, part in parts.items()}
    change = (model.policy.parameters_to_vector() - before)[-2000:]
    batch = {"actions": actions, "rewards": rewards, "lengths": lengths}
    np.savez_compressed(f"models/{name}", change=change, **batch, **facts)


if __name__ == "__main__":
    os.chdir(Path(__file__).with_name("format-1"))
    for name, recipe in MODELS.items():
        write_model(name, *recipe)
    for command in COMMANDS:
        subprocess.run(["minegrid", *command.split()], check=True)
    # What `minegrid report` rebuilds is left out, but for the table to compare with.
    for path in [*Path("comparison").iterdir(), *Path().glob("*/.lock")]:
        if path.name not in ("runs", "plan.json", "runs.csv"):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
