"""The checker passes correct estimators at its stated rate, and reports biased ones."""

import gymnasium as gym
import numpy as np
import pytest

from gym_minegrid import exact
from gym_minegrid.exact.task import read_task
from gym_minegrid.testing.gradient.sampling import sample_episodes

CORRIDOR, GRID = gym.make("Corridor7-v0"), gym.make("MineGrid6x6-v0")


def compute_returns(episode, gamma):
    discounts = gamma ** np.arange(len(episode.rewards))
    return (discounts * episode.rewards)[::-1].cumsum()[::-1] / discounts


def make_estimator(get_weights, gamma, select_episodes=list):
    """Mean over episodes of Σ_t get_weights(G, γ^t, episode, baseline)[t] · ∇log π."""

    def estimate_gradient(episodes, policy):
        episodes, weight_sums = select_episodes(episodes), np.zeros_like(policy)
        episode_returns = [compute_returns(episode, gamma) for episode in episodes]
        initial_returns = sum(returns[0] for returns in episode_returns)
        for episode, returns in zip(episodes, episode_returns, strict=True):
            baseline = (initial_returns - returns[0]) / max(len(episodes) - 1, 1)
            weights = get_weights(returns, gamma ** np.arange(len(returns)), episode, baseline)
            np.add.at(weight_sums, (episode.observations, episode.actions), weights)
        return (weight_sums - policy * weight_sums.sum(axis=1, keepdims=True)) / len(episodes)

    return estimate_gradient


CORRECT_WEIGHTS = {
    "plain": lambda returns, discounts, episode, baseline: discounts * returns,
    "whole return": lambda returns, discounts, episode, baseline: returns[0],
    "leave-one-out": lambda returns, discounts, episode, baseline: discounts * (returns - baseline),
    "state baseline": lambda returns, discounts, episode, baseline: (
        discounts * (returns - np.cos(episode.observations))
    ),
}
BIASED_WEIGHTS = {
    "mean log-probability": lambda returns, discounts, episode, baseline: returns.mean(),
    "standardised": lambda returns, discounts, episode, baseline: (
        discounts * (returns - returns.mean()) / (returns.std() + 1e-8)
    ),
    "divided by length": lambda returns, discounts, episode, baseline: (
        discounts * returns / len(returns)
    ),
    "reward for return": lambda returns, discounts, episode, baseline: discounts * episode.rewards,
    "zero": lambda returns, discounts, episode, baseline: 0 * returns,
}


def check_weights(env, get_weights, select_episodes=list, batches=1000, **options):
    estimator = make_estimator(get_weights, env.unwrapped.gamma, select_episodes)
    return exact.check_gradient(env, estimator, batches=batches, **options)


parametrize_envs = pytest.mark.parametrize("env", [CORRIDOR, GRID], ids=["corridor", "grid"])


@parametrize_envs
@pytest.mark.parametrize("name", CORRECT_WEIGHTS)
def test_correct_estimators_pass(env, name):
    result = check_weights(
        env, CORRECT_WEIGHTS[name], batches=2000 if name == "state baseline" else 1000
    )
    assert result.passed, result
    assert (abs(result.bias) <= result.tolerance).all()


@parametrize_envs
@pytest.mark.parametrize("name", BIASED_WEIGHTS)
def test_faulty_estimators_are_reported_as_biased(env, name):
    # On GRID, this estimator's mean is nearly proportional to the gradient, so use more batches.
    has_small_bias = env is GRID and name == "mean log-probability"
    result = check_weights(env, BIASED_WEIGHTS[name], batches=4000 if has_small_bias else 1000)
    assert (result.verdict, result.outcome, result.passed) == ("biased", "fault", False), result
    assert [fault.kind for fault in result.faults] == list(result.causes or ["biased"])
    assert result.faults[0].expected in result.exact


@parametrize_envs
def test_selecting_the_first_episodes_to_finish_is_biased(env):
    def select_shortest(episodes):
        return sorted(episodes, key=lambda episode: len(episode.rewards))[:4]

    assert (
        check_weights(env, CORRECT_WEIGHTS["plain"], select_episodes=select_shortest).verdict
        == "biased"
    )


@parametrize_envs
@pytest.mark.parametrize(
    ("get_weights", "verdict", "scale"),
    [
        (lambda returns, discounts, *_: returns, "no gamma^t", 1),
        (lambda returns, discounts, *_: returns / 100, "no gamma^t", 0.01),
        (lambda returns, discounts, *_: discounts * returns * 8, "rescaled", 8),
        (lambda returns, discounts, *_: discounts * returns / 1e6, "rescaled", 1e-6),
        (lambda returns, discounts, *_: -discounts * returns, "biased", -1),
    ],
)
def test_scale_and_discount_variants_are_identified(env, get_weights, verdict, scale):
    result = check_weights(env, get_weights, batches=1000 if env is CORRIDOR else 2500)
    assert result.verdict == verdict, result
    assert result.scale == pytest.approx(scale, rel=0.01)
    assert str(result).startswith(verdict)
    assert result.outcome == ("fault" if verdict == "biased" else "inconclusive")


def test_nan_from_a_batch_of_one_is_reported():
    def standardise_over_batch(episodes, policy):
        episode_returns = np.array([episode.rewards.sum() for episode in episodes])
        return policy * ((episode_returns - episode_returns.mean()) / episode_returns.std()).sum()

    result = exact.check_gradient(CORRIDOR, standardise_over_batch, batch_size=1, batches=100)
    assert result.verdict == "not finite"


def test_variance_is_that_of_a_two_armed_bandit():
    # The gradient estimate for the right arm's logit is ±0.5 · reward: either 0.5 or -0.2.
    bandit_env = gym.make("Corridor7-v0", length=3)
    result = check_weights(
        bandit_env,
        CORRECT_WEIGHTS["plain"],
        policy=np.full((3, 2), 0.5),
        batch_size=2,
        batches=4000,
    )
    assert result.variance == pytest.approx(2 * 0.35**2 / 2, rel=0.05)


def test_an_estimator_may_modify_its_arguments():
    reinforce = make_estimator(CORRECT_WEIGHTS["plain"], 0.9)

    def estimate_and_modify(episodes, policy):
        estimate = reinforce(episodes, policy)
        for array in (policy, *(array for episode in episodes for array in episode)):
            array[:] = 0
        return estimate

    assert exact.check_gradient(CORRIDOR, estimate_and_modify, batches=1000).passed


@pytest.mark.parametrize("env_id", ["CliffWalking-v1", "Taxi-v4", "FrozenLake-v1"])
def test_sampled_episodes_agree_with_the_solver(env_id):
    env = gym.make(env_id)
    optimal_policy = exact.solve(env, 0.95).policy
    policy = 0.7 * optimal_policy + 0.3 / optimal_policy.shape[1]
    steps = sample_episodes(read_task(env, 0.95), policy, 5000, np.random.default_rng(0))
    evaluation = exact.evaluate(env, policy, 0.95)
    lengths, initial_returns = (
        steps.lengths,
        steps.sum_discounted(steps.rewards, 0.95)[steps.offsets[:-1]],
    )
    for samples, mean in ((lengths, evaluation.length), (initial_returns, evaluation.value)):
        assert abs(samples.mean() - mean) < 4 * samples.std() / 5000**0.5
    assert compute_returns(list(steps.iter_episodes(np.zeros_like))[7], 0.95)[0] == pytest.approx(
        initial_returns[7]
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"estimator": None}, TypeError, "estimator must be a function"),
        ({"estimator": lambda episodes, policy: None}, ValueError, r"shape .* \(7, 2\)"),
        ({"estimator": lambda episodes, policy: policy.T}, ValueError, r"shape \(2, 7\)"),
        ({"batches": 10}, ValueError, "batches must be at least 100"),
        ({"batches": 10**12}, ValueError, "too many"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"alpha": float("nan")}, ValueError, "alpha"),
        ({"seed": -1}, ValueError, "seed"),
    ],
)
def test_invalid_arguments_raise(options, error, message):
    with pytest.raises(error, match=message):
        exact.check_gradient(CORRIDOR, **{"estimator": lambda _, policy: policy, **options})


def test_nonterminating_episodes_are_rejected():
    infinite_horizon_env = gym.make("MineGrid6x6-v0", max_episode_steps=-1)
    with pytest.raises(ValueError, match="inf steps"):
        check_weights(infinite_horizon_env, CORRECT_WEIGHTS["plain"], policy=np.eye(4)[[0] * 36])


def test_a_continuing_masked_mdp_is_truncated_and_uses_feasible_actions():
    transitions = np.array([[[0.5, 0.5], [0, 1]], [[0, 1], [0.5, 0.5]]])
    env = gym.make(
        "FiniteMDP-v0", transitions=transitions, rewards=[[5, 10], [-1, -np.inf]], gamma=0.8
    )
    estimator = make_estimator(CORRECT_WEIGHTS["leave-one-out"], 0.8)

    def estimate_gradient(episodes, policy):
        assert policy[1, 1] == 0
        assert {len(episode.rewards) for episode in episodes} == {200}
        return estimator(episodes, policy)

    result = exact.check_gradient(env, estimate_gradient, batches=400)
    assert result.verdict in ("unbiased", "inconclusive"), result
    assert "truncated at 200" in str(result)


def make_correct_estimator(name, env, policy):
    gamma = getattr(env.unwrapped, "gamma", 1.0)
    if name == "exact Q":
        action_values = exact.evaluate(env, policy).action_values
        return make_estimator(
            lambda returns, discounts, episode, _: (
                discounts * action_values[episode.observations, episode.actions]
            ),
            gamma,
        )
    if name == "heavy-tailed noise":
        rng = np.random.default_rng(0)
        return make_estimator(
            lambda returns, discounts, *_: discounts * returns * rng.lognormal(-2, 2), gamma
        )
    return make_estimator(CORRECT_WEIGHTS[name], gamma)


# With an infinite horizon, action values do not depend on time, so "exact Q" is unbiased.
RARE_EVENT_CASES = {
    "corridor": ("Corridor7-v0", {"max_episode_steps": -1}, [0.5, 0.5]),
    "rare action": ("Corridor7-v0", {"max_episode_steps": -1}, [0.97, 0.03]),
    "rare states": ("MineGrid6x6-v0", {"max_episode_steps": -1}, [0.25] * 4),
    "rare reward": ("MineGrid6x6-v0", {"max_episode_steps": -1, "goal_reward": 1e6}, [0.25] * 4),
    "sparse reward": ("FrozenLake-v1", {"max_episode_steps": -1}, [0.25] * 4),
}


def count_false_positives(case, name, run_count, alpha, batches=100):
    env_id, options, action_probabilities = RARE_EVENT_CASES[case]
    env = gym.make(env_id, **options)
    policy = np.tile(action_probabilities, (env.observation_space.n, 1))
    estimator = make_correct_estimator(name, env, policy)
    results = (
        exact.check_gradient(
            env, estimator, policy, batch_size=2, batches=batches, alpha=alpha, seed=seed
        )
        for seed in range(run_count)
    )
    return sum(result.verdict not in ("unbiased", "inconclusive") for result in results)


@pytest.mark.parametrize("case", RARE_EVENT_CASES)
def test_false_positives_are_rare(case):
    estimator_names = "plain", "leave-one-out", "exact Q", "heavy-tailed noise"
    assert (
        sum(count_false_positives(case, name, run_count=5, alpha=0.05) for name in estimator_names)
        <= 2
    )


def test_a_plain_z_test_would_raise_a_false_positive_where_the_checker_does_not():
    rare_reward_env, reinforce, estimates = (
        gym.make("MineGrid6x6-v0", goal_reward=1e6),
        CORRECT_WEIGHTS["plain"],
        [],
    )

    def estimate_and_record(episodes, policy):
        estimates.append(make_estimator(reinforce, 0.99)(episodes, policy))
        return estimates[-1]

    uniform_policy = np.full((36, 4), 0.25)
    result = exact.check_gradient(
        rare_reward_env, estimate_and_record, uniform_policy, batch_size=1, batches=100
    )
    errors = abs(np.mean(estimates, axis=0) - result.exact)
    assert (errors[0] > 5 * np.std(estimates, axis=0)[0] / 100**0.5).any()
    assert result.verdict == "inconclusive"
