"""A window's content: an animated scene, and a toolbar of its controls."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import pygame
from pygame import FRect

from gym_minegrid.drawing import theme
from minegrid_cli.windows.canvas import Canvas

MARGIN, HEADER_HEIGHT = 16, 36
_BUTTON_HEIGHT, _GAP, _FONT_SIZE = 28, 6, 14


class Control(NamedTuple):
    """A key binding, and a toolbar button with the same callback."""

    key: str
    label: str
    callback: Callable[[], object]
    is_active: bool = False
    auto_repeat: bool = False  # whether the callback repeats while the key is held down
    starts_row: bool = False


class Scene(ABC):
    title: str
    size: tuple[int, int]  # (width, height) in layout units, excluding the toolbar

    @property
    def finished(self) -> bool:
        """Whether a recording can end at the current frame."""
        return False

    @abstractmethod
    def get_controls(self) -> list[Control]: ...

    @abstractmethod
    def update(self, delta_seconds: float) -> None: ...

    @abstractmethod
    def draw(self, canvas: Canvas, area: FRect) -> None: ...


def get_window_size(scene: Scene, controls: list[Control]) -> tuple[int, int]:
    width, height = scene.size
    return width, height + _arrange_toolbar(controls, width)[1]


def draw_scene(scene: Scene, controls: list[Control], surface: pygame.Surface) -> Canvas:
    canvas = Canvas(surface, get_window_size(scene, controls))
    button_rects, toolbar_height = _arrange_toolbar(controls, canvas.rect.width + 0.01)
    toolbar_top = canvas.rect.height - toolbar_height
    surface.fill(theme.BACKGROUND)
    scene.draw(canvas, FRect(0, 0, canvas.rect.width, toolbar_top).inflate(-2 * MARGIN, -MARGIN))
    for control, rect in zip(controls, button_rects, strict=True):
        _draw_button(canvas, control, rect.move(0, toolbar_top))
    return canvas


@lru_cache(maxsize=256)
def _measure_text(text: str, bold: bool) -> float:
    # Measure at 10 times the font size, because hinting distorts the widths of small glyphs.
    return 1.04 * theme.load_font(10 * _FONT_SIZE, bold).size(text)[0] / 10


def _arrange_toolbar(controls: list[Control], width: float) -> tuple[list[FRect], int]:
    """Return the buttons' rectangles, wrapped at `width`, and the toolbar's height."""
    rects, x, y = [], float(MARGIN), 0
    for control in controls:
        button_width = _measure_text(control.key, True) + _measure_text(control.label, False) + 26
        if control.starts_row or x + button_width > width - MARGIN:
            x, y = MARGIN, y + _BUTTON_HEIGHT + _GAP
        rects.append(FRect(x, y, button_width, _BUTTON_HEIGHT))
        x += button_width + _GAP
    return rects, y + _BUTTON_HEIGHT + 12 if rects else 0


def _draw_button(canvas: Canvas, control: Control, rect: FRect) -> None:
    fill_color, border_color = (
        (theme.PALE_BLUE, theme.BLUE) if control.is_active else (theme.WHITE, theme.BORDER)
    )
    canvas.draw_rect(rect, fill_color, border_color)
    y = rect.centery
    x = canvas.draw_text(control.key, (rect.x + 9, y), _FONT_SIZE, theme.BLUE, bold=True).right
    canvas.draw_text(control.label, (x + 7, y), _FONT_SIZE, max_width=rect.right - x - 9)
    canvas.buttons.append((canvas.to_pixels(rect), control.callback))
