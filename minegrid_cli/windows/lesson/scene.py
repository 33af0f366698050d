"""The lesson's window: its controls and playback."""

from functools import partial
from typing import Any

from pygame import FRect

from gym_minegrid.drawing.theme import BLUE
from minegrid_cli.windows.canvas import RIGHT_ALIGNED, Canvas
from minegrid_cli.windows.lesson import views
from minegrid_cli.windows.lesson.cursor import Cursor
from minegrid_cli.windows.lesson.demos import DEMO_LABELS, DEMOS
from minegrid_cli.windows.lesson.history import EPISODE_COUNT, History, LessonConfig
from minegrid_cli.windows.scene import Control, Scene

LEARNING_RATES = (0.1, 0.25, 0.5, 1, 2, 4, 8)
FRAME_SECONDS = 0.7
MAX_EPISODE_SECONDS = 12.0
FAST_EPISODE_SECONDS = 0.08
INTERVAL_SECONDS = 3.0  # delay between the runs of a demonstration
ANIMATION_SECONDS = 0.25

TITLE = "REINFORCE on the corridor"
INTRODUCTION = (
    "The near exit gives a reward of 0.4 and the far one 1. Each state has one parameter θ, and "
    "the robot goes right with probability σ(θ). It samples an episode, computes the return after "
    "each action, and updates θ along the policy gradient. Press Space to take one step at a time, "
    "or 1 to 6 for a demonstration."
)


class Lesson(Scene):
    title = "minegrid lesson"
    size = 1180, 660

    def __init__(self, demo: int | None = None) -> None:
        self.demo = demo
        self.cursor = Cursor(History(LessonConfig()))
        # The chart draws the previous run in grey.
        self.previous_cursor: Cursor | None = None
        self._pending_histories: list[History] = []
        self._target_episodes = 0  # playback continues until this many episodes are complete
        self._is_fast_forwarding, self._elapsed_seconds = False, 0.0
        if demo is not None:
            self._start_demo(demo)

    @property
    def finished(self) -> bool:
        return not self._is_playing and not self._pending_histories

    @property
    def _is_playing(self) -> bool:
        return self.cursor.completed_episodes < self._target_episodes

    def get_controls(self) -> list[Control]:
        use_critic, seed = self.cursor.history.config.use_critic, self.cursor.history.config.seed
        controls = [
            Control("Space", "step", self._step, auto_repeat=True),
            Control("Enter", "run one episode", partial(self._run_episodes, 1)),
            Control("F", f"run {EPISODE_COUNT}", partial(self._run_episodes, EPISODE_COUNT)),
            Control("R", "reset", self._reset),
            Control("↓", "smaller α", partial(self._change_learning_rate, -1)),
            Control("↑", "larger α", partial(self._change_learning_rate, 1)),
            Control(
                "B", "critic baseline", partial(self._reset, use_critic=not use_critic), use_critic
            ),
            Control("←", "previous seed", partial(self._reset, seed=max(seed - 1, 0))),
            Control("→", "next seed", partial(self._reset, seed=seed + 1)),
        ]
        for demo, label in zip(DEMOS, DEMO_LABELS, strict=True):
            start_demo = partial(self._start_demo, demo)
            controls.append(
                Control(str(demo), label, start_demo, demo == self.demo, starts_row=demo == 1)
            )
        return controls

    def update(self, delta_seconds: float) -> None:
        self._elapsed_seconds += delta_seconds
        if not self._is_playing:
            if (
                self._target_episodes
                and self._pending_histories
                and self._elapsed_seconds > INTERVAL_SECONDS
            ):
                self._start_next_history()
        elif self._is_fast_forwarding:
            if self._elapsed_seconds >= FAST_EPISODE_SECONDS:
                self._seek(self.cursor.advance_episode())
        elif self._elapsed_seconds >= min(
            FRAME_SECONDS, MAX_EPISODE_SECONDS / len(self.cursor.frames)
        ):
            self._seek(self.cursor.advance_frame())

    def draw(self, canvas: Canvas, area: FRect) -> None:
        cursor, title, caption = self.cursor, TITLE, INTRODUCTION
        if self.demo:
            demo = DEMOS[self.demo]()
            title, caption = f"{self.demo}. {demo.title}", demo.caption
        x, y = area.left, area.top + 14
        canvas.draw_text(title, (x, y), 20, bold=True)
        settings_text = str(cursor.history.config)
        canvas.draw_text(settings_text, (area.right, y), 16, BLUE, RIGHT_ALIGNED, bold=True)
        canvas.draw_paragraph(caption, FRect(x, y + 20, area.width, 60), 16)
        progress = min(self._elapsed_seconds / ANIMATION_SECONDS, 1)
        views.draw_corridor(canvas, FRect(x, y + 86, 650, 220), cursor, progress)
        chart_rect = FRect(x + 680, y + 86, area.width - 680, area.height - 418)
        views.draw_chart(canvas, chart_rect, cursor, self.previous_cursor, self._target_episodes)
        views.draw_explanation(canvas, FRect(x, chart_rect.bottom + 8, area.width, 44), cursor)
        views.draw_table(canvas, FRect(x, chart_rect.bottom + 60, area.width, 253), cursor)

    def _seek(self, cursor: Cursor) -> None:
        self.cursor, self._elapsed_seconds = cursor, 0.0

    def _step(self) -> None:
        if (
            self._pending_histories
            and self.cursor.completed_episodes >= self.cursor.history.episode_count
        ):
            self._start_next_history()
        else:
            self._seek(self.cursor.advance_frame())
        self._target_episodes = 0

    def _run_episodes(self, episode_count: int) -> None:
        if (
            self._pending_histories
            and self.cursor.completed_episodes >= self.cursor.history.episode_count
        ):
            self._start_next_history()
            return
        if episode_count > 1:
            self._pending_histories = []
        # Skip to the last frame of the playback.
        if self._is_playing and not self._is_fast_forwarding:
            self._seek(self.cursor.advance_episode())
        self._target_episodes = self.cursor.completed_episodes + episode_count
        self._is_fast_forwarding = episode_count > 1
        self._seek(self.cursor.advance_frame())

    def _reset(self, **config_overrides: Any) -> None:
        """Restart from θ = 0. If `config_overrides` is not empty, keep the previous curve."""
        previous_config = self.cursor.history.config
        config = LessonConfig(
            previous_config.learning_rate, previous_config.use_critic, previous_config.seed
        )._replace(**config_overrides)
        latest_cursor = self.cursor if self.cursor.completed_episodes else self.previous_cursor
        self.previous_cursor = latest_cursor if config_overrides else None
        self.demo, self._pending_histories, self._target_episodes = None, [], 0
        self._seek(Cursor(History(config)))

    def _change_learning_rate(self, index_offset: int) -> None:
        index = LEARNING_RATES.index(self.cursor.history.config.learning_rate) + index_offset
        if 0 <= index < len(LEARNING_RATES):
            self._reset(learning_rate=LEARNING_RATES[index])

    def _start_demo(self, demo: int) -> None:
        self.demo, self._pending_histories = demo, list(DEMOS[demo]().histories)
        self._start_next_history()
        self.previous_cursor = None

    def _start_next_history(self) -> None:
        history, self.previous_cursor = self._pending_histories.pop(0), self.cursor
        self._target_episodes, self._is_fast_forwarding = (
            history.episode_count,
            history.episode_count > 1,
        )
        self._seek(Cursor(history))
