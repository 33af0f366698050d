"""Regenerate the pictures of lesson.md, watching.md and `minegrid solve`, and the README's GIF.

    python docs/make_figures.py

Needs the `train` extra, and no display.
"""

import io
from pathlib import Path

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
from PIL import Image

from gym_minegrid import exact
from gym_minegrid.drawing.board import Board, surface_to_array
from gym_minegrid.files import write_atomically
from minegrid_agents import (
    PRESETS,
    REINFORCE,
    PeriodicCallback,
    action_probabilities,
    train_population,
)
from minegrid_cli.commands.solve import solve
from minegrid_cli.windows.lesson.scene import Lesson
from minegrid_cli.windows.replays import Checkpoint, Replay
from minegrid_cli.windows.scene import draw_scene, get_window_size
from minegrid_cli.windows.viewer import LEARNING_SECONDS, Viewer
from minegrid_cli.windows.window import record_gif

import pygame  # isort: skip  (after gym_minegrid.drawing, which suppresses its banner)

IMAGE_DIRECTORY = Path(__file__).parent / "images"
ENV = gym.make("MineGrid6x6-v0")
STEPS, SEED_COUNT = 100_000, 100
# Settings are explicit, so that the lesson's description does not depend on REINFORCE's defaults.
TEXTBOOK_SETTINGS = PRESETS["textbook"] | {"learning_rate": 1e-3}
CRITIC_SETTINGS = TEXTBOOK_SETTINGS | {"baseline": "critic", "critic_rate": 0.1}
BATCH_SETTINGS = CRITIC_SETTINGS | {"episodes_per_update": 8, "scale_advantages": True}
ENTROPY_SETTINGS = BATCH_SETTINGS | {"bonus": "entropy", "ent_coef": 0.1, "ent_schedule": "anneal"}
ABLATIONS = {
    "textbook": TEXTBOOK_SETTINGS,
    "+ critic": CRITIC_SETTINGS,
    "+ batches and scaling": BATCH_SETTINGS,
    "+ entropy bonus": ENTROPY_SETTINGS,
    "log barrier instead": ENTROPY_SETTINGS
    | {"bonus": "log-barrier", "ent_coef": 0.3, "episodes_per_update": 4},
}


def save_image(image, name):
    image.convert("RGB").save(buffer := io.BytesIO(), "PNG", optimize=True)
    write_atomically(IMAGE_DIRECTORY / name, buffer.getvalue())


def take_screenshot(scene, controls=()):
    surface = pygame.Surface(get_window_size(scene, list(controls)), depth=32)
    draw_scene(scene, list(controls), surface)
    return Image.fromarray(surface_to_array(surface))


def draw_lesson_figures():
    for demo_number in (1, 4, 6):
        lesson = Lesson(demo_number)
        while not lesson.finished:
            lesson.update(1)
        image = take_screenshot(lesson, lesson.get_controls())
        save_image(
            image if demo_number == 1 else image.crop((0, 0, image.width, 338)),
            f"lesson-{demo_number}.png",
        )


def train_policies(settings):
    """Return every seed's final policy, their exact evaluations, and the median seed."""
    policies = train_population(
        "MlpPolicy", ENV, STEPS, seeds=range(SEED_COUNT), **settings
    ).policies
    evaluations = [exact.evaluate(ENV, policy) for policy in policies]
    return (
        policies,
        evaluations,
        int(np.argsort([result.value for result in evaluations])[(SEED_COUNT - 1) // 2]),
    )


def draw_ablation_figure():
    """Draw every seed's final value under each setting."""
    optimal_value = exact.solve(ENV).value
    figure, (map_axes, value_axes) = plt.subplots(
        2, len(ABLATIONS), figsize=(12, 5.2), sharey="row", layout="constrained"
    )
    for (name, settings), map_axis, value_axis in zip(
        ABLATIONS.items(), map_axes, value_axes, strict=True
    ):
        policies, evaluations, seed = train_policies(settings)
        greedy_evaluations = [exact.evaluate(ENV, exact.greedy(policy)) for policy in policies]
        values = np.array([result.value for result in evaluations])
        board = Board(ENV.unwrapped.world, (500, 500), 80)
        map_axis.imshow(
            surface_to_array(
                board.render_background(
                    policy=policies[seed], visitation=evaluations[seed].visitation
                )
            )
        )
        map_axis.set_title(name, weight="bold")
        map_axis.axis("off")
        value_axis.axhline(optimal_value, color="grey", linewidth=0.8)
        value_axis.scatter(range(SEED_COUNT), np.sort(values), s=9, color="#2563eb")
        goal_count = sum(result.success_rate > 0.5 for result in greedy_evaluations)
        optimal_count = sum(result.regret < 1e-6 for result in greedy_evaluations)
        value_axis.set(
            xticks=[],
            xlabel=f"goal: {goal_count} of {SEED_COUNT}\noptimal: {optimal_count} of {SEED_COUNT}",
        )
        value_axis.spines[["top", "right"]].set_visible(False)
        print(
            f"{name}: goal {goal_count}, optimal {optimal_count}, median value {values[seed]:.2f}"
        )
    value_axes[0].set_ylabel("exact value of each seed, sorted")
    figure.savefig(image_buffer := io.BytesIO(), dpi=100)
    save_image(Image.open(image_buffer), "lesson-minegrid.png")


class PolicyRecorder(PeriodicCallback):
    def __init__(self):
        super().__init__(every=1000)
        self.policies = {}

    def visit(self):
        self.policies[self.num_timesteps // 1000] = action_probabilities(self.model)


def record_checkpoints(settings):
    """Return the median seed's checkpoints, denser early on, where the policy changes most."""
    recorder, seed = PolicyRecorder(), train_policies(settings)[2]
    REINFORCE("MlpPolicy", ENV, seed=seed, **settings).learn(STEPS, recorder)
    checkpoint_indices = [0, 2, 4, 6, 8, 10, 12, 14, 17, 20, 25, 30, 40, 50, 75, 100]
    return [
        Checkpoint(f"{1000 * checkpoint_index:,} steps", recorder.policies[checkpoint_index])
        for checkpoint_index in checkpoint_indices
    ]


def draw_viewer_figures():
    checkpoints = {
        "textbook REINFORCE, median seed": record_checkpoints(TEXTBOOK_SETTINGS),
        "default REINFORCE, median seed": record_checkpoints({}),
    }
    viewer = Viewer([Replay(ENV.spec.id, ENV, checkpoints)], learning=True)
    viewer.size = 680, 470
    write_atomically(
        IMAGE_DIRECTORY / "minegrid.gif", record_gif(viewer, max_seconds=LEARNING_SECONDS + 2.4)
    )
    viewer = Viewer([Replay(ENV.spec.id, ENV, checkpoints)])
    for _ in range(7):
        viewer.update(1)
    save_image(take_screenshot(viewer, viewer.get_controls()), "watch.png")


if __name__ == "__main__":
    solve(out=IMAGE_DIRECTORY / "solve.png")
    draw_lesson_figures()
    draw_ablation_figure()
    draw_viewer_figures()
