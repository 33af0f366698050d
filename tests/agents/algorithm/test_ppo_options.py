"""The steps from REINFORCE to PPO, each against SB3's own code or the exact solver."""

import copy
from functools import cache

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from scipy import stats
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.logger import Logger

from gym_minegrid import exact
from minegrid_agents import PRESETS, REINFORCE, action_probabilities
from minegrid_agents.algorithm import estimator
from minegrid_agents.vec_env import MDPVecEnv

BACKENDS = pytest.mark.parametrize("backend", ["compiled", "torch"])
TEXTBOOK_SGD = PRESETS["textbook"] | {"policy_kwargs": {"optimizer_class": th.optim.SGD}}


def make_tabular_model(env, backend, seed=0, logits=None, **changes):
    model = REINFORCE("TabularPolicy", env, backend=backend, seed=seed, **TEXTBOOK_SGD | changes)
    if logits is not None:
        model.policy.theta.data[:] = th.tensor(logits)
    return model


def get_logit_change(model, episodes):
    """The change in the logits, for a learning rate of 1. The model is left as it was."""
    model_copy = copy.deepcopy(model)
    model_copy.train(episodes)
    return (model_copy.policy.theta - model.policy.theta).detach().numpy()


def sum_score_function(model, episodes, weights):
    pi, score_sum = action_probabilities(model), np.zeros(model.policy.theta.shape)
    scores = np.eye(pi.shape[1])[episodes.actions] - pi[episodes.observations]
    np.add.at(score_sum, episodes.observations, weights[:, None] * scores)
    return score_sum / len(episodes.lengths)


def compute_sb3_advantages(model, episodes, bootstrap):
    """Return the advantages of SB3's RolloutBuffer, with SB3's handling of truncation."""
    values = model.policy.value_table
    rewards = episodes.rewards.copy()
    end_indices = episodes.lengths.cumsum()
    rewards[end_indices - 1] += (
        bootstrap * model.gamma * values[episodes.final_observations] * episodes.truncated
    )
    spaces = model.observation_space, model.action_space
    buffer = RolloutBuffer(len(rewards), *spaces, "cpu", model.gae_lambda, model.gamma)
    for t, (s, a) in enumerate(zip(episodes.observations, episodes.actions, strict=True)):
        buffer.add(s, a, rewards[t], t == 0 or t in end_indices, th.tensor(values[s]), th.zeros(1))
    buffer.compute_returns_and_advantage(th.zeros(1), np.ones(1, bool))
    return buffer.advantages[:, 0]


@BACKENDS
@pytest.mark.parametrize("gae_lambda", [0, 0.7, 1])
def test_lambda_returns_are_those_of_sb3s_buffer(backend, gae_lambda):
    env = gym.make("MineGrid6x6-v0", max_episode_steps=6)
    model = make_tabular_model(
        env, backend, baseline="critic", gae_lambda=gae_lambda, episodes_per_update=20
    )
    model.policy.value_table[:] = np.random.default_rng(0).normal(0, 30, 36)
    episodes = model.collect()
    assert 0 < episodes.truncated.sum() < 20
    logit_change = get_logit_change(model, episodes)
    for bootstrap in (True, False):  # only λ < 1 bootstraps at truncation
        expected = sum_score_function(
            model, episodes, compute_sb3_advantages(model, episodes, bootstrap)
        )
        assert np.allclose(logit_change, expected, atol=1e-3) == (bootstrap == (gae_lambda < 1))


def train_sb3_ppo(model, episodes, advantages):
    """The actor's weights after SB3's PPO has trained a copy of it on these advantages."""
    n_steps, policy_kwargs = len(advantages), {"net_arch": [128, 128], "activation_fn": th.nn.ReLU}
    ppo = PPO(
        *("MlpPolicy", model.env, model.learning_rate, n_steps, n_steps, model.epochs),
        clip_range=model.clip_range or 1e9,
        normalize_advantage=False,
        ent_coef=model.ent_coef,
        max_grad_norm=1e9,
        policy_kwargs=policy_kwargs | {"optimizer_class": th.optim.SGD},
        device="cpu",
    )
    ppo.set_logger(Logger(None, []))
    # PPO takes the mean over the steps, whereas REINFORCE takes the mean over the episodes.
    ppo.lr_schedule = lambda _: model.learning_rate * n_steps / len(episodes.lengths)
    actor = th.nn.Sequential(*ppo.policy.mlp_extractor.policy_net, ppo.policy.action_net)
    actor.load_state_dict(model.policy.actor.state_dict())
    for t in range(n_steps):
        log_mu = th.tensor(episodes.log_probabilities[t : t + 1])
        ppo.rollout_buffer.add(
            episodes.observations[t], episodes.actions[t], 0, 0, th.zeros(1), log_mu
        )
    ppo.rollout_buffer.advantages[:, 0] = advantages
    ppo.train()
    return th.nn.utils.parameters_to_vector(actor.parameters()).detach(), ppo.logger.name_to_value


@BACKENDS
@pytest.mark.parametrize("clip_range", [0.1, None])
@pytest.mark.parametrize("env_id", ["Corridor7-v0", "CartPole-v1", "Pendulum-v1"])
def test_epochs_are_those_of_sb3s_ppo(backend, clip_range, env_id):
    changed_settings = {
        "episodes_per_update": 4,
        "epochs": 4,
        "ent_coef": 0.05,
        "ent_schedule": "constant",
    }
    options = (
        TEXTBOOK_SGD
        | changed_settings
        | {"bonus": "entropy", "gamma": 0.0, "clip_range": clip_range}
    )
    env = gym.make(env_id, max_episode_steps=12)
    model = REINFORCE("MlpPolicy", env, 0.01, backend=backend, seed=0, **options)
    # With γ = 0 and no baseline, each advantage equals the reward. The batch is off-policy.
    episodes, rng = model.collect(), np.random.default_rng(0)
    advantages, noise = rng.normal(size=(2, len(episodes.rewards)))
    episodes = episodes._replace(
        rewards=advantages, log_probabilities=episodes.log_probabilities + 0.1 * noise
    )

    def get_actor_weights():
        return th.nn.utils.parameters_to_vector(model.policy.actor.parameters()).detach()

    initial_weights, (expected, logs) = (
        get_actor_weights(),
        train_sb3_ppo(model, episodes, advantages),
    )
    assert (0.1 < logs["train/clip_fraction"] < 0.9) == (clip_range is not None)
    model.train(episodes)
    assert (get_actor_weights() - expected).norm() < 1e-3 * (expected - initial_weights).norm()


SLIPPERY_MAP = {"layout": "SM\n.G", "slip": 0.3, "max_episode_steps": 4, "goal_reward": 60}
LOGITS = np.random.default_rng(0).normal(0, 0.5, (4, 4))


def has_mean(steps, expected):
    has_variance = np.std(steps, axis=0) > 0
    return (
        stats.ttest_1samp(np.array(steps)[:, has_variance], expected[has_variance]).pvalue.min()
        > 1e-3
    )


@BACKENDS
def test_ratios_and_an_exact_critic_give_the_exact_gradient_on_a_bandit(backend):
    bandit_arrays = {
        "transitions": np.ones((1, 4, 1)),
        "rewards": [[1, -2, 0.5, 3]],
        "max_episode_steps": 1,
    }
    env = gym.make("FiniteMDP-v0", **bandit_arrays)
    model = make_tabular_model(env, backend, logits=LOGITS[:1], clip_range=None)
    behavior_model = make_tabular_model(
        env, "compiled", logits=-LOGITS[:1], episodes_per_update=100
    )
    batches = [behavior_model.collect() for _ in range(20)]
    gradient = exact.policy_gradient(env, action_probabilities(model))
    assert has_mean([get_logit_change(model, batch) for batch in batches], gradient)
    uncorrected_changes = [
        get_logit_change(model, batch._replace(log_probabilities=None)) for batch in batches
    ]
    assert not has_mean(uncorrected_changes, gradient)


@BACKENDS
def test_lambda_with_an_exact_critic_gives_the_exact_gradient(backend):
    env = gym.make("MineGrid-v0", **SLIPPERY_MAP | {"max_episode_steps": -1})
    options = {"baseline": "critic", "gae_lambda": 0.3, "discount_gradient": True, "gamma": 0.7}
    model = make_tabular_model(env, backend, logits=LOGITS, episodes_per_update=100, **options)
    exact_result = exact.evaluate(env, action_probabilities(model), 0.7)
    batches = [model.collect() for _ in range(20)]
    for error, is_unbiased in ((0, True), (np.array([0, 0, -40, 0]), False)):
        model.policy.value_table[:] = exact_result.values + error
        assert (
            has_mean([get_logit_change(model, batch) for batch in batches], exact_result.gradient)
            == is_unbiased
        )


def compute_natural_gradient(env, policy, gamma):
    """F⁺ ∇J, with Fisher's matrix written out."""
    exact_result, state_gradients = exact.evaluate(env, policy, gamma), []
    for visit_count, pi, gradient in zip(
        exact_result.discounted_visitation, policy, exact_result.gradient, strict=True
    ):
        state_gradients.append(
            np.linalg.pinv(visit_count * (np.diag(pi) - np.outer(pi, pi)), 1e-9) @ gradient
        )
    return np.array(state_gradients)


def make_natural_gradient_model(backend, two_actions):
    env = (
        gym.make("Corridor7-v0", length=5)
        if two_actions
        else gym.make("MineGrid-v0", **SLIPPERY_MAP)
    )
    logits = LOGITS.ravel()[:5] if two_actions else LOGITS
    options = {"discount_gradient": True, "episodes_per_update": 20_000, "gamma": 0.7}
    return env, make_tabular_model(env, backend, logits=logits, **options)


@cache
def collect_large_batch(two_actions):
    env, model = make_natural_gradient_model("compiled", two_actions)
    model.set_env(MDPVecEnv(env, 1))
    model.set_random_seed(0)
    return model.collect()


@BACKENDS
@pytest.mark.parametrize("two_actions", [True, False])
def test_the_natural_gradient_is_the_exact_one(backend, two_actions):
    (env, model) = make_natural_gradient_model(backend, two_actions)
    episodes = collect_large_batch(two_actions)
    expected = compute_natural_gradient(env, action_probabilities(model), 0.7)
    expected = expected[:, 1] - expected[:, 0] if two_actions else expected
    for is_natural in (True, False):
        model.natural_gradient = is_natural
        error = np.linalg.norm(get_logit_change(model, episodes) - expected) / np.linalg.norm(
            expected
        )
        assert error < 0.06 if is_natural else error > 0.5


def test_injected_faults_are_detected(monkeypatch):
    """The torch backend runs the estimator as Python, so a fault can be injected into it."""
    original_function = estimator.compute_lambda_returns
    with monkeypatch.context() as patch, pytest.raises(AssertionError):  # noqa: PT012
        patch.setattr(
            estimator,
            "compute_importance_weight",
            lambda a, ratio, e: np.clip(ratio, 1 - e, 1 + e) * a,
        )
        test_epochs_are_those_of_sb3s_ppo("torch", 0.1, "Corridor7-v0")
    with monkeypatch.context() as patch, pytest.raises(AssertionError):  # noqa: PT012
        patch.setattr(
            estimator,
            "compute_lambda_returns",
            lambda e, *rest: original_function(e._replace(truncated=e.lengths > 0), *rest),
        )
        test_lambda_returns_are_those_of_sb3s_buffer("torch", 0.7)
    with monkeypatch.context() as patch, pytest.raises(AssertionError):  # noqa: PT012
        is_natural = estimator.apply_natural_gradient
        patch.setattr(
            estimator,
            "apply_natural_gradient",
            lambda e, discounts, *rest: is_natural(e, discounts**0, *rest),
        )
        test_the_natural_gradient_is_the_exact_one("torch", True)
