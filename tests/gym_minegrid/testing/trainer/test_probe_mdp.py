"""Each probe has the solver's optimal action, and the opposite one under its fault."""

import copy
import os
import pickle
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from gym_minegrid import exact, testing
from gym_minegrid.testing.trainer.probes.diagnoses import DIAGNOSES
from gym_minegrid.testing.trainer.probes.mdp import ProbeMDP

check_trainer = partial(testing.check_trainer, method="probes")

GAMMAS = [0.8, 0.85, 0.9, 0.95, 0.97, 0.99, 0.995, 0.999]


def compute_optimal_actions(mdp):
    """[state]: the solver's actions, with truncation treated as an ordinary transition."""
    state_count = len(mdp.transitions)
    probabilities = np.zeros((state_count + 1, 2, state_count + 1))
    rewards = np.zeros((state_count + 1, 2))
    probabilities[state_count, :, state_count] = 1
    for state, action in np.ndindex(state_count, 2):
        transition = mdp.transitions[state][action]
        next_state = state_count if transition.terminated else transition.next_state
        probabilities[state, action, next_state] = 1
        rewards[state, action] = transition.reward
    env = gym.make(
        "FiniteMDP-v0",
        transitions=probabilities,
        rewards=rewards,
        start=np.r_[np.full(state_count, 1 / state_count), 0],
        terminal=[state_count],
        gamma=mdp.gamma,
    )
    return exact.solve(env).action_values[:state_count].argmax(1).tolist()


def compute_value(mdp, transition, fault=None, depth=0):
    """The value of a transition to a learner with the fault, by recursion."""
    gamma = {"discount": 1, "delay": 0, "long delay": mdp.gamma * (depth < 1)}.get(fault, mdp.gamma)
    reward = np.clip(transition.reward, -1, 1) if fault == "large reward" else transition.reward
    next_state = None if transition.terminated else transition.next_state
    if depth == 0 and fault == "termination":
        next_state = transition.next_state
    if fault == "truncation" and transition.truncated:
        next_state = None
    if fault in ("next episode", "reset value", "reset reward") and depth == 0:
        next_state = transition.next_start
    if next_state is None:
        return reward
    aggregate = np.mean if fault == "second choice" else max
    return reward + gamma * aggregate(
        [
            compute_value(mdp, next_transition, fault, depth + 1)
            for next_transition in mdp.transitions[next_state]
        ]
    )


@pytest.mark.parametrize("gamma", GAMMAS)
def test_each_fault_flips_its_probe_and_not_its_controls(gamma):
    mdp = ProbeMDP(gamma)
    optimal_actions = compute_optimal_actions(mdp)

    def compute_margin(state, fault):
        transitions = mdp.transitions[state]
        return compute_value(mdp, transitions[optimal_actions[state]], fault) - compute_value(
            mdp, transitions[1 - optimal_actions[state]], fault
        )

    assert ("discount" in mdp.variants) == (gamma <= 0.99)
    for probe, states in mdp.variants.items():
        assert [optimal_actions[state] for state in states] == [0, 1]
        assert min(compute_margin(state, None) for state in states) > 0.09
        if DIAGNOSES[probe].controls:
            assert max(compute_margin(state, probe) for state in states) < -0.09
    for probe in {"delay", "long delay", "discount", "second choice", "truncation"} & set(
        mdp.variants
    ):
        control_states = [
            state for name in DIAGNOSES[probe].controls for state in mdp.variants[name]
        ]
        assert min(compute_margin(state, probe) for state in control_states) > 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("observations", ["box", "discrete"])
@pytest.mark.parametrize("actions", ["box", "discrete", "multidiscrete"])
def test_the_env_passes_the_gymnasium_env_checker(observations, actions):
    def validate_env(env_id):
        env = gym.make(env_id)
        check_env(env.unwrapped)
        assert env.get_wrapper_attr("gamma") == 0.95
        assert gym.spec(env_id).max_episode_steps
        for env_copy in (copy.deepcopy(env), pickle.loads(pickle.dumps(env))):
            env_copy.reset()
            env_copy.step(env.action_space.sample())
        for invalid_action in (np.nan, [0, 1], np.inf if actions == "box" else 2):
            with pytest.raises(ValueError, match="the action must be in"):
                env.unwrapped.step(invalid_action)

    result = check_trainer(validate_env, 0.95, observations=observations, actions=actions)
    assert result.outcome == "inconclusive"


def test_a_check_restores_global_state_if_the_trainer_crashes():
    envs = []

    def train_and_raise(env_id):
        envs.append(gym.make(env_id))
        raise ZeroDivisionError

    initial_global_state = set(gym.registry), list(sys.path), dict(os.environ)
    with pytest.raises(ZeroDivisionError):
        check_trainer(train_and_raise, 0.9)
    assert (set(gym.registry), sys.path, dict(os.environ)) == initial_global_state
    for _ in range(20):  # the env must remain usable after the check
        envs[0].reset()
        envs[0].step(0)


def test_a_trainer_that_calls_sys_exit_is_still_checked():
    def main(env_id, status=0):
        gym.make(env_id)
        sys.exit(status)

    assert check_trainer(main, 0.9).outcome == "inconclusive"
    with pytest.raises(SystemExit, match="2"):
        check_trainer(lambda env_id: main(env_id, 2), 0.9)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"gamma": 0.5}, ValueError, "gamma must be between 0.8 and 0.999"),
        ({"gamma": 1}, ValueError, "gamma must be between"),
        ({"train": "ppo.py"}, TypeError, "function of an env id"),
        ({"actions": "Box"}, ValueError, "did you mean 'box'"),
        ({"time_limit_is_end": "no"}, TypeError, "True or False"),
        ({}, ValueError, "never made the env"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        check_trainer(**{"train": print, "gamma": 0.9, **options})
