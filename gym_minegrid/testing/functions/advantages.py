"""`check_advantages`: compare an advantage function with a reference implementation."""

from collections.abc import Callable, Collection
from itertools import combinations, product
from typing import Any

import numpy as np

from gym_minegrid.mdp.model import Floats
from gym_minegrid.testing.estimator import compute_advantages
from gym_minegrid.testing.functions.adapter import (
    MASK_ALIASES,
    FunctionAdapter,
    is_close,
    iter_libraries,
    iter_outputs,
    standardise,
)
from gym_minegrid.testing.functions.groups import check_group_advantages
from gym_minegrid.testing.functions.scenarios import (
    BOOTSTRAP_INPUTS,
    FLAG_INPUTS,
    LAYOUTS,
    RolloutFormat,
    RolloutScenario,
    make_scenarios,
    make_transitions,
    run_scenario,
)
from gym_minegrid.testing.mistakes import ADVANTAGE_MISTAKES, MISTAKES, Mistake
from gym_minegrid.testing.result import CheckResult, Fault
from gym_minegrid.validation import validate_bool, validate_float

ROLLOUT_ALIASES = {
    "rewards": "reward rews rew r_t token_level_rewards scores",
    "values": "value vals vpreds state_value state_values",
    "next_values": "next_state_values next_state_value next_vals",
    "final_values": "terminal_values",
    "last_value": "last_values last_val next_value bootstrap_value",
    "terminated": "terminations terminateds termination terminals terms",
    "truncated": "truncations truncateds truncation timeouts truncs",
    "dones": "done",
    "episode_starts": "",
    "last_done": "last_dones next_done",
    "discounts": "discount_t",
    "gamma": "discount discount_factor",
    "gae_lambda": "lam lambda lmbda lamda lambd gae_lam lambda_coefficient",
}
SEQUENCE_ALIASES = {
    "mask": MASK_ALIASES,
    "group_ids": "index group_index groups uid prompt_ids",
    "group_size": "num_generations n_samples_per_prompt rloo_k",
}
# Descriptions and fixes without GAE terms, for functions with no critic and λ = 1.
RETURN_MISTAKES = {
    switch: MISTAKES[name]._replace(fix="from the last step back, G = r + γ·G(next)·(1 - done).")
    for switch, name in [
        ("decay_without_gamma", "undiscounted_returns"),
        ("no_sum", "reward_as_return"),
    ]
}


def check_advantages(
    function: Callable[..., Any],
    *,
    gamma: float | None = None,
    gae_lambda: float | None = None,
    time_limit_is_end: bool = False,
) -> CheckResult:
    """Compare an advantage function with exact values, and identify the cause of a mismatch.

    A function of `values` is compared with GAE (Schulman et al., 2016,
    https://arxiv.org/abs/1506.02438). One without is compared with discounted returns, or with
    group baselines (GRPO, RLOO) if it takes groups or has no discount.

    :param function: returns advantages, or advantages and returns. It receives what its
        parameters name: `rewards`, `values`, `next_values`, `terminated`, `truncated`, `mask`,
        `group_ids`, `gamma` and others that the manual lists, as NumPy, torch or JAX arrays
    :param gamma: the discount that it uses; needed only if the function has no such parameter
    :param gae_lambda: the λ that it uses; needed only if the function has no such parameter
    :param time_limit_is_end: not bootstrapping at a time limit is intended, or is done elsewhere
    :return: a `CheckResult`, which is true only if the check passed
    """
    adapter = FunctionAdapter(function, ROLLOUT_ALIASES | SEQUENCE_ALIASES)
    adapter.require_input("rewards")
    ignores_truncation = validate_bool("time_limit_is_end", time_limit_is_end)
    allowed_mistakes = {"truncation_as_termination"} if ignores_truncation else set()
    has_boundaries = adapter.has_input(*FLAG_INPUTS, *BOOTSTRAP_INPUTS)
    has_critic = adapter.has_input("values", "gae_lambda") or gae_lambda is not None
    has_discount = adapter.has_input("gamma", "discounts") or gamma is not None
    if not (has_critic or has_boundaries) and (
        adapter.has_input("group_ids", "group_size") or not has_discount
    ):
        return check_group_advantages(adapter)

    adapter.bind_inputs([*ROLLOUT_ALIASES, *([] if has_boundaries else ["mask"])])
    gamma = _get_setting("gamma", gamma, 0.9, has_discount)
    if has_critic:
        adapter.require_input("values")
        gae_lambda = _get_setting("gae_lambda", gae_lambda, 0.7, adapter.has_input("gae_lambda"))
    transitions = make_transitions(gamma, 1 if gae_lambda is None else gae_lambda)
    return _check_scenarios(adapter, make_scenarios(adapter, transitions), allowed_mistakes)


def _get_setting(
    name: str, declared_value: float | None, default_value: float, is_input: bool
) -> float:
    if declared_value is None and not is_input:
        raise TypeError(
            f"the function has no parameter called {name}, so pass the value that it uses: "
            f"{name}=..."
        )
    return validate_float(name, default_value if declared_value is None else declared_value, 0, 1)


def _check_scenarios(
    adapter: FunctionAdapter, scenarios: list[RolloutScenario], allowed_mistakes: Collection[str]
) -> CheckResult:
    """Try each input format, since a function may run on a wrong one without raising."""
    attempts: dict[tuple[int, bytes], tuple[list[Fault], RolloutFormat]] = {}
    layouts = LAYOUTS[::-1] if adapter.has_input("mask") else LAYOUTS
    input_formats = (
        RolloutFormat(library, *format_fields)
        for library in iter_libraries(attempts)
        for format_fields in product(layouts, [float, bool], range(len(scenarios)))
    )

    def evaluate_format(input_format: RolloutFormat) -> tuple[list[Floats], list[Fault]]:
        scenario = scenarios[input_format.scenario_index]
        outputs = run_scenario(adapter, scenario, input_format)
        if scenario.mask.all():
            return outputs, []
        values = scenario.transitions.values + 100 * ~scenario.mask
        perturbed_scenario = scenario._replace(
            transitions=scenario.transitions._replace(values=values)
        )
        perturbed_advantages = run_scenario(adapter, perturbed_scenario, input_format)[0]
        if is_close(perturbed_advantages, outputs[0]) or np.isnan(outputs[0]).any():
            return outputs, []
        evidence = "with `values` of 100 in place of 0 at masked tokens,"
        return outputs, [
            _make_fault(MISTAKES["mask_leak"], evidence, perturbed_advantages, outputs[0], scenario)
        ]

    for input_format, (outputs, mask_faults) in iter_outputs(input_formats, evaluate_format):
        scenario_index = input_format.scenario_index
        if (attempt_key := (scenario_index, outputs[0].round(3).tobytes())) in attempts:
            continue
        faults = _find_faults(outputs, scenarios[scenario_index], allowed_mistakes) + mask_faults
        attempts[attempt_key] = faults, input_format
        # A match with a known mistake confirms `input_format`, so the search stops.
        if not faults or (faults[0].kind != "unknown" and scenario_index == len(scenarios) - 1):
            break
    faults, input_format = min(
        attempts.values(),
        key=lambda attempt: (any(f.kind == "unknown" for f in attempt[0]), len(attempt[0])),
    )
    scenario = scenarios[input_format.scenario_index]
    transitions = scenario.transitions
    reference_description = f"discounted returns, γ = {transitions.gamma:g}"
    if adapter.has_input("values"):
        reference_description = f"GAE, γ = {transitions.gamma:g}, λ = {transitions.gae_lambda:g}"
    examined_by_property = {
        "each step's output, up to standardisation": True,
        "termination": transitions.terminated.any(),
        "truncation": transitions.truncated.any() and not allowed_mistakes,
        "values at masked tokens": adapter.has_input("mask") and adapter.has_input("values"),
    }
    not_examined = list(scenario.not_examined)
    if allowed_mistakes:
        not_examined.append("bootstrapping at a truncation")
    if not adapter.has_input("values"):
        not_examined.append("the bias of any standardisation, which check_gradient measures")
    return adapter.make_result(
        faults,
        {"Input": str(input_format), "Reference": reference_description},
        [name for name, is_examined in examined_by_property.items() if is_examined],
        not_examined,
    )


def _matches_advantages(actual: Floats, expected: Floats, mask: Any) -> bool:
    """Standardisation over the batch, or over each env's steps, is accepted."""
    return is_close(actual, expected * mask) or any(
        is_close(actual, standardise(expected, ddof, mask, axis) * mask)
        for axis, ddof in product([None, 0], [0, 1])
    )


def _find_faults(
    outputs: list[Floats], scenario: RolloutScenario, allowed_mistakes: Collection[str]
) -> list[Fault]:
    """Return the fewest known mistakes that reproduce the function's advantages."""
    transitions, mask, is_pair = scenario.transitions, scenario.mask, len(outputs) == 2
    expected = compute_advantages(transitions, allowed_mistakes)
    if not mask.all() and any(
        is_close(outputs[0], standardise(expected, ddof) * mask) for ddof in (0, 1)
    ):
        mistake, standardised_advantages = (
            MISTAKES["padding_in_statistics"],
            standardise(expected, 0, mask),
        )
        return [_make_fault(mistake, "", outputs[0], standardised_advantages, scenario)]
    excluded_mistakes = {"returns_as_advantages"} if is_pair else set()
    if not transitions.dones[:-1].any():
        excluded_mistakes |= {"dones_late", "dones_early", "dones_inverted"}
    candidate_mistakes = [name for name in ADVANTAGE_MISTAKES if name not in excluded_mistakes]
    for mistake_names in (
        mistake_names
        for mistake_count in range(3)
        for mistake_names in combinations(candidate_mistakes, mistake_count)
    ):
        reproduced_advantages = compute_advantages(transitions, mistake_names)
        for advantages, returns in zip(outputs, reversed(outputs), strict=True):
            if not _matches_advantages(advantages, reproduced_advantages, mask):
                continue
            mistakes_by_name = MISTAKES if transitions.values.any() else MISTAKES | RETURN_MISTAKES
            mistakes = [
                mistakes_by_name[name] for name in mistake_names if name not in allowed_mistakes
            ]
            if not mistakes and is_pair:
                return _check_returns(returns, advantages, scenario, mistake_names)
            evidence = "that mistake reproduces its output;"
            return [
                _make_fault(item, evidence, reproduced_advantages, expected, scenario)
                for item in mistakes
            ]
    evidence = "no known mistake reproduces its output;"
    return [_make_fault(MISTAKES["unknown_advantages"], evidence, outputs[0], expected, scenario)]


def _check_returns(
    returns: Floats,
    advantages: Floats,
    scenario: RolloutScenario,
    allowed_mistakes: Collection[str],
) -> list[Fault]:
    """The critic's targets may be λ-returns, one-step targets or Monte Carlo returns."""
    transitions = scenario.transitions
    targets = [
        compute_advantages(transitions._replace(gae_lambda=gae_lambda), allowed_mistakes)
        + transitions.values
        for gae_lambda in (transitions.gae_lambda, 0, 1)
    ]
    if any(is_close(returns, target) for target in targets):
        return []
    is_standardised = is_close(returns, advantages + transitions.values)
    mistake = MISTAKES["standardised_value_target" if is_standardised else "wrong_value_target"]
    return [_make_fault(mistake, "in its returns,", returns, targets[0], scenario)]


def _make_fault(
    mistake: Mistake,
    evidence_prefix: str,
    actual: Floats,
    expected: Floats,
    scenario: RolloutScenario,
) -> Fault:
    """Report the last mismatched step of the first affected env; errors propagate backward."""
    is_wrong = ~np.isclose(actual, expected, rtol=0, atol=1e-4) & scenario.mask
    env_index = int(is_wrong.any(axis=0).argmax())
    step = len(actual) - 1 - int(is_wrong[::-1, env_index].argmax())
    transitions = scenario.transitions
    flag_names = [
        name for name in ("terminated", "truncated") if getattr(transitions, name)[step, env_index]
    ]
    step_description = " and ".join(flag_names) or (
        "the last" if step == len(actual) - 1 else "mid-episode"
    )
    evidence = (
        f"{evidence_prefix} {is_wrong.sum()} of {scenario.mask.sum()} steps are wrong, "
        f"such as step {step} of env {env_index} ({step_description})."
    )
    return mistake.to_fault(
        evidence.strip(),
        expected=expected.item(step, env_index),
        measured=actual.item(step, env_index),
    )
