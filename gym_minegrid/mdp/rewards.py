"""Rewards in each supported format: parsing, lookup, and detection of ignored values."""

from typing import Any

import numpy as np
lazy from scipy import sparse

from gym_minegrid.mdp.model import Floats, Indices, Mask
from gym_minegrid.mdp.sparse import is_sparse, read_matrix
from gym_minegrid.validation import validate_array

type Rewards = Floats | sparse.csr_array  # [state], [state, action], or CSR [pair, next state]


def read_rewards(rewards: Any, n_states: int, n_actions: int, coords: Indices | None) -> Rewards:
    valid_shapes = (n_states,), (n_states, n_actions), (n_states, n_actions, n_states)
    if sparse.issparse(rewards) and rewards.shape in valid_shapes[:2]:
        rewards = rewards.toarray()
    if is_sparse(rewards):
        matrix = read_matrix("rewards", rewards)
        if matrix.shape != (n_states * n_actions, n_states):
            raise ValueError(f"rewards must have {n_states:,} states and {n_actions:,} actions")
        return matrix
    rewards = validate_array("rewards", rewards)
    if coords is not None and rewards.shape == coords.shape[1:]:
        if (matrix := read_matrix("rewards", rewards, coords)).nnz < len(rewards):
            raise ValueError("coords repeats an entry, so the reward of that entry is ambiguous")
        return matrix
    if rewards.shape not in valid_shapes:
        raise ValueError(
            f"rewards must have shape [state] = {valid_shapes[0]}, "
            f"[state, action] = {valid_shapes[1]} or "
            f"[state, action, next state] = {valid_shapes[2]}, not {rewards.shape}"
        )
    if rewards.ndim == 3:
        return read_matrix("rewards", rewards)
    if np.isnan(rewards.min()):
        location = ", action ".join(map(str, np.argwhere(np.isnan(rewards))[0]))
        raise ValueError(f"rewards has NaN at state {location}")
    return np.asarray(rewards, float)


def get_outcome_rewards(rewards: Rewards, transitions: sparse.csr_array) -> tuple[Floats, Mask]:
    """Return each outcome's reward, and a mask [pair] that is False where a reward is -inf."""
    outcome_counts = np.diff(transitions.indptr)
    if isinstance(rewards, np.ndarray):
        rewards_by_pair = (
            rewards.repeat(len(outcome_counts) // len(rewards)) if rewards.ndim == 1 else rewards
        )
        return rewards_by_pair.repeat(outcome_counts), rewards_by_pair.ravel() != -np.inf
    pair_indices = transitions.tocoo(copy=False).row
    reward = rewards[pair_indices, transitions.indices] if len(pair_indices) else np.zeros(0)
    # A reward of -inf on a zero-probability transition makes its state-action pair infeasible only
    # if `outcome_counts` is 0.
    is_feasible = (outcome_counts > 0) | (rewards @ np.ones(rewards.shape[1]) != -np.inf)
    is_feasible[pair_indices[reward == -np.inf]] = False
    return reward, is_feasible


def reject_terminal_rewards(
    rewards: Rewards, transitions: Any, reward: Floats, is_absorbing: Mask, is_feasible: Mask
) -> None:
    """Raise ValueError if an absorbing state's row has a reward that the MDP would drop.

    A fill value is exempt: the reward of at least half of the other states' outcomes, among those
    with the same next state, those with the same action, or all of them.
    """
    n_states, n_actions = is_feasible.shape
    is_loop = is_absorbing.repeat(n_actions)
    reward_rows = rewards.reshape(-1, 1) if isinstance(rewards, np.ndarray) else rewards
    terminal_entries = sparse.coo_array(reward_rows[is_loop])
    states, actions = np.divmod(np.flatnonzero(is_loop)[terminal_entries.row], n_actions)
    terminal_rewards = terminal_entries.data
    if not (is_dropped := (terminal_rewards != 0) & (terminal_rewards != -np.inf)).any():
        return
    outcomes = transitions.tocoo()
    is_used = (is_feasible.ravel() & ~is_loop)[outcomes.row]
    for entry_keys, outcome_keys in (
        # The column indices are all 0 if the rewards have shape [state, action].
        (
            terminal_entries.col,
            outcomes.col[is_used] % reward_rows.shape[1],
        ),
        (actions, outcomes.row[is_used] % n_actions),
        (np.zeros_like(actions), np.zeros(is_used.sum(), np.intp)),
    ):
        fill_value = np.zeros(max(n_states, n_actions))
        fill_value[entry_keys[is_dropped]] = terminal_rewards[is_dropped]
        matching_keys = outcome_keys[reward[is_used] == fill_value[outcome_keys]]
        match_counts = np.bincount(matching_keys, minlength=len(fill_value))
        outcome_counts = np.bincount(outcome_keys, minlength=len(fill_value)).clip(1)
        is_dropped &= (2 * match_counts < outcome_counts)[entry_keys] | (
            terminal_rewards != fill_value[entry_keys]
        )
    if is_dropped.any():
        index = np.where(is_dropped, abs(terminal_rewards), 0).argmax()
        state = states[index]
        raise ValueError(
            f"the reward {terminal_rewards[index]:g} at state {state}, action {actions[index]} "
            f"would be ignored, because state {state} is terminal. Either add it to the rewards "
            f"of the transitions into state {state} and set rewards[{state}] to 0, or pass one "
            f"reward per state, with shape ({n_states},)"
        )
