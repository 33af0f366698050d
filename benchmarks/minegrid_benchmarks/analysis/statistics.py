"""Estimates, 95% confidence intervals and significance tests for samples of one score per seed."""

import math
from collections.abc import Mapping
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import stats

from gym_minegrid.mdp.model import Floats

ALPHA = 0.05
MIN_SEEDS = 8  # with fewer seeds, the coverage of bootstrap intervals is below the nominal level
N_RESAMPLES, N_PERMUTATIONS = 2000, 9999
POWER, EFFECT_SIZE = 0.8, 0.75  # the effect size is a probability of improvement


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None = None  # None for fewer than MIN_SEEDS samples


class PairwiseTest(NamedTuple):
    effect: float  # positive if the first algorithm scores higher
    p_value: float  # of the two-sided test

    @property
    def is_significant(self) -> bool:
        return self.p_value < ALPHA


def compute_iqm(scores: Floats, axis: int = 0) -> Floats:
    """Return the interquartile mean (IQM): the mean of the middle 50% of `scores`."""
    return np.asarray(stats.trim_mean(scores, 0.25, axis=axis))


def estimate_iqm(scores: Floats) -> Estimate:
    """Estimate the IQM, with an expanded percentile bootstrap interval.

    Percentile intervals are too narrow for small samples, so Student's t widens the level.

    :param scores: [seed], or [task, seed] for a bootstrap that is stratified by task
    """
    iqm, n_seeds = float(compute_iqm(scores.ravel())), scores.shape[-1]
    if n_seeds < MIN_SEEDS:
        return Estimate(iqm)
    quantile = math.sqrt(n_seeds / (n_seeds - 1)) * stats.t.ppf(ALPHA / 2, n_seeds - 1)
    lower_bound, upper_bound = stats.bootstrap(
        tuple(np.sort(np.atleast_2d(scores))),
        lambda *tasks, axis: compute_iqm(np.concatenate(tasks, axis), axis),
        n_resamples=N_RESAMPLES,
        batch=250,
        confidence_level=1 - 2 * float(stats.norm.cdf(quantile)),
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return Estimate(iqm, (float(lower_bound), float(upper_bound)))


def estimate_proportion(success_count: int, n_seeds: int) -> Estimate:
    """Estimate `success_count / n_seeds`, with a Clopper-Pearson interval."""
    if n_seeds < MIN_SEEDS:
        return Estimate(success_count / n_seeds)
    lower_bound, upper_bound = stats.binomtest(success_count, n_seeds).proportion_ci(1 - ALPHA)
    return Estimate(success_count / n_seeds, (float(lower_bound), float(upper_bound)))


def estimate_median(costs: Floats) -> Estimate:
    """Estimate the median, with an order-statistic interval. `costs` may contain infinity."""
    if len(costs) < MIN_SEEDS:
        return Estimate(float(np.median(costs)))
    bounds = np.array(stats.quantile_test(costs).confidence_interval(1 - ALPHA))
    return Estimate(float(np.median(costs)), (float(bounds[0]), float(bounds[1])))


def run_mann_whitney_test(first_scores: Floats, second_scores: Floats) -> PairwiseTest:
    """Compare two [seed] arrays. The effect is the probability of improvement minus 0.5."""
    result = stats.mannwhitneyu(first_scores, second_scores)
    probability = float(result.statistic) / (len(first_scores) * len(second_scores))
    return PairwiseTest(probability - 0.5, float(result.pvalue))


def run_permutation_test(first_scores: Floats, second_scores: Floats) -> PairwiseTest:
    """Permute two [task, seed] arrays within each task. The effect is the difference of IQMs."""
    n_seeds = min(first_scores.shape[1], second_scores.shape[1])
    result = stats.permutation_test(
        (first_scores[:, :n_seeds].ravel(), second_scores[:, :n_seeds].ravel()),
        lambda x, y, axis: np.round(compute_iqm(x, axis) - compute_iqm(y, axis), 3),
        permutation_type="samples",
        n_resamples=N_PERMUTATIONS,
        batch=1000,
        rng=np.random.default_rng(0),
    )
    return PairwiseTest(float(result.statistic), float(result.pvalue))


def compare_pairs(scores: Mapping[str, Floats]) -> dict[tuple[str, str], PairwiseTest]:
    """Test each pair of [seed] or [task, seed] arrays, with Holm's correction, in both orders."""
    uncorrected_tests = []
    for first_name, second_name in combinations(scores, 2):
        run_test = run_mann_whitney_test if scores[first_name].ndim == 1 else run_permutation_test
        effect_size, p_value = run_test(scores[first_name], scores[second_name])
        n_seeds = min(scores[first_name].shape[-1], scores[second_name].shape[-1])
        is_testable = n_seeds >= MIN_SEEDS and not math.isnan(p_value)
        uncorrected_tests.append(
            (p_value if is_testable else 1.0, effect_size, first_name, second_name)
        )
    corrected_tests, corrected_p_value = {}, 0.0
    for index, (p_value, effect_size, first_name, second_name) in enumerate(
        sorted(uncorrected_tests)
    ):
        corrected_p_value = min(
            1.0, max(corrected_p_value, p_value * (len(uncorrected_tests) - index))
        )
        corrected_tests[first_name, second_name] = PairwiseTest(effect_size, corrected_p_value)
        corrected_tests[second_name, first_name] = PairwiseTest(-effect_size, corrected_p_value)
    return corrected_tests


def compute_ranks(scores: Mapping[str, Floats]) -> dict[str, int]:
    """Return 1 + the number of significantly better algorithms, if two or more have MIN_SEEDS."""
    tests = compare_pairs(scores)
    outranked_names = [
        name for (name, _), test in tests.items() if test.is_significant and test.effect < 0
    ]
    names = [name for name in scores if scores[name].shape[-1] >= MIN_SEEDS]
    return {name: 1 + outranked_names.count(name) for name in names} if len(names) > 1 else {}


def compute_required_seeds(n_algorithms: int) -> int:
    """Return the sample size that detects EFFECT_SIZE with POWER, by Noether's formula."""
    z_score = stats.norm.isf(ALPHA / 2 / math.comb(n_algorithms, 2)) + stats.norm.ppf(POWER)
    return math.ceil(z_score**2 / (6 * (EFFECT_SIZE - 0.5) ** 2))
