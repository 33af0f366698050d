"""The infinite-horizon optimum, by modified policy iteration (Puterman, 1994, section 6.5)."""

from math import isqrt
from typing import Any, NamedTuple

import numpy as np

from gym_minegrid.env_model import UnsolvableError
from gym_minegrid.exact.graph import find_ancestors, find_recurrent_nodes, search_breadth_first
from gym_minegrid.exact.infinite_horizon import INACCURATE_MESSAGE, NO_FINITE_VALUE_MESSAGE
from gym_minegrid.exact.linear_system import MAX_GAMMA, LinearSystem
from gym_minegrid.exact.problem import UNDERFLOW_THRESHOLD, Floats, Problem, sum_by_index
from gym_minegrid.mdp.model import Indices, Mask

# Errors are relative to each state's magnitude. Exceeding MAX_ERROR raises UnsolvableError.
TARGET_ERROR, MAX_ERROR = 1e-10, 1e-4
MAX_ITERATIONS = 5000
# The number of evaluation sweeps per improvement grows geometrically as the policy stabilises.
MIN_SWEEP_COUNT, MAX_SWEEP_COUNT, SWEEP_GROWTH = 6, 20, 1.4
WARMUP_ITERATIONS = 3  # iterations that use sweeps before the first linear solve
LOW_SWITCH_FRACTION = 1 / 16
STOP_ACTION = -1  # an extra action, which terminates with a reward of 0


class Optimum(NamedTuple):
    actions: Indices  # [state]
    values: Floats  # [state]
    error_bound: float


def compute_optimum(problem: Problem, gamma: float) -> Optimum:
    """Solve for every state, reachable or not."""
    _ = problem.transitions  # build the CSR matrix first, so that the backups use it
    allowed_mask = problem.feasible_mask
    if gamma < 1:
        actions = problem.mask_infeasible(problem.mean_reward).argmax(axis=0)
        return PolicyIteration(problem, gamma, actions, allowed_mask).run()
    actions, safe_mask = _find_finite_policy(problem, allowed_mask)
    divergent_mask, unbounded_mask = actions == STOP_ACTION, np.zeros(problem.n_states, bool)
    if divergent_mask.any():
        # With STOP_ACTION feasible in every state, policy improvement detects every cycle of
        # positive mean reward.
        stopping_optimum = PolicyIteration(
            problem, 1, np.full_like(actions, STOP_ACTION), allowed_mask
        ).run()
        unbounded_mask = stopping_optimum.values == np.inf
        actions[unbounded_mask] = STOP_ACTION
    actions, values, error_bound = PolicyIteration(
        problem, 1, actions, safe_mask & ~unbounded_mask
    ).run()
    values = np.select([unbounded_mask, divergent_mask], [np.inf, -np.inf], values)
    if np.isinf(start_values := values[problem.start > 0]).any():
        reason = "no policy has a finite return"
        if start_values.max() == np.inf:
            reason = "a cycle has a positive mean reward, so the optimum is infinite"
        raise UnsolvableError(NO_FINITE_VALUE_MESSAGE.format(reason))
    if (stopped_mask := actions == STOP_ACTION).any():
        actions[stopped_mask] = problem.feasible_mask[:, stopped_mask].argmax(axis=0)
    return Optimum(actions, values, error_bound)


class PolicyIteration:
    """Improves `actions` [state] among the `allowed_mask` pairs [action, state].

    A policy is evaluated by a linear solve if that is cheap, and otherwise by a few sweeps.
    """

    def __init__(
        self, problem: Problem, gamma: float, actions: Indices, allowed_mask: Mask
    ) -> None:
        self.problem, self.gamma, self.actions, self.allowed_mask = (
            problem,
            gamma,
            actions,
            allowed_mask,
        )
        self.values = np.zeros(problem.n_states)
        self.unbounded_mask = np.zeros(problem.n_states, bool)
        self.rewards = np.where(allowed_mask, problem.mean_reward, -np.inf)
        self.states = np.arange(problem.n_states)
        self._select_policy()
        self.system = LinearSystem(self.transitions, gamma, actions != STOP_ACTION)

    def _select_rows(self, actions: Indices) -> tuple[Indices, Any, Floats]:
        pair_indices = actions.clip(0) * self.problem.n_states + self.states
        reward = self.problem.mean_reward.take(pair_indices) * (actions != STOP_ACTION)
        return pair_indices, self.problem.transitions[pair_indices], reward

    def _select_policy(self) -> None:
        self.pairs, self.transitions, self.reward = self._select_rows(self.actions)

    def run(self) -> Optimum:
        problem, gamma = self.problem, self.gamma
        relative_tolerance = max(4 * problem.rounding_error, TARGET_ERROR * (1 - gamma))
        should_solve = gamma > MAX_GAMMA
        needs_solve, sweep_count = should_solve or self.system.has_cheap_lu, MIN_SWEEP_COUNT
        next_solve_iteration = WARMUP_ITERATIONS + 1
        next_propagation = next_solve_iteration * self.system.has_cheap_lu
        # `solve_delay` iterations take about as long as one sparse LU factorisation of a grid.
        solve_delay = 50 + isqrt(problem.n_states) // 5
        previous_switch_count, previous_residual = 0, np.inf
        for iteration in range(MAX_ITERATIONS):
            prefers_solve = self.system.has_cheap_lu and iteration >= WARMUP_ITERATIONS
            if is_solved := should_solve or prefers_solve:
                next_propagation = next_propagation if self.system.has_cheap_lu else iteration
                self._solve_policy()
                next_solve_iteration = 2 * iteration + 4
            else:
                self._sweep_policy(sweep_count)
                sweep_count = min(int(SWEEP_GROWTH * sweep_count), MAX_SWEEP_COUNT)
            action_values = problem.compute_expectation(np.append(gamma * self.values, 0))
            action_values += self.rewards
            current_values = np.where(
                self.actions == STOP_ACTION, 0, action_values.take(self.pairs)
            )
            greedy_values = np.maximum(action_values.max(axis=0), current_values)
            magnitude = self._compute_magnitude()
            tolerance = relative_tolerance * magnitude + UNDERFLOW_THRESHOLD
            residual = abs(greedy_values - self.values)
            switched_states = self._switch_actions(
                action_values, gain := greedy_values - current_values, tolerance
            )
            is_converged = bool((residual <= 2 * tolerance).all())
            if (is_solved and not switched_states.size) or (is_converged and not needs_solve):
                self._select_policy()
                error_bound = self._compute_error_bound(residual, action_values)
                return Optimum(
                    self.actions, np.where(self.unbounded_mask, np.inf, self.values), error_bound
                )
            self.values = current_values
            self.values[switched_states] = greedy_values[switched_states]
            has_few_switches = len(switched_states) <= LOW_SWITCH_FRACTION * problem.n_states
            is_stalled = has_few_switches and 2 * len(switched_states) > previous_switch_count
            if is_stalled and iteration >= next_propagation:
                targets = switched_states[gain[switched_states] >= gain[switched_states].max() / 2]
                switch_count = self._propagate_improvement(targets, action_values, tolerance)
                backoff = (1 if switch_count > len(switched_states) else 2) if is_solved else 16
                next_propagation = backoff * (iteration + 1)
            if switched_states.size:
                self._select_policy()
            # If sweeps converge slowly, use a linear solve at exponentially growing intervals. Skip
            # `solve_delay` if the policy stabilises early and convergence is limited by gamma.
            is_slow = (total_residual := residual.sum()) > 0.8 * previous_residual
            skips_delay = iteration < 25 and len(switched_states) <= 4 and gamma**sweep_count > 0.5
            is_solve_scheduled = iteration >= next_solve_iteration + (
                0 if skips_delay else solve_delay
            )
            should_solve = (is_slow and is_solve_scheduled) or (
                is_converged and not switched_states.size
            )
            previous_switch_count, previous_residual = len(switched_states), total_residual
        raise UnsolvableError(INACCURATE_MESSAGE.format(gamma))

    def _compute_magnitude(self) -> Floats:
        """[state]: the sum of the absolute terms in the current policy's backup."""
        magnitude: Floats = self.transitions @ np.append(self.gamma * abs(self.values), 0)
        magnitude += self.problem.reward_magnitude.take(self.pairs)
        magnitude[self.actions == STOP_ACTION] = 0
        return magnitude

    def _switch_actions(self, action_values: Floats, gain: Floats, tolerance: Floats) -> Indices:
        """Make the policy greedy where the `gain` is significant, and return those states."""
        states = np.flatnonzero(gain > tolerance)
        actions = action_values.take(states, axis=1).argmax(axis=0)
        if self.gamma == 1:
            # Ignore a `gain` within the new action's rounding error, which could
            # create a zero-reward cycle.
            magnitude = self.problem.compute_expectation(np.append(abs(self.values), 0))
            error = (magnitude + self.problem.reward_magnitude)[actions, states]
            is_significant = gain[states] > self.problem.rounding_error * error
            states, actions = states[is_significant], actions[is_significant]
        self.actions[states] = actions
        return states

    def _sweep_policy(self, sweep_count: int) -> None:
        matrix = self.transitions * self.gamma
        if (stopped_mask := self.actions == STOP_ACTION).any():
            matrix.data[stopped_mask.repeat(np.diff(matrix.indptr))] = 0
        values = np.append(self.values, 0)
        for _ in range(sweep_count - 1):
            np.add(matrix @ values, self.reward, out=values[:-1])
        self.values = matrix @ values + self.reward
        if self.gamma <= MAX_GAMMA and matrix.indices.max() < len(stopped_mask):
            value_change = self.values - values[:-1]
            # Without termination, every value still changes by common_change (MacQueen, 1966).
            common_change = max(value_change.min(), 0) + min(value_change.max(), 0)
            self.values += common_change * self.gamma / (1 - self.gamma)

    def _solve_policy(self) -> None:
        active_mask, n_states = self.actions != STOP_ACTION, self.problem.n_states
        if self.gamma == 1:
            source, target = self.transitions.tocoo().coords
            recurrent_mask = find_recurrent_nodes(source, target, np.append(~active_mask, True))[
                :n_states
            ]
            # Action switches strictly improve the value, so a new cycle with a nonzero reward has a
            # positive mean reward.
            if (cycle_mask := recurrent_mask & (self.reward != 0)).any():
                edges = self.problem.get_edges(self.allowed_mask)
                self.unbounded_mask |= find_ancestors(*edges, np.append(cycle_mask, False))[
                    :n_states
                ]
                self.allowed_mask = self.allowed_mask & ~self.unbounded_mask
                self.actions[self.unbounded_mask], self.rewards[:, self.unbounded_mask] = (
                    STOP_ACTION,
                    -np.inf,
                )
                self._select_policy()
            active_mask &= ~(recurrent_mask | self.unbounded_mask)
        self.system = LinearSystem(
            self.transitions, self.gamma, active_mask, self.system.has_cheap_lu
        )
        self.values = self._solve_system(self.reward)

    def _solve_system(self, rhs: Floats) -> Floats:
        if (solution := self.system.solve(rhs)) is None:
            raise UnsolvableError(INACCURATE_MESSAGE.format(self.gamma))
        return solution

    def _propagate_improvement(
        self, targets: Indices, action_values: Floats, tolerance: Floats
    ) -> int:
        """Switch to shortest paths to `targets` where that is no worse; return how many switch.

        Without this, an improvement propagates along a chain by one state in each iteration.
        """
        problem, is_direct = self.problem, self.system.has_cheap_lu
        is_tied = action_values >= self.values - tolerance
        if not is_direct and (self.gamma == 1 or is_tied.sum() < 1.25 * problem.n_states):
            return 0
        seed_mask = np.zeros(problem.n_states + 1, bool)
        seed_mask[targets] = True
        actions, has_path = _find_shortest_paths(problem, self.allowed_mask, seed_mask)
        active_mask = has_path & ~seed_mask[:-1]
        if is_direct:
            _, transitions, reward = self._select_rows(actions)
            system = LinearSystem(transitions, self.gamma, active_mask, prefer_lu=True)
            if (values := system.solve(np.where(active_mask, reward, self.values))) is None:
                return 0
            # With gamma = 1, a tie that rounding error turns into an improvement
            # could create a cycle.
            margin = 0 if self.gamma < 1 else system.condition_bound
            active_mask &= values > self.values + (2 * margin - 1) * tolerance
        else:
            active_mask &= is_tied[actions, self.states]
        active_mask &= actions != self.actions
        self.actions[active_mask] = actions[active_mask]
        return int(active_mask.sum())

    def _compute_error_bound(self, residual: Floats, action_values: Floats) -> float:
        """Bound the error of `values` by the Bellman `residual` and the rounding error in it."""
        problem, gamma, magnitude = self.problem, self.gamma, self._compute_magnitude()
        # A non-greedy action contributes to the error only if its entry in
        # `upper_bounds` exceeds the greedy value.
        upper_bounds = problem.compute_expectation(np.append(gamma * abs(self.values), 0))
        upper_bounds += problem.reward_magnitude
        upper_bounds *= problem.rounding_error
        upper_bounds += action_values
        error = np.maximum(
            residual + problem.rounding_error * magnitude, upper_bounds.max(axis=0) - self.values
        )
        if gamma <= MAX_GAMMA:
            return float(error.max() / (1 - gamma - problem.rounding_error))
        # Bound the error with the policy's expected episode length instead of 1 / (1 - gamma).
        error_bounds = 2 * self._solve_system(error)
        returns = self._solve_system(problem.reward_magnitude.take(self.pairs) + error)
        if (
            error_bounds > MAX_ERROR * returns + UNDERFLOW_THRESHOLD / problem.rounding_error
        ).any():
            raise UnsolvableError(INACCURATE_MESSAGE.format(gamma))
        return float(error_bounds.max())


def _find_shortest_paths(
    problem: Problem, allowed_mask: Mask, seed_mask: Mask
) -> tuple[Indices, Mask]:
    """[state]: the action most likely to follow a shortest path to a seed, and a path mask."""
    incoming_transitions, root = problem.incoming_transitions, problem.n_states + 1
    sources = np.where(allowed_mask, np.arange(problem.n_states, dtype=np.int32), root)
    sources = sources.take(incoming_transitions.indices)
    parent = search_breadth_first(incoming_transitions.indptr, sources, seed_mask)[1]
    targets = np.arange(root, dtype=np.int32).repeat(np.diff(incoming_transitions.indptr))
    entry_indices = np.flatnonzero(parent.take(sources) == targets)
    path_probabilities = sum_by_index(
        incoming_transitions.indices[entry_indices],
        incoming_transitions.data[entry_indices],
        allowed_mask.size,
    )
    return path_probabilities.reshape(allowed_mask.shape).argmax(axis=0), parent[:-2] >= 0


def _restrict_to_closed_set(problem: Problem, pair_indices: Mask) -> Mask:
    """The largest subset of `pairs` whose outcomes all terminate or reach a state that has one."""
    has_no_action = np.append(~pair_indices.any(axis=0), False).astype(np.float64)
    closed_mask: Mask = pair_indices & (problem.compute_expectation(has_no_action) == 0)
    action_counts = closed_mask.sum(axis=0)
    if not (queue := np.flatnonzero(pair_indices.any(axis=0) & (action_counts == 0)).tolist()):
        return closed_mask
    # A worklist takes linear time in the outcome count; vectorised passes take
    # quadratic time on a chain.
    incoming_transitions, n_states = problem.incoming_transitions, problem.n_states
    column_offsets, sources = incoming_transitions.indptr.data, incoming_transitions.indices.data
    is_kept, remaining_counts = closed_mask.reshape(-1).data, action_counts.data
    for state in queue:
        for pair in sources[column_offsets[state] : column_offsets[state + 1]]:
            if is_kept[pair]:
                is_kept[pair] = False
                remaining_counts[source := pair % n_states] -= 1
                if not remaining_counts[source]:
                    queue.append(source)
    return closed_mask


def _find_finite_policy(problem: Problem, allowed_mask: Mask) -> tuple[Indices, Mask]:
    """Actions with a finite undiscounted return, else STOP; and the pairs that keep it finite.

    The policy terminates with probability 1, or enters a set of states with no further reward.
    """
    zero_reward_pairs = _restrict_to_closed_set(problem, allowed_mask & (problem.mean_reward == 0))
    is_absorbed, safe_mask = zero_reward_pairs.any(axis=0), allowed_mask
    while True:
        safe_mask = _restrict_to_closed_set(problem, safe_mask)
        actions, has_path = _find_shortest_paths(problem, safe_mask, np.append(is_absorbed, True))
        if not safe_mask[:, ~has_path].any():
            actions[~has_path] = STOP_ACTION
            return np.where(is_absorbed, zero_reward_pairs.argmax(axis=0), actions), safe_mask
        safe_mask = safe_mask & has_path
