"""Group-relative advantages: GRPO, RLOO and their variants."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from gym_minegrid.mdp.model import Floats
from gym_minegrid.testing.functions.adapter import (
    FunctionAdapter,
    fit_scale,
    is_close,
    iter_libraries,
    iter_outputs,
    standardise,
    to_floats,
    to_library,
)
from gym_minegrid.testing.mistakes import MISTAKES
from gym_minegrid.testing.result import CheckResult, Fault

# Shape [group, sample]. The last group has a standard deviation of 0.
GROUP_REWARDS = np.array([[3, -1, 0.5, 6, -2], [-4, 2, 9, 7, 1], [0, 4, 4, 0, 4], [2, 2, 2, 2, 2]])
GROUP_COUNT, GROUP_SIZE = GROUP_REWARDS.shape
SEQUENCE_LENGTHS = np.array([[7, 2, 4, 1, 5], [3, 6, 1, 7, 7], [2, 2, 5, 3, 1], [4, 1, 6, 7, 2]])
GROUP_TOLERANCE = 1e-3  # allows for an ε added to the standard deviation

# For each layout, the flat indices into `GROUP_REWARDS` that each call receives.
_SAMPLE_INDICES = np.arange(GROUP_REWARDS.size).reshape(GROUP_REWARDS.shape)
LAYOUTS: dict[str, list[Any]] = {
    "shuffled groups": [np.random.default_rng(0).permutation(GROUP_REWARDS.size)],
    "consecutive groups": [_SAMPLE_INDICES.ravel()],
    "interleaved groups": [_SAMPLE_INDICES.T.ravel()],
    "[group, sample]": [_SAMPLE_INDICES],
    "one group per call": list(_SAMPLE_INDICES),
}


class GroupFormat(NamedTuple):
    library: str
    layout: str
    has_token_rewards: bool
    mask_dtype: type
    id_library: str

    def __str__(self) -> str:
        reward_unit = "token" if self.has_token_rewards else "sequence"
        return f"{self.library}, {self.layout}, a reward per {reward_unit}"


def check_group_advantages(adapter: FunctionAdapter) -> CheckResult:
    adapter.bind_inputs(["rewards", "mask", "group_ids", "group_size"])
    layouts = ["[group, sample]", "one group per call"]
    if adapter.has_input("group_ids"):
        layouts = ["shuffled groups"]
    elif adapter.has_input("group_size"):
        layouts = ["consecutive groups", "interleaved groups", "[group, sample]"]
    token_options = [True, False] if adapter.has_input("mask") else [False]
    attempts: list[tuple[list[Fault], dict[str, str]]] = []
    input_formats = (
        GroupFormat(library, *format_fields, id_library)
        for library in iter_libraries(attempts)
        for format_fields in product(layouts, token_options, [float, bool])
        # verl keeps ids in NumPy, since the elements of a tensor are not usable as dict keys.
        for id_library in dict.fromkeys(["numpy", library])
    )
    for input_format, output in iter_outputs(
        input_formats, lambda group_format: _run_format(adapter, group_format)
    ):
        faults, implementation = _diagnose_output(output)
        attempts.append((faults, {"Input": str(input_format)} | implementation))
        if not faults:
            break
    # A single-group function gets a "groups" fault on multi-group input, so rank that kind lower.
    rank_by_kind = {"groups": 1, "unknown": 2}
    faults, implementation = min(
        attempts, key=lambda attempt: [rank_by_kind.get(fault.kind, 0) for fault in attempt[0]]
    )
    examined_properties = ["each sample's advantage", "a group of equal rewards"]
    return adapter.make_result(
        faults, implementation, examined_properties, ["groups of unequal size"]
    )


def _run_format(adapter: FunctionAdapter, input_format: GroupFormat) -> Floats:
    """Return the advantages as [group, sample, token], with 0 at masked tokens."""
    token_indices, lengths = np.arange(SEQUENCE_LENGTHS.max()), SEQUENCE_LENGTHS.reshape(-1, 1)
    mask, rewards = token_indices < lengths, GROUP_REWARDS.ravel()
    if input_format.has_token_rewards:
        rewards = rewards[:, None] * (token_indices == lengths - 1)
    arrays = {
        "rewards": rewards,
        "mask": mask.astype(input_format.mask_dtype),
        "group_ids": np.arange(GROUP_COUNT).repeat(GROUP_SIZE),
    }
    advantages = np.empty(mask.shape)
    for indices in LAYOUTS[input_format.layout]:
        inputs = {"group_size": GROUP_SIZE} | {
            name: to_library(
                array[indices],
                input_format.id_library if name == "group_ids" else input_format.library,
            )
            for name, array in arrays.items()
        }
        return_value = adapter(inputs.__getitem__)
        output = to_floats(return_value[0] if isinstance(return_value, tuple) else return_value)
        if output.size not in (indices.size, mask[indices].size):
            raise ValueError(f"it returned shape {output.shape} for {indices.size} samples")
        advantages[indices] = output.reshape(*indices.shape, -1)
    return np.where(mask, advantages, 0).reshape(*GROUP_REWARDS.shape, -1)


def _iter_estimators(mask: Any) -> Iterator[tuple[str, Floats]]:
    """Yield the description of each correct estimator, or the name of a mistake, and its output."""
    rewards = GROUP_REWARDS[..., None]
    reward_sums = rewards.sum(axis=1, keepdims=True)
    centred_rewards = rewards - reward_sums / GROUP_SIZE
    yield "reward minus the group's mean", centred_rewards
    yield (
        "reward minus the leave-one-out mean (RLOO)",
        centred_rewards * GROUP_SIZE / (GROUP_SIZE - 1),
    )
    for ddof in (0, 1):
        standardised_rewards = standardise(rewards, ddof, axis=1)
        yield f"standardised within each group (GRPO), ddof = {ddof}", standardised_rewards
        whitened_advantages = standardise(centred_rewards * mask, ddof, mask)
        yield "reward minus the group's mean, standardised over all tokens", whitened_advantages
    yield "negated_group_advantages", -centred_rewards
    yield "negated_group_advantages", -standardised_rewards
    yield "no_group_baseline", rewards
    yield "groups_ignored", rewards - rewards.mean()
    yield "wrong_group_axis", rewards - rewards.mean(axis=0)
    yield "wrong_group_axis", standardise(rewards, 0, axis=0)
    yield "wrong_baseline_divisor", rewards - (reward_sums - rewards) / GROUP_SIZE
    yield "wrong_baseline_divisor", rewards - reward_sums / (GROUP_SIZE - 1)
    yield (
        "variance_for_std",
        centred_rewards / np.maximum(rewards.var(axis=1, keepdims=True), 1e-12),
    )


def _diagnose_output(output: Floats) -> tuple[list[Fault], dict[str, str]]:
    mask = np.arange(SEQUENCE_LENGTHS.max()) < SEQUENCE_LENGTHS[..., None]
    references = [(name, advantages * mask) for name, advantages in _iter_estimators(mask)]
    if not np.isfinite(output[-1]).all() and np.isfinite(output[:-1]).all():
        evidence = f"the advantages of the rewards {GROUP_REWARDS[-1].tolist()}."
        fault_fields = {"expected": 0.0, "measured": output.item(-1, 0, 0)}
        return [MISTAKES["zero_std"].to_fault(evidence, **fault_fields)], {}
    # Prefer matches with scale 1. A constant scale factor, such as the batch's std, adds no bias.
    matches = [
        (name, 1.0)
        for name, reference in references
        if is_close(output, reference, GROUP_TOLERANCE)
    ]
    matches += [
        (name, fitted_scale)
        for name, reference in references
        if (fitted_scale := fit_scale(output, reference, GROUP_TOLERANCE))
    ]
    name, scale = matches[0] if matches else ("unknown_group_advantages", 1)
    if name not in MISTAKES:
        return [], {"Estimator": name if scale == 1 else f"{name}, times {scale:.3g}"}
    evidence = (
        f"for the group {GROUP_REWARDS[0].tolist()} it gives "
        f"{output[0, :, 0].round(3).tolist()}. "
        f"The rewards minus their mean are {references[0][1][0, :, 0].round(3).tolist()}."
    )
    return [MISTAKES[name].to_fault(evidence)], {}
