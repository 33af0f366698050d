"""How `format-2/` was written. It needs commit a5fc6da on Python 3.11, and no test runs it."""

import os
import shutil
import subprocess
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common import envs

from minegrid_agents import PRESETS, REINFORCE, action_probabilities
from minegrid_benchmarks import compare

SMALL = {"policy_kwargs": {"net_arch": [16]}}
SMALL_CNN = {"features_extractor_kwargs": {"features_dim": 4}, "optimizer_class": th.optim.SGD}
SCHEDULES = {"learning_rate": lambda p: 1e-3 * p, "ent_coef": lambda p: 0.1 * p}
MODELS = {
    "grid": ("MlpPolicy", lambda: gym.make("MineGrid6x6-v0"), SMALL),
    "one-hot": ("MlpPolicy", lambda: gym.make("Corridor7-v0", observation="one-hot"), SMALL),
    "pendulum": ("MlpPolicy", lambda: gym.make("Pendulum-v1", max_episode_steps=10), SMALL),
    "table": ("TabularPolicy", lambda: gym.make("Corridor7-v0"), {}),
    "dict": ("MultiInputPolicy", lambda: envs.BitFlippingEnv(n_bits=3), SMALL),
    "image": (
        "CnnPolicy",
        lambda: envs.FakeImageEnv(screen_height=36, screen_width=36),
        {"policy_kwargs": SMALL_CNN},
    ),
    **{
        preset: ("MlpPolicy", lambda: gym.make("MineGrid6x6-v0"), SMALL | settings)
        for preset, settings in PRESETS.items()
    },
    "schedule": ("MlpPolicy", lambda: gym.make("MineGrid6x6-v0"), SMALL | SCHEDULES),
}
COMMANDS = [
    "compare --config settings.toml --algo small --algo a2c --seeds 2 --out comparison",
    "compare --config settings.toml --env icy --algo curious --algo custom --algo actor-critic"
    " --seeds 1 --out variants",
    "train --config settings.toml --env machine --algo small --out train",
    "tune --config settings.toml --env Corridor7-v0 --algo small --trials 2 --seeds 1",
]


def write_model(name, policy, make_env, settings):
    """Save the model, and beside it the results that this release computes from the file."""
    REINFORCE(policy, make_env(), seed=0, **settings).learn(40).save(f"models/{name}")
    model = REINFORCE.load(f"models/{name}", make_env())
    expected = {"parameters": model.policy.parameters_to_vector()[-2000:]}
    if isinstance(model.observation_space, gym.spaces.Discrete):
        continued = REINFORCE.load(f"models/{name}", make_env())
        continued.learn(300, reset_num_timesteps=False)
        expected |= {"policy": action_probabilities(continued), "steps": continued.num_timesteps}
    episodes = model.collect()
    episodes.rewards[-1] = 1
    model._current_progress_remaining = 1.0
    before = model.policy.parameters_to_vector()
    model.train(episodes)
    expected["change"] = (model.policy.parameters_to_vector() - before)[-2000:]
    for field, value in episodes._asdict().items():
        parts = value if isinstance(value, dict) else {"": value}
        expected |= {f"{field} {key}": part for key, part in parts.items()}
    np.savez_compressed(f"models/{name}", **expected)


if __name__ == "__main__":
    os.chdir(Path(__file__).with_name("format-2"))
    transitions = [[[0.8, 0.2], [1, 0]], [[0, 1], [1, 0]]]
    np.savez("machine.npz", transitions=transitions, rewards=[[5, -1], [2, -3]], gamma=0.9)
    for name, arguments in MODELS.items():
        write_model(name, *arguments)
    for command in COMMANDS:
        subprocess.run(["minegrid", *command.split()], check=True)
    scheduled = {"base": "reinforce", "learning_rate": SCHEDULES["learning_rate"], **SMALL}
    compare("Corridor7-v0", {"scheduled": scheduled}, seeds=1, steps=400, jobs=1, out="objects")
    # `minegrid report` rebuilds the rest; runs.csv stays as the expected table.
    for directory in ("comparison", "variants", "objects"):
        for path in [*Path(directory).iterdir(), *Path().glob("*/.lock")]:
            if path.name not in ("runs", "plan.json", "runs.csv"):
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
