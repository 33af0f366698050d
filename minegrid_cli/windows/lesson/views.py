"""The four parts of the lesson's window: the corridor, the chart, the explanation and the table."""

import math
from functools import lru_cache

import pygame
from pygame import FRect

from gym_minegrid.drawing import theme
from gym_minegrid.drawing.board import Board
from gym_minegrid.drawing.sprites import Point
from gym_minegrid.drawing.theme import BLUE, BORDER, DARK, MUTED, WHITE, blend_colors, format_number
from gym_minegrid.learner import LEFT, RIGHT
from minegrid_cli.windows.canvas import CENTERED, RIGHT_ALIGNED, Canvas
from minegrid_cli.windows.lesson.cursor import PHASES, RETURN, ROLLOUT, UPDATE, Cursor
from minegrid_cli.windows.lesson.episode_table import STEP_ROWS
from minegrid_cli.windows.lesson.history import (
    ALWAYS_LEFT_VALUE,
    HORIZON,
    OPTIMAL_VALUE,
    START_CELL,
    WORLD,
)

MAX_CHART_EPISODES = 200  # maximum episode count on the x axis before the chart scrolls
ACTION_COLORS = {LEFT: theme.ORANGE, RIGHT: theme.TEAL}
HIGHLIGHT_COLOR = blend_colors(theme.YELLOW, WHITE, 0.6)
GRAY = blend_colors(MUTED, WHITE, 0.35)
DARK_BLUE = blend_colors(BLUE, DARK, 0.3)
MARKER_COLOR = blend_colors(theme.ORANGE, WHITE, 0.35)


@lru_cache(maxsize=1)
def _render_corridor(size: tuple[int, int]) -> tuple[Board, pygame.Surface]:
    board = Board(WORLD, size, size[1])
    return board, board.render_background()


def _get_update_color(delta_theta: float) -> theme.Color:
    """Return the colour of the action whose probability `delta_theta` increases."""
    return DARK if abs(delta_theta) < 0.005 else ACTION_COLORS[RIGHT if delta_theta > 0 else LEFT]


def draw_corridor(canvas: Canvas, area: FRect, cursor: Cursor, progress: float) -> None:
    rect = canvas.to_pixels(area.move(0, 22))
    board, background = _render_corridor(rect.size)
    surface = canvas.surface.subsurface(rect)
    surface.blit(background)
    phase, t = cursor.phase_and_timestep
    step = cursor.steps[t]
    if phase == ROLLOUT:
        board.draw_robot(surface, step.next_cell, step.cell, progress)
    else:
        board.draw_robot(surface, cursor.steps[-1].next_cell if phase else START_CELL)

    tile_size, snapshot = board.tile_size / canvas.scale, cursor.snapshot
    top, box_width = area.top + 22 + tile_size + 12, tile_size / 2 - 3
    updated_steps = cursor.steps[: t + 1] if phase == UPDATE else []
    for cell in range(WORLD.n_cells):
        x = area.left + board.get_cell_center(cell).x / canvas.scale
        if phase and cell == step.cell and cursor.completed_episodes == cursor.episode:
            canvas.draw_rect(FRect(x - 20, area.top, 40, 19), HIGHLIGHT_COLOR)
        canvas.draw_text(f"s{cell}", (x, area.top + 9), 14, MUTED, CENTERED)
        if not 0 < cell < WORLD.n_cells - 1:
            continue
        for action, arrow in enumerate("←→"):
            probability = float(snapshot.policy[cell, action])
            box_rect = FRect(x + (action - 1) * box_width, top, box_width, 40).inflate(-1, 0)
            fill_color = blend_colors(WHITE, DARK_BLUE, round(probability, 2) ** 1.3)
            canvas.draw_rect(box_rect, fill_color, BORDER, 4)
            color = WHITE if probability > 0.62 else DARK
            canvas.draw_text(arrow, (box_rect.centerx, box_rect.top + 11), 15, color, CENTERED)
            canvas.draw_text(
                f"{probability:.2f}", (box_rect.centerx, box_rect.top + 28), 15, color, CENTERED
            )
        lines = [(f"θ = {format_number(snapshot.theta[cell], '+.2f')}", DARK)]
        if cursor.history.config.use_critic:
            lines.append((f"V = {snapshot.values[cell]:.2f}", theme.PURPLE))
        if deltas := [record.delta_theta for record in updated_steps if record.cell == cell]:
            total_delta = sum(deltas)
            lines.append(
                (f"Δθ {format_number(total_delta, '+.2f')}", _get_update_color(total_delta))
            )
        for row, (text, color) in enumerate(lines):
            y = top + 53 + 19 * row
            canvas.draw_text(text, (x, y), 15, color, CENTERED, max_width=tile_size - 4)


def draw_chart(
    canvas: Canvas,
    area: FRect,
    cursor: Cursor,
    previous_cursor: Cursor | None,
    target_episodes: int,
) -> None:
    plot_rect = FRect(area.left + 76, area.top + 22, area.width - 86, area.height - 60)
    completed_count = cursor.completed_episodes
    last_episode = max(
        10,
        completed_count,
        target_episodes,
        previous_cursor.completed_episodes if previous_cursor else 0,
    )
    last_episode = min(10 * math.ceil(last_episode / 10), max(MAX_CHART_EPISODES, completed_count))
    first_episode = max(0, last_episode - MAX_CHART_EPISODES)

    def project_point(episode: float, value: float) -> Point:
        x = plot_rect.left + plot_rect.width * (episode - first_episode) / (
            last_episode - first_episode
        )
        return x, plot_rect.bottom - plot_rect.height * (value + 0.04) / 0.88

    def draw_curve(run_cursor: Cursor, color: theme.Color, legend_y: float) -> None:
        episodes = range(first_episode, min(run_cursor.completed_episodes, last_episode) + 1)
        points = [
            project_point(i, run_cursor.history.snapshots[i].expected_return) for i in episodes
        ]
        canvas.draw_line(points, color, 2)
        canvas.draw_line([(plot_rect.left, legend_y), (plot_rect.left + 18, legend_y)], color, 2)

    canvas.draw_rect(plot_rect.inflate(12, 0), WHITE, BORDER)
    for value, name in (
        (0, ""),
        (ALWAYS_LEFT_VALUE, "always left"),
        (OPTIMAL_VALUE, "always right"),
    ):
        x, y = project_point(first_episode, value)
        canvas.draw_line([(x, y), (plot_rect.right, y)], GRAY if name else BORDER)
        canvas.draw_text(format_number(value, ".3g"), (x - 10, y), 13, MUTED, RIGHT_ALIGNED)
        canvas.draw_text(name, (x - 10, y + 15), 12, MUTED, RIGHT_ALIGNED)
    for episode in (first_episode, (first_episode + last_episode) // 2, last_episode):
        x, _ = project_point(episode, 0)
        canvas.draw_text(str(episode), (x, plot_rect.bottom + 10), 13, MUTED, CENTERED)
    y = plot_rect.bottom + 28
    canvas.draw_text("episodes", (plot_rect.right + 6, y), 13, MUTED, RIGHT_ALIGNED)
    if previous_cursor:
        draw_curve(previous_cursor, GRAY, y)
        canvas.draw_text(
            f"before: {previous_cursor.history.config}", (plot_rect.left + 24, y), 13, MUTED
        )
    for index in range(first_episode, completed_count):
        point = project_point(index + 1, cursor.history.episodes[index][0].return_)
        canvas.draw_circle(point, 2.6, MARKER_COLOR)
    y, value = area.top + 9, cursor.snapshot.expected_return
    draw_curve(cursor, BLUE, y)
    canvas.draw_circle(project_point(completed_count, value), 4, BLUE)
    canvas.draw_text(f"exact J = {value:.3f}", (plot_rect.left + 24, y), 14, BLUE, bold=True)
    canvas.draw_circle((plot_rect.left + 186, y), 3, MARKER_COLOR)
    canvas.draw_text("each episode's return G₀", (plot_rect.left + 196, y), 14, MUTED)


def format_explanation(cursor: Cursor) -> str:
    phase, t = cursor.phase_and_timestep
    if not phase:
        return "Ready to sample the first episode."
    step, action_name = cursor.steps[t], WORLD.action_names[cursor.steps[t].action]
    if phase == ROLLOUT and step.sample is None:
        return f"At s{step.cell} the action is fixed: {action_name}."
    if phase == ROLLOUT:
        relation = "below" if step.action == LEFT else "above"
        return (
            f"At s{step.cell} the sample u = {step.sample:.2f} is {relation} π(left) = "
            f"{step.p_left:.2f}, so it goes {action_name}."
        )
    if phase == RETURN:
        next_return = cursor.steps[t + 1].return_ if t + 1 < len(cursor.steps) else 0
        return (
            "Working backward, the return is this step's reward plus γ times the next return:  "
            f"G = {step.reward:g} + {WORLD.gamma:g} × {next_return:.2f} = {step.return_:.2f}"
        )
    formula = (
        f"Δθ(s{step.cell}) = α × (G − b) × ∇log π = {cursor.history.config.learning_rate:g} × "
        f"({step.return_:.2f} − {step.baseline:.2f}) × {format_number(step.gradient, '.2f')} = "
        f"{format_number(step.delta_theta, '+.2f')}"
    )
    if cursor.completed_episodes == cursor.episode:
        return formula
    previous_value = cursor.history.snapshots[cursor.episode].expected_return
    updated_value = cursor.snapshot.expected_return
    return (
        f"{formula}.  The update is applied: "
        f"J goes from {previous_value:.3f} to {updated_value:.3f}."
    )


def draw_explanation(canvas: Canvas, area: FRect, cursor: Cursor) -> None:
    canvas.draw_rect(area, WHITE, BORDER)
    x, y = area.midleft
    canvas.draw_text(f"Episode {cursor.episode + 1}", (x + 12, y), 16, bold=True, max_width=112)
    canvas.draw_text(format_explanation(cursor), (x + 132, y), 16, max_width=area.width - 144)
    phase, t = cursor.phase_and_timestep
    if phase == ROLLOUT and (step := cursor.steps[t]).sample is not None:
        bar_rect = FRect(area.right - 400, area.top + 11, 344, 22)
        split_x = bar_rect.left + bar_rect.width * step.p_left
        for action, left, right in (
            (LEFT, bar_rect.left, split_x),
            (RIGHT, split_x, bar_rect.right),
        ):
            fill_color = blend_colors(
                ACTION_COLORS[action], WHITE, 0.45 if action == step.action else 0.82
            )
            canvas.draw_rect(
                FRect(left, bar_rect.top, right - left, bar_rect.height), fill_color, radius=0
            )
        canvas.draw_text("left", (bar_rect.left - 8, y), 14, ACTION_COLORS[LEFT], RIGHT_ALIGNED)
        canvas.draw_text("right", (bar_rect.right + 8, y), 14, ACTION_COLORS[RIGHT])
        x = bar_rect.left + bar_rect.width * step.sample
        canvas.draw_line([(x, bar_rect.top - 4), (x, bar_rect.bottom + 4)], DARK, 2)
        canvas.draw_circle((x, bar_rect.top - 4), 4, DARK)


def draw_table(canvas: Canvas, area: FRect, cursor: Cursor) -> None:
    row_height, left = area.height / (len(STEP_ROWS) + 1), area.left + 236
    column_width = (area.right - left) / HORIZON
    current_phase, current_t = cursor.phase_and_timestep
    for phase in PHASES:
        indices = [index for index, row in enumerate(STEP_ROWS, 1) if row.phase == phase]
        top, is_active = area.top + row_height * indices[0], phase == current_phase
        section_rect = FRect(area.left, top, area.width, row_height * len(indices)).inflate(0, -2)
        tab_rect = FRect(section_rect.topleft, (64, section_rect.height))
        canvas.draw_rect(section_rect, WHITE, BLUE if is_active else BORDER)
        canvas.draw_rect(tab_rect, BLUE if is_active else BORDER)
        canvas.draw_text(
            phase, tab_rect.center, 15, WHITE if is_active else DARK, CENTERED, True, 60
        )
        if is_active:
            column_rect = FRect(
                left + column_width * current_t, section_rect.top, column_width, section_rect.height
            )
            canvas.draw_rect(column_rect.inflate(-6, -4), HIGHLIGHT_COLOR)
    headings = [("time step", "t"), *((row.name, row.symbol) for row in STEP_ROWS)]
    for index, (name, symbol) in enumerate(headings):
        y = area.top + row_height * (index + 0.5)
        canvas.draw_text(name, (area.left + 74, y), 14, MUTED)
        canvas.draw_text(symbol, (left - 8, y), 14, DARK, RIGHT_ALIGNED, bold=True)
    for phase, t in cursor.frames[: cursor.frame]:
        step, x = cursor.steps[t], left + column_width * (t + 0.5)
        if phase == ROLLOUT:
            canvas.draw_text(str(t), (x, area.top + row_height / 2), 14, MUTED, CENTERED)
        colors = {"a": ACTION_COLORS[step.action], "Δθ": _get_update_color(step.delta_theta)}
        for index, row in enumerate(STEP_ROWS, 1):
            if row.phase == phase:
                y, color = area.top + row_height * (index + 0.5), colors.get(row.symbol, DARK)
                is_bold = row.symbol in colors
                canvas.draw_text(row.format_entry(step), (x, y), 15, color, CENTERED, is_bold)
