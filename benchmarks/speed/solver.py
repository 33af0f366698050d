"""Time exact evaluation against SB3's `evaluate_policy`, and show how the solver scales.

    python benchmarks/speed/solver.py

Needs the `train` extra.
"""

import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from timing import (
    Comparison,
    Work,
    measure_rates,
    measure_seconds,
    print_comparisons,
    print_environment,
    print_table,
)

from gym_minegrid import exact, generate_layout
from minegrid_agents import action_probabilities

GRID_ENV_ID = "MineGrid6x6-v0"
EXACT_CALLS = 100
# (side length, horizon): a 100×100 baseline, then 4× its horizon, then 10× its cell count. `solve`
# stops when the values converge, so its cost can be sublinear in the horizon.
PROBLEM_SIZES = [(100, 500), (100, 2000), (316, 500)]


def fit_model(policy: np.ndarray) -> A2C:
    """SB3's default network, fitted to `policy`."""
    model = A2C("MlpPolicy", GRID_ENV_ID, seed=0, device="cpu")
    optimizer = torch.optim.Adam(model.policy.parameters(), 0.01)
    for _ in range(200):
        distribution = model.policy.get_distribution(torch.arange(len(policy))).distribution
        assert isinstance(distribution, torch.distributions.Categorical)
        optimizer.zero_grad()
        torch.autograd.backward(-(torch.as_tensor(policy) * distribution.logits).sum())
        optimizer.step()
    return model


def evaluate_repeatedly(env: gym.Env, policy: Callable[[], np.ndarray]) -> None:
    for _ in range(EXACT_CALLS):
        evaluation = exact.evaluate(env, policy())
        _ = (
            evaluation.value,
            evaluation.regret,
            evaluation.undiscounted,
            evaluation.success_rate,
            evaluation.length,
        )


def compare_evaluation() -> Iterator[Comparison]:
    env = gym.make(GRID_ENV_ID)
    for name, policy in {
        "optimal policy": exact.solve(env).policy,
        "stalling policy": np.eye(4)[[0] * 36],
    }.items():
        model = fit_model(policy)
        policy_table = action_probabilities(model)
        evaluate_by_sampling = partial(
            evaluate_policy, model, n_eval_episodes=100, deterministic=False
        )
        rates = measure_rates(
            {
                "array": (partial(evaluate_repeatedly, env, policy_table.copy), EXACT_CALLS),
                "model": (
                    partial(evaluate_repeatedly, env, partial(action_probabilities, model)),
                    EXACT_CALLS,
                ),
                "1 env": (partial(evaluate_by_sampling, make_vec_env(GRID_ENV_ID, 1, seed=0)), 1),
                "16 envs": (
                    partial(evaluate_by_sampling, make_vec_env(GRID_ENV_ID, 16, seed=0)),
                    1,
                ),
            },
            repeats=5,
        )
        work = f"`evaluate`, {name} ({exact.evaluate(env, policy_table).length:.0f} steps)"
        peer_label = "`evaluate_policy`, 100 episodes"
        yield Comparison(work, peer_label, rates["array"], rates["1 env"])
        with_network = "The same, with `action_probabilities`"
        yield Comparison(with_network, peer_label, rates["model"], rates["1 env"])
        yield Comparison(with_network, f"{peer_label} on 16 envs", rates["model"], rates["16 envs"])


def measure_peak_bytes(work: Work) -> int:
    tracemalloc.start()
    work()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes


def call_with_new_env(
    call: Callable[[gym.Env, np.ndarray], object], layout: str, horizon: int
) -> None:
    """Each call gets a new env, so that nothing is cached."""
    env = gym.make("MineGrid-v0", layout=layout, slip=0.1, max_episode_steps=horizon)
    call(env, np.full((len(layout) - layout.count("\n"), 4), 0.25))


def measure_scaling() -> Iterator[list[str | float]]:
    calls: dict[str, Callable[[gym.Env, np.ndarray], object]] = {
        "solve(env).value": lambda env, _: exact.solve(env).value,
        "solve(env).policy": lambda env, _: exact.solve(env).policy,
        "evaluate": exact.evaluate,
        "policy_gradient": exact.policy_gradient,
    }
    for name, call in calls.items():
        for side_length, horizon in PROBLEM_SIZES:
            layout = generate_layout(side_length, side_length, mines=0.02, lightning=0, seed=0)
            work = partial(call_with_new_env, call, layout, horizon)
            peak_bytes, seconds = (
                measure_peak_bytes(work),
                measure_seconds({name: work}, 2, warm=False)[name],
            )
            per_state_step = seconds / (side_length**2 * horizon) * 1e9
            size_label = f"{side_length}×{side_length}"
            yield [
                f"`{name}`",
                size_label,
                horizon,
                seconds,
                per_state_step,
                peak_bytes / 1e6,
                peak_bytes / side_length**2,
            ]


if __name__ == "__main__":
    torch.set_num_threads(1)  # one thread is fastest for a network of this size
    print_environment("numpy", "stable-baselines3", "torch")
    print_comparisons(compare_evaluation(), unit="policies/s")
    costs = ["Seconds", "ns per state and step", "Peak MB", "Bytes per state"]
    print_table(["Call", "Map", "Step limit", *costs], measure_scaling())
