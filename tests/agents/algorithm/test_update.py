"""The overridable advantage estimator, and the logged diagnostics."""

import numpy as np
import pytest
from stable_baselines3.common.utils import explained_variance

from minegrid_agents import PRESETS, REINFORCE, action_probabilities

BACKENDS = pytest.mark.parametrize("backend", ["compiled", "torch"])


@BACKENDS
@pytest.mark.parametrize("env_id", ["MineGrid6x6-v0", "CartPole-v1"])
def test_an_override_that_calls_super_changes_nothing(env_id, backend):
    n_steps = []

    class CallCountingREINFORCE(REINFORCE):
        def compute_advantages(self, episodes, returns, baselines):
            n_steps.append(episodes.lengths.sum())
            return super().compute_advantages(episodes, returns, baselines)

    actual_metrics, expected = (
        algorithm("MlpPolicy", env_id, seed=0, backend=backend, **PRESETS["clipped"]).learn(150)
        for algorithm in (CallCountingREINFORCE, REINFORCE)
    )
    assert sum(n_steps) == actual_metrics.num_timesteps
    assert actual_metrics.backend_reason.startswith(f"The {backend} backend")
    assert np.array_equal(
        *(model.policy.parameters_to_vector() for model in (actual_metrics, expected))
    )


@BACKENDS
def test_an_override_changes_the_policy_gradient_but_not_the_critic(backend):
    default_model, negated_model = (
        REINFORCE("TabularPolicy", "Corridor7-v0", ent_coef=0, seed=0, backend=backend)
        for _ in range(2)
    )
    negated_model.compute_advantages = lambda episodes, returns, baselines: baselines - returns
    episodes = default_model.collect()
    default_model.train(episodes)
    negated_model.train(episodes)
    assert default_model.policy.theta.any()
    assert negated_model.policy.theta.tolist() == pytest.approx(
        (-default_model.policy.theta).tolist()
    )
    assert np.array_equal(negated_model.policy.value_table, default_model.policy.value_table)


@pytest.mark.parametrize("compute", [lambda x: x[:, None], lambda x: x * np.nan, lambda x: None])
def test_invalid_advantages_train_nothing(compute):
    model = REINFORCE("TabularPolicy", "Corridor7-v0", seed=0)
    model.compute_advantages = lambda episodes, returns, baselines: compute(returns)
    with pytest.raises(ValueError, match="compute_advantages"):
        model.learn(10)
    policy = model.policy
    assert not any(
        array.any() for array in (policy.theta, policy.value_table, policy.advantage_rms)
    )


@BACKENDS
def test_the_diagnostics_follow_sb3s_definitions(backend):
    model = REINFORCE(
        "MlpPolicy", "MineGrid6x6-v0", gamma=0, novelty_coef=0, seed=0, backend=backend
    )
    episodes, rng = model.collect(), np.random.default_rng(0)
    model.policy.value_table[:] = values = rng.normal(size=36)
    returns = values[episodes.observations] + rng.normal(size=len(episodes.rewards))
    old_log_probs = episodes.log_probabilities + rng.normal(0, 0.2, len(returns))
    ratios = action_probabilities(model)[episodes.observations, episodes.actions]
    ratios /= np.exp(old_log_probs)
    model.train(episodes._replace(rewards=returns, log_probabilities=old_log_probs))
    expected = {
        "train/approx_kl": np.mean(ratios - 1 - np.log(ratios)),
        "train/clip_fraction": np.mean(abs(ratios - 1) > 0.2),
        "train/explained_variance": explained_variance(values[episodes.observations], returns),
    }
    actual_metrics = {key: model.logger.name_to_value[key] for key in expected}
    assert actual_metrics == pytest.approx(expected, rel=1e-4)
