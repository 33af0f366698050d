"""Drawing in layout units, which scale with the window so that resizing clips nothing."""

from collections.abc import Callable, Sequence

import pygame
from pygame import FRect

from gym_minegrid.drawing.sprites import Point
from gym_minegrid.drawing.theme import DARK, MUTED, Color, render_text

LEFT_ALIGNED, CENTERED, RIGHT_ALIGNED = "midleft", "center", "midright"


class Canvas:
    """Scales `surface` to at least `size` layout units; `rect` is the actual extent."""

    def __init__(self, surface: pygame.Surface, size: tuple[int, int]) -> None:
        self.surface = surface
        self.scale = min(surface.width / size[0], surface.height / size[1])
        self.rect = FRect(0, 0, surface.width / self.scale, surface.height / self.scale)
        self.buttons: list[tuple[pygame.Rect, Callable[[], object]]] = []
        self.slider: tuple[pygame.Rect, Callable[[float], object]] | None = None

    def to_pixels(self, rect: FRect) -> pygame.Rect:
        edges = *rect.topleft, *rect.bottomright
        left, top, right, bottom = (round(self.scale * edge) for edge in edges)
        return pygame.Rect(left, top, right - left, bottom - top)

    def draw_text(
        self,
        text: str,
        position: Point,
        size: float = 15,
        color: Color = DARK,
        anchor: str = LEFT_ALIGNED,
        bold: bool = False,
        max_width: float = 0,
    ) -> FRect:
        """Draw one line. To fit `max_width`, shrink it by up to 30% and then truncate it."""
        font_size = int(size * self.scale)
        image, min_font_size = render_text(text, font_size, color, bold), 0.7 * font_size
        while max_width and image.width > max_width * self.scale and len(text) > 1:
            if font_size > min_font_size:
                font_size -= 1
            else:
                text = text[: int(0.9 * len(text)) - 1] + "…"
            image = render_text(text, font_size, color, bold)
        rect = image.get_rect(**{anchor: [round(value * self.scale) for value in position]})
        self.surface.blit(image, rect)
        return FRect([length / self.scale for length in rect])

    def draw_header(self, title: str, status_text: str, area: FRect) -> None:
        y = area.top + 14
        status_rect = self.draw_text(status_text, (area.right, y), 14, MUTED, RIGHT_ALIGNED)
        max_width = status_rect.left - area.left - 20
        self.draw_text(title, (area.left, y), 20, bold=True, max_width=max_width)

    def draw_paragraph(self, text: str, area: FRect, size: float) -> None:
        """Draw wrapped text, in a smaller font if it would overflow `area`."""
        rect = self.to_pixels(area)
        for font_size in range(max(int(size * self.scale), 1), 0, -1):
            image = render_text(text, font_size, wrap_width=rect.width)
            if image.height <= rect.height:
                break
        self.surface.blit(image, rect)

    def draw_rect(
        self, area: FRect, fill: Color, border: Color | None = None, radius: float = 5
    ) -> None:
        rect, border_radius = self.to_pixels(area), round(radius * self.scale)
        pygame.draw.rect(self.surface, fill, rect, border_radius=border_radius)
        if border:
            pygame.draw.rect(self.surface, border, rect, 1, border_radius=border_radius)

    def draw_circle(self, center: Point, radius: float, color: Color) -> None:
        pixel_center = pygame.Vector2(center) * self.scale
        pygame.draw.aacircle(self.surface, color, pixel_center, radius * self.scale)

    def draw_line(self, points: Sequence[Point], color: Color, width: float = 1) -> None:
        if len(points) < 2:
            return
        # Draw several offset 1-pixel lines to get a thick antialiased line with no gaps at joins.
        offset = max(width * self.scale - 1, 0) / 2
        for dx, dy in {(0, 0), (offset, 0), (-offset, 0), (0, offset), (0, -offset)}:
            shifted_points = [(x * self.scale + dx, y * self.scale + dy) for x, y in points]
            pygame.draw.aalines(self.surface, color, False, shifted_points)
