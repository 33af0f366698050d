"""The data passed from collection to training: a batch of complete episodes."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]
Observations = NDArray[Any] | dict[str, NDArray[Any]]

MASKED_LOGIT = -1e8  # finite, so that an infeasible action's π log π is 0 and not NaN
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Episodes(NamedTuple):
    """A batch of complete episodes, concatenated. `train` also accepts lists in place of arrays.

    :param observations: [step, ...], or a dict of such arrays
    :param actions: [step, ...]
    :param rewards: [step]
    :param lengths: [episode]
    :param log_probabilities: [step]: log μ(a_t|s_t), where μ is the behaviour policy; None means
        that μ is the policy about to be updated
    :param truncated: [episode]: whether a time limit ended it; None means that none did
    :param final_observations: [episode, ...]: the observation after the last step; required if
        an episode is truncated
    :param action_masks: [step, action]: True for the feasible actions; None means those of the
        env's tables, or all actions if it has no masks
    """

    observations: Observations
    actions: NDArray[Any]
    rewards: FloatArray
    lengths: IntArray
    log_probabilities: FloatArray | None = None
    truncated: BoolArray | None = None
    final_observations: Observations | None = None
    action_masks: BoolArray | None = None


class Batch(NamedTuple):
    """`Episodes` as the update receives them: validated, and with the defaults filled in.

    `log_probabilities` is empty for on-policy data. The compiled backend replaces observations
    with its row indices.
    """

    observations: Any
    actions: NDArray[Any]
    rewards: FloatArray
    lengths: IntArray
    log_probabilities: FloatArray
    truncated: BoolArray
    final_observations: Any
    action_masks: BoolArray | None


def validate_episodes(
    episodes: Episodes, observation_space: spaces.Space[Any], action_space: spaces.Space[Any]
) -> Batch:
    """Convert `episodes` to arrays consistent with the spaces, or raise ValueError."""
    if not isinstance(episodes, Episodes):
        raise TypeError(f"expected Episodes, not {type(episodes).__name__}")
    rewards = _to_numeric_array("rewards", episodes.rewards).astype(np.float64)
    lengths = _to_numeric_array("lengths", episodes.lengths)
    # Summed as Python integers, which cannot overflow.
    length_list = lengths.tolist() if lengths.ndim == 1 and lengths.dtype.kind in "iu" else []
    if min(length_list, default=0) < 1 or rewards.shape != (sum(length_list),):
        raise ValueError("lengths must be positive integers that sum to len(rewards)")
    if not np.isfinite(rewards).all():
        raise ValueError("a reward is NaN or infinite, so nothing was learned from this batch")
    observations = _validate_samples(
        "observations", episodes.observations, observation_space, len(rewards)
    )
    actions = _validate_samples("actions", episodes.actions, action_space, len(rewards))

    log_probs = np.empty(0)
    if episodes.log_probabilities is not None:
        log_probs = _to_numeric_array("log_probabilities", episodes.log_probabilities).astype(
            np.float64
        )
        if log_probs.shape != rewards.shape or not np.isfinite(log_probs).all():
            raise ValueError(f"log_probabilities must be {len(rewards)} finite numbers, or None")
        # Discrete actions require `log_probs` <= 0, with a tolerance of 1e-4 for rounding error.
        if not isinstance(action_space, spaces.Box) and log_probs.max() > 1e-4:
            raise ValueError("log_probabilities cannot be above 0; give logs, not probabilities")
    truncated = np.zeros(len(lengths), bool)
    if episodes.truncated is not None:
        truncated = _to_numeric_array("truncated", episodes.truncated).astype(bool)
    if truncated.shape != lengths.shape:
        raise ValueError(f"truncated needs a flag for each of {len(length_list)} episodes, or None")
    if episodes.final_observations is not None:
        final_observations = _validate_samples(
            "final_observations", episodes.final_observations, observation_space, len(length_list)
        )
    elif truncated.any():
        raise ValueError("truncated episodes need their final_observations")
    else:
        final_observations = select_rows(observations, slice(len(length_list)))  # never used
    masks = episodes.action_masks
    if masks is not None:
        masks = validate_action_masks(masks, action_space, len(rewards))
        if not masks[np.arange(len(actions)), actions].all():
            raise ValueError("some actions are infeasible according to action_masks")
    lengths = lengths.astype(np.int64)
    return Batch(
        observations, actions, rewards, lengths, log_probs, truncated, final_observations, masks
    )


def validate_action_masks(masks: Any, action_space: spaces.Space[Any], n_rows: int) -> BoolArray:
    """Convert `masks` to bool [row, action] with a feasible action per row, or raise ValueError."""
    if not isinstance(action_space, spaces.Discrete):
        raise ValueError(f"action_masks need Discrete actions, not {action_space}")
    mask_array = _to_numeric_array("action_masks", masks).astype(bool)
    if mask_array.shape != (n_rows, action_space.n):
        raise ValueError(
            f"action_masks has shape {mask_array.shape}, expected ({n_rows}, {action_space.n})"
        )
    if not mask_array.any(axis=1).all():
        raise ValueError("action_masks must be True for at least one action in each row")
    return mask_array


def select_rows(arrays: Any, rows: Any) -> Any:
    """Index an array, or each array in a dict, by `rows`."""
    if isinstance(arrays, dict):
        return {key: array[rows] for key, array in arrays.items()}
    return arrays[rows]


def find_one_hot_indices(vectors: NDArray[Any]) -> IntArray | None:
    """Return the index of each row's 1, or None unless all rows are one-hot."""
    if np.count_nonzero(vectors) != len(vectors):
        return None
    flat_vectors = vectors.reshape(len(vectors), -1)
    indices: IntArray = flat_vectors.argmax(axis=1)
    return indices if (flat_vectors[np.arange(len(flat_vectors)), indices] == 1).all() else None


def _to_numeric_array(name: str, values: Any) -> NDArray[Any]:
    with suppress(ValueError):  # ragged input
        if (mask_array := np.asarray(values)).dtype.kind in "biuf":
            return mask_array
    raise ValueError(f"{name} must be an array of numbers, not {values!r:.60}")


def _validate_samples(name: str, values: Any, space: spaces.Space[Any], n_samples: int) -> Any:
    if isinstance(space, spaces.Dict):
        if not (isinstance(values, Mapping) and all(key in values for key in space)):
            raise ValueError(f"{name} must be a dict with an array for each of {list(space)}")
        return {
            key: _validate_samples(name, values[key], subspace, n_samples)
            for key, subspace in space.items()
        }
    values = _to_numeric_array(name, values)
    if values.shape != (n_samples, *(space.shape or ())):
        raise ValueError(f"expected {n_samples} {name} in {space}, not shape {values.shape}")
    if isinstance(space, spaces.Discrete):
        if values.dtype.kind not in "iu":
            raise ValueError(f"{name} in {space} must be integers, not {values.dtype}")
        # The unsigned cast makes negative values out of range too.
        if values.astype(np.uint64).max() >= space.n:
            raise ValueError(f"some {name} lie outside {space}")
        return values.astype(np.int64)
    if values.dtype.kind == "f":
        min_value, max_value = float(values.min(initial=0)), float(values.max(initial=0))
        if not -_FLOAT32_MAX <= min_value <= max_value <= _FLOAT32_MAX:
            raise ValueError(f"some {name} are NaN or infinite in float32, so nothing was learned")
    # MultiBinary observations reach the network as floats, so they need no range check.
    binary_actions = isinstance(space, spaces.MultiBinary) and name == "actions"
    if binary_actions or isinstance(space, spaces.MultiDiscrete):
        n_choices = getattr(space, "nvec", 2)
        if not ((values >= 0) & (values < n_choices) & (values % 1 == 0)).all():
            raise ValueError(f"some {name} lie outside {space}")
    return values
