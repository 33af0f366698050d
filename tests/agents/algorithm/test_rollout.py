"""With several envs, every episode is trained on once, whatever its length."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common import env_util
from stable_baselines3.common.evaluation import evaluate_policy

from minegrid_agents import REINFORCE, make_vec_env


class RecordingREINFORCE(REINFORCE):
    """Records each batch's episode lengths."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.batch_lengths = []

    def train(self, episodes):
        self.batch_lengths.append(episodes.lengths)
        super().train(episodes)


def make_short_or_long_env():
    """Episodes last 2 or 21 steps, with equal probability and under any policy."""
    transitions = np.eye(22, k=1)
    transitions[0], transitions[21] = 0.5 * np.eye(22)[[1, 20]].sum(axis=0), np.eye(22)[21]
    arrays = {"transitions": np.stack([transitions] * 2, axis=1), "rewards": np.zeros((22, 2))}
    return gym.make("FiniteMDP-v0", terminal=[21], max_episode_steps=50, **arrays)


@pytest.mark.parametrize("n_calls", [1, 10])
def test_at_least_95_percent_of_the_steps_are_trained_on(n_calls):
    model = RecordingREINFORCE("MlpPolicy", make_vec_env("MineGrid6x6-v0", 16), seed=0)
    for _ in range(n_calls):
        model.learn(40_000 / n_calls, reset_num_timesteps=False)
    assert 0.95 <= np.sum(model.batch_lengths) / model.num_timesteps <= 1


def test_the_first_batches_do_not_favour_short_episodes():
    """Taking the first 8 episodes to finish would give almost only short ones at first."""
    model = REINFORCE("TabularPolicy", make_vec_env(make_short_or_long_env, 8), seed=0)
    is_long = []
    for seed in range(40):
        model.set_random_seed(seed)  # which restarts the envs
        is_long.append([model.collect().lengths == 21 for _ in range(3)])
    assert np.mean(is_long, axis=(0, 2)) == pytest.approx([0.5] * 3, abs=0.085)  # 3 standard errors


@pytest.mark.parametrize("backend", ["compiled", "torch"])
def test_steps_keep_the_log_probability_that_they_were_sampled_with(backend):
    env = make_vec_env(make_short_or_long_env, 8)
    model = REINFORCE("TabularPolicy", env, seed=0, backend=backend)
    n_collected = len(model.collect().rewards)
    n_queued = model.num_timesteps - n_collected
    with th.no_grad():
        model.policy.theta[:] = np.log(3)
    batches = [model.collect() for _ in range(8)]
    probabilities = np.exp(np.concatenate([batch.log_probabilities for batch in batches]))
    actions = np.concatenate([batch.actions for batch in batches])
    is_old = np.isclose(probabilities, 0.5)
    assert 0 < n_queued == is_old.sum()
    assert probabilities[~is_old] == pytest.approx(np.where(actions, 0.75, 0.25)[~is_old])


def test_collect_restarts_envs_that_other_code_has_reset():
    model = REINFORCE("MlpPolicy", env_util.make_vec_env("Corridor7-v0", 4), seed=0)
    for _ in range(5):
        episodes = model.collect()
        within_episode = np.ones(len(episodes.actions), bool)
        within_episode[episodes.lengths.cumsum() - 1] = False
        expected = (episodes.observations + 2 * episodes.actions - 1)[within_episode]
        assert np.array_equal(np.roll(episodes.observations, -1)[within_episode], expected)
        evaluate_policy(model, model.get_env(), 2, deterministic=False)


def test_the_default_episode_length_limit_allows_the_envs_time_limit():
    env = gym.make(
        "FiniteMDP-v0", transitions=np.ones((1, 2, 1)), rewards=[[0, 1]], max_episode_steps=150_000
    )
    model = REINFORCE("TabularPolicy", env, episodes_per_update=1, seed=0).learn(1)
    assert model.num_timesteps == 150_000


@pytest.mark.parametrize("make_env", [gym.make, make_vec_env, env_util.make_vec_env])
def test_a_finite_mdp_with_no_limit_is_truncated_for_training(make_env):
    arrays = {"transitions": np.ones((1, 2, 1)), "rewards": [[0, 1]], "render_mode": None}
    kwargs = arrays if make_env is gym.make else {"env_kwargs": arrays}
    env = make_env("FiniteMDP-v0", **kwargs)
    with pytest.warns(UserWarning, match="truncates its episodes at 200 steps"):
        model = REINFORCE("TabularPolicy", env, seed=0)
    assert "from its tables" in model.backend_reason
    assert {info["l"] for info in model.learn(1000).ep_info_buffer} == {200}
    assert model.collect().lengths.tolist() == [200] * 2
    if make_env is gym.make:
        assert env.spec.max_episode_steps is None
