"""Infeasible actions are never sampled, and take no part in the update."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from sb3_contrib import MaskablePPO
from sb3_contrib.common.wrappers import ActionMasker

from minegrid_agents import (
    REINFORCE,
    Episodes,
    action_probabilities,
    make_vec_env,
    train_population,
)

MASKS = np.array([[1, 1, 0], [0, 1, 0], [0, 1, 1], [1, 1, 1]], bool)
RNG = np.random.default_rng(0)
ARRAYS = {
    "transitions": RNG.dirichlet(np.ones(4), (4, 3)),
    "rewards": RNG.normal(size=(4, 3)),
    "action_masks": MASKS,
    "max_episode_steps": 7,
}
BACKENDS = pytest.mark.parametrize("backend", ["compiled", "torch"])


def make_env(**kwargs):
    return gym.make("FiniteMDP-v0", **ARRAYS | kwargs)


def run_every_step(*_):
    return True


@pytest.mark.parametrize("observation", ["position", "one-hot", "state"])
@pytest.mark.parametrize("n_envs", [1, 3])
def test_the_compiled_loop_equals_stepping(observation, n_envs):
    def train_model(callback):
        env = make_vec_env("FiniteMDP-v0", n_envs, env_kwargs=ARRAYS | {"observation": observation})
        return REINFORCE("MlpPolicy", env, seed=0).learn(500, callback)

    compiled_model, stepped_model = train_model(None), train_model(run_every_step)
    assert "from its tables" in compiled_model.backend_reason
    assert np.array_equal(action_probabilities(compiled_model), action_probabilities(stepped_model))
    assert np.array_equal(action_probabilities(compiled_model) > 0, MASKS)


def test_a_population_member_equals_the_single_model():
    population = train_population("MlpPolicy", make_env(), 500, seeds=[0, 1])
    model = REINFORCE("MlpPolicy", make_env(), seed=1).learn(500)
    assert np.array_equal(population.policies[1], action_probabilities(model))


@BACKENDS
@pytest.mark.parametrize("bonus", ["entropy", "log-barrier"])
def test_the_update_equals_that_of_an_env_with_only_the_feasible_actions(backend, bonus):
    def get_logit_change(logits, masks, action):
        arrays = {"transitions": np.ones((1, len(logits), 1)), "rewards": [[0] * len(logits)]}
        env = gym.make("FiniteMDP-v0", action_masks=masks, max_episode_steps=1, **arrays)
        model = REINFORCE("TabularPolicy", env, bonus=bonus, backend=backend)
        model.policy.theta.data[:] = th.tensor(logits)
        model.train(Episodes([0], [action], [1], [1]))
        return model.policy.theta.detach().numpy()[0] - logits

    masked_change = get_logit_change([9, 0.5, -1, 0], [[False, True, True, True]], 2)
    assert masked_change == pytest.approx([0, *get_logit_change([0.5, -1, 0], None, 1)], abs=1e-6)


@BACKENDS
def test_predict_applies_the_masks_without_an_env(backend):
    REINFORCE("MlpPolicy", make_env(), backend=backend).learn(50).save(model_file := io.BytesIO())
    model, observations = REINFORCE.load(model_file), np.arange(400) % 4
    assert MASKS[observations, model.predict(observations)[0]].all()
    assert np.array_equal(action_probabilities(model) > 0, MASKS)
    assert model.predict(3, action_masks=[False, False, True])[0] == 2
    with pytest.raises(ValueError, match="at least one action"):
        model.predict(3, action_masks=[False] * 3)


@BACKENDS
@pytest.mark.parametrize("env_id", ["MineGrid6x6-v0", "CartPole-v1"])
def test_masks_that_do_not_depend_on_the_observation_are_respected(env_id, backend):
    env, rng = gym.make(env_id), np.random.default_rng(0)
    indices = np.arange(env.action_space.n)
    env = ActionMasker(env, lambda _: indices == rng.choice(indices))
    model = REINFORCE("MlpPolicy", env, seed=0, backend=backend, baseline="none")
    initial_weights, episodes = model.policy.parameters_to_vector(), model.collect()
    assert np.array_equal(episodes.actions, episodes.action_masks.argmax(axis=1))
    assert not episodes.log_probabilities.any()
    model.learn(100)  # with one feasible action, the gradient is 0
    assert np.array_equal(model.policy.parameters_to_vector(), initial_weights)
    with pytest.raises(ValueError, match="pass action_masks"):
        model.predict(env.reset()[0])
    with pytest.raises(ValueError, match=r"action_masks|Discrete"):
        action_probabilities(model)


def test_invalid_uses_are_rejected():
    with pytest.raises(ValueError, match="infeasible"):
        REINFORCE("MlpPolicy", make_env()).train(Episodes([0], [2], [0], [1]))
    with pytest.raises(ValueError, match="only for Discrete"):
        REINFORCE("MlpPolicy", ActionMasker(gym.make("Pendulum-v1"), lambda _: [True]))


def test_action_probabilities_reads_maskable_ppo():
    model = MaskablePPO("MlpPolicy", make_env(), device="cpu", seed=0)
    assert action_probabilities(model) == pytest.approx(MASKS / MASKS.sum(1)[:, None], abs=0.02)
