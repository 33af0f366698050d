"""Colours and fonts. Teal (positive) and orange (negative) suit colour-blind readers."""

from functools import lru_cache
from pathlib import Path

import pygame

type Color = tuple[int, int, int]

WHITE = (255, 255, 255)
BACKGROUND = (248, 250, 252)
DARK = (30, 41, 59)
MUTED = (96, 112, 136)
BORDER = (208, 217, 229)
FLOOR = (241, 245, 250)
WALL = (100, 116, 139)
BLUE = (37, 99, 235)
PALE_BLUE = (219, 232, 254)
TEAL = (13, 128, 118)
ORANGE = (205, 80, 14)
RED = (226, 48, 48)
YELLOW = (253, 205, 30)
GREEN = (34, 170, 92)
GOAL = (112, 200, 150)
PURPLE = (147, 71, 224)

_FONT_DIRECTORY = Path(__file__).parent / "fonts"


def blend_colors(start: Color, end: Color, fraction: float) -> Color:
    """Interpolate linearly from `start` (`fraction` 0) to `end` (`fraction` 1)."""
    red, green, blue, _ = pygame.Color(start).lerp(end, fraction)
    return red, green, blue


def load_font(size: int, bold: bool = False) -> pygame.Font:
    # Not cached: pygame.quit(), which other envs call in close(), invalidates every font.
    pygame.font.init()
    return pygame.Font(_FONT_DIRECTORY / ("bold.ttf" if bold else "regular.ttf"), size)


@lru_cache(maxsize=4096)
def render_text(
    text: str, size: int, color: Color = DARK, bold: bool = False, wrap_width: int = 0
) -> pygame.Surface:
    return load_font(max(size, 1), bold).render(text, True, color, wraplength=wrap_width)


def format_number(value: float, spec: str = ".4g") -> str:
    """Format `value` with a Unicode minus sign, and with no sign if it rounds to zero."""
    text = format(value, spec)
    return text.lstrip("+-") if float(text) == 0 else text.replace("-", "−")
