"""Generation of random, solvable maps."""

import numpy as np

from gym_minegrid.maps.grammar import MAX_SIDE
from gym_minegrid.maps.layout import MAX_LIGHTNING, format_layout
from gym_minegrid.validation import validate_float, validate_int
from gym_minegrid.world import Tile


def generate_layout(
    rows: int,
    columns: int,
    *,
    mines: float = 0.2,
    walls: float = 0.0,
    lightning: int = 2,
    seed: int | None = None,
) -> str:
    """Generate a map for `MineGrid-v0`, with the start top left and the goal bottom right.

    One random shortest path between them is kept clear, so the goal can always be reached.

    :param rows: the map's height, up to 1,000
    :param columns: its width, up to 1,000
    :param mines: the probability that a cell off the path is a mine
    :param walls: the probability that it is a wall
    :param lightning: the number of lightning cells, anywhere but on the start and the goal
    :param seed: the same seed gives the same map; None gives a new one each time
    :return: the map as text, to pass as `layout`
    """
    rows = validate_int("rows", rows, 1, MAX_SIDE)
    columns = validate_int("columns", columns, 1, MAX_SIDE)
    cell_count = validate_int("rows × columns", rows * columns, 2)
    obstacle_probability = validate_float("mines", mines, 0, 1) + validate_float(
        "walls", walls, 0, 1
    )
    validate_float("mines + walls", obstacle_probability, 0, 1)
    validate_int("lightning", lightning, 0, min(MAX_LIGHTNING, cell_count - 2))
    rng = np.random.default_rng(None if seed is None else validate_int("seed", seed))

    tile_types = np.array([Tile.MINE, Tile.WALL, Tile.FLOOR], np.uint8)
    tiles = rng.choice(tile_types, cell_count, p=[mines, walls, 1 - obstacle_probability])
    path_cells = rng.permutation(np.repeat([columns, 1], [rows - 1, columns - 1])).cumsum()
    tiles[path_cells] = Tile.FLOOR
    tiles[1 + rng.choice(cell_count - 2, lightning, replace=False)] = Tile.LIGHTNING
    tiles[0], tiles[-1] = Tile.START, Tile.GOAL
    return format_layout(tiles.reshape(rows, columns))
