"""The appearance of a grid environment, kept separate from its dynamics."""

from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gym_minegrid.mdp.model import MDP, Indices


class Tile(IntEnum):
    """A cell type. Only drawing reads tiles; the dynamics are in the MDP."""

    FLOOR = 0
    WALL = 1
    START = 2
    GOAL = 3
    MINE = 4
    LIGHTNING = 5
    EXIT = 6


@dataclass(frozen=True, eq=False)
class World:
    """An MDP that can be drawn: its states are the cells of a grid, `row * columns + column`."""

    mdp: MDP
    tiles: NDArray[np.uint8]  # [row, column]
    action_names: tuple[str, ...]
    captions: tuple[tuple[int, float | str], ...] = ()  # (cell, reward or label to draw below it)
    slip: float = 0.0  # the constructor argument, for display; `mdp` has the probabilities

    def __post_init__(self) -> None:
        self.tiles.flags.writeable = False

    def __deepcopy__(self, memo: dict[int, Any]) -> World:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(World, **vars(self)), ()

    @property
    def n_cells(self) -> int:
        return self.mdp.n_states

    @property
    def n_actions(self) -> int:
        return self.mdp.n_actions

    @property
    def n_pickups(self) -> int:
        return self.mdp.n_pickups

    @property
    def gamma(self) -> float:
        return self.mdp.gamma

    @property
    def pickup_cells(self) -> Indices:
        return self.mdp.pickup_states
