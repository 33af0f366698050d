"""The lesson's numbers, against manually computed reference values."""

import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from gym_minegrid.learner import LEFT, RIGHT, Learner
from minegrid_cli.main import app
from minegrid_cli.windows.lesson import history
from minegrid_cli.windows.lesson.cursor import Cursor
from minegrid_cli.windows.lesson.demos import DEMOS
from minegrid_cli.windows.lesson.history import History, LessonConfig
from minegrid_cli.windows.lesson.scene import Lesson


@pytest.fixture(autouse=True)
def no_display(monkeypatch):
    monkeypatch.setattr("minegrid_cli.windows.window.has_display", lambda: False)


def press_keys(lesson, *keys):
    for key in keys:
        next(control for control in lesson.get_controls() if control.key == key).callback()
        while key != "Space" and not lesson.finished:
            lesson.update(1)


def test_demo_1_prints_its_table():
    lines = CliRunner().invoke(app, "lesson --demo 1").stdout.splitlines()
    cells_by_heading = {line[:8].strip(): line[8:].split() for line in lines}
    assert cells_by_heading["G"] == ["0.59", "0.66", "0.73", "0.81", "0.90", "1.00"]
    assert cells_by_heading["Δθ"][:3] == ["−0.30", "+0.33", "+0.36"]
    assert cells_by_heading["θ"][1] == "0.07"


def test_demos_2_and_5_match_reference_updates():
    assert DEMOS[2]().histories[0].final_snapshot.theta[1:3] == pytest.approx([-0.2, -0.18])
    no_baseline_run, critic_run = DEMOS[5]().histories
    assert no_baseline_run.episodes[0][0].delta_theta == pytest.approx(0.36 * -0.81)
    assert critic_run.episodes[0][0].delta_theta == pytest.approx((0.36 - 0.65) * -0.81)
    left_probabilities = [
        run.final_snapshot.policy[2, LEFT] for run in (no_baseline_run, critic_run)
    ]
    assert left_probabilities == pytest.approx([0.24, 0.16], abs=0.005)


# Percentage of 4,000 seeds with final J < 0.4, measured by an independent simulation.
NO_BASELINE_PERCENT, CRITIC_PERCENT, HIGH_RATE_PERCENT = (
    pytest.approx(percent, abs=2) for percent in (18.5, 7.6, 28.2)
)


def approx(value, tolerance=0.02):
    return pytest.approx(value, abs=tolerance)


@pytest.mark.parametrize(
    ("demo_number", "phrases"),
    [
        (1, {"action updates θ by #": -0.30, "right action by #": 0.36, "is only #": 0.07}),
        (2, {"θ(s2) falls to #": -0.18, "θ(s1) to #": -0.20}),
        (
            3,
            {
                "J = # with": approx(0.36),
                "π(right) = #": approx(0.11),
                "show this; #%": NO_BASELINE_PERCENT,
            },
        ),
        (4, {"J = # with": approx(0.69), "π(right) = #": approx(0.91)}),
        (4, {"with the critic #%": CRITIC_PERCENT, "against #% without": NO_BASELINE_PERCENT}),
        (5, {"π(left) = #": 0.19, "reinforced: Δθ(s2) = #": -0.29, "rises to #": 0.24}),
        (5, {"predicted #": 0.65, "of #: Δθ": -0.29, "# and π(left) falls": approx(0.235, 0.006)}),
        (5, {"falls to #": 0.16}),
        (6, {"reaches J = #": approx(0.68), "θ(s2) to #": approx(-3.5, 0.1), "at #": approx(0.35)}),
        (6, {"with α = 2, #%": HIGH_RATE_PERCENT, "against #% with α = 1": NO_BASELINE_PERCENT}),
    ],
)
def test_captions_match_reference_values(demo_number, phrases):
    caption = DEMOS[demo_number]().caption.replace("−", "-")
    for phrase, value in phrases.items():
        pattern = re.escape(phrase).replace(r"\#", r"([-+]?\d+\.\d+)")
        assert float(re.search(pattern, caption)[1]) == value, phrase


@pytest.mark.parametrize("demo_number", [3, 4, 6])
def test_captions_disclose_selected_seeds(demo_number):
    demo = DEMOS[demo_number]()
    assert f"Seed {demo.histories[0].config.seed} was chosen" in demo.caption


def test_failure_rate_uses_the_same_seeds_as_the_window(monkeypatch):
    monkeypatch.setattr(history, "SEED_COUNT", 12)
    final_values = [
        History(LessonConfig(2, True, seed), 50).final_snapshot.expected_return
        for seed in range(12)
    ]
    assert (
        0 < history.compute_failure_rate.__wrapped__(2, True) == np.mean(np.less(final_values, 0.4))
    )


@pytest.mark.parametrize(("learning_rate", "use_critic"), [(1, False), (0.5, True), (4, True)])
def test_learner_matches_reinforce(learning_rate, use_critic):
    from minegrid_agents import PRESETS, REINFORCE, Episodes

    baseline = "critic" if use_critic else "none"
    settings = PRESETS["textbook"] | {"learning_rate": learning_rate, "baseline": baseline}
    settings["backend"] = "torch"  # the reference backend, which needs no compilation
    models = [
        REINFORCE("TabularPolicy", "Corridor7-v0", **settings | {"critic_rate": 0.3})
        for _ in range(3)
    ]
    learner, rng, truncation_count = (
        Learner(learning_rate, use_critic, agents=3),
        np.random.default_rng(0),
        0,
    )
    for _ in range(40):
        episode = learner.play(rng.random((20, 3)))
        learner.push(episode, learner.score(episode))
        for agent, model in enumerate(models):
            cells, actions, rewards, _, active_mask = (
                np.array(column)[:, agent] for column in zip(*episode, strict=True)
            )
            episode_length = active_mask.sum()
            truncation_count += not rewards.any()
            model.train(
                Episodes(
                    cells[:episode_length],
                    actions[:episode_length],
                    rewards[:episode_length],
                    [episode_length],
                )
            )
            assert learner.theta[agent] == approx(model.policy.theta.tolist(), 1e-4)
            if use_critic:
                assert learner.values[agent] == approx(model.policy.value_table.tolist(), 1e-5)
    assert truncation_count, "some episodes should be truncated"


def test_lesson_runs_without_train_extra(tmp_path):
    script = """
import sys
blocked = "torch numba stable_baselines3 scipy minegrid_agents minegrid_benchmarks"
sys.modules.update(dict.fromkeys(blocked.split()))
from minegrid_cli.main import main
from minegrid_cli.windows.lesson import demos, history
history.SEED_COUNT = 10
assert demos.make_local_optimum_demo().caption
main()
"""
    command = [sys.executable, "-c", script, "lesson", "--demo", "2", "--out", "a.gif"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert Image.open(tmp_path / "a.gif").n_frames > 10


@pytest.mark.parametrize(
    "config",
    [LessonConfig(), LessonConfig(2, True, 1), LessonConfig(8, True, 2), LessonConfig(0.1)],
)
def test_step_records_sum_to_the_parameter_update(config):
    run = History(config, 30)
    for steps, previous_snapshot, next_snapshot in zip(
        run.episodes, run.snapshots, run.snapshots[1:], strict=False
    ):
        deltas = np.bincount([s.cell for s in steps], [s.delta_theta for s in steps], 7)
        assert next_snapshot.theta - previous_snapshot.theta == pytest.approx(deltas, abs=1e-4)
        for step in steps:
            assert step.p_left == pytest.approx(
                1 / (1 + np.exp(previous_snapshot.theta[step.cell])), abs=1e-6
            )
            assert step.action == (LEFT if step.sample < step.p_left else RIGHT)


def test_same_seed_gives_same_samples():
    for first_episode, second_episode in zip(
        *(run.episodes for run in DEMOS[6]().histories), strict=True
    ):
        assert all(
            a.sample == b.sample for a, b in zip(first_episode, second_episode, strict=False)
        )


def test_frames_follow_phase_order():
    cursor, frames = Cursor(DEMOS[2]().histories[0]), []
    for _ in range(6):
        assert not cursor.snapshot.theta.any()
        cursor = cursor.advance_frame()
        frames.append(cursor.phase_and_timestep)
    assert frames == [
        ("rollout", 0),
        ("rollout", 1),
        ("return", 1),
        ("return", 0),
        ("update", 0),
        ("update", 1),
    ]
    assert cursor.snapshot.theta.any()


def test_keyboard_controls():
    lesson = Lesson()
    press_keys(lesson, "Space", "Space")
    assert (lesson.cursor.completed_episodes, lesson.cursor.frame) == (0, 2)
    press_keys(lesson, "Enter", "F")
    assert lesson.cursor.completed_episodes == 51
    press_keys(lesson, "↑", "B", "→")
    assert (lesson.cursor.history.config, lesson.cursor.completed_episodes) == (
        LessonConfig(2, True, 1),
        0,
    )
    assert lesson.previous_cursor.completed_episodes == 51
    press_keys(lesson, "4")
    assert (lesson.cursor.history.config.use_critic, lesson.cursor.completed_episodes) == (True, 50)
    final_value = lesson.cursor.snapshot.expected_return
    press_keys(lesson, "R", "F")
    assert (lesson.demo, lesson.previous_cursor, lesson.cursor.snapshot.expected_return) == (
        None,
        None,
        final_value,
    )
