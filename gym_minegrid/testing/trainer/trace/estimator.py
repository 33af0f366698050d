"""Identify the advantage estimator from the weights."""

import numpy as np

from gym_minegrid.testing.trainer.trace.data import Array, Trace
from gym_minegrid.testing.trainer.trace.findings import TraceFindings
from gym_minegrid.testing.trainer.trace.fitting import (
    EXACT_ERROR,
    AdvantageFit,
    AdvantageModel,
    compute_group_means,
    find_best_fit,
    fit_advantages,
)

# An inexact fit indicates a fault only if its error is below APPROXIMATE_ERROR and the parameter
# deviates by more than LARGE_DEVIATION.
APPROXIMATE_ERROR, LARGE_DEVIATION = 0.15, 0.3
SMALL_DEVIATION = 0.004

ZERO_REWARD_EVIDENCE = "the reward that it uses where the env's is 0."

VALID_VARIANTS = {
    "discounted_states": "weighted by γ^t",
    "episode_return": "of the whole episode",
}
FAULTY_VARIANTS = {
    "clipped_rewards": "clipped_rewards",
    "reward_signs": "clipped_rewards",
    "late_rewards": "shifted_rewards",
    "early_rewards": "shifted_rewards",
    "current_value_as_next": "current_value_as_next",
    "values_swapped": "current_value_as_next",
    "late_advantages": "misaligned",
    "early_advantages": "misaligned",
    "no_baseline": "no_baseline",
    "returns_as_advantages": "returns_as_advantages",
    "forward_sum": "forward_sum",
    "forward_in_episode": "forward_sum",
    "reversed_episode": "reversed_output",
    "reversed_rollout": "reversed_output",
    "episode_mean": "advantages_broadcast",
}


def find_zero_reward_steps(trace: Trace) -> Array:
    """[step]: whether this episode and the next have no reward, so reward scaling has no effect."""
    has_reward = np.bincount(trace.episode, trace.reward != 0) > 0
    return np.asarray(~(has_reward | np.roll(has_reward, -1))[trace.episode])


def identify_estimator(
    model: AdvantageModel,
    step_indices: Array,
    row_weights: Array,
    call_indices: Array,
    findings: TraceFindings,
) -> tuple[AdvantageFit | None, Array]:
    """The fit that best explains the weights, and [step] whether its advantages apply."""
    trace, all_steps = model.trace, np.ones(len(model.trace), bool)
    best_fit = find_best_fit(model, step_indices, row_weights, call_indices)
    if best_fit and best_fit.is_exact:
        return best_fit, all_steps
    is_zero_reward = find_zero_reward_steps(trace)
    row_mask = is_zero_reward[step_indices] & model.has_critic
    subset_fit = find_best_fit(
        model, step_indices[row_mask], row_weights[row_mask], call_indices[row_mask]
    )
    if subset_fit:
        # Zero-reward rows do not determine "reward_scale".
        subset_fit.parameters["reward_scale"] = 1.0
        offset = subset_fit.parameters["reward_offset"]
        min_offset = max(0.1, 8 * subset_fit.standard_errors.get("reward_offset", 0))
        if subset_fit.is_exact and abs(offset) < SMALL_DEVIATION:
            rewards = _recover_rewards(model, subset_fit, step_indices, row_weights, call_indices)
            if _check_rescaled_rewards(model, rewards, findings):
                return subset_fit, is_zero_reward
            # The rewards are correct, so the deviation is in rows outside `row_mask`.
            subset_fit = None
        # Subtracting a running mean, which varies, gives an inexact fit and a negative offset.
        elif EXACT_ERROR <= subset_fit.error < 0.4 and offset < -min_offset and not findings.faults:
            findings.add_fault("reward_offset", ZERO_REWARD_EVIDENCE, offset, 0, "rollout")
            return subset_fit, is_zero_reward
    variant_fits = []
    for variant in (*VALID_VARIANTS, *FAULTY_VARIANTS):
        if fit := find_best_fit(model, step_indices, row_weights, call_indices, variant):
            variant_fits.append(fit)
            if fit.is_exact:
                break
    fit = min(variant_fits, key=lambda candidate: candidate.error, default=None)
    if fit and fit.error < min(
        2 * APPROXIMATE_ERROR, best_fit.error / 3 if best_fit else EXACT_ERROR
    ):
        if fit.variant in FAULTY_VARIANTS:
            evidence = f"this mistake explains the weights, to an error of {fit.error:.1g}."
            findings.add_fault(FAULTY_VARIANTS[fit.variant], evidence, location="value")
        return fit, all_steps
    # Test for a per-timestep or per-episode baseline.
    for group_labels in (trace.timestep, trace.episode):
        fit = fit_advantages(
            model, step_indices, row_weights, call_indices * len(trace) + group_labels[step_indices]
        )
        if (
            fit
            and fit.is_exact
            and np.mean(np.abs(fit.scale) > 1e-3 * np.abs(row_weights).mean()) > 0.3
        ):
            if group_labels is trace.episode:
                _check_episode_scales(trace, fit, call_indices, findings)
            return fit, all_steps
    if subset_fit and best_fit and subset_fit.error < best_fit.error:
        return subset_fit, is_zero_reward
    return best_fit, all_steps


def _check_episode_scales(
    trace: Trace, fit: AdvantageFit, call_indices: Array, findings: TraceFindings
) -> None:
    episode_lengths = np.bincount(trace.episode)[trace.episode[fit.step_index]]
    row_mask = np.abs(fit.scale) > 1e-3 * np.abs(fit.weight).mean()
    total_scales = np.abs(fit.scale * episode_lengths)[row_mask]
    if (
        np.median(
            np.abs(total_scales / compute_group_means(call_indices[row_mask], total_scales) - 1)
        )
        < 0.01
    ):
        findings.add_fault("episode_length", "each episode's weights have a scale of 1 / length.")
    elif not is_centred_in_groups(fit.group, fit.weight):
        findings.unexplained.append("each episode's weights have their own scale or offset")


def _recover_rewards(
    model: AdvantageModel,
    fit: AdvantageFit,
    step_indices: Array,
    row_weights: Array,
    call_indices: Array,
) -> Array:
    """[step]: the rewards that the trainer used, given a fit to the steps with zero reward."""
    trace, row_mask = model.trace, find_zero_reward_steps(model.trace)[step_indices]
    if fit.group.max() == 0:  # all minibatches share one scale
        scale, offset = fit.scale[0], fit.offset[0]
        row_weights = row_weights * (
            1
            if np.array_equal(fit.weight, row_weights[row_mask])
            else np.bincount(call_indices)[call_indices]
        )
    else:
        scale, offset = np.full((2, call_indices.max() + 1), np.nan)
        is_determined = np.bincount(fit.group)[fit.group] > 2
        scale[call_indices[row_mask]] = np.where(is_determined, fit.scale, np.nan)
        offset[call_indices[row_mask]] = fit.offset
        scale, offset = scale[call_indices], offset[call_indices]
    unscaled_parameters = {k: v for k, v in fit.parameters.items() if not k.startswith("scale_")}
    returns = np.full(len(trace), np.nan)
    # Weights from the first epoch take precedence.
    returns[step_indices[::-1]] = ((row_weights - offset) / scale)[::-1]
    returns -= model.compute_advantages(unscaled_parameters | {"reward_scale": 0})
    decays = model.compute_decays(fit.parameters)
    return np.asarray(returns - np.where(np.abs(decays) > 1e-3, decays * np.roll(returns, -1), 0))


def _check_rescaled_rewards(model: AdvantageModel, rewards: Array, findings: TraceFindings) -> bool:
    """Whether `rewards` are not a constant multiple of the env's. A running scale is no fault."""
    trace = model.trace
    scale_factors = rewards / np.where(np.abs(trace.reward) > 0.2, trace.reward, np.nan)
    # Compare the differences of log(scale) and log|reward| between consecutive steps.
    with np.errstate(all="ignore"):
        log_magnitudes = np.log([scale_factors, np.abs(trace.reward)])
        log_differences = (np.roll(log_magnitudes, -1, axis=1) - log_magnitudes)[
            :, ~(trace.done | model.is_rollout_end)
        ]
    scale_change, reward_change = log_differences[:, np.isfinite(log_differences).all(0)]
    is_positive = np.sum(scale_factors <= 0) < 0.02 * np.isfinite(scale_factors).sum()
    if len(scale_change) < 20:
        findings.unexplained.append("too few of its rescaled rewards could be recovered")
        return True
    lower_quantile, upper_quantile = np.nanquantile(scale_factors, [0.2, 0.8])
    slope = scale_change @ reward_change / (reward_change @ reward_change)
    max_magnitude = np.nanmax(np.abs(rewards))
    if is_positive and slope < -0.15:
        evidence = "the slope of log|reward used| against log|the env's reward|."
        findings.add_fault("clipped_rewards", evidence, 1 + slope, 1, "rollout")
    elif max_magnitude < 3 and np.sum(np.abs(rewards) > 0.9999 * max_magnitude) > 2:
        evidence = f"several rescaled rewards have the same largest magnitude, {max_magnitude:.3g}."
        findings.add_fault("clipped_rewards", evidence, location="rollout")
    elif upper_quantile - lower_quantile < 1e-3 * upper_quantile:
        return False
    elif is_positive and np.median(np.abs(scale_change)) < 0.04:
        findings.implementation["Rewards"] = "divided by a running scale"
    else:
        findings.unexplained.append("its rewards are not a rescaling of the env's")
    return True


def is_centred_in_groups(group_indices: Array, row_weights: Array) -> bool:
    group_means = compute_group_means(group_indices, row_weights)
    return bool(np.median(np.abs(group_means)) < 1e-3 * np.abs(row_weights).mean())
