"""The rollout viewer: its controls, and the playback of episodes and checkpoints."""

from collections.abc import Iterable
from functools import partial

import numpy as np
from pygame import FRect

from gym_minegrid import exact
from gym_minegrid.drawing.board import get_value_range
from gym_minegrid.drawing.rollout import Rollout, get_world_env
from gym_minegrid.drawing.theme import BLUE, BORDER
from gym_minegrid.validation import validate_bool, validate_choice, validate_int
from minegrid_cli.windows.canvas import Canvas
from minegrid_cli.windows.panel_layout import arrange_panels, get_preferred_size
from minegrid_cli.windows.panels import Panel, draw_colorbar
from minegrid_cli.windows.replays import Replay
from minegrid_cli.windows.scene import HEADER_HEIGHT, MARGIN, Control, Scene

OVERLAY_KEYS = {"arrows": "A", "values": "V", "visits": "I", "trail": "T"}
DEFAULT_OVERLAYS = ("arrows", "values", "trail")
MAX_STEPS_PER_SECOND = 32
RESET_DELAY_SECONDS = 1.2
LEARNING_SECONDS = 9.0
_FOOTER_HEIGHT, _COLORBAR_WIDTH = 34, 229


class Viewer(Scene):
    title = "minegrid watch"
    rollouts: list[Rollout]
    _animation_progress: float  # completed fraction of the current step's animation
    _idle_seconds: float  # time elapsed since all episodes ended

    def __init__(
        self,
        replays: list[Replay],
        *,
        seed: int = 0,
        greedy: bool = False,
        overlays: Iterable[str] = DEFAULT_OVERLAYS,
        learning: bool = False,
    ) -> None:
        self.replays, self.is_autoplaying = replays, learning
        self.seed, self.greedy = validate_int("seed", seed), validate_bool("greedy", greedy)
        overlays = overlays.replace(",", " ").split() if isinstance(overlays, str) else overlays
        self.overlays = {validate_choice("an overlay", name, OVERLAY_KEYS) for name in overlays}
        self.is_paused, self.steps_per_second = False, 4
        self._open_replay(0)
        sizes = [
            get_preferred_size(get_world_env(replay.env).world, len(replay.checkpoints))
            for replay in replays
        ]
        width, height = map(max, zip(*sizes, strict=True))
        self.size = max(width + 2 * MARGIN, 760), height + MARGIN + HEADER_HEIGHT + _FOOTER_HEIGHT

    @property
    def finished(self) -> bool:
        return not self.is_autoplaying and self._animation_progress >= 1 and self._all_done

    def get_controls(self) -> list[Control]:
        controls = [
            Control("Space", "pause", self._toggle_pause, self.is_paused),
            Control("N", "step", self._step_once, auto_repeat=True),
            Control("↓", "slower", lambda: self._set_speed(self.steps_per_second // 2)),
            Control("↑", "faster", lambda: self._set_speed(self.steps_per_second * 2)),
            Control("R", "new episode", self._start_next_episode),
            Control("G", "greedy", self._toggle_greedy, self.greedy),
        ]
        for name, key in OVERLAY_KEYS.items():
            toggle_overlay = partial(self.overlays.symmetric_difference_update, [name])
            controls.append(Control(key, name, toggle_overlay, name in self.overlays))
        if self._has_timeline:
            controls += [
                Control(
                    "←", "earlier", lambda: self._seek(self.checkpoint_index - 1), auto_repeat=True
                ),
                Control(
                    "→", "later", lambda: self._seek(self.checkpoint_index + 1), auto_repeat=True
                ),
                Control("L", "play checkpoints", self._toggle_learning, self.is_autoplaying),
            ]
        if len(self.replays) > 1:
            controls.append(Control("E", "next env", partial(self._open_replay, 1)))
        return controls

    def update(self, delta_seconds: float) -> None:
        if self.is_autoplaying and not self.is_paused:
            self._advance_checkpoint(delta_seconds)
        if self._animation_progress >= 1 and not self.is_paused:
            if not self._all_done:
                self._step_rollouts()
            elif self._idle_seconds + delta_seconds > RESET_DELAY_SECONDS / (
                3 if self.is_autoplaying else 1
            ):
                self._start_next_episode()
            else:
                self._idle_seconds += delta_seconds
        # `is_stalled` enables fast-forwarding while no agent changes cell, which
        # can last until truncation.
        is_stalled = all(rollout.cell == rollout.previous_cell for rollout in self.rollouts)
        self._animation_progress = min(
            self._animation_progress
            + delta_seconds * self.steps_per_second * (4 if is_stalled else 1),
            1,
        )

    def draw(self, canvas: Canvas, area: FRect) -> None:
        env = get_world_env(self.replay.env)
        speed_text = (
            "paused"
            if self.is_paused
            else f"{self.steps_per_second} step{'s' * (self.steps_per_second > 1)}/s"
        )
        status_text = f"γ = {env.gamma:g} · {'greedy' if self.greedy else 'sampled'} · {speed_text}"
        canvas.draw_header(self.replay.label, status_text, area)
        height = area.height - HEADER_HEIGHT - _FOOTER_HEIGHT
        body_rect = FRect(area.left, area.top + HEADER_HEIGHT, area.width, height)
        footer_rect = FRect(area.left, body_rect.bottom + 4, area.width, _FOOTER_HEIGHT - 4)
        overlays, value_range = frozenset(self.overlays), None
        if "values" in overlays and (evaluated_panels := [p for p in self.panels if p.evaluation]):
            # All panels share one colour scale, so that they can be compared.
            value_range = get_value_range(
                np.array([panel.value_range for panel in evaluated_panels])
            )
            draw_colorbar(canvas, footer_rect, value_range)
            footer_rect.width -= _COLORBAR_WIDTH
        rects = arrange_panels(env.world, len(self.panels), body_rect.size)
        for panel, rollout, rect in zip(self.panels, self.rollouts, rects, strict=True):
            panel.draw(
                canvas,
                rect.move(body_rect.center),
                overlays,
                value_range,
                rollout,
                self._animation_progress,
            )
        if self._has_timeline:
            self._draw_timeline(canvas, footer_rect)

    def _draw_timeline(self, canvas: Canvas, area: FRect) -> None:
        last_index = self._last_checkpoint_index
        prefix = "training:" if self.replay.is_training else "after"
        label = self.replay.timeline[self.checkpoint_index].label
        canvas.draw_text(f"{prefix} {label}", area.midleft, 14, max_width=135)
        track_rect = FRect(area.left + 150, area.centery - 3, area.width - 158, 6)
        offset = track_rect.width * self.checkpoint_index / max(last_index, 1)
        canvas.draw_rect(track_rect, BORDER, radius=3)
        canvas.draw_rect(FRect(track_rect.topleft, (offset, track_rect.height)), BLUE, radius=3)
        canvas.draw_circle((track_rect.left + offset, track_rect.centery), 8, BLUE)
        hit_box = canvas.to_pixels(track_rect.inflate(0, 22))
        canvas.slider = hit_box, lambda fraction: self._seek(round(fraction * last_index))

    @property
    def _has_timeline(self) -> bool:
        return any(replay.is_training or len(replay.timeline) > 1 for replay in self.replays)

    @property
    def _last_checkpoint_index(self) -> int:
        return len(self.replay.timeline) - 1

    @property
    def _all_done(self) -> bool:
        return all(rollout.outcome for rollout in self.rollouts)

    def _open_replay(self, index: int) -> None:
        """Rotate `replays` so that `index` comes first, and show it."""
        self.replays = self.replays[index:] + self.replays[:index]
        self.replay, self._checkpoint_seconds = self.replays[0], 0.0
        self._load_checkpoint(0 if self.is_autoplaying else self._last_checkpoint_index)
        self._reset_rollouts()

    def _load_checkpoint(self, index: int) -> None:
        self.checkpoint_index, self.panels = index, list[Panel]()
        for name, checkpoints in self.replay.checkpoints.items():
            policy = checkpoints[min(index, len(checkpoints) - 1)].policy
            policy = exact.greedy(policy) if self.greedy else policy
            self.panels.append(Panel(self.replay, name, policy))

    def _reset_rollouts(self) -> None:
        self._animation_progress, self._idle_seconds = 1.0, 0.0
        self.rollouts = [Rollout(self.replay.env, self.seed) for _ in self.panels]

    def _step_rollouts(self) -> None:
        self._animation_progress = 0
        for index, rollout in enumerate(self.rollouts):
            if self.is_autoplaying and rollout.outcome and not rollout.direction:
                # Reset only this rollout: waiting for the others would skip most checkpoints.
                self.seed += 1
                self.rollouts[index] = Rollout(self.replay.env, self.seed)
            else:
                rollout.step_policy(self.panels[index].policy)

    def _advance_checkpoint(self, delta_seconds: float) -> None:
        """Advance through the checkpoints at a fixed rate, independent of the training speed."""
        interval_seconds = min(LEARNING_SECONDS / len(self.replay.timeline), 0.5)
        index_increment, self._checkpoint_seconds = divmod(
            self._checkpoint_seconds + delta_seconds, interval_seconds
        )
        if index_increment and self.checkpoint_index < self._last_checkpoint_index:
            self._load_checkpoint(
                min(self.checkpoint_index + int(index_increment), self._last_checkpoint_index)
            )
        elif index_increment and not self.replay.is_training:
            self.is_autoplaying = False
            self._reset_rollouts()

    def _seek(self, index: int) -> None:
        self.is_autoplaying = False
        if (index := min(max(index, 0), self._last_checkpoint_index)) != self.checkpoint_index:
            self._load_checkpoint(index)
            self._reset_rollouts()

    def _step_once(self) -> None:
        self.is_paused = True
        if self._all_done:
            self._start_next_episode()
        else:
            self._step_rollouts()

    def _start_next_episode(self) -> None:
        self.seed += 1
        self._reset_rollouts()

    def _set_speed(self, speed: int) -> None:
        self.steps_per_second = min(max(speed, 1), MAX_STEPS_PER_SECOND)

    def _toggle_pause(self) -> None:
        self.is_paused = not self.is_paused

    def _toggle_greedy(self) -> None:
        self.greedy = not self.greedy
        self._load_checkpoint(self.checkpoint_index)
        self._reset_rollouts()

    def _toggle_learning(self) -> None:
        if not self.is_autoplaying and self.checkpoint_index == self._last_checkpoint_index:
            self._seek(0)
        self.is_autoplaying, self.is_paused = not self.is_autoplaying, False
