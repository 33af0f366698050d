"""The mean of a gradient estimator, with confidence bounds that hold for rare, large rewards.

A plain average is too noisy to show a small bias, so reference estimators with known means serve
as control variates. Their coefficients are fitted on batches that the mean then excludes.
"""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from gym_minegrid.mdp.model import Floats
from gym_minegrid.testing.gradient.experiment import BASELINE_REFERENCE_COUNT, GradientExperiment

FITTING_FRACTION = 0.1
FLOAT32_TOLERANCE = 1e-5


@dataclass(frozen=True)
class GradientMeasurement:
    """Arrays are [entry]."""

    mean: Floats
    variance: float
    error_bound: Floats
    rare_reward_error: float  # error bound for unsampled rewards, at an estimator scale of 1

    def get_tolerance(self, scale: float) -> Floats:
        return self.error_bound + abs(scale) * self.rare_reward_error

    def compute_scale_range(self, target: Floats) -> tuple[float, float]:
        """The range of c ≥ 0 for which c·target is within tolerance; empty when low > high."""
        # Each row is a constraint c·slope ≤ bound.
        slopes = np.concatenate([target, -target]) - self.rare_reward_error
        bounds = np.concatenate([self.error_bound + self.mean, self.error_bound - self.mean])
        if (bounds[slopes == 0] < 0).any():
            return np.inf, 0.0
        min_scale = (bounds[slopes < 0] / slopes[slopes < 0]).max(initial=0.0)
        return float(min_scale), float(
            (bounds[slopes > 0] / slopes[slopes > 0]).min(initial=np.inf)
        )


class RunningMoments:
    """The mean, variance and range of rows that arrive in chunks (Chan's method)."""

    def __init__(self) -> None:
        self.count, self.mean, self._squared_deviation_sum = 0, np.zeros(()), np.zeros(())
        self._min, self._max = np.array(np.inf), np.array(-np.inf)

    def update(self, rows: Floats) -> None:
        delta, chunk_fraction = rows.mean(0) - self.mean, len(rows) / (self.count + len(rows))
        self.count += len(rows)
        self.mean = self.mean + delta * chunk_fraction
        self._squared_deviation_sum = self._squared_deviation_sum + len(rows) * (
            rows.var(0) + delta**2 * (1 - chunk_fraction)
        )
        self._min = np.minimum(self._min, rows.min(0))
        self._max = np.maximum(self._max, rows.max(0))

    @property
    def variance(self) -> Floats:
        return self._squared_deviation_sum / (self.count - 1)

    @property
    def max_deviation(self) -> float:
        return float(np.maximum(self._max - self.mean, self.mean - self._min).max())


class ControlVariateMean:
    """Takes estimates [batch, entry] and control variates [batch, reference, *policy.shape]."""

    def __init__(self, experiment: GradientExperiment) -> None:
        self._to_entries = experiment.to_entries
        self._raw_moments, self._adjusted_moments = RunningMoments(), RunningMoments()
        self._row_sums, self._cross_products = np.zeros(()), np.zeros(())

    def fit_coefficients(self, estimates: Floats, control_variates: Floats) -> None:
        """Update the least-squares regression of `estimates` on `control_variates`."""
        self._raw_moments.update(estimates)
        stacked_samples = np.concatenate(
            [estimates[None], self._to_entries(control_variates).swapaxes(0, 1)]
        )
        flat_rows = stacked_samples.reshape(len(stacked_samples), -1)
        self._row_sums, self._cross_products = (
            self._row_sums + stacked_samples.sum(axis=1),
            self._cross_products + flat_rows @ flat_rows.T,
        )
        covariance = (
            self._cross_products - self._row_sums @ self._row_sums.T / self._raw_moments.count
        )
        covariance = np.nan_to_num(covariance, posinf=0, neginf=0)
        norms = np.sqrt(self._cross_products.diagonal()[1:]) + np.finfo(float).tiny ** 0.25
        correlation = covariance[1:, 1:] / np.outer(norms, norms)
        solution = np.linalg.lstsq(correlation, covariance[1:, 0] / norms, rcond=1e-6)[0]
        self._coefficients = solution / norms

    def add_samples(self, estimates: Floats, control_variates: Floats) -> None:
        self._raw_moments.update(estimates)
        noise = np.einsum("r,br...->b...", self._coefficients, control_variates)
        self._adjusted_moments.update(estimates - self._to_entries(noise))

    def compute_bounds(self, max_reward_effect: float, alpha: float) -> GradientMeasurement:
        """Bound all entries' means simultaneously, with confidence 1 - `alpha`.

        :param max_reward_effect: the change in a batch's estimate from the largest reward
        """
        # Bernstein-type bound: a Bonferroni-corrected normal interval, plus a term for unsampled
        # events with probability below `rare_probability`.
        moments = self._adjusted_moments
        tail_probability = alpha / (2 * moments.mean.size)
        rare_probability = -np.log(tail_probability) / moments.count
        reward_weight = abs(self._coefficients[:-BASELINE_REFERENCE_COUNT]).sum()
        error_bound = -NormalDist().inv_cdf(tail_probability) * np.sqrt(
            moments.variance / moments.count
        )
        error_bound += rare_probability * (
            moments.max_deviation + reward_weight * max_reward_effect
        )
        error_bound += FLOAT32_TOLERANCE * abs(moments.mean).max()
        variance = float(self._raw_moments.variance.sum())
        rare_reward_error = rare_probability * max_reward_effect
        return GradientMeasurement(moments.mean, variance, error_bound, rare_reward_error)


def measure_estimator(
    experiment: GradientExperiment, batch_count: int, alpha: float, rng: np.random.Generator
) -> tuple[GradientMeasurement, GradientMeasurement]:
    """Measure the estimate, and the estimate times its batch's mean episode length."""
    direct_mean, length_scaled_mean = ControlVariateMean(experiment), ControlVariateMean(experiment)
    fitting_count = int(batch_count * FITTING_FRACTION)
    for update_mean, phase_batch_count in (
        (ControlVariateMean.fit_coefficients, fitting_count),
        (ControlVariateMean.add_samples, batch_count - fitting_count),
    ):
        for steps in experiment.iter_chunks(phase_batch_count, rng):
            control_variates, reference_means = experiment.run_references(steps)
            control_variates -= reference_means
            estimates = experiment.run_estimator(steps)
            mean_lengths = experiment.count_batch_steps(steps) / experiment.batch_size
            update_mean(direct_mean, estimates, control_variates)
            update_mean(length_scaled_mean, estimates * mean_lengths[:, None], control_variates)

    max_reward_effect = abs(experiment.task.problem.reward).max() / experiment.batch_size
    if experiment.jacobian is not None:
        max_reward_effect *= abs(experiment.jacobian).max()
    if experiment.behaviour is not None:
        max_reward_effect *= experiment.expectations.compute_mean_square_weight()
    return direct_mean.compute_bounds(max_reward_effect, alpha), length_scaled_mean.compute_bounds(
        max_reward_effect, alpha
    )
