"""Six demonstrations. Every number in a caption is computed from the run that it describes."""

import math
from functools import cache, partial
from typing import NamedTuple

from gym_minegrid.drawing.theme import format_number
from gym_minegrid.learner import LEFT, RIGHT
from minegrid_cli.windows.lesson.history import (
    EPISODE_COUNT,
    FAILURE_THRESHOLD,
    SEED_COUNT,
    START_CELL,
    History,
    LessonConfig,
    compute_failure_rate,
)

# Seeds that illustrate each outcome; the captions report the outcome's frequency.
LOCAL_OPTIMUM_SEED = 2767
OVERSHOOT_SEED = 2736
_FAILURE_TEXT = f"of {SEED_COUNT:,} seeds end with J below {FAILURE_THRESHOLD}"
_format_signed = partial(format_number, spec="+.2f")


class Demo(NamedTuple):
    title: str
    caption: str
    histories: list[History]  # displayed in sequence


def _format_result(history: History) -> str:
    value, p_right = (
        history.final_snapshot.expected_return,
        history.final_snapshot.policy[START_CELL, RIGHT],
    )
    return f"J = {value:.2f} with π(right) = {p_right:.2f} at s2"


def _format_failure_rate(history: History) -> str:
    return f"{compute_failure_rate(history.config.learning_rate, history.config.use_critic):.1%}"


@cache
def make_credit_demo() -> Demo:
    history = History(LessonConfig(actions=(LEFT, *[RIGHT] * 5)), 1)
    left_update, _, right_update, *_ = (
        _format_signed(step.delta_theta) for step in history.episodes[0]
    )
    caption = (
        "The robot steps left, turns round and reaches the goal. Every action is reinforced, even "
        "the wrong one, in proportion to the return that followed it. At s2 the left action "
        f"updates θ by {left_update} and the later right action by {right_update}, so the net "
        f"update is only {_format_signed(history.final_snapshot.theta[START_CELL])}."
    )
    return Demo("Credit assignment", caption, [history])


@cache
def make_worse_exit_demo() -> Demo:
    history = History(LessonConfig(actions=(LEFT, LEFT)), 1)
    theta = [_format_signed(value) for value in history.final_snapshot.theta]
    caption = (
        "Two steps left reach the small exit. The return is positive, so both actions become more "
        f"probable: θ(s2) falls to {theta[START_CELL]} and θ(s1) to {theta[START_CELL - 1]}. "
        "With no baseline, the update does not compare this return with better ones."
    )
    return Demo("The worse exit is reinforced too", caption, [history])


@cache
def make_local_optimum_demo() -> Demo:
    history = History(LessonConfig(seed=LOCAL_OPTIMUM_SEED), EPISODE_COUNT)
    caption = (
        "Early visits to the small exit make it more probable, which causes more visits. After "
        f"{EPISODE_COUNT} episodes {_format_result(history)}, so the goal is seldom explored. Seed "
        f"{LOCAL_OPTIMUM_SEED} was chosen to show this; {_format_failure_rate(history)} "
        f"{_FAILURE_TEXT}."
    )
    return Demo("Premature convergence", caption, [history])


@cache
def make_baseline_demo() -> Demo:
    [no_baseline_run] = make_local_optimum_demo().histories
    critic_run = History(no_baseline_run.config._replace(use_critic=True), EPISODE_COUNT)
    caption = (
        "The random numbers of demonstration 3, without a critic and then with one. Once V "
        "predicts the small exit's return, its advantage is near 0, and the agent finds the goal: "
        f"{_format_result(critic_run)}. Seed {LOCAL_OPTIMUM_SEED} was chosen to show this; "
        f"with the critic {_format_failure_rate(critic_run)} {_FAILURE_TEXT}, against "
        f"{_format_failure_rate(no_baseline_run)} without."
    )
    return Demo("A baseline reduces variance", caption, [no_baseline_run, critic_run])


@cache
def make_advantage_demo() -> Demo:
    config = LessonConfig(
        actions=(LEFT, LEFT), initial_theta=math.log(0.81 / 0.19), initial_value=0.65
    )
    no_baseline_run, critic_run = History(config, 1), History(config._replace(use_critic=True), 1)
    no_baseline_step, critic_step = no_baseline_run.episodes[0][0], critic_run.episodes[0][0]
    caption = (
        f"A policy with π(left) = {critic_step.p_left:.2f} at s2 happens to take the small exit. "
        "With no baseline that action is reinforced: "
        f"Δθ(s2) = {_format_signed(no_baseline_step.delta_theta)} and π(left) rises to "
        f"{no_baseline_run.final_snapshot.policy[START_CELL, LEFT]:.2f}. A critic that "
        f"predicted {critic_step.baseline:.2f} gives an advantage of "
        f"{_format_signed(critic_step.advantage)}: Δθ(s2) = "
        f"{_format_signed(critic_step.delta_theta)} and π(left) falls to "
        f"{critic_run.final_snapshot.policy[START_CELL, LEFT]:.2f}."
    )
    return Demo("A negative advantage", caption, [no_baseline_run, critic_run])


@cache
def make_learning_rate_demo() -> Demo:
    low_rate_run, high_rate_run = (
        History(LessonConfig(lr, seed=OVERSHOOT_SEED), EPISODE_COUNT) for lr in (1, 2)
    )
    caption = (
        "The same random numbers twice. With α = 1 the agent reaches J = "
        f"{low_rate_run.final_snapshot.expected_return:.2f}. With α = 2 early gradient noise "
        "drives θ(s2) to "
        f"{format_number(high_rate_run.final_snapshot.theta[START_CELL], '.1f')}, where right is "
        f"seldom sampled, and J stays at {high_rate_run.final_snapshot.expected_return:.2f}. "
        f"Seed {OVERSHOOT_SEED} was chosen to show this; with α = 2, "
        f"{_format_failure_rate(high_rate_run)} {_FAILURE_TEXT}, against "
        f"{_format_failure_rate(low_rate_run)} with α = 1."
    )
    return Demo("Too large a learning rate", caption, [low_rate_run, high_rate_run])


DEMOS = {
    1: make_credit_demo,
    2: make_worse_exit_demo,
    3: make_local_optimum_demo,
    4: make_baseline_demo,
    5: make_advantage_demo,
    6: make_learning_rate_demo,
}
DEMO_LABELS = "credit", "worse exit", "convergence", "baseline", "advantage", "learning rate"
