"""A decision problem as a list of outcomes: the representation that every exact method uses."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from scipy.sparse import csr_array

from gym_minegrid.exact.graph import MAX_NUMPY_EDGES, find_descendants
from gym_minegrid.mdp.model import Floats as Floats
from gym_minegrid.mdp.model import Indices, Mask

MAX_STATES = 2**20
EPSILON = float(np.finfo(np.float64).eps)
# Absolute tolerance that is added to every per-state relative tolerance.
UNDERFLOW_THRESHOLD = 1e-290


def sum_by_index(index: NDArray[np.integer], weights: Floats, length: int) -> Floats:
    return np.bincount(index, weights, length).astype(np.float64, copy=False)


class FlatModel(NamedTuple):
    """An `MDP`'s arrays, in its order, with the collected pickups made part of the state."""

    first_outcome: Indices
    probability: Floats
    next_state: Indices
    reward: Floats
    terminated: Mask
    success: Mask
    observation: Indices
    start: Floats  # [state]
    action_masks: Mask | None  # [state, action]
    n_observations: int
    n_actions: int
    has_goal: bool

    def find_reachable(self, seed_mask: Mask) -> Mask:
        source = np.arange(len(seed_mask)).repeat(np.diff(self.first_outcome[:: self.n_actions]))
        return find_descendants(
            source[~self.terminated], self.next_state[~self.terminated], seed_mask
        )


class Problem:
    """A closed subset of a model's states, and the outcomes of each action in them.

    Tables are [action, state], and a `pair` is a flat index into one. Outcomes are sorted by
    pair. A terminating outcome has the successor `n_states`. Arrays are built on first use.

    :param included_mask: [model state], the subset
    :param preferred_mask: [model state], the representative states of aliased observations
    """

    def __init__(
        self, model: FlatModel, included_mask: Mask, preferred_mask: Mask | None = None
    ) -> None:
        self._model, self._included_mask, self._preferred_mask = (
            model,
            included_mask,
            preferred_mask,
        )
        self.n_observations, self.n_actions = model.n_observations, model.n_actions
        self.has_goal = model.has_goal
        states = np.flatnonzero(included_mask)
        self.n_states = len(states)
        self.observation, self.start = model.observation[states], model.start[states]
        self._model_pairs = (states * self.n_actions + np.arange(self.n_actions)[:, None]).ravel()
        self.is_masked = model.action_masks is not None
        self.feasible_mask: Mask = (  # [action, state]
            np.ones((self.n_actions, self.n_states), np.bool_)
            if model.action_masks is None
            else model.action_masks[states].T.copy()
        )
        self.optimal_value_cache: dict[tuple[float, int | None], float] = {}

    @cached_property
    def _extended_problem(self) -> Problem | None:
        model = self._model
        if self.n_states == len(model.start):
            return None
        missing_states = np.flatnonzero(np.isin(model.observation, self.observation, invert=True))
        if not missing_states.size:
            return None
        seed_mask = self._included_mask.copy()
        seed_mask[
            missing_states[np.unique(model.observation[missing_states], return_index=True)[1]]
        ] = True
        return Problem(model, model.find_reachable(seed_mask), self._included_mask)

    @property
    def complete_problem(self) -> Problem:
        """This problem, extended with a state for each observation that it lacks."""
        return self._extended_problem or self

    @cached_property
    def first_outcome(self) -> Indices:
        """[pair + 1]: the index of each pair's first outcome."""
        return np.append(0, np.diff(self._model.first_outcome)[self._model_pairs].cumsum())

    @cached_property
    def _model_outcomes(self) -> Indices:
        outcome_offsets = self.first_outcome
        offset_shifts = self._model.first_outcome[self._model_pairs] - outcome_offsets[:-1]
        return np.asarray(
            offset_shifts.repeat(np.diff(outcome_offsets)) + np.arange(outcome_offsets[-1])
        )

    def _renumber_successors(self, dtype: type[np.integer]) -> NDArray[Any]:
        """[model outcome]."""
        model = self._model
        if self.n_states == len(model.start):
            successor = model.next_state.astype(dtype)
        else:
            successor = (self._included_mask.cumsum() - 1).clip(0).astype(dtype)[model.next_state]
        successor[model.terminated] = self.n_states
        return successor

    @cached_property
    def successor(self) -> Indices:
        return self._renumber_successors(np.intp)[self._model_outcomes]

    @cached_property
    def probability(self) -> Floats:
        return self._model.probability[self._model_outcomes]

    @cached_property
    def reward(self) -> Floats:
        return self._model.reward[self._model_outcomes]

    @cached_property
    def success(self) -> Mask:
        return self._model.success[self._model_outcomes]

    @cached_property
    def next_observation(self) -> Indices:
        """[outcome]: the observation that follows it, even if it terminates."""
        return self._model.observation[self._model.next_state[self._model_outcomes]]

    @cached_property
    def pair(self) -> Indices:
        """[outcome]: its pair."""
        return np.arange(self.n_actions * self.n_states).repeat(np.diff(self.first_outcome))

    @cached_property
    def state(self) -> Indices:
        """[outcome]: its source state."""
        return self.pair % self.n_states

    def _build_model_matrix(self, columns: NDArray[np.int32], column_count: int) -> Any:
        """[model pair, column]: each outcome's probability, in its entry of `columns`."""
        outcome_offsets = self._model.first_outcome.astype(np.int32)
        return csr_array(
            (self._model.probability, columns, outcome_offsets),
            (len(outcome_offsets) - 1, column_count),
        )

    def _average_model_outcomes(self, outcome_values: Floats | Mask) -> Floats:
        model = self._model
        if len(outcome_values) <= MAX_NUMPY_EDGES:
            pair_means = np.add.reduceat(
                model.probability * outcome_values, model.first_outcome[:-1]
            )
        else:
            columns = np.arange(len(outcome_values), dtype=np.int32)
            pair_means = self._build_model_matrix(columns, len(columns)) @ outcome_values
        return pair_means.take(self._model_pairs).reshape(self.feasible_mask.shape)

    @cached_property
    def mean_reward(self) -> Floats:
        return self._average_model_outcomes(self._model.reward)

    @cached_property
    def reward_magnitude(self) -> Floats:
        """[action, state]: E|r|, the scale of the rounding error in `mean_reward`."""
        if (reward := self._model.reward).min() >= 0 or reward.max() <= 0:
            return abs(self.mean_reward)
        return self._average_model_outcomes(abs(reward))

    @cached_property
    def success_probability(self) -> Floats:
        return self._average_model_outcomes(self._model.success)

    @cached_property
    def rounding_error(self) -> float:
        """A bound on the error of one backup, relative to the sum of its terms' magnitudes."""
        outcome_count = np.diff(self._model.first_outcome).max()
        row_sums = self.compute_expectation(np.ones(self.n_states + 1))
        return float((outcome_count + 4) * EPSILON + max(row_sums.max() - 1, 1 - row_sums.min()))

    @cached_property
    def transitions(self) -> Any:
        """[pair, successor]: the probabilities as a SciPy CSR matrix."""
        successor = self._renumber_successors(np.int32)
        return self._build_model_matrix(successor, self.n_states + 1)[self._model_pairs]

    @cached_property
    def incoming_transitions(self) -> Any:
        """`transitions` as a CSC matrix, which lists the pairs that lead to each successor."""
        return self.transitions.tocsc()

    @cached_property
    def _uses_scipy(self) -> bool:
        if "transitions" in vars(self):
            return True
        return bool(self.first_outcome[-1] > max(MAX_NUMPY_EDGES, self.feasible_mask.size))

    @cached_property
    def observation_masks(self) -> Mask:
        """[observation, action]: `feasible_mask` by observation; all True for an unused one."""
        masks = np.ones((self.n_observations, self.n_actions), np.bool_)
        if self._model.action_masks is not None:
            masks[self._model.observation] = self._model.action_masks
        return masks

    def get_edges(self, pairs: Mask) -> tuple[Indices, Indices]:
        """The source and successor of each outcome of the `pairs` [action, state]."""
        row_indices = np.flatnonzero(pairs)
        matrix = self.transitions[row_indices]
        return (row_indices % self.n_states).repeat(np.diff(matrix.indptr)), matrix.indices

    def compute_expectation(self, successor_values: Floats) -> Floats:
        """[action, state]: the mean of a quantity [successor] over each pair's outcomes."""
        pair_means: Floats
        if self._uses_scipy:
            pair_means = self.transitions @ successor_values
        elif len(pair_means := successor_values.take(self.successor)) > self.feasible_mask.size:
            pair_means = sum_by_index(
                self.pair, self.probability * pair_means, self.feasible_mask.size
            )
        return pair_means.reshape(self.feasible_mask.shape)

    def compute_backup(self, values: Floats, gamma: float) -> Floats:
        """[action, state]: Q = r + γ·E[V(s')], from the values [state] one step later."""
        action_values = self.compute_expectation(np.append(gamma * values, 0.0))
        action_values += self.mean_reward
        return action_values

    def mask_infeasible(self, action_values: Floats) -> Floats:
        """[action, state], with -inf for the infeasible actions."""
        return (
            np.where(self.feasible_mask, action_values, -np.inf)
            if self.is_masked
            else action_values
        )

    def advance(self, occupancy: Floats) -> Floats:
        """[state]: the occupancy one step after the occupancy [action, state]."""
        if self._uses_scipy:
            return np.asarray(occupancy.ravel() @ self.transitions)[:-1]
        is_stochastic = len(self.successor) > occupancy.size
        flow = self.compute_flow(occupancy) if is_stochastic else occupancy.ravel()
        return sum_by_index(self.successor, flow, self.n_states + 1)[:-1]

    def compute_flow(self, policy: Floats) -> Floats:
        """[outcome]: its probability, given its state, under a policy [action, state]."""
        return self.probability * policy.take(self.pair)

    def encode_one_hot(self, actions: NDArray[np.integer]) -> Floats:
        """[action, state]: the deterministic policy that takes `actions` [state]."""
        return np.asarray(np.arange(self.n_actions)[:, None] == actions, np.float64)

    def sum_by_observation(self, state_values: Floats) -> Floats:
        """[..., state] to [observation, ...], adding the states that share an observation."""
        observation_sums = np.zeros((self.n_observations, *state_values.shape[:-1]))
        np.add.at(observation_sums, self.observation, state_values.T)
        return observation_sums

    @cached_property
    def _representative_states(self) -> Indices:
        """[observation]: its first preferred state, else its first state, else -1."""
        rank = np.arange(self.n_states)
        if self._preferred_mask is not None:
            rank += self.n_states * ~self._preferred_mask[self._included_mask]
        min_ranks = np.full(self.n_observations, 2 * self.n_states)
        np.minimum.at(min_ranks, self.observation, rank)
        return np.where(min_ranks < 2 * self.n_states, min_ranks % self.n_states, -1)

    def select_by_observation(self, state_values: Floats) -> Floats:
        """[..., state] to [observation, ...], from each one's representative state, else 0."""
        selected_values = state_values.T[self._representative_states]
        selected_values[self._representative_states < 0] = 0
        return selected_values
