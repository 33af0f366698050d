"""A streaming GIF encoder.

Pillow's `save_all` buffers every frame, a gigabyte for a long animation. This encoder writes each
frame immediately, and only the pixels that differ from the previous frame.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import pygame
from numpy.typing import NDArray
from PIL import GifImagePlugin, Image

_TRANSPARENT_INDEX = 255
_EXACT_COLOR_COUNT = 96
type _Frame = NDArray[np.uint32]  # [height, width] of packed RGBX


def encode_gif(frames: Iterable[tuple[pygame.Surface, float]]) -> bytes:
    """Encode (surface, duration in seconds) pairs as a looping GIF. A surface may be reused."""
    chunks: list[bytes] = []
    previous_frame = None
    for frame, seconds in _merge_duplicate_frames(frames):
        if previous_frame is None:
            canvas = Image.new("P", frame.shape[::-1])
            chunks += GifImagePlugin.getheader(canvas, info={"loop": 0})[0]
            previous_frame = ~frame
        patch, offset = _crop_changes(previous_frame, frame)
        chunks += GifImagePlugin.getdata(
            patch,
            offset,
            duration=10 * round(100 * seconds),
            transparency=_TRANSPARENT_INDEX,
            disposal=1,
            include_color_table=True,
        )
        previous_frame = frame
    return b"".join([*chunks, b";"])


def _merge_duplicate_frames(
    frames: Iterable[tuple[pygame.Surface, float]],
) -> Iterator[tuple[_Frame, float]]:
    previous_frame, duration = None, 0.0
    for surface, seconds in frames:
        packed_pixels = np.frombuffer(pygame.image.tobytes(surface, "RGBX"), np.uint32)
        frame = packed_pixels.reshape(surface.height, surface.width)
        if previous_frame is not None and not np.array_equal(previous_frame, frame):
            yield previous_frame, duration
            duration = 0.0
        previous_frame, duration = frame, duration + seconds
    if previous_frame is not None:
        yield previous_frame, duration


def _crop_changes(previous_frame: _Frame, frame: _Frame) -> tuple[Image.Image, tuple[int, int]]:
    """Return the bounding box of the changed pixels as a palette image, and its offset."""
    changed_mask = frame != previous_frame
    indices = np.full(frame.shape, _TRANSPARENT_INDEX, np.uint8)
    palette, indices[changed_mask] = _quantize_colors(frame[changed_mask])
    left, top, right, bottom = Image.fromarray(changed_mask).getbbox() or (0, 0, 1, 1)
    patch = Image.fromarray(indices[top:bottom, left:right])
    patch.putpalette(palette.ljust(3 * 256, b"\0"))
    return patch, (left, top)


def _quantize_colors(packed_pixels: NDArray[np.uint32]) -> tuple[bytes, NDArray[np.intp]]:
    """Return a palette and per-pixel indices. Frequent colours stay exact, to avoid ghosting."""
    colors, inverse_indices, pixel_counts = np.unique(
        packed_pixels, return_inverse=True, return_counts=True
    )
    frequency_order = np.argsort(-pixel_counts)
    rgb = colors[frequency_order].view(np.uint8).reshape(1, -1, 4)[..., :3]
    palette_indices = np.arange(len(colors))
    if len(colors) <= _TRANSPARENT_INDEX:
        palette = rgb.tobytes()
    else:
        image = Image.fromarray(rgb[:, _EXACT_COLOR_COUNT:])
        quantized_image = image.quantize(
            _TRANSPARENT_INDEX - _EXACT_COLOR_COUNT, Image.Quantize.MAXCOVERAGE
        )
        palette = rgb[:, :_EXACT_COLOR_COUNT].tobytes() + bytes(quantized_image.getpalette() or ())
        palette_indices[_EXACT_COLOR_COUNT:] = _EXACT_COLOR_COUNT + np.asarray(quantized_image)[0]
    return palette, palette_indices[np.argsort(frequency_order)][inverse_indices]
