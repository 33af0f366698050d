"""Time the envs against their peers, with random actions drawn beforehand and resets counted."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common import env_util
from stable_baselines3.common.vec_env import DummyVecEnv
from timing import (
    Comparison,
    Work,
    measure_rates,
    print_comparisons,
    print_environment,
    print_table,
)

from gym_minegrid import generate_layout
from minegrid_agents import make_vec_env

GRID_ENV_ID = "MineGrid6x6-v0"
MINIGRID = "minigrid:MiniGrid-Empty-6x6-v0"
N_ENVS = 1024

Workload = tuple[Work, float]


def sample_actions(n_actions: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(n_actions, size=shape)


def make_env_workload(env: Any, steps: int, render: bool = False) -> Workload:
    actions = sample_actions(env.action_space.n, steps).tolist()
    env.reset(seed=0)

    def run_workload() -> None:
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if render:
                env.render()
            if terminated or truncated:
                env.reset()

    return run_workload, steps


def make_vector_workload(envs: Any, n_envs: int, n_actions: int, n_calls: int) -> Workload:
    actions = list(sample_actions(n_actions, n_calls, n_envs))
    envs.reset()

    def run_workload() -> None:
        for batch in actions:
            envs.step(batch)

    return run_workload, n_calls * n_envs


def compare_workloads(
    work_label: str, own_workload: Workload, peers: dict[str, Workload]
) -> Iterator[Comparison]:
    rates = measure_rates({"ours": own_workload} | peers)
    return (Comparison(work_label, name, rates["ours"], rates[name]) for name in peers)


def run_comparisons() -> Iterator[Comparison]:
    yield from compare_workloads(
        "`step` through `gym.make`",
        make_env_workload(gym.make(GRID_ENV_ID), 200_000),
        {
            "FrozenLake-v1": make_env_workload(gym.make("FrozenLake-v1"), 20_000),
            "MiniGrid-Empty-6x6-v0": make_env_workload(gym.make(MINIGRID), 2000),
        },
    )
    cartpole_envs = gym.make_vec("CartPole-v1", N_ENVS, vectorization_mode="vector_entry_point")
    yield from compare_workloads(
        "`make_vec`, 1,024 envs",
        make_vector_workload(gym.make_vec(GRID_ENV_ID, N_ENVS), N_ENVS, 4, 2000),
        {
            "Gymnasium's native CartPole vector": make_vector_workload(
                cartpole_envs, N_ENVS, 2, 1000
            )
        },
    )
    # MDPVecEnv records episode statistics, like SB3's `make_vec_env` and unlike DummyVecEnv.
    unmonitored_envs = DummyVecEnv([partial(gym.make, GRID_ENV_ID)] * 16)
    yield from compare_workloads(
        "SB3 VecEnv, 16 envs",
        make_vector_workload(make_vec_env(GRID_ENV_ID, 16), 16, 4, 4000),
        {
            "DummyVecEnv from SB3's `make_vec_env`": make_vector_workload(
                env_util.make_vec_env(GRID_ENV_ID, 16), 16, 4, 1000
            ),
            "DummyVecEnv with no Monitor": make_vector_workload(unmonitored_envs, 16, 4, 1000),
        },
    )
    grid_env, minigrid_env = (
        gym.make(name, render_mode="rgb_array") for name in (GRID_ENV_ID, MINIGRID)
    )
    workload, peer = (
        make_env_workload(grid_env, 1000, render=True),
        make_env_workload(minigrid_env, 300, render=True),
    )
    our_size, peer_size = (
        "{1}×{0}".format(*np.shape(env.render())) for env in (grid_env, minigrid_env)
    )
    yield from compare_workloads(
        f"`step` and an `rgb_array` frame, {our_size}",
        workload,
        {f"MiniGrid-Empty-6x6-v0, {peer_size}": peer},
    )


def measure_import_milliseconds() -> float:
    """The minimum time, over new processes, to import gym_minegrid after Gymnasium."""
    code = (
        "import gymnasium, time; start = time.perf_counter(); import gym_minegrid; "
        "print(time.perf_counter() - start)"
    )
    return 1000 * min(
        float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(7)
    )


def measure_map_sizes() -> Iterator[list[str | float]]:
    """With one start state a random policy stays local; with many it reads all of the tables."""
    workloads = {}
    for side_length, pickup_count in [(6, 2), (100, 2), (316, 2), (1000, 1000)]:
        layout = generate_layout(
            side_length, side_length, mines=0.02, lightning=pickup_count, seed=0
        )
        cells = np.array(list(layout))
        cells[np.flatnonzero(cells == ".")[::10]] = "S"
        for start_label, layout_text in {
            "one start": layout,
            "a tenth of cells starts": "".join(cells),
        }.items():
            name = f"{side_length:,}×{side_length:,}, {pickup_count:,} lightning, {start_label}"
            envs = gym.make_vec("MineGrid-v0", N_ENVS, layout=layout_text)
            workloads[name] = make_env_workload(
                gym.make("MineGrid-v0", layout=layout_text), 100_000
            )
            workloads[f"{name} vector"] = make_vector_workload(envs, N_ENVS, 4, 500)
    rates = measure_rates(workloads)
    for name in sorted(list(workloads)[::2], key=lambda name: "one start" not in name):
        yield [name, 1e9 / rates[name], 1e9 / rates[f"{name} vector"]]


if __name__ == "__main__":
    print_environment("numpy", "gymnasium", "stable-baselines3", "minigrid")
    print_comparisons(run_comparisons())
    print_table(["Import", "ms"], [["`gym_minegrid`", measure_import_milliseconds()]])
    print_table(["Map", "ns a step, one env", "ns a step, 1,024 envs"], measure_map_sizes())
