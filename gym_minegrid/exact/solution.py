"""The optimum, and the policies and the trajectory that attain it."""

from collections.abc import Iterator
from functools import cached_property
from itertools import count, islice
from math import isclose
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from gym_minegrid.exact.evaluation import Evaluation, compute_optimal_value
from gym_minegrid.exact.finite_horizon import (
    bound_rounding_error,
    compute_optimal_action_values,
    compute_optimal_actions,
)
from gym_minegrid.exact.graph import compute_distances
from gym_minegrid.exact.infinite_horizon import InfiniteHorizonChain, dot_nonzero
from gym_minegrid.exact.policy_iteration import compute_optimum
from gym_minegrid.exact.problem import Floats, Problem
from gym_minegrid.exact.task import Task, read_task


class Solution:
    """The optimum for an agent that observes the full state and the remaining time.

    `solve` returns one. Its properties are computed when they are first read.

    :ivar value: the optimum, as an expected discounted return
    :ivar gamma: the discount that it was solved with
    :ivar horizon: `max_episode_steps`, or None for an infinite horizon
    """

    def __init__(self, task: Task) -> None:
        self._task = task
        _, self.gamma, self.horizon = task
        if self.horizon is None:
            self._optimum = compute_optimum(self._problem, self.gamma)
            value = dot_nonzero(self._problem.start, self._optimum.values)
            task.problem.optimal_value_cache[self.gamma, None] = value
        self.value = compute_optimal_value(task)

    @property
    def _problem(self) -> Problem:
        return self._task.problem.complete_problem

    def __repr__(self) -> str:
        return f"Solution(value={self.value:.6g}, gamma={self.gamma:g}, horizon={self.horizon})"

    @property
    def error_bound(self) -> float:
        """A bound on the absolute error of `value` and of every finite entry of `values`.

        For an infinite horizon it is the Bellman residual, plus rounding error, divided by 1 - γ.
        For γ above 1 - 10⁻⁹ the residuals are summed along the episodes of `policy` instead.
        """
        if self.horizon is None:
            return self._optimum.error_bound
        problem = self._problem
        max_reward = float(problem.reward_magnitude[problem.feasible_mask].max())
        return bound_rounding_error(problem.rounding_error, max_reward, self.gamma, self.horizon)

    @cached_property
    def _action_schedule(self) -> list[NDArray[np.integer]]:
        if self.horizon is None:
            return [self._optimum.actions]
        return compute_optimal_actions(self._problem, self.gamma, self.horizon)

    def _iter_actions(self) -> Iterator[NDArray[np.integer]]:
        """The optimal action [state] at step 0, 1, ..."""
        for step in islice(count(), self.horizon):
            remaining_steps = self.horizon - step if self.horizon else 1
            yield self._action_schedule[min(remaining_steps, len(self._action_schedule)) - 1]

    @cached_property
    def action_values(self) -> Floats:
        """[observation, action]: as `values`, given the first action; -inf if it is infeasible."""
        problem = self._problem
        if self.horizon is None:
            with np.errstate(invalid="ignore"):
                state_action_values = problem.mask_infeasible(
                    problem.compute_backup(self._optimum.values, self.gamma)
                )
        else:
            state_action_values = compute_optimal_action_values(problem, self.gamma, self.horizon)
        return problem.select_by_observation(state_action_values)

    @cached_property
    def values(self) -> Floats:
        """[observation]: the optimum of an episode that starts there, reachable or not."""
        if self.horizon is None:
            return self._problem.select_by_observation(self._optimum.values)
        return np.asarray(self.action_values.max(axis=1))

    @cached_property
    def route(self) -> list[tuple[int, int]]:
        """The (observation, action) of each optimal step, from the first most probable start.

        Each step takes its most probable outcome. The list is empty if that has a probability of
        0.5 or less. With an infinite horizon, it ends before the first repeated state.
        """
        problem, route, visited_states = self._problem, [], set()
        state = int(problem.start.argmax())
        for actions in self._iter_actions():
            if state == problem.n_states or (self.horizon is None and state in visited_states):
                break
            visited_states.add(state)
            route.append((int(problem.observation[state]), int(actions[state])))
            pair_index = int(actions[state]) * problem.n_states + state
            outcomes = slice(*problem.first_outcome[pair_index : pair_index + 2])
            if problem.probability[outcomes].max() <= 0.5:
                return []
            state = int(problem.successor[outcomes][problem.probability[outcomes].argmax()])
        return route

    @property
    def steps_to_goal(self) -> int | None:
        """The fewest steps in which any episode could succeed, ignoring truncation."""
        problem = self._task.problem
        distance = compute_distances(
            problem.state, problem.successor, np.append(problem.start > 0, False)
        )
        distance = distance[problem.state[problem.success]]
        return int(distance[distance >= 0].min()) + 1 if (distance >= 0).any() else None

    def _compute_visits(self) -> Floats:
        """[action, state]: the expected number of visits under the optimal policy."""
        problem = self._problem
        if self.horizon is None:
            policy = problem.encode_one_hot(self._optimum.actions)
            visits = InfiniteHorizonChain(problem, policy, self.gamma).visits
            return policy * np.nan_to_num(visits, posinf=1)
        visits, occupancy = np.zeros_like(problem.mean_reward), problem.start
        for actions in self._iter_actions():
            pair_occupancy = problem.encode_one_hot(actions) * occupancy
            visits += pair_occupancy
            occupancy = problem.advance(pair_occupancy)
            if not occupancy.any():
                break
        return visits

    def _iter_candidates(self) -> Iterator[NDArray[np.integer]]:
        """Reductions of the optimal policy to one action [observation]."""
        problem = self._problem
        initial_policy = problem.encode_one_hot(self._action_schedule[-1])
        initial_actions = problem.select_by_observation(initial_policy).argmax(axis=1)
        if np.bincount(problem.observation).max() == 1:
            yield initial_actions
        visits = problem.sum_by_observation(self._compute_visits())
        most_frequent_actions = np.where(visits.any(axis=1), visits.argmax(axis=1), initial_actions)
        yield most_frequent_actions
        last_trajectory_actions = most_frequent_actions.copy()
        for observation, action in self.route:
            last_trajectory_actions[observation] = action
        yield last_trajectory_actions

    @cached_property
    def _best_stationary_policy(self) -> tuple[Floats, float]:
        problem, scored_policies = self._problem, []
        for actions in self._iter_candidates():
            policy = problem.encode_one_hot(actions).T.copy()
            if self.horizon is None and np.array_equal(
                actions[problem.observation], self._optimum.actions
            ):
                return policy, self.value
            value = Evaluation(self._task, policy).value
            if isclose(value, self.value, rel_tol=1e-9):
                return policy, self.value
            scored_policies.append((policy, value))
        return max(scored_policies, key=lambda entry: np.nan_to_num(entry[1], nan=-np.inf))

    @property
    def policy(self) -> Floats:
        """[observation, action]: the optimal policy, reduced to one feasible action for each.

        It is optimal when `policy_value == value`. If the optimum depends on the remaining time or
        on hidden state, its value is lower, and `ascend` may find a better array.
        """
        return self._best_stationary_policy[0]

    @property
    def policy_value(self) -> float:
        """The exact value of `policy`."""
        return self._best_stationary_policy[1]


def solve(env: gym.Env[Any, Any], gamma: float | None = None) -> Solution:
    """Find the optimum: by backward induction, or by policy iteration for an infinite horizon.

    :param env: a built-in env, or any with toy-text tables; its `TimeLimit` sets the horizon
    :param gamma: the discount; by default the one that the env declares, or 1
    :return: a `Solution`, with the optimum, a policy and its trajectory
    :raises UnsolvableError: if the env cannot be read or is too large, or the optimum is not finite
    """
    return Solution(read_task(env, gamma))
