"""Infeasible actions in every exact method."""

import gymnasium as gym
import numpy as np
import pytest
from scipy.special import softmax

from gym_minegrid import exact

pytestmark = pytest.mark.parametrize("horizon", [-1, 400])


def make_masked_env(horizon):
    """A random MDP whose infeasible actions would have the largest rewards."""
    rng = np.random.default_rng(0)
    masks = rng.random((8, 4)) < 0.4
    masks[np.arange(8), rng.integers(4, size=8)] = True
    transitions = rng.dirichlet([0.3] * 8, (8, 4))
    rewards = np.where(masks, rng.normal(-1, 1, (8, 4)), 100)
    arrays = {"transitions": transitions, "rewards": rewards, "action_masks": masks}
    return gym.make("FiniteMDP-v0", **arrays, gamma=0.9, max_episode_steps=horizon), arrays


def test_solution_matches_masked_value_iteration(horizon):
    env, arrays = make_masked_env(horizon)
    masks = arrays["action_masks"]
    expected = np.where(masks, 0, -np.inf)
    for _ in range(400):
        backup_values = arrays["rewards"] + 0.9 * arrays["transitions"] @ expected.max(axis=1)
        expected = np.where(masks, backup_values, -np.inf)
    solution = exact.solve(env)
    assert solution.action_values == pytest.approx(expected)
    assert solution.policy.argmax(axis=1).tolist() == expected.argmax(axis=1).tolist()


def test_undiscounted_solution_takes_only_feasible_actions(horizon):
    arrays = {"transitions": np.eye(3)[[[1, 1], [2, 2], [2, 2]]], "terminal": [2]}
    rewards = [[-np.inf, 0], [-np.inf, -1], [0, 0]]
    env = gym.make("FiniteMDP-v0", **arrays, rewards=rewards, gamma=1, max_episode_steps=horizon)
    assert exact.solve(env).route == [(0, 1), (1, 1)]


def test_gradient_matches_finite_differences_of_a_masked_softmax(horizon):
    env, arrays = make_masked_env(horizon)
    logits, direction = np.random.default_rng(1).normal(size=(2, 8, 4))
    logits[~arrays["action_masks"]] = -np.inf
    upper_value, lower_value = (
        exact.evaluate(env, softmax(logits + step_size * direction, axis=1)).value
        for step_size in (1e-5, -1e-5)
    )
    gradient = exact.policy_gradient(env, softmax(logits, axis=1))
    assert not gradient[~arrays["action_masks"]].any()
    assert np.vdot(gradient, direction) == pytest.approx(
        (upper_value - lower_value) / 2e-5, rel=1e-5
    )


def test_an_infeasible_action_is_evaluated_as_the_first_feasible_one(horizon):
    env, arrays = make_masked_env(horizon)
    masks = arrays["action_masks"]
    executed_actions = np.where(masks[:, 3], 3, masks.argmax(axis=1))
    expected = exact.evaluate(env, np.eye(4)[executed_actions]).values
    assert exact.evaluate(env, np.eye(4)[[3] * 8]).values == pytest.approx(expected)


def test_ascent_reaches_the_optimum_over_feasible_actions(horizon):
    env, arrays = make_masked_env(horizon)
    masks = arrays["action_masks"]
    policies = np.array(list(exact.ascend(env, natural=True)))
    assert policies[0] == pytest.approx(masks / masks.sum(axis=1, keepdims=True))
    assert not policies[:, ~masks].any()
    assert exact.evaluate(env, policies[-1]).regret < 1e-6
