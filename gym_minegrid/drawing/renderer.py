"""An env's `rgb_array` frames and its `human` window."""

import os
from functools import lru_cache

import pygame

from gym_minegrid.drawing import theme
from gym_minegrid.drawing.board import Board, Pixels, surface_to_array
from gym_minegrid.world import World

TILE_SIZE = 80
MAX_FRAME_SIZE = 1024


class Renderer:
    """Renders tiles of `TILE_SIZE` pixels, or smaller ones to stay within `MAX_FRAME_SIZE`."""

    def __init__(self, world: World) -> None:
        self._board = Board(world, (MAX_FRAME_SIZE, MAX_FRAME_SIZE), TILE_SIZE)
        self._window: pygame.Window | None = None
        self._closed_by_user = False
        self._clock = pygame.Clock()
        # With these caches, rendering a frame takes two array copies: the
        # background and the robot's patch.
        self._get_background = lru_cache(maxsize=8)(self._render_background)
        self._get_robot_patch = lru_cache(maxsize=512)(self._render_robot_patch)

    def render_frame(self, cell: int, collected_mask: int) -> Pixels:
        """Return a newly allocated RGB array [height, width, 3]."""
        frame = self._get_background(collected_mask)[1].copy()
        region, patch = self._get_robot_patch(cell, collected_mask)
        frame[region] = patch
        return frame

    def show(self, cell: int, collected_mask: int, fps: float) -> None:
        """Draw in a window, at most `fps` times a second. A no-op once the user has closed it."""
        if self._closed_by_user:
            return
        if self._window is None:
            self._window = open_window("MineGrid", self._board.size)
            pygame.register_quit(self.close)  # other envs call pygame.quit() in close()
        if any(is_close_event(event, self._window) for event in pygame.event.get()):
            self.close()
            self._closed_by_user = True
            return
        image = self._get_background(collected_mask)[0].copy()
        self._board.draw_robot(image, cell)
        screen = self._window.get_surface()
        rect = image.get_rect().fit(screen.get_rect())
        screen.fill(theme.BACKGROUND)
        screen.blit(pygame.transform.smoothscale(image, rect.size), rect)
        self._window.flip()
        self._clock.tick(fps)

    def close(self) -> None:
        if self._window is not None and pygame.display.get_init():
            self._window.destroy()
        self._window = None

    def _render_background(self, collected_mask: int) -> tuple[pygame.Surface, Pixels]:
        surface = self._board.render_background(collected_mask)
        return surface, surface_to_array(surface)

    def _render_robot_patch(
        self, cell: int, collected_mask: int
    ) -> tuple[tuple[slice, slice], Pixels]:
        surface = self._get_background(collected_mask)[0]
        rect = self._board.get_robot_rect(cell).clip(surface.get_rect())
        original_patch = surface.subsurface(rect).copy()
        self._board.draw_robot(surface, cell)
        patch = surface_to_array(surface.subsurface(rect))
        surface.blit(original_patch, rect)
        return (slice(rect.top, rect.bottom), slice(rect.left, rect.right)), patch


def open_window(title: str, size: tuple[int, int]) -> pygame.Window:
    pygame.display.init()
    if pygame.display.get_driver() == "x11":
        # X11 has a native framebuffer. SDL's OpenGL path would create the window twice.
        os.environ.setdefault("SDL_FRAMEBUFFER_ACCELERATION", "0")
    return pygame.Window(title, size, resizable=True)


def is_close_event(event: pygame.Event, window: pygame.Window) -> bool:
    """Return whether `event` is Esc in `window`, its close button, or a quit request."""
    is_escape_key = event.type == pygame.KEYDOWN and event.key == pygame.K_ESCAPE
    if is_escape_key or event.type == pygame.WINDOWCLOSE:
        return event.window in (window, None)
    return event.type == pygame.QUIT
