"""Values and error bounds against rational arithmetic, with rewards of very different scales."""

from fractions import Fraction

import gymnasium as gym
import numpy as np
import pytest

from gym_minegrid import exact
from gym_minegrid.exact import linear_system

STATE_COUNT, ACTION_COUNT = 7, 3
to_fractions = np.vectorize(Fraction, otypes=[object])


@pytest.fixture(params=["banded", "iterative"])
def linear_method(request, monkeypatch):
    if request.param == "iterative":
        monkeypatch.setattr(linear_system, "CHEAP_FILL", 0)
        monkeypatch.setattr(linear_system, "CHEAP_FILL_RATIO", 0)


def make_env(transitions, rewards, gamma, horizon=-1, **options):
    arrays = {"transitions": transitions, "rewards": rewards}
    return gym.make("FiniteMDP-v0", **arrays, gamma=gamma, max_episode_steps=horizon, **options)


def sample_mdp(seed, terminates):
    """Few transitions lead to a lower state, so most states depend on only some reward scales."""
    rng = np.random.default_rng(seed)
    transitions = np.zeros((STATE_COUNT, ACTION_COUNT, STATE_COUNT))
    for state, action in np.ndindex(STATE_COUNT, ACTION_COUNT):
        successors = rng.integers(max(state - 1, 0), min(state + 2, STATE_COUNT), 2)
        np.add.at(transitions[state, action], successors, [0.75, 0.25])
    rewards = rng.uniform(-1, 1, (STATE_COUNT, ACTION_COUNT))
    rewards *= 10.0 ** rng.integers(-12, 12, (STATE_COUNT, 1))
    if terminates:
        transitions *= 63 / 64
        transitions[..., -1] += 1 / 64
        transitions[-1], rewards[-1] = np.eye(STATE_COUNT)[-1], 0
    return transitions, rewards


def evaluate_rationally(transitions, rewards, gamma, policy):
    """Gauss-Jordan elimination. With γ = 1, the last state is terminal."""
    policy_transitions = (policy[..., None] * transitions).sum(axis=1)
    policy_transitions[-1] *= gamma < 1
    augmented_matrix = np.c_[
        np.eye(STATE_COUNT, dtype=int) - gamma * policy_transitions, (policy * rewards).sum(axis=1)
    ]
    for index in range(STATE_COUNT):
        pivot_row = augmented_matrix[index] / augmented_matrix[index, index]
        augmented_matrix -= np.outer(augmented_matrix[:, index], pivot_row)
        augmented_matrix[index] = pivot_row
    return augmented_matrix[:, -1]


def solve_rationally(transitions, rewards, gamma):
    policy = np.eye(ACTION_COUNT, dtype=int)[rewards.argmax(axis=1)]
    while True:
        values = evaluate_rationally(transitions, rewards, gamma, policy)
        action_values = rewards + gamma * (transitions @ values)
        if (action_values.max(axis=1) == values).all():
            return values, policy
        policy = np.eye(ACTION_COUNT, dtype=int)[action_values.argmax(axis=1)]


def assert_accurate(result, expected, magnitude):
    errors = abs(to_fractions(result.values) - expected)
    assert (errors <= 1e-8 * magnitude + 1e-280).all()
    assert max(*errors, abs(Fraction(result.value) - expected[0])) <= result.error_bound
    assert result.error_bound <= 1e-6 * magnitude.max()


@pytest.mark.usefixtures("linear_method")
@pytest.mark.parametrize("gamma", [0.5, 0.999, 1])
@pytest.mark.parametrize("seed", range(10))
def test_infinite_horizon_is_accurate_in_every_state(seed, gamma):
    arrays = sample_mdp(seed, terminates=gamma == 1)
    env = make_env(*arrays, gamma, terminal=[STATE_COUNT - 1] * (gamma == 1))
    transitions, rewards, gamma = *map(to_fractions, arrays), Fraction(gamma)
    expected, policy = solve_rationally(transitions, rewards, gamma)
    solution = exact.solve(env)
    magnitude = evaluate_rationally(transitions, abs(rewards), gamma, policy)
    assert_accurate(solution, expected, magnitude)
    achieved_values = evaluate_rationally(
        transitions, rewards, gamma, to_fractions(solution.policy)
    )
    assert (expected - achieved_values <= 1e-8 * magnitude).all()

    policy = (policy + np.array([0.5, 0.25, 0.25])) / 2
    expected, magnitude = (
        evaluate_rationally(transitions, reward_table, gamma, to_fractions(policy))
        for reward_table in (rewards, abs(rewards))
    )
    assert_accurate(exact.evaluate(env, policy), expected, magnitude)


@pytest.mark.parametrize("seed", range(10))
def test_finite_horizon_is_accurate_in_every_state(seed):
    arrays = sample_mdp(seed, terminates=False)
    transitions, rewards = map(to_fractions, arrays)
    values = magnitude = np.zeros(STATE_COUNT, int)
    for _ in range(12):
        action_values = rewards + transitions @ values
        optimal_indices = np.arange(STATE_COUNT), action_values.argmax(axis=1)
        values, magnitude = (
            action_values[optimal_indices],
            (abs(rewards) + transitions @ magnitude)[optimal_indices],
        )
    assert_accurate(exact.solve(make_env(*arrays, 1, horizon=12)), values, magnitude)


PENALTY_TRANSITIONS = np.eye(3)[[[0, 1, 2], [1, 1, 1], [2, 2, 2]]]
PENALTY_REWARDS = [[1, 0, 0], [1.1] * 3, [-1e10] * 3]


@pytest.mark.usefixtures("linear_method")
@pytest.mark.parametrize("horizon", [-1, 3000])
def test_a_large_penalty_does_not_hide_a_small_gain(horizon):
    solution = exact.solve(make_env(PENALTY_TRANSITIONS, PENALTY_REWARDS, 0.99, horizon))
    assert solution.value == solution.policy_value == pytest.approx(108.9)
    assert solution.route[0] == (0, 1)


def test_a_large_offset_does_not_turn_a_gain_into_a_tie():
    env = make_env(np.ones((1, 2, 1)), [[1e12 - 1, 1e12]], 1, horizon=3)
    assert exact.solve(env).route == [(0, 1)] * 3


@pytest.mark.parametrize("natural", [False, True])
def test_ascent_avoids_a_large_penalty(natural):
    env = make_env(np.ones((1, 3, 1)), [[1, 1.1, -1e12]], 0.5)
    *_, policy = exact.ascend(env, natural)
    assert exact.evaluate(env, policy).value == pytest.approx(2.2, rel=1e-5)


@pytest.mark.parametrize("natural", [False, True])
def test_ascent_improves_a_small_state_beside_a_large_one(natural):
    rewards = [[1e12, 1e12], [1e-3, 2e-3]]
    env = make_env(np.eye(2)[[[0, 0], [1, 1]]], rewards, 0.9, start=[0.5, 0.5])
    *_, policy = exact.ascend(env, natural)
    assert policy[1, 1] > 0.999


def test_gamma_near_one_is_accurate_or_raises():
    transitions, rewards = np.eye(2)[[[0, 1], [0, 0]]], [[2, 0], [5, 5]]
    gamma = 1 - 1e-8
    solution = exact.solve(make_env(transitions, rewards, gamma))
    assert abs(solution.value - 5 * gamma / (1 - gamma) / (1 + gamma)) <= solution.error_bound
    assert solution.error_bound < 1e-5 * solution.value
    for gamma in (1 - 1e-12, 1 - 1e-16):
        with pytest.raises(exact.UnsolvableError, match="accurately"):
            exact.solve(make_env(transitions, rewards, gamma))
    cliff_solution = exact.solve(gym.make("CliffWalking-v1"), 1 - 1e-12)
    assert cliff_solution.value == pytest.approx(-13)
