"""Correct advantage functions pass in their usual forms, and mistakes are identified."""

from collections import defaultdict
from functools import partial
from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from stable_baselines3.common.buffers import RolloutBuffer

from gym_minegrid.testing import check_advantages
from gym_minegrid.testing.estimator import compute_advantages
from gym_minegrid.testing.functions.scenarios import make_transitions
from gym_minegrid.testing.mistakes import ADVANTAGE_MISTAKES


def get_fault_kinds(function, **options):
    return [fault.kind for fault in check_advantages(function, **options).faults]


def compute_gae(rewards, values, next_values, terminated, truncated, gamma, lam):
    """The λ-weighted mean of n-step returns, with no recursion and no δ."""
    advantages = []
    for start_step in range(len(rewards)):
        lambda_return = reward_sum = 0.0
        for n, step in enumerate(range(start_step, len(rewards))):
            reward_sum += gamma**n * rewards[step]
            n_step_return = reward_sum + (
                0 if terminated[step] else gamma ** (n + 1) * next_values[step]
            )
            if terminated[step] or truncated[step] or step == len(rewards) - 1:
                advantages.append(lambda_return + lam**n * n_step_return - values[start_step])
                break
            lambda_return += (1 - lam) * lam**n * n_step_return
    return advantages


def compute_torch_gae(rewards, values, next_values, terminated, truncated, /, *, gamma=1, lam=1):
    advantages, running_sum = torch.zeros_like(rewards), 0
    for t in reversed(range(len(rewards))):
        delta = rewards[t] + gamma * next_values[t] * ~terminated[t] - values[t]
        advantages[t] = running_sum = (
            delta + gamma * lam * running_sum * ~(terminated | truncated)[t]
        )
    return advantages, advantages + values


def compute_batch_first_gae(
    rewards, values, last_value, final_values, terminated, dones, gamma, lam
):
    next_values = np.where(dones, final_values, np.c_[values[:, 1:], last_value])
    rewards += gamma * next_values * (1 - terminated) - values
    for t in reversed(range(rewards.shape[1] - 1)):
        rewards[:, t] += gamma * lam * rewards[:, t + 1] * (1 - dones[:, t])
    return (rewards - rewards.mean()) / (rewards.std() + 1e-8)


def compute_next_step_autoreset_gae(rewards, values, terminated, truncated, gamma, lam):
    return compute_gae(rewards, values, values[1:], terminated, truncated, gamma, lam)


def compute_cleanrl_gae(rewards, values, dones, next_value, next_done, gamma, gae_lambda):
    step_dones = np.concatenate([dones[1:], [next_done]])
    return compute_gae(
        rewards, values, [*values[1:], next_value], step_dones, step_dones, gamma, gae_lambda
    )


def compute_list_gae(rewards, values, dones, next_value, gamma, lam):
    values = values + [next_value]  # noqa: RUF005
    return compute_gae(rewards, values, values[1:], dones, dones, gamma, lam)


def compute_torchrl_gae(
    gamma, lmbda, state_value, next_state_value, reward, done, terminated=None, *, time_dim=-2
):
    deltas = reward + gamma * (~terminated).int() * next_state_value - state_value
    advantages, running_sum = torch.empty_like(deltas), 0
    for t in reversed(range(deltas.shape[time_dim])):
        running_sum = deltas[..., t, :] + gamma * lmbda * (~done[..., t, :]).int() * running_sum
        advantages[..., t, :] = running_sum
    return advantages, advantages + state_value


@pytest.mark.parametrize(
    "function",
    [
        compute_gae,
        compute_torch_gae,
        compute_batch_first_gae,
        compute_next_step_autoreset_gae,
        compute_torchrl_gae,
    ],
)
@pytest.mark.parametrize(("gamma", "gae_lambda"), [(None, None), (0.999, 0.95), (1, 1), (0.5, 0)])
def test_correct_advantages_pass(function, gamma, gae_lambda):
    assert check_advantages(function, gamma=gamma, gae_lambda=gae_lambda)


@pytest.mark.parametrize("function", [compute_cleanrl_gae, compute_list_gae])
def test_a_single_done_flag_treats_truncation_as_termination(function):
    assert get_fault_kinds(function) == ["time limit"]
    assert check_advantages(function, time_limit_is_end=True)


def test_inputs_that_a_function_lacks_are_reported_as_not_examined():
    def compute_gae_without_flags(rewards, values, last_value, gamma, lam, normalise=False):
        dones = [0] * len(rewards)
        return compute_list_gae(list(rewards), list(values), dones, last_value, gamma, lam)

    def compute_episode_gae(rewards, values, gamma, lam):
        return compute_gae_without_flags(rewards, values[: len(rewards)], 0, gamma, lam)

    def compute_wrong_decay_gae(rewards, values, gamma, lam):
        return compute_episode_gae(rewards, values, gamma, lam / gamma)

    assert check_advantages(compute_gae_without_flags).not_examined == (
        "episode boundaries: it must be called for one episode at a time",
        "other values of normalise",
    )
    assert "must be a termination" in check_advantages(compute_episode_gae).not_examined[-1]
    assert get_fault_kinds(compute_wrong_decay_gae) == ["decay"]


def test_stable_baselines3s_buffer_passes():
    def run_buffer(rewards, values, episode_starts, last_values, dones, gamma, gae_lambda):
        step_count, env_count = rewards.shape
        buffer = RolloutBuffer(
            step_count, Discrete(2), Discrete(2), "cpu", gae_lambda, gamma, env_count
        )
        buffer.rewards, buffer.values, buffer.episode_starts = rewards, values, episode_starts
        buffer.compute_returns_and_advantage(torch.tensor(last_values), dones)
        return buffer.advantages, buffer.returns

    assert check_advantages(run_buffer, time_limit_is_end=True)


def test_skrls_signature():
    def compute_skrl_gae(
        *, rewards, terminated, truncated, values, last_values, discount_factor, lambda_coefficient
    ):
        next_values, dones = torch.cat([values[1:], last_values[None]]), terminated | truncated
        settings = {"gamma": discount_factor, "lam": lambda_coefficient}
        advantages, returns = compute_torch_gae(
            rewards, values, next_values, dones, dones, **settings
        )
        return returns, (advantages - advantages.mean()) / (advantages.std() + 1e-8)

    assert check_advantages(compute_skrl_gae, time_limit_is_end=True)
    assert get_fault_kinds(compute_skrl_gae) == ["time limit"]


def test_rlaxs_signature_in_jax():
    @jax.jit
    def compute_rlax_gae(r_t, discount_t, lambda_, values):
        def accumulate_advantage(running_sum, step):
            return (step[0] + step[1] * lambda_ * running_sum,) * 2

        deltas = r_t + discount_t * values[1:] - values[:-1]
        initial_advantage = jnp.zeros_like(deltas[0])
        return jax.lax.scan(
            accumulate_advantage, initial_advantage, (deltas, discount_t), reverse=True
        )[1]

    result = check_advantages(compute_rlax_gae)
    assert result
    assert "truncation" not in result.examined


def test_every_layout_is_tried_for_a_function_that_needs_jax_arrays():
    def compute_group_baseline(rewards, group_size):
        samples = rewards.at[:].get().reshape(group_size, -1)
        return (samples - samples.mean(0)).ravel()

    result = check_advantages(compute_group_baseline)
    assert result
    assert result.implementation["Input"].startswith("jax, interleaved groups")


def compute_recursive_gae(rewards, values, next_values, terminated, truncated, gamma, lam):
    advantages = rewards + gamma * next_values * np.logical_not(terminated) - values
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += gamma * lam * advantages[t + 1] * (not (terminated[t] or truncated[t]))
    return advantages


def delay_flags(flags):
    return np.r_[0, flags[:-1]]


@pytest.mark.parametrize(
    ("get_overrides", "kind"),
    [
        (lambda inputs: {"terminated": inputs["terminated"] + inputs["truncated"]}, "time limit"),
        (
            lambda inputs: {
                "terminated": 0 * inputs["rewards"],
                "truncated": inputs["terminated"] + inputs["truncated"],
            },
            "past the end",
        ),
        (lambda inputs: {"truncated": 0 * inputs["rewards"]}, "trace leak"),
        (
            lambda inputs: {key: delay_flags(inputs[key]) for key in ("terminated", "truncated")},
            "shifted flags",
        ),
        (lambda inputs: {"lam": inputs["lam"] / inputs["gamma"]}, "decay"),
        (lambda inputs: {"next_values": inputs["values"]}, "shifted values"),
        (
            lambda inputs: {"next_values": np.r_[inputs["values"][1:], inputs["next_values"][-1]]},
            "reset observation",
        ),
    ],
)
def test_mistakes_are_identified(get_overrides, kind):
    def estimate_advantages(rewards, values, next_values, terminated, truncated, gamma, lam):
        arguments = locals()
        del arguments["get_overrides"]
        return compute_recursive_gae(**arguments | get_overrides(arguments))

    assert get_fault_kinds(estimate_advantages) == [kind]
    assert get_fault_kinds(estimate_advantages, gamma=0.999, gae_lambda=0.95) == [kind]


def test_two_mistakes_are_both_identified():
    def estimate_advantages(rewards, values, dones, next_value, gamma, lam):
        return compute_list_gae(rewards, values, dones, next_value, gamma, lam / gamma)

    assert get_fault_kinds(estimate_advantages) == ["time limit", "decay"]
    assert get_fault_kinds(estimate_advantages, time_limit_is_end=True) == ["decay"]


@pytest.mark.parametrize(
    ("transform", "kind", "expected_text"),
    [
        (lambda a, v: (a, a), "returns", "target is not a return"),
        (lambda a, v: (z := (a - a.mean()) / a.std(), z + v), "returns", "from standardised"),
        (lambda a, v: a + v, "returns", "returns, not advantages"),
        (lambda a, v: (-a, v - a), "wrong sign", "wrong sign"),
        (lambda a, v: a.trunc(), "unknown", "step 17 of env 0"),
        (lambda a, v: a * torch.nan, "unknown", "Measured nan"),
    ],
)
def test_both_outputs_are_checked(transform, kind, expected_text):
    def estimate_advantages(rewards, values, next_values, terminated, truncated, gamma, lam):
        arrays = rewards, values, next_values, terminated, truncated
        return transform(compute_torch_gae(*arrays, gamma=gamma, lam=lam)[0], values)

    (fault,) = check_advantages(estimate_advantages).faults
    assert fault.kind == kind
    assert expected_text in " ".join(str(fault).split())


def test_every_known_mistake_gives_a_distinct_output():
    transitions = make_transitions(0.9, 0.7)
    outputs = [compute_advantages(transitions, [name]) for name in ["", *ADVANTAGE_MISTAKES]]
    assert (
        min(
            abs(first_output - second_output).max()
            for first_output, second_output in combinations(outputs, 2)
        )
        > 0.01
    )


def compute_returns(rewards, dones, gamma, uses_gamma=True, uses_dones=True):
    returns, running_sum = [], 0
    for reward, done in zip(rewards[::-1], dones[::-1], strict=True):
        running_sum = reward + (gamma if uses_gamma else 1) * running_sum * (1 - done * uses_dones)
        returns.insert(0, running_sum)
    return returns


def test_functions_of_returns_only():
    def compute_episode_returns(rewards):
        return compute_returns(rewards, np.zeros(len(rewards)), 0.99)

    assert check_advantages(compute_returns)
    assert check_advantages(compute_episode_returns, gamma=0.99)
    assert "pass its discount" in check_advantages(compute_episode_returns).faults[0].fix
    (fault,) = check_advantages(partial(compute_returns, uses_gamma=False)).faults
    assert fault.kind == "no discount"
    assert "G = r + γ·G(next)" in fault.fix
    assert get_fault_kinds(partial(compute_returns, uses_dones=False)) == ["episode leak"]


def compute_masked_gae(token_level_rewards, values, response_mask, gamma, lam, mistake=None):
    masked_values = values if mistake == "values" else values * response_mask
    next_values = torch.nn.functional.pad(masked_values[..., 1:], (0, 1))
    advantages = token_level_rewards + gamma * next_values - masked_values
    for t in reversed(range(values.shape[-1] - 1)):
        advantages[..., t] += lam * (1 if mistake == "decay" else gamma) * advantages[..., t + 1]
    return advantages * response_mask


def test_masked_gae():
    rewards, values, mask = torch.tensor([[0.0, 1, 0], [0, 0, 100], [1, 1, 0]])
    compute_gae_with_mask_leak = partial(compute_masked_gae, mistake="values")
    assert compute_masked_gae(rewards, values, mask, 1, 0.95) == pytest.approx([0.95, 1, 0])
    assert compute_gae_with_mask_leak(rewards, values, mask, 1, 0.95) == pytest.approx([5.7, 6, 0])
    assert check_advantages(compute_masked_gae)
    assert (
        get_fault_kinds(compute_gae_with_mask_leak)
        == get_fault_kinds(compute_gae_with_mask_leak, gamma=1, gae_lambda=0.95)
        == ["mask"]
    )
    assert get_fault_kinds(partial(compute_masked_gae, mistake="decay")) == ["decay"]


@pytest.mark.parametrize(("excludes_padding", "kinds"), [(True, []), (False, ["mask"])])
def test_standardisation_must_exclude_padding(excludes_padding, kinds):
    def estimate_advantages(rewards, values, mask, gamma, lam):
        advantages = compute_masked_gae(rewards, values, mask, gamma, lam)
        selected_advantages = advantages[mask.bool()] if excludes_padding else advantages
        return (advantages - selected_advantages.mean()) / (
            selected_advantages.std() + 1e-8
        ), advantages + values

    assert get_fault_kinds(estimate_advantages) == kinds


def compute_verl_advantages(token_level_rewards, response_mask, index, epsilon=1e-6, config=None):
    scores, groups = token_level_rewards.sum(dim=-1), defaultdict(list)
    for row, group_id in enumerate(index):
        groups[group_id].append(row)
    for row_indices in groups.values():
        scores[row_indices] = (scores[row_indices] - scores[row_indices].mean()) / (
            scores[row_indices].std() + epsilon
        )
    return (scores.unsqueeze(-1) * response_mask,) * 2


def compute_trl_advantages(rewards, num_generations):
    groups = rewards.view(-1, num_generations)
    means = groups.mean(1).repeat_interleave(num_generations)
    return (rewards - means) / (groups.std(1).repeat_interleave(num_generations) + 1e-4)


def compute_rloo(rewards, rloo_k):
    samples = rewards.reshape(rloo_k, -1)
    return (samples - (samples.sum(0) - samples) / (rloo_k - 1)).flatten()


@pytest.mark.parametrize(
    ("function", "estimator"),
    [
        (compute_verl_advantages, "(GRPO), ddof = 1"),
        (compute_trl_advantages, "(GRPO), ddof = 1"),
        (compute_rloo, "(RLOO)"),
        (lambda rewards: rewards - rewards.mean(1, keepdims=True), "group's mean"),
        (lambda rewards: (rewards - rewards.mean(1, keepdims=True)) / rewards.std(), "times"),
        (lambda rewards: (rewards - rewards.mean()) / (rewards.std() + 1e-8), "(GRPO), ddof = 0"),
    ],
)
def test_group_estimators_are_identified(function, estimator):
    result = check_advantages(function)
    assert result
    assert estimator in result.implementation["Estimator"]


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (partial(compute_verl_advantages, epsilon=0), "not finite"),
        (lambda rewards, group_ids: rewards - rewards.mean(), "groups"),
        (lambda rewards, rloo_k: -compute_rloo(rewards, rloo_k), "wrong sign"),
        (lambda rewards: rewards - (rewards.sum() - rewards) / len(rewards), "baseline"),
        (lambda rewards: (rewards - rewards.mean()) / (rewards.var() + 1e-8), "scale"),
        (lambda rewards: rewards, "no baseline"),
        (lambda rewards: rewards - np.median(rewards), "unknown"),
    ],
)
def test_group_mistakes_are_identified(function, kind):
    assert get_fault_kinds(function) == [kind]


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (None, TypeError, "expected the function"),
        (lambda r, v: r, TypeError, "no input for 'r'.*next_values"),
        (lambda *arrays: 0, TypeError, "none is called rewards"),
        (lambda rewards, values, lam: 0, TypeError, "uses: gamma="),
        (lambda rewards, gamma, lam: 0, TypeError, "none is called values"),
        (lambda rewards, values, dones, mask, gamma, lam: 0, TypeError, "no input for 'mask'"),
        (lambda rewards, values, gamma, lam: None, ValueError, "returned None"),
        (lambda rewards, values, gamma, lam: 0.0, ValueError, "shape"),
        (lambda rewards, values, gamma, lam: (), ValueError, "shape"),
        (lambda rewards, group_size: 0.0, ValueError, "shape"),
    ],
)
def test_a_function_that_cannot_be_called_is_an_error(function, error, message):
    with pytest.raises(error, match=message):
        check_advantages(function)
