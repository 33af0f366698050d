"""A policy's value, and its gradient with respect to the policy's logits."""

from functools import cached_property
from math import inf, isfinite, nan
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from gym_minegrid.env_model import UnsolvableError
from gym_minegrid.exact.finite_horizon import FiniteHorizonChain, compute_optimal_action_values
from gym_minegrid.exact.infinite_horizon import (
    INACCURATE_MESSAGE,
    NO_FINITE_VALUE_MESSAGE,
    InfiniteHorizonChain,
    dot_nonzero,
    multiply_nonzero,
)
from gym_minegrid.exact.policies import validate_policy
from gym_minegrid.exact.policy_iteration import compute_optimum
from gym_minegrid.exact.problem import Floats, Problem
from gym_minegrid.exact.task import Task, read_task


def compute_optimal_value(task: Task) -> float:
    """The value of the optimal policy that observes the full state and the remaining time."""
    problem, gamma, horizon = task
    if (gamma, horizon) not in problem.optimal_value_cache:
        if horizon is None:
            values = compute_optimum(problem, gamma).values
        else:
            values = compute_optimal_action_values(problem, gamma, horizon).max(axis=0)
        problem.optimal_value_cache[gamma, horizon] = dot_nonzero(problem.start, values)
    return problem.optimal_value_cache[gamma, horizon]


class Evaluation:
    """A policy's exact metrics, as `evaluate` returns them. Each is computed on first access."""

    def __init__(self, task: Task, policy: ArrayLike) -> None:
        self._task, self._problem = task, task.problem
        self._policy = validate_policy(
            policy, (task.problem.n_observations, task.problem.n_actions)
        )
        self._chain = self._build_chain(task.problem)

    def _build_chain(self, problem: Problem) -> FiniteHorizonChain | InfiniteHorizonChain:
        _, gamma, horizon = self._task
        state_policy = self._policy.T.take(problem.observation, axis=1)
        if horizon is None:
            return InfiniteHorizonChain(problem, state_policy, gamma)
        return FiniteHorizonChain(problem, state_policy, gamma, horizon)

    @cached_property
    def _complete_chain(self) -> FiniteHorizonChain | InfiniteHorizonChain:
        """The chain that also has the unreachable states."""
        complete_problem = self._problem.complete_problem
        return (
            self._chain
            if complete_problem is self._problem
            else self._build_chain(complete_problem)
        )

    def __repr__(self) -> str:
        field_names = "value", "undiscounted", *["success_rate"] * self._problem.has_goal, "length"
        return (
            f"Evaluation({', '.join(f'{name}={getattr(self, name):.6g}' for name in field_names)})"
        )

    def _sum_over_visits(self, visits: Floats, pair_values: Floats) -> float:
        return dot_nonzero(visits, np.einsum("as,as->s", self._chain.policy, pair_values))

    def _compute_return_magnitude(self) -> float:
        """The expected discounted sum of |reward|: the scale of the rounding error in `value`."""
        return self._sum_over_visits(self._chain.discounted_visits, self._problem.reward_magnitude)

    def _compute_gradient_magnitude(self) -> Floats:
        """[observation, action]: `gradient` with E|Q| in place of each advantage."""
        chain = self._chain
        state_magnitudes = multiply_nonzero(chain.policy, abs(chain.action_values)).sum(axis=0)
        state_magnitudes = multiply_nonzero(chain.discounted_visits, state_magnitudes)
        return self._problem.sum_by_observation(state_magnitudes)[:, None] * self._policy

    @property
    def value(self) -> float:
        """J, the expected discounted return."""
        return self._chain.value

    @property
    def error_bound(self) -> float:
        """A bound on the absolute error of `value` and of every finite entry of `values`."""
        return max(self._chain.error_bound, self._complete_chain.error_bound)

    @property
    def regret(self) -> float:
        """The optimal value under full observability, minus `value`."""
        return max(compute_optimal_value(self._task) - self.value, 0.0)

    @property
    def undiscounted(self) -> float:
        """The expected sum of rewards."""
        return self._sum_over_visits(self._chain.visits, self._problem.mean_reward)

    @property
    def success_rate(self) -> float:
        """The probability of reaching the goal.

        In toy-text envs other than FrozenLake, the goal is the maximum terminal reward.
        It is NaN for an env with no goal.
        """
        if not self._problem.has_goal:
            return nan
        probability = self._sum_over_visits(self._chain.visits, self._problem.success_probability)
        return min(probability, 1.0)

    @property
    def length(self) -> float:
        """The expected number of steps in an episode."""
        return float(self._chain.visits.sum())

    @cached_property
    def action_values(self) -> Floats:
        """[observation, action]: as `values`, for an episode that begins with that action."""
        chain = self._complete_chain
        return chain.problem.select_by_observation(chain.action_values)

    @cached_property
    def values(self) -> Floats:
        """[observation]: the value of an episode that starts there, reachable or not.

        The episode is at step 0, and has collected only the lightning needed to reach that cell.
        """
        chain = self._complete_chain
        return chain.problem.select_by_observation(chain.values)

    @cached_property
    def visitation(self) -> Floats:
        """[observation]: the expected number of steps taken from it. They sum to `length`."""
        return self._problem.sum_by_observation(self._chain.visits)

    @cached_property
    def discounted_visitation(self) -> Floats:
        """[observation]: `visitation`, with step t weighted by γ^t."""
        return self._problem.sum_by_observation(self._chain.discounted_visits)

    @cached_property
    def gradient(self) -> Floats:
        """[observation, action]: ∂J/∂logits, for a softmax parameterisation of the policy."""
        return self._problem.sum_by_observation(self._chain.compute_gradient())

    @cached_property
    def gradient_without_gamma_t(self) -> Floats:
        """[observation, action]: the expected update of REINFORCE when it omits the γ^t factor.

        In general this is the gradient of no function (Nota and Thomas, 2020, *Is the Policy
        Gradient a Gradient?*).
        """
        return self._problem.sum_by_observation(self._chain.compute_gradient(discount_steps=False))


def evaluate(env: gym.Env[Any, Any], policy: ArrayLike, gamma: float | None = None) -> Evaluation:
    """Evaluate a policy exactly.

    :param env: a built-in env, or any with toy-text tables; its `TimeLimit` sets the horizon
    :param policy: [observation, action] of probabilities
    :param gamma: the discount; by default the one that the env declares, or 1
    :return: an `Evaluation`, with the policy's value, regret, visits and gradient
    :raises UnsolvableError: if the env cannot be read or is too large, or the value is not finite
    """
    return evaluate_task(read_task(env, gamma), policy)


def evaluate_task(task: Task, policy: ArrayLike) -> Evaluation:
    evaluation = Evaluation(task, policy)
    if isfinite(evaluation.value):
        return evaluation
    if task.gamma < 1 or evaluation.length != inf:
        raise UnsolvableError(INACCURATE_MESSAGE.format(task.gamma))
    reason = "this policy has a recurrent state with a nonzero reward, so its value is not finite"
    raise UnsolvableError(NO_FINITE_VALUE_MESSAGE.format(reason))


def policy_gradient(
    env: gym.Env[Any, Any], policy: ArrayLike, gamma: float | None = None
) -> Floats:
    """The exact gradient of a policy's value, for a softmax parameterisation of the policy.

    It is the sum in the policy gradient theorem (Sutton, McAllester, Singh and Mansour, 2000,
    *Policy Gradient Methods for Reinforcement Learning with Function Approximation*).

    :param env: a built-in env, or any with toy-text tables; its `TimeLimit` sets the horizon
    :param policy: [observation, action] of probabilities
    :param gamma: the discount; by default the one that the env declares, or 1
    :return: ∂J/∂logits, as [observation, action]
    """
    return evaluate(env, policy, gamma).gradient
