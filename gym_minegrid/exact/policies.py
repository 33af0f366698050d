"""Policy arrays: validation, and the greedy policy."""

import numpy as np
from numpy.typing import ArrayLike

from gym_minegrid.exact.problem import Floats

# Tolerance on the sum of a policy row; allows for the rounding error of a float32 softmax.
ROW_SUM_TOLERANCE = 1e-5


def validate_policy(policy: ArrayLike, shape: tuple[int, int] | None = None) -> Floats:
    """The policy as float64 rows that sum to 1, or an error that names the first invalid row."""
    array = _convert_to_table(policy, shape)
    row_sums = array.sum(axis=1, keepdims=True)
    is_valid = (array >= 0) & (abs(row_sums - 1) <= ROW_SUM_TOLERANCE)
    if not is_valid.all():
        row_index = is_valid.all(axis=1).argmin()
        raise ValueError(
            f"row {row_index} of the policy is {array[row_index].tolist()}, but a row "
            "must be probabilities: none negative, and summing to 1"
        )
    array /= row_sums
    return array


def greedy(policy: ArrayLike) -> Floats:
    """The policy that takes each row's largest entry, the first on a tie.

    :param policy: [observation, action] of probabilities, logits or action values
    :return: [observation, action], with a single 1 in each row
    """
    policy_table = _convert_to_table(policy, None)
    if (has_nan := np.isnan(policy_table).any(axis=1)).any():
        raise ValueError(f"row {has_nan.argmax()} contains NaN, so it has no largest entry")
    return np.asarray(
        np.arange(policy_table.shape[1]) == policy_table.argmax(axis=1)[:, None], np.float64
    )


def _convert_to_table(policy: ArrayLike, shape: tuple[int, int] | None) -> Floats:
    if hasattr(policy, "requires_grad") and hasattr(policy, "detach"):  # a torch tensor
        policy = policy.detach().cpu().tolist()
    try:
        array = np.asarray(policy).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            "a policy is an array [observation, action] of probabilities; "
            f"this {type(policy).__name__} is not an array of numbers"
        ) from error
    if array.ndim != 2 or array.size == 0 or shape not in (None, array.shape):
        expected_shape_text = f" = {shape}" if shape else ""
        raise ValueError(
            f"a policy has shape [observation, action]{expected_shape_text}, not {array.shape}"
        )
    return array
