"""A viewer for any Gymnasium env, which shows the frames that the env itself renders."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import pygame
from pygame import FRect

from gym_minegrid.drawing.theme import format_number
from minegrid_cli.windows.canvas import CENTERED, Canvas
from minegrid_cli.windows.scene import HEADER_HEIGHT, MARGIN, Control, Scene
from minegrid_cli.windows.viewer import RESET_DELAY_SECONDS

type ActionSelector = Callable[[Any, bool], Any]  # (observation, greedy) -> action

_STATUS_HEIGHT = 36


class EnvViewer(Scene):
    """Steps `env` at its `render_fps`. If it has no `rgb_array` mode, shows the observation."""

    title = "minegrid watch"

    def __init__(
        self, label: str, env: gym.Env[Any, Any], policy: ActionSelector, seed: int, greedy: bool
    ) -> None:
        self._label, self._env, self._policy = label, env, policy
        self.seed, self.greedy, self.is_paused = seed, greedy, False
        self._step_seconds = 1 / (env.metadata.get("render_fps") or 4)
        self._reset(0)
        width, height = frame.size if (frame := self._get_frame()) else (0, 80)
        height += MARGIN + HEADER_HEIGHT + _STATUS_HEIGHT
        self.size = max(width + 2 * MARGIN, 620), height

    def _reset(self, seed_increment: int) -> None:
        self.seed += seed_increment
        self.observation, _ = self._env.reset(seed=self.seed)
        self.step_count, self.episode_return, self.outcome, self._elapsed_seconds = 0, 0.0, "", 0.0
        self._frame: pygame.Surface | None = None

    @property
    def finished(self) -> bool:
        return bool(self.outcome)

    def get_controls(self) -> list[Control]:
        return [
            Control("Space", "pause", self._toggle_pause, self.is_paused),
            Control("R", "new episode", lambda: self._reset(1)),
            Control("G", "greedy", self._toggle_greedy, self.greedy),
        ]

    def update(self, delta_seconds: float) -> None:
        self._elapsed_seconds += 0 if self.is_paused else delta_seconds
        if self.outcome and self._elapsed_seconds > RESET_DELAY_SECONDS:
            self._reset(1)
        while not self.outcome and self._elapsed_seconds >= self._step_seconds:
            action = self._policy(self.observation, self.greedy)
            self.observation, reward, terminated, truncated, _ = self._env.step(action)
            self.step_count += 1
            self.episode_return += float(reward)
            self.outcome = "terminated" if terminated else "truncated" if truncated else ""
            self._elapsed_seconds -= self._step_seconds
            self._frame = None

    def draw(self, canvas: Canvas, area: FRect) -> None:
        canvas.draw_header(self._label, f"seed {self.seed}" + " · greedy" * self.greedy, area)
        height = area.height - HEADER_HEIGHT - _STATUS_HEIGHT
        body_rect = FRect(area.left, area.top + HEADER_HEIGHT, area.width, height)
        if frame := self._get_frame():
            rect = frame.get_rect().fit(canvas.to_pixels(body_rect))
            canvas.surface.blit(pygame.transform.smoothscale(frame, rect.size), rect)
        else:
            text = " ".join(f"observation {self.observation}".split())
            canvas.draw_text(text, body_rect.center, 17, anchor=CENTERED, max_width=body_rect.width)
        status_text = f"step {self.step_count} · return {format_number(self.episode_return, '.5g')}"
        status_text += f" · {self.outcome}" if self.outcome else ""
        canvas.draw_text(status_text, (body_rect.centerx, body_rect.bottom + 18), anchor=CENTERED)

    def _get_frame(self) -> pygame.Surface | None:
        if self._frame is None and self._env.render_mode == "rgb_array":
            pixels = np.asarray(self._env.render(), np.uint8)
            self._frame = pygame.image.frombytes(pixels.tobytes(), pixels.shape[1::-1], "RGB")
        return self._frame

    def _toggle_pause(self) -> None:
        self.is_paused = not self.is_paused

    def _toggle_greedy(self) -> None:
        self.greedy = not self.greedy
        self._reset(0)
