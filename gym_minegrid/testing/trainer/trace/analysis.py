"""From a trace to findings: weights, estimator, losses and optimizer, in that order."""

import numpy as np

from gym_minegrid.testing.trainer.injected.envs import ACTION_SIZE
from gym_minegrid.testing.trainer.settings import CheckSettings
from gym_minegrid.testing.trainer.trace.coefficients import (
    check_fitted_parameters,
    check_policy_estimator,
)
from gym_minegrid.testing.trainer.trace.data import Array, Trace, UnexplainedError
from gym_minegrid.testing.trainer.trace.estimator import (
    APPROXIMATE_ERROR,
    FAULTY_VARIANTS,
    identify_estimator,
)
from gym_minegrid.testing.trainer.trace.findings import TraceFindings
from gym_minegrid.testing.trainer.trace.fitting import (
    EXACT_ERROR,
    AdvantageFit,
    AdvantageModel,
    find_best_fit,
    is_constant_in_groups,
)
from gym_minegrid.testing.trainer.trace.policy_loss import (
    check_alignment,
    check_ratio_and_clipping,
)
from gym_minegrid.testing.trainer.trace.value_loss import check_value_loss
from gym_minegrid.testing.trainer.trace.weights import PolicyWeights, recover_weights

MAX_POLICY_ROWS = 8192


def analyse_trace(trace: Trace, settings: CheckSettings) -> TraceFindings:
    findings = TraceFindings(_find_locations(trace))
    try:
        if trace.recording["is_recurrent"]:
            raise UnexplainedError("its network is recurrent")
        if not trace.recording["has_optimizer"]:
            raise UnexplainedError("it never calls a torch.optim optimizer's step")
        _check_head_is_updated(trace, "policy", findings)
        _analyse_update(trace, settings, findings)
    except UnexplainedError as error:
        findings.unexplained.append(str(error))
    earlier_fraction, repeated_fraction = _measure_replay(trace)
    if "advantages" not in findings.examined and earlier_fraction > 0.3:
        # The on-policy checks do not apply to an off-policy trainer.
        return TraceFindings(unexplained=["it trains from a replay buffer"])
    if repeated_fraction > 0.3:
        evidence = "the fraction of an update's steps that an earlier update already used."
        findings.add_fault("stale_data", evidence, repeated_fraction, 0)
    return findings


def _find_locations(trace: Trace) -> dict[str, str]:
    locations = {"backward": trace.backward_calls[0]["caller"]}
    for record in reversed(trace.outputs):
        if record["kind"] == "policy":
            locations["policy" if record["gradients"] else "rollout"] = record["caller"]
    # The last critic forward pass before the update usually identifies the source
    # location of the GAE code.
    for record in trace.get_outputs("value"):
        if record["time"] < trace.backward_calls[0]["time"] and not record["gradients"]:
            locations["value"] = record["caller"]
    return locations


def _measure_replay(trace: Trace) -> tuple[float, float]:
    """The fractions of later updates' steps that come from, and were used after, older rollouts."""
    first_use = np.full(len(trace), len(trace))
    earlier_count = repeated_count = total_count = 0
    for record in trace.get_outputs("policy"):
        for gradient_record in record["gradients"]:
            rollout, steps = (
                trace.call_rollout[gradient_record["call"]],
                trace.find_steps(record["keys"]),
            )
            steps = steps[(steps >= 0) & gradient_record["values"].any(1)]
            earlier_count += np.sum(trace.rollout[steps] < rollout)
            repeated_count += np.sum(first_use[steps] < rollout)
            total_count += len(steps) * (rollout > 0)
            first_use[steps] = np.minimum(first_use[steps], rollout)
    return earlier_count / max(total_count, 20), repeated_count / max(total_count, 20)


def _check_head_is_updated(trace: Trace, kind: str, findings: TraceFindings) -> None:
    gradient_records = [
        gradient_record
        for gradient_record in trace.get_gradients(kind)
        if gradient_record["values"].any()
    ]
    if len(gradient_records) > 1 and not any(
        gradient_record["is_effective"] for gradient_record in gradient_records
    ):
        findings.add_fault("not_optimized", f"no optimizer step changes the {kind} head.")


def _check_gradient_flow(trace: Trace, findings: TraceFindings) -> None:
    for output_kind in ("policy", "value"):
        for gradient_record in trace.get_gradients(output_kind):
            if len(set(gradient_record["optimizers"])) < len(gradient_record["optimizers"]):
                evidence = (
                    "the number of optimizer steps that apply one gradient of the "
                    f"{output_kind} head."
                )
                findings.add_fault(
                    "accumulated_gradient", evidence, len(gradient_record["optimizers"]), 1
                )
            if (
                output_kind == "value"
                and gradient_record["optimizers"]
                and gradient_record["values"].any()
            ):
                for term in trace.backward_calls[gradient_record["call"]]["undetached"]:
                    evidence = f"the {term} depends on the value head in the loss's autograd graph."
                    findings.add_fault(f"undetached_{term}", evidence)
    # A second policy head may be a frozen copy, whose parameters belong in no optimizer.
    unoptimized_shapes = trace.recording["unoptimized_shapes"]
    if unoptimized_shapes and trace.recording["policy_head_count"] == 1:
        evidence = (
            f"parameters of shapes {unoptimized_shapes} get gradients, but are in no optimizer."
        )
        findings.add_fault("not_optimized", evidence)
    # A constant std is valid, unless the optimizer has an unused parameter of the std's shape.
    is_std_constant = trace.get_outputs("log_prob") and not trace.recording["is_std_differentiable"]
    if is_std_constant and trace.recording["unused_shapes"] in (
        [[ACTION_SIZE]],
        [[1, ACTION_SIZE]],
    ):
        findings.add_fault("not_optimized", "the policy's std parameter gets no gradient.")
    _check_head_is_updated(trace, "value", findings)
    findings.examined.add("optimizer")


def _check_initial_ratio(
    trace: Trace, weights: PolicyWeights, ratio_source: str, findings: TraceFindings
) -> Array | None:
    """If the trainer's own ratio is not 1 for on-policy rows, report it and return it."""
    ratios = trace.get_computed_ratios(weights.rows, ratio_source)
    ratio_deviations = np.abs(ratios - 1)[weights.is_on_policy & ~np.isnan(ratios)]
    if not len(ratio_deviations) or np.quantile(ratio_deviations, 0.9, method="lower") < 0.01:
        return None
    evidence = "the ratio's largest distance from 1, with the rollout's weights."
    findings.add_fault("initial_ratio", evidence, ratio_deviations.max(), 0, "policy")
    return np.where(ratios > 0, ratios, np.nan)


def _analyse_update(trace: Trace, settings: CheckSettings, findings: TraceFindings) -> None:
    weights = recover_weights(trace, settings.actions, findings)
    _check_gradient_flow(trace, findings)
    gradient_sign = (
        -1 if any(e.get("maximize") for r in trace.outputs for e in r["gradients"]) else 1
    )
    weights.weight = gradient_sign * weights.weight
    gradient_rows, ratios = (
        weights.rows,
        _check_initial_ratio(trace, weights, "clipped_ratios", findings),
    )
    row_counts = np.bincount(gradient_rows.call_index, minlength=len(trace.backward_calls))
    for backward_call, row_count in zip(trace.backward_calls, row_counts, strict=True):
        for ratio_count in map(len, backward_call["clipped_ratios"]):
            if (
                settings.actions != "discrete"
                and row_count > 3
                and ratio_count / row_count in (2, 3)
            ):
                evidence = "the number of clipped ratios for each step."
                findings.add_fault("ratio_per_dimension", evidence, ratio_count / row_count, 1)
    if np.nanmax(np.abs(weights.weight[weights.is_on_policy])) < 1e-7:
        findings.add_fault("zero_gradient", "the weight of every step's log-probability is 0.")
        raise UnexplainedError("its policy gradient is zero")
    row_weights = weights.weight / (1 if ratios is None else ratios)
    is_active = np.abs(row_weights) > 1e-5 * np.nanmean(np.abs(row_weights))
    selected_rows = np.flatnonzero(weights.is_on_policy & is_active)[:MAX_POLICY_ROWS]
    step_indices, call_indices = (
        gradient_rows.step_index[selected_rows],
        gradient_rows.call_index[selected_rows],
    )
    is_multi_episode = len(
        np.unique(np.c_[call_indices, trace.episode[step_indices]], axis=0)
    ) > 2 * len(set(call_indices))
    if is_multi_episode and is_constant_in_groups(call_indices, row_weights[selected_rows]):
        findings.add_fault("advantages_broadcast", "all steps of a minibatch have one weight.")
        raise UnexplainedError("its weights do not depend on the step")

    # `is_delayed` marks episodes that span this rollout's end and are first trained
    # on after a later rollout.
    is_delayed = np.zeros(len(trace), bool)
    steps, calls = (
        gradient_rows.step_index[gradient_rows.step_index >= 0][::-1],
        gradient_rows.call_index[gradient_rows.step_index >= 0][::-1],
    )
    is_delayed[steps] = trace.call_rollout[calls] > trace.rollout[steps]
    model = AdvantageModel(trace, trace.is_rollout_end & ~(is_delayed & ~trace.is_last))
    fit, is_usable = identify_estimator(
        model, step_indices, row_weights[selected_rows], call_indices, findings
    )
    if fit and not fit.is_exact and ratios is None:
        fit = _explain_extra_factor(model, weights, selected_rows, findings) or fit
    max_error = EXACT_ERROR if "policy_mismatch" in findings.faults else APPROXIMATE_ERROR
    if fit and fit.error < max_error and fit.variant not in FAULTY_VARIANTS:
        check_fitted_parameters(model, fit, settings, findings)
        check_policy_estimator(model, fit, settings, findings)
    if not fit:
        findings.unexplained.append("it trained on too few steps")
    elif not fit.is_exact:
        reason = f"its weights match no advantage estimate (relative error {fit.error:.2g})"
        findings.unexplained.append(reason)
    # A policy mismatch implies that V may also differ between forward passes.
    if "policy_mismatch" not in findings.faults:
        check_value_loss(model, fit, is_usable, gradient_sign, settings, findings)
    if fit and fit.error > 0.8 and not findings.faults:
        check_alignment(model, step_indices, row_weights[selected_rows], call_indices, findings)
    loss_descriptions = []
    if fit and fit.is_exact and not {"initial_ratio", "probability_loss"} & findings.faults.keys():
        _check_inactive_rows(trace, weights, fit, is_usable, is_active, findings)
        loss_descriptions.append(check_ratio_and_clipping(trace, weights, fit, is_usable, findings))
    if weights.entropy_weight is not None:
        advantage_scale = (
            np.median(np.abs(fit.scale)) if fit and fit.is_exact and fit.group.max() else 0
        )
        if (
            not advantage_scale
            or np.median(np.abs(fit.offset if fit else 0)) > 1e-3 * advantage_scale
        ):
            advantage_scale = np.sqrt(
                np.mean(row_weights[selected_rows] ** 2)
            )  # standardised advantages have RMS 1
        entropy_coefficient = (
            round(gradient_sign * weights.entropy_weight / advantage_scale, 5) + 0.0
        )
        if entropy_coefficient < -5e-5:
            findings.add_fault(
                "entropy_sign",
                "the entropy coefficient.",
                entropy_coefficient,
                -entropy_coefficient,
            )
        loss_descriptions.append(f"entropy coefficient {entropy_coefficient:.2g}")
        findings.examined.add("entropy")
    if loss_descriptions:
        findings.implementation["Policy loss"] = "; ".join(loss_descriptions)


def _explain_extra_factor(
    model: AdvantageModel, weights: PolicyWeights, selected_rows: Array, findings: TraceFindings
) -> AdvantageFit | None:
    """Try the weights divided by π(a), and by an unclipped ratio that is not 1."""
    gradient_rows, row_weights = weights.rows[selected_rows], weights.weight[selected_rows]
    if weights.probability is not None:
        fit = find_best_fit(
            model,
            gradient_rows.step_index,
            row_weights / weights.probability[selected_rows],
            gradient_rows.call_index,
        )
        if fit and fit.is_exact:
            findings.add_fault("probability_loss", "each weight is π(a) times the advantage.")
            return fit
    ratios = model.trace.get_computed_ratios(gradient_rows)
    if np.all(ratios > 0) and np.quantile(np.abs(ratios - 1), 0.9) > 0.01:
        fit = find_best_fit(
            model, gradient_rows.step_index, row_weights / ratios, gradient_rows.call_index
        )
        if fit and fit.is_exact:
            _check_initial_ratio(model.trace, weights, "exponentials", findings)
            return fit
    return None


def _check_inactive_rows(
    trace: Trace,
    weights: PolicyWeights,
    fit: AdvantageFit,
    is_usable: Array,
    is_active: Array,
    findings: TraceFindings,
) -> None:
    """The fit omits steps with weight 0, so check that it omitted only masked episodes."""
    steps = weights.rows.step_index
    is_dropped = weights.is_on_policy & ~is_active & np.isfinite(weights.weight) & is_usable[steps]
    is_dropped &= np.isin(trace.episode[steps], trace.episode[fit.step_index])
    is_dropped &= np.abs(fit.advantages[steps]) > 1e-3
    if is_dropped.sum() > 0.03 * len(fit.step_index):
        if abs(np.sign(fit.weight).mean()) > 0.99:
            evidence = "at a ratio of 1, only advantages of one sign have a gradient."
            findings.add_fault("excess_clipping", evidence)
        findings.unexplained.append("some steps of its episodes have no gradient")
