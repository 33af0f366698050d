"""The graders of lab 3."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from gym_minegrid import exact
from gym_minegrid.testing import check_advantages, check_command, check_policy_loss
from marking import Gradebook, IncorrectAnswer, assert_close, assert_passed, to_array

with warnings.catch_warnings():  # suppress tqdm's warning about its unused notebook widget
    warnings.filterwarnings("ignore", "IProgress not found")
    from minegrid_agents import train_population

marks = Gradebook()

# Exercise 3.4 is graded on held-out seeds, disjoint from the student's tuning seeds.
CLIFF_STEPS, CLIFF_SEEDS, CLIFF_MIN_SUCCESSES = 10_000, range(1000, 1020), 16


@marks.register_exercise("3.1")
def grade_gae(gae: Callable[..., Any]) -> str:
    # Call `gae` directly first, so that an exception has the student's own traceback.
    arrays = np.ones(3), np.ones(3), np.ones(3), np.zeros(3), np.zeros(3)
    to_array(gae(*arrays, 0.9, 0.5), "for three steps, the result", (3,))
    return assert_passed(check_advantages(gae))


@marks.register_exercise("3.2")
def grade_clipped_weights(weights: Any) -> str:
    ratios, advantages = np.array([1.1, 1.5, 0.5, 1.5, 0.5]), np.array([2, 2, 2, -2, -2])
    unclipped_weights, is_outside_clip_range = ratios * advantages, abs(ratios - 1) > 0.2
    has_improved = np.sign(ratios - 1) == np.sign(advantages)
    expected = np.where(is_outside_clip_range & has_improved, 0, unclipped_weights)
    mistakes = {
        "Those are the weights with no clipping.": unclipped_weights,
        "A ratio that changed opposite to A's sign has a gradient.": unclipped_weights
        * ~is_outside_clip_range,
        "Those are the objective's values. Where it is flat, the weight is 0.": np.where(
            expected == 0, ratios.clip(0.8, 1.2) * advantages, expected
        ),
    }
    hint = "For each, ask whether ρ has already moved by more than ε in the direction of A's sign."
    assert_close(weights, expected, "`weights`", mistakes, hint=hint, reveal=False)
    return "all five are right."


@marks.register_exercise("3.3")
def grade_loss(compute_clipped_loss: Callable[..., Any]) -> str:
    actual = compute_clipped_loss(
        torch.zeros(3, requires_grad=True), torch.zeros(3), torch.ones(3), 0.2
    )
    to_array(actual, "the loss", ())
    report = assert_passed(check_policy_loss(compute_clipped_loss))
    assert_close(
        actual, -1, "for three ratios of 1 and advantages of 1, the loss", hint="Take the mean."
    )
    return report


@marks.register_exercise("3.4")
def grade_tuning(options: dict[str, Any], option_overrides: Any) -> str:
    if not isinstance(option_overrides, dict):
        raise IncorrectAnswer(
            f"`option_overrides` should be a dict of options, not {option_overrides!r:.60}."
        )
    options = options | option_overrides
    env = gym.make("CliffWalking-v1", max_episode_steps=200)
    population = train_population("MlpPolicy", env, CLIFF_STEPS, seeds=CLIFF_SEEDS, **options)
    evaluations = [exact.evaluate(env, exact.greedy(policy)) for policy in population.policies]
    success_count = sum(evaluation.length < 200 for evaluation in evaluations)
    summary = f"{success_count} of {len(evaluations)} new seeds reach the goal"
    if success_count < CLIFF_MIN_SUCCESSES:
        raise IncorrectAnswer(
            f"{summary}, and {CLIFF_MIN_SUCCESSES} are needed. The budget may be just 50 episodes: "
            "increase the number of updates, and the sample efficiency of each."
        )
    return f"{summary}."


@marks.register_exercise("3.5")
def grade_trainer(script_path: str) -> str:
    return assert_passed(
        check_command([sys.executable, script_path, "{env}", "--gamma", "0.9"], gamma=0.9)
    )
