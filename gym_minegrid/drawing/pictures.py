"""Images and animations of a policy, for reports and notebooks."""

import html
from base64 import b64encode
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import gymnasium as gym
import numpy as np
import pygame
from numpy.typing import ArrayLike
lazy from IPython import display

from gym_minegrid.drawing.board import Board, Pixels, surface_to_array
from gym_minegrid.drawing.gif import encode_gif
from gym_minegrid.drawing.renderer import TILE_SIZE
from gym_minegrid.drawing.rollout import (
    Rollout,
    get_world_env,
    select_cell_rows,
    validate_env_policy,
)
from gym_minegrid.exact import policies
from gym_minegrid.validation import validate_bool
from gym_minegrid.world import World

MAX_ROLLOUT_STEPS = 500
MAX_INTERPOLATED_STEPS = 40  # each subsequent step is rendered as a single frame


def draw_policy(world: World, policy: ArrayLike, values: ArrayLike | None = None) -> Pixels:
    """Draw a policy as arrows over a heatmap of values.

    :param world: `env.unwrapped.world`
    :param policy: probabilities [cell, action], or [observation, action] if cells are aliased
    :param values: [cell], or likewise [observation]; None omits the heatmap
    :return: RGB pixels [height, width, 3] of `uint8`, as `plt.imshow` takes them
    """
    if not isinstance(world, World):
        raise TypeError(f"expected env.unwrapped.world, not a {type(world).__name__}")
    policy = policies.validate_policy(policy)
    row_count = world.n_cells if len(policy) == world.n_cells else world.mdp.n_observations
    policy = select_cell_rows(world, policies.validate_policy(policy, (row_count, world.n_actions)))
    if values is not None:
        values = np.asarray(values, float)
        if values.shape not in ((world.n_cells,), (world.mdp.n_observations,)):
            raise ValueError(f"values must have shape {(world.n_cells,)}, not {values.shape}")
        values = select_cell_rows(world, values)
    board = Board(world, (1600, 1600), TILE_SIZE)
    return surface_to_array(board.render_background(policy=policy, values=values))


def rollout_gif(
    env: gym.Env[Any, Any], policy: ArrayLike, *, seed: int = 0, greedy: bool = False
) -> bytes:
    """Record one episode of a policy, up to 500 steps.

    :param env: a MineGrid or corridor env. A copy is stepped, so it may be in use
    :param policy: probabilities [observation, action]
    :param seed: the episode's random seed
    :param greedy: always take the most probable action
    :return: the bytes of a looping GIF
    """
    policy_table = validate_env_policy(env, policy)
    policy_table = (
        policies.greedy(policy_table) if validate_bool("greedy", greedy) else policy_table
    )
    board = Board(get_world_env(env).world, (560, 560), 56)
    rollout = Rollout(env, seed)
    get_background = lru_cache(maxsize=1)(board.render_background)

    def render_frame(progress: float) -> pygame.Surface:
        surface = get_background(rollout.get_collected_mask(progress)).copy()
        rollout.draw(board, surface, progress)
        return surface

    def generate_frames() -> Iterator[tuple[pygame.Surface, float]]:
        yield render_frame(1), 0.5
        while not rollout.outcome and rollout.steps < MAX_ROLLOUT_STEPS:
            rollout.step_policy(policy_table)
            should_interpolate = rollout.steps <= MAX_INTERPOLATED_STEPS
            for progress in (0.25, 0.5, 0.75, 1) if should_interpolate else (1,):
                yield render_frame(progress), 0.06
        yield render_frame(1), 1.2

    return encode_gif(generate_frames())


def display_gif(gif: bytes, alt: str = "An episode") -> None:
    """Show a GIF inline in a notebook.

    :param gif: the bytes of a GIF, as `rollout_gif` returns them
    :param alt: the image's alternative text
    """
    # Embed the GIF in HTML, because notebook exporters drop outputs of type image/gif.
    data_uri = f"data:image/gif;base64,{b64encode(gif).decode()}"
    image_tag = f'<img src="{data_uri}" alt="{html.escape(alt)}">'
    display.display_html(image_tag, raw=True)  # type: ignore[no-untyped-call]
