"""REINFORCE's speed in non-default setups: with callbacks, files, other envs and wrappers."""

import tempfile
from contextlib import ExitStack
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common import callbacks, env_util
from stable_baselines3.common.monitor import Monitor
from timing import Comparison, measure_rates, print_comparisons, print_environment

from minegrid_agents import REINFORCE

GRID_ENV_ID, STEPS = "MineGrid6x6-v0", 200_000


def make_training_workload(make_env, callback=lambda: None, steps=STEPS):
    def run_workload():
        return REINFORCE("MlpPolicy", make_env(), seed=0).learn(steps, callback())

    return run_workload, run_workload().num_timesteps


def make_random_mdp():
    """200 states and 4 actions, each with 10 outcomes. Episodes last about 20 steps."""
    rng, transitions = np.random.default_rng(0), np.zeros((200, 4, 200))
    for row in transitions.reshape(-1, 200):
        row[rng.choice(200, 10, replace=False)] = rng.dirichlet(np.ones(10))
    arrays = {"transitions": transitions, "rewards": rng.normal(size=(200, 4))}
    return gym.make(
        "FiniteMDP-v0", **arrays, terminal=range(190, 200), ignore_terminal_rewards=True
    )


def compare_with_default_run(directory):
    def make_grid(**options):
        return gym.make(GRID_ENV_ID, **options)

    eval_env, mdp, taxi_env = (
        env_util.make_vec_env(GRID_ENV_ID),
        make_random_mdp(),
        gym.make("Taxi-v4"),
    )
    workloads = {"plain": make_training_workload(make_grid)}
    for every in (10_000, 1_000):
        workloads[f"`CheckpointCallback` every {every:,} steps"] = make_training_workload(
            make_grid, lambda every=every: callbacks.CheckpointCallback(every, directory)
        )
    workloads |= {
        "`EvalCallback` every 10,000 steps": make_training_workload(
            make_grid, lambda: callbacks.EvalCallback(eval_env, verbose=0)
        ),
        "A Monitor that writes a file": make_training_workload(
            lambda: Monitor(make_grid(), directory)
        ),
        "One-hot observations": make_training_workload(lambda: make_grid(observation="one-hot")),
        "FrozenLake-v1": make_training_workload(lambda: gym.make("FrozenLake-v1")),
        "Taxi-v4": make_training_workload(lambda: taxi_env),
        "`FiniteMDP-v0`, 200 states": make_training_workload(lambda: mdp),
    }
    rates = measure_rates(workloads, repeats=3)
    for name in list(workloads)[1:]:
        yield Comparison(name, "the plain run", rates[name], rates["plain"])


def make_stepping_workload(make_env, steps):
    """The same VecEnv with no learning, on random actions that are drawn beforehand."""
    envs = make_env()
    envs.action_space.seed(0)
    actions = np.array([[envs.action_space.sample()] for _ in range(steps)])

    def run_workload():
        envs.reset()
        for action in actions:
            envs.step(action)

    return run_workload, steps


def compare_with_stepping():
    def make_wrapped_env(env_id):
        return gym.wrappers.TransformReward(gym.make(env_id), lambda reward: reward / 10)

    for name, env in {
        "CartPole-v1": "CartPole-v1",
        "Pendulum-v1": "Pendulum-v1",
        "MountainCarContinuous-v0": "MountainCarContinuous-v0",
        "FrozenLake-v1 in `TransformReward`": lambda: make_wrapped_env("FrozenLake-v1"),
        "MineGrid in `TransformReward`": lambda: make_wrapped_env(GRID_ENV_ID),
    }.items():

        def make_env(env=env):
            return env_util.make_vec_env(env, seed=0)

        workloads = {
            "ours": make_training_workload(make_env, steps=30_000),
            "env": make_stepping_workload(make_env, 30_000),
        }
        rates = measure_rates(workloads, repeats=3)
        yield Comparison(name, "stepping it alone", rates["ours"], rates["env"])


if __name__ == "__main__":
    th.set_num_threads(1)
    print_environment("torch", "stable-baselines3", "numba")
    with ExitStack() as stack:
        # Saving and evaluation are stubbed, so only the overhead of calling the callbacks is timed.
        stack.enter_context(patch.object(REINFORCE, "save", lambda *_: None))
        stack.enter_context(patch.object(callbacks, "evaluate_policy", lambda *_, **__: ([0], [1])))
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        print_comparisons([*compare_with_default_run(directory), *compare_with_stepping()])
