"""Exploration depends on experience alone, and its formulas match hand computations."""

import gymnasium as gym
import numpy as np
import pytest

from gym_minegrid import exact
from minegrid_agents import PRESETS, REINFORCE, Episodes, action_probabilities, train_population

GRID_ENV_ID = "MineGrid6x6-v0"
ENVS = {"discrete": {}, "vector": {"observation": "one-hot"}}


class RecordingREINFORCE(REINFORCE):
    def compute_advantages(self, episodes, returns, baselines):
        self.recorded_returns, self.recorded_baselines = returns, baselines
        return returns - baselines


def make_model(options):
    return REINFORCE("MlpPolicy", gym.make(GRID_ENV_ID, **options), seed=0)


def get_weights(model):
    return model.policy.parameters_to_vector()


@pytest.mark.parametrize("options", ENVS.values(), ids=ENVS)
class TestBudgetIndependence:
    def test_the_first_steps_do_not_depend_on_the_budget(self, options):
        expected = make_model(options).learn(600)
        model = make_model(options)
        model.learn(10_000_000, lambda *_: model.num_timesteps <= expected.num_timesteps)
        assert np.array_equal(get_weights(model), get_weights(expected))

    def test_separate_calls_and_a_reload_equal_one_call(self, options, tmp_path):
        model, total_steps = make_model(options), 0
        for _ in range(3):
            total_steps += model.learn(200).num_timesteps
            model.save(tmp_path / "model")
            model = REINFORCE.load(tmp_path / "model", gym.make(GRID_ENV_ID, **options))
        assert np.array_equal(
            get_weights(model), get_weights(make_model(options).learn(total_steps))
        )

    def test_collect_and_train_equal_learn(self, options):
        model = make_model(options)
        for _ in range(10):
            model.train(model.collect())
        expected = make_model(options).learn(model.num_timesteps)
        assert get_weights(model) == pytest.approx(get_weights(expected), abs=1e-6)


def test_the_bonus_and_the_coefficients_follow_their_formulas():
    settings = {"novelty_coef": 2.0, "ent_coef": 0.5, "learning_rate": 0.1, "gamma": 1.0}
    model = RecordingREINFORCE("TabularPolicy", "Corridor7-v0", learning_rate_decay=3, **settings)
    episodes = Episodes([2, 3, 2, 1], [1, 0, 0, 0], [0, 0, 0, -0.4], [4])
    model.train(episodes)
    first_visit, second_visit = 2.0 * 0.4, 2.0 * 0.4 / 2
    expected = np.cumsum([-0.4, first_visit, second_visit, first_visit])[::-1]
    assert model.recorded_returns == pytest.approx(expected)
    assert episodes.rewards == [0, 0, 0, -0.4]

    model.train(episodes)
    logged_values = model.logger.name_to_value
    # Half of the steps have visit count 2, and half have 4.
    expected_decay = ((1 + 2) * (1 + 4)) ** -0.25
    assert logged_values["train/ent_coef"] == pytest.approx(0.5 * expected_decay)
    assert logged_values["train/learning_rate"] == pytest.approx(0.1 / np.sqrt(1 + 3))


def test_a_schedule_function_is_not_decayed():
    model = REINFORCE("MlpPolicy", GRID_ENV_ID, lambda _: 1e-3, ent_coef=lambda _: 0.2, seed=0)
    logged_values = model.learn(2_000, log_interval=None).logger.name_to_value
    assert (logged_values["train/learning_rate"], logged_values["train/ent_coef"]) == (1e-3, 0.2)


def test_the_time_baseline_predicts_returns_near_the_time_limit():
    env = gym.make("FiniteMDP-v0", transitions=[[[1], [1]]], rewards=[[1, 1]], max_episode_steps=10)
    errors = {}
    for baseline in ("critic", "time-critic"):
        settings = {"baseline": baseline, "novelty_coef": 0, "gamma": 1.0}
        # Only the last batch is recorded, since the override disables the compiled loop.
        trained_model = REINFORCE("TabularPolicy", env, seed=0, **settings).learn(40_000)
        model = RecordingREINFORCE("TabularPolicy", env, seed=0, **settings)
        model.policy.load_state_dict(trained_model.policy.state_dict())
        model.train(model.collect())
        errors[baseline] = abs(model.recorded_returns - model.recorded_baselines).max()
    assert errors["time-critic"] < 0.3 < 4 < errors["critic"]
    assert model.policy.value_table[0] == pytest.approx(5.5, abs=0.5)  # the mean over timesteps


def test_the_embedding_scale_sets_only_the_first_layer():
    scaled_model, unscaled_model = (
        REINFORCE("MlpPolicy", GRID_ENV_ID, seed=0, embedding_scale=s) for s in (2.0, 0)
    )
    scaled_weights, unscaled_weights = (
        [layer.weight.detach() for layer in m.policy.actor[::2]]
        for m in (scaled_model, unscaled_model)
    )
    assert scaled_weights[0].numpy() == pytest.approx(12 * unscaled_weights[0].numpy())
    assert all(a.equal(b) for a, b in zip(scaled_weights[1:], unscaled_weights[1:], strict=True))


@pytest.mark.parametrize("settings", [{}, PRESETS["actor-critic"]], ids=["default", "actor-critic"])
def test_most_seeds_reach_the_goal_within_20_000_steps(settings):
    env = gym.make(GRID_ENV_ID)
    policies = train_population("MlpPolicy", env, 20_000, seeds=range(8), **settings).policies
    assert sum(exact.evaluate(env, policy).success_rate > 0.7 for policy in policies) >= 7


def test_a_second_call_keeps_the_policy():
    env = gym.make(GRID_ENV_ID)
    model = REINFORCE("MlpPolicy", env, seed=0).learn(50_000).learn(1_000)
    assert exact.evaluate(env, action_probabilities(model)).regret < 10
