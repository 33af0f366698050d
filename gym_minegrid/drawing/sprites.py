"""The robot and the tiles, as shapes on a unit square. Sprites have premultiplied alpha."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise

import pygame

from gym_minegrid.drawing import theme
from gym_minegrid.drawing.theme import DARK, WHITE, Color, blend_colors
from gym_minegrid.world import Tile

type Point = tuple[float, float]
type Fill = Color | tuple[int, int, int, int]
type Shape = Callable[..., None]

SUPERSAMPLING_FACTOR = 4
DIRECTIONS = {"up": (0, -1), "down": (0, 1), "left": (-1, 0), "right": (1, 0)}
SHADOW_COLOR = (15, 23, 42, 36)


class Pen:
    """Draws in unit coordinates on a supersampled surface, for antialiasing."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._scale = size * SUPERSAMPLING_FACTOR
        self.surface = pygame.Surface((self._scale, self._scale), pygame.SRCALPHA)

    def draw_rect(
        self, fill_color: Fill, x: float, y: float, width: float, height: float, radius: float = 0
    ) -> None:
        rect = [round(self._scale * length) for length in (x, y, width, height)]
        pygame.draw.rect(self.surface, fill_color, rect, border_radius=round(self._scale * radius))

    def draw_ellipse(
        self, fill_color: Fill, x: float, y: float, rx: float, ry: float | None = None
    ) -> None:
        ry = rx if ry is None else ry
        rect = [round(self._scale * length) for length in (x - rx, y - ry, 2 * rx, 2 * ry)]
        pygame.draw.ellipse(self.surface, fill_color, rect)

    def draw_polygon(self, fill_color: Fill, points: Sequence[Point]) -> None:
        pixels = [(x * self._scale, y * self._scale) for x, y in points]
        pygame.draw.polygon(self.surface, fill_color, pixels)

    def draw_line(self, fill_color: Fill, points: Sequence[Point], width: float) -> None:
        """Draw a polyline with round caps and joins."""
        for start, end in pairwise(points):
            a, b = pygame.Vector2(start), pygame.Vector2(end)
            offset = (b - a).normalize().rotate(90) * width / 2
            corners = a + offset, b + offset, b - offset, a - offset
            self.draw_polygon(fill_color, [(corner.x, corner.y) for corner in corners])
        for x, y in points:
            self.draw_ellipse(fill_color, x, y, width / 2)


def _convert_polar_to_point(x: float, y: float, radius: float, turns: float) -> Point:
    return x + radius * math.cos(turns * math.tau), y + radius * math.sin(turns * math.tau)


def _draw_robot_body(pen: Pen) -> None:
    dark_color, light_color = (
        blend_colors(theme.BLUE, DARK, 0.45),
        blend_colors(theme.BLUE, WHITE, 0.22),
    )
    pen.draw_ellipse(SHADOW_COLOR, 0.5, 0.89, 0.27, 0.045)
    pen.draw_line(dark_color, [(0.5, 0.22), (0.5, 0.12)], 0.03)
    pen.draw_ellipse(theme.RED, 0.5, 0.11, 0.045)
    for side in (-1, 1):
        pen.draw_rect(DARK, 0.43 + 0.11 * side, 0.79, 0.14, 0.11, 0.04)
        pen.draw_line(dark_color, [(0.5 + 0.17 * side, 0.65), (0.5 + 0.26 * side, 0.75)], 0.065)
        pen.draw_rect(dark_color, 0.45 + 0.27 * side, 0.32, 0.1, 0.16, 0.035)
    pen.draw_rect(theme.BLUE, 0.32, 0.59, 0.36, 0.24, 0.07)
    pen.draw_rect(theme.PALE_BLUE, 0.42, 0.665, 0.16, 0.09, 0.03)
    pen.draw_rect(dark_color, 0.23, 0.22, 0.54, 0.39, 0.13)
    pen.draw_rect(light_color, 0.23, 0.2, 0.54, 0.385, 0.13)
    pen.draw_rect(DARK, 0.285, 0.265, 0.43, 0.255, 0.09)


def draw_robot(pen: Pen) -> None:
    _draw_robot_body(pen)
    for x in (0.41, 0.59):
        pen.draw_ellipse((165, 243, 252), x, 0.37, 0.042, 0.052)
    pen.draw_line((165, 243, 252), [(0.455, 0.455), (0.5, 0.47), (0.545, 0.455)], 0.02)


def draw_robot_at_goal(pen: Pen) -> None:
    pen.draw_rect(theme.GOAL, 0.06, 0.06, 0.88, 0.88, 0.1)  # overdraws the flag sprite
    _draw_robot_body(pen)
    for x in (0.41, 0.59):
        pen.draw_line((134, 239, 172), [(x - 0.045, 0.38), (x, 0.33), (x + 0.045, 0.38)], 0.03)
    pen.draw_polygon(
        (134, 239, 172), [_convert_polar_to_point(0.5, 0.43, 0.062, i / 16) for i in range(9)]
    )


def draw_explosion(pen: Pen) -> None:
    layers = {theme.RED: 0.48, (251, 146, 40): 0.37, theme.YELLOW: 0.26, WHITE: 0.13}
    for fill_color, radius in layers.items():
        scales = enumerate([1, 0.6, 0.86, 0.56] * 5)
        points = [
            _convert_polar_to_point(0.5, 0.5, radius * scale, i / 20 + radius)
            for i, scale in scales
        ]
        pen.draw_polygon(fill_color, points)


def draw_mine(pen: Pen) -> None:
    for spike_index in range(8):
        base_points = [
            _convert_polar_to_point(0.5, 0.5, 0.23, spike_index / 8 + side)
            for side in (-0.042, 0.042)
        ]
        pen.draw_polygon(
            DARK, [*base_points, _convert_polar_to_point(0.5, 0.5, 0.39, spike_index / 8)]
        )
    pen.draw_ellipse(DARK, 0.5, 0.5, 0.26)
    pen.draw_ellipse(blend_colors(DARK, WHITE, 0.13), 0.48, 0.48, 0.21)
    highlight_points = [_convert_polar_to_point(0.5, 0.5, 0.185, i / 40) for i in range(22, 28)]
    pen.draw_line(blend_colors(DARK, WHITE, 0.7), highlight_points, 0.035)
    pen.draw_ellipse(DARK, 0.5, 0.5, 0.1)
    pen.draw_ellipse(theme.RED, 0.5, 0.5, 0.072)


def draw_lightning(pen: Pen) -> None:
    bolt_points = [(0.6, 0.13), (0.28, 0.55), (0.47, 0.55), (0.4, 0.87), (0.72, 0.43), (0.53, 0.43)]
    pen.draw_line((217, 130, 6), [*bolt_points, bolt_points[0]], 0.055)
    pen.draw_polygon(theme.YELLOW, bolt_points)


def draw_flag(pen: Pen) -> None:
    def get_flag_point(u: float, v: float) -> Point:
        return 0.29 + 0.125 * u, 0.19 + 0.11 * v - 0.025 * math.sin(u * math.tau / 4)

    pen.draw_ellipse(blend_colors(theme.GREEN, DARK, 0.3), 0.3, 0.83, 0.14, 0.04)
    for column in range(4):
        for row in range(3):
            top_edge = [get_flag_point(column + i / 4, row) for i in range(5)]
            bottom_edge = [get_flag_point(column + 1 - i / 4, row + 1) for i in range(5)]
            pen.draw_polygon(WHITE if (row + column) % 2 else DARK, top_edge + bottom_edge)
    pen.draw_line(DARK, [(0.28, 0.17), (0.28, 0.82)], 0.045)
    pen.draw_ellipse(theme.YELLOW, 0.28, 0.14, 0.042)


def draw_door(pen: Pen) -> None:
    door_color = (180, 104, 36)
    pen.draw_rect(blend_colors(door_color, DARK, 0.45), 0.29, 0.2, 0.42, 0.6, 0.03)
    pen.draw_rect((255, 250, 225), 0.33, 0.24, 0.34, 0.56)
    pen.draw_polygon(door_color, [(0.33, 0.24), (0.57, 0.3), (0.57, 0.87), (0.33, 0.8)])
    pen.draw_ellipse(theme.YELLOW, 0.52, 0.58, 0.026)


def draw_wall(pen: Pen) -> None:
    pen.draw_rect(blend_colors(theme.WALL, DARK, 0.35), 0, 0, 1, 1)
    for row in range(4):
        for x in (-0.25, 0.25, 0.75) if row % 2 else (0, 0.5):
            pen.draw_rect(theme.WALL, x + 0.015, row / 4 + 0.015, 0.47, 0.22, 0.025)


def draw_start(pen: Pen) -> None:
    pen.draw_rect(blend_colors(theme.BLUE, WHITE, 0.5), 0.02, 0.02, 0.96, 0.96, 0.1)
    pen.draw_rect((0, 0, 0, 0), 0.05, 0.05, 0.9, 0.9, 0.07)


def draw_tile_border(pen: Pen) -> None:
    """Draw a border with a transparent, rounded interior, to overlay on a cell's colour."""
    gap = max(0.02, 0.5 / pen.size)
    pen.draw_rect(theme.BORDER, 0, 0, 1, 1)
    pen.draw_rect((0, 0, 0, 0), gap, gap, 1 - 2 * gap, 1 - 2 * gap, 0.1)


def draw_arrow(pen: Pen, direction: str, probability: float) -> None:
    """Draw an arrow whose length and opacity increase with `probability`."""
    dx, dy = DIRECTIONS[direction]
    weight = probability**0.6
    tip_x, head_length = 0.1 + 0.27 * weight, 0.06 + 0.12 * weight
    tail_x, shaft_half_width = -0.22 * max(0, 2 * probability - 1), head_length / 4.2
    upper_half = [
        (tail_x, shaft_half_width),
        (tip_x - head_length, shaft_half_width),
        (tip_x - head_length, head_length * 0.72),
    ]
    outline = [*upper_half, (tip_x, 0), *((x, -y) for x, y in reversed(upper_half))]
    points = [(0.5 + dx * x - dy * y, 0.5 + dy * x + dx * y) for x, y in outline]
    pen.draw_polygon((*DARK, round(90 + 150 * weight)), points)


TILE_SHAPES: dict[Tile, Shape] = {
    Tile.WALL: draw_wall,
    Tile.START: draw_start,
    Tile.GOAL: draw_flag,
    Tile.MINE: draw_mine,
    Tile.LIGHTNING: draw_lightning,
    Tile.EXIT: draw_door,
}


@lru_cache(maxsize=768)
def render_sprite(shape: Shape, size: int, *args: str | float) -> pygame.Surface:
    """Render `shape(pen, *args)` as a square of `size` pixels."""
    pen = Pen(size)
    shape(pen, *args)
    return pygame.transform.smoothscale(pen.surface.premul_alpha(), (size, size))
