"""The dynamics of the minefield and the corridors, as MDPs."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from gym_minegrid.maps.grammar import MAX_SIDE
from gym_minegrid.maps.layout import Layout, read_layout
from gym_minegrid.mdp.model import MAX_REWARD, MDP, NO_PICKUP, freeze_array
from gym_minegrid.validation import validate_bool, validate_float, validate_int
from gym_minegrid.world import Tile, World

LAYOUT_6X6 = """
    S.....
    .M..M.
    ...L.M
    .M....
    ..MLM.
    .....G
"""

_OFFSETS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
_PERPENDICULAR = [[2, 3], [2, 3], [0, 1], [0, 1]]  # by direction: up, down, left, right


def minegrid(
    layout: Layout = LAYOUT_6X6,
    *,
    step_reward: float = -1.0,
    mine_reward: float = -100.0,
    lightning_reward: float = 5.0,
    goal_reward: float = 100.0,
    slip: float = 0.0,
    permanent_lightning: bool = False,
) -> World:
    rewards = {
        Tile.FLOOR: _validate_reward("step_reward", step_reward),
        Tile.MINE: _validate_reward("mine_reward", mine_reward),
        Tile.GOAL: _validate_reward("goal_reward", goal_reward),
        Tile.LIGHTNING: _validate_reward("lightning_reward", lightning_reward),
    }
    is_permanent = validate_bool("permanent_lightning", permanent_lightning)
    pickup_reward = None if is_permanent else rewards.pop(Tile.LIGHTNING)
    slip = validate_float("slip", slip, 0, 1)
    tiles = read_layout(layout, check_reachability=layout is not LAYOUT_6X6)
    return _build_world(
        tiles, tuple(_OFFSETS), rewards, gamma=0.99, pickup_reward=pickup_reward, slip=slip
    )


def corridor(
    length: int = 7,
    start: int | None = None,
    *,
    left_reward: float = 0.4,
    right_reward: float = 1.0,
) -> World:
    tiles = np.full((1, validate_int("length", length, 3, MAX_SIDE)), Tile.FLOOR, np.uint8)
    start = length // 3 if start is None else validate_int("start", start, 1, length - 2)
    tiles[0, [0, start, -1]] = Tile.EXIT, Tile.START, Tile.GOAL
    left_exit_reward = _validate_reward("left_reward", left_reward)
    right_exit_reward = _validate_reward("right_reward", right_reward)
    rewards = {Tile.FLOOR: 0, Tile.EXIT: left_exit_reward, Tile.GOAL: right_exit_reward}
    world = _build_world(tiles, ("left", "right"), rewards, gamma=0.9)
    return replace(world, captions=((0, left_exit_reward), (length - 1, right_exit_reward)))


def short_corridor() -> World:
    tiles = np.array([[Tile.START, Tile.FLOOR, Tile.FLOOR, Tile.GOAL]], np.uint8)
    world = _build_world(tiles, ("left", "right"), {Tile.FLOOR: -1}, gamma=1)
    next_state = world.mdp.next_state.copy()
    next_state[[2, 3]] = next_state[[3, 2]]  # swap the two actions of cell 1
    mdp = replace(world.mdp, next_state=next_state, observation=np.zeros(4, int), n_observations=1)
    return replace(world, mdp=mdp, captions=((1, "switched"),))


def _validate_reward(name: str, value: float) -> float:
    return validate_float(name, value, -MAX_REWARD, MAX_REWARD)


def _build_world(
    tiles: NDArray[np.uint8],
    action_names: tuple[str, ...],
    rewards: dict[Tile, float],
    *,
    gamma: float,
    pickup_reward: float | None = None,
    slip: float = 0.0,
) -> World:
    """Build the grid's MDP. A tile that is not in `rewards` has the reward of floor."""
    cell_types, cells = tiles.ravel(), np.arange(tiles.size)
    rows, columns = (np.arange(side_length)[:, None] for side_length in tiles.shape)
    row_offsets, column_offsets = np.array([_OFFSETS[name] for name in action_names]).T
    rows = (rows + row_offsets).clip(0, rows[-1])
    columns = (columns + column_offsets).clip(0, columns[-1])
    next_cell = (rows[:, None] * len(columns) + columns).reshape(tiles.size, -1)  # [cell, action]

    # As in Gymnasium's toy-text envs, a terminal state is absorbing and has reward 0.
    is_absorbing = np.isin(cell_types, [Tile.MINE, Tile.GOAL, Tile.EXIT, Tile.WALL])
    is_blocked = is_absorbing[:, None] | (cell_types == Tile.WALL)[next_cell]
    np.copyto(next_cell, cells[:, None], where=is_blocked)
    probabilities = [1.0]
    if slip:  # outcome order: the two perpendicular directions, then the intended direction
        probabilities = [slip / 2, slip / 2, 1 - slip][: 2 if slip == 1 else 3]
        directions = np.c_[_PERPENDICULAR, range(4)][:, : len(probabilities)]
        next_cell = next_cell.take(directions.ravel(), axis=1)
    reward_by_tile = np.array([rewards.get(tile, rewards[Tile.FLOOR]) for tile in Tile], float)
    reward = reward_by_tile[cell_types][next_cell]
    reward[next_cell == cells[:, None]] = rewards[Tile.FLOOR]
    reward[is_absorbing] = 0.0

    pickup_cells = np.flatnonzero((cell_types == Tile.LIGHTNING) & (pickup_reward is not None))
    pickup = np.full(tiles.size, NO_PICKUP)
    pickup[pickup_cells] = np.arange(len(pickup_cells))
    start_cells = np.flatnonzero(cell_types == Tile.START)
    mdp = MDP(
        n_actions=len(action_names),
        n_observations=tiles.size,
        gamma=gamma,
        observation=freeze_array(cells),
        starts=start_cells,
        start_probability=np.full(len(start_cells), 1 / len(start_cells)),
        first_outcome=freeze_array(np.arange(0, next_cell.size + 1, len(probabilities))),
        probability=freeze_array(np.tile(probabilities, tiles.size * len(action_names))),
        next_state=freeze_array(next_cell),
        reward=freeze_array(reward),
        terminated=freeze_array(is_absorbing[next_cell]),
        success=freeze_array((cell_types == Tile.GOAL)[next_cell]),
        has_goal=True,
        pickup=freeze_array(pickup),
        pickup_reward=pickup_reward or 0.0,
    )
    return World(mdp, tiles, action_names, slip=slip)
