"""Every window's layout, and real key presses and clicks on a virtual X server."""

import itertools
import shlex
import shutil
import subprocess
import sys
import time

import gymnasium as gym
import pygame
import pytest

from gym_minegrid import generate_layout
from gym_minegrid.env_resolver import EnvDefinition
from minegrid_cli.windows import replays
from minegrid_cli.windows.canvas import Canvas
from minegrid_cli.windows.game import Game
from minegrid_cli.windows.lesson.scene import Lesson
from minegrid_cli.windows.live import watch_training
from minegrid_cli.windows.scene import draw_scene, get_window_size
from minegrid_cli.windows.viewer import Viewer
from minegrid_cli.windows.window import Window, has_display

ENVS = {
    "corridor": EnvDefinition("corridor", "Corridor7-v0"),
    "6x6": EnvDefinition("6x6", "MineGrid6x6-v0"),
    "30x20": EnvDefinition(
        "a long name " * 20, "MineGrid-v0", {"layout": generate_layout(20, 30, seed=0)}
    ),
}


def assert_valid_layout(scene, monkeypatch):
    """No text leaves the window or overlaps other text, at any aspect ratio."""
    drawn_texts, draw_text = [], Canvas.draw_text

    def record_text(canvas, text, *arguments, **options):
        drawn_texts.append((text, rect := draw_text(canvas, text, *arguments, **options)))
        return rect

    monkeypatch.setattr(Canvas, "draw_text", record_text)
    width, height = get_window_size(scene, scene.get_controls())
    for window_size in [(width, height), (width // 2, height // 2), (1900, 500), (600, 1000)]:
        drawn_texts.clear()
        canvas = draw_scene(scene, scene.get_controls(), pygame.Surface(window_size, depth=32))
        assert [text for text, rect in drawn_texts if not canvas.rect.contains(rect)] == []
        # A line's rectangle includes padding above and below the glyphs.
        glyph_rects = [(text, rect.scale_by(1, 0.7)) for text, rect in drawn_texts]
        rect_pairs = itertools.combinations(glyph_rects, 2)
        assert [
            (a, b)
            for (a, first_rect), (b, second_rect) in rect_pairs
            if first_rect.colliderect(second_rect)
        ] == []


@pytest.mark.parametrize("name", ENVS)
@pytest.mark.parametrize("panel_count", [1, 5])
def test_viewer_layout(name, panel_count, monkeypatch):
    replay = replays.make_ascent_replay(ENVS[name], update_count=1)
    replay.checkpoints = {
        f"natural policy gradient {i}": replay.timeline for i in range(panel_count)
    }
    viewer = Viewer([replay], overlays="arrows,values,visits,trail")
    while not viewer.finished:
        viewer.update(1)
    assert_valid_layout(viewer, monkeypatch)


@pytest.mark.parametrize("name", ENVS)
def test_game_layout(name, monkeypatch):
    game = Game(ENVS[name].label, ENVS[name].make())
    while not game.rollout.outcome:
        game.rollout.step(0)
    assert_valid_layout(game, monkeypatch)


@pytest.mark.parametrize("frame_count", [0, 1, 30, 900])
def test_lesson_layout(frame_count, monkeypatch):
    lesson = Lesson(5 if frame_count == 30 else None)
    for _ in range(frame_count):
        lesson.get_controls()[0].callback()
    assert_valid_layout(lesson, monkeypatch)


@pytest.fixture
def display(monkeypatch):
    if not (shutil.which("Xvfb") and shutil.which("xdotool")):
        pytest.skip("needs Xvfb and xdotool")
    command = shlex.split("Xvfb -displayfd 1 -noreset -nolisten tcp -screen 0 1600x1000x24")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            monkeypatch.setenv("DISPLAY", f":{server.stdout.readline().strip()}")
            monkeypatch.setenv("SDL_VIDEODRIVER", "x11")
            pygame.display.quit()
            assert has_display()
            yield
        finally:
            pygame.display.quit()
            server.terminate()


def run_xdotool(*arguments):
    result = subprocess.run(
        ["xdotool", *map(str, arguments)], capture_output=True, text=True, timeout=60
    )
    return result.stdout.split()


def wait_until(condition, poll=lambda: time.sleep(0.02)):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        poll()
    return result


def focus_window():
    """Wait for the server's one window, and give it keyboard focus."""
    (window,) = wait_until(lambda: run_xdotool("search", "--onlyvisible", "--class", "."))
    run_xdotool("windowfocus", "--sync", window)
    return window


class WindowDriver:
    """A window in this process, whose input comes through the X server."""

    def __init__(self, scene):
        self.window = Window(scene)
        self.window.process_frame(0)
        self.id = focus_window()
        self.window.process_frame(0)

    def wait_until(self, condition):
        wait_until(condition, lambda: self.window.process_frame(0.1))

    def get_canvas(self):
        return draw_scene(
            self.window.scene, self.window._get_controls(), self.window._window.get_surface()
        )

    def click(self, point):
        run_xdotool("mousemove", "--window", self.id, *point, "click", 1)

    def click_button(self, key):
        index = [control.key for control in self.window._get_controls()].index(key)
        self.click(self.get_canvas().buttons[index][0].center)


def test_viewer_handles_keys_clicks_and_resize(display):
    viewer = Viewer(replays.load_replays(None, None))
    driver = WindowDriver(viewer)
    run_xdotool("key", "space", "Up", "g", "v", "Left", "n")
    driver.wait_until(
        lambda: viewer.is_paused and viewer.checkpoint_index == 29 and viewer.rollouts[0].steps == 1
    )
    assert (viewer.steps_per_second, viewer.greedy, viewer.overlays) == (
        8,
        True,
        {"arrows", "trail"},
    )
    run_xdotool("windowsize", driver.id, 1100, 500)
    driver.wait_until(lambda: driver.window._window.size == (1100, 500))
    driver.click(driver.get_canvas().slider[0].center)
    driver.wait_until(lambda: viewer.checkpoint_index == 15)
    driver.click_button("I")
    driver.wait_until(lambda: "visits" in viewer.overlays)
    run_xdotool("key", "Escape")
    driver.wait_until(lambda: not driver.window.is_open)


def test_lesson_handles_keys_and_clicks(display):
    lesson = Lesson()
    driver = WindowDriver(lesson)
    driver.click_button("B")
    driver.wait_until(lambda: lesson.cursor.history.config.use_critic)
    run_xdotool("key", "2")
    driver.wait_until(lambda: lesson.demo == 2 and lesson.finished)
    run_xdotool("key", "Return")
    driver.wait_until(lambda: lesson.cursor.completed_episodes == 2)
    driver.click_button("Esc")
    driver.wait_until(lambda: not driver.window.is_open)


def test_held_key_takes_one_step(display):
    game = Game("6x6", gym.make("MineGrid6x6-v0"))
    driver = WindowDriver(game)
    run_xdotool("keydown", "Right")
    release_time = time.monotonic() + 1
    driver.wait_until(lambda: time.monotonic() > release_time)
    run_xdotool("keyup", "Right", "key", "Down")
    driver.wait_until(lambda: game.rollout.direction == "down")
    assert game.rollout.trail == [0, 1, 7]


def test_env_keeps_running_after_window_closes(display):
    env = gym.make("Corridor7-v0", render_mode="human")
    env.reset()
    focus_window()
    env.render()
    run_xdotool("key", "Escape")
    wait_until(lambda: not run_xdotool("search", "--onlyvisible", "--class", "."), env.render)
    assert env.step(1)[0] == 3


def test_play_command(display):
    command = [
        sys.executable,
        "-c",
        "from minegrid_cli.main import main; main()",
        "play",
        "--env",
        "Corridor7-v0",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            focus_window()
            run_xdotool("key", "--delay", 100, *["Right"] * 4, "Escape")
            assert "0.729; that is the optimum" in process.communicate(timeout=60)[0]
        finally:
            process.kill()


def test_training_finishes_after_live_window_closes(display):
    def train(on_policy):
        on_policy(0, [[0.5, 0.5]] * 7)
        focus_window()
        wait_until(
            lambda: not run_xdotool("search", "--onlyvisible", "--class", "."),
            lambda: run_xdotool("key", "Escape"),
        )
        for steps in range(1, 2000):
            on_policy(steps, [[0, 1]] * 7)
            sent_steps.append(steps)

    sent_steps = []
    watch_training(gym.make("Corridor7-v0"), train, "live")
    assert sent_steps[-1] == 1999
