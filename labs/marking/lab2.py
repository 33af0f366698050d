"""The graders of lab 2."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from gym_minegrid import exact
from gym_minegrid.testing import check_advantages
from marking import Gradebook, IncorrectAnswer, assert_close, assert_passed, to_array

marks = Gradebook()

CORRIDOR = gym.make("Corridor7-v0")


def _assert_unbiased(
    estimator: Any,
    hints_by_verdict: dict[str, str],
    env: Any = CORRIDOR,
    batches: int = 1500,
    **options: Any,
) -> exact.GradientCheck:
    """:param hints_by_verdict: the hint for each verdict with a common cause in this exercise"""

    def estimate(episodes: list[exact.Episode], policy: np.ndarray) -> np.ndarray:
        return to_array(estimator(episodes, policy), "the estimate", policy.shape)

    result = exact.check_gradient(env, estimate, batches=batches, **options)
    if not result.passed:
        hint = hints_by_verdict.get(result.verdict, "")
        raise IncorrectAnswer(f"its mean does not match the exact gradient. {hint}\n\n{result}")
    return result


@marks.register_exercise("2.1")
def grade_discount(estimator: Any) -> str:
    hints_by_verdict = {
        "no gamma^t": "Multiply the return of step t by γ^t.",
        "rescaled": "Every weight is off by one factor. The first step is t = 0.",
    }
    return f"\n{_assert_unbiased(estimator, hints_by_verdict)}"


@marks.register_exercise("2.2")
def grade_baseline(
    compute_leave_one_out_baselines: Callable[..., Any], make_baseline_estimator: Callable[..., Any]
) -> str:
    label, episode_returns = "compute_leave_one_out_baselines([1, 2, 6])", np.array([1.0, 2.0, 6.0])
    mistakes = {
        "An episode's own return must be left out of its baseline.": [3, 3, 3],
        "Divide by the batch size minus 1.": [8 / 3, 7 / 3, 1],
        "Return the baselines. The caller subtracts them.": [-3, -1.5, 4.5],
    }
    hint = "Each entry is the mean of all the other entries."
    assert_close(
        compute_leave_one_out_baselines(episode_returns), [4, 3.5, 1.5], label, mistakes, hint=hint
    )
    label, hint = "compute_leave_one_out_baselines([1, 5])", "It must work for a batch of any size."
    assert_close(compute_leave_one_out_baselines(np.array([1.0, 5.0])), [5, 1], label, hint=hint)
    return f"\n{_assert_unbiased(make_baseline_estimator(compute_leave_one_out_baselines), {})}"


@marks.register_exercise("2.3")
def grade_gae(gae: Callable[..., Any]) -> str:
    # Call `gae` directly first, so that an exception has the student's own traceback.
    to_array(gae(np.zeros(3), np.ones(4), 0.9, 0.5), "for three steps, the result", (3,))
    return assert_passed(check_advantages(gae))


@marks.register_exercise("2.4")
def grade_importance_ratio(
    make_off_policy_estimator: Callable[..., Any], compute_correction: Callable[..., Any]
) -> str:
    policy, behaviour_policy = np.tile([0.35, 0.65], (7, 1)), np.tile([0.45, 0.55], (7, 1))
    hints_by_verdict = {
        "surrogate": "A step's own ratio does not account for the steps before and after it.",
        "biased": "Multiply π/μ, not μ/π, over the actions that the episode took.",
    }
    estimator = make_off_policy_estimator(compute_correction, behaviour_policy)
    result = _assert_unbiased(
        estimator, hints_by_verdict, policy=policy, behaviour=behaviour_policy, batches=2000
    )
    return f"\n{result}"


@marks.register_exercise("2.5")
def grade_natural_gradient(compute_natural_gradient: Callable[..., Any]) -> str:
    policy = np.random.default_rng(0).dirichlet([4, 4], size=7)
    evaluation = exact.evaluate(CORRIDOR, policy)
    with np.errstate(all="ignore"):
        direction = compute_natural_gradient(
            evaluation.gradient, evaluation.discounted_visitation, policy.copy()
        )
    direction = to_array(direction, "the result", policy.shape)

    def multiply_by_fisher(x: np.ndarray) -> np.ndarray:
        fisher = np.eye(2) * policy[:, None] - policy[:, :, None] * policy[:, None]
        return np.einsum("s,sab,sb->sa", evaluation.discounted_visitation, fisher, x)

    mistakes = {"That is the vanilla gradient.": multiply_by_fisher(evaluation.gradient)}
    label, hint = "F times your result, which should be ∇J,", "Divide by both d(s) and π(a|s)."
    assert_close(
        multiply_by_fisher(direction),
        evaluation.gradient,
        label,
        mistakes,
        hint=hint,
        tolerance=1e-7,
    )
    return "F times your result is the exact gradient."


@marks.register_exercise("2.6")
def grade_learned_baseline(update_parameters: Callable[..., Any]) -> str:
    label = "for one step to the right, with θ = 0, w = −3, α = 0.1 and α_w = 0.5, (θ, w)"
    mistakes = {
        "The baseline is not subtracted in θ's step.": [-0.05, -2],
        "Compute δ once, before updating w, and use it for both.": [0.05, -2],
        "The update of θ has the wrong sign.": [-0.1, -2],
        "The last step has a return of −1, not 0.": [0.15, -1.5],
    }
    hint = "Here G = −1, so δ = 2."
    assert_close(update_parameters(0.0, -3.0, [1], 0.1, 0.5), [0.1, -2], label, mistakes, hint=hint)
    label = "for one step to the left, with σ(θ) = 0.75, w = 0, α = 1 and α_w = 0, (θ, w)"
    hint = "∇log π is 1 − σ(θ) after a right step, and −σ(θ) after a left one."
    assert_close(
        update_parameters(np.log(3), 0.0, [0], 1.0, 0.0), [np.log(3) + 0.75, 0], label, hint=hint
    )
    label = "for three steps, with θ = w = 0, α = 0 and α_w = 0.5, (θ, w)"
    hint = "The returns are −3, −2 and −1, in that order, and w is updated after each."
    assert_close(update_parameters(0.0, 0.0, [1, 0, 1], 0.0, 0.5), [0, -1.375], label, hint=hint)

    def estimate(episodes: list[exact.Episode], policy: np.ndarray) -> np.ndarray:
        theta, learning_rate = np.log(policy[0, 1] / policy[0, 0]).item(), 1e-9
        final_thetas = [
            update_parameters(theta, -10.0, episode.actions.tolist(), learning_rate, 0.0)[0]
            for episode in episodes
        ]
        return np.array([[-1, 1]]) * (np.mean(final_thetas) - theta) / learning_rate

    _assert_unbiased(estimate, {}, gym.make("ShortCorridor-v0"), 500, policy=[[0.75, 0.25]])
    return "for a small α, its mean step is α times the exact gradient."
