"""Compare a fitted estimator's coefficients with a correct estimator's."""

import numpy as np

from gym_minegrid.testing.trainer.settings import CheckSettings
from gym_minegrid.testing.trainer.trace.estimator import (
    LARGE_DEVIATION,
    SMALL_DEVIATION,
    VALID_VARIANTS,
    ZERO_REWARD_EVIDENCE,
    is_centred_in_groups,
)
from gym_minegrid.testing.trainer.trace.findings import TraceFindings
from gym_minegrid.testing.trainer.trace.fitting import (
    AdvantageFit,
    AdvantageModel,
    compute_group_means,
)

DISCOUNT_TOLERANCE = 5e-4

# Only the first deviating parameter of each list is reported, since it also biases the later ones.
EPISODE_MISTAKES = [
    ("after_terminated.final", "dones_late"),
    ("after_terminated.sum", "dones_late"),
    ("before_terminated.final", "dones_early"),
    ("before_terminated.sum", "dones_early"),
    ("terminated.reset", "termination_uses_reset_value"),
]
TERMINATION_MISTAKES = [
    ("terminated.final", "termination_uses_final_value"),
    ("both.final", "truncation_overrides_termination"),
]
TRUNCATION_MISTAKES = [
    ("after_truncated.final", "dones_late"),
    ("before_truncated.final", "dones_early"),
    ("truncated.reset", "truncation_uses_reset_value"),
    ("truncated.current", "truncation_uses_current_value"),
    ("truncated.final", "truncation_as_termination"),
]
SUM_MISTAKES = [
    ("after_truncated.sum", "dones_late"),
    ("before_truncated.sum", "dones_early"),
    ("terminated.sum", "sum_crosses_episodes"),
    ("truncated.sum", "sum_crosses_truncation"),
]
ROLLOUT_END_MISTAKES = [
    ("end.current", "wrong_last_value"),
    ("end.final", "no_last_value"),
    ("end_truncated.current", "wrong_last_value"),
    ("end_truncated.final", "no_last_value"),
    ("end_done.reset", "wrong_last_value"),
]
TERM_LABELS = {
    "final": "V(the observation that the step returned)",
    "reset": "V(the next episode's first observation)",
    "current": "V(the observation before the step)",
    "sum": "the next step's advantage",
    "terminated": "at a termination",
    "truncated": "at a truncation",
    "both": "when both flags are set",
    "end": "at a rollout's last step",
    "end_truncated": "when an episode is truncated at a rollout's last step",
    "end_done": "when an episode ends at a rollout's last step",
    "after": "one step after an episode's end",
    "before": "one step before an episode's end",
}


def check_fitted_parameters(
    model: AdvantageModel, fit: AdvantageFit, settings: CheckSettings, findings: TraceFindings
) -> None:
    """Report each parameter that differs from a correct estimator's."""
    parameters, gamma = fit.parameters, fit.gamma
    tolerance = max(SMALL_DEVIATION, 10 * fit.error) if fit.is_exact else LARGE_DEVIATION
    # A decay of gamma with no bootstrap term is a valid Monte Carlo return, not a fault.
    is_monte_carlo = abs(parameters["decay"] - gamma) < SMALL_DEVIATION and not (
        model.step_masks["end"][fit.step_index].any()
    )

    def is_significant(term_name: str, threshold: float) -> bool:
        return abs(parameters.get(term_name, 0)) > max(
            threshold, 8 * fit.standard_errors.get(term_name, 0)
        )

    def report_first_deviation(mistakes: list[tuple[str, str]]) -> bool:
        for term_name, mistake in mistakes:
            if not is_significant(term_name, tolerance):
                continue
            selection, term_source = term_name.split(".")
            expected_value = gamma * (
                term_source == "final" and selection not in ("terminated", "both")
            )
            if term_source == "sum":
                expected_value = parameters["decay"] * selection.startswith(("after", "before"))
            measured_value = expected_value + parameters[term_name]
            if term_name == "truncated.final" and abs(measured_value) > tolerance:
                mistake = "wrong_bootstrap"
            elif term_name == "truncated.final" and (settings.time_limit_is_end or is_monte_carlo):
                continue
            step_label = TERM_LABELS.get(selection) or TERM_LABELS[selection.split("_")[0]]
            evidence = f"the weight of {TERM_LABELS[term_source]} {step_label}."
            findings.add_fault(mistake, evidence, measured_value, expected_value, "value")
            return True
        return False

    if gamma < 0.05 and parameters.get("terminated.sum", 0) > LARGE_DEVIATION:
        evidence = "credit passes only across the ends of episodes."
        findings.add_fault("dones_inverted", evidence, location="value")
        return
    if not report_first_deviation(EPISODE_MISTAKES):
        for mistakes in (TERMINATION_MISTAKES, TRUNCATION_MISTAKES, SUM_MISTAKES):
            report_first_deviation(mistakes)
        report_first_deviation(ROLLOUT_END_MISTAKES)
    if findings.faults and not fit.is_exact:
        return  # a reported fault may bias the estimates of the remaining parameters
    if is_significant("reward_offset", min(tolerance, 0.1)):
        findings.add_fault(
            "reward_offset", ZERO_REWARD_EVIDENCE, parameters["reward_offset"], 0, "rollout"
        )
    if (reward_scale := parameters.get("reward_scale", 1)) < 1e-4:
        findings.add_fault("reward_scale", "the weight of the reward.", reward_scale, 1, "rollout")

    if np.mean(fit.scale < 0) > 0.5 + 0.4 * (not fit.is_exact):
        findings.add_fault("negated_loss", "the sign of an advantage's weight.", -1, 1)
    if fit.is_exact:
        _check_discounts(fit, settings, findings)


def _check_discounts(fit: AdvantageFit, settings: CheckSettings, findings: TraceFindings) -> None:
    gamma = fit.gamma
    if settings.gamma is not None and abs(gamma - settings.gamma) > DISCOUNT_TOLERANCE:
        mistake = "gamma_too_large" if gamma > settings.gamma else "gamma_too_small"
        findings.add_fault(
            mistake if gamma > 0.05 else "no_credit", "γ.", gamma, settings.gamma, "value"
        )
    elif gamma > 1 + DISCOUNT_TOLERANCE or (settings.gamma is None and gamma < 0.05):
        mistake = "gamma_too_large" if gamma > 1 else "no_credit"
        findings.add_fault(mistake, f"γ is {gamma:.4f}.", location="value")


def check_policy_estimator(
    model: AdvantageModel, fit: AdvantageFit, settings: CheckSettings, findings: TraceFindings
) -> None:
    """Describe the policy's estimator, and check what does not apply to the critic's target."""
    trace, gamma, decay = model.trace, fit.gamma, fit.parameters["decay"]
    gae_lambda = decay / gamma if abs(gamma) > 0.05 else 0.0
    episodes = trace.episode[fit.step_index]
    is_episodic = np.all(
        np.ptp([episodes, compute_group_means(fit.group, episodes)], axis=0) < 1e-6
    )
    is_centred = is_centred_in_groups(fit.group, fit.weight)
    if is_episodic and is_centred:
        findings.add_fault("episode_standardised", "each episode's weights sum to 0.")
    if not fit.is_exact:
        return
    # If `decay` has at most two decimals and `gae_lambda` does not, the code
    # probably uses λ instead of γλ.
    is_decay_round = (
        abs(decay - round(decay, 2)) < 1e-5 < 3e-5 < abs(gae_lambda - round(gae_lambda, 3))
    )
    if model.has_critic and (gae_lambda > 1 + DISCOUNT_TOLERANCE or is_decay_round):
        evidence = "the weight of the next step's advantage."
        findings.add_fault("decay_without_gamma", evidence, decay, gamma * decay, "value")
    elif settings.gae_lambda is not None and abs(gae_lambda - settings.gae_lambda) > 1e-3:
        findings.add_fault("wrong_lambda", "λ.", gae_lambda, settings.gae_lambda, "value")
    description_parts = [f"returns with no critic, γ = {gamma:.3f}"]
    if model.has_critic:
        description_parts = [f"GAE, γ = {gamma:.3f}, λ = {abs(gae_lambda):.3f}"]
    description_parts += [VALID_VARIANTS[fit.variant]] if fit.variant in VALID_VARIANTS else []
    description_parts += ["standardised per minibatch"] if is_centred else []
    bootstrap_weight = gamma + sum(
        fit.parameters.get(f"truncated.{term_name}", 0)
        for term_name in ("final", "reset", "current")
    )
    if not model.has_critic or abs(bootstrap_weight) < 0.01:
        description_parts.append("no bootstrap at truncation")
    findings.implementation["Estimator"] = ", ".join(description_parts)
    findings.examined.add("advantages")
    if all(
        model.step_masks[term_name][fit.step_index].any()
        for term_name in ("terminated", "truncated")
    ):
        findings.examined.add("boundaries")
    if model.has_critic and model.step_masks["end"][fit.step_index].any():
        findings.examined.add("rollout_end")
    if settings.gamma is not None:
        findings.examined.add("gamma")
