import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common import env_util

from gym_minegrid import generate_layout
from minegrid_agents import make_vec_env


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.sampled_from(["position", "one-hot", "state"]))
def test_it_equals_sb3s_own_on_random_maps(seed, observation):
    layout = "SS" + generate_layout(3, 4, lightning=3, seed=seed)[2:]
    options = {"layout": layout, "slip": 0.2, "observation": observation, "max_episode_steps": 6}
    actual_env = make_vec_env("MineGrid-v0", 4, seed, options)
    expected_env = env_util.make_vec_env("MineGrid-v0", 4, seed, env_kwargs=options)
    np.testing.assert_equal(actual_env.reset(), expected_env.reset())
    for actions in np.random.default_rng(seed).integers(4, size=(40, 4)):
        results = actual_env.step(actions), expected_env.step(actions)
        for result in results:
            for info in result[3]:
                info.get("episode", {}).pop("t", None)  # wall-clock time differs between the envs
        np.testing.assert_equal(*results)
        assert [array.dtype for array in results[0][:3]] == [
            array.dtype for array in results[1][:3]
        ]


@pytest.mark.parametrize("actions", [[1, 2], [1, -1], [1, 1.0], [1], [1, None]])
def test_an_invalid_action_steps_no_env(actions):
    envs = make_vec_env("Corridor7-v0", 2)
    envs.reset()
    with pytest.raises(ValueError, match="actions"):
        envs.step(actions)
    assert envs.get_attr("cell") == [2, 2]


def test_bad_arguments_are_refused_by_name():
    with pytest.raises(TypeError, match="env_id must be an id or a function"):
        make_vec_env(gym.make("Corridor7-v0"))
    with pytest.raises(TypeError, match="env_kwargs"):
        make_vec_env("Corridor7-v0", env_kwargs=[5])


@pytest.mark.parametrize("env_id", ["Corridor7-v0", "CartPole-v1", lambda: gym.make("Taxi-v4")])
def test_it_draws_and_seeds_as_sb3s_own_does(env_id):
    actual_env, expected_env = make_vec_env(env_id, 2, 5), env_util.make_vec_env(env_id, 2, 5)
    assert actual_env.render_mode == expected_env.render_mode
    samples = [
        [env.action_space.sample() for env in vec_env.envs for _ in range(9)]
        for vec_env in (actual_env, expected_env)
    ]
    assert samples[0] == samples[1]
    np.testing.assert_equal(actual_env.reset(), expected_env.reset())
