"""A panel: one policy on its map, with a rollout and status lines."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache, partial

import numpy as np
import pygame
from pygame import FRect, Surface

from gym_minegrid import exact
from gym_minegrid.drawing.board import Board, ValueRange, apply_colormap, get_value_range
from gym_minegrid.drawing.renderer import TILE_SIZE
from gym_minegrid.drawing.rollout import Rollout, evaluate_by_cell, get_world_env, select_cell_rows
from gym_minegrid.drawing.theme import BLUE, MUTED, format_number
from gym_minegrid.mdp.model import Floats
from gym_minegrid.world import World
from minegrid_cli.windows.canvas import CENTERED, RIGHT_ALIGNED, Canvas
from minegrid_cli.windows.panel_layout import STATUS_HEIGHT, TITLE_HEIGHT
from minegrid_cli.windows.replays import Replay

_get_board = lru_cache(maxsize=4)(Board)


def format_value(value: float) -> str:
    return format_number(value, ".3f" if abs(value) < 10 else ".2f" if abs(value) < 1e5 else ".3g")


def format_status(rollout: Rollout) -> str:
    reward_text = format_number(rollout.reward, "+.4g")
    return_text = format_number(rollout.episode_return, ".5g")
    return f"step {rollout.steps} · reward {reward_text} · return {return_text}"


def draw_rollout(
    canvas: Canvas,
    area: FRect,
    world: World,
    get_background: Callable[[Board, int], Surface],
    rollout: Rollout,
    progress: float,
    show_trail: bool = True,
) -> None:
    pixel_size = round(area.width * canvas.scale), round(area.height * canvas.scale)
    board = _get_board(world, pixel_size, round(TILE_SIZE * canvas.scale))
    background = get_background(board, rollout.get_collected_mask(progress))
    rect = background.get_rect(center=canvas.to_pixels(area).center)
    surface = canvas.surface.subsurface(rect.clip(canvas.surface.get_rect()))
    surface.blit(background)
    rollout.draw(board, surface, progress, show_trail)


class Panel:
    def __init__(self, replay: Replay, name: str, policy: Floats) -> None:
        self._replay, self._name, self.policy = replay, name, policy
        self._world = get_world_env(replay.env).world
        self.evaluation: exact.Evaluation | None = None
        with suppress(exact.UnsolvableError):
            self.evaluation = evaluate_by_cell(replay.env, policy)
        self._get_background = lru_cache(maxsize=1)(self._render_background)

    @cached_property
    def values(self) -> Floats:
        """[observation], with NaN where the observation is unreachable."""
        assert self.evaluation
        is_unreachable = (self.evaluation.values == 0) & (self.evaluation.visitation == 0)
        return np.where(is_unreachable, np.nan, self.evaluation.values)

    @cached_property
    def value_range(self) -> ValueRange:
        return get_value_range(self.values)

    def draw(
        self,
        canvas: Canvas,
        area: FRect,
        overlays: frozenset[str],
        value_range: ValueRange | None,
        rollout: Rollout,
        progress: float,
    ) -> None:
        height = area.height - TITLE_HEIGHT - STATUS_HEIGHT
        body_rect = FRect(area.left, area.top + TITLE_HEIGHT, area.width, height)
        get_background = partial(self._get_background, overlays, value_range)
        draw_rollout(
            canvas, body_rect, self._world, get_background, rollout, progress, "trail" in overlays
        )

        font_size = 15 if area.width > 280 else 14
        draw_text = partial(canvas.draw_text, size=font_size, anchor=CENTERED, max_width=area.width)
        x, y = body_rect.midbottom
        draw_text(self._name, (x, area.top + TITLE_HEIGHT / 2 - 1), bold=True)
        status_text = format_status(rollout)
        if rollout.outcome and (progress >= 1 or not rollout.direction) and area.width > 400:
            status_text += f" · {rollout.outcome}"
        draw_text(status_text, (x, y + 13))
        if self.evaluation is None or self._replay.optimum is None:
            draw_text(
                "no exact value: the solver does not support this env", (x, y + 33), color=MUTED
            )
        else:
            value, optimum = format_value(self.evaluation.value), format_value(self._replay.optimum)
            draw_text(f"exact value {value} · optimum {optimum}", (x, y + 33), color=BLUE)

    def _render_background(
        self,
        overlays: frozenset[str],
        value_range: ValueRange | None,
        board: Board,
        collected_mask: int,
    ) -> Surface:
        world, policy, values, visitation = self._world, None, None, None
        if "arrows" in overlays:
            policy = select_cell_rows(world, self.policy, collected_mask)
        if value_range and self.evaluation:
            values = select_cell_rows(world, self.values, collected_mask)
        if "visits" in overlays and self.evaluation:
            visitation = self.evaluation.visitation.reshape(-1, world.n_cells).sum(axis=0)
        return board.render_background(
            collected_mask,
            policy=policy,
            values=values,
            value_range=value_range,
            visitation=visitation,
        )


def draw_colorbar(canvas: Canvas, area: FRect, value_range: ValueRange) -> None:
    """Draw the heatmap's scale at the right edge of `area`."""
    min_label, max_label = (format_number(bound, ".3g") for bound in value_range)
    bar_rect = FRect(area.right - 118, area.centery - 6, 72, 12)
    colors = apply_colormap(np.linspace(*value_range, 48), *value_range)
    image, rect = (
        pygame.image.frombytes(colors.tobytes(), (48, 1), "RGB"),
        canvas.to_pixels(bar_rect),
    )
    canvas.surface.blit(pygame.transform.scale(image, rect.size), rect)
    y = area.centery
    canvas.draw_text(max_label, (bar_rect.right + 5, y), 13, MUTED, max_width=41)
    canvas.draw_text(
        f"value {min_label}", (bar_rect.left - 5, y), 13, MUTED, RIGHT_ALIGNED, max_width=82
    )
