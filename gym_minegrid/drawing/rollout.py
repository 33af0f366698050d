"""An episode that is stepped one action at a time, with the state that its animation needs."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
import pygame
from gymnasium.wrappers import TimeLimit
from numpy.typing import ArrayLike

from gym_minegrid import exact
from gym_minegrid.drawing.board import Board
from gym_minegrid.env import WorldEnv, get_max_episode_steps
from gym_minegrid.env_model import read_env
from gym_minegrid.exact.policies import validate_policy
from gym_minegrid.mdp.model import Floats
from gym_minegrid.validation import validate_int
from gym_minegrid.world import Tile, World

TRAIL_LENGTH = 100
_OUTCOMES: dict[int, str] = {
    Tile.GOAL: "reached the goal",
    Tile.MINE: "hit a mine",
    Tile.EXIT: "took the small exit",
}


def get_world_env(env: gym.Env[Any, Any]) -> WorldEnv:
    world_env = getattr(env, "unwrapped", env)
    if not isinstance(world_env, WorldEnv):
        raise ValueError(
            f"only MineGrid and corridor envs can be drawn, not {type(world_env).__name__}"
        )
    return world_env


def validate_env_policy(env: gym.Env[Any, Any], policy: ArrayLike) -> Floats:
    """Return `policy` as an array [observation, action], or raise if it does not match `env`."""
    world_env = get_world_env(env)
    pickup_bits = world_env.mdp.n_pickups if world_env.observation_mode == "state" else 0
    return validate_policy(
        policy, (world_env.mdp.n_observations << pickup_bits, world_env.mdp.n_actions)
    )


def evaluate_by_cell(
    env: gym.Env[Any, Any], policy: Floats, gamma: float | None = None
) -> exact.Evaluation:
    """Evaluate `policy` exactly, with a separate row for each aliased cell."""
    world = get_world_env(env).world
    if not world.mdp.shows_state:
        read_env(env)  # validates the wrappers before `env` is unwrapped
        horizon, env = get_max_episode_steps(env), WorldEnv(world, "state")
        env, policy = TimeLimit(env, horizon) if horizon else env, select_cell_rows(world, policy)
    return exact.evaluate(env, policy, gamma)


def select_cell_rows(world: World, table: Floats, collected_mask: int = 0) -> Floats:
    """Convert `table` from [observation, ...] to [cell, ...], given `collected_mask`."""
    if len(table) == world.n_cells:
        return table
    if len(table) == world.mdp.n_observations:
        return table[world.mdp.observation]
    pickup_masks = np.full(world.n_cells, collected_mask)
    # Set each pickup's bit in the mask of its own cell, since entering the cell collects it.
    pickup_masks[world.pickup_cells] |= 1 << np.arange(world.n_pickups)
    cell_rows: Floats = table[pickup_masks * world.n_cells + np.arange(world.n_cells)]
    return cell_rows


class Rollout:
    """Steps a copy of `env`, so the original may be in use for training."""

    def __init__(self, env: gym.Env[Any, Any], seed: int) -> None:
        self._env = copy.copy(get_world_env(env))
        self._env.render_mode = None
        self._env.reset(seed=validate_int("seed", seed))
        self._horizon = get_max_episode_steps(env)
        self._rng = np.random.default_rng([seed, 1])  # independent of the env's generator
        self.cell = self.previous_cell = self._env.cell
        self.trail = [self.cell]
        self.direction = self.outcome = ""
        self.steps = self._previous_collected_mask = 0
        self.reward = self.episode_return = self.discounted_return = 0.0

    def step(self, action: int) -> None:
        env = self._env
        self.previous_cell, self._previous_collected_mask = self.cell, env.collected
        _, reward, terminated, _, _ = env.step(action)
        self.cell, self.direction = env.cell, env.world.action_names[action]
        if self.cell != self.previous_cell:
            self.trail = [*self.trail[-TRAIL_LENGTH:], self.cell]
        self.reward = float(reward)
        self.episode_return += self.reward
        self.discounted_return += env.gamma**self.steps * self.reward
        self.steps += 1
        if terminated:
            self.outcome = _OUTCOMES[env.world.tiles.item(self.cell)]
        elif self.steps == self._horizon:
            self.outcome = "hit the step limit"

    def step_policy(self, policy: Floats) -> None:
        """Sample an action from `policy` [observation, action] and step, unless done."""
        if self.outcome:
            self.previous_cell, self._previous_collected_mask = self.cell, self._env.collected
            self.direction = ""
        else:
            probabilities = select_cell_rows(self._env.world, policy, self._env.collected)[
                self.cell
            ]
            self.step(
                int(self._rng.choice(len(probabilities), p=probabilities / probabilities.sum()))
            )

    def get_collected_mask(self, progress: float = 1) -> int:
        """Return the mask of pickups to omit at `progress` through the last step's animation."""
        return self._env.collected if progress > 0.7 else self._previous_collected_mask

    def draw(
        self, board: Board, surface: pygame.Surface, progress: float, show_trail: bool = True
    ) -> None:
        if show_trail:
            is_moving = progress < 0.7 and self.cell != self.previous_cell
            board.draw_trail(surface, self.trail[:-1] if is_moving else self.trail)
        board.draw_robot(surface, self.cell, self.previous_cell, progress, self.direction)
