"""The graders of lab 1."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from gym_minegrid import exact
from gym_minegrid.learner import GAMMA, LEFT, RIGHT, Learner
from marking import Gradebook, IncorrectAnswer, assert_close, to_array

marks = Gradebook()

SIGN_HINT = "The sign is inverted."


def _run_corridor_episode(actions: list[int], theta: Any = 0) -> tuple[np.ndarray, ...]:
    """Return the states, rewards, returns and change of θ, from the lesson's learner."""
    learner = Learner(learning_rate=1)
    learner.theta += theta
    episode = learner.play(draws=np.array(actions))
    learner.push(episode, returns := learner.score(episode))
    states, rewards = zip(
        *((theta_update.cell[0], theta_update.reward[0]) for theta_update in episode), strict=True
    )
    return np.array(states), np.array(rewards), returns[:, 0], learner.theta[0] - theta


def _compute_returns(rewards: np.ndarray) -> np.ndarray:
    """Only the last reward of a corridor episode is nonzero."""
    return rewards[-1] * GAMMA ** np.arange(len(rewards))[::-1]


def _assert_mean_gradient(compute_episode_gradient: Callable[..., np.ndarray]) -> str:
    def estimate(episodes: list[exact.Episode], policy: np.ndarray) -> np.ndarray:
        return np.mean(
            [compute_episode_gradient(policy, s, a, _compute_returns(r)) for s, a, r in episodes],
            axis=0,
        )

    result = exact.check_gradient(gym.make("Corridor7-v0"), estimate, batches=400)
    if result.verdict != "no gamma^t":
        raise IncorrectAnswer(f"it is correct on one episode, but not in expectation.\n{result}")
    return "its mean over thousands of episodes is the step that the solver computes."


@marks.register_exercise("1.1")
def grade_manual_update(returns: Any, theta_changes: Any) -> str:
    _, rewards, expected, expected_change = _run_corridor_episode([RIGHT, LEFT, LEFT, LEFT])
    mistakes = {
        "They are in reverse order: G_0 comes first.": expected[::-1],
        "The last reward is not discounted: G_3 = r_3.": GAMMA * expected,
        "Each step back multiplies by γ = 0.9.": np.full(4, rewards.sum()),
    }
    hint = "Start from the last step, and work backward."
    assert_close(returns, expected, "`returns`", mistakes, hint=hint, tolerance=1e-3, reveal=False)
    mistakes = {
        SIGN_HINT: -expected_change[1:4],
        "∇log π is ±0.5 here, not ±1.": 2 * expected_change[1:4],
    }
    hint = "A left step lowers θ. The agent is in s2 twice, and the two updates add up."
    assert_close(
        theta_changes,
        expected_change[1:4],
        "`theta_changes`",
        mistakes,
        hint=hint,
        tolerance=1e-3,
        reveal=False,
    )
    return "the library's own learner gets the same numbers."


@marks.register_exercise("1.2")
def grade_returns(compute_returns_to_go: Callable[..., Any]) -> str:
    expected = np.array([1.25, 4.5, 5, 6])
    mistakes = {
        "They are in reverse order: G_0 comes first.": expected[::-1],
        "The discount is not applied.": [9, 10, 8, 6],
        "G_t discounts from step t, not from step 0.": expected * 0.5 ** np.arange(4),
        "G_t sums the rewards from step t on, not those before it.": [-1, 1.5, 2.75, 7.375],
        "The result was rounded: an array made like `rewards` holds only integers.": [1, 4, 5, 6],
    }
    label, hint = "compute_returns_to_go([-1, 2, 2, 6], 0.5)", "Use G_t = r_t + γ G_{t+1}."
    assert_close(
        compute_returns_to_go(np.array([-1, 2, 2, 6]), 0.5), expected, label, mistakes, hint=hint
    )

    env = gym.make("MineGrid6x6-v0")
    solution = exact.solve(env)
    env.reset()
    rewards = np.array([env.step(action)[1] for _, action in solution.route], float)
    input_copy = rewards.copy()
    initial_return = to_array(compute_returns_to_go(input_copy, 0.99), "the result", rewards.shape)[
        0
    ]
    assert_close(initial_return, solution.value, "G_0 of MineGrid's optimal trajectory", hint=hint)
    assert_close(
        input_copy, rewards, "`rewards`, after the call,", hint="Put the returns in a new array."
    )
    return (
        f"for the optimal trajectory on MineGrid, you and the solver both get {solution.value:.2f}."
    )


@marks.register_exercise("1.3")
def grade_theta_update(compute_theta_update: Callable[..., Any]) -> str:
    theta = np.array([0, 0.5, -1, 0.8, 0.3, -0.4, 0])
    actions = [RIGHT, LEFT, LEFT, LEFT]
    states, _, returns, expected = _run_corridor_episode(actions, theta)
    last_visit_update = _run_corridor_episode([LEFT, LEFT], theta)[3]
    last_visit_update[3] = expected[3]
    mistakes = {
        SIGN_HINT: -expected,
        "Return the change alone. The caller adds it to θ.": theta + expected,
        "Sum the updates; do not average them.": expected / len(actions),
        "s2 is visited twice, and only the last update is kept. Add each one in a loop: "
        "`array[states] += ...` also keeps only the last.": last_visit_update,
    }
    input_copy = theta.copy()
    theta_update = compute_theta_update(input_copy, states, np.array(actions), returns)
    assert_close(
        input_copy, theta, "`theta`, after the call,", hint="Do not modify `theta` in place."
    )
    label = f"with θ = {theta}, the step for the episode of exercise 1.1"
    hint = "∇log π is 1 − π(right) after a right step, and −π(right) after a left one."
    assert_close(theta_update, expected, label, mistakes, hint=hint)
    if not isinstance(theta_update, np.ndarray):
        raise IncorrectAnswer(
            "the numbers are right. Return them as a NumPy array, so that α can scale it."
        )

    def compute_episode_gradient(policy: np.ndarray, *episode: np.ndarray) -> np.ndarray:
        # θ = logit(right) - logit(left).
        return np.outer(
            compute_theta_update(np.log(policy[:, 1] / policy[:, 0]), *episode), [-1, 1]
        )

    return _assert_mean_gradient(compute_episode_gradient)


@marks.register_exercise("1.4")
def grade_network(make_network: Callable[[], Any]) -> str:
    model = make_network()
    if not isinstance(model, nn.Sequential):
        raise IncorrectAnswer(f"it should return an nn.Sequential, not {model!r:.60}.")
    if isinstance(model[-1], nn.Softmax | nn.LogSoftmax | nn.ReLU):
        raise IncorrectAnswer(
            "the last layer should be Linear. Logits may be any numbers, of either sign."
        )
    if (layer_types := [type(layer).__name__ for layer in model]) != ["Linear", "ReLU"] * 2 + [
        "Linear"
    ]:
        raise IncorrectAnswer(
            f"it needs three Linear layers with a ReLU between each two, but has {layer_types}."
        )
    layer_sizes = [(layer.in_features, layer.out_features) for layer in model[::2]]
    if layer_sizes != [(36, 128), (128, 128), (128, 4)]:
        raise IncorrectAnswer(
            f"the sizes should go 36 → 128 → 128 → 4, but the layers are {layer_sizes}."
        )
    if make_network() is model:
        raise IncorrectAnswer("each call should build a new network, so that runs are independent.")
    return f"it has {sum(parameter.numel() for parameter in model.parameters()):,} parameters."


def _make_episode() -> tuple[torch.Tensor, ...]:
    """Logits [step, action], actions and weights."""
    logits = torch.tensor([[0.5, -1.0, 0.0, 2.0], [1.0, 0.0, 0.3, -0.5], [0.0, 0.7, -0.2, 0.1]])
    return logits, torch.tensor([3, 0, 2]), torch.tensor([2.0, -0.5, 1.5])


@marks.register_exercise("1.5")
def grade_loss(compute_episode_loss: Callable[..., Any]) -> str:
    logits, actions, weights = _make_episode()
    cross_entropy = nn.functional.cross_entropy(logits, actions, reduction="none")
    cross_entropy, action_indices, w = cross_entropy.numpy(), (range(3), actions), weights.numpy()
    expected, wrong_axis_log_probs = (
        cross_entropy @ w,
        logits.log_softmax(0)[action_indices].numpy(),
    )
    mistakes = {
        "The optimizer minimises, so the loss needs a minus sign.": -expected,
        "Sum over the steps. A mean gives a short episode more weight than a long one.": expected
        / 3,
        "It uses π where it needs log π.": -np.exp(-cross_entropy) @ w,
        "It uses the logits where it needs log π.": -logits[action_indices].numpy() @ w,
        "The softmax goes over the actions, which are the last dimension.": -wrong_axis_log_probs
        @ w,
        "Every step is multiplied by every weight. Do the two have one shape?": cross_entropy.sum()
        * w.sum(),
    }
    actual = compute_episode_loss(logits.requires_grad_(), actions, weights)
    hint = "Take one log-probability from each row: that of the action taken."
    assert_close(actual, expected, "the loss of a three-step episode", mistakes, hint=hint)
    if not getattr(actual, "requires_grad", False):
        raise IncorrectAnswer(
            "the value is right, but it has no gradient. Keep it a tensor throughout."
        )

    def compute_episode_gradient(
        policy: np.ndarray, states: Any, actions: Any, returns: Any
    ) -> np.ndarray:
        logits = torch.tensor(np.log(policy[states]), dtype=torch.float32, requires_grad=True)
        compute_episode_loss(
            logits, torch.tensor(actions), torch.tensor(returns).float()
        ).backward()
        return np.eye(len(policy))[states].T @ -logits.grad.numpy()

    return _assert_mean_gradient(compute_episode_gradient)


@marks.register_exercise("1.6")
def grade_update(update_policy: Callable[..., Any]) -> str:
    logits, actions, weights = _make_episode()
    linear_layer = nn.Linear(3, 4, bias=False)  # with one-hot inputs, the weights equal the logits
    linear_layer.weight.data = logits.T.clone()
    optimizer = torch.optim.SGD(linear_layer.parameters(), lr=1)
    previous_change = torch.zeros_like(logits)
    for call_ordinal in ("first", "second"):
        expected_change = weights[:, None] * (torch.eye(4)[actions] - logits.softmax(-1))
        update_policy(linear_layer, optimizer, torch.eye(3), actions, weights)
        mistakes = {
            "No parameter changed. Call `zero_grad`, `backward` and `step`, in order.": logits,
            "The first call's gradient was used again. Clear it first.": logits
            + expected_change
            + previous_change,
            SIGN_HINT: logits - expected_change,
        }
        mistakes = {text: value.numpy() for text, value in mistakes.items()}
        logits, previous_change = logits + expected_change, expected_change
        label, hint = (
            f"the network after a {call_ordinal} call",
            "Take exactly one gradient step on the loss.",
        )
        assert_close(
            linear_layer.weight.T, logits.numpy(), label, mistakes, hint=hint, reveal=False
        )
    return "two calls applied the expected updates to a test network."


@marks.register_exercise("1.7")
def grade_stalling(stalling_value: Any, no_goal_probability: Any) -> str:
    env = gym.make("MineGrid6x6-v0")
    always_up_policy = np.tile([1, 0, 0, 0], (36, 1))
    expected = exact.evaluate(env, always_up_policy).value
    mistakes = {
        "Step t is discounted by 0.99^t, and there are only 100 steps.": -100,
        "Each reward is −1, so the value is negative.": -expected,
        "The first step is not discounted.": 0.99 * expected,
    }
    hint = "Sum 100 terms of a geometric series."
    assert_close(
        stalling_value,
        expected,
        "`stalling_value`",
        mistakes,
        hint=hint,
        tolerance=0.05,
        reveal=False,
    )
    success_rate = exact.evaluate(env, np.full((36, 4), 0.25)).success_rate
    expected = (1 - success_rate) ** 100
    mistakes = {"That is the probability of reaching the goal at least once.": 1 - expected}
    if to_array(no_goal_probability, "`no_goal_probability`", ()) > 1:
        raise IncorrectAnswer(
            "give the probability as a number from 0 to 1, and not as a percentage."
        )
    label, hint = "`no_goal_probability`", "All 100 episodes must miss it, each independently."
    assert_close(
        no_goal_probability, expected, label, mistakes, hint=hint, tolerance=0.002, reveal=False
    )
    return "the solver agrees with both."
