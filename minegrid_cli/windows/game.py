"""Keyboard control: one step for each key press, and the return compared with the optimum."""

import math
import threading
from functools import lru_cache, partial
from typing import Any

import gymnasium as gym
from pygame import FRect

from gym_minegrid import exact
from gym_minegrid.drawing.board import Board
from gym_minegrid.drawing.rollout import Rollout, get_world_env
from gym_minegrid.drawing.theme import BLUE, MUTED
from gym_minegrid.env import get_max_episode_steps
from minegrid_cli.windows.canvas import CENTERED, Canvas
from minegrid_cli.windows.panel_layout import get_preferred_size
from minegrid_cli.windows.panels import draw_rollout, format_status, format_value
from minegrid_cli.windows.scene import HEADER_HEIGHT, MARGIN, Control, Scene
from minegrid_cli.windows.window import KEY_NAMES

ANIMATION_SECONDS = 0.1


class Game(Scene):
    title = "minegrid play"

    def __init__(self, label: str, env: gym.Env[Any, Any], seed: int = 0) -> None:
        self._label, self._env, self._seed = label, env, seed
        self._world = get_world_env(env).world
        self._get_background = lru_cache(maxsize=2)(Board.render_background)
        self.rollout, self._animation_progress = Rollout(env, seed), 1.0
        width, height = get_preferred_size(self._world, 1)
        self.size = max(width + 2 * MARGIN, 620), height + 2 * MARGIN + 8
        # Solving a large map is slow, so it runs in a background thread.
        self._optimum: float | str = "the optimum is still being computed"
        self.solver_thread = threading.Thread(target=self._compute_optimum, daemon=True)
        self.solver_thread.start()

    def get_controls(self) -> list[Control]:
        key_by_action = {name: key for key, name in KEY_NAMES.items()}
        actions = enumerate(self._world.action_names)
        controls = [
            Control(key_by_action[name], name, partial(self._step, i)) for i, name in actions
        ]
        return [*controls, Control("R", "play again", self._reset, bool(self.rollout.outcome))]

    def update(self, delta_seconds: float) -> None:
        self._animation_progress = min(
            self._animation_progress + delta_seconds / ANIMATION_SECONDS, 1
        )

    def draw(self, canvas: Canvas, area: FRect) -> None:
        settings_text = f"horizon {get_max_episode_steps(self._env)} · γ = {self._world.gamma:g}"
        canvas.draw_header(self._label, settings_text, area)
        body_rect = FRect(area.left, area.top + HEADER_HEIGHT, area.w, area.h - HEADER_HEIGHT - 58)
        draw_rollout(
            canvas,
            body_rect,
            self._world,
            self._get_background,
            self.rollout,
            self._animation_progress,
        )
        draw_text = partial(canvas.draw_text, anchor=CENTERED, max_width=area.width)
        discounted_text = format_value(self.rollout.discounted_return)
        x, y = body_rect.midbottom
        draw_text(f"{format_status(self.rollout)} · discounted {discounted_text}", (x, y + 16))
        if self.rollout.outcome:
            draw_text(self.format_result(), (x, y + 41), 17, BLUE, bold=True)
        else:
            draw_text("Reach the flag, and maximise the discounted return.", (x, y + 41), 15, MUTED)

    def format_result(self) -> str:
        achieved_return, optimum = self.rollout.discounted_return, self._optimum
        if isinstance(optimum, str):
            comparison_text = optimum
        elif self._world.mdp.has_chance or len(self._world.mdp.starts) > 1:
            comparison_text = f"the optimal policy averages {format_value(optimum)}"
        elif math.isclose(achieved_return, optimum):
            comparison_text = "that is the optimum!"
        else:
            comparison_text = f"the optimum is {format_value(optimum)}"
        return_text = format_value(achieved_return)
        return f"You {self.rollout.outcome} with return {return_text}; {comparison_text}"

    def _compute_optimum(self) -> None:
        try:
            self._optimum = exact.solve(self._env).value
        except exact.UnsolvableError:
            self._optimum = "this map is too large to solve"

    def _step(self, action: int) -> None:
        if not self.rollout.outcome:
            self.rollout.step(action)
            self._animation_progress = 0

    def _reset(self) -> None:
        self._seed += 1
        self.rollout = Rollout(self._env, self._seed)
