"""Infinite-horizon policy evaluation.

With γ = 1 a sum can diverge or oscillate. Such states are found from the transition graph, not
from a magnitude threshold, and get ±inf or NaN.
"""

from functools import cached_property

import numpy as np
lazy from scipy.sparse import csr_array

from gym_minegrid.exact.graph import find_ancestors, find_descendants, find_recurrent_nodes
from gym_minegrid.exact.linear_system import LinearSystem
from gym_minegrid.exact.problem import EPSILON, Floats, Problem
from gym_minegrid.mdp.model import Indices, Mask

NO_FINITE_VALUE_MESSAGE = (
    "with γ = 1 and an infinite horizon, {}; set gamma below 1, or set max_episode_steps"
)
INACCURATE_MESSAGE = (
    "with γ = {} and an infinite horizon, episodes are too long to compute the value accurately; "
    "reduce gamma, or set max_episode_steps"
)


def multiply_nonzero(weights: Floats, values: Floats) -> Floats:
    """The elementwise product, with 0·inf = 0·NaN = 0."""
    nonzero_mask = (weights != 0) & (values != 0)
    return np.asarray(
        np.multiply(weights, values, out=np.zeros(nonzero_mask.shape), where=nonzero_mask)
    )


def dot_nonzero(weights: Floats, values: Floats) -> float:
    with np.errstate(invalid="ignore"):  # inf - inf
        return float(multiply_nonzero(weights, values).sum())


class InfiniteHorizonChain:
    """The Markov chain of a policy [action, state]. A column of zeros terminates the episode."""

    def __init__(self, problem: Problem, policy: Floats, gamma: float) -> None:
        self.problem, self.policy, self.gamma = problem, policy, gamma
        states, actions = policy.T.nonzero()
        pair_indices = actions * problem.n_states + states
        row_offsets = np.append(0, np.count_nonzero(policy, axis=0).cumsum())
        csr_arrays = (
            policy.take(pair_indices),
            pair_indices.astype(np.int32),
            row_offsets.astype(np.int32),
        )
        self._transitions = (
            csr_array(csr_arrays, (problem.n_states, policy.size)) @ problem.transitions
        )
        self._systems: dict[tuple[float, bytes], LinearSystem] = {}

    @cached_property
    def _edges(self) -> tuple[Indices, Indices]:
        source, target = self._transitions.tocoo().coords
        is_continuing = target < self.problem.n_states
        return source[is_continuing], target[is_continuing]

    @cached_property
    def recurrent_mask(self) -> Mask:
        continuing_count = np.bincount(self._edges[0], minlength=self.problem.n_states)
        exit_mask = (continuing_count < np.diff(self._transitions.indptr)) | (continuing_count == 0)
        return find_recurrent_nodes(*self._edges, exit_mask)

    @cached_property
    def _reachable_mask(self) -> Mask:
        return find_descendants(*self._edges, self.problem.start > 0)

    def _solve(
        self, gamma: float, active_mask: Mask, rhs: Floats, is_transposed: bool
    ) -> tuple[Floats, LinearSystem]:
        """x = rhs + γ·P·x in the `active_mask` states, NaN where inaccurate, and 0 elsewhere."""

        def solve_subset(states: Mask) -> tuple[Floats | None, LinearSystem]:
            if (key := (gamma, states.tobytes())) not in self._systems:
                self._systems[key] = LinearSystem(self._transitions, gamma, states)
            return self._systems[key].solve(rhs * states, is_transposed), self._systems[key]

        solution, system = solve_subset(active_mask)
        if solution is None and (active_mask & ~self._reachable_mask).any():
            solution, system = solve_subset(active_mask & self._reachable_mask)
            if solution is not None and not is_transposed:
                solution[~self._reachable_mask] = np.nan
        return np.where(active_mask, np.nan if solution is None else solution, 0.0), system

    @cached_property
    def visits(self) -> Floats:
        """[state]: Σ_t P(s_t = s)."""
        visits, _ = self._solve(1, ~self.recurrent_mask, self.problem.start, True)
        return np.where(self.recurrent_mask & self._reachable_mask, np.inf, visits)

    @cached_property
    def discounted_visits(self) -> Floats:
        """[state]: Σ_t γ^t P(s_t = s)."""
        if self.gamma == 1:
            return self.visits
        active_mask = np.ones(self.problem.n_states, bool)
        return self._solve(self.gamma, active_mask, self.problem.start, True)[0]

    @cached_property
    def _reward(self) -> Floats:
        return np.asarray(np.einsum("as,as->s", self.policy, self.problem.mean_reward))

    @cached_property
    def _solution(self) -> tuple[Floats, LinearSystem]:
        if self.gamma < 1:
            return self._solve(self.gamma, np.ones(len(self._reward), bool), self._reward, False)
        reaches_positive_cycle = find_ancestors(
            *self._edges, self.recurrent_mask & (self._reward > 0)
        )
        reaches_negative_cycle = find_ancestors(
            *self._edges, self.recurrent_mask & (self._reward < 0)
        )
        active_mask = ~(self.recurrent_mask | reaches_positive_cycle | reaches_negative_cycle)
        values, system = self._solve(1, active_mask, self._reward, False)
        divergence_masks = [
            reaches_positive_cycle & reaches_negative_cycle,
            reaches_positive_cycle,
            reaches_negative_cycle,
        ]
        return np.select(divergence_masks, [np.nan, np.inf, -np.inf], values), system

    @property
    def values(self) -> Floats:
        return self._solution[0]

    @cached_property
    def error_bound(self) -> float:
        problem, (values, system) = self.problem, self._solution
        values = np.where(system.active_mask, values, 0)
        magnitude = (
            np.einsum("as,as->s", self.policy, problem.reward_magnitude) * system.active_mask
        )
        # Averaging rewards and transitions over `n_actions` adds one EPSILON of
        # rounding error per action.
        rounding_error = problem.rounding_error + problem.n_actions * EPSILON
        solver_error_bound = system.compute_error_bound(
            values, self._reward * system.active_mask, rounding_error * magnitude
        )
        return solver_error_bound + system.condition_bound * 2 * rounding_error * float(
            abs(values).max()
        )

    @cached_property
    def value(self) -> float:
        return dot_nonzero(self.problem.start, self.values)

    @cached_property
    def action_values(self) -> Floats:
        """[action, state]."""
        with np.errstate(invalid="ignore"):
            return self.problem.compute_backup(self.values, self.gamma)

    def compute_gradient(self, discount_steps: bool = True) -> Floats:
        """[action, state]: Σ_t γ^t P(s_t = s) π(a|s) (Q(s, a) - V(s)), or without the γ^t."""
        visits = self.discounted_visits if discount_steps else self.visits
        with np.errstate(invalid="ignore"):
            advantage = self.action_values - self.values
        return multiply_nonzero(visits, multiply_nonzero(self.policy, advantage))
