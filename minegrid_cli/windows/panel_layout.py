"""The sizes and positions of a window's panels."""

import math
from functools import lru_cache

from pygame import FRect

from gym_minegrid.drawing.board import Board
from gym_minegrid.drawing.renderer import TILE_SIZE
from gym_minegrid.world import World

MAX_INITIAL_SIZE = 1340, 660
TITLE_HEIGHT, STATUS_HEIGHT, _GAP, _MIN_WIDTH = 26, 48, 18, 250


@lru_cache(maxsize=4)
def arrange_panels(world: World, panel_count: int, size: tuple[float, float]) -> list[FRect]:
    """Return `panel_count` rectangles, maximised within `size` and centred on (0, 0)."""
    grid_rows, grid_columns = world.tiles.shape
    text_height = TITLE_HEIGHT + STATUS_HEIGHT

    def get_max_board_size(column_count: int) -> tuple[float, float]:
        return (size[0] + _GAP) / column_count - _GAP, size[1] / math.ceil(
            panel_count / column_count
        ) - text_height

    def score_layout(column_count: int) -> tuple[int, int]:
        """Prefer large tiles, with a penalty for panels too narrow for text, then few rows."""
        width, height = get_max_board_size(column_count)
        tile_size = min(width / grid_columns, height / max(grid_rows, 1.4), TILE_SIZE)
        return round(min(width / _MIN_WIDTH, 1) ** 3 * tile_size), -math.ceil(
            panel_count / column_count
        )

    column_count = max(range(1, panel_count + 1), key=score_layout)
    max_size = get_max_board_size(column_count)
    board_width, board_height = Board(world, max_size, TILE_SIZE).size
    width = min(max(board_width + 2, 2 * _MIN_WIDTH / column_count, _MIN_WIDTH), max_size[0])
    height = board_height + 2 + text_height
    left, top = (
        (_GAP - (width + _GAP) * column_count) / 2,
        -height * math.ceil(panel_count / column_count) / 2,
    )
    indices = (divmod(index, column_count) for index in range(panel_count))
    return [FRect(left + x * (width + _GAP), top + y * height, width, height) for y, x in indices]


def get_preferred_size(world: World, panel_count: int) -> tuple[int, int]:
    top_left = arrange_panels(world, panel_count, MAX_INITIAL_SIZE)[0]
    return math.ceil(-2 * top_left.x), math.ceil(-2 * top_left.y)
