"""The graders of lab 4."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gym_minegrid.testing import check_advantages, check_policy_loss
from marking import Gradebook, assert_close, assert_passed

marks = Gradebook()

DDOF_HINT = "Divide the sum of squared deviations by n − 1, not by n."


@marks.register_exercise("4.1")
def grade_manual_advantages(rloo_advantage: Any, grpo_advantage: Any) -> str:
    rewards = np.array([0.97, 0.96, 0.96, 0.96])
    centred_rewards, options = rewards[0] - rewards.mean(), {"tolerance": 1e-3, "reveal": False}
    mistakes = {"The baseline leaves out the response's own reward.": centred_rewards}
    hint = "Subtract the mean of the other three rewards."
    expected = rewards[0] - rewards[1:].mean()
    assert_close(rloo_advantage, expected, "`rloo_advantage`", mistakes, hint=hint, **options)
    mistakes = {
        DDOF_HINT: centred_rewards / rewards.std(),
        "Divide by the std too.": centred_rewards,
    }
    hint = "Subtract the mean of all four rewards, and divide by their std."
    expected = centred_rewards / rewards.std(ddof=1)
    assert_close(grpo_advantage, expected, "`grpo_advantage`", mistakes, hint=hint, **options)
    return "both are right."


@marks.register_exercise("4.2")
def grade_advantages(compute_rloo: Callable[..., Any], compute_grpo: Callable[..., Any]) -> str:
    rewards = np.array([[1.0, 0, 5], [2, 3, 7]])
    centred_rewards = rewards - rewards.mean(1, keepdims=True)
    label = f"for the rewards {rewards.tolist()}, the advantages of"
    hint = "Each row is one group, with its own statistics."
    mistakes = {
        "The baseline leaves out the response's own reward.": centred_rewards,
        "Return the advantages, not the baselines.": rewards - 1.5 * centred_rewards,
    }
    actual = compute_rloo(torch.tensor(rewards))
    assert_close(actual, 1.5 * centred_rewards, f"{label} RLOO", mistakes, hint=hint)
    mistakes = {
        DDOF_HINT: centred_rewards / rewards.std(1, keepdims=True),
        "Divide by the std, not the variance.": centred_rewards
        / rewards.var(1, ddof=1, keepdims=True),
    }
    actual, stds = compute_grpo(torch.tensor(rewards)), rewards.std(1, ddof=1, keepdims=True)
    assert_close(actual, centred_rewards / stds, f"{label} GRPO", mistakes, hint=hint)
    assert_passed(check_advantages(compute_rloo))
    assert_passed(check_advantages(compute_grpo))
    return "both are right, also for a group of equal rewards."


@marks.register_exercise("4.3")
def grade_losses(compute_sum: Callable[..., Any], compute_mean: Callable[..., Any]) -> str:
    log_probs = np.array([[-0.5, -1.0, -2.0], [-0.25, -3.0, -4.0]])
    advantages, mask = np.array([2.0, -1.0]), np.array([[1.0, 1, 1], [1, 0, 0]])
    response_losses = -advantages * (log_probs * mask).sum(1)
    for name, compute_loss, divisors in (
        ("sum", compute_sum, 1),
        ("mean", compute_mean, mask.sum(1)),
    ):
        expected = (response_losses / divisors).mean()
        mistakes = {
            "The optimizer minimises, so the loss needs a minus sign.": -expected,
            "Padding is included. Multiply by the mask.": np.mean(
                -advantages * log_probs.sum(1) / divisors
            ),
            "Take the mean over the responses, not the sum.": 2 * expected,
            "That divides by the padded length.": response_losses.mean() / 3,
            "That is one mean over all the batch's tokens.": response_losses.sum() / mask.sum(),
        }
        actual = compute_loss(*map(torch.tensor, (log_probs, advantages, mask)))
        hint = "Reduce over each response's tokens first, and then over the responses."
        assert_close(actual, expected, f"L_{name} of two responses", mistakes, hint=hint)
        assert_passed(check_policy_loss(compute_loss))
    return "both losses and their gradients are right, and padding has no effect."
