import itertools
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO

from gym_minegrid import exact
from minegrid_agents import REINFORCE, action_probabilities, make_vec_env
from minegrid_benchmarks.config.catalogue import Catalogue
from minegrid_benchmarks.execution import models, scoring, training
from minegrid_benchmarks.q_learning import QLearning


def create_job(algo, env="Corridor7-v0", steps=600, seed=0, **settings):
    [job] = Catalogue(tuned=False).create_jobs([env], [algo], seeds=1, first_seed=seed, steps=steps)
    row = replace(job.algorithm, settings=job.algorithm.settings | settings)
    return replace(job, algorithm=row)


@pytest.mark.parametrize("algo", sorted(set(Catalogue().names) - {"maskable-ppo"}))
def test_stored_scores_are_the_exact_scores_of_the_model(algo):
    run, model = training.train_model(create_job(algo))
    env, policy = gym.make("Corridor7-v0"), action_probabilities(model)
    assert run.optimum == pytest.approx(0.729)
    assert run.settings["gamma"] == 0.9
    assert (run.checkpoint_steps[0], run.checkpoint_steps[-1]) == (0, model.num_timesteps)
    assert run.get_final("value") == pytest.approx(exact.evaluate(env, policy).value, abs=1e-6)
    greedy_values = [
        exact.evaluate(env, exact.greedy(checkpoint_policy)).value
        for checkpoint_policy in run.policies
    ]
    assert run.curves["greedy_value"] == pytest.approx(greedy_values)


def test_harness_matches_plain_sb3_training():
    run, _ = training.train_model(create_job("ppo", seed=0))
    envs = make_vec_env("Corridor7-v0", n_envs=16)
    settings = {"n_steps": 16, "batch_size": 128, "n_epochs": 2, "ent_coef": 0.05, "gamma": 0.9}
    reference_model = PPO("MlpPolicy", envs, learning_rate=1e-3, seed=0, **settings).learn(600)
    assert run.policies[-1] == pytest.approx(action_probabilities(reference_model), abs=1e-6)


def test_reinforce_keeps_its_compiled_loop():
    run, model = training.train_model(
        create_job("reinforce-default", "MineGrid6x6-v0", 20_000, seed=3)
    )
    reference_model = REINFORCE("MlpPolicy", "MineGrid6x6-v0", seed=3).learn(20_000)
    assert model.backend_reason == reference_model.backend_reason
    assert run.policies[-1] == pytest.approx(action_probabilities(reference_model), abs=1e-6)


def test_clocks_stop_for_scoring(monkeypatch):
    clock_time = [0.0]
    monkeypatch.setattr(training, "_read_clocks", lambda: np.array(clock_time * 2))
    run, _ = training.train_model(
        create_job("q-learning"), lambda *_: clock_time.__setitem__(0, clock_time[0] + 1)
    )
    assert clock_time[0] > 5
    assert run.get_final("seconds") == run.cpu_seconds == run.wall_seconds == 0


@pytest.mark.parametrize(
    ("env", "schedule", "clock"),
    [
        ("Corridor7-v0", "dense", "cpu"),
        ("Corridor7-v0", "uniform", "wall"),
        ("CartPole-v1", "dense", "wall"),
    ],
)
def test_seconds_are_cpu_time_where_scoring_is_exact(monkeypatch, env, schedule, clock):
    ticks = itertools.count()
    monkeypatch.setattr(training, "_read_clocks", lambda: next(ticks) * np.array([3.0, 1.0]))
    run, _ = training.train_model(replace(create_job("a2c", env, steps=1), schedule=schedule))
    assert run.wall_seconds == 3 * run.cpu_seconds > 0
    assert (run.clock, run.get_final("seconds")) == (clock, getattr(run, f"{clock}_seconds"))


def test_checkpoints_follow_the_dense_schedule():
    run, _ = training.train_model(create_job("a2c", steps=1000, n_envs=1, n_steps=1))
    expected = [*range(10), *range(10, 50, 5), *range(50, 1001, 25)]
    assert run.checkpoint_steps.tolist() == expected


def test_reward_scale_reaches_the_learner_but_not_the_score():
    unscaled_run, unscaled_model = training.train_model(create_job("q-learning"))
    scaled_run, scaled_model = training.train_model(create_job("q-learning", reward_scale=0.25))
    assert unscaled_model.policy.q.max() > 0
    assert scaled_model.policy.q.numpy() == pytest.approx(unscaled_model.policy.q.numpy() / 4)
    assert scaled_run.get_final("value") == unscaled_run.get_final("value")


def test_reinforce_has_no_reward_scale_to_tune():
    unscaled_run, scaled_run = (
        training.train_model(create_job("reinforce", reward_scale=s))[0] for s in (1.0, 0.01)
    )
    assert abs(unscaled_run.policies[-1] - unscaled_run.policies[0]).max() > 0.05
    assert scaled_run.policies == pytest.approx(unscaled_run.policies, abs=1e-3)


def test_neighbouring_seeds_share_no_env_seed():
    seeds = []
    for job in (create_job("a2c", seed=0), create_job("a2c", seed=1)):
        envs = models.make_envs(job)
        models.build_model(job, envs, None)
        seeds += envs._seeds
    assert len(set(seeds)) == 32


def test_sampled_scores_do_not_disturb_training():
    job = create_job("a2c", "CartPole-v1", steps=300)
    run, model = training.train_model(job)
    reference_model = models.build_model(job, models.make_envs(job), None).learn(300)
    assert (run.optimum, run.target, run.policies) == (None, 475, None)
    for actual, expected in zip(
        model.policy.parameters(), reference_model.policy.parameters(), strict=True
    ):
        assert actual.equal(expected)


def test_sampled_scores_estimate_the_exact_ones(monkeypatch):
    monkeypatch.setattr(scoring, "SAMPLED_EPISODES", 1000)
    monkeypatch.setattr(scoring, "EVALUATION_ENVS", 500)
    run, model = training.train_model(create_job("a2c", steps=200))
    scorer = scoring.Scorer(run.env)
    scorer.optimum = None
    score, _ = scorer.score(model)
    assert score.value == pytest.approx(run.get_final("value"), abs=0.03)
    assert score.success_rate == pytest.approx(run.get_final("success_rate"), abs=0.05)
    assert score.greedy_value == pytest.approx(run.get_final("greedy_value"))


def test_toy_text_env_is_scored_exactly():
    run, _ = training.train_model(create_job("q-learning", "FrozenLake-v1"))
    assert run.optimum == pytest.approx(0.744190, abs=1e-6)
    assert not run.is_drawable


@pytest.mark.parametrize(
    ("algo", "env", "reason"),
    [
        ("dqn", "Pendulum-v1", "Box"),
        ("maskable-ppo", "Corridor7-v0", "action_masks"),
        ("q-learning", "CartPole-v1", "Discrete observations"),
        ("ppo", "Blackjack-v1", "not supported"),
    ],
)
def test_unsupported_algorithm_reports_reason(algo, env, reason):
    assert reason in training.preview_job(create_job(algo, env)).error


@pytest.mark.parametrize("n_envs", [1, 3])
def test_q_learning_finds_the_true_action_values(n_envs, tmp_path):
    envs = make_vec_env("Corridor7-v0", n_envs=n_envs)
    model = QLearning("MlpPolicy", envs, learning_rate=1, gamma=0.9, epsilon=1, seed=0).learn(3000)
    optimal_values = {0: 0.4 / 0.9} | {cell: 0.9 ** (5 - cell) for cell in range(1, 7)}
    for cell, action in itertools.product(range(1, 6), range(2)):
        assert model.policy.q[cell, action] == pytest.approx(
            0.9 * optimal_values[cell + 2 * action - 1]
        )
    model.save(tmp_path / "q")
    assert QLearning.load(tmp_path / "q").predict(2)[0] == 1
    assert np.array_equal(action_probabilities(model)[1:6, 1], np.ones(5))
