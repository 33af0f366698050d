"""GAE (Schulman et al., 2016), with each of `mistakes.ADVANTAGE_MISTAKES` as a switch."""

from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gym_minegrid.mdp.model import Floats, Mask


class Transitions(NamedTuple):
    """Arrays are [step, ...]. `last_value` has no step axis: it follows the last row."""

    rewards: Floats
    values: Floats
    last_value: Floats
    final_values: Floats  # V(final observation); read only where `dones` is true
    terminated: Mask
    truncated: Mask
    gamma: float
    gae_lambda: float

    @property
    def dones(self) -> Mask:
        return self.terminated | self.truncated

    @property
    def next_row_values(self) -> Floats:
        return np.concatenate([self.values[1:], [self.last_value]])

    @property
    def next_values(self) -> Floats:
        return np.where(self.dones, self.final_values, self.next_row_values)


def select_variant(mistakes: Collection[str], correct_value: Any, **variants: Any) -> Any:
    """Return the first of `variants` whose name is in `mistakes`, or else `correct_value`."""
    return next((value for name, value in variants.items() if name in mistakes), correct_value)


def compute_advantages(transitions: Transitions, mistakes: Collection[str] = ()) -> Floats:
    """Return [step, ...] advantages, as code with these `mistakes` would compute them."""
    rewards, values, _, _, terminated, truncated, gamma, gae_lambda = transitions
    dones, next_row_values = transitions.dones, transitions.next_row_values
    truncation_only_mask, no_flags = truncated & ~terminated, np.zeros_like(dones)
    select_by_mistake = partial(select_variant, mistakes)

    def apply_flag_mistakes(flags: Mask) -> Any:
        flags = select_by_mistake(flags, dones_ignored=no_flags)
        delayed_flags, advanced_flags = (
            np.r_[no_flags[:1], flags[:-1]],
            np.r_[flags[1:], no_flags[:1]],
        )
        return select_by_mistake(
            flags, dones_late=delayed_flags, dones_early=advanced_flags, dones_inverted=~flags
        )

    gamma, gae_lambda = select_by_mistake(
        (gamma, gae_lambda), gamma_lambda_swapped=(gae_lambda, gamma)
    )
    mid_episode_values = select_by_mistake(
        transitions.next_values, current_value_as_next=values, dones_ignored=next_row_values
    )
    truncation_values = select_by_mistake(
        mid_episode_values,
        truncation_uses_reset_value=next_row_values,
        truncation_uses_current_value=values,
    )
    termination_values = select_by_mistake(
        mid_episode_values, termination_uses_reset_value=next_row_values
    )
    next_values = np.select(
        [truncation_only_mask, terminated],
        [truncation_values, termination_values],
        mid_episode_values,
    )
    next_values[-1] *= select_by_mistake(1, no_last_value=dones[-1])

    is_terminal = select_by_mistake(
        terminated,
        termination_uses_final_value=no_flags,
        termination_uses_reset_value=no_flags,
        truncation_overrides_termination=terminated & ~truncated,
    ) | select_by_mistake(no_flags, truncation_as_termination=truncation_only_mask)
    trace_reset_mask = select_by_mistake(
        dones, sum_crosses_truncation=terminated, sum_crosses_episodes=no_flags
    )
    discount = select_by_mistake(gamma, delta_without_gamma=1.0)
    deltas = rewards + discount * next_values * ~apply_flag_mistakes(is_terminal)
    deltas -= select_by_mistake(values, no_baseline=0)
    decays = ~apply_flag_mistakes(trace_reset_mask) * select_by_mistake(
        gamma * gae_lambda, decay_without_gamma=gae_lambda, decay_without_lambda=gamma, no_sum=0.0
    )
    advantages, running_sum = np.empty_like(deltas), 0.0
    for step in range(len(deltas))[:: select_by_mistake(-1, forward_sum=1)]:
        running_sum = advantages[step] = deltas[step] + decays[step] * running_sum
    advantages = select_by_mistake(advantages, reversed_output=advantages[::-1])
    advantages = select_by_mistake(advantages, returns_as_advantages=advantages + values)
    return np.asarray(select_by_mistake(advantages, negated_advantages=-advantages))
