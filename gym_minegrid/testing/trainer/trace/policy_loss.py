"""Check how the policy loss weights steps, before and after the policy changes."""

import numpy as np

from gym_minegrid.testing.trainer.trace.data import Array, Trace
from gym_minegrid.testing.trainer.trace.findings import TraceFindings
from gym_minegrid.testing.trainer.trace.fitting import (
    AdvantageFit,
    AdvantageModel,
    compute_group_means,
    is_constant_in_groups,
)
from gym_minegrid.testing.trainer.trace.weights import PolicyWeights

# The weight is A·ratio^exponent. Exponents 1/2 and 1/3 result from averaging log π
# over action dimensions.
RATIO_EXPONENTS = (0, 1, -1, 1 / 2, 1 / 3)
# LOW_RATIO and HIGH_RATIO lie outside typical clip ranges. Dual clipping starts above MAX_RATIO.
LOW_RATIO, HIGH_RATIO, MAX_RATIO = 0.6, 1.5, 1.95


def check_alignment(
    model: AdvantageModel,
    step_indices: Array,
    weight: Array,
    call_indices: Array,
    findings: TraceFindings,
) -> None:
    """Every advantage estimate correlates with its own step's reward and TD error."""
    if len(np.unique(step_indices)) < 300 or is_constant_in_groups(call_indices, weight):
        return
    weight = weight - compute_group_means(call_indices, weight)
    td_errors = model.compute_advantages(model.get_default_parameters() | {"decay": 0})
    correlations = np.corrcoef([weight, model.trace.reward[step_indices], td_errors[step_indices]])[
        0, 1:
    ]
    if np.abs(correlations).max() < 0.15:
        evidence = f"the weights' correlation with their own rewards is {correlations[0]:.2f}."
        findings.add_fault("misaligned", evidence)


def check_ratio_and_clipping(
    trace: Trace,
    weights: PolicyWeights,
    fit: AdvantageFit,
    is_usable: Array,
    findings: TraceFindings,
) -> str:
    """Check the minibatches whose policy differs from the rollout's, and describe the loss."""
    gradient_rows = weights.rows
    is_changed = (
        ~weights.is_on_policy & (gradient_rows.step_index >= 0) & np.isfinite(weights.weight)
    )
    is_changed &= is_usable[gradient_rows.step_index] & (
        trace.call_rollout[gradient_rows.call_index] == trace.rollout[gradient_rows.step_index]
    )
    shifted_calls = [
        gradient_record["call"] for gradient_record in trace.get_gradients("shifted_value")
    ]
    # Exclude `shifted_calls`, whose advantages may use the shifted V.
    is_changed &= ~np.isin(gradient_rows.call_index, shifted_calls)
    # Exclude episodes whose weights are 0 in every minibatch, such as padding after
    # a batch of episodes.
    is_nonzero = np.abs(weights.weight) > 1e-3 * np.nanmean(np.abs(weights.weight))
    is_changed &= (
        np.bincount(trace.episode[gradient_rows.step_index], is_nonzero)[
            trace.episode[gradient_rows.step_index]
        ]
        > 0
    )
    ratio, advantages = (
        np.nan_to_num(weights.ratio, nan=1),
        fit.advantages[gradient_rows.step_index],
    )
    batches = [
        np.flatnonzero(is_changed & (gradient_rows.call_index == call_index))
        for call_index in np.unique(gradient_rows.call_index[is_changed])
    ]
    batches = [batch for batch in batches if is_nonzero[batch].sum() >= 6]
    if not batches:
        return (
            "one step on each rollout" if not is_changed.any() else "minibatches too small to test"
        )

    def regress_weights(exponent: float) -> tuple[float, Array, bool]:
        """The error, each row's normalised unclipped weight, and whether it has a constant term."""
        errors, intercepts, predicted_weights = [], [], np.zeros(len(gradient_rows))
        for batch in batches:
            ratio_factor, is_active = ratio[batch] ** exponent, is_nonzero[batch]
            weight = weights.weight[batch] / np.std(weights.weight[batch])
            design_matrix = np.c_[
                ratio_factor * advantages[batch], ratio_factor, np.ones(len(batch))
            ]
            solution = np.linalg.lstsq(design_matrix[is_active], weight[is_active])[0]
            predicted_weights[batch] = design_matrix @ solution
            errors.append(np.std((predicted_weights[batch] - weight)[is_active]))
            intercepts.append(abs(solution[2]))
        return float(np.mean(errors)), predicted_weights, bool(np.median(intercepts) > 1e-3)

    for exponent in RATIO_EXPONENTS:
        error, predicted_weights, has_sampled_penalty = regress_weights(exponent)
        if error < 3e-3:
            break
    else:
        findings.unexplained.append("after a policy change, its weights are not ratio × advantage")
        return "unexplained"
    findings.examined.add("clipping")
    changed_rows = np.concatenate(batches)
    if exponent == 0:
        evidence = "after the policy changed, the weights still equal the advantages."
        has_clamp = any(
            trace.backward_calls[call_index]["clipped_ratios"]
            for call_index in gradient_rows.call_index[changed_rows]
        )
        if has_clamp and not np.any(
            np.abs(trace.get_computed_ratios(gradient_rows[changed_rows]) - 1) > 1e-4
        ):
            findings.add_fault("constant_ratio", evidence)
        elif (
            np.bincount(gradient_rows.step_index[gradient_rows.step_index >= 0])[
                gradient_rows.step_index[changed_rows]
            ].mean()
            > 1.5
        ):
            findings.add_fault("no_ratio", evidence)
        return "no ratio"
    # An inverted ratio π_old / π has a negative derivative, which negates the weights.
    if exponent < 0:
        findings.faults.pop("negated_loss", None)
    if exponent != 1:
        mistake = "ratio_inverted" if exponent < 0 else "ratio_per_dimension"
        findings.add_fault(mistake, "the exponent of π(a) / π_old(a) in the weight.", exponent, 1)
        return "a wrong ratio"
    if "negated_loss" in findings.faults:
        findings.examined.discard("clipping")
        return "negated"
    # A zero weight indicates clipping only if the unclipped weight, including any
    # penalty, is nonzero.
    changed_rows = changed_rows[
        (np.abs(predicted_weights[changed_rows]) > 0.05) & (ratio[changed_rows] < MAX_RATIO)
    ]
    is_clipped = ~is_nonzero[changed_rows]
    if (weights.has_kl_penalty or has_sampled_penalty) and not is_clipped.any():
        return "ratio with a KL penalty"
    return _check_clipping(
        ratio[changed_rows], predicted_weights[changed_rows] > 0, is_clipped, findings
    )


def _check_clipping(
    ratio: Array, is_positive: Array, is_clipped: Array, findings: TraceFindings
) -> str:
    """The gradient must vanish only where the ratio has moved far in the advantage's direction."""
    is_upper_side, is_lower_side = is_positive & (ratio > 1), ~is_positive & (ratio < 1)
    if (clipped_count := int(np.sum(is_clipped & ~(is_upper_side | is_lower_side)))) > 2:
        evidence = "the number of steps clipped although the ratio moved against the advantage."
        findings.add_fault("excess_clipping", evidence, clipped_count, 0)
        return "incorrect clipping"
    clip_bounds, unclipped_counts = [], []
    for side_mask, is_extreme in (
        (is_lower_side, ratio < LOW_RATIO),
        (is_upper_side, ratio > HIGH_RATIO),
    ):
        ratio_deviations = np.abs(ratio - 1)
        if is_clipped[side_mask].any():
            max_unclipped = ratio_deviations[side_mask & ~is_clipped].max(initial=0)
            min_clipped = ratio_deviations[side_mask & is_clipped].min()
            if max_unclipped > min_clipped + 0.05:
                findings.unexplained.append("its clipping has no fixed bound on the ratio")
                return "unexplained"
            clip_bounds.append(
                1 + (max_unclipped + min_clipped) / 2 * (1 if side_mask is is_upper_side else -1)
            )
        else:
            unclipped_counts.append(int(np.sum(side_mask & is_extreme)))
    if len(clip_bounds) == 2:
        return f"clipped at {clip_bounds[0]:.2f} and {clip_bounds[1]:.2f}"
    if sum(unclipped_counts) >= 2:
        evidence = f"the number of steps with a gradient at a ratio below {LOW_RATIO} or above "
        evidence += f"{HIGH_RATIO}, in the advantage's direction."
        findings.add_fault(
            "one_sided_clipping" if clip_bounds else "no_clipping",
            evidence,
            sum(unclipped_counts),
            0,
        )
        return "clipped on one side" if clip_bounds else "not clipped"
    findings.examined.discard("clipping")
    return "ratio, with too few large ratios to test clipping"
