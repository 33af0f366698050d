"""Hypotheses about an estimator's mean, and the selection of the simplest one that fits."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Literal, NamedTuple

import numpy as np

from gym_minegrid.env_model import UnsolvableError
from gym_minegrid.mdp.model import Floats
from gym_minegrid.testing.gradient.causes import BatchComparison
from gym_minegrid.testing.gradient.expectations import TabularCritic
from gym_minegrid.testing.gradient.experiment import GradientExperiment
from gym_minegrid.testing.gradient.measurement import GradientMeasurement

GradientVerdict = Literal[
    "unbiased",
    "rescaled",
    "no gamma^t",
    "per step",
    "bootstrapped",
    "surrogate",
    "wrong decay",
    "biased",
    "not finite",
    "inconclusive",
]

# A match is inconclusive if the tolerance exceeds this fraction of the target's largest entry.
MAX_RELATIVE_TOLERANCE = 0.2
MAX_OUTCOMES_FOR_FINE_GRID = 5000  # above this outcome count, the λ grid is coarser
EXACT_DESCRIPTION = "it matches the exact gradient"
NO_GAMMA_T_DESCRIPTION = "it matches REINFORCE without the γ^t factor"
INCONCLUSIVE_ADVICE = "use more batches, or a policy with a larger gradient"


class MeanHypothesis(NamedTuple):
    """The measured mean equals `target`, times any positive scale if `allows_scale`."""

    verdict: GradientVerdict
    description: str
    measurement: GradientMeasurement
    target: Floats
    allows_scale: bool = True
    gae: tuple[TabularCritic, float] | None = None  # the critic and λ

    def fit_scale(self) -> float | None:
        """Return the best scale that is within tolerance, if there is one."""
        min_scale, max_scale = self.measurement.compute_scale_range(self.target)
        best_scale = min(
            max(_compute_projection(self.measurement.mean, self.target), min_scale), max_scale
        )
        scale = best_scale if self.allows_scale else 1.0
        return scale if min_scale <= scale <= max_scale and scale > 0 else None

    def compute_angular_error(self) -> float:
        """Return the squared sine of the angle between the mean and the target."""
        mean = self.measurement.mean
        return 1 - _compute_projection(mean, self.target) * _compute_projection(self.target, mean)

    def get_relative_tolerance(self, scale: float) -> float:
        magnitude = scale * abs(self.target).max()
        tolerance = self.measurement.get_tolerance(scale).max()
        return float(tolerance / magnitude) if magnitude else np.inf


def _compute_projection(vector: Floats, axis: Floats) -> float:
    return float(vector @ axis / (axis @ axis)) if axis.any() else 0.0


def _iter_variants(
    experiment: GradientExperiment,
    direct_measurement: GradientMeasurement,
    length_scaled_measurement: GradientMeasurement,
) -> Iterator[MeanHypothesis]:
    """Yield the standard variants of the exact gradient, simplest first."""
    gradient = experiment.to_entries(experiment.evaluation.gradient)
    gradient_without_gamma_t = experiment.to_entries(experiment.evaluation.gradient_without_gamma_t)
    # With a batch size of 1, a mean over steps divides by the episode length, which
    # biases the gradient.
    measurements = (
        [direct_measurement, length_scaled_measurement]
        if experiment.batch_size > 1
        else [direct_measurement]
    )

    for allows_scale in (False, True):
        if allows_scale:
            yield MeanHypothesis(
                "rescaled", "it is the exact gradient", direct_measurement, gradient
            )
        yield MeanHypothesis(
            "no gamma^t",
            NO_GAMMA_T_DESCRIPTION,
            direct_measurement,
            gradient_without_gamma_t,
            allows_scale,
        )
        targets = (EXACT_DESCRIPTION, gradient), (NO_GAMMA_T_DESCRIPTION, gradient_without_gamma_t)
        for (description, target), measurement in product(targets, measurements[1:]):
            description = (
                f"it fits a mean over the batch's steps. Corrected for that, {description}"
            )
            yield MeanHypothesis("per step", description, measurement, target, allows_scale)
    with suppress(UnsolvableError):  # the MDP is too large for time-dependent values
        hypotheses = _iter_gae_variants(experiment, measurements)
        yield from sorted(hypotheses, key=MeanHypothesis.compute_angular_error)


def _iter_gae_variants(
    experiment: GradientExperiment, measurements: list[GradientMeasurement]
) -> Iterator[MeanHypothesis]:
    """Yield GAE with each critic and λ that the estimator may be using."""
    is_small_mdp = len(experiment.task.problem.reward) < MAX_OUTCOMES_FOR_FINE_GRID
    lambda_grid = np.linspace(0, 1, 101 if is_small_mdp else 21)
    if experiment.gae_lambda is not None:
        lambda_grid = np.array([experiment.gae_lambda])
    critic_lambda_pairs = [(critic, lambda_grid) for critic in experiment.candidate_critics]
    verdict: GradientVerdict = "bootstrapped"
    description = "it matches GAE with a time-independent critic"
    if experiment.behaviour is not None:
        verdict, description = (
            "surrogate",
            "it matches PPO's surrogate, with one ratio π/b for each step",
        )
        critic_lambda_pairs.append(
            (TabularCritic(np.zeros(len(experiment.policy)), False), np.ones(1))
        )
    for critic, lambdas in critic_lambda_pairs:
        means = experiment.to_entries(experiment.expectations.compute_gae_means(critic, lambdas))
        for targets in means:
            for (target, gae_lambda), measurement in product(
                zip(targets, lambdas, strict=True), measurements
            ):
                yield MeanHypothesis(
                    verdict, description, measurement, target, gae=(critic, gae_lambda)
                )


def select_verdict(
    experiment: GradientExperiment,
    direct_measurement: GradientMeasurement,
    length_scaled_measurement: GradientMeasurement,
    comparison: BatchComparison,
) -> tuple[GradientVerdict, float, str]:
    """Return the verdict, scale and description of the simplest hypothesis within tolerance."""
    if not np.isfinite(direct_measurement.variance):
        return "not finite", np.nan, "the estimator returned NaN or infinity"
    gradient = experiment.to_entries(experiment.evaluation.gradient)
    unbiased_hypothesis = MeanHypothesis(
        "unbiased", EXACT_DESCRIPTION, direct_measurement, gradient, allows_scale=False
    )
    if unbiased_hypothesis.fit_scale():
        if (tolerance := unbiased_hypothesis.get_relative_tolerance(1)) <= MAX_RELATIVE_TOLERANCE:
            return "unbiased", 1.0, f"{EXACT_DESCRIPTION}, {_format_tolerance(tolerance)}"
        description = (
            f"no bias is detected, but only {_format_tolerance(tolerance)}; {INCONCLUSIVE_ADVICE}"
        )
        return "inconclusive", 1.0, description

    is_gae_declared = experiment.critic is not None and experiment.gae_lambda is not None
    has_loose_fit = False
    unconfirmed_verdicts: set[str] = set()
    for variant in _iter_variants(experiment, direct_measurement, length_scaled_measurement):
        if not (scale := variant.fit_scale()):
            continue
        per_step = variant.measurement is length_scaled_measurement
        needs_confirmation = not is_gae_declared if variant.gae else per_step
        if (tolerance := variant.get_relative_tolerance(scale)) > MAX_RELATIVE_TOLERANCE:
            has_loose_fit = True
        elif needs_confirmation and not comparison.confirms_variant(variant.gae, per_step):
            unconfirmed_verdicts.add(variant.verdict)
        else:
            scale_suffix = "" if f"{scale:.3g}" == "1" else f" times {scale:.3g}"
            description = f"{variant.description}{scale_suffix}, {_format_tolerance(tolerance)}"
            return variant.verdict, scale, description
    projection = _compute_projection(direct_measurement.mean, gradient)
    if "per step" in unconfirmed_verdicts:
        description = (
            f"its mean fits a mean over steps, but single batches do not; {INCONCLUSIVE_ADVICE}"
        )
        return "inconclusive", projection, description
    if unconfirmed_verdicts:
        description = (
            "its mean is not the exact gradient. If it uses a critic, pass critic and gae_lambda"
        )
        return "biased", projection, description
    if has_loose_fit:
        return (
            "inconclusive",
            projection,
            f"it is not ∇J, but may be a variant of it; {INCONCLUSIVE_ADVICE}",
        )
    negated_hypothesis = MeanHypothesis(
        "biased", "it is minus the exact gradient", direct_measurement, -gradient
    )
    scale = negated_hypothesis.fit_scale()
    if scale and negated_hypothesis.get_relative_tolerance(scale) <= MAX_RELATIVE_TOLERANCE:
        return "biased", -scale, f"{negated_hypothesis.description}, times {scale:.3g}"
    return "biased", projection, "its mean is not the exact gradient, nor a usual variant of it"


def _format_tolerance(tolerance: float) -> str:
    return f"to within {tolerance:.1%} of its largest entry"
