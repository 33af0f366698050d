"""Finite-horizon dynamic programming: one sweep over the outcomes per step."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property
from math import isqrt

import numpy as np
from numpy.typing import NDArray

from gym_minegrid.exact.problem import EPSILON, Floats, Problem, sum_by_index

# Up to this state count, a dense matrix-vector product is faster than a sparse step.
MAX_DENSE_STATES = 256


class FiniteHorizonChain:
    """A policy [action, state] followed for at most `horizon` steps."""

    def __init__(self, problem: Problem, policy: Floats, gamma: float, horizon: int) -> None:
        self.problem, self.policy, self.gamma, self.horizon = problem, policy, gamma, horizon

    def _iter_occupancies(self, occupancy: Floats, step_count: int) -> Iterator[Floats]:
        yield occupancy
        for _ in range(step_count - 1):
            occupancy = self.problem.advance(self.policy * occupancy)
            yield occupancy

    @property
    def visits(self) -> Floats:
        """[state]: Σ_t P(s_t = s)."""
        return self._visits[0]

    @property
    def discounted_visits(self) -> Floats:
        """[state]: Σ_t γ^t P(s_t = s)."""
        return self._visits[1]

    @cached_property
    def _visits(self) -> tuple[Floats, Floats]:
        problem, n_states = self.problem, self.problem.n_states
        discounts = self.gamma ** np.arange(self.horizon)
        if n_states > MAX_DENSE_STATES:
            undiscounted_visits, discounted_visits = np.zeros((2, n_states))
            for step, occupancy in enumerate(self._iter_occupancies(problem.start, self.horizon)):
                undiscounted_visits += occupancy
                discounted_visits += discounts[step] * occupancy
            return undiscounted_visits, discounted_visits
        flow = problem.compute_flow(self.policy)
        transition_entries = sum_by_index(
            problem.successor * n_states + problem.state, flow, (n_states + 1) * n_states
        )
        apply_transitions: Callable[[Floats, Floats], Floats] = transition_entries.reshape(
            n_states + 1, n_states
        )[:n_states].dot
        occupancy_history = np.empty((self.horizon, n_states))
        occupancy_history[0] = previous_occupancy = problem.start
        for row in occupancy_history[1:]:
            previous_occupancy = apply_transitions(previous_occupancy, row)
        return occupancy_history.sum(axis=0), discounts @ occupancy_history

    def iter_values(self) -> Iterator[tuple[Floats, Floats]]:
        """Q and V with 1, 2, ..., `horizon` remaining steps."""
        values = np.zeros(self.problem.n_states)
        for _ in range(self.horizon):
            action_values = self.problem.compute_backup(values, self.gamma)
            values = np.einsum("as,as->s", self.policy, action_values)
            yield action_values, values

    @property
    def values(self) -> Floats:
        return np.asarray((self.policy * self.action_values).sum(axis=0))

    @cached_property
    def value(self) -> float:
        reward = np.einsum("as,as->s", self.policy, self.problem.mean_reward)
        return float(self.discounted_visits @ reward)

    @property
    def error_bound(self) -> float:
        problem = self.problem
        # Rounding error accumulates over `policy.size` terms per step and over `horizon` steps.
        rounding_error = problem.rounding_error + (self.policy.size + self.horizon) * EPSILON
        max_reward = np.einsum("as,as->s", self.policy, problem.reward_magnitude).max()
        return bound_rounding_error(rounding_error, float(max_reward), self.gamma, self.horizon)

    @cached_property
    def action_values(self) -> Floats:
        """[action, state], at step 0."""
        return deque(self.iter_values(), maxlen=1)[0][0]

    def compute_gradient(self, discount_steps: bool = True) -> Floats:
        """[action, state]: Σ_t γ^t P(s_t = s) π(a|s) (Q_t(s, a) - V_t(s)), or without the γ^t."""
        step_discount = self.gamma if discount_steps else 1.0
        # Occupancies are computed forward and values backward. Checkpointing every `stride`-th
        # occupancy reduces memory from O(horizon) to O(√horizon) arrays.
        stride = isqrt(self.horizon)
        forward_pass = enumerate(self._iter_occupancies(self.problem.start, self.horizon))
        checkpoints = [(step, occupancy) for step, occupancy in forward_pass if step % stride == 0]
        backward_pass, weighted_advantages = self.iter_values(), np.zeros_like(self.policy)
        for first_step, checkpoint in reversed(checkpoints):
            block_occupancies = self._iter_occupancies(
                checkpoint, min(stride, self.horizon - first_step)
            )
            for step, occupancy in reversed(list(enumerate(block_occupancies, first_step))):
                action_values, values = next(backward_pass)
                weighted_advantages += (action_values - values) * (step_discount**step * occupancy)
        self.action_values = action_values  # cache Q at step 0 to avoid another backward pass
        return weighted_advantages * self.policy


def bound_rounding_error(
    rounding_error: float, max_reward: float, gamma: float, horizon: int
) -> float:
    """A bound on the error of `horizon` backups, each with the relative error `rounding_error`."""
    effective_horizon = horizon if gamma == 1 else min(horizon, 1 / (1 - gamma))
    return rounding_error * max_reward * effective_horizon**2


def _iter_optimal_values(
    problem: Problem, gamma: float, horizon: int
) -> Iterator[tuple[Floats, Floats]]:
    """The optimal Q and V with 1, 2, ... remaining steps, up to the horizon or a fixed point."""
    values = np.zeros(problem.n_states)
    for _ in range(horizon):
        action_values = problem.mask_infeasible(problem.compute_backup(values, gamma))
        previous_values, values = values, action_values.max(axis=0)
        yield action_values, values
        if np.array_equal(values, previous_values):
            return


def compute_optimal_action_values(problem: Problem, gamma: float, horizon: int) -> Floats:
    return deque(_iter_optimal_values(problem, gamma, horizon), maxlen=1)[0][0]


def compute_optimal_actions(
    problem: Problem, gamma: float, horizon: int
) -> list[NDArray[np.integer]]:
    """The optimal actions [state] with 1, 2, ... remaining steps. The last entry repeats.

    A tie goes to the action that was optimal with fewer steps, so γ = 1 does not delay the goal.
    """
    states = np.arange(problem.n_states)
    actions = np.zeros(problem.n_states, np.min_scalar_type(problem.n_actions))
    action_schedule: list[NDArray[np.integer]] = []
    for action_values, values in _iter_optimal_values(problem, gamma, horizon):
        gain = values - action_values[actions, states]
        switched_states = np.flatnonzero(gain > 4 * problem.rounding_error * abs(values))
        if switched_states.size:
            actions = actions.copy()
            actions[switched_states] = action_values[:, switched_states].argmax(axis=0)
        action_schedule.append(actions)
    return action_schedule
