"""Exact gradient ascent, against Sutton and Barto's figures and a search over policies."""

import gymnasium as gym
import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import softmax

from gym_minegrid import exact


def evaluate_policies(env, policies):
    return np.array([exact.evaluate(env, policy).value for policy in policies])


@pytest.mark.parametrize("horizon", [None, -1])
def test_short_corridor_matches_published_values(horizon):
    env = gym.make("ShortCorridor-v0", max_episode_steps=horizon)
    right_probabilities = np.array([0.05, 0.3, 0.5, 0.95])
    values = evaluate_policies(env, np.c_[1 - right_probabilities, right_probabilities][:, None])
    assert values == pytest.approx(
        -2 * (2 - right_probabilities) / (right_probabilities * (1 - right_probabilities)), abs=1e-3
    )
    assert exact.solve(env).value == -3


@pytest.mark.parametrize("natural", [False, True])
def test_short_corridor_optimum_is_stochastic(natural):
    env = gym.make("ShortCorridor-v0")
    *_, final_policy = exact.ascend(env, natural=natural)
    assert final_policy[0, 1] == pytest.approx(2 - 2**0.5, abs=1e-4)  # 0.586
    assert exact.evaluate(env, final_policy).value == pytest.approx(-6 - 4 * 2**0.5)  # -11.66
    assert (
        exact.evaluate(env, final_policy).value > env.spec.reward_threshold > -12
    )  # the uniform policy


@pytest.mark.parametrize("natural", [False, True])
@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_ascent_converges_at_any_reward_scale(natural, scale):
    rewards = {"step_reward": -1, "mine_reward": -100, "lightning_reward": 5, "goal_reward": 100}
    env = gym.make("MineGrid6x6-v0", **{name: scale * reward for name, reward in rewards.items()})
    values = evaluate_policies(env, exact.ascend(env, natural)) / scale
    assert values[[0, -1]] == pytest.approx([-99.382613, 94.115906])
    assert np.diff(values).min() > -1e-8
    assert len(values) < 100


def make_aliased_env(seed):
    rng = np.random.default_rng(seed)
    arrays = {
        "transitions": rng.dirichlet([0.1] * 12, (12, 3)),
        "rewards": rng.normal(size=(12, 3)),
    }
    observations = np.arange(12) % 4
    return gym.make(
        "FiniteMDP-v0", **arrays, observations=observations, gamma=0.9, max_episode_steps=30
    )


@pytest.mark.parametrize("natural", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_with_aliased_states_no_nearby_policy_is_better(seed, natural):
    env = make_aliased_env(seed)
    *earlier_policies, final_policy = exact.ascend(env, natural)
    perturbed_policies = 0.999 * final_policy + 0.001 * np.random.default_rng(0).dirichlet(
        [0.2] * 3, (100, 4)
    )
    assert (
        evaluate_policies(env, perturbed_policies).max()
        < exact.evaluate(env, final_policy).value + 1e-7
    )
    assert len(earlier_policies) < 300


def test_the_first_steps_follow_the_plain_and_the_natural_gradient():
    env = make_aliased_env(0)
    for is_natural in (False, True):
        _, policy_before, policy_after = exact.ascend(env, is_natural, updates=2)
        evaluation = exact.evaluate(env, policy_before)
        expected = evaluation.gradient
        if is_natural:
            fisher_blocks = zip(
                evaluation.discounted_visitation, policy_before, expected, strict=True
            )
            expected = [
                np.linalg.pinv(d * (np.diag(p) - np.outer(p, p)), 1e-9) @ g
                for d, p, g in fisher_blocks
            ]
        logit_change = np.log(policy_after / policy_before)
        logit_change -= logit_change.mean(axis=1, keepdims=True)
        assert logit_change / np.linalg.norm(logit_change) == pytest.approx(
            expected / np.linalg.norm(expected)
        )


def test_ascent_beats_deterministic_policies_under_partial_observability():
    env = gym.make("MineGrid-v0", layout="LS.G", max_episode_steps=40)
    *_, final_policy = exact.ascend(env, natural=True)

    def compute_loss(logits):
        return -exact.evaluate(env, softmax(logits.reshape(4, 4), axis=1)).value

    reference_value = -minimize(compute_loss, np.zeros(16)).fun
    assert (
        exact.evaluate(env, final_policy).value
        > reference_value - 1e-6
        > exact.solve(env).policy_value
    )


def test_zero_gradient_leaves_the_policy_uniform():
    env = gym.make("Corridor7-v0", left_reward=0, right_reward=0)
    assert [policy.tolist() for policy in exact.ascend(env)] == [[[0.5, 0.5]] * 7]


def test_bad_arguments_are_refused_at_the_call():
    with pytest.raises(TypeError, match="one env"):
        exact.ascend("Corridor7-v0")
    with pytest.raises(TypeError, match="natural must be True or False"):
        exact.ascend(gym.make("Corridor7-v0"), 0.9)
