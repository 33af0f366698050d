"""Runs the user's estimator, and reference estimators with known means, on the same batches."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from typing import Any

import numpy as np

from gym_minegrid.env_model import UnsolvableError
from gym_minegrid.exact.evaluation import Evaluation
from gym_minegrid.exact.task import Task
from gym_minegrid.mdp.model import Floats
from gym_minegrid.testing.gradient.expectations import Expectations, TabularCritic
from gym_minegrid.testing.gradient.sampling import Episode, SampledSteps, sample_episodes

Estimator = Callable[[list[Episode], Floats], Any]

MAX_CHUNK_STEPS = 200_000
MAX_CHUNK_ENTRIES = 400_000
BASELINE_REFERENCE_COUNT = 6


def to_numpy(array: Any) -> Any:
    """Convert a torch tensor, a JAX array or a list."""
    return np.asarray(array.detach().cpu() if hasattr(array, "detach") else array)


def flatten_parameters(parameters: Any, leading_shape: tuple[int, ...] = ()) -> Any:
    """[*leading_shape, parameter] from an array, or from a list or dict of arrays."""
    if isinstance(parameters, Mapping):
        parameters = list(parameters.values())
    arrays = [*map(to_numpy, parameters if isinstance(parameters, list | tuple) else [parameters])]
    if any(array.shape[: len(leading_shape)] != leading_shape for array in arrays):
        raise ValueError(
            f"the jacobian must have shape [observation, action, ...] = {leading_shape} followed "
            f"by the parameter's shape, not {[array.shape for array in arrays]}"
        )
    return np.concatenate([array.reshape(*leading_shape, -1) for array in arrays], axis=-1)


@dataclass(frozen=True)
class GradientExperiment:
    """The inputs of a check. A gradient's *entries* are the flattened logits or the parameters."""

    task: Task
    estimator: Estimator
    evaluation: Evaluation
    policy: Floats
    behaviour: Floats | None
    jacobian: Floats | None  # [logit, parameter]
    critic: Floats | None
    gae_lambda: float | None
    batch_size: int

    @property
    def sampling_policy(self) -> Floats:
        return self.policy if self.behaviour is None else self.behaviour

    @property
    def gradient_shape(self) -> tuple[int, ...]:
        return self.policy.shape if self.jacobian is None else self.jacobian.shape[1:]

    @cached_property
    def sampling_evaluation(self) -> Evaluation:
        return Evaluation(self.task, self.sampling_policy)

    @cached_property
    def expectations(self) -> Expectations:
        return Expectations(self.task, self.policy, self.sampling_policy)

    @cached_property
    def candidate_critics(self) -> list[TabularCritic]:
        """The declared critic, or else those that a user can get from `evaluate`."""
        value_tables = [self.sampling_evaluation.values if self.critic is None else self.critic]
        if self.critic is None:
            with suppress(UnsolvableError):  # infinite-horizon values may not exist
                infinite_horizon_task = self.task._replace(horizon=None)
                value_tables.append(Evaluation(infinite_horizon_task, self.sampling_policy).values)
        finite_tables = [values for values in value_tables if np.isfinite(values).all()]
        return [
            TabularCritic(values, bootstraps_truncation)
            for values in finite_tables
            for bootstraps_truncation in (True, False)
        ]

    def to_entries(self, logit_gradient: Floats) -> Floats:
        """[..., entry] from [..., observation, action]."""
        flat_gradient = logit_gradient.reshape(*logit_gradient.shape[:-2], -1)
        return flat_gradient if self.jacobian is None else flat_gradient @ self.jacobian

    def sample_batches(self, batch_count: int, rng: np.random.Generator) -> SampledSteps:
        return sample_episodes(self.task, self.sampling_policy, batch_count * self.batch_size, rng)

    def iter_chunks(self, batch_count: int, rng: np.random.Generator) -> Iterator[SampledSteps]:
        """Sample `batch_count` batches in chunks of bounded memory."""
        steps_per_batch = self.sampling_evaluation.length * self.batch_size
        entry_count = max(self.policy.size, *self.gradient_shape)
        batches_per_chunk = (
            int(min(MAX_CHUNK_STEPS / steps_per_batch, MAX_CHUNK_ENTRIES / entry_count)) or 1
        )
        for start_index in range(0, batch_count, batches_per_chunk):
            yield self.sample_batches(min(batches_per_chunk, batch_count - start_index), rng)

    def count_batch_steps(self, steps: SampledSteps) -> Any:
        return np.diff(steps.offsets[:: self.batch_size])

    def run_estimator(self, steps: SampledSteps) -> Floats:
        """[batch, entry]. The estimator may modify the arrays of `steps`."""
        estimates, shape = [], self.gradient_shape
        convert_estimate = to_numpy if self.jacobian is None else flatten_parameters
        episodes = steps.iter_episodes(self.expectations.get_state_values)
        for batch in batched(episodes, self.batch_size, strict=True):
            estimate = convert_estimate(self.estimator(list(batch), self.policy.copy()))
            if estimate.shape != shape or estimate.dtype.kind not in "fiu":
                axis_names = "[observation, action]" if self.jacobian is None else "[parameter]"
                raise ValueError(
                    f"the estimator must return numbers of shape {axis_names} = {shape}, "
                    f"not {estimate.dtype} of shape {estimate.shape}"
                )
            estimates.append(estimate.astype(np.float64).ravel())
        return np.array(estimates)

    def sum_scores(self, steps: SampledSteps, weights: Floats) -> Floats:
        """[batch, observation, action]: the mean over episodes of Σ_t weights[t]·∇log π."""
        batch_count = len(steps.lengths) // self.batch_size
        observation_count, action_count = self.policy.shape
        batch_indices = np.arange(batch_count).repeat(self.count_batch_steps(steps))
        row_indices = batch_indices * observation_count + steps.observations
        weights = weights / self.batch_size
        # ∇log π is onehot(action) - π. Use flat indices, since NumPy is slow on a
        # short trailing axis.
        indices = row_indices * action_count + steps.actions
        action_weight_sums = np.bincount(indices, weights, batch_count * self.policy.size)
        row_sums = np.bincount(row_indices, weights, batch_count * observation_count)
        expected_weight_sums = (
            row_sums.repeat(action_count).reshape(batch_count, -1) * self.policy.ravel()
        )
        return np.asarray(action_weight_sums - expected_weight_sums.ravel()).reshape(
            batch_count, *self.policy.shape
        )

    def run_references(self, steps: SampledSteps) -> tuple[Floats, Floats]:
        """Return estimates [batch, reference, observation, action] and their exact means.

        The last `BASELINE_REFERENCE_COUNT` references are baseline terms, with mean 0.
        """
        gamma, evaluation = self.task.gamma, self.evaluation
        discounts, returns = gamma**steps.times, steps.sum_discounted(steps.rewards, gamma)
        observation_action_pairs = steps.observations, steps.actions
        prefix_ratios = steps.accumulate_product(
            self.policy[observation_action_pairs] / self.sampling_policy[observation_action_pairs]
        )
        episode_ratios = steps.sum_per_episode(prefix_ratios * steps.dones)
        weighted_returns = steps.sum_discounted(prefix_ratios * steps.rewards, gamma)
        episode_returns = returns[steps.offsets[:-1]].reshape(-1, self.batch_size)
        other_returns = episode_returns.sum(axis=1, keepdims=True) - episode_returns
        references = [
            (discounts * weighted_returns, evaluation.gradient),
            (episode_ratios * episode_returns.repeat(steps.lengths), evaluation.gradient),
            (weighted_returns, evaluation.gradient_without_gamma_t),
        ]
        if self.behaviour is not None:
            references.append((episode_ratios * discounts * returns, evaluation.gradient))
            references.append((episode_ratios * returns, evaluation.gradient_without_gamma_t))
        baselines = 1, evaluation.values[steps.observations], other_returns.repeat(steps.lengths)
        references += [
            (prefix_ratios * baseline * discount_weights, np.zeros_like(self.policy))
            for discount_weights in (1, discounts)
            for baseline in baselines
        ]
        estimates = np.stack([self.sum_scores(steps, weights) for weights, _ in references], axis=1)
        return estimates, np.array([mean for _, mean in references])
