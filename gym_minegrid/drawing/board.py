"""A grid scaled to fit a pixel size, with its overlays and the robot."""

from collections.abc import Iterable, Sequence

import numpy as np
import pygame
from numpy.typing import NDArray
from pygame import BLEND_PREMULTIPLIED, Rect, Surface, Vector2

from gym_minegrid.drawing import sprites, theme
from gym_minegrid.drawing.theme import WHITE, blend_colors, format_number, render_text
from gym_minegrid.mdp.model import Floats
from gym_minegrid.world import Tile, World

type Pixels = NDArray[np.uint8]
type ValueRange = tuple[float, float]

# Minimum tile sizes in pixels. Smaller tiles are drawn with a flat colour and no value label.
MIN_SPRITE_SIZE = 7
MIN_LABELED_SIZE = 64
MIN_ROBOT_SIZE = 20

# Maps each tile to (background colour of its sprite, flat colour when sprites are disabled).
_TILE_COLORS = {
    Tile.FLOOR: (theme.FLOOR, theme.FLOOR),
    Tile.WALL: (theme.WALL, theme.WALL),
    Tile.START: (theme.PALE_BLUE, theme.BLUE),
    Tile.GOAL: (theme.GOAL, theme.GREEN),
    Tile.MINE: (blend_colors(theme.RED, WHITE, 0.84), theme.DARK),
    Tile.LIGHTNING: (theme.FLOOR, theme.YELLOW),
    Tile.EXIT: (blend_colors(theme.YELLOW, WHITE, 0.55), theme.ORANGE),
}
_TERMINAL_SHAPES = {Tile.MINE: sprites.draw_explosion, Tile.GOAL: sprites.draw_robot_at_goal}


def get_value_range(values: Floats) -> ValueRange:
    finite_values = values[np.isfinite(values)]
    return (
        (float(finite_values.min()), float(finite_values.max()))
        if finite_values.size
        else (0.0, 0.0)
    )


def apply_colormap(values: Floats, low: float, high: float) -> Pixels:
    """Map values to RGB [..., 3]: orange if negative, teal if positive, saturated at the bounds."""
    if low < 0 < high:
        normalized_values = np.interp(values, (low, 0, high), (-1, 0, 1))
    else:
        normalized_values = np.interp(values, (low, high), (0.15, 1) if low >= 0 else (-1, -0.15))
    color_stops = zip((250, 172, 108), theme.FLOOR, (94, 206, 194), strict=True)
    channels = [np.interp(normalized_values, (-1, 0, 1), stops) for stops in color_stops]
    return np.stack(channels, -1).astype(np.uint8)


def surface_to_array(surface: Surface) -> Pixels:
    """Copy `surface` to an RGB array [height, width, 3]."""
    flat_pixels = np.frombuffer(pygame.image.tobytes(surface, "RGB"), np.uint8)
    return flat_pixels.reshape(surface.height, surface.width, 3).copy()


def _make_square(center: Vector2, side_length: int) -> Rect:
    return Rect(
        round(center.x - side_length / 2),
        round(center.y - side_length / 2),
        side_length,
        side_length,
    )


class Board:
    """The pixel geometry of a grid. The `draw_` methods add the animated elements."""

    def __init__(self, world: World, max_size: tuple[float, float], max_tile_size: int) -> None:
        self.world = world
        self._tiles = world.tiles.ravel()
        row_count, self._column_count = world.tiles.shape
        caption_rows = 0.36 * bool(world.captions)

        def fit_tile_size(margin: int) -> float:
            width, height = (max(side_length - 2 * margin - 1, 1) for side_length in max_size)
            total_rows = row_count + caption_rows
            return min(width / self._column_count, height / total_rows, max_tile_size)

        self._margin = 2 if fit_tile_size(2) >= MIN_ROBOT_SIZE else MIN_ROBOT_SIZE // 2
        tile_size = fit_tile_size(self._margin)
        self.tile_size = int(tile_size) if tile_size >= 1 else tile_size
        grid_size = [
            max(round(self.tile_size * tile_count), 1) for tile_count in world.tiles.shape[::-1]
        ]
        self._grid_rect = Rect((self._margin, self._margin), grid_size)
        width = self._grid_rect.right + self._margin
        height = self._grid_rect.bottom + self._margin + round(self.tile_size * caption_rows)
        self.size = width + width % 2, height + height % 2  # video codecs require even dimensions

    def get_cell_center(self, cell: int) -> Vector2:
        row, column = divmod(cell, self._column_count)
        return Vector2(column + 0.5, row + 0.5) * self.tile_size + self._grid_rect.topleft

    def get_robot_rect(self, cell: int) -> Rect:
        return _make_square(self.get_cell_center(cell), max(int(self.tile_size), MIN_ROBOT_SIZE))

    def render_background(
        self,
        collected_mask: int = 0,
        *,
        policy: Floats | None = None,
        values: Floats | None = None,
        value_range: ValueRange | None = None,
        visitation: Floats | None = None,
    ) -> Surface:
        """Render the background, with any of: policy [cell, action], values and visitation [cell].

        `collected_mask` is a bit mask of the pickups to omit.
        """
        tiles = self._tiles.copy()
        collected_indices = [
            bit for bit in range(self.world.n_pickups) if collected_mask >> bit & 1
        ]
        tiles[self.world.pickup_cells[collected_indices]] = Tile.FLOOR
        nonterminal_mask = np.isin(tiles, (Tile.FLOOR, Tile.START, Tile.LIGHTNING))
        has_sprites = self.tile_size >= MIN_SPRITE_SIZE

        colors = np.array([_TILE_COLORS[tile][not has_sprites] for tile in Tile], np.uint8)[tiles]
        if values is not None:
            values = np.where(nonterminal_mask, values, np.nan)
            finite_mask = np.isfinite(values)
            colors[finite_mask] = apply_colormap(
                values[finite_mask], *value_range or get_value_range(values)
            )
        radii = np.zeros(len(tiles))
        if visitation is not None:
            radii = np.sqrt(
                nonterminal_mask * visitation / (visitation[nonterminal_mask].max() or 1)
            )
            if not has_sprites:
                tint = radii[:, None] * (np.array(theme.PURPLE) - colors)
                colors = (colors + tint).astype(np.uint8)

        surface = self._render_cell_colors(colors)
        if has_sprites:
            self._blit_shape(surface, sprites.draw_tile_border, range(len(tiles)))
            disc_color = blend_colors(theme.PURPLE, WHITE, 0.55)
            for cell in np.flatnonzero(radii * self.tile_size > 2).tolist():
                radius = 0.4 * self.tile_size * radii[cell]
                pygame.draw.aacircle(surface, disc_color, self.get_cell_center(cell), radius)
            for tile, shape in sprites.TILE_SHAPES.items():
                self._blit_shape(surface, shape, np.flatnonzero(tiles == tile))
            if policy is not None:
                self._draw_arrows(surface, policy * nonterminal_mask[:, None])
            if values is not None and self.tile_size >= MIN_LABELED_SIZE:
                self._draw_value_labels(surface, values)
            self._draw_captions(surface)
        return surface

    def draw_trail(self, surface: Surface, cells: Sequence[int]) -> None:
        color, width = blend_colors(theme.BLUE, WHITE, 0.2), max(2, round(self.tile_size / 18))
        offset = Vector2(0.24, 0.24) * self.tile_size  # prevents the trail from covering arrows
        points = [self.get_cell_center(cell) + offset for cell in cells]
        if len(points) > 1:
            pygame.draw.lines(surface, color, False, points, width)
            for point in points:
                pygame.draw.aacircle(surface, color, point, width)

    def draw_robot(
        self,
        surface: Surface,
        cell: int,
        origin_cell: int | None = None,
        progress: float = 1,
        direction: str = "",
    ) -> None:
        """Interpolate from `origin_cell` to `cell`. If equal, bounce toward `direction`."""
        position = self.get_cell_center(cell)
        shape = _TERMINAL_SHAPES.get(self._tiles[cell], sprites.draw_robot)
        if origin_cell is not None and progress < 1 and (origin_cell != cell or direction):
            position = self.get_cell_center(origin_cell).smoothstep(position, progress)
            shape = sprites.draw_robot
            if origin_cell == cell:
                distance = 0.5 * progress * (1 - progress) * self.tile_size
                position += Vector2(sprites.DIRECTIONS[direction]) * distance
        sprite_size = self.get_robot_rect(cell).width
        image = sprites.render_sprite(shape, sprite_size)
        surface.blit(image, _make_square(position, sprite_size), None, BLEND_PREMULTIPLIED)

    def _render_cell_colors(self, colors: Pixels) -> Surface:
        surface = Surface(self.size, depth=32)
        surface.fill(theme.BACKGROUND)
        pygame.draw.rect(surface, theme.BORDER, self._grid_rect.inflate(4, 4), border_radius=4)
        image = pygame.image.frombytes(colors.tobytes(), self.world.tiles.shape[::-1], "RGB")
        scale_surface = (
            pygame.transform.scale if self.tile_size >= 1 else pygame.transform.smoothscale
        )
        surface.blit(scale_surface(image, self._grid_rect.size), self._grid_rect)
        return surface

    def _blit_shape(
        self, surface: Surface, shape: sprites.Shape, cells: Iterable[int], *args: str | float
    ) -> None:
        image = sprites.render_sprite(shape, int(self.tile_size), *args)
        rows, columns = np.divmod(np.fromiter(cells, np.intp), self._column_count)
        positions = np.stack([columns, rows], -1) * int(self.tile_size) + self._margin
        surface.fblits([(image, position) for position in positions.tolist()], BLEND_PREMULTIPLIED)

    def _draw_arrows(self, surface: Surface, policy: Floats) -> None:
        rounded_policy = np.rint(policy * 20) / 20  # limits the number of distinct sprites
        for direction, column in zip(self.world.action_names, rounded_policy.T, strict=True):
            for probability in set(column.tolist()) - {0}:
                cells = np.flatnonzero(column == probability)
                self._blit_shape(surface, sprites.draw_arrow, cells, direction, probability)

    def _draw_value_labels(self, surface: Surface, values: Floats) -> None:
        magnitude = max(map(abs, get_value_range(values)))
        format_spec = ".2f" if 0.1 <= magnitude < 10 else ".0f" if 10 <= magnitude < 1e4 else ".2g"
        for cell in np.flatnonzero(np.isfinite(values)).tolist():
            image = render_text(
                format_number(values[cell], format_spec), round(4 + self.tile_size / 10)
            )
            surface.blit(image, self.get_cell_center(cell) - Vector2(0.43, 0.46) * self.tile_size)

    def _draw_captions(self, surface: Surface) -> None:
        for cell, caption in self.world.captions:
            text = caption if isinstance(caption, str) else format_number(caption, "+.3g")
            is_reward = not isinstance(caption, str)
            image = render_text(text, round(0.26 * self.tile_size), bold=is_reward)
            center = self.get_cell_center(cell) + Vector2(0, 0.71 * self.tile_size)
            rect = image.get_rect(center=center)
            surface.blit(image, rect.clamp(surface.get_rect()))
