"""Properties of an env that do not depend on a run, such as its range of values."""

from collections import deque
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from gym_minegrid.env_model import read_env
from gym_minegrid.env_resolver import EnvDefinition
from minegrid_benchmarks.runs import TIE_TOLERANCE, Span
lazy from gym_minegrid import exact
lazy from gym_minegrid.exact.graph import compute_distances

MAX_ASCENT_OPERATIONS = 10**8  # limits outcomes × steps × updates to a few seconds of CPU time
_TRUSTED_MODULES = ("gym_minegrid.", "gymnasium.envs.toy_text.")


def rebuild_env(definition: EnvDefinition) -> gym.Env[Any, Any] | None:
    """Create a stored env only if it is built in or toy-text, so reports execute no user code."""
    spec = gym.registry.get(definition.plain_id)
    is_trusted = spec is not None and str(spec.entry_point).startswith(_TRUSTED_MODULES)
    try:
        return definition.make() if is_trusted else None
    except ValueError:  # the MDP file is missing
        return None


def has_aliased_states(env: gym.Env[Any, Any]) -> bool:
    mdp = read_env(env).mdp
    return len(np.unique(mdp.observation)) < mdp.n_states


def compute_span(env: gym.Env[Any, Any], gamma: float, optimum: float) -> Span:
    """Return the values of the uniform policy and of the best policy that a learner can find."""
    env_model = read_env(env)
    operation_count = len(env_model.mdp.reward) * (env_model.max_episode_steps or 1)
    update_count = (
        min(1000, MAX_ASCENT_OPERATIONS // operation_count) if has_aliased_states(env) else 0
    )
    policies = exact.ascend(env, natural=True, gamma=gamma, updates=update_count)
    uniform_value = exact.evaluate(env, next(policies), gamma).value
    for final_policy in deque(policies, maxlen=1):
        final_value = exact.evaluate(env, final_policy, gamma).value
        if final_value - uniform_value > TIE_TOLERANCE * abs(uniform_value):
            return Span(uniform_value, final_value)
    return Span(uniform_value, optimum)


def compute_max_reward(definition: EnvDefinition) -> float:
    """Return the largest absolute reward of a step, or 1 if all rewards are 0."""
    try:
        with closing(definition.make()) as env:
            return float(abs(read_env(env).mdp.reward).max()) or 1.0
    except exact.UnsolvableError as error:
        raise ValueError(f"max_reward needs an env that can be solved: {error}") from None


def describe_unreachable_goal(env: gym.Env[Any, Any]) -> str:
    """Return a message if the goal is beyond the horizon, and otherwise ""."""
    try:
        env_model = read_env(env)
    except exact.UnsolvableError:
        return ""
    mdp, horizon = env_model.mdp, env_model.max_episode_steps
    states = np.arange(mdp.n_states).repeat(np.diff(mdp.first_outcome[:: mdp.n_actions]))
    is_possible = mdp.probability > 0
    is_continuing, is_start = is_possible & ~mdp.terminated, np.zeros(mdp.n_states, bool)
    is_start[mdp.starts[mdp.start_probability > 0]] = True
    distances = compute_distances(states[is_continuing], mdp.next_state[is_continuing], is_start)
    distances = distances[states[is_possible & mdp.success]]
    step_count = int(distances[distances >= 0].min()) + 1 if (distances >= 0).any() else 0
    if horizon is None or step_count <= horizon:
        return ""
    return (
        f"The goal is {step_count:,} steps away and episodes are truncated at {horizon:,}, so no "
        "run can reach it: raise the env's max_episode_steps."
    )


def compute_truncation_probability(
    env: gym.Env[Any, Any], policy: ArrayLike, gamma: float
) -> float | None:
    """Return the probability that an episode is truncated; None if the state is not observed."""
    mdp = read_env(env).mdp
    if not mdp.shows_state:
        return None
    # Both arrays are indexed by state-action pair.
    termination_probabilities = np.add.reduceat(
        mdp.probability * mdp.terminated, mdp.first_outcome[:-1]
    )
    expected_visits = exact.evaluate(env, policy, gamma).visitation[:, None] * np.asarray(policy)
    return float(
        1
        - expected_visits.reshape(-1, len(termination_probabilities)).sum(axis=0)
        @ termination_probabilities
    )
