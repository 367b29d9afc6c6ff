"""Choose the background color of a fractal image."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from ifsgen.data.fractal_image.colors import (
    Sides,
    compute_color_distance,
    compute_dynamic_range,
    find_dominant_color,
    get_edge_pixels,
    subsample_image,
)

# The background is one of this many most frequent colors.
MAX_CANDIDATE_COUNT = 3
# Two colors count as the same if they differ by at most this fraction of the image's dynamic range.
SAME_COLOR_TOLERANCE = 0.1

# A second color surrounds a solid shape in either of two cases. The sizes are relative to the shape's largest square.
# First, it covers nearly all of the edge, and holds a square of its own.
MIN_ENCLOSING_EDGE_FRACTION = 0.85
SHAPE_TO_SQUARE_RATIO = 12
# Second, it covers a part of the edge, and continues as a margin on all four sides.
MIN_PARTIAL_EDGE_FRACTION = 0.35
SHAPE_TO_MARGIN_RATIO = 8


class InscribedSquare(NamedTuple):
    """The largest square in a mask. `is_hole` says that its connected component does not touch the image's edge."""

    half_side: int
    is_hole: bool


def find_background_color(content: np.ndarray, margin_colors: Sides[np.ndarray]) -> np.ndarray:
    """Return the background color of a tightly cropped image.

    Neither the most frequent color nor the color of the edge is reliable: in a Sierpinski carpet both are the
    foreground. A fractal has fine structure and its gaps do not, so the background is the color that holds the largest
    square. The exception is a solid shape, such as a filled snowflake, which is recognized by a second color around it.

    Args:
        content: The cropped image, of shape `(height, width, channels)`.
        margin_colors: The colors of the uniform lines that were cropped from each side, each of shape
            `(line_count, channels)`.
    """
    subsample = subsample_image(content)
    tolerance = SAME_COLOR_TOLERANCE * compute_dynamic_range(content)

    def match_color(pixels: np.ndarray, color: np.ndarray) -> np.ndarray:
        return compute_color_distance(pixels, color) <= tolerance

    candidates = _find_frequent_colors(subsample, tolerance)
    squares = [_find_largest_square(match_color(subsample, color)) for color in candidates]
    best_index = int(np.argmax([square.half_side for square in squares]))
    square_color = candidates[best_index]
    square = squares[best_index]

    edge_pixels = get_edge_pixels(content)
    other_edge_pixels = edge_pixels[~match_color(edge_pixels, square_color)]
    if len(other_edge_pixels) == 0:
        return square_color

    edge_color = find_dominant_color(other_edge_pixels)
    edge_fraction = match_color(edge_pixels, edge_color).mean()
    edge_square = _find_largest_square(match_color(subsample, edge_color))
    if (
        edge_fraction >= MIN_ENCLOSING_EDGE_FRACTION
        and edge_square.half_side >= square.half_side / SHAPE_TO_SQUARE_RATIO
    ):
        return edge_color

    margin_width = min(np.count_nonzero(match_color(colors, edge_color)) for colors in margin_colors)
    subsampled_margin_width = margin_width * len(subsample) / len(content)
    if (
        edge_fraction >= MIN_PARTIAL_EDGE_FRACTION
        and subsampled_margin_width >= square.half_side / SHAPE_TO_MARGIN_RATIO
        and not square.is_hole
    ):
        return edge_color
    return square_color


def _find_frequent_colors(pixels: np.ndarray, tolerance: float) -> list[np.ndarray]:
    """Return up to `MAX_CANDIDATE_COUNT` dominant colors that differ from each other by more than `tolerance`."""
    remaining_pixels = pixels.reshape(-1, pixels.shape[-1])
    colors: list[np.ndarray] = []
    while len(remaining_pixels) > 0 and len(colors) < MAX_CANDIDATE_COUNT:
        colors.append(find_dominant_color(remaining_pixels))
        remaining_pixels = remaining_pixels[compute_color_distance(remaining_pixels, colors[-1]) > tolerance]
    return colors


def _find_largest_square(mask: np.ndarray) -> InscribedSquare:
    distances = ndimage.distance_transform_cdt(np.pad(mask, 1), "chessboard")[1:-1, 1:-1]
    components, _ = ndimage.label(mask)
    center_component = components.flat[distances.argmax()]
    return InscribedSquare(int(distances.max()), is_hole=center_component not in get_edge_pixels(components))
