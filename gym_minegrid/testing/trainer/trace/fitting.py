"""Fit per-step weights as a scale and an offset of a generalised advantage estimate."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_banded
from scipy.optimize import least_squares

from gym_minegrid.testing.trainer.trace.data import Array, Trace

EXACT_ERROR = 1e-3  # correct float32 code has a fit error of about 1e-6
MIN_DEGREES_OF_FREEDOM = 60
RIDGE = 1e-5  # regularises an undetermined parameter toward its correct value
MAX_NORMALISED_ROLLOUTS = 12

type Parameters = Mapping[str, float]


class AdvantageModel:
    """A_t = δ_t + decay·A_{t+1}, with δ_t = r_t + γ·V(next) - V(s_t), and deviations from that.

    Each name in `value_terms` or `sum_terms` is a parameter that is 0 for correct code. It adds
    to the weight of a value in δ, or of A_{t+1}, at one kind of step.
    """

    def __init__(self, trace: Trace, is_rollout_end: Array) -> None:
        self.trace, self.is_rollout_end, values = trace, is_rollout_end, trace.get_values()
        self.has_critic = bool(np.isfinite(values[0]).any())
        # Replace values that the trainer never computed with `noise`, whose fitted
        # coefficient is 0.
        noise = np.random.default_rng(0).normal(size=values.shape) * self.has_critic
        self.value, self.final_value, reset_value = np.where(np.isnan(values), noise, values)
        terminated, truncated = trace.terminated, trace.truncated & ~trace.terminated
        is_mid_episode_end = is_rollout_end & ~trace.done
        self.step_masks = {
            "terminated": terminated,
            "truncated": truncated,
            "both": terminated & trace.truncated,
            "end": is_mid_episode_end,
            # Without any `is_mid_episode_end` step, "end_truncated" would be
            # collinear with "truncated".
            "end_truncated": is_rollout_end & truncated & is_mid_episode_end.any(),
            "end_done": is_rollout_end & trace.done,
            "after_terminated": np.roll(terminated & ~is_rollout_end, 1) & ~is_mid_episode_end,
            "after_truncated": np.roll(truncated & ~is_rollout_end, 1) & ~is_mid_episode_end,
            "before_terminated": np.roll(terminated, -1) & ~is_rollout_end,
            "before_truncated": np.roll(truncated, -1) & ~is_rollout_end,
        }
        value_sources = {"final": self.final_value, "reset": reset_value, "current": self.value}
        parameter_names = [f"{name}.final" for name in self.step_masks if name != "end_done"]
        parameter_names += ["terminated.reset", "truncated.reset", "end_done.reset"]
        parameter_names += ["truncated.current", "end.current", "end_truncated.current"]
        self.value_terms = {
            name: self.step_masks[name.split(".")[0]] * value_sources[name.split(".")[1]]
            for name in parameter_names
            if self.has_critic
        }
        self.sum_terms = {
            f"{name}.sum": selection & ~is_rollout_end
            for name, selection in self.step_masks.items()
            if not name.startswith(("both", "end"))
        }

    def get_default_parameters(self) -> dict[str, float]:
        parameters = {"decay": 0.0 if self.is_rollout_end.all() else 0.9, "reward_offset": 0.0}
        if self.has_critic:
            parameters |= {"gamma": 0.97, "reward_scale": 1.0, "baseline": 0.0}
        return parameters | dict.fromkeys([*self.value_terms, *self.sum_terms], 0.0)

    def get_free_parameter_sets(self, variant: str) -> list[list[str]]:
        """The sets to try in turn. A correct model comes first, so no deviation is fitted to noise.

        `baseline` is never free beside `gamma` and `reward_scale`, which can imitate it.
        """
        core_names = ["decay", "gamma", "reward_scale"] if self.has_critic else ["decay"]
        monte_carlo_names = core_names + ["truncated.final"] * self.has_critic
        if variant:
            return [monte_carlo_names]
        deviation_terms = [*self.value_terms, *self.sum_terms, "reward_offset"]
        if self.is_rollout_end.all():  # the "end" terms are fixed, since only they determine γ
            deviation_terms = [name for name in deviation_terms if not name.startswith("end")]
        # A value normaliser changes the scale and offset of V after each update.
        rollouts = range(1, self.trace.rollout.max() + 1)
        normaliser_names = [f"{kind}_{index}" for index in rollouts for kind in ("scale", "offset")]
        if not self.has_critic or len(rollouts) > MAX_NORMALISED_ROLLOUTS:
            return [core_names, monte_carlo_names, core_names + deviation_terms]
        return [
            core_names,
            monte_carlo_names,
            core_names + normaliser_names,
            core_names + deviation_terms + normaliser_names,
        ]

    def compute_decays(self, parameters: Parameters) -> Array:
        decays = parameters["decay"] * ~(self.trace.done | self.is_rollout_end)
        for name in self.sum_terms.keys() & parameters.keys():
            decays = decays + parameters[name] * self.sum_terms[name]
        return np.asarray(decays.clip(-1.05, 1.05))

    def compute_advantages(self, parameters: Parameters, variant: str = "") -> Array:
        """[step]. `variant` names a change that no parameter expresses."""
        trace, gamma = self.trace, parameters.get("gamma", parameters["decay"])
        rewards, values, next_values = trace.reward, self.value, self.final_value
        match variant:
            case "clipped_rewards":
                rewards = rewards.clip(-1, 1)
            case "reward_signs":
                rewards = np.sign(rewards)
            case "late_rewards" | "early_rewards":
                rewards = np.roll(rewards, 1 if variant == "late_rewards" else -1)
            case "current_value_as_next":
                next_values = self.value
            case "values_swapped":
                values, next_values = next_values, values
        discounts = gamma * ~trace.terminated
        deltas = rewards * parameters.get("reward_scale", 1) + parameters["reward_offset"]
        deltas += discounts * next_values - values * (variant != "no_baseline")
        for name, parameter in parameters.items():
            if name in self.value_terms and parameter:
                deltas += parameter * self.value_terms[name]
            elif name.startswith(("scale_", "offset_")):
                kind, rollout = name.split("_")
                term = rewards if kind == "scale" else discounts - 1
                deltas += parameter * term * (trace.rollout == int(rollout))
        decays, ones = self.compute_decays(parameters), np.ones(len(trace))
        if variant == "forward_sum":
            forward_decays = parameters["decay"] * ~(trace.done | np.roll(self.is_rollout_end, 1))
            return solve_banded((1, 0), np.array([ones, -np.roll(forward_decays, -1)]), deltas)
        if variant == "forward_in_episode":
            return solve_banded((1, 0), np.array([ones, -decays]), deltas)
        advantages = solve_banded((0, 1), np.array([-np.roll(decays, 1), ones]), deltas)
        steps = np.arange(len(trace))
        match variant:
            case "returns_as_advantages":
                return np.asarray(advantages + self.value)
            case "late_advantages" | "early_advantages":
                return np.roll(advantages, 1 if variant == "late_advantages" else -1)
            case "discounted_states":
                return np.asarray(advantages * gamma**trace.timestep)
            case "episode_return":
                return np.asarray((advantages + self.value)[steps - trace.timestep] - self.value)
            case "episode_mean":
                means = np.bincount(trace.episode, advantages) / np.bincount(trace.episode)
                return np.asarray(means[trace.episode])
            case "reversed_episode" | "reversed_rollout":
                is_segment_end = self.is_rollout_end | (
                    trace.done & (variant == "reversed_episode")
                )
                segment_ends, segment_indices = (
                    np.flatnonzero(is_segment_end),
                    np.r_[0, is_segment_end.cumsum()[:-1]],
                )
                mirrored_indices = (np.r_[0, segment_ends[:-1] + 1] + segment_ends)[
                    segment_indices
                ] - steps
                return np.asarray(advantages[mirrored_indices])
        return np.asarray(advantages + parameters.get("baseline", 0) * self.value)


@dataclass
class AdvantageFit:
    """weight ≈ scale·advantages[step] + offset. `advantages` is [step]; other arrays are [row]."""

    parameters: dict[str, float]
    standard_errors: dict[str, float]
    variant: str
    error: float  # RMS residual, relative to the magnitude of the weights
    advantages: Array
    step_index: Array
    weight: Array
    group: Array  # group index per row; a group shares one scale and offset
    scale: Array
    offset: Array

    @property
    def is_exact(self) -> bool:
        return self.error < EXACT_ERROR

    @property
    def has_value_normaliser(self) -> bool:
        return any(abs(self.parameters.get(name, 0)) > 1e-3 for name in ("scale_1", "offset_1"))

    @property
    def gamma(self) -> float:
        return self.parameters.get("gamma", self.parameters["decay"])


def compute_group_means(group_indices: Array, values: Array) -> Array:
    """[row]: the mean of `values` in each row's group."""
    return np.asarray(
        (np.bincount(group_indices, values) / np.bincount(group_indices).clip(1))[group_indices]
    )


def fit_advantages(
    model: AdvantageModel,
    step_indices: Array,
    weight: Array,
    group_indices: Array,
    variant: str = "",
    reference_parameters: Parameters | None = None,
) -> AdvantageFit | None:
    """Least squares, with each group's scale and offset solved for. None for too few rows.

    The first attempt keeps the parameters of `reference_parameters`, except `decay` and `baseline`.
    """
    group_labels, group_indices = np.unique(group_indices, return_inverse=True)
    if (
        min(len(np.unique(step_indices)), len(step_indices) - 2 * len(group_labels))
        < MIN_DEGREES_OF_FREEDOM
    ):
        return None
    mean_weight = compute_group_means(group_indices, weight)
    centred_weight = weight - mean_weight
    variance = compute_group_means(group_indices, centred_weight**2)
    residual_scale = np.sqrt((variance + 1e-4 * mean_weight**2) * len(step_indices)) + 1e-30

    def regress_weights(parameters: Parameters) -> tuple[Array, Array, Array]:
        advantages = model.compute_advantages(parameters, variant)
        mean_advantages = compute_group_means(group_indices, advantages[step_indices])
        centred_advantages = advantages[step_indices] - mean_advantages
        scale = compute_group_means(group_indices, centred_advantages * centred_weight)
        scale /= compute_group_means(group_indices, centred_advantages**2) + 1e-20
        return advantages, scale, mean_weight - scale * mean_advantages

    def fit_parameters(initial_parameters: Parameters, parameter_names: list[str]) -> AdvantageFit:
        initial_values = np.array([initial_parameters.get(name, 0.0) for name in parameter_names])

        def compute_residuals(values: Array) -> Array:
            advantages, scale, offset = regress_weights(
                {**initial_parameters, **dict(zip(parameter_names, values, strict=True))}
            )
            residuals = (scale * advantages[step_indices] + offset - weight) / residual_scale
            return np.concatenate([np.nan_to_num(residuals), RIDGE * (values - initial_values)])

        solution = least_squares(
            compute_residuals, initial_values, method="lm", x_scale=1.0, ftol=1e-3, max_nfev=30
        )
        parameters = {
            **initial_parameters,
            **dict(zip(parameter_names, solution.x.tolist(), strict=True)),
        }
        error = float(np.linalg.norm(solution.fun[: len(step_indices)]))
        variances = (
            np.linalg.pinv(solution.jac.T @ solution.jac).diagonal() * error**2 / len(step_indices)
        )
        standard_errors = dict(
            zip(parameter_names, np.sqrt(np.abs(variances)).tolist(), strict=True)
        )
        advantages, scale, offset = regress_weights(parameters)
        return AdvantageFit(
            parameters,
            standard_errors,
            variant,
            error,
            advantages,
            step_indices,
            weight,
            group_indices,
            scale,
            offset,
        )

    default_parameters: Parameters = model.get_default_parameters()
    attempts = [
        (default_parameters, parameter_names)
        for parameter_names in model.get_free_parameter_sets(variant)
    ]
    if reference_parameters:
        attempts.insert(0, (reference_parameters, ["decay", "baseline"]))
    fits = []
    with np.errstate(all="ignore"):
        for initial_parameters, parameter_names in attempts:
            fits.append(fit_parameters(initial_parameters, parameter_names))
            if fits[-1].error < EXACT_ERROR / 10:
                break
    # Select the simplest model unless one with more parameters has a substantially lower error.
    return next(
        fit for fit in fits if fit.error <= 1.2 * min(other_fit.error for other_fit in fits)
    )


def find_best_fit(
    model: AdvantageModel,
    step_indices: Array,
    weight: Array,
    call_indices: Array,
    variant: str = "",
    reference_parameters: Parameters | None = None,
) -> AdvantageFit | None:
    """Fit with a scale for each minibatch. Small minibatches first try a shared scale."""
    minibatch_sizes, shared_group = (
        np.bincount(call_indices)[call_indices],
        np.zeros_like(call_indices),
    )
    candidates = [(weight, call_indices)]
    if len(step_indices) and np.median(minibatch_sizes) < 12:
        candidates = [(weight, shared_group), (weight * minibatch_sizes, shared_group), *candidates]
        if is_constant_in_groups(call_indices, weight):
            candidates.pop()  # a per-minibatch offset would fit these constant weights exactly
    fits = []
    for weights, group_indices in candidates:
        if fit := fit_advantages(
            model, step_indices, weights, group_indices, variant, reference_parameters
        ):
            fits.append(fit)
            if fit.is_exact:
                break
    return min(fits, key=lambda fit: fit.error, default=None)


def is_constant_in_groups(group_indices: Array, values: Array) -> bool:
    deviation_terms = values - compute_group_means(group_indices, values)
    return bool(np.abs(deviation_terms).mean() <= 1e-3 * np.abs(values).mean())
