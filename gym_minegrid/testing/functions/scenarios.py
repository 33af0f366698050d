"""The rollouts that `check_advantages` passes to a function, in each input format."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gym_minegrid.mdp.model import Floats, Mask
from gym_minegrid.testing.estimator import Transitions
from gym_minegrid.testing.functions.adapter import FunctionAdapter, to_floats, to_library

# One string per env and one character per step: e is terminated, t is truncated, b is both.
EPISODE_ENDS = ["..e...t..b.ee.t...", "e.t....tt..e.....t", "...t.e....b...t..e"]
SEQUENCE_LENGTHS = [18, 11, 2]
FLAG_INPUTS = "terminated", "truncated", "dones", "episode_starts", "discounts"
BOOTSTRAP_INPUTS = "next_values", "last_value"
LAYOUTS = "[steps, envs]", "[steps]", "[envs, steps]"


class RolloutScenario(NamedTuple):
    """Transitions restricted to what a function's inputs can express."""

    transitions: Transitions
    mask: Mask  # [step, env]; false for padding
    appends_last_value: bool  # whether `values` has `last_value` as an extra row
    not_examined: list[str]


class RolloutFormat(NamedTuple):
    library: str
    layout: str
    flag_dtype: type
    scenario_index: int

    def __str__(self) -> str:
        return f"{self.library} {self.layout}, {self.flag_dtype.__name__} flags"


def make_transitions(gamma: float, gae_lambda: float) -> Transitions:
    """Return transitions on which every known mistake gives a different result."""
    end_markers = np.array([list(line) for line in EPISODE_ENDS]).T
    rewards, values, final_values = (
        np.random.default_rng(0).normal(0.5, 1, (3, *end_markers.shape)).round(2)
    )
    flags = np.isin(end_markers, ["e", "b"]), np.isin(end_markers, ["t", "b"])
    # `last_value` equals `final_values[-1]`, since a function may bootstrap from either.
    return Transitions(rewards, values, final_values[-1], final_values, *flags, gamma, gae_lambda)


def make_scenarios(adapter: FunctionAdapter, transitions: Transitions) -> list[RolloutScenario]:
    """Return one scenario, or two if the function may be meant for complete episodes only."""
    no_flags, not_examined = np.zeros_like(transitions.dones), []
    if not adapter.has_input("values"):
        transitions = transitions._replace(values=0 * transitions.values)
        if not adapter.has_input("next_values", "final_values"):
            transitions = transitions._replace(final_values=transitions.values)
            not_examined.append("bootstrapping at a truncation, since it takes no values")
        if not adapter.has_input(*BOOTSTRAP_INPUTS):
            transitions = transitions._replace(last_value=transitions.values[-1])
    if adapter.has_input("mask"):
        timesteps, lengths = np.arange(len(no_flags))[:, None], np.array(SEQUENCE_LENGTHS)
        mask = timesteps < lengths
        transitions = transitions._replace(
            rewards=transitions.rewards * mask, values=transitions.values * mask
        )
        transitions = transitions._replace(terminated=timesteps >= lengths - 1, truncated=no_flags)
        not_examined = ["nonzero rewards at masked tokens", "masked tokens inside a sequence"]
        return [RolloutScenario(transitions, mask, False, not_examined)]

    if not adapter.has_input(*FLAG_INPUTS):
        transitions = transitions._replace(terminated=no_flags, truncated=no_flags)
        not_examined = ["episode boundaries: it must be called for one episode at a time"]
    elif adapter.has_input("discounts"):
        transitions = transitions._replace(terminated=transitions.dones, truncated=no_flags)
        not_examined = ["truncation, which the caller must encode in the discounts"]
    elif (
        adapter.has_input("values")
        and adapter.has_input("truncated", "terminated")
        and not adapter.has_input("next_values", "final_values")
    ):
        transitions = transitions._replace(final_values=transitions.next_row_values)
        not_examined.append(
            "same-step autoreset, as in SB3: it takes no final values, so the row after a "
            "truncation must hold the final observation"
        )
    if adapter.has_input(*BOOTSTRAP_INPUTS) or not adapter.has_input("values"):
        return [RolloutScenario(transitions, ~no_flags, False, not_examined)]
    terminated, truncated = transitions.terminated.copy(), transitions.truncated.copy()
    terminated[-1], truncated[-1] = True, False
    terminated_transitions = transitions._replace(terminated=terminated, truncated=truncated)
    unexamined_property = "bootstrapping at the last step, which must be a termination"
    return [
        RolloutScenario(transitions, ~no_flags, True, not_examined),
        RolloutScenario(
            terminated_transitions, ~no_flags, False, [*not_examined, unexamined_property]
        ),
    ]


def run_scenario(
    adapter: FunctionAdapter, scenario: RolloutScenario, input_format: RolloutFormat
) -> list[Floats]:
    """Return the function's first two outputs, as [step, env] with 0 at masked steps."""
    transitions = scenario.transitions
    episode_starts = np.r_[np.zeros_like(transitions.dones[:1]), transitions.dones[:-1]]
    inputs = transitions._asdict() | {
        "next_values": transitions.next_values,
        "final_values": transitions.final_values * transitions.dones,
        "episode_starts": episode_starts,
        "last_done": transitions.dones[-1],
        # With a `last_done` input, as in CleanRL, `dones[t]` marks an episode start at step t.
        "dones": episode_starts if adapter.has_input("last_done") else transitions.dones,
        "discounts": transitions.gamma * ~transitions.terminated,
        "mask": scenario.mask,
    }
    if adapter.has_input("episode_starts") and not adapter.has_input("last_done"):
        # SB3's RolloutBuffer takes only the last step's flags.
        inputs["dones"] = transitions.dones[-1]
    if scenario.appends_last_value:
        inputs["values"] = np.r_[transitions.values, transitions.last_value[None]]

    def call_with_layout(apply_layout: Callable[[Any], Any]) -> list[Floats]:
        def get_input(name: str) -> Any:
            if not isinstance(value := inputs[name], np.ndarray):
                return value
            value = value.astype(input_format.flag_dtype) if value.dtype == bool else value
            return to_library(np.asarray(apply_layout(value)), input_format.library)

        return_value, shape = adapter(get_input), apply_layout(transitions.rewards).shape
        outputs = (
            return_value[:2] if isinstance(return_value, tuple) and return_value else [return_value]
        )
        arrays = [to_floats(output).squeeze() for output in outputs]
        if any(array.shape != shape for array in arrays):
            raise ValueError(f"it returned shape {arrays[0].shape} for rewards of shape {shape}")
        return arrays

    if input_format.layout == "[steps]":
        env_selectors = [lambda array, env=env: array[..., env] for env in range(len(EPISODE_ENDS))]
        outputs = list(
            np.stack([call_with_layout(selector) for selector in env_selectors], axis=-1)
        )
    elif input_format.layout == "[envs, steps]":
        outputs = [output.T for output in call_with_layout(np.transpose)]
    else:
        outputs = call_with_layout(np.asarray)
    return [np.where(scenario.mask, output, 0) for output in outputs]
