"""Coverage, error rates and power, by simulation and against hand-computed values."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from minegrid_benchmarks.analysis import statistics
from minegrid_benchmarks.analysis.statistics import MIN_SEEDS


def make_clustered_sampler(weights):
    return lambda rng, size: rng.choice([-63, 83, 94], size, p=weights) + rng.normal(0, 0.1, size)


SAMPLERS = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed": lambda rng, size: rng.exponential(size=size),
    "clustered": make_clustered_sampler([0.3, 0.3, 0.4]),
    "mostly optimal": make_clustered_sampler([0.1, 0.2, 0.7]),
}


def sample_tasks(rng, n_seeds):
    """Return [task, seed] for an easy, a hard, a bimodal and a unimodal task."""
    easy_scores, hard_scores = rng.uniform(0.9, 1, n_seeds), rng.uniform(0, 0.2, n_seeds)
    bimodal_scores = rng.choice([0.2, 0.9], n_seeds) + rng.normal(0, 0.02, n_seeds)
    return np.array([easy_scores, hard_scores, bimodal_scores, rng.beta(2, 2, n_seeds)])


def measure_coverage(estimator, sampler, true_value, n_seeds, n_samples):
    rng = np.random.default_rng(0)
    intervals = (estimator(sampler(rng, n_seeds)).interval for _ in range(n_samples))
    return np.mean(
        [lower_bound <= true_value <= upper_bound for lower_bound, upper_bound in intervals]
    )


def compute_population_iqm(sampler):
    scores = np.sort(sampler(np.random.default_rng(1), 200_000), axis=None)
    return scores[len(scores) // 4 : -len(scores) // 4].mean()


def test_iqm_drops_the_outer_quartiles():
    assert statistics.compute_iqm(np.array([-900, 0, 1, 2, 3, 6, 7, 900])) == 3


@pytest.mark.parametrize("sampler", [*SAMPLERS.values(), sample_tasks], ids=[*SAMPLERS, "tasks"])
def test_iqm_interval_coverage(sampler):
    true_iqm = compute_population_iqm(sampler)
    coverage = measure_coverage(statistics.estimate_iqm, sampler, true_iqm, MIN_SEEDS, 100)
    assert coverage >= 0.90  # nominal 95% coverage minus two standard errors


def test_iqm_interval_approaches_the_asymptotic_width():
    lower_bound, upper_bound = statistics.estimate_iqm(
        stats.norm.ppf(np.arange(0.5, 400) / 400)
    ).interval
    # The asymptotic variance of a standard normal sample's IQM is 1.195 / n.
    assert upper_bound - lower_bound == pytest.approx(2 * 1.96 * math.sqrt(1.195 / 400), rel=0.1)


def test_stratified_interval_ignores_differences_between_tasks():
    constant_scores = np.arange(4.0)[:, None].repeat(10, axis=1)
    assert statistics.estimate_iqm(constant_scores) == (1.5, (1.5, 1.5))


@pytest.mark.parametrize("n_seeds", [MIN_SEEDS, 30])
def test_proportion_interval_coverage(n_seeds):
    success_counts = range(n_seeds + 1)
    intervals = [
        statistics.estimate_proportion(success_count, n_seeds).interval
        for success_count in success_counts
    ]
    for proportion in np.linspace(0.01, 0.99, 50):
        is_covered = [
            lower_bound <= proportion <= upper_bound for lower_bound, upper_bound in intervals
        ]
        assert np.dot(stats.binom.pmf(success_counts, n_seeds, proportion), is_covered) >= 0.95


def test_median_interval_coverage_with_censored_costs():
    def sample_costs(rng, size):
        costs = rng.exponential(size=size)
        return np.where(costs > 1, np.inf, costs)

    assert measure_coverage(statistics.estimate_median, sample_costs, math.log(2), 10, 300) >= 0.95
    assert statistics.estimate_median(np.array([1, np.inf, np.inf])).value == np.inf


def test_small_samples_have_no_interval_and_no_significance():
    scores = np.arange(MIN_SEEDS - 1.0)
    assert statistics.estimate_iqm(scores).interval is None
    assert statistics.estimate_median(scores).interval is None
    assert statistics.estimate_proportion(1, len(scores)).interval is None
    tests = statistics.compare_pairs({"a": scores + 100, "b": scores})
    assert not tests["a", "b"].is_significant


score_lists = st.lists(st.sampled_from([-math.inf, -63.0, 83.0, 94.0]), min_size=1, max_size=12)


@given(score_lists, score_lists)
def test_probability_of_improvement_matches_enumeration(first_scores, second_scores):
    pairwise_outcomes = [(x > y) + (x == y) / 2 for x in first_scores for y in second_scores]
    tests = statistics.compare_pairs({"a": np.array(first_scores), "b": np.array(second_scores)})
    assert tests["a", "b"].effect + 0.5 == pytest.approx(np.mean(pairwise_outcomes))
    assert 0 <= tests["a", "b"].p_value <= 1


@pytest.mark.parametrize("distribution", ["normal", "clustered"])
def test_familywise_error_rate_of_ranks(distribution):
    """Holm's thresholds relax after each rejection, so a far worse algorithm is the worst case."""
    rng, sampler, false_positives = np.random.default_rng(0), SAMPLERS[distribution], []
    for _ in range(200):
        scores = {name: sampler(rng, 10) - 999 * (name == "d") for name in "abcd"}
        ranks = statistics.compute_ranks(scores)
        assert ranks.pop("d") == 4
        false_positives.append(set(ranks.values()) != {1})
    assert np.mean(false_positives) <= 0.06


def test_permutation_test_error_rate_and_direction(monkeypatch):
    monkeypatch.setattr(statistics, "N_PERMUTATIONS", 299)
    rng = np.random.default_rng(0)

    def get_ranks(shift):
        scores = {"a": sample_tasks(rng, 8) + shift, "b": sample_tasks(rng, 8)}
        ranks = statistics.compute_ranks(scores)
        return ranks["a"], ranks["b"]

    # The bound 0.07 is the 5% significance level plus two standard errors.
    assert np.mean([get_ranks(0) != (1, 1) for _ in range(500)]) <= 0.07
    assert [get_ranks(0.5), get_ranks(-0.5)] == [(1, 2), (2, 1)]


def test_holm_correction_matches_hand_computation():
    scores = {"a": np.arange(8.0), "b": np.arange(8.0) + 3.5, "c": np.arange(8.0) + 100.25}
    tests = statistics.compare_pairs(scores)
    min_p_value = 2 / math.comb(16, 8)
    assert tests["c", "a"].p_value == tests["b", "c"].p_value == pytest.approx(3 * min_p_value)
    assert tests["a", "b"].p_value == pytest.approx(stats.mannwhitneyu(scores["a"], scores["b"])[1])


def test_required_seeds_give_the_stated_power():
    rng, shape = np.random.default_rng(0), (statistics.compute_required_seeds(5), 1000)
    shift = math.sqrt(2) * stats.norm.ppf(statistics.EFFECT_SIZE)
    tests = stats.mannwhitneyu(rng.normal(shift, 1, shape), rng.normal(0, 1, shape))
    assert 0.78 <= np.mean(tests.pvalue * 10 < 0.05) <= 0.92
