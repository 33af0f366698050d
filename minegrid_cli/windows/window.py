"""Running a scene: in a window, or offscreen into a GIF."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import pygame

from gym_minegrid.drawing.gif import encode_gif
from gym_minegrid.drawing.renderer import is_close_event, open_window
from gym_minegrid.files import write_atomically
from minegrid_cli.windows.canvas import Canvas
from minegrid_cli.windows.scene import Control, Scene, draw_scene, get_window_size

FRAME_RATE = 60
GIF_FRAME_SECONDS = 0.06
KEY_NAMES = {"←": "left", "→": "right", "↑": "up", "↓": "down", "Esc": "escape", "Enter": "return"}


def has_display() -> bool:
    """Check the video driver, because with no display SDL falls back to a headless one."""
    if sys.platform == "linux" and not (os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY")):
        return False  # SDL would print errors while probing for a display
    try:
        pygame.display.init()
    except pygame.error:
        return False
    return pygame.display.get_driver() not in ("offscreen", "dummy")


def require_display(hint: str) -> None:
    if not has_display():
        raise OSError(f"there is no display to open a window on; {hint}")


class Window:
    def __init__(self, scene: Scene) -> None:
        self.scene, self.is_open, self._is_dragging = scene, True, False
        rect = pygame.Rect((0, 0), get_window_size(scene, self._get_controls()))
        desktop_rect = pygame.Rect((0, 0), pygame.display.get_desktop_sizes()[0]).scale_by(
            0.95, 0.9
        )
        if rect.width > desktop_rect.width or rect.height > desktop_rect.height:
            rect = rect.fit(desktop_rect)
        self._window = open_window(scene.title, rect.size)
        self._window.minimum_size = rect.width // 2, rect.height // 2
        self._pressed_keys: set[int] = set()
        pygame.key.set_repeat(300, 60)

    def run(self) -> None:
        """Run the event loop until the window is closed."""
        clock = pygame.Clock()
        try:
            while self.is_open:
                self.process_frame(min(clock.tick(FRAME_RATE) / 1000, 0.1))
        finally:
            self._window.destroy()
            pygame.key.set_repeat()

    def process_frame(self, delta_seconds: float) -> None:
        self.scene.update(delta_seconds)
        canvas = draw_scene(self.scene, self._get_controls(), self._window.get_surface())
        self._window.flip()
        for event in pygame.event.get():
            self._handle_event(event, canvas)

    def _close(self) -> None:
        self.is_open = False

    def _get_controls(self) -> list[Control]:
        return [*self.scene.get_controls(), Control("Esc", "close", self._close)]

    def _handle_event(self, event: pygame.Event, canvas: Canvas) -> None:
        if is_close_event(event, self._window):
            self._close()
        elif event.type == pygame.KEYDOWN:
            key_names = pygame.key.name(event.key), event.unicode
            for control in self._get_controls():
                is_match = KEY_NAMES.get(control.key, control.key.lower()) in key_names
                if is_match and (control.auto_repeat or event.key not in self._pressed_keys):
                    control.callback()
            self._pressed_keys.add(event.key)
        elif event.type == pygame.KEYUP:
            self._pressed_keys.discard(event.key)
        elif event.type == pygame.MOUSEBUTTONDOWN and event.button == pygame.BUTTON_LEFT:
            for rect, callback in canvas.buttons:
                if rect.collidepoint(event.pos):
                    callback()
            if canvas.slider:
                self._is_dragging = canvas.slider[0].inflate(16, 0).collidepoint(event.pos)
        elif event.type == pygame.MOUSEBUTTONUP:
            self._is_dragging = False
        is_mouse_event = event.type in (pygame.MOUSEBUTTONDOWN, pygame.MOUSEMOTION)
        if canvas.slider and self._is_dragging and is_mouse_event:
            rect, on_drag = canvas.slider
            on_drag((event.pos[0] - rect.left) / rect.width)


def record_gif(scene: Scene, max_seconds: float = 40) -> bytes:
    """Record `scene` without its toolbar, until it finishes or for `max_seconds`."""
    surface = pygame.Surface(scene.size, depth=32)

    def generate_frames() -> Iterator[tuple[pygame.Surface, float]]:
        for _ in range(round(max_seconds / GIF_FRAME_SECONDS)):
            if scene.finished:
                break
            yield draw_scene(scene, [], surface).surface, GIF_FRAME_SECONDS
            scene.update(GIF_FRAME_SECONDS)
        yield draw_scene(scene, [], surface).surface, 2.5

    return encode_gif(generate_frames())


def validate_output(path: Path | None, option: str = "--out FILE.gif") -> None:
    """Raise unless `path` names a GIF, or is None and a window can be opened."""
    if path is None:
        require_display(f"write a GIF with {option}")
    elif path.suffix.lower() != ".gif":
        raise ValueError(f"the output file must end in .gif, and {path} does not")


def show_scene(scene: Scene, path: Path | None) -> None:
    if path is None:
        Window(scene).run()
    else:
        write_atomically(path, record_gif(scene))
