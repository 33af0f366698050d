"""Check the critic's target and its clipping."""

import numpy as np

from gym_minegrid.testing.trainer.settings import CheckSettings
from gym_minegrid.testing.trainer.trace.coefficients import check_fitted_parameters
from gym_minegrid.testing.trainer.trace.data import Array, GradientRows, Trace
from gym_minegrid.testing.trainer.trace.estimator import APPROXIMATE_ERROR
from gym_minegrid.testing.trainer.trace.findings import TraceFindings
from gym_minegrid.testing.trainer.trace.fitting import (
    AdvantageFit,
    AdvantageModel,
    compute_group_means,
    find_best_fit,
    is_constant_in_groups,
)

MAX_VALUE_ROWS = 4096


def check_value_loss(
    model: AdvantageModel,
    policy_fit: AdvantageFit | None,
    is_usable: Array,
    gradient_sign: int,
    settings: CheckSettings,
    findings: TraceFindings,
) -> None:
    """The gradient at V(s) is proportional to V(s) - target, which is minus an advantage."""
    trace, gradient_rows = model.trace, model.trace.get_gradient_rows("value")
    if gradient_rows is None:
        if trace.get_gradients("value"):
            findings.unexplained.append("no optimizer step used its value gradient")
        elif model.has_critic:
            findings.add_fault("not_optimized", "the value head gets no gradient.")
        return
    reference_fit = policy_fit if policy_fit and policy_fit.is_exact else None
    # A value normaliser may rescale V_old, so that clipping applies although V is unchanged.
    if reference_fit and not reference_fit.has_value_normaliser:
        _check_value_clipping(trace, gradient_rows, findings)
    if not (gradient_rows := gradient_rows[gradient_rows.gradient[:, 0] != 0]):
        findings.unexplained.append("its value loss has a zero gradient")
        return
    if (
        final_count := int(np.sum(gradient_rows.step_index < 0))
    ) and "undetached_target" not in findings.faults:
        evidence = "the number of final observations with a value gradient."
        findings.add_fault("final_observation_trained", evidence, final_count, 0, "rollout")
    gradient_rows = gradient_rows[gradient_rows.step_index >= 0]
    # A value normaliser changes the target's scale in each update, so prefer a single update.
    step_counts = np.bincount(
        trace.rollout[np.unique(gradient_rows.step_index[is_usable[gradient_rows.step_index]])],
        minlength=1,
    )
    if step_counts.max() >= 70:
        gradient_rows = gradient_rows[
            trace.rollout[gradient_rows.step_index]
            == np.argmax(step_counts > step_counts.max() / 2)
        ]
    is_saturated = _find_saturated_rows(gradient_rows)
    gradient_rows = gradient_rows[
        np.flatnonzero(~is_saturated & is_usable[gradient_rows.step_index])[:MAX_VALUE_ROWS]
    ]
    weight, values = -gradient_sign * gradient_rows.gradient[:, 0], gradient_rows.output[:, 0]
    minibatch_sizes = np.bincount(gradient_rows.call_index)[gradient_rows.call_index]
    if len(gradient_rows) and np.median(minibatch_sizes) > 2:
        centred_arrays = [
            array - compute_group_means(gradient_rows.call_index, array)
            for array in (weight, values)
        ]
        if is_constant_in_groups(
            gradient_rows.call_index[minibatch_sizes > 1],
            (centred_arrays[0] / (centred_arrays[1] + 1e-12))[minibatch_sizes > 1],
        ):
            findings.add_fault("value_broadcast", "all steps of a minibatch have one target.")
            return
    parameters = reference_fit.parameters if reference_fit else None
    fit = find_best_fit(
        model,
        gradient_rows.step_index,
        weight,
        gradient_rows.call_index,
        reference_parameters=parameters,
    )
    if fit is None or fit.error > APPROXIMATE_ERROR:
        if fit and reference_fit and _is_independent(model, reference_fit, fit):
            evidence = "the critic's targets are uncorrelated with their own steps' returns."
            findings.add_fault("misaligned", evidence)
        findings.unexplained.append("its critic's target matches no return")
        return
    # Without `reference_fit`, a normalised value target is indistinguishable from other faults.
    if reference_fit and _check_target_form(model, fit, reference_fit, findings) and fit.is_exact:
        _check_target_parameters(
            model, fit, reference_fit, bool(is_usable.all()), settings, findings
        )
        gae_lambda = abs(fit.parameters["decay"] / fit.gamma) if fit.gamma > 0.05 else 0
        loss_name = "Huber loss" if is_saturated.any() else "squared error"
        findings.implementation["Value loss"] = (
            f"{loss_name} against the λ-return, λ = {gae_lambda:.3f}"
        )
    if not fit.is_exact:
        findings.unexplained.append("its critic's target is only approximately a return")
    elif reference_fit:
        findings.examined.add("value_target")


def _check_target_parameters(
    model: AdvantageModel,
    fit: AdvantageFit,
    policy_fit: AdvantageFit,
    has_rewards: bool,
    settings: CheckSettings,
    findings: TraceFindings,
) -> None:
    for name in ("gamma", "reward_scale")[: 1 + has_rewards]:
        measured_value, expected_value = fit.parameters[name], policy_fit.parameters[name]
        if abs(measured_value - expected_value) > 2e-3 * abs(expected_value):
            evidence = f"the {name} of the critic's target, against that of the advantages."
            findings.add_fault("wrong_value_target", evidence, measured_value, expected_value)
            return
    target_findings = TraceFindings(findings.locations)
    check_fitted_parameters(model, fit, settings, target_findings)
    for name, fault in target_findings.faults.items():
        evidence = f"in the critic's target, {fault.evidence}"
        findings.add_fault(name, evidence, fault.measured, fault.expected, "value")


def _check_value_clipping(trace: Trace, rows: GradientRows, findings: TraceFindings) -> None:
    """Clipping may remove the gradient of a value that has moved toward its target."""
    rows, gradients = rows[rows.step_index >= 0], np.zeros(len(trace))
    np.add.at(gradients, rows.step_index, rows.gradient[:, 0])
    is_trained = np.bincount(trace.episode, gradients != 0)[trace.episode[rows.step_index]] > 0
    if (
        is_trained.any()
        and (zero_fraction := np.mean(gradients[rows.step_index[is_trained]] == 0)) > 0.15
    ):
        evidence = "the fraction of steps with no value gradient, before any value has changed."
        findings.add_fault("value_clipping", evidence, zero_fraction, 0)
    if shifted_rows := trace.get_gradient_rows("shifted_value"):
        shifted_rows = shifted_rows[shifted_rows.step_index >= 0]
        # VALUE_SHIFT is positive, so it moves V away from the target where `gradients` > 0.
        is_diverging, is_converging = (
            gradients[shifted_rows.step_index] > 0,
            gradients[shifted_rows.step_index] < 0,
        )
        is_clipped = shifted_rows.gradient[:, 0] == 0
        if min(is_diverging.sum(), is_converging.sum()) >= 10:
            findings.examined.add("value_clipping")
            if is_clipped[is_diverging].mean() > 0.9 and is_clipped[is_converging].mean() < 0.7:
                evidence = "only values that moved away from their targets lose their gradient."
                findings.add_fault("value_clipping", evidence)


def _find_saturated_rows(rows: GradientRows) -> Array:
    """The rows in the linear part of a Huber loss, which all have the largest gradient."""
    is_saturated = np.zeros(len(rows), bool)
    for factor in (1, np.bincount(rows.call_index)[rows.call_index]):
        magnitudes = np.abs(rows.gradient[:, 0]) * factor
        is_largest = magnitudes > (1 - 1e-5) * magnitudes.max()
        if len(np.unique(rows.step_index[is_largest])) > 3:
            is_saturated |= is_largest
    return is_saturated


def _is_independent(model: AdvantageModel, reference_fit: AdvantageFit, fit: AdvantageFit) -> bool:
    """Whether `fit`'s weights are uncorrelated with the reference advantages, given V(s)."""
    design_matrix = np.c_[model.value[fit.step_index], np.ones(len(fit.step_index))]
    columns = np.c_[fit.weight, reference_fit.advantages[fit.step_index]]
    residuals = columns - design_matrix @ np.linalg.lstsq(design_matrix, columns)[0]
    return len(fit.step_index) >= 200 and abs(np.corrcoef(residuals.T)[0, 1]) < 0.3


def _check_target_form(
    model: AdvantageModel, fit: AdvantageFit, policy_fit: AdvantageFit, findings: TraceFindings
) -> bool:
    """Whether the target is a return, which may be normalised, and not a function of advantages."""
    baseline, values = fit.parameters["baseline"], model.value[fit.step_index]
    offsets = fit.offset / np.where(fit.scale == 0, np.nan, fit.scale)
    tolerance = 0.01 if fit.is_exact else 0.3
    if abs(baseline) < tolerance and np.nanmedian(np.abs(offsets)) < tolerance:
        return True
    shifted_advantages = np.nan_to_num(fit.advantages[fit.step_index] - baseline * values + offsets)
    rollout_indices = model.trace.rollout[fit.step_index]
    advantage_mean, return_mean = (
        min(
            np.median(np.abs(compute_group_means(group, array)))
            for group in (fit.group, rollout_indices)
        )
        for array in (shifted_advantages, shifted_advantages + values)
    )
    if abs(baseline + 1) < tolerance and np.nanmedian(np.abs(offsets)) < tolerance:
        evidence = "the weight of V(s) added to the advantage in the target."
        findings.add_fault("wrong_value_target", evidence, baseline + 1, 1)
    elif advantage_mean < min(return_mean, 0.1):
        mistake = "standardised_value_target" if abs(baseline) < tolerance else "wrong_value_target"
        findings.add_fault(mistake, "the target is built from advantages with a mean of 0.")
    elif return_mean > 0.2 and not policy_fit.has_value_normaliser:
        findings.unexplained.append("its critic's target is a rescaled return")
    elif (
        abs(baseline) > 0.05
        and not policy_fit.has_value_normaliser
        and "Rewards" not in findings.implementation
    ):
        evidence = "the target is a standardised return, but the advantages use V unscaled."
        findings.add_fault("wrong_value_target", evidence)
    else:
        findings.implementation["Value loss"] = "regression on normalised returns"
    return False
