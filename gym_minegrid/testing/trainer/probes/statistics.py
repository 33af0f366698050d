"""Tests on a trainer's logged choices: correct, wrong, or not learned yet."""

from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gym_minegrid.testing.trainer.probes.diagnoses import DIAGNOSES, REWARD_PROBES
from gym_minegrid.testing.trainer.probes.mdp import ProbeMDP

# A variant is classified when one action's frequency significantly exceeds this threshold.
MIN_FREQUENCY = 0.55
CRITICAL_Z = NormalDist().inv_cdf(0.99)
# A suboptimal action must persist for PERSISTENCE_FACTOR times the steps needed to
# learn the control probes.
PERSISTENCE_FACTOR = 2.5
# The upper bound on the critic's lag, in steps. SB3's default DQN performs one backup
# every 10,000 steps.
MAX_CRITIC_LAG = 25_000
# The minimum number of samples of the optimal action that is required to report a fault.
MIN_TRIAL_COUNT = 8
# Probes whose immediate reward determines the optimal action. A sign error inverts the learned
# preference in all of them.
IMMEDIATE_PROBES = (*REWARD_PROBES, "large reward", "termination", "next episode", "reset value")


def drop_evaluation_envs(choices: NDArray[Any]) -> NDArray[Any]:
    """Drop the envs that only evaluate a policy, so that their steps do not count as training.

    Such an env almost never changes its action between two visits to a state, or is first used
    late, after another env has been in use for most of the run.
    """
    _, first_indices, choice_env_indices = np.unique(
        choices["env"], return_index=True, return_inverse=True
    )
    sort_order = np.lexsort((choices["state"], choice_env_indices))
    sorted_choices, env_indices = choices[sort_order], choice_env_indices[sort_order][1:]
    is_revisit = (sorted_choices["env"][1:] == sorted_choices["env"][:-1]) & (
        np.diff(sorted_choices["state"]) == 0
    )
    is_change = is_revisit & (np.diff(sorted_choices["action"]) != 0)
    revisit_counts = np.bincount(env_indices, is_revisit, choice_env_indices.max() + 1)
    change_counts = np.bincount(env_indices, is_change, choice_env_indices.max() + 1)
    is_greedy = (
        (revisit_counts >= 100)
        & (change_counts < 0.02 * revisit_counts)
        & (change_counts < change_counts.max() / 4)
    )
    has_long_lived_env = (
        np.arange(len(choice_env_indices)) - first_indices[choice_env_indices]
    ).max() > len(choice_env_indices) / 2
    is_late = (first_indices > len(choice_env_indices) / 2) & has_long_lived_env
    return choices.compress(~(is_greedy | is_late)[choice_env_indices])


def is_significant_majority(successes: NDArray[np.bool_]) -> bool:
    """A one-sided score test that the success probability is above `MIN_FREQUENCY`."""
    std = np.sqrt(len(successes) * MIN_FREQUENCY * (1 - MIN_FREQUENCY))
    return bool(successes.sum() > len(successes) * MIN_FREQUENCY + CRITICAL_Z * std)


class VariantHistory:
    """Whether each choice in one variant was optimal, and the training step at which it came."""

    def __init__(self, steps: NDArray[Any], is_optimal: NDArray[Any], total_steps: int) -> None:
        self.steps, self.is_optimal = steps, is_optimal
        self.last_quarter = is_optimal[steps > 0.75 * total_steps]
        self.third_quarter = is_optimal[(steps > 0.5 * total_steps) & (steps <= 0.75 * total_steps)]

    @property
    def learned_step(self) -> int:
        """The step after which it stays correct: the minimum of its cumulative score."""
        return int(self.steps[np.cumsum(self.is_optimal - 0.6).argmin()])


class ProbeHistory:
    """The choices of one training run, by probe."""

    def __init__(self, mdp: ProbeMDP, choices: NDArray[Any]) -> None:
        if len(choices):
            choices = drop_evaluation_envs(choices)
        steps = choices["steps"].cumsum(dtype=np.int64)
        self.step_count = int(steps.max(initial=0))
        self.variants: dict[str, list[VariantHistory]] = {probe: [] for probe in mdp.variants}
        for probe, states in mdp.variants.items():
            for optimal_action, state in enumerate(states):
                visit_mask = choices["state"] == state
                is_optimal = choices["action"][visit_mask] == optimal_action
                self.variants[probe] += [
                    VariantHistory(steps[visit_mask], is_optimal, self.step_count)
                ]

    def is_correct(self, probe: str) -> bool:
        return all(
            is_significant_majority(variant.last_quarter) for variant in self.variants[probe]
        )

    def is_wrong(self, probe: str) -> bool:
        return all(
            is_significant_majority(~variant.last_quarter) for variant in self.variants[probe]
        )

    def is_stably_correct(self, probe: str) -> bool:
        """A trainer may transiently prefer the optimal action before converging to the other."""
        if not self.is_correct(probe):
            return False
        is_confident = all(variant.last_quarter.mean() > 0.8 for variant in self.variants[probe])
        return is_confident or self.compute_trend(probe) >= 0

    def is_suspect(self, probe: str) -> bool:
        """Whether the probe is wrong although its controls are correct."""
        return self.is_wrong(probe) and all(map(self.is_correct, DIAGNOSES[probe].controls))

    def is_faulty(self, probe: str) -> bool:
        if not (self.is_suspect(probe) and self.has_explored(probe)):
            return False
        if self.compute_trend(probe) > 0:
            return False
        if probe in REWARD_PROBES:  # an untrained greedy policy can fail a few probes, but not all
            return all(map(self.is_wrong, IMMEDIATE_PROBES))
        is_persistent = all(
            is_significant_majority(~variant.third_quarter) for variant in self.variants[probe]
        )
        return is_persistent and self.step_count >= self.compute_required_steps(probe)

    def has_explored(self, probe: str) -> bool:
        """Whether it took the better action often enough, once it was able to learn from it."""
        start_step = (
            np.median(self.get_control_steps(probe)) if DIAGNOSES[probe].backup_count else 0
        )
        trial_count = sum(
            variant.is_optimal[variant.steps > start_step].sum() for variant in self.variants[probe]
        )
        return bool(trial_count >= MIN_TRIAL_COUNT)

    def compute_trend(self, probe: str) -> int:
        """The sign of a significant change in optimal choices in the last quarter, or 0."""
        last_quarter = np.concatenate([variant.last_quarter for variant in self.variants[probe]])
        third_quarter = np.concatenate([variant.third_quarter for variant in self.variants[probe]])
        if not (len(last_quarter) and len(third_quarter)):
            return 0
        frequency_change = last_quarter.mean() - third_quarter.mean()
        std = np.sqrt(
            np.r_[last_quarter, third_quarter].var()
            * (1 / len(last_quarter) + 1 / len(third_quarter))
        )
        return int(np.sign(frequency_change)) if abs(frequency_change) > CRITICAL_Z * std else 0

    def get_control_steps(self, probe: str) -> list[int]:
        """The step at which each variant of the probe's controls was learned."""
        controls = DIAGNOSES[probe].controls
        return [variant.learned_step for name in controls for variant in self.variants[name]] or [0]

    def compute_required_steps(self, probe: str) -> int:
        """The training length after which slow learning no longer explains a wrong action."""
        learned_step, backup_count = (
            max(self.get_control_steps(probe)),
            DIAGNOSES[probe].backup_count,
        )
        critic_lag = (
            min(2 * PERSISTENCE_FACTOR * learned_step, MAX_CRITIC_LAG) if backup_count else 0
        )
        if probe == "delay":  # no control probe measures the duration of a value backup
            critic_lag = MAX_CRITIC_LAG
        return int(
            max(PERSISTENCE_FACTOR * max(backup_count, 1) * learned_step, learned_step + critic_lag)
        )
