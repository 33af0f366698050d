"""Construction of an MDP from a user's arrays."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import sparse

from gym_minegrid.mdp.model import (
    MDP,
    NO_PICKUP,
    Floats,
    Indices,
    Mask,
    clip_rounding_errors,
    freeze_array,
)
from gym_minegrid.mdp.rewards import get_outcome_rewards, read_rewards, reject_terminal_rewards
from gym_minegrid.mdp.sparse import MAX_PAIRS, get_coords_shape, read_matrix
from gym_minegrid.validation import validate_array, validate_bool, validate_float, validate_indices

MAX_UNUSED_INDICES = 2**20  # bounds the memory allocated for an erroneously large index


def build_mdp(
    *,
    transitions: Any,
    rewards: Any,
    start: ArrayLike | None = None,
    terminal: ArrayLike | set[int] | None = None,
    gamma: float = 0.99,
    action_masks: ArrayLike | None = None,
    observations: ArrayLike | None = None,
    coords: ArrayLike | None = None,
    ignore_terminal_rewards: bool = False,
) -> MDP:
    """Build the MDP that these arrays describe. `FiniteMDPEnv` documents the parameters."""
    if terminal is None or isinstance(terminal, set):
        terminal = list(terminal or ())
    terminal = validate_array("terminal", terminal)
    if coords is not None:
        table_size = np.size(rewards if action_masks is None else action_masks)
        coords = _validate_coords(coords, int(np.count_nonzero(terminal)) + 1, table_size)
    transition_matrix = read_matrix("transitions", transitions, coords)
    if transition_matrix.data.min(initial=1) <= 0:
        transition_matrix = transition_matrix.copy()
        transition_matrix.data = clip_rounding_errors(transition_matrix.data)
        transition_matrix.eliminate_zeros()
    n_states, n_actions = (
        transition_matrix.shape[1],
        transition_matrix.shape[0] // transition_matrix.shape[1],
    )
    rewards = read_rewards(rewards, n_states, n_actions, coords)
    has_state_rewards = rewards.ndim == 1
    is_terminal = _read_terminal_mask(terminal, n_states)
    is_trivial = is_terminal[0] and (
        has_state_rewards or is_terminal[transition_matrix[:n_actions].indices].all()
    )
    if start is None and is_trivial and not is_terminal.all():
        raise ValueError(
            "start defaults to state 0, which is terminal. Pass a state, such as "
            f"start={is_terminal.argmin()}, or a probability for each state"
        )
    starts, start_probability = _read_starts(0 if start is None else start, n_states)
    observation = _read_observations(observations, n_states, n_actions)

    # A terminal state has a self-loop, as in Gymnasium's toy-text envs. With `has_state_rewards`,
    # its reward is emitted on a final step. Otherwise it is absorbing with reward 0, unless it is a
    # start state with outgoing transitions.
    is_absorbing = is_terminal.copy()
    if is_terminal.any():
        if not has_state_rewards:
            is_absorbing[starts[np.diff(transition_matrix.indptr[::n_actions])[starts] > 0]] = False
        transition_matrix = _add_self_loops(transition_matrix, is_absorbing.repeat(n_actions))
    reward, is_feasible = get_outcome_rewards(rewards, transition_matrix)
    is_feasible = is_feasible.reshape(n_states, n_actions)
    if action_masks is not None:
        is_feasible &= _read_action_masks(action_masks, (n_states, n_actions))
    terminated = np.zeros(len(reward), np.bool_)
    if is_terminal.any():
        is_loop = is_absorbing.repeat(np.diff(transition_matrix.indptr[::n_actions]))
        terminated = is_loop if has_state_rewards else is_terminal[transition_matrix.indices]
        if not has_state_rewards:
            if not validate_bool("ignore_terminal_rewards", ignore_terminal_rewards):
                reject_terminal_rewards(
                    rewards, transition_matrix, reward, is_absorbing, is_feasible
                )
            reward[is_loop] = 0
    is_feasible[is_absorbing] = True
    is_masked = action_masks is not None or not is_feasible.all()
    # An absorbing state uses the action mask of its observation.
    if is_masked and observations is not None:
        masks_by_observation = np.ones((observation.max() + 1, n_actions), np.bool_)
        masks_by_observation[observation[~is_absorbing]] = is_feasible[~is_absorbing]
        is_feasible[is_absorbing] = masks_by_observation[observation[is_absorbing]]
    return MDP(
        n_actions=n_actions,
        n_observations=int(observation.max()) + 1,
        gamma=validate_float("gamma", gamma, 0, 1),
        observation=freeze_array(observation),
        starts=starts,
        start_probability=start_probability,
        first_outcome=freeze_array(transition_matrix.indptr.astype(np.intp)),
        probability=transition_matrix.data,
        next_state=freeze_array(transition_matrix.indices.astype(np.intp)),
        reward=freeze_array(reward),
        terminated=freeze_array(terminated),
        success=freeze_array(np.zeros(len(reward), np.bool_)),
        has_goal=False,
        action_masks=is_feasible if is_masked else None,
        pickup=freeze_array(np.full(n_states, NO_PICKUP)),
    )


def _validate_coords(coords: ArrayLike, n_terminal: int, table_size: int) -> Indices:
    indices = validate_indices("coords", coords, MAX_PAIRS)
    if indices.ndim != 2 or len(indices) != 3 or not indices.size:
        raise ValueError(f"coords must have shape [3, entry], not {indices.shape}")
    n_states, n_actions, _ = get_coords_shape(indices)
    n_entries = indices.shape[1]
    if max(n_states - n_terminal, 1) * n_actions > n_entries + table_size + MAX_UNUSED_INDICES:
        raise ValueError(
            f"coords implies {n_states:,} states and {n_actions:,} actions, but has only "
            f"{n_entries:,} entries; check its largest indices"
        )
    return indices


def _read_action_masks(action_masks: ArrayLike, shape: tuple[int, int]) -> Mask:
    masks = validate_array("action_masks", action_masks)
    if masks.shape != shape or not ((masks == 0) | (masks == 1)).all():
        raise ValueError(
            f"action_masks must be True or False with shape [state, action] = {shape}, not "
            f"{masks.dtype} with shape {masks.shape}"
        )
    return masks.astype(np.bool_)


def _read_starts(start: ArrayLike, n_states: int) -> tuple[Indices, Floats]:
    start_array = validate_array("start", start)
    if start_array.ndim == 0:
        return validate_indices("start", start_array[None], n_states), np.ones(1)
    probabilities = clip_rounding_errors(start_array.astype(float))
    if start_array.shape != (n_states,) or not probabilities.any():
        raise ValueError(
            f"start must be one state, or {n_states:,} probabilities that sum to 1, "
            f"not {start!r:.60}"
        )
    return np.flatnonzero(probabilities), probabilities[probabilities != 0]


def _read_terminal_mask(terminal: Any, n_states: int) -> Mask:
    is_boolean = terminal.dtype == np.bool_
    if is_boolean and terminal.shape == (n_states,):
        return np.asarray(terminal)
    # Detect a 0/1 integer mask in `terminal`, which would otherwise be parsed as state indices.
    if is_boolean or terminal.ndim > 1 or (terminal.size == n_states > 2 > terminal.max()):
        raise ValueError(f"terminal must list states, or have {n_states:,} values True or False")
    is_terminal = np.zeros(n_states, np.bool_)
    is_terminal[validate_indices("terminal", terminal, n_states)] = True
    return is_terminal


def _read_observations(observations: ArrayLike | None, n_states: int, n_actions: int) -> Indices:
    if observations is None:
        return np.arange(n_states)
    max_observation_count = min(n_states + MAX_UNUSED_INDICES, MAX_PAIRS // n_actions)
    indices = validate_indices("observations", observations, max_observation_count)
    if indices.shape != (n_states,):
        raise ValueError(f"observations must have shape ({n_states},), not {indices.shape}")
    return indices


def _add_self_loops(matrix: Any, is_loop: Mask) -> sparse.csr_array:
    """Replace the row of each pair in `is_loop` with a transition to its own state."""
    n_pairs, n_states = matrix.shape
    row_indices, states = np.arange(n_pairs), np.arange(n_states)
    row_indices[is_loop] = n_pairs + row_indices[is_loop] // (n_pairs // n_states)
    # Append an identity matrix to select rows from; `sparse.vstack` has a high fixed cost.
    matrix_entries, indices = (
        np.append(matrix.data, np.ones(n_states)),
        np.append(matrix.indices, states),
    )
    indptr = np.append(matrix.indptr, matrix.nnz + 1 + states)
    return sparse.csr_array((matrix_entries, indices, indptr), (n_pairs + n_states, n_states))[
        row_indices
    ]
