import json
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import vector as wrappers
from hypothesis import given, settings
from hypothesis import strategies as st

import gym_minegrid
from gym_minegrid import env as env_module
from gym_minegrid import generate_layout, grids
from gym_minegrid.env_model import read_env
from gym_minegrid.env_resolver import resolve_env


def make_vector_envs(num_envs, mode, **options):
    native_envs = gym.make_vec("MineGrid-v0", num_envs, autoreset_mode=mode, **options)
    sync_envs = gym.make_vec("MineGrid-v0", num_envs, "sync", {"autoreset_mode": mode}, **options)
    return native_envs, sync_envs


def assert_same_trajectories(native_envs, sync_envs, seed):
    rng = np.random.default_rng(seed)
    np.testing.assert_equal(native_envs.reset(seed=seed), sync_envs.reset(seed=seed))
    for _ in range(60):
        actions = rng.integers(4, size=native_envs.num_envs)
        native_step, sync_step = native_envs.step(actions), sync_envs.step(actions)
        assert data_equivalence(native_step[:4], sync_step[:4], exact=True)
        # SyncVectorEnv omits a key whose mask would be all False.
        for key, expected in sync_step[4].items():
            convert_info = list if key == "final_obs" else lambda value: value
            np.testing.assert_equal(convert_info(native_step[4][key]), convert_info(expected))
        assert native_envs.render() == sync_envs.render()
        done_mask = native_step[2] | native_step[3]
        if native_envs.metadata["autoreset_mode"] is AutoresetMode.DISABLED and done_mask.any():
            reset_observations = [
                env.reset(options={"reset_mask": done_mask})[0] for env in (native_envs, sync_envs)
            ]
            np.testing.assert_equal(*reset_observations)


@settings(max_examples=40)
@given(
    st.integers(0, 10**6),
    st.sampled_from(AutoresetMode),
    st.sampled_from(["position", "one-hot", "state"]),
    st.sampled_from([1, 7, -1]),
)
def test_matches_sync_vector_env_on_random_maps(seed, mode, observation, max_episode_steps):
    layout = generate_layout(3, 4, walls=0.1, lightning=4, seed=seed)
    options = {
        "observation": observation,
        "max_episode_steps": max_episode_steps,
        "render_mode": "ansi",
    }
    assert_same_trajectories(*make_vector_envs(5, mode, layout=layout, **options), seed)


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.DISABLED])
def test_single_env_consumes_the_same_random_numbers(mode):
    options = {"layout": "SLS\nM.G", "slip": 0.4, "render_mode": "ansi"}
    assert_same_trajectories(*make_vector_envs(1, mode, **options), seed=3)


def test_envs_sample_independently():
    envs = gym.make_vec("MineGrid-v0", 20_000, layout="S..\n.S.\n..G", slip=0.3)
    centre_mask = envs.reset(seed=0)[0] == 4
    cells = envs.step(np.full(20_000, 3))[0][centre_mask]
    frequencies = [centre_mask.mean(), *(np.mean(cells == cell) for cell in (5, 1, 7))]
    assert frequencies == pytest.approx([0.5, 0.7, 0.15, 0.15], abs=0.015)


def test_gymnasium_wrappers_are_supported():
    envs = gym.make_vec("Corridor7-v0", 2)
    envs = wrappers.RecordEpisodeStatistics(wrappers.FlattenObservation(envs))
    envs = wrappers.DictInfoToList(wrappers.ClipReward(envs, 0, 0.1))
    envs.reset(seed=0)
    envs.step(np.array([0, 1]))
    observations, rewards, *_, infos = envs.step(np.array([0, 1]))
    assert observations.argmax(axis=1).tolist() == [0, 4]
    assert rewards.tolist() == [0.1, 0]
    assert (infos[0]["episode"]["r"], infos[0]["episode"]["l"]) == (0.4, 2)


@pytest.mark.parametrize("actions", [[0, 2], [-1, 0], [0.5, 1], [0], [None, 1], [True, False]])
def test_invalid_actions_raise_and_keep_state(actions):
    envs = gym.make_vec("Corridor7-v0", 2)
    envs.reset()
    with pytest.raises(ValueError, match="actions"):
        envs.step(actions)
    assert envs.step([0, 1])[0].tolist() == [1, 3]


def test_step_without_reset_raises():
    envs = gym.make_vec("Corridor7-v0", 2, length=3, autoreset_mode="Disabled")
    for _ in range(2):
        with pytest.raises(gym.error.ResetNeeded):
            envs.step([0, 1])
        envs.reset()
        envs.step([0, 1])


def test_frames_match_sync_vector_env():
    native_envs, sync_envs = make_vector_envs(2, AutoresetMode.NEXT_STEP, render_mode="rgb_array")
    for envs in (native_envs, sync_envs):
        envs.reset()
        envs.step(np.array([1, 3]))
    np.testing.assert_equal(native_envs.render(), sync_envs.render())


def test_new_env_class_gets_a_vector_form_and_is_drawable(monkeypatch):
    class LongCorridorEnv(env_module.WorldEnv):
        def __init__(self, **options):
            super().__init__(grids.corridor(9), **options)

    monkeypatch.setattr(env_module, "LongCorridorEnv", LongCorridorEnv, raising=False)
    with mock.patch.dict(gym.registry):
        gym_minegrid._register_env("LongCorridor-v0", "LongCorridorEnv", max_episode_steps=20)
        envs = gym.make_vec("LongCorridor-v0", 2)
        assert envs.reset()[0].tolist() == [3, 3]
        assert json.loads(gym.spec("LongCorridor-v0").to_json())["max_episode_steps"] == 20
        assert read_env(gym.make("LongCorridor-v0")).rollout_fallback_reason == ""
        assert resolve_env("LongCorridor-v0").is_drawable
    assert not any(resolve_env(name).is_drawable for name in ("FiniteMDP-v0", "FrozenLake-v1"))
