import io
import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pygame
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageSequence

from gym_minegrid import exact, generate_layout
from gym_minegrid.drawing import draw_policy, rollout_gif
from gym_minegrid.drawing.board import Board, surface_to_array
from gym_minegrid.drawing.gif import encode_gif
from gym_minegrid.drawing.renderer import Renderer
from gym_minegrid.drawing.rollout import Rollout, evaluate_by_cell

UP, DOWN, LEFT, RIGHT = range(4)


def make_grid(layout, **options):
    return gym.make("MineGrid-v0", layout=layout, render_mode="rgb_array", **options)


def crop_tile(frame, row, column):
    return frame[2 + 80 * row :, 2 + 80 * column :][:80, :80].astype(int)


def find_changed_tiles(previous_frame, next_frame):
    rows, columns = np.nonzero((previous_frame != next_frame).any(axis=2))
    return set(zip((rows - 2) // 80, (columns - 2) // 80, strict=True))


def test_step_changes_two_tiles_and_reset_restores_lightning():
    env = make_grid("SL.\n..G")
    env.reset()
    first_frame = env.render()
    env.step(RIGHT)
    assert find_changed_tiles(first_frame, env.render()) == {(0, 0), (0, 1)}
    env.step(DOWN)
    assert (crop_tile(env.render(), 0, 1) == crop_tile(first_frame, 1, 0)).all()
    env.reset()
    assert (env.render() == first_frame).all()


def test_permanent_lightning_stays_visible():
    env = make_grid("SL.\n..G", permanent_lightning=True)
    env.reset()
    first_frame = env.render()
    env.step(RIGHT), env.step(LEFT)
    assert (env.render() == first_frame).all()


def test_frames_are_copies_and_tile_types_are_distinct():
    env = make_grid("S.#M\n.L.G")
    env.reset()
    env.render()[:] = 0
    frame = env.render()
    tiles = {crop_tile(frame, row, column).tobytes() for row in range(2) for column in range(4)}
    assert frame.dtype == np.uint8
    assert len(tiles) == 6


@settings(max_examples=6)
@given(st.integers(2, 200), st.integers(5, 200), st.randoms())
def test_cached_frames_match_uncached_rendering(rows, columns, random):
    world = make_grid(generate_layout(rows, columns, seed=rows)).unwrapped.world
    renderer, board = Renderer(world), Board(world, (1024, 1024), 80)
    for cell in (0, world.n_cells - 1, random.randrange(world.n_cells), 0):
        collected_mask = random.getrandbits(world.n_pickups)
        expected = board.render_background(collected_mask)
        board.draw_robot(expected, cell)
        assert (renderer.render_frame(cell, collected_mask) == surface_to_array(expected)).all()


@pytest.mark.parametrize("rows", [1, 1000])
def test_large_maps_give_bounded_frames_with_visible_robot(rows):
    layout = ["S" + "." * 998 + "G", *["." * 1000] * (rows - 1)]
    renderer = Renderer(make_grid(layout).unwrapped.world)
    first_frame, second_frame = renderer.render_frame(0, 0), renderer.render_frame(500, 0)
    assert max(first_frame.shape) <= 1024
    assert (first_frame != second_frame).any(axis=2).sum() > 200


@pytest.mark.parametrize(("parameter", "half_index"), [("left_reward", 0), ("right_reward", 1)])
def test_corridor_labels_each_terminal_reward(parameter, half_index):
    worlds = (
        gym.make("Corridor7-v0", **options).unwrapped.world for options in ({}, {parameter: 7})
    )
    default_halves, modified_halves = (
        np.hsplit(Renderer(world).render_frame(2, 0), 2) for world in worlds
    )
    assert (default_halves[half_index] != modified_halves[half_index]).any()
    assert (default_halves[1 - half_index] == modified_halves[1 - half_index]).all()


@pytest.mark.parametrize(
    ("action", "direction"), [(UP, (-1, 0)), (DOWN, (1, 0)), (LEFT, (0, -1)), (RIGHT, (0, 1))]
)
def test_arrows_point_in_action_direction(action, direction):
    image = draw_policy(make_grid("S.G").unwrapped.world, np.eye(4)[[action] * 3])
    dark_pixels = np.argwhere(crop_tile(image, 0, 1).max(axis=2) < 100)
    assert tuple(np.round((dark_pixels.mean(axis=0) - 39.5) / 8)) == direction


def test_negative_values_are_orange_and_positive_teal():
    image = draw_policy(make_grid("S..G").unwrapped.world, np.full((4, 4), 0.25), [0, -5, 5, 0])
    negative_color, positive_color = (crop_tile(image, 0, column)[68, 68] for column in (1, 2))
    assert negative_color[0] > negative_color[2]
    assert positive_color[0] < positive_color[2]


def test_invalid_input_is_rejected():
    env = make_grid("S.G")
    with pytest.raises(ValueError, match="shape"):
        draw_policy(env.unwrapped.world, np.eye(4))
    with pytest.raises(ValueError, match="values must have shape"):
        draw_policy(env.unwrapped.world, np.eye(4)[:3], [1, 2])
    with pytest.raises(ValueError, match="probabilities"):
        rollout_gif(env, np.ones((3, 4)))
    with pytest.raises(TypeError, match="greedy must be True or False"):
        rollout_gif(env, np.eye(4)[:3], greedy="no")
    with pytest.raises(ValueError, match="not FrozenLakeEnv"):
        rollout_gif(gym.make("FrozenLake-v1"), np.full((16, 4), 0.25))


def test_gif_round_trips_frames_and_durations():
    renderer = Renderer(make_grid("SL.\n#MG").unwrapped.world)
    frames = [renderer.render_frame(cell, cell > 0) for cell in (0, 1, 1, 4, 5)]
    surfaces = (pygame.surfarray.make_surface(frame.swapaxes(0, 1)) for frame in frames)
    gif = Image.open(io.BytesIO(encode_gif((surface, 0.06) for surface in surfaces)))
    del frames[1]
    for image, frame, duration in zip(
        ImageSequence.Iterator(gif), frames, [60, 120, 60, 60], strict=True
    ):
        pixel_error = np.abs(np.asarray(image.convert("RGB"), int) - frame)
        assert pixel_error.max() < 32
        assert pixel_error.mean() < 0.5
        assert (image.info["duration"], gif.info["loop"]) == (duration, 0)


def test_rollout_gif_does_not_modify_env():
    env = make_grid("S..\n..G", slip=0.2)
    env.reset(seed=1), env.step(RIGHT)
    initial_state = env.unwrapped.cell, env.np_random.bit_generator.state
    gif = rollout_gif(env, exact.solve(env).policy, seed=3)
    assert Image.open(io.BytesIO(gif)).n_frames > 10
    assert gif == rollout_gif(env, exact.solve(env).policy, seed=3)
    assert (env.unwrapped.cell, env.np_random.bit_generator.state) == initial_state


@pytest.mark.parametrize("observation", ["position", "state"])
def test_mean_rollout_return_matches_exact_value(observation):
    env = make_grid("SL.\nM.G", slip=0.2, observation=observation, max_episode_steps=6)
    policy = np.random.default_rng(0).dirichlet([1, 1, 1, 3], env.observation_space.n)
    returns = []
    for seed in range(1500):
        rollout = Rollout(env, seed)
        while not rollout.outcome:
            rollout.step_policy(policy)
        returns.append(rollout.discounted_return)
    standard_error = np.std(returns) / len(returns) ** 0.5
    assert np.mean(returns) == pytest.approx(
        exact.evaluate(env, policy).value, abs=3.5 * standard_error
    )


def test_rendering_is_headless_and_silent():
    script = """
import gymnasium as gym
env = gym.make("gym_minegrid:Corridor7-v0", render_mode="rgb_array")
env.reset(), env.render()
import pygame
assert not pygame.display.get_init() and not pygame.mixer.get_init()
"""
    environment = {name: value for name, value in os.environ.items() if "DISPLAY" not in name}
    environment.pop("PYGAME_HIDE_SUPPORT_PROMPT")
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


def test_window_survives_pygame_quit(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    renderer = Renderer(gym.make("Corridor7-v0").unwrapped.world)
    renderer.show(2, 0, fps=1000)
    pygame.quit()
    pygame.display.init()
    renderer.show(3, 0, fps=1000)
    assert (surface_to_array(renderer._window.get_surface()) == renderer.render_frame(3, 0)).all()
    pygame.quit()
    renderer.close()


@pytest.mark.parametrize("name", ["MineGrid6x6-v0", "Corridor7-v0"])
def test_render_meets_record_video_requirements(name):
    """RecordVideo keeps each frame until the episode ends, then encodes them at `render_fps`."""
    env = gym.make(name, render_mode="rgb_array")
    env.reset()
    frames = [env.render()]
    frame_copies = [frames[0].copy()]
    for _ in range(2):
        env.step(1)
        frames.append(env.render())
        frame_copies.append(frames[-1].copy())
    assert np.array_equal(frames, frame_copies)
    assert len({frame.tobytes() for frame in frames}) == 3
    assert not np.shares_memory(env.render(), frames[-1])
    height, width, channels = frames[0].shape
    assert (height % 2, width % 2, channels, frames[0].dtype) == (0, 0, 3, np.uint8)
    assert env.metadata["render_fps"] > 0


def test_aliased_cells_share_arrows_but_not_values():
    env = gym.make("ShortCorridor-v0")
    world, policy = env.unwrapped.world, np.array([[0.5, 0.5]])
    values = evaluate_by_cell(env, policy).values
    assert values == pytest.approx([-12, -10, -6, 0])
    image = draw_policy(world, policy, values)
    assert np.array_equal(image, draw_policy(world, policy[[0] * 4], values))
    assert not np.array_equal(image, draw_policy(world, policy, [-12]))
    assert rollout_gif(env, policy).startswith(b"GIF")
