"""Scores describe the env that was trained on, and the policy that was learned."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.toy_text import FrozenLakeEnv
from sb3_contrib import QRDQN, RecurrentPPO
from stable_baselines3 import A2C
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecCheckNan, VecFrameStack, VecNormalize

from gym_minegrid.env_resolver import EnvDefinition
from minegrid_agents import make_vec_env
from minegrid_benchmarks.config.catalogue import Catalogue
from minegrid_benchmarks.execution import training
from minegrid_benchmarks.execution.scoring import Scorer


class RecallEnv(gym.Env):
    """Shows a cue, and rewards the action that repeats it one step later."""

    observation_space = gym.spaces.Box(-100, 100, (1,))
    action_space = gym.spaces.Discrete(2)
    open_count = created_count = 0

    def __init__(self, length=2, reward=1.0, random_reward=False):
        self.length, self.reward = (
            length,
            np.random.default_rng().random() if random_reward else reward,
        )
        RecallEnv.open_count += 1
        RecallEnv.created_count += 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.step_count = self.np_random.integers(2), 0
        return np.float32([2 * self.cue - 1]), {}

    def step(self, action):
        self.step_count += 1
        terminated = self.step_count == self.length
        return (
            np.float32([0]),
            self.reward * (terminated and action == self.cue),
            terminated,
            False,
            {},
        )

    def close(self):
        RecallEnv.open_count -= 1


@pytest.fixture(autouse=True)
def recall_env(monkeypatch):
    spec = gym.envs.registration.EnvSpec(
        "Recall-v0", RecallEnv, max_episode_steps=10, disable_env_checker=True
    )
    monkeypatch.setitem(gym.registry, "Recall-v0", spec)
    monkeypatch.setattr(training, "_scorers", {})
    RecallEnv.open_count = RecallEnv.created_count = 0


def create_job(env, algo, steps=20, **options):
    [job] = Catalogue().create_jobs([env], [algo], seeds=1, steps=steps)
    return replace(job, env=replace(job.env, options=options))


def score_model(model, **options):
    return Scorer(EnvDefinition("recall", "Recall-v0", options)).score(model)[0]


def create_sign_policy(envs, threshold=0.0):
    """Return an A2C model that takes action 1 if the observation exceeds `threshold`."""
    model = A2C("MlpPolicy", envs, policy_kwargs={"net_arch": []}, seed=0)
    model.policy.action_net.weight.data[:] = torch.tensor([[0.0], [1e3]])
    model.policy.action_net.bias.data[:] = torch.tensor([0.0, -1e3 * threshold])
    return model


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("FrozenLake-v1", {"map_name": None, "is_slippery": False}),
        ("Recall-v0", {"random_reward": True}),
    ],
)
def test_env_that_differs_between_instances_is_refused(env, options):
    with pytest.raises(ValueError, match="instances of the env differ"):
        training.preview_job(create_job(env, "a2c", **options))


def test_recurrent_state_is_carried_between_steps():
    envs = make_vec_env("Recall-v0", 16)
    policy_kwargs = {"lstm_hidden_size": 8, "net_arch": []}
    model = RecurrentPPO(
        "MlpLstmPolicy", envs, 0.05, 4, 64, 4, policy_kwargs=policy_kwargs, seed=0
    ).learn(640)
    assert score_model(model).greedy_value == evaluate_policy(model, envs, 32)[0] == 1


def test_recurrent_policy_is_unsupported_where_scoring_is_exact():
    job = create_job("Corridor7-v0", "ppo-default")
    row = replace(
        job.algorithm, cls="sb3_contrib:RecurrentPPO", settings={"policy": "MlpLstmPolicy"}
    )
    assert "recurrent" in training.preview_job(replace(job, algorithm=row)).error


def test_epsilon_exploration_is_not_scored():
    model = QRDQN("MlpPolicy", "Recall-v0", buffer_size=1, policy_kwargs={"n_quantiles": 1}, seed=0)
    model.exploration_rate = 1
    model.policy._predict = lambda observations, deterministic: (observations[:, 0] > 0).long()
    assert score_model(model, length=1)[:2] == (1, 1)


def test_observation_statistics_of_training_are_applied(monkeypatch):
    normalizer = VecNormalize(make_vec_env("Recall-v0"))
    normalizer.obs_rms.mean[:] = -5
    assert score_model(create_sign_policy(normalizer, threshold=5), length=1).value == 1

    wrappers = (gym.wrappers.NormalizeObservation.wrapper_spec(),)
    monkeypatch.setitem(
        gym.registry, "Recall-v0", replace(gym.spec("Recall-v0"), additional_wrappers=wrappers)
    )
    envs = make_vec_env("Recall-v0")
    [statistics] = envs.get_attr("obs_rms")
    statistics.mean[:], statistics.count = -5, 1e9
    assert score_model(create_sign_policy(envs, threshold=5), length=1).value == 1
    assert statistics.count == 1e9


def test_wrapper_that_only_training_has_is_unsupported():
    scorer = Scorer(EnvDefinition("recall", "Recall-v0"))
    scorer.check_model(
        A2C("MlpPolicy", VecCheckNan(gym_envs := make_vec_env("Recall-v0").unwrapped))
    )
    with pytest.raises(NotImplementedError, match="VecFrameStack"):
        scorer.check_model(A2C("MlpPolicy", VecFrameStack(gym_envs, 2)))


def test_scoring_restores_state_dependent_noise():
    model = A2C("MlpPolicy", "Pendulum-v1", use_sde=True, seed=0)
    noise = model.policy.action_dist.exploration_mat
    Scorer(EnvDefinition("pendulum", "Pendulum-v1", {"max_episode_steps": 2})).score(model)
    assert model.policy.action_dist.exploration_mat is noise


def test_sampled_run_creates_few_envs_and_closes_them():
    training.train_model(create_job("Recall-v0", "a2c"))
    assert RecallEnv.created_count <= 12
    assert RecallEnv.open_count == 0


def test_nan_reward_is_named(monkeypatch):
    with pytest.raises(ValueError, match="rewards must be finite"):
        score_model(A2C("MlpPolicy", "Recall-v0"), reward=np.nan)
    monkeypatch.setattr(RecallEnv, "observation_space", gym.spaces.Discrete(2))
    monkeypatch.setattr(RecallEnv, "reset", lambda *_, **__: (0, {}))
    monkeypatch.setattr(RecallEnv, "step", lambda *_: (0, np.nan, True, False, {}))
    with pytest.raises(ValueError, match=r"reward for action \d in state 0 is nan"):
        training.train_model(create_job("Recall-v0", "q-learning"))


def test_unrelated_gamma_attribute_is_not_the_discount(monkeypatch):
    monkeypatch.setattr(RecallEnv, "gamma", 0.1, raising=False)
    run = training.preview_job(create_job("Recall-v0", "a2c"))
    assert (run.gamma, run.settings["gamma"]) == (1, 0.99)


def test_subclass_that_overrides_step_is_scored_by_sampling(monkeypatch):
    class PenalisedLake(FrozenLakeEnv):
        def step(self, action):
            observation, reward, *flags_and_info = super().step(2)
            return observation, reward - 5, *flags_and_info

    options = {"desc": ["SG"], "is_slippery": False}
    spec = replace(gym.spec("Recall-v0"), entry_point=PenalisedLake, kwargs=options)
    monkeypatch.setitem(gym.registry, "Recall-v0", spec)
    run, _ = training.train_model(create_job("Recall-v0", "q-learning"))
    assert (run.optimum, run.get_final("value")) == (None, -4)
