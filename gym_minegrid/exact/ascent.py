"""Gradient ascent with the exact gradient: the expected update of a policy-gradient method."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from gym_minegrid.exact.evaluation import Evaluation, evaluate_task
from gym_minegrid.exact.problem import UNDERFLOW_THRESHOLD, Floats
from gym_minegrid.exact.task import Task, read_task
from gym_minegrid.mdp.model import Mask
from gym_minegrid.validation import validate_bool, validate_int

# The step size is the maximum absolute change of a logit in one update.
INITIAL_STEP, STEP_GROWTH = 0.15, 1.3
MIN_STEP, MAX_PLAIN_STEP, MAX_NATURAL_STEP = 1e-9, 2.0, 1e12
# The minimum improvement and the rounding noise, both relative to the magnitude of the values.
MIN_GAIN, ROUNDING_NOISE = 1e-9, 1e-13
VALUE_TOLERANCE = 1e-11  # maximum relative decrease of the value in one update
MAX_STALLED_UPDATES = 30


def ascend(
    env: gym.Env[Any, Any], natural: bool = False, gamma: float | None = None, updates: int = 1000
) -> Iterator[Floats]:
    """Run gradient ascent on a softmax table over the feasible actions, with no sampling.

    The first policy is uniform, and the value never decreases. The step size is adaptive. The last
    policy is a *local* optimum, or a plateau, among the observation-based policies.

    :param env: a built-in env, or any with toy-text tables; its `TimeLimit` sets the horizon
    :param natural: follow the natural gradient (Kakade, 2001, *A Natural Policy Gradient*). It is
        each action's advantage, not scaled down where an observation or an action is rare
    :param gamma: the discount; by default the one that the env declares, or 1
    :param updates: the maximum number of updates; it stops earlier on convergence
    :return: an iterator of policies, each [observation, action] of probabilities
    """
    natural, updates = validate_bool("natural", natural), validate_int("updates", updates)
    # `_iter_policies` is a separate generator, so that invalid arguments raise
    # before iteration starts.
    return _iter_policies(read_task(env, gamma), natural, updates)


def _iter_policies(task: Task, natural: bool, updates: int) -> Iterator[Floats]:
    problem = task.problem
    masks = problem.observation_masks
    # Clipping logits at `min_logit`, relative to the row maximum, keeps feasible
    # probabilities > 0. At `min_logit`, the largest penalty's contribution to the
    # value is negligible relative to the smallest reward.
    reward_magnitudes = problem.reward_magnitude[
        problem.feasible_mask & (problem.reward_magnitude > 0)
    ]
    min_logit = (
        -np.clip(20 + np.ptp(np.log(reward_magnitudes)), 30, 300) if reward_magnitudes.size else -30
    )
    logits = np.zeros((problem.n_observations, problem.n_actions))
    policy = _compute_softmax(logits, masks)
    evaluation, step_size, stalled_count = evaluate_task(task, policy), INITIAL_STEP, 0
    yield policy.copy()
    for _ in range(updates):
        # The tabular Fisher matrix is diagonal: discounted visit counts [observation, action].
        visits = evaluation.discounted_visitation[:, None] * policy
        gradient, gradient_magnitude = evaluation.gradient, evaluation._compute_gradient_magnitude()
        is_significant = (abs(gradient) > ROUNDING_NOISE * gradient_magnitude) & (
            visits > UNDERFLOW_THRESHOLD
        )
        if (
            stalled_count == MAX_STALLED_UPDATES
            or not (is_significant & (gradient > MIN_GAIN * gradient_magnitude)).any()
        ):
            return
        direction = np.divide(
            gradient, visits if natural else 1, np.zeros_like(visits), where=is_significant
        )
        direction[(logits == min_logit) & (direction < 0)] = 0
        direction /= abs(direction).max()
        value, return_magnitude = evaluation.value, evaluation._compute_return_magnitude()
        while True:
            updated_logits = np.where(masks, logits + step_size * direction, -np.inf)
            updated_logits = np.maximum(
                updated_logits - updated_logits.max(axis=1, keepdims=True), min_logit
            )
            candidate_evaluation = Evaluation(
                task, policy := _compute_softmax(updated_logits, masks)
            )
            if candidate_evaluation.value >= value - VALUE_TOLERANCE * return_magnitude:
                break
            if (step_size := step_size / 2) < MIN_STEP:
                return
        stalled_count = (
            0
            if candidate_evaluation.value > value + MIN_GAIN * return_magnitude
            else stalled_count + 1
        )
        step_size *= STEP_GROWTH
        if not natural:
            # The Barzilai-Borwein step size adapts to the curvature, which prevents oscillation.
            gradient_change = (candidate_evaluation.gradient - gradient) / (
                abs(candidate_evaluation.gradient).max() or 1
            )
            curvature = -float(np.vdot(updated_logits - logits, gradient_change))
            step_size = (
                curvature / float(np.vdot(gradient_change, gradient_change))
                if curvature > 0
                else step_size
            )
        step_size = min(step_size, MAX_NATURAL_STEP if natural else MAX_PLAIN_STEP)
        logits, evaluation = updated_logits, candidate_evaluation
        yield policy.copy()


def _compute_softmax(logits: Floats, masks: Mask) -> Floats:
    weights = np.exp(logits) * masks
    policy: Floats = weights / weights.sum(axis=1, keepdims=True)
    return policy
