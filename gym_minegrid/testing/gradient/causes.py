"""Compares an estimator with known mistakes and variants on identical sampled batches."""

from collections.abc import Iterator
from copy import deepcopy
from functools import cached_property
from itertools import product

import numpy as np

from gym_minegrid.mdp.model import Floats
from gym_minegrid.testing.gradient.expectations import TabularCritic
from gym_minegrid.testing.gradient.experiment import GradientExperiment
from gym_minegrid.testing.gradient.sampling import SampledSteps

BATCH_COUNT = 30
DIRECTION_TOLERANCE = 1e-4  # allows for float32, and for an ε added to a standard deviation
MAX_RESIDUAL = 0.5  # maximum fraction of unexplained variance to confirm a variant
MAX_RESIDUAL_RATIO = 0.5  # upper bound on GAE's residual divided by REINFORCE's residual


class BatchComparison:
    """The estimator's output on a few batches, which are sampled on first use."""

    def __init__(self, experiment: GradientExperiment, rng: np.random.Generator) -> None:
        self._experiment, self._rng, self._gamma = experiment, rng, experiment.task.gamma

    @cached_property
    def _steps(self) -> SampledSteps:
        return self._experiment.sample_batches(BATCH_COUNT, self._rng)

    @cached_property
    def _estimates(self) -> Floats:
        return self._experiment.run_estimator(deepcopy(self._steps))

    def find_causes(self, is_biased: bool) -> list[str]:
        """Return the names of the mistakes that reproduce the estimator; several may coincide.

        :param is_biased: whether its mean differs from the gradient by more than a scale or γ^t
        """
        gamma, gae_lambda = self._gamma, self._experiment.gae_lambda
        if not (is_biased or gae_lambda):
            return []
        correct_weights = [self._steps.sum_discounted(self._steps.rewards, gamma)]
        candidate_mistakes = list(self._iter_mistakes()) if is_biased else []
        if gae_lambda:
            correct_weights += self._iter_gae_weights(gamma * gae_lambda)
            # With an exact critic, a decay of λ instead of γλ leaves the expected
            # gradient unchanged.
            wrong_decay_weights = self._iter_gae_weights(gae_lambda)
            candidate_mistakes += [
                ("decay_without_gamma", weights) for weights in wrong_decay_weights
            ]
        # Report no cause if `correct_weights` also match, which is possible for one-step episodes.
        if any(map(self._matches_direction, correct_weights)):
            return []
        mistake_names = [
            name for name, weights in candidate_mistakes if self._matches_direction(weights)
        ]
        if is_biased:
            mistake_names += self._iter_group_mistakes()
        return list(dict.fromkeys(mistake_names))

    def confirms_variant(self, gae: tuple[TabularCritic, float] | None, per_step: bool) -> bool:
        """Whether a variant predicts single batches better than REINFORCE with baselines.

        Many variants are tried, so a mean may match one by coincidence.

        :param gae: the variant's critic and λ, if it has a critic
        :param per_step: whether it divides by the batch's step count
        """
        experiment, steps, features = self._experiment, self._steps, self._reference_estimates
        if gae is not None:
            critic, gae_lambda = gae
            observation_action_pairs = steps.observations, steps.actions
            ratios = (
                experiment.policy[observation_action_pairs]
                / experiment.sampling_policy[observation_action_pairs]
            )
            td_errors = self._compute_td_errors(critic)
            advantages = steps.sum_discounted(td_errors, self._gamma * gae_lambda)
            features = [*features, *self._iter_estimates(ratios * advantages)]
        if per_step:
            features = [
                feature / experiment.count_batch_steps(steps)[:, None] for feature in features
            ]
        # GAE's additional features always reduce the residual.
        residual_ratio = MAX_RESIDUAL_RATIO if gae else 1
        max_residual = residual_ratio * self._compute_residual(self._reference_estimates)
        return self._compute_residual(features) <= min(max_residual + 1e-9, MAX_RESIDUAL)

    @cached_property
    def _reference_estimates(self) -> list[Floats]:
        estimates, _ = self._experiment.run_references(self._steps)
        return list(self._experiment.to_entries(estimates).swapaxes(0, 1))

    def _compute_residual(self, features: list[Floats]) -> float:
        """Return the fraction of the estimates' variance that regression on `features` leaves."""
        target, *columns = (
            (feature - feature.mean(0)).ravel() for feature in [self._estimates, *features]
        )
        design_matrix = np.column_stack(columns)
        residuals = target - design_matrix @ np.linalg.lstsq(design_matrix, target)[0]
        return float(residuals @ residuals / (target @ target))

    def _iter_group_mistakes(self) -> Iterator[str]:
        """Test for GRPO's normalisations. A division by the group's std changes no direction."""
        experiment, steps = self._experiment, self._steps
        lengths = steps.lengths.repeat(steps.lengths)
        step_counts = experiment.count_batch_steps(steps)[:, None]
        for decay, length_power in product({self._gamma, 1}, [0, 1]):
            returns = steps.sum_discounted(steps.rewards, decay)[steps.offsets[:-1]]
            group_returns = returns.reshape(-1, experiment.batch_size)
            centred_returns = group_returns - group_returns.mean(axis=1, keepdims=True)
            weights = centred_returns.repeat(steps.lengths) / lengths**length_power
            if not self._matches_direction(weights):
                continue
            if length_power:
                yield "length_normalisation"
            stds = group_returns.std(axis=1, keepdims=True) + 1e-8
            unscaled_residual, standardised_residual = (
                min(
                    self._compute_residual([estimates / scales / divisor])
                    for estimates, divisor in product(
                        self._iter_estimates(weights), [1, step_counts]
                    )
                )
                for scales in (1, stds)
            )
            if standardised_residual < 0.1 * unscaled_residual - 1e-9:
                yield "group_standardisation"

    def _iter_estimates(self, weights: Floats) -> Iterator[Floats]:
        """Yield the [batch, entry] estimates for [step] `weights`, without γ^t and with it."""
        for discount_weights in (1, self._gamma**self._steps.times):
            scores = self._experiment.sum_scores(self._steps, discount_weights * weights)
            yield self._experiment.to_entries(scores)

    def _matches_direction(self, weights: Floats) -> bool:
        """Only directions are compared, so a sum, a mean or a scale per batch has no effect."""
        normalised_estimates = _normalise_rows(self._estimates)
        return bool(normalised_estimates.any()) and any(
            abs(_normalise_rows(expected) - normalised_estimates).max() < DIRECTION_TOLERANCE
            for expected in self._iter_estimates(weights)
        )

    def _iter_mistakes(self) -> Iterator[tuple[str, Floats]]:
        """Yield each mistake's name and the [step] weights that it gives ∇log π."""
        steps = self._steps
        returns = steps.sum_discounted(steps.rewards, self._gamma)
        lengths = steps.lengths.repeat(steps.lengths)
        mean_returns = steps.sum_per_episode(returns) / lengths

        yield "negated_gradient", -returns
        yield "undiscounted_returns", steps.sum_discounted(steps.rewards, 1)
        yield "reward_as_return", steps.rewards
        yield "reversed_returns", returns[np.arange(len(returns)) + lengths - 1 - 2 * steps.times]
        yield "length_normalisation", returns / lengths
        yield "log_probs_averaged", mean_returns
        yield "log_probs_averaged", steps.sum_per_episode(returns * (steps.times == 0)) / lengths
        for ddof in (0, 1):
            squared_deviation_sums = steps.sum_per_episode((returns - mean_returns) ** 2)
            std = np.sqrt(squared_deviation_sums / np.maximum(lengths - ddof, 1))
            yield "episode_standardisation", (returns - mean_returns) / (std + 1e-8)
        step_counts = self._experiment.count_batch_steps(steps)
        batch_means = np.add.reduceat(returns, step_counts.cumsum() - step_counts) / step_counts
        yield "batch_mean_baseline", returns - batch_means.repeat(step_counts)

    def _compute_td_errors(self, critic: TabularCritic) -> Floats:
        steps = self._steps
        is_terminal = steps.terminated if critic.bootstraps_truncation else steps.dones
        next_values = critic.values[steps.next_observations] * ~is_terminal
        return steps.rewards + self._gamma * next_values - critic.values[steps.observations]

    def _iter_gae_weights(self, decay: float) -> Iterator[Floats]:
        """Yield GAE with this `decay`, for each critic that the estimator may be using."""
        experiment, steps = self._experiment, self._steps
        for critic in experiment.candidate_critics:
            yield steps.sum_discounted(self._compute_td_errors(critic), decay)
        if experiment.critic is None:
            episodes = np.split(steps.states, steps.offsets[1:-1])
            values = np.concatenate([*map(experiment.expectations.get_state_values, episodes)])
            next_values = np.roll(values, -1) * ~steps.dones
            yield steps.sum_discounted(steps.rewards + self._gamma * next_values - values, decay)


def _normalise_rows(estimates: Floats) -> Floats:
    """Scale each row to norm 1, or to 0 if it is only rounding error."""
    norms = np.linalg.norm(estimates, axis=1, keepdims=True)
    return np.asarray(estimates / np.where(norms > 1e-6 * norms.max(), norms, np.inf))
