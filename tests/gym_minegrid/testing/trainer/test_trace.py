"""The trace reads a PyTorch trainer's estimator and losses, and names its faults."""

import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from stable_baselines3 import DQN, PPO

from gym_minegrid.testing import check_command, check_trainer
from gym_minegrid.testing.trainer.trace.findings import PROPERTY_BY_MISTAKE, TRACE_MISTAKES


@pytest.fixture
def check_case(torch_trainers):
    def check_case(name, trainers=torch_trainers, **options):
        train, default_options = trainers.build_case(name)
        torch.manual_seed(0)
        return check_trainer(train, **{"method": "trace", **default_options, **options})

    return check_case


def test_the_settings_of_sb3_are_measured():
    options = {"gamma": 0.93, "gae_lambda": 0.8, "clip_range": 0.1, "ent_coef": 0.03, "seed": 0}

    def train(env_id):
        PPO("MlpPolicy", env_id, n_steps=600, batch_size=200, device="cpu", **options).learn(10**9)

    result = check_trainer(train)
    assert result.passed, result
    assert result.implementation == {
        "Estimator": "GAE, γ = 0.930, λ = 0.800, standardised per minibatch",
        "Policy loss": "clipped at 0.90 and 1.10; entropy coefficient 0.03",
        "Value loss": "squared error against the λ-return, λ = 0.800",
    }
    assert "γ against a declared value" in result.not_examined


@pytest.mark.parametrize(
    "name",
    [
        "ppo box tanh next_step normalise_observations scale_rewards clipped_value",
        "ppo multidiscrete split_heads masks manual_reset huber kl_penalty",
        "ppo a2c box manual_log_prob shared",
        "reinforce discounted_states",
    ],
)
def test_correct_trainers_pass(check_case, name):
    result = check_case(name)
    assert result.passed, result


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("ppo box tanh tanh_in_update_only", {"ratio"}),
        ("ppo box clipped_action", {"action", "ratio"}),
        ("ppo box std_detached", {"optimizer"}),
        ("ppo statistics_changed", {"ratio"}),
        ("ppo centred_rewards", {"rewards"}),
        ("ppo advantage_as_target entropy_sign max_for_min", {"returns", "wrong sign", "clipping"}),
        ("ppo autoreset_step_trained no_zero_grad", {"reset observation", "optimizer"}),
        ("reinforce one_episode episode_standardised", {"standardised"}),
    ],
)
def test_faults_are_named(check_case, name, kinds):
    result = check_case(name)
    assert {fault.kind for fault in result.faults} == kinds, result


@pytest.mark.parametrize("name", ["ppo kl_penalty", "ppo box state_std"])
def test_kl_penalty_and_unused_parameter_are_not_faults(check_case, independent_trainers, name):
    result = check_case(name, independent_trainers)
    assert result.passed, result


@pytest.mark.parametrize(
    ("name", "summary", "examined"),
    [
        ("ppo zero_last_value", "the end of the rollout", "the bootstrap at a rollout's end"),
        ("ppo store_next_obs", "observation-action pairs", "actions and their distribution"),
        ("ppo clamp_around_zero", "objective does not clip", "the ratio and its clipping"),
        ("ppo inverted_ratio", "old over new", "the ratio and its clipping"),
        ("ppo shifted_reward", "adjacent step", "advantages and rewards"),
    ],
)
def test_only_the_actual_fault_is_reported(
    check_case, independent_trainers, name, summary, examined
):
    result = check_case(name, independent_trainers)
    (fault,) = result.faults
    assert summary in fault.summary
    assert examined in result.examined
    assert "Rewards" not in result.implementation


def test_fused_head_advice_names_expected_head_sizes(independent_trainers):
    train, options = independent_trainers.build_case("ppo shared fused_head", step_budget=256)
    result = check_trainer(train, method="trace", **options)
    assert result.outcome == "inconclusive"
    assert "with 7 outputs" in result.advice
    assert "with 1 output" in result.advice


def test_manual_lists_every_fault_kind():
    manual_text = (Path(__file__).parents[4] / "docs/checking.md").read_text()
    trace_section = manual_text.partition("## The trace")[2].partition("## The probes")[0]
    fault_kinds = {TRACE_MISTAKES[name].kind for name in PROPERTY_BY_MISTAKE}
    assert {
        fault_kind for fault_kind in fault_kinds if f"`{fault_kind}`" not in trace_section
    } == set()


def test_a_fault_has_its_values_and_location(check_case, torch_trainers):
    (fault,) = check_case("ppo truncation_as_termination").faults
    assert (fault.kind, fault.measured, fault.expected) == ("time limit", 0, 0.99)
    assert fault.file == str(torch_trainers.path)
    assert check_case("ppo truncation_as_termination", time_limit_is_end=True)


def test_declared_settings_are_compared(check_case):
    faults = check_case("ppo", gamma=0.9, gae_lambda=0.5).faults
    assert [(fault.measured, fault.expected) for fault in faults] == [(0.99, 0.9), (0.95, 0.5)]


def test_dqn_is_unexplained_and_not_faulty():
    def train(env_id):
        DQN("MlpPolicy", env_id, train_freq=64, device="cpu", seed=0).learn(2000)

    result = check_trainer(train, method="trace")
    assert (result.outcome, "cannot explain" in result.advice) == ("inconclusive", True)


def test_a_numpy_trainer_falls_back_to_the_probes(numpy_trainers):
    result = check_trainer(partial(numpy_trainers.train, "ppo", steps=10_000))
    assert result.passed, result
    assert "no PyTorch update" in result.implementation["Trace"]


def test_torch_is_restored_after_a_crash():
    def train(env_id):
        gym.make(env_id)
        raise ZeroDivisionError

    original_functions = torch.autograd.backward, torch.distributions.Normal.log_prob
    with pytest.raises(ZeroDivisionError):
        check_trainer(train, actions="box")
    assert (torch.autograd.backward, torch.distributions.Normal.log_prob) == original_functions
    assert not torch.nn.modules.module._global_forward_hooks


def test_a_command_with_subprocess_envs_is_traced(torch_trainers):
    result = check_command([sys.executable, torch_trainers.path, "{env}", "subprocesses"])
    assert result.passed, result
    assert "GAE, γ = 0.990, λ = 0.950" in result.implementation["Estimator"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("actions", ["discrete", "box"])
def test_cuda_tensors_are_traced(torch_trainers, actions):
    train = partial(torch_trainers.train_ppo, device="cuda")
    assert check_trainer(train, actions=actions, method="trace")
