"""On the probes, correct trainers pass, faults are named, and short runs are inconclusive."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest

from gym_minegrid import testing
from gym_minegrid.testing.trainer.probes.mdp import ProbeMDP

check_trainer = partial(testing.check_trainer, method="probes")


@pytest.fixture
def check_numpy_trainer(numpy_trainers):
    def check_numpy_trainer(
        trainer, steps=10_000, gamma=0.9, observations="box", after_training=str, **settings
    ):
        def train(env_id):
            numpy_trainers.train(trainer, env_id, steps, gamma=gamma, **settings)
            after_training(env_id)

        is_monte_carlo = trainer == "reinforce"
        return check_trainer(
            train, gamma, observations=observations, time_limit_is_end=is_monte_carlo
        )

    return check_numpy_trainer


def run_policy(env_id, policy, steps, seed=None):
    env = gym.make(env_id)
    observation, _ = env.reset(seed=0)
    for _ in range(steps):
        observation, _, terminated, truncated, _ = env.step(policy(observation))
        if terminated or truncated:
            observation, _ = env.reset(seed=seed)


@pytest.mark.parametrize(
    ("trainer", "settings"),
    [
        ("ppo", {"autoreset": "SameStep", "gamma": 0.8}),
        ("ppo", {"autoreset": "NextStep", "gamma": 0.99}),
        ("ppo", {"autoreset": "Disabled", "gamma": 0.999}),
        ("dqn", {"epsilon": 0.3, "observations": "discrete", "steps": 15_000}),
        ("reinforce", {}),
    ],
)
def test_correct_trainers_pass(check_numpy_trainer, trainer, settings):
    result = check_numpy_trainer(trainer, **settings)
    assert result.passed, result
    assert ("the discount" in str(result.not_examined)) == (settings.get("gamma") == 0.999)


@pytest.mark.parametrize(
    ("trainer", "fault", "kind"),
    [
        ("ppo", "time_limit_as_end", "time limit"),
        ("ppo", "reset_observation_as_final", "reset observation"),
        ("ppo", "autoreset_step_trained_on", "reset observation"),
        ("ppo", "sum_runs_past_truncation", "trace leak"),
        ("ppo", "dones_ignored", "episode leak"),
        ("ppo", "rewards_clipped", "clipped rewards"),
        ("dqn", "bootstrap_after_termination", "past the end"),
        ("dqn", "min_for_max", "next action"),
        ("reinforce", "loss_sign", "wrong sign"),
        ("reinforce", "no_discount", "no discount"),
        ("reinforce", "reward_for_return", "no credit"),
    ],
)
def test_faults_are_named(check_numpy_trainer, trainer, fault, kind):
    steps = {"no credit": 32_000, "time limit": 20_000}.get(kind, 12_000)  # a critic may lag
    result = check_numpy_trainer(trainer, steps, fault=fault)
    assert [fault.kind for fault in result.faults] == [kind], result
    assert (bool(result), result.outcome) == (False, "fault")
    assert "WRONG" in str(result)


@pytest.mark.parametrize(("trainer_gamma", "kind"), [(0.45, "short credit"), (0.99, "no discount")])
def test_another_gamma_than_the_one_declared_is_a_fault(numpy_trainers, trainer_gamma, kind):
    result = check_trainer(
        partial(numpy_trainers.train, "dqn", steps=16_000, gamma=trainer_gamma), 0.9
    )
    assert [fault.kind for fault in result.faults] == [kind], result


def test_monte_carlo_is_a_fault_unless_declared(numpy_trainers):
    result = check_trainer(partial(numpy_trainers.train, "reinforce", steps=20_000), 0.9)
    assert [fault.kind for fault in result.faults] == ["time limit"]


@pytest.mark.parametrize(
    ("trainer", "steps", "settings", "advice"),
    [
        ("ppo", 1, {}, "too few"),
        ("ppo", 10_000, {"learning_rate": 1e-6}, "not learned even"),
        ("dqn", 9_000, {"target_period": 10_000}, "probe 'delay'. Either it has not converged"),
        ("dqn", 19_000, {"target_period": 10_000}, "probe 'long delay'"),
        ("ppo", 10_000, {"learning_rate": 1e-3, "critic_learning_rate": 1e-5}, "'truncation'"),
    ],
)
def test_an_unfinished_trainer_is_neither_faulty_nor_passed(
    check_numpy_trainer, trainer, steps, settings, advice
):
    result = check_numpy_trainer(trainer, steps, **settings)
    assert result.outcome == "inconclusive", result
    assert advice in result.advice


def test_a_long_evaluation_does_not_count_as_training(numpy_trainers):
    def train(env_id):
        agent = numpy_trainers.train("dqn", env_id, 9_000, target_period=10_000)
        greedy_actions = agent.compute_policy(np.eye(agent.input_size)).argmax(axis=1)
        run_policy(env_id, greedy_actions.__getitem__, 40_000)

    result = check_trainer(train, 0.9, observations="discrete")
    assert result.outcome == "inconclusive", result
    assert "quarter of 8," in str(result) or "quarter of 9,000" in str(result)


def test_a_random_baseline_after_training_does_not_prevent_a_pass(check_numpy_trainer):
    rng = np.random.default_rng(0)
    assert check_numpy_trainer(
        "ppo", after_training=lambda env_id: run_policy(env_id, lambda _: rng.integers(2), 1000)
    )


@pytest.mark.parametrize("seed", range(10))
def test_an_untrained_greedy_policy_is_inconclusive(seed):
    rng = np.random.default_rng(seed)
    action_table = rng.integers(2, size=100)
    run_noisy_policy = partial(
        run_policy,
        policy=lambda observation: action_table[observation] ^ (rng.random() < 0.05),
        steps=4000,
    )
    assert check_trainer(run_noisy_policy, 0.9, observations="discrete").outcome == "inconclusive"


def test_missing_exploration_is_inconclusive():
    mdp = ProbeMDP(0.9)
    myopic_actions = {
        observation: int(transitions[1].reward > transitions[0].reward)
        for observation, transitions in zip(mdp.observations, mdp.transitions, strict=True)
    }
    run_myopic_policy = partial(run_policy, policy=myopic_actions.get, steps=40_000)
    result = check_trainer(run_myopic_policy, 0.9, observations="discrete")
    assert (result.outcome, "explore" in result.advice) == ("inconclusive", True)


def test_seeding_every_reset_identically_is_reported():
    result = check_trainer(partial(run_policy, policy=lambda _: 0, steps=3000, seed=7), 0.9)
    assert (result.outcome, "seed only the first time" in result.advice) == ("inconclusive", True)


def test_normalising_wrappers_and_box_actions(numpy_trainers):
    def make_wrapped_env(env_id):
        env = gym.wrappers.NormalizeObservation(gym.wrappers.ClipAction(gym.make(env_id)))
        env = gym.wrappers.ClipReward(gym.wrappers.NormalizeReward(env, gamma=0.9), -10, 10)
        return gym.wrappers.TransformAction(env, lambda a: [4.0 * a - 2], gym.spaces.Discrete(2))

    def train(env_id):
        numpy_trainers.train("ppo", partial(make_wrapped_env, env_id), 9_000, n_envs=4)

    assert check_trainer(train, 0.9, actions="box")


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_steps_of_terminated_workers_are_counted(method):
    def train(env_id):
        envs = gym.vector.AsyncVectorEnv([partial(gym.make, env_id)] * 2, context=method)
        envs.reset(seed=0)
        for _ in range(100):
            envs.step(envs.action_space.sample())
        envs.close(terminate=True)

    for _ in range(1 + (method == "forkserver")):  # the second run reuses the fork server
        result = check_trainer(train, 0.9)
        assert result.outcome == "inconclusive"
        assert 100 < int(result.advice.split()[0]) <= 200


def test_a_stable_result_stops_the_trainer(numpy_trainers):
    result = check_trainer(partial(numpy_trainers.train, "ppo", steps=10**9), 0.9)
    assert result.passed, result


def test_the_timeout_stops_the_trainer():
    result = check_trainer(partial(run_policy, policy=lambda _: 0, steps=10**9), timeout=0.1)
    assert (result.outcome, "Timeout" in result.implementation) == ("inconclusive", True)


def test_a_crash_mentions_one_step_episodes():
    def train(env_id):
        run_policy(env_id, lambda _: 0, 100)
        raise FloatingPointError

    with pytest.raises(FloatingPointError, match="last one step"):
        check_trainer(train)
