"""`check_gradient`: compare a policy-gradient estimator's mean with the exact gradient."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from gym_minegrid.env import FiniteMDPEnv
from gym_minegrid.exact.evaluation import Evaluation, evaluate_task
from gym_minegrid.exact.policies import validate_policy
from gym_minegrid.exact.solution import Solution
from gym_minegrid.exact.task import read_task
from gym_minegrid.mdp.model import DEFAULT_TRUNCATION, Floats
from gym_minegrid.testing.gradient.causes import BatchComparison
from gym_minegrid.testing.gradient.experiment import (
    Estimator,
    GradientExperiment,
    flatten_parameters,
    to_numpy,
)
from gym_minegrid.testing.gradient.hypotheses import GradientVerdict, select_verdict
from gym_minegrid.testing.gradient.measurement import measure_estimator
from gym_minegrid.testing.mistakes import MISTAKES
from gym_minegrid.testing.result import CheckResult, Fault
from gym_minegrid.validation import validate_float, validate_int

MIN_BATCHES = 100
MAX_SAMPLED_STEPS = 10**9
MAX_STEPS_PER_BATCH = 10**6
SELF_EXPLANATORY_VERDICTS = "unbiased", "rescaled", "no gamma^t", "not finite"
FAULT_VERDICTS = "wrong decay", "biased", "not finite"


class GradientCheck(CheckResult):
    """The `CheckResult` of `check_gradient`, with its measurements. Print it for a summary.

    Only the verdict "unbiased" passes. The outcome is "fault" for "wrong decay", "biased" and
    "not finite", and otherwise "inconclusive": to accept a variant, assert on `verdict`.

    Arrays are [observation, action], or [parameter] if a jacobian was given.

    :param verdict: what the estimator's mean is. Correct code gets "unbiased", "rescaled",
        "no gamma^t", "per step", "bootstrapped" or "surrogate". The others are "wrong decay",
        "biased", "not finite" and "inconclusive"
    :param scale: the estimator's magnitude relative to the gradient that the verdict names
    :param variance: the variance of one batch's estimate, summed over its entries
    :param mean: the estimator's measured mean
    :param exact: the exact gradient
    :param tolerance: for each entry, the largest bias that sampling noise explains
    :param summary: the text that is printed
    :param causes: the known mistakes that each reproduce the estimator
    :param faults: a `Fault` for each cause, or one for the verdict if no cause is known
    """

    def __init__(
        self,
        verdict: GradientVerdict,
        scale: float,
        variance: float,
        mean: Floats,
        exact: Floats,
        tolerance: Floats,
        summary: str,
        causes: tuple[str, ...] = (),
        faults: Sequence[Fault] = (),
    ) -> None:
        headline = summary.partition("\n")[0]
        super().__init__(
            faults,
            advice="" if faults or verdict == "unbiased" else headline,
            note=headline,
            examined=["the estimator's mean, for one policy on one env"],
            not_examined=["a bias smaller than `tolerance`"],
        )
        self._verdict, self._causes, self.summary = verdict, causes, summary
        self.scale, self.variance = scale, variance
        self.mean, self.exact, self.tolerance = mean, exact, tolerance

    @property
    def verdict(self) -> GradientVerdict:
        """What the estimator's mean is."""
        self.overlooked = False
        return self._verdict

    @property
    def causes(self) -> tuple[str, ...]:
        """The kind of each known mistake that reproduces the estimator."""
        self.overlooked &= not self._causes
        return self._causes

    @property
    def bias(self) -> Floats:
        """`mean` minus `exact`."""
        return self.mean - self.exact

    def __str__(self) -> str:
        return self.summary


def check_gradient(
    env: gym.Env[Any, Any],
    estimator: Estimator,
    policy: ArrayLike | None = None,
    gamma: float | None = None,
    *,
    batch_size: int = 8,
    batches: int = 4000,
    alpha: float = 0.01,
    seed: int | None = 0,
    critic: ArrayLike | None = None,
    gae_lambda: float | None = None,
    behaviour: ArrayLike | None = None,
    jacobian: Any = None,
) -> GradientCheck:
    """Test whether `estimator(episodes, policy)` averages to the exact policy gradient.

    :param env: a `gym_minegrid` env, or any with toy-text tables; `max_episode_steps` is the
        horizon. A `FiniteMDP-v0` with none is truncated at 200 steps if it may never terminate
    :param estimator: receives a list of `batch_size` new episodes, each an `Episode`, and returns
        its estimate of ∂J/∂logits as an array [observation, action]
    :param policy: [observation, action] of probabilities. By default it is half optimal and half
        arbitrary, which makes the gradient large and breaks symmetries that could mask a fault
    :param gamma: the discount; by default the one that the env declares, or else 1
    :param batch_size: the episodes in one estimate
    :param batches: about how many estimates to average, from 100; more reduce the tolerance
    :param alpha: the maximum probability that a correct estimator is reported as wrong
    :param seed: the seed for sampling episodes; None samples different episodes on each call
    :param critic: [observation], the values that the estimator bootstraps from, if not exact ones
    :param gae_lambda: the λ that it should use; by default any λ is accepted
    :param behaviour: [observation, action], another policy, to sample the episodes from
    :param jacobian: ∂logits/∂parameters of a network whose probabilities are `policy`, as an array
        [observation, action, ...] or a list or dict of them. The estimator then returns
        ∂J/∂parameters, in the same order
    :return: a `GradientCheck`, with the verdict and its measurements
    """
    if not callable(estimator):
        raise TypeError(f"estimator must be a function of (episodes, policy), not {estimator!r}")
    batch_size = validate_int("batch_size", batch_size, 1, MAX_STEPS_PER_BATCH)
    batches = validate_int("batches", batches, MIN_BATCHES)
    alpha = validate_float("alpha", alpha, 1e-12, 0.5)
    rng = np.random.default_rng(None if seed is None else validate_int("seed", seed))
    task, notes = read_task(env, gamma), []
    masks = task.problem.observation_masks
    if isinstance(env.unwrapped, FiniteMDPEnv) and task.horizon is None:
        uniform_policy = masks / masks.sum(axis=1, keepdims=True)
        if Evaluation(task, uniform_policy).length == np.inf:
            task = task._replace(horizon=DEFAULT_TRUNCATION)
            notes.append(
                f"The MDP has no step limit, so episodes were truncated at {task.horizon}."
            )
    if policy is None:
        if jacobian is not None:
            raise ValueError("a jacobian needs `policy`: the same network's probabilities")
        optimal_policy = Solution(task).policy
        random_weights = np.random.default_rng(0).uniform(1, 2, optimal_policy.shape) * masks
        policy = (optimal_policy + random_weights / random_weights.sum(axis=1, keepdims=True)) / 2
    evaluation, policy = evaluate_task(task, policy), validate_policy(policy)
    experiment = GradientExperiment(
        task,
        estimator,
        evaluation,
        policy,
        behaviour=None if behaviour is None else _validate_behaviour(behaviour, policy),
        jacobian=None if jacobian is None else _validate_jacobian(jacobian, policy),
        critic=None if critic is None else _validate_critic(critic, policy),
        gae_lambda=None if gae_lambda is None else validate_float("gae_lambda", gae_lambda, 0, 1),
        batch_size=batch_size,
    )
    mean_episode_length = experiment.sampling_evaluation.length
    if not mean_episode_length * batch_size <= min(
        MAX_STEPS_PER_BATCH, MAX_SAMPLED_STEPS / batches
    ):
        raise ValueError(
            f"episodes last {mean_episode_length:.3g} steps on average, too many for "
            f"batches={batches:,} and batch_size={batch_size:,}; "
            f"the limits are {MAX_STEPS_PER_BATCH:,} steps per batch "
            f"and {MAX_SAMPLED_STEPS:,} in total"
        )
    with np.errstate(invalid="ignore", over="ignore"):
        return _run_experiment(experiment, batches, alpha, rng, notes)


def _run_experiment(
    experiment: GradientExperiment,
    batch_count: int,
    alpha: float,
    rng: np.random.Generator,
    notes: list[str],
) -> GradientCheck:
    measurement, length_scaled_measurement = measure_estimator(experiment, batch_count, alpha, rng)
    comparison = BatchComparison(experiment, rng)
    verdict, scale, description = select_verdict(
        experiment, measurement, length_scaled_measurement, comparison
    )
    mean, tolerance = measurement.mean, measurement.get_tolerance(1)
    exact_gradient = experiment.to_entries(experiment.evaluation.gradient)
    normalised_errors = abs(mean - exact_gradient) / tolerance
    is_biased = verdict not in SELF_EXPLANATORY_VERDICTS and bool(normalised_errors.max() > 1)
    mistake_names = comparison.find_causes(is_biased)
    # An exact per-batch match takes precedence over an approximate match of the mean gradient.
    if "decay_without_gamma" in mistake_names:
        verdict, description = "wrong decay", f"it is not GAE with λ = {experiment.gae_lambda:g}"
    elif verdict != "biased" and set(mistake_names) - {"batch_mean_baseline"}:
        verdict, description = "biased", "its mean is not the exact gradient"

    max_error_index, causes = (
        int(normalised_errors.argmax()),
        [MISTAKES[name] for name in mistake_names],
    )
    entry_label = f"parameter {max_error_index}"
    if experiment.jacobian is None:
        entry_label = "observation {}, action {}".format(
            *divmod(max_error_index, experiment.policy.shape[1])
        )
    summary_lines = [
        f"{verdict}: {description}.",
        *(f"Cause: {cause.summary}." for cause in causes),
        f"Worst entry: {entry_label} averages {mean[max_error_index]:.4g} ± "
        f"{tolerance[max_error_index]:.2g}; "
        f"the exact gradient is {exact_gradient[max_error_index]:.4g}.",
        f"Variance {measurement.variance:.4g} for a batch of {experiment.batch_size:,}, over "
        f"{batch_count:,} batches. False-alarm rate at most {alpha:g}.",
        *notes,
    ]
    unknown_mistake = MISTAKES["unknown_gradient"]._replace(kind=verdict, summary=description)
    fault_fields = {
        "expected": float(exact_gradient[max_error_index]),
        "measured": float(mean[max_error_index]),
    }
    faults = [
        cause.to_fault(f"the mean at {entry_label}.", **fault_fields)
        for cause in causes or [unknown_mistake]
    ]
    shape = experiment.gradient_shape
    return GradientCheck(
        verdict,
        scale,
        measurement.variance,
        mean.reshape(shape),
        exact_gradient.reshape(shape),
        tolerance.reshape(shape),
        summary="\n".join(summary_lines),
        causes=tuple(cause.kind for cause in causes),
        faults=faults if verdict in FAULT_VERDICTS else (),
    )


def _validate_behaviour(behaviour: ArrayLike, policy: Floats) -> Floats:
    behaviour_policy = validate_policy(behaviour, (len(policy), policy.shape[1]))
    if (unsupported_pairs := np.argwhere((behaviour_policy == 0) & (policy > 0))).size:
        raise ValueError(
            "behaviour never takes action {1} at observation {0}, but policy does, so importance "
            "sampling cannot correct for it".format(*unsupported_pairs[0])
        )
    return behaviour_policy


def _validate_jacobian(jacobian: Any, policy: Floats) -> Floats:
    matrix = flatten_parameters(jacobian, policy.shape).reshape(policy.size, -1)
    return _validate_finite("jacobian", matrix)


def _validate_critic(critic: ArrayLike, policy: Floats) -> Floats:
    values = to_numpy(critic)
    if values.shape not in [(len(policy),), (len(policy), 1)]:
        raise ValueError(
            f"the critic must have shape [observation] = ({len(policy)},), not {values.shape}"
        )
    return _validate_finite("critic", values.ravel())


def _validate_finite(name: str, array: Any) -> Floats:
    if array.dtype.kind not in "fiu" or not np.isfinite(array).all():
        raise ValueError(f"the {name} must contain only finite numbers")
    return np.array(array, np.float64)
