"""Images of a grid env for the page: its map and legend, and each algorithm's policy."""

import io
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import pygame
from PIL import Image

from gym_minegrid.drawing import sprites
from gym_minegrid.drawing.board import Board, surface_to_array
from gym_minegrid.drawing.pictures import MAX_ROLLOUT_STEPS
from gym_minegrid.drawing.rollout import (
    Rollout,
    get_world_env,
    select_cell_rows,
    validate_env_policy,
)
from gym_minegrid.world import Tile
from minegrid_benchmarks.analysis import problem
from minegrid_benchmarks.runs import Run, select_median_run

ICON_PIXELS = 80


class EpisodeStep(NamedTuple):
    x: float  # pixels
    y: float
    collected: int  # bitmask of pickups
    label: str


class PolicyImage(NamedTuple):
    run: Run
    truncation_probability: float | None
    png: bytes
    episode: list[EpisodeStep]


class GridImages:
    def __init__(self, env: gym.Env[Any, Any]) -> None:
        self._env, self.world = env, get_world_env(env).world
        self.board = Board(self.world, (1240, 1240), 64)
        n_rows, n_columns = self.world.tiles.shape
        self.is_wide = n_columns > 8 or n_columns > 2 * n_rows
        pickup_centers = map(self.board.get_cell_center, self.world.pickup_cells.tolist())
        self.pickups = list(map(tuple, pickup_centers))
        self.robot = _encode_sprite(sprites.draw_robot)
        self.lightning = _encode_sprite(sprites.draw_lightning)
        # The page draws pickups as separate elements, which playback hides.
        self.background = _encode_png(self.board.render_background((1 << self.world.n_pickups) - 1))
        self.rewards = self._read_tile_rewards()
        self.floor_reward = self.rewards.get(Tile.FLOOR, 0)

    def _read_tile_rewards(self) -> dict[int, float]:
        """Return the reward for entering each type of tile. A blocked step counts as floor."""
        mdp, tiles = self.world.mdp, self.world.tiles.ravel()
        states = np.arange(mdp.n_states).repeat(np.diff(mdp.first_outcome[:: mdp.n_actions]))
        next_tiles = np.where(mdp.next_state == states, Tile.FLOOR, tiles[mdp.next_state])
        is_nonterminal = np.isin(tiles[states], (Tile.FLOOR, Tile.START, Tile.LIGHTNING))
        tile_types, indices = np.unique(next_tiles[is_nonterminal], return_index=True)
        rewards = dict(zip(tile_types.tolist(), mdp.reward[is_nonterminal][indices], strict=True))
        return rewards | ({Tile.LIGHTNING: mdp.pickup_reward} if mdp.n_pickups else {})

    def draw_legend(self) -> list[tuple[bytes, str]]:
        """Return a PNG and a label for each type of tile on the map."""
        labels = {Tile.START: "Start", Tile.WALL: "Wall"}
        suffixes = dict.fromkeys((Tile.GOAL, Tile.EXIT, Tile.MINE), ", terminal")
        suffixes[Tile.LIGHTNING] = ", once per episode" if self.world.n_pickups else ""
        for tile in (tile for tile in suffixes if tile in self.rewards):
            labels[tile] = f"{tile.name.capitalize()}: {self.rewards[tile]:+g}{suffixes[tile]}"
        return [
            (self._draw_tile(tile), labels[tile]) for tile in labels if tile in self.world.tiles
        ]

    def _draw_tile(self, tile: Tile) -> bytes:
        world = replace(self.world, tiles=np.array([[tile]], np.uint8), captions=())
        board = Board(world, (ICON_PIXELS, ICON_PIXELS), ICON_PIXELS)
        return _encode_png(board.render_background())

    def draw_median_policy(self, runs: list[Run]) -> PolicyImage:
        """Draw the final policy of the median run, and sample one episode from it."""
        run = select_median_run(runs)
        assert run.policies is not None
        policy, rollout = validate_env_policy(self._env, run.policies[-1]), Rollout(self._env, 0)
        episode = [self._record_step(rollout)]
        while not rollout.outcome and rollout.steps < MAX_ROLLOUT_STEPS:
            rollout.step_policy(policy)
            episode.append(self._record_step(rollout))
        cell_policy = select_cell_rows(self.world, policy, 0)
        png = _encode_png(self.board.render_background(policy=cell_policy))
        probability = problem.compute_truncation_probability(self._env, run.policies[-1], run.gamma)
        return PolicyImage(run, probability, png, episode)

    def _record_step(self, rollout: Rollout) -> EpisodeStep:
        label = f"Step {rollout.steps}, total reward {rollout.episode_return:g}: {rollout.outcome}"
        x, y = self.board.get_cell_center(rollout.cell)
        return EpisodeStep(
            round(x, 1), round(y, 1), rollout.get_collected_mask(), label.removesuffix(": ")
        )


def _encode_png(surface: pygame.Surface) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(surface_to_array(surface)).save(buffer, "PNG")
    return buffer.getvalue()


def _encode_sprite(shape: sprites.Shape) -> bytes:
    buffer = io.BytesIO()
    pixels = pygame.image.tobytes(sprites.render_sprite(shape, ICON_PIXELS), "RGBA")
    Image.frombytes("RGBa", (ICON_PIXELS, ICON_PIXELS), pixels).convert("RGBA").save(buffer, "PNG")
    return buffer.getvalue()
