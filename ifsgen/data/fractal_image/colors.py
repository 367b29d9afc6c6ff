"""Compare the colors of an image.

`pixels` is uint8 with the channels last: grayscale, RGB, or RGBA with premultiplied alpha. A color has the shape
`(channels,)`.
"""

import math
from typing import NamedTuple

import numpy as np
from PIL import ImageColor

from ifsgen.errors import IfsgenError

# Statistics of large areas are computed on about this many rows and columns.
SUBSAMPLE_SIDE = 600
# Colors are grouped into bins of this many levels per channel, so that noise does not split a color's count.
COLOR_BIN_WIDTH = 16
# The value of `data.background` for a transparent background.
TRANSPARENT = "transparent"
COLOR_NAMES = {"#000000": "black", "#ffffff": "white"}


class Sides[T](NamedTuple):
    """One value for each side of a rectangle."""

    top: T
    bottom: T
    left: T
    right: T

    def swap_opposites(self) -> "Sides[T]":
        """Return, for each side, the value of the opposite side."""
        return Sides(self.bottom, self.top, self.right, self.left)


def compute_color_distance(pixels: np.ndarray, color: np.ndarray) -> np.ndarray:
    """Return each pixel's largest absolute difference from `color` in any channel, as uint8."""
    distances = np.zeros(pixels.shape[:-1], np.uint8)
    for channel, level in enumerate(color):
        # A lookup table avoids a signed copy of the image.
        distance_by_level = np.abs(np.arange(256) - int(level)).astype(np.uint8)
        np.maximum(distances, distance_by_level[pixels[..., channel]], out=distances)
    return distances


def compute_dynamic_range(pixels: np.ndarray) -> int:
    """Return the largest range of any channel. Tolerances are relative to it, so they suit low-contrast images too."""
    return max(int(np.ptp(pixels[..., channel])) for channel in range(pixels.shape[-1]))


def find_dominant_color(pixels: np.ndarray) -> np.ndarray:
    """Return the most frequent color within the most frequent bin of similar colors."""
    channel_count = pixels.shape[-1]
    pixels = pixels.reshape(-1, channel_count)
    for bin_width in (COLOR_BIN_WIDTH, 1):
        bins = (pixels // bin_width).astype(np.int64) @ 256 ** np.arange(channel_count)
        distinct_bins, counts = np.unique(bins, return_counts=True)
        pixels = pixels[bins == distinct_bins[counts.argmax()]]
    return pixels[0]


def subsample_image(pixels: np.ndarray) -> np.ndarray:
    """Reduce an image to about `SUBSAMPLE_SIDE²` pixels by keeping one random row and column from each stride.

    A regular grid could miss every foreground pixel of a fractal that lies on a lattice. The choice is deterministic.
    """
    height, width = pixels.shape[:2]
    stride = math.ceil(math.sqrt(height * width) / SUBSAMPLE_SIDE)
    rng = np.random.default_rng(0)

    def sample_indices(length: int) -> np.ndarray:
        starts = np.arange(0, length, stride)
        return starts + rng.integers(np.minimum(stride, length - starts))

    return pixels[np.ix_(sample_indices(height), sample_indices(width))]


def get_edge_lines(image: np.ndarray) -> Sides[np.ndarray]:
    """Return the outermost row or column on each side."""
    return Sides(image[0], image[-1], image[:, 0], image[:, -1])


def get_edge_pixels(image: np.ndarray) -> np.ndarray:
    """Return the outermost pixels of all four sides, concatenated."""
    return np.concatenate(get_edge_lines(image))


def format_color(color: np.ndarray) -> str:
    """Return "transparent", "black", "white" or a hexadecimal code."""
    if len(color) == 4 and color[3] == 0:
        return TRANSPARENT
    code = "#" + np.resize(color, 3).tobytes().hex()
    return COLOR_NAMES.get(code, code)


def parse_color(name: str, channel_count: int) -> np.ndarray:
    """Convert a value of `data.background` to a color with `channel_count` channels."""
    if name == TRANSPARENT:
        return np.zeros(channel_count, np.uint8)
    try:
        color = ImageColor.getcolor(name, "RGBA" if channel_count > 1 else "LA")
    except ValueError:
        raise IfsgenError(
            f'data.background is {name!r}; set it to a color such as white, black, {TRANSPARENT} or "#1f77b4".'
        ) from None
    return np.array(color, np.uint8)[:channel_count]
