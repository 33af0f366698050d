"""Measure REINFORCE's final policies, and its sample efficiency on vector observations.

    python benchmarks/learning.py

No setting was chosen on these seeds. It takes about four minutes on one core.
"""

import math

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common import envs
from stable_baselines3.common.evaluation import evaluate_policy

from gym_minegrid import exact
from minegrid_agents import PRESETS, REINFORCE, make_vec_env, train_population

FIRST_SEED = 300
CONTROL_THRESHOLDS = {"CartPole-v1": 475, "Acrobot-v1": -100, "Pendulum-v1": -250}
MAX_CONTROL_STEPS, EVALUATION_INTERVAL = 300_000, 10_000
# Name -> env factory, timestep count and gamma, as in SB3's tests, which require a return of 90.
IDENTITY_TASKS = {
    "MultiDiscrete": (lambda: envs.IdentityEnvMultiDiscrete(4), 2_500, 0.4),
    "MultiBinary": (lambda: envs.IdentityEnvMultiBinary(4), 2_500, 0.4),
    "Box": (lambda: envs.IdentityEnvBox(eps=0.5), 2_000, 0.95),
}


def get_seeds(seed_count):
    return range(FIRST_SEED, FIRST_SEED + seed_count)


def count_optimal_policies(settings, env_id, steps):
    """Return how many of 100 seeds end with an optimal greedy policy."""
    env = gym.make(env_id)
    policies = train_population("MlpPolicy", env, steps, seeds=get_seeds(100), **settings).policies
    return sum(exact.evaluate(env, exact.greedy(policy)).regret < 1e-6 for policy in policies)


def evaluate_greedy_policy(model, make_env):
    """Return the mean return of 20 greedy episodes, from seeds that training does not use."""
    eval_envs = make_vec_env(make_env, 20, seed=10**6 + 100 * model.seed)
    return evaluate_policy(model, eval_envs, 20)[0]


def measure_steps_to_threshold(settings, env_id, seed):
    model = REINFORCE("MlpPolicy", env_id, seed=seed, **settings)
    for steps in range(EVALUATION_INTERVAL, MAX_CONTROL_STEPS + 1, EVALUATION_INTERVAL):
        model.learn(max(0, steps - model.num_timesteps), reset_num_timesteps=False)
        if evaluate_greedy_policy(model, env_id) >= CONTROL_THRESHOLDS[env_id]:
            return steps
    return math.inf


def measure_final_return(settings, make_env, steps, seed):
    env = make_env if isinstance(make_env, str) else make_env()
    model = REINFORCE("MlpPolicy", env, seed=seed, **settings).learn(steps)
    return evaluate_greedy_policy(model, make_env)


def print_results():
    for name in ("defaults", "actor-critic", "clipped", "explore"):
        for env_id, steps in (("MineGrid6x6-v0", 100_000), ("Corridor7-v0", 10_000)):
            count = count_optimal_policies(PRESETS.get(name, {}), env_id, steps)
            print(f"{name}, {env_id}: optimal greedy policy in {count}/100", flush=True)
    returns = [
        measure_final_return({}, "CartPole-v1", MAX_CONTROL_STEPS, seed) for seed in get_seeds(10)
    ]
    solved_count = sum(final_return >= 475 for final_return in returns)
    print(f"defaults, CartPole-v1: final return of 475 in {solved_count}/10")
    for env_id, threshold in CONTROL_THRESHOLDS.items():
        steps = [
            measure_steps_to_threshold(PRESETS["clipped"], env_id, seed) for seed in get_seeds(10)
        ]
        summary = f"{np.isfinite(steps).sum()}/10, median {np.median(steps):,.0f} steps"
        print(f"clipped, {env_id}: {threshold} in {summary}", flush=True)
    for name, (make_env, steps, gamma) in IDENTITY_TASKS.items():
        settings = PRESETS["clipped"] | {"gamma": gamma}
        returns = [measure_final_return(settings, make_env, steps, seed) for seed in get_seeds(10)]
        solved_count = sum(final_return >= 90 for final_return in returns)
        print(f"clipped, {name} identity env: 90 in {solved_count}/10", flush=True)


if __name__ == "__main__":
    th.set_num_threads(1)
    print_results()
