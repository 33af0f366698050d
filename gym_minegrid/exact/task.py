"""Conversion of an env to a solver task, with validation of its size."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import gymnasium as gym
import numpy as np

from gym_minegrid.env_model import UnsolvableError, get_declared_gamma, read_env
from gym_minegrid.exact.problem import MAX_STATES, FlatModel, Problem, sum_by_index
from gym_minegrid.mdp.model import MDP
from gym_minegrid.validation import validate_float

MAX_HORIZON = 100_000
MAX_STATE_STEPS = 10**9
MAX_OUTCOME_STEPS = 12 * 10**9

_problem_cache: WeakKeyDictionary[MDP, dict[tuple[bool, bool], Problem]] = WeakKeyDictionary()


class Task(NamedTuple):
    problem: Problem
    gamma: float
    horizon: int | None


def read_task(env: gym.Env[Any, Any], gamma: float | None) -> Task:
    env_model = read_env(env)
    mdp, observes_pickups = env_model.mdp, env_model.observes_pickups
    if gamma is None and (gamma := get_declared_gamma(env)) is None:
        gamma = 1.0
    gamma = validate_float("gamma", gamma, 0, 1)
    _validate_size(mdp, env_model.max_episode_steps)
    problems = _problem_cache.setdefault(mdp, {})
    # With an infinite horizon, one solve gives every state's value, so reachability is skipped.
    includes_all = env_model.max_episode_steps is None and mdp.shows_state and not mdp.n_pickups
    if (cache_key := (observes_pickups, includes_all)) not in problems:
        model = _flatten_mdp(mdp, observes_pickups)
        is_start = model.start > 0
        included_mask = np.ones_like(is_start) if includes_all else model.find_reachable(is_start)
        problems[cache_key] = Problem(model, included_mask)
    return Task(problems[cache_key], gamma, env_model.max_episode_steps)


def _validate_size(mdp: MDP, horizon: int | None) -> None:
    n_cells, n_pickups = mdp.n_states, mdp.n_pickups
    n_states, n_outcomes = n_cells << n_pickups, len(mdp.reward) << n_pickups
    if n_states > MAX_STATES:
        state_count_text = f"{n_cells:,}" + (
            f" cells × 2^{n_pickups} sets of lightning" if n_pickups else ""
        )
        raise UnsolvableError(
            f"the exact solver takes up to {MAX_STATES:,} states, "
            f"and this env has {state_count_text}"
        )
    max_horizon = min(MAX_HORIZON, MAX_STATE_STEPS // n_states, MAX_OUTCOME_STEPS // n_outcomes)
    if horizon is not None and horizon > max_horizon:
        raise UnsolvableError(
            f"with {n_states:,} states and {n_outcomes:,} outcomes the exact solver takes a step "
            f"limit of up to {max_horizon:,}, not {horizon:,}; lower it, or remove it "
            "(max_episode_steps=-1, or --step-limit 0)"
        )


def _flatten_mdp(mdp: MDP, observes_pickups: bool) -> FlatModel:
    copy_count = 1 << mdp.n_pickups
    n_states = mdp.n_states * copy_count
    masks = mdp.action_masks
    return FlatModel(
        *mdp.with_pickups(),
        observation=np.arange(n_states)
        if observes_pickups
        else np.tile(mdp.observation, copy_count),
        start=sum_by_index(mdp.starts, mdp.start_probability, n_states),
        action_masks=None if masks is None else np.tile(masks, (copy_count, 1)),
        n_observations=n_states if observes_pickups else mdp.n_observations,
        n_actions=mdp.n_actions,
        has_goal=mdp.has_goal,
    )
