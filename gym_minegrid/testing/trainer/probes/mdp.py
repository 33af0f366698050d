"""The probe MDP: two-action choices whose better action flips under one kind of fault.

Each probe has two variants with the actions swapped. A fault changes the action in both, while
noise or a bias toward one action does not. Both branches of a probe have the same length and the
same done flags, so neither is favoured by an entropy bonus or a constant added to the rewards.
"""

from math import ceil, log
from typing import NamedTuple

SMALL_REWARD = 0.25
LONG_DELAY = 3
# The discount probe delays a reward until discounting removes TARGET_DISCOUNT_LOSS of it, for at
# most MAX_DELAY steps. Above γ = 0.99 the loss is below MIN_DISCOUNT_LOSS and the probe is omitted.
TARGET_DISCOUNT_LOSS, MIN_DISCOUNT_LOSS, MAX_DELAY = 0.25, 0.09, 10


class ProbeTransition(NamedTuple):
    next_state: int
    reward: float
    terminated: bool = False
    truncated: bool = False
    next_start: int | None = None  # start state of the next episode, or None to sample it


class ProbeMDP:
    """The tables for one discount.

    `transitions` is [state][action] and `observations` is [state]. `variants` maps each probe's
    name to its two choice states, whose optimal actions are 0 and 1.
    """

    def __init__(self, gamma: float) -> None:
        self.gamma = gamma
        self.transitions: list[tuple[ProbeTransition, ProbeTransition]] = []
        self.observations: list[int] = []
        self.start_states: list[int] = []
        self.variants: dict[str, list[int]] = {}
        delay = min(ceil(log(1 - TARGET_DISCOUNT_LOSS) / log(gamma)), MAX_DELAY)
        discount_loss = 1 - gamma**delay
        has_discount_probe = discount_loss >= MIN_DISCOUNT_LOSS
        step, small_reward, add_probe = ProbeTransition, SMALL_REWARD, self._add_probe
        terminal_state = self._add_state(step(0, 0.0, terminated=True))

        def terminate(
            reward: float, final_state: int = terminal_state, next_start_state: int | None = None
        ) -> ProbeTransition:
            return step(final_state, reward, terminated=True, next_start=next_start_state)

        def truncate(
            reward: float, final_state: int, next_start_state: int | None = None
        ) -> ProbeTransition:
            return step(final_state, reward, truncated=True, next_start=next_start_state)

        high_value_state, low_value_state, small_value_state = (
            self._add_state(terminate(reward)) for reward in (1.0, -1.0, small_reward)
        )
        high_chain, low_chain = {1: high_value_state}, {1: low_value_state}  # keyed by reward delay
        for length in range(1, max(LONG_DELAY, delay if has_discount_probe else 0)):
            for chain in (high_chain, low_chain):
                chain[length + 1] = self._add_state(step(chain[length], 0.0))
        # These states have value 0, unless the trainer bootstraps from the next episode.
        low_predecessor, high_predecessor, neutral_state = (
            self._add_state(terminate(0.0)) for _ in range(3)
        )
        self.start_states += [low_predecessor, high_predecessor, neutral_state]
        # `aliased_high` and `aliased_low` share an observation, so V is 0 and the
        # advantage equals the reward.
        aliased_high = self._add_state(terminate(1.0))
        aliased_low = self._add_state(terminate(-1.0), alias_of=aliased_high)

        # `add_probe` takes the optimal action's transition first.
        add_probe("small reward", terminate(small_reward), terminate(-small_reward))
        add_probe("unit reward", terminate(1.0), terminate(-1.0))
        add_probe(
            "delay", step(high_value_state, -small_reward), step(low_value_state, small_reward)
        )
        add_probe(
            "long delay",
            step(high_chain[LONG_DELAY], -small_reward),
            step(low_chain[LONG_DELAY], small_reward),
        )
        if has_discount_probe:
            reward = 1 - discount_loss / 2
            add_probe("discount", step(low_chain[delay], reward), step(high_chain[delay], -reward))
        # The optimal action differs between the two steps, so repeating the first
        # action is suboptimal.
        second_successor, first_successor = self.variants["unit reward"]
        self._add_variant("second choice", step(first_successor, 0.0), step(small_value_state, 0.0))
        self._add_variant(
            "second choice", step(small_value_state, 0.0), step(second_successor, 0.0)
        )
        add_probe("large reward", step(low_value_state, 3.0), step(high_value_state, 0.0))
        add_probe(
            "termination",
            terminate(small_reward, low_value_state),
            terminate(-small_reward, high_value_state),
        )
        add_probe(
            "next episode",
            terminate(small_reward, low_predecessor, low_value_state),
            terminate(-small_reward, high_predecessor, high_value_state),
        )
        # Halve `small_reward`, so that a partially trained critic's bootstrap value exceeds it.
        add_probe(
            "truncation",
            truncate(-small_reward / 2, high_value_state),
            truncate(small_reward / 2, low_value_state),
        )
        add_probe(
            "reset value",
            truncate(small_reward, low_predecessor, low_value_state),
            truncate(-small_reward, high_predecessor, high_value_state),
        )
        add_probe(
            "reset reward",
            truncate(small_reward, neutral_state, aliased_low),
            truncate(-small_reward, neutral_state, aliased_high),
        )

    def _add_state(self, *transitions: ProbeTransition, alias_of: int | None = None) -> int:
        """`transitions` has one entry for each action, or one for both."""
        self.transitions.append((transitions[0], transitions[-1]))
        next_index = len(set(self.observations))
        self.observations.append(next_index if alias_of is None else self.observations[alias_of])
        return len(self.transitions) - 1

    def _add_variant(
        self, probe: str, first_transition: ProbeTransition, second_transition: ProbeTransition
    ) -> None:
        self.start_states.append(self._add_state(first_transition, second_transition))
        self.variants.setdefault(probe, []).append(self.start_states[-1])

    def _add_probe(
        self, probe: str, better_transition: ProbeTransition, worse_transition: ProbeTransition
    ) -> None:
        self._add_variant(probe, better_transition, worse_transition)
        self._add_variant(probe, worse_transition, better_transition)

    def get_env_config(self) -> dict[str, object]:
        """The tables that `ProbeEnv` reads."""
        return {
            "transitions": self.transitions,
            "state_observations": self.observations,
            "start_states": self.start_states,
            "choice_states": [*states for states in self.variants.values()],
        }
