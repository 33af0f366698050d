"""REINFORCE's training speed against SB3, JAX and NumPy. Needs the `train` extra and jax."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import jax_peer
import numpy as np
import torch as th
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.vec_env import VecNormalize
from timing import (
    Comparison,
    measure_rates,
    measure_seconds,
    print_comparisons,
    print_environment,
)

from gym_minegrid import generate_layout
from minegrid_agents import PRESETS, REINFORCE, make_vec_env, train_population

GRID_ENV_ID, STEPS = "MineGrid6x6-v0", 100_000


def make_training_workload(algorithm, make_env, steps, callback=None, **settings):
    """Return a function that builds and trains a model, and the steps that it takes."""

    def run_workload():
        model = algorithm("MlpPolicy", make_env(), seed=0, device="cpu", **settings)
        return model.learn(steps, callback)

    return run_workload, run_workload().num_timesteps


def on_step(*_):
    return True


def compare_with_sb3():
    def make_grid():
        return gym.make(GRID_ENV_ID)

    def make_normalized_grid():
        # A2C requires VecNormalize's reward scaling to solve GRID_ENV_ID.
        return VecNormalize(make_vec_env(GRID_ENV_ID, 16), norm_obs=False)

    policy_kwargs = {"net_arch": [128, 128], "activation_fn": th.nn.ReLU}
    a2c_settings = {
        "n_steps": 8,
        "learning_rate": 3e-3,
        "ent_coef": 0.01,
        "policy_kwargs": policy_kwargs,
    }
    rates = measure_rates(
        {
            "plain": make_training_workload(REINFORCE, make_grid, STEPS),
            "stepped": make_training_workload(REINFORCE, make_grid, STEPS, on_step),
            "native": make_training_workload(REINFORCE, lambda: make_vec_env(GRID_ENV_ID), STEPS),
            "A2C": make_training_workload(A2C, make_grid, 5_000),
            "PPO": make_training_workload(PPO, make_grid, 4_096),
            "A2C 16": make_training_workload(A2C, make_normalized_grid, 50_000, **a2c_settings),
        },
        repeats=3,
    )
    for peer in ("A2C", "PPO"):
        yield Comparison("MineGrid, `gym.make`", f"default {peer}", rates["plain"], rates[peer])
        work_label = "The same, with a callback at every step"
        yield Comparison(work_label, f"default {peer}", rates["stepped"], rates[peer])
    yield Comparison("MineGrid, native VecEnv", "A2C, 16 envs", rates["native"], rates["A2C 16"])

    for env_id, n_envs, steps in (
        ("CartPole-v1", 1, 50_000),
        ("CartPole-v1", 16, 200_000),
        ("FrozenLake-v1", 1, 50_000),
        ("Pendulum-v1", 1, 20_000),
    ):

        def make_env(env_id=env_id, n_envs=n_envs):
            return gym.make(env_id) if n_envs == 1 else make_vec_env(env_id, n_envs)

        workloads = {
            "ours": make_training_workload(REINFORCE, make_env, steps),
            "A2C": make_training_workload(A2C, make_env, steps // 8),
        }
        rates = measure_rates(workloads, repeats=2)
        work_label = f"{env_id}, {n_envs} env{'s' * (n_envs > 1)}"
        yield Comparison(work_label, "default A2C", rates["ours"], rates["A2C"])

    def make_large_map():
        return gym.make("MineGrid-v0", layout=generate_layout(100, 100, mines=0.02, seed=0))

    workloads = {
        "compiled": make_training_workload(REINFORCE, make_large_map, STEPS),
        "torch": make_training_workload(REINFORCE, make_large_map, 30_000, backend="torch"),
    }
    rates = measure_rates(workloads, repeats=2)
    yield Comparison("A 100×100 map", "our torch backend", rates["compiled"], rates["torch"])


def compare_with_jax():
    def make_process_workload(*arguments, **environment_variables):
        command = [sys.executable, *arguments]
        return lambda: subprocess.run(command, check=True, env=os.environ | environment_variables)

    def run_with_cold_cache():
        with tempfile.TemporaryDirectory() as cache_directory:
            make_process_workload("-c", training_code, NUMBA_CACHE_DIR=cache_directory)()

    training_code = (
        "from minegrid_agents import REINFORCE; "
        f"REINFORCE('MlpPolicy', '{GRID_ENV_ID}').learn({STEPS})"
    )
    peer = str(Path(__file__).with_name("jax_peer.py"))
    rates = measure_rates(
        {
            "ours": (make_process_workload("-c", training_code), STEPS),
            "JAX": (make_process_workload(peer), STEPS),
        },
        5,
    )
    yield Comparison("One seed, whole process", "JAX", rates["ours"], rates["JAX"])
    cold_cache_rate = (
        STEPS / measure_seconds({"cold": run_with_cold_cache}, repeats=1, warm=False)["cold"]
    )
    yield Comparison("The same, first run after installing", "JAX", cold_cache_rate, rates["JAX"])
    yield Comparison("The same", "our later runs", cold_cache_rate, rates["ours"])

    warm_workloads = {
        "ours": make_training_workload(REINFORCE, lambda: GRID_ENV_ID, STEPS),
        "JAX": (lambda: jax_peer.train_one_seed(0, STEPS), STEPS),
    }
    rates = measure_rates(warm_workloads)
    yield Comparison("One seed, warm", "JAX", rates["ours"], rates["JAX"])

    seeds = range(16)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        workloads = {
            "ours": lambda: train_population("MlpPolicy", GRID_ENV_ID, STEPS, seeds=seeds),
            "looped": lambda: [jax_peer.train_one_seed(seed, STEPS) for seed in seeds],
            "vmapped": lambda: jax_peer.train_vmapped(seeds, STEPS),
            "a thread per core": lambda: list(
                pool.map(jax_peer.train_one_seed, seeds, [STEPS] * 16)
            ),
        }
        rates = measure_rates(
            {name: (workload, 16 * STEPS) for name, workload in workloads.items()}, repeats=2
        )
    for name in ("looped", "vmapped", "a thread per core"):
        yield Comparison("16 seeds, warm", f"JAX, {name}", rates["ours"], rates[name])


def train_corridor_numpy(seed):
    """50 episodes of textbook REINFORCE on the corridor, as a student would write them."""
    rng, theta = np.random.default_rng(seed), np.zeros(7)
    for _ in range(50):
        right_probabilities, cell, trajectory = 1 / (1 + np.exp(-theta)), 2, []
        while 0 < cell < 6 and len(trajectory) < 12:
            action = int(rng.random() < right_probabilities[cell])
            trajectory.append((cell, action))
            cell += 2 * action - 1
        episode_return = {0: 0.4, 6: 1.0}.get(cell, 0.0)
        for cell, action in reversed(trajectory):
            theta[cell] += episode_return * (action - right_probabilities[cell])
            episode_return *= 0.9
    return theta


def train_corridor_population(**settings):
    options = PRESETS["textbook"] | settings
    seeds = range(10_000)
    return train_population("TabularPolicy", "Corridor7-v0", updates=50, seeds=seeds, **options)


if __name__ == "__main__":
    th.set_num_threads(1)  # one thread is fastest for every implementation at these sizes
    print_environment("torch", "stable-baselines3", "numba", "jax")
    print_comparisons(row for rows in (compare_with_sb3(), compare_with_jax()) for row in rows)
    loop = (lambda: [train_corridor_numpy(seed) for seed in range(1_000)]), 1_000
    rates = measure_rates({"ours": (train_corridor_population, 10_000), "NumPy": loop})
    work_label = "Corridor, 10,000 seeds × 50 episodes"
    print_comparisons(
        [Comparison(work_label, "NumPy loop", rates["ours"], rates["NumPy"])], "seeds/s"
    )
